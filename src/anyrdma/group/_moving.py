"""The collectives that only move bytes. A block is one rank's share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from struct import Struct
from typing import Any

import anyio

from .._util.layout import Arrays, address_of
from .._util.scopes import open_task_group
from .._util.ties import repeats_in, ties_of
from ._collective import Collective, Data
from ._operands import letting_go, pages_of

#: One chunk is prepared while another moves.
LANES = 2
NOTHING = memoryview(bytearray())
#: For each array of a broadcast, what ``Ties`` holds. No chunk has this tag.
_TIE, _TIES_TAG = Struct(">IQ"), 0xFFFF_FFFF


async def in_lanes(count: int, work: Callable[[int, int], Awaitable[None]]) -> None:
    """Call ``work(lane, chunk)`` for each of ``count`` chunks, a few at a time."""

    async def run(lane: int) -> None:
        for chunk in range(lane, count, LANES):
            await work(lane, chunk)

    if count <= 1:
        await run(0)
        return
    async with open_task_group() as tasks:
        for lane in range(LANES):
            tasks.start_soon(letting_go(run), lane)
    # On asyncio, a task group can end quietly although one of its tasks was cancelled.
    await anyio.lowlevel.checkpoint_if_cancelled()


def tree(rank: int, size: int, root: int) -> tuple[int | None, list[int]]:
    """Return a rank's parent in a binomial tree, and its children, the largest subtree first."""
    own = (rank - root) % size
    span = own & -own or 1 << (size - 1).bit_length()
    steps = [span >> shift for shift in range(1, span.bit_length())]
    children = [(rank + step) % size for step in steps if own + step < size]
    return (rank - span) % size if own else None, children


def _distances(size: int) -> Iterator[int]:
    return (1 << shift for shift in range((size - 1).bit_length()))


async def barrier(ranks: Collective) -> None:
    """The dissemination barrier: each round doubles the ranks that a rank has heard of."""
    rank, size = ranks.rank, ranks.size
    for distance in _distances(size):
        to, source = (rank + distance) % size, (rank - distance) % size
        await ranks.exchange(to, NOTHING, source, NOTHING, distance)


async def broadcast(
    ranks: Collective,
    arrays: Arrays,
    algorithm: Callable[[Collective, Any, int], Awaitable[None]],
    data: object,
    root: int,
) -> None:
    """Run either algorithm, once it is safe to read or to fill the arrays."""
    if (count := len(arrays.buffers)) > 1:
        # Each rank's arrays may share memory only as the root's do.
        table = memoryview(bytearray(count * _TIE.size))
        is_root = ranks.rank == root
        own = ties_of(arrays)
        for number in range(count) if is_root else ():
            _TIE.pack_into(table, number * _TIE.size, *own.get(number, (number, 0)))
        await broadcast_down_tree(ranks, table, root, _TIES_TAG)
        if own and not is_root:
            ties = dict(enumerate(_TIE.iter_unpack(table)))
            # Each rank has its own pages, so such arrays are tied only if they start together.
            route = "pages" if pages_of(arrays) else None
            repeats_in(arrays, range(count), ties, lambda number: route)
    if arrays.work is not None:
        await arrays.work.wait()
    await algorithm(ranks, data, root)


async def broadcast_down_tree(ranks: Collective, data: Data, root: int, tag: int = 0) -> None:
    parent, children = tree(ranks.rank, ranks.size, root)
    if parent is not None:
        await ranks.receive(parent, tag, data)
    for child in children:
        await ranks.send(child, tag, data)


async def broadcast_packed(ranks: Collective, parts: Sequence[memoryview], root: int) -> None:
    """Short parts go down the tree as one message."""
    packed = memoryview(bytearray().join(parts))
    await broadcast_down_tree(ranks, packed, root)
    for part in parts if ranks.rank != root else ():
        part[:], packed = packed[: len(part)], packed[len(part) :]


async def broadcast_along_chain(ranks: Collective, chunks: Sequence[Data], root: int) -> None:
    """Each rank passes a chunk on while it gets the next, so it sends every byte only once."""
    before, after = (ranks.rank - 1) % ranks.size, (ranks.rank + 1) % ranks.size

    async def relay(lane: int, chunk: int) -> None:
        if ranks.rank != root:
            await ranks.receive(before, chunk, chunks[chunk])
        if after != root:
            await ranks.send(after, chunk, chunks[chunk])

    await in_lanes(len(chunks), relay)


async def all_gather(ranks: Collective, blocks: Sequence[memoryview], own: memoryview) -> None:
    await copy(blocks[ranks.rank], own)
    await pass_round(ranks, blocks, 0)


async def pass_round(ranks: Collective, blocks: Sequence[memoryview], first_tag: int) -> None:
    """All-gather round a ring. Each rank starts with its own block in place."""
    rank, size = ranks.rank, ranks.size
    for step in range(size - 1):
        out, into = blocks[(rank - step) % size], blocks[(rank - step - 1) % size]
        await ranks.exchange((rank + 1) % size, out, (rank - 1) % size, into, first_tag + step)


async def gather(
    ranks: Collective, blocks: Sequence[memoryview], own: memoryview, root: int
) -> None:
    if ranks.rank != root:
        await ranks.send(root, 0, own)
        return
    await copy(blocks[root], own)
    others = [rank for rank in range(ranks.size) if rank != root]
    await in_lanes(len(others), lambda _, n: ranks.receive(others[n], 0, blocks[others[n]]))


async def scatter(
    ranks: Collective, own: memoryview, blocks: Sequence[memoryview], root: int
) -> None:
    if ranks.rank != root:
        await ranks.receive(root, 0, own)
        return
    others = [rank for rank in range(ranks.size) if rank != root]
    await in_lanes(len(others), lambda _, n: ranks.send(others[n], 0, blocks[others[n]]))
    await copy(own, blocks[root])


async def all_to_all(
    ranks: Collective, into: Sequence[memoryview], out: Sequence[memoryview]
) -> None:
    """Exchange with one rank after another, so that no rank has many senders at once."""
    rank, size = ranks.rank, ranks.size
    await copy(into[rank], out[rank])
    for step in range(1, size):
        to, source = (rank + step) % size, (rank - step) % size
        await ranks.exchange(to, out[to], source, into[source], 0)


_COPY_STEP = 4 << 20


async def copy(into: memoryview, source: memoryview) -> None:
    """Copy in steps, between which other tasks run."""
    starts = range(0, len(source), _COPY_STEP)
    if len(starts) > 1 and address_of(into) > address_of(source):
        # If the two overlap, this order reads each byte before it is overwritten.
        starts = starts[::-1]
    for start in starts:
        if start != starts[0]:
            await anyio.lowlevel.checkpoint()
        into[start : start + _COPY_STEP] = source[start : start + _COPY_STEP]
