"""What a case is, and the ways to run its model."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from examples.backend import normops
from examples.huggingface import fuse, swap_norms

from .. import measure

Built = tuple[nn.Module, Callable[[], Tensor]]  # a model, and one call of it


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[bool], Built]  # if the argument is true, as few layers as need compiling
    contenders: tuple[str, ...]
    trains: bool
    clock: Callable[[measure.Work], float]
    compiles_each_layer: bool = False
    rounds: int = 3


def prepare(case: Case, contender: str, shallow: bool = False) -> Callable[[], Tensor]:
    """A contender is a list of steps, such as "fuse, compile"."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, call = case.build(shallow)
    model.train(case.trains)
    steps = contender.split(", ")
    patches = (
        _apply_liger(model, "SwiGLU" in contender)
        if contender.startswith("Liger")
        else contextlib.nullcontext
    )
    if "swap_norms" in steps:
        swap_norms(model)
    if "fuse" in steps:
        fuse(model)
    settings: dict[str, Any] = {
        "compile": {},
        "backend": dict(backend=normops),
        "backend everywhere": dict(backend=normops, options={"normops.everywhere": True}),
    }
    if steps[-1] in settings:
        for part in model.get_submodule("layers").children() if case.compiles_each_layer else [model]:
            part.compile(dynamic=False, **settings[steps[-1]])
    cotangents: list[Tensor] = []

    def work() -> Tensor:
        with patches(), torch.set_grad_enabled(case.trains):
            out = call()
            if case.trains:
                cotangents[:] = cotangents or [torch.randn_like(out)]
                torch.autograd.grad(out, list(model.parameters()), cotangents, allow_unused=True)
        return out.detach()

    return work


def _apply_liger(model: Any, with_gate: bool) -> Callable[[], Any]:
    """Liger also patches the model's library, so its patches are returned, to hold during its calls alone."""
    from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

    library = vars(importlib.import_module(type(model).__module__))
    before = dict(library)
    _apply_liger_kernel_to_instance(
        model, swiglu=with_gate, geglu=with_gate, fused_linear_cross_entropy=False
    )
    patches = {name: value for name, value in library.items() if before.get(name) is not value}
    library.update(before)
    return lambda: mock.patch.multiple(type(model).__module__, **patches)
