"""Compiling and launching for absent GPUs, for test_offline.py.

`python test/support/offline.py GPU,... CHECK...` runs those checks.
"""

import gc
import importlib
import itertools
import pkgutil
import re
import sys
import warnings
import weakref
from unittest import TestCase, mock

import absent_gpu
import pytest
import sass
import spills
import table
import torch
import triton
from attention_inputs import DELTA, LAYER, batch, last_queries, sized, with_biases
from compare import resolve, run
from launches import (
    attention_kernel,
    each_launch_through,
    five_products,
    float32_precision,
    matmul_kernel,
    recorded_launches,
)
from mlp_inputs import BLOCK, sized_block
from pages import paged
from rope_inputs import BY_POSITION
from spatial_inputs import CHANNEL, GROUP, image
from triton.runtime.jit import JITFunction

from benchmarks import sweep
from torchnorm_ops import backends, kernels
from torchnorm_ops.meta.hstu.paged import Append, Place
from torchnorm_ops.ops.hstu.paged import place_tokens

# These two launch no kernel of their own.
SAMPLES = table.samples([entry for entry in table.forms() if "hstu_compute" not in entry.name], ("rich",))
GATED, RMS, ROPE, MHA = table.samples(
    map(table.entry, ("layer_norm_mul_dropout", "rms_norm", "rms_norm_rope", "hstu_mha")), ("rich",)
)


def every_kernel():
    """The jit functions that no other one calls, but for Gluon's and the epilogues that it is given."""
    modules = [
        importlib.import_module(m.name)
        for m in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    ]
    functions = {f.fn for module in modules for f in vars(module).values() if type(f) is JITFunction}
    callers = {f.fn for module in modules for f in vars(module).values() if isinstance(f, JITFunction)}
    functions = {f for f in functions if not f.__module__.endswith(".epilogues")}
    return {f.__name__ for f in functions} - {name for f in callers for name in f.__code__.co_names}


def compile_and_fit(launches, gpu):
    for launch in launches:
        compiled = launch.kernel.warmup(**launch.arguments, **launch.options, grid=launch.grid)
        assert compiled.metadata.target == absent_gpu.GPUS[gpu].target
        assert compiled.metadata.shared <= absent_gpu.GPUS[gpu].shared_bytes, (launch.name, launch.options)
        assert (getattr(compiled.metadata, "tmem_size", None) or 0) <= 512, (launch.name, launch.options)


def every_kernel_compiles(gpu):
    with recorded_launches(start=False) as launches:
        for sample in SAMPLES:
            run(sample, sample((16,), 300, dtype=torch.bfloat16))
        table.APPEND.op(**table.APPEND(dtype=torch.bfloat16))
        place_tokens(Place.of(Append(**table.APPEND())))
        with mock.patch("compare.FROZEN", ()):
            for sample in (ROPE, *BY_POSITION):
                run(sample, sample(dtype=torch.bfloat16))
        run(RMS, RMS((2,), 40000, dtype=torch.float16))
    only_for_hopper = {"few_rows_matmul", "attention_finish_dq", "wide_norm_forward", "wide_norm_backward"}
    assert {launch.name for launch in launches} == every_kernel() - only_for_hopper
    compile_and_fit(launches, gpu)


def the_spatial_norms_fit_and_move_whole_vectors(gpu):
    """Their planes are 8 positions more than a multiple of 16, which Triton could not tell from odd."""
    for sample, channels, last in [
        (CHANNEL, 24, False),
        (CHANNEL, 128, False),
        (CHANNEL, 192, False),
        (CHANNEL, 768, False),
        (GROUP, 320, False),
        (GROUP, 320, True),
    ]:
        arguments = image(sample, (2, channels, 30, 52), last, groups=32, dtype=torch.bfloat16)
        with recorded_launches(start=False) as launches:
            run(sample, arguments | (dict(center=True) if sample is CHANNEL else {}))
        compile_and_fit(launches, gpu)
        for launch in launches:
            if {"y_ptr", "dx_ptr"} & {name for name, value in launch.arguments.items() if value is not None}:
                assert "st.global.v4.b32" in ptx_of(launch) and "st.global.b16" not in ptx_of(launch)


def channel_norm_spills_little_at_an_odd_image_size(gpu):
    with recorded_launches(start=False) as launches:
        for side in (32, 31):  # the first call prepares for both
            x = torch.empty(2, 384, side, side, dtype=torch.bfloat16, requires_grad=True)
            torch.ops.normops.channel_norm(x, center=False, silu=True).backward(torch.empty_like(x))
    assert max(spills.resources(launch)[1] for launch in launches) <= spills.MOST_SPILLED_BYTES


def the_wide_kernels_keep_their_loads_in_flight(gpu):
    for name, width in (("rms_norm", 16392), ("layer_norm", 65536)):
        sample = table.Sample(table.entry(name))
        with recorded_launches(start=False) as launches:
            run(sample, sample((2,), width, dtype=torch.bfloat16))
        names = [launch.name for launch in launches]
        assert names == ["wide_norm_forward", "wide_norm_backward", "add_up_kernel"]
        compile_and_fit(launches, gpu)
        assert "cp.async.bulk.prefetch" in ptx_of(launches[0]) and "cp.async.cg" in ptx_of(launches[1])


def the_sweep_times_the_wide_kernels_beside_two_reads(gpu):
    def workload(point, rows):
        return sweep.FAMILIES[point.family](lambda *shape: torch.empty(*shape).half(), rows, point.width)

    with (
        mock.patch.object(sweep.Point, "workload", workload),
        mock.patch.object(sweep.case, "error_against_float64"),
    ):
        trials = sweep.compile_trials(sweep.Point("rms_norm", 45056, "bf16"), rivals=True)
    tilings = {(trial.direction, trial.name): trial.tiling for trial in trials}
    assert tilings["forward", "shipped"].block == 65536 and tilings["forward", "default"] is None
    in_chunks = tilings["forward", "shipped"]._replace(block=32768)
    assert sweep.neighbours(in_chunks, "forward", 45056)["one read"].block == 65536
    assert tilings["backward", "shipped"].in_teams and tilings["backward", "default"] is None


def ptx_of(launch):
    return launch.kernel.warmup(**launch.arguments, **launch.options, grid=launch.grid).asm["ptx"]


def rope_moves_whole_vectors_at_any_usual_head_size(gpu):
    for size, interleaved in itertools.product((64, 80, 96, 128, 160), (False, True)):
        x, cos = torch.empty(2, 4, 40, size, dtype=torch.bfloat16)[:, :, :32], torch.empty(4, size).bfloat16()
        with recorded_launches(start=False) as launches:
            torch.ops.normops.rope(x, cos, cos, interleaved=interleaved)
        (launch,) = launches
        assert size % launch.arguments["BLOCK"] == 0  # or a lane would idle
        accesses = re.findall(r"\b(?:ld|st)\.(?:global|shared|local)\S*", ptx_of(launch))
        assert {access.split(".")[1] + access[-7:] for access in accesses} == {"global.v4.b32"}


def float8_is_rounded_once(gpu):
    """By the instruction that takes float32, or by arithmetic. Triton's own way on Ada takes float16."""
    with recorded_launches(start=False) as launches:
        torch.ops.normops.rms_norm_fp8(torch.empty(2, 4096, dtype=torch.bfloat16), group_size=128)
    (launch,) = launches
    sources = set(re.findall(r"cvt\.\S*e4m3x2\.(\w+)", ptx_of(launch)))
    assert sources == ({"f32"} if absent_gpu.GPUS[gpu].target.arch >= 90 else set())


def train_attention(size, tokens, dtype, **mask):
    q = torch.empty(tokens, 1, size, dtype=dtype, requires_grad=True)
    torch.ops.normops.hstu_mha(tokens, 1.0, q, q, q, torch.tensor([0, tokens]), **mask).sum().backward()


def a_sample_compiles_and_fits(gpu):
    # Large heads and float16 are slow to compile, so each goes where it is most likely to fail.
    size, dtype = {
        "sm_70": (16, torch.float16),
        "sm_75": (128, torch.bfloat16),
        "sm_89": (32, torch.bfloat16),
        "sm_100": (64, torch.float16),
        "sm_120": (128, torch.bfloat16),
    }[gpu]
    with recorded_launches(start=False) as launches:
        train_attention(size, 512, dtype)
        if gpu in ("sm_89", "sm_100"):  # one splits float32, and the other has no room to
            train_attention(64, 512, torch.float32)
        for sample in (RMS, table.Sample(table.entry("rms_norm_fp8"))):
            run(sample, sample((2,), 4096, dtype=torch.bfloat16))
    compile_and_fit([launch for launch in launches if launch.name.endswith(("forward", "backward"))], gpu)


def the_largest_tiles_fit(gpu):
    with recorded_launches(start=False) as launches, attention_kernel(hopper=False):
        for size, tokens, dtype in (
            (128, 4096, torch.bfloat16),
            (256, 512, torch.bfloat16),
            (256, 512, torch.float32),
        ):
            train_attention(size, tokens, dtype)
        run(GATED, GATED((2,), 8192))
        if gpu == "sm_90":  # narrow vectors need shared memory of their own, beside a pipeline that fills it
            run(GATED, GATED((2,), 5004, dtype=torch.bfloat16))
    compile_and_fit(launches, gpu)


def key_ranges_and_the_bias_fit(gpu):
    """Heads share a program, the ranges take more stages, and the tables' kernel has four tiles."""
    with recorded_launches(start=False) as launches:
        for size, dtype in ((32, torch.bfloat16), (64, torch.float32), (256, torch.bfloat16)):
            arguments = batch([512], "cpu", heads=4, sizes=(size, size), dtype=dtype)
            key_ranges = torch.zeros(512, 1, 2, dtype=torch.int32)
            run(MHA, with_biases(arguments) | dict(key_ranges=key_ranges))
    compile_and_fit([launch for launch in launches if not launch.arguments.get("SEARCH")], gpu)


def a_paged_cache_fits(gpu):
    """Page numbers take shared memory too, most of all where each row has its own."""
    with recorded_launches(start=False) as launches:
        for size, page_size in ((128, 32), (256, 7)):
            whole = batch([99], "cpu", sizes=(size, size), dtype=torch.bfloat16)
            torch.ops.normops.paged_hstu_mha(**paged(whole, [9], page_size))
        whole = batch([99], "cpu", sizes=(128, 128), dtype=torch.float16, max_attn_len=9)  # three attempts
        torch.ops.normops.paged_hstu_mha(**paged(whole, [9], 32))
    compile_and_fit(launches, gpu)
    if gpu == "sm_90":
        sass.assert_sound(launches)


def unequal_heads_are_assembled_right(gpu):
    """ptxas 12.8 gets the first two and the paged one wrong, unless the narrower head is padded."""
    for sizes, dtype, precision, biased in (
        ((64, 32), torch.float32, "highest", False),
        ((48, 24), torch.float32, "high", False),
        ((16, 32), torch.float32, "high", False),
        ((64, 16), torch.float16, "highest", True),
    ):
        arguments = batch([100, 1, 39], "cpu", heads=2, sizes=sizes, dtype=dtype)
        with recorded_launches(start=False) as launches, float32_precision(precision):
            run(MHA, with_biases(arguments) if biased else arguments)
        sass.assert_sound(launches)
    whole = batch([299], "cpu", heads=2, sizes=(64, 32), dtype=torch.float16, max_attn_len=9)
    with recorded_launches(start=False) as launches:
        torch.ops.normops.paged_hstu_mha(**paged(whole, [9], 32))
    sass.assert_sound(launches)


def the_hopper_kernel_compiles_and_fits(gpu):
    mask = dict(num_targets=torch.tensor([3]), contextual_seq_len=4, max_attn_len=99, min_full_attn_seq_len=9)
    with recorded_launches(start=False) as launches, attention_kernel(hopper=True):
        train_attention(64, 512, torch.bfloat16, causal=False)
        train_attention(128, 512, torch.float16, **mask)
        train_attention(256, 512, torch.bfloat16)
        train_attention(128, 512, torch.bfloat16, key_ranges=torch.zeros(512, 2, 2, dtype=torch.int32))
        run(table.Sample(LAYER), sized(2, 128, 128, "silu_qkv", dtype=torch.bfloat16))
    launches = [launch for launch in launches if launch.name == "hopper_attention"]
    assert len(launches) == 13
    assert_the_products_overlap(launches, gpu)


def the_hopper_matmul_compiles_and_fits(gpu):
    with recorded_launches(start=False) as launches, matmul_kernel(hopper=True):
        for dtype, activation in ((torch.bfloat16, "silu"), (torch.float16, "gelu_tanh")):
            run(BLOCK, sized_block(9, 1024, 328, dtype=dtype) | dict(activation=activation))
            run(table.Sample(LAYER), sized(2, 128, 128, "silu_qkv", width=512, dtype=dtype))
    launches = [launch for launch in launches if launch.name == "hopper_matmul"]
    assert len(launches) == 8
    compile_and_fit(launches, gpu)
    sass.assert_sound(launches)
    for launch in launches:
        code = launch.kernel.warmup(**launch.arguments, **launch.options, grid=launch.grid).asm["sass"]
        assert (code.count("HGMMA"), code.count("WARPGROUP.DEPBAR")) == (8, 4)  # each consumer waits twice
        assert "STL" not in code


def the_matmul_for_few_rows_compiles_and_fits(gpu):
    with recorded_launches(start=False) as launches:
        for dtype, width in ((torch.bfloat16, 1024), (torch.float16, 72)):
            BLOCK.op(**sized_block(9, width, 328, dtype=dtype))
    launches = [launch for launch in launches if launch.name == "few_rows_matmul"]
    assert len(launches) == 4
    compile_and_fit(launches, gpu)
    sass.assert_sound(launches)


def the_hopper_matmul_gives_way_to_cublas(gpu):
    from torchnorm_ops.kernels.matmul import kernel

    def served(rows, width=256, dtype=torch.bfloat16):
        with recorded_launches() as launches:
            BLOCK.op(**sized_block(rows, width, 128, dtype=dtype))
        return [launch.name for launch in launches[1:]]

    absent_gpu.install(gpu)
    many, separately = 264 * 128, ["activation_forward"]
    assert served(many) == ["hopper_matmul"] * 2
    assert served(1) == served(32) == ["few_rows_matmul"] * 2
    assert served(0) == served(33) == served(many, 252) == served(many, dtype=torch.float32) == separately
    absent_gpu.install(gpu)
    with (
        mock.patch.object(kernel.hopper_matmul, "run", side_effect=RuntimeError("a compiler pass failed")),
        pytest.warns(UserWarning, match="slower matmul kernels, because Gluon failed"),
    ):
        assert "activation_forward" in served(many)
    assert served(many) == separately


def assert_the_products_overlap(launches, gpu):
    compile_and_fit(launches, gpu)
    sass.assert_sound(launches)
    for launch in launches:
        # When registers run short, ptxas only says so in its log, and waits after every product.
        code = launch.kernel.warmup(**launch.arguments, **launch.options, grid=launch.grid).asm["sass"]
        assert 0 < 2 * code.count("WARPGROUP.DEPBAR") < code.count("HGMMA"), launch.arguments["SETTING"]


def long_histories_take_five_products(gpu):
    def backward_settings(users, length, heads=4, size=128, dtype=torch.bfloat16, **mask):
        tokens = torch.empty(1, heads, size, dtype=dtype).expand(users * length, -1, -1)
        qkv = [tokens.detach().requires_grad_() for _ in range(3)]
        out = torch.ops.normops.hstu_mha(length, 1.0, *qkv, torch.arange(users + 1) * length, **mask)
        torch.autograd.grad(out, qkv, tokens)
        return launches[-1].arguments["SETTING"]

    with recorded_launches(start=False) as launches:
        for users, length, options in (
            (128, 1024, {}),
            (2, 8192, {}),
            (64, 8192, dict(heads=3)),
            (64, 8192, dict(size=64, heads=8)),
            (16, 8192, dict(dtype=torch.float16)),
            (16, 8192, dict(causal=False)),
            (16, 8192, dict(max_attn_len=256)),
            (16, 8192, dict(max_attn_len=4096, contextual_seq_len=3)),
        ):
            assert not backward_settings(users, length, **options).adds_to_dq, options
        launches.clear()
        for mask in (dict(max_attn_len=4096), dict(num_targets=torch.full((16,), 9), contextual_seq_len=3)):
            assert backward_settings(16, 8192, **mask).adds_to_dq
        with attention_kernel(hopper=True), five_products():
            run(table.Sample(LAYER), sized(7, 96, 80, "silu_qkv", dtype=torch.bfloat16))
    compile_and_fit([one for one in launches if one.name == "attention_finish_dq"], gpu)
    launches = [one for one in launches if one.arguments.get("cells_ptr") is not None]
    assert len(launches) == 3
    assert_the_products_overlap(launches, gpu)


def many_last_rows_get_the_hopper_kernel(gpu):
    mask = dict(
        targets=[3] * 20, contextual_seq_len=4, key_ranges=torch.zeros(40_000, 1, 2, dtype=torch.int32)
    )
    whole = batch([2000] * 20, "cpu", heads=4, sizes=(128, 128), dtype=torch.bfloat16, **mask)
    for count, served in (
        (0, {"attention_forward", "attention_backward"}),
        (1, {"attention_forward", "hopper_attention"}),
        (1500, {"hopper_attention"}),
    ):
        with recorded_launches(start=False) as launches:
            run(DELTA, last_queries(whole, [count] * 20))
        assert {one.name for one in launches if one.name.endswith(("ward", "attention"))} == served
        compile_and_fit(launches, gpu)
        sass.assert_sound(launches)
    padding, offsets = torch.empty(2048, 2, 256, dtype=torch.bfloat16), torch.zeros(3, dtype=torch.int64)
    with recorded_launches(start=False) as launches:  # without keys, there is nothing to describe
        DELTA.op(1, 1.0, padding, padding[:0], padding[:0], offsets, query_offsets=offsets)
    assert "hopper_attention" not in {one.name for one in launches}


def large_batches_of_long_sequences_get_the_hopper_kernel(gpu):
    for size, (users, length) in itertools.product((64, 128, 256), ((32, 1024), (2, 256), (2**15, 32))):
        gets_it = length == 1024 or (length, size) == (256, 256)
        tokens = torch.empty(1, 4, size, dtype=torch.bfloat16).expand(users * length, -1, -1)
        qkv = [tokens.detach().requires_grad_() for _ in range(3)]
        with recorded_launches(start=False) as launches:
            out = torch.ops.normops.hstu_mha(length, 1.0, *qkv, torch.arange(users + 1) * length)
            torch.autograd.grad(out, qkv, tokens)
        served = {launch.name for launch in launches} - {"attention_plan"}
        assert served == ({"hopper_attention"} if gets_it else {"attention_forward", "attention_backward"})


def a_failed_build_warns_and_falls_back(gpu):
    # Not at the top, since a kernel's module notes the GPU's maker when it is imported.
    from torchnorm_ops.kernels.attention.hopper import kernel

    for broken in (
        mock.patch.object(kernel.hopper_attention, "run", side_effect=RuntimeError("a compiler pass failed")),
        mock.patch.dict(sys.modules, {"torchnorm_ops.kernels.attention.hopper.launch": None}),
        mock.patch.object(kernel.hopper_attention, "run", side_effect=triton.OutOfResources(2, 1, "memory")),
    ):
        absent_gpu.install(gpu)
        with (
            broken,
            warnings.catch_warnings(record=True) as caught,
            recorded_launches() as launches,
            attention_kernel(hopper=True),
        ):
            warnings.simplefilter("always", UserWarning)
            for _ in range(2):
                train_attention(64, 512, torch.bfloat16)
        assert ["Gluon failed" in str(warning.message) for warning in caught] == [True] * 2  # each direction
        served = [launch.name for launch in launches if launch.name.endswith("ward")]
        assert served == ["attention_forward", "attention_backward"] * 2


def a_failed_launch_raises_and_turns_nothing_off(gpu):
    absent_gpu.install(gpu)
    with recorded_launches() as launches, attention_kernel(hopper=True):
        with (
            mock.patch(
                "torchnorm_ops.kernels.attention.hopper.launch.describe", side_effect=ValueError("once")
            ),
            pytest.raises(ValueError, match="once"),
        ):
            train_attention(64, 512, torch.bfloat16)
        train_attention(64, 512, torch.bfloat16)
    assert {launch.name for launch in launches} == {"attention_plan", "hopper_attention"}


def the_log_says_why_the_hopper_kernel_declines(gpu):
    bias = dict(position_bias=torch.zeros(3))
    for size, tokens, dtype, options, line in (
        (256, 512, torch.bfloat16, {}, "serves attention"),
        (
            64,
            8,
            torch.bfloat16,
            {},
            "declines attention's backward, because its sequences are too short or too few",
        ),
        (256, 512, torch.float32, {}, "declines attention, because its dtype is not of 16 bits"),
        (256, 512, torch.bfloat16, bias, "declines attention, because it has position_bias"),
    ):
        with recorded_launches(start=False), TestCase().assertLogs("torchnorm_ops", "DEBUG") as log:
            train_attention(size, tokens, dtype, **options)
        assert f"hopper_attention {line}" in [record.getMessage() for record in log.records], log.output
    with (
        recorded_launches(start=False) as launches,
        mock.patch.object(backends, "DISABLED", {"hopper_attention"}),
    ):
        train_attention(256, 512, torch.bfloat16)
    assert {launch.name for launch in launches} == {
        "attention_plan",
        "attention_forward",
        "attention_backward",
    }


def c_arguments(arguments):
    """As Triton's C launcher reads them. Hooks that do nothing count as none."""
    if isinstance(arguments, (tuple, list)):
        return [c_arguments(argument) for argument in arguments]
    if torch.is_tensor(arguments):
        return arguments.data_ptr()
    return None if type(arguments).__name__ in ("LazyDict", "HookChain") else arguments


def direct_launches_are_tritons_own(gpu):
    """Whatever the arguments, a launcher starts the kernel that Triton would, with the same values."""
    direct, started = [], absent_gpu.STARTED

    def launch_both_ways(launcher, grid, *values, **keywords):
        with mock.patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run) as lookup:
            vars(launcher)["launch"](grid, *values, **keywords)
        direct.append(not lookup.called)
        arguments = dict(zip(launcher.positional, values, strict=True)) | keywords
        launcher.kernel[grid](**arguments, **launcher.constants, **launcher.options)
        assert c_arguments(started[-2]) == c_arguments(started[-1]), launcher.kernel

    def expect(is_direct, function, *arguments):
        direct.clear()
        function(*arguments)
        assert direct == [is_direct and gpu != "gfx942"] * len(direct) != []

    rms_norm, buffer = torch.ops.normops.rms_norm, torch.empty(2**31 + 128, dtype=torch.float16)
    with each_launch_through(launch_both_ways):
        for sample in (GATED, MHA) if gpu != "gfx942" else ():
            for rows, is_direct in ((9, False), (16, True), (3, True)):
                expect(is_direct, run, sample, resolve(sample((rows,), 32, dtype=torch.float16)))
        for tokens, is_direct in ((512, False), (777, True)) if gpu == "sm_90" else ():
            with attention_kernel(hopper=True):
                expect(is_direct, train_attention, 64, tokens, torch.bfloat16)
        for tokens, is_direct in ((20, False), (33, True)) if gpu == "sm_90" else ():
            with attention_kernel(hopper=True), matmul_kernel(hopper=True):
                layer = sized(2, 64, 64, "silu_qkv", "output_bias", tokens=tokens, dtype=torch.bfloat16)
                expect(is_direct, run, table.Sample(LAYER), layer)
                expect(is_direct, run, BLOCK, sized_block(tokens, 64, 128, dtype=torch.bfloat16))
        for rows, is_direct in ((1, False), (16, True)) if gpu == "sm_90" else ():
            expect(
                is_direct,
                lambda arguments: BLOCK.op(**arguments),
                sized_block(rows, 72, 136, dtype=torch.float16),
            )
        # Each is direct if Triton gives it the kernel of the one before. The gap is the stride less 16.
        for offset, stride, is_direct in (
            (0, 32, False),
            (8, 48, True),
            (0, 0, True),
            (1, 32, False),
            (3, 32, True),
            (0, 32, False),
            (0, 24, False),
            (0, 19, True),
            (0, 17, False),
            (0, 17, True),
            (0, 33, False),
            (0, 2**31 + 16, False),
            (8, 2**31 + 32, True),
            (0, 32, False),
        ):
            expect(is_direct, rms_norm, buffer.as_strided((2, 16), (stride, 1), offset))
        small = torch.empty(2, 16, dtype=torch.float16)
        expect(False, rms_norm, small)
        expect(True, rms_norm, buffer[:32].view(2, 16))  # for AMD, its large storage means another kernel
        triton.knobs.runtime.debug = True
        expect(False, rms_norm, small)
        triton.knobs.runtime.debug = False


def a_launch_keeps_its_kernel_loaded(gpu):
    """Triton drops a kernel from its cache when another thread has compiled the same one."""
    with recorded_launches() as launches:
        torch.ops.normops.rms_norm(torch.empty(2, 48, dtype=torch.float16))
    (launch,) = launches
    compiled = weakref.ref(launch.kernel.warmup(**launch.arguments, **launch.options, grid=launch.grid))
    launch.kernel.device_caches.clear()
    gc.collect()
    assert compiled() is not None


if __name__ == "__main__":
    gpus, *checks = sys.argv[1:]
    for gpu in gpus.split(","):
        absent_gpu.install(gpu)
        for check in checks:
            globals()[check](gpu)
            print(f"{gpu} passed: {check}")
