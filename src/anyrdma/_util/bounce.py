"""Copy or pin: how memory that is not registered reaches a device.

Pinning costs system calls whatever the length, and copying costs time in proportion to it. So long
data is registered where it lies for as long as it moves, and short data is copied through a *bounce
buffer*, which is registered once. Connections and transfers both decide and allocate here.
"""

from __future__ import annotations

import mmap
from collections import OrderedDict
from typing import Final, Generic, TypeVar

from .signals import Signal

_R = TypeVar("_R")

#: Up to this many bytes, copying is cheaper than pinning.
LONGEST_COPY: Final = 64 << 10
#: Bounce buffers are handed out in runs of cells of this many bytes.
_CELL = 256


def should_pin(view: memoryview | None, length: int) -> bool:
    """Say whether to pin ``length`` bytes. Memory without a view is a GPU's, and must be pinned."""
    return view is None or length > LONGEST_COPY


def fresh_pages(size: int) -> memoryview:
    """Return new memory to register, in whole pages that hold nothing else."""
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


class Claim(Generic[_R]):
    """A request for room. If it is longer than a copy need be, it settles for ``LONGEST_COPY``."""

    __slots__ = ("cells", "length", "offset", "region")

    #: Set once the claim is granted.
    region: _R

    def __init__(self, length: int) -> None:
        self.length = length
        self.offset = 0
        #: A bit for each cell that has been granted.
        self.cells = 0


class BounceBuffers(Generic[_R]):
    """Registered regions that any number of tasks share. Those that find no room take turns.

    The first region has at least ``LONGEST_COPY`` bytes and is never removed, so every claim is
    granted once those ahead of it have been put back.
    """

    def __init__(self, first: _R, size: int) -> None:
        #: For each region, a bit for each of its cells, and a bit for each that is free.
        self._all: dict[_R, int] = {}
        self._free: dict[_R, int] = {}
        self._first = first
        #: The added regions that nobody uses, so that finding them need not visit the others.
        self._idle: set[_R] = set()
        self.waiting: OrderedDict[Claim[_R], Signal] = OrderedDict()
        self._all[first] = self._free[first] = (1 << size // _CELL) - 1

    def try_take(self, claim: Claim[_R]) -> bool:
        """Grant the whole claim if that needs no wait, and say whether it did."""
        return not (self.waiting and claim.length) and self._grant(claim, claim.length)

    def try_take_some(self, claim: Claim[_R]) -> bool:
        return not self.waiting and self._grant_some(claim)

    async def take(self, claim: Claim[_R]) -> None:
        """Wait until the claim is granted. However this ends, the caller must ``put_back``."""
        if not self.try_take_some(claim):
            self.waiting[claim] = granted = Signal()
            await granted.wait()

    def add(self, region: _R, size: int, claim: Claim[_R]) -> None:
        """Add a region, and grant the claim for whose sake it was registered out of turn."""
        self._all[region] = self._free[region] = (1 << size // _CELL) - 1
        self._idle.add(region)
        self._grant_some(claim)
        self._serve_waiting()

    def put_back(self, claim: Claim[_R]) -> None:
        self.waiting.pop(claim, None)
        if claim.cells:
            region = claim.region
            self._free[region] |= claim.cells
            claim.cells = 0
            if region is not self._first and self._free[region] == self._all[region]:
                self._idle.add(region)
        self._serve_waiting()

    def remove_idle(self, keep: int) -> list[_R]:
        """Return the added regions that nobody uses, but for the ``keep`` largest of them."""
        if len(self._idle) <= keep:
            return []
        idle = sorted(self._idle, key=self._all.__getitem__, reverse=True)[keep:]
        self._idle.difference_update(idle)
        for region in idle:
            del self._all[region], self._free[region]
        return idle

    def _serve_waiting(self) -> None:
        waiting = self.waiting
        while waiting and self._grant_some(first := next(iter(waiting))):
            waiting.pop(first).notify()

    def _grant_some(self, claim: Claim[_R]) -> bool:
        return self._grant(claim, claim.length) or (
            claim.length > LONGEST_COPY and self._grant(claim, LONGEST_COPY)
        )

    def _grant(self, claim: Claim[_R], length: int) -> bool:
        count = -(-length // _CELL)
        for region, free in self._free.items():
            # Each pass leaves the bits at which a run of at least ``run`` free cells starts.
            starts, run = free if count else 1, 1
            while run < count:
                more = min(run, count - run)
                starts &= starts >> more
                run += more
            if starts:
                first = (starts & -starts).bit_length() - 1
                claim.region, claim.offset, claim.length = region, first * _CELL, length
                claim.cells = ((1 << count) - 1) << first
                self._free[region] = free ^ claim.cells
                if count:
                    self._idle.discard(region)
                return True
        return False
