"""Key ranges, in the reference and the Triton kernels. test_hopper.py has the Hopper kernel."""

import hypothesis.strategies as st
import pytest
import torch
import triton.language as tl
from attention_checks import masks, visits
from attention_inputs import DELTA, INT64, MHA, as_ranges, batch, indices, outgrowing_ranges, random_ranges
from compare import assert_accurate, assert_same, call, run
from hypothesis import HealthCheck, given, settings
from launches import attention_kernel, recorded_launches

from torchnorm_ops.kernels.attention.tile import ranges as lists
from torchnorm_ops.kernels.attention.work import visits as lister


@pytest.fixture(autouse=True)
def triton_kernels():
    with attention_kernel(hopper=False):
        yield


@pytest.mark.crossing(tile=[(32, 16)])
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), count=st.integers(1, 4), seed=st.integers(0, 999))
def test_they_narrow_the_kernels_mask(data, count, seed, tile, kernels, poisoned):
    arguments = batch(device=kernels.device, **data.draw(masks(*tile)))
    visits(arguments | dict(key_ranges=random_ranges(indices(arguments), count, seed, edge=tile[1])))


@settings(max_examples=60)
@given(mask=masks(8, 4), count=st.integers(1, 4), seed=st.integers(0, 999))
def test_they_narrow_the_references_mask(mask, count, seed):
    arguments = batch(device="cpu", **mask)
    visits(arguments | dict(key_ranges=random_ranges(indices(arguments), count, seed, edge=2)))


@pytest.mark.parametrize("window", [0, 40])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_the_built_in_mask_as_ranges_gives_its_bits(window, dtype, kernels, poisoned):
    arguments = batch([150, 0, 33], kernels.device, padding=2)
    i = indices(arguments)
    key_ranges = as_ranges((i - window if window else 0 * i, i + 1)).to(dtype)
    want = run(MHA, arguments | dict(max_attn_len=window))
    assert_same(run(MHA, arguments | dict(causal=False, key_ranges=key_ranges)), want)


def test_a_query_that_sees_nothing_gives_zero(backend, poisoned):
    arguments = batch([70, 5], backend.device)
    i = indices(arguments)
    found = run(MHA, arguments | dict(key_ranges=as_ranges((i, i), (i + 1, i + 9), (i, i - 3))))
    assert not any(value.any() for value in found.values())


def test_any_values_stay_in_their_sequence(backend, poisoned):
    arguments = batch([20, 70, 9], backend.device, padding=3, causal=False)
    ends = torch.tensor([INT64.min, -(2**32) + 3, -(2**31), -1, 7, 2**31, 2**32 + 3, INT64.max])
    key_ranges = ends[torch.randint(len(ends), (102, 2, 2))].to(backend.device)
    visits(arguments | dict(key_ranges=key_ranges))


def listed_tiles(arguments):
    """For each tile of the backward kernel, as queries and then as keys: the tiles that it visits."""
    with recorded_launches() as launches:
        run(MHA, arguments)
    (given,) = [launch.arguments for launch in launches if launch.name == "attention_backward"]
    in_use = given["plan_ptr"][:, lister.LENGTH.value] > 0
    first = lists.TILES.value
    return [
        [[entry >> 4 for entry in own[first : first + own[lists.STEPS.value]]] for own in both]
        for both in torch.stack([given["query_visits_ptr"], given["key_visits_ptr"]], 1)[in_use].tolist()
    ], given["BLOCK"] // given["STEP"]


def test_only_the_tiles_in_range_are_visited(kernels):
    """Each block of 64 queries sees its own block of keys and the one opposite."""
    arguments = batch([512], kernels.device, causal=False)
    own = indices(arguments) // 64 * 64
    found, steps_a_block = listed_tiles(
        arguments | dict(key_ranges=as_ranges((own, own + 64), (448 - own, 512 - own)))
    )
    assert len(found) == 8
    for as_queries, as_keys in found:
        assert as_queries == as_keys
        assert len(as_queries) == 2 * steps_a_block
        assert as_queries[0] + as_queries[-1] == 8 * steps_a_block - 1


def test_a_tile_may_visit_more_than_its_list_holds(kernels, monkeypatch, poisoned):
    length = 12288
    if kernels.device == "cpu":  # the interpreter reads the constant anew
        length = 384
        for module in (lists, lister):
            monkeypatch.setattr(module, "LISTED", tl.constexpr(3))
    arguments = batch([length], kernels.device, causal=False)
    visits(arguments | dict(key_ranges=outgrowing_ranges(indices(arguments), length)))


@pytest.mark.parametrize("new", [1, 70])
def test_cached_queries_have_their_own_rows(new, backend, poisoned):
    arguments = batch([70, 133], backend.device, targets=[3, 9], padding=2)
    rows = (arguments["seq_offsets"][1:, None] + torch.arange(-new, 0, device=backend.device)).flatten()
    key_ranges = random_ranges(indices(arguments), 3, seed=1)
    (full,) = call(MHA.op, arguments | dict(key_ranges=key_ranges))
    (cached,) = call(
        DELTA.op, dict(delta_q=arguments.pop("q")[rows], key_ranges=key_ranges[rows], **arguments)
    )
    assert cached.any()
    torch.testing.assert_close(cached, full[rows])


def test_one_signature_takes_any_number_of_ranges(kernels):
    arguments = batch([40], kernels.device)
    for count in (1, 3, 1):
        assert_accurate(MHA, arguments | dict(key_ranges=random_ranges(indices(arguments), count, seed=0)))
