"""One process reads pages of another's registered array: by anyrdma.transfer, NIXL or Mooncake."""

import os
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing.connection import Connection as Pipe
from typing import Any, ClassVar

import numpy
from host_trial import HOST, Figures, TwoProcesses, report
from host_workloads import seconds_per_call

from anyrdma import Options, transfer

SOURCE, DESTINATION = 0, 1


@dataclass(frozen=True)
class Layout:
    """Which pages move: ``count`` of each end's ``pool``, chosen at random."""

    page_bytes: int
    count: int = 1
    pool: int = 1

    def array(self, end: int) -> numpy.ndarray:
        shape = self.pool, self.page_bytes
        return numpy.random.default_rng(end).integers(0, 256, shape, dtype="u1")

    def indices(self, end: int) -> numpy.ndarray:
        return numpy.random.default_rng(end).permutation(self.pool)[: self.count].astype("i4")

    def addresses(self, end: int, base: int) -> list[int]:
        return [base + page * self.page_bytes for page in self.indices(end).tolist()]

    async def measure(
        self, pipe: Pipe, destination: numpy.ndarray, step: Callable[[], Awaitable[None]]
    ) -> None:
        """Report the milliseconds that a step takes, if one more moves the right bytes."""
        # The first makes connections, and may outlast the whole warm-up.
        await step()
        seconds = await seconds_per_call(step)
        expected = self.array(DESTINATION)
        destination[:] = expected
        expected[self.indices(DESTINATION)] = self.array(SOURCE)[self.indices(SOURCE)]
        await step()
        if not numpy.array_equal(destination, expected):
            raise RuntimeError("the destination differs from the source")
        report(pipe, (seconds * 1e3,))


@dataclass(frozen=True)
class Anyrdma(TwoProcesses):
    layout: Layout
    shared_memory: bool = True

    def _pages(self, end: int, array: numpy.ndarray) -> object:
        if self.layout.pool == 1:
            return array
        return transfer.Pages(array, self.layout.indices(end), self.layout.page_bytes)

    async def _serve(self, pipe: Pipe) -> None:
        array = self.layout.array(SOURCE)
        pages = self._pages(SOURCE, array)
        async with transfer.open_agent(HOST, provider="soft") as agent:
            await agent.register(array)
            pipe.send(agent.port)
            peer = await agent.accept()
            while True:
                await peer.send(b"", pages)

    async def _drive(self, pipe: Pipe, port: int) -> None:
        array = self.layout.array(DESTINATION)
        pages = self._pages(DESTINATION, array)
        options = Options(shared_memory=self.shared_memory)
        async with transfer.open_agent(HOST, provider="soft", options=options) as agent:
            await agent.register(array)
            peer = await agent.connect(HOST, port)

            async def step() -> None:
                await (await peer.receive()).read_into(pages)

            await self.layout.measure(pipe, array, step)


class _Rival(TwoProcesses):
    module: ClassVar[str]

    def run(self, backend: str) -> Figures:
        if find_spec(self.module) is None:
            raise SystemExit(
                f"{self.module} is missing: "
                f"pip install --no-deps nixl-cu12 mooncake-transfer-engine-non-cuda"
            )
        return super().run(backend)


def _configure(**settings: str) -> None:
    """Replace whatever the environment would tell NIXL or Mooncake, before either is imported."""
    for name in list(os.environ):
        if name.startswith(("NIXL_", "UCX_", "MC_")):
            del os.environ[name]
    os.environ.update(settings)


@dataclass(frozen=True)
class Nixl(_Rival):
    module = "nixl_cu12"

    layout: Layout
    #: Otherwise UCX chooses, and on one host takes shared memory.
    tcp: bool = True
    #: Otherwise both ends poll, which may be quicker where cores are few.
    progress_thread: bool = True

    def _open(self, name: str, array: numpy.ndarray) -> Any:
        _configure(NIXL_LOG_LEVEL="ERROR", **({"UCX_TLS": "tcp"} if self.tcp else {}))
        from nixl_cu12 import nixl_agent, nixl_agent_config

        agent = nixl_agent(name, nixl_agent_config(self.progress_thread, backends=["UCX"]))
        agent.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")
        return agent

    async def _serve(self, pipe: Pipe) -> None:
        array = self.layout.array(SOURCE)
        agent = self._open("source", array)
        pipe.send((agent.get_agent_metadata(), array.ctypes.data))
        while not self.progress_thread:
            agent.get_new_notifs()
        signal.pause()

    async def _drive(self, pipe: Pipe, server: tuple[bytes, int]) -> None:
        layout, (metadata, base) = self.layout, server
        array = layout.array(DESTINATION)
        agent = self._open("destination", array)

        def prepare(name: str, end: int, base: int) -> Any:
            pages = [(address, layout.page_bytes, 0) for address in layout.addresses(end, base)]
            return agent.prep_xfer_dlist(name, pages, "DRAM")

        ours = prepare("", DESTINATION, array.ctypes.data)
        theirs = prepare(agent.add_remote_agent(metadata), SOURCE, base)
        every = numpy.arange(layout.count, dtype="i4")
        request = agent.make_prepped_xfer("READ", ours, every, theirs, every)

        async def step() -> None:
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                raise RuntimeError("NIXL's transfer failed")

        await layout.measure(pipe, array, step)


@dataclass(frozen=True)
class Mooncake(_Rival):
    module = "mooncake"

    layout: Layout

    def _open(self, array: numpy.ndarray) -> Any:
        _configure(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR")
        from mooncake.engine import TransferEngine

        engine = TransferEngine()
        # With P2PHANDSHAKE, it needs no metadata server.
        if engine.initialize(HOST, "P2PHANDSHAKE", "tcp", ""):
            raise RuntimeError("Mooncake did not start")
        if engine.register_memory(array.ctypes.data, array.nbytes):
            raise RuntimeError("Mooncake did not register the array")
        return engine

    async def _serve(self, pipe: Pipe) -> None:
        array = self.layout.array(SOURCE)
        engine = self._open(array)
        pipe.send((f"{HOST}:{engine.get_rpc_port()}", array.ctypes.data))
        signal.pause()

    async def _drive(self, pipe: Pipe, server: tuple[str, int]) -> None:
        layout, (name, base) = self.layout, server
        array = layout.array(DESTINATION)
        engine = self._open(array)
        ours = layout.addresses(DESTINATION, array.ctypes.data)
        theirs = layout.addresses(SOURCE, base)
        lengths = [layout.page_bytes] * layout.count

        async def step() -> None:
            if engine.batch_transfer_sync_read(name, ours, theirs, lengths):
                raise RuntimeError("Mooncake's transfer failed")

        await layout.measure(pipe, array, step)
