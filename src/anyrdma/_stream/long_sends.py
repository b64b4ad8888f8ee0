"""The two ways to send messages that are too long to go directly, each with bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Final

from .._core.connections.dispatching import Handler
from .._core.connections.queues import Reservation
from .._model.operations import SEND, Completion, simple_operation
from .byte_queue import Chunk, joined
from .pool import BufferPool, MessageBuffer
from .sizes import DATA_OFFSET
from .wire import HEADER_SIZE

#: What ``room_for`` returns if not even a header can be sent.
NO_ROOM: Final = -1

#: Buffers grow to hold this many of the message that outgrew them, and at least this much.
_MESSAGES_PER_BUFFER: Final = 4
_LEAST_GROWTH: Final = 32 * 1024
#: Inline, one message in every 4 MiB is signalled, and at most three of those are in flight.
_BYTES_PER_SIGNAL: Final = 4 << 20
_MOST_SIGNALS: Final = 3


class SendRing:
    """Registered memory that messages are copied to.

    They are laid end to end in a buffer until the next one does not fit. The buffer is then *full*,
    and is free again once the next message, which is signalled, has completed.
    """

    def __init__(self, sends: Reservation, pool: BufferPool) -> None:
        self._sends = sends
        self._pool = pool
        self._current: MessageBuffer | None = None
        #: Where in it the next message goes, and how much data fits there.
        self._offset = 0
        self._room = NO_ROOM
        #: The full buffer that no signalled message follows yet, and those that one does.
        self._full: MessageBuffer | None = None
        self._in_flight: deque[MessageBuffer] = deque()

    def room_for(self, length: int) -> int:
        """Return how much of ``length`` bytes of data ``post`` can take now, or ``NO_ROOM``."""
        if length <= self._room:
            return length
        pool = self._pool
        if length > pool.capacity:
            pool.grow(max(_MESSAGES_PER_BUFFER * length, _LEAST_GROWTH))
        buffer = pool.take()
        if buffer is None and not pool.scale:
            pool.grow(_LEAST_GROWTH)
            buffer = pool.take()
        if buffer is None:
            return NO_ROOM
        self._close_current()
        self._current, self._offset, self._room = buffer, 0, buffer.capacity
        return min(length, buffer.capacity)

    def _close_current(self) -> None:
        if self._current is not None:
            self._full, self._current, self._room = self._current, None, NO_ROOM

    def post(self, header: bytes, pieces: Sequence[Chunk]) -> None:
        """Send one message, whose data ``room_for`` has just made room for."""
        buffer, start = self._current, self._offset
        assert buffer is not None
        end = start + HEADER_SIZE
        buffer.message[start:end] = header
        for piece in pieces:
            buffer.message[end : end + len(piece)] = piece
            end += len(piece)
        self._offset = (end + DATA_OFFSET - 1) // DATA_OFFSET * DATA_OFFSET
        self._room = buffer.capacity - self._offset
        size = end - start
        if size >= self._pool.first_capacity // 2:
            self._pool.traffic += size
        (whole,) = buffer.segments
        send = simple_operation(SEND, whole.address + start, size, whole.lkey)
        self._sends.post(send, self.next_handler())

    @property
    def wants_message(self) -> bool:
        """Whether a buffer stays full until another message is sent."""
        return self._full is not None

    def next_handler(self) -> Handler | None:
        """Return the handler, if it needs one, of a message that is about to be posted."""
        if self._full is None:
            return None
        self._in_flight.append(self._full)
        self._full = None
        return self._on_sent

    def _on_sent(self, completion: Completion) -> None:
        self._pool.give_back(self._in_flight.popleft())

    def review(self) -> bool:
        """Shrink if little has gone since the last review. Say whether another is needed."""
        if self._pool.review():
            return True
        self._pool.shrink()
        if self._current is not None and self._current.scale:
            self._close_current()
        return self._pool.has_grown_buffers


class InlineSends:
    """Stands in for the ring on a device that takes even long messages inline.

    Such a device holds the data until it has sent it. A peer may grant any amount of credit and
    then read nothing, so it is our own completions that bound how much that can be.
    """

    wants_message = False

    def __init__(self, sends: Reservation, longest: int) -> None:
        self._sends = sends
        self._longest = longest
        self._unsignalled_bytes = 0
        self._signals = 0

    def room_for(self, length: int) -> int:
        return NO_ROOM if self._signals == _MOST_SIGNALS else min(length, self._longest)

    def post(self, header: bytes, pieces: Sequence[Chunk]) -> None:
        payload, handler = joined(pieces), None
        self._unsignalled_bytes += len(payload)
        if self._unsignalled_bytes >= _BYTES_PER_SIGNAL:
            self._unsignalled_bytes, handler = 0, self._on_sent
            self._signals += 1
        self._sends.send_inline(header, payload, handler)

    def _on_sent(self, completion: Completion) -> None:
        self._signals -= 1

    def next_handler(self) -> None:
        """Return nothing, since short messages free nothing."""

    def review(self) -> bool:
        """Say that no review is needed, since there is no memory to give back."""
        return False
