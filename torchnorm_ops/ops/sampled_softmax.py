"""The sampled softmax loss of a retrieval model."""

from torch import Tensor

from ..library.family import family
from ..library.public import public_op
from ..meta import sampled_softmax as meta
from ..reference import sampled_softmax as reference

sampled_softmax, _ = family(
    "_sampled_softmax",
    meta,
    reference,
    kernels="gather.sampled_softmax",
    no_gradient=("positives", "negatives"),
)


@public_op("sampled_softmax_loss")
def sampled_softmax_loss(
    queries: Tensor,
    table: Tensor,
    positives: Tensor,
    negatives: Tensor,
    temperature: float = 1.0,
    *,
    normalize: bool = True,
    eps: float = 1e-6,
) -> Tensor:
    """loss[t] = log(exp z(t, positives[t]) + Σ exp z(t, j)) − z(t, positives[t]), over t's other negatives j.

    z(t, j) = queries[t]·table[j] / temperature, and `normalize` divides the row by max(its norm, eps).
    """
    return sampled_softmax(
        meta.Forward(queries, table, positives, negatives, temperature, normalize, eps)
    ).loss
