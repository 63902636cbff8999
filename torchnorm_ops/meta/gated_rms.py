"""RMS norm by groups of columns, with a gate before or after it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import (
    check_at_least,
    check_choice,
    check_dtype,
    check_group_size,
    check_operand,
    check_rows,
    check_shape,
    check_vectors,
)
from .common import WHOLE_ROW, Empty, Needs, columns_a_group, empty_stats


@dataclass(slots=True)
class Forward:
    x: Tensor
    gate: Tensor | None = None
    weight: Tensor | None = None
    eps: float = 1e-5
    group_size: int = WHOLE_ROW
    norm_before_gate: bool = True
    activation: str = "silu"
    weight_offset: float = 0.0
    round_before_weight: bool = False
    out_dtype: torch.dtype | None = None


class Results(NamedTuple):
    y: Tensor
    stats: Tensor


@dataclass(slots=True, kw_only=True)
class Backward(Forward):
    stats: Tensor
    dy: Tensor
    needs: Needs


class Gradients(NamedTuple):
    x: Tensor | None
    gate: Tensor | None
    weight: Tensor | None


def check(a: Forward) -> None:
    width, device = check_rows("x", a.x), a.x.device
    check_operand("gate", a.gate, device)
    check_vectors(width, device, weight=a.weight)
    check_at_least("eps", a.eps, 0)
    check_group_size(a.group_size, width)
    check_choice("activation", a.activation, ("silu", "sigmoid"))
    if a.out_dtype is not None:
        check_dtype("out_dtype", a.out_dtype)


def allocate(a: Forward, empty: Empty) -> Results:
    if a.gate is not None:
        check_shape("gate", a.gate, a.x.shape)
    y = empty(a.x.shape, a.out_dtype or a.x.dtype)
    groups = a.x.numel() // columns_a_group(a.group_size, a.x.shape[-1])
    return Results(y, empty_stats(empty, groups, center=False))
