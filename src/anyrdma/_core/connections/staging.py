"""Finding registered memory for whatever is passed to ``send``, ``write`` and their like."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Self, TypeAlias

from anyio import ClosedResourceError, Lock

from ..._model.provider import Access
from ..._util.bounce import LONGEST_COPY, BounceBuffers, Claim, should_pin
from ..._util.patience import wait_for_peer
from ..._util.signals import Signal
from ..._util.tensors import Tensor, check_in_place, mark_written
from ..memory.borrowing import borrow
from ..memory.kinds import Memory
from ..memory.regions import GatherElement, MemoryRegion, ScatterElement
from .private_memory import register_until_end
from .queue_pair import ManagedQueuePair

if TYPE_CHECKING:
    from ..._util.buffers import Buffer

    Source: TypeAlias = Buffer | MemoryRegion | GatherElement
    Destination: TypeAlias = Buffer | MemoryRegion | ScatterElement

_BOUNCE_SIZE = 2 * LONGEST_COPY


class LocalData:
    """One call's source or destination. It holds the caller's buffer only inside its ``with``.

    Making it cannot fail, so the caller can delete its argument before anything is raised.
    """

    __slots__ = ("_call", "_data", "_filled", "incoming", "length", "memory")

    length: int
    #: Unregistered data, or else the part of a region.
    memory: Memory | GatherElement | ScatterElement

    def __init__(self, call: str, data: Source | Destination, *, incoming: bool = False) -> None:
        self._call = call
        self._data = data
        self.incoming = incoming
        self._filled: tuple[Tensor, ...] = ()

    def __enter__(self) -> Self:
        try:
            if isinstance(self._data, MemoryRegion | GatherElement | ScatterElement):
                self.memory = self._element(self._data)
                self.length = self.memory.length
                return self
            self.memory = memory = borrow(self._data)
        finally:
            del self._data
        if self.incoming and not memory.writable:
            memory.release()
            raise ValueError(
                f"{self._call}: the buffer is read-only; pass a bytearray, for instance"
            )
        self.length = memory.length
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        if isinstance(self.memory, Memory):
            self.memory.release()
            if self._filled:
                try:
                    mark_written(self._filled)
                    if exc_type is None:
                        check_in_place(self._filled)
                finally:
                    self._filled = ()

    async def prepare(self, tensor: Tensor) -> None:
        """Wait until a tensor may be read or written."""
        if tensor.work is not None:
            await tensor.work.wait()
        if self.incoming:
            self._filled = (tensor,)
            mark_written(self._filled)

    def _element(
        self, data: MemoryRegion | GatherElement | ScatterElement
    ) -> GatherElement | ScatterElement:
        if isinstance(data, MemoryRegion):
            if self.incoming and not data._writable:
                raise data._not_writable(self._call)
            return data.scatter() if self.incoming else data.gather()
        if isinstance(data, ScatterElement) != self.incoming:
            role, maker = ("destination", "scatter") if self.incoming else ("source", "gather")
            raise TypeError(
                f"{self._call}: a {type(data).__name__} is no {role}; pass region.{maker}()"
            )
        return data


class Staging:
    """Lends each caller part of a region: of the bounce buffer, or else the data's own memory.

    Waiting for room in the bounce buffer takes no longer than waiting for the send queue would.
    That completes in order, and the requests that hold the room are ahead of the one that waits.
    """

    def __init__(self, qp: ManagedQueuePair) -> None:
        self._qp = qp
        self._bounce: BounceBuffers[MemoryRegion] | None = None
        self._closing = False

    @property
    def waiting(self) -> int:
        """How many calls wait for room in the bounce buffer."""
        return 0 if self._bounce is None else len(self._bounce.waiting)

    async def drain(self) -> None:
        """Take no more calls, and let those finish that only a full bounce buffer has held up."""
        qp = self._qp
        self._closing = True
        if self._bounce is None or not self._delayed:
            return
        if not await wait_for_peer(
            qp,
            qp.options.close_timeout,
            lambda: not self._delayed or qp.state.ended,
            self._undelayed.wait,
        ):
            qp.give_up_closing()

    @asynccontextmanager
    async def place(self, local: LocalData) -> AsyncIterator[tuple[MemoryRegion, int]]:
        """Yield a region, and the offset in it of the bytes that stand for ``local``."""
        qp, memory, incoming = self._qp, local.memory, local.incoming
        qp.check_usable()
        if isinstance(memory, Memory) and memory.tensor is not None:
            await local.prepare(memory.tensor)
        if self._closing:
            raise ClosedResourceError("the connection is closed")
        if not isinstance(memory, Memory):
            yield memory.region, memory.offset
        elif should_pin(memory.view, local.length):
            # A source is registered read-only, so that pinning need not copy shared pages.
            memory.writable = incoming
            access = Access.LOCAL_WRITE if incoming else Access.NONE
            region = await qp.domain._register(memory, access)
            try:
                yield region, 0
            finally:
                if region._domain is not None:
                    await qp.domain._release(region)
        else:
            assert memory.view is not None
            bounce = self._bounce or self._open_bounce()
            claim: Claim[MemoryRegion] = Claim(local.length)
            is_delayed = not bounce.try_take(claim)
            try:
                if is_delayed:
                    self._delayed += 1
                    await bounce.take(claim)
                region = claim.region
                if incoming and qp.device.reads_need_remote_write and region._read_sink is None:
                    # Without the lock, each of the first READs would register a key for itself.
                    async with self._opening:
                        qp.check_usable()
                        await qp.domain._open_for_reads([region])
                qp.check_usable()
                copy = region.buffer[claim.offset : claim.offset + local.length]
                if not incoming:
                    copy[:] = memory.view
                yield region, claim.offset
                if incoming:
                    memory.view[:] = copy
            finally:
                bounce.put_back(claim)
                if is_delayed:
                    self._delayed -= 1
                    self._undelayed.notify()

    def _open_bounce(self) -> BounceBuffers[MemoryRegion]:
        """Make what copying needs. Most connections never copy, and so are spared the memory."""
        self._bounce = BounceBuffers(register_until_end(self._qp, _BOUNCE_SIZE), _BOUNCE_SIZE)
        #: How many calls found the buffer full and have not finished, and news of one that has.
        self._delayed, self._undelayed = 0, Signal()
        self._opening = Lock()
        return self._bounce
