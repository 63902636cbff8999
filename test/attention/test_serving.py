"""The two ops of a paged cache together: compiled, exported, in a CUDA graph, and past 2^31 elements."""

import itertools
import re

import pytest
import torch
from attention_inputs import MHA, batch, with_biases
from compare import assert_same, call
from cuda_graphs import capture
from exports import saved_and_loaded
from pages import new_rows, paged
from programs import python
from serving import PAGE_SIZE, PAGES, Step, assert_steps_as_eager_does, exported_step, step_inputs
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch._inductor.utils import run_and_get_code
from torch.export import Dim

ops = torch.ops.normops


def copies_the_cache(code):
    """Whether Inductor's Python or C++ allocates a tensor with a multiple of PAGES as a size.

    A package's append has int32 scratch of that size, which it does not fill.
    """
    shapes = re.findall(r"empty_strided_\w+\(\((.*?)\), \(", code)
    for name in re.findall(r"aoti_torch_empty_strided\([1-9], (\w+), \w+, (?!\w+_int32)", code):
        shapes += re.findall(rf"{name}\[\] *= *(.*)", code)
    return any(int(size) % PAGES == 0 for shape in shapes for size in re.findall(r"\b[1-9]\d*", shape))


def packaged(program, path):
    """Returns the package's bytes, which hold its source, as text."""
    with torch.no_grad(), torch._inductor.config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}):
        aoti_compile_and_package(program, package_path=str(path))
    return path.read_bytes().decode("latin-1")


@pytest.mark.crossing(order=["kaav"], mode=[torch.no_grad])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("order", ["kva", "akv", "kaav"])
def test_a_compiled_step_never_copies_the_cache(order, mode, device):
    step = torch.compile(Step(order), fullgraph=True)
    with mode():
        _, (code,) = run_and_get_code(step, *step_inputs([4, 5, 6], [3, 4, 5], device))
        assert_steps_as_eager_does(step, device, order)
    assert "_append_to_cache" in code
    assert not copies_the_cache(code)


@pytest.mark.release
def test_the_check_for_copies_finds_one(device, tmp_path):
    class Copying(torch.nn.Module):
        def forward(self, kv):
            return kv + 1

    kv = step_inputs([4], [3], device)[0]
    assert copies_the_cache(*run_and_get_code(torch.compile(Copying()), kv)[1])
    assert copies_the_cache(packaged(torch.export.export(Copying(), (kv,)), tmp_path / "copying.pt2"))


class Layers(torch.nn.Module):
    """Two layers of one pool. Where each starts depends on the number of pages."""

    def forward(self, pool, *others):
        return Step("akv")(pool[1], *others) + Step("kva")(pool[2], *others)


def pooled(pages, device, new=(3, 4)):
    pool = torch.randn(3, pages, 2, PAGE_SIZE, 2, 16, generator=torch.Generator().manual_seed(0))
    return pool.to(device), *step_inputs([4, 5], new, device)[1:]


@pytest.mark.release
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_layers_write_their_own_parts_of_a_pool(dynamic, device):
    layers, step = [torch.compile(module, fullgraph=True, dynamic=dynamic) for module in (Layers(), Step())]
    for pages in (PAGES, PAGES + 5):
        given, want = pooled(pages, device), pooled(pages, device)
        torch.testing.assert_close(layers(*given), Layers()(*want))
        assert_same(given, want)
    for layer in (2, 0):
        torch.testing.assert_close(step(given[0][layer], *given[1:]), Step()(want[0][layer], *want[1:]))
        assert_same(given, want)


class CopyThenAppend(torch.nn.Module):
    """A write of PyTorch's own gives the traced cache another offset, and its views with it."""

    def forward(self, kv, q, k, v, offsets, table, lengths, targets):
        k_cache, page = kv[:, 0], table[:1, 0]
        kv[page] = kv[page - 1]
        ops.append_to_cache(k_cache, k, offsets, table, lengths, targets)
        kv[3].zero_()
        return Step("va")(kv, q, k, v, offsets, table, lengths, targets)


@pytest.mark.crossing(form=["decomposed"])
@pytest.mark.parametrize("form", ["static", "dynamic", "decomposed", "packaged"])
def test_an_append_after_another_write_stays_in_its_layer(form, device, tmp_path):
    (pool, *others), (want, *_) = pooled(PAGES, device), pooled(PAGES, device)
    if form in ("static", "dynamic"):
        step = torch.compile(CopyThenAppend(), fullgraph=True, dynamic=form == "dynamic")
    else:
        program = torch.export.export(CopyThenAppend(), (pool.clone()[1], *others))
        if form == "packaged":
            packaged(program, tmp_path / "step.pt2")
        step = (
            aoti_load_package(str(tmp_path / "step.pt2"))
            if form == "packaged"
            else program.run_decompositions().module()
        )
    for layer in (1, 2, 0):
        torch.testing.assert_close(step(pool[layer], *others), CopyThenAppend()(want[layer], *others))
        assert_same(pool, want)


def append_both(k_cache, v_cache, k, v, *where):
    ops.append_to_cache(k_cache, k, *where)
    ops.append_to_cache(v_cache, v, *where)


@pytest.mark.parametrize("dynamic", [False, True])
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_overlapping_views_are_refused_as_separate_inputs(dynamic, device):
    """From the cache, it could get the next test's graph, which keeps the inputs apart and so is right."""
    pool, _, *others = pooled(PAGES, device)
    with pytest.raises(Exception, match="pass one tensor, and take the views inside"):
        torch.compile(append_both, dynamic=dynamic)(pool[1, :, 0], pool[1, :, 1], *others)
    assert_same(pool, pooled(PAGES, device)[0])


def test_views_that_lie_apart_may_be_separate_inputs(device):
    (pool, _, *others), (want, *_) = pooled(PAGES, device), pooled(PAGES, device)
    step = torch.compile(append_both, fullgraph=True)
    for layer in (1, 0):
        _, codes = run_and_get_code(step, pool[layer, :, 0], pool[layer + 1, :, 1], *others)
        append_both(want[layer, :, 0], want[layer + 1, :, 1], *others)
        assert_same(pool, want)
        assert not any(map(copies_the_cache, codes))


def test_a_step_may_be_a_compile_region(device):
    region = torch.compiler.nested_compile_region(lambda *given: Step("akv")(*given))
    with torch.no_grad():
        assert_steps_as_eager_does(
            torch.compile(lambda *given: region(*given), fullgraph=True), device, "akv"
        )


def test_a_step_may_be_functionalized(backend):
    assert_steps_as_eager_does(torch.func.functionalize(Step()), backend.device)


def test_exported_programs_write_the_cache(device):
    program = exported_step(Step(), device)
    for form in (program, program.run_decompositions()):
        assert_steps_as_eager_does(saved_and_loaded(form).module(), device)


WITHOUT_THE_PACKAGE = """
import sys, torch
import torch._inductor.codecache  # torch 2.11's loader uses it without importing it
sys.modules["torchnorm_ops"] = None
model = torch._inductor.aoti_load_package(sys.argv[1])
for given, want, out in torch.load(sys.argv[2]):
    torch.testing.assert_close(model(*given), out, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(given, want, rtol=0, atol=0)
"""


def test_a_package_writes_the_cache_in_place(device, tmp_path):
    """The one package that the quick tier builds."""
    package = tmp_path / "step.pt2"
    assert not copies_the_cache(packaged(exported_step(Step(), device), package))
    given, want = [step_inputs([17, 3, 40, 8, 1], [1, 9, 0, 2, 4], device) for _ in range(2)]
    torch.save([(given, want, Step()(*want))], tmp_path / "data.pt")
    python("-c", WITHOUT_THE_PACKAGE, package, tmp_path / "data.pt", cwd=tmp_path)


@pytest.mark.release
@pytest.mark.parametrize("users", [1, 3])
def test_a_package_appends_by_offsets_that_it_slices(users, device, tmp_path):
    class Append(torch.nn.Module):
        def forward(self, cache, values, packed, table, lengths):
            ops.append_to_cache(cache, values, packed[len(lengths) :], table, lengths)
            return cache.sum()

    def arguments():
        kv, _, k, _, offsets, table, lengths, _ = step_inputs([17, 3, 40][:users], [4, 9, 2][:users], device)
        return kv[:, 0].clone(), k, torch.cat([torch.zeros_like(lengths), offsets]), table, lengths

    packaged(torch.export.export(Append(), arguments()), package := tmp_path / "append.pt2")
    got, want = arguments(), arguments()
    aoti_load_package(str(package))(*got)
    Append()(*want)
    assert_same(got, want)


@pytest.mark.release
def test_a_package_takes_any_number_of_pages_and_no_rows(device, tmp_path):
    def without_rows(pool, q, k, v, *others):
        return pool, *[tensor[:0].clone() for tensor in (q, k, v)], *others

    shapes = ({1: Dim.DYNAMIC}, *[{0: Dim.DYNAMIC}] * 3, None, None, None, None)
    program = torch.export.export(Layers(), pooled(PAGES, device), dynamic_shapes=(shapes[0], shapes[1:]))
    packaged(program, package := tmp_path / "layers.pt2")
    cases = [lambda: pooled(PAGES + 5, device), lambda: without_rows(*pooled(PAGES, device, new=(0, 0)))]
    torch.save([(make(), want := make(), Layers()(*want)) for make in cases], tmp_path / "data.pt")
    python("-c", WITHOUT_THE_PACKAGE, package, tmp_path / "data.pt", cwd=tmp_path)


def test_steps_that_reuse_pages_equal_full_passes(backend):
    """Each user takes over the last one's pages, and must see nothing of what is still in them."""
    whole = with_biases(batch([70], backend.device, heads=2))
    caches = paged(whole, [70], PAGE_SIZE, room=70)
    for length in (70, 41):
        whole |= dict(k=whole["k"].flip(0), v=-whole["v"], key_times=whole["key_times"] - 99)
        (want,) = call(MHA.op, whole)
        for start, end in itertools.pairwise([0, 1, 30, length]):
            new = {name: whole[name][start:end] for name in ("q", "k", "v", "query_times", "key_times")}
            counts = dict(seq_offsets=[0, end - start], cache_lengths=[start])
            where = {name: torch.tensor(value, device=backend.device) for name, value in counts.items()}
            for cache, values in (("k_cache", "k"), ("v_cache", "v"), ("time_cache", "key_times")):
                ops.append_to_cache(caches[cache], new[values], page_table=caches["page_table"], **where)
            torch.testing.assert_close(ops.paged_hstu_mha(**caches | new | where), want[start:end])


@pytest.mark.cuda
def test_one_graph_replays_while_lengths_tables_and_counts_change():
    def request(cached, new, seed):
        kv, *qkv, offsets, _, lengths, targets = step_inputs(
            cached, [*new[:-1], 200 - sum(new[:-1])], "cuda", seed
        )
        offsets[-1] = sum(new)
        table = torch.randperm(1200, device="cuda").view(3, 400)
        return torch.randn(1200, *kv.shape[1:], device="cuda"), *qkv, offsets, table, lengths, targets

    held = request([5, 5, 5], [1, 1, 1], seed=0)
    graph, out = capture(lambda: Step()(*held))
    for seed, counts in enumerate(
        [([3000, 0, 0], [200, 0, 0]), ([0, 700, 1500], [70, 1, 9]), ([0] * 3, [0] * 3)]
    ):
        want = request(*counts, seed)
        for kept, new in zip(held, want, strict=True):
            kept.copy_(new)
        graph.replay()
        assert_same(out, Step()(*want))
        assert_same(held, want)


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_a_cache_past_two_to_the_31_elements(compiled):
    whole = batch([700], "cuda", heads=4, sizes=(128, 128), dtype=torch.bfloat16)
    kv = torch.empty(2**16 + 11, 2, 32, 4, 128, dtype=torch.bfloat16, device="cuda")
    table = (len(kv) - 1 - torch.arange(22, dtype=torch.int32, device="cuda"))[None]
    kv[-22:] = torch.nan

    def step(kv, q, k, v, offsets, lengths):
        ops.append_to_cache(kv[:, 0], k, offsets, table, lengths)
        ops.append_to_cache(kv[:, 1], v, offsets, table, lengths)
        return ops.paged_hstu_mha(16, whole["alpha"], q, k, v, offsets, kv[:, 0], kv[:, 1], table, lengths)

    step = torch.compile(step, fullgraph=True) if compiled else step
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for start, end in ((0, 690), (690, 700)):
        counts = [torch.tensor(values, device="cuda") for values in ([0, end - start], [start])]
        out = step(kv, *[whole[name][start:end] for name in "qkv"], *counts)
    assert torch.cuda.max_memory_allocated() - before < kv.nbytes / 10
    assert_same(kv[-1, 0], whole["k"][:32])
    torch.testing.assert_close(out, call(MHA.op, whole)[0][new_rows(whole["seq_offsets"], [10])])
