"""Frames outgoing FPDUs, and holds them as a list for ``sendmsg``. No I/O."""

from typing import Final

import google_crc32c

from .wire import LAST, TRAILERS, U32, UNTAGGED_HEADER, UNTAGGED_OVERHEAD

#: Copying a payload up to this size is cheaper than two more entries in the list.
_COPY_LIMIT: Final = 2048
_BATCH_BYTES: Final = 1 << 20
# sendmsg takes at most 1,024 parts. The margin is for a long inline SEND's FPDUs.
_BATCH_PARTS: Final = 960


def checksum(data: bytes) -> bytes:
    value: int = google_crc32c.value(data)
    return value.to_bytes(4, "little")


class Framer:
    """Holds one batch of FPDUs until the socket has taken it.

    A new batch is begun only when the last has gone, which bounds the memory that a slow peer can
    make us hold.
    """

    def __init__(self) -> None:
        self.parts: list[bytes | memoryview] = []
        self.size = 0
        self.full = False
        self.crc = False

    @property
    def room(self) -> int:
        """How many more bytes make the batch full."""
        return _BATCH_BYTES - self.size

    def add(self, header: bytes, payload: bytes | memoryview) -> None:
        """Add one FPDU. A large payload is not copied: the batch keeps a view of it."""
        length = len(payload)
        trailer = TRAILERS[(len(header) + length) & 3]
        parts = self.parts
        if self.crc:
            # The payload is copied, since it could change between taking the CRC and sending.
            covered = b"".join((header, payload, trailer[4:]))
            parts += covered, checksum(covered)
        elif length <= _COPY_LIMIT:
            parts.append(b"".join((header, payload, trailer)))
        else:
            parts += header, payload, trailer
        self.size += len(header) + length + len(trailer)
        if self.size >= _BATCH_BYTES or len(parts) >= _BATCH_PARTS:
            self.full = True

    def add_message(self, kind: int, queue: int, number: int, body: bytes) -> None:
        """Add an untagged message that takes one FPDU."""
        length = UNTAGGED_OVERHEAD + len(body)
        self.add(UNTAGGED_HEADER.pack(length, kind | LAST, 0, queue, number & U32, 0), body)

    def drop(self, count: int) -> None:
        """Forget the first ``count`` bytes, which the socket has taken."""
        parts = self.parts
        self.size -= count
        if not self.size:
            parts.clear()
            self.full = False
            return
        whole = 0
        while count >= (length := len(parts[whole])):
            count -= length
            whole += 1
        del parts[:whole]
        parts[0] = parts[0][count:]

    def renew_views(self, owner: object, copy: bool) -> None:
        """Replace each view of ``owner``'s memory with one of our own, or else with a copy."""
        for index, part in enumerate(self.parts):
            if isinstance(part, memoryview) and part.obj is owner:
                self.parts[index] = bytes(part) if copy else part[:]

    def take(self) -> bytes:
        """Remove and return everything."""
        data = b"".join(self.parts)
        self.drop(self.size)
        return data
