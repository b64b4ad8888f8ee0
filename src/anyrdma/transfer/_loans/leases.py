"""Giving the spans of a piece their places in registered memory, at either end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ... import MemoryRegion, RdmaError
from .._arrays.layout import Buffer, Paging, extents_of, offset_of
from .._arrays.spans import LONGEST_COPY, Place, Span
from .._rails.nics import Device
from .._rails.pools import lacks_memory
from .pins import Pin


class LocalArrays(NamedTuple):
    """One end's arrays, by their number in the offer."""

    buffers: Sequence[Buffer] | dict[int, Buffer]
    pins: Sequence[Pin | None] | dict[int, Pin | None]
    paging: Paging | None


class Lease:
    """Holds the places of one piece until ``aclose``.

    A span stays where it is if that is pinned, or is long enough to be worth pinning. Any other is
    copied through a slab. A lease has one slab at most, and its piece ends where that is full.
    """

    def __init__(
        self, device: Device, memory: LocalArrays, rail: object, *, incoming: bool
    ) -> None:
        self._rail = rail
        self._device = device
        self._pool = device.incoming if incoming else device.outgoing
        self._memory = memory
        self._incoming = incoming
        self._slab: MemoryRegion | None = None
        #: The spans in the slab, end to end.
        self._copies: list[Span] = []
        #: Registered for this lease alone.
        self.regions: list[MemoryRegion] = []

    async def place(
        self, spans: list[Span], *, use_pins: bool = True
    ) -> tuple[int, list[Place[MemoryRegion]]]:
        """Return how many bytes from the start have places, which is never none; and the places."""
        buffers, pins, paging = self._memory
        name = self._device.name
        places: list[Place[MemoryRegion]] = []
        size = used = 0
        for number, start, length in spans:
            buffer, pin = buffers[number], pins[number] if use_pins else None
            offset = offset_of(paging, start, length)
            if pin and (region := pin.regions.get(name) or await self._extend(pin)):
                places.append((region, buffer.address - pin.start, False))
            elif offset is None and buffer.view is None:
                region = await self._register(buffer, 0, buffer.size)
                assert region is not None
                places.append((region, 0, False))
            elif (
                offset is not None
                and (length > LONGEST_COPY or buffer.view is None)
                and (region := await self._register(buffer, offset, length))
            ):
                places.append((region, 0, True))
            else:
                self._slab = self._slab or await self._pool.take_slab(self._rail)
                if not (fits := min(length, self._slab.length - used)):
                    break
                places.append((self._slab, used, True))
                self._copies.append((number, start, fits))
                used += fits
                if fits < length:
                    size += fits
                    break
            size += length
        if not self._incoming:
            self.copy()
        return size, places

    async def _extend(self, pin: Pin) -> MemoryRegion | None:
        """Register a pin on a device that has come into use since it was made."""
        try:
            region = await pin.register(self._device)
        except RdmaError as error:
            if not lacks_memory(error):
                raise
            return None
        return region if pin.writable or not self._incoming else None

    async def _register(self, buffer: Buffer, offset: int, length: int) -> MemoryRegion | None:
        # A source is registered read-only, so that pinning need not copy shared pages.
        region = await self._pool.register(buffer.part(offset, length, writable=self._incoming))
        if region is not None:
            self.regions.append(region)
        return region

    def copy(self) -> None:
        """Copy the spans that are in the slab: out of it if they are incoming, or else into it."""
        if self._slab is None:
            return
        buffers, _, paging = self._memory
        at = 0
        with self._slab.buffer as slab:
            for number, start, length in self._copies:
                view = buffers[number].view
                assert view is not None
                for offset, size in extents_of(paging, start, length):
                    if self._incoming:
                        view[offset : offset + size] = slab[at : at + size]
                    else:
                        slab[at : at + size] = view[offset : offset + size]
                    at += size

    def put_slab_back(self) -> None:
        slab, self._slab = self._slab, None
        if slab is not None:
            self._pool.put_slab(slab)

    async def aclose(self) -> None:
        self.put_slab_back()
        regions, self.regions = self.regions, []
        await self._pool.release(regions)
