"""The adaptive norms' modulators: how they broadcast, and the sums of their gradients."""

import itertools

import pytest
import table
import torch
from compare import assert_accurate, assert_same, compile_backend, run
from launches import recorded_launches

ops = torch.ops.normops
ADD = table.Sample(table.entry("add_modulated_layer_norm"), ("weight",))
MODULATORS = ("gate", "scale", "shift")
FULL = (3, 3, 3, 8)  # equal sizes, so that no mix-up of dimensions can raise


def with_modulators(shapes, device, lead=FULL[:-1]):
    data = table.Data(device=device)
    modulators = {name: data.randn(*shape) for name, shape in zip(MODULATORS, shapes, strict=True)}
    return ADD(lead, FULL[-1], device=device) | modulators


@pytest.mark.parametrize("shape", [FULL[-1:], *itertools.product(*[(1, size) for size in FULL])], ids=str)
def test_every_way_to_broadcast(shape, backend, poisoned):
    assert_accurate(ADD, with_modulators([shape] * 3, backend.device))


@pytest.mark.parametrize(
    "shapes",
    [*itertools.permutations([(8,), (3, 3, 1, 8), FULL]), [(3, 1, 1, 8), (1, 3, 1, 8), (1, 1, 3, 8)]],
    ids=str,
)
def test_each_broadcasts_in_its_own_way(shapes, backend, poisoned):
    assert_accurate(ADD, with_modulators(shapes, backend.device))


@pytest.mark.crossing(width=[8])
@pytest.mark.parametrize("width", [8, 600])
@pytest.mark.parametrize(("groups", "span"), [(1, 700), (2, 129), (7, 37), (301, 2), (3, 0), (0, 3)])
def test_each_groups_sums_have_all_its_rows_and_no_others(groups, span, width, kernels, poisoned):
    """Programs share groups, or have several. With these values every sum is exact."""
    x = torch.zeros(groups, span, width, device=kernels.device)
    gate, shift = [x.new_ones(groups, 1, width, requires_grad=True) for _ in range(2)]
    counts = torch.arange(groups * span, device=x.device).view(groups, span, 1).expand_as(x).float()
    out, total = ops.add_modulated_rms_norm(x + 1, x, gate, None, shift)
    (dshift,), (dgate,) = (
        torch.autograd.grad(out, shift, counts, retain_graph=True),
        torch.autograd.grad(total, gate, counts),
    )
    assert_same((dshift, dgate), (counts.sum(1, keepdim=True),) * 2)


@pytest.mark.crossing(batch=[37])
@pytest.mark.parametrize(("batch", "width"), [(3, 1152), (37, 96), (5, 3072)])
def test_programs_that_have_many_tiles_of_several_samples(batch, width, kernels, poisoned):
    length = (9_000_000 if kernels.device == "cuda" else 40_000) // (batch * width) + 1
    sample = table.Sample(ADD.entry)
    assert_accurate(sample, sample((batch, length), width, dtype=torch.float16, device=kernels.device))


def test_wide_rows_in_several_groups(kernels, poisoned):
    assert_accurate(ADD, ADD((2, 2), 16387, device=kernels.device))


@pytest.mark.parametrize("shape", [(4,), (1, 1, 4), (1, 300, 4), (2, 1, 1)], ids=str)
def test_a_gradient_is_summed_before_it_is_rounded(shape, backend):
    """Each sample's sum alone would overflow float16."""
    x = torch.zeros(2, 300, 4, device=backend.device)
    shift, scale = x.new_zeros(shape, dtype=torch.float16, requires_grad=True), x.new_zeros(2, 1, 4)
    dout = torch.ones_like(x)
    for dim in range(3):
        if (1, 1, *shape)[-3:][dim] == 1:
            dout += 1e5 * (-1) ** torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (2 - dim)) // 8
    (dshift,) = torch.autograd.grad(ops.modulated_layer_norm(x, scale, shift), shift, dout)
    assert_same(dshift, dout.double().sum_to_size(shape).half())


def test_each_modulator_has_a_dtype_of_its_own(backend):
    arguments = ADD(device=backend.device)
    arguments |= dict(gate=arguments["gate"].half(), scale=arguments["scale"].double())
    got = run(ADD, arguments)
    assert_accurate(ADD, arguments, got)
    assert [got[f"d{name}"].dtype for name in MODULATORS] == [torch.float16, torch.float64, torch.float32]


@pytest.mark.parametrize("width", [512, 8192])
@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), torch.float32), ((1, 2), torch.float16)], ids=str)
def test_the_tiling_does_not_depend_on_the_batch(shape, dtype, width, kernels):
    """A modulator that a batch of two shares, or needs copied, is a lone sample's own."""

    def tilings(batch):
        data = table.Data((batch, shape[1]), width, torch.float16, kernels.device)
        arguments = dict(x=data.rows(), scale=data.randn(*shape, width, dtype=dtype), shift=None)
        with recorded_launches() as launches:
            run(ADD, arguments, ops.modulated_layer_norm)
        return [(at.options["num_warps"], at.arguments["ROWS"], at.arguments["BLOCK"]) for at in launches[:2]]

    assert tilings(1) == tilings(2)


def test_one_graph_serves_every_batch_and_length(traced_kernels):
    device = traced_kernels.device
    backend = compile_backend(device)

    def block(x, residual, projection):
        return ops.add_modulated_layer_norm(x, residual, *projection[:, None].chunk(3, -1))

    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for index, (batch, length) in enumerate([(3, 5), (4, 7), (9, 2), (2, 300)]):
        data = table.Data((batch, length), device=device)
        arguments = dict(x=data.rows(), residual=data.rows(), projection=data.randn(batch, 72))
        with torch._dynamo.config.patch(error_on_recompile=index > 1):
            torch.testing.assert_close(run(ADD, arguments, compiled), run(ADD, arguments, block))
