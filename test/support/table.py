"""The table of ops and sample inputs that every generic test runs over. A new op needs a row here."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import oracle
import pytest
import torch

import torchnorm_ops  # noqa: F401
from torchnorm_ops.library.kernel_op import KernelOp

SEED = -(2**62) + 12345  # negative, and with both halves in use


class Heads(NamedTuple):
    count: int
    attn_dim: int
    hidden_dim: int


FEW_HEADS = Heads(count=2, attn_dim=4, hidden_dim=3)
# In 16 bits, hstu_layer's errors and eager's are unrelated. Over few elements, luck decides which is larger.
MANY_HEADS = Heads(count=12, attn_dim=16, hidden_dim=24)


class Data:
    """Makes a sample's tensors. The HSTU ops have `count` tokens."""

    def __init__(self, lead=(3, 5), width=24, dtype=torch.float32, device="cpu", layer_heads=None):
        self.lead, self.count, self.width = tuple(lead), math.prod(lead), width
        self.dtype, self.device = dtype, device
        self.layer_heads = layer_heads or (MANY_HEADS if dtype.itemsize == 2 else FEW_HEADS)
        self.heads = next(heads for heads in (3, 2, 1) if width % heads == 0)
        self.generator = torch.Generator().manual_seed(0)

    def randn(self, *shape, mean=0.0, std=1.0, dtype=None):
        values = torch.randn(shape, generator=self.generator) * std + mean
        return values.to(self.device, dtype or self.dtype)

    def rows(self, dtype=None):
        return self.randn(*self.lead, self.width, mean=0.5, dtype=dtype)

    def vector(self, size=None):
        return self.randn(size or self.width, mean=1.0, std=0.5)

    def subset(self, dtype=torch.int32):
        """Puts the sample's rows in random places of a stream twice as long."""
        index = torch.randperm(2 * self.count, generator=self.generator) + 1
        return index.masked_fill(index > self.count, 0).to(self.device, dtype)

    def offsets(self, shortest=0):
        """Sequences of 7 tokens and one of the rest, then two padding rows. One is empty if it may be."""
        end = max(self.count - 2, 0)
        ends = [*range(7, end - shortest, 7), end]
        return torch.tensor([0] * (1 if shortest else 2) + ends, device=self.device)

    def targets(self, shortest=0):
        return (torch.arange(len(self.offsets(shortest)) - 1, device=self.device) % 3 + 1).int()

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)

    def new_tokens(self):
        """How many queries cached attention has."""
        return (len(self.offsets(shortest=2)) - 1) * min(max(self.count - 2, 0), 2)


@dataclass(frozen=True)
class Entry:
    name: str
    base: Callable  # from Data, the keyword arguments; a callable value is computed from the others
    flags: dict = field(default_factory=dict)  # by name, from Data, a change of arguments
    rich: tuple = ()  # the flags of a second sample, which has most options on
    differentiable: bool = True
    quantizes: bool = False  # whether its first results are float8 values and their scales
    private_op: str | None = None  # the one that its rich sample stands for in the slowest tests
    form: str = ""  # tells an op's second entry from its first
    twin: bool = False  # whether other entries run all its kernel code
    # Which results and gradients, by name, the formula lets depend on values rounded to the input's dtype.
    rounds_inside: Callable = lambda name, arguments: False

    @property
    def op(self):
        return getattr(torch.ops.normops, self.name)

    @property
    def oracle(self):
        return getattr(oracle, self.name)

    def takes(self, name):
        """Whether the op has that argument, or numbered ones such as `weight0`."""
        return any(argument.name.rstrip("01") == name for argument in self.op.default._schema.arguments)


@dataclass(frozen=True)
class Sample:
    entry: Entry
    flags: tuple = ()

    def __call__(self, *args, **kwargs):
        data = Data(*args, **kwargs)
        arguments = self.entry.base(data)
        for flag in self.flags:
            arguments |= self.entry.flags[flag](data)
        return arguments

    def __getattr__(self, name):
        return getattr(self.entry, name)


def on(**values):
    return {name: lambda d, change={name: value}: change for name, value in values.items()}


def gated(d, size=None):
    return dict(
        x=d.rows(),
        u=d.rows(),
        weight=d.vector(size),
        bias=d.vector(size),
        eps=1e-5,
        dropout_ratio=0.25,
        training=True,
        seed=SEED,
    )


def grouped(d):
    return gated(d, d.heads) | dict(num_heads=d.heads, linear_dim=d.width // d.heads)


def plain(d):
    return dict(x=d.rows(), weight=d.vector(), bias=d.vector())


def residual(d):
    return dict(
        x0=d.rows(),
        residual=d.rows(),
        weight=d.vector(),
        bias=d.vector(),
        dropout_p=0.25,
        epsilon=1e-5,
        seed=SEED,
    )


def subset(d):
    return residual(d) | dict(
        residual=d.randn(2 * d.lead[0], *d.lead[1:], d.width),
        x0_subset=d.subset(),
        rowscale_const=1.5,
        out_subset=d.subset(torch.int64),
        out_numrows=lambda a: a["x0"].numel() // d.width,
    )


def parallel(d):
    return dict(
        x0=d.rows(),
        x1=d.rows(),
        residual=d.rows(),
        weight0=d.vector(),
        bias0=d.vector(),
        weight1=d.vector(),
        bias1=d.vector(),
        dropout_p=0.25,
        epsilon=1e-5,
        seed=SEED,
    )


def by_sample(d):
    """A modulator that the rows of each sample share, or all rows if there are no samples."""
    return d.randn(*(size if dim == 0 < len(d.lead) - 1 else 1 for dim, size in enumerate(d.lead)), d.width)


def modulated(d):
    return dict(x=d.rows(), scale=by_sample(d), shift=by_sample(d))


def add_modulated(d):
    return modulated(d) | dict(residual=d.rows(), gate=by_sample(d))


def gated_rms(d):
    return dict(x=d.rows(), gate=d.rows(), weight=d.vector())


def tables(d, pairs, half_tables=False, looked_up=False):
    """For each position, but not each sample. They are no rotation, so that no symmetry can hide a fault.

    Tables that are `looked_up` have 7 rows, and no token has the last.
    """
    shape = *((7,) if looked_up else d.lead[-1:]), pairs if half_tables else 2 * pairs
    made = dict(cos=d.randn(*shape), sin=d.randn(*shape), half_tables=half_tables)
    return made | dict(positions=d.integers(0, 6, *d.lead[-1:]) if looked_up else None)


def two_heads(d):
    return d.randn(*d.lead, 2, d.width, mean=0.5)


def rotary(d):
    return dict(x=two_heads(d), weight=d.vector(), **tables(d, d.width // 2))


def sandwich(d):
    return dict(x=d.rows(), residual=d.rows(), weight0=d.vector(), weight1=d.vector())


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def image(d):
    """The width counts its channels."""
    return dict(x=d.randn(*d.lead[:1], d.width, *d.lead[1:], 3, mean=0.5), weight=d.vector(), bias=d.vector())


def mlp(d, hidden_size=40):
    return dict(
        x=d.rows(),
        gate_weight=d.randn(hidden_size, d.width, std=d.width**-0.5),
        up_weight=d.randn(hidden_size, d.width, std=d.width**-0.5),
        down_weight=d.randn(d.width, hidden_size, std=max(hidden_size, 1) ** -0.5),
    )


def longest(arguments):
    return arguments["seq_offsets"].diff().max().item() + 1


def attention(d):
    q, k, v = d.randn(d.count, 2, 8), d.randn(d.count, 2, 8), d.randn(d.count, 2, 5)
    return dict(max_seq_len=longest, alpha=0.4, q=q, k=k, v=v, seq_offsets=d.offsets())


def cached_attention(d):
    arguments = attention(d) | dict(seq_offsets=d.offsets(shortest=2))
    del arguments["q"]
    return arguments | dict(delta_q=d.randn(d.new_tokens(), 2, 8))


def pages(d):
    """Up to 5 cached tokens for each sequence, in pages of 4. Each has room for its new ones."""
    batch = len(d.offsets()) - 1
    return dict(
        seq_offsets=d.offsets(),
        page_table=torch.randperm(4 * batch, generator=d.generator).view(batch, 4).to(d.device, torch.int32),
        cache_lengths=torch.arange(batch, device=d.device) * 5 % 6,
    )


def paged_attention(d):
    arguments, count = attention(d) | pages(d), 4 * (len(d.offsets()) - 1)
    del arguments["max_seq_len"]
    return arguments | dict(
        scaling_seqlen=9, k_cache=d.randn(count, 4, 2, 8), v_cache=d.randn(count, 4, 2, 5)
    )


def paged_time_bias(d):
    return EXTRAS["time_bias"](d) | dict(time_cache=d.integers(0, 99, 4 * (len(d.offsets()) - 1), 4))


def ranges_and_biases(queries):
    """Flags for an op with that many rows of q. With fewer entries, luck would decide a table's error."""

    def key_ranges(d):
        ends = d.integers(0, 5, queries(d), 2, 2).cumsum(2) + torch.tensor([[-1], [3]], device=d.device)
        return dict(key_ranges=ends)

    def time_bias(d):
        return dict(
            time_bias=d.randn(14),
            time_boundaries=torch.tensor([1, 4, 4, 8, 12, 16, 21, 27, 33, 40, 48, 57, 70], device=d.device),
            query_times=d.integers(0, 99, queries(d)),
            key_times=d.integers(0, 99, d.count),
        )

    return dict(
        key_ranges=key_ranges, position_bias=lambda d: dict(position_bias=d.randn(11)), time_bias=time_bias
    )


def projection(d, heads=FEW_HEADS):
    columns = 2 * heads.count * (heads.attn_dim + heads.hidden_dim)
    return dict(
        x=d.randn(d.count, d.width),
        norm_weight=d.vector(),
        norm_bias=d.vector(),
        norm_eps=1e-6,
        num_heads=heads.count,
        attn_dim=heads.attn_dim,
        hidden_dim=heads.hidden_dim,
        uvqk_weight=d.randn(d.width, columns, std=d.width**-0.5),
        uvqk_bias=d.randn(columns),
    )


def layer_input(d):
    return projection(d) | dict(
        max_seq_len=longest,
        seq_offsets=d.offsets(),
        attn_alpha=0.5,
        causal=True,
        num_targets=None,
        max_attn_len=0,
        contextual_seq_len=0,
        recompute_uvqk_in_backward=False,
        recompute_normed_x_in_backward=False,
        sort_by_length=False,
    )


def layer_output(d):
    return dict(
        attn=d.randn(d.count, d.width),
        u=d.randn(d.count, d.width),
        x=d.randn(d.count, 10),
        norm_weight=d.vector(),
        norm_bias=d.vector(),
        norm_eps=1e-6,
        num_heads=d.heads,
        linear_dim=-1,
        output_weight=d.randn(d.width, 10, std=0.2),
        dropout_ratio=0.25,
        training=True,
        seed=SEED,
    )


def layer_gate(d, group_norm=False):
    size = d.layer_heads.count * (1 if group_norm else d.layer_heads.hidden_dim)
    return dict(output_norm_weight=d.vector(size), output_norm_bias=d.vector(size))


def layer_output_weight(d, blocks):
    return d.randn(blocks * d.layer_heads.count * d.layer_heads.hidden_dim, d.width, std=0.2)


def layer(d):
    return dict(
        {
            name.replace("norm_", "input_norm_"): value
            for name, value in projection(d, d.layer_heads).items()
            if name != "norm_eps"
        },
        seq_offsets=d.offsets(),
        scaling_seqlen=8,
        **layer_gate(d),
        output_weight=layer_output_weight(d, blocks=3),
        dropout_ratio=0.25,
        seed=SEED,
    )


def last_rows(d):
    """All but each sequence's first. In 16 bits it has those too, or luck would decide whose error is larger.

    test_last_rows.py compares fewer rows in 16 bits with the whole layer, whose errors they share.
    """
    queries = (d.offsets().diff() - int(d.dtype.itemsize > 2)).clamp(min=0)
    return layer(d) | dict(query_offsets=offsets_of(queries).int(), query_rows=lambda a: a["x"].shape[0] + 1)


def counts(d, shortest=0):
    """Two or fewer rows for each sequence, which fit in its own."""
    lengths = d.offsets(shortest).diff()
    return torch.minimum(lengths, (torch.arange(len(lengths), device=d.device) + 1) % 3)


def offsets_of(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def batch_of(arguments):
    return next(v for name, v in arguments.items() if "offsets" in name and v is not None).shape[0] - 1


def jagged_concat(d):
    return dict(
        values_left=d.randn(d.count, d.width),
        values_right=d.randn(2 * len(counts(d)), d.width),
        offsets_left=d.offsets(),
        offsets_right=offsets_of(counts(d)).int(),
    )


def jagged_split(d):
    return dict(
        values=d.randn(d.count + 2 * len(counts(d)), d.width),
        total_len_left=lambda a: a["values"].shape[0] - 2 * batch_of(a),
        total_len_right=lambda a: 2 * batch_of(a),
        offsets_left=d.offsets(),
        offsets_right=offsets_of(counts(d)).int(),
    )


def jagged_slice(d):
    return dict(
        values=d.randn(d.count, d.width),
        offsets=d.offsets(),
        starts=(d.offsets().diff() - counts(d)) // 2,
        out_offsets=offsets_of(counts(d)).int(),
        total_len=lambda a: 2 * batch_of(a),
    )


def by_head(base, *names):
    return {"heads": lambda d: {name: base(d)[name].unflatten(1, (d.heads, -1)) for name in names}}


def embeddings(d):
    return dict(
        x=d.randn(d.count, d.width),
        seq_offsets=d.offsets(),
        position_weight=d.randn(6, d.width),
        dropout_ratio=0.25,
        seed=SEED,
    )


def time_embeddings(d):
    return dict(
        time_weight=d.randn(6, d.width),
        time_boundaries=torch.tensor([-20, 0, 9, 9, 40], device=d.device),
        timestamps=d.integers(0, 99, d.count),
    )


def sampled(d):
    """Some negatives repeat or are the positive, the last two tokens are padding, and no token has row 0."""
    positives = d.integers(1, 9, d.count)
    positives[-2:] = -1
    return dict(
        queries=d.randn(d.count, d.width, std=0.5),
        table=d.randn(9, d.width, std=0.5),
        positives=positives,
        negatives=d.integers(1, 9, d.count, 4).int(),
    )


GATE = on(concat_u=True, concat_x=True, silu_u=True, training=False, weight=None, bias=None) | {
    "silu": lambda d: dict(mul_u_activation_type="silu"),
    "sigmoid": lambda d: dict(mul_u_activation_type="sigmoid"),
}
CONCAT = on(concat_ux=True)
ADD = on(prenorm=True, return_dropout_mask=True, weight_offset=1.0, dropout_p=0.0, residual=None)
ROUNDING = {"rounding": lambda d: dict(round_sum=True, round_before_weight=True)}
MODULATED = on(scale=None, shift=None, out_dtype=torch.float32) | {
    "own_scale": lambda d: dict(scale=d.rows()),
    "own_shift": lambda d: dict(shift=d.rows()),
    "weight": lambda d: dict(weight=d.vector()),
    "bias": lambda d: dict(bias=d.vector()),
}
ADD_MODULATED = MODULATED | on(gate=None) | {"own_gate": lambda d: dict(gate=d.rows())}
WEIGHTING = on(weight_offset=1.0, round_before_weight=True)
GATED_RMS = on(
    gate=None, weight=None, norm_before_gate=False, activation="sigmoid", out_dtype=torch.float32
) | {"groups": lambda d: dict(group_size=d.width // d.heads)}
ROTATION = on(interleaved=True) | {
    "partial": lambda d: tables(d, d.width // 3),
    "half_tables": lambda d: tables(d, d.width // 2, half_tables=True),
    "positions": lambda d: tables(d, d.width // 2, looked_up=True),
    "half_tables_by_position": lambda d: tables(d, d.width // 3, half_tables=True, looked_up=True),
}
ROTARY = ROTATION | on(weight=None, across_heads=True)
ROTARY |= {"head_weights": lambda d: dict(weight=d.randn(2, d.width, mean=1.0, std=0.5))}
FLOAT8 = on(weight=None, eps=0.5, power_of_two=True, weight_offset=1.0) | {
    "residual": lambda d: dict(residual=d.rows()),
    "bias": lambda d: dict(bias=d.vector()),
    "groups": lambda d: dict(group_size=math.gcd(d.width, 128)),
    "other_groups": lambda d: dict(group_size=d.width // math.gcd(d.width, 4)),  # which take a second kernel
}
FP32 = on(out_dtype=torch.float32, residual_in_fp32=True)
LAYERSCALE = on(weight=None, bias=None) | {"layerscale": lambda d: dict(layerscale=d.vector())}
ROWSCALE = {"rowscale": lambda d: dict(rowscale=d.randn(*d.lead, mean=1.0))}
HALVES = on(x1=None, weight0=None) | {"one_norm": lambda d: dict(weight1=None, bias1=None)}
MASK = on(max_attn_len=2, contextual_seq_len=2, min_full_attn_seq_len=1, scaling_seqlen=5)
EXTRAS = ranges_and_biases(lambda d: d.count)
TARGETS = {"targets": lambda d: dict(num_targets=d.targets())} | on(causal=False)
PROJECTION = on(silu_qkv=True, norm_weight=None, norm_bias=None, uvqk_bias=None)
RECOMPUTE = on(recompute_uvqk_in_backward=True, recompute_normed_x_in_backward=True, prefill=True)
OUTPUT = on(recompute_y_in_backward=True, silu_u=True, mul_u_activation_type="sigmoid", training=False) | {
    "concat_ux": lambda d: dict(concat_ux=True, output_weight=d.randn(3 * d.width, 10, std=0.2)),
    "group_norm": lambda d: dict(group_norm=True, norm_weight=d.vector(d.heads), norm_bias=d.vector(d.heads)),
}
RECOMPUTE_IN_LAYER = on(recompute_normed_x=True, recompute_uvqk=True, recompute_y=True)
LAYER = on(
    silu_qkv=True,
    alpha=0.9,
    norm_eps=0.01,
    training=False,
    input_norm_weight=None,
    uvqk_bias=None,
    output_norm_bias=None,
) | {
    "output_bias": lambda d: dict(output_bias=d.vector()),
    "concat_ux": lambda d: dict(concat_ux=False, output_weight=layer_output_weight(d, blocks=1)),
    "group_norm": lambda d: dict(group_norm=True, **layer_gate(d, group_norm=True)),
}
RICH_ADD = ("prenorm", "return_dropout_mask", "weight_offset")


def everywhere(name, arguments):
    return True


def before_the_weight(name, arguments):
    return arguments.get("round_before_weight", False)


def in_the_saved_sum(name, arguments):
    return arguments.get("round_sum", False) or (arguments.get("prenorm", False) and name.startswith("d"))


def after_the_sum(name, arguments):
    return name != "result 1"


def dropout_add(norm, form, base, flags, rich=(), **options):
    flags, rich = ADD | FP32 | ROUNDING | flags, (*RICH_ADD, *rich)
    return Entry(
        f"dropout_add_{norm}_norm{form}", base, flags, rich, rounds_inside=in_the_saved_sum, **options
    )


def float8(norm, rich, **options):
    def base(d):
        return dict(x=d.rows(), weight=d.vector())

    return Entry(f"{norm}_norm_fp8", base, FLOAT8, rich, differentiable=False, quantizes=True, **options)


def whole_layer(base, **options):
    # The three values of a head can nearly agree, which a tiny eps would magnify.
    rich = (
        *MASK,
        "targets",
        *EXTRAS,
        "silu_qkv",
        "output_bias",
        "group_norm",
        "norm_eps",
        *RECOMPUTE_IN_LAYER,
    )
    flags = MASK | TARGETS | EXTRAS | LAYER | RECOMPUTE_IN_LAYER
    return Entry("hstu_layer", base, flags, rich, rounds_inside=everywhere, **options)


BASIC = ("", residual, LAYERSCALE | ROWSCALE, ("layerscale", "rowscale"))
SUBSET = ("_subset", subset, LAYERSCALE, ("layerscale",))
PARALLEL = ("_parallel_residual", parallel, HALVES)

TRAINED_NORMS = [
    Entry(
        "layer_norm_mul_dropout",
        gated,
        GATE | CONCAT,
        ("concat_ux", "silu_u", "sigmoid"),
        private_op="_gated_norm",
    ),
    Entry("group_norm_mul_dropout", grouped, GATE | CONCAT, ("concat_ux", "silu")),
    Entry(
        "norm_mul_dropout",
        gated,
        CONCAT | on(training=False) | {"group": lambda d: grouped(d) | dict(group_norm=True)},
        ("group",),
        twin=True,
    ),
    Entry(
        "layer_norm",
        plain,
        on(weight=None, bias=None, eps=0.5, weight_offset=1.0, out_dtype=torch.float32),
        ("weight", "bias"),
    ),
    Entry("swish_layer_norm", plain, on(weight=None, bias=None, eps=0.5), ("weight",)),
    Entry(
        "rms_norm",
        lambda d: dict(x=d.rows(), weight=d.vector()),
        on(weight=None, silu=True, weight_offset=1.0, round_before_weight=True, out_dtype=torch.float32),
        ("silu", "weight_offset", "round_before_weight"),
        private_op="_norm",
        rounds_inside=before_the_weight,
    ),
    # The two norms differ in one constant of one kernel, so the three forms take turns with them.
    dropout_add("layer", *BASIC, private_op="_dropout_add_norm"),
    dropout_add("layer", *SUBSET, twin=True),
    dropout_add("layer", *PARALLEL),
    dropout_add("rms", *BASIC, twin=True),
    dropout_add("rms", *SUBSET),
    dropout_add("rms", *PARALLEL, twin=True),
    Entry("modulated_layer_norm", modulated, MODULATED, ("weight", "bias"), twin=True),
    Entry("modulated_rms_norm", modulated, MODULATED, ("own_scale", "weight")),
    Entry(
        "add_modulated_layer_norm",
        add_modulated,
        ADD_MODULATED,
        ("own_shift", "weight", "bias"),
        private_op="_modulated_norm",
        rounds_inside=after_the_sum,
    ),
    Entry(
        "add_modulated_rms_norm",
        add_modulated,
        ADD_MODULATED,
        ("own_gate", "own_scale", "own_shift"),
        twin=True,
        rounds_inside=after_the_sum,
    ),
    Entry(
        "gated_rms_norm",
        gated_rms,
        GATED_RMS | WEIGHTING,
        ("groups", "norm_before_gate", "weight_offset"),
        private_op="_gated_rms_norm",
        rounds_inside=before_the_weight,
    ),
    Entry(
        "rms_norm_rope",
        rotary,
        ROTARY | WEIGHTING,
        ("across_heads", "head_weights", "partial", "weight_offset"),
        private_op="_rotary_norm",
        rounds_inside=before_the_weight,
    ),
    Entry(
        "sandwich_rms_norm",
        sandwich,
        on(weight0=None, weight1=None) | WEIGHTING,
        (*WEIGHTING,),
        private_op="_sandwich_norm",
        rounds_inside=everywhere,
    ),
]
ROPE_ALONE = Entry(
    "rope",
    lambda d: dict(x=two_heads(d), **tables(d, d.width // 2)),
    ROTATION,
    ("half_tables_by_position",),
    private_op="_rope",
)
FLOAT8_OPS = [
    float8("layer", ("residual", "bias", "other_groups", "weight_offset")),
    float8("rms", ("residual", "groups", "power_of_two"), private_op="_float8_norm"),
]
ROW_OPS = [*TRAINED_NORMS, ROPE_ALONE, *FLOAT8_OPS]
HSTU_OPS = [
    Entry(
        "hstu_mha",
        attention,
        MASK | TARGETS | EXTRAS | on(sort_by_length=True),
        (*MASK, "targets", *EXTRAS),
        private_op="_hstu_attention",
        rounds_inside=everywhere,
    ),
    Entry(
        "delta_hstu_mha",
        cached_attention,
        MASK
        | {"targets": lambda d: dict(num_targets=d.targets(shortest=2))}
        | ranges_and_biases(Data.new_tokens)
        | {"query_offsets": lambda d: dict(query_offsets=offsets_of(counts(d, shortest=2)).int())},
        (*MASK, "targets", *EXTRAS, "query_offsets"),
        rounds_inside=everywhere,
    ),
    Entry(
        "paged_hstu_mha",
        paged_attention,
        MASK | {"targets": TARGETS["targets"]} | EXTRAS | {"time_bias": paged_time_bias},
        (*MASK, "targets", *EXTRAS),
        differentiable=False,
        private_op="_paged_hstu_attention",
        rounds_inside=everywhere,
    ),
    Entry("hstu_compute_uqvk", projection, PROJECTION, ("silu_qkv",), rounds_inside=everywhere),
    Entry(
        "hstu_preprocess_and_attention",
        layer_input,
        MASK | TARGETS | EXTRAS | PROJECTION | RECOMPUTE,
        (*MASK, "targets", *EXTRAS, "silu_qkv", *RECOMPUTE),
        private_op="_hstu_project_and_attend",
        rounds_inside=everywhere,
    ),
    Entry(
        "hstu_compute_output",
        layer_output,
        OUTPUT,
        ("recompute_y_in_backward", "concat_ux", "group_norm"),
        private_op="_hstu_recomputed_output",
        rounds_inside=everywhere,
    ),
    whole_layer(layer, private_op="_hstu_layer"),
    whole_layer(last_rows, private_op="_hstu_last_rows", form="-last_rows"),
]
GATHER_OPS = [
    Entry(
        "concat_2D_jagged",
        jagged_concat,
        on(offsets_right=None) | by_head(jagged_concat, "values_left", "values_right"),
        ("offsets_right", "heads"),
        private_op="_jagged_concat",
    ),
    Entry(
        "split_2D_jagged",
        jagged_split,
        on(offsets_right=None) | by_head(jagged_split, "values"),
        ("heads",),
        private_op="_jagged_split",
    ),
    Entry(
        "slice_2D_jagged",
        jagged_slice,
        by_head(jagged_slice, "values"),
        ("heads",),
        private_op="_jagged_slice",
    ),
    Entry(
        "add_position_embeddings",
        embeddings,
        on(alpha=1.5, training=False)
        | {
            "targets": TARGETS["targets"],
            "times": time_embeddings,
            "query_times": lambda d: time_embeddings(d) | dict(query_times=d.integers(0, 99, len(counts(d)))),
            "cache": lambda d: dict(cache_lengths=counts(d), from_end=False, contextual_seq_len=0),
            "from_end": lambda d: dict(cache_lengths=None, from_end=True, contextual_seq_len=2),
        },
        ("alpha", "targets", "times", "from_end"),
        private_op="_position_embeddings",
    ),
    Entry(
        "sampled_softmax_loss",
        sampled,
        on(temperature=0.25, normalize=False, eps=2.4),  # which is a typical row's norm
        ("temperature", "eps"),
        private_op="_sampled_softmax",
    ),
]
IMAGE = on(weight=None, bias=None, eps=0.5, silu=True) | {
    "last": lambda d: dict(x=channels_last(image(d)["x"]))
}
MODULATION = {name: lambda d, name=name: {name: d.randn(d.lead[0], d.width)} for name in ("scale", "shift")}
SPATIAL_OPS = [
    Entry(
        "group_norm",
        lambda d: image(d) | dict(num_groups=d.heads),
        IMAGE | MODULATION,
        ("last", "silu", *MODULATION),
        private_op="_group_norm",
    ),
    Entry("channel_norm", image, IMAGE | on(center=False), ("silu", "center"), private_op="_channel_norm"),
]
MLP_OPS = [
    Entry(
        "gated_mlp",
        mlp,
        on(activation="gelu_tanh") | {"narrower": lambda d: dict(down_weight=d.randn(8, 40, std=0.15))},
        ("activation", "narrower"),
        rounds_inside=everywhere,
    ),
    Entry(
        "rms_norm_mlp",
        lambda d: mlp(d) | dict(residual=d.rows(), norm_weight=d.vector()),
        on(residual=None, norm_weight=None, eps=0.5, activation="gelu_tanh", weight_offset=1.0),
        ("residual", "eps", "activation", "weight_offset"),
        private_op="_gated_mlp",
        rounds_inside=everywhere,
    ),
]
OPS = ROW_OPS + SPATIAL_OPS + MLP_OPS + HSTU_OPS + GATHER_OPS
# It returns nothing and takes any dtype, so it has tests of its own: test_append.py.
APPEND = Sample(
    Entry(
        "append_to_cache",
        lambda d: pages(d) | dict(cache=paged_attention(d)["k_cache"], values=d.randn(d.count, 2, 8)),
        {"targets": TARGETS["targets"]},
    ),
    ("targets",),
)
DIFFERENTIABLE = [entry for entry in OPS if entry.differentiable]
RANDOM = [entry for entry in OPS if entry.takes("seed")]
# The row op and the attention op that stand for all in the quick tier of a test that is marked `crossing`.
REPRESENTATIVES = ("dropout_add_layer_norm", "hstu_mha")
KERNEL_OPS = [op for op in gc.get_objects() if issubclass(type(op), KernelOp)]


def forms(entries=OPS):
    """Enough entries to run all the kernels' code, for tests that are slow in the kernels."""
    return [entry for entry in entries if not entry.twin]


def one_per_private_op(entries=OPS):
    """For tests that are slow in PyTorch's compilers."""
    return [entry for entry in entries if entry.private_op]


def registered_names():
    return [name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if "normops::" in name]


def entry(name, form=""):
    return next(entry for entry in OPS if (entry.name, entry.form) == (name, form))


def samples(entries=OPS, kinds=("base", "rich")):
    return [Sample(entry, entry.rich if kind == "rich" else ()) for entry in entries for kind in kinds]


def each(entries=OPS, kinds=("base", "rich")):
    """Run a test for every sample of these ops."""
    cases = samples(entries, kinds)
    return pytest.mark.parametrize(
        "sample", cases, ids=[s.name + s.form + "-rich" * bool(s.flags) for s in cases]
    )


def each_rich(entries=OPS):
    return each(entries, ("rich",))


# No saved program names these. The first two decompose further, and only private ops call the others.
PIECES = ("_append_to_cache", "_append_to_cache_view", "_norm_and_skip", "_product_and_silu", "_silu")
PIECES += ("_mlp_activation", "_mlp_gated", "_mlp_with_skip")
PRIVATE_FORWARDS = sorted(
    n for n in registered_names() if n.startswith("_") and not n.endswith("_backward") and n not in PIECES
)
