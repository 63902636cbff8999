"""Kernels compile in widths, heads and some strides. Those may be symbolic, or change from call to call."""

import pytest
import table
import torch
from compare import Wrapped, assert_accurate, assert_same, compile_backend, is_float, resolve, run
from launches import recorded_launches
from table import each_rich, one_per_private_op
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch.export import Dim

from torchnorm_ops.kernels.attention.portable import strides

ops = torch.ops.normops
MHA = table.Sample(table.entry("hstu_mha"))


def decode(q, k, offsets):
    """The stride of the last token's query grows with the sequence."""
    return ops.delta_hstu_mha(64, 0.125, q[:, -1], k, k, offsets)


def decode_inputs(length, device, heads=2, size=16):
    data, offsets = table.Data(device=device), torch.arange(4, device=device) * length
    return data.randn(3, length, heads, size), data.randn(3 * length, heads, size), offsets


class Views(torch.nn.Module):
    """Each op has inputs of its own, so that it alone has to check them."""

    def forward(self, q, k, offsets, x, kept, pair):
        return (
            decode(q, k, offsets),
            ops.rms_norm(x[:, -1]),
            ops.layer_norm(x.narrow(1, 0, kept.shape[0])),  # contiguous only if it keeps all
            ops.layer_norm_mul_dropout(pair[0], pair[1], None, None, 1e-5, 0.5, True, True, seed=1),
        )


def views_inputs(device, length=5, kept=4, heads=2, size=16, width=24, gated_width=40):
    data = table.Data(device=device)
    x, pair = data.randn(3, length, width), data.randn(2, length, gated_width)
    return *decode_inputs(length, device, heads, size), x, data.randn(kept), pair


@pytest.mark.release
def test_a_package_follows_strides_and_checks_the_sizes_that_it_compiled_in(traced_kernels, tmp_path, capfd):
    device, auto, model = traced_kernels.device, Dim.AUTO, Views()
    shapes = dict(
        q={1: auto, 2: auto, 3: auto},
        k={0: auto, 1: auto, 2: auto},
        offsets=None,
        x={1: auto, 2: auto},
        kept={0: auto},
        pair={1: auto, 2: auto},
    )
    program = torch.export.export(model, views_inputs(device), dynamic_shapes=shapes)
    others = [dict(heads=3), dict(size=32), dict(width=48), dict(gated_width=64)]
    all_other = views_inputs(device, heads=3, size=32, width=48, gated_width=64)
    assert_same(program.module()(*all_other), model(*all_other))

    with torch._inductor.config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}):
        package = aoti_load_package(aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2")))
    for length, kept in ((5, 4), (9, 4), (3, 3)):
        inputs = views_inputs(device, length, kept)
        torch.testing.assert_close(package(*inputs), model(*inputs))

    def reason(*inputs):
        with pytest.raises(RuntimeError) as caught:
            package(*inputs)
        return str(caught.value) + capfd.readouterr().err  # some releases only log it

    for change in others:
        assert f"but received {max(change.values())}" in reason(*views_inputs(device, **change))
    q, k, *rest = views_inputs(device)
    assert "but received 2" in reason(q, k[:2], *rest)  # fewer keys than queries


def test_a_growing_stride_soon_compiles_nothing(kernels):
    with recorded_launches() as launches:
        for length in range(1, 9):
            q, k, offsets = decode_inputs(length, kernels.device)
            assert_same(decode(q, k, offsets), decode(q[:, -1:].contiguous(), k, offsets))
    constants = [launch.arguments["Q_STRIDE"] for launch in launches if launch.name == "attention_forward"]
    assert constants[::2] == [32, 64, 96, 128, 160, 0, 0, 0]


def test_a_growing_stride_soon_compiles_no_graph(traced_kernels):
    counter = CompileCounterWithBackend(compile_backend(traced_kernels.device))
    function = torch.compile(decode, fullgraph=True, backend=counter)
    for length in range(2, 7):
        inputs = decode_inputs(length, traced_kernels.device)
        torch.testing.assert_close(function(*inputs), decode(*inputs))
    assert counter.frame_count == 2


@pytest.mark.parametrize("gap", [0, 3, 16])
def test_strides_that_are_arguments_give_the_same_bits(gap, kernels, monkeypatch):
    """Also those of the gradients that the layer writes into its projection's."""
    layer = table.Sample(table.entry("hstu_preprocess_and_attention"))
    arguments, of_layer = MHA(device=kernels.device), layer(device=kernels.device)
    arguments["k"] = arguments["k"][:1].expand_as(arguments["q"])
    for name in "qv":
        padded = torch.nn.functional.pad(arguments[name].flatten(1), (0, gap))
        arguments[name] = padded[:, : padded.shape[1] - gap].view_as(arguments[name])
    want = run(MHA, arguments | {name: arguments[name].contiguous() for name in "qkv"}), run(layer, of_layer)
    for op in table.KERNEL_OPS:
        op.prepared.clear()
    monkeypatch.setattr(strides, "MOST_STRIDES", 0)
    assert_same((run(MHA, arguments), run(layer, of_layer)), want)


def kept_view(tensor, kept):
    return torch.stack([tensor, tensor], 1)[kept][:, 1]


@pytest.mark.crossing
@each_rich(one_per_private_op())
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_views_whose_row_count_depends_on_data(sample, traced_kernels):
    arguments = resolve(sample((15,), device=traced_kernels.device))
    module, keep = Wrapped(sample.op, arguments), torch.ones(15, dtype=torch.bool).to(traced_kernels.device)

    def through_views(*tensors):
        (kept,) = keep.nonzero(as_tuple=True)
        return module(*[kept_view(t, kept) if is_float(t) and t.shape[0] == 15 else t for t in tensors])

    backend = compile_backend(traced_kernels.device)
    function = module.through(torch.compile(through_views, fullgraph=True, backend=backend))
    assert_accurate(sample, arguments, run(sample, arguments, function))


@pytest.mark.parametrize("dim", [0, 1])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, error_on_recompile=True)
def test_any_leading_size_may_depend_on_data_and_be_zero_or_one(dim, traced_kernels):
    def function(x, keep):
        x, u = x.index_select(dim, keep.nonzero()[:, 0]).chunk(2, -1)
        return ops.layer_norm_mul_dropout(x, u, None, None, 1e-5, 0.0, False), ops.rms_norm(x.transpose(0, 1))

    device = traced_kernels.device
    fast = torch.compile(function, fullgraph=True, backend=compile_backend(device))
    x = torch.randn(3, 3, 32, device=device)
    for count in (2, 1, 0):
        keep = torch.arange(3, device=device) < count
        assert_same(fast(x, keep), function(x, keep))
