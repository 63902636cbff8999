"""Views of a projection's columns, which are [u | v | q | k], each with its heads side by side.

Where nothing has to see them being made, they skip the dispatcher, to save host time.
"""

from collections.abc import Callable

from torch import Tensor

from ...internals import is_untracked, quick_view
from ...meta.hstu.layer_input import Projection


def by_head(a: Projection, t: Tensor) -> Tensor:
    tokens, width = t.shape
    size = width // a.num_heads
    if not is_untracked(t):
        return t.view(tokens, a.num_heads, size)
    stride, step = t.stride()
    return quick_view(t, (tokens, a.num_heads, size), (stride, size * step, step), 0)


def side_by_side(t: Tensor, view: Callable[[Tensor, tuple[int, ...]], Tensor] = Tensor.reshape) -> Tensor:
    tokens, heads, size = t.shape
    return view(t, (tokens, heads * size))


def u_and_vqk(a: Projection, uvqk: Tensor) -> tuple[Tensor, ...]:
    """Along the last dimension."""
    u_width, vqk_width = a.num_heads * a.hidden_dim, a.num_heads * (a.hidden_dim + 2 * a.attn_dim)
    (*rows, width), strides = uvqk.shape, uvqk.stride()
    if not is_untracked(uvqk) or width != u_width + vqk_width:  # the split refuses a wrong width
        return uvqk.split_with_sizes([u_width, vqk_width], -1)
    u = quick_view(uvqk, (*rows, u_width), strides, 0)
    return u, quick_view(uvqk, (*rows, vqk_width), strides, u_width * strides[-1])


def q_k_v(a: Projection, vqk: Tensor) -> tuple[Tensor, ...]:
    v_width, qk_width = a.num_heads * a.hidden_dim, a.num_heads * a.attn_dim
    if not is_untracked(vqk):
        v, q, k = vqk.split_with_sizes([v_width, qk_width, qk_width], 1)
        return by_head(a, q), by_head(a, k), by_head(a, v)
    tokens, (stride, step) = vqk.shape[0], vqk.stride()
    qk_layout = (tokens, a.num_heads, a.attn_dim), (stride, a.attn_dim * step, step)
    return (
        quick_view(vqk, *qk_layout, v_width * step),
        quick_view(vqk, *qk_layout, (v_width + qk_width) * step),
        quick_view(vqk, (tokens, a.num_heads, a.hidden_dim), (stride, a.hidden_dim * step, step), 0),
    )
