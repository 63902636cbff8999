import pytest
import torch

from torchnorm_ops.kernels.attention.work import tiling

# Every (block, step) that the tilings have on some GPU.
TILES = [(16, 16), (32, 16), (32, 32), (64, 16), (64, 32), (128, 32), (128, 64)]
if not torch.cuda.is_available():  # uncompiled, only the ratio of the two sets them apart
    TILES = [(block, step) for block, step in TILES if step == 16]


@pytest.fixture(params=TILES, ids=str)
def tile(request, monkeypatch):
    block, step = request.param
    chosen = tiling.Tiling(block, step, 8 if block == 128 else 4, 3)
    monkeypatch.setattr(tiling, "forward", lambda *_: chosen)
    monkeypatch.setattr(tiling, "backward", lambda *_: chosen)
    return request.param
