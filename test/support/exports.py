"""Exporting samples, and reading the exported programs."""

import io

import torch
from compare import Wrapped, comparable
from torch.export import Dim


class Everything(torch.nn.Module):
    """Many samples as one graph. It takes a tuple of inputs for each."""

    def __init__(self, samples):
        super().__init__()
        self.samples = samples
        self.parts = torch.nn.ModuleList([Wrapped(sample.op, sample()) for sample in samples])

    def inputs(self, rows, **options):
        return tuple(
            part.inputs(s((rows,), **options)) for part, s in zip(self.parts, self.samples, strict=True)
        )

    def forward(self, *inputs):
        return [
            [comparable(r) for r in part(*tensors) if r is not None]
            for part, tensors in zip(self.parts, inputs, strict=True)
        ]

    def export(self, strict=False, **options):
        """Every size that differs between two row counts is dynamic."""
        example, shapes = self.inputs(37, **options), torch.export.ShapesCollection()
        for tensors, others in zip(example, self.inputs(50), strict=True):
            for tensor, other in zip(tensors, others, strict=True):
                shapes[tensor] = {0: Dim.DYNAMIC} if tensor.shape != other.shape else {}
        return torch.export.export(self, example, dynamic_shapes=shapes, strict=strict)


def targets(program):
    return {
        str(node.target).split(".")[1]
        for node in program.graph.nodes
        if str(node.target).startswith("normops.")
    }


def saved_and_loaded(program):
    torch.export.save(program, buffer := io.BytesIO())
    return torch.export.load(io.BytesIO(buffer.getvalue()))


def decomposed(module, inputs):
    return torch.export.export(module, inputs).run_decompositions().module()
