"""Launches every kernel setting that this GPU can get, for `compute-sanitizer` to watch.

With the arguments INDEX COUNT, it does only that share of the work. A third names one kind of job.
"""

import itertools
import sys
from unittest import mock

import table
import torch
from attention_inputs import (
    BOUNDARIES,
    INT64,
    LAYER,
    batch,
    indices,
    last_queries,
    random_ranges,
    sized,
    with_biases,
)
from compare import call, run
from gather_inputs import EMBED, SOFTMAX, embedded, moves, sampled
from launches import attention_kernel, five_products, matmul_kernel, without_assertions
from pages import CACHES, paged
from rope_inputs import BY_POSITION
from spatial_inputs import CHANNEL, GROUP, image

from torchnorm_ops.kernels.attention.work import tiling as attention_tiling
from torchnorm_ops.meta.hstu.layer_steps import ProductAndSilu
from torchnorm_ops.meta.hstu.paged import Append, Place
from torchnorm_ops.meta.mlp.matmuls import Gated, GateGradients, WithSkip
from torchnorm_ops.ops.hstu import layer_steps
from torchnorm_ops.ops.hstu.paged import place_tokens
from torchnorm_ops.ops.mlp import matmuls

MHA, DELTA = table.Sample(table.entry("hstu_mha")), table.Sample(table.entry("delta_hstu_mha"))
LENGTHS = ([100, 0, 151], [701, 333], [2501, 2100])
MASK = dict(max_attn_len=70, contextual_seq_len=5, min_full_attn_seq_len=9)
WIDTHS = (3, 128, 300, 768, 2560, 4096, 5120, 7168, 8192, 12288, 14336, 14368, 16384, 40001)


def attention(dtype, precision, size, masked):
    torch.set_float32_matmul_precision(precision)
    choose = attention_tiling.forward
    for lengths, traced in itertools.product(LENGTHS, (False, True)):
        data, offsets = table.Data(dtype=dtype, device="cuda"), torch.tensor([0, *lengths]).cumsum(0).cuda()
        arguments = {name: data.randn(sum(lengths), 2, size) for name in "qkv"}
        arguments |= dict(max_seq_len=9, alpha=0.1, seq_offsets=offsets)
        arguments |= MASK | dict(num_targets=torch.full_like(offsets[1:], 40)) if masked else {}
        for op in table.KERNEL_OPS:
            op.prepared.clear()
        with (
            attention_kernel(hopper=False),
            mock.patch.object(
                attention_tiling, "forward", lambda *a, t=traced: choose(*a[:-1], a[-1]._replace(traced=t))
            ),
        ):
            run(MHA, arguments)
    call(DELTA.op, dict(delta_q=arguments.pop("q")[:6].clone(), **arguments))


def hopper(sizes, dtype, mask):
    """Enough items that each SM comes back to a slot. In float16, some get a second attempt."""
    arguments = batch([333, 0, 1, 70] * 16, "cuda", padding=3, heads=3, sizes=sizes, dtype=dtype, **mask)
    arguments["v"][::50] *= 8000
    with attention_kernel(hopper=True):
        run(MHA, arguments, cotangent=lambda result, _: torch.randn_like(result))


def five(sizes, mask):
    """Each head's cells are used again, and each SM comes back to every slot."""
    arguments = batch(
        [700, 0, 1, 70] * 8, "cuda", padding=3, heads=7, sizes=sizes, dtype=torch.bfloat16, **mask
    )
    with attention_kernel(hopper=True), five_products():
        run(MHA, arguments)


def ranges_and_biases(size, dtype, boundaries, mask):
    """Without boundaries there is no bias, and the Hopper kernel serves. Some values are out of all order."""
    arguments = batch([333, 0, 1, 70] * 4, "cuda", heads=2, sizes=(size, size), dtype=dtype, **mask)
    arguments["key_ranges"] = random_ranges(indices(arguments), 3, seed=size, edge=64)
    if boundaries is not None:
        arguments = with_biases(arguments, boundaries=boundaries)
    for name in ("key_ranges", "query_times", "key_times", "time_bias", "position_bias", "time_boundaries"):
        if name in arguments:  # a tensor of its own, so that a read past its end is seen
            arguments[name] = arguments[name].clone()
    for name in arguments.keys() & {"key_ranges", "query_times", "key_times"}:
        arguments[name].view(-1)[::50].random_(INT64.min, INT64.max)
    with attention_kernel(hopper=True):
        run(MHA, arguments)
    arguments.pop("causal", None)
    last = {name: arguments[name][:16].clone() for name in arguments.keys() & {"key_ranges", "query_times"}}
    call(DELTA.op, dict(delta_q=arguments.pop("q")[:16].clone(), **arguments | last))


def last_rows(size, use_hopper, extras):
    """With offsets that are right, and then with some that are not."""
    whole = batch(
        [333, 0, 1, 70] * 4, "cuda", [40] * 16, heads=2, sizes=(size, size), dtype=torch.bfloat16, **MASK
    )
    if extras:
        whole["key_ranges"] = random_ranges(indices(whole), 2, seed=size, edge=64)
    if extras and not use_hopper:
        whole = with_biases(whole)
    arguments = last_queries(whole, [200, 0, 0, 70, 1, 0, 1, 0] * 2, padding=3)
    arguments = {
        name: value.clone() if torch.is_tensor(value) else value for name, value in arguments.items()
    }
    with (
        attention_kernel(use_hopper),
        mock.patch.object(attention_tiling, "serving_class", lambda _: "many queries"),
    ):
        run(DELTA, arguments)
        for bad in (INT64.min, 300, INT64.max):
            run(
                DELTA,
                arguments
                | dict(query_offsets=arguments["query_offsets"].index_fill(0, torch.tensor(3).cuda(), bad)),
            )


def serving(size, dtype, page_size, extras):
    """Split tiles, with pages and lengths that are out of range. Then every new token is appended."""
    for new in ([1, 0, 1, 70, 3], [600, 900, 700, 600, 1]):
        whole = batch([2500, 900, 701, 600, 40], "cuda", [1] * 5, heads=2, sizes=(size, size), dtype=dtype)
        if extras:
            whole = (
                with_biases(whole) | MASK | dict(key_ranges=random_ranges(indices(whole), 2, size, edge=64))
            )
        arguments = paged(whole, new, page_size, padding=3, room=100)
        arguments["page_table"][:, 1:3] = torch.tensor([-1, len(arguments["k_cache"])])
        arguments["cache_lengths"][[2, 4]] = torch.tensor([INT64.max, -5], device="cuda")
        call(torch.ops.normops.paged_hstu_mha, arguments)
        where = [arguments[name] for name in ("seq_offsets", "page_table", "cache_lengths", "num_targets")]
        for name in arguments.keys() & CACHES:
            torch.ops.normops.append_to_cache(arguments[CACHES[name]], arguments[name], *where)
        place_tokens(Place.of(Append(arguments["k_cache"], arguments["k"], *where)))
    call(MHA.op, batch([2100], "cuda", heads=2, sizes=(size, size), dtype=dtype, **MASK))


def layer(size, is_hopper, flags):
    """With a width that 8 divides, cuBLAS would pick kernels that crash the race check."""
    arguments = sized(3, size, size, *flags, tokens=1000, width=300, dtype=torch.bfloat16, device="cuda")
    with attention_kernel(is_hopper):
        run(table.Sample(LAYER), arguments)


def matmul(depth, width):
    """Only the ops of our own matmuls, so that the race check meets no kernel of cuBLAS."""
    data = table.Data(dtype=torch.bfloat16, device="cuda")
    x, weight, rows = data.randn(5001, depth), data.randn(width, depth), data.randn(5001, width)
    with matmul_kernel(hopper=True):
        matmuls.gated(Gated(x, weight, weight, "silu", keeps_projections=True))
        matmuls.gate_gradients(GateGradients(x, weight.T.contiguous(), rows, rows, "gelu_tanh", True))
        matmuls.with_skip(WithSkip(x, weight, rows))
        layer_steps.product_and_silu(
            ProductAndSilu(x, weight.T.contiguous(), rows[0].clone(), plain_columns=64)
        )
    few = x[:9].clone()
    matmuls.gated(Gated(few, weight, weight, "silu", keeps_projections=True))
    matmuls.with_skip(WithSkip(few, weight, rows[:9].clone()))


def rows(sample, width):
    run(sample, sample((3001 if width < 1024 else 301,), width, dtype=torch.bfloat16, device="cuda"))


def images(sample, shape, last):
    run(sample, image(sample, shape, last, groups=3, dtype=torch.bfloat16, device="cuda"))


def trained_rowscale(width):
    with mock.patch("compare.FROZEN", ()):
        rows(table.Sample(table.entry("dropout_add_rms_norm"), ("rowscale", "prenorm")), width)


def samples_of_rows(name, flags, width):
    """Shared modulators and tables, and for rope and the plain norm, heads that end their projection."""
    sample = table.Sample(table.entry(name), flags)
    arguments = sample((7, 201), width, dtype=torch.bfloat16, device="cuda")
    if "modulated" not in name:
        arguments["x"] = torch.nn.functional.pad(arguments["x"], (0, 0, 1, 0))[..., 1:, :]
    run(sample, arguments)


def float32_tables(size, interleaved, across_heads):
    sample, data = table.Sample(table.entry("rms_norm_rope")), table.Data(device="cuda")
    arguments = dict(x=data.randn(7, 201, 3, size).bfloat16(), weight=data.randn(size))
    arguments |= dict(cos=data.randn(201, size), sin=data.randn(201, size))
    for frozen in (("cos", "sin"), ()):
        with mock.patch("compare.FROZEN", frozen):
            run(sample, arguments | dict(interleaved=interleaved, across_heads=across_heads))


def bad_positions(sample):
    arguments = sample((7, 201), 80, dtype=torch.bfloat16, device="cuda")
    arguments["positions"][:4] = torch.tensor([INT64.min, -1, 7, INT64.max])
    with mock.patch("compare.FROZEN", ()):
        run(sample, arguments)


def gather(width, dtype):
    """Also with values out of all order."""
    options = dict(
        dtype=dtype, padding=3, dropout_ratio=0.1, seed=1, num_targets=torch.tensor([1, 0, 9]).cuda()
    )
    calls = [
        *moves(
            [70, 0, 301], [5, 9, 0], lambda rows: torch.randn(rows, width).to("cuda", dtype), "cuda", (2, 3)
        ),
        (EMBED, embedded([70, 0, 9000], "cuda", width, **options)),
        (SOFTMAX, sampled(101, width, 130, 3, "cuda", dtype)),
    ]
    for sample, arguments in calls:
        run(sample, arguments)
        for name, value in arguments.items():
            if torch.is_tensor(value) and value.dtype == torch.int64:
                for bad in (INT64.min, -2, 10**4, INT64.max):
                    run(sample, arguments | {name: value.index_fill(0, torch.tensor(1).cuda(), bad)})


def jobs():
    for size in (50, 64, 128, 256):
        yield attention, torch.bfloat16, "highest", size, False
        for dtype in (torch.bfloat16, torch.float16):
            yield attention, dtype, "highest", size, True
        for precision in ("highest", "high"):
            yield attention, torch.float32, precision, size, True
    for sizes in ((64, 64), (128, 128), (256, 256), (40, 96), (200, 64), (128, 256)):
        yield hopper, sizes, torch.bfloat16, {}
        yield hopper, sizes, torch.float16, MASK | dict(targets=[40] * 64)
    for size in (64, 128, 256):
        yield layer, size, False, LAYER.rich
        yield layer, size, True, LAYER.rich
        yield layer, size, True, ()
    yield five, (128, 128), dict(targets=[200] * 32, contextual_seq_len=5)
    yield five, (96, 80), dict(max_attn_len=150)
    masked = MASK | dict(targets=[40] * 16)
    for size, dtype, boundaries, mask in (
        (64, torch.bfloat16, None, dict(causal=False)),
        (128, torch.bfloat16, None, masked),
        (25, torch.float32, BOUNDARIES["the paper's"], {}),
        (32, torch.bfloat16, BOUNDARIES["none"], dict(causal=False)),
        (64, torch.float16, BOUNDARIES["the paper's"][::-1], masked),
        (64, torch.bfloat16, BOUNDARIES["every hour"], {}),
        (200, torch.bfloat16, BOUNDARIES["neighbors"], {}),
    ):
        yield ranges_and_biases, size, dtype, boundaries, mask
    for setting in (
        (128, torch.bfloat16, 32, False),
        (128, torch.float16, 64, False),
        (64, torch.bfloat16, 16, True),
        (50, torch.float32, 7, True),
        (256, torch.bfloat16, 48, False),
    ):
        yield serving, *setting
    for setting in itertools.product((128,), (False, True), (False, True)):
        yield last_rows, *setting
    for setting in itertools.product((1, 50, 512, 2500), (torch.bfloat16, torch.float32)):
        yield gather, *setting
    for depth, width in ((8, 72), (304, 328), (512, 2048)):
        yield matmul, depth, width
    for sample in table.samples(table.MLP_OPS):
        yield rows, sample, 50
    for sample, width in itertools.product(table.samples(table.forms(table.ROW_OPS), ("rich",)), WIDTHS):
        yield rows, sample, width
    shapes = ((3, 3, 49), (2, 96, 1000), (1, 384, 30_008), (2, 1101, 72))
    for setting in itertools.product((GROUP, CHANNEL), shapes, (False, True)):
        yield images, *setting
    for width in (16392, 65536):
        yield rows, table.Sample(table.entry("layer_norm")), width
    for width in (3, 768, 16384, 40001):
        yield trained_rowscale, width
    for form, width in itertools.product(
        (
            ("add_modulated_layer_norm", ()),
            ("rms_norm_rope", ()),
            ("rms_norm_rope", ("interleaved", "partial", "head_weights")),
            ("rms_norm_rope", ("half_tables_by_position",)),
            ("rope", ()),
            ("rope", ("interleaved", "half_tables")),
            ("rms_norm", ()),
        ),
        (7, 72, 128, 1152, 14368),
    ):
        yield samples_of_rows, *form, width
    for setting in itertools.product((16, 72, 256), (False, True), (False, True)):
        yield float32_tables, *setting
    for sample in BY_POSITION:
        yield bad_positions, sample


if __name__ == "__main__":
    index, count = map(int, sys.argv[1:3] or (0, 1))
    # Python can abort if it exits while autograd's thread is still letting go of a graph.
    torch.autograd.set_multithreading_enabled(False)
    share = [job for job in jobs() if sys.argv[3:] in ([], [job[0].__name__])][index::count]
    with without_assertions():  # some jobs have bad values
        for function, *arguments in share:
            function(*arguments)
    torch.cuda.synchronize()
    print(f"ran {len(share)} jobs")
