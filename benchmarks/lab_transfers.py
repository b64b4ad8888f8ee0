"""In a guest with --icount: count what a transfer costs the process, beside simpler ways.

Both agents are on one event loop. Prints one JSON object for each library, back end and case.
"""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio
import numpy as np
from lab_costs import MIB, bulk, round_trips, run_cases, tcp_pairs
from lab_work import HOST, PAGES, TRANSFER_CASES, report

from anyrdma import Access, transfer
from anyrdma.testing import connection_pair

SIZE = 16 * MIB
PAGE = 4096
LAYERS = 32
SHORT_TRANSFERS = 100
#: Each layer has this many pages, so that some of those chosen are adjacent at one end.
LAYER_PAGES = 256
CHANCE = np.random.default_rng(1)

#: One round of work, and a check of what it moved.
Work = tuple[Callable[[], Awaitable[object]], Callable[[], bool]]


def noise(size: int) -> np.ndarray:
    return np.resize(np.frombuffer(CHANCE.bytes(65537), "u1"), size)


class Job(NamedTuple):
    """What one transfer lends, and what it fills."""

    source: list[np.ndarray]
    destination: list[np.ndarray]
    lent: Callable[[], object]
    filled: Callable[[], object]
    #: Returns the part of the last buffers that should be equal.
    sample: Callable[[], tuple[np.ndarray, np.ndarray]]
    select: object = None


def whole(size: int = SIZE) -> Job:
    source, destination = noise(size), np.ones(size, "u1")
    return Job(
        [source], [destination], lambda: source, lambda: destination, lambda: (source, destination)
    )


def paged(layers: int, pool: int, there: np.ndarray, here: np.ndarray) -> Job:
    source = [noise(pool * PAGE) for _ in range(layers)]
    destination = [np.ones(pool * PAGE, "u1") for _ in range(layers)]
    return Job(
        source,
        destination,
        partial(transfer.Pages, source, there, PAGE),
        partial(transfer.Pages, destination, here, PAGE),
        lambda: (source[-1].reshape(-1, PAGE)[there], destination[-1].reshape(-1, PAGE)[here]),
    )


def column_half() -> Job:
    """Half of a row has the size of a page, and there are as many rows as pages."""
    source = noise(2 * PAGES * PAGE).view("u2").reshape(PAGES, 4096)
    destination = np.ones((PAGES, 2048), "u2")
    select = slice(None), slice(0, 2048)
    return Job(
        [source],
        [destination],
        lambda: source,
        lambda: destination,
        lambda: (source[select], destination),
        select,
    )


@asynccontextmanager
async def transfers(job: Job, *, registered: bool = True, count: int = 1) -> AsyncIterator[Work]:
    async with (
        transfer.open_agent(HOST, provider="verbs", spin=0) as sending,
        transfer.open_agent(HOST, provider="verbs", spin=0) as receiving,
        anyio.create_task_group() as tasks,
    ):
        receiver = await receiving.connect(HOST, sending.port)
        sender = await sending.accept()
        if registered:
            await sending.register(job.source)
            await receiving.register(job.destination)

        reads, ended_reads = anyio.create_memory_object_stream[None](count)

        async def receive() -> None:
            with reads:
                async for offer in receiver:
                    await offer.read_into(job.filled(), select=job.select)
                    reads.send_nowait(None)

        async def move() -> None:
            for _ in range(count):
                await sender.send(b"", job.lent())
            for _ in range(count):
                await ended_reads.receive()

        def check() -> bool:
            lent, filled = job.sample()
            same = np.array_equal(lent[::61], filled[::61])
            job.destination[-1][:] = 1
            return same

        tasks.start_soon(receive)
        with ended_reads:
            yield move, check
        await sender.aclose()


@asynccontextmanager
async def tcp() -> AsyncIterator[Work]:
    async with tcp_pairs(1) as pairs:
        # It checks its own bytes.
        yield partial(bulk, pairs, SIZE, 8 * MIB, MIB, False), lambda: True


@asynccontextmanager
async def tcp_round_trip() -> AsyncIterator[Work]:
    async with tcp_pairs(1) as pairs:
        yield partial(round_trips, pairs, SHORT_TRANSFERS), lambda: True


@asynccontextmanager
async def read_batch() -> AsyncIterator[Work]:
    source, destination = noise(PAGES * PAGE), np.ones(PAGES * PAGE, "u1")
    there, here = (CHANCE.permutation(PAGES) for _ in range(2))
    offsets, remote_offsets = here * PAGE, there * PAGE
    async with connection_pair("verbs", host=HOST, spin=0) as (near, far):
        remote = (await far.register(source, Access.REMOTE_READ)).remote
        region = await near.register(destination)
        yield (
            lambda: near.execute(near.read_batch(region, offsets, remote, remote_offsets, PAGE)),
            lambda: np.array_equal(
                source.reshape(-1, PAGE)[there], destination.reshape(-1, PAGE)[here]
            ),
        )


def sides(case: str) -> tuple[AbstractAsyncContextManager[Work], AbstractAsyncContextManager[Work]]:
    """Return the transfer that a case measures, and what it is set beside."""
    # The cost depends on which pages are adjacent, so no case may change what another draws.
    shuffled = np.random.default_rng(1).permutation
    if case == "paged":
        there, here = (shuffled(LAYER_PAGES)[: PAGES // LAYERS] for _ in range(2))
        return transfers(paged(LAYERS, LAYER_PAGES, there, here)), read_batch()
    if case == "short":
        return transfers(whole(PAGE), count=SHORT_TRANSFERS), tcp_round_trip()
    if case in ("columns", "columns-adjacent"):
        here = np.arange(PAGES)
        # Pages that are adjacent at both ends are joined into a few long READs.
        there = shuffled(PAGES) if case == "columns" else here
        return transfers(column_half()), transfers(paged(1, PAGES, there, here))
    return transfers(whole(), registered=case == "registered"), tcp()


async def measure(backend: str, case: str, rounds: int) -> None:
    costs = defaultdict(list)
    our_side, their_side = sides(case)
    async with our_side as ours, their_side as theirs:
        gc.freeze()
        for _ in range(1 + rounds):
            for library, (work, check) in ("anyrdma", ours), ("peer", theirs):
                start = time.process_time_ns()
                await work()
                costs[library].append(time.process_time_ns() - start)
                if not check():
                    raise RuntimeError(f"{library} moved the wrong bytes")
    for library, (_, *rest) in costs.items():
        # The first round connects, and grows buffers.
        report(library, backend, case, statistics.median(rest))


if __name__ == "__main__":
    run_cases(__doc__, TRANSFER_CASES, measure)
