"""Whose turn it is to add to a tile of dq. This is plain Triton, so that the interpreter can test it.

The blocks of keys that visit a tile of queries are consecutive ones of the history, and its own if that has
only targets. They take their turns from the last to the first. Block b's turn has the number b + 1, but the
first turn of all has 0, and so does what follows the last.
"""

import triton
import triton.language as tl

from ..tile.mask import history_end
from ..tile.schedule import index_at, query_schedule


@triton.jit
def turn_at(first_query, first_key, rule, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """For a block of keys and a tile of queries that it visits: the number of its turn, and of the next."""
    history = history_end(rule)
    has_later_block = first_query >= first_key + BLOCK
    if rule.context is not None:
        has_later_block |= (first_query < rule.context) & (first_key + BLOCK < history)
    earlier = tl.minimum(first_key // BLOCK, tl.cdiv(history, BLOCK)) - 1
    of_earlier = query_schedule(earlier * BLOCK, None, rule, BLOCK, STEP, CAUSAL=True)
    has_earlier_block = (earlier >= 0) & (first_query <= index_at(of_earlier.steps - 1, of_earlier, STEP))
    return tl.where(has_later_block, first_key // BLOCK + 1, 0), tl.where(has_earlier_block, earlier + 1, 0)
