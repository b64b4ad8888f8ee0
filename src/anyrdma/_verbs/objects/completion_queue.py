"""Completion queues, and the channels on which they report.

Arming a queue is one-shot: its next completion puts one event on the channel. Every event has to be
acknowledged before its queue is destroyed, because ``ibv_destroy_cq`` waits for that without a
timeout. That is done as it is read, except for the provider's queues, which save a call that way.
"""

from __future__ import annotations

import errno
import os
from random import SystemRandom
from typing import Any, Literal, TypeAlias

from ..._model.completions import WorkStatus
from ..._util.fields import integer
from . import abi, ledger
from . import extended as extended_api
from .completions import Completion, CompletionFlags, Opcode
from .context import Context
from .data_path import Entries, Events
from .failures import failed, pinning_failed
from .library import load
from .resource import Resource, check_destroyed

Clock: TypeAlias = Literal["device", "wallclock"]

_BATCH = 128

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
        with self._creating():
            self._pointer = verbs.ibv_create_comp_channel(context._pointer)
            if not self._pointer:
                raise failed(f"ibv_create_comp_channel on {context.name}", ffi.errno)
        self._events = Events(context, load().address_of(self._pointer))
        self._fd: int = self._pointer.fd
        os.set_blocking(self._fd, False)

    def fileno(self) -> int:
        """Return the descriptor. Wait on it, but leave reading it to :meth:`get_events`."""
        self._check_open()
        return self._fd

    def get_events(self) -> list[CompletionQueue]:
        """Return the open queues that have fired, and so are no longer armed. Never blocks."""
        self._check_open()
        return self._events.get()

    def _destroy(self) -> None:
        check_destroyed(
            "ibv_destroy_comp_channel", load().verbs.ibv_destroy_comp_channel(self._pointer)
        )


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
        self._timestamps = timestamps
        self._extended: Any = None
        self._aside: list[Completion] = []
        events = channel._pointer if channel else ffi.NULL
        call = f"ibv_create_cq of {depth} entries on {context.name}"
        # Each vector is an interrupt, served by one core. Chance spreads queues over them, even
        # those of processes that know nothing of each other.
        vector = SystemRandom().randrange(max(context._pointer.num_comp_vectors, 1))
        size = depth
        if (slots := context._vendor.slots_per_request) > 1:
            # When they are flushed, a READ and the one that follows it have an entry each.
            size = max(depth, min(depth * slots, context._attributes().max_cqe))
        with self._creating(*([channel] if channel else [])):
            if extended or timestamps:
                members = {
                    "cqe": size,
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
                    context._pointer, size, ffi.NULL, events, vector
                )
            if not self._pointer:
                code = ffi.errno
                if code == context._vendor.blanket_cq_errno:
                    code = 0
                lacking = timestamps and code == errno.EOPNOTSUPP
                remedy = f"the device has no {timestamps} timestamps" if lacking else None
                raise pinning_failed(call, code, remedy)
        address = load().address_of(self._pointer)
        self._entries = Entries(
            context, address, min(depth, _BATCH), channel._events if channel else None
        )
        self._entries.reported_as = self
        if channel:
            channel._events.queues[address] = self._entries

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
        entries = self._entries
        while (
            room := entries.room if limit is None else min(entries.room, limit - len(completions))
        ):
            stamp = None
            if self._extended is None:
                count = entries.fill(room)
            else:
                count, stamp = self._poll_extended()
            if count < 0 and not completions:
                raise entries.error()
            if count <= 0:
                break
            settled = (self._settle(index, stamp) for index in range(count))
            completions.extend(filter(None, settled))
        return completions

    def arm(self) -> None:
        """Ask for an event after the next completion, unless one is already owed.

        Completions that are already there cause none, so poll after arming and before waiting.

        :raises ValueError: if the queue was made without a channel
        """
        self._entries.arm()

    def close(self) -> None:
        """Refuse further use, and destroy it once its queue pairs are destroyed."""
        if not self._closed:
            self._entries.disable(self._refuse)
            self._stop_reporting()
            if self.channel is not None:
                self.channel._events.armed.discard(self._entries)
        super().close()

    def _stop_reporting(self) -> None:
        """Leave the channel's table. From then on another thread may close the queue."""
        self._entries.reported_as = None
        if self.channel is not None and not self._closed:
            self.channel._events.queues.pop(load().address_of(self._pointer), None)
            self._entries.acknowledge()

    def _set_aside(self) -> None:
        """Take what the device has completed, and keep it for ``poll``."""
        self._aside = self.poll()

    def _raw(self, position: int) -> Any:
        return load().ffi.cast("struct ibv_wc *", self._entries.block.address)[position]

    def _settle(self, position: int, timestamp: int | None) -> Completion | None:
        token, status, length, immediate, is_write = self._entries.decode(position)
        entry, raw = ledger.settle(token, succeeded=not status), self._raw(position)
        if entry is None:
            return None
        if status:
            # The device's opcode means nothing here.
            return Completion(
                wr_id=entry.wr_id,
                status=WorkStatus(status),
                opcode=entry.opcode,
                qp_number=raw.qp_num,
                vendor_error=length,
            )
        flags = _flags(self.context, raw.wc_flags)
        return Completion(
            wr_id=entry.wr_id,
            status=WorkStatus.SUCCESS,
            opcode=Opcode.RECV_RDMA_WITH_IMM if is_write else entry.opcode,
            qp_number=raw.qp_num,
            byte_length=entry.length or length,
            flags=flags,
            immediate=immediate,
            invalidated_rkey=raw.imm_data if CompletionFlags.WITH_INV in flags else None,
            source_qp=raw.src_qp,
            source_lid=raw.slid,
            timestamp=timestamp,
        )

    def _poll_extended(self) -> tuple[int, int | None]:
        """Copy one completion to the first entry. Return a count, as ibv_poll_cq does."""
        # ibv_next_poll is avoided: before rdma-core 55, rxe's overruns the queue.
        queue, entry, stamp = self._extended, self._raw(0), None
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
        check_destroyed("ibv_destroy_cq", load().verbs.ibv_destroy_cq(self._pointer))


def _flags(context: Context, raw: int) -> CompletionFlags:
    if raw & CompletionFlags.IP_CSUM_OK and context._vendor.misflags_invalidation:
        raw ^= CompletionFlags.IP_CSUM_OK | CompletionFlags.WITH_INV
    return CompletionFlags(raw)
