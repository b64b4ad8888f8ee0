"""One call's HTTP/2 stream, as both a client and a server see it."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import anyio
from anyio.lowlevel import checkpoint
from grpc import StatusCode

from .._util.signals import Signal
from .._util.timers import Timers
from ._messages import IncomingMessages, OutgoingMessages, Status, StatusError
from ._settings import Limits

logger = logging.getLogger("anyrdma.grpc")

#: A writer waits while more than this of what it wrote is unsent.
_HIGH_WATER = 64 << 10
DEADLINE_EXCEEDED = Status(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")


class Carrier(Protocol):
    """What a stream asks of its connection."""

    def schedule(self, stream: Any) -> None: ...
    def grant(self, stream: Any, size: int) -> None: ...
    def abort(self, stream: Any, status: Status) -> None: ...


class Stream:
    def __init__(self, limits: Limits) -> None:
        self.carrier: Carrier | None = None
        self.id = 0
        self.deadline = math.inf
        self.incoming = IncomingMessages(limits.max_receive)
        self.outgoing = OutgoingMessages(limits.max_send)
        #: Nothing more will be added to ``outgoing``.
        self.ending = False
        #: Whether END_STREAM has passed, in each direction.
        self.sent_end = self.received_end = False
        #: Set once the call is over. Messages that came before that can still be read.
        self.status: Status | None = None
        self.on_finish: list[Callable[[], object]] = []
        self.changes = Signal()
        self._window = limits.window
        #: How much more the peer has been allowed to send.
        self._credit = limits.window

    def set_deadline(self, timers: Timers, deadline: float) -> None:
        """End the call then. Calls share ``timers``, since a timer for each would slow them all."""
        if self.status is None:
            self.deadline = deadline
            timers.call_at(deadline, self._expire)
            self.on_finish.append(partial(timers.cancel, self._expire))

    def _expire(self) -> None:
        self.abort(DEADLINE_EXCEEDED)

    def deliver(self, data: bytes, padded_size: int) -> None:
        self.incoming.data += data
        self._credit -= padded_size
        self._grant_credit()
        if self.readable:
            self.changes.notify()

    def _grant_credit(self) -> None:
        """Let the peer send the message that is next to be read, and one window beyond it."""
        if self.carrier is not None and not self.received_end:
            due = self.incoming.needed() + self._window - len(self.incoming.data) - self._credit
            if due >= self._window // 2:
                due = min(due, (1 << 30) - self._credit)
                if due > 0:
                    self._credit += due
                    self.carrier.grant(self, due)

    @property
    def readable(self) -> bool:
        incoming = self.incoming
        return (
            self.received_end or self.status is not None or len(incoming.data) >= incoming.needed()
        )

    async def receive(self) -> bytes | None:
        """Return the next message, or ``None`` after the last. It yields only if it must wait."""
        while not self.readable:
            await self.changes.wait()
        incoming = self.incoming
        if len(incoming.data) >= incoming.needed():
            message = incoming.take()
            self._grant_credit()
            return message
        if incoming.data and (self.status is None or self.status.code is StatusCode.OK):
            raise StatusError(StatusCode.INTERNAL, "the peer stopped in the middle of a message")
        return None

    def put(self, message: bytes, encoding: bytes | None) -> None:
        self.outgoing.put(message, encoding)
        if self.carrier is not None:
            self.carrier.schedule(self)

    async def drain(self) -> None:
        """Let what was put go out, and wait while the peer is too far behind."""
        if self.outgoing.size <= _HIGH_WATER:
            await checkpoint()
        while self.outgoing.size > _HIGH_WATER:
            await self.changes.wait()

    def take_output(self, most: int) -> bytes:
        was_full = self.outgoing.size > _HIGH_WATER
        data = self.outgoing.take(most)
        if was_full and self.outgoing.size <= _HIGH_WATER:
            self.changes.notify()
        return data

    def end(self) -> None:
        """End this direction, after what is queued."""
        self.ending = True
        if self.carrier is not None:
            self.carrier.schedule(self)

    def abort(self, status: Status) -> None:
        """End the call now, in both directions, unless it is over."""
        if self.status is None:
            self.incoming.data.clear()
            if self.carrier is None:
                self.finish(status)
            else:
                self.carrier.abort(self, status)

    def finish(self, status: Status) -> None:
        self.status = status
        self.carrier = None
        self.outgoing.clear()
        self.changes.notify()
        callbacks, self.on_finish = self.on_finish, []
        for callback in callbacks:
            run_callback(callback)

    def time_remaining(self) -> float | None:
        return None if self.deadline == math.inf else max(0, self.deadline - anyio.current_time())


def run_callback(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        logger.exception("a callback for the end of a call failed")
