"""The arrays of one transfer: what the peer is told of them, and where their bytes are."""

from __future__ import annotations

import ctypes
import enum
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from .cuda import QueuedWork
from .tensors import Tensor
from .views import View

_NO_BYTES = ctypes.c_char * 0


class Spec(NamedTuple):
    """What one array of an offer is."""

    #: Its key in a mapping, or in a nested structure its keys joined by dots; or else ``None``.
    name: str | None
    #: Such as ``"float32"`` or ``"bfloat16"``, whatever the library. Plain bytes are ``"uint8"``.
    dtype: str
    #: For pages, their number and then the shape of one.
    shape: tuple[int, ...]
    #: Its size in bytes.
    nbytes: int
    #: The size of one element in bytes.
    itemsize: int
    #: ``"F"`` if it is contiguous in Fortran's order and not in C's, or else ``"C"``.
    order: str


class Structure(enum.IntEnum):
    NONE = 0
    SINGLE = 1
    SEQUENCE = 2
    MAPPING = 3
    #: Anything else: it nests, has plain values, or has keys that are no strings.
    TREE = 4


def address_of(view: memoryview) -> int:
    if not view.readonly:
        return ctypes.addressof(_NO_BYTES.from_buffer(view))
    # ctypes, which is much the faster, takes only writable memory.
    ffi = _ffi()
    with ffi.from_buffer(view) as export:
        return int(ffi.cast("uintptr_t", export))


@functools.cache
def _ffi() -> Any:
    import cffi

    return cffi.FFI()


class Buffer:
    """Contiguous memory, in the host or in a GPU."""

    __slots__ = ("_address", "owner", "size", "view", "writable")

    def __init__(
        self,
        view: memoryview | None,
        size: int,
        writable: bool,
        address: int | None = None,
        owner: object = None,
    ) -> None:
        #: None if the memory is not the host's.
        self.view = view
        self.size = size
        self.writable = writable
        self.owner = owner
        self._address = address

    @property
    def address(self) -> int:
        if self._address is None:
            assert self.view is not None
            self._address = address_of(self.view)
        return self._address

    def part(self, offset: int, length: int, *, writable: bool) -> Buffer:
        """Return some of the memory, to be released by itself."""
        address = None if self._address is None else self._address + offset
        if self.view is None:
            return Buffer(None, length, writable, address, self.owner)
        view = self.view[offset : offset + length]
        return Buffer(view if writable else view.toreadonly(), length, writable, address)

    @property
    def registrable(self) -> object:
        """What to pass to ``register``."""
        return self.view if self.view is not None else _CudaBytes(self)

    def release(self) -> None:
        """Let go now, since a traceback could otherwise keep the memory from being resized."""
        self.owner = None
        if self.view is not None:
            self.view.release()


class _CudaBytes:
    def __init__(self, buffer: Buffer) -> None:
        self._owner = buffer.owner
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (buffer.size,),
            "data": (buffer.address, not buffer.writable),
        }


class Arrays:
    """Holds the memory of a call's ``arrays`` for the length of a ``with`` block."""

    __slots__ = (
        "are_apart",
        "buffers",
        "has_been_matched",
        "is_kept",
        "root",
        "specs",
        "structure",
        "tensors",
        "tree",
        "views",
        "work",
    )

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.specs: list[Spec] = []
        self.buffers: list[Buffer] = []
        #: By position, for those that do not simply fill their buffers in C order.
        self.views: dict[int, View] = {}
        #: For ``Structure.TREE``: the tree, and what the program passed.
        self.tree: Any = None
        self.root: Any = None
        #: Whether a ``Pages`` holds the memory, for any number of calls.
        self.is_kept = False
        #: Whether it is known that no array would overwrite another, which saves looking.
        self.are_apart = False
        #: Whether it is known that no array has two elements in one place, likewise.
        self.has_been_matched = False
        self.tensors: list[Tensor] = []
        #: What GPUs have to finish before a NIC may touch the memory.
        self.work: QueuedWork | None = None

    def is_on_host(self) -> bool:
        return not self.tensors or all(buffer.view is not None for buffer in self.buffers)

    def joined(self) -> bytes:
        """Return the bytes of all the buffers, which must be the host's."""
        return b"".join([buffer.view for buffer in self.buffers])  # type: ignore[misc]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if not self.is_kept:
            for buffer in self.buffers:
                buffer.release()
            self.tensors.clear()
            self.root = None
            if self.work is not None:
                self.work.close()


def label(structure: Structure, position: int, name: object) -> str:
    """Name an array in an error."""
    if structure is Structure.SINGLE:
        return "the array"
    return f"array {position}" if name is None else f"array {name!r}"


def overlap(written: Iterable[memoryview], read: Iterable[memoryview] = ()) -> bool:
    """Say whether any block that is written shares memory with another block."""
    spans = sorted(
        (address_of(data), len(data), is_written)
        for blocks, is_written in ((written, True), (read, False))
        for data in blocks
        if data
    )
    end_of_any = end_of_written = 0
    for start, length, is_written in spans:
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, start + length)
        if is_written:
            end_of_written = start + length
    return False
