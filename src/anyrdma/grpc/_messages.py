"""gRPC's length-prefixed messages, and the status that ends a call. No I/O."""

from __future__ import annotations

import zlib
from collections import deque
from struct import Struct
from typing import NamedTuple

from grpc import StatusCode

_PREFIX = Struct("!BI")
#: The encodings, with the argument that selects each one's container in zlib.
WBITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


class Metadatum(NamedTuple):
    key: str
    value: str | bytes


class Status(NamedTuple):
    code: StatusCode
    details: str = ""
    metadata: tuple[Metadatum, ...] = ()


class StatusError(Exception):
    """Ends one call with a status. It never reaches a caller or a servicer."""

    def __init__(self, code: StatusCode, details: str) -> None:
        super().__init__(details)
        self.status = Status(code, details)


class IncomingMessages:
    """The bytes that a call has received. They are parsed only as messages are taken."""

    def __init__(self, limit: int) -> None:
        self.data = bytearray()
        self.encoding: bytes | None = None
        self._limit = limit

    def needed(self) -> int:
        """Return how many bytes :meth:`take` needs: just the prefix, if it will refuse that."""
        if len(self.data) < _PREFIX.size:
            return _PREFIX.size
        length: int
        _, length = _PREFIX.unpack_from(self.data)
        return _PREFIX.size + (length if length <= self._limit else 0)

    def take(self) -> bytes:
        compressed, length = _PREFIX.unpack_from(self.data)
        if length > self._limit:
            raise self._too_long(f"of {length} bytes,")
        end = _PREFIX.size + length
        message = memoryview(self.data)[_PREFIX.size : end].tobytes()
        del self.data[:end]
        return self._decompress(message, compressed) if compressed else message

    def _decompress(self, message: bytes, flag: int) -> bytes:
        if flag != 1 or self.encoding not in WBITS:
            raise StatusError(
                StatusCode.INTERNAL,
                f"a message has the compression flag {flag} under grpc-encoding {self.encoding!r}",
            )
        decompressor = zlib.decompressobj(WBITS[self.encoding])
        try:
            message = decompressor.decompress(message, self._limit + 1)
        except zlib.error as error:
            raise StatusError(StatusCode.INTERNAL, f"a message is corrupt: {error}") from None
        if len(message) > self._limit:
            raise self._too_long("that, once decompressed, is")
        if not decompressor.eof or decompressor.unused_data:
            raise StatusError(StatusCode.INTERNAL, "a compressed message has the wrong length")
        return message

    def _too_long(self, which: str) -> StatusError:
        return StatusError(
            StatusCode.RESOURCE_EXHAUSTED,
            f"received a message {which} over max_receive_message_length ({self._limit})",
        )


class OutgoingMessages:
    """The bytes that a call has yet to send."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._pieces: deque[bytes | memoryview] = deque()
        self._limit = limit

    def put(self, message: bytes, encoding: bytes | None) -> None:
        if type(message) is not bytes:
            message = memoryview(message).tobytes()  # The caller may change it before it is sent.
        if len(message) > self._limit:
            raise StatusError(
                StatusCode.RESOURCE_EXHAUSTED,
                f"tried to send a message of {len(message)} bytes, "
                f"over max_send_message_length ({self._limit})",
            )
        if encoding:
            # The fastest level, since the link is faster than any.
            message = zlib.compress(message, 1, WBITS[encoding])
        self._pieces += _PREFIX.pack(bool(encoding), len(message)), message
        self.size += _PREFIX.size + len(message)

    def take(self, most: int) -> bytes:
        pieces = self._pieces
        if most >= self.size:
            data = b"".join(pieces)
            self.clear()
            return data
        self.size -= most
        taken = []
        while len(pieces[0]) <= most:
            most -= len(pieces[0])
            taken.append(pieces.popleft())
        view = memoryview(pieces[0])
        pieces[0] = view[most:]
        return b"".join([*taken, view[:most]])

    def clear(self) -> None:
        self._pieces.clear()
        self.size = 0
