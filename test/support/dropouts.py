"""A function whose result shows its dropout masks."""

import torch
from compare import assert_same

ops = torch.ops.normops


def two_dropouts(x):
    """Each result is its mask over 1 - p, and so is its share of x's gradient."""
    ones = torch.ones_like(x[0])
    gated = ops.layer_norm_mul_dropout(x.detach(), x, ones * 0, ones, 1e-5, 0.5, True)
    return gated + 3 * ops.dropout_add_layer_norm(x, None, None, None, 0.5, 1e-5, prenorm=True)[1]


def assert_backward_uses_the_forwards_masks(function, device):
    x = torch.ones(8, 64, device=device, requires_grad=True)
    y = function(x)
    (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert y.unique().tolist() == [0, 2, 6, 8]
    assert_same(grad, y.detach())
