"""FX trace, then `torch.export`, then AOTInductor: a package that runs without `torchnorm_ops`."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package

from .model import Recommender, pack


class NextItemScores(nn.Module):
    def __init__(self, model: Recommender) -> None:
        super().__init__()
        self.model = model

    def forward(self, items: Tensor, offsets: Tensor) -> Tensor:
        return self.model(items, offsets, last_only=True)


def export(model: Recommender, path: Path) -> None:
    """The package takes `pack`'s items and offsets, of any size, and returns [histories, items] scores."""
    traced = torch.fx.symbolic_trace(NextItemScores(model).eval())
    example = pack([[0] * 5, [0] * 9, [0] * 3], model.items.weight.device)
    dynamic = {0: torch.export.Dim.DYNAMIC}
    with torch.no_grad():
        program = torch.export.export(traced, example, dynamic_shapes=(dynamic, dynamic))
        metadata = {"aot_inductor.metadata": {"items": str(model.config.items)}}  # lets a server check input
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=metadata)
