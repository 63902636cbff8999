"""What the fused HSTU layer saves and copies."""

import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import table
import torch
from attention_inputs import LAYER, sized
from compare import (
    Wrapped,
    assert_accurate,
    assert_same,
    call,
    cotangent,
    differentiable_names,
    map_floats,
    resolve,
    run,
    trained,
)
from launches import count_of, matmul_kernel, recorded_launches
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from torchnorm_ops.kernels.runtime.device import device_of
from torchnorm_ops.meta import mul_dropout as gate_meta
from torchnorm_ops.ops.hstu import layer_gradients, layer_steps, uvqk_views
from torchnorm_ops.ops.hstu.attention import attention
from torchnorm_ops.ops.hstu.layer import layer
from torchnorm_ops.ops.mul_dropout import mul_dropout, mul_dropout_backward

INPUT, OUTPUT = table.entry("hstu_preprocess_and_attention"), table.entry("hstu_compute_output")
TOKENS, WIDTH, COLUMNS = 40, 24, 28
FP16 = torch.float16
RECOMPUTED = [
    (INPUT, "recompute_uvqk_in_backward", COLUMNS),
    (INPUT, "recompute_normed_x_in_backward", WIDTH),
    (OUTPUT, "recompute_y_in_backward", WIDTH),
    (LAYER, "recompute_uvqk", COLUMNS),
    (LAYER, "recompute_normed_x", WIDTH),
    (LAYER, "recompute_y", 18),
]


def saved_bytes(sample, device, compiled):
    arguments, saved = map_floats(torch.Tensor.requires_grad_, resolve(sample((TOKENS,), device=device))), {}
    module = Wrapped(sample.op, arguments)
    torch.compiler.reset()
    function = torch.compile(module, fullgraph=True, dynamic=False) if compiled else module
    function(*module.inputs(arguments))

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*module.inputs(arguments))
    given = {value.data_ptr() for value in module.inputs(arguments)}
    return sum(size for address, size in saved.items() if address not in given)


@pytest.mark.parametrize(("entry", "flag", "columns"), RECOMPUTED, ids=[case[1] for case in RECOMPUTED])
class TestRecompute:
    @pytest.mark.crossing(compiled=[False])
    @pytest.mark.parametrize("compiled", [False, True])
    def test_keeps_its_tensor_out_of_what_is_saved(self, entry, flag, columns, compiled, device):
        without, recomputing = [saved_bytes(table.Sample(entry, f), device, compiled) for f in ((), (flag,))]
        assert without - recomputing >= TOKENS * columns * 4

    def test_changes_no_value(self, entry, flag, columns, backend):
        found = [
            run(s, s(device=backend.device)) for s in (table.Sample(entry), table.Sample(entry, (flag,)))
        ]
        assert_same(*found)


@pytest.mark.release
@pytest.mark.parametrize("group_norm", [(), ("group_norm",)], ids=str)
def test_overwriting_a_recomputed_u_changes_no_value(group_norm, kernels):
    found = []
    for flags in ((), ("recompute_uvqk",)):
        arguments = sized(4, 8, 32, *group_norm, *flags, tokens=150, device=kernels.device)
        with recorded_launches() as launches:
            found.append(run(table.Sample(LAYER), arguments))
        (gate,) = [launch.arguments for launch in launches if launch.name == "mul_dropout_backward"]
        assert (gate["dx_ptr"] is gate["u_ptr"]) == bool(flags)
    assert_same(*found)


@pytest.mark.parametrize(
    ("hidden_dim", "flags"), [(32, ()), (10, ("group_norm",)), (32, ("concat_ux",)), (9, ())]
)
def test_a_recomputed_y_takes_no_second_forward_if_aligned(hidden_dim, flags, kernels):
    found = []
    for more in ((), ("recompute_y",)):
        arguments = sized(4, 8, hidden_dim, *flags, *more, tokens=150, dtype=FP16, device=kernels.device)
        with recorded_launches() as launches:
            found.append(run(table.Sample(LAYER), arguments))
    assert count_of("mul_dropout_forward", launches) == 1 + hidden_dim % 2
    assert_same(*found)


@pytest.mark.crossing(width=[8, 320])
@pytest.mark.parametrize(("heads", "p"), [(None, 0.1), (4, 0.1), (None, 0.0)])
@pytest.mark.parametrize("width", [8, 72, 160, 200, 256, 320, 512, 768, 1536, 3072, 4096])
def test_the_gates_backward_writes_y_over_dy_in_every_tiling(width, heads, p, kernels):
    """At a gap that 16 does not divide, the loads and the stores of an element are in different warps."""
    data = table.Data(dtype=torch.bfloat16 if kernels.device == "cuda" else FP16, device=kernels.device)
    rows = 2**22 // width + 1001 if kernels.device == "cuda" else 9  # several tiles for each program
    (x, u), (weight, bias) = data.randn(2, rows, width), data.randn(2, heads or width)
    seed = torch.tensor(5, device=x.device) if p else None
    gate = dict(x=x, u=u, weight=weight, bias=bias, seed=seed, p=p, heads=heads)
    gate |= dict(concat_u=True, concat_x=True, silu_u=True, activation="silu")
    y, stats = mul_dropout(gate_meta.Forward(**gate))
    dy, found = data.randn(rows, 4 * width)[:, width:], []
    for needs_y in (False, True):
        needs = gate_meta.Gradients(True, True, True, True, True, needs_y)
        into = [*map(torch.empty_like, (x, u, weight, bias, u[0])), dy if needs_y else None]
        arguments = gate_meta.Backward(**gate, stats=stats, dy=dy, needs=needs, writes_slices=True)
        found.append(mul_dropout_backward.execute(arguments, gate_meta.Gradients(*into))[:-1])
    assert_same(*found)
    assert_same(dy, y)


@pytest.mark.parametrize("entry", [INPUT, LAYER], ids=lambda entry: entry.name)
def test_q_k_v_and_their_gradients_are_never_copied(entry, kernels):
    sample, activities = table.Sample(entry), [torch.profiler.ProfilerActivity.CPU]
    with recorded_launches() as launches, torch.profiler.profile(activities=activities) as profile:
        run(sample, sample(device=kernels.device))

    def buffers(kernel, *names):
        (launch,) = [launch for launch in launches if launch.name == kernel]
        return {launch.arguments[f"{name}_ptr"].untyped_storage().data_ptr() for name in names}

    assert (
        len(buffers("attention_forward", "q", "k", "v") | buffers("attention_backward", "q", "k", "v")) == 1
    )
    assert len(buffers("attention_backward", "dq", "dk", "dv")) == 1
    assert not {"aten::cat", "aten::clone"} & {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "sample",
    [*table.samples([LAYER]), table.Sample(INPUT), table.Sample(INPUT, ("silu_qkv",))],
    ids=["base", "rich", "half", "half with silu"],
)
def test_pytorch_runs_only_the_products(sample, kernels):
    arguments, activities = sample((TOKENS,), device=kernels.device), [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        run(sample, arguments, cotangent=lambda result, _: torch.ones_like(result))
    passes = {"add", "add_", "cat", "clone", "mul", "silu", "silu_backward", "sum", "zero_"}
    over_tokens = {
        event.name for event in profile.events() if any(s[:1] == [TOKENS] for s in event.input_shapes)
    }
    assert "aten::mm" in over_tokens
    assert not over_tokens & {f"aten::{name}" for name in passes}


def as_two_ops(x, output_bias, output_weight, scaling_seqlen, dropout_ratio, seed, **first):
    norms = [
        [first.pop(f"{norm}_norm_{name}") for name in ("weight", "bias")] for norm in ("input", "output")
    ]
    first |= dict(causal=True, num_targets=None, max_attn_len=0, contextual_seq_len=0, sort_by_length=False)
    first |= dict(recompute_uvqk_in_backward=False, recompute_normed_x_in_backward=False)
    u, attn, _, _ = INPUT.op(x, *norms[0], 1e-6, max_seq_len=scaling_seqlen, attn_alpha=0.5, **first)
    return output_bias + OUTPUT.op(
        attn, u, x, *norms[1], 1e-6, output_weight, 2, 3, dropout_ratio, True, concat_ux=True, seed=seed
    )


def test_it_is_the_two_ops_with_the_same_mask(backend):
    sample = table.Sample(LAYER, ("output_bias",))
    arguments = sample(device=backend.device)
    torch.testing.assert_close(
        run(sample, arguments), run(sample, arguments, as_two_ops), rtol=1e-4, atol=1e-4
    )


def test_over_many_draws_it_is_no_less_accurate_than_eager():
    """One draw says little of a gradient with two elements, such as that of this group norm's weight."""
    sample, ours, eager = table.Sample(LAYER), [], []
    for seed in range(100):
        arguments = sized(2, 4, 3, "group_norm", dtype=torch.float16)
        generator = torch.Generator().manual_seed(seed)
        arguments["x"] = torch.randn(arguments["x"].shape, generator=generator).half()
        exact = run(sample, map_floats(torch.Tensor.double, arguments), sample.oracle)
        for errors, function in ((ours, sample.op), (eager, sample.oracle)):
            found = run(sample, arguments, function)
            errors.append([(found[name] - exact[name]).abs().max() for name in exact])
    assert (torch.tensor(ours).mean(0) <= torch.tensor(eager).mean(0)).all()


@pytest.mark.crossing(flags=[("output_bias",)])
@pytest.mark.parametrize(
    "flags", [("output_bias",), ("concat_ux",), LAYER.rich], ids=["bias", "no concat", "rich"]
)
@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ((3, 2, 24), dict(tokens=150)),  # dy is wider than v, q and k, and a program takes several tiles
        ((1, 8, 8), dict(tokens=1)),
        ((12, 5, 24), dict(tokens=4, width=13000)),  # the input norm's rows are cut into chunks
        ((33, 8, 256), dict(tokens=3)),  # and the gate's
    ],
    ids=str,
)
def test_sizes(sizes, shape, flags, kernels, poisoned):
    assert_accurate(table.Sample(LAYER), sized(*sizes, *flags, **shape, device=kernels.device))


def as_its_formula(arguments):
    with mock.patch("torchnorm_ops.ops.hstu.layer.layer", layer.reference):
        return call(LAYER.op, arguments)


@pytest.mark.parametrize("flags", [(), ("silu_qkv",), LAYER.rich], ids=["base", "silu", "rich"])
@pytest.mark.parametrize("first_tokens", [0, 1, 15])
def test_the_prepared_forward_gives_the_bits_of_its_formula(first_tokens, flags, kernels, poisoned):
    """Whatever the call that prepared it."""
    call(LAYER.op, sized(2, 8, 4, *flags, tokens=first_tokens, device=kernels.device))
    for tokens in (40, 1, 0):
        arguments = sized(2, 8, 4, *flags, tokens=tokens, device=kernels.device)
        assert_same(call(LAYER.op, arguments), as_its_formula(arguments))
    assert len(layer.prepared) == 1


def test_a_new_dropout_ratio_prepares_nothing(kernels):
    arguments = sized(2, 8, 4, device=kernels.device)
    call(LAYER.op, arguments)
    with mock.patch.object(attention, "_prepare") as prepare:
        call(LAYER.op, arguments | dict(dropout_ratio=0.3))
    prepare.assert_not_called()
    assert len(layer.prepared) == 1


@torch.no_grad()
def test_no_view_reaches_beyond_a_narrow_projection():
    """A decomposed export calls the private op, without the public one's checks."""
    with pytest.raises(RuntimeError, match="split"):
        uvqk_views.u_and_vqk(
            SimpleNamespace(num_heads=2, attn_dim=3, hidden_dim=4), torch.ones(5, COLUMNS - 1)
        )


@torch.no_grad()
def test_the_k_and_v_of_a_prefill_are_views_that_autograd_knows(backend):
    *_, k, v = call(INPUT.op, table.Sample(INPUT, ("prefill",))(device=backend.device))
    assert k._base is not None
    assert k._base is v._base


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("product_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_prepared_forward_follows_autocast(dtype, product_dtype, kernels, poisoned):
    arguments = sized(2, 8, 4, "silu_qkv", dtype=dtype, device=kernels.device)
    with torch.autocast(kernels.device, product_dtype):
        (found,), (want,) = call(LAYER.op, arguments), as_its_formula(arguments)
    assert found.dtype == dtype
    # On a GPU, a float32 skip gets the product unrounded.
    assert (found - want).abs().max() <= torch.finfo(product_dtype).eps * (want - arguments["x"]).abs().max()


@pytest.mark.cuda
def test_cublas_may_be_told_to_add_in_float16_at_any_time(monkeypatch):
    arguments = sized(2, 8, 4, "silu_qkv", device="cuda")
    with torch.autocast("cuda", torch.float16):
        want = run(table.Sample(LAYER), arguments)
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
        found = run(table.Sample(LAYER), arguments)
    for name, value in want.items():
        assert (found[name] - value).norm() <= 8 * torch.finfo(torch.float16).eps * value.norm(), name


def test_the_gradient_through_a_saturated_silu_is_accurate(kernels):
    arguments = sized(2, 4, 4, "silu_qkv", device=kernels.device)
    arguments["uvqk_bias"][8:12] = -14  # the first head's v
    found = run(table.Sample(LAYER), arguments)
    want = run(table.Sample(LAYER), map_floats(torch.Tensor.double, arguments), LAYER.oracle)
    torch.testing.assert_close(found["duvqk_bias"][8:12], want["duvqk_bias"][8:12].float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("flags", [(), ("recompute_uvqk",)], ids=["saved", "recomputed"])
def test_on_hopper_the_silu_of_v_q_and_k_needs_no_pass(flags, kernels):
    arguments = sized(16, 8, 8, "silu_qkv", *flags, width=64, dtype=torch.float16, device=kernels.device)
    with recorded_launches() as launches, matmul_kernel(hopper=True):
        found = run(table.Sample(LAYER), arguments)
    assert_accurate(table.Sample(LAYER), arguments, found)
    names = [launch.name for launch in launches if launch.name in ("hopper_matmul", "silu_forward")]
    is_hopper = kernels.device == "cuda" and device_of(arguments["x"]).hopper
    assert names == ["hopper_matmul" if is_hopper else "silu_forward"] * (1 + len(flags))


@pytest.mark.release
@pytest.mark.parametrize("entry", [INPUT, LAYER], ids=lambda entry: entry.name)
def test_compiled_code_takes_that_product_too(entry, kernels):
    sample, heads = table.Sample(entry, ("silu_qkv",)), table.Heads(16, 8, 8)
    arguments = sample((15,), 64, layer_heads=heads, dtype=torch.float16, device=kernels.device)
    module, found, names = Wrapped(entry.op, arguments), [], []
    for function in (module, torch.compile(module, fullgraph=True, dynamic=True)):
        with matmul_kernel(hopper=True):
            run(sample, arguments, module.through(function))
            with recorded_launches() as launches:
                found.append(run(sample, arguments, module.through(function)))
        names.append([launch.name for launch in launches if launch.name == "hopper_matmul"])
    assert names[0] == names[1]
    assert_accurate(sample, arguments, found[1])


@pytest.mark.crossing(flags=[("output_bias",)])
@pytest.mark.parametrize("flags", [("output_bias",), LAYER.rich], ids=["bias", "rich"])
def test_each_gradient_alone(flags, backend):
    sample = table.Sample(LAYER, flags)
    arguments = sample(device=backend.device)
    want = run(sample, arguments)
    for name in differentiable_names(arguments):
        alone = arguments[name].detach().requires_grad_()
        (out,) = call(sample.op, arguments | {name: alone})
        torch.testing.assert_close(torch.autograd.grad(out, alone, cotangent(out))[0], want[f"d{name}"])


@table.each([LAYER])
def test_backward_overwrites_nothing_that_a_kept_graph_needs(sample, backend):
    arguments = map_floats(torch.Tensor.requires_grad_, sample(device=backend.device))
    inputs, (out,) = [arguments[name] for name in differentiable_names(arguments)], call(sample.op, arguments)
    dout = cotangent(out)
    assert_same(*[torch.autograd.grad(out, inputs, dout, retain_graph=keep) for keep in (True, False)])
    assert_same(dout, cotangent(out))


@pytest.mark.parametrize("compiled", [False, True])
def test_y_is_freed_before_its_gradient_is_allocated(compiled, device, monkeypatch):
    arguments = map_floats(torch.Tensor.requires_grad_, table.Sample(LAYER)((TOKENS,), device=device))
    module, storages, seen = Wrapped(LAYER.op, arguments), [], []
    function = torch.compile(module, fullgraph=True, dynamic=False) if compiled else module
    allocate = layer_gradients._room_for_duvqk_and_dy
    monkeypatch.setattr(
        layer_gradients, "_room_for_duvqk_and_dy", lambda a: seen.extend(y() for y in storages) or allocate(a)
    )
    (out,) = function(*module.inputs(arguments))
    storages += [
        weakref.ref(t.untyped_storage())
        for t in out.grad_fn.saved_tensors
        if t is not None and t.numel() == TOKENS * 18
    ]
    out.sum().backward()
    assert seen == [None]


@pytest.mark.parametrize("op", [layer_steps.silu, layer_steps.norm_and_skip], ids=lambda op: op.name)
def test_opcheck_of_the_pieces(op, device):
    torch.library.opcheck(op.overload, (torch.randn(5, 24, device=device)[:, :8].requires_grad_(),))


@pytest.mark.parametrize(
    ("name", "flags", "forward", "backward"),
    [
        # The sample has sequences of 7 and 6 tokens: 85 pairs. 15 tokens enter the projections.
        ("hstu_mha", (), 2 * 85 * 2 * (8 + 5), 2 * 85 * 2 * (3 * 8 + 2 * 5)),
        ("delta_hstu_mha", (), 2 * (2 * 13) * 2 * (8 + 5), 2 * (2 * 13) * 2 * (3 * 8 + 2 * 5)),
        # One query of the first, and two of the second.
        ("delta_hstu_mha", ("query_offsets",), 2 * 19 * 2 * (8 + 5), 2 * 19 * 2 * (3 * 8 + 2 * 5)),
        ("paged_hstu_mha", (), 2 * (7 * (5 + 7) + 6 * (4 + 6)) * 2 * (8 + 5), 0),
        ("hstu_compute_uqvk", (), 2 * 15 * 24 * 28, 4 * 15 * 24 * 28),
        (INPUT.name, (), 2 * 15 * 24 * 28 + 2 * 85 * 2 * 7, 4 * 15 * 24 * 28 + 2 * 85 * 2 * 18),
        (
            INPUT.name,
            (RECOMPUTED[0][1],),
            2 * 15 * 24 * 28 + 2 * 85 * 2 * 7,
            6 * 15 * 24 * 28 + 2 * 85 * 2 * 18,
        ),
        (LAYER.name, (), 2 * 15 * 24 * 46 + 2 * 85 * 2 * 7, 4 * 15 * 24 * 46 + 2 * 85 * 2 * 18),
        (
            LAYER.name,
            tuple(table.RECOMPUTE_IN_LAYER),
            2 * 15 * 24 * 46 + 2 * 85 * 2 * 7,
            4 * 15 * 24 * 46 + 2 * 15 * 24 * 28 + 2 * 85 * 2 * 18,
        ),
        (OUTPUT.name, (), 2 * 15 * 24 * 10, 4 * 15 * 24 * 10),
        (OUTPUT.name, (RECOMPUTED[2][1],), 2 * 15 * 24 * 10, 4 * 15 * 24 * 10),
    ],
)
def test_flop_counter(name, flags, forward, backward, device):
    sample = table.Sample(table.entry(name), flags)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), FlopCounterMode(display=False) as counter:
            call(sample.op, sample(device=device))
        assert counter.get_total_flops() == forward
    with FlopCounterMode(display=False) as counter:
        run(sample, sample(device=device))
    assert counter.get_total_flops() == forward + backward


def transformed_backwards(backward, cotangent):
    """Backward is linear in its cotangent, so each of these is `backward(cotangent)`."""
    with torch.inference_mode():
        yield torch.vmap(backward)(cotangent[None])[0]
    yield torch.func.jvp(backward, (cotangent * 0,), (cotangent,))[1]
    with forward_ad.dual_level():
        yield forward_ad.unpack_dual(backward(forward_ad.make_dual(cotangent * 0, cotangent))).tangent


@table.each([LAYER, table.entry("hstu_preprocess_and_attention")], ("base",))
def test_an_ordinary_graphs_backward_can_be_transformed(sample, device):
    arguments = trained(sample(dtype=torch.float64, device=device))
    result, x = call(sample.op, arguments)[0], arguments["x"]

    def backward(cotangent):
        return torch.autograd.grad(result, x, cotangent, retain_graph=True)[0]

    cotangent = torch.randn_like(result)
    want = backward(cotangent)
    assert want.any()
    for found in transformed_backwards(backward, cotangent):
        torch.testing.assert_close(found, want)


def test_autocast_does_not_admit_a_float8_weight(device):
    """A cast would drop the scale that goes with it."""
    arguments = sized(2, 8, 4, device=device)
    arguments["output_weight"] = arguments["output_weight"].to(torch.float8_e4m3fn)
    with (
        torch.autocast(device, torch.bfloat16),
        pytest.raises(RuntimeError, match=r"output_weight must .*float8"),
    ):
        call(LAYER.op, arguments)
