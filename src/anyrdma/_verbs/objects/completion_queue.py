"""Completion queues."""

import errno
from socket import ntohl

from ..._model.provider import Completion
from .abi import IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM, WC
from .completion_channel import CompletionChannel
from .failures import failed, pinning_failed
from .library import load
from .resource import Resource

_BATCH = 128
_ENTRY_SIZE = WC.size
_unpack_entries = WC.iter_unpack


class CompletionQueue(Resource):
    """A queue of at least ``depth`` completions. One more than it holds destroys it."""

    def __init__(self, channel: CompletionChannel, depth: int) -> None:
        ffi, verbs, _ = load()
        self.context = context = channel.context
        self._channel = channel
        self._armed = channel._armed
        self._batch = min(depth, _BATCH)
        self._memory = ffi.new("char[]", self._batch * _ENTRY_SIZE)
        self._entries = ffi.cast("struct ibv_wc *", self._memory)
        self._view = memoryview(ffi.buffer(self._memory))
        # ibv_poll_cq and ibv_req_notify_cq are inline functions, which call these.
        self._poll = context._pointer.ops.poll_cq
        self._notify = context._pointer.ops.req_notify_cq
        with self._creating(channel):
            self._pointer = verbs.ibv_create_cq(
                context._pointer, depth, ffi.NULL, channel._pointer, 0
            )
            if not self._pointer:
                call = f"ibv_create_cq of {depth} entries on {context.name}"
                raise pinning_failed(call, ffi.errno)
        channel._queues[self._pointer] = self

    def _poll_tuples(self) -> list[Completion]:
        """Remove and return every completion."""
        completions: list[Completion] = []
        while count := self._poll(self._pointer, self._batch, self._entries):
            if count < 0:
                if completions:
                    break
                raise failed(f"ibv_poll_cq on {self.context.name}", errno.EIO)
            entries = _unpack_entries(self._view[: count * _ENTRY_SIZE])
            for wr_id, status, opcode, length, immediate, flags in entries:
                if flags & IBV_WC_WITH_IMM:
                    is_write = opcode == IBV_WC_RECV_RDMA_WITH_IMM
                    completions.append((wr_id, status, length, ntohl(immediate), is_write))
                else:
                    completions.append((wr_id, status, length, None, False))
            if count < self._batch:
                break
        return completions

    def arm(self) -> None:
        """Ask for an event after the next completion, unless one is already owed."""
        # Some drivers lose or postpone a second request that precedes reading the first's event.
        if self not in self._armed:
            if code := self._notify(self._pointer, 0):
                raise failed(f"ibv_req_notify_cq on {self.context.name}", abs(code))
            self._armed.add(self)

    def close(self) -> None:
        if not self._closed:
            self._poll = self._notify = self._refuse
            self._channel._queues.pop(self._pointer, None)
            self._armed.discard(self)
        super().close()

    def _destroy(self) -> None:
        load().verbs.ibv_destroy_cq(self._pointer)
