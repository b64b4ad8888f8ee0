"""Memory that stays registered between transfers, and finding an array within it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import final

import anyio
from anyio.abc import AsyncResource
from anyio.lowlevel import checkpoint

from ... import Access, MemoryRegion
from ..._util.bounce import should_pin
from ..._util.layout import Buffer
from ..._util.loop_thread import Owner
from .._rails.devices import Device, close_all

#: If one call has more small host arrays than this, they are left to be copied.
_MOST_SMALL_ARRAYS = 256


class Pin:
    """One buffer, with a region on each device that has needed it."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self.start = buffer.address
        self.end = self.start + buffer.size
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
        await close_all(unused)


class Pins:
    """All that an agent has pinned."""

    def __init__(self) -> None:
        self._pins: set[Pin] = set()
        self._is_sorted = True
        self._starts: list[int] = []
        #: For each of those starts, the pins that reach furthest of all that start no later.
        self._furthest: list[Pin] = []

    async def add(self, buffers: Sequence[Buffer], devices: Sequence[Device]) -> Pinned:
        pins = [Pin(each.part(0, each.size, writable=each.writable)) for each in _worth(buffers)]
        try:
            for device in devices:
                for pin in pins:
                    await pin.register(device)
        except BaseException:
            await let_go(pins)
            raise
        self._pins.update(pins)
        self._is_sorted = False
        return Pinned(self, pins)

    def __contains__(self, pin: Pin) -> bool:
        return pin in self._pins

    def remove(self, pins: Iterable[Pin]) -> None:
        self._pins.difference_update(pins)
        self._is_sorted = False

    def clear(self) -> None:
        """Let go of every buffer. The regions are closed with their domains."""
        for pin in self._pins:
            pin.release_buffer()
        self.remove(list(self._pins))

    def hold(
        self, buffers: Sequence[Buffer], *, writing: bool
    ) -> tuple[list[Pin | None], set[Pin]]:
        """Return the pin that each buffer lies within, if any; and those to ``let_go`` after."""
        if not self._pins:
            return [None] * len(buffers), set()
        if not self._is_sorted:
            ordered = sorted(self._pins, key=lambda pin: pin.start)
            self._starts = [pin.start for pin in ordered]
            self._furthest = list(accumulate(ordered, _further))
            self._is_sorted = True
        found: list[Pin | None] = []
        held = set()
        for buffer in buffers:
            position = bisect_right(self._starts, start := buffer.address)
            pin = self._furthest[position - 1]
            if position and start + buffer.size <= pin.end and (pin.writable or not writing):
                found.append(pin)
                held.add(pin)
            else:
                found.append(None)
        for pin in held:
            pin.users += 1
        return found, held


def _further(one: Pin, other: Pin) -> Pin:
    return other if other.end >= one.end else one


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
