"""The recommender's server and its page allocator."""

import pytest
import torch
from compare import assert_same
from recommenders import EACH_MODEL, small

from examples.recommender import ratings, stream
from examples.recommender.pages import CacheTooSmallError, PageAllocator
from examples.recommender.ratings import Rating
from examples.recommender.server import Request, Server


def test_the_least_recently_served_user_is_evicted():
    allocator = PageAllocator(pages=6, page_size=4)
    for user in (1, 2, 3):
        allocator.reserve(user, tokens=8).cached = 8
    second = allocator.reserve(2, tokens=8).pages
    first = list(allocator.reserve(1, tokens=5).pages)
    third = set(range(6)) - {*first, *second}
    assert set(allocator.reserve(1, tokens=13).pages) == {*first, *third}
    assert [allocator.reserve(user, tokens=0).cached for user in (1, 2, 3)] == [8, 8, 0]
    assert sorted(allocator.reserve(4, tokens=24).pages) == list(range(6))


@EACH_MODEL
@pytest.mark.parametrize("pages", [5, 50], ids=["evicting", "roomy"])
def test_a_stream_of_requests_equals_full_passes(kind, pages, device):
    """Each is asked long after its last rating, which must leave no trace in the cache."""
    model, histories = small(device, kind), {}
    server = Server(model, pages, page_size=8)
    server.cache.keys_values.fill_(torch.nan)
    for count, request in enumerate(stream.requests(ratings.generate(5).users, items=200)):
        request = request._replace(time=request.time + 10**6, candidates=request.candidates * (count % 4))
        histories.setdefault(request.user, []).extend(request.ratings)
        want = stream.full_passes(model, histories[request.user], request)
        torch.testing.assert_close(server.score(request), want, rtol=1e-4, atol=1e-5)


def test_a_known_users_history_comes_from_the_cache(device):
    server = Server(small(device), pages=5, page_size=8)
    want = server.score(Request(0, ratings.generate(1).users[0], [3], time=10**9))
    server.cache.keys_values.fill_(torch.nan)
    again = Request(0, [], [3], time=10**9)
    assert server.score(again).isnan().all()
    server.allocator.evict(0)
    assert_same(server.score(again), want)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            dict(ratings=[Rating(1, 50)] * 9),
            CacheTooSmallError,
            "needs 3 pages for 17 tokens, and the cache has 2",
        ),
        (dict(user=7, ratings=[Rating(1, 50)] * 18), CacheTooSmallError, "user 7 needs 3 pages"),
        (dict(user=7), ValueError, "user 7 needs at least one rating"),
        (dict(candidates=[200]), ValueError, "items must be whole numbers from 0 to 199, got 200"),
        (dict(user=7, ratings=[Rating(1, 50)] * 17, time=1.7e9), ValueError, "times must be whole numbers"),
        (dict(user=7, ratings=[Rating(-1, 50)] * 9), ValueError, "got -1"),
    ],
)
def test_a_refused_request_changes_nothing(change, error, message, device):
    server = Server(small(device, "paper"), pages=2, page_size=8)
    server.cache.keys_values.zero_()
    again = Request(0, [], [3, 4], time=99)
    server.score(again._replace(ratings=[Rating(item, item) for item in range(9)]))
    want, before = server.score(again), [tensor.clone() for tensor in server.cache]
    with pytest.raises(error, match=message):
        server.score(again._replace(**change))
    assert_same(list(server.cache), before)
    assert server.allocator.reserve(0, tokens=0).cached == 8
    assert_same(server.score(again), want)
