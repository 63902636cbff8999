"""Arguments of any size and layout for the MLP's ops."""

import table
import torch

GATED, BLOCK = table.samples(table.MLP_OPS, ("base",))
WEIGHTS = ("gate_weight", "up_weight", "down_weight")

# The gate's and the up projection's weights, as views.
LAYOUTS = {
    "stacked": lambda *pair: torch.cat(pair).chunk(2),
    "interleaved": lambda *pair: torch.stack(pair, 1).unbind(1),
    "transposed": lambda *pair: torch.cat(pair).T.contiguous().T.chunk(2),
    "misaligned": lambda *pair: [torch.nn.functional.pad(weight, (1, 7))[:, 1:-7] for weight in pair],
}


def sized_block(rows, width, hidden_size, **options):
    data = table.Data((rows,), width, **options)
    return table.mlp(data, hidden_size) | dict(residual=data.rows(), norm_weight=data.vector())


def laid_out(arguments, layout):
    views = LAYOUTS[layout](arguments["gate_weight"], arguments["up_weight"])
    return arguments | dict(zip(WEIGHTS, views, strict=False))
