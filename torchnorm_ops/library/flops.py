"""Telling `FlopCounterMode` about the matmuls inside a private op."""

from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from .private import PrivateOp

Formula = Callable[[Any], int]  # takes the op's arguments


def counts(op: PrivateOp[Any, Any]) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        register_flop_formula(op.overload.overloadpacket, get_raw=True)(
            lambda *args, out_val=None, **kwargs: formula(op.bind(*args, **kwargs))
        )
        return formula

    return register
