"""What each rank runs for test_sharded_ranker.py: training with a sharded table, and with a whole one."""

import torch
from recommenders import small_ranker

from examples import training
from examples.recommender import rank, ratings, sharded


def step_in_backward(table):
    """As TorchRec does, which leaves no gradient for the training loop's optimizer."""
    optimizer = torch.optim.Adagrad([table], sharded.TABLE_LEARNING_RATE, eps=sharded.TABLE_EPS)

    def step(_):
        optimizer.step()
        optimizer.zero_grad()

    table.register_post_accumulate_grad_hook(step)


def compare(world):
    whole, users = small_ranker("cpu"), ratings.generate(69).users  # the last batch divides unevenly
    model = sharded.ShardedRanker(whole.config)
    model.tower.load_state_dict(whole.tower.state_dict())
    model = sharded.shard(model, world)
    (shard,) = model.state_dict()["items.embeddings.table.weight"].local_shards()
    rows = slice(100 * world.rank, 100 * world.rank + 100)
    start = shard.tensor.copy_(whole.items.weight.detach()[rows]).clone()

    step_in_backward(whole.items.weight)
    want = torch.tensor(rank.train(whole, users, 200, 3, training.World(world.device), seed=0))
    got = torch.tensor(rank.train(model, users, 200, 3, world, seed=0))
    torch.distributed.all_reduce(got)
    torch.testing.assert_close(got / world.size, want, rtol=1e-4, atol=1e-5)
    assert (shard.tensor - start).abs().mean() > 0.01
    torch.testing.assert_close(shard.tensor, whole.items.weight[rows], rtol=1e-4, atol=1e-4)
    print("matched\n", end="", flush=True)


if __name__ == "__main__":
    with training.join("cpu") as world:
        compare(world)
