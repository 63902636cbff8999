"""An op's error message, and fake arguments to raise it with."""

import pytest
import torch
from compare import call


def message(op, arguments):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        call(op, arguments)
    return str(caught.value)


def faked(arguments, mode):
    return {name: mode.from_tensor(v) if torch.is_tensor(v) else v for name, v in arguments.items()}
