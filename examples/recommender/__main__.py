"""Train an HSTU recommender for next-item prediction, evaluate it, and serve from its cache.

With --ranker, train and evaluate a model that scores given candidates.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import training
from . import fit, rank, ratings, stream
from .batch import Users, last_times, pack
from .model import Config, Recommender
from .ranker import Ranker, RankerConfig
from .server import Request, Server
from .slates import Slates

PAGE_SIZE = 32
PAPER_NEGATIVES = 128


def serve(model: Recommender, data: ratings.Histories) -> None:
    """Eight users share a cache with room for four of the longest histories, so long ones evict others."""
    config = model.config
    users = [history[1 - config.max_length :] for history in data.users[:8]]  # with room for a candidate
    server = Server(model, pages=4 * math.ceil(config.max_length / PAGE_SIZE), page_size=PAGE_SIZE)
    requests = list(stream.requests(users, config.items))
    error = stream.check(model, server, requests)
    again = Request(0, ratings=(), candidates=requests[0].candidates, time=users[0][-1].time)
    scores = server.score(again)[0]
    scores[[rating.item for rating in data.users[0]]] = -torch.inf
    best = [data.item_ids[item] for item in scores.argsort(descending=True)[:5].tolist()]
    print(f"cached steps equal a full pass within {error:.1e}; next for the first user: {', '.join(best)}")
    warm, cold = [1e3 * stream.latency(server, again, cached) for cached in (True, False)]
    print(
        f"a request for {len(again.candidates)} candidates after {len(users[0])} ratings takes "
        f"{warm:.2f} ms with the cache, and {cold:.2f} ms without"
    )


def scorers(model: Recommender, users: Users, device: torch.device) -> dict[str, fit.Scorer]:
    config = model.config

    def score(histories: Users, request_times: Sequence[int]) -> torch.Tensor:
        recent = [history[-config.max_length :] for history in histories]
        return model(*pack(recent, request_times, device), last_only=True)

    name = "plain HSTU" if config.plain else "HSTU"
    found = {"popularity": fit.popularity(users, config.items), name: score}
    if config.relative_bias:  # shows how much it owes to knowing when the held-out rating came
        found[f"{name}, time withheld"] = lambda histories, _: score(histories, last_times(histories))
    return found


def parse_flags() -> tuple[argparse.Namespace, ratings.Histories]:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "ratings", nargs="?", type=Path, help="u.data, ratings.dat, ratings.csv or a .inter file"
    )
    parser.add_argument("--encoding", default=ratings.ENCODING, help="of the ratings, if it is not UTF-8")
    parser.add_argument("--epochs", type=training.whole_number(1), default=40)
    parser.add_argument("--paper", action="store_true", help="use the HSTU paper's layer, bias and loss")
    parser.add_argument("--no-bias", action="store_true", help="with --paper, leave the relative bias out")
    parser.add_argument(
        "--negatives",
        type=training.whole_number(0, 2**16),
        help=f"for each token, or 0 for the full softmax; default: {PAPER_NEGATIVES} with --paper, else 0",
    )
    parser.add_argument("--ranker", action="store_true", help="train the ranker, not the retrieval model")
    parser.add_argument("--compile", action="store_true", help="train under torch.compile")
    parser.add_argument("--export", type=Path, metavar="FILE.pt2", help="write an AOTInductor package")
    args = training.parse_flags(parser)
    if args.no_bias and not args.paper:
        parser.error("--no-bias needs --paper: the default model has no relative bias")
    if args.ranker and (args.paper or args.negatives is not None):
        parser.error("--ranker cannot be combined with --paper or --negatives, which set the retrieval model")
    if args.negatives is None:
        args.negatives = PAPER_NEGATIVES if args.paper else 0
    if args.export:
        if args.export.suffix != ".pt2" or not args.export.parent.is_dir():
            parser.error(f"--export must be a .pt2 file in a folder that exists, got {args.export}")
        if args.export.exists():
            parser.error(f"--export would overwrite {args.export}")
        if args.plain or args.fsdp:
            parser.error("--export cannot be combined with --plain or --fsdp")
    try:
        return args, ratings.read(args.ratings, args.encoding) if args.ratings else ratings.generate()
    except ratings.RatingsError as error:
        parser.error(str(error))


def prepared(model: nn.Module, args: argparse.Namespace, world: training.World) -> Any:
    """The model to train: on its device, wrapped for the ranks, and compiled if asked."""
    wrapped = world.wrap(model, args.fsdp)
    world.seed_masks(args.seed)
    return torch.compile(wrapped, dynamic=True) if args.compile else wrapped


def run_retrieval(args: argparse.Namespace, data: ratings.Histories, world: training.World) -> None:
    config = Config(
        len(data.item_ids),
        plain=args.plain,
        paper=args.paper,
        relative_bias=args.paper and not args.no_bias,
        negatives=args.negatives,
    )
    model = Recommender(config)
    fit.train(prepared(model, args, world), data.users, config.max_length, args.epochs, world, args.seed)
    compared = scorers(model, data.users, world.device)
    width = max(map(len, compared))
    for name, score in compared.items():
        hit_rate, ndcg = fit.evaluate(score, data.users)
        world.report(f"{name:{width}}  HR@10 {hit_rate:.4f}  NDCG@10 {ndcg:.4f}")
    if args.fsdp or world.rank > 0:  # sharded weights are whole only inside forward
        return
    serve(model, data)
    if args.export:
        from .export import export

        export(model, args.export)
        print(f"wrote {args.export}")


def run_ranker(args: argparse.Namespace, data: ratings.Histories, world: training.World) -> None:
    items = len(data.item_ids)
    model = Ranker(RankerConfig(items, plain=args.plain))
    rank.train(prepared(model, args, world), data.users, items, args.epochs, world, args.seed)
    counts = fit.popularity(data.users, items)([[]], [0])[0].to(world.device)
    compared = {"popularity": lambda *slates: counts[Slates(*slates).candidates], "ranker": model}
    for name, score in compared.items():
        world.report(f"{name:10}  AUC {rank.evaluate(score, data.users, items, world.device):.4f}")
    if args.export and world.rank == 0:
        from .export import export_ranker

        export_ranker(model, args.export)
        print(f"wrote {args.export}")


def main() -> None:
    args, data = parse_flags()
    with training.join(args.device) as world:
        count = sum(map(len, data.users))
        world.report(f"{data.source}: {len(data.users)} users, {len(data.item_ids)} items, {count} ratings")
        torch.manual_seed(args.seed)
        (run_ranker if args.ranker else run_retrieval)(args, data, world)


if __name__ == "__main__":
    main()
