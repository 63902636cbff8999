"""The kernel's entry: it lays out shared memory, and gives the warps their jobs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...gluon.ring import allocate_ring
from ..tile.projection import projection_type
from ..tile.weights import output_scale
from .consumer import ConsumerArguments, consume
from .producer import ProducerArguments, Sources, produce
from .queue import Queue
from .ragged import HEAD, TOKEN, allocate_tiles, stride_in
from .rows import Heads, Tensors
from .slots import Notes, Owned, allocate_numbers
from .stream import Stream, allocate_exchange
from .turns import admit, allocate_turns, pass_on


@gluon.jit(do_not_specialize=["tickets", "max_seq_len", "scaling_seqlen", "context", "window", "full"])
def hopper_attention(
    q,
    k,
    v,
    dout,
    q_ptr,
    dout_ptr,
    out_ptr,
    dq_ptr,
    dk_ptr,
    dv_ptr,
    before_silu_ptr,
    partials_ptr,
    plan_ptr,
    taken_ptr,
    counters_ptr,
    cells_ptr,
    ranges_ptr,
    query_visits_ptr,
    key_visits_ptr,
    before_silu_stride,
    tickets,
    max_seq_len,
    scaling_seqlen,
    context,
    window,
    full,
    alpha,
    OUT_STRIDE: gl.constexpr,
    DQ_STRIDE: gl.constexpr,
    DK_STRIDE: gl.constexpr,
    DV_STRIDE: gl.constexpr,
    SETTING: gl.constexpr,
):
    """Computes what `attention_forward` or `attention_backward` does, for the setting's roles.

    q, k, v and dout are descriptors for the copy engine.
    """
    own_qk = allocate_tiles(k, SETTING.slots * SETTING.groups)
    owned = Owned(
        ring=allocate_ring(SETTING.slots, SETTING.groups + SETTING.adds_to_dq),  # `admit` reads tickets too
        qk=own_qk,
        v=allocate_tiles(v, SETTING.slots * SETTING.groups) if SETTING.owns_two_tiles else own_qk,
    )
    stream = Stream(
        ring=allocate_ring(SETTING.qk_stages, SETTING.groups),
        v_ring=allocate_ring(SETTING.v_stages, SETTING.groups) if SETTING.has_v_ring else None,
        qk=allocate_tiles(k, SETTING.qk_stages),
        v=allocate_tiles(v, SETTING.v_stages),
        exchange=allocate_exchange(k.dtype, SETTING.groups) if SETTING.adds_to_dq else None,
    )
    turns = allocate_turns(counters_ptr, SETTING) if SETTING.adds_to_dq else None
    notes = Notes(
        tickets=allocate_numbers(SETTING.slots), overflows=allocate_numbers(SETTING.slots * SETTING.groups)
    )
    fence_async_shared()

    A: gl.constexpr = SETTING.qk_size
    V: gl.constexpr = SETTING.v_size
    tensors = Tensors(
        q=Heads(q_ptr, stride_in(q, TOKEN), stride_in(q, HEAD), A),
        dout=None if dout is None else Heads(dout_ptr, stride_in(dout, TOKEN), stride_in(dout, HEAD), V),
        out=Heads(out_ptr, OUT_STRIDE, V, V),
        dq=Heads(dq_ptr, DQ_STRIDE, A, A),
        dk=Heads(dk_ptr, DK_STRIDE, A, A),
        dv=Heads(dv_ptr, DV_STRIDE, V, V),
        projection=projection_type()(before_silu_ptr, before_silu_stride, partials_ptr),
    )
    queue = Queue(
        plan_ptr, taken_ptr, tickets, context, window, full, ranges_ptr, query_visits_ptr, key_visits_ptr
    )
    consumer = ConsumerArguments(
        queue,
        tensors,
        owned,
        stream,
        notes,
        half_alpha=alpha * 0.5,
        scale=output_scale(max_seq_len, scaling_seqlen),
        turns=turns,
        cells_ptr=cells_ptr,
    )
    producer = ProducerArguments(queue, Sources(q, k, v, dout), owned, stream, notes)
    # The lists give the warps and the registers of all jobs but the first, which gets the rest.
    if SETTING.adds_to_dq:
        gl.warp_specialize(
            [
                (consume, (0, consumer, SETTING)),
                (consume, (1, consumer, SETTING)),
                (produce, (producer, SETTING)),
                (admit, (turns, queue, owned, notes, SETTING)),
                (pass_on, (turns,)),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
        )
    elif SETTING.groups == 2:
        gl.warp_specialize(
            [
                (consume, (0, consumer, SETTING)),
                (consume, (1, consumer, SETTING)),
                (produce, (producer, SETTING)),
            ],
            [4, 1],
            [240, 24],
        )
    elif SETTING.groups == 3:
        gl.warp_specialize(
            [
                (consume, (0, consumer, SETTING)),
                (consume, (1, consumer, SETTING)),
                (consume, (2, consumer, SETTING)),
                (produce, (producer, SETTING)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (0, consumer, SETTING)),
                (consume, (1, consumer, SETTING)),
                (consume, (2, consumer, SETTING)),
                (consume, (3, consumer, SETTING)),
                (produce, (producer, SETTING)),
            ],
            [4, 4, 4, 1],
            [112, 112, 112, 32],
        )
