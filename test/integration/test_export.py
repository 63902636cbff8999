"""torch.export and AOTInductor."""

import pytest
import table
import torch
from compare import Wrapped, assert_accurate, assert_same, call, run
from exports import Everything, saved_and_loaded, targets
from programs import python
from snapshot import assert_snapshot
from table import each_rich
from torch._inductor import aoti_compile_and_package


@pytest.mark.crossing
@each_rich()
def test_export_save_and_load(sample, device):
    module = Everything([sample])
    exported = module.export(device=device)
    decomposed = exported.run_decompositions()
    assert targets(exported) == {sample.name}
    assert all(name.startswith("_") for name in targets(decomposed))
    arguments = sample((18,), device=device)
    present = [result is not None for result in call(sample.op, arguments)]
    for program in (exported, decomposed):
        loaded = saved_and_loaded(program).module()

        def function(loaded=loaded, **arguments):
            results = iter(loaded(module.parts[0].inputs(arguments))[0])
            return [next(results) if there else None for there in present]

        assert_accurate(sample, arguments, run(sample, arguments, function))


def test_graphs():
    lines = []
    for name in ("layer_norm_mul_dropout", "dropout_add_rms_norm", "hstu_preprocess_and_attention"):
        sample = table.Sample(table.entry(name))
        arguments = sample() | ({"seed": None} if "seed" in sample() else {"max_seq_len": 7})
        module = Wrapped(sample.op, arguments)
        exported = torch.export.export(module, module.inputs(arguments))
        for program in (exported, exported.run_decompositions()):
            calls = [n for n in program.graph.nodes if str(n.target).startswith(("normops.", "aten.rand"))]
            lines += [f"{node.target}{node.args}\n" for node in calls] + ["\n"]
    assert_snapshot("graphs.txt", "".join(lines))


STRICT_EXPORT = """
import table, torch
from exports import Everything, targets
module = Everything(table.samples(kinds=("rich",)))
program, inputs = module.export(strict=True), module.inputs(18)
assert targets(program) == {entry.name for entry in table.OPS}
torch.testing.assert_close(program.run_decompositions().module()(*inputs), module(*inputs))
"""


@pytest.mark.release
def test_strict_export():
    # After opcheck and compile in one process, torch 2.11 can fail this even for a trivial op.
    python("-c", STRICT_EXPORT)


WITHOUT_THE_PACKAGE = """
import sys, torch
import torch._inductor.codecache  # torch 2.11's loader uses it without importing it
sys.modules["torchnorm_ops"] = None
model = torch._inductor.aoti_load_package(sys.argv[1])
inputs, want = torch.load(sys.argv[2])
torch.testing.assert_close(model(*inputs), want, rtol=1e-4, atol=1e-4)
"""


@pytest.mark.release
@pytest.mark.parametrize(
    ("entries", "embedded"),
    [
        (table.forms(table.ROW_OPS), b"residual_forward"),
        (table.SPATIAL_OPS, b"group_forward"),
        (table.MLP_OPS, b"activation_forward"),
        (table.HSTU_OPS, b"attention_forward"),
        (table.GATHER_OPS, b"concat_rows"),
    ],
    ids=["rows", "spatial", "mlp", "hstu", "gather"],
)
def test_a_package_runs_without_this_one(entries, embedded, device, tmp_path):
    # Dropout is on for the GPU, where the kernels are embedded. The CPU's graph is for evaluation.
    off = [flag for flag in ("training", "dropout_p") if device == "cpu"]
    flags = {entry.name: (*entry.rich, *(flag for flag in off if flag in entry.flags)) for entry in entries}
    module = Everything([table.Sample(entry, flags[entry.name]) for entry in entries])
    with torch.no_grad(), torch._inductor.config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}):
        package = aoti_compile_and_package(
            module.export(device=device), package_path=str(tmp_path / "model.pt2")
        )
    inputs = module.inputs(18, device=device)
    torch.save((inputs, module(*inputs)), tmp_path / "data.pt")
    python("-c", WITHOUT_THE_PACKAGE, package, tmp_path / "data.pt", cwd=tmp_path)
    assert (embedded in (tmp_path / "model.pt2").read_bytes()) == (device == "cuda")


def test_a_program_draws_a_new_mask_each_time(device):
    sample = table.Sample(table.entry("layer_norm_mul_dropout"))
    arguments = sample(device=device) | dict(seed=None)
    module, inputs = Wrapped(sample.op, arguments), Wrapped(sample.op, arguments).inputs(arguments)
    program = saved_and_loaded(torch.export.export(module, inputs).run_decompositions()).module()
    torch.manual_seed(1)
    first, second = program(*inputs)[0], program(*inputs)[0]
    torch.manual_seed(1)
    assert_same(first, module(*inputs)[0])
    assert not torch.equal(first, second)
