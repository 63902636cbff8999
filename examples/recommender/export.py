"""`torch.export`, then AOTInductor: a package that runs without `torchnorm_ops`."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package

from .batch import last_times, pack
from .model import Recommender
from .ranker import Ranker
from .ratings import Rating
from .slates import pack_slates


class NextItemScores(nn.Module):
    def __init__(self, model: Recommender) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        items: Tensor,
        offsets: Tensor,
        key_times: Tensor | None = None,
        query_times: Tensor | None = None,
    ) -> Tensor:
        return self.model(items, offsets, key_times, query_times, last_only=True)


def export(model: Recommender, path: Path) -> None:
    """The package takes a `Batch` of any size, and returns [histories, items] scores.

    Without the relative bias, it takes only the items and the offsets.
    """
    traced = torch.fx.symbolic_trace(NextItemScores(model).eval())
    histories = [[Rating(0, 0)] * length for length in (5, 9, 3)]
    batch = pack(histories, last_times(histories), model.items.weight.device)
    example = tuple(batch) if model.config.relative_bias else (batch.items, batch.offsets)
    metadata = {"items": str(model.config.items)}  # lets a server check input
    if model.config.relative_bias:
        metadata["times"] = "1"
    _package(traced, example, path, metadata)


def export_ranker(model: Ranker, path: Path) -> None:
    """The package takes the tensors of `Slates` of any size, and returns a logit for each candidate."""
    histories = [[Rating(0, 0)] * length for length in (5, 9, 3)]
    slates = pack_slates(histories, [[0] * 4, [0], [0] * 6], last_times(histories), model.items.weight.device)
    _package(model.eval(), tuple(slates), path, {})


def _package(module: nn.Module, example: tuple[Tensor, ...], path: Path, metadata: dict[str, str]) -> None:
    # The server has the package check its inputs, which would refuse a single token: export assumes two.
    configs = {"aot_inductor.metadata": metadata, "aot_inductor.check_lowerbound": False}
    with torch.no_grad():
        dynamic = torch.export.ShapesCollection()
        for tensor in example:
            dynamic[tensor] = {0: torch.export.Dim.DYNAMIC}
        program = torch.export.export(module, example, dynamic_shapes=dynamic)
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=configs)
