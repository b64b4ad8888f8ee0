"""The registered buffers of one direction of a stream, which grow and shrink with its traffic.

The *first* buffers are slices of one small region, which lasts as long as the stream. *Grown* ones
are registered one at a time, as they are needed, so that no single step holds up the event loop.
"""

from __future__ import annotations

from collections.abc import Callable
from mmap import mmap
from typing import Final, cast

from .._core.connections.private_memory import register_pages, release_pages
from .._core.connections.queue_pair import ManagedQueuePair
from .._core.connections.states import State
from .._core.memory.regions import MemoryRegion, segment_of
from .._util.peer_log import logger
from .sizes import DATA_OFFSET, grown_memory
from .wire import HEADER_SIZE

#: A smaller buffer would waste a third of its pages on its header.
_LEAST_SCALE: Final = 13


class MessageBuffer:
    """Room for a header, and for ``capacity`` bytes of data after it."""

    def __init__(
        self, region: MemoryRegion, start: int, capacity: int, scale: int, wr_id: int
    ) -> None:
        self.region = region
        #: The region's memory, whose slices are ``bytes``, and where in it the data starts.
        self.pages = cast(mmap, region.buffer.obj)
        self.start = start + DATA_OFFSET
        start = self.start - HEADER_SIZE
        self.capacity = capacity
        #: The capacity's power of two, or 0 for one of the first buffers.
        self.scale = scale
        self.wr_id = wr_id
        #: The header and the data, for the CPU and for the device.
        self.message = region.buffer[start : start + HEADER_SIZE + capacity]
        self.segments = (segment_of(region.scatter(start, HEADER_SIZE + capacity)),)


class BufferPool:
    """Lends buffers of the present size.

    :param most: how many grown buffers there may be at once
    :param on_growth: called when the pool has grown or has tried to, so that it gets reviewed
    """

    def __init__(
        self,
        qp: ManagedQueuePair,
        first: list[MessageBuffer],
        most: int,
        largest_scale: int,
        on_growth: Callable[[], None],
    ) -> None:
        self._qp = qp
        self.most = most
        self._largest_scale = largest_scale
        self._on_growth = on_growth
        #: The scale and the capacity of the buffers that ``take`` gives.
        self.scale = 0
        self.capacity = self.first_capacity = first[0].capacity
        #: The bytes since the last review in messages that needed a grown buffer.
        self.traffic = 0
        #: The largest scale to try until the next review, since memory was short for more.
        self._ceiling = largest_scale
        self._free_first = first
        self._free_grown: list[MessageBuffer] = []
        self._grown: set[MessageBuffer] = set()
        #: What has been taken from the fabric's budget.
        self._charged = 0
        qp.observe(self._on_state)

    @property
    def has_grown_buffers(self) -> bool:
        return bool(self._grown)

    def take(self) -> MessageBuffer | None:
        """Return a buffer, unless all are lent."""
        if self.scale:
            if self._free_grown:
                return self._free_grown.pop()
            if len(self._grown) == self.most:
                return None
            try:
                return self._register()
            except OSError as error:
                logger.debug("a stream's buffers stay small, since %s", error)
                self._ceiling = self.scale - 2
                self.shrink()
        return self._free_first.pop() if self._free_first else None

    def _register(self) -> MessageBuffer:
        region = register_pages(self._qp, grown_memory(self.scale))
        buffer = MessageBuffer(region, 0, self.capacity, self.scale, self._qp.take_ids(1))
        self._grown.add(buffer)
        return buffer

    def give_back(self, buffer: MessageBuffer) -> None:
        """Return a buffer that the device is done with."""
        if not buffer.scale:
            self._free_first.append(buffer)
        elif buffer.scale == self.scale:
            self._free_grown.append(buffer)
        else:
            self._release(buffer)
            self._charge()

    def _release(self, buffer: MessageBuffer) -> None:
        self._grown.discard(buffer)
        release_pages(self._qp, buffer.region)

    def grow(self, capacity: int) -> None:
        """Lend buffers of at least ``capacity`` from now on, or as near as memory allows."""
        wanted = scale = min((capacity - 1).bit_length(), self._ceiling)
        # The protocol counts on every grown buffer being larger than the first ones.
        least = max(self.capacity.bit_length(), _LEAST_SCALE)
        if wanted < least:
            return
        # Taking at most half of what is left lets the streams that come later grow too.
        room = self._qp.runtime.buffer_budget.room(pinned=self._qp.device.pins_memory) // 2
        while scale >= least and self._memory_at(scale) - self._charged > room:
            scale -= 1
        if scale < wanted:
            self._ceiling = scale
        if scale >= least:
            self._resize(scale)
        self._on_growth()

    def shrink(self) -> None:
        """Lend the first buffers from now on, and release grown ones as they come back."""
        self._resize(0)

    def review(self) -> bool:
        """Say whether the traffic since the last review deserves grown buffers."""
        busy = self.traffic >= self.capacity
        self.traffic = 0
        self._ceiling = self._largest_scale
        return busy

    def _resize(self, scale: int) -> None:
        self.scale = scale
        self.capacity = 1 << scale if scale else self.first_capacity
        while self._free_grown:
            self._release(self._free_grown.pop())
        self._charge()

    def _memory_at(self, scale: int) -> int:
        """Return the most that the pool can come to hold if it lends buffers of ``scale``."""
        size = grown_memory(scale) if scale else 0
        lent = sum(max(grown_memory(buffer.scale), size) for buffer in self._grown)
        return lent + (self.most - len(self._grown)) * size

    def _charge(self) -> None:
        memory, qp = self._memory_at(self.scale), self._qp
        qp.runtime.buffer_budget.adjust(memory - self._charged, pinned=qp.device.pins_memory)
        self._charged = memory

    def _on_state(self, state: State) -> None:
        if state.ended:
            self._ceiling = self._largest_scale = 0
            for buffer in list(self._grown):
                self._release(buffer)
            self.shrink()
