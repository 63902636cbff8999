"""The CUDA path under `torch.compile`, for an absent H100. test_offline.py runs this."""

import contextlib
import operator
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import absent_gpu
import table
import torch
from compare import Wrapped, results_and_grads
from functorch.compile import make_boxed_func
from launches import Launch
from offline import MHA, RMS, ROPE, SAMPLES, compile_and_fit, every_kernel
from rope_inputs import BY_POSITION
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code
from torch._inductor.sizevars import SizeVarAllocator
from triton.runtime.jit import JITFunction

from torchnorm_ops import internals

# AOTInductor turns a kernel's arguments into C++ variables. These are the keywords that Python allows.
CPP_KEYWORDS = """
auto case char const default delete do double export extern float inline int long new operator private public
register short signed static switch template this union unsigned virtual void
"""

SCALED = table.Sample(table.entry("dropout_add_rms_norm"), ("rowscale",))


def inductors_copy(kernel, unspecialized):
    """Inductor compiles this text in a file of its own, where nothing else of ours can be seen."""
    imports = "import triton\nimport triton.language as tl\n"
    decorator = f"@triton.jit(do_not_specialize={unspecialized})\n"
    source = imports + decorator + user_defined_triton_kernel_transitive_closure_source_code(kernel)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "copy.py")).write_text(source, encoding="utf-8")
        return runpy.run_path(path)[kernel.fn.__name__]


def with_sizes_of_one(launch):
    """In a static graph, Inductor compiles in an argument that is 1, despite `do_not_specialize`."""
    ones = {name: 1 for name in launch.kernel.do_not_specialize if launch.arguments[name] is not None}
    return launch._replace(kernel=inductors_copy(launch.kernel, []), arguments=launch.arguments | ones)


def first_version(node):
    """Of a tensor that earlier kernels may have written too."""
    while node.target is operator.getitem:
        launch, name = node.args
        node = launch.kwargs["kwargs"][name]
    return node


def check_graph(graph, _):
    nodes = graph.graph.nodes
    assert not [node for node in nodes if str(node.target).startswith("normops.")], (
        "the compiler sees no kernel"
    )
    written = [
        node.kwargs["kwargs"][name] for node in nodes for name in node.kwargs.get("tensors_to_clone", ())
    ]
    # An input that Inductor takes to be written is copied, or breaks the graph.
    assert {first_version(node).target for node in written} == {torch.ops.aten.empty.memory_format}, written
    return make_boxed_func(graph.forward)


@contextlib.contextmanager
def launches_of_graphs():
    launches = []

    def note(kernel, *args, grid, warmup, **kwargs):
        options = {name: kwargs.pop(name) for name in list(kwargs) if name not in kernel.arg_names}
        launches.append(
            Launch(kernel, (1,), dict(zip(kernel.arg_names, args, strict=False)) | kwargs, options)
        )

    torch.compiler.reset()
    with mock.patch.object(JITFunction, "run", note):
        yield launches


@torch._dynamo.config.patch(error_on_recompile=True)
@torch.fx.experimental._config.patch(use_duck_shape=False)
def traced_launches(sample, width, trains=True, **options):
    """What one graph with dynamic sizes launches, forward and backward."""
    dtype = torch.float16 if sample == MHA else torch.bfloat16  # which adds attention's second attempt

    def with_frozen_tables(**arguments):  # or Inductor would call attention's backward
        tables = {
            name: arguments[name].detach() for name in ("position_bias", "time_bias") if name in arguments
        }
        return sample.op(**arguments | tables)

    module = Wrapped(with_frozen_tables, sample((5,), width, dtype=dtype, **options))
    backend = aot_autograd(fw_compiler=check_graph)
    function = module.through(torch.compile(module, fullgraph=True, dynamic=True, backend=backend))
    with launches_of_graphs() as launches:
        for rows in (37, 18):
            launches.clear()
            results_and_grads(
                function, sample((rows,), width, dtype=dtype, **options), trains and sample.differentiable
            )
    return launches


def launches_with_a_dynamic_stride():
    """Inductor must know that 16 divides it, or the kernel would load one element at a time."""

    def check_alignment(graph, inputs):
        arguments = [node.kwargs.get("kwargs", {}) for node in graph.graph.nodes]
        (stride,) = [given["q_stride"].meta["val"].node for given in arguments if given.get("q_stride")]
        assert SizeVarAllocator(stride.shape_env).statically_known_multiple_of(stride.expr, 16)
        return check_graph(graph, inputs)

    def attend(q, k, offsets):
        return torch.ops.normops.delta_hstu_mha(64, 0.125, q, k, k, offsets)

    function = torch.compile(
        attend, fullgraph=True, dynamic=True, backend=aot_autograd(fw_compiler=check_alignment)
    )
    k = torch.empty(40, 2, 64, dtype=torch.bfloat16)
    with launches_of_graphs() as launches:
        for stride in (640, 1168):
            q = torch.empty_strided((3, 2, 64), (stride, 64, 1), dtype=k.dtype)
            with torch._dynamo.config.patch(error_on_recompile=True):
                function(q, k, torch.arange(4))
            _, forward, _ = launches[-3:]
            assert forward.arguments["q_stride"] == stride
    return launches


def launches_that_place_tokens():
    """For the append of a package. Its write cannot follow here, since no kernel runs."""

    def place(cache, values, seq_offsets, page_table, cache_lengths, num_targets):
        where = (seq_offsets, page_table, cache_lengths, num_targets)
        return torch.ops.normops._place_tokens(*where, values.shape[0], *cache.shape[:2])

    backend = aot_autograd(fw_compiler=check_graph)
    with launches_of_graphs() as launches:
        torch.compile(place, fullgraph=True, dynamic=True, backend=backend)(**table.APPEND())
    return launches


def main():
    absent_gpu.install("sm_90")
    # The subset form's stores depend on what it loads, which is the hard case for Inductor's analysis.
    samples = [s for s in SAMPLES if s.private_op or s.entry not in table.TRAINED_NORMS or "subset" in s.name]
    layers = [s for s in samples if s.entry in table.MLP_OPS + table.HSTU_OPS and "mha" not in s.name]
    images = [s for s in samples if s.entry in table.SPATIAL_OPS]
    samples = [s for s in samples if s not in layers + images]
    launches = [
        launch for sample in samples for launch in traced_launches(sample, 70000 if sample == RMS else 300)
    ]
    # Inductor calls these ops' backward, and traces all of their forward only for a package.
    with mock.patch.object(internals, "building_aot_package", lambda: True):
        # These sizes suit the product with a silu, which a package must do without.
        heads = table.Heads(2, 32, 32)
        for sample in layers:
            launches += traced_launches(sample, 304, trains=False, layer_heads=heads)
        for sample in images:  # which it also traces for a graph with one resolution
            launches += traced_launches(sample, 300)
        # A package takes the general kernels for the wide rows that have their own in a compiled graph.
        launches += traced_launches(table.Sample(table.entry("layer_norm")), 32768)
    launches += launches_that_place_tokens()
    with mock.patch("compare.FROZEN", ()):
        for sample in (ROPE, *BY_POSITION, SCALED):
            launches += traced_launches(sample, 300)
    launches += launches_with_a_dynamic_stride()
    one_of_each = {launch.kernel: launch for launch in launches}
    copies = {kernel: inductors_copy(kernel, kernel.do_not_specialize) for kernel in one_of_each}
    never_traced = {"append_kernel", "silu_backward", "activation_backward", "few_rows_matmul"}
    never_traced |= {
        "attention_table_gradients",
        "attention_finish_dq",
        "wide_norm_forward",
        "wide_norm_backward",
    }
    assert {kernel.fn.__name__ for kernel in copies} == every_kernel() - never_traced
    assert not set(CPP_KEYWORDS.split()) & {name for kernel in copies for name in kernel.arg_names}
    compile_and_fit([launch._replace(kernel=copies[launch.kernel]) for launch in launches], "sm_90")
    compile_and_fit(map(with_sizes_of_one, one_of_each.values()), "sm_90")
    print("passed")


if __name__ == "__main__":
    main()
