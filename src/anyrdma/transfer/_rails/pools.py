"""Memory that is registered for one piece: the arrays' own, or slabs to copy through."""

from __future__ import annotations

import errno
import math
import mmap
import resource
from collections.abc import Iterable
from contextlib import AsyncExitStack
from typing import Final

import anyio

from ... import Access, Domain, MemoryRegion, RdmaError
from ..._util.signals import Signal
from .._arrays.layout import Buffer

SLAB_SIZE: Final = 1 << 20
_RESERVE_SIZE = 64 << 10
_IDLE_SLABS = 4
#: A pool's share of the locked-memory limit, once it has met that. Connections need the rest.
_SHARE = 8


def lacks_memory(error: BaseException) -> bool:
    return isinstance(error, RdmaError) and error.errno in (errno.ENOMEM, errno.EPERM)


async def close_all(regions: Iterable[MemoryRegion]) -> None:
    """Close every region, even in a task that asyncio's ``cancel`` keeps interrupting."""
    with anyio.CancelScope(shield=True):
        async with AsyncExitStack() as stack:
            for region in regions:
                stack.push_async_callback(region.aclose)


def _new_slab(size: int) -> Buffer:
    return Buffer(memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE)), size, True)


class Pool:
    """For one direction on one device. Its reserve serves when no more can be pinned."""

    def __init__(self, domain: Domain, access: Access, reserve: MemoryRegion) -> None:
        self._domain = domain
        self._access = access
        self._reserve = reserve
        self._reserve_is_free = True
        self._idle: list[MemoryRegion] = []
        self._sizes: dict[MemoryRegion, int] = {}
        self._holders: dict[MemoryRegion, object] = {}
        self._held = 0
        self._ceiling = math.inf
        self._changes = Signal()

    @classmethod
    async def open(cls, domain: Domain, access: Access) -> Pool:
        return cls(domain, access, await domain.register(_new_slab(_RESERVE_SIZE).view, access))

    async def register(self, buffer: Buffer, *, past_ceiling: bool = False) -> MemoryRegion | None:
        """Register ``buffer`` and release it. Return None if it had better be copied."""
        # A GPU's memory is not locked memory, and cannot be copied.
        size = 0 if buffer.view is None else buffer.size
        try:
            if size and self._held + size > self._ceiling and not past_ceiling:
                return None
            self._held += size
            try:
                region = await self._domain.register(buffer.registrable, self._access)
            except BaseException as error:
                self._held -= size
                if size and lacks_memory(error):
                    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
                    self._ceiling = math.inf if limit == resource.RLIM_INFINITY else limit / _SHARE
                    return None
                # The kernel will not pin some memory for writing, such as a file's mapping.
                if size and isinstance(error, RdmaError) and error.errno == errno.EFAULT:
                    return None
                raise
        finally:
            buffer.release()
        self._sizes[region] = size
        return region

    async def take_slab(self, holder: object) -> MemoryRegion:
        """A frozen peer keeps the slabs that it has, so one that has none may pass the ceiling."""
        slab = None if self._idle else await self.register(_new_slab(SLAB_SIZE))
        if not (slab or self._idle or self._reserve_is_free or holder in self._holders.values()):
            slab = await self.register(_new_slab(_RESERVE_SIZE), past_ceiling=True)
        while not (slab or self._idle or self._reserve_is_free):
            await self._changes.wait()
        if slab is None and self._idle:
            self._idle.sort(key=lambda each: each.length)
            slab = self._idle.pop()
        elif slab is None:
            slab, self._reserve_is_free = self._reserve, False
        self._holders[slab] = holder
        return slab

    def put_slab(self, slab: MemoryRegion) -> None:
        del self._holders[slab]
        if slab is self._reserve:
            self._reserve_is_free = True
        else:
            self._idle.append(slab)
        self._changes.notify()

    async def release(self, regions: list[MemoryRegion]) -> None:
        """Close ``regions``, and any slabs beyond the few that are worth keeping."""
        regions = regions + self._idle[_IDLE_SLABS:]
        if not regions:
            return
        del self._idle[_IDLE_SLABS:]
        try:
            await close_all(regions)
        finally:
            self._held -= sum(self._sizes.pop(region) for region in regions)
