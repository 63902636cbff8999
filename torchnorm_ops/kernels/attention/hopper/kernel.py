"""The kernel's entry: it lays out shared memory, and gives the warps their jobs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..weights import output_scale
from .consumer import ConsumerArguments, consume
from .producer import ProducerArguments, Sources, produce
from .queue import Queue
from .ragged import HEAD, TOKEN, allocate_tiles, stride_in
from .ring import Notes, Ring, allocate_barriers, allocate_numbers
from .rows import Heads, Tensors


@gluon.jit(do_not_specialize=["tickets", "max_seq_len", "scaling_seqlen", "context", "window", "full"])
def hopper_attention(
    q,
    k,
    v,
    dout,
    q_steps,
    k_steps,
    v_steps,
    dout_steps,
    q_ptr,
    dout_ptr,
    out_ptr,
    dq_ptr,
    dk_ptr,
    dv_ptr,
    plan_ptr,
    taken_ptr,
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

    q, k, v and dout are descriptors for a group's own tiles. The next four are for streamed tiles, if those
    have another height.
    """
    own_sources = Sources(q, k, v, dout)
    stream_sources = own_sources if k_steps is None else Sources(q_steps, k_steps, v_steps, dout_steps)
    own_qk = allocate_tiles(k, SETTING.slots * SETTING.groups)
    owned = Ring(
        full=allocate_barriers(SETTING.slots, 1),
        empty=allocate_barriers(SETTING.slots, SETTING.groups),
        qk=own_qk,
        v=allocate_tiles(v, SETTING.slots * SETTING.groups) if SETTING.owns_two_tiles else own_qk,
    )
    stream = Ring(
        full=allocate_barriers(SETTING.stages, 1),
        empty=allocate_barriers(SETTING.stages, SETTING.groups),
        qk=allocate_tiles(stream_sources.k, SETTING.stages),
        v=allocate_tiles(stream_sources.v, SETTING.stages),
    )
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
    )
    queue = Queue(plan_ptr, taken_ptr, tickets, context, window, full)
    consumer = ConsumerArguments(
        queue,
        tensors,
        owned,
        stream,
        notes,
        half_alpha=alpha * 0.5,
        scale=output_scale(max_seq_len, scaling_seqlen),
    )
    producer = ProducerArguments(queue, own_sources, stream_sources, owned, stream, notes)
    # The lists give the warps and the registers of all jobs but the first, which gets the rest.
    if SETTING.groups == 2:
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
