"""Train an HSTU recommender for next-item prediction, evaluate it, and serve from its cache."""

import argparse
from pathlib import Path

import torch

from .. import training
from . import fit, ratings
from .model import Config, Recommender, pack


@torch.no_grad()
def serve(model: Recommender, histories: fit.Users, device: torch.device) -> tuple[torch.Tensor, float]:
    """Prefill all but two items and add those a step at a time. Returns the scores and their error."""
    cache = model.prefill(*pack([history[:-2] for history in histories], device))
    for index in (-2, -1):
        scores, cache = model.extend(
            torch.tensor([[history[index]] for history in histories], device=device), cache
        )
    full = model(*pack(histories, device), last_only=True)
    torch.testing.assert_close(scores, full, rtol=1e-3, atol=1e-3)
    return scores, float((scores - full).abs().max())


def parse_flags() -> tuple[argparse.Namespace, ratings.Histories]:
    parser = argparse.ArgumentParser(prog="python -m examples.recommender", description=__doc__)
    parser.add_argument(
        "ratings", nargs="?", type=Path, help="u.data, ratings.dat, ratings.csv or a .inter file"
    )
    parser.add_argument("--epochs", type=training.whole_number(1), default=40)
    parser.add_argument("--compile", action="store_true", help="train under torch.compile")
    parser.add_argument("--export", type=Path, metavar="FILE.pt2", help="write an AOTInductor package")
    args = training.parse_flags(parser)
    if args.export:
        if args.export.suffix != ".pt2" or not args.export.parent.is_dir():
            parser.error(f"--export must be a .pt2 file in a folder that exists, got {args.export}")
        if args.export.exists():
            parser.error(f"--export would overwrite {args.export}")
        if args.plain or args.fsdp:
            parser.error("--export cannot be combined with --plain or --fsdp")
    try:
        return args, ratings.read(args.ratings) if args.ratings else ratings.generate()
    except ratings.RatingsError as error:
        parser.error(str(error))


def main() -> None:
    args, data = parse_flags()
    config = Config(items=len(data.item_ids), plain=args.plain)
    with training.join(args.device) as world:
        report = print if world.rank == 0 else lambda *_: None
        count = sum(map(len, data.users))
        report(f"{data.source}: {len(data.users)} users, {config.items} items, {count} ratings")
        torch.manual_seed(args.seed)
        model = Recommender(config)
        wrapped = world.wrap(model, args.fsdp)
        world.seed_masks(args.seed)
        trained = torch.compile(wrapped, dynamic=True) if args.compile else wrapped
        fit.train(trained, data.users, config.max_length, args.epochs, world, args.seed)

        def recent(users: fit.Users) -> fit.Users:
            return [history[-config.max_length :] for history in users]

        scorers = {
            "popularity": fit.popularity(data.users, config.items),
            "plain HSTU" if args.plain else "HSTU": lambda users: model(
                *pack(recent(users), world.device), True
            ),
        }
        for name, score in scorers.items():
            report("{:12}HR@10 {:.4f}  NDCG@10 {:.4f}".format(name, *fit.evaluate(score, data.users)))
        if args.fsdp or world.rank > 0:  # sharded weights are whole only inside forward
            return
        scores, error = serve(model, recent(data.users[:8]), world.device)
        scores[0, data.users[0]] = -torch.inf
        best = [data.item_ids[item] for item in scores[0].argsort(descending=True)[:5].tolist()]
        report(
            f"cached steps equal a full pass within {error:.1e}; next for the first user: {', '.join(best)}"
        )
        if args.export:
            from .export import export

            export(model, args.export)
            report(f"wrote {args.export}")


if __name__ == "__main__":
    main()
