"""Attention over a paged cache."""

import hypothesis.strategies as st
import pytest
import torch
from attention_checks import attend, check_request, requests
from attention_inputs import BOUNDARIES, MHA, PAGED, batch, with_biases
from compare import assert_accurate, assert_same, call
from hypothesis import HealthCheck, given, settings
from pages import CACHES, junk, laid_out, paged


@pytest.mark.crossing(tile=[(32, 16)])
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_the_kernels_give_the_new_rows_of_a_full_pass(data, tile, kernels, poisoned):
    check_request(*data.draw(requests(kernels.device, *tile)))


@settings(max_examples=100)
@given(request=requests("cpu", 8, 4))
def test_the_reference_gives_the_new_rows_of_a_full_pass(request):
    check_request(*request)


@pytest.mark.parametrize("sizes", [(1, 1), (8, 25), (64, 64), (128, 128), (40, 200), (256, 256)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_head_sizes(sizes, dtype, backend, poisoned):
    whole = batch([75, 9, 5], backend.device, heads=2, sizes=sizes, dtype=dtype)
    assert_accurate(PAGED, paged(whole, [7, 0, 5], 32, padding=2))


@pytest.mark.parametrize("boundaries", ["the paper's", "every hour"])
@pytest.mark.parametrize("page_size", [5, 32])
def test_the_times_of_cached_tokens(boundaries, page_size, backend, poisoned):
    whole = with_biases(batch([75, 9], backend.device, heads=4), boundaries=BOUNDARIES[boundaries])
    whole |= {name: whole[name] * 10**9 % 2**52 for name in ("query_times", "key_times")}
    assert_accurate(PAGED, paged(whole, [7, 1], page_size))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 1, 2, 0)], ids=str)
def test_a_cache_of_any_layout_is_read_in_place(order, backend):
    arguments = paged(with_biases(batch([75, 40], backend.device, heads=2)), [7, 3], 32)
    strided = {name: laid_out(cache, order) for name, cache in arguments.items() if name.endswith("_cache")}
    want = attend(arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as seen:
        assert_same(attend(arguments | strided), want)
    shapes = [list(cache.shape) for cache in strided.values()]
    copies = [event for event in seen.events() if event.name in ("aten::clone", "aten::contiguous")]
    assert not [event for event in copies if event.input_shapes[0] in shapes]


def test_sequences_may_share_pages(backend):
    whole = batch([70, 75], backend.device)
    for name in "kv":
        whole[name][70:134] = whole[name][:64]
    arguments = paged(whole, [2, 5], 32)
    want, own = attend(arguments), arguments["page_table"][1, :2].clone()
    arguments["page_table"][1, :2] = arguments["page_table"][0, :2]
    arguments["k_cache"][own] = arguments["v_cache"][own] = torch.nan
    assert_same(attend(arguments), want)


def test_nan_stays_in_its_sequence(backend, poisoned):
    whole = batch([40, 50, 30], backend.device)
    clean = attend(paged(whole, [3, 4, 5], 16))
    for name in "qkv":
        whole[name][40:90] = torch.nan
    found = attend(paged(whole, [3, 4, 5], 16))
    assert_same((found[:3], found[7:]), (clean[:3], clean[7:]))


@pytest.mark.crossing(page_size=[8])
@pytest.mark.parametrize("page_size", [8, 32])
@pytest.mark.parametrize("bad", [-1, 14, 2**32, -(2**63)])
def test_the_kernels_never_read_a_page_that_is_out_of_range(bad, page_size, kernels, disarmed, poisoned):
    whole = with_biases(batch([3 * page_size + 2], kernels.device))
    arguments = paged(whole, [2], page_size)
    for name in ("k_cache", "v_cache"):  # inside NaN, which would show if it were read
        arguments[name] = torch.cat(
            [arguments[name] * torch.nan, arguments[name], arguments[name] * torch.nan]
        )[5:10]
    zeroed = arguments | dict(v_cache=arguments["v_cache"].clone())
    zeroed["v_cache"][arguments["page_table"][0, 1]] = 0
    arguments["page_table"] = (
        arguments["page_table"].long().index_fill(1, torch.tensor(1, device=kernels.device), bad)
    )
    assert_same(attend(arguments), attend(zeroed))


@pytest.mark.parametrize(("length", "stands_for"), [(65, 64), (2**62, 64), (-3, 0)])
def test_the_kernels_keep_a_length_within_the_table(length, stands_for, kernels, disarmed):
    """A missing page makes the check read the key ranges, of which only the new tokens have any."""
    arguments = paged(batch([66, 66], kernels.device), [2, 2], 32)
    arguments["key_ranges"] = torch.tensor([[[32, 66]]] * 4, device=kernels.device)
    arguments["page_table"] = arguments["page_table"][:, :2]
    arguments["page_table"][0, 0] = -1
    found = [
        attend(arguments | dict(cache_lengths=torch.tensor([first, 64], device=kernels.device)))
        for first in (length, stands_for)
    ]
    assert_same(*found)


UNSEEN = {  # the entries of the table that none of the last 3 of 203 tokens sees, with pages of 16
    "window": (dict(max_attn_len=20), slice(0, 11)),
    "window and context": (dict(max_attn_len=20, contextual_seq_len=4, targets=[2]), slice(0, 11)),
    "ranges": (dict(key_ranges=torch.tensor([[0, 16], [176, 203]]).expand(203, 2, 2)), slice(1, 11)),
    "one range that jumps": (
        dict(key_ranges=(torch.arange(203) % 2 * 180)[:, None, None] + torch.tensor([0, 9])),
        slice(1, 11),
    ),
}


@pytest.mark.crossing(mask=["window and context", "ranges"])
@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize("mask", UNSEEN)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_page_that_no_query_sees_may_be_missing_or_hold_anything(mask, biased, dtype, backend, poisoned):
    options, unseen = UNSEEN[mask]
    options = {name: v.to(backend.device) if torch.is_tensor(v) else v for name, v in options.items()}
    whole = batch([203], backend.device, heads=2, sizes=(64, 32), dtype=dtype, **options)
    arguments = paged(with_biases(whole) if biased else whole, [3], 16)
    want, pages = attend(arguments), arguments["page_table"][0, unseen].clone()
    assert_accurate(PAGED, arguments)
    for name in arguments.keys() & CACHES.values():
        arguments[name][pages] = junk(arguments[name], 1)
    assert_same(attend(arguments), want)
    arguments["page_table"][0, unseen] = -1
    assert_same(attend(arguments), want)


def test_nan_in_a_page_that_a_query_sees_stays_visible(backend):
    arguments = paged(batch([203], backend.device, max_attn_len=20), [3], 16)
    arguments["v_cache"][arguments["page_table"][0, 11]] = torch.nan
    assert attend(arguments).isnan().all()


def test_only_new_tokens_are_targets(backend):
    arguments = paged(batch([20, 9, 30], backend.device, targets=[4, 0, 2]), [4, 0, 2], 8)
    assert_same(attend(arguments | dict(num_targets=arguments["num_targets"] + 7)), attend(arguments))


def test_nothing_cached_and_nothing_new(backend, poisoned):
    whole = batch([9, 20], backend.device)
    arguments = paged(whole, [9, 20], 4)
    no_pages = {name: arguments[name][:0] for name in ("k_cache", "v_cache")}
    no_pages["page_table"] = arguments["page_table"][:, :0]
    assert_same(attend(arguments | no_pages), call(MHA.op, whole)[0])
    assert attend(paged(whole, [0, 0], 4)).shape == (0, 1, 16)
    assert not attend(paged(batch([], backend.device), [], 4, padding=3)).any()


def test_under_autocast_the_cache_sets_the_dtype(device):
    for dtype in (torch.bfloat16, torch.float32):
        arguments = paged(batch([20], device, dtype=dtype), [4], 8)
        with torch.autocast(device, torch.bfloat16):
            found = attend(arguments | dict(q=arguments["q"].float()))
        assert_same(found, attend(arguments))
