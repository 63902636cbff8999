"""The sampled softmax, which stores an embedding for every negative of every token."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
    real = positives[:, None] >= 0
    items = torch.cat([positives[:, None], negatives], 1) * real
    embeddings = F.embedding(items, F.normalize(table, dim=1, eps=eps) if normalize else table)
    logits = (embeddings @ queries.where(real, 0).to(table.dtype)[:, :, None]).squeeze(2)
    logits = logits.to(torch.promote_types(queries.dtype, torch.float32)) / temperature
    repeats_positive = F.pad(negatives == positives[:, None], (1, 0)) & real
    losses = logits.masked_fill(repeats_positive, -torch.inf).logsumexp(1) - logits[:, 0]
    return losses.where(real[:, 0], 0)
