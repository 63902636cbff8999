"""Jagged attention: the mask at every tile edge, isolation of sequences, and cached queries.

These test the reference and the Triton kernels. test_hopper.py holds the Hopper kernel to their bits.
"""

import itertools

import hypothesis.strategies as st
import oracle
import pytest
import sass
import table
import torch
from attention_checks import assert_float16_holds_the_range, first_attempt_overflows, masks, visits
from attention_inputs import DELTA, MHA, batch
from compare import assert_accurate, assert_same, call, map_floats, run
from hypothesis import HealthCheck, given, settings
from launches import attention_kernel, float32_precision, recorded_launches

from torchnorm_ops.kernels.attention.work import tiling as attention_tiling
from torchnorm_ops.kernels.runtime.device import device_of

ops = torch.ops.normops


@pytest.fixture(autouse=True)
def triton_kernels():
    with attention_kernel(hopper=False):
        yield


@pytest.mark.crossing(tile=[(32, 16)])
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_the_kernels_mask(data, tile, kernels, poisoned):
    visits(batch(device=kernels.device, **data.draw(masks(*tile))))


@settings(max_examples=150)
@given(mask=masks(8, 4))
def test_the_references_mask(mask):
    visits(batch(device="cpu", **mask))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("targets", [None, 0, 2])
@pytest.mark.parametrize("window", [0, 1])
def test_sequences_around_the_length_of_their_context(causal, targets, window, backend):
    lengths, mask = [1, 4, 5, 6, 7], dict(causal=causal, contextual_seq_len=5, max_attn_len=window)
    visits(batch(lengths, backend.device, targets=None if targets is None else [targets] * 5, **mask))


def test_a_target_counts_itself_once(tile, kernels):
    visits(batch([128], kernels.device, targets=[64], max_attn_len=5))


def test_non_causal_backward_runs_to_the_end(tile, kernels):
    visits(batch([60], kernels.device, causal=False))


@pytest.mark.parametrize(
    ("options", "picture"),
    [
        ({}, "11111100 11111100 11100000 11110000 11111000 11111100 11111110 11111101"),
        (dict(max_attn_len=2), "11111100 11111100 11100000 11110000 00111000 00011100 00001110 00001101"),
        (
            dict(max_attn_len=2, min_full_attn_seq_len=1),
            "11111100 11111100 11100000 11110000 00111000 11111100 11111110 11111101",
        ),
        (
            dict(max_attn_len=2, causal=False),
            "11111100 11111100 11111000 11111100 00111111 00011111 00001110 00001101",
        ),
    ],
)
def test_the_documented_pictures(options, picture, backend):
    arguments = batch([8], backend.device, targets=[2], sizes=(1, 8), contextual_seq_len=2, **options)
    arguments |= dict(
        q=arguments["q"] ** 0, k=arguments["k"] ** 0, v=torch.eye(8)[:, None].to(arguments["v"])
    )
    rows = (call(MHA.op, arguments)[0][:, 0] != 0).int().tolist()
    assert " ".join("".join(map(str, row)) for row in rows) == picture


@pytest.mark.crossing(sizes=[(1, 1), (8, 25), (64, 64), (40, 200)])
@pytest.mark.parametrize(
    "sizes", [(1, 1), (8, 25), (48, 24), (50, 50), (64, 64), (128, 128), (40, 200), (256, 256)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_head_sizes(sizes, dtype, backend, poisoned):
    assert_accurate(MHA, batch([37, 0, 5], backend.device, padding=2, heads=2, sizes=sizes, dtype=dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("lengths", [[100, 150], [700, 333], [2500, 2100]], ids=["short", "medium", "long"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_every_shipped_tiling(size, lengths, masked, traced, monkeypatch, poisoned):
    choose = attention_tiling.forward
    monkeypatch.setattr(
        attention_tiling, "forward", lambda *a: choose(*a[:-1], a[-1]._replace(traced=traced))
    )
    options = (
        dict(targets=[40, 3], max_attn_len=70, contextual_seq_len=5, min_full_attn_seq_len=9)
        if masked
        else {}
    )
    arguments = batch(
        lengths, "cuda", padding=5, heads=2, sizes=(size, size), dtype=torch.bfloat16, **options
    )
    assert_accurate(MHA, arguments)


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", list(itertools.product([16, 32, 64, 128, 256], repeat=2)), ids=str)
@pytest.mark.parametrize("kind", ["float32", "float32, high", "float16", "bfloat16"])
def test_every_pair_of_padded_head_sizes(sizes, kind, poisoned):
    dtype, _, precision = kind.partition(", ")
    arguments = batch([100, 1, 39, *[0] * 8], "cuda", heads=2, sizes=sizes, dtype=getattr(torch, dtype))
    with recorded_launches() as launches, float32_precision(precision or "highest"):
        got = run(MHA, arguments)
    sass.assert_sound(launches)
    if not precision:
        return assert_accurate(MHA, arguments, got)
    splits = attention_tiling.splits_float32(max(sizes), device_of(arguments["q"]))
    for name, want in run(MHA, map_floats(torch.Tensor.double, arguments), MHA.oracle).items():
        assert (got[name] - want).norm() / want.norm() < (2e-5 if splits else 5e-3), name


@pytest.mark.cuda
@pytest.mark.parametrize("size", [32, 128, 256])
def test_float32_products_follow_the_precision_setting(size):
    arguments = batch([200], "cuda", sizes=(size, size), dtype=torch.float32)
    exact = run(MHA, arguments)
    assert_accurate(MHA, arguments, exact)
    with float32_precision("high"):
        fast = run(MHA, arguments)
    splits = attention_tiling.splits_float32(size, device_of(arguments["q"]))
    least, most = (1e-6, 2e-5) if splits else (1e-5, 5e-3)
    for name, want in exact.items():
        assert least < (fast[name] - want).norm() / want.norm() < most


@first_attempt_overflows
@pytest.mark.parametrize("size", [64, 256])  # the larger gets each gradient from a launch of its own
@pytest.mark.parametrize(
    "scales",
    [dict(dout=4000), dict(v=4000, dout=4), dict(v=8000, dout=8000, S=2**22), dict(dout=2**-14, S=1)],
    ids=str,
)
def test_float16_gradients_of_any_size(size, scales, backend, poisoned):
    arguments = batch([64], backend.device, padding=2, sizes=(size, size), causal=False)
    arguments |= dict(v=arguments["v"] * scales.get("v", 1), max_seq_len=scales.get("S", 1024))
    assert_float16_holds_the_range(MHA, arguments, torch.randn(66, 1, size).half() * scales["dout"])


@first_attempt_overflows
@pytest.mark.parametrize("sample", [MHA, DELTA], ids=["full", "cached"])
def test_float16_weights_may_exceed_its_range(sample, backend):
    arguments = batch([40], backend.device, contextual_seq_len=3)
    q, k = [arguments.pop(name).abs() * 200 + 10 for name in "qk"]
    arguments |= {"q" if sample is MHA else "delta_q": q, "k": k, "max_seq_len": 1024}
    assert_float16_holds_the_range(sample, arguments, torch.randn(40, 1, 16).half())


@first_attempt_overflows
def test_a_float16_overflow_costs_other_tokens_no_precision(kernels):
    arguments = batch([32], kernels.device, sizes=(64, 64), max_attn_len=4) | dict(max_seq_len=1024)
    dout = torch.randn(32, 1, 64).to(arguments["v"])
    ordinary = run(MHA, arguments, cotangent=lambda *_: dout)
    dout[:8] *= 8000
    for name, value in run(MHA, arguments, cotangent=lambda *_: dout).items():
        assert value.isfinite().all(), name
        assert_same(value[8:], ordinary[name][8:])


@first_attempt_overflows
def test_the_float16_layer_takes_a_scaled_loss(backend):
    sample = table.Sample(table.entry("hstu_preprocess_and_attention"))
    arguments = sample((40,), dtype=torch.float16, device=backend.device) | dict(max_seq_len=1024)

    def gradients(loss_scale):
        def only_attn(result, index):
            return torch.full_like(result, loss_scale) if index == 1 else None

        found = run(sample, arguments, cotangent=only_attn)
        return {name: value.float() / loss_scale for name, value in found.items() if name.startswith("d")}

    scaled = gradients(2**15)
    for name, want in gradients(2**7).items():
        assert (scaled[name] - want).abs().max() <= 2**-9 * want.abs().max(), name


def test_many_sequences_equal_two_half_batches(kernels):
    count = 16384 if kernels.device == "cuda" else 70  # past a grid's 65,535, or the plan's first program
    arguments = batch([1] * count, kernels.device, heads=4 if kernels.device == "cuda" else 1)
    whole = run(MHA, arguments, cotangent=lambda result, _: torch.ones_like(result))
    for half in (slice(count // 2), slice(count // 2, None)):
        part = arguments | {name: arguments[name][half] for name in "qkv"}
        part["seq_offsets"] = arguments["seq_offsets"][: count // 2 + 1]
        found = run(MHA, part, cotangent=lambda result, _: torch.ones_like(result))
        assert_same(found, {name: value[half] for name, value in whole.items()})


@pytest.mark.parametrize("causal", [True, False])
def test_nan_stays_in_its_sequence_and_padding_is_zero(causal, backend, poisoned):
    arguments = batch([9, 20, 11], backend.device, padding=4, causal=causal)
    clean = run(MHA, arguments)
    for name in "qkv":
        arguments[name][9:29] = arguments[name][40:] = torch.nan
    for name, value in run(MHA, arguments).items():
        assert_same((value[:9], value[29:]), (clean[name][:9], clean[name][29:]))
        assert not value[40:].any()


def test_a_batch_of_no_sequences(backend, poisoned):
    assert not any(
        value.any() for value in run(MHA, batch([], backend.device, targets=[], padding=3)).values()
    )
    arguments = batch([], backend.device, padding=3)
    assert call(DELTA.op, dict(delta_q=arguments.pop("q")[:0], **arguments))[0].shape == (0, 1, 16)


def test_heads_interleaved_in_one_projection(backend):
    arguments = batch([9, 20], backend.device, heads=3)
    packed = torch.cat([arguments[name] for name in "qkv"], 2)
    assert_accurate(MHA, arguments | dict(zip("qkv", packed.split(16, 2), strict=True)))


@pytest.mark.parametrize("new", [1, 5, 70])
@pytest.mark.parametrize(
    "options", [{}, dict(targets=[3, 80], max_attn_len=9, contextual_seq_len=4)], ids=str
)
def test_cached_queries_equal_those_rows_of_a_full_pass(new, options, backend, poisoned):
    arguments = batch([70, 133], backend.device, padding=2, **options)
    rows = (arguments["seq_offsets"][1:, None] + torch.arange(-new, 0, device=backend.device)).flatten()
    (full,) = call(MHA.op, arguments)
    (cached,) = call(DELTA.op, dict(delta_q=arguments.pop("q")[rows], **arguments))
    torch.testing.assert_close(cached, full[rows])


@pytest.mark.parametrize(
    "offsets", [[0, 30, 10, 20], [0, 5, 10, 2**40], [-7, 5, 10, 20], [9, 3, -(2**40), 1]], ids=str
)
def test_kernels_stay_in_bounds_on_bad_offsets(offsets, kernels, disarmed, fill_new_memory):
    arguments = batch([5, 5, 10], kernels.device, targets=[-3, 2**40, 1])
    arguments["seq_offsets"] = torch.tensor(offsets, device=kernels.device)
    # The inputs lie inside NaN, which would show in the results if it were read.
    for name in "qkv":
        arguments[name] = torch.nn.functional.pad(arguments[name], (0, 0, 0, 0, 64, 64), value=torch.nan)[
            64:-64
        ]
    fill_new_memory(0.0)  # bad offsets may leave rows unwritten
    assert call(MHA.op, arguments)[0].isfinite().all()
    assert call(DELTA.op, dict(delta_q=arguments.pop("q")[:18], **arguments))[0].isfinite().all()


def test_the_oracles_mask_holds_when_context_and_targets_overlap():
    assert_same(oracle.attention_mask(4, targets=3, context=3), torch.eye(4, dtype=torch.bool))
