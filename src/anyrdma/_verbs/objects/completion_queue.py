"""Completion queues, and the channels on which they report.

Arming a queue is one-shot: its next completion puts one event on the channel. Every event has to be
acknowledged before its queue is destroyed, because ``ibv_destroy_cq`` waits for that without a
timeout. That is done as it is read, except for the provider's queues, which save a call that way.
"""

from __future__ import annotations

import errno
import os
from random import SystemRandom
from socket import ntohl
from struct import Struct
from typing import Any, Literal, TypeAlias

from ..._model import provider
from ..._model.completions import WorkStatus
from ..._util.fields import integer
from . import abi, ledger
from . import extended as extended_api
from .abi import IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM, WC
from .completions import Completion, CompletionFlags, Opcode
from .context import Context
from .failures import failed, pinning_failed
from .library import load
from .resource import Resource

Clock: TypeAlias = Literal["device", "wallclock"]

_NO_EVENT = (errno.EAGAIN, errno.EINTR)
_BATCH = 128
_ENTRY_SIZE = WC.size
_unpack_entries = WC.iter_unpack
#: All that a lone, plain completion needs of ibv_wc: wr_id, status, byte_len and wc_flags.
_unpack_entry = Struct("LI8xI12xI").unpack_from

_MEMBERS = (
    abi.IBV_WC_EX_WITH_BYTE_LEN
    | abi.IBV_WC_EX_WITH_IMM
    | abi.IBV_WC_EX_WITH_QP_NUM
    | abi.IBV_WC_EX_WITH_SRC_QP
    | abi.IBV_WC_EX_WITH_SLID
)
_CLOCKS = {
    None: 0,
    "device": abi.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
    "wallclock": abi.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
}


class CompletionChannel(Resource):
    """A descriptor that becomes readable when an armed completion queue gets an entry."""

    def __init__(self, context: Context) -> None:
        ffi, verbs, _ = load()
        #: The device.
        self.context = context
        #: The open queues, by the address of their C objects.
        self._queues: dict[int, CompletionQueue] = {}
        self._armed: set[CompletionQueue] = set()
        self._ffi = ffi
        self._get_event = verbs.ibv_get_cq_event
        self._acknowledge = verbs.ibv_ack_cq_events
        self._queue_out = ffi.new("struct ibv_cq **")
        self._address_out = memoryview(ffi.buffer(self._queue_out)).cast("P")
        self._context_out = ffi.new("void **")
        with self._creating():
            self._pointer = verbs.ibv_create_comp_channel(context._pointer)
            if not self._pointer:
                raise failed(f"ibv_create_comp_channel on {context.name}", ffi.errno)
        self._fd: int = self._pointer.fd
        os.set_blocking(self._fd, False)

    def fileno(self) -> int:
        """Return the descriptor. Wait on it, but leave reading it to :meth:`get_events`."""
        self._check_open()
        return self._fd

    def get_events(self) -> list[CompletionQueue]:
        """Return the open queues that have fired, and so are no longer armed. Never blocks."""
        if self._closed:  # _check_open, inlined: this runs at every wake-up.
            self._refuse()
        fired: list[CompletionQueue] = []
        armed = self._armed
        while not self._get_event(self._pointer, self._queue_out, self._context_out):
            # Until the acknowledgement no other thread can free the queue and reuse its address.
            queue = self._queues.get(self._address_out[0])
            if queue is None:
                self._acknowledge(self._queue_out[0], 1)
            else:
                armed.discard(queue)
                fired.append(queue._reported_as or queue)
                queue._unacknowledged += 1
                if queue._unacknowledged >= queue._acknowledge_at:
                    queue._acknowledge_events()
            if not armed:
                # Another read could only say EAGAIN.
                return fired
        code = self._ffi.errno
        # A lasting error comes again on the next call, when no events would be lost by raising.
        if code not in _NO_EVENT and not fired:
            raise failed(f"ibv_get_cq_event on {self.context.name}", code)
        return fired

    def _destroy(self) -> None:
        load().verbs.ibv_destroy_comp_channel(self._pointer)


class CompletionQueue(Resource):
    """A queue of at least ``depth`` completions. One more than it holds destroys it.

    :param source: a device, or a channel on one if the queue is to be armed
    :param extended: poll through ``ibv_start_poll``
    :param timestamps: stamp completions in the device's ticks or in nanoseconds since the epoch,
        which implies ``extended``
    """

    def __init__(
        self,
        source: Context | CompletionChannel,
        depth: int,
        *,
        extended: bool = False,
        timestamps: Clock | None = None,
    ) -> None:
        ffi, verbs, _ = load()
        depth = integer("depth", depth)
        if not 0 < depth < 2**31:
            raise ValueError(f"depth must be positive and fit in 31 bits, not {depth}")
        if timestamps not in _CLOCKS:
            raise ValueError(f'timestamps must be "device" or "wallclock", not {timestamps!r}')
        #: Where it reports when armed, if it was made on a channel.
        self.channel = channel = source if isinstance(source, CompletionChannel) else None
        #: The device.
        self.context = context = source if isinstance(source, Context) else source.context
        #: The depth that was asked for. The device may have given more.
        self.depth = depth
        self._armed = channel._armed if channel else set()
        #: The events that have been read and not acknowledged, and how many there may be. The
        #: provider raises that, since it reads events and closes queues in the same thread.
        self._unacknowledged = 0
        self._acknowledge_at = 1
        #: What the channel returns in its place. The provider sets this to its queue pair.
        self._reported_as: Any = None
        self._timestamps = timestamps
        self._extended: Any = None
        self._aside: list[Completion] = []
        self._batch = min(depth, _BATCH)
        self._memory = ffi.new("char[]", self._batch * _ENTRY_SIZE)
        self._entries = ffi.cast("struct ibv_wc *", self._memory)
        self._view = memoryview(ffi.buffer(self._memory))
        # ibv_poll_cq and ibv_req_notify_cq are inline functions, which call these.
        self._poll = context._pointer.ops.poll_cq
        self._notify = context._pointer.ops.req_notify_cq
        events = channel._pointer if channel else ffi.NULL
        call = f"ibv_create_cq of {depth} entries on {context.name}"
        # Each vector is an interrupt, served by one core. Chance spreads queues over them, even
        # those of processes that know nothing of each other.
        vector = SystemRandom().randrange(max(context._pointer.num_comp_vectors, 1))
        with self._creating(*([channel] if channel else [])):
            if extended or timestamps:
                members = {
                    "cqe": depth,
                    "channel": events,
                    "comp_vector": vector,
                    "wc_flags": _MEMBERS | _CLOCKS[timestamps],
                }
                attributes = ffi.new("struct ibv_cq_init_attr_ex *", members)
                create = extended_api.operation(context, "create_cq_ex")
                self._extended = create(context._pointer, attributes)
                self._pointer = ffi.cast("struct ibv_cq *", self._extended)
            else:
                self._pointer = verbs.ibv_create_cq(
                    context._pointer, depth, ffi.NULL, events, vector
                )
            if not self._pointer:
                code = ffi.errno
                if code == context._vendor.blanket_cq_errno:
                    code = 0
                lacking = timestamps and code == errno.EOPNOTSUPP
                remedy = f"the device has no {timestamps} timestamps" if lacking else None
                raise pinning_failed(call, code, remedy)
        if channel:
            channel._queues[load().address_of(self._pointer)] = self

    def poll(self, limit: int | None = None) -> list[Completion]:
        """Remove and return the completions that are there, up to ``limit``. Never blocks.

        Polling is what frees a request's slot, and lets go of its memory. A request that failed
        raises nothing here: see :meth:`Completion.check`.
        """
        self._check_open()
        if limit is not None and (limit := integer("limit", limit)) < 1:
            raise ValueError(f"limit must be positive, not {limit}")
        completions = self._aside[:limit]
        del self._aside[:limit]
        while room := self._batch if limit is None else min(self._batch, limit - len(completions)):
            stamp = None
            if self._extended is None:
                count = self._poll(self._pointer, room, self._entries)
            else:
                count, stamp = self._poll_extended()
            if count < 0 and not completions:
                raise failed(f"ibv_poll_cq on {self.context.name}", errno.EIO)
            if count <= 0:
                break
            settled = (_settle(self.context, self._entries[index], stamp) for index in range(count))
            completions.extend(filter(None, settled))
        return completions

    def arm(self) -> None:
        """Ask for an event after the next completion, unless one is already owed.

        Completions that are already there cause none, so poll after arming and before waiting.

        :raises ValueError: if the queue was made without a channel
        """
        # Some drivers lose or postpone a second request that precedes reading the first's event.
        if self not in self._armed:
            if self.channel is None:
                raise ValueError("arm: the queue was made without a completion channel")
            if code := self._notify(self._pointer, 0):
                raise failed(f"ibv_req_notify_cq on {self.context.name}", abs(code))
            self._armed.add(self)

    def close(self) -> None:
        """Refuse further use, and destroy it once its queue pairs are destroyed."""
        if not self._closed:
            self._poll = self._notify = self._refuse
            self._stop_reporting()
            self._armed.discard(self)
        super().close()

    def _stop_reporting(self) -> None:
        """Leave the channel's table. From then on another thread may close the queue."""
        if self.channel is not None and not self._closed:
            self.channel._queues.pop(load().address_of(self._pointer), None)
            self._reported_as = None
            self._acknowledge_events()

    def _acknowledge_events(self) -> None:
        count, self._unacknowledged = self._unacknowledged, 0
        if count and self.channel is not None:
            self.channel._acknowledge(self._pointer, count)

    def _set_aside(self) -> None:
        """Take what the device has completed, and keep it for ``poll``."""
        self._aside = self.poll()

    def _poll_tuples(self) -> list[provider.Completion]:
        """Remove every completion, for the provider, whose requests are in no ledger."""
        count = self._poll(self._pointer, self._batch, self._entries)
        if count == 1:
            wr_id, status, length, flags = _unpack_entry(self._view)
            if not (status or flags & IBV_WC_WITH_IMM):
                return [(wr_id, status, length, None, False)]
        elif count < 0:
            raise failed(f"ibv_poll_cq on {self.context.name}", errno.EIO)
        completions: list[provider.Completion] = []
        while count > 0:
            entries = _unpack_entries(self._view[: count * _ENTRY_SIZE])
            for wr_id, status, opcode, length, immediate, flags in entries:
                if status:
                    vendor_error = self._entries[len(completions) % self._batch].vendor_err
                    completions.append((wr_id, status, vendor_error, None, False))
                elif flags & IBV_WC_WITH_IMM:
                    is_write = opcode == IBV_WC_RECV_RDMA_WITH_IMM
                    completions.append((wr_id, status, length, ntohl(immediate), is_write))
                else:
                    completions.append((wr_id, status, length, None, False))
            if count < self._batch:
                break
            count = self._poll(self._pointer, self._batch, self._entries)
        return completions

    def _poll_extended(self) -> tuple[int, int | None]:
        """Copy one completion to the first entry. Return a count, as ibv_poll_cq does."""
        # ibv_next_poll is avoided: before rdma-core 55, rxe's overruns the queue.
        queue, entry, stamp = self._extended, self._entries, None
        if code := queue.start_poll(queue, load().ffi.new("struct ibv_poll_cq_attr *")):
            return (0 if code == errno.ENOENT else -1), None
        try:
            entry.wr_id, entry.status = queue.wr_id, queue.status
            entry.qp_num, entry.vendor_err = queue.read_qp_num(queue), queue.read_vendor_err(queue)
            if not entry.status:
                entry.opcode, entry.wc_flags = queue.read_opcode(queue), queue.read_wc_flags(queue)
                entry.byte_len = queue.read_byte_len(queue)
                entry.src_qp, entry.slid = queue.read_src_qp(queue), queue.read_slid(queue)
                flags = _flags(self.context, entry.wc_flags)
                if flags & (CompletionFlags.WITH_IMM | CompletionFlags.WITH_INV):
                    entry.imm_data = queue.read_imm_data(queue)
                if self._timestamps == "device":
                    stamp = queue.read_completion_ts(queue)
                elif self._timestamps == "wallclock":
                    stamp = queue.read_completion_wallclock_ns(queue)
        finally:
            queue.end_poll(queue)
        return 1, stamp

    def _destroy(self) -> None:
        load().verbs.ibv_destroy_cq(self._pointer)


def _flags(context: Context, raw: int) -> CompletionFlags:
    if raw & CompletionFlags.IP_CSUM_OK and context._vendor.misflags_invalidation:
        raw ^= CompletionFlags.IP_CSUM_OK | CompletionFlags.WITH_INV
    return CompletionFlags(raw)


def _settle(context: Context, raw: Any, timestamp: int | None) -> Completion | None:
    entry = ledger.settle(raw.wr_id, succeeded=not raw.status)
    if entry is None:
        return None
    if raw.status:
        # The device's opcode means nothing here.
        return Completion(
            wr_id=entry.wr_id,
            status=WorkStatus(raw.status),
            opcode=entry.opcode,
            qp_number=raw.qp_num,
            vendor_error=raw.vendor_err,
        )
    flags = _flags(context, raw.wc_flags)
    written = raw.opcode == Opcode.RECV_RDMA_WITH_IMM
    return Completion(
        wr_id=entry.wr_id,
        status=WorkStatus.SUCCESS,
        opcode=Opcode.RECV_RDMA_WITH_IMM if written else entry.opcode,
        qp_number=raw.qp_num,
        byte_length=raw.byte_len,
        flags=flags,
        immediate=ntohl(raw.imm_data) if CompletionFlags.WITH_IMM in flags else None,
        invalidated_rkey=raw.imm_data if CompletionFlags.WITH_INV in flags else None,
        source_qp=raw.src_qp,
        source_lid=raw.slid,
        timestamp=timestamp,
    )
