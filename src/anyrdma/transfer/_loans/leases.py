"""Giving the spans of a piece their places in registered memory, at either end."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ... import MemoryRegion, RdmaError
from ..._util.bounce import Claim, should_pin
from ..._util.copying import Cast, copy
from ..._util.layout import Buffer
from ..._util.views import Layout, offset_of
from .._protocol.spans import Place, Span, size_of
from .._rails.devices import Device
from .pins import Pin

#: Strided runs that are shorter than this cost less to copy than to READ one by one.
_SHORTEST_RUN = 1024
#: A GPU's memory cannot be copied, so there such runs are READ, and a piece has at most this many.
_MOST_SHORT_RUNS = 16384


def has_short_runs(layout: Layout | None) -> bool:
    return layout is not None and bool(layout.grid) and layout.run < _SHORTEST_RUN


class LocalArrays(NamedTuple):
    """One end's arrays, by their number in the offer."""

    buffers: Sequence[Buffer] | dict[int, Buffer]
    pins: Sequence[Pin | None] | dict[int, Pin | None]
    layout_of: Callable[[int], Layout | None]
    casts: Mapping[int, Cast]

    def copy(self, spans: Sequence[Span], packed: memoryview, *, unpack: bool) -> None:
        """Copy spans into ``packed``, end to end; or with ``unpack``, out of it."""
        at = 0
        for number, start, length in spans:
            view, part = self.buffers[number].view, packed[at : at + length]
            assert view is not None
            if number in self.casts:
                self.casts[number].unpack(view, self.layout_of(number), start, part)
            else:
                copy(view, self.layout_of(number), start, part, unpack=unpack)
            at += length


class Lease:
    """The registered memory that one piece holds, at either end, from ``place`` until ``aclose``.

    A span stays where it is if the program has pinned it, or if it is long enough to be pinned for
    this piece alone. Any other is copied through a bounce buffer, and so is one that has short runs
    or another dtype. A lease claims room there only once, and its piece is cut short where that
    room is full. So no lease waits for room while it holds some, and leases cannot deadlock each
    other however little memory there is.

    The device must have finished with the places before the lease is closed. At the reader that is
    when ``execute`` ends, and at the sender when the peer releases the piece or can READ no more.
    """

    def __init__(
        self, device: Device, memory: LocalArrays, rail: object, *, incoming: bool
    ) -> None:
        self._rail = rail
        self._device = device
        self._pool = device.incoming if incoming else device.outgoing
        self._memory = memory
        self._incoming = incoming
        self._room: Claim[MemoryRegion] | None = None
        #: The spans that are copied, which lie end to end in that room.
        self._copies: list[Span] = []
        #: Registered for this lease alone.
        self.regions: list[MemoryRegion] = []

    async def place(
        self, spans: list[Span], *, use_pins: bool = True
    ) -> tuple[int, list[Place[MemoryRegion]]]:
        """Return how many bytes from the start have places, which is never none; and the places."""
        buffers, pins, layout_of, casts = self._memory
        name = self._device.name
        places: list[Place[MemoryRegion]] = []
        size = used = 0
        for number, start, length in spans:
            buffer, pin = buffers[number], pins[number] if use_pins else None
            layout, fits = layout_of(number), length
            must_copy = False
            if number in casts or (layout and layout.grid and has_short_runs(layout)):
                if buffer.view is not None:
                    pin, must_copy = None, True
                elif layout is not None:
                    fits = min(length, layout.run * _MOST_SHORT_RUNS)
            region = pin and (pin.regions.get(name) or await self._extend(pin))
            # A device may have pinned it only for reading, at the request of any task.
            if pin and region and (pin.writable or not self._incoming):
                places.append((region, buffer.address - pin.start, False))
            elif buffer.view is None and offset_of(layout, start, length) is None:
                region = await self._register(buffer, 0, buffer.size)
                assert region is not None
                places.append((region, 0, False))
            elif (
                # A cast's spans count the source's bytes, which have no place in its layout.
                not must_copy
                and should_pin(buffer.view, length)
                and (offset := offset_of(layout, start, length)) is not None
                and (region := await self._register(buffer, offset, length))
            ):
                places.append((region, 0, True))
            else:
                if (room := self._room) is None:
                    rest = size_of(spans[len(places) :])
                    room = self._room = await self._pool.take(rest, self._rail)
                if not (fits := min(length, room.length - used)):
                    break
                places.append((room.region, room.offset + used, True))
                self._copies.append((number, start, fits))
                used += fits
            size += fits
            if fits < length:
                break
        if not self._incoming:
            self.copy()
        return size, places

    async def _extend(self, pin: Pin) -> MemoryRegion | None:
        """Register a pin on a device that has come into use since it was made."""
        try:
            return await pin.register(self._device)
        except RdmaError as error:
            if not self._pool.copies_after(error):
                raise
            return None

    async def _register(self, buffer: Buffer, offset: int, length: int) -> MemoryRegion | None:
        # A source is registered read-only, so that pinning need not copy shared pages.
        region = await self._pool.register(buffer.part(offset, length, writable=self._incoming))
        if region is not None:
            self.regions.append(region)
        return region

    def copy(self) -> None:
        """Copy spans out of the bounce buffer if they are incoming, or else into it."""
        if (room := self._room) is not None:
            with room.region.buffer as bounce:
                self._memory.copy(self._copies, bounce[room.offset :], unpack=self._incoming)

    def put_room_back(self) -> None:
        room, self._room = self._room, None
        if room is not None:
            self._pool.put_back(room)

    async def aclose(self) -> None:
        self.put_room_back()
        regions, self.regions = self.regions, []
        await self._pool.release(regions)
