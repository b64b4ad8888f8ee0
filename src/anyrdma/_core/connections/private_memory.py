"""Registered memory of anyrdma's own, which no peer has the right to reach."""

from __future__ import annotations

from ..._util.bounce import fresh_pages
from ..memory.regions import MemoryRegion
from .queue_pair import ManagedQueuePair
from .states import State


def register_pages(qp: ManagedQueuePair, size: int) -> MemoryRegion:
    """Register fresh memory, which the caller releases."""
    return qp.domain._register_now(fresh_pages(size))


def release_pages(qp: ManagedQueuePair, region: MemoryRegion) -> None:
    qp.domain._release_now(region)


def register_until_end(qp: ManagedQueuePair, size: int) -> MemoryRegion:
    """As ``register_pages``, for memory that is released when the queue pair ends."""
    region = register_pages(qp, size)

    def release(state: State) -> None:
        if state.ended:
            release_pages(qp, region)

    qp.observe(release)
    return region
