"""The sending half of a stream: it cuts the program's bytes into messages, and posts them.

Bytes are posted at once while there are slots for them. When slots run short, short writes wait in
a queue in ordinary memory, and share a message. That is how a stream with a few small slots can
take 64 KiB while the peer's event loop is blocked, and how one with a few large ones keeps them
full.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from .._core.connections.queue_pair import ManagedQueuePair
from .._core.connections.queues import Reservation
from .byte_queue import ByteQueue, Chunk, joined
from .long_sends import NO_ROOM, InlineSends, SendRing
from .protocol import PROMISED_WINDOW, StreamProtocol
from .wire import CREDIT, DATA, HEADER_SIZE

#: The queue holds what one of the peer's slots does, within these bounds.
_LEAST_QUEUE: Final = PROMISED_WINDOW
_MOST_QUEUE: Final = 1024 * 1024
#: Longer messages go through ``long_sends``, which bounds the memory that they hold in flight.
_LONGEST_DIRECT: Final = 8 * 1024
#: Where a message has one count of retries, a long one cannot cross a link that loses many packets.
#: There, writes of up to this length share messages of only this length.
_SHORT_MESSAGE: Final = 4 * 1024
#: In seconds: the longest that queued bytes wait for more while there is a slot for them.
_COALESCING_DELAY: Final = 0.05


class Sender:
    def __init__(
        self,
        qp: ManagedQueuePair,
        protocol: StreamProtocol,
        sends: Reservation,
        long_sends: SendRing | InlineSends,
    ) -> None:
        self._qp = qp
        self._protocol = protocol
        self._sends = sends
        self._long_sends = long_sends
        #: The most data that is posted directly. It is negative if not even a header fits.
        self._inline = min(qp.queue.max_inline, _LONGEST_DIRECT) - HEADER_SIZE
        self._unsent = ByteQueue()
        self._push_is_due = False
        #: How many queued bytes may share a message, if all are from short writes.
        self._short_share = _SHORT_MESSAGE if qp.device.limits.retries_per_message else _MOST_QUEUE
        #: The same for those that are queued now.
        self._share = self._short_share

    def _queue_size(self) -> int:
        return min(max(self._protocol.capacity, _LEAST_QUEUE), _MOST_QUEUE)

    def queue_room(self) -> int:
        """How many bytes the queue would take. While it takes none, neither does ``write``."""
        return max(min(self._queue_size() - self._protocol.unsent, self._protocol.window), 0)

    def write(self, data: bytes | memoryview, done: int = 0) -> int:
        """Take what there is room for of ``data``, of which ``done`` bytes are taken already.

        Return how many are taken now. A long write is never queued, which would cost a copy.
        """
        protocol, length = self._protocol, len(data)
        try:
            may_queue = length - done <= _LEAST_QUEUE or 2 * length <= self._queue_size()
            # One that fits inline would gain nothing by waiting for others to share a message with.
            is_short = length <= self._inline
            may_wait = not (done or is_short) and protocol.should_coalesce()
            if may_queue and (protocol.unsent or may_wait):
                return self.enqueue(data, done)
            if protocol.unsent:
                self.flush(push=True)
            while (size := min(length - done, protocol.sendable())) > 0:
                if (size := self._room_for(size)) != NO_ROOM:
                    self._post_part(data, done, size)
                    done += size
                elif not self._sends.seek_room():
                    break
            if done < length and (may_queue or length - done <= _LEAST_QUEUE):
                return self.enqueue(data, done)
            return done
        except BaseException as error:
            self._qp.interrupt(error)
            raise

    def _post_part(self, data: bytes | memoryview, start: int, size: int) -> None:
        header = self._protocol.header(DATA, size)
        if size == len(data):
            self._post(header, (data,), size)
        else:
            # The error of a failed post outlives this call, and holds on to its frames.
            with memoryview(data)[start : start + size] as piece:
                self._post(header, (piece,), size)

    def enqueue(self, data: bytes | memoryview, done: int = 0) -> int:
        """As ``write``, but through the queue."""
        if not self._push_is_due and not self._qp.ended:
            self._push_is_due = True
            self._qp.runtime.timers.call_later(_COALESCING_DELAY, self._push)
        if len(data) > _SHORT_MESSAGE:
            self._share = _MOST_QUEUE
        elif not self._protocol.unsent:
            self._share = self._short_share
        while count := min(len(data) - done, self.queue_room()):
            self._unsent.append(bytes(data[done : done + count]))
            self._protocol.defer(count)
            done += count
            if not self.queue_room() or not self._protocol.should_coalesce():
                self.flush()
        return done

    def _push(self) -> None:
        # Bytes that still find no slot are sent without delay when one comes.
        self._push_is_due = False
        try:
            self.flush(push=True)
        except Exception as error:
            self._qp.contain(error)

    def flush(self, push: bool = False) -> None:
        """Send what there is room for of the queue, and the control messages that are due.

        :param push: do not wait for the queue to fill a message
        """
        protocol = self._protocol
        try:
            while not self._qp.ended:
                wanted = min(protocol.deferred_sendable(), self._share)
                is_partial = 0 < wanted < min(protocol.capacity, self._share)
                if is_partial and self._push_is_due and not push and protocol.should_coalesce():
                    wanted = 0
                if wanted and (size := self._room_for(wanted)) != NO_ROOM:
                    self._post(protocol.deferred_header(size), self._unsent.take(size), size)
                elif (control := protocol.wants_control()) and self._room_for(0) != NO_ROOM:
                    self._post(protocol.control_message(), (), 0)
                elif not ((wanted or control) and self._sends.seek_room()):
                    break
        except BaseException as error:
            self._qp.interrupt(error)
            raise

    def discard(self) -> None:
        self._unsent.chunks.clear()
        self._qp.runtime.timers.cancel(self._push)

    def _room_for(self, length: int) -> int:
        """Return how much of ``length`` bytes of data the next message takes, or ``NO_ROOM``."""
        if not self._sends.free:
            return NO_ROOM
        return length if length <= self._inline else self._long_sends.room_for(length)

    def _post(self, header: bytes, pieces: Sequence[Chunk], length: int) -> None:
        if length <= self._inline:
            self._sends.send_inline(header, joined(pieces), self._long_sends.next_handler())
        else:
            self._long_sends.post(header, pieces)

    def review(self) -> bool:
        """Shrink if little has gone since the last review. Say whether another is needed."""
        busy = self._long_sends.review()
        if self._long_sends.wants_message:
            # Only a later completion shows that the device is done with the buffers.
            self._protocol.send_control(CREDIT)
        return busy
