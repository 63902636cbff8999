"""A bad offset, page, length or index is an error that names the argument, and the same one on every path."""

import bad_values
import hypothesis.strategies as st
import pytest
import table
import torch
from attention_inputs import MHA, PAGED, batch
from bad_values import CASES, SAMPLES, Model, arguments_of
from compare import assert_accurate, assert_same, call, resolve, run
from hypothesis import HealthCheck, given, settings
from pages import paged, request_of
from programs import python
from triton.runtime.errors import InterpreterError

from torchnorm_ops.library import kernel_op

REFUSAL = (RuntimeError, InterpreterError)
interpreted = pytest.mark.skipif(
    torch.cuda.is_available(), reason="on a GPU, a failed assertion would end the process's use of it"
)
properties = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(params=["reference", pytest.param("interpreter", marks=interpreted)])
def on_the_cpu(request):
    if request.param == "interpreter":
        request.getfixturevalue("kernels")


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[-1]}")
def test_an_eager_call_is_refused(case, on_the_cpu):
    name, argument, values, message = case
    arguments = arguments_of(name, "cpu")
    with pytest.raises(REFUSAL, match=message):
        SAMPLES[name].op(**arguments | {argument: arguments[argument].new_tensor(values)})


@pytest.mark.crossing(form=["decomposed"])
@pytest.mark.parametrize("form", ["compiled", "decomposed", "packaged"])
def test_a_graph_refuses_them_on_the_cpu(form, tmp_path, capfd):
    with torch._inductor.config.patch({"cpp.threads": 2}):  # an error in a parallel region would abort
        function = bad_values.in_form(form, "cpu", tmp_path)
    for case in CASES:
        inputs = Model().inputs("cpu", case)
        with pytest.raises(RuntimeError) as caught:
            function(*inputs)
        assert case[-1] in f"{caught.value}{capfd.readouterr().err}", case  # torch 2.11 prints a package's
        if case[0] == "append_to_cache":
            assert_same(inputs, Model().inputs("cpu", case))
    bad_values.assert_takes_good_values(function, "cpu")


@pytest.mark.cuda
@pytest.mark.release
@pytest.mark.parametrize("form", ["eager", "compiled", "packaged"])
def test_the_gpu_refuses_them(form, tmp_path):
    printed = python("test/support/bad_values.py", form, tmp_path, PYTORCH_NVML_BASED_CUDA_CHECK="1")
    assert printed == f"tried {len(CASES)} cases\n"


def assert_both_paths_agree(op, arguments, monkeypatch):
    """The reference and the kernels both refuse, or give the same results and writes."""
    found = []
    for uses_kernels in (False, True):
        monkeypatch.setattr(kernel_op, "INTERPRET", uses_kernels)
        for private in table.KERNEL_OPS:
            private.prepared.clear()
        copies = {
            name: value.clone() if torch.is_tensor(value) else value for name, value in arguments.items()
        }
        try:
            found.append((call(op, copies), copies.get("cache")))
        except REFUSAL as error:
            assert " must " in str(error)
            found.append(None)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@st.composite
def spoiled(draw, arguments, names):
    """One value is changed, which may do no harm."""
    name = draw(st.sampled_from([name for name in names if arguments.get(name) is not None]))
    values = arguments[name].long().clone()
    place = draw(st.integers(0, values.numel() - 1))
    near = st.integers(-3, 3).map(lambda step: int(values.view(-1)[place]) + step)
    values.view(-1)[place] = draw(near | st.integers(-1, 9) | st.sampled_from([2**32, 2**63 - 1, -(2**63)]))
    return arguments | {name: values}


@pytest.mark.release
@interpreted
@properties
@given(
    data=st.data(), window=st.sampled_from([0, 1, 5]), context=st.sampled_from([0, 3]), ranged=st.booleans()
)
def test_paged_attention_refuses_the_same_input_on_both_paths(data, window, context, ranged, monkeypatch):
    mask = dict(
        max_attn_len=window, contextual_seq_len=context, min_full_attn_seq_len=data.draw(st.integers(0, 1))
    )
    whole = batch([14, 3, 9], "cpu", targets=[1, 0, 2], dtype=torch.float32, **mask)
    if ranged:
        whole["key_ranges"] = table.Data().integers(0, 7, 26, 2, 2).cumsum(2)
    arguments = paged(whole, [3, 0, 2], page_size=2, padding=1)
    arguments = {name: v.nan_to_num(1.0) if torch.is_tensor(v) else v for name, v in arguments.items()}
    names = ("page_table", "page_table", "cache_lengths", "seq_offsets", "num_targets")
    assert_both_paths_agree(PAGED.op, data.draw(spoiled(arguments, names)), monkeypatch)


@interpreted
@properties
@given(data=st.data(), junk=st.integers(-1, 12))
def test_an_append_refuses_the_same_input_on_both_paths(data, junk, fill_new_memory, monkeypatch):
    """Whatever its scratch memory held."""
    fill_new_memory(junk, integer=junk)
    arguments = request_of([3, 1, 0], [6, 2, 0], "cpu", targets=[1, 0, 0], dtype=torch.int32)
    names = ("page_table", "page_table", "cache_lengths", "seq_offsets", "num_targets")
    assert_both_paths_agree(table.APPEND.op, data.draw(spoiled(arguments, names)), monkeypatch)


@interpreted
@properties
@given(data=st.data(), junk=st.integers(-1, 9))
def test_a_subset_refuses_the_same_input_on_both_paths(data, junk, fill_new_memory, monkeypatch):
    fill_new_memory(junk, integer=junk)
    sample = SAMPLES["dropout_add_rms_norm_subset"]
    arguments = data.draw(spoiled(resolve(sample((4,), 8)), ("x0_subset", "out_subset")))
    assert_both_paths_agree(sample.op, arguments, monkeypatch)


def test_a_fault_far_into_a_large_batch_is_found(on_the_cpu):
    """Past the first program that checks, and its first step."""
    arguments = batch([0] * 300 + [2], "cpu")
    arguments["seq_offsets"][290] = 1
    with pytest.raises(REFUSAL, match="seq_offsets must not decrease"):
        MHA.op(**arguments)
    arguments = paged(batch([700], "cpu"), [1], page_size=1)
    arguments["page_table"][0, 650] = -1
    with pytest.raises(REFUSAL, match="page_table must name one of the"):
        PAGED.op(**arguments)
    arguments = request_of([0, 0], [200, 2], "cpu")
    arguments["page_table"][1, 0] = arguments["page_table"][0, 0]
    with pytest.raises(REFUSAL, match="a slot of its own"):
        table.APPEND.op(**arguments)
    sample = SAMPLES["dropout_add_rms_norm_subset"]
    arguments = resolve(sample((300,), 8))
    with pytest.raises(REFUSAL, match="out_subset must hold each"):
        sample.op(**arguments | dict(out_subset=arguments["out_subset"] % 300))


def test_an_append_with_nothing_to_copy_still_checks(on_the_cpu):
    arguments = request_of([0], [2], "cpu")
    for change, message in (
        (dict(cache=arguments["cache"][:0]), "page_table must name one of the"),
        (dict(values=arguments["values"][:0]), "seq_offsets must end within the"),
    ):
        with pytest.raises(REFUSAL, match=message):
            table.APPEND.op(**arguments | change)


def test_a_mapped_subset_is_checked():
    sample = SAMPLES["dropout_add_rms_norm_subset"]
    arguments = resolve(sample())
    good = arguments.pop("x0_subset")
    mapped = torch.vmap(lambda index: sample.op(**arguments, x0_subset=index)[0])
    assert_same(mapped(torch.stack([good, good]))[1], sample.op(**arguments, x0_subset=good)[0])
    with pytest.raises(RuntimeError, match="x0_subset must hold each"):
        mapped(torch.stack([good, good.clamp(max=14)]))


WITH_A_DIVISOR = [table.entry(name) for name in ("hstu_mha", "hstu_preprocess_and_attention", "hstu_layer")]


def without_a_divisor(arguments):
    return arguments | {"max_seq_len" if "max_seq_len" in arguments else "scaling_seqlen": 0}


@table.each(WITH_A_DIVISOR, ("base",))
def test_tokens_need_a_divisor(sample, on_the_cpu):
    with pytest.raises(REFUSAL, match="max_seq_len or scaling_seqlen must be at least 1"):
        call(sample.op, without_a_divisor(sample()))


@table.each(WITH_A_DIVISOR, ("base",))
@pytest.mark.parametrize("padding", [0, 2])
def test_a_rank_without_tokens_needs_none(sample, padding, backend, poisoned):
    arguments = sample((padding,), device=backend.device)
    assert arguments["seq_offsets"][-1] == 0
    assert_accurate(sample, arguments, run(sample, without_a_divisor(arguments)))


def test_scaling_seqlen_takes_the_place_of_max_seq_len(backend):
    arguments = batch([5, 3], backend.device, scaling_seqlen=7)
    assert_same(run(MHA, arguments | dict(max_seq_len=0)), run(MHA, arguments))
