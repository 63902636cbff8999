"""The whole layer's forward: the same steps for the kernels, the compilers and the CPU."""

from typing import Any

from torch import Tensor

from ...meta import mul_dropout as gate_meta
from ...meta.common import Empty, Launch
from ...meta.hstu import layer as meta
from ...meta.hstu.layer_steps import NormAndSkip
from ..mul_dropout import mul_dropout
from . import projection
from .layer_steps import norm_and_skip
from .steps import AS_OPS, PreparedSteps, Steps
from .uvqk_views import u_and_vqk

_NO_BUFFERS = meta.Results._make([None] * len(meta.Results._fields))


def gate_arguments(a: meta.Forward, attn: Any, u: Tensor, kind: Any = gate_meta.Forward, **more: Any) -> Any:
    """`u` has not been through its silu."""
    return kind(
        attn,
        u,
        a.output_norm_weight,
        a.output_norm_bias,
        seed=a.seed,
        p=a.p,
        eps=a.norm_eps,
        heads=a.num_heads if a.group_norm else None,
        concat_u=a.concat_ux,
        concat_x=a.concat_ux,
        silu_u=True,
        activation="silu",
        **more,
    )


def forward(a: meta.Forward, steps: Steps = AS_OPS, into: Any = _NO_BUFFERS) -> meta.Results:
    """`steps` says how they run: as ordinary ops, or straight `into` the layer's results."""
    norm_arguments = projection.norm_arguments(a, NormAndSkip, skip_bias=a.output_bias)
    normed_x, stats, skip = steps.run(norm_and_skip, norm_arguments, into.normed_x, into.stats, into.out)
    uvqk, silu_vqk = projection.project(a, normed_x, steps, (into.uvqk, into.silu_vqk))
    u, vqk = u_and_vqk(a, uvqk)
    attn = projection.attend(a, projection.activated(a, vqk, silu_vqk), steps, into.attn)
    y, gate_stats = steps.run(mul_dropout, gate_arguments(a, attn, u), into.y, into.gate_stats)
    out = steps.add_matmul(skip, y, a.output_weight)
    return meta.Results(out, normed_x, stats, uvqk, silu_vqk, attn, y, gate_stats)


def prepare(a: meta.Forward) -> Launch:
    steps = PreparedSteps()

    def launch(a: meta.Forward, results: meta.Results, empty: Empty) -> None:
        # With fewer than two tokens, u passes for contiguous, so what is prepared then suits no other call.
        forward(a, steps if a.x.shape[0] > 1 else PreparedSteps(), results)

    return launch
