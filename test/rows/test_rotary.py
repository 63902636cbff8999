"""Which columns `rms_norm_rope` pairs, and which rows of its tables and its weight each head gets."""

import itertools

import pytest
import table
import torch
from compare import assert_accurate, assert_same, run
from rope_inputs import EVERY_FORM, ROPE, heads_of

ops = torch.ops.normops


@pytest.mark.parametrize(
    ("interleaved", "want"),
    [(False, [-3, -4, 1, 2, 5]), (True, [-2, 1, -4, 3, 5])],
    ids=["halves", "interleaved"],
)
def test_a_quarter_turn(interleaved, want, backend):
    x = torch.ones(1, 5, device=backend.device)
    weight, cos, sin = x.cumsum(1), x.new_zeros(4), x.new_ones(4)
    assert ops.rms_norm_rope(x, weight, cos, sin, 0.0, interleaved=interleaved).tolist() == [want]


@pytest.mark.crossing(size=[80, 7, 9])
@EVERY_FORM
@pytest.mark.parametrize(
    ("heads", "size", "rotated"),
    [(4, 128, 128), (3, 80, 32), (5, 72, 72), (3, 7, 4), (3, 10, 6), (1, 16, 2), (2, 9, 0)],
    ids=str,
)
def test_head_sizes_and_partial_rotation(heads, size, rotated, interleaved, across_heads, backend, poisoned):
    options = dict(interleaved=interleaved, across_heads=across_heads)
    assert_accurate(ROPE, heads_of(backend.device, (37,), heads, size, rotated, **options))


@pytest.mark.crossing(interleaved=[False])
@EVERY_FORM
@pytest.mark.parametrize("weight_shape", [(128,), (5, 128)], ids=str)
def test_programs_that_have_many_tiles(weight_shape, interleaved, across_heads, kernels, poisoned):
    length, options = (
        3001 if kernels.device == "cuda" else 11,
        dict(interleaved=interleaved, across_heads=across_heads),
    )
    arguments = heads_of(kernels.device, (3, length), 5, 128, 128, (length,), **options)
    weight = table.Data(device=kernels.device).randn(*weight_shape)
    assert_accurate(ROPE, arguments | dict(x=arguments["x"].half(), weight=weight))


@EVERY_FORM
def test_pairs_that_lie_in_chunks_of_a_wide_row(interleaved, across_heads, kernels, poisoned):
    heads, size = (67, 272) if across_heads else (2, 17008)
    options = dict(interleaved=interleaved, across_heads=across_heads)
    assert_accurate(ROPE, heads_of(kernels.device, (2,), heads, size, size - 32, **options))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "size"), [(3, 2), (5, 16), (6, 256), (67, 128)], ids=str)
def test_tables_that_repeat_along_a_row(heads, size, interleaved, kernels, poisoned):
    """With several tokens in a tile, with one, and with one in chunks."""
    options = dict(interleaved=interleaved, across_heads=True)
    assert_accurate(ROPE, heads_of(kernels.device, (2, 3), heads, size, size, **options))


@pytest.mark.parametrize("shape", [(), (3,), (3, 1), *itertools.product((1, 3), repeat=3)], ids=str)
def test_every_way_to_broadcast_the_tables(shape, backend):
    arguments = heads_of(backend.device, (3, 3, 3), 3, 8, 8, shape)
    assert_accurate(ROPE, arguments)
    assert_accurate(ROPE, arguments | dict(cos=arguments["cos"].reshape(-1, 8)[0]))


@pytest.mark.parametrize("across_heads", [False, True])
def test_the_three_shapes_of_a_weight(across_heads, backend, poisoned):
    arguments = heads_of(backend.device, (50,), 3, 16, 16, across_heads=across_heads)
    by_head, flat = run(ROPE, arguments), run(ROPE, arguments | dict(weight=arguments["weight"].flatten()))
    assert_same(flat, by_head | dict(dweight=by_head["dweight"].flatten()))
    assert_accurate(ROPE, arguments | dict(weight=arguments["weight"][0]))


def test_queries_and_keys_may_take_turns(backend):
    """They differ only in their number of heads, which the kernels compile in."""
    for heads in (4, 1, 3, 4):
        arguments = heads_of(backend.device, (2, 5), heads, 16, 16, (5,))
        assert_accurate(ROPE, arguments | dict(weight=arguments["weight"][0]))
