"""Arrays that share memory. Destinations may do so only as their sources do."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

from .layout import Arrays, Spec, label
from .views import Cut, Layout, View, layout_of, memory_order, starts_in

#: For each array that starts within the memory of others, by its number: the number of the first
#: of them in memory, and how many bytes after that one's start it begins.
Ties: TypeAlias = Mapping[int, tuple[int, int]]


def _clusters(arrays: Arrays) -> list[list[int]]:
    """Return the positions of each run of buffers that overlap, in the order of their addresses."""
    if arrays.are_apart or len(arrays.buffers) < 2:
        return []
    extents = [
        (each.address, -each.size, at) for at, each in enumerate(arrays.buffers) if each.size
    ]
    clusters: dict[int, list[int]] = {}
    first = end = 0
    for start, negative_size, position in sorted(extents):
        if start >= end:
            first, end = position, start - negative_size
        else:
            clusters.setdefault(first, [first]).append(position)
            end = max(end, start - negative_size)
    arrays.are_apart = not clusters
    return list(clusters.values())


def ties_of(arrays: Arrays) -> Ties:
    buffers = arrays.buffers
    return {
        position: (first, buffers[position].address - buffers[first].address)
        for first, *others in _clusters(arrays)
        for position in others
    }


def repeats_in(
    destination: Arrays,
    numbers: Sequence[int],
    ties: Ties,
    route_of: Callable[[int], Hashable] = lambda number: None,
) -> set[int]:
    """Return the numbers of the arrays that need not move, since others fill their memory.

    :param numbers: that of the source of each array of ``destination``
    :param route_of: gives None for an array whose bytes keep their offsets, and equal values for
        arrays whose bytes are rearranged alike
    :raises ValueError: if one array would overwrite another
    """
    buffers = destination.buffers
    repeats = set()
    for cluster in _clusters(destination):
        # Arrays with the same key get the same bytes wherever they overlap.
        keys: dict[int, Hashable] = {}
        ends: dict[Hashable, int] = {}
        for position in cluster:
            # An empty list of pages still has its whole buffer, but fills none of it.
            if not destination.specs[position].nbytes:
                continue
            number, start = numbers[position], buffers[position].address
            first, offset = ties.get(number, (number, 0))
            route, end = route_of(number), start + buffers[position].size
            key = (first, offset - start) if route is None else (first, offset, start, end, route)
            if end <= ends.get(key, 0):
                repeats.add(number)
            else:
                keys[position], ends[key] = key, end
        if len(ends) > 1 and (pair := _clash(destination, keys)):
            one, other = (
                label(destination.structure, at, destination.specs[at].name) for at in sorted(pair)
            )
            raise ValueError(
                f"{one} and {other} share memory in the destination but not at the sender, so one "
                f"would overwrite the other; give each its own, or tie them at the sender too"
            )
    return repeats


def _clash(arrays: Arrays, keys: Mapping[int, Hashable]) -> tuple[int, int] | None:
    """Return two arrays with different keys that have a byte in common, if any do.

    Buffers that overlap need not: two column halves of a matrix do not, nor the layers of a cache
    that are kept in one tensor.
    """
    views = [view for position in keys if (view := arrays.views.get(position))]
    by_runs = not views or any(view.pages is not None for view in views)
    extents = []
    for position in keys:
        buffer, spec = arrays.buffers[position], arrays.specs[position]
        if by_runs and (layout := _own_layout(spec, arrays.views.get(position))):
            starts = starts_in(layout, 0, spec.nbytes // layout.run, layout.run)
            extents += [(buffer.address + start, layout.run, position) for start in starts]
        else:
            extents.append((buffer.address, spec.nbytes if by_runs else buffer.size, position))
    reaching: list[tuple[int, int]] = []
    for start, length, position in sorted(extents):
        reaching = [(end, other) for end, other in reaching if end > start]
        for _, other in reaching:
            if keys[other] != keys[position] and (by_runs or _share(arrays, other, position)):
                return other, position
        reaching.append((start + length, position))
    return None


def _own_layout(spec: Spec, view: View | None) -> Layout | None:
    if view is None:
        return None
    cut = Cut(tuple([(axis, range(spec.shape[axis])) for axis in memory_order(view)]))
    return layout_of(spec.shape, spec.itemsize, view, cut)


def _share(arrays: Arrays, *positions: int) -> bool:
    """Ask NumPy, which works that out from the strides and touches no memory, not even a GPU's."""
    import numpy

    def stand_in(position: int) -> Any:
        spec, view = arrays.specs[position], arrays.views.get(position)
        address = arrays.buffers[position].address + (view.offset if view else 0)
        interface = {"version": 3, "typestr": f"|V{spec.itemsize}", "data": (address, True)}
        interface.update(shape=spec.shape, strides=view and view.strides)
        return numpy.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(numpy.shares_memory(*map(stand_in, positions)))
