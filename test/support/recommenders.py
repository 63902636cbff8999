"""Small models of the recommender example."""

import pytest
import torch

from examples.recommender.model import Config, Recommender

MODELS = {
    "default": {},
    "paper": dict(paper=True, relative_bias=True),
    "paper without bias": dict(paper=True),
}
EACH_MODEL = pytest.mark.parametrize("kind", MODELS)


def small(device, kind="default", **options):
    torch.manual_seed(0)
    return Recommender(Config(200, max_length=40, dropout=0.0, **MODELS[kind], **options)).to(device)
