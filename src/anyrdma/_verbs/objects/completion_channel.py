"""Completion channels.

Arming a queue is one-shot: its next completion puts one event on the channel. Each event is
acknowledged as it is read, because ``ibv_destroy_cq`` waits for that without a timeout.
"""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING, Any

from .context import Context
from .failures import failed
from .library import load
from .resource import Resource

if TYPE_CHECKING:
    from .completion_queue import CompletionQueue


class CompletionChannel(Resource):
    """A descriptor that becomes readable when an armed completion queue gets an entry."""

    def __init__(self, context: Context) -> None:
        ffi, verbs, _ = load()
        #: The device.
        self.context = context
        self._queues: dict[Any, CompletionQueue] = {}
        self._armed: set[CompletionQueue] = set()
        self._ffi = ffi
        self._get_event = verbs.ibv_get_cq_event
        self._acknowledge = verbs.ibv_ack_cq_events
        self._queue_out = ffi.new("struct ibv_cq **")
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
            pointer = self._queue_out[0]
            # Until the acknowledgement no other thread can free the queue and reuse its address.
            queue = self._queues.get(pointer)
            self._acknowledge(pointer, 1)
            if queue is not None:
                armed.discard(queue)
                fired.append(queue)
            if not armed:
                # Another read could only say EAGAIN.
                return fired
        code = self._ffi.errno
        # A lasting error comes again on the next call, when no events would be lost by raising.
        if code not in (errno.EAGAIN, errno.EINTR) and not fired:
            raise failed(f"ibv_get_cq_event on {self.context.name}", code)
        return fired

    def _destroy(self) -> None:
        load().verbs.ibv_destroy_comp_channel(self._pointer)
