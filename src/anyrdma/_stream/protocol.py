"""The rules of the stream protocol, as a state machine without I/O. See ``docs/wire-stream.md``.

Two kinds of credit flow back to a sender. A *slot* is a receive that the peer has posted, and every
message uses one. The *window* counts bytes that the peer's program has yet to read. So the slots
keep the device from meeting a missing receive, and the window bounds the receiver's memory.

This file only counts. The bytes themselves are in ``sender.py`` and ``receiver.py``.
"""

from __future__ import annotations

from typing import Final

from .wire import (
    CLOSE,
    CLOSE_ACK,
    CREDIT,
    DATA,
    EOF,
    HEADER,
    HEADER_SIZE,
    HELLO,
    KIND_BITS,
    KIND_MASK,
    SHRINK,
    VERSION,
    Greeting,
    ProtocolError,
)

#: A reader that has caught up always leaves its peer this much window.
PROMISED_WINDOW: Final = 64 * 1024

_pack: Final = HEADER.pack
_unpack: Final = HEADER.unpack_from


class StreamProtocol:
    """One end of a stream.

    Every message returns the slots and window that are owed. The last slot is kept for a control
    message that returns at least one slot itself, so the two ends can never both be left without.
    """

    def __init__(self, own: Greeting, peer: Greeting, *, connecting: bool) -> None:
        self._own_window = own.window
        self._peer_slots, self._peer_window = peer.slots, peer.window
        self._first_capacity = peer.slot_size - HEADER_SIZE
        self._window_threshold = max(min(own.window // 4, own.window - PROMISED_WINDOW), 1)

        #: The credit that this end has.
        self.slots = peer.slots
        self.window = peer.window
        #: How much data fits in the slot that the next message will land in.
        self.capacity = self._first_capacity
        self._messages_sent = 0
        #: How many messages there had been, after the latest that had data.
        self._last_data = 0
        #: Where the capacity changes: after how many messages in all, and to what.
        self._capacity_changes: list[tuple[int, int]] = []
        self._latest_scale = 0
        #: After SHRINK, messages are sent until there have been this many in all.
        self._use_slots_until = 0
        #: Bytes that have taken their window, and wait for a slot.
        self.unsent = 0
        self._controls: list[int] = [HELLO] if connecting else []
        #: EOF and CLOSE, which wait for the unsent bytes.
        self._endings: list[int] = []

        #: The slots that are posted, or that the peer's messages are on their way to. The others
        #: are *held*: they have had a message, and are not yet posted again.
        self._circulating = own.slots
        #: The credit that this end owes, and the scale of the smallest of those slots.
        self._owed_slots = 0
        self._owed_window = 0
        self._owed_scale = 0
        #: The bytes that have arrived and have not been read.
        self.buffered = 0

        #: False only while no data is unsent and no control message is wanted. Checking this is
        #: cheaper than asking ``wants_control`` after every message.
        self.needs_flush = connecting
        self.total_sent = 0
        self.total_read = 0
        #: Whether this end may send: iWARP wants the connecting side to speak first.
        self.greeted = connecting
        self.eof_sent = False
        self.eof_received = False
        self.closing = False
        self.peer_closed = False
        self._close_sent = False
        self._close_acknowledged = False

    @property
    def finished(self) -> bool:
        """Whether disconnecting now loses nothing that the peer would read."""
        return self._close_acknowledged or self.peer_closed

    @property
    def acknowledged(self) -> int:
        """How many messages are known to be with the peer, since it has returned their slots."""
        return self._messages_sent - (self._peer_slots - self.slots)

    @property
    def has_delivered(self) -> bool:
        """Whether all data is known to be with the peer."""
        return self.finished or (not self.unsent and self.acknowledged >= self._last_data)

    def sendable(self) -> int:
        """Return how many of the program's bytes a DATA message could carry now."""
        if self.slots < 2 or self.unsent:
            return 0
        return self.capacity if self.capacity < self.window else self.window

    def defer(self, length: int) -> None:
        """Account for bytes that have window and are to be sent when there is a slot."""
        self.window -= length
        self.total_sent += length
        self.unsent += length
        self.needs_flush = True

    def deferred_sendable(self) -> int:
        """Return how many of the unsent bytes a DATA message could carry now."""
        return min(self.capacity, self.unsent) if self.slots > 1 else 0

    def should_coalesce(self) -> bool:
        """Whether small writes had better wait until they fill a message.

        That is so when the peer's slots have grown and half of them are in use. The peer returns
        those once its program has read them, and meanwhile the others can carry much more.
        """
        return (
            2 * self.slots <= self._peer_slots
            and self.capacity > self._first_capacity
            and self.window > 0
            and not self._endings
        )

    def deferred_header(self, length: int) -> bytes:
        """Account for a DATA message with unsent bytes, and return its header."""
        self.unsent -= length
        return self.header(DATA, 0)

    def wants_control(self) -> bool:
        """Say whether a control message should be sent now."""
        if (
            self._owed_slots >= self._circulating >> 1
            or self._owed_window >= self._window_threshold
            or self._controls
            or (self._endings and not self.unsent)
            or self._messages_sent < self._use_slots_until
        ):
            return self.slots > 1 or (self.slots == 1 and self._owed_slots > 0)
        self.needs_flush = self.unsent > 0
        return False

    def control_message(self) -> bytes:
        """Account for the control message that is wanted, and return it."""
        if self._controls:
            kind = self._controls.pop(0)
        elif self._endings and not self.unsent:
            kind = self._endings.pop(0)
            self._close_sent = kind == CLOSE
        else:
            kind = CREDIT
        return self.header(kind, 0)

    def header(self, kind: int, length: int) -> bytes:
        """Account for a message that takes ``length`` bytes of window, and return its header."""
        header = _pack(
            VERSION, self._owed_scale << KIND_BITS | kind, self._owed_slots, self._owed_window
        )
        self._owed_slots = self._owed_window = 0
        self.slots -= 1
        self.window -= length
        self.total_sent += length
        self._messages_sent += 1
        if kind == DATA:
            self._last_data = self._messages_sent
        if self._capacity_changes:
            self._update_capacity()
        return header

    def _update_capacity(self) -> None:
        position, capacity = self._capacity_changes[0]
        if position == self._messages_sent:
            self._capacity_changes.pop(0)
            self.capacity = capacity

    def send_control(self, kind: int) -> None:
        """Have a CREDIT or a SHRINK sent, unless one is waiting already."""
        if kind not in self._controls:
            self._controls.append(kind)
            self.needs_flush = True

    def send_eof(self) -> None:
        if not (self.eof_sent or self.closing):
            self.eof_sent = True
            self._endings.append(EOF)
            self.needs_flush = True

    def close(self) -> None:
        """Send CLOSE after the unsent bytes. The caller discards its input."""
        if not self.closing:
            self.closing = True
            self._endings.append(CLOSE)
            self.buffered = 0
            self.needs_flush = True

    def receive(self, message: memoryview, size: int) -> int:
        """Act on the header of a message of ``size`` bytes, and return how much data to keep.

        Its slot counts as held until ``release_slot``.
        """
        length = size - HEADER_SIZE
        if length < 0:
            raise ProtocolError(f"the peer sent a message of only {size} bytes")
        version, scale_and_kind, slots, window = _unpack(message)
        kind = scale_and_kind & KIND_MASK
        self._check_kind(version, kind)
        if slots:
            self._note_scale(scale_and_kind >> KIND_BITS)
        self.slots += slots
        self.window += window
        if self.slots > self._peer_slots or self.window > self._peer_window:
            raise ProtocolError("the peer returned more credit than had been used")
        self._circulating -= 1
        if self._owed_slots >= self._circulating >> 1:
            if self._owed_slots > self._circulating:
                raise ProtocolError("the peer sent more messages than it had slots for")
            self.needs_flush = True

        if kind != DATA:
            self._receive_control(kind, length)
        elif self.buffered + self._owed_window + length > self._own_window:
            raise ProtocolError("the peer sent more bytes than its window allows")
        elif not self.closing:
            self.buffered += length
            return length
        return 0

    def _check_kind(self, version: int, kind: int) -> None:
        if version != VERSION:
            raise ProtocolError(f"the peer sent a message of version {version}, not {VERSION}")
        if (kind == HELLO) == self.greeted:
            raise ProtocolError("the peer must say hello once, first, and only if it connected")
        if kind == DATA and self.eof_received:
            raise ProtocolError("the peer sent data after its end of file")

    def _note_scale(self, scale: int) -> None:
        """Record the size of the slots that are about to be added to those in hand."""
        if scale != self._latest_scale:
            self._latest_scale = scale
            capacity = 1 << scale if scale else self._first_capacity
            self._capacity_changes.append((self._messages_sent + self.slots, capacity))
            self._update_capacity()

    def _receive_control(self, kind: int, length: int) -> None:
        if length:
            raise ProtocolError(f"the peer sent a message of kind {kind} with a payload")
        self.needs_flush |= kind in (CLOSE, SHRINK)
        if kind == HELLO:
            self.greeted = True
        elif kind == EOF and not self.eof_received:
            self.eof_received = True
        elif kind == CLOSE and not self.peer_closed:
            self.eof_received = self.peer_closed = True
            # The peer would only discard them.
            self.unsent = 0
            self._controls.append(CLOSE_ACK)
        elif kind == CLOSE_ACK and self._close_sent:
            self._close_acknowledged = True
        elif kind == SHRINK:
            self._use_slots_until = self._messages_sent + self.slots
        elif kind != CREDIT:
            raise ProtocolError(f"the peer sent an unexpected message of kind {kind}")

    def release_slot(self, scale: int) -> None:
        """Owe the peer a slot that has been posted in place of a held one.

        The caller keeps at least ``LEAST_SLOTS`` from being held. The slot takes ``2 ** scale``
        bytes of data, or with a scale of 0 what the greeting said.
        """
        if not self._owed_slots or scale < self._owed_scale:
            self._owed_scale = scale
        self._circulating += 1
        self._owed_slots += 1
        if self._owed_slots >= self._circulating >> 1:
            self.needs_flush = True

    def is_behind(self) -> bool:
        """Say whether so much is unread that the peer may be waiting for window."""
        return self.buffered > self._own_window >> 1

    def return_window(self) -> None:
        """Have any window that is owed sent, however little it is."""
        if self._owed_window:
            self.send_control(CREDIT)

    def note_read(self, count: int) -> None:
        """Owe the peer the window for bytes that the program has taken."""
        self.buffered -= count
        self._owed_window += count
        self.total_read += count
        if self._owed_window >= self._window_threshold:
            self.needs_flush = True
