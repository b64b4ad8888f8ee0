"""Cutting a transfer into pieces, each of which is a list of spans."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Final, TypeAlias, TypeVar

_K = TypeVar("_K")

#: Some of one array's bytes: the array's number, where they start and how many they are.
Span: TypeAlias = tuple[int, int, int]

#: Where a span is in registered memory: a key, an address, and whether the span is *packed*.
#: A packed span lies end to end from the address. Otherwise the address is that of the array's
#: buffer. A peer's place has an rkey, and one of our own has a region and an offset in it.
Place: TypeAlias = tuple[_K, int, bool]

LONGEST_PIECE: Final = 16 << 20
MOST_SPANS: Final = 1024


class Pieces:
    """What is left to read."""

    def __init__(self, spans: Iterable[Span], longest: int = LONGEST_PIECE) -> None:
        self._spans = deque(spans)
        self._longest = longest

    def take(self, longest: int | None = None) -> list[Span]:
        """Return the next piece, which is empty if there is none."""
        spans, room = self._spans, longest or self._longest
        piece: list[Span] = []
        while spans and room and len(piece) < MOST_SPANS:
            number, start, length = span = spans.popleft()
            if length > room:
                spans.appendleft((number, start + room, length - room))
                span, length = (number, start, room), room
            piece.append(span)
            room -= length
        return piece

    def __bool__(self) -> bool:
        return bool(self._spans)

    def put_back(self, spans: list[Span]) -> None:
        self._spans.extendleft(reversed(spans))


def size_of(spans: Iterable[Span]) -> int:
    return sum([length for _, _, length in spans])


def split(spans: list[Span], size: int) -> tuple[list[Span], list[Span]]:
    """Return the spans of the first ``size`` bytes, and those of the rest."""
    for position, (number, start, length) in enumerate(spans):
        if not size:
            return spans[:position], spans[position:]
        if size < length:
            head, tail = (number, start, size), (number, start + size, length - size)
            return [*spans[:position], head], [tail, *spans[position + 1 :]]
        size -= length
    return spans, []


def skip(spans: list[Span], places: list[Place[_K]], size: int) -> list[Place[_K]]:
    """Return the places of what is left of ``spans`` after their first ``size`` bytes."""
    for position, (_, _, length) in enumerate(spans):
        if size < length:
            key, address, packed = places[position]
            return [(key, address + size if packed else address, packed), *places[position + 1 :]]
        size -= length
    return []
