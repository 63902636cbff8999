"""torch.jit.trace records the public op, or says what to use."""

import io

import pytest
import table
import torch
from compare import Wrapped, assert_accurate, call, resolve, run
from table import OPS, each, each_rich
from torch.jit._serialization import load
from torch.jit._trace import trace  # torch 2.16 has dropped the public names

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


def has_optional_results(entry):
    return any(isinstance(result.type, torch.OptionalType) for result in entry.op.default._schema.returns)


TRACEABLE = [entry for entry in OPS if not has_optional_results(entry)]


def traced(sample, arguments):
    """Saved and loaded, and called like the op."""
    module = Wrapped(sample.op, arguments)
    saved = trace(module, module.inputs(arguments), check_trace=False).save_to_buffer()
    return module.through(load(io.BytesIO(saved)))


@pytest.mark.crossing(ops=["rms_norm", "hstu_mha"])
@each_rich(TRACEABLE)
def test_a_trace_is_right_for_other_rows(sample, backend):
    example, arguments = [sample((rows,), device=backend.device) for rows in (15, 22)]
    if "max_seq_len" in example:  # a trace keeps every number
        example["max_seq_len"] = arguments["max_seq_len"] = 9
    for name in [name for name in example if name.startswith(("total_len", "query_rows"))]:
        example[name] = arguments[name] = resolve(arguments)[name]
    call(sample.op, example)  # a prepared call goes around the dispatcher
    assert_accurate(sample, arguments, run(sample, arguments, traced(sample, example)))


@each([entry for entry in TRACEABLE if entry in table.RANDOM], ("base",))
def test_a_trace_draws_a_new_mask_each_time(sample, device):
    arguments = sample(device=device) | dict(seed=None)
    function = traced(sample, arguments)
    results = [call(function, arguments)[0] for _ in range(4)]  # TorchScript optimizes after a few runs
    assert len(torch.stack(results).unique(dim=0)) == 4


@each([table.entry("hstu_mha")], ("base",))
def test_a_size_that_becomes_a_constant_is_reported(sample):
    with pytest.warns(torch.jit.TracerWarning, match="keeps max_seq_len and scaling_seqlen constant"):
        traced(sample, sample() | dict(max_seq_len=lambda a: a["q"].shape[0]))


@each(list(filter(has_optional_results, OPS)), ("base",))
def test_optional_results_point_to_export(sample):
    with pytest.raises(RuntimeError, match=rf"cannot record {sample.name}, .*: use torch\.export"):
        traced(sample, resolve(sample()))
