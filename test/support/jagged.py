"""A row op's sample as jagged nested tensors."""

import torch
from compare import call, resolve

from_jagged = torch.nested.nested_tensor_from_jagged


ROWS, OFFSETS = 9, [0, 2, 2, 6, 9]


def without_indices(arguments):
    """The subset form takes jagged tensors only as the basic form."""
    if "x0_subset" not in arguments:
        return arguments
    plain = dict(residual=arguments["x0"].flip(0), x0_subset=None, out_subset=None)
    return resolve(arguments) | plain | dict(rowscale_const=1.0)


def for_each_row(sample, lead, **options):
    """The sample, with nothing that only some rows share."""
    arguments = without_indices(sample(lead, **options))
    if arguments.get("positions") is not None:
        return arguments | dict(positions=arguments["positions"].expand(lead).contiguous())
    for name in arguments.keys() & {"gate", "scale", "shift", "cos", "sin"}:
        arguments[name] = arguments[name].expand(*lead, arguments[name].shape[-1]).contiguous()
    return arguments


def shared_operands(arguments):
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    if "positions" in tensors:
        return [name for name in tensors if name not in ("x", "positions")]
    return [name for name, t in tensors.items() if "weight" in name or (t.dim() == 1 and name != "rowscale")]


def row_operands(arguments):
    return [
        name for name, v in arguments.items() if torch.is_tensor(v) and name not in shared_operands(arguments)
    ]


def nest(arguments, offsets, lengths=None, dim=1):
    return arguments | {
        name: from_jagged(arguments[name], offsets, lengths, jagged_dim=dim)
        for name in row_operands(arguments)
    }


def on_jagged(function, offsets, lengths=None, dim=1):
    """The function of dense values. It also checks that each result has the first input's structure."""

    def wrapped(**arguments):
        arguments = nest(arguments, offsets, lengths, dim)
        results, first = call(function, arguments), next(iter(arguments.values()))
        jagged = [result for result in results if result is not None]
        if results[0].dtype == torch.float8_e4m3fn:  # whose scales are a dense matrix
            assert not jagged.pop(1).is_nested
        assert all(result.shape[:-1] == first.shape[:-1] for result in jagged)
        return [result.values() if result is not None and result.is_nested else result for result in results]

    return wrapped
