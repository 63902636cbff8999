"""What only a GPU shows: graphs, streams, devices, very large tensors and the launcher's cache."""

import oracle
import pytest
import torch
from compare import assert_accurate, assert_same, cotangent, is_float, ones, resolve, run
from cuda_graphs import capture
from dropouts import two_dropouts
from launches import attention_kernel
from table import ROW_OPS, each, each_rich, forms

pytestmark = pytest.mark.cuda
ops = torch.ops.normops


@each()
def test_a_graph_replays_on_new_data(sample):
    """Capture fails on any synchronization, so this also shows that there is none."""
    arguments = resolve(sample(dtype=torch.bfloat16, device="cuda"))
    graph, captured = capture(lambda: run(sample, arguments, cotangent=ones))
    for value in filter(is_float, arguments.values()):
        value.copy_(cotangent(value))
    if "seq_offsets" in arguments:
        arguments["seq_offsets"][-2:] -= 2
    if (queries := arguments.get("query_offsets")) is not None:  # they must still fit in their sequences
        queries[1:] = torch.minimum(queries.diff(), arguments["seq_offsets"].diff()).cumsum(0)
    graph.replay()
    assert_same(captured, run(sample, arguments, cotangent=ones))


def test_each_replay_has_a_new_mask_that_its_backward_shares():
    def step():
        x = torch.ones(8, 64, device="cuda", requires_grad=True)
        y = two_dropouts(x)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    graph, (y, grad) = capture(step)
    seen = []
    for _ in range(3):
        graph.replay()
        assert_same(grad, y)
        seen.append(y.clone())
    assert len(torch.stack(seen).unique(dim=0)) == 3


@each_rich(forms(ROW_OPS))
@pytest.mark.parametrize("width", [768, 4096, 5120, 12288])
def test_common_widths_with_many_tiles_a_program(sample, width, poisoned):
    assert_accurate(sample, sample((1_500_000 // width + 300,), width, dtype=torch.bfloat16, device="cuda"))


@each_rich([entry for entry in forms(ROW_OPS) if "subset" not in entry.name])
@pytest.mark.parametrize("width", [24, 768, 12288, 65537])
def test_a_row_does_not_depend_on_the_rest_of_its_batch(sample, width):
    """Dropout is left out, since a mask goes by a row's place."""
    dtype, rows = torch.float16 if width > 2**16 else torch.bfloat16, 1_500_000 // width + 300
    arguments = sample((rows,), width, dtype=dtype, device="cuda")
    arguments |= {name: 0.0 for name in ("dropout_p", "dropout_ratio") if name in arguments}

    by_row = {name for name, v in arguments.items() if torch.is_tensor(v) and len(v) == rows}

    def of_rows(part):
        def taken(tensor):
            return tensor[part].clone()

        def gradient(result, index):
            return taken(cotangent(result.new_empty(rows, *result.shape[1:]), index))

        given = {name: taken(v) if name in by_row else v for name, v in arguments.items()}
        return {
            name: v
            for name, v in run(sample, given, cotangent=gradient).items()
            if is_float(v) and (name.startswith("result") or name.removeprefix("d") in by_row)
        }

    whole = of_rows(slice(None))
    for part in ([0], [rows - 1], list(range(rows - 3, 5, -2))):
        assert_same(of_rows(part), {name: value[part] for name, value in whole.items()})


@each_rich(forms(ROW_OPS))
def test_float32_parameters_that_pass_through_shared_memory(sample, poisoned):
    arguments = sample((300,), 7168, dtype=torch.bfloat16, device="cuda")
    parameters = {name: v.float() for name, v in arguments.items() if is_float(v) and v.dim() == 1}
    assert_accurate(sample, arguments | parameters)


@each_rich(ROW_OPS[:1])
@pytest.mark.parametrize("width", [5002, 5004])
def test_narrow_vectors_beside_a_full_pipeline(sample, width, poisoned):
    assert_accurate(sample, sample((300,), width, dtype=torch.bfloat16, device="cuda"))


@each(forms(), ("base",))
def test_new_sizes_compile_nothing(sample, monkeypatch):
    import triton

    for rows in (1, 10):  # a view with one row is contiguous, and attention compiles its strides in
        run(sample, sample((rows,), device="cuda"))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **info: compiled.append(info["repr"]))
    for rows in range(1, 201):
        arguments = sample((rows,), device="cuda")
        run(sample, arguments | (dict(max_seq_len=rows) if "max_seq_len" in arguments else {}))
    assert not compiled


def test_more_than_2_to_the_31_elements():
    rows, width, tail = 2**23 + 16, 256, slice(-4, None)
    x = torch.randn(rows, width, dtype=torch.float16, device="cuda", requires_grad=True)
    late_mask = oracle.keep_mask(5, range(rows - 4, rows), width, 0.5).cuda()
    assert not torch.equal(late_mask.cpu(), oracle.keep_mask(5, range(4), width, 0.5))
    normed = lambda z: torch.nn.functional.layer_norm(z, (width,))  # noqa: E731
    for ours, formula in (
        (lambda z: ops.layer_norm(z), normed),
        (
            lambda z: ops.layer_norm_mul_dropout(z, z, None, None, 1e-5, 0.5, True, seed=5),
            lambda z: normed(z) * z * late_mask * 2,
        ),
        (
            lambda z: ops.dropout_add_layer_norm(z, None, None, None, 0.5, 1e-5, seed=5)[0],
            lambda z: normed(z * late_mask * 2),
        ),
    ):
        y, small = ours(x), x[tail].detach().double().requires_grad_()
        (dx,) = torch.autograd.grad(y, x, x.detach())
        want = formula(small)
        got, want = (y[tail], dx[tail]), (want, *torch.autograd.grad(want, small, small.detach()))
        torch.testing.assert_close(got, want, check_dtype=False, rtol=2e-3, atol=2e-3)
        del y, dx, got

    q = x.detach().view(rows, 4, 64).requires_grad_()
    offsets = torch.arange(0, rows + 1, 16, device="cuda")
    found = []
    for part, its_offsets in ((q, offsets), (q[-16:].detach().requires_grad_(), offsets[:2])):
        out = ops.hstu_mha(16, 0.125, part, part.detach(), part.detach(), its_offsets)
        found.append((out[-16:].clone(), torch.autograd.grad(out, part, part.detach())[0][-16:].clone()))
    with attention_kernel(hopper=True):
        out = ops.hstu_mha(16, 0.125, q, q.detach(), q.detach(), offsets)
        assert_same((out[-16:], torch.autograd.grad(out, q, q.detach())[0][-16:]), found[0])
    assert_same(*found)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_rich()
def test_runs_on_the_inputs_device(sample):
    assert torch.cuda.current_device() == 0
    got = run(sample, sample(device="cuda:1"))
    torch.testing.assert_close(got, run(sample, sample(device="cuda:0")), check_device=False, rtol=0, atol=0)
