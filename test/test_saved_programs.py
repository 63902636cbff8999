"""Programs that earlier releases saved must load and give the values that they gave then.

Never rewrite a folder of `saved/`. When a private forward schema grows, add one, on the oldest
supported torch: `PYTHONPATH=.:test python test/test_saved_programs.py test/saved/NAME`.
"""

import sys
import zipfile
from pathlib import Path

import pytest
import table
import torch
from test_export import Everything, targets

FOLDERS = sorted((Path(__file__).parent / "saved").iterdir())
FORMS = ("exported", "decomposed")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("form", FORMS)
def test_it_loads_and_gives_its_values(folder, form):
    inputs, want = torch.load(folder / "values.pt")
    torch.testing.assert_close(
        torch.export.load(folder / f"{form}.pt2").module()(*inputs), want, rtol=1e-5, atol=1e-5
    )


def test_together_they_use_every_op_that_a_program_can_name():
    used = set().union(*[targets(torch.export.load(f / f"{form}.pt2")) for f in FOLDERS for form in FORMS])
    assert used == {name for name in table.registered_names() if not name.endswith("_backward")}


def save(folder):
    folder.mkdir()
    module = Everything(table.samples(kinds=("rich",)))
    exported, inputs = module.export(), module.inputs(16)
    torch.save((inputs, module(*inputs)), folder / "values.pt")
    for form, program in zip(FORMS, (exported, exported.run_decompositions()), strict=True):
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, path := folder / f"{form}.pt2")
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)


if __name__ == "__main__":
    save(Path(sys.argv[1]))
