"""Programs that earlier releases saved must load, give the values that they gave then, and train.

support/saved_programs.py says how to add some.
"""

import pytest
import table
import torch
from exports import targets
from saved_programs import FOLDERS, FORMS, assert_they_load_give_their_values_and_train, load
from serving import assert_steps_as_eager_does
from table import PRIVATE_FORWARDS


@pytest.mark.crossing(folder=[FOLDERS[0], FOLDERS[-1]])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_they_load_give_their_values_and_train(folder):
    assert_they_load_give_their_values_and_train(folder)


@pytest.mark.release
def test_together_they_use_every_op_that_a_program_can_name():
    used = set().union(*[targets(load(f, form)) for f in FOLDERS for form in FORMS])
    used |= targets(load(FOLDERS[-1], "decomposed_step"))
    assert used == {entry.name for entry in table.OPS} | set(PRIVATE_FORWARDS)


@pytest.mark.parametrize(
    "path", [p for f in FOLDERS for p in f.glob("*_step.pt2")], ids=lambda p: f"{p.parent.name}-{p.stem}"
)
def test_a_saved_step_still_writes_its_cache(path):
    assert_steps_as_eager_does(torch.export.load(path).module(), "cpu")
