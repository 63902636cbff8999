"""Reads a function's code, with that of its inner functions and comprehensions."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for part in (code, *nested_code(code)):
        yield from dis.get_instructions(part)


@functools.cache
def fingerprint(code: CodeType) -> tuple[Any, ...]:
    """Unlike the code itself, it can be pickled."""
    constants = [
        fingerprint(value) if isinstance(value, CodeType) else repr(value) for value in code.co_consts
    ]
    return code.co_code, code.co_names, *constants
