"""The dropout mask: its definition, its three implementations and its statistics."""

import shutil

import oracle
import pytest
import torch
from compare import assert_same, call, map_floats, run
from table import GATHER_OPS, RANDOM, each, each_rich

from torchnorm_ops.reference import dropout

ops = torch.ops.normops

# Philox4x32-10's known answers, from the Random123 distribution: counter, key, result.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]
SEEDS = [0, 1, -1, 2**31, 2**63 - 1, -(2**63)]


def blocks(rows, width, p, device, seed=None, heads=1, dtype=torch.float32):
    """What is kept of the u, x and product blocks."""
    ones, bias = torch.ones(rows, width, device=device, dtype=dtype), torch.ones(heads, device=device)
    y = ops.group_norm_mul_dropout(ones, ones, None, bias, 1e-5, p, True, True, heads, seed=seed)
    return (y != 0).cpu().split(width, 1)


@pytest.mark.parametrize(("counter", "key", "result"), KNOWN_ANSWERS)
def test_philox_known_answers(counter, key, result):
    assert tuple(map(int, oracle.philox(counter, key))) == result
    assert (
        tuple(map(int, dropout.philox(*[tuple(map(torch.tensor, words)) for words in (counter, key)])))
        == result
    )


def test_the_mask_never_changes(backend):
    picture = [
        "".join(str(int(bit)) for bit in row)
        for block in blocks(2, 20, 0.5, backend.device, 42)
        for row in block
    ]
    assert picture == [
        "10111001100010011001",
        "00100111101010001011",
        "10100010001111101111",
        "10111110001000101001",
        "11000010010001000101",
        "10000000101001110010",
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("width", "heads"), [(48, 1), (48, 3), (36, 3), (30, 3), (45, 1), (45, 3)])
def test_ops_follow_the_definition(seed, width, heads, backend):
    want = [oracle.keep_mask(seed, range(5), width, 0.3, stream) for stream in (1, 2, 0)]
    assert_same(list(blocks(5, width, 0.3, backend.device, seed, heads, torch.float16)), want)


def test_rows_beyond_32_bits(backend):
    row_ids = torch.tensor([2**32 - 1, 2**32, 2**40 + 3], device=backend.device)
    ones, seed = torch.ones(3, 24, device=backend.device), torch.tensor(7, device=backend.device)
    y, _ = ops._gated_norm(
        ones, ones, None, ones[0], seed, row_ids, 0.5, 1e-5, None, False, False, False, "none"
    )
    assert_same((y != 0).cpu(), oracle.keep_mask(7, row_ids.tolist(), 24, 0.5))


@pytest.mark.crossing(seed=[-1])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("width", [1, 7, 512, 1031])
def test_pytorch_and_native_masks_follow_the_definition(seed, width):
    rows = [*range(300), 2**32 + 5]
    arguments = (torch.tensor(seed), torch.tensor(rows), width, 2, round(0.3 * 2**16))
    want = oracle.keep_mask(seed, rows, width, 0.3, 2)
    assert_same(dropout.torch_mask(*arguments), want)
    if dropout.native_library() is not None:
        assert_same(dropout.native_mask(*arguments), want)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_native_mask_is_built_and_shares_torchs_threads():
    assert dropout.native_library() is not None, "run: pip install -e ."
    assert dropout.torch_parallel_for() is not None
    threads, arguments = torch.get_num_threads(), (torch.tensor(3), torch.arange(4096), 512, 0, 2**15)
    torch.set_num_threads(2)
    try:
        assert_same(dropout.native_mask(*arguments), dropout.torch_mask(*arguments))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("p", [0.01, 0.2, 0.5, 0.9])
def test_statistics(p, device):
    u, x, product = [
        (block.double() - (1 - p)) / (p * (1 - p)) ** 0.5 for block in blocks(1024, 512, p, device, 1)
    ]
    next_seed = (blocks(1024, 512, p, device, 2)[0].double() - (1 - p)) / (p * (1 - p)) ** 0.5
    # Each of these has mean 0 and variance 1 if the elements are independent.
    for terms in (
        u,
        x,
        u * x,
        u * product,
        u * next_seed,
        u * u.roll(1, 0),
        *(u * u.roll(n, 1) for n in (1, 2, 8)),
    ):
        assert abs(terms.mean()) * terms.numel() ** 0.5 < 4.5
    for dim in (0, 1):
        assert 0.8 < (u.sum(dim).square().mean() / u.shape[dim]) < 1.2


def test_no_block_or_row_repeats(backend):
    assert len(torch.cat(blocks(4, 64, 0.5, backend.device)).unique(dim=0)) == 12


def without_seed(sample, device):
    return sample(device=device) | dict(seed=None)


@each(RANDOM, ("base",))
def test_without_a_seed_it_follows_manual_seed(sample, backend):
    arguments = without_seed(sample, backend.device)
    torch.manual_seed(1)
    first, second = call(sample.op, arguments)[0], call(sample.op, arguments)[0]
    torch.manual_seed(1)
    assert_same(call(sample.op, arguments)[0], first)
    assert not torch.equal(first, second)


@each(RANDOM, ("base",))
def test_without_dropout_or_with_a_seed_the_generator_is_left_alone(sample):
    arguments, before = sample(), torch.get_rng_state()
    call(sample.op, arguments)
    call(
        sample.op,
        arguments | {"seed": None, "dropout_p" if "dropout_p" in arguments else "dropout_ratio": 0.0},
    )
    assert_same(torch.get_rng_state(), before)


@each_rich(RANDOM)
@pytest.mark.parametrize("p", [1.0, 1e-9])
def test_dropping_everything_or_nothing(sample, p, backend):
    arguments = sample(device=backend.device)
    arguments["dropout_p" if "dropout_p" in arguments else "dropout_ratio"] = p
    got, want = run(sample, arguments), run(sample, map_floats(torch.Tensor.double, arguments), sample.oracle)
    torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_a_dropped_nan_is_zero(backend):
    nan = torch.full((4, 16), torch.nan, device=backend.device)
    y = ops.layer_norm_mul_dropout(nan, nan, None, None, 1e-5, 0.5, True, True, 3)
    assert_same(y.isnan().cpu(), torch.cat(blocks(4, 16, 0.5, backend.device, 3), 1))
    assert not y.nan_to_num().any()
    _, total, kept = ops.dropout_add_layer_norm(
        nan, None, None, None, 0.5, 1e-5, None, None, True, False, True
    )
    assert_same(total.isnan(), kept.bool())


@each([entry for entry in RANDOM if "hstu" not in entry.name])
def test_only_inputs_the_seed_and_statistics_are_saved(sample, backend):
    arguments, saved = map_floats(torch.Tensor.requires_grad_, without_seed(sample, backend.device)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        results = call(sample.op, arguments)
    known = {
        t.untyped_storage().data_ptr() for t in (*arguments.values(), *results[1:3]) if torch.is_tensor(t)
    }
    others = [t for t in saved if t.untyped_storage().data_ptr() not in known and t.numel()]
    per_row = torch.int32 if sample.entry in GATHER_OPS else torch.float32  # table rows, or statistics
    assert len(others) == 2
    assert {(t.dtype, t.shape[1:].numel() <= 2) for t in others} == {(per_row, True), (torch.int64, True)}
