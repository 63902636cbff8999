"""torch.compile."""

import pytest
import table
import torch
from compare import Wrapped, assert_accurate, assert_same, resolve, run, trained
from dropouts import assert_backward_uses_the_forwards_masks, two_dropouts
from exports import decomposed
from table import RANDOM, ROW_OPS, each, each_rich, forms, one_per_private_op
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

ops = torch.ops.normops


def compiled(sample, arguments, **options):
    module = Wrapped(sample.op, arguments)
    return module.through(torch.compile(module, fullgraph=True, **options))


@pytest.mark.crossing
@each_rich()
@torch._dynamo.config.patch(error_on_recompile=True)
@torch.fx.experimental._config.patch(use_duck_shape=False)  # the samples' small sizes coincide
def test_one_graph_serves_every_size(sample, device):
    """The HSTU ops also get a new batch size, and max_seq_len from `.item()`."""
    backend = "aot_eager" if sample.twin else "inductor"
    function = compiled(sample, sample(device=device), dynamic=True, backend=backend)
    for rows in (37, 18, 131):
        arguments = sample((rows,), device=device)
        got = run(sample, arguments, function)
        if sample.entry in ROW_OPS:
            assert_same(got, run(sample, arguments))
        else:
            assert_accurate(sample, arguments, got)


@pytest.mark.crossing
@each_rich(one_per_private_op(RANDOM))
def test_two_calls_in_one_graph_draw_two_masks(sample, device):
    arguments = sample(device=device) | dict(seed=None)
    module = Wrapped(sample.op, arguments)
    twice = torch.compile(lambda *inputs: (module(*inputs)[0], module(*inputs)[0]), fullgraph=True)
    results = [*twice(*module.inputs(arguments)), *twice(*module.inputs(arguments))]
    assert len(torch.stack(results).unique(dim=0)) == 4


def assert_runs_eagerly_after_a_graph_break_in_a_loop(op, **arguments):
    """Dynamo gives up the loop's frame, and would compile each Python function that runs next."""

    def loop():
        for _ in range(2):  # the second call is a prepared one
            torch._dynamo.graph_break()
            results = op(**arguments)
            result = results if type(results) is torch.Tensor else results[0]
            grads = torch.autograd.grad(result, leaves, result, allow_unused=True) if leaves else ()
        return [result, *grads]

    leaves = [value for value in arguments.values() if torch.is_tensor(value) and value.requires_grad]
    counter = CompileCounterWithBackend("eager")
    assert_same(torch.compile(loop, backend=counter)(), loop())
    assert counter.frame_count == 0


@pytest.mark.crossing
@each_rich()
def test_a_graph_break_does_not_lead_dynamo_into_an_op(sample, backend):
    arguments = resolve(sample(device=backend.device))
    arguments = trained(arguments, sample.differentiable)
    assert_runs_eagerly_after_a_graph_break_in_a_loop(sample.op, **arguments)


def test_nor_into_the_private_op_of_a_saved_program(kernels):
    x = torch.randn(2, 8, device=kernels.device, requires_grad=True)
    assert_runs_eagerly_after_a_graph_break_in_a_loop(ops._norm, x=x)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_transform_takes_row_counts_that_depend_on_data(device):
    def gradient(x, u, x_rows, u_rows):
        def loss(x, u):
            return ops.layer_norm_mul_dropout(x, u, None, None, 1e-5, 0.0, False).sum()

        return torch.func.grad(loss)(x[x_rows], u[u_rows])

    kept = torch.tensor([True, False, True, True], device=device)
    inputs = (*torch.randn(2, 4, 16, device=device), kept, kept.flip(0))
    got = torch.compile(gradient, fullgraph=True, backend="aot_eager")(*inputs)
    torch.testing.assert_close(got, gradient(*inputs))


@pytest.mark.crossing(budget=[0.001])
@pytest.mark.parametrize("budget", [1.0, 0.5, 0.001])
def test_an_activation_memory_budget_keeps_the_seed(budget, device):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_backward_uses_the_forwards_masks(torch.compile(two_dropouts, fullgraph=True), device)


def test_a_budget_of_zero_is_refused(device):
    with (
        torch._functorch.config.patch(activation_memory_budget=0.0),
        pytest.raises(Exception, match="must be above 0"),
    ):
        torch.compile(two_dropouts, fullgraph=True)(torch.ones(8, 64, device=device, requires_grad=True))


class TwoDropouts(torch.nn.Module):
    def forward(self, x):
        return two_dropouts(x)


@pytest.mark.release
@pytest.mark.parametrize("form", ["exported", "vmapped"])
def test_a_budget_keeps_the_seed_of_an_export_and_of_a_transform(form, device):
    if form == "exported":
        function = decomposed(TwoDropouts(), (torch.ones(8, 64, device=device),))
    else:
        function = torch.vmap(lambda row: two_dropouts(row[None])[0], randomness="different")
    with torch._functorch.config.patch(activation_memory_budget=0.001):
        fast = torch.compile(
            function, fullgraph=True, backend="inductor" if form == "exported" else "aot_eager"
        )
        assert_backward_uses_the_forwards_masks(fast, device)


region = getattr(torch.autograd.graph, "region_activation_memory_budget", None)  # torch 2.11 has none


@pytest.mark.crossing
@each_rich(one_per_private_op(RANDOM))
@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("scope", ["global", "region"] if region else ["global"])
def test_a_budget_of_zero_takes_only_a_given_seed(sample, exported, scope, device):
    def results(arguments):
        module = Wrapped(sample.op, arguments)
        function = decomposed(module, module.inputs(arguments)) if exported else module

        def in_region(*inputs):
            with region(0.0):
                return function(*inputs)

        fast = torch.compile(
            in_region if scope == "region" else function, fullgraph=True, backend="aot_eager"
        )
        with torch._functorch.config.patch(activation_memory_budget=float(scope == "region")):
            return run(sample, arguments, module.through(fast))

    arguments = sample(device=device)
    assert_accurate(sample, arguments, results(arguments))
    with pytest.raises(Exception, match="activation_memory_budget must be above 0"):
        results(arguments | dict(seed=None))


@pytest.mark.skipif(
    not hasattr(torch._functorch.config, "activation_memory_budget_require_full_coverage"),
    reason="this torch has no budget for a part of a graph",
)
@pytest.mark.parametrize(("region_is_first", "frozen"), [(True, False), (False, False), (False, True)])
def test_a_budget_of_zero_is_refused_in_a_region_beside_the_dropout(region_is_first, frozen, device):
    scale = torch.ones((), device=device, requires_grad=True)

    def elsewhere(x):
        with region(0.0):
            return x * scale

    def function(x):
        return two_dropouts(elsewhere(x)) if region_is_first else elsewhere(two_dropouts(x))

    with (
        torch._functorch.config.patch(activation_memory_budget_require_full_coverage=False),
        pytest.raises(Exception, match="must be above 0"),
    ):
        torch.compile(function, fullgraph=True)(torch.ones(8, 64, device=device, requires_grad=not frozen))


def test_a_budget_of_zero_is_refused_where_only_a_later_op_has_a_gradient(device):
    """Its backward would compute the dropout again."""
    x, scale = torch.ones(8, 64, device=device), torch.ones((), device=device, requires_grad=True)
    frozen = decomposed(TwoDropouts(), (x,))
    with (
        torch._functorch.config.patch(activation_memory_budget=0.0),
        pytest.raises(Exception, match="must be above 0"),
    ):
        torch.compile(lambda: frozen(x) * scale, fullgraph=True, backend="aot_eager")()


@pytest.mark.crossing
@each_rich(one_per_private_op(table.MLP_OPS + table.HSTU_OPS))
def test_a_budget_changes_no_gradient(sample, device):
    arguments = resolve(sample(device=device))
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        assert_accurate(sample, arguments, run(sample, arguments, compiled(sample, arguments)))


def test_a_seed_may_change_from_call_to_call(device):
    def function(x, seed):
        return ops.layer_norm_mul_dropout(x, x, None, None, 1e-5, 0.5, True, seed=seed)

    counter, x = CompileCounterWithBackend("inductor"), torch.randn(4, 64, device=device)
    fast = torch.compile(function, fullgraph=True, backend=counter)
    for seed in (5, 6, 2**40 + 1, 2**62, -(2**62)):
        assert_same(fast(x, seed), function(x, seed))
    assert counter.frame_count <= 3


def test_a_view_made_inside_the_graph(device):
    def function(x):
        return ops.layer_norm_mul_dropout(*(x * 2).chunk(2, -1), None, None, 1e-5, 0.5, True, seed=1)

    x = torch.randn(4, 3, 64, device=device)
    assert_same(torch.compile(function, fullgraph=True)(x), function(x))


@pytest.mark.crossing
@each_rich(one_per_private_op())
def test_compiled_autograd(sample, device):
    arguments = sample(device=device)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        got = run(sample, arguments)
    if sample.entry in ROW_OPS:
        assert_same(got, run(sample, arguments))
    else:
        assert_accurate(sample, arguments, got)


@pytest.mark.cuda
@each(forms(ROW_OPS), ("base",))
def test_inductor_sees_the_kernels_and_keeps_eagers_bits(sample):
    arguments = sample((512,), 4096, dtype=torch.bfloat16, device="cuda")
    got, sources = run_and_get_code(run, sample, arguments, compiled(sample, arguments))
    assert_same(got, run(sample, arguments))
    assert len(sources) == (2 if sample.differentiable else 1)
    assert all("user_autotune" in source and "= torch.ops.normops" not in source for source in sources)


@pytest.mark.cuda
@each_rich([table.entry(name) for name in ("group_norm_mul_dropout", "rms_norm", "dropout_add_layer_norm")])
def test_wide_rows(sample):
    arguments = sample((3,), 80000, dtype=torch.bfloat16, device="cuda")
    assert_same(run(sample, arguments, compiled(sample, arguments)), run(sample, arguments))


@pytest.mark.cuda
def test_reduce_overhead_draws_a_new_mask_on_each_replay():
    function, x = torch.compile(two_dropouts, mode="reduce-overhead"), torch.ones(8, 64, device="cuda")
    for _ in range(4):
        assert_backward_uses_the_forwards_masks(function, "cuda")
    assert len(torch.stack([function(x).clone() for _ in range(5)]).unique(dim=0)) == 5


@pytest.mark.cuda
@each_rich(one_per_private_op())
def test_reduce_overhead(sample):
    arguments = resolve(sample(device="cuda"))
    function, skips = (
        compiled(sample, arguments, mode="reduce-overhead"),
        torch._dynamo.utils.counters["inductor"],
    )
    skips.clear()
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_accurate(sample, arguments, run(sample, arguments, function))
    assert not skips["cudagraph_skips"]
