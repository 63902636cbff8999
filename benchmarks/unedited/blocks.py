"""Each fusion of the backend alone, to show where it beats Inductor.

A norm sits between thin matmuls. They cost little, but Inductor treats them as it does a model's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import measure
from .contenders import Built, Case

THIN = 64


def rms(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Block(nn.Module):
    """Its inputs are parameters too, so that training takes their gradients."""

    def __init__(self, step: Callable[["Block"], Tensor], rows: int, width: int) -> None:
        super().__init__()
        self.step, self.width = step, width
        self.thin, self.stream = (nn.Parameter(torch.randn(1, rows, size)) for size in (THIN, width))
        self.weight, self.other, self.gate, self.scale = (nn.Parameter(torch.randn(width)) for _ in range(4))
        self.into, self.beside = (nn.Linear(THIN, width, bias=False) for _ in range(2))
        self.readers = nn.ModuleList(nn.Linear(width, THIN, bias=False) for _ in range(2))
        sizes = [(width, 3 * width), (width, 3 * width), (3 * width, width)] if "mlp" in step.__name__ else []
        self.mlp = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in sizes)
        self.cos, self.sin = (nn.Buffer(torch.randn(rows, 128)) for _ in range(2))

    def forward(self) -> Tensor:
        return self.step(self)

    def branch(self) -> Tensor:
        return self.into(self.thin)

    def read(self, normed: Tensor, stream: Tensor | None = None) -> Tensor:
        """Like a model, it projects the normed rows more than once, and needs the stream again."""
        out = self.readers[0](normed) * self.readers[1](normed)
        return out if stream is None else self.beside(out) + stream


def add_and_layer_norm(b: Block) -> Tensor:
    stream = b.stream + b.branch()
    return b.read(F.layer_norm(stream, [b.width], b.weight, b.other), stream)


def add_and_rms_norm(b: Block) -> Tensor:
    stream = b.stream + b.branch()
    return b.read(rms(stream, b.weight), stream)


def sandwich_norm(b: Block) -> Tensor:
    stream = b.stream + rms(b.branch(), b.other)
    return b.read(rms(stream, b.weight), stream)


def adaptive_norm(b: Block) -> Tensor:
    return b.read(
        F.layer_norm(b.stream, [b.width]) * (1 + b.scale[None, None]) + b.other[None, None], b.stream
    )


def add_and_adaptive_norm(b: Block) -> Tensor:
    stream = b.stream + b.gate[None, None] * b.branch()
    return b.read(F.layer_norm(stream, [b.width]) * (1 + b.scale[None, None]) + b.other[None, None], stream)


def gated_norm(b: Block) -> Tensor:
    x, gate = (rows.unflatten(-1, (-1, 128)) for rows in (b.branch(), b.beside(b.thin)))
    return b.read((rms(x, b.weight[:128]) * F.silu(gate)).flatten(2))


def norm_and_rotation(b: Block) -> Tensor:
    q = rms(b.branch().unflatten(-1, (-1, 128)), b.weight[:128]).transpose(1, 2)
    return q * b.cos + torch.cat([-q[..., 64:], q[..., :64]], -1) * b.sin


def gated_mlp(b: Block, x: Tensor | None = None) -> Tensor:
    x = b.stream if x is None else x
    return b.mlp[2](F.silu(b.mlp[0](x)) * b.mlp[1](x))


def mlp_block(b: Block) -> Tensor:
    stream = b.stream + b.branch()
    return stream + gated_mlp(b, rms(stream, b.weight))


def _block(step: Callable[[Block], Tensor], rows: int, width: int, shallow: bool) -> Built:
    block = Block(step, rows, width).bfloat16()
    return block, block


def _residual_block(shape: tuple[int, ...], shallow: bool) -> Built:
    from diffusers.models import resnet

    kind: Any = resnet.ResnetBlock2D
    blocks = nn.ModuleList(kind(in_channels=shape[1], temb_channels=None) for _ in range(2))
    model, x = _Chain(blocks).bfloat16(), torch.randn(shape, dtype=torch.bfloat16)
    return model, lambda: model(x)


class _Chain(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        for block in self:
            x = block(x, None)
        return x


WIDTHS = {
    add_and_layer_norm: 1024,
    add_and_rms_norm: 4096,
    sandwich_norm: 2560,
    adaptive_norm: 3072,
    add_and_adaptive_norm: 3072,
    gated_norm: 4096,
    norm_and_rotation: 2048,
    gated_mlp: 2048,
    mlp_block: 2048,
}
BUILDERS = {
    f"{step.__name__.replace('_', ' ')}, {rows}×{width}": functools.partial(_block, step, rows, width)
    for step, width in WIDTHS.items()
    for rows in (8, 512, 2048, 16384)
} | {
    f"group norm and SiLU, {'×'.join(map(str, shape))}": functools.partial(_residual_block, shape)
    for shape in ((2, 640, 32, 32), (8, 320, 64, 64), (1, 256, 512, 512))
}
CASES = [
    Case(
        f"{name}, {'training' if trains else 'inference'}",
        build,
        ("compile", "backend everywhere"),
        trains,
        functools.partial(measure.graph_time, calls=4),
    )
    for name, build in BUILDERS.items()
    for trains in (False, True)
]
