"""Which calls the Hopper kernel serves, and what it compiles in for them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ....meta.hstu.attention import Forward
from ....source import source_hash

ROWS = 64  # of every tile, which is the height of Hopper's matrix product
FEW_CONTEXT_TOKENS = 16  # the narrowest product
_SHARED_BYTES = 224 * 1024  # for tiles
_MOST_STAGES = 8
EXCHANGES = 4  # steps whose score gradients are in shared memory at once, with five products
# By a head's columns. Below these, Triton's kernels are as fast, and the host launches them sooner.
_FEWEST_SCORES = {64: 40_000_000, 128: 6_000_000, 256: 1}  # never 0, since a descriptor needs a row


def serves(qk_size: int, v_size: int) -> bool:
    """The copy engine needs rows of whole 16-byte vectors. Narrow heads would be mostly padding."""
    return qk_size % 8 == 0 and v_size % 8 == 0 and max(qk_size, v_size) > 32


def is_faster(head_size: int, mean_length: int, scores: int) -> bool:
    """Short sequences leave most groups idle, and small batches most SMs. `scores` counts every head's."""
    columns = _columns(head_size)
    return mean_length * columns >= 11_000 and scores >= _FEWEST_SCORES[columns]


def has_five_products(a: Forward) -> bool:
    """Whether backward can take five for calls with this one's key.

    The terms of dq are added in turn, which keeps pace only if a later block of keys comes to each query
    sooner. That rules out several masks. Nor can a term be added a second time, as float16 may need.
    """
    is_diagonal = a.causal and a.key_ranges is None and not a.cached
    has_full_rows = a.max_attn_len > 0 and (a.contextual_seq_len > 0 or a.min_full_attn_seq_len > 0)
    # Wider heads leave no room, and narrower ones gain nothing.
    has_middle_size = _columns(a.q.shape[2]) == _columns(a.v.shape[2]) == 128
    return is_diagonal and not has_full_rows and has_middle_size and a.q.dtype == torch.bfloat16


def heads_in_scratch(heads: int, qk_size: int, v_size: int) -> int:
    """How many have float32 cells for dq at once. Later heads use the same cells again.

    The cells take no more memory than q or v. The layer has just freed that much, so its peak hardly rises.
    """
    return heads * min(qk_size, v_size) // (2 * _columns(qk_size))


def five_are_faster(mean_length: int, window: int, queries: int, sms: int) -> bool:
    """A sequence's longest items come last, so there must be many, or the SMs would end far apart.

    `queries` counts every head's.
    """
    return min(mean_length // 2, window or mean_length) >= 1500 and queries >= 2000 * sms


def _columns(size: int) -> int:
    return 64 if size <= 64 else 128 if size <= 128 else 256


@dataclass(frozen=True)
class Role:
    """What an item's own tokens are, and which of the two sums they take over the streamed ones."""

    as_keys: bool
    sums_weights: bool  # times v or dout: out or dv
    sums_dscores: bool  # times k or q: dq or dk
    adds_to_dq: bool = False  # the fifth product


OUT = Role(as_keys=False, sums_weights=True, sums_dscores=False)
DQ = Role(as_keys=False, sums_weights=False, sums_dscores=True)
DK = Role(as_keys=True, sums_weights=False, sums_dscores=True)
DV = Role(as_keys=True, sums_weights=True, sums_dscores=False)
DK_AND_DV = Role(as_keys=True, sums_weights=True, sums_dscores=True)
ALL_THREE = Role(as_keys=True, sums_weights=True, sums_dscores=True, adds_to_dq=True)


class Tiling(NamedTuple):
    roles: tuple[Role, ...]  # that share a launch, and so the L2 cache
    groups: int
    slots: int = 2  # items whose own tiles are in shared memory at once


FIVE_PRODUCTS = Tiling((ALL_THREE,), groups=2, slots=1)


def tilings(head_size: int, wanted: list[Role], through_silu: bool) -> list[Tiling]:
    """The launches that compute the wanted results, of OUT, DK, DV and DQ.

    There are as many groups as the registers allow, since all of them share each streamed tile. Each group
    has its own copy of the code, so two roles would outgrow the instruction cache with three groups, or with
    the code for silu's gradient.
    """
    if head_size > 128:  # a group's registers hold only one sum
        alone = [role for role in wanted if role.sums_weights or through_silu]
        together = tuple(role for role in wanted if role not in alone)
        launches = [*[(role,) for role in alone], together]
        return [Tiling(roles, groups=2, slots=1) for roles in launches if roles]
    if DK in wanted and DV in wanted:
        wanted = [DK_AND_DV, *(role for role in wanted if not role.as_keys)]
    if head_size <= 64:
        return [Tiling((role,), groups=4 if role == OUT else 3) for role in wanted]
    if through_silu:
        return [Tiling((role,), groups=2) for role in wanted]
    return [Tiling(tuple(wanted), groups=3 if wanted == [OUT] else 2)]


@dataclass(frozen=True)
class Setting:
    roles: tuple[Role, ...]
    groups: int
    slots: int
    heads: int
    qk_size: int
    v_size: int
    causal: bool
    has_targets: bool
    last_rows: bool  # whether only those are queries
    ranges: int  # of keys, for each query
    has_few_context_tokens: bool
    retries: bool  # whether an item that overflows gets a second attempt
    # Triton's cache is keyed on these fields, and sees neither the properties nor the kernel's named tuples.
    source: str = source_hash()

    @property
    def block(self) -> int:
        return self.groups * ROWS

    @property
    def adds_to_dq(self) -> bool:
        return self.roles == (ALL_THREE,)

    @property
    def heads_in_scratch(self) -> int:
        return heads_in_scratch(self.heads, self.qk_size, self.v_size)

    @property
    def qk_columns(self) -> int:
        return _columns(self.qk_size)

    @property
    def v_columns(self) -> int:
        return _columns(self.v_size)

    @property
    def owns_two_tiles(self) -> bool:
        """Otherwise a group only reads its q or k, and the result leaves through that tile."""
        return self.qk_columns != self.v_columns or any(role.sums_dscores for role in self.roles)

    @property
    def v_stages(self) -> int:
        pair_bytes = 2 * (self.qk_columns + self.v_columns)
        own_bytes = self.slots * self.block * (pair_bytes if self.owns_two_tiles else 2 * self.qk_columns)
        exchange_bytes = self.adds_to_dq * EXCHANGES * self.block * ROWS * 2
        return min((_SHARED_BYTES - own_bytes - exchange_bytes) // (ROWS * pair_bytes), _MOST_STAGES)

    @property
    def has_v_ring(self) -> bool:
        """Without room for two pairs, the v tile is refilled during the step's last product.

        That takes barriers of its own, which would only slow the other settings.
        """
        return self.v_stages == 1

    @property
    def qk_stages(self) -> int:
        return self.v_stages + self.has_v_ring

    @property
    def recomputes_addresses(self) -> bool:
        """Kept through the loop, those of two wide own tiles would spill registers."""
        return self.owns_two_tiles and self.qk_columns + self.v_columns > 128

    @property
    def lags(self) -> bool:
        """Whether a group holds two streamed tiles at once. Backward has no registers to spare for it."""
        return self.roles == (OUT,) and self.v_stages >= 4

    @property
    def last_idle_turn(self) -> int:
        """After the queue runs out, every slot may still hold an item that needs a second attempt."""
        return self.slots if self.retries else 1
