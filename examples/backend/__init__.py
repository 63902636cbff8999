"""A backend for `torch.compile`, which puts the fused ops into the captured graph and then runs Inductor.

`norms` finds the norms. `residual`, `rotary`, `mlp` and `spatial` guess what is around them, `match` checks
each guess, `gains` says whether it pays, and `rewrite` applies it.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch._inductor.config
from torch.fx import GraphModule

from .rewrite import rewrite

__all__ = ["normops"]


def normops(
    graph: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The mode and the options are Inductor's, apart from `normops.everywhere`."""
    settings = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    everywhere = settings.pop("normops.everywhere", False)
    if settings.get("emulate_precision_casts", torch._inductor.config.emulate_precision_casts):
        logging.getLogger(__name__).info("left the graph, because emulate_precision_casts is set")
    else:
        rewrite(graph, everywhere)
    settings = torch._inductor.list_mode_options(mode or "default") | settings
    return torch._inductor.compile(graph, inputs, settings)
