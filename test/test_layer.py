"""What the fused HSTU layer saves and copies."""

import pytest
import table
import torch
from compare import Wrapped, assert_same, call, map_floats, resolve, run
from launches import recorded_launches
from torch.utils.flop_counter import FlopCounterMode

INPUT, OUTPUT = table.entry("hstu_preprocess_and_attention"), table.entry("hstu_compute_output")
TOKENS, WIDTH, COLUMNS = 40, 24, 28
RECOMPUTED = [
    (INPUT, "recompute_uvqk_in_backward", COLUMNS),
    (INPUT, "recompute_normed_x_in_backward", WIDTH),
    (OUTPUT, "recompute_y_in_backward", WIDTH),
]


def saved_bytes(sample, device, compiled):
    arguments, saved = map_floats(torch.Tensor.requires_grad_, resolve(sample((TOKENS,), device=device))), {}
    module = Wrapped(sample.op, arguments)
    torch.compiler.reset()
    function = torch.compile(module, fullgraph=True, dynamic=False) if compiled else module
    function(*module.inputs(arguments))

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*module.inputs(arguments))
    given = {value.data_ptr() for value in module.inputs(arguments)}
    return sum(size for address, size in saved.items() if address not in given)


@pytest.mark.parametrize(("entry", "flag", "columns"), RECOMPUTED, ids=[case[1] for case in RECOMPUTED])
class TestRecompute:
    @pytest.mark.parametrize("compiled", [False, True])
    def test_keeps_its_tensor_out_of_what_is_saved(self, entry, flag, columns, compiled, device):
        without, recomputing = [saved_bytes(table.Sample(entry, f), device, compiled) for f in ((), (flag,))]
        assert without - recomputing >= TOKENS * columns * 4

    def test_changes_no_value(self, entry, flag, columns, backend):
        found = [
            run(s, s(device=backend.device)) for s in (table.Sample(entry), table.Sample(entry, (flag,)))
        ]
        assert_same(*found)


def test_q_k_v_and_their_gradients_are_never_copied(kernels):
    sample, activities = table.Sample(INPUT), [torch.profiler.ProfilerActivity.CPU]
    with recorded_launches() as launches, torch.profiler.profile(activities=activities) as profile:
        run(sample, sample(device=kernels.device))

    def buffers(kernel, *names):
        (launch,) = [launch for launch in launches if launch.name == kernel]
        return {launch.arguments[f"{name}_ptr"].untyped_storage().data_ptr() for name in names}

    assert (
        len(buffers("attention_forward", "q", "k", "v") | buffers("attention_backward", "q", "k", "v")) == 1
    )
    assert len(buffers("attention_backward", "dq", "dk", "dv")) == 1
    assert not {"aten::cat", "aten::clone"} & {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("name", "flags", "forward", "backward"),
    [
        # The sample has sequences of 7 and 6 tokens: 85 pairs. 15 tokens enter the projections.
        ("hstu_mha", (), 2 * 85 * 2 * (8 + 5), 2 * 85 * 2 * (3 * 8 + 2 * 5)),
        ("delta_hstu_mha", (), 2 * (2 * 13) * 2 * (8 + 5), 0),
        ("hstu_compute_uqvk", (), 2 * 15 * 24 * 28, 4 * 15 * 24 * 28),
        (INPUT.name, (), 2 * 15 * 24 * 28 + 2 * 85 * 2 * 7, 4 * 15 * 24 * 28 + 2 * 85 * 2 * 18),
        (
            INPUT.name,
            (RECOMPUTED[0][1],),
            2 * 15 * 24 * 28 + 2 * 85 * 2 * 7,
            6 * 15 * 24 * 28 + 2 * 85 * 2 * 18,
        ),
        (OUTPUT.name, (), 2 * 15 * 24 * 10, 4 * 15 * 24 * 10),
        (OUTPUT.name, (RECOMPUTED[2][1],), 2 * 15 * 24 * 10, 4 * 15 * 24 * 10),
    ],
)
def test_flop_counter(name, flags, forward, backward, device):
    sample = table.Sample(table.entry(name), flags)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), FlopCounterMode(display=False) as counter:
            call(sample.op, sample(device=device))
        assert counter.get_total_flops() == forward
    with FlopCounterMode(display=False) as counter:
        run(sample, sample(device=device))
    assert counter.get_total_flops() == forward + backward
