"""The examples search offsets that their caller may have sliced inside a compiled graph."""

import pytest
import torch
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx.experimental.proxy_tensor import make_fx

from examples import plain
from examples.masks import grouped_target_ranges, semi_local_ranges
from examples.recommender.model import sequence_of


def attend(x, offsets):
    """The offsets serve as time boundaries too."""
    q, times = x.view(-1, 1, 4), torch.arange(len(x), device=x.device)
    bias = dict(time_bias=x[:5, 0], time_boundaries=offsets, query_times=times, key_times=times)
    return plain.hstu_mha(8, 0.5, q, q, q, offsets, **bias)


SEARCHES = {
    "semi-local": lambda x, offsets: semi_local_ranges(offsets, len(x), 2, 1),
    "grouped": lambda x, offsets: grouped_target_ranges(offsets, len(x)),
    "recommender": sequence_of,
    "plain": attend,
}


def on_a_slice(name, device):
    inputs = torch.randn(9, 4, device=device), torch.tensor([0, 1, 1, 0, 2, 7, 9], device=device)
    return (lambda x, packed: SEARCHES[name](x, packed[3:])), inputs


@pytest.mark.parametrize("name", SEARCHES)
def test_no_search_reads_a_view(name):
    """On a GPU, torch 2.11's Inductor would search it from the start of its base."""
    function, inputs = on_a_slice(name, "cpu")
    graph = make_fx(function, tracing_mode="fake")(*inputs).graph
    remove_noop_ops(graph)
    places = {torch.ops.aten.bucketize.Tensor: 1, torch.ops.aten.searchsorted.Tensor: 0}
    searched = [node.args[places[node.target]] for node in graph.nodes if node.target in places]
    assert {boundaries.meta["val"].storage_offset() for boundaries in searched} == {0}


@pytest.mark.cuda
@pytest.mark.parametrize("name", SEARCHES)
def test_a_compiled_search_of_a_slice(name):
    function, inputs = on_a_slice(name, "cuda")
    torch.testing.assert_close(torch.compile(function, fullgraph=True)(*inputs), function(*inputs))
