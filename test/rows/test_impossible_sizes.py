"""More rows than the indices can name. The kernels read no index on the host, so the sizes have to tell."""

import pytest
import torch
from torch.export import Dim

import torchnorm_ops  # noqa: F401

ops = torch.ops.normops
TOO_MANY = [
    (dict(x0_rows=5), "the number of rows of x0 must be at most the size of x0_subset"),
    (dict(out_rows=100), "out_numrows must be at most the size of out_subset"),
    (dict(tokens=3), "the number of rows of delta_q must be at most that of k"),
]


class Indexed(torch.nn.Module):
    def forward(self, x0, like_out, k, subset, q, offsets):
        indices = dict(x0_subset=subset, out_subset=subset, out_numrows=like_out.shape[0])
        out, _, _ = ops.dropout_add_rms_norm_subset(x0, None, None, None, 0.0, 1e-5, **indices)
        return out, ops.delta_hstu_mha(8, 0.5, q, k, k, offsets)


def inputs(device, x0_rows=3, out_rows=3, tokens=6):
    floats = [torch.randn(shape, device=device) for shape in ((x0_rows, 8), (out_rows,), (tokens, 1, 16))]
    subset, offsets = [torch.tensor(values, device=device) for values in ([2, 0, 1, 3], [0, 2, tokens])]
    return *floats, subset, torch.randn(4, 1, 16, device=device), offsets


def assert_refuses_too_many(function, device):
    good = inputs(device, tokens=7)
    torch.testing.assert_close(function(*good), Indexed()(*good))
    for sizes, message in TOO_MANY:
        with pytest.raises(RuntimeError, match=message):
            function(*inputs(device, **sizes))


def test_eager(backend):
    assert_refuses_too_many(Indexed(), backend.device)


def test_exported(kernels):
    """Each `Dim` allows the impossible sizes too. test_dynamic_layouts.py has a package refuse one."""
    shapes = (*[{0: Dim(name)} for name in ("x0_rows", "out_rows", "tokens")], None, None, None)
    program = torch.export.export(Indexed(), inputs(kernels.device), dynamic_shapes=shapes)
    for form in (program, program.run_decompositions()):
        assert_refuses_too_many(form.module(), kernels.device)


@torch.fx.experimental._config.patch(use_duck_shape=False)
def test_compiled(traced_kernels):
    function = torch.compile(Indexed(), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_refuses_too_many(function, traced_kernels.device)


def test_more_than_the_kernels_count_in_32_bits():
    def floats(*shape):
        return torch.empty(shape, device="meta")

    def integers(*shape):
        return floats(*shape).long()

    offsets, entries = integers(2), (integers(2**20), integers(2**20, 4096))
    for name, op, arguments in [
        ("positives and negatives", ops.sampled_softmax_loss, (floats(2**20, 8), floats(9, 8), *entries)),
        ("rows of x", ops.add_position_embeddings, (floats(2**31, 1), offsets, floats(9, 1))),
        ("rows of both tables", ops.add_position_embeddings, (floats(9, 1), offsets, floats(2**31, 1))),
        ("a row of values", ops.split_2D_jagged, (floats(1, 2**31), 1, 0, offsets)),
    ]:
        with pytest.raises(RuntimeError, match=f"{name}.* must be at most what an int32 holds"):
            op(*arguments)
