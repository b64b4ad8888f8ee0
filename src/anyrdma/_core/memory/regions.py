"""Registered memory."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from operator import index
from typing import Self, TypeVar, final

from anyio import ClosedResourceError
from anyio.abc import AsyncResource
from anyio.lowlevel import checkpoint

from ..._model.errors import busy
from ..._model.operations import Segment, new_segment
from ..._model.provider import Access, Registration
from ..._model.remote_region import RemoteMemoryRegion, length_within
from .kinds import Memory

_ElementT = TypeVar("_ElementT", bound="Element")


class Element:
    __slots__ = ("_address", "_length", "_lkey", "_region")

    _region: MemoryRegion
    _address: int
    _length: int
    _lkey: int

    @property
    def region(self) -> MemoryRegion:
        """The region that this is part of."""
        return self._region

    @property
    def offset(self) -> int:
        """Where it starts in the region, in bytes."""
        return self._address - self._region._address

    @property
    def length(self) -> int:
        """Its size in bytes."""
        return self._length

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} offset={self.offset} length={self.length}>"


class GatherElement(Element):
    """Part of a region, as a source. :meth:`MemoryRegion.gather` makes it."""

    __slots__ = ()


class ScatterElement(Element):
    """Part of a region, as a destination. :meth:`MemoryRegion.scatter` makes it."""

    __slots__ = ()


def segment_of(element: Element) -> Segment:
    return new_segment(element._address, element._length, element._lkey)


class Sliceable:
    """The part of a ``MemoryRegion`` that every request uses."""

    def __init__(
        self, address: int, length: int, lkey: int, writable: bool, domain: object
    ) -> None:
        self._address = address
        self._length = length
        self._lkey = lkey
        self._writable = writable
        #: None once the region is closed.
        self._domain: object | None = domain
        #: How many pieces of posted work use the region.
        self._users = 0

    def gather(self, offset: int = 0, length: int | None = None) -> GatherElement:
        """Return ``length`` bytes from ``offset``, or the rest, as a source."""
        return self._place(GatherElement.__new__(GatherElement), "gather", offset, length)

    def scatter(self, offset: int = 0, length: int | None = None) -> ScatterElement:
        """Return ``length`` bytes from ``offset``, or the rest, as a destination."""
        if not self._writable:
            raise self._not_writable("scatter")
        return self._place(ScatterElement.__new__(ScatterElement), "scatter", offset, length)

    def _place(self, element: _ElementT, call: str, offset: int, length: int | None) -> _ElementT:
        if type(offset) is not int:
            offset = index(offset)
        element._length = length_within(call, self._length, offset, length)
        start = offset
        element._address = self._address + start
        element._lkey = self._lkey
        element._region = self  # type: ignore[assignment]
        return element

    def _not_writable(self, call: str) -> ValueError:
        raise NotImplementedError


@final
class MemoryRegion(Sliceable, AsyncResource):
    """A registered buffer. ``register``, on a connection or a domain, makes it.

    The region holds its buffer until it is closed, by itself or with its domain.
    """

    def __init__(
        self,
        memory: Memory,
        access: Access,
        registration: Registration,
        domain: object,
        release: Callable[[MemoryRegion], Awaitable[None]],
    ) -> None:
        writable = Access.LOCAL_WRITE in access
        super().__init__(registration.address, memory.length, registration.lkey, writable, domain)
        self._memory = memory
        self._access = access
        self._registration = registration
        self._rkey = registration.rkey
        self._release = release
        #: The registration that READs land in, where they need more rights than this one has.
        self._read_sink: Registration | None = None

    @property
    def buffer(self) -> memoryview:
        """The memory, as bytes.

        :raises ValueError: if it is not the host's
        """
        self._check_open()
        if self._memory.view is None:
            raise ValueError(
                "the region is not in the host's memory, so the CPU must not touch it; "
                "use it in work requests, or through the library that owns it"
            )
        # A view of its own, so that releasing it cannot free what the device is using.
        return self._memory.view[:]

    @property
    def length(self) -> int:
        """Its size in bytes."""
        return self._length

    @property
    def access(self) -> Access:
        """The rights that it was registered with, the implied ones included."""
        return self._access

    @property
    def remote(self) -> RemoteMemoryRegion:
        """What a peer needs to reach this memory, with the rights that were registered."""
        self._check_open()
        return RemoteMemoryRegion(self._address, self._length, self._rkey)

    async def aclose(self) -> None:
        """Revoke the key and let go of the buffer.

        :raises ~anyio.BusyResourceError: while posted requests use the region
        """
        if self._domain is not None:
            if self._users:
                raise busy(
                    "posted work still uses the memory region; wait for it, "
                    "or close its connection first"
                )
            await self._release(self)
        await checkpoint()

    async def __aexit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        if exc_type is not None and self._users:
            # Raising would replace that exception. The last piece of work releases the region.
            self._domain = None
        else:
            await self.aclose()

    def _not_writable(self, call: str) -> ValueError:
        if self._memory.writable:
            return ValueError(
                f"{call}: the region is read-only, because the kernel would not pin it for "
                f"writing, as with a file's mapping; use ordinary memory, or a file in /dev/shm"
            )
        return ValueError(f"{call}: the buffer is read-only; register a writable one")

    def _check_open(self) -> None:
        if self._domain is None:
            raise ClosedResourceError("the memory region is closed")

    def __repr__(self) -> str:
        state = "closed" if self._domain is None else self._access.name
        return f"<MemoryRegion of {self._length} bytes, {state}>"
