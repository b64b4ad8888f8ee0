"""Many equal pages between two regions, held as columns of addresses and not as requests."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable, Mapping, Set
from functools import lru_cache
from typing import Any

from ..._model.provider import READ, Operation
from ..._model.remote_region import RemoteMemoryRegion
from ..._util.buffers import is_numpys
from ..._util.fields import unsigned
from ..memory.regions import GatherElement, MemoryRegion, ScatterElement
from .requests import ReadWorkRequest, WorkRequest, WriteWorkRequest, check_remote


class PageRequests:
    """Checked pages, which stand in for the sequence of their requests."""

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
            base, size = region._address, region._length
        elif isinstance(region, element):
            (base, size, _), region = region._segment, region._region
        else:
            raise TypeError(
                f"expected a MemoryRegion or a {element.__name__}, not {type(region).__name__}"
            )
        if opcode == READ and not region._writable:
            raise region._not_writable("read_batch")
        check_remote(remote, 0)
        self.length = length = unsigned("length", length, 64)
        if length < 1:
            raise ValueError(f"the length of a page must be positive, not {length}")
        self.opcode = opcode
        self.region = region
        self.remote = remote
        self.addresses = _column("offsets", offsets, base, size, length)
        self.remote_addresses = _column(
            "remote_offsets", remote_offsets, remote._address, remote._length, length
        )
        if len(self.addresses) != len(self.remote_addresses):
            raise ValueError(
                f"there are {len(self.addresses)} offsets and {len(self.remote_addresses)} "
                f"remote_offsets; each page needs one of each"
            )

    def __len__(self) -> int:
        return len(self.addresses)

    def operation(self, position: int) -> Operation:
        segment = self.addresses[position], self.length, self.region._lkey
        remote = self.remote_addresses[position]
        return self.opcode, (segment,), self.length, remote, self.remote._rkey, 0, 0

    def remote_page(self, position: int) -> RemoteMemoryRegion:
        offset = self.remote_addresses[position] - self.remote._address
        return self.remote.sub_region(offset, self.length)

    def __getitem__(self, position: int) -> WorkRequest:
        """Return the request that a page stands for, to name it in an error."""
        offset = self.addresses[position] - self.region._address
        remote = self.remote_page(position)
        if self.opcode == READ:
            return ReadWorkRequest(self.region.scatter(offset, self.length), remote)
        return WriteWorkRequest(self.region.gather(offset, self.length), remote)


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
        # A negative offset becomes a huge one, so one comparison covers both ends.
        column = offsets.astype("Q", order="C")
        # For a short array, this is much faster than max().
        if column.item(column.argmax()) <= last:
            column += base
            return memoryview(column)
    else:
        try:
            offsets = list(offsets)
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


@lru_cache(maxsize=4)
def _ones(count: int) -> int:
    """Return ``count`` 64-bit words that each hold 1, as one integer."""
    return int.from_bytes(array("Q", [1]) * count, sys.byteorder)


def _shifted(values: array[int], base: int) -> memoryview:
    """Add ``base`` to every value, as one long addition. No sum carries into its neighbour."""
    words = int.from_bytes(values, sys.byteorder) + base * _ones(len(values))
    return memoryview(words.to_bytes(8 * len(values), sys.byteorder)).cast("Q")
