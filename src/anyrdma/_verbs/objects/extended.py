"""The extended API, which verbs.h implements as inline calls through function pointers."""

import errno
from collections.abc import Sequence
from typing import Any

from ..._model.provider import Capability
from . import abi
from .context import Context
from .failures import failed
from .library import load
from .queue_states import QueuePairType

_IS_EXTENDED = 2**64 - 1


def operation(context: Context, name: str) -> Any:
    """Return a member of ``struct verbs_context``, which ends in the ``ibv_context``."""
    library = load()
    ffi = library.ffi
    if library.address_of(context._pointer.abi_compat) == _IS_EXTENDED:
        start = ffi.cast("char *", context._pointer) - ffi.offsetof(
            "struct verbs_context", "context"
        )
        table = ffi.cast("struct verbs_context *", start)
        needed = ffi.sizeof("struct verbs_context") - ffi.offsetof("struct verbs_context", name)
        if table.sz >= needed and getattr(table, name):
            return getattr(table, name)
    raise failed(f"ibv_{name} on {context.name}", errno.EOPNOTSUPP, "leave out extended=True")


def send_operations(context: Context, kind: QueuePairType) -> int:
    """Return ``send_ops_flags`` for all that the device can do on this type of queue pair."""
    device = context._raw_device()
    flags = abi.IBV_QP_EX_WITH_SEND
    if Capability.IMMEDIATE in context._capabilities:
        flags |= abi.IBV_QP_EX_WITH_SEND_WITH_IMM
    if kind is QueuePairType.UD:
        return flags
    flags |= abi.IBV_QP_EX_WITH_RDMA_WRITE
    if Capability.IMMEDIATE in context._capabilities:
        flags |= abi.IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    if kind is QueuePairType.UC:
        return flags
    flags |= abi.IBV_QP_EX_WITH_RDMA_READ
    if device.atomic_cap != abi.IBV_ATOMIC_NONE:
        flags |= abi.IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | abi.IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
    if device.max_mw:
        flags |= abi.IBV_QP_EX_WITH_BIND_MW | abi.IBV_QP_EX_WITH_LOCAL_INV
        flags |= abi.IBV_QP_EX_WITH_SEND_WITH_INV
    return flags


def can_post(context: Context, request: Any, operations: int) -> bool:
    """Say whether ``ibv_wr_*`` can take this ``ibv_send_wr``."""
    # Bit n of the flags enables opcode n. The builder of any other opcode may be a null pointer.
    if not operations >> request.opcode & 1:
        return False
    return request.num_sge <= 1 or not context._vendor.miscounts_element_lists


def post(queue: Any, requests: Sequence[Any], datagrams: bool) -> int:
    """Post ``ibv_send_wr`` structures through ``ibv_wr_*``: all of them or none."""
    queue.wr_start(queue)
    try:
        for request in requests:
            _build(queue, request, datagrams)
    except BaseException:
        queue.wr_abort(queue)
        raise
    return int(queue.wr_complete(queue))


def _build(queue: Any, request: Any, datagram: bool) -> None:
    queue.wr_id = request.wr_id
    # IBV_SEND_INLINE stays in, since rxe's wr_set_inline_data does not set it.
    queue.wr_flags = request.send_flags
    rdma, atomic = request.wr.rdma, request.wr.atomic
    match request.opcode:
        case abi.IBV_WR_SEND:
            queue.wr_send(queue)
        case abi.IBV_WR_SEND_WITH_IMM:
            queue.wr_send_imm(queue, request.imm_data)
        case abi.IBV_WR_SEND_WITH_INV:
            queue.wr_send_inv(queue, request.invalidate_rkey)
        case abi.IBV_WR_RDMA_WRITE:
            queue.wr_rdma_write(queue, rdma.rkey, rdma.remote_addr)
        case abi.IBV_WR_RDMA_WRITE_WITH_IMM:
            queue.wr_rdma_write_imm(queue, rdma.rkey, rdma.remote_addr, request.imm_data)
        case abi.IBV_WR_RDMA_READ:
            queue.wr_rdma_read(queue, rdma.rkey, rdma.remote_addr)
        case abi.IBV_WR_ATOMIC_FETCH_AND_ADD:
            queue.wr_atomic_fetch_add(queue, atomic.rkey, atomic.remote_addr, atomic.compare_add)
        case abi.IBV_WR_ATOMIC_CMP_AND_SWP:
            queue.wr_atomic_cmp_swp(
                queue, atomic.rkey, atomic.remote_addr, atomic.compare_add, atomic.swap
            )
        case abi.IBV_WR_BIND_MW:
            bind = request.bind_mw
            queue.wr_bind_mw(queue, bind.mw, bind.rkey, load().ffi.addressof(bind.bind_info))
            return
        case abi.IBV_WR_LOCAL_INV:
            queue.wr_local_inv(queue, request.invalidate_rkey)
            return
    if datagram:
        target = request.wr.ud
        queue.wr_set_ud_addr(queue, target.ah, target.remote_qpn, target.remote_qkey)
    elements = request.sg_list
    if request.send_flags & abi.IBV_SEND_INLINE:
        queue.wr_set_inline_data(queue, load().ffi.cast("void *", elements.addr), elements.length)
    elif request.num_sge == 1:
        queue.wr_set_sge(queue, elements.lkey, elements.addr, elements.length)
    else:
        queue.wr_set_sge_list(queue, request.num_sge, elements)
