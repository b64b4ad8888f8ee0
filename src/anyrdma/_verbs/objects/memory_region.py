"""Registered memory."""

from __future__ import annotations

import errno
from collections.abc import Callable
from dataclasses import dataclass
from operator import index
from typing import TYPE_CHECKING, Any

from ..._model.flags import Access
from ..._model.regions import RemoteMemoryRegion
from . import abi
from .failures import pinning_failed
from .library import load
from .resource import Resource

if TYPE_CHECKING:
    from .protection_domain import ProtectionDomain

WRITING = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
_REMEDIES = {
    errno.EFAULT: "the memory cannot be pinned with these rights; copy it to an ordinary buffer",
    errno.EINVAL: "the memory must not be empty, and the device must allow these rights",
    errno.EBADF: "the descriptor is not open",
    errno.EOPNOTSUPP: "the device cannot register this kind of memory",
}

# Memory that the device would not give back, and that must therefore never be freed.
_stranded: list[object] = []


class MemoryRegion(Resource):
    """A registration, made by a :class:`ProtectionDomain`.

    It holds its buffer, which cannot move or be resized, and its keys stay valid, until it is
    closed and no posted request or bound window uses it.
    """

    def __init__(
        self,
        domain: ProtectionDomain,
        call: str,
        register: Callable[[int], Any],
        *,
        address: int,
        length: int,
        access: Access,
        bindable: bool,
        owner: object = None,
        view: memoryview | None = None,
    ) -> None:
        #: The domain that registered it.
        self.domain = domain
        #: What requests call its first byte.
        self.address = address
        #: In bytes.
        self.length = length
        # Devices refuse remote writes without the local right.
        #: Its rights, with ``LOCAL_WRITE`` if another right implies that.
        self.access = access | Access.LOCAL_WRITE if access & WRITING else access
        #: Whether windows may be bound to it.
        self.bindable = bindable
        self._owner = owner
        self._view = view
        with self._creating(domain):
            self._pointer = register(self.access.value | (abi.IBV_ACCESS_MW_BIND * bindable))
            if not self._pointer:
                code = load().ffi.errno
                call = f"{call} of {length} bytes on {domain.context.name}"
                raise pinning_failed(call, code, _REMEDIES.get(code))
        #: The key for local requests.
        self.lkey: int = self._pointer.lkey
        #: The key for a peer's requests.
        self.rkey: int = self._pointer.rkey

    @property
    def buffer(self) -> memoryview:
        """The memory, as bytes, if it was registered as a buffer."""
        self._check_open()
        if self._view is None:
            raise ValueError("the region was registered by address or descriptor, not as a buffer")
        # A view of its own, so that releasing it cannot free what the device is using.
        return self._view[:]

    @property
    def remote(self) -> RemoteMemoryRegion:
        """What a peer needs to reach this memory."""
        self._check_open()
        return RemoteMemoryRegion(self.address, self.length, self.rkey)

    def span(self, offset: int = 0, length: int | None = None) -> Span:
        """Return ``length`` bytes from ``offset``, or the rest."""
        offset = index(offset)
        return Span(self, offset, self.length - offset if length is None else index(length))

    def _destroy(self) -> None:
        # EIO means that the device is gone, and the registration with it.
        if load().verbs.ibv_dereg_mr(self._pointer) not in (0, errno.EIO):
            _stranded.append((self._view, self._owner))
        self._view = self._owner = None


@dataclass(frozen=True, slots=True)
class Span:
    """Part of a region: a scatter or gather element. See :meth:`MemoryRegion.span`."""

    #: The region that it is part of.
    region: MemoryRegion
    #: In bytes, from the region's start.
    offset: int
    #: In bytes.
    length: int

    def __post_init__(self) -> None:
        if self.offset < 0 or not 0 <= self.length <= self.region.length - self.offset:
            raise ValueError(
                f"offset {self.offset} with length {self.length} lies outside the region of "
                f"{self.region.length} bytes"
            )

    @property
    def address(self) -> int:
        """What requests call its first byte."""
        return self.region.address + self.offset
