"""An agent's open devices, and the memory that it registers on each for one piece at a time."""

from __future__ import annotations

import errno
from collections.abc import Iterable
from contextlib import AsyncExitStack
from typing import Final, NamedTuple

import anyio

from ... import Access, Domain, Fabric, MemoryRegion, RdmaError
from ..._util.bounce import LONGEST_COPY, BounceBuffers, Claim, fresh_pages
from ..._util.budget import POOL_SHARE, lockable_room
from ..._util.layout import Buffer
from .._protocol.wire import Network
from .nics import SOFT, Nic

_SLAB_SIZE: Final = 1 << 20
#: How many slabs stay registered while nothing uses them.
_IDLE_SLABS: Final = 4


def lacks_memory(error: BaseException) -> bool:
    return isinstance(error, RdmaError) and error.errno in (errno.ENOMEM, errno.EPERM)


async def close_regions(regions: Iterable[MemoryRegion]) -> None:
    """Close every region, even in a task that asyncio's ``cancel`` keeps interrupting."""
    with anyio.CancelScope(shield=True):
        async with AsyncExitStack() as stack:
            for region in regions:
                stack.push_async_callback(region.aclose)


class Pool:
    """The registered memory of the pieces that move in one direction on one device.

    A transfer never fails for lack of locked memory. What cannot be pinned is copied through a
    bounce buffer, and one of those, the reserve, is registered from the start. Larger ones, the
    *slabs*, are added while memory allows. Once the kernel has refused a registration, the pool
    keeps to its share of the limit, so that there is room left for connections.
    """

    def __init__(self, domain: Domain, access: Access, reserve: MemoryRegion) -> None:
        #: Whether any refusal is made up for, and not only those that are to be expected.
        self.is_lenient = False
        self._domain = domain
        self._access = access
        self._bounce = BounceBuffers(reserve, LONGEST_COPY)
        self._holders: dict[Claim[MemoryRegion], object] = {}
        self._sizes: dict[MemoryRegion, int] = {}
        self._held = 0
        self._is_short = False

    @classmethod
    async def open(cls, domain: Domain, access: Access) -> Pool:
        return cls(domain, access, await domain.register(fresh_pages(LONGEST_COPY), access))

    def copies_after(self, error: RdmaError) -> bool:
        # EFAULT means that the kernel will not pin this for writing, as a file's mapping.
        return self.is_lenient or lacks_memory(error) or error.errno == errno.EFAULT

    async def register(self, buffer: Buffer, *, past_share: bool = False) -> MemoryRegion | None:
        """Register ``buffer`` and release it. Return None if it had better be copied."""
        # A GPU's memory is not locked memory, and cannot be copied.
        size = 0 if buffer.view is None else buffer.size
        is_limited = size and self._is_short and not past_share
        try:
            if is_limited and size > lockable_room(POOL_SHARE, self._held):
                return None
            self._held += size
            try:
                region = await self._domain.register(buffer.registrable, self._access)
            except BaseException as error:
                self._held -= size
                if not (size and isinstance(error, RdmaError) and self.copies_after(error)):
                    raise
                self._is_short |= lacks_memory(error)
                return None
        finally:
            buffer.release()
        self._sizes[region] = size
        return region

    async def take(self, length: int, holder: object) -> Claim[MemoryRegion]:
        """Return room to copy through: for all those bytes if possible, and else for some."""
        bounce = self._bounce
        claim: Claim[MemoryRegion] = Claim(min(length, _SLAB_SIZE))
        try:
            if not (
                bounce.try_take(claim)
                or await self._grow(claim, _SLAB_SIZE)
                or bounce.try_take_some(claim)
                # A frozen peer keeps the room that it has, so a holder without any does not wait.
                or (holder not in self._holders.values() and await self._grow(claim, LONGEST_COPY))
            ):
                await bounce.take(claim)
        except BaseException:
            bounce.put_back(claim)
            raise
        self._holders[claim] = holder
        return claim

    async def _grow(self, claim: Claim[MemoryRegion], size: int) -> bool:
        pages = Buffer(fresh_pages(size), size, True)
        if region := await self.register(pages, past_share=size < _SLAB_SIZE):
            self._bounce.add(region, size, claim)
        return region is not None

    def put_back(self, claim: Claim[MemoryRegion]) -> None:
        del self._holders[claim]
        self._bounce.put_back(claim)

    async def release(self, regions: list[MemoryRegion]) -> None:
        """Close ``regions``, and any slabs beyond the few that are worth keeping."""
        if regions := regions + self._bounce.remove_idle(_IDLE_SLABS):
            try:
                await close_regions(regions)
            finally:
                self._held -= sum(self._sizes.pop(region) for region in regions)


class Device(NamedTuple):
    """The one domain that an agent has on a device, and its pools."""

    name: str
    domain: Domain
    outgoing: Pool
    incoming: Pool

    @classmethod
    async def open(cls, nic: Nic, domain: Domain) -> Device:
        # An iWARP device answers a READ with a write. Granting that saves a second pin.
        is_iwarp = nic.network is Network.IWARP and nic.device != SOFT
        sink = Access.REMOTE_WRITE if is_iwarp else Access.LOCAL_WRITE
        outgoing = await Pool.open(domain, Access.REMOTE_READ)
        incoming = await Pool.open(domain, sink)
        outgoing.is_lenient = incoming.is_lenient = nic.is_found
        return cls(nic.device, domain, outgoing, incoming)


class Devices:
    """Opens each device on first use."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.opened: dict[str, Device] = {}
        self._opening = anyio.Lock()

    async def open(self, nic: Nic) -> Device:
        if nic.device in self.opened:
            return self.opened[nic.device]
        async with self._opening:
            if nic.device not in self.opened:
                domain = await self.fabric.open_domain(nic.device)
                try:
                    self.opened[nic.device] = await Device.open(nic, domain)
                except BaseException:
                    await anyio.aclose_forcefully(domain)
                    raise
        return self.opened[nic.device]
