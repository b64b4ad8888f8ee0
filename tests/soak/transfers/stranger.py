"""Peers in processes of their own, to be frozen and killed.

Starting Python takes many seconds in the lab, so one process starts, and forks for each peer.
"""

import json
import os
import signal
import sys
import traceback
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from anyrdma.testing import stream_pair

from .party import Party, Settings, TransferError


class Launcher:
    def __init__(self, process: Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._orders = process.stdin
        self._answers = BufferedByteReceiveStream(process.stdout)

    async def _ask(self, order: object) -> int:
        await self._orders.send(json.dumps(order).encode() + b"\n")
        return int(await self._answers.receive_until(b"\n", 100))

    async def start(self, name: str, port: int) -> int:
        """Have a peer connect to ``port``. Its process id is not reused until ``reap``."""
        return await self._ask([name, port])

    async def reap(self) -> None:
        if (status := await self._ask(None)) != -signal.SIGKILL:
            raise TransferError(f"the other process ended by itself, with status {status}")


@asynccontextmanager
async def open_launcher(settings: Settings) -> AsyncIterator[Launcher]:
    here = str(Path(__file__).parents[1])
    program = f"import sys; sys.path.insert(0, {here!r}); from {__name__} import main; main()"
    command = [sys.executable, "-c", program, json.dumps(settings)]
    process = await anyio.open_process(command, stderr=None)
    assert process.stdin is not None
    try:
        yield Launcher(process)
    finally:
        # The end of its input has it kill the peer, if there is one.
        with anyio.CancelScope(shield=True):
            await process.stdin.aclose()
            await process.wait()
            await process.aclose()


async def _be_a_peer(settings: Settings, name: str, port: int) -> None:
    async with settings.open_agent(1) as agent:
        party = Party(name, settings, Counter())
        await party.run(agent, await agent.connect(settings.host, port))


async def _warm_up() -> None:
    """Load what can be loaded once. Devices stay shut, since a fork cannot share them."""
    async with stream_pair("soft"):
        pass


def main() -> None:
    settings = Settings(*json.loads(sys.argv[1]))
    anyio.run(_warm_up, backend=settings.backend)
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            try:
                anyio.run(_be_a_peer, settings, *json.loads(line), backend=settings.backend)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        try:
            print(pid, flush=True)
            is_wanted = sys.stdin.readline()
        finally:
            os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if is_wanted:
            print(status, flush=True)
