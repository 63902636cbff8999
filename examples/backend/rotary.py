"""Guesses at a query or key norm with the rotation after it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from . import nodes
from .match import DTYPES, Match
from .nodes import example, name
from .norms import Norm, ops


def norm_and_rotation(norm: Norm) -> Iterator[Match]:
    views = _views_into_heads(norm.out)
    heads = views[-1] if views else norm.out
    tables, out = _rotation(heads)
    if out is None or not norm.is_plain_rms or not nodes.same_shape(heads, out):
        return
    rank, size = example(heads).ndim, int(example(heads).shape[-1])
    missing = rank - example(tables[0]).ndim
    table_shape = [*["1"] * missing, *map(str, example(tables[0]).shape)]
    shared = [axis for axis in range(rank - 1) if table_shape[axis] == "1"]
    if not shared or not nodes.same_shape(*tables) or missing == rank:
        return
    head_axis, columns = shared[-1], int(example(tables[0]).shape[-1])
    in_float64 = example(tables[0]).dtype == torch.float64 and example(out).dtype in DTYPES  # as Wan's are

    def call(x: Any, weight: Any, *tables: Any, **form: bool) -> Any:
        for view in views:
            if name(view) in nodes.PERMUTES:
                x = getattr(x, str(name(view)))(*view.args[1:], **view.kwargs)
            elif example(view).ndim > example(view.args[0]).ndim:
                x = x.unflatten(-1, (-1, size))
        cos, sin = (table[(None,) * missing].squeeze(head_axis) for table in tables)
        if in_float64:
            cos, sin = cos.float(), sin.float()
        x = nodes.at_least(x, norm.x, out).movedim(head_axis, -2)
        options = dict(across_heads=size != norm.width, weight_offset=norm.weight_offset)
        return ops.rms_norm_rope(x, weight, cos, sin, norm.eps, **options, **form).movedim(-2, head_axis)

    sizes = norm.sizes | {size: size, columns: columns}
    dtypes = (*DTYPES, torch.float64) if in_float64 else DTYPES
    for order, interleaved, half in itertools.product((tables, tables[::-1]), (False, True), (False, True)):
        in_form = functools.partial(call, interleaved=interleaved, half_tables=half)
        yield Match("norm and rotation", [norm.x, norm.weight, *order], [out], in_form, sizes, dtypes=dtypes)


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
