"""Narrowing a whole array's description to some of its pages."""

from __future__ import annotations

import abc
import math
from array import array
from collections.abc import Mapping, Set
from itertools import repeat
from operator import index, mul
from typing import Any

from .layout import Arrays, Spec, label
from .views import View, c_strides


def page_numbers(indices: Any, what: str = "Pages: indices") -> list[int]:
    """Return Python's integers, which no multiplication can wrap."""
    if isinstance(indices, Set | Mapping):
        raise TypeError(f"{what} must have an order, which a {type(indices).__name__} lacks")
    try:
        numbers = list(indices.tolist() if hasattr(indices, "tolist") else indices)
        kinds = set(map(type, numbers))
        if bool in kinds:
            raise TypeError("they are booleans; turn a mask into indices with nonzero()")
        return numbers if kinds == {int} else list(map(index, numbers))
    except TypeError as error:
        raise TypeError(f"{what} must be a flat sequence of integers: {error}") from None


class Paging(abc.ABC):
    """Which pages are meant."""

    def __init__(self, numbers: list[int]) -> None:
        if (least := min(numbers, default=0)) < 0:
            raise ValueError(f"Pages: index {least} is negative")
        self._numbers, self._last = numbers, max(numbers, default=-1)
        #: The layers of a cache are mostly alike, and then share their view and its offsets.
        self._known: dict[object, tuple[tuple[int, ...], View]] = {}
        self._latest: tuple[Spec, View | None, Spec, View] | None = None

    def narrow(self, arrays: Arrays, position: int) -> None:
        whole, view, latest = arrays.specs[position], arrays.views.get(position), self._latest
        if latest is None or whole != latest[0] or view != latest[1]:
            name, dtype, shape, _, itemsize, _ = whole
            if (key := (shape, itemsize, view)) not in self._known:
                try:
                    self._known[key] = self._pages_of(whole, view)
                except ValueError as error:
                    where = label(arrays.structure, position, name)
                    raise ValueError(f"Pages: {where} {error}") from None
            shape, paged = self._known[key]
            spec = Spec(name, dtype, shape, math.prod(shape) * itemsize, itemsize, "C")
            latest = self._latest = whole, view, spec, paged
        arrays.specs[position], arrays.views[position] = latest[2:]

    @abc.abstractmethod
    def _pages_of(self, whole: Spec, view: View | None) -> tuple[tuple[int, ...], View]:
        """Return the shape and the view of the pages of an array."""

    def _check_count(self, pages: int) -> None:
        if self._last >= pages:
            raise ValueError(f"has {pages} pages, so index {self._last} lies outside it")


class ByteRanges(Paging):
    def __init__(self, numbers: list[int], page_bytes: int, stride: int | None) -> None:
        self._page_bytes = index(page_bytes)
        self._stride = self._page_bytes if stride is None else index(stride)
        if not 0 < self._page_bytes <= self._stride:
            raise ValueError(
                f"Pages: page_bytes ({page_bytes}) must be positive, and at most stride "
                f"({self._stride})"
            )
        super().__init__(numbers)
        self._offsets: array[int] | None = None

    def _pages_of(self, whole: Spec, view: View | None) -> tuple[tuple[int, ...], View]:
        page_bytes, stride, itemsize = self._page_bytes, self._stride, whole.itemsize
        if view is not None:
            how = "is in Fortran order" if whole.order == "F" else "is not contiguous"
            raise ValueError(f"{how}; use Pages.of")
        if page_bytes % itemsize or stride % itemsize:
            raise ValueError(f"has elements of {itemsize} bytes, which these pages would split")
        self._check_count(max(0, (whole.nbytes - page_bytes) // stride + 1))
        if self._offsets is None:
            self._offsets = array("Q", map(mul, self._numbers, repeat(stride)))
        return (len(self._offsets), page_bytes // itemsize), View(0, (0, itemsize), self._offsets)

    def __str__(self) -> str:
        return f"{len(self._numbers)} of {self._page_bytes} bytes"


class Slices(Paging):
    def __init__(self, numbers: list[int], dim: int) -> None:
        super().__init__(numbers)
        self._dim = index(dim)

    def _pages_of(self, whole: Spec, view: View | None) -> tuple[tuple[int, ...], View]:
        shape = list(whole.shape)
        if not -len(shape) <= self._dim < len(shape):
            raise ValueError(f"has shape {whole.shape}, and so no dimension {self._dim}")
        offset, all_strides, _ = view or View(0, c_strides(shape, whole.itemsize))
        strides = list(all_strides)
        count, stride = shape.pop(self._dim), strides.pop(self._dim)
        self._check_count(count)
        # Offsets are never negative, so where the stride is, they count from the last page.
        back = max(0, (1 - count) * stride) if count else 0
        offsets = array("Q", [back + each * stride for each in self._numbers])
        return (len(offsets), *shape), View(offset - back, (0, *strides), offsets)

    def __str__(self) -> str:
        return f"{len(self._numbers)} along dimension {self._dim}"
