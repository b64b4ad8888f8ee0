"""Arrays that share memory. Destinations may do so only as their sources do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

from .layout import Arrays, Buffer, Paging, label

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
    destination: Arrays, numbers: Sequence[int], ties: Ties, is_source_paged: bool
) -> set[int]:
    """Return the numbers of the arrays that need not move, since others fill their memory.

    :param numbers: that of the source of each array of ``destination``
    :raises ValueError: if one array would overwrite another
    """
    buffers, paging = destination.buffers, destination.paging
    repeats = set()
    for cluster in _clusters(destination):
        moving: list[int] = []
        # Arrays with the same key get the same bytes wherever they overlap.
        keys: set[tuple[int, ...]] = set()
        end = 0
        for position in cluster:
            number, start = numbers[position], buffers[position].address
            first, offset = ties.get(number, (number, 0))
            if paging or is_source_paged:
                # Each end has its own pages, so the arrays have to start together at both.
                key: tuple[int, ...] = first, offset, start, destination.specs[position].nbytes
                is_repeat = key in keys
            else:
                key = first, offset - start
                is_repeat = key in keys and start + buffers[position].size <= end
                end = max(end, start + buffers[position].size)
            if is_repeat:
                repeats.add(number)
            elif key not in keys:
                moving.append(position)
            keys.add(key)
        if len(moving) > 1 and (pair := _clash(moving, buffers, paging)):
            one, other = (
                label(destination.structure, at, destination.specs[at].name) for at in sorted(pair)
            )
            raise ValueError(
                f"{one} and {other} share memory in the destination but not at the sender, so one "
                f"would overwrite the other; give each its own, or tie them at the sender too"
            )
    return repeats


def _clash(
    positions: list[int], buffers: Sequence[Buffer], paging: Paging | None
) -> Sequence[int] | None:
    """Return two of these overlapping buffers that are written in the same place, if any are."""
    if paging is None:
        return positions[:2]
    pages = sorted((buffers[at].address + page, at) for at in positions for page in paging.offsets)
    for (start, one), (following, other) in pairwise(pages):
        if following < start + paging.page_bytes:
            return one, other
    return None
