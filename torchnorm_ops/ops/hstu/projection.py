"""What the layer's ops share: the norm, the projection to [u | v | q | k], and attention on its columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import codegen, internals
from ...library.autocast import cast, matmul_dtype
from ...meta import norm as norm_meta
from ...meta.hstu import attention as attention_meta
from ...meta.hstu import layer, layer_input
from ...meta.hstu.layer_input import Projection
from ...meta.hstu.layer_steps import ProductAndSilu, Silu
from ..norm import norm, norm_backward
from .attention import attention, attention_backward
from .layer_steps import product, product_and_silu, silu
from .steps import AS_OPS, Steps
from .uvqk_views import by_head, q_k_v, side_by_side, u_and_vqk

Forward = layer_input.Forward | layer.Forward
Backward = layer_input.Backward | layer.Backward

# The layer has all of attention's other arguments, under the same names.
_PASSED_ON = [name for name in attention.names if name not in ("q", "k", "v", "cached", "query_offsets")]
passing_on = codegen.keyword_caller(_PASSED_ON)


class TableGradients(NamedTuple):
    position_bias: Tensor | None
    time_bias: Tensor | None


class Room(NamedTuple):
    """Where backward writes uvqk's gradient and its column sums: the whole of each, then its two parts.

    Without any, each step makes its own results, so that backward can be differentiated or transformed.
    """

    duvqk: Any = None
    du: Any = None
    dvqk: Any = None
    sums: Tensor | None = None
    du_sums: Tensor | None = None
    dvqk_sums: Tensor | None = None


def cast_weights(a: Projection) -> None:
    dtype = matmul_dtype(a.x)
    a.uvqk_weight = cast("uvqk_weight", a.uvqk_weight, dtype)
    a.uvqk_bias = None if a.uvqk_bias is None else cast("uvqk_bias", a.uvqk_bias, dtype)


def norm_arguments(a: Projection, kind: Any = norm_meta.Forward, **more: Any) -> Any:
    return kind(a.x, a.norm_weight, a.norm_bias, eps=a.norm_eps, out_dtype=a.uvqk_weight.dtype, **more)


def project(
    a: Projection, normed_x: Tensor, steps: Steps = AS_OPS, into: tuple[Any, Any] = (None, None)
) -> tuple[Tensor, Tensor | None]:
    """uvqk, and with `silu_qkv` the silu of v, q and k."""
    if not a.silu_qkv:
        return product(normed_x, a.uvqk_weight, a.uvqk_bias, out=into[0]), None
    # A transposed weight costs less to copy than the epilogue saves.
    arguments = ProductAndSilu(normed_x, a.uvqk_weight.contiguous(), a.uvqk_bias, a.plain_columns)
    return steps.run(product_and_silu, arguments, *into)


def activated(a: Projection, vqk: Tensor, silu_vqk: Tensor | None) -> Tensor:
    """What attention takes. `silu_vqk` is computed if it is needed and was not saved."""
    if not a.silu_qkv:
        return vqk
    return silu(Silu(vqk)).y if silu_vqk is None else silu_vqk


def attention_arguments(a: Forward, vqk: Tensor, kind: Any = attention_meta.Forward, **more: Any) -> Any:
    return passing_on(a, kind, *q_k_v(a, vqk), **more)


def attend(a: Forward, vqk: Tensor, steps: Steps = AS_OPS, into: Tensor | None = None) -> Tensor:
    """With the heads side by side."""
    (out,) = steps.run(attention, attention_arguments(a, vqk), None if into is None else by_head(a, into))
    # Autograd forbids writing in place to a view that was made inside its function.
    return side_by_side(out, internals.unsafe_view) if into is None else into


def normed_x_of(a: Backward) -> Tensor:
    return norm(norm_arguments(a)).y if a.normed_x is None else a.normed_x


def projection_of(a: Backward, silu_vqk: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """As `project` gave it. uvqk is contiguous however a hook on saved tensors returns it."""
    if a.uvqk is None:
        return project(a, normed_x_of(a))
    return a.uvqk.contiguous(), silu_vqk


def room_in(a: Backward, duvqk: Tensor) -> Room:
    du, dvqk = u_and_vqk(a, duvqk)
    if not a.needs.uvqk_bias:
        return Room(duvqk, du, dvqk)
    sums = duvqk.new_empty(duvqk.shape[1])
    return Room(duvqk, du, dvqk, sums, *u_and_vqk(a, sums))


def table_gradients(a: Any, new: Callable[[Tensor, torch.Size], Tensor]) -> TableGradients:
    """A new tensor for each that is needed."""
    return TableGradients(
        new(a.position_bias, a.position_bias.shape) if a.needs.position_bias else None,
        new(a.time_bias, a.time_bias.shape) if a.needs.time_bias else None,
    )


def through_attention(
    a: Backward, vqk: Tensor, silu_vqk: Tensor | None, du: Tensor, dattn: Tensor, room: Room
) -> tuple[Tensor, TableGradients]:
    """uvqk's gradient, of which u's is given, and the bias tables'."""
    needs = (True, True, True, a.needs.position_bias, a.needs.time_bias, room.sums is not None)
    arguments = attention_arguments(
        a,
        activated(a, vqk, silu_vqk),
        attention_meta.Backward,
        dout=by_head(a, dattn),
        before_silu=vqk if a.silu_qkv else None,
        needs=attention_backward.results(*needs),
    )
    if room.duvqk is None:
        dq, dk, dv, *of_tables, _ = attention_backward(arguments)
        return torch.cat([du, *map(side_by_side, (dv, dq, dk))], 1), TableGradients(*of_tables)  # type: ignore[arg-type]
    tables = table_gradients(a, Tensor.new_empty)
    attention_backward.execute(
        arguments, attention_backward.results(*q_k_v(a, room.dvqk), *tables, room.dvqk_sums)
    )
    return room.duvqk, tables


def norm_gradients(
    a: Backward, dnormed_x: Tensor | None, dskip: Tensor | None = None, needs_sums: bool = False
) -> norm_meta.Gradients:
    if dnormed_x is None:
        return norm_meta.Gradients(x=None, weight=None, bias=None, dskip_sums=None)
    needs = norm_backward.results(
        x=a.needs.x, weight=a.needs.norm_weight, bias=a.needs.norm_bias, dskip_sums=needs_sums
    )
    return norm_backward(
        norm_arguments(a, norm_meta.Backward, stats=a.stats, dy=dnormed_x, dskip=dskip, needs=needs)
    )
