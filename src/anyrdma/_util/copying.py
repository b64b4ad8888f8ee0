"""Copying between an array's layout and bytes that lie end to end, and converting dtypes."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

from .layout import Spec, address_of
from .views import Layout, blocks_in, starts_in

#: From this length on, a copy lets other threads have the GIL meanwhile.
_LONG_RUN = 256 << 10
#: With fewer runs in each page than this, a loop over them costs less than setting NumPy up.
_MANY_RUNS = 16


def copy(
    memory: memoryview, layout: Layout | None, start: int, packed: memoryview, *, unpack: bool
) -> None:
    """Fill ``packed`` with a layout's bytes from ``start`` on, or with ``unpack`` the reverse."""
    if layout is None:
        _copy_runs(memory, (start,), len(packed), packed, unpack)
    elif layout.page_bytes >= _MANY_RUNS * layout.run and (numpy := _numpy()):
        at = 0
        for offset, grid, run in blocks_in(layout, start, len(packed)):
            shape, strides = zip(*grid, strict=True) if grid else ((), ())
            spread = numpy.ndarray(shape, f"V{run}", memory, offset, strides)
            dense = numpy.ndarray(shape, spread.dtype, packed, at)
            numpy.copyto(*((spread, dense) if unpack else (dense, spread)))
            at += dense.nbytes
    else:
        run = layout.run
        head = min(-start % run, len(packed))
        count, tail = divmod(len(packed) - head, run)
        end = len(packed) - tail
        starts = starts_in(layout, (start + head) // run, count, run)
        _copy_runs(memory, starts, run, packed[head:end], unpack)
        for at, length in (0, head), (end, tail):
            for offset, _, _ in blocks_in(layout, start + at, length):
                _copy_runs(memory, (offset,), length, packed[at : at + length], unpack)


def _copy_runs(
    memory: memoryview, starts: Sequence[int], run: int, packed: memoryview, unpack: bool
) -> None:
    at = 0
    for start in starts:
        end = at + run
        if run >= _LONG_RUN:
            ends = memory[start : start + run], packed[at:end]
            _move(*(ends if unpack else ends[::-1]))
        elif unpack:
            memory[start : start + run] = packed[at:end]
        else:
            packed[at:end] = memory[start : start + run]
        at = end


def _move(target: memoryview, source: memoryview) -> None:
    with target, source:
        if target.readonly or len(target) != len(source):
            raise ValueError("the bytes do not fit their destination")
        ctypes.memmove(address_of(target), address_of(source), len(source))


def _numpy() -> Any:
    """Return NumPy, or None. A peer may select short runs from a sender that does not have it."""
    try:
        import numpy
    except ModuleNotFoundError:
        return None
    return numpy


class Cast:
    """Converts one array's elements as they arrive, which they do in pieces and in any order.

    :param by_pytorch: whether the destination is PyTorch's, whose rounding the result then has
    :raises ValueError: if there is no such conversion
    """

    def __init__(self, source: Spec, target: Spec, *, by_pytorch: bool) -> None:
        self._sizes = source.itemsize, target.itemsize
        self._torch: Any = sys.modules["torch"] if by_pytorch else None
        # NumPy has no bfloat16, which is the upper half of a float32.
        self._widens = source.dtype == "bfloat16" and source.itemsize == 2 and not by_pytorch
        self._source = "u2" if self._widens else self._number_type(source)
        self._target = self._number_type(target)
        if source.dtype.startswith("complex") and not target.dtype.startswith("complex"):
            raise ValueError(f"is {source.dtype}, and {target.dtype} would lose a part of it")
        try:
            self._convert(bytearray(source.itemsize))
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"cannot be cast from {source.dtype} to {target.dtype}") from error
        #: The elements that the end of a piece has split: their bytes, and how many have come.
        self._split: dict[int, tuple[bytearray, int]] = {}

    def _number_type(self, spec: Spec) -> Any:
        if self._torch is not None:
            found = pytorch_dtype(self._torch, spec)
        else:
            import numpy

            kind = numpy.sctypeDict.get(spec.dtype)
            is_number = kind is not None and not issubclass(kind, numpy.flexible | numpy.object_)
            found = kind if is_number and numpy.dtype(kind).itemsize == spec.itemsize else None
        if found is None:
            library = "NumPy" if self._torch is None else "PyTorch"
            raise ValueError(f"cannot be cast, since {library} has no numbers of {spec.dtype}")
        return found

    def unpack(
        self, memory: memoryview, layout: Layout | None, start: int, packed: memoryview
    ) -> None:
        """As :func:`copy`. ``start`` counts the source's bytes; the layout is the target's."""
        size, target_size = self._sizes
        while packed:
            element, within = divmod(start, size)
            if within or len(packed) < size:
                length = min(len(packed), size - within)
                data, arrived = self._split.pop(element, (bytearray(size), 0))
                data[within : within + length] = packed[:length]
                if arrived + length < size:
                    self._split[element], data = (data, arrived + length), bytearray()
            else:
                # The copy is aligned, which a place in a bounce buffer need not be.
                data = bytearray(packed[: (length := len(packed) // size * size)])
            if data:
                copy(memory, layout, element * target_size, self._convert(data), unpack=True)
            start, packed = start + length, packed[length:]

    def _convert(self, data: bytearray) -> memoryview:
        result = bytearray(len(data) // self._sizes[0] * self._sizes[1])
        if (torch := self._torch) is not None:
            values = torch.frombuffer(data, dtype=self._source)
            torch.frombuffer(result, dtype=self._target).copy_(values)
            return memoryview(result)
        import numpy

        values = numpy.frombuffer(data, self._source)
        if self._widens:
            values = (values.astype("u4") << 16).view("f4")
        with numpy.errstate(all="ignore"):
            numpy.copyto(numpy.frombuffer(result, self._target), values, "unsafe")
        return memoryview(result)


def pytorch_dtype(torch: Any, spec: Spec) -> Any:
    """Return PyTorch's dtype of that name, or None."""
    # A peer chose the name, and asking the module for some of its attributes imports them.
    dtype = vars(torch).get(spec.dtype)
    is_plain = isinstance(dtype, torch.dtype) and not spec.dtype.startswith("q")
    return dtype if is_plain and dtype.itemsize == spec.itemsize else None
