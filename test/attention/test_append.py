"""Appending to a paged cache: in the reference, in the kernel, and in the formula that packages get."""

import hypothesis.strategies as st
import pytest
import table
import torch
from compare import assert_same
from hypothesis import HealthCheck, given, settings
from launches import recorded_launches
from pages import laid_out, request_of

from torchnorm_ops.meta.hstu.paged import Append, Place
from torchnorm_ops.ops.hstu.paged import place_tokens
from torchnorm_ops.reference.append import traced_places, write_to_places

APPEND = table.APPEND


def as_packaged(**arguments):
    """With the kernel that places the tokens, if the test has kernels."""
    a = Append(**arguments)
    (places,) = place_tokens(Place.of(a))
    assert_same(traced_places(Place.of(a)).places, places)
    write_to_places(a, places)


def as_bytes(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def assert_appends(append, arguments, as_if=None):
    """The cache must end as the oracle leaves it, given the changes `as_if`. All else must stay."""
    want = {name: value if value is None else value.clone() for name, value in arguments.items()}
    APPEND.oracle(**want | (as_if or {}))
    assert append(**arguments) is None
    for name, value in arguments.items():
        assert value is None or torch.equal(as_bytes(value), as_bytes(want[name])), name


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sequences=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 150), st.integers(0, 9)), max_size=5),
    page_size=st.sampled_from([1, 7, 16]),
    padding=st.sampled_from([0, 3]),
    has_targets=st.booleans(),
)
def test_it_writes_all_but_the_targets_and_nothing_else(sequences, page_size, padding, has_targets, backend):
    cached, new, targets = [[sequence[n] for sequence in sequences] for n in range(3)]
    for append in (APPEND.op, as_packaged):
        options = dict(targets=targets if has_targets else None, page_size=page_size, padding=padding)
        assert_appends(append, request_of(cached, new, backend.device, **options))


@pytest.mark.parametrize("token", [(), (2, 8), (2, 3, 5), (5000,), (0,)], ids=str)
@pytest.mark.parametrize(
    "kind",
    [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.uint32, torch.int64, torch.complex128],
    ids=str,
)
def test_any_dtype_and_shape_of_token(kind, token, backend):
    assert_appends(APPEND.op, request_of([3, 0], [6, 2], backend.device, token=token, dtype=kind))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 1, 2, 0)], ids=str)
def test_any_layout_is_written_in_place(order, backend):
    for append in (APPEND.op, as_packaged):
        arguments = request_of([3, 0], [6, 2], backend.device, token=(2, 8), dtype=torch.int16)
        arguments |= {name: laid_out(arguments[name], order) for name in ("cache", "values", "page_table")}
        gaps = arguments["cache"]._base[:, 0].clone()
        assert_appends(append, arguments)
        assert_same(arguments["cache"]._base[:, 0], gaps)


@pytest.mark.parametrize("bad", [-1, 9, 2**32, -(2**63)])
def test_the_kernel_never_writes_to_a_page_that_is_out_of_range(bad, kernels, disarmed):
    arguments = request_of([2, 1], [6, 2], kernels.device)
    assert len(arguments["cache"]) == 9
    arguments["page_table"][0, 1] = bad
    assert_appends(APPEND.op, arguments, as_if=dict(num_targets=[4, 0]))


@pytest.mark.parametrize(("length", "dropped"), [(7, 5), (8, 6), (2**63 - 1, 6), (-1, 6)])
def test_the_kernel_never_writes_outside_the_table(length, dropped, kernels, disarmed):
    arguments = request_of([2, 1], [6, 2], kernels.device)
    arguments["page_table"], arguments["cache_lengths"][0] = arguments["page_table"][:, :2], length
    assert_appends(APPEND.op, arguments, as_if=dict(num_targets=[dropped, 0]))


@pytest.mark.parametrize("offsets", [[0, 30, 5], [0, 5, 2**40], [-7, 5, 9], [9, -(2**40), 1]], ids=str)
def test_bad_offsets_write_to_no_other_pages(offsets, kernels, disarmed):
    arguments = request_of([2, 1], [6, 2], kernels.device, dtype=torch.int32)
    others = torch.ones(9, dtype=torch.bool, device=kernels.device)
    others[arguments["page_table"][:, :-1]] = False
    before = arguments["cache"][others]
    APPEND.op(**arguments | dict(seq_offsets=torch.tensor(offsets, device=kernels.device)))
    assert_same(arguments["cache"][others], before)


@pytest.mark.parametrize(
    ("page", "message"),
    [(99, "must name one of the 9 pages"), (None, "a slot of its own")],
    ids=["missing", "shared"],
)
def test_the_reference_writes_nothing_if_it_raises(page, message):
    arguments = request_of([0, 0], [8, 2], "cpu", dtype=torch.int32)
    arguments["page_table"][1, 0] = page or arguments["page_table"][0, 0]
    before = arguments["cache"].clone()
    with pytest.raises(RuntimeError, match=message):
        APPEND.op(**arguments)
    assert_same(arguments["cache"], before)


def test_values_whose_strides_keep_changing_need_few_kernels(kernels):
    with recorded_launches() as launches:
        for new in range(2, 14):
            arguments = request_of([3], [new], kernels.device, token=(2, 8), dtype=torch.int16)
            heads_first = arguments["values"].transpose(0, 1).contiguous()
            assert_appends(APPEND.op, arguments | dict(values=heads_first.transpose(0, 1)))
    assert len({launch.arguments["VALUE_STRIDES"] for launch in launches}) == 5


def test_sequences_may_append_to_other_slots_of_one_page(backend):
    arguments = request_of([0, 2], [2, 2], backend.device)
    arguments["page_table"][1, 0] = arguments["page_table"][0, 0]
    for _ in range(2):  # the second may find the first's scratch memory
        assert_appends(APPEND.op, arguments)


def test_autograd_sees_the_write_and_passes_no_gradient(backend):
    arguments = APPEND(device=backend.device)
    loss = (arguments["cache"] * torch.ones(8, device=backend.device, requires_grad=True)).sum()
    APPEND.op(**arguments | dict(values=arguments["values"].requires_grad_()))
    assert not arguments["cache"].requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(backend):
    with torch.inference_mode():
        assert_appends(APPEND.op, APPEND(device=backend.device))


def test_opcheck(device):
    torch.library.opcheck(APPEND.op.default, (), APPEND(device=device))
    torch.library.opcheck(torch.ops.normops._append_to_cache.default, (), APPEND(device=device))


def test_a_freed_cache_is_refused(backend):
    arguments = APPEND(device=backend.device)
    arguments["cache"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="cache must have memory"):
        APPEND.op(**arguments)
