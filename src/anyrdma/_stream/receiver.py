"""The receiving half of a stream: its slots, and the bytes that the program has yet to read.

Long messages wait in their slots, so that reading is their only copy. But receives are used in the
order posted, and control messages need them too. So when the reader falls behind, the oldest
messages are copied out to ordinary memory, which the window bounds, and their slots go back.
"""

from __future__ import annotations

from typing import Final

from .._core.connections.dispatching import Handler
from .._core.connections.queue_pair import ManagedQueuePair
from .byte_queue import ByteQueue, Chunk
from .pool import BufferPool, MessageBuffer
from .protocol import StreamProtocol
from .wire import HEADER_SIZE, LEAST_SLOTS, SHRINK

#: Below this length, copying a message out at once costs less than keeping track of it.
_COPY_AT_ONCE: Final = 8 * 1024
#: From this length on, a chunk is returned by itself, since joining would copy it again.
_LONG_CHUNK: Final = 32 * 1024
#: The slots grow by this factor after so many messages have filled them.
_GROWTH: Final = 8
_FULL_MESSAGES: Final = 4


class Receiver:
    def __init__(
        self, qp: ManagedQueuePair, protocol: StreamProtocol, pool: BufferPool, handler: Handler
    ) -> None:
        """Post the slots. ``handler`` gets their completions, and calls ``take_message``."""
        self._qp = qp
        self._protocol = protocol
        self._pool = pool
        self._handler = handler
        self._copy_limit = min(_COPY_AT_ONCE, pool.first_capacity)
        self._most_held = pool.most - LEAST_SLOTS
        # These queues are short, and an empty deque takes ten times the memory of a list.
        self._posted: list[MessageBuffer] = []
        #: The unread bytes: first those that have been copied out, and then those in their slots.
        self._copied = ByteQueue()
        self._held: list[tuple[memoryview, MessageBuffer]] = []
        self._full_messages = 0
        self._asked_to_shrink = False
        for _ in range(pool.most):
            self._post(self._new_slot())

    def take_message(self, size: int) -> int:
        """Deal with a message in the oldest slot, and return how many bytes it adds."""
        slot = self._posted.pop(0)
        length = self._protocol.receive(slot.message, size)
        if length < self._copy_limit and not self._held:
            if length:
                self._copied.append(slot.pages[slot.start : slot.start + length])
            self._recycle(slot)
            return length
        self._note_long_message(length)
        if length:
            self._held.append((slot.message[HEADER_SIZE:size], slot))
        else:
            self._recycle(slot)
        if len(self._held) > self._most_held:
            self._copy_out_oldest()
        return length

    def _note_long_message(self, length: int) -> None:
        pool = self._pool
        if length >= pool.first_capacity:
            pool.traffic += length
        if length >= pool.capacity:
            self._full_messages += 1
            if self._full_messages == _FULL_MESSAGES:
                self._full_messages = 0
                self._asked_to_shrink = False
                pool.grow(_GROWTH * pool.capacity)

    def _copy_out_oldest(self) -> None:
        data, slot = self._held.pop(0)
        self._copied.append(data.tobytes())
        self._recycle(slot)

    def _recycle(self, slot: MessageBuffer) -> None:
        """Post ``slot`` again, or one of the present size in its place."""
        qp = self._qp
        if qp.ended:
            return
        if slot.scale != self._pool.scale:
            self._pool.give_back(slot)
            slot = self._new_slot()
        self._protocol.release_slot(slot.scale)
        try:
            self._post(slot)
        except OSError as error:
            qp.fail(error)

    def _post(self, slot: MessageBuffer) -> None:
        self._posted.append(slot)
        self._qp.expected[slot.wr_id] = self._handler
        self._qp.queue.post_receive(slot.wr_id, slot.segments)

    def _new_slot(self) -> MessageBuffer:
        slot = self._pool.take()
        assert slot is not None, "the pool has a buffer for every slot"
        return slot

    def read(self, most: int) -> bytes:
        """Return up to ``most`` of the unread bytes, of which there must be some."""
        pieces, emptied = self._take(min(most, self._protocol.buffered), _LONG_CHUNK)
        data = b"".join(pieces)
        self._finish_read(len(data), emptied)
        return data

    def read_into(self, buffer: memoryview) -> int:
        pieces, emptied = self._take(len(buffer), len(buffer))
        count = 0
        for piece in pieces:
            buffer[count : count + len(piece)] = piece
            count += len(piece)
        self._finish_read(count, emptied)
        return count

    def _take(self, most: int, enough: int) -> tuple[list[Chunk], list[MessageBuffer]]:
        """Remove up to ``most`` bytes. Return them, and the slots that are free once they go.

        :param enough: the length from which a first chunk that was copied out goes by itself
        """
        first = self._copied.first_length()
        if enough <= first <= most:
            most = first
        pieces = self._copied.take(most)
        for piece in pieces:
            most -= len(piece)
        held, emptied = self._held, []
        while most and held:
            data, slot = held.pop(0)
            if len(data) > most:
                held.insert(0, (data[most:], slot))
                data = data[:most]
            else:
                emptied.append(slot)
            pieces.append(data)
            most -= len(data)
        return pieces, emptied

    def _finish_read(self, count: int, emptied: list[MessageBuffer]) -> None:
        self._protocol.note_read(count)
        for slot in emptied:
            self._recycle(slot)

    def discard(self) -> None:
        """Drop the unread bytes."""
        self._copied.chunks.clear()
        while self._held:
            _, slot = self._held.pop(0)
            self._recycle(slot)

    def review(self) -> bool:
        """Shrink if little has come since the last review. Say whether another is needed."""
        pool = self._pool
        if pool.review():
            return True
        self._full_messages = 0
        pool.shrink()
        if pool.has_grown_buffers:
            while self._held:
                self._copy_out_oldest()
        # A posted receive cannot be recalled, so only the peer can free one, by sending.
        if pool.has_grown_buffers and not self._asked_to_shrink:
            self._asked_to_shrink = True
            self._protocol.send_control(SHRINK)
        # Data may yet land in a grown slot, and wait there for a reader that has stalled.
        return pool.has_grown_buffers
