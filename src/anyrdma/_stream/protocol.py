"""The stream's wire protocol, as a state machine without I/O. See ``docs/wire-stream.md``."""

from __future__ import annotations

import struct
from collections import deque
from errno import EPROTO
from typing import Final, NamedTuple

VERSION: Final = 1

#: Version, kind, slots returned, window returned.
HEADER: Final = struct.Struct(">BBHI")
HEADER_SIZE: Final = HEADER.size

DATA: Final = 0
HELLO: Final = 1
CREDIT: Final = 2
EOF: Final = 3
CLOSE: Final = 4
CLOSE_ACK: Final = 5

#: A reader that has caught up always leaves its peer this much window.
PROMISED_WINDOW: Final = 64 * 1024

_GREETING: Final = struct.Struct(">4sBxHII")
_MAGIC: Final = b"ARDS"
_LEAST_SLOTS: Final = 4
#: Arrivals shorter than this are joined, so that overhead cannot multiply what the window bounds.
_SMALL: Final = 1024
#: Beyond this, copying a chunk again to join it to the next costs more than another read.
_LARGE: Final = 32 * 1024


class ProtocolError(ConnectionError):
    """The peer broke the stream protocol."""

    errno = EPROTO


class Greeting(NamedTuple):
    """What one side can receive. It travels as the private data of connect and accept."""

    slots: int
    slot_size: int
    window: int

    def to_bytes(self) -> bytes:
        return _GREETING.pack(_MAGIC, VERSION, *self)

    @classmethod
    def from_bytes(cls, data: bytes, *, is_reply: bool) -> Greeting:
        if len(data) < _GREETING.size or not data.startswith(_MAGIC):
            raise ProtocolError("the peer is not an anyrdma stream: it sent no stream greeting")
        _, version, slots, slot_size, window = _GREETING.unpack_from(data)
        # A request names the newest version that its sender knows, and the reply picks one.
        if version < VERSION or (is_reply and version > VERSION):
            raise ProtocolError(f"the peer speaks stream version {version}, not {VERSION}")
        if slots < _LEAST_SLOTS or slot_size <= HEADER_SIZE or not window:
            raise ProtocolError(
                f"the peer's greeting offers too little: {slots} slots of {slot_size} bytes "
                f"and a window of {window}"
            )
        return cls(slots, slot_size, window)


class StreamProtocol:
    """One end of a stream.

    Every message uses one of the peer's slots, and returns the slots and window that are owed.
    The last slot is kept for a control message that returns at least one slot itself, so the two
    ends can never both be left without.
    """

    def __init__(self, own: Greeting, peer: Greeting, *, connecting: bool) -> None:
        self._own = own
        self._peer = peer
        self._largest = peer.slot_size - HEADER_SIZE
        self._slot_threshold = own.slots // 2
        self._window_threshold = max(min(own.window // 4, own.window - PROMISED_WINDOW), 1)
        #: What this end may still send.
        self.slots = peer.slots
        self.window = peer.window
        self._owed_slots = 0
        self._owed_window = 0
        self._controls: deque[int] = deque([HELLO] if connecting else [])
        self._chunks: deque[bytes | bytearray] = deque()
        self._offset = 0
        self._last_read_size = PROMISED_WINDOW
        #: The bytes that have arrived and have not been read.
        self.buffered = 0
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

    def sendable(self) -> int:
        """Return how many bytes the next DATA message may carry."""
        if self.slots < 2 or self._controls or not self.greeted:
            return 0
        return self._largest if self._largest < self.window else self.window

    def data_header(self, length: int) -> bytes:
        """Account for a DATA message, and return its header."""
        self.window -= length
        self.total_sent += length
        return self._header(DATA)

    def wants_control(self) -> bool:
        """Say whether a control message should be sent now."""
        return (
            bool(self._controls)
            or self._owed_slots >= self._slot_threshold
            or self._owed_window >= self._window_threshold
        ) and (self.slots > 1 or (self.slots == 1 and self._owed_slots > 0))

    def control_message(self) -> bytes:
        """Account for the control message that is wanted, and return it."""
        kind = self._controls.popleft() if self._controls else CREDIT
        self._close_sent |= kind == CLOSE
        return self._header(kind)

    def _header(self, kind: int) -> bytes:
        header = HEADER.pack(VERSION, kind, self._owed_slots, self._owed_window)
        self.slots -= 1
        self._owed_slots = self._owed_window = 0
        return header

    def send_eof(self) -> None:
        if not self.eof_sent:
            self.eof_sent = True
            self._controls.append(EOF)

    def close(self) -> None:
        if not self.closing:
            self.closing = True
            self._controls.append(CLOSE)

    def discard_input(self) -> None:
        self._chunks.clear()
        self.buffered = self._offset = 0

    def receive(self, *messages: memoryview) -> None:
        """Take in messages, copying what they carry, and count their slots as free again."""
        # Payloads are copied together, as much as the reader takes at once, so that reading
        # need not copy them again.
        payloads: list[memoryview] = []
        total = 0
        try:
            for message in messages:
                if length := self._receive_header(message):
                    if payloads and total + length > self._last_read_size:
                        self._keep(b"".join(payloads))
                        payloads, total = [], 0
                    payloads.append(message[HEADER_SIZE:])
                    total += length
        finally:
            if payloads:
                self._keep(b"".join(payloads))

    def _keep(self, data: bytes) -> None:
        chunks = self._chunks
        if len(data) >= _SMALL or not chunks:
            chunks.append(data)
        elif type(tail := chunks[-1]) is bytearray and len(tail) < 16 * _SMALL:
            tail += data
        else:
            chunks.append(bytearray(data))

    def _receive_header(self, message: memoryview) -> int:
        """Act on a message's header, and return how many bytes of it are to be kept."""
        length = len(message) - HEADER_SIZE
        if length < 0:
            raise ProtocolError(f"the peer sent a message of only {len(message)} bytes")
        version, kind, slots, window = HEADER.unpack_from(message)
        if version != VERSION:
            raise ProtocolError(f"the peer sent a message of version {version}, not {VERSION}")
        self.slots += slots
        self.window += window
        if self.slots > self._peer.slots or self.window > self._peer.window:
            raise ProtocolError("the peer returned more credit than had been used")
        self._owed_slots += 1
        if self._owed_slots > self._own.slots:
            raise ProtocolError("the peer sent more messages than it had slots for")
        if (kind == HELLO) == self.greeted:
            raise ProtocolError("the peer must say hello once, first, and only if it connected")

        if kind != DATA:
            self._receive_control(kind, length)
        elif self.eof_received:
            raise ProtocolError("the peer sent data after its end of file")
        elif self.buffered + self._owed_window + length > self._own.window:
            raise ProtocolError("the peer sent more bytes than its window allows")
        elif not self.closing:
            self.buffered += length
            return length
        return 0

    def _receive_control(self, kind: int, length: int) -> None:
        if length:
            raise ProtocolError(f"the peer sent a message of kind {kind} with a payload")
        if kind == HELLO:
            self.greeted = True
        elif kind == EOF and not self.eof_received:
            self.eof_received = True
        elif kind == CLOSE and not self.peer_closed:
            self.eof_received = self.peer_closed = True
            self._controls.append(CLOSE_ACK)
        elif kind == CLOSE_ACK and self._close_sent:
            self._close_acknowledged = True
        elif kind != CREDIT:
            raise ProtocolError(f"the peer sent an unexpected message of kind {kind}")

    def read(self, max_bytes: int) -> bytes:
        """Return up to ``max_bytes`` of what is buffered, which must be something."""
        self._last_read_size = max_bytes
        chunks = self._chunks
        chunk, start = chunks[0], self._offset
        if start or len(chunk) > max_bytes:
            data = bytes(chunk[start : start + max_bytes])
            self._offset += len(data)
            if self._offset == len(chunk):
                chunks.popleft()
                self._offset = 0
        else:
            data = bytes(chunks.popleft())
            if chunks and len(data) < _LARGE and (total := len(data) + len(chunks[0])) <= max_bytes:
                parts = [data, chunks.popleft()]
                while chunks and (total := total + len(chunks[0])) <= max_bytes:
                    parts.append(chunks.popleft())
                data = b"".join(parts)
        self.buffered -= len(data)
        self._owed_window += len(data)
        self.total_read += len(data)
        return data
