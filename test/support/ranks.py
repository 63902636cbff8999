"""Checks that every rank runs under torchrun, for test_distributed.py. Each that passes prints its name."""

import copy
import itertools
import math
import random
import sys
from unittest import mock

import pytest
import table
import torch
from compare import Wrapped, call, comparable, cotangent, differentiable_names, is_float, resolve, run
from rope_inputs import BY_POSITION
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from examples import gpt, training
from examples.recommender import fit, rank, ranker, ratings
from examples.recommender import model as recommender

ROW_TENSORS = ("x", "u", "x0", "x1", "residual", "rowscale", "attn", "gate", "scale", "shift")
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def distribute(arguments, mesh, placements, names):
    """Those tensors get the placements, and other float tensors are replicated. Indices stay plain."""

    def place(name, tensor):
        wanted = placements if name in names else [Replicate()] * mesh.ndim
        if wanted == [Partial()]:
            return DTensor.from_local(tensor / mesh.size(), mesh, wanted)
        if name == "rowscale" and wanted == [Shard(tensor.dim())]:
            wanted = [Replicate()]
        if name in ("gate", "scale", "shift") and name in names:  # split with x, unless they broadcast there
            wanted = [
                p if tensor.shape[p.dim] == arguments["x"].shape[p.dim] else Replicate() for p in wanted
            ]
        return distribute_tensor(tensor, mesh, wanted, src_data_rank=None)

    return {name: place(name, value) if is_float(value) else value for name, value in arguments.items()}


def compare(sample, arguments, mesh, placements, names=ROW_TENSORS, local=True, compiled=False):
    """`local` says that forward and backward must not communicate, and that results stay sharded."""

    def incoming(result, index):
        placed = [Replicate() if placement.is_partial() else placement for placement in result.placements]
        values = cotangent(torch.empty(result.shape, device=result.device), index)
        return distribute_tensor(values, mesh, placed, src_data_rank=None)

    arguments = resolve(arguments)
    module = Wrapped(sample.op, arguments)
    function = (
        module.through(torch.compile(module, fullgraph=True, backend="aot_eager")) if compiled else None
    )
    sharded = distribute(arguments, mesh, placements, names)
    torch.manual_seed(1)
    with torch.no_grad() if compiled else CommDebugMode() as traffic, torch.enable_grad():
        got = run(sample, sharded, function, cotangent=incoming)
    if local:
        assert compiled or traffic.get_total_counts() == 0, (sample.name, traffic.get_comm_counts())
        assert list(got["result 0"].placements) == placements, sample.name
    torch.manual_seed(1)
    want = run(sample, arguments)
    got = {name: whole(value) for name, value in got.items()}
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, msg=lambda text: f"{sample.name}: {text}")


def line(world):
    return init_device_mesh(world.device.type, (world.size,))


UNSPLIT = ("subset", "preprocess", "hstu_layer")  # these name rows of the whole batch
BY_ROWS = [
    e
    for e in table.OPS
    if e not in table.GATHER_OPS + table.FLOAT8_OPS + table.SPATIAL_OPS
    and not any(word in e.name for word in (*UNSPLIT, "mha"))
]


@check
def row_shards_need_no_communication(world):
    for sample in table.samples(BY_ROWS):
        arguments = sample(device=world.device)
        for dim in range(next(iter(arguments.values())).dim() - 1 - arguments.get("across_heads", 0)):
            compare(sample, arguments, line(world), [Shard(dim)])


@check
def images_are_split_along_what_is_not_normalized(world):
    for sample in table.samples(table.SPATIAL_OPS):
        for flags, dim in itertools.product((sample.flags, (*sample.flags, "last")), range(4)):
            arguments = table.Sample(sample.entry, flags)(device=world.device)
            is_local = dim == 0 or (dim > 1 and sample.name == "channel_norm")
            compare(sample, arguments, line(world), [Shard(dim)], ("x",) if dim else ROW_TENSORS, is_local)


@check
def ranks_seeded_alike_draw_the_single_processs_mask(world):
    for sample in table.samples([e for e in BY_ROWS if e in table.RANDOM], ("base",)):
        compare(sample, sample(device=world.device) | dict(seed=None), line(world), [Shard(0)])


@check
def a_rank_may_have_no_rows(world):
    for sample in table.samples(BY_ROWS, ("rich",)):
        local = sample.entry in table.ROW_OPS  # DTensor itself gathers for a product with too few rows
        compare(sample, sample((1,), device=world.device), line(world), [Shard(0)], local=local)


@check
def two_dimensional_meshes(world):
    sample = table.Sample(table.entry("layer_norm_mul_dropout"), ("concat_ux",))
    mesh = init_device_mesh(world.device.type, (1, world.size))
    for placements in ([Shard(0), Shard(1)], [Shard(1), Shard(1)], [Replicate(), Shard(0)]):
        compare(sample, sample(device=world.device), mesh, placements)


@check
def other_placements_are_redistributed(world):
    for sample in table.samples(kinds=("rich",)):
        arguments = sample((16,), device=world.device)
        first = differentiable_names(arguments)[:1]
        for placement in (Shard(0), Shard(arguments[first[0]].dim() - 1), Partial()):
            compare(sample, arguments, line(world), [placement], first, local=False)


@check
def a_jagged_result_may_meet_a_tensor_that_is_split_within_its_rows(world):
    """Its gradient then comes back split too."""
    torch.manual_seed(0)
    values, scale = torch.randn(2, 5, 3, 4, device=world.device)
    offsets = torch.tensor([0, 2, 5], device=world.device)
    for dim in (1, 2):
        whole_values = distribute_tensor(values, line(world), [Replicate()]).requires_grad_()
        out = torch.ops.normops.slice_2D_jagged(whole_values, offsets, 0 * offsets[1:], offsets, 5)
        (out * distribute_tensor(scale, line(world), [Shard(dim)])).sum().backward()
        torch.testing.assert_close(whole(whole_values.grad), scale)


@check
def a_weight_for_each_head_shards_with_the_heads(world):
    sample = table.Sample(table.entry("rms_norm_rope"), ("head_weights",))
    compare(sample, sample((), device=world.device), line(world), [Shard(0)], ("x", "weight"))
    # A replicated weight is split too, so its gradient has to be gathered.
    compare(sample, sample(device=world.device), line(world), [Shard(2)], local=False)


@check
def shards_that_cannot_be_reshaped_are_gathered(world):
    rope, data = table.Sample(table.entry("rms_norm_rope")), table.Data(device=world.device)
    for heads, split, names in ((1, 2, ("x",)), (3, 0, ("weight",)), (2, 0, ("cos",))):
        arguments = dict(x=data.randn(3, 5, heads, 8), weight=data.randn(heads * 8))
        arguments |= dict(cos=data.randn(1, 5, 8), sin=data.randn(5, 8))
        compare(rope, arguments, line(world), [Shard(split)], names, local=False)
    modulated = table.Sample(table.entry("modulated_layer_norm"))
    compare(modulated, modulated((1, 5), device=world.device), line(world), [Shard(0)], local=False)


@check
@mock.patch("compare.FROZEN", ())
def rotary_tables_and_a_rowscale_get_their_gradients(world):
    rope = table.Sample(table.entry("rms_norm_rope"))
    for dim in range(3):
        compare(rope, rope(device=world.device), line(world), [Shard(dim)], local=False)
    scaled = table.Sample(table.entry("dropout_add_rms_norm"), ("rowscale", "prenorm"))
    compare(scaled, scaled(device=world.device), line(world), [Shard(0)])


@check
@mock.patch("compare.FROZEN", ())
def positions_are_split_with_the_tokens(world):
    for sample, dim in itertools.product(BY_POSITION, range(3)):
        compare(sample, sample(device=world.device), line(world), [Shard(dim)], local=False)
        compare(sample, sample(device=world.device), line(world), [Shard(0)], ("x", "cos"), local=False)
    arguments = BY_POSITION[0](device=world.device)
    given = distribute(arguments, line(world), [Shard(1)], ("x",))
    given["positions"] = distribute_tensor(arguments["positions"], line(world), [Shard(0)])
    with CommDebugMode() as traffic:
        got = BY_POSITION[0].op(**given)
    assert traffic.get_total_counts() == 0
    torch.testing.assert_close(whole(got), BY_POSITION[0].op(**arguments))


@check
def float8_scales_stay_split_if_each_rank_has_a_run_of_rows(world):
    for sample in table.samples(table.FLOAT8_OPS):
        for lead, dim, local in (
            ((5,), 0, True),
            ((1,), 0, True),
            ((4, 5), 0, True),
            ((3, 5), 0, False),
            ((3, 5), 1, False),
        ):
            compare(sample, sample(lead, device=world.device), line(world), [Shard(dim)], local=local)
        torch.compiler.reset()
        compare(sample, sample((4, 5), device=world.device), line(world), [Shard(0)], compiled=True)


@check
def a_write_to_what_backward_reads_is_refused(world):
    def refused():
        return pytest.raises(RuntimeError, match="modified by an inplace operation")

    ops, x = torch.ops.normops, table.Data(device=world.device).randn(4, 8)
    leaf = distribute_tensor(x, line(world), [Shard(0)]).requires_grad_()
    h = leaf * 2
    h += ops.layer_norm(h).tanh()
    with refused():
        h.sum().backward()
    out, stream, _ = ops.dropout_add_rms_norm(leaf, leaf, None, None, 0.0, 1e-5, prenorm=True)
    stream *= 2
    with refused():
        out.sum().backward()

    def gradient(x):  # this writes only what backward does not read
        residual = x * 2
        out, stream, _ = ops.dropout_add_rms_norm(x, residual, None, None, 0.0, 1e-5, prenorm=True)
        residual += 1
        return torch.autograd.grad((out.mul_(3) * stream * residual).sum(), x)[0]

    torch.testing.assert_close(whole(gradient(leaf)), gradient(x.requires_grad_()))

    given = distribute(table.APPEND(device=world.device), line(world), [], ())
    loss = (given["cache"] * torch.ones_like(given["cache"], requires_grad=True)).sum()
    table.APPEND.op(**given)
    with refused():
        loss.backward()


@check
def attention_shards_by_head(world):
    for sample in table.samples([table.entry("hstu_mha"), table.entry("delta_hstu_mha")]):
        compare(sample, sample(device=world.device), line(world), [Shard(1)], ("q", "delta_q", "k", "v"))


@check
def a_paged_cache_shards_by_head(world):
    def by_head(arguments):
        heads = {name: value.dim() - 2 for name, value in arguments.items() if is_float(value)}
        return arguments | {
            n: distribute_tensor(arguments[n], line(world), [Shard(d)]) for n, d in heads.items()
        }

    attend, append = table.Sample(table.entry("paged_hstu_mha")), table.APPEND
    given, want = by_head(append(device=world.device)), append(device=world.device)
    sharded = by_head(attend(device=world.device))
    with CommDebugMode() as communication:
        out = attend.op(**sharded)
        append.op(**given)
    assert communication.get_total_counts() == 0
    torch.testing.assert_close(whole(out), attend.op(**attend(device=world.device)))
    append.op(**want)
    assert torch.equal(whole(given["cache"]), want["cache"])
    with pytest.raises(RuntimeError, match="cache must have the placements"):
        append.op(**given | dict(cache=distribute_tensor(want["cache"], line(world), [Shard(0)])))


def tensor_parallel(sample, mesh, rows):
    """Arguments, and the same with the weights split on the mesh's last dimension, unevenly."""
    arguments = sample((4, 6), device=mesh.device_type)
    arguments |= table.mlp(table.Data((4, 6), device=mesh.device_type), hidden_size=41)
    sharded = distribute(arguments, mesh, rows, ("x", "residual"))
    for name, dim in dict(gate_weight=0, up_weight=0, down_weight=1).items():
        placements = [*[Replicate()] * (mesh.ndim - 1), Shard(dim)]
        sharded[name] = distribute_tensor(arguments[name], mesh, placements, src_data_rank=None)
    return arguments, sharded


def compare_tensor_parallel(sample, mesh, rows, incoming, compiled=False):
    """Returns the traffic."""
    arguments, sharded = tensor_parallel(sample, mesh, rows)

    def placed_cotangent(result, index):
        values = dict(x=cotangent(arguments["x"], index))
        return distribute(values, mesh, incoming, ("x",))["x"]

    module = Wrapped(sample.op, arguments)
    function = (
        module.through(torch.compile(module, fullgraph=True, backend="aot_eager")) if compiled else None
    )
    with torch.enable_grad() if compiled else CommDebugMode() as traffic:
        got = run(sample, sharded, function, cotangent=placed_cotangent)
    assert list(got["result 0"].placements) == rows
    assert [got[f"d{name}_weight"].placements[-1] for name in ("gate", "down")] == [Shard(0), Shard(1)]
    got = {name: whole(value) for name, value in got.items()}
    torch.testing.assert_close(got, run(sample, arguments), rtol=1e-4, atol=1e-4)
    return traffic


@check
def an_mlp_runs_on_tensor_parallel_weights(world):
    for sample in table.samples(table.MLP_OPS):
        traffic = compare_tensor_parallel(sample, line(world), [Replicate()], [Replicate()])
        assert all("all_reduce" in str(op) for op in traffic.get_comm_counts())  # no weight is gathered
        assert traffic.get_total_counts() <= 2
        for rows, incoming in itertools.product([Replicate(), Shard(1)], [Shard(0), Shard(2), Partial()]):
            compare_tensor_parallel(sample, line(world), [rows], [incoming])
        for shape in ((1, world.size), (world.size, 1)):
            placements = [Shard(0), Replicate()]
            compare_tensor_parallel(
                sample, init_device_mesh(world.device.type, shape), placements, placements
            )
        torch.compiler.reset()
        compare_tensor_parallel(sample, line(world), [Shard(1)], [Shard(1)], compiled=True)


@check
def tensor_parallel_weights_refuse_plain_rows(world):
    sample = table.Sample(table.entry("rms_norm_mlp"))
    arguments, sharded = tensor_parallel(sample, line(world), [Shard(1)])
    for name in ("x", "residual"):
        with pytest.raises(RuntimeError, match=f"^{name} must be a DTensor like the weights"):
            sample.op(**sharded | {name: arguments[name]})
    with pytest.raises(RuntimeError, match=r"^x must be a DTensor like the weights"):
        torch.ops.normops.gated_mlp(arguments["x"], *[sharded[f"{n}_weight"] for n in ("gate", "up", "down")])


@check
def tensor_parallel_weights_refuse_double_backward(world):
    for sample in table.samples(table.MLP_OPS):
        _, sharded = tensor_parallel(sample, line(world), [Replicate()])
        x = sharded["x"].requires_grad_()
        with pytest.raises(RuntimeError, match="create_graph must be False"):
            torch.autograd.grad(whole(sample.op(**sharded)).sum(), x, create_graph=True)


@check
def compiled_shards(world):
    for sample in table.samples(BY_ROWS, ("rich",))[::3]:
        torch.compiler.reset()
        compare(sample, sample(device=world.device), line(world), [Shard(0)], compiled=True)


@check
def inference_mode(world):
    """DTensor then sees the public op, and refuses a plain tensor beside its own."""
    for sample in table.samples(BY_ROWS + table.FLOAT8_OPS, ("rich",)):
        arguments = resolve(sample(device=world.device))
        with torch.inference_mode():
            given = distribute(arguments, line(world), [Shard(0)], ROW_TENSORS)
            if given.get("positions") is not None:
                given["positions"] = distribute_tensor(given["positions"], line(world), [Replicate()])
            got = call(sample.op, given)
            want = [comparable(result) for result in call(sample.op, arguments)]
            torch.testing.assert_close([whole(comparable(result)) for result in got], want)


def compare_gradients(model, loss, world):
    loss(alone := copy.deepcopy(model).to(world.device), training.World(world.device)).backward()
    for fsdp in (False, True):
        loss(wrapped := world.wrap(copy.deepcopy(model), fsdp), world).backward()
        got, want = [[whole(p.grad) for p in m.parameters()] for m in (wrapped, alone)]
        assert math.fsum(float(grad.norm()) for grad in want) > 0.1
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@check
def ddp_and_fsdp_give_the_single_processs_gradients(world):
    torch.manual_seed(0)
    batch = next(gpt.batches(4, 16)).to(world.device)
    for parallel in (False, True):
        model = gpt.GPT(gpt.Config(width=32, dropout=0.0, parallel=parallel))
        compare_gradients(model, lambda model, world: gpt.loss(model, world.share(batch)), world)
    for recompute, users in ((False, 5), (True, 5), (False, 1)):  # with one user, a rank has none
        model = recommender.Recommender(recommender.Config(200, dropout=0.0, recompute=recompute))
        histories = ratings.generate(users).users
        compare_gradients(
            model, lambda model, world, batch=histories: fit.loss(model, **fit.inputs(batch, world)), world
        )
    for users in (5, 1):
        model = ranker.Ranker(ranker.RankerConfig(200, dropout=0.0))
        examples = rank.draw(ratings.generate(users).users, 200, random.Random(0))
        compare_gradients(
            model, lambda model, world, e=examples: rank.loss(model, **rank.inputs(e, world)), world
        )


if __name__ == "__main__":
    with training.join(sys.argv[1]) as world:
        for function in CHECKS:
            function(world)
            print(f"passed: {function.__name__}\n", end="", flush=True)
