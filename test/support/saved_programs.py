"""Saving programs for later releases to load, and checking those that earlier ones saved.

Never rewrite a folder of `saved/`. When a private forward schema grows, add one, on the oldest
supported torch: `PYTHONPATH=. python test/support/saved_programs.py test/saved/NAME`.
"""

import functools
import sys
import zipfile
from pathlib import Path

import table
import torch
from compare import cotangent
from exports import Everything
from serving import Step, exported_step

FOLDERS = sorted((Path(__file__).parents[1] / "saved").iterdir())
FORMS = ("exported", "decomposed")


@functools.cache
def load(folder, form):
    return torch.export.load(folder / f"{form}.pt2")


def trains(call):
    return table.entry(call.target.overloadpacket.__name__).differentiable


def gradients(program, inputs, calls, frozen):
    """A program takes a tuple of inputs for each public op that it calls."""
    inputs = [
        tuple(
            t.detach().requires_grad_(
                trains(call) and t.is_floating_point() and f"inputs_{i}_{j}" not in frozen
            )
            for j, t in enumerate(tensors)
        )
        for i, (tensors, call) in enumerate(zip(inputs, calls, strict=True))
    ]
    results = [result for results in program.module()(*inputs) for result in results if result.requires_grad]
    torch.autograd.backward(results, [cotangent(result) for result in results])
    return [[tensor.grad for tensor in tensors] for tensors in inputs]


def assert_they_load_give_their_values_and_train(folder):
    inputs, want = torch.load(folder / "values.pt")
    exported, decomposed = [load(folder, form) for form in FORMS]
    for program in (exported, decomposed):
        torch.testing.assert_close(program.module()(*inputs), want, rtol=1e-5, atol=1e-5)

    # The exported form calls today's public ops, whose gradients the oracle has checked.
    calls = [node for node in exported.graph.nodes if str(node.target).startswith("normops.")]
    # Before 0.6.0, a decomposed program detached its rowscale.
    detached = [node.args[0] for node in decomposed.graph.nodes if "detach" in str(node.target)]
    frozen = {str(node) for node in detached if node.op == "placeholder" and folder.name < "0.6.0"}
    found = gradients(decomposed, inputs, calls, frozen)
    assert [grads[0] is not None for grads in found] == list(map(trains, calls))
    torch.testing.assert_close(found, gradients(exported, inputs, calls, frozen), rtol=1e-5, atol=1e-5)


def save_both_forms(exported, folder, suffix=""):
    for form, program in zip(FORMS, (exported, exported.run_decompositions()), strict=True):
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, path := folder / f"{form}{suffix}.pt2")
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)


def save(folder):
    folder.mkdir()
    module = Everything(table.samples(kinds=("base",)) + table.samples(table.one_per_private_op(), ("rich",)))
    exported, inputs = module.export(), module.inputs(16)
    torch.save((inputs, module(*inputs)), folder / "values.pt")
    save_both_forms(exported, folder)
    save_both_forms(exported_step(Step(), "cpu"), folder, "_step")


if __name__ == "__main__":
    save(Path(sys.argv[1]))
