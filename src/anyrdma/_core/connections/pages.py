"""Many equal pages between two regions, held as columns of addresses and not as requests."""

from __future__ import annotations

import re
import sys
from array import array
from collections.abc import Iterable, Mapping, Set
from functools import lru_cache
from typing import Any

from ..._model.operations import READ, new_operation, new_segment, paged
from ..._model.remote_region import RemoteMemoryRegion, check_remote
from ..._util.buffers import is_numpys
from ..._util.fields import unsigned
from ..memory.regions import GatherElement, MemoryRegion, ScatterElement, segment_of
from .requests import ReadWorkRequest, WorkRequest, WriteWorkRequest


class PagedRequest(WorkRequest):
    """Stands for a READ or a WRITE of each page."""

    __slots__ = ("_remote",)

    def __init__(
        self,
        opcode: int,
        region: MemoryRegion | GatherElement | ScatterElement,
        offsets: Iterable[int],
        remote: RemoteMemoryRegion,
        remote_offsets: Iterable[int],
        length: int,
    ) -> None:
        element = ScatterElement if opcode == READ else GatherElement
        if isinstance(region, MemoryRegion):
            local = segment_of(region.gather())
        elif isinstance(region, element):
            local, region = segment_of(region), region.region
        else:
            raise TypeError(
                f"expected a MemoryRegion or a {element.__name__}, not {type(region).__name__}"
            )
        if opcode == READ and not region._writable:
            raise region._not_writable("read_batch")
        check_remote(remote, 0)
        length = unsigned("length", length, 63)
        if length < 1:
            raise ValueError(f"the length of a page must be positive, not {length}")
        here = _column("offsets", offsets, local.address, local.length, length)
        there = _column("remote_offsets", remote_offsets, remote.address, remote.length, length)
        if len(here) != len(there):
            raise ValueError(
                f"there are {len(here)} offsets and {len(there)} "
                f"remote_offsets; each page needs one of each"
            )
        segment = new_segment(here[0] if here else 0, length, local.lkey)
        first = new_operation(opcode, (segment,), there[0] if there else 0, remote.rkey)
        self._operation = paged(first, here, there)
        self._region, self._more_regions = region, ()
        self._remote = remote

    def remote_page(self, position: int) -> RemoteMemoryRegion:
        page = self._operation.page(position)
        return self._remote.sub_region(page.remote_address - self._remote.address, page.length)

    def request_at(self, position: int) -> WorkRequest:
        """Return the request that a page stands for, to name it in an error."""
        region, page = self._region, self._operation.page(position)
        assert region is not None
        offset = page.address - region._address
        if page.opcode == READ:
            return ReadWorkRequest(region.scatter(offset, page.length), self.remote_page(position))
        return WriteWorkRequest(region.gather(offset, page.length), self.remote_page(position))


def _column(name: str, offsets: Any, base: int, size: int, length: int) -> memoryview:
    """Return a copy of ``offsets`` as 64-bit addresses, if every page lies in its region."""
    last = size - length
    # Asking the class is faster, but an object that only wraps an array has to be asked itself.
    is_array = is_numpys(offsets.__class__) or hasattr(offsets, "__array_interface__")
    if hasattr(offsets, "filled") or (not is_array and isinstance(offsets, Set | Mapping)):
        raise TypeError(
            f"{name} must be a plain sequence or array, whose order pairs the pages, "
            f"not {type(offsets).__name__}"
        )
    if is_array and hasattr(offsets, "astype"):
        if offsets.ndim != 1 or (offsets.size and offsets.dtype.kind not in "iu"):
            raise TypeError(
                f"{name} must be a one-dimensional array of integers, not of {offsets.dtype} "
                f"with shape {offsets.shape}"
            )
        if not offsets.size:
            return memoryview(array("Q"))
        if offsets.itemsize < 8:
            _check_width(name, offsets.dtype, last)
        # A negative offset becomes a huge one, so one comparison covers both ends.
        column = offsets.astype("Q", order="C")
        # For a short array, this is much faster than max().
        if column.item(column.argmax()) <= last:
            column += base
            return memoryview(column)
    else:
        try:
            offsets = list(offsets)
            # The elements of a tensor have its dtype, and so may numbers that came from an array.
            if offsets and type(offsets[0]) is not int:
                _check_width(name, getattr(offsets[0], "dtype", None), last)
            values = array("Q", offsets)
        except TypeError as error:
            raise TypeError(f"{name} must be a sequence of integers: {error}") from None
        except OverflowError:
            pass
        else:
            if not offsets or max(offsets) <= last:
                return _shifted(values, base)
    position, offset = next(
        (position, offset)
        for position, offset in enumerate(offsets)
        if not 0 <= int(offset) <= last
    )
    raise ValueError(
        f"{name}[{position}] is {offset}, and a page of {length} bytes there lies outside the "
        f"region of {size} bytes"
    )


def _check_width(name: str, dtype: Any, last: int) -> None:
    """Refuse a dtype in which an offset may have wrapped, since it could look like a right one."""
    if last > _largest(dtype):
        raise ValueError(
            f"{name} are {dtype}, which cannot hold offsets up to {last} as this region has, so "
            f"they may have wrapped; convert the page numbers to int64 before multiplying them"
        )


@lru_cache(maxsize=32)
def _largest(dtype: Any) -> int:
    found = re.search(r"(u?)int(\d+)$", str(getattr(dtype, "name", dtype)))
    return (1 << (int(found[2]) - (not found[1]) if found else 64)) - 1


@lru_cache(maxsize=4)
def _ones(count: int) -> int:
    """Return ``count`` 64-bit words that each hold 1, as one integer."""
    return int.from_bytes(array("Q", [1]) * count, sys.byteorder)


def _shifted(values: array[int], base: int) -> memoryview:
    """Add ``base`` to every value, as one long addition. No sum carries into its neighbour."""
    words = int.from_bytes(values, sys.byteorder) + base * _ones(len(values))
    return memoryview(words.to_bytes(8 * len(values), sys.byteorder)).cast("Q")
