"""Registered memory of anyrdma's own, which no peer has the right to reach."""

from __future__ import annotations

import mmap

from ..memory.regions import MemoryRegion
from .queue_pair import ManagedQueuePair
from .states import State


def register_pages(qp: ManagedQueuePair, size: int) -> MemoryRegion:
    """Register fresh memory, in whole pages that hold nothing else. The caller releases it."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return qp.domain._register_now(memoryview(pages))


def register_until_end(qp: ManagedQueuePair, size: int) -> MemoryRegion:
    """As ``register_pages``, for memory that is released when the queue pair ends."""
    region = register_pages(qp, size)

    def release(state: State) -> None:
        if state.ended:
            qp.domain._release_now(region)

    qp.observe(release)
    return region
