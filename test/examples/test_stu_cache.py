"""`STULayer`'s KV cache, against the full forward of a stack. One layer alone would hide a stale cache."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from compare import compile_backend
from cuda_graphs import capture
from torch import nn

from examples.modules import STULayer, STULayerConfig

pytestmark = pytest.mark.filterwarnings("error:cached_forward differs")

WIDTH, DIVISOR = 8, 16
SETTINGS = [
    {},
    dict(target_aware=False),
    dict(max_attn_len=2),
    dict(use_group_norm=True, attn_alpha=0.3),
    dict(sla_k1=2, sla_k2=1),
    dict(sla_k1=2, contextual_seq_len=2, causal=False),
    dict(sla_k2=2, target_aware=False),
]
CONTEXT_SETTINGS = [dict(contextual_seq_len=1), dict(contextual_seq_len=2, max_attn_len=2)]


class Stack(nn.ModuleList):
    """It calls its layers by the keywords of generative-recommenders, and takes lists for the counts."""

    def __init__(self, device="cpu", scaling_seqlen=DIVISOR, **settings):
        config = STULayerConfig(WIDTH, 2, 3, 4, scaling_seqlen=scaling_seqlen, **settings)
        super().__init__(STULayer(config) for _ in range(3))
        self.device = device
        for name, parameter in self.named_parameters():
            if "norm" in name or "beta" in name:
                nn.init.uniform_(parameter, 0.5, 1)
        self.to(device).eval()

    def counts(self, counts):
        return None if counts is None else torch.tensor(counts, dtype=torch.int32, device=self.device)

    def forward(self, sequences, targets, keep=None, most=0, max_seq_len=DIVISOR, padding=0):
        x, lengths = F.pad(torch.cat(sequences), (0, 0, 0, padding)), list(map(len, sequences))
        for layer in self:
            x = layer(
                x=x,
                x_lengths=self.counts(lengths),
                x_offsets=self.counts([0, *itertools.accumulate(lengths)]),
                max_seq_len=max_seq_len,
                num_targets=self.counts(targets),
                max_kv_caching_len=most,
                kv_caching_lengths=self.counts(keep),
            )
        return x[: sum(lengths)].split(lengths)

    def cached_forward(self, new, targets, keep=None, most=0):
        x = torch.cat(new)
        for layer in self:
            x = layer.cached_forward(
                delta_x=x,
                num_targets=self.counts(targets),
                max_kv_caching_len=most,
                kv_caching_lengths=self.counts(keep),
            )
        return x

    def draw(self, *lengths):
        return [torch.randn(length, WIDTH, device=self.device) for length in lengths]


def joined(first, second):
    return [torch.cat(pair) for pair in zip(first, second, strict=True)]


def first_rows(sequences, counts):
    return [sequence[:count] for sequence, count in zip(sequences, counts, strict=True)]


def check(stack, cached, new, targets, **caching):
    full = stack(joined(cached, new), targets)
    want = torch.cat([rows[len(old) :] for rows, old in zip(full, cached, strict=True)])
    torch.testing.assert_close(stack.cached_forward(new, targets, **caching), want)


@pytest.mark.parametrize("settings", SETTINGS + CONTEXT_SETTINGS, ids=str)
def test_candidates_are_scored_from_one_cache(settings, device):
    """The first request's targets are dropped, kept in part or kept whole, and one sequence is empty."""
    stack, kept_targets = Stack(device, **settings), [0, 2, 3, 0]
    request, keep = stack.draw(7, 6, 10, 0), [5, 5, 10, 0]
    filling = stack(request, [2, 3, 3, 0], keep, padding=3)
    torch.testing.assert_close(filling, stack(request, [2, 3, 3, 0]))
    for new in (3, 1, 0):
        check(stack, first_rows(request, keep), stack.draw(*[new] * 4), [t + new for t in kept_targets])


@pytest.mark.parametrize("most", [0, 12])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_cache_grows_by_each_requests_history(settings, most, device):
    stack = Stack(device, **settings)
    cached = stack.draw(4, 0, 1)
    stack(cached, None, [4, 0, 1], most)
    for targets in ([1, 0, 3], [0, 2, 1], [3, 3, 3]):
        new, keep = stack.draw(3, 3, 3), [len(old) + 3 - t for old, t in zip(cached, targets, strict=True)]
        check(stack, cached, new, targets, keep=keep, most=most)
        cached = first_rows(joined(cached, new), keep)


def test_the_kernels_serve_a_cache_with_padding_rows(kernels):
    stack = Stack(kernels.device, contextual_seq_len=2, max_attn_len=2)
    del stack[2]
    stack(request := stack.draw(6, 4), [1, 1], [5, 3], 5)
    check(stack, first_rows(request, [5, 3]), stack.draw(2, 2), [2, 2])


@pytest.mark.parametrize(
    "settings", [{}, dict(max_attn_len=1), dict(sla_k1=2), dict(contextual_seq_len=2)], ids=str
)
def test_any_count_of_targets_is_right_or_refused(settings):
    stack, outcomes = Stack(**settings), set()
    request, new = stack.draw(4), stack.draw(2)
    for first_targets, keep in itertools.product(range(4), (0, 1, 3, 4)):
        stack(request, [first_targets], [keep])
        for targets in range(8):
            try:
                check(stack, first_rows(request, [keep]), new, [targets])
                outcomes.add("right")
            except RuntimeError as error:
                assert "history" in str(error)
                outcomes.add("refused")
    assert outcomes == {"right", "refused"}


def test_a_lone_cached_target_may_become_history():
    stack = Stack()
    stack(cached := stack.draw(4, 2), [1, 1], [4, 2])
    check(stack, cached, stack.draw(1, 1), [1, 1])


def test_without_scaling_seqlen_the_divisor_is_the_bound_plus_the_new_tokens():
    stack = Stack(scaling_seqlen=-1)
    cached, new = stack.draw(4, 2), stack.draw(3, 3)
    stack(cached, None, [4, 2], DIVISOR - 3)
    check(stack, cached, new, [3, 3])

    del stack[1:]  # a first layer's cache does not depend on the divisor
    stack(cached, None, [4, 2])
    with pytest.warns(UserWarning, match="Set scaling_seqlen"):
        got = stack.cached_forward(new, [3, 3])
    full = stack(joined(cached, new), [3, 3], max_seq_len=4 + 3)
    torch.testing.assert_close(got, torch.cat([rows[-3:] for rows in full]))


def test_filling_the_cache_changes_no_gradient_and_no_state_dict():
    stack = Stack(output_dropout_ratio=0.0).train()
    request, names = stack.draw(4, 3), list(stack.state_dict())
    losses = [torch.cat(stack(request, [1, 2], keep)).square().mean() for keep in (None, [3, 1])]
    torch.testing.assert_close(*[torch.autograd.grad(loss, list(stack.parameters())) for loss in losses])
    assert list(stack.state_dict()) == names
    with pytest.raises(RuntimeError, match="backward"):
        stack.cached_forward(stack.draw(1, 1), [1, 1]).sum().backward()


def test_the_cache_works_under_autocast(device):
    stack = Stack(device)
    cached, new = stack.draw(5, 2), stack.draw(2, 2)
    want = torch.cat([rows[-2:] for rows in stack(joined(cached, new), [2, 2])])
    with torch.autocast(device, torch.bfloat16):
        full = torch.cat([rows[-2:] for rows in stack(joined(cached, new), [2, 2])])
        stack(cached, None, [5, 2])
        got = stack.cached_forward(new, [2, 2])
    assert got.dtype == full.dtype
    assert (got - want).norm() <= 2 * (full - want).norm()


def request_of_one_layer(device, **settings):
    """A function that fills the cache and scores two candidates, and the rows that it should return."""
    stack = Stack(device, **settings)
    del stack[1:]
    cached, new = stack.draw(5, 2), stack.draw(2, 2)
    x, delta_x = torch.cat(cached), torch.cat(new)
    offsets, lengths, targets = map(stack.counts, ([0, 5, 7], [5, 2], [2, 2]))

    def serve():
        stack[0](x, None, offsets, DIVISOR, None, 6, lengths)
        return stack[0].cached_forward(delta_x, targets)

    return serve, torch.cat([rows[-2:] for rows in stack(joined(cached, new), [2, 2])])


@torch.no_grad()
@pytest.mark.parametrize("settings", [dict(contextual_seq_len=1), dict(sla_k1=2)], ids=str)
def test_a_request_compiles_to_one_graph(settings, device):
    serve, want = request_of_one_layer(device, **settings)
    torch.testing.assert_close(torch.compile(serve, fullgraph=True, backend=compile_backend(device))(), want)


@torch.no_grad()
def test_a_new_bound_does_not_recompile():
    stack, new, targets = Stack(), torch.randn(6, WIDTH), torch.tensor([3, 3])
    compiled = torch.compile(stack[0].cached_forward, fullgraph=True, dynamic=True, backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (11, 14):
            stack(stack.draw(length, 2), None, [length, 2], length)
            torch.testing.assert_close(compiled(new, targets), stack[0].cached_forward(new, targets))


@torch.no_grad()
@pytest.mark.cuda
def test_a_request_replays_as_a_cuda_graph():
    serve, want = request_of_one_layer("cuda")
    graph, got = capture(serve)
    graph.replay()
    torch.testing.assert_close(got, want)


def test_what_cannot_be_cached_is_refused():
    stack = Stack()
    request = stack.draw(4, 2)
    with pytest.raises(ValueError, match="needs causal=True"):
        Stack(causal=False)(request, None, [4, 2])
    with pytest.raises(ValueError, match="cannot go with position_bias"):
        stack[0](
            request[0], None, torch.tensor([0, 4]), 4, None, 4, torch.tensor([4]), position_bias=torch.ones(3)
        )
    with pytest.raises(ValueError, match=r"kv_caching_lengths must have the shape \[2\], got \[1\]"):
        stack(request, None, [4])
    with pytest.raises(ValueError, match="max_kv_caching_len must be at least 0, got -1"):
        stack(request, None, [4, 2], -1)
    for keep, most in (([4, 3], 0), ([-1, 2], 0), ([4, 2], 3)):
        with pytest.raises(RuntimeError, match="kv_caching_lengths must be from 0"):
            stack(request, None, keep, most)


def test_what_the_cache_cannot_serve_is_refused():
    stack = Stack()
    stack(stack.draw(4, 2), None, [4, 2])
    with pytest.raises(ValueError, match="equally many rows for 2 sequences, got 3"):
        stack.cached_forward(stack.draw(1, 2), [1, 2])
    with pytest.raises(ValueError, match=r"num_targets must have the shape \[2\], got \[4\]"):
        stack.cached_forward(stack.draw(1, 1, 1, 1), [1, 1, 1, 1])
    stack[0].reset_kv_cache()
    with pytest.raises(ValueError, match="the cache is empty"):
        stack.cached_forward(stack.draw(1, 1), [1, 1])
