"""The Hopper attention kernel. It must give the Triton kernels' exact bits, so their tests hold for it."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import table
import torch
from attention_inputs import (
    DELTA,
    LAST_ROWS,
    MHA,
    indices,
    last_queries,
    outgrowing_ranges,
    sized,
)
from compare import assert_accurate, assert_same, call, ones, resolve, run
from cuda_graphs import capture
from hopper_inputs import needs_hopper, noise, ordinary, random_batch
from launches import attention_kernel, matmul_kernel, recorded_launches

from torchnorm_ops.kernels.attention.work import tiling

pytestmark = [needs_hopper, pytest.mark.usefixtures("ends_if_it_hangs")]
BF16, FP16 = torch.bfloat16, torch.float16
LAYER = table.Sample(table.entry("hstu_preprocess_and_attention"))


@pytest.fixture(autouse=True)
def serves_small_batches_too():
    """Even a few last rows, whose keys the Triton kernel would otherwise split."""
    with attention_kernel(hopper=True), mock.patch.object(tiling, "serving_class", lambda _: "medium"):
        yield


def kernels_in(launches):
    return {launch.name for launch in launches if "attention" in launch.name} - {
        "attention_plan",
        "attention_visits",
    }


def assert_both_kernels_agree(compute):
    found = []
    for hopper in (True, False):
        with attention_kernel(hopper), recorded_launches() as launches:
            found.append(compute())
        assert (kernels_in(launches) == {"hopper_attention"}) == hopper
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)
    return found[0]


@pytest.mark.release
@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        *[((size, size), BF16, options) for size in (64, 128, 256) for options in ("", "tc", "tCwf")],
        ((64, 64), FP16, "tcw"),
        ((128, 128), FP16, "t"),
        ((256, 256), FP16, ""),
        ((128, 128), BF16, "n"),
        ((40, 96), BF16, "ntcwf"),
        ((200, 64), BF16, "cw"),
        ((128, 256), BF16, "ntC"),
        ((64, 64), BF16, "n1"),
        ((64, 64), FP16, "tc2"),
        ((128, 128), BF16, "n2"),
        ((128, 128), BF16, "tCwf4"),
        ((256, 256), BF16, "n3"),
    ],
    ids=str,
)
def test_random_batches(sizes, dtype, options, poisoned):
    draw = random.Random(options)
    for _ in range(20):
        arguments = random_batch(draw, sizes, dtype, options)
        if dtype == FP16:  # these rows' score gradients overflow, and get a second attempt
            arguments["v"][:: draw.choice([7, 500])] *= 8000
            arguments["max_seq_len"] = 4096
        assert_both_kernels_agree(lambda a=arguments: run(MHA, a, cotangent=noise))


@pytest.mark.release
@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((64, 64), BF16, "tc"),
        ((128, 128), BF16, ""),
        ((128, 128), FP16, "tCwf"),
        ((128, 128), BF16, "tc2"),
        ((256, 256), BF16, "tw"),
    ],
    ids=str,
)
def test_random_last_rows(sizes, dtype, options, poisoned):
    draw = random.Random(options)
    for _ in range(20):
        whole = random_batch(draw, sizes, dtype, options)
        del whole["causal"]
        counts = [
            draw.choice([0, min(n, 1), n, draw.randint(0, n)]) for n in whole["seq_offsets"].diff().tolist()
        ]
        arguments = last_queries(whole, counts, padding=draw.choice([1, 300]))
        assert_both_kernels_agree(lambda a=arguments: run(DELTA, a, cotangent=noise))


@pytest.mark.parametrize("flags", [("causal",), ("silu_qkv", "contextual_seq_len")], ids=str)
def test_the_layers_last_rows(flags, poisoned):
    sample, offsets = (
        table.Sample(LAST_ROWS),
        torch.tensor([[0, 300, 300, 817, 947], [0, 1, 1, 400, 530]]).cuda(),
    )
    arguments = sized(3, 128, 128, *flags, tokens=1000, width=64, dtype=BF16, device="cuda")
    arguments |= dict(seq_offsets=offsets[0], scaling_seqlen=512, query_offsets=offsets[1], query_rows=600)
    with recorded_launches() as launches:
        found = run(sample, arguments)
    assert kernels_in(launches) == {"hopper_attention"}
    assert_accurate(sample, arguments, found)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_it_is_accurate(size):
    assert_accurate(MHA, ordinary([700, 333], size))


@pytest.mark.parametrize("size", [64, 128])
def test_a_tile_may_visit_more_than_its_list_holds(size):
    arguments = ordinary([24576, 300], size, causal=False)
    arguments["key_ranges"] = outgrowing_ranges(indices(arguments), 24576)
    assert_both_kernels_agree(lambda: run(MHA, arguments, cotangent=noise))


def test_float16_weights_may_exceed_its_range():
    arguments = ordinary(dtype=FP16, targets=[3] * 4) | dict(max_seq_len=2**14)
    arguments |= {name: arguments[name].abs() * 100 + 10 for name in "qk"}
    found = assert_both_kernels_agree(lambda: run(MHA, arguments))
    assert all(value.isfinite().all() for value in found.values())


def test_nan_stays_in_its_sequence_and_padding_is_zero(poisoned):
    arguments = ordinary(padding=70)
    clean = run(MHA, arguments)
    for name in "qkv":
        arguments[name][300:817] = arguments[name][947:] = torch.nan
    with recorded_launches() as launches:
        found = run(MHA, arguments)
    assert kernels_in(launches) == {"hopper_attention"}
    for name, value in found.items():
        assert_same((value[:300], value[817:]), (clean[name][:300], clean[name][817:]))
        assert not value[947:].any()


@pytest.mark.parametrize(
    "offsets", [[0, 600, 200, 400], [0, 5, 500, 2**40], [-7, 5, 100, 200], [90, 3, -(2**40), 1]], ids=str
)
@pytest.mark.parametrize("options", [{}, dict(targets=[-3, 2**40, 1], contextual_seq_len=5)], ids=str)
def test_bad_offsets_stay_in_bounds(offsets, options, disarmed, fill_new_memory):
    arguments = ordinary([200, 200, 200], **options) | dict(seq_offsets=torch.tensor(offsets, device="cuda"))
    for name in "qkv":  # each lies inside NaN, which would show in the results if it were read
        padded = torch.nn.functional.pad(arguments[name], (0, 0, 0, 0, 512, 512), value=torch.nan)
        arguments[name] = padded[512:-512]
    fill_new_memory(0.0)  # bad offsets may leave rows unwritten
    assert all(value.isfinite().all() for value in run(MHA, arguments).values())


VIEWS = {
    "interleaved heads": (lambda t: torch.cat([t, t], 2)[..., 128:], True),
    "a slice of a projection": (lambda t: torch.cat([t, t], 1)[:, 3:], True),
    "heads first": (lambda t: t.transpose(0, 1).contiguous().transpose(0, 1), True),
    "one head for all": (lambda t: t[:, :1].expand_as(t), True),
    "one token for all": (lambda t: t[:1].expand_as(t), True),
    "an odd start": (lambda t: torch.cat([t.flatten()] * 2)[1 : 1 + t.numel()].view_as(t), False),
    "an odd stride": (lambda t: torch.cat([t, t[..., :4]], 2)[..., :128], False),
    "every other element": (lambda t: torch.cat([t, t], 2)[..., ::2], False),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(name):
    view, is_read_in_place = VIEWS[name]
    arguments = ordinary(targets=[3] * 4, contextual_seq_len=5)
    views = {name: view(arguments[name]) for name in "qkv"}
    with recorded_launches() as launches:
        found = run(MHA, arguments | views, cotangent=lambda result, i: view(noise(result, i)))
    assert (launches[1].arguments["k"].base.data_ptr() == views["k"].data_ptr()) == is_read_in_place
    copies = {name: value.contiguous().clone() for name, value in views.items()}
    assert_same(found, run(MHA, arguments | copies, cotangent=lambda r, i: view(noise(r, i)).contiguous()))


@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize("names", ["k", "qv"])
def test_some_of_the_gradients(size, names):
    arguments = ordinary(size=size)
    want = run(MHA, arguments, cotangent=noise)
    inputs = [arguments[name].requires_grad_() for name in names]
    (out,) = call(MHA.op, arguments)
    assert_same(torch.autograd.grad(out, inputs, noise(out, 0)), [want[f"d{name}"] for name in names])


@pytest.mark.parametrize("silu_qkv", [False, True])
def test_the_layer_reads_and_writes_its_projection_in_place(silu_qkv):
    arguments = resolve(LAYER((900,), dtype=BF16, device="cuda"))
    width = arguments["x"].shape[1]
    arguments |= dict(num_heads=3, attn_dim=64, hidden_dim=128, uvqk_bias=None, silu_qkv=silu_qkv)
    arguments["uvqk_weight"] = torch.randn(width, 6 * (64 + 128), dtype=BF16, device="cuda") * width**-0.5
    assert_both_kernels_agree(lambda: run(LAYER, arguments))


@pytest.mark.release
@pytest.mark.parametrize(
    ("sizes", "dtype", "flags"),
    [
        ((64, 64), BF16, ("silu_qkv", "targets")),
        ((128, 128), BF16, ()),
        ((128, 128), FP16, ("silu_qkv", "contextual_seq_len", "recompute_uvqk")),
        ((256, 256), BF16, ("silu_qkv",)),
        ((40, 96), BF16, ("silu_qkv", "contextual_seq_len")),
    ],
    ids=str,
)
def test_it_takes_the_layers_silu_and_bias_in_passing(sizes, dtype, flags, poisoned):
    sample, offsets = (
        table.Sample(table.entry("hstu_layer")),
        torch.tensor([0, 300, 300, 817, 947], device="cuda"),
    )
    arguments = sized(3, *sizes, *flags, tokens=1000, width=64, dtype=dtype, device="cuda")
    arguments |= dict(
        seq_offsets=offsets, scaling_seqlen=512, num_targets=offsets[1:] % 7 if "targets" in flags else None
    )
    with recorded_launches() as launches:
        found = run(sample, arguments)
    assert kernels_in(launches) == {"hopper_attention"}
    assert_accurate(sample, arguments, found)
    assert_same(found, run(sample, arguments))


def test_a_graph_replays_on_new_lengths():
    arguments = ordinary()
    graph, captured = capture(lambda: run(MHA, arguments, cotangent=ones))
    for offsets in ([0, 1, 700, 700, 800], [0, 947, 947, 947, 947]):
        arguments["seq_offsets"].copy_(torch.tensor(offsets))
        graph.replay()
        assert_same(captured, run(MHA, arguments, cotangent=ones))


def test_streams_do_not_share_a_queue():
    arguments = ordinary([900] * 20)
    want, found = call(MHA.op, arguments), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(4)] * 4:
        with torch.cuda.stream(stream):
            found.append(call(MHA.op, arguments))
    torch.cuda.synchronize()
    assert_same(found, [want] * 16)


def test_descriptors_can_be_the_first_work_of_a_thread():
    """Such a thread has no CUDA context yet."""
    arguments = ordinary()
    want, _ = call(MHA.op, arguments), call(MHA.op, arguments)
    del _  # which leaves memory that takes no call to the driver
    with ThreadPoolExecutor(1) as thread:
        assert_same(thread.submit(call, MHA.op, arguments).result(), want)


def test_a_green_context_is_left_in_place():
    sample = table.Sample(table.entry("hstu_layer"))
    arguments = sized(2, 64, 64, "silu_qkv", tokens=900, width=128, dtype=BF16, device="cuda")
    with matmul_kernel(hopper=True):
        want = call(sample.op, arguments)
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=64, device_id=0)
    torch.cuda.synchronize()
    context.set_context()
    try:
        with recorded_launches() as launches, matmul_kernel(hopper=True):
            found = call(sample.op, arguments)
        torch.cuda.current_stream().synchronize()
    finally:
        context.pop_context()
    assert {"hopper_matmul", "hopper_attention"} <= {launch.name for launch in launches}
    torch.testing.assert_close(found, want, rtol=0.02, atol=0.02)  # cuBLAS suits its kernels to the SMs


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_code_gets_it(mode):
    def attend(q, k, v, seq_offsets, **_):
        return MHA.op(16, 0.1, q * 2, k, v, seq_offsets) * 2

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, mode=mode)
    for arguments in [ordinary(), ordinary([400, 900, 77])] * 3:
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(run(MHA, arguments, compiled), run(MHA, arguments, attend))
    with torch.profiler.profile() as profile:  # which also sees into a CUDA graph
        run(MHA, arguments, compiled)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events()].count("hopper_attention") == 2


@pytest.mark.release
def test_a_package_holds_the_triton_kernel(tmp_path):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v, offsets):
            return MHA.op(16, 0.1, q, k, v, offsets)

    arguments = ordinary()
    inputs = tuple(arguments[name] for name in ("q", "k", "v", "seq_offsets"))
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(Attend(), inputs), package_path=str(tmp_path / "attend.pt2")
    )
    with recorded_launches() as launches:
        found = torch._inductor.aoti_load_package(path)(*inputs)
    assert not launches
    assert_same(found, Attend()(*inputs))
