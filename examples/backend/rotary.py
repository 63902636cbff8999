"""Guesses at a query or key norm with the rotation after it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from . import nodes
from .match import DTYPES, Match
from .nodes import example, name
from .norms import Norm, ops


def norm_and_rotation(norm: Norm, norms: list[Norm]) -> Iterator[Match]:
    parts, joined = _joined_parts(norm, norms)
    views = _views_into_heads(joined)
    heads = views[-1] if views else joined
    tables, out = _rotation(heads)
    if out is None or not all(part.is_plain_rms for part in parts) or not nodes.same_shape(heads, out):
        return
    rank, size = example(heads).ndim, nodes.static(example(heads).shape[-1])
    missing = rank - example(tables[0]).ndim
    table_shape = [*["1"] * missing, *nodes.sizes(tables[0])]
    shared = [axis for axis in range(rank - 1) if table_shape[axis] == "1"]
    if not shared or not nodes.same_shape(*tables) or missing == rank:
        return
    head_axis, columns = shared[-1], nodes.static(example(tables[0]).shape[-1])
    in_float64 = example(tables[0]).dtype == torch.float64 and example(out).dtype in DTYPES  # as Wan's are

    def rotated(part: Norm, x: Any, weight: Any, tables: Sequence[Any], form: dict[str, bool]) -> Any:
        for view in views:
            if name(view) in nodes.PERMUTES:
                x = getattr(x, str(name(view)))(*view.args[1:], **view.kwargs)
            elif example(view).ndim > example(view.args[0]).ndim:
                x = x.unflatten(-1, (-1, size))
        x = nodes.at_least(x, part.x, out).movedim(head_axis, -2)
        cos, sin = ((table.float() if in_float64 else table).squeeze(head_axis) for table in tables)
        options = dict(across_heads=size != part.width, weight_offset=part.weight_offset)
        return ops.rms_norm_rope(x, weight, cos, sin, part.eps, **options, **form).movedim(-2, head_axis)

    def call(*inputs: Any, **form: bool) -> Any:
        *rows, cos, sin = inputs
        tables = [table[(None,) * missing] for table in (cos, sin)]
        if len(parts) == 1:
            return rotated(norm, rows[0], rows[1], tables, form)
        start, results = 0, []
        for part, x, weight in zip(parts, rows, rows[len(parts) :], strict=False):
            results.append(rotated(part, x, weight, [t.narrow(1, start, x.size(1)) for t in tables], form))
            start = start + x.size(1)
        return torch.cat(results, 1)

    sizes = _lengths(parts, joined) | norm.sizes | {size: size, columns: columns}
    settings: dict[str, Any] = dict(
        dtypes=(*DTYPES, torch.float64) if in_float64 else DTYPES, sources=len(parts)
    )
    for order, interleaved, half in itertools.product((tables, tables[::-1]), (False, True), (False, True)):
        inputs = [*(part.x for part in parts), *(part.weight for part in parts), *order]
        in_form = functools.partial(call, interleaved=interleaved, half_tables=half)
        yield Match("norm and rotation", inputs, [out], in_form, sizes, **settings)


def _joined_parts(norm: Norm, norms: list[Norm]) -> tuple[list[Norm], Node]:
    """Flux normalizes the text and the image apart, and joins their tokens before the rotation."""
    user = nodes.only_user(norm.out)
    if user and name(user) in ("cat", "concat"):
        given, by_result = nodes.arguments(user, "tensors", "dim"), {other.out: other for other in norms}
        if given.get("dim") == 1 and all(part in by_result for part in given["tensors"]):
            return [by_result[part] for part in given["tensors"]], user
    return [norm], norm.out


def _lengths(parts: list[Norm], joined: Node) -> dict[Any, int]:
    """In the check too, the parts' lengths must add up to the whole."""
    if len(parts) == 1:
        return {}
    lengths = [nodes.sizes(part.x)[1] for part in parts]
    small = {length: 1 if length == "1" else 5 + place for place, length in enumerate(lengths)}
    return small | {nodes.sizes(joined)[1]: sum(small[length] for length in lengths)}


def _views_into_heads(node: Node) -> list[Node]:
    views = []
    while (user := nodes.only_user(node)) and name(user) in nodes.RESHAPES | nodes.PERMUTES | nodes.CASTS:
        if user.args[:1] != (node,) or (name(user) in nodes.PERMUTES and len(user.all_input_nodes) > 1):
            break
        views.append(node := user)
    return views


def _rotation(heads: Node) -> tuple[list[Node], Node | None]:
    """Follows the value as it is split and multiplied by two tables, to where its parts meet again."""
    flow, unread, tables, node = {heads}, set(heads.users), [], heads
    while unread:
        if (node := node.next) not in unread:
            continue
        if name(node) not in nodes.SMOOTH - nodes.NORMS - nodes.ACTIVATIONS - {"linear"}:
            break
        others = [given for given in node.all_input_nodes if given not in flow and nodes.is_tensor(given)]
        tables += [other for other in others if other not in tables]
        flow.add(node)
        unread.remove(node)
        if not unread and len(tables) == 2 and nodes.is_tensor(node):
            return tables, nodes.after_conversions(node)
        unread.update(node.users)
    return tables, None
