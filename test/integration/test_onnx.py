"""torch.onnx.export, judged by what ONNX Runtime computes. No other test needs those packages."""

import dataclasses

import onnxruntime
import pytest
import table
import torch
from compare import Wrapped, assert_accurate, call
from exports import Everything
from table import OPS, ROW_OPS, each, forms, one_per_private_op

from torchnorm_ops.library import kernel_op

ops = torch.ops.normops
JAGGED = [entry for entry in OPS if any(map(entry.takes, ("seq_offsets", "offsets", "offsets_left")))]
DENSE = [entry for entry in OPS if entry not in JAGGED]


def without_dropout(entry):
    off = [flag for flag in ("training", "dropout_p") if flag in entry.flags]
    return table.Sample(entry, (*entry.rich, *off))


def run_in_onnxruntime(program, tensors):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feed = {node.name: t.numpy() for node, t in zip(session.get_inputs(), tensors, strict=True)}
    return map(torch.from_numpy, session.run(None, feed))


@pytest.mark.release
@pytest.mark.parametrize(
    ("entries", "dtype"),
    [(DENSE, torch.float32), (forms(ROW_OPS), torch.float16)],
    ids=["fp32", "fp16"],
)
def test_ops_export_as_their_formulas(entries, dtype, device, monkeypatch):
    monkeypatch.setattr(kernel_op, "uses_kernels", lambda _: True)  # as for a CUDA model, also without a GPU
    module = Everything([without_dropout(entry) for entry in entries]).eval()
    program = torch.onnx.export(module.export(dtype=dtype, device=device), verbose=False)
    results = run_in_onnxruntime(program, sum(module.inputs(18, dtype=dtype), ()))
    for sample in module.samples:
        arguments = sample((18,), dtype=dtype)
        got = {
            f"result {i}": None if r is None else next(results)
            for i, r in enumerate(call(sample.oracle, arguments))
        }
        forward = table.Sample(dataclasses.replace(sample.entry, differentiable=False))
        assert_accurate(forward, arguments, got)


def test_a_module_exports_with_dynamic_sizes(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(8))

        def forward(self, x):
            return ops.rms_norm(x, self.weight)

    model, sizes = Block().to(device).eval(), {0: "batch", 1: "length"}
    program = torch.onnx.export(
        model, (torch.randn(2, 3, 8, device=device),), dynamic_shapes=(sizes,), verbose=False
    )
    for x in (torch.randn(5, 1, 8), torch.randn(1, 7, 8) * 300):
        torch.testing.assert_close(*run_in_onnxruntime(program, [x]), model(x.to(device)).cpu())
    exported = torch.export.export(model, (x.to(device),)).run_decompositions()
    assert exported.graph.find_nodes(op="call_function", target=ops._norm.default)  # others still get the op


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_tiny_eps_outlasts_the_optimizer(name):
    module, x = Wrapped(getattr(ops, name), dict(x=torch.zeros(2, 8), eps=1e-12)).eval(), torch.zeros(2, 8)
    x[1, 0] = 1e-6
    program = torch.onnx.export(module, (x,), verbose=False)
    torch.testing.assert_close(tuple(run_in_onnxruntime(program, [x])), module(x))


@each(one_per_private_op([entry for entry in table.RANDOM if entry not in JAGGED]), ("base",))
def test_dropout_is_refused(sample):
    module = Everything([sample]).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"dropout must be off for torch\.onnx\.export"):
        torch.onnx.export(module, module.inputs(5), verbose=False)


@each(one_per_private_op(JAGGED), ("base",))
def test_jagged_sequences_are_refused(sample):
    module = Everything([sample]).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match="cannot export ops on jagged sequences"):
        torch.onnx.export(module, module.inputs(15), verbose=False)
