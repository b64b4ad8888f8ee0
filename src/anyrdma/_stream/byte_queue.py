"""A queue of bytes that copies as little as it can."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Final, TypeAlias

Chunk: TypeAlias = bytes | bytearray | memoryview

#: Shorter chunks are joined, so that the overhead of each cannot multiply the memory held.
_SMALL: Final = 1024
_LONGEST_JOINED: Final = 16 * 1024


class ByteQueue:
    def __init__(self) -> None:
        self.chunks: deque[Chunk] = deque()

    def append(self, data: bytes) -> None:
        chunks = self.chunks
        if not chunks or len(data) >= _SMALL:
            chunks.append(data)
        elif type(tail := chunks[-1]) is bytearray and len(tail) < _LONGEST_JOINED:
            tail += data
        else:
            chunks.append(bytearray(data))

    def first_length(self) -> int:
        return len(self.chunks[0]) if self.chunks else 0

    def take(self, most: int) -> list[Chunk]:
        """Remove up to ``most`` bytes from the front, and return them in pieces."""
        chunks = self.chunks
        pieces = []
        while most and chunks:
            chunk = chunks.popleft()
            if len(chunk) > most:
                view = memoryview(chunk)
                chunks.appendleft(view[most:])
                chunk = view[:most]
            pieces.append(chunk)
            most -= len(chunk)
        return pieces


def joined(pieces: Sequence[Chunk]) -> bytes | memoryview:
    """Return the pieces as one, without a copy if there is only one."""
    if len(pieces) != 1:
        return b"".join(pieces)
    piece = pieces[0]
    return memoryview(piece) if isinstance(piece, bytearray) else piece
