"""A process that keeps some contenders' compiled code. So all compile at once, and none compiles twice."""

import gc
from typing import Any

import torch
import torch._dynamo.config
import torch._inductor.config
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from .. import measure
from . import blocks, models
from .contenders import prepare

CASES = {case.name: case for case in (*models.CASES, *blocks.CASES)}
_loaded: dict[str, measure.Work] = {}


def start(lock: Any) -> None:
    gc.freeze()  # or each collection would walk all of PyTorch
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.recompile_limit = 256
    choose: Any = CachingAutotuner.benchmark_all_configs

    def choose_in_turn(*args: Any, **kwargs: Any) -> Any:
        with lock:  # or Inductor would time its kernels while another process times its own
            return choose(*args, **kwargs)

    CachingAutotuner.benchmark_all_configs = choose_in_turn  # type: ignore[method-assign]


def compile_ahead(case: str, contender: str) -> None:
    prepare(CASES[case], contender, shallow=True)()
    unload()


def load(case: str, contender: str) -> tuple[Tensor, float]:
    """Some of the result's values, and the peak memory."""
    work = _loaded[contender] = prepare(CASES[case], contender)
    found = work().flatten()[-65536:].float().cpu(), measure.peak_megabytes(work)
    torch.cuda.empty_cache()
    return found


def time(case: str, contender: str) -> float:
    found = CASES[case].clock(_loaded[contender])
    torch.cuda.empty_cache()
    return found


def unload() -> None:
    _loaded.clear()
    gc.collect()
    torch.cuda.empty_cache()
