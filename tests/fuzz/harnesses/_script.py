"""Reads a fuzzer's input as a series of choices."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


class Script:
    """Gives zeros once the input has run out, and is then false."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, count: int) -> bytes:
        self._at += count
        return self._data[self._at - count : self._at]

    def number(self, size: int = 1) -> int:
        return int.from_bytes(self.take(size), "big")

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.number() % len(choices)]

    def usually(self, right: int, size: int) -> int:
        """Return the value that gets past a check, or now and then any other."""
        return self.number(size) if self.number() >= 0xF0 else right
