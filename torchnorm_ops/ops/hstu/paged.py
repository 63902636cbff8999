"""Serving from a paged cache."""

from torch import Tensor

from ...library.autocast import cast, is_autocast_on
from ...library.autograd import refuse_gradient
from ...library.family import from_kernels
from ...library.in_place_op import InPlaceOp
from ...library.kernel_op import KernelOp
from ...library.lowering import EMBEDDED
from ...library.ordering import after_readers, note_reader
from ...library.public import public_op
from ...library.sharding import Rule
from ...meta.checks import FLOATS
from ...meta.common import Mutated, SymInt
from ...meta.hstu import paged as meta
from ...meta.hstu.attention import ExtraKeywords, Results
from ...reference import append, padded_attention, paged


def _in_a_cache(a: object, name: str, dim: int) -> int | None:
    """A cache has two dimensions in place of the tokens' one."""
    return dim + 1 if name in ("cache", "k_cache", "v_cache") else None


paged_attention = KernelOp(
    "_paged_hstu_attention",
    meta.Attend,
    Results,
    check=meta.check_attend,
    allocate=meta.allocate_attend,
    formula=paged.results,
    traced_formula=padded_attention.paged_results,
    prepare=from_kernels("attention.portable.launch.prepare_forward"),
    lowering=EMBEDDED.without_onnx(),
    shard=Rule(("q", "k", "v"), allows=lambda a, dim: dim == 1, matching=_in_a_cache),  # by head
)
refuse_gradient(paged_attention, "paged_hstu_mha serves inference and has no backward: call it under no_grad")

place_tokens = KernelOp(
    "_place_tokens",
    meta.Place,
    meta.Places,
    allocate=meta.allocate_places,
    formula=append.places,
    traced_formula=append.traced_places,
    prepare=from_kernels("places.prepare"),
    any_dtype=True,
)
append_tokens: InPlaceOp[meta.Append, meta.NoResults] = InPlaceOp(
    "_append_to_cache",
    meta.Append,
    meta.NoResults,
    check=meta.check_append,
    allocate=meta.allocate_append,
    formula=append.write,
    traced_formula=lambda a: append.write_to_places(a, place_tokens(meta.Place.of(a)).places),
    prepare=from_kernels("append.prepare"),
    shard=Rule(("values",), allows=lambda a, dim: dim > 0, matching=_in_a_cache, written="cache"),
)


@public_op("paged_hstu_mha")
def paged_hstu_mha(
    scaling_seqlen: SymInt,
    alpha: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_lengths: Tensor,
    *,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    time_cache: Tensor | None = None,
    **extras: ExtraKeywords,
) -> Tensor:
    """Σ silu(alpha·q[i]·k[j] + bias(i, j))·v[j] / scaling_seqlen: causal `hstu_mha` for the new tokens.

    Sequence b is its `cache_lengths[b]` cached tokens, then its rows of q, k and v. There is no backward.
    """
    if is_autocast_on(q) and k_cache.dtype in FLOATS:  # the cache sets the dtype, since it is never copied
        q, k, v = [cast(name, new, k_cache.dtype) for name, new in dict(q=q, k=k, v=v).items()]
    a = meta.Attend(
        q,
        k,
        v,
        seq_offsets=seq_offsets,
        num_targets=num_targets,
        alpha=alpha,
        scaling_seqlen=scaling_seqlen,
        max_attn_len=max_attn_len,
        contextual_seq_len=contextual_seq_len,
        min_full_attn_seq_len=min_full_attn_seq_len,
        k_cache=k_cache,
        v_cache=v_cache,
        page_table=page_table,
        cache_lengths=cache_lengths,
        time_cache=time_cache,
        **extras,
    )
    out = paged_attention(a).out
    note_reader(out, k_cache, v_cache, time_cache)
    return out


@public_op("append_to_cache", returns="()")
def append_to_cache(
    cache: Mutated,
    values: Tensor,
    seq_offsets: Tensor,
    page_table: Tensor,
    cache_lengths: Tensor,
    num_targets: Tensor | None = None,
) -> None:
    """cache[page_table[b, p // size], p % size] = sequence b's values, with p from `cache_lengths[b]` on.

    Targets are left out, and `cache_lengths` is left as it is.
    """
    after = after_readers(cache)
    append_tokens(meta.Append(values, cache, seq_offsets, page_table, cache_lengths, num_targets, after))
