"""Turning the places of a piece, at both ends, into as few READs as they allow."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from operator import sub
from typing import Any, TypeAlias

from ... import Batch, Connection, MemoryRegion, ReadWorkRequest, RemoteMemoryRegion
from ..._util.views import Layout, offset_of, shortest_run, starts_in
from .._protocol.spans import Place, Span

#: A READ cannot be recalled, so this is what a cancelled transfer may have to wait for.
_LONGEST_READ = 4 << 20
#: Fewer READs than this are cheaper as requests than as a batch.
_SHORTEST_BATCH = 4

#: By the length of a run of adjacent pages: where such runs start at this end, and at the other.
_Runs: TypeAlias = dict[int, tuple[Any, Any]]


class Planner:
    """Plans the pieces of one read."""

    def __init__(
        self, local: Callable[[int], Layout | None], remote: Callable[[int], Layout | None]
    ) -> None:
        #: They give an array's layout at this end, and at the other.
        self._layouts = local, remote
        #: The runs that were last worked out, kept because every layer of a cache has the same.
        self._latest: tuple[object, _Runs] = None, {}

    def plan(
        self,
        connection: Connection,
        spans: Sequence[Span],
        local_places: Sequence[Place[MemoryRegion]],
        remote_places: Sequence[Place[int]],
    ) -> list[ReadWorkRequest | Batch]:
        work: list[ReadWorkRequest | Batch] = []
        # Each is a region, an offset, an rkey, an address and a length. Bytes that are adjacent at
        # both ends are joined into one extent.
        extents: list[tuple[MemoryRegion, int, int, int, int]] = []
        for span, local, remote in zip(spans, local_places, remote_places, strict=False):
            (region, base, packed), (rkey, remote_base, remote_packed) = local, remote
            number, start, length = span
            here = None if packed else self._layouts[0](number)
            there = None if remote_packed else self._layouts[1](number)
            # A packed span starts at its place, as if its buffer began that much earlier.
            base -= start if packed else 0
            remote_base -= start if remote_packed else 0
            # One end's run is a whole number of the other's. The shorter serves as a page.
            page = shortest_run(here, there)
            is_whole = page and not (start % page or length % page) and page <= _LONGEST_READ
            for at, size in ((start, length),) if is_whole else _page_aligned(start, length, page):
                offset = offset_of(here, at, size)
                address = None if offset is None else offset_of(there, at, size)
                if offset is None or address is None:
                    runs = self._runs(here, there, at // page, size // page, page)
                    at_here = base + (0 if here else at)
                    at_there = remote_base + (0 if there else at)
                    work += _read_runs(connection, region, at_here, rkey, at_there, runs)
                    continue
                offset, address = base + offset, remote_base + address
                if extents:
                    *where, before = extents[-1]
                    if where == [region, offset - before, rkey, address - before]:
                        offset, address, size = offset - before, address - before, size + before
                        extents.pop()
                extents.append((region, offset, rkey, address, size))
        for region, offset, rkey, address, length in extents:
            whole = RemoteMemoryRegion(address, length, rkey)
            for at in range(0, length, _LONGEST_READ):
                scatter = region.scatter(offset + at, min(_LONGEST_READ, length - at))
                work.append(ReadWorkRequest(scatter, whole.sub_region(at) if at else whole))
        return work

    def _runs(
        self, here: Layout | None, there: Layout | None, first: int, count: int, page: int
    ) -> _Runs:
        key = id(here), id(there), first, count
        if self._latest[0] != key:
            packed = range(0, count * page, page)
            self._latest = (
                key,
                _merge(
                    starts_in(here, first, count, page) if here else packed,
                    starts_in(there, first, count, page) if there else packed,
                    page,
                ),
            )
        return self._latest[1]


def _page_aligned(start: int, length: int, page: int) -> Iterator[tuple[int, int]]:
    """Cut bytes into parts that each lie within a page, or are whole pages that fit a READ."""
    if not page:
        yield start, length
        return
    end = start + length
    while start < end:
        if start % page or end - start < page or page > _LONGEST_READ:
            size = min(end - start, page - start % page)
        else:
            size = (end - start) // page * page
        yield start, size
        start += size


def _merge(offsets: Sequence[int], remote_offsets: Sequence[int], page: int) -> _Runs:
    # Most lists of pages have none to join, and looking for one takes no loop in Python.
    steps = [map(sub, each[1:], each) for each in (offsets, remote_offsets)]
    if (page, page) in zip(*steps, strict=True):
        runs = _join(offsets, remote_offsets, page)
    else:
        runs = {page: (array("Q", offsets), array("Q", remote_offsets))}
    # A batch is made faster from NumPy's arrays, though not by enough to be worth importing it.
    # The function may be missing while another thread is part way through that import.
    if asarray := getattr(sys.modules.get("numpy"), "asarray", None):
        for length, (here, there) in runs.items():
            if len(here) >= _SHORTEST_BATCH:
                runs[length] = asarray(here), asarray(there)
    return runs


def _join(offsets: Sequence[int], remote_offsets: Sequence[int], page: int) -> _Runs:
    runs: _Runs = {}
    first, remote_first, length = offsets[0], remote_offsets[0], 0
    # The extra pair of offsets continues no run, and so flushes the last one.
    for offset, remote in zip([*offsets, -1], [*remote_offsets, -1], strict=True):
        if offset - first == length == remote - remote_first and length + page <= _LONGEST_READ:
            length += page
            continue
        if length not in runs:
            runs[length] = array("Q"), array("Q")
        here, there = runs[length]
        here.append(first)
        there.append(remote_first)
        first, remote_first, length = offset, remote, page
    return runs


def _read_runs(
    connection: Connection, region: MemoryRegion, base: int, rkey: int, address: int, runs: _Runs
) -> Iterator[ReadWorkRequest | Batch]:
    # The peer's device checks the bounds, so this only has to be long enough.
    remote = RemoteMemoryRegion(address, 1 << 58, rkey)
    for length, (offsets, remote_offsets) in runs.items():
        if len(offsets) >= _SHORTEST_BATCH:
            part = region.scatter(base) if base else region
            yield connection.read_batch(part, offsets, remote, remote_offsets, length)
            continue
        for offset, at in zip(offsets, remote_offsets, strict=True):
            yield ReadWorkRequest(region.scatter(base + offset, length), remote.sub_region(at))
