"""Two agents in one process, and ways to run both ends of a transfer."""

from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import anyio
import numpy

from anyrdma import transfer

KIB, MIB = 1 << 10, 1 << 20


class Ends(NamedTuple):
    """``sender`` is the peer through which ``sending_agent`` sends, and likewise ``receiver``."""

    sender: transfer.Peer
    receiver: transfer.Peer
    sending_agent: transfer.Agent
    receiving_agent: transfer.Agent

    async def move(self, source, destination=None, **keywords):
        """Send ``source`` and read it: into ``destination``, or else into new arrays."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.sender.send, b"", source)
            offer = await self.receiver.receive()
            if destination is None:
                return await offer.read(**keywords)
            await offer.read_into(destination, **keywords)
        return destination

    @asynccontextmanager
    async def offered(self, source, header=b""):
        """Yield the offer of ``source``, and its ``Call``, which the block has to end."""
        async with started(self.sender.send, header, source) as sending:
            yield await self.receiver.receive(), sending


@asynccontextmanager
async def open_ends(target, **keywords):
    """The receiver is the one that connects."""
    keywords = {"provider": target.provider, "spin": 0, **keywords}
    async with (
        transfer.open_agent(target.host, **keywords) as sending,
        transfer.open_agent(target.host, **keywords) as receiving,
    ):
        receiver = await receiving.connect(target.host, sending.port)
        yield Ends(await sending.accept(), receiver, sending, receiving)


class Call:
    """A call in a task of its own."""

    def __init__(self):
        self.scope = anyio.CancelScope()
        self.ended = anyio.Event()
        self.error = None

    async def run(self, function, *arguments):
        try:
            with self.scope:
                await function(*arguments)
        except Exception as error:
            self.error = error
        self.ended.set()

    async def outcome(self):
        """Wait for the call to end, and return what it raised, if anything."""
        await self.ended.wait()
        return self.error

    async def cancel(self):
        self.scope.cancel()
        assert await self.outcome() is None
        assert self.scope.cancelled_caught


@asynccontextmanager
async def started(function, *arguments):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon((call := Call()).run, function, *arguments)
        yield call


def shrink_rings(monkeypatch, size):
    """Have short arrays take several chunks of shared memory, and wait for room there."""
    monkeypatch.setattr("anyrdma.transfer._rails.sharing.RING_SIZE", size)
    monkeypatch.setattr("anyrdma.transfer._rails.sharing.LONGEST_CHUNK", size // 2)
    monkeypatch.setattr("anyrdma.transfer._loans.lending._SHORTEST_CHUNK", size // 8)


def shared_memory_of(process="self"):
    """Return the names of the shared memory that it has, by address or by descriptor's path."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    names = {fields[0]: fields[-1] for fields in (line.split(maxsplit=5) for line in lines)}
    for path in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):
            names[str(path)] = str(path.readlink())
    shared = {
        place: name for place, name in names.items() if name.startswith(("/memfd:", "/dev/shm/"))
    }
    return {place: name for place, name in shared.items() if "anyrdma" in name}


def noise(size, seed=0):
    """Return ``size`` random bytes as an array."""
    return numpy.frombuffer(bytearray(numpy.random.default_rng(seed).bytes(size)), "u1")
