"""Position and time embeddings for a jagged batch."""

from torch import Tensor

from ..library.family import family
from ..library.lowering import EMBEDDED
from ..library.public import public_op
from ..library.seed import draw_seed
from ..meta import embeddings as meta
from ..meta.checks import check_probability
from ..meta.common import SymInt
from ..reference import embeddings as reference

embed, _ = family(
    "_position_embeddings",
    meta,
    reference,
    kernels="gather.embeddings",
    lowering=EMBEDDED.without_onnx(),
    no_gradient=meta.INTEGER_INPUTS,
)


@public_op("add_position_embeddings")
def add_position_embeddings(
    x: Tensor,
    seq_offsets: Tensor,
    position_weight: Tensor,
    *,
    alpha: float = 1.0,
    from_end: bool = False,
    num_targets: Tensor | None = None,
    contextual_seq_len: int = 0,
    cache_lengths: Tensor | None = None,
    time_weight: Tensor | None = None,
    time_boundaries: Tensor | None = None,
    timestamps: Tensor | None = None,
    query_times: Tensor | None = None,
    dropout_ratio: float = 0.0,
    training: bool = True,
    seed: SymInt | None = None,
) -> Tensor:
    """out[i] = drop(alpha·x[i] + position_weight[pos(i)] + time_weight[bin(i)])

    docs/recommenders.md defines a token's position and its time bin.
    """
    check_probability("dropout_ratio", dropout_ratio)
    p = dropout_ratio if training else 0.0
    a = meta.Forward(
        x,
        seq_offsets,
        position_weight,
        alpha=alpha,
        from_end=from_end,
        num_targets=num_targets,
        contextual_seq_len=contextual_seq_len,
        cache_lengths=cache_lengths,
        time_weight=time_weight,
        time_boundaries=time_boundaries,
        timestamps=timestamps,
        query_times=query_times,
        p=p,
        seed=draw_seed(seed, p, x),
    )
    return embed(a).out
