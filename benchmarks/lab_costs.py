"""In a guest with --icount: count what a stream costs the process, beside anyio's TCP stream.

Both ends of each stream are on one event loop, and both kinds cross the same cable. Prints one
JSON object for each library, back end and case.
"""

import argparse
import gc
import random
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio
from anyio.abc import ByteStream, SocketAttribute
from lab_work import BACKENDS, HOST, STREAM_CASES, report, require_lab

import anyrdma

KIB, MIB = 1 << 10, 1 << 20
BUSY_STREAMS = 16
DATA = random.Random(1).randbytes(8 * MIB)
BUFFER = bytearray(DATA[:MIB])

Pair = tuple[ByteStream, ByteStream]


@asynccontextmanager
async def rdma_pairs(count: int, spin: float | None) -> AsyncIterator[list[Pair]]:
    async with anyrdma.open_fabric("verbs", spin) as fabric:
        listener = await fabric.listen(HOST, 0)
        port = listener.extra(SocketAttribute.local_port)
        yield [(await fabric.connect(HOST, port), await listener.accept()) for _ in range(count)]


@asynccontextmanager
async def tcp_pairs(count: int) -> AsyncIterator[list[Pair]]:
    async with AsyncExitStack() as stack:
        own = stack.enter_async_context
        (listener,) = (await own(await anyio.create_tcp_listener(local_host=HOST))).listeners
        port = listener.extra(SocketAttribute.local_port)
        yield [
            (await own(await anyio.connect_tcp(HOST, port)), await own(await listener.accept()))
            for _ in range(count)
        ]


async def bulk(pairs: list[Pair], total: int, send_size: int, read_size: int, into: bool) -> float:
    """Move ``total`` bytes, and return how many MiB that is."""
    ((sender, receiver),) = pairs
    piece = DATA[:send_size]

    async def send() -> None:
        for _ in range(total // send_size):
            await sender.send(piece)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send)
        left = total
        # anyio's TCP stream has no receive_into, so it is read as in the case without it.
        if into and isinstance(receiver, anyrdma.RdmaStream):
            buffer = memoryview(BUFFER)[:read_size]
            while left:
                left -= (count := await receiver.receive_into(buffer))
            last = buffer[:count]
        else:
            while left:
                left -= len(last := await receiver.receive(read_size))
    if bytes(last[-KIB:]) != piece[-min(len(last), KIB) :]:
        raise RuntimeError("the stream ended with the wrong bytes")
    return total / MIB


async def round_trips(pairs: list[Pair], trips: int) -> float:
    """Echo 64 bytes ``trips`` times on each stream, and return how many round trips that is."""
    message = DATA[:64]

    async def echo(stream: ByteStream) -> None:
        for _ in range(trips):
            await stream.send(await stream.receive())

    async def ping(stream: ByteStream) -> None:
        for _ in range(trips):
            await stream.send(message)
            if await stream.receive() != message:
                raise RuntimeError("the echo differs from what was sent")

    async with anyio.create_task_group() as tasks:
        for near, far in pairs:
            tasks.start_soon(echo, far)
            tasks.start_soon(ping, near)
    return trips * len(pairs)


#: The number of streams for each case, and its work.
WORK: dict[str, tuple[int, Callable[[list[Pair]], Awaitable[float]]]] = {
    "bulk": (1, partial(bulk, total=32 * MIB, send_size=8 * MIB, read_size=MIB, into=False)),
    "into": (1, partial(bulk, total=32 * MIB, send_size=8 * MIB, read_size=MIB, into=True)),
    "64k": (1, partial(bulk, total=16 * MIB, send_size=64 * KIB, read_size=64 * KIB, into=False)),
    "default": (1, partial(round_trips, trips=200)),
    "trip": (1, partial(round_trips, trips=200)),
    "busy": (BUSY_STREAMS, partial(round_trips, trips=25)),
}


async def measure(backend: str, case: str, rounds: int) -> None:
    count, work = WORK[case]
    costs = defaultdict(list)
    async with rdma_pairs(count, STREAM_CASES[case].spin) as ours, tcp_pairs(count) as theirs:
        # Each pays for collecting its own garbage, but not for scanning the imports.
        gc.freeze()
        for _ in range(1 + rounds):
            for library, pairs in ("anyrdma", ours), ("TCP", theirs):
                start = time.process_time_ns()
                units = await work(pairs)
                costs[library].append((time.process_time_ns() - start) / units)
    for library, (first, *rest) in costs.items():
        # Both kinds of stream grow their buffers in the first round.
        report(library, backend, f"{case}, first", first)
        report(library, backend, case, statistics.median(rest))


def run_cases(
    description: str, cases: Collection[str], measure: Callable[[str, str, int], Awaitable[None]]
) -> None:
    """Measure the cases that the command line names, on each event loop."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    require_lab()
    for backend in BACKENDS:
        for case in args.cases:
            anyio.run(measure, backend, case, args.rounds, backend=backend)


if __name__ == "__main__":
    run_cases(__doc__, STREAM_CASES, measure)
