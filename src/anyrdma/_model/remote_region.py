"""Registered memory at the peer."""

from __future__ import annotations

import struct
from operator import index
from typing import TYPE_CHECKING, Any

from .._util.fields import unpack_record, unsigned
from .operations import Operation

if TYPE_CHECKING:
    from .._util.buffers import Buffer

_FORMAT = struct.Struct(">2sBxIQQ")
_MAGIC = b"MR"
_VERSION = 1


def length_within(call: str, size: int, offset: int, length: int | None) -> int:
    """Return ``length``, or by default the rest, if that fits at ``offset`` in ``size`` bytes."""
    if length is not None and type(length) is not int:
        length = index(length)
    try:
        # Compiled, these are unsigned 64-bit numbers, and what does not fit in one raises.
        start = offset
        count = size - start if length is None else length
        if 0 <= start <= size and 0 <= count <= size - start:
            return count
    except OverflowError:
        pass
    span = f"offset {offset}"
    if length is not None and offset <= size:
        span += f" with length {length}"
    raise ValueError(f"{call}: {span} lies outside the region of {size} bytes")


class RemoteMemoryRegion:
    """Memory at the peer, and the key that opens it. Immutable."""

    __slots__ = ("_address", "_length", "_rkey")

    #: The length of what :meth:`to_bytes` returns.
    SIZE = _FORMAT.size

    def __init__(self, address: int, length: int, rkey: int) -> None:
        self._address = unsigned("address", address, 64)
        self._length = unsigned("length", length, 64)
        self._rkey = unsigned("rkey", rkey, 32)
        if (self.address + self.length) >> 64:
            raise ValueError("the region runs past the end of the 64-bit address space")

    @property
    def address(self) -> int:
        """Where the memory starts, in the peer's address space."""
        return self._address

    @property
    def length(self) -> int:
        """Its size in bytes."""
        return self._length

    @property
    def rkey(self) -> int:
        """The key that the peer's device checks."""
        return self._rkey

    def sub_region(self, offset: int, length: int | None = None) -> RemoteMemoryRegion:
        """Return ``length`` bytes from ``offset``, or the rest. The key still opens the whole."""
        if type(offset) is not int:
            offset = index(offset)
        part = RemoteMemoryRegion.__new__(RemoteMemoryRegion)
        part._length = length_within("sub_region", self._length, offset, length)
        start = offset
        part._address = self._address + start
        part._rkey = self._rkey
        return part

    def to_bytes(self) -> bytes:
        """Serialize, to tell the peer."""
        return _FORMAT.pack(_MAGIC, _VERSION, self._rkey, self._address, self._length)

    @classmethod
    def from_bytes(cls, data: Buffer) -> RemoteMemoryRegion:
        """Read what :meth:`to_bytes` wrote. Anything after it is ignored."""
        try:
            rkey, address, length = unpack_record(cls.__name__, _FORMAT, _MAGIC, _VERSION, data)
        finally:
            del data  # See flat_view.
        return cls(address, length, rkey)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RemoteMemoryRegion):
            return NotImplemented
        return self.to_bytes() == other.to_bytes()

    def __hash__(self) -> int:
        return hash(self.to_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteMemoryRegion, (self._address, self._length, self._rkey)

    def __repr__(self) -> str:
        return (
            f"RemoteMemoryRegion(address={self._address:#x}, length={self._length}, "
            f"rkey={self._rkey:#x})"
        )


def check_remote(remote: RemoteMemoryRegion, length: int) -> RemoteMemoryRegion:
    """Return ``remote``, if it is a remote region with room for ``length`` bytes."""
    if type(remote) is not RemoteMemoryRegion:
        raise TypeError(
            f"expected a RemoteMemoryRegion, not {type(remote).__name__}; "
            f"the peer gets one from region.remote"
        )
    region = remote
    if length > region._length:
        raise ValueError(
            f"the local data ({length} bytes) is longer than the remote region "
            f"({region._length} bytes)"
        )
    return region


def aimed_at(remote: RemoteMemoryRegion, operation: Operation) -> Operation:
    """Point a new operation at the start of ``remote``, if that has room for it, and return it."""
    region = check_remote(remote, operation.length)
    operation.remote_address = region._address
    operation.rkey = region._rkey
    return operation
