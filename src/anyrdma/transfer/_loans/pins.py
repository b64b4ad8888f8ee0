"""Memory that stays registered between transfers, and finding an array within it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import final

import anyio
from anyio.abc import AsyncResource
from anyio.lowlevel import checkpoint

from ... import Access, MemoryRegion, RdmaError
from ..._util.bounce import should_pin
from ..._util.event_loop import Owner
from ..._util.layout import Buffer
from .._rails.devices import Device, close_regions

#: If one call has more small host arrays than this, they are left to be copied.
_MOST_SMALL_ARRAYS = 256


class Pin:
    """One buffer, with a region on each device that has needed it."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self.start = buffer.address
        self.end = self.start + buffer.size
        self.level = buffer.size.bit_length()
        self.writable = buffer.writable
        self.regions: dict[str, MemoryRegion] = {}
        #: The address and the key that a peer needs, by device.
        self.remotes: dict[str, tuple[int, int]] = {}
        #: The ``Pinned`` that made it, and the transfers under way.
        self.users = 1
        self._registering = anyio.Lock(fast_acquire=True)

    async def register(self, device: Device) -> MemoryRegion:
        async with self._registering:
            if device.name not in self.regions:
                region = await device.domain.register(self._buffer.registrable, Access.REMOTE_READ)
                self.regions[device.name] = region
                self.remotes[device.name] = region.remote.address, region.remote.rkey
                self.writable &= Access.LOCAL_WRITE in region.access
        return self.regions[device.name]

    def release_buffer(self) -> None:
        self._buffer.release()


async def let_go(pins: Iterable[Pin]) -> None:
    """Stop using ``pins``. The last user of each closes it."""
    unused: list[MemoryRegion] = []
    for pin in pins:
        pin.users -= 1
        if not pin.users:
            pin.release_buffer()
            unused += pin.regions.values()
    if unused:
        await close_regions(unused)


class Pins:
    """All that an agent has pinned. No call's cost depends on how much that is.

    A pin's *level* is the bit length of its size. Each level cuts memory into cells that are longer
    than any of its pins, so a pin that covers an address starts in that cell or in the one before.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._pins: set[Pin] = set()
        self._levels: dict[int, dict[int, dict[Pin, None]]] = {}

    async def add(
        self,
        buffers: Sequence[Buffer],
        devices_for: Callable[[Buffer], Awaitable[list[tuple[Device, bool]]]],
    ) -> Pinned:
        """Pin each buffer on the devices that ``devices_for`` gives, of which some may refuse."""
        buffers = _worth(buffers)
        pins = [Pin(each.part(0, each.size, writable=each.writable)) for each in buffers]
        try:
            for buffer, pin in zip(buffers, pins, strict=True):
                for device, may_refuse in await devices_for(buffer):
                    try:
                        await pin.register(device)
                    except RdmaError:
                        if not may_refuse:
                            raise
        except BaseException:
            await let_go(pins)
            raise
        self._pins.update(pins)
        for pin in pins:
            self.nbytes += pin.end - pin.start
            cells = self._levels.setdefault(pin.level, {})
            cells.setdefault(pin.start >> pin.level, {})[pin] = None
        return Pinned(self, pins)

    def __contains__(self, pin: Pin) -> bool:
        return pin in self._pins

    def remove(self, pins: Iterable[Pin]) -> None:
        for pin in self._pins.intersection(pins):
            self._pins.remove(pin)
            self.nbytes -= pin.end - pin.start
            cells, cell = self._levels[pin.level], pin.start >> pin.level
            del cells[cell][pin]
            if not cells[cell]:
                del cells[cell]
            if not cells:
                del self._levels[pin.level]

    def clear(self) -> None:
        """Let go of every buffer. The regions are closed with their domains."""
        for pin in self._pins:
            pin.release_buffer()
        self.remove(list(self._pins))

    def hold(
        self, buffers: Sequence[Buffer], *, writing: bool, needed: bool = True
    ) -> tuple[list[Pin | None], set[Pin]]:
        """Return the pin that each buffer lies within, if any; and those to ``let_go`` after."""
        if not (needed and self._pins):
            return [None] * len(buffers), set()
        found = [self._find(buffer, writing) for buffer in buffers]
        held = set(filter(None, found))
        for pin in held:
            pin.users += 1
        return found, held

    def _find(self, buffer: Buffer, writing: bool) -> Pin | None:
        start, size = buffer.address, buffer.size
        end = start + size
        for level, cells in self._levels.items():
            if not size >> level:
                for cell in start >> level, (start >> level) - 1:
                    for pin in cells.get(cell, ()):
                        if pin.start <= start and end <= pin.end and (pin.writable or not writing):
                            return pin
        return None


def _worth(buffers: Sequence[Buffer]) -> list[Buffer]:
    """Leave out what is empty, what lies within another buffer, and crowds of small arrays."""
    kept, end = [], 0
    for buffer in sorted(buffers, key=lambda buffer: (buffer.address, -buffer.size)):
        if buffer.size and buffer.address + buffer.size > end:
            kept.append(buffer)
            end = buffer.address + buffer.size
    large = [buffer for buffer in kept if should_pin(buffer.view, buffer.size)]
    return large if len(kept) - len(large) > _MOST_SMALL_ARRAYS else kept


@final
class Pinned(AsyncResource):
    """Memory that :meth:`Agent.register` has pinned."""

    def __init__(self, table: Pins, pins: list[Pin]) -> None:
        self._table = table
        self._owner = Owner()
        self._pins = pins

    async def aclose(self) -> None:
        """Unpin the memory: now, or when the transfers that are using it have ended."""
        if self._pins and self._pins[0] in self._table:
            self._owner.check_caller()
        pins, self._pins = self._pins, []
        self._table.remove(pins)
        await let_go(pins)
        await checkpoint()

    def __repr__(self) -> str:
        return f"<Pinned, {sum(pin.end - pin.start for pin in self._pins)} bytes>"
