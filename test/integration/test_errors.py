"""Bad arguments: each error names the argument, and reads the same for real and fake tensors."""

import pytest
import table
import torch
from compare import resolve, run
from errors import faked, message
from snapshot import assert_snapshot
from table import each, each_rich
from torch._subclasses.fake_tensor import FakeTensorMode

ones, index = torch.ones, torch.tensor
TIMES = dict(
    time_bias=ones(3), time_boundaries=index([1, 5]), query_times=torch.arange(15), key_times=torch.arange(15)
)

BAD_ARGUMENTS = {
    "layer_norm_mul_dropout": [
        dict(x=ones(())),
        dict(x=ones(3, 0)),
        dict(x=ones(1).expand(2**20 + 1)),
        dict(x=None),
        dict(u=None),
        dict(u=ones(5, 24)),
        dict(weight=ones(23)),
        dict(bias=ones(1, 24)),
        dict(bias=ones(24, dtype=torch.int64)),
        dict(eps=-1.0),
        dict(eps=float("nan")),
        dict(dropout_ratio=1.5),
        dict(dropout_ratio=-0.1, training=False),
        dict(mul_u_activation_type="relu"),
    ],
    "group_norm_mul_dropout": [
        dict(num_heads=0),
        dict(num_heads=5),
        dict(linear_dim=7),
        dict(weight=ones(24)),
    ],
    "rms_norm": [dict(out_dtype=torch.int8)],
    "dropout_add_layer_norm": [
        dict(residual=ones(15, 24)),
        dict(rowscale=ones(14)),
        dict(layerscale=ones(2)),
        dict(dropout_p=float("nan")),
        dict(epsilon=-1.0),
    ],
    "dropout_add_rms_norm_subset": [
        dict(x0_subset=None),
        dict(out_subset=None),
        dict(x0_subset=ones(30)),
        dict(out_subset=ones(29, dtype=torch.int32)),
        dict(residual=ones(5, 5, 24)),
        dict(out_numrows=-5),
        dict(out_numrows=7),
        dict(out_numrows=100),
        dict(x0=ones(7, 5, 24)),
    ],
    "dropout_add_rms_norm_parallel_residual": [
        dict(x1=ones(3, 5, 24, dtype=torch.float16)),
        dict(weight0=ones(2)),
        dict(weight1=None),
    ],
    "add_modulated_layer_norm": [
        dict(residual=None),
        dict(residual=ones(3, 1, 24)),
        dict(gate=ones(3, 24)),
        dict(gate=ones(1)),
        dict(scale=ones(5, 24)),
        dict(scale=ones(2, 1, 24)),
        dict(shift=ones(1, 3, 1, 24)),
        dict(shift=ones(())),
        dict(shift=ones(1, 5, 24, dtype=torch.int32)),
    ],
    "gated_rms_norm": [
        dict(gate=ones(24)),
        dict(group_size=0),
        dict(group_size=-2),
        dict(group_size=7),
        dict(group_size=8, weight=ones(8)),
        dict(activation="swish"),
    ],
    "rms_norm_rope": [
        dict(x=ones(24)),
        dict(x=ones(3, 5, 0, 24)),
        dict(x=ones(1).expand(3, 5, 2**16, 24), across_heads=True),
        dict(weight=ones(24, 2)),
        dict(weight=ones(1, 24)),
        dict(cos=None),
        dict(cos=ones(())),
        dict(cos=ones(3, 24)),
        dict(cos=ones(3, 5, 1, 24)),
        dict(cos=ones(5, 23), sin=ones(5, 23)),
        dict(cos=ones(5, 26), sin=ones(5, 26)),
        dict(sin=ones(5, 12)),
        dict(half_tables=True),
        dict(positions=torch.arange(4)),
    ],
    "rope": [
        dict(x=ones(24)),
        dict(cos=ones(3, 24)),
        dict(cos=ones(5, 23), sin=ones(5, 23)),
        dict(cos=ones(5, 13), sin=ones(5, 13), half_tables=True),
        dict(positions=ones(5)),
        dict(positions=torch.arange(3)),
        dict(positions=ones(3, 5, 1, dtype=torch.int32)),
        dict(positions=torch.arange(5), cos=ones(1, 5, 24)),
        dict(positions=torch.arange(5), sin=ones(())),
        dict(positions=torch.arange(5), sin=ones(6, 24)),
    ],
    "rms_norm_fp8": [
        dict(x=ones(3, 5, 24).to(torch.float8_e4m3fn)),
        dict(residual=ones(15, 24)),
        dict(bias=ones(3)),
        dict(eps=-1.0),
        dict(group_size=0),
        dict(group_size=128),
    ],
    "sandwich_rms_norm": [dict(residual=None), dict(residual=ones(24)), dict(weight1=ones(3, 24))],
    "gated_mlp": [
        dict(gate_weight=ones(24)),
        dict(gate_weight=ones(24, 40)),
        dict(up_weight=ones(39, 24)),
        dict(down_weight=ones(40, 24)),
        dict(activation="gelu"),
    ],
    "rms_norm_mlp": [dict(down_weight=ones(8, 40)), dict(norm_weight=ones(40)), dict(eps=-1.0)],
    "hstu_mha": [
        dict(q=ones(15, 16)),
        dict(q=ones(15, 2, 257)),
        dict(k=ones(15, 2, 9)),
        dict(v=ones(14, 2, 5)),
        dict(v=ones(15, 2, 5, dtype=torch.float16)),
        dict(seq_offsets=ones(3)),
        dict(seq_offsets=ones(0, dtype=torch.int64)),
        dict(num_targets=index([1])),
        dict(max_seq_len=-1),
        dict(max_attn_len=-1),
        dict(contextual_seq_len=-1),
        dict(min_full_attn_seq_len=-1),
        dict(dropout_pr=0.1),
        dict(key_ranges=ones(15, 2, dtype=torch.int32)),
        dict(key_ranges=ones(15, 0, 2, dtype=torch.int32)),
        dict(key_ranges=ones(15, 5, 2, dtype=torch.int32)),
        dict(key_ranges=ones(14, 1, 2, dtype=torch.int32)),
        dict(key_ranges=ones(15, 1, 2)),
        dict(position_bias=ones(2, 5)),
        dict(position_bias=ones(0)),
        dict(time_bias=ones(3)),
        TIMES | dict(time_bias=None),
        TIMES | dict(time_bias=ones(2)),
        TIMES | dict(time_bias=ones(1026), time_boundaries=torch.arange(1025)),
        TIMES | dict(time_boundaries=index([[1, 5]])),
        TIMES | dict(query_times=torch.arange(15.0)),
        TIMES | dict(key_times=torch.arange(15, dtype=torch.int32)),
        TIMES | dict(key_times=torch.arange(14)),
    ],
    "delta_hstu_mha": [
        dict(delta_q=ones(3, 2, 8)),
        dict(delta_q=ones(16, 2, 8)),
        TIMES,
        dict(query_offsets=index([0, 4])),
    ],
    "paged_hstu_mha": [
        dict(scaling_seqlen=0),
        dict(k_cache=ones(48, 2, 8)),
        dict(k_cache=ones(12, 0, 2, 8)),
        dict(v_cache=ones(12, 5, 2, 5)),
        dict(page_table=index([0, 1, 2])),
        dict(page_table=ones(2, 4, dtype=torch.int32)),
        TIMES,
        dict(time_cache=ones(12, 4, dtype=torch.int64)),
    ],
    "append_to_cache": [
        dict(cache=ones(12)),
        dict(cache=None),
        dict(cache=ones(12, 0, 2, 8)),
        dict(cache=ones(4, 2, 8).expand(12, -1, -1, -1)),
        dict(cache=ones(12, 4, 2, 8, requires_grad=True)),
        dict(values=ones(15, 16)),
        dict(values=ones(15, 2, 9)),
        dict(values=ones(15, 2, 8, dtype=torch.float16)),
        dict(cache_lengths=index([1, 2])),
        dict(cache_lengths=ones(3)),
        dict(num_targets=index([1])),
    ],
    "hstu_compute_uqvk": [dict(x=ones(3, 5, 24)), dict(attn_dim=300), dict(uvqk_weight=ones(28, 24))],
    "hstu_compute_output": [dict(x=ones(14, 10)), dict(concat_ux=True), dict(group_norm=True)],
    "hstu_layer": [
        dict(scaling_seqlen=-1),
        dict(attn_dim=0),
        dict(
            num_heads=2**20, attn_dim=1, hidden_dim=2, uvqk_weight=ones(1).expand(24, 6 << 20), uvqk_bias=None
        ),
        dict(input_norm_bias=ones(6)),
        dict(concat_ux=False),
        dict(group_norm=True),
        dict(output_bias=ones(6)),
        dict(dropout_ratio=2.0),
        dict(query_rows=3),
        dict(query_offsets=index([0, 1]), query_rows=1),
        dict(query_offsets=index([0, 0, 0, 0]), query_rows=-1),
    ],
    "concat_2D_jagged": [
        dict(values_left=ones(())),
        dict(values_right=None),
        dict(values_right=ones(6, 23)),
        dict(values_right=ones(6, 3, 8)),
        dict(values_right=ones(6, 24, dtype=torch.float16)),
        dict(offsets_left=None, offsets_right=None),
        dict(offsets_left=ones(0, dtype=torch.int64)),
        dict(offsets_right=index([0, 1])),
    ],
    "split_2D_jagged": [dict(total_len_left=-1), dict(total_len_right=-1), dict(offsets_left=ones(4))],
    "slice_2D_jagged": [dict(total_len=-1), dict(starts=index([0])), dict(out_offsets=index([[0, 1]]))],
    "add_position_embeddings": [
        dict(x=ones(3, 5, 24)),
        dict(position_weight=ones(24)),
        dict(position_weight=ones(0, 24)),
        dict(contextual_seq_len=2),
        dict(contextual_seq_len=-1, from_end=True),
        dict(cache_lengths=index([1, 2, 3]), from_end=True),
        dict(cache_lengths=index([1])),
        dict(time_weight=ones(3, 24)),
        dict(query_times=index([1, 2, 3])),
        dict(time_weight=ones(2, 24), time_boundaries=index([1, 5]), timestamps=torch.arange(15)),
        dict(time_weight=ones(3, 24), time_boundaries=index([1, 5]), timestamps=torch.arange(15.0)),
        dict(dropout_ratio=2.0),
    ],
    "sampled_softmax_loss": [
        dict(queries=ones(3, 5, 24)),
        dict(table=ones(24)),
        dict(table=ones(1).expand(2**31, 24)),
        dict(negatives=index([1, 2])),
        dict(negatives=ones(14, 4, dtype=torch.int64)),
        dict(temperature=0.0),
        dict(temperature=float("nan")),
        dict(eps=-1.0),
    ],
}
# Only the reference's messages can give these values. test_bad_values.py has the other paths.
BAD_VALUES = {
    "rope": [dict(positions=index([0, 1, 5, 2, 3])), dict(positions=index([[0], [-1], [0]]))],
    "dropout_add_layer_norm_subset": [
        dict(x0_subset=torch.arange(30)),
        dict(out_subset=index([*range(1, 15), 14, *[0] * 15])),
    ],
    "hstu_mha": [
        dict(max_seq_len=0),
        dict(seq_offsets=index([1, 5])),
        dict(seq_offsets=index([0, 16])),
        dict(seq_offsets=index([0, 9, 5])),
        dict(num_targets=index([0, -1, 0])),
        TIMES | dict(time_boundaries=index([5, 1])),
    ],
    "delta_hstu_mha": [
        dict(seq_offsets=index([0, 1, 13])),
        dict(query_offsets=index([1, 2, 3])),
        dict(query_offsets=index([0, 3, 2])),
        dict(query_offsets=index([0, 2, 5])),
        dict(query_offsets=index([0, 2, 4]), seq_offsets=index([0, 1, 13])),
    ],
    "hstu_layer": [
        dict(query_offsets=index([0, 1, 2, 3]), query_rows=3),
        dict(query_offsets=index([0, 0, 2, 4]), query_rows=3),
    ],
    "concat_2D_jagged": [
        dict(offsets_left=index([1, 2, 3, 4])),
        dict(offsets_left=index([0, 9, 5, 13])),
        dict(offsets_right=index([0, 1, 2, 7])),
        dict(offsets_right=None, values_right=ones(7, 24)),
    ],
    "split_2D_jagged": [dict(values=ones(13, 24)), dict(total_len_left=12)],
    "slice_2D_jagged": [dict(starts=index([0, 6, 0])), dict(total_len=1)],
    "add_position_embeddings": [dict(num_targets=index([0, -1, 0]))],
    "sampled_softmax_loss": [dict(positives=torch.arange(15)), dict(negatives=torch.full((15, 1), -1))],
    **{
        name: [
            dict(cache_lengths=index([0, -1, 0])),
            dict(cache_lengths=index([0, 17, 0])),
            dict(page_table=index([[0, 1, 2, 3], [4, 12, 6, 7], [8, 9, 10, 11]])),
            dict(page_table=index([[0, 1, 2, 3], [4, -1, 6, 7], [8, 9, 10, 11]])),
        ]
        for name in ("paged_hstu_mha", "append_to_cache")
    },
}


GIVE_A_SIZE = (
    "seq_offsets",
    "offsets",
    "offsets_left",
    "x0_subset",
    "v",
    "x",
    "time_boundaries",
    "page_table",
    "negatives",
)


def fake_message(op, arguments):
    with FakeTensorMode() as mode:
        return message(op, faked(arguments, mode))


def test_messages():
    lines = []
    for cases in (BAD_ARGUMENTS, BAD_VALUES):
        for name, changes in cases.items():
            sample = table.APPEND if name == table.APPEND.name else table.Sample(table.entry(name))
            for change in changes:
                arguments = resolve(sample()) | change
                lines.append(f"{name}: {message(sample.op, arguments)}\n")
                assert cases is BAD_VALUES or fake_message(sample.op, arguments) == message(
                    sample.op, arguments
                )
    assert_snapshot("errors.txt", "".join(lines))


@each_rich()
@pytest.mark.parametrize("spoil", ["dtype", "device", "shape"])
def test_every_tensor_is_checked_under_its_own_name(sample, spoil, backend):
    arguments = resolve(sample(device=backend.device))
    tensors = [name for name, value in arguments.items() if torch.is_tensor(value)]
    first = tensors[0] if "delta_q" not in tensors else "delta_q"
    for name in tensors:
        value = arguments[name]
        if spoil == "dtype":
            if name in ("values", "values_left"):  # which may have any
                continue
            value = value.to(torch.int16)
        elif name == first or (name in GIVE_A_SIZE and spoil == "shape"):
            continue  # the others are measured against it
        elif spoil == "device":
            value = value.to("cpu" if backend.device == "cuda" else "meta")
        else:
            value = torch.cat([value, value], -1)
        assert message(sample.op, arguments | {name: value}).startswith(f"{name} must "), name


def test_a_slice_needs_its_starts(backend):
    sample = table.Sample(table.entry("slice_2D_jagged"))
    arguments = resolve(sample(device=backend.device)) | dict(starts=None)
    assert message(sample.op, arguments) == "starts must be a tensor, got None"


@each(table.ROW_OPS + table.SPATIAL_OPS, ("base",))
def test_a_sparse_input_is_refused(sample, backend):
    arguments = sample(device=backend.device)
    name = next(iter(arguments))
    got = message(sample.op, arguments | {name: arguments[name].to_sparse()})
    assert got == f"{name} must be dense, got a sparse tensor"


@each([entry for entry in table.OPS if not entry.differentiable], ("base",))
def test_an_op_for_inference_has_no_backward(sample, backend):
    with pytest.raises(RuntimeError, match=f"{sample.name}.* serves? inference and ha(s|ve) no backward"):
        run(table.Sample(table.entry("hstu_mha")), sample(device=backend.device), sample.op)
