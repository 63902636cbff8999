"""Every public op, written from its documentation with `torch.nn.functional`.

It shares no code with the package. Arithmetic is in the first input's dtype, as eager PyTorch's is.
"""

import bisect
import functools
import itertools

import numpy as np
import torch
import torch.nn.functional as F


def philox(counter, key):
    c = [np.asarray(word, dtype=np.uint64) for word in counter]
    low, shift = np.uint64(2**32 - 1), np.uint64(32)
    for i in range(10):
        k0, k1 = np.uint64((key[0] + i * 0x9E3779B9) % 2**32), np.uint64((key[1] + i * 0xBB67AE85) % 2**32)
        p0, p1 = c[0] * np.uint64(0xD2511F53), c[2] * np.uint64(0xCD9E8D57)
        c = [(p1 >> shift) ^ c[1] ^ k0, p1 & low, (p0 >> shift) ^ c[3] ^ k1, p0 & low]
    return c


def keep_mask(seed, rows, width, p, stream=0):
    row, column = np.meshgrid(np.asarray(rows, dtype=np.int64), np.arange(width), indexing="ij")
    counter = (column // 8, row % 2**32, row // 2**32, np.full_like(row, stream))
    words = philox(counter, (seed % 2**32, seed % 2**64 // 2**32))
    word = np.choose(column % 8 // 2, words).astype(np.int64)
    return torch.from_numpy((word >> (16 * (column % 2))) % 2**16 >= round(p * 2**16))


_cached_mask = functools.lru_cache(maxsize=3)(keep_mask)  # a test asks for the same ones in several dtypes


def _mask(z, p, seed, stream):
    if p == 0:
        return torch.ones_like(z, dtype=torch.bool)
    return _cached_mask(seed, range(z.shape[:-1].numel()), z.shape[-1], p, stream).view(z.shape).to(z.device)


def _drop(z, p, seed, stream=0):
    return torch.where(_mask(z, p, seed, stream), z / (1 - p) if p < 1 else z, 0)


def _affine(z, weight, bias, offset=0.0):
    z = z if weight is None else z * (weight.to(z.dtype) + offset)
    return z if bias is None else z + bias.to(z.dtype)


def _norm(z, eps, rms=False):
    return (F.rms_norm if rms else F.layer_norm)(z, z.shape[-1:], eps=eps)


def norm_mul_dropout(
    x,
    u,
    weight,
    bias,
    eps,
    dropout_ratio,
    training,
    concat_ux=False,
    group_norm=False,
    num_heads=1,
    linear_dim=-1,
    seed=None,
    concat_u=False,
    concat_x=False,
    silu_u=False,
    mul_u_activation_type="none",
):
    p, u = dropout_ratio * training, u.to(x.dtype)
    if group_norm:
        per_head = [t if t is None else t[:, None] for t in (weight, bias)]
        heads = x.reshape(*x.shape[:-1], num_heads, x.shape[-1] // num_heads)
        normed = _affine(_norm(heads, eps), *per_head).reshape(x.shape)
    else:
        normed = _affine(_norm(x, eps), weight, bias)
    activation = {"none": lambda z: z, "silu": F.silu, "sigmoid": F.sigmoid}[mul_u_activation_type]
    blocks = [_drop(F.silu(u) if silu_u else u, p, seed, 1)] if concat_ux or concat_u else []
    blocks += [_drop(x, p, seed, 2)] if concat_ux or concat_x else []
    return torch.cat([*blocks, _drop(normed * activation(u), p, seed)], -1)


layer_norm_mul_dropout = norm_mul_dropout
group_norm_mul_dropout = functools.partial(norm_mul_dropout, group_norm=True)


def layer_norm(x, weight=None, bias=None, eps=1e-5, weight_offset=0.0, out_dtype=None):
    return _affine(_norm(x, eps), weight, bias, weight_offset).to(out_dtype or x.dtype)


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5, scale=None, shift=None, silu=False):
    z = _norm(x.unflatten(1, (num_groups, -1)).flatten(2), eps).reshape(x.shape)
    z = _affine(z.movedim(1, -1), weight, bias).movedim(0, -2)  # which ends in [N, C]
    z = _affine(z, scale, shift, offset=1.0).movedim((-2, -1), (0, 1))
    return F.silu(z) if silu else z


def channel_norm(x, weight=None, bias=None, eps=1e-6, center=True, silu=False):
    z = _affine(_norm(x.movedim(1, -1), eps, rms=not center), weight, bias).movedim(-1, 1)
    return F.silu(z) if silu else z


def swish_layer_norm(x, weight=None, bias=None, eps=1e-5):
    return x * layer_norm(x, weight, bias, eps).sigmoid()


def rms_norm(
    x, weight=None, eps=1e-5, silu=False, weight_offset=0.0, round_before_weight=False, out_dtype=None
):
    y = _affine(_norm(x, eps, rms=True), weight, None, weight_offset)
    return (F.silu(y) if silu else y).to(out_dtype or x.dtype)


def _residual_out(total, residual, residual_in_fp32):
    if residual is None:
        return total.float() if residual_in_fp32 else total
    return total.to(residual.dtype)


def _dropout_add_norm(
    rms,
    x0,
    residual,
    weight,
    bias,
    dropout_p,
    epsilon,
    rowscale=None,
    layerscale=None,
    x0_subset=None,
    out_subset=None,
    rowscale_const=1.0,
    out_numrows=0,
    prenorm=False,
    residual_in_fp32=False,
    return_dropout_mask=False,
    weight_offset=0.0,
    out_dtype=None,
    seed=None,
    round_sum=False,
    round_before_weight=False,
):
    factor = rowscale_const if x0_subset is not None else 1.0
    if rowscale is not None:
        factor = rowscale.to(x0.dtype).reshape(*x0.shape[:-1], 1)
    total = _affine(_drop(x0 * factor, dropout_p, seed), layerscale, None)
    width = x0.shape[-1]
    if x0_subset is not None:
        index = x0_subset.flatten().long()
        stream = x0.new_zeros(len(index), width)
        stream[index > 0] = total.reshape(-1, width)[index[index > 0] - 1]
        total = stream.view(-1, *x0.shape[1:]) if x0.shape[1:].numel() else total
    if residual is not None:
        total = total + residual.to(x0.dtype).reshape(total.shape)
    normalized = total
    if out_subset is not None and total.numel():
        order = out_subset.flatten().argsort()
        normalized = total.reshape(-1, width)[order[len(order) - out_numrows :]].view(-1, *x0.shape[1:])
    out = _affine(_norm(normalized, epsilon, rms), weight, bias, weight_offset)
    mask = _mask(x0, dropout_p, seed, 0).to(torch.uint8)
    total = _residual_out(total, residual, residual_in_fp32) if prenorm else None
    return out.to(out_dtype or x0.dtype), total, mask if return_dropout_mask else None


def _parallel(
    rms,
    x0,
    x1,
    residual,
    weight0,
    bias0,
    weight1,
    bias1,
    dropout_p,
    epsilon,
    prenorm=False,
    residual_in_fp32=False,
    return_dropout_mask=False,
    weight_offset=0.0,
    out_dtype=None,
    seed=None,
    round_sum=False,
    round_before_weight=False,
):
    total = _drop(x0, dropout_p, seed)
    total = total if x1 is None else total + _drop(x1, dropout_p, seed, 1)
    total = total if residual is None else total + residual.to(x0.dtype)
    normed = _norm(total, epsilon, rms)
    out0 = _affine(normed, weight0, bias0, weight_offset).to(out_dtype or x0.dtype)
    out1 = None if weight1 is None else _affine(normed, weight1, bias1, weight_offset).to(out0.dtype)
    masks = [
        _mask(x0, p, seed, stream) for stream, p in enumerate((dropout_p, 0 if x1 is None else dropout_p))
    ]
    masks = [mask.to(torch.uint8) if return_dropout_mask else None for mask in masks]
    return out0, out1, _residual_out(total, residual, residual_in_fp32) if prenorm else None, *masks


dropout_add_layer_norm = dropout_add_layer_norm_subset = functools.partial(_dropout_add_norm, False)
dropout_add_rms_norm = dropout_add_rms_norm_subset = functools.partial(_dropout_add_norm, True)
dropout_add_layer_norm_parallel_residual = functools.partial(_parallel, False)
dropout_add_rms_norm_parallel_residual = functools.partial(_parallel, True)


def _add_modulated(rms, x, residual, gate, scale, shift, weight=None, bias=None, eps=1e-6, out_dtype=None):
    total = _affine(x, gate, residual).to(residual.dtype)
    return _modulated(rms, total.to(x.dtype), scale, shift, weight, bias, eps, out_dtype), total


def _modulated(rms, x, scale, shift, weight=None, bias=None, eps=1e-6, out_dtype=None):
    return _affine(_affine(_norm(x, eps, rms), weight, bias), scale, shift, 1.0).to(out_dtype or x.dtype)


modulated_layer_norm, modulated_rms_norm = [functools.partial(_modulated, rms) for rms in (False, True)]
add_modulated_layer_norm = functools.partial(_add_modulated, False)
add_modulated_rms_norm = functools.partial(_add_modulated, True)


def gated_rms_norm(
    x,
    gate,
    weight=None,
    eps=1e-5,
    group_size=-1,
    norm_before_gate=True,
    activation="silu",
    weight_offset=0.0,
    round_before_weight=False,
    out_dtype=None,
):
    factor = 1 if gate is None else getattr(F, activation)(gate.to(x.dtype))
    z = x if norm_before_gate else x * factor
    groups = z.unflatten(-1, (-1, z.shape[-1] if group_size == -1 else group_size))
    y = _affine(_norm(groups, eps, rms=True).flatten(-2), weight, None, weight_offset)
    return (y * factor if norm_before_gate else y).to(out_dtype or x.dtype)


def rope(x, cos, sin, interleaved=False, half_tables=False, positions=None):
    size = cos.shape[-1] * (2 if half_tables else 1)
    column = torch.arange(size, device=x.device)
    partner = column ^ 1 if interleaved else column.roll(size // 2)
    turned = torch.where(partner > column, -x[..., partner], x[..., partner])

    def for_each_column(table):
        table = table.to(x.dtype) if positions is None else table.to(x.dtype)[positions]
        pair = column // 2 if interleaved else torch.minimum(column, partner)
        return (table[..., pair] if half_tables else table)[..., None, :]

    return torch.cat(
        [x[..., :size] * for_each_column(cos) + turned * for_each_column(sin), x[..., size:]], -1
    )


def rms_norm_rope(
    x,
    weight,
    cos,
    sin,
    eps=1e-6,
    across_heads=False,
    weight_offset=0.0,
    round_before_weight=False,
    **rotation,
):
    n = F.rms_norm(x, x.shape[-2 if across_heads else -1 :], eps=eps)
    n = _affine(n, weight if weight is None else weight.reshape(-1, x.shape[-1]), None, weight_offset)
    return rope(n, cos, sin, **rotation)


def in_groups(y, group_size):
    """[rows, groups, columns]"""
    return y.reshape(-1, y.shape[-1]).unflatten(1, (-1, y.shape[-1] if group_size == -1 else group_size))


def float8_scale(largest, power_of_two):
    scale = (largest.double() / 448).float().clamp(min=1 / (448 * 512))
    if not power_of_two:
        return scale
    mantissa, _ = torch.frexp(scale)
    return torch.where(scale.isfinite() & (mantissa > 0.5), scale / mantissa, scale)


def quantize(y, group_size=-1, power_of_two=False):
    groups = in_groups(y, group_size)
    scale = float8_scale(groups.abs().amax(2), power_of_two)
    return (groups / scale[..., None]).to(torch.float8_e4m3fn).reshape(y.shape), scale


def before_float8(rms, dtype, x, residual=None, weight=None, bias=None, eps=1e-6, weight_offset=0.0):
    """y, computed in that dtype and not yet rounded, and residual_out."""
    total = None if residual is None else (x.double() + residual.double()).to(residual.dtype)
    normed = _norm((x if total is None else total).to(dtype), eps, rms)
    return _affine(normed, weight, bias, weight_offset), total


def _norm_fp8(rms, x, group_size=-1, power_of_two=False, **others):
    y, total = before_float8(rms, x.dtype, x, **others)
    return *quantize(y, group_size, power_of_two), total


layer_norm_fp8, rms_norm_fp8 = [functools.partial(_norm_fp8, rms) for rms in (False, True)]


def sandwich_rms_norm(x, residual, weight0, weight1, eps=1e-6, weight_offset=0.0, round_before_weight=False):
    total = (residual + rms_norm(x, weight0, eps, weight_offset=weight_offset)).to(residual.dtype)
    return rms_norm(total.to(x.dtype), weight1, eps, weight_offset=weight_offset), total


def positions(n, targets, context):
    c = max(context - 1, 0)
    m = n - targets - c
    return np.minimum(np.maximum(np.arange(n) - c, 0), m), m


def time_buckets(query_times, key_times, time_boundaries):
    """In Python's integers, which are exact."""
    boundaries, keys = time_boundaries.tolist(), key_times.tolist()
    rows = [[bisect.bisect_right(boundaries, abs(t - u)) for u in keys] for t in query_times.tolist()]
    return torch.tensor(rows, dtype=torch.int64).view(len(query_times), len(key_times))


def attention_mask(n, targets=0, causal=True, window=0, context=0, full=0):
    pos, m = positions(n, targets, context)
    row, column = pos[:, None], pos[None, :]
    d = row - column if causal else abs(row - column)
    near = (window == 0) | (d <= window) | ((full > 0) & (row >= m - full))
    return torch.from_numpy(
        np.eye(n, dtype=bool) | ((d > 0) & near) | ((context > 0) & (row == 0) & (column < m))
    )


def hstu_mha(
    max_seq_len,
    alpha,
    q,
    k,
    v,
    seq_offsets,
    causal=True,
    dropout_pr=0.0,
    training=True,
    num_targets=None,
    max_attn_len=0,
    contextual_seq_len=0,
    min_full_attn_seq_len=0,
    sort_by_length=False,
    scaling_seqlen=-1,
    key_ranges=None,
    position_bias=None,
    time_bias=None,
    time_boundaries=None,
    query_times=None,
    key_times=None,
):
    mask = torch.zeros(len(q), len(q), dtype=torch.bool)
    distances, buckets = torch.zeros(2, len(q), len(q), dtype=torch.int64)
    for b, (start, end) in enumerate(itertools.pairwise(seq_offsets.tolist())):
        targets = 0 if num_targets is None else int(num_targets[b])
        mask[start:end, start:end] = attention_mask(
            end - start, targets, causal, max_attn_len, contextual_seq_len, min_full_attn_seq_len
        )
        own, j = slice(start, end), torch.arange(end - start)
        if key_ranges is not None:
            low, high = key_ranges[own].cpu().permute(2, 1, 0)[..., None]
            mask[own, own] &= ((low <= j) & (j < high)).any(0)
        pos = torch.from_numpy(positions(end - start, targets, contextual_seq_len)[0])
        distances[own, own] = pos[None, :] - pos[:, None]
        if time_bias is not None:
            buckets[own, own] = time_buckets(query_times[own], key_times[own], time_boundaries)
    scores = torch.einsum("iha,jha->hij", q, k) * alpha
    # Through float64, or autograd would add up a table's gradient in the table's own dtype.
    if position_bias is not None:
        middle = len(position_bias) // 2
        scores = scores + position_bias.double()[distances.clamp(-middle, middle) + middle].to(q.dtype)
    if time_bias is not None:
        scores = scores + time_bias.double()[buckets].to(q.dtype)
    weights = F.silu(scores) * mask.to(q.device)
    return torch.einsum("hij,jhv->ihv", weights, v) / (scaling_seqlen if scaling_seqlen > 0 else max_seq_len)


def last_rows(seq_offsets, counts):
    ends = seq_offsets[1:].tolist()
    rows = [row for end, count in zip(ends, counts, strict=True) for row in range(end - count, end)]
    return torch.tensor(rows, dtype=torch.int64, device=seq_offsets.device)


def padded_to(count, tensor):
    return torch.cat([tensor, tensor.new_zeros(count - len(tensor), *tensor.shape[1:])])


def delta_hstu_mha(max_seq_len, alpha, delta_q, k, v, seq_offsets, query_offsets=None, **options):
    batch = len(seq_offsets) - 1
    counts = [len(delta_q) // batch] * batch if query_offsets is None else query_offsets.diff().tolist()
    rows = last_rows(seq_offsets, counts)

    def spread(tensor):
        return tensor.new_zeros(len(k), *tensor.shape[1:]).index_put([rows], tensor[: len(rows)])

    options |= {name: spread(options[name]) for name in ("key_ranges", "query_times") if name in options}
    out = hstu_mha(max_seq_len, alpha, spread(delta_q), k, v, seq_offsets, **options)
    return padded_to(len(delta_q), out[rows])


def paged_hstu_mha(scaling_seqlen, alpha, seq_offsets, page_table, cache_lengths, **given):
    caches = dict(k="k_cache", v="v_cache", key_times="time_cache")
    caches = {name: given.pop(cache) for name, cache in caches.items() if cache in given}
    per_token = {name: [] for name in given.keys() & {*caches, "q", "key_ranges", "query_times"}}
    rows, offsets = [], [0]
    for b, (start, end) in enumerate(itertools.pairwise(seq_offsets.tolist())):
        p = torch.arange(int(cache_lengths[b]) if end > start else 0, device=page_table.device)
        for name, pieces in per_token.items():
            new, size = given[name][start:end], caches["k"].shape[1]
            old = caches[name][page_table[b, p // size], p % size] if name in caches else None
            pieces += [new.new_zeros(len(p), *new.shape[1:]) if old is None else old, new]
        offsets.append(offsets[-1] + len(p) + end - start)
        rows += range(offsets[-1] - (end - start), offsets[-1])
    whole = given | {name: torch.cat([given[name][:0], *pieces]) for name, pieces in per_token.items()}
    if given.get("num_targets") is not None:
        whole["num_targets"] = given["num_targets"].minimum(seq_offsets.diff())
    out = hstu_mha(scaling_seqlen, alpha, seq_offsets=torch.tensor(offsets), **whole)[rows]
    return padded_to(len(given["q"]), out)


def append_to_cache(cache, values, seq_offsets, page_table, cache_lengths, num_targets=None):
    size = cache.shape[1]
    for b, (start, end) in enumerate(itertools.pairwise(seq_offsets.tolist())):
        for row in range(start, end - (0 if num_targets is None else int(num_targets[b]))):
            p = int(cache_lengths[b]) + row - start
            cache[int(page_table[b, p // size]), p % size] = values[row]


def hstu_compute_uqvk(
    x,
    norm_weight,
    norm_bias,
    norm_eps,
    num_heads,
    attn_dim,
    hidden_dim,
    uvqk_weight,
    uvqk_bias,
    silu_qkv=False,
):
    # The formula rounds the normalized x once.
    normed = layer_norm(x.to(torch.promote_types(x.dtype, torch.float32)), norm_weight, norm_bias, norm_eps)
    t = F.linear(
        normed.to(x.dtype), uvqk_weight.to(x.dtype).T, None if uvqk_bias is None else uvqk_bias.to(x.dtype)
    )
    u, v, q, k = t.split([num_heads * size for size in (hidden_dim, hidden_dim, attn_dim, attn_dim)], 1)
    q, k, v = [F.silu(z) if silu_qkv else z for z in (q, k, v)]
    return F.silu(u), *[z.reshape(len(x), num_heads, z.shape[1] // num_heads) for z in (q, k, v)]


def hstu_preprocess_and_attention(
    x,
    norm_weight,
    norm_bias,
    norm_eps,
    num_heads,
    attn_dim,
    hidden_dim,
    uvqk_weight,
    uvqk_bias,
    max_seq_len,
    attn_alpha,
    recompute_uvqk_in_backward,
    recompute_normed_x_in_backward,
    prefill=False,
    silu_qkv=False,
    **attention,
):
    u, q, k, v = hstu_compute_uqvk(
        x, norm_weight, norm_bias, norm_eps, num_heads, attn_dim, hidden_dim, uvqk_weight, uvqk_bias, silu_qkv
    )
    attn = hstu_mha(max_seq_len, attn_alpha, q, k, v, **attention).flatten(1)
    return u, attn, k if prefill else None, v if prefill else None


def hstu_compute_output(
    attn, u, x, norm_weight, norm_bias, norm_eps, output_weight, recompute_y_in_backward=False, **gate
):
    y = norm_mul_dropout(attn, u, norm_weight, norm_bias, norm_eps, **gate)
    return x + y.to(x.dtype) @ output_weight.to(x.dtype)


def hstu_layer(
    x,
    scaling_seqlen,
    input_norm_weight,
    input_norm_bias,
    uvqk_weight,
    uvqk_bias,
    output_norm_weight,
    output_norm_bias,
    output_weight,
    num_heads,
    attn_dim,
    hidden_dim,
    output_bias=None,
    alpha=None,
    norm_eps=1e-6,
    dropout_ratio=0.0,
    training=True,
    concat_ux=True,
    group_norm=False,
    silu_qkv=False,
    recompute_normed_x=False,
    recompute_uvqk=False,
    recompute_y=False,
    seed=None,
    query_offsets=None,
    query_rows=0,
    **attention,
):
    sizes = num_heads, attn_dim, hidden_dim
    u, *qkv = hstu_compute_uqvk(
        x, input_norm_weight, input_norm_bias, norm_eps, *sizes, uvqk_weight, uvqk_bias, silu_qkv
    )
    attn = hstu_mha(scaling_seqlen, attn_dim**-0.5 if alpha is None else alpha, *qkv, **attention).flatten(1)
    if query_offsets is not None:
        rows = last_rows(attention["seq_offsets"], query_offsets.diff().tolist())
        attn, u, x = attn[rows], u[rows], x[rows]
    gate = dict(dropout_ratio=dropout_ratio, training=training, seed=seed, concat_ux=concat_ux)
    gate |= dict(group_norm=group_norm, num_heads=num_heads)
    out = hstu_compute_output(
        attn, u, x, output_norm_weight, output_norm_bias, norm_eps, output_weight, **gate
    )
    out = out if output_bias is None else (out + output_bias).to(x.dtype)
    return out if query_offsets is None else padded_to(query_rows, out)


def _sequences(values, offsets, others):
    if offsets is None:
        batch = len(others) - 1
        offsets = torch.arange(batch + 1) * (len(values) // max(batch, 1))
    return [values[start:end] for start, end in itertools.pairwise(offsets.tolist())]


def _padded(pieces, rows, like):
    joined = torch.cat([like[:0], *pieces])
    return torch.cat([joined, like.new_zeros(rows - len(joined), *like.shape[1:])])


def concat_2D_jagged(values_left, values_right, offsets_left=None, offsets_right=None):
    lefts = _sequences(values_left, offsets_left, offsets_right)
    rights = _sequences(values_right, offsets_right, offsets_left)
    pieces = itertools.chain(*zip(lefts, rights, strict=True))
    return _padded(pieces, len(values_left) + len(values_right), values_left)


def split_2D_jagged(values, total_len_left, total_len_right, offsets_left=None, offsets_right=None):
    lefts = _sequences(range(total_len_left), offsets_left, offsets_right)
    rights = _sequences(range(total_len_right), offsets_right, offsets_left)
    lengths = [len(piece) for pair in zip(lefts, rights, strict=True) for piece in pair]
    pieces = values.split([*lengths, len(values) - sum(lengths)])[:-1]
    return _padded(pieces[::2], total_len_left, values), _padded(pieces[1::2], total_len_right, values)


def slice_2D_jagged(values, offsets, starts, out_offsets, total_len):
    slices = zip(_sequences(values, offsets, None), starts.tolist(), out_offsets.diff().tolist(), strict=True)
    return _padded([rows[start : start + count] for rows, start, count in slices], total_len, values)


def add_position_embeddings(
    x,
    seq_offsets,
    position_weight,
    *,
    alpha=1.0,
    from_end=False,
    num_targets=None,
    contextual_seq_len=0,
    cache_lengths=None,
    time_weight=None,
    time_boundaries=None,
    timestamps=None,
    query_times=None,
    dropout_ratio=0.0,
    training=True,
    seed=None,
):
    positions, ages, context = [], [], contextual_seq_len
    for b, (start, end) in enumerate(itertools.pairwise(seq_offsets.tolist())):
        history = max(end - start - (0 if num_targets is None else int(num_targets[b])), 0)
        cached = 0 if cache_lengths is None else int(cache_lengths[b])
        for i in range(end - start):
            backwards = i if i < context else max(history - i, 0) + context
            positions.append(
                min(backwards if from_end else min(i, history) + cached, len(position_weight) - 1)
            )
        if timestamps is not None and end > start:
            ages += (
                (timestamps[end - 1] if query_times is None else query_times[b]) - timestamps[start:end]
            ).tolist()
    z = alpha * x[: len(positions)] + position_weight[positions].to(x.dtype)
    if time_weight is not None:
        boundaries = time_boundaries.tolist()
        z = z + time_weight[[bisect.bisect_right(boundaries, age) for age in ages]].to(x.dtype)
    z, p = _padded([z], len(x), x), dropout_ratio if training else 0.0
    return _drop(z, p, seed)


def sampled_softmax_loss(queries, table, positives, negatives, temperature=1.0, *, normalize=True, eps=1e-6):
    """Like PyTorch's losses under autocast, it computes in float32 at least."""
    dtype, (real,) = (
        torch.promote_types(queries.dtype, torch.float32),
        (positives >= 0).nonzero(as_tuple=True),
    )
    rows = torch.cat([positives[real, None].long(), negatives[real].long()], 1)
    items = table.to(dtype)[rows]
    items = F.normalize(items, dim=2, eps=eps) if normalize else items
    logits = torch.einsum("td,trd->tr", queries[real].to(dtype), items) / temperature
    logits = logits.masked_fill(F.pad(rows[:, 1:] == rows[:, :1], (1, 0)), -torch.inf)
    losses = F.cross_entropy(logits, torch.zeros_like(real), reduction="none")
    return losses.new_zeros(len(queries)).index_put([real], losses)


def gated_mlp(x, gate_weight, up_weight, down_weight, activation="silu"):
    gate, up = F.linear(x, gate_weight.to(x.dtype)), F.linear(x, up_weight.to(x.dtype))
    activated = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
    return F.linear(activated * up, down_weight.to(x.dtype))


def rms_norm_mlp(x, residual, norm_weight, eps=1e-6, weight_offset=0.0, **mlp):
    total = x if residual is None else (x + residual).to(residual.dtype)
    normed = _affine(_norm(total, eps, rms=True), norm_weight, None, weight_offset)
    return (total + gated_mlp(normed.to(x.dtype), **mlp)).to(total.dtype)
