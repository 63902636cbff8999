"""Every private PyTorch API that the package uses, so that a new release breaks one file only.

The compiler's modules are imported where they are needed: loading them takes seconds.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor
from torch._functorch.pyfunctorch import FunctionalizeInterpreter
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
    FunctionalTensorMode,
    FunctorchFunctionalizeAPI,
)
from torch.autograd import forward_ad
from torch.nested._internal import nested_tensor
from torch.nested._internal import ops as jagged_ops
from torch.utils.checkpoint import CheckpointPolicy


def _shortcut(path: str, public: Callable[..., Any]) -> Callable[..., Any]:
    """That function of `torch._C`, which only saves host time, or the public one if this build lacks it."""
    try:
        return attrgetter(path)(torch._C)
    except AttributeError:
        return public


any_requires_grad = _shortcut(
    "_any_requires_grad", lambda *tensors: any(t is not None and t.requires_grad for t in tensors)
)
assert_in_graph = torch.ops.aten._assert_scalar.default
assert_on_device = torch._assert_async
below_autograd = torch._C._AutoDispatchBelowAutograd
check = torch._check
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
is_symbolic: Callable[[Tensor], bool] = attrgetter("_has_symbolic_sizes_strides")
transforms_active = torch._C._are_functorch_transforms_active
# A view that autograd takes for a new tensor, so that users may write to it in place.
unsafe_view = torch.ops.aten._unsafe_view.default
# Takes a tensor, a shape, strides and a further offset. Only for a tensor that `is_untracked`.
# It saves 1 to 2 µs a view, of which an HSTU layer takes about 20.
quick_view = _shortcut(
    "_dynamo.guards._reinterpret_tensor",
    lambda tensor, shape, strides, offset: tensor.as_strided(
        shape, strides, tensor.storage_offset() + offset
    ),
)
without_autocast = torch._C._DisableAutocast
current_cuda_device = _shortcut("_cuda_getDevice", torch.cuda.current_device)
current_cuda_stream = _shortcut(
    "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
FUNCTIONALIZATION = FunctionalTensorMode
TRACER_KEY = torch._C._dispatch_key_parse("Tracer")  # torch.jit.trace
# torch.func, and the older vmap behind `is_grads_batched`.
TRANSFORM_KEYS = ("FuncTorchDynamicLayerFrontMode", "Batched")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# A zero or freed tensor's address is only its offset, so a higher one saves asking.
ABOVE_ANY_OFFSET = 2**44

_empty_strided_cuda = _shortcut(
    "_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_watched() -> bool:
    """Whether a mode or a transform has to see each op."""
    return _dispatch_modes() > 0 or transforms_active()


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that handles ops itself."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage has been resized to nothing, as FSDP does to a parameter between uses."""
    if transforms_active():
        tensor = under_transforms(tensor)
    if type(tensor) not in PLAIN_TYPES and is_wrapper(tensor):
        return False
    try:
        if tensor.data_ptr() > ABOVE_ANY_OFFSET:
            return False
    except RuntimeError:  # it has no storage at all
        return False
    return tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0 and not tensor.is_meta


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor. The dispatcher has to make a lazily negated or zero one real.

    Raises a RuntimeError if it has no storage, like a gradient under `is_grads_batched`.
    """
    if (type(tensor) not in PLAIN_TYPES and is_wrapper(tensor)) or tensor.is_neg():
        return False
    address = tensor.data_ptr()
    is_in_memory = address > ABOVE_ANY_OFFSET or address > 16 * tensor.storage_offset()
    return is_in_memory or not (tensor._is_zerotensor() or is_freed(tensor))


def is_plain_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether these are ordinary tensors, and nothing is watching."""
    try:
        return not is_watched() and all(is_plain(t) for t in tensors if t is not None)
    except RuntimeError:
        return False


def empty_on_current_gpu(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty` for a shape of one or more dimensions, in half the time: it skips the dispatcher."""
    shape = tuple(shape)
    if len(shape) == 2:
        return _empty_strided_cuda(shape, (shape[1], 1), dtype)
    strides: tuple[int, ...] = (1,)
    for size in shape[:0:-1]:
        strides = (strides[0] * (size or 1), *strides)
    return _empty_strided_cuda(shape, strides, dtype)


def is_tracing() -> bool:
    """Whether ops are being recorded in a graph. torch 2.11's `is_compiling` misses the autograd trace."""
    return (
        _dispatch_modes() > 0
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def under_transforms(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_traced(tensor: Tensor) -> bool:
    """Whether a compiler made this tensor, which then has no values, or is taking it for a constant."""
    return isinstance(under_transforms(tensor), (FakeTensor, FunctionalTensor)) or (
        _dispatch_modes() > 0
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None
    )


def is_functionalized(tensor: Tensor) -> bool:
    """Whether a compiler is turning the writes to this tensor into copies, which it hopes to undo later."""
    return type(tensor) is FunctionalTensor


def is_vmapped(tensor: Tensor) -> bool:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        if torch._C._functorch.is_batchedtensor(tensor):
            return True
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return False


def base_of(view: Tensor) -> Tensor | None:
    """What a traced tensor is a view of. Autograd does not note that in inference mode."""
    return getattr(view, "_inference_mode_base", None) if view._base is None else view._base


def _current_value(tensor: Tensor) -> Tensor:
    """After a write, a functionalized tensor still reports the strides and the offset of its first value."""
    if isinstance(tensor, FunctionalTensor):
        torch._sync(tensor.elem)
        return torch._from_functional_tensor(tensor.elem)
    if torch._C._functorch.is_functionaltensor(tensor):
        torch._sync(tensor)
        return _current_value(torch._C._functorch.get_unwrapped(tensor))
    return tensor


def place_in_base(view: Tensor, base: Tensor) -> tuple[Sequence[int], int, Sequence[int]]:
    """A traced view's strides, its offset from the start of its base, and the base's strides."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    view, base, mode = _current_value(view), _current_value(base), get_proxy_mode()
    # Inductor gets a tensor's own offset wrong. That cancels here, so the graph computes the rest from sizes.
    with disable_proxy_modes_tracing():
        offset: Any = view.storage_offset() - base.storage_offset()
    if is_constant(offset):
        offset = size_hint(offset)
    elif mode is not None:
        sizes = {size: mode.tracer.sympy_expr_tracker[size].value for size in offset.node.expr.free_symbols}
        offset = sympy_interp(PythonReferenceAnalysis, sizes, offset.node.expr)
    return view.stride(), offset, base.stride()


def _locals_of_callers(function: str, name: str) -> list[Any]:
    """That variable, in each call of that function on the stack. The compiler has no other way to tell."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == function]
    return [frame.f_locals[name] for frame in frames if name in frame.f_locals]


def merges_inputs(base: Tensor) -> bool:
    """Whether the compiler has put this tensor in place of overlapping inputs, which are views of it."""
    views = [view for inputs in _locals_of_callers("wrapped_flat_fn", "unpacked_args") for view in inputs]
    return any(isinstance(view, Tensor) and base_of(view) is base for view in views)


def functionalizer() -> Any:
    """What wraps and unwraps tensors for `torch.func.functionalize`, if that is the innermost transform."""
    innermost = torch._C._functorch.peek_interpreter_stack()
    if innermost is None or innermost.key() != torch._C._functorch.TransformType.Functionalize:
        return None
    return FunctorchFunctionalizeAPI(FunctionalizeInterpreter(innermost))


def size_hint(size: int) -> int:
    """A size's value in the example being traced, or 0, without tying the graph to it."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def is_constant(size: int) -> bool:
    """Also true of a symbol that has been found to have one value."""
    return not isinstance(size, torch.SymInt) or size.node.expr.is_number


def surely(condition: bool) -> bool:
    """Whether this holds on every call that will run the code. False if it depends on data.

    A compiled graph can guard on it. An AOTInductor package checks no guards, and so needs a proof.
    """
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    return (statically_known_true if building_aot_package() else guard_or_false)(condition)


@contextlib.contextmanager
def fixed_sizes(sizes: Iterable[int]) -> Iterator[None]:
    """The block may take these sizes for constants, and must look at no other symbol.

    An AOTInductor package gets a check of each. There a guard would put the example's value in the symbol's
    place, check included, so the block adds none.
    """
    symbols: list[Any] = [size for size in sizes if isinstance(size, torch.SymInt)]
    if not symbols or not building_aot_package():
        yield
        return
    for size in {str(size): size for size in symbols}.values():
        message = f"a size that is compiled into a kernel must be {size_hint(size)}"
        # PyTorch would solve a plain equation, with the same effect.
        assert_in_graph(abs(size - size_hint(size)) == 0, message)
    with symbols[0].node.shape_env.suppress_guards():
        yield


def fixed_size(size: int) -> int:
    """`int(size)`, which an AOTInductor package checks too."""
    if type(size) is int:
        return size
    with fixed_sizes([size]):
        return int(size)


def has_subclass(types: Iterable[type]) -> bool:
    """Whether a subclass other than the compiler's own has yet to unwrap a traced call."""
    return any(kind not in (Tensor, FakeTensor, FunctionalTensor) for kind in types)


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def only_values_matter(*tensors: Tensor) -> bool:
    """Whether nothing will differentiate, batch or trace what is computed from these."""
    recorded = torch.is_grad_enabled() and any_requires_grad(*tensors)
    return is_plain_eager(tensors) and not recorded and not forward_ad_active()


def is_untracked(tensor: Tensor) -> bool:
    """Whether nothing has to see a view of it being made."""
    # `is_watched` and `forward_ad_active` are written out, since an HSTU layer asks several times.
    if torch.is_grad_enabled() or _dispatch_modes() or transforms_active() or forward_ad._current_level >= 0:
        return False
    return type(tensor) is Tensor and (tensor.is_cuda or tensor.is_cpu) and torch._C._has_storage(tensor)


def name_function(function: type[torch.autograd.Function], name: str) -> None:
    """Set what `grad_fn`, the profiler and anomaly detection call this function and its backward."""
    function.__name__ = function.__qualname__ = name
    function._backward_cls.__name__ = function._backward_cls.__qualname__ = f"{name}Backward"


def saved_by(result: Tensor) -> Sequence[Tensor | None]:
    """By the function that made it. Nothing under saved-tensor hooks, where autograd watches no version."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return () if has_hooks else getattr(result.grad_fn, "saved_tensors", ())


def version_watcher(wrapper: Tensor) -> Callable[[], tuple[int, int]]:
    """What gives a wrapper subclass's version now and as it was, without keeping its memory."""
    with torch._C._DisableTorchDispatch():
        shell, version = wrapper.detach(), wrapper._version
    return lambda: (shell._version, version)


def let_go_of_saved(ctx: Any) -> None:
    """Unless the graph is kept, backward then frees a saved tensor by dropping its own reference."""
    ctx.maybe_clear_saved_tensors()


def not_a_compile_target(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo from starting a graph in this function or below it, at no cost to a call.

    Where Dynamo gives up a user's frame, as for a graph break in a loop, it compiles each Python function
    that runs next. It would go through our call path frame by frame, and into Triton.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preamble, which only serves torch.func. Saves 3.6 µs on 2.11."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def export_keeps_custom_ops() -> bool:
    from torch.export._trace import custom_triton_ops_decomposition_disabled

    return bool(custom_triton_ops_decomposition_disabled())


def building_aot_package() -> bool:
    from torch._inductor.virtualized import V

    return V.aot_compilation is True


def is_packaged(tensor: Tensor) -> bool:
    """Whether it is being traced for an AOTInductor package."""
    return is_traced(tensor) and building_aot_package()


@functools.cache
def nonzero_unless_rehearsed() -> int:
    """A kernel's argument that is 0 only while Inductor runs it on made-up inputs, as for a package."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    marker, make_up = 0x6E6F726D, PythonWrapperCodegen.generate_example_arg_value

    def make_up_or_zero(wrapper: Any, argument: Any, *args: Any, **kwargs: Any) -> Any:
        return "0" if str(argument) == str(marker) else make_up(wrapper, argument, *args, **kwargs)

    PythonWrapperCodegen.generate_example_arg_value = make_up_or_zero  # type: ignore[assignment]
    return marker


def traced_node(tensor: Tensor) -> torch.fx.Node | None:
    """What made this tensor, in the graph that is being recorded."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    tensor = under_transforms(tensor)
    if isinstance(tensor, FunctionalTensor):
        tensor = torch._from_functional_tensor(tensor.elem)
    mode = get_proxy_mode()
    slot = mode and get_proxy_slot(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None


def least_memory_budget(graph: torch.fx.Graph) -> float:
    """That the compiler's partitioner may apply to a graph. Any region's budget serves the whole of it.

    A region may still lie ahead, in the captured graph that is being run to record this one.
    """
    from torch._functorch import config

    running = _locals_of_callers("run", "self")
    graphs = [graph, *(each.graph for each in running if isinstance(each, torch.fx.Interpreter))]
    of_region = getattr(torch.fx.traceback, "_get_memory_budget_annotation", lambda _: None)
    nodes = [node for each in graphs for node in each.nodes]
    budgets = {budget for node in nodes for budget in (of_region(node), node.meta.get("memory_budget"))}
    return min((budget for budget in budgets if budget is not None), default=config.activation_memory_budget)


def never_recompute(node: torch.fx.Node) -> None:
    """Make the compiler's partitioner save this node's value. It ignores that under a budget of 0."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def result_names(overload: Any) -> list[str]:
    return [result.name for result in overload._schema.returns]


def nest_like(jagged: Any, values: Tensor) -> Tensor:
    """A view of `values` with that tensor's structure. The public constructor refuses to be traced."""
    return torch._nested_view_from_jagged(
        values,
        offsets=jagged.offsets(),
        dummy=nested_tensor._nt_view_dummy(),
        lengths=jagged.lengths(),
        ragged_idx=jagged._ragged_idx,
        min_seqlen=jagged._min_seqlen_tensor,
        max_seqlen=jagged._max_seqlen_tensor,
    )


def exempt_from_jagged_overrides(namespace: str) -> None:
    """A jagged tensor takes any function named `rms_norm` for PyTorch's, and rejects its arguments."""
    override = jagged_ops.jagged_torch_function

    @not_a_compile_target
    def unless_ours(func: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(func, "__module__", None) == f"torch._ops.{namespace}":
            raise NotImplementedError  # which means "no override"
        return override(func, *args, **kwargs)

    jagged_ops.jagged_torch_function = unless_ours
