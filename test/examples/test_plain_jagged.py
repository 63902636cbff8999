"""The plain versions of the jagged ops, the position embeddings and the sampled softmax equal the ops."""

import pytest
import torch

import torchnorm_ops  # noqa: F401
from examples import plain

LEFT, RIGHT = torch.tensor([0, 3, 3, 8]), torch.tensor([0, 2, 4, 4])  # 9 and 6 rows end in padding
TARGETS, TIMES = torch.tensor([1, 0, 2]), torch.tensor([0, 5, 9, 2, 2, 30, 41, 50, 7])
TIMED = dict(time_weight=(4, 8), time_boundaries=torch.tensor([1, 5, 20]), timestamps=TIMES)
SAMPLED = (
    (4, 8),
    (6, 8),
    torch.tensor([2, -1, 0, 5]),
    torch.tensor([[2, 1, 1], [9, -7, 0], [3, 4, 5], [5, 5, 5]]),
)

# A tuple stands for a random tensor of that shape.
CALLS = [
    ("concat_2D_jagged", [(9, 2, 4), (6, 2, 4), LEFT, RIGHT], {}),
    ("concat_2D_jagged", [(6, 8), (9, 8), None, LEFT], {}),
    ("split_2D_jagged", [(15, 8), 9, 6, LEFT, RIGHT], {}),
    ("split_2D_jagged", [(15, 8), 9, 6, LEFT, None], {}),
    ("slice_2D_jagged", [(9, 8), LEFT, TARGETS, torch.tensor([0, 2, 2, 4]), 6], {}),
    ("add_position_embeddings", [(9, 8), LEFT, (5, 8)], dict(num_targets=TARGETS, cache_lengths=TARGETS + 1)),
    ("add_position_embeddings", [(9, 8), LEFT, (5, 8)], dict(TIMED, query_times=torch.tensor([9, 0, 45]))),
    (
        "add_position_embeddings",
        [(9, 8), LEFT, (4, 8)],
        dict(TIMED, alpha=3.0, from_end=True, num_targets=TARGETS, contextual_seq_len=2),
    ),
    ("sampled_softmax_loss", [*SAMPLED, 0.2], {}),
    ("sampled_softmax_loss", SAMPLED, dict(normalize=False)),
]


@pytest.mark.parametrize(("name", "arguments", "keywords"), CALLS, ids=[call[0] for call in CALLS])
def test_results_and_gradients(name, arguments, keywords):
    def run(ops):
        torch.manual_seed(0)
        leaves = []

        def made(value):
            if not isinstance(value, tuple):
                return value
            leaves.append(torch.randn(value, dtype=torch.float64, requires_grad=True))
            return leaves[-1]

        results = getattr(ops, name)(*map(made, arguments), **{key: made(v) for key, v in keywords.items()})
        results = results if isinstance(results, tuple) else (results,)
        return results, torch.autograd.grad(results, leaves, [torch.randn_like(r) for r in results])

    torch.testing.assert_close(run(plain), run(torch.ops.normops))
