"""Where an array's elements are in its buffer, and the order in which a transfer moves them.

A *view* places each element of an array, as NumPy's strides do. A *cut* picks some of the elements
and puts them in an order, which makes them a row of bytes. Both ends of a transfer cut their arrays
so that their rows correspond. A *layout* then says where each byte of the row is in one end's
buffer. Everywhere, ``None`` stands for the plain case: C order, all of it, and end to end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

#: A count and a stride for each of some dimensions, the outermost first.
Dimensions: TypeAlias = tuple[tuple[int, int], ...]

_ONE_PAGE = (0,)


class View(NamedTuple):
    """Offsets and strides are in bytes."""

    offset: int
    strides: tuple[int, ...]
    #: If given, the offset of each index of the first dimension, whose stride is then zero.
    pages: Sequence[int] | None = None


class Cut(NamedTuple):
    #: Each dimension's number and its chosen indices, the outermost first.
    axes: tuple[tuple[int, range], ...]
    #: If given, the indices of the first dimension. Then, as with pages, that one is outermost.
    positions: Sequence[int] | None = None

    def count_elements(self) -> int:
        return math.prod([len(indices) for _, indices in self.axes])


class Layout(NamedTuple):
    """Each page holds a grid of *runs*, and the bytes of a run are contiguous."""

    offset: int
    pages: Sequence[int]
    grid: Dimensions
    run: int
    page_bytes: int


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def is_c_order(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    pairs = zip(shape, strides, c_strides(shape, itemsize), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in pairs)


def reach_of(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Return how many bytes lie before the first element's start, and how many there are in all."""
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum([span for span in spans if span < 0]), sum(map(abs, spans)) + itemsize


def overlaps_itself(shape: Sequence[int], itemsize: int, view: View) -> bool:
    """Say whether two elements may be in one place, as those of an expanded tensor are."""
    pairs = list(zip(map(abs, view.strides), shape, strict=True))
    if (pages := view.pages) is not None and len(pages) > 1:
        if len(set(pages)) != len(pages):
            return True
        # The pages are some of the entries of a dimension that has this stride.
        first = min(pages)
        step = math.gcd(*[page - first for page in pages])
        pairs[0] = step, (max(pages) - first) // step + 1
    reach = itemsize
    for stride, size in sorted(pairs):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def memory_order(view: View) -> list[int]:
    """Return the numbers of the dimensions, from the outermost in memory to the innermost."""
    order = sorted(range(len(view.strides)), key=lambda axis: -abs(view.strides[axis]))
    return order if view.pages is None else sorted(order, key=bool)


def layout_of(
    shape: Sequence[int], itemsize: int, view: View | None, cut: Cut | None = None
) -> Layout | None:
    """Return where the bytes of a cut are. It must not be empty."""
    offset, strides, all_pages = view or (0, c_strides(shape, itemsize), None)
    axes, positions = cut or (tuple(enumerate(map(range, shape))), None)
    pages: Sequence[int] = _ONE_PAGE
    grid: list[tuple[int, int]] = []
    for axis, indices in axes:
        if axis == 0 and positions is not None:
            pages = [all_pages[each] if all_pages else each * strides[0] for each in positions]
        elif axis == 0 and all_pages is not None:
            stop = None if indices.stop < 0 else indices.stop
            pages = all_pages[indices.start : stop : indices.step]
        else:
            offset += indices.start * strides[axis]
            count, stride = len(indices), indices.step * strides[axis]
            if count > 1:
                if grid and grid[-1][1] == count * stride:
                    count *= grid.pop()[0]
                grid.append((count, stride))
    run = itemsize * grid.pop()[0] if grid and grid[-1][1] == itemsize else itemsize
    if pages is _ONE_PAGE and not offset and not grid:
        return None
    return Layout(offset, pages, tuple(grid), run, run * math.prod([count for count, _ in grid]))


def shortest_run(one: Layout | None, other: Layout | None) -> int:
    """Return the shorter of two layouts' runs, or zero if both are plain."""
    if one is None:
        return 0 if other is None else other.run
    return one.run if other is None or one.run < other.run else other.run


def offset_of(layout: Layout | None, start: int, length: int) -> int | None:
    """Return where some bytes of the row are in the buffer, unless they are scattered."""
    if layout is None:
        return start
    index, offset = divmod(start, layout.run)
    if offset + length > layout.run:
        return None
    for count, stride in reversed(layout.grid):
        index, within = divmod(index, count)
        offset += within * stride
    return layout.offset + layout.pages[index] + offset


def blocks_in(
    layout: Layout | None, start: int, length: int
) -> Iterator[tuple[int, Dimensions, int]]:
    """Yield some bytes of the row, in order, as grids of runs: an offset, a grid and a run."""
    if layout is None:
        yield start, (), length
        return
    offset, pages, grid, run, page_bytes = layout
    page, within = divmod(start, page_bytes)
    while length:
        size = min(length, page_bytes - within)
        if grid:
            yield from _blocks_in_page(offset + pages[page], grid, run, within, size)
        else:
            yield offset + pages[page] + within, grid, size
        page, within, length = page + 1, 0, length - size


def _blocks_in_page(
    offset: int, grid: Dimensions, run: int, start: int, length: int
) -> Iterator[tuple[int, Dimensions, int]]:
    if not grid:
        yield offset + start, grid, length
        return
    stride, inner = grid[0][1], grid[1:]
    size = run * math.prod([count for count, _ in inner])
    index, within = divmod(start, size)
    if within:
        head = min(length, size - within)
        yield from _blocks_in_page(offset + index * stride, inner, run, within, head)
        index, length = index + 1, length - head
    whole, tail = divmod(length, size)
    if whole:
        yield offset + index * stride, ((whole, stride), *inner), run
    if tail:
        yield from _blocks_in_page(offset + (index + whole) * stride, inner, run, 0, tail)


def starts_in(layout: Layout, first: int, count: int, unit: int) -> Sequence[int]:
    """Cut the row into units, whose size divides a run's, and return the offsets of some."""
    if unit == layout.page_bytes and not layout.offset:
        return layout.pages[first : first + count]
    per_page = layout.page_bytes // unit
    if per_page < count:
        # Every page has its units in the same places.
        page, skipped = divmod(first, per_page)
        pages = layout.pages[page : -(-(first + count) // per_page)]
        within = _units_in(layout.offset, layout.grid, layout.run, unit)
        return [page + offset for page in pages for offset in within][skipped : skipped + count]
    starts = []
    for offset, grid, run in blocks_in(layout, first * unit, count * unit):
        starts += _units_in(offset, grid, run, unit)
    return starts


def _units_in(offset: int, grid: Dimensions, run: int, unit: int) -> list[int]:
    level = [offset]
    for size, stride in (*grid, (run // unit, unit)):
        if size > 1:
            level = [start + index * stride for start in level for index in range(size)]
    return level
