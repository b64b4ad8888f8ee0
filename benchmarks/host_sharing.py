"""What transfers on one host cost besides their bytes: CPU for each, the GIL, and buffers."""

import re
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from statistics import median

import anyio
import numpy
from host_trial import HOST, Figures, TwoProcesses, report
from host_workloads import MIB, PAGE

from anyrdma import transfer
from anyrdma.testing import stream_pair

SHORT_TRANSFERS = 2000


@dataclass(frozen=True)
class ShortTransfers:
    """Both ends are on one event loop and never poll, so all of the CPU time is work."""

    #: Instead, send the bytes on a stream and have one byte sent back, as any transfer must.
    on_stream: bool = False

    def run(self, backend: str) -> Figures:
        seconds = anyio.run(self._stream if self.on_stream else self._transfer, backend=backend)
        return (seconds / SHORT_TRANSFERS * 1e6,)

    async def _transfer(self) -> float:
        source, destination = numpy.ones(PAGE, "u1"), numpy.zeros(PAGE, "u1")

        async def read_all(peer: transfer.Peer) -> None:
            for _ in range(SHORT_TRANSFERS):
                await (await peer.receive()).read_into(destination)

        async with (
            transfer.open_agent(HOST, provider="soft", spin=0) as sending,
            transfer.open_agent(HOST, provider="soft", spin=0) as receiving,
            anyio.create_task_group() as tasks,
        ):
            peer = await sending.connect(HOST, receiving.port)
            tasks.start_soon(read_all, await receiving.accept())
            start = time.process_time()
            for _ in range(SHORT_TRANSFERS):
                await peer.send(b"", source)
            return time.process_time() - start

    async def _stream(self) -> float:
        async def answer_all() -> None:
            for _ in range(SHORT_TRANSFERS):
                await far.send((await far.receive())[:1])

        async with stream_pair("soft", spin=0) as (near, far), anyio.create_task_group() as tasks:
            tasks.start_soon(answer_all)
            start = time.process_time()
            for _ in range(SHORT_TRANSFERS):
                await near.send(bytes(PAGE))
                await near.receive()
            return time.process_time() - start


@dataclass(frozen=True)
class BlockingRead(TwoProcesses):
    #: Whether the reader's main thread runs Python meanwhile, and so wants the GIL.
    is_busy: bool

    async def _serve(self, pipe: Pipe) -> None:
        source = numpy.ones(64 * MIB, "u1")
        async with transfer.open_agent(HOST, provider="soft") as agent:
            pipe.send(agent.port)
            peer = await agent.accept()
            while True:
                await peer.send(b"", source)

    async def _drive(self, pipe: Pipe, port: int) -> None:
        destination, times = numpy.zeros(64 * MIB, "u1"), []
        with transfer.open_blocking_agent(HOST, provider="soft") as agent:
            peer = agent.connect(HOST, port)
            for _ in range(7):
                offer = peer.receive()
                start = time.perf_counter()
                read = offer.start_read_into(destination)
                while self.is_busy and not read.done():
                    sum(range(100))
                read.result()
                times.append(time.perf_counter() - start)
            report(pipe, (median(times) * 1e3,))


def _shared_kibibytes() -> int:
    """Return the resident size of this process's rings, in which a page counts once."""
    pattern = r"memfd:anyrdma.*\n(?:.*\n)*?Pss:\s+(\d+)"
    return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


@dataclass(frozen=True)
class SharedBuffers:
    """Each peer moves 16 MiB both ways. That is measured for the first, and for all once quiet."""

    peers: int

    def run(self, backend: str) -> Figures:
        return anyio.run(self._measure, backend=backend)

    async def _measure(self) -> Figures:
        source, destination = numpy.ones(16 * MIB, "u1"), numpy.zeros(16 * MIB, "u1")
        busy = 0
        async with AsyncExitStack() as stack:
            hub, spokes = [
                await stack.enter_async_context(transfer.open_agent(HOST, provider="soft"))
                for _ in range(2)
            ]
            for _ in range(self.peers):
                ends = await spokes.connect(HOST, hub.port), await hub.accept()
                for sender, receiver in ends, ends[::-1]:
                    async with anyio.create_task_group() as tasks:
                        tasks.start_soon(sender.send, b"", source)
                        await (await receiver.receive()).read_into(destination)
                busy = busy or _shared_kibibytes()
            await anyio.sleep(5)
            return busy, _shared_kibibytes() / self.peers
