"""The end that drives the trials, and times them."""

import math
import random
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from time import perf_counter

import anyio

import anyrdma

from ..parameters import format_size
from . import requests
from .protocol import (
    MAX_CYCLES,
    MAX_SEED,
    VERSION,
    BenchError,
    Control,
    Trial,
    Workload,
    deadline,
    number,
)
from .results import Result
from .streams import StreamWorkload

#: Rounds are kept about this short, so that a timeout means a stall however long the trial is.
_ROUND_SECONDS = 1.0
#: A short round may fit in the buffers on the way, and so says little about a far longer one.
_GROWTH = 16


@dataclass(frozen=True)
class Client:
    fabric: anyrdma.Fabric
    control: Control
    host: str
    timeout: float

    async def greet(self) -> None:
        with deadline(self.timeout):
            await self.control.send(version=VERSION)
            await self.control.expect_version()

    async def measure(self, trial: Trial, seconds: float, count: int | None) -> Result:
        """Run ``trial`` for ``count`` messages, rounded up to whole cycles, or else ``seconds``."""
        async with AsyncExitStack() as stack:
            with deadline(self.timeout):
                workload = await self._connect(stack, trial)
            # The first round takes the page faults and the cold caches, and is not counted.
            cycles = 2
            elapsed = await self._round(workload, Result(trial), cycles)
            result = Result(trial)
            wanted = math.inf if count is None else -(-count // trial.depth)
            allowed = seconds if count is None else math.inf
            while result.cycles < wanted and result.seconds < allowed:
                span = min(allowed - result.seconds, _ROUND_SECONDS)
                fitting = int(cycles * span / elapsed) + 1
                cycles = int(min(fitting, cycles * _GROWTH, MAX_CYCLES, wanted - result.cycles))
                elapsed = await self._round(workload, result, cycles)
            await self.control.send(cycles=0)
        return result

    async def _round(self, workload: Workload, result: Result, cycles: int) -> float:
        control, trial = self.control, result.trial
        seed = random.randint(0, MAX_SEED)
        with deadline(self.timeout):
            await control.send(cycles=cycles, seed=seed)
            await workload.prepare(seed)
            await control.receive()
            start = perf_counter()
            if trial.mode == "latency":
                for _ in range(cycles):
                    before = perf_counter()
                    await workload.drive(1)
                    result.samples.append(perf_counter() - before)
            else:
                await workload.drive(cycles)
            elapsed = perf_counter() - start
            await control.send(done=True)
            intact_here = workload.intact()
            intact_there = (await control.receive()).get("intact") is True
        if not (intact_here and intact_there):
            raise BenchError(
                f"{trial.test} {trial.mode} at {format_size(trial.size)}: "
                f"the {'client' if intact_there else 'server'} got corrupt data"
            )
        result.cycles += cycles
        result.seconds += elapsed
        return elapsed

    async def _connect(self, stack: AsyncExitStack, trial: Trial) -> Workload:
        control, keep = self.control, stack.enter_async_context
        await control.send(**asdict(trial))
        port = number(await control.receive(), "port", 1, 65535)
        if trial.test == "tcp":
            socket = await keep(await anyio.connect_tcp(self.host, port))
            await control.receive()
            return StreamWorkload(socket, trial)
        if trial.test == "stream":
            stream = await keep(await self.fabric.connect(self.host, port))
            await control.receive()
            return StreamWorkload(stream, trial)
        outgoing = await self.fabric.prepare_connect(self.host, port, requests.options(trial))
        connection = await keep(await outgoing.connect())
        remote = _parse_remote((await control.receive()).get("remote"), trial)
        slots = await requests.register_slots(connection, trial, serving=False)
        return await requests.request_workload(connection, trial, slots, remote)


def _parse_remote(text: object, trial: Trial) -> anyrdma.RemoteMemoryRegion:
    try:
        remote = anyrdma.RemoteMemoryRegion.from_bytes(bytes.fromhex(str(text)))
        return remote.sub_region(0, trial.cycle_bytes)
    except ValueError as error:
        raise BenchError(f"the server's memory is unusable: {error}") from error
