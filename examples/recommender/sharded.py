"""Train the ranker on the CPU with its item table sharded by TorchRec. Start it with torchrun."""

import argparse
import os

import torch
from torch import Tensor, nn

from .. import training
from . import rank, ratings
from .ranker import RankerConfig, Tower
from .slates import Slates

try:
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embedding import EmbeddingCollectionSharder
    from torchrec.distributed.types import ShardingPlan
except (ImportError, OSError) as error:
    raise ImportError(
        "this example needs TorchRec: pip install torchrec. Without a GPU, then replace fbgemm-gpu "
        f"with fbgemm-gpu-cpu. The import failed with: {error}"
    ) from error

FEATURES = ["history", "candidates"]
TABLE_LEARNING_RATE = 0.05
TABLE_EPS = 1e-6


class ShardedRanker(nn.Module):
    """`Ranker`, with TorchRec's table in place of `nn.Embedding`. Its `Slates` have no padding."""

    def __init__(self, config: RankerConfig) -> None:
        super().__init__()
        table = EmbeddingConfig(
            config.items,
            config.item_width,
            name="table",
            feature_names=FEATURES,
            weight_init_min=-0.1,
            weight_init_max=0.1,
        )
        self.items = EmbeddingCollection([table], device=torch.device("meta"))  # no rank holds all of it
        self.tower = Tower(config)

    def forward(self, *tensors: Tensor) -> Tensor:
        slates = Slates(*tensors)
        lengths = torch.cat([slates.history_offsets.diff(), slates.candidate_offsets.diff()])
        ids = KeyedJaggedTensor(FEATURES, torch.cat([slates.history, slates.candidates]), lengths=lengths)
        found = self.items(ids)
        history, candidates = found["history"], found["candidates"]
        # A JaggedTensor's values and offsets are just what the ops take.
        slates = slates._replace(history_offsets=history.offsets(), candidate_offsets=candidates.offsets())
        return self.tower(history.values(), candidates.values(), slates)


def shard(model: ShardedRanker, world: training.World) -> DistributedModelParallel:
    """Each rank gets a block of the table's rows, which backward updates by Adagrad. DDP wraps the tower."""
    sharder = EmbeddingCollectionSharder(
        fused_params=dict(
            optimizer=EmbOptimType.EXACT_ADAGRAD, learning_rate=TABLE_LEARNING_RATE, eps=TABLE_EPS
        )
    )
    plan = sharding_plan.construct_module_sharding_plan(
        model.items,
        {"table": sharding_plan.row_wise(compute_kernel="fused")},  # the default, "dense", crashes on the CPU
        sharder=sharder,
        local_size=world.size,
        world_size=world.size,
        device_type=world.device.type,
    )
    return DistributedModelParallel(
        model, device=world.device, plan=ShardingPlan({"items": plan}), sharders=[sharder]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog=f"torchrun --nproc-per-node 2 -m {__package__}.sharded", description=__doc__
    )
    parser.add_argument("--epochs", type=training.whole_number(1), default=40)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("it needs torchrun")
    data = ratings.generate()
    items = len(data.item_ids)
    with training.join("cpu") as world:
        torch.manual_seed(0)
        model = ShardedRanker(RankerConfig(items))
        world.seed_masks(0)  # and its own rows of the table
        sharded = shard(model, world)
        rank.train(sharded, data.users, items, args.epochs, world, seed=0)
        auc = rank.evaluate(sharded, data.users, items, world.device)
        world.report(f"{data.source}: {items} items on {world.size} ranks, AUC {auc:.4f}")


if __name__ == "__main__":
    main()
