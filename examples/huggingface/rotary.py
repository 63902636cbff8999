"""Recognizes a function that applies a rotary embedding, such as transformers' `apply_rotary_pos_emb`."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .formula import DTYPES, is_dense
from .probe import TOLERANCE, check_gradients, error
from .purity import PureFunction
from .stand_in import Mismatch, Refused, guarded, isolated
from .watch import SIZE_BLIND

BATCH, HEADS, TOKENS = 2, 3, 5
# Head sizes with the columns of their tables. Each list has one ratio, as `_ratio` tells them apart. The
# larger head shows a function that rotates only so many columns.
SIZES = ([(16, 16), (520, 520)], [(16, 8), (520, 260)], [(16, 4), (520, 256)], [(16, 12), (520, 516)])
COLUMNS = ("all", "half tables", "first half", "every other")  # which of its tables' a function reads
ALLOWED = {*SIZE_BLIND, "setitem"}


class Signature(NamedTuple):
    """How a call passes its tensors: those to rotate, and then the two tables."""

    rotated: int
    packs_tables: bool
    literals: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


class Form(NamedTuple):
    head_axis: int
    interleaved: bool
    columns: str
    is_contiguous: bool = False  # whatever the strides of its input

    def fits(self, x: Tensor, table: Tensor) -> bool:
        batch, tokens = x.shape[0], x.shape[3 - self.head_axis]
        return self.without_heads(table).shape[:-1] in ((tokens,), (1, tokens), (batch, tokens))

    def without_heads(self, table: Tensor) -> Tensor:
        return table.squeeze(self.head_axis) if table.ndim == 4 else table

    def apply(self, x: Tensor, tables: Sequence[Tensor], dtype: torch.dtype, op: Any = None) -> Tensor:
        if x.dtype != dtype:  # rare, and even a cast that does nothing costs host time
            wide = x.to(torch.promote_types(x.dtype, dtype))
            return self.apply(wide, tables, wide.dtype, op).to(dtype)
        cos, sin = [self.without_heads(t.float() if t.dtype == torch.float64 else t) for t in tables]
        if self.columns == "first half":
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        elif self.columns == "every other":
            cos, sin = cos[..., 0::2], sin[..., 1::2]
        options = dict(cos=cos, sin=sin, interleaved=self.interleaved, half_tables=self.columns != "all")
        # The ops want the heads after the tokens.
        heads = x.transpose(self.head_axis, 2)
        out = (op or torch.ops.normops.rope)(heads, **options).transpose(self.head_axis, 2)
        return out.contiguous() if self.is_contiguous or x.is_contiguous() else out


@dataclass
class Rotation:
    """A function, and the calls for which the probes have shown that `rope` computes it."""

    function: PureFunction
    signature: Signature
    forms: dict[tuple[int, int], list[Form]] = field(default_factory=dict)  # by the tables' rank and ratio
    dtypes: dict[tuple[torch.dtype, torch.dtype], torch.dtype] = field(default_factory=dict)

    def tables_in(self, args: Sequence[Any]) -> Sequence[Any]:
        tables = args[self.signature.rotated : len(args) - len(self.signature.literals)]
        if self.signature.packs_tables:
            tables = tables[0] if len(tables) == 1 and type(tables[0]) in (tuple, list) else ()
        return tables

    def form_for(self, x: Any, tables: Sequence[Any]) -> tuple[Form, torch.dtype] | None:
        """With the result's dtype. None for a call that the probes did not cover."""
        if len(tables) != 2 or not all(map(is_dense, (x, *tables))) or x.ndim != 4:
            return None
        cos, sin = tables
        if (cos.shape, cos.dtype) != (sin.shape, sin.dtype) or not x.device == cos.device == sin.device:
            return None
        size, columns = x.shape[-1], cos.shape[-1] if cos.ndim else 0
        dtype = self.dtypes.get((x.dtype, cos.dtype))
        if dtype is None or not 0 < columns <= size or size % 2 or columns % 2:
            return None
        forms = self.forms.get((cos.ndim, _ratio(size, columns)), ())
        return next(((form, dtype) for form in forms if form.fits(x, cos)), None)


def _ratio(size: int, columns: int) -> int:
    return 2 if columns == size else (2 * columns > size) - (2 * columns < size)


def recognize_rotation(callee: Any, signatures: Sequence[Signature]) -> Rotation:
    """Raises `Mismatch` unless `rope` computes what the function does for one of these kinds of call."""
    function = PureFunction(callee)
    with isolated():
        for signature in signatures:
            probe = RotaryProbe(Rotation(function, signature))
            for head_axis, rank, sizes in itertools.product((2, 1), (2, 3, 4), SIZES):
                with contextlib.suppress(Refused):
                    probe.add_form(head_axis, rank, sizes)
            if probe.rotation.forms:
                return probe.rotation
    raise Mismatch("no op has its formula")


class RotaryProbe:
    def __init__(self, rotation: Rotation) -> None:
        self.rotation, self.generator = rotation, torch.Generator().manual_seed(0)

    def add_form(self, head_axis: int, rank: int, sizes: list[tuple[int, int]]) -> None:
        calls = [self.tensors(head_axis, rank, *size) for size in sizes]
        wanted, example = [self.theirs(tensors) for tensors in calls], calls[0]
        for interleaved, columns in itertools.product((False, True), COLUMNS):
            form = Form(
                head_axis, interleaved, columns, any(out.is_contiguous() for out in self.results(example))
            )
            if all(self.agrees(form, *pair) for pair in zip(calls, wanted, strict=True)):
                self.check(form, example)
                self.rotation.forms.setdefault((rank, _ratio(*sizes[0])), []).append(form)
                self.rotation.dtypes = self.rotation.dtypes or dict(self.dtypes(example))
                return

    def tensors(self, head_axis: int, rank: int, size: int, columns: int) -> list[Tensor]:
        """The keys have fewer heads. All are laid out as a projection leaves them."""
        table = [BATCH, TOKENS, columns][-rank:]
        if rank == 4:
            table.insert(head_axis, 1)
        heads = (HEADS + 1, HEADS)[: self.rotation.signature.rotated]
        rotated = [self.random(BATCH, TOKENS, count, size).transpose(head_axis, 2) for count in heads]
        return [*rotated, self.random(*table), self.random(*table)]

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def results(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        count, packs_tables, literals, keywords = self.rotation.signature
        args = [*tensors[:count], tuple(tensors[count:])] if packs_tables else tensors
        out = guarded(
            lambda: self.rotation.function.callee(*args, *literals, **dict(keywords)), tensors, ALLOWED
        )
        results = out if count > 1 and type(out) is tuple else (out,)
        if [isinstance(result, Tensor) and result.shape for result in results] != [
            x.shape for x in tensors[:count]
        ]:
            raise Refused("its results are not like its inputs")
        return results

    def theirs(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([out.flatten() for out in self.results(tensors)])

    def ours(self, form: Form, tensors: list[Tensor]) -> Tensor:
        return torch.cat([form.apply(x, tensors[-2:], torch.float32).flatten() for x in tensors[:-2]])

    def agrees(self, form: Form, tensors: list[Tensor], want: Tensor) -> bool:
        is_too_wide = form.columns == "half tables" and 2 * tensors[-1].shape[-1] > tensors[0].shape[-1]
        return not is_too_wide and error(self.ours(form, tensors), want) <= TOLERANCE

    def check(self, form: Form, tensors: list[Tensor]) -> None:
        large = [tensor * 1e6 for tensor in tensors]
        if not self.agrees(form, large, self.theirs(large)):
            raise Mismatch("it departs from the formula on very large values")
        leaves = [tensor.clone() for tensor in tensors]
        check_gradients(lambda: self.ours(form, leaves), lambda: self.theirs(leaves), leaves)

    def dtypes(self, tensors: list[Tensor]) -> Iterator[tuple[tuple[torch.dtype, torch.dtype], torch.dtype]]:
        for x, table in itertools.product(DTYPES, (*DTYPES, torch.float64)):  # Wan's tables are float64
            with contextlib.suppress(Refused):
                results = self.results([t.to(x) for t in tensors[:-2]] + [t.to(table) for t in tensors[-2:]])
                if len(found := {out.dtype for out in results}) == 1 and found.issubset(DTYPES):
                    yield (x, table), found.pop()
