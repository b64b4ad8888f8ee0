"""Registered memory at the peer."""

from __future__ import annotations

import struct
from operator import index
from typing import TYPE_CHECKING, Any, ClassVar, final

from .._util.fields import unpack_record, unsigned

if TYPE_CHECKING:
    from .._util.buffers import Buffer

_allocate = object.__new__


def out_of_bounds(call: str, offset: int, length: int, size: int) -> ValueError:
    span = f"offset {offset}" if offset > size else f"offset {offset} with length {length}"
    return ValueError(f"{call}: {span} lies outside the region of {size} bytes")


@final
class RemoteMemoryRegion:
    """Memory at the peer, and the key that opens it. Immutable."""

    __slots__ = ("_address", "_length", "_rkey")

    _FORMAT: ClassVar = struct.Struct(">2sBxIQQ")
    _MAGIC: ClassVar = b"MR"
    _VERSION: ClassVar = 1

    #: The length of what :meth:`to_bytes` returns.
    SIZE: ClassVar[int] = _FORMAT.size

    def __init__(self, address: int, length: int, rkey: int) -> None:
        self._address = unsigned("address", address, 64)
        self._length = unsigned("length", length, 64)
        self._rkey = unsigned("rkey", rkey, 32)
        if self._address + self._length >= 1 << 64:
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
        offset = index(offset)
        rest = self._length - offset
        length = rest if length is None else index(length)
        if offset < 0 or not 0 <= length <= rest:
            raise out_of_bounds("sub_region", offset, length, self._length)
        part = _allocate(RemoteMemoryRegion)
        part._address = self._address + offset
        part._length = length
        part._rkey = self._rkey
        return part

    def to_bytes(self) -> bytes:
        """Serialize, to tell the peer."""
        return self._FORMAT.pack(
            self._MAGIC, self._VERSION, self._rkey, self._address, self._length
        )

    @classmethod
    def from_bytes(cls, data: Buffer) -> RemoteMemoryRegion:
        """Read what :meth:`to_bytes` wrote. Anything after it is ignored."""
        try:
            rkey, address, length = unpack_record(
                cls.__name__, cls._FORMAT, cls._MAGIC, cls._VERSION, data
            )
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
