"""Small models of the recommender example."""

import pytest
import torch

from examples.recommender.model import Config, Recommender
from examples.recommender.ranker import Ranker, RankerConfig

MODELS = {
    "default": {},
    "paper": dict(paper=True, relative_bias=True),
    "paper without bias": dict(paper=True),
    "sampled": dict(paper=True, relative_bias=True, negatives=16),
}
EACH_MODEL = pytest.mark.parametrize("kind", MODELS)


def small(device, kind="default", **options):
    torch.manual_seed(0)
    return Recommender(Config(200, max_length=40, dropout=0.0, **MODELS[kind], **options)).to(device)


def small_ranker(device, **options):
    torch.manual_seed(0)
    return Ranker(RankerConfig(200, item_width=32, max_length=80, dropout=0.0, **options)).to(device)
