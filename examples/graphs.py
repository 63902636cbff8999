"""Replays a whole training step, optimizer included, as CUDA graphs over a few padded sizes."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

Result = TypeVar("Result")
Inputs = dict[str, Tensor]
Layout = tuple[tuple[str, tuple[int, ...], torch.dtype], ...]  # each padded input's name, shape and dtype

PATIENCE = 10  # steps in a row that may each invalidate the graphs, before a warning


@dataclass(frozen=True)
class Padding:
    """Extends an input's first dimension to one of `sizes`, with a `value` that the step must ignore."""

    sizes: Sequence[int]
    value: float = 0

    def __post_init__(self) -> None:
        if not self.sizes or not all(isinstance(size, int) and size > 0 for size in self.sizes):
            raise ValueError(f"sizes must be one or more positive integers, got {self.sizes}")


def padded_sizes(smallest: float, largest: float, growth: float = 1.1) -> list[int]:
    """Multiples of 128 that cover the range. Each is about `growth` times the one before."""
    if not (0 < smallest <= largest < math.inf and growth > 1):
        raise ValueError(f"expected 0 < smallest <= largest and growth > 1, got {smallest, largest, growth}")
    count = math.ceil(math.log(largest / smallest, growth))
    return sorted({128 * math.ceil(min(smallest * growth**n, largest) / 128) for n in range(count + 1)})


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Inputs
    result: Any


class GraphedStep(Generic[Result]):
    """Wraps `step(**tensors)`, which runs forward, backward and each optimizer. A call trains exactly once.

    The first batch of each padded size runs eagerly, and is that size's warm-up. The second is captured, and
    then replayed. On the CPU, every batch is padded and runs eagerly.
    """

    def __init__(
        self,
        step: Callable[..., Result],
        model: nn.Module,
        optimizers: Optimizer | Sequence[Optimizer],
        padding: Mapping[str, Padding],
        max_graphs: int = 32,
    ) -> None:
        for name, given in padding.items():
            if not isinstance(given, Padding):
                raise TypeError(f"the padding of {name} must be a Padding, got {given}")
        self._step, self._model, self._padding, self._max_graphs = step, model, padding, max_graphs
        self._optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        self._device = next(model.parameters()).device
        self._stream = _side_stream(self._device)
        if self._stream is not None and dist.is_available() and dist.is_initialized():
            raise ValueError("GraphedStep serves a single process, but torch.distributed is initialized")
        self._warmed_up: set[Layout] = set()
        self._graphs: dict[Layout, _Graph] = {}
        self._frozen: dict[tuple[Any, ...], Any] = {}
        self._invalidations = 0

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def __call__(self, /, **inputs: Tensor) -> Result:
        self._check_inputs(inputs)
        if self._stream is not None:
            self._drop_stale_graphs()
        layout = self._layout(inputs)
        if layout is None:
            return self._run_eagerly(inputs)
        if layout not in self._graphs:
            padded = self._fill({name: inputs[name].new_empty(shape) for name, shape, _ in layout}, inputs)
            if layout not in self._warmed_up:
                result = self._run_eagerly(padded)
                if self._stream is not None:
                    self._warmed_up.add(layout)
                return result
            self._graphs[layout] = self._capture(padded)
        graph, padded, result = self._graphs[layout]
        self._fill(padded, inputs)
        graph.replay()
        return _copied(result)  # the next replay of any graph may overwrite it

    def _check_inputs(self, inputs: Inputs) -> None:
        for name, tensor in inputs.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, or a graph would freeze it, got {type(tensor)}")
            if tensor.device != self._device:
                raise ValueError(f"{name} must be on the model's device, {self._device}, got {tensor.device}")
            if tensor.requires_grad:
                raise ValueError(f"{name} must not require a gradient: the step gets a copy of it")
        for name in self._padding:
            if name not in inputs or inputs[name].dim() == 0:
                raise ValueError(f"padding names {name}, which must be an input with at least one dimension")

    def _layout(self, inputs: Inputs) -> Layout | None:
        """None for a batch that gets no graph."""
        # The first graph takes the largest sizes: smaller graphs can reuse its memory, but not vice versa.
        choose = max if self._stream is not None and not self._graphs else min
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        for name, padding in self._padding.items():
            rows, *others = shapes[name]
            if rows > max(padding.sizes):
                return None
            shapes[name] = (choose(size for size in padding.sizes if size >= rows), *others)
        layout = tuple((name, shapes[name], inputs[name].dtype) for name in sorted(inputs))
        if layout not in self._warmed_up and len(self._warmed_up) >= self._max_graphs:
            message = (
                f"the padded inputs have over max_graphs={self._max_graphs} shapes: new ones run eagerly"
            )
            warnings.warn(message, stacklevel=3)
            return None
        return layout

    def _fill(self, padded: Inputs, inputs: Inputs) -> Inputs:
        for name, tensor in inputs.items():
            if name in self._padding:
                padded[name][: len(tensor)].copy_(tensor)
                padded[name][len(tensor) :].fill_(self._padding[name].value)
            else:
                padded[name].copy_(tensor)
        return padded

    def _run(self, inputs: Inputs) -> Result:
        """Calls the step, and refuses what a replay could not repeat."""
        stepped, versions = set(), self._hyperparameter_versions()
        input_versions = {name: tensor._version for name, tensor in inputs.items()}
        self._clear_gradients_and_casts()
        with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(optimizer)):
            result = _copied(self._step(**inputs))
        self._clear_gradients_and_casts()
        if stepped != set(self._optimizers):
            raise RuntimeError(
                "every call of the step must step all the optimizers given to GraphedStep, and no other. "
                "To accumulate gradients, loop over the micro-batches inside the step"
            )
        if written := [name for name, tensor in inputs.items() if tensor._version != input_versions[name]]:
            raise RuntimeError(f"the step must not write to {written[0]}: a replay would write to a copy")
        if versions != self._hyperparameter_versions():
            raise RuntimeError("a graph would freeze the schedule: call the scheduler outside the step")
        return result

    def _clear_gradients_and_casts(self) -> None:
        """A graph would keep reading those from before it, and would overwrite those that it leaves."""
        self._model.zero_grad()
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        torch.clear_autocast_cache()

    def _hyperparameter_versions(self) -> list[int]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [value._version for group in groups for value in group.values() if isinstance(value, Tensor)]

    def _run_eagerly(self, inputs: Inputs) -> Result:
        if self._stream is None:
            return self._run(inputs)
        with _switched_to(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            return self._run(inputs)

    def _capture(self, padded: Inputs) -> _Graph:
        """A capture launches no kernel, so it trains on nothing."""
        frozen, self._frozen = self._frozen, {}  # after a failure, which may harm the pool, all starts again
        graph = torch.cuda.CUDAGraph()
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        # "thread_local" lets a data loader's thread pin memory meanwhile.
        capture = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        try:
            with _switched_to(self._stream), capture:
                result = self._run(padded)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(
                "the step ran eagerly, but cannot be captured. The usual cause is a copy to or from "
                f"the host, as in .item(), a boolean index or torch.tensor(). The error was: {error}"
            ) from error
        if changed := _differences(frozen, self._host_state()):
            raise RuntimeError(f"the step changed {changed}, which a replay would not repeat")
        self._frozen = frozen
        return _Graph(graph, padded, result)

    def _drop_stale_graphs(self) -> None:
        """This also delays the first capture until a step has run without creating optimizer state."""
        state = self._host_state()
        if state == self._frozen:
            self._invalidations = 0
            return
        for optimizer in self._optimizers:
            _check_capturable(optimizer, self._device)
        self._invalidations += 1
        if self._invalidations == PATIENCE:
            changed = _differences(self._frozen, state)
            warnings.warn(f"every step runs eagerly, because each changes {changed}", stacklevel=3)
        self._frozen, self._graphs, self._warmed_up = state, {}, set()

    def _host_state(self) -> dict[tuple[Any, ...], Any]:
        """What a graph freezes of the model, the optimizers and PyTorch's modes."""
        kind = self._device.type
        modes = dict(
            grad=torch.is_grad_enabled(),
            autocast=torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind)),
        )
        owners: list[tuple[str, Mapping[Any, Any]]] = [("mode", modes)]
        for name, module in self._model.named_modules(prefix="model", remove_duplicate=False):
            owners += [(name, values) for values in (vars(module), module._parameters, module._buffers)]
            owners.append((name, {"__class__": type(module)}))
        for number, optimizer in enumerate(self._optimizers):
            for index, group in enumerate(optimizer.param_groups):
                owners.append((f"optimizers[{number}].param_groups[{index}]", group))
            owners += [
                (f"optimizers[{number}].state[{i}]", s) for i, s in enumerate(optimizer.state.values())
            ]
        return {
            (owner, key): _as_frozen(value, self._device)
            for owner, values in owners
            for key, value in values.items()
            if not isinstance(value, (dict, set))
        }


def _as_frozen(value: Any, device: torch.device) -> Any:
    """A graph keeps the address of a tensor on its device, and the value of anything else."""
    if isinstance(value, Tensor):
        contents = None if value.device == device else value._version
        return value.data_ptr(), value.shape, value.dtype, value.requires_grad, contents
    if isinstance(value, (tuple, list)):
        return [_as_frozen(entry, device) for entry in value]
    # Keeping an object stops another from taking its id.
    return value if isinstance(value, (numbers.Number, str)) else (id(value), value)


def _differences(old: dict[tuple[Any, ...], Any], new: dict[tuple[Any, ...], Any]) -> str:
    """The first few, by name."""
    changed = [key for key in old | new if [old.get(key)] != [new.get(key)]]  # in lists, a NaN equals itself
    return ", ".join(f"{owner}.{key}" for owner, key in changed[:3])


def _check_capturable(optimizer: Optimizer, device: torch.device) -> None:
    for group in optimizer.param_groups:
        if not group.get("capturable", True):
            raise ValueError(f"create {type(optimizer).__name__} with capturable=True")
        is_scheduled = "initial_lr" in group
        if is_scheduled and not (isinstance(group["lr"], Tensor) and group["lr"].device == device):
            raise ValueError(
                "a graph would freeze the scheduler's learning rate: "
                f"create the optimizer with lr=torch.tensor(..., device='{device}')"
            )


def _copied(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.detach().clone()
    if type(result) in (tuple, list):
        return type(result)(map(_copied, result))
    if type(result) is dict:
        return {name: _copied(value) for name, value in result.items()}
    if result is not None:
        raise TypeError(
            f"the step must return tensors, alone or in a tuple, list or dict, got {type(result)}"
        )
    return None


def _side_stream(device: torch.device) -> Any:
    """Where warm-up and capture run, or None on a device without CUDA graphs."""
    return torch.cuda.Stream(device) if device.type == "cuda" else None


@contextlib.contextmanager
def _switched_to(stream: torch.cuda.Stream) -> Iterator[None]:
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)
