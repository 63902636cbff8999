"""DTensor support: run an op on each rank's shard, and wrap the results.

PyTorch's own sharding rules cannot tell an op where its shard lies, which dropout has to know.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import fields, internals
from .rows import Rows


@dataclasses.dataclass(frozen=True)
class Rule:
    """Which arguments are split alike, and along which dimensions they may be.

    The first one's placements decide. Whatever does not match them is replicated.
    """

    arguments: tuple[str, ...]
    allows: Callable[[Any, int], bool]  # given the op's arguments and a dimension
    statistics: tuple[str, ...] = ()  # results that only the local backward reads, and that come back as None
    # Given the op's arguments, another one's name and a dimension: which of its own is split alike, if any.
    matching: Callable[[Any, str, int], int | None] = lambda a, name, dim: None
    written: str | None = None  # the one that the op writes, and that must therefore be split already
    # Weights, and the dimension of each that the op sums over. Split there, they give each rank one term.
    inner: Mapping[str, int] = dataclasses.field(default_factory=dict)
    transposed: tuple[str, ...] = ()  # results with one more dimension ahead of the first argument's

    @property
    def names(self) -> set[str]:
        return {*self.arguments, *self.statistics, *self.inner, *self.transposed}

    def is_split_inside(self, a: Any, mesh: Any, mesh_dim: int) -> bool:
        weights = [(getattr(a, name), dim) for name, dim in self.inner.items()]
        return bool(weights) and all(
            getattr(weight, "device_mesh", None) == mesh and weight.placements[mesh_dim].is_shard(dim)
            for weight, dim in weights
        )

    def dimension_of(self, a: Any, name: str, work: Any) -> int | None:
        """Along which that argument is split, given the placement of each rank's own results."""
        if not work.is_shard():
            return self.inner.get(name) if work.is_partial() else None
        return work.dim if name in self.arguments else self.matching(a, name, work.dim)


def by_rows(rows: Rows) -> Rule:
    def allows(a: Any, dim: int) -> bool:
        has_indices = any(getattr(a, name) is not None for name in rows.indices)
        return not has_indices and dim < getattr(a, rows.per_row[0]).dim() - 1 - rows.by_head

    def matching(a: Any, name: str, dim: int) -> int | None:
        if rows.positions is not None and getattr(a, rows.positions) is not None:
            return dim if name == rows.positions else None
        return dim if name in (*rows.tables, *rows.modulators) and dim < getattr(a, name).dim() - 1 else None

    return Rule(rows.per_row, allows, rows.statistics, matching, transposed=rows.transposed)


def any_dtensor(tensors: Iterable[Tensor | None]) -> bool:
    # Nobody has a DTensor without having imported its module, which is slow to load.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(tensor, module.DTensor) for tensor in tensors)


def splits_evenly(dtensor: Any, dim: int) -> bool:
    parts = [
        size for size, p in zip(dtensor.device_mesh.shape, dtensor.placements, strict=True) if p.is_shard(dim)
    ]
    return dtensor.shape[dim] % math.prod(parts) == 0


def gathered(tensor: Any, up_to: float = math.inf) -> Tensor:
    """A DTensor that is whole along each dimension up to that size, which PyTorch can then reshape."""
    if not any_dtensor([tensor]):
        return tensor
    from torch.distributed.tensor import Replicate

    wanted = [Replicate() if p.is_shard() and tensor.shape[p.dim] <= up_to else p for p in tensor.placements]
    return tensor if wanted == list(tensor.placements) else tensor.redistribute(placements=wanted)


def as_matrix(tensor: Any) -> Tensor:
    """Joins all dimensions but the first. A DTensor is gathered unless its shards then stay equal runs."""
    if tensor.dim() == 2:
        return tensor
    splits = [p.dim for p in tensor.placements if p.is_shard()] if any_dtensor([tensor]) else []
    if splits and not (set(splits) == {1} and splits_evenly(tensor, 1)):
        # Uneven shards come back as a slice of a padded tensor.
        tensor = gathered(tensor).clone(memory_format=torch.contiguous_format)
    return tensor.view(tensor.shape[0], math.prod(tensor.shape[1:]))


def placing_gradient_alike(view: Any) -> Tensor:
    """A DTensor's gradient then gets its placements, so that PyTorch can undo the view."""
    return view.redistribute(placements=view.placements) if any_dtensor([view]) else view


def _row_ids(shape: Sequence[int], mesh: Any, placements: Sequence[Any], device: torch.device) -> Tensor:
    """The position in the whole tensor of each row of this rank's shard."""
    indices = [torch.arange(size, device=device) for size in shape[:-1]]
    for mesh_dim, placement in enumerate(placements):
        if placement.is_shard():
            whole = indices[placement.dim]
            size = -(-whole.shape[0] // mesh.size(mesh_dim))
            start = size * mesh.get_coordinate()[mesh_dim]
            indices[placement.dim] = whole[start : start + size]
    row_ids = torch.zeros((), dtype=torch.int64, device=device)
    for index, size in zip(indices, shape, strict=False):
        row_ids = row_ids[..., None] * size + index
    return row_ids.flatten()


def _refuse_double_backward(term: Tensor) -> None:
    """DTensor would take one rank's term of the second derivative for the whole sum."""

    def check_grad_mode(_: Any) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph must be False with tensor-parallel weights, got True")

    if term.grad_fn is not None and not internals.is_traced(term):
        term.grad_fn.register_prehook(check_grad_mode)


def _watch_saved(shards: Iterable[Tensor | None], wrapped: Iterable[tuple[Any, Tensor | None]]) -> None:
    """Makes backward refuse a DTensor that was written since its shard was saved, which autograd cannot see.

    `shards` are an op's results, and `wrapped` pairs its inputs and results with their shards.
    """
    result = next((shard for shard in shards if shard is not None and shard.grad_fn is not None), None)
    if result is None or internals.is_traced(result):  # a compiled graph writes to a copy
        return
    saved = [tensor for tensor in internals.saved_by(result) if tensor is not None]
    watchers = [
        internals.version_watcher(whole)
        for whole, shard in wrapped
        if any_dtensor([whole]) and any(internals.shares_memory(shard, tensor) for tensor in saved)
    ]

    def check_versions(_: Any) -> None:
        for now, expected in (watcher() for watcher in watchers):
            if now != expected:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: a DTensor is at version {now}; expected version {expected} instead"
                )

    result.grad_fn.register_prehook(check_versions)  # type: ignore[union-attr]


def run_on_shards(op: Any, a: Any) -> Any:
    """For a `PrivateOp`. Without a rule, it runs whole on every rank."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    rule: Rule | None = op.shard
    tensors = {name: value for name, value in fields.by_name(a).items() if isinstance(value, Tensor)}
    first_input, local = op.first_input(a), dict(tensors)
    # Checks the whole shapes, and gives those of the results.
    stand_ins = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}
    wholes = op.fake(dataclasses.replace(a, **stand_ins))

    mesh = next(t.device_mesh for t in tensors.values() if isinstance(t, DTensor))
    replicated = [Replicate()] * mesh.ndim
    split = [
        placement if rule and type(placement) is Shard and rule.allows(a, placement.dim) else Replicate()
        for placement in getattr(first_input, "placements", replicated)
    ]
    work = [Partial() if rule and rule.is_split_inside(a, mesh, n) else p for n, p in enumerate(split)]
    unwrapped = []
    for name, tensor in tensors.items():
        dims = [rule.dimension_of(a, name, p) if rule else None for p in work]
        wanted = [Replicate() if dim is None else Shard(dim) for dim in dims]
        if not isinstance(tensor, DTensor):  # a plain tensor is taken to be the same on every rank
            if wanted == replicated and not tensor.requires_grad:
                continue
            tensor = DTensor.from_local(tensor, mesh, replicated, run_check=False)
        if tensor.device_mesh != mesh:
            raise RuntimeError(f"{name} must be on {mesh} like the other inputs, got {tensor.device_mesh}")
        if list(tensor.placements) != wanted:  # even a no-op would all-reduce a parameter's gradient
            if rule is not None and name == rule.written:
                raise RuntimeError(f"{name} must have the placements {wanted}, got {list(tensor.placements)}")
            tensor = tensor.redistribute(mesh, wanted)
        # What all shards use gets a part of its gradient from each.
        summed = [
            own if p.is_replicate() or own.is_shard() else Partial()
            for p, own in zip(work, wanted, strict=True)
        ]
        local[name] = tensor.to_local(grad_placements=summed)
        unwrapped.append((tensor, local[name]))
    if op.seed_of(a) is not None and split != replicated:
        local["row_ids"] = _row_ids(first_input.shape, mesh, split, first_input.device)

    def wrap(name: str, shard: Tensor | None) -> Tensor | None:
        if shard is None or (rule is not None and name in rule.statistics):
            return None
        whole = getattr(wholes, name)
        is_transposed = rule is not None and name in rule.transposed
        placements = [Shard(p.dim + 1) if is_transposed and isinstance(p, Shard) else p for p in work]
        result = DTensor.from_local(
            shard, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
        )
        if work == split:
            return result
        _refuse_double_backward(shard)
        return result.redistribute(placements=split)

    shards = op(dataclasses.replace(a, **local))
    results = shards._make(map(wrap, shards._fields, shards))
    if rule is not None and rule.written is not None:
        torch.autograd.graph.increment_version(tensors[rule.written])  # in case autograd has saved it
    _watch_saved(shards, [*unwrapped, *zip(results, shards, strict=True)])
    return results
