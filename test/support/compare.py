"""Running a sample, and judging its results against the oracle."""

from types import FunctionType

import oracle
import torch

FLOAT32_EPS = torch.finfo(torch.float32).eps
FROZEN = ("rowscale", "cos", "sin")  # as in most models. test_rare_gradients.py trains them.


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def compile_backend(device):
    """Inductor writes other code for a GPU. For the CPU, its C++ is slow to compile."""
    return "inductor" if device == "cuda" else "aot_eager"


def resolve(arguments):
    return {
        name: value(arguments) if isinstance(value, FunctionType) else value
        for name, value in arguments.items()
    }


def call(function, arguments):
    """The results as a tuple."""
    results = function(**resolve(arguments))
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def map_floats(function, arguments):
    return {name: function(value) if is_float(value) else value for name, value in arguments.items()}


def differentiable_names(arguments):
    return [name for name, value in arguments.items() if is_float(value) and name not in FROZEN]


def trained(arguments, requires_grad=True):
    """With leaves for all that can have a gradient."""
    names = differentiable_names(arguments)
    return arguments | {name: arguments[name].requires_grad_(requires_grad) for name in names}


def cotangent(result, index=0):
    """Exact in every dtype, so that all precisions pull back the same values."""
    values = torch.randn(result.shape, generator=torch.Generator().manual_seed(index + 1))
    return ((values * 16).round() / 16).to(result.device, result.dtype)


class Wrapped(torch.nn.Module):
    """A sample's op as a module of its tensors, with all else fixed."""

    def __init__(self, op, arguments):
        super().__init__()
        self.op = op
        self.fixed = {name: value for name, value in arguments.items() if not torch.is_tensor(value)}
        self.names = [name for name in arguments if name not in self.fixed]

    def inputs(self, arguments):
        return tuple(arguments[name] for name in self.names)

    def forward(self, *tensors):
        return call(self.op, self.fixed | dict(zip(self.names, tensors, strict=True)))

    def through(self, transformed):
        """What was made from this module, called like the op."""
        return lambda **arguments: transformed(*self.inputs(arguments))


def comparable(result):
    """PyTorch has little arithmetic for float8, whose values float32 holds exactly."""
    return result.float() if is_float(result) and result.element_size() == 1 else result


def results_and_grads(function, arguments, differentiable=True, cotangent=cotangent):
    """By name. `cotangent` gives a result's incoming gradient, or None to leave it out of the loss."""
    names = differentiable_names(arguments) if differentiable else []
    arguments = arguments | {name: arguments[name].detach().requires_grad_() for name in names}
    results = call(function, arguments)
    found = {
        f"result {i}": None if result is None else comparable(result.detach())
        for i, result in enumerate(results)
    }
    if differentiable:
        pairs = [(result, cotangent(result, i)) for i, result in enumerate(results) if is_float(result)]
        outputs, cotangents = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
        grads = torch.autograd.grad(
            outputs, [arguments[name] for name in names], cotangents, allow_unused=True
        )
        for name, grad in zip(names, grads, strict=True):
            found[f"d{name}"] = torch.zeros_like(arguments[name]) if grad is None else grad
    return found


def run(sample, arguments, function=None, **options):
    return results_and_grads(function or sample.op, arguments, sample.differentiable, **options)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def _oracle_in(dtype, sample, arguments, **options):
    """With every input and result in that dtype."""
    arguments = {name: v for name, v in arguments.items() if name not in ("out_dtype", "residual_in_fp32")}
    return run(sample, map_floats(lambda tensor: tensor.to(dtype), arguments), sample.oracle, **options)


def _assert_quantized(sample, arguments, got):
    """Each step after y keeps its order, so y's least and greatest possible values bound each result."""
    arguments, x = dict(arguments), arguments["x"]
    group_size, power_of_two = arguments.pop("group_size", -1), arguments.pop("power_of_two", False)
    (single, _), (exact, total) = [
        oracle.before_float8("rms" in sample.name, dtype, **arguments)
        for dtype in (torch.float32, torch.float64)
    ]
    q, scale, got_total = got.values()
    assert q.dtype == torch.float32, f"result 0: has the dtype {q.dtype}"  # as `comparable` leaves it
    assert (q.shape, scale.shape) == (x.shape, oracle.in_groups(x, group_size).shape[:2])
    assert_same(got_total, total)
    arithmetic = 2 * (single - exact).abs().max() + 64 * FLOAT32_EPS * exact.abs().max() if x.numel() else 0
    low, high = [
        oracle.in_groups(y.to(x.dtype), group_size) for y in (exact - arithmetic, exact + arithmetic)
    ]
    magnitudes = torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
    least, most = [oracle.float8_scale(bound.amax(2), power_of_two) for bound in magnitudes]
    assert_same(scale.clamp(least, most), scale)
    least, most = [(y / scale[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn) for y in (low, high)]
    assert_same(q.clamp(least.float().view(q.shape), most.float().view(q.shape)), q)


def assert_accurate(sample, arguments, got=None, scale=0.0, **options):
    """Against the float64 oracle, each result and gradient must have its dtype, and meet two bounds.

    The largest error is at most twice eager PyTorch's, plus one rounding of the largest value to the
    narrowest input's dtype, plus 8 ulp of the float32 arithmetic before it.

    Each element's error is at most its own rounding to the result's dtype, plus the arithmetic's error. That
    is twice eager PyTorch's in float32 and 64 ulp of the largest value. Where the formula rounds inside, it
    is twice eager PyTorch's in the inputs' dtypes and one rounding of a typical value.

    `scale` stands in for the largest value where terms of that size cancel.
    """
    got = run(sample, arguments, **options) if got is None else got
    if sample.quantizes:
        return _assert_quantized(sample, arguments, got)
    eager = run(sample, arguments, sample.oracle, **options)
    single, exact = [
        _oracle_in(dtype, sample, arguments, **options) for dtype in (torch.float32, torch.float64)
    ]
    input_eps = max(torch.finfo(value.dtype).eps for value in arguments.values() if is_float(value))
    assert got.keys() == exact.keys()
    for name, want in exact.items():
        assert (got[name] is None) == (want is None), name
        if want is None:
            continue
        assert got[name].shape == want.shape, name
        assert got[name].dtype == eager[name].dtype, f"{name}: has the dtype {got[name].dtype}"
        if not is_float(want):
            assert_same(got[name], want)
        elif want.numel():
            errors, largest = (got[name] - want).abs(), max(want.abs().max(), scale)
            eager_error, single_error = [(found[name] - want).abs().max() for found in (eager, single)]
            assert errors.max() <= 2 * eager_error + (input_eps + 8 * FLOAT32_EPS) * largest, (
                f"{name}: off by {errors.max():.2e}, eager by {eager_error:.2e}"
            )
            arithmetic = 2 * single_error + 64 * FLOAT32_EPS * largest
            if sample.rounds_inside(name, arguments):
                arithmetic += 2 * eager_error + input_eps * max(want.square().mean().sqrt(), scale)
            own = torch.finfo(got[name].dtype)
            excess = errors / (own.eps / 2 * want.abs().clamp(min=own.tiny) + arithmetic)
            assert excess.max() <= 1, f"{name}: an element is off by {excess.max():.2f} times its bound"


def ones(result, _):
    return torch.ones_like(result)
