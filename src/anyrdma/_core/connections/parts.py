"""Work that is joined from batches and requests, with its pages left as columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from .pages import PageRequests
from .requests import WorkRequest

Part: TypeAlias = list[WorkRequest] | PageRequests


class Parts:
    """Several parts, which stand in for the sequence of all their requests."""

    def __init__(self, pieces: Iterable[Part | Parts]) -> None:
        self.parts: list[Part] = []
        for piece in pieces:
            for part in parts_of(piece):
                if isinstance(part, PageRequests):
                    self.parts.append(part)
                elif self.parts and isinstance(last := self.parts[-1], list):
                    last.extend(part)
                else:
                    self.parts.append(part.copy())
        self._count = sum(map(len, self.parts))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: int) -> WorkRequest:
        for part in self.parts:
            if position < len(part):
                return part[position]
            position -= len(part)
        raise IndexError(position)


def parts_of(requests: Part | Parts) -> Sequence[Part]:
    return requests.parts if isinstance(requests, Parts) else (requests,)
