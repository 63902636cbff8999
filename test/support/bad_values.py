"""Bad index values for every op, and one model that takes them all, for test_bad_values.py.

A failed assertion ends a process's use of the GPU. So `python test/support/bad_values.py FORM FOLDER`
gives each case a process of its own, and prints those that were not refused.
"""

import faulthandler
import multiprocessing
import os
import sys
from pathlib import Path

import table
import torch
from compare import Wrapped, resolve

# Most have 15 rows, the offsets [0, 0, 7, 13], and 12 pages of 4, with 0, 5 and 4 tokens cached.
SAMPLES = {
    name: table.Sample(table.entry(name), flags)
    for name, flags in dict(
        hstu_mha=("targets", "time_bias"),
        delta_hstu_mha=(),
        paged_hstu_mha=("targets",),
        hstu_layer=("training",),
        dropout_add_rms_norm_subset=("dropout_p",),
        concat_2D_jagged=(),
        split_2D_jagged=(),
        slice_2D_jagged=(),
        add_position_embeddings=("training", "targets", "times", "cache"),
        sampled_softmax_loss=(),
        rope=("positions",),
        rms_norm_rope=("half_tables_by_position",),
    ).items()
} | dict(
    append_to_cache=table.APPEND,
    last_rows=table.Sample(table.entry("hstu_layer", "-last_rows"), ("training",)),
)

OFFSETS = [
    ("seq_offsets", [5, 9, 12, 13], "seq_offsets must start at 0"),
    ("seq_offsets", [0, 9, 7, 13], "seq_offsets must not decrease"),
    ("seq_offsets", [0, 0, 8, 16], "seq_offsets must end within the"),
]
TARGETS = [("num_targets", [0, -1, 0], "num_targets must be at least 0")]
PAGES = [
    ("cache_lengths", [0, -1, 0], "cache_lengths must be at least 0"),
    ("cache_lengths", [0, 17, 0], "page_table must have room for the"),
    ("page_table", [[0, 1, 2, 3], [4, -1, 6, 7], [8, 9, 10, 11]], "page_table must name one of the"),
    ("page_table", [[0, 1, 2, 3], [4, 12, 6, 7], [8, 9, 10, 11]], "page_table must name one of the"),
]
POSITIONS = [("positions", [0, 1, bad, 2, 6], "positions must name a row of cos and sin") for bad in (7, -1)]
SHARED_SLOT = ("page_table", [[0, 1, 2, 3], [4, 5, 6, 7], [8, 5, 10, 11]], "each new token a slot of its own")
CASES = [
    (name, *case)
    for name, cases in dict(
        hstu_mha=[
            *OFFSETS,
            *TARGETS,
            ("time_boundaries", [*range(12), 10], "time_boundaries must not decrease"),
        ],
        delta_hstu_mha=[("seq_offsets", [0, 1, 13], "seq_offsets must give each sequence its")],
        paged_hstu_mha=[OFFSETS[0], *PAGES],
        hstu_layer=OFFSETS[:1],
        last_rows=[
            OFFSETS[1],
            ("query_offsets", [1, 1, 2, 3], "query_offsets must start at 0"),
            ("query_offsets", [0, 0, 5, 3], "query_offsets must not decrease"),
            ("query_offsets", [0, 0, 8, 9], "query_offsets must give no sequence more queries than tokens"),
        ],
        dropout_add_rms_norm_subset=[
            ("x0_subset", [*range(15), *[0] * 15], "x0_subset must hold each"),
            ("out_subset", [*range(1, 16), 3, *[0] * 14], "out_subset must hold each"),
        ],
        concat_2D_jagged=[
            ("offsets_left", [5, 9, 12, 13], "offsets_left must start at 0"),
            ("offsets_right", [0, 2, 4, 7], "offsets_right must end within the"),
        ],
        split_2D_jagged=[("offsets_left", [0, 9, 7, 13], "offsets_left must not decrease")],
        slice_2D_jagged=[
            ("out_offsets", [0, 0, 4, 7], "out_offsets must end within the"),
            ("starts", [0, 6, 0], "starts must keep each slice within its sequence"),
        ],
        add_position_embeddings=[
            OFFSETS[0],
            *TARGETS,
            PAGES[0],
            ("time_boundaries", [0, 1, 2, 4, 3], "time_boundaries must not decrease"),
        ],
        sampled_softmax_loss=[
            ("positives", [*[0] * 14, 9], "positives must name a row of table"),
            ("negatives", [[0, 0, 0, -1]] * 15, "negatives must name a row of table"),
        ],
        rope=POSITIONS,
        rms_norm_rope=POSITIONS,
        append_to_cache=[*OFFSETS, *TARGETS, *PAGES, SHARED_SLOT],
    ).items()
    for case in cases
]


def arguments_of(name, device):
    return resolve(SAMPLES[name](device=device))


class Model(torch.nn.Module):
    """Takes a tuple of tensors for each op."""

    def __init__(self):
        super().__init__()
        self.ops = torch.nn.ModuleList(
            [Wrapped(s.op, arguments_of(name, "cpu")) for name, s in SAMPLES.items()]
        )

    def inputs(self, device, case=(None,)):
        given = {name: arguments_of(name, device) for name in SAMPLES}
        if case[0] is not None:
            name, argument, values, _ = case
            given[name][argument] = given[name][argument].new_tensor(values)
        return tuple(op.inputs(its) for op, its in zip(self.ops, given.values(), strict=True))

    def forward(self, *inputs):
        results = [op(*its)[0] for op, its in zip(self.ops, inputs, strict=True)]
        return [result for result in results if result is not None]


def in_form(form, device, folder):
    model = Model()
    if form == "compiled":
        return torch.compile(model, fullgraph=True)
    if form == "decomposed":
        return torch.export.export(model, model.inputs(device)).run_decompositions().module()
    if form == "packaged":
        if not (path := folder / "model.pt2").exists():
            with torch._inductor.config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}):
                program = torch.export.export(model, model.inputs(device))
                torch._inductor.aoti_compile_and_package(program, package_path=str(path))
        return torch._inductor.aoti_load_package(str(path))
    return model


def assert_takes_good_values(function, device):
    given, want = Model().inputs(device), Model().inputs(device)
    torch.testing.assert_close(function(*given), Model()(*want), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(given, want, rtol=0, atol=0)


def _run_on_the_gpu(form, folder, index):
    faulthandler.dump_traceback_later(600 if index is None else 120, exit=True)
    if index is None:
        return assert_takes_good_values(in_form(form, "cuda", folder), "cuda")
    function, inputs = in_form(form, "cuda", folder), Model().inputs("cuda", CASES[index])
    with (folder / f"{index}.log").open("w") as log:  # where the driver prints the assertion
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    function(*inputs)
    torch.cuda.synchronize()


def _exit_codes(form, folder, indices):
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=_run_on_the_gpu, args=(form, folder, index)) for index in indices]
    for child in children:
        child.start()
    return [child.join() or child.exitcode for child in children]


if __name__ == "__main__":
    import torch._inductor.codecache  # torch 2.11's loader uses it without importing it

    form, folder = sys.argv[1], Path(sys.argv[2])
    if form == "packaged":
        torch._inductor.cpu_vec_isa.pick_vec_isa()  # or each child's loader would take a minute over it
    assert _exit_codes(form, folder, [None]) == [0]  # which also fills the compilers' caches
    for first in range(0, len(CASES), 6):
        indices = range(len(CASES))[first : first + 6]
        for index, code in zip(indices, _exit_codes(form, folder, indices), strict=True):
            log = (folder / f"{index}.log").read_text("utf-8")
            if code == 0 or CASES[index][-1] not in log or "Timeout" in log:
                print(CASES[index], log[-2000:])
    print(f"tried {len(CASES)} cases")
