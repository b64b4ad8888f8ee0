"""The workload for transfers: the server sends from registered memory, and the client reads."""

from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from anyrdma import transfer

from ..._util.scopes import open_task_group
from .protocol import BenchError, Trial, Workload, pattern


async def transfer_workload(
    agent: transfer.Agent, peer: transfer.Peer, trial: Trial, *, serving: bool
) -> Workload:
    memory = bytearray(trial.cycle_bytes)
    # The memory stays registered until the agent is closed.
    await agent.register(memory)
    return TransferWorkload(peer, trial, memory, is_source=serving)


class TransferWorkload(Workload):
    """Each of ``depth`` slots has one transfer at a time, whose header is the slot's number."""

    def __init__(
        self, peer: transfer.Peer, trial: Trial, memory: bytearray, *, is_source: bool
    ) -> None:
        self._peer = peer
        self._size = trial.size
        self._memory = memory
        self._is_source = is_source
        view, size = memoryview(memory), trial.size
        self._slots = {b"%d" % n: view[n * size : (n + 1) * size] for n in range(trial.depth)}

    async def prepare(self, seed: int) -> None:
        self._expected = pattern(seed, len(self._memory))
        self._memory[:] = self._expected if self._is_source else bytes(len(self._memory))

    async def drive(self, cycles: int) -> None:
        await self._for_each_slot(self._read, cycles)

    async def answer(self, cycles: int) -> None:
        await self._for_each_slot(self._send, cycles)

    async def _for_each_slot(
        self, function: Callable[[bytes, int], Coroutine[Any, Any, None]], cycles: int
    ) -> None:
        if len(self._slots) == 1:
            await function(b"0", cycles)
            return
        try:
            async with open_task_group() as tasks:
                for header in self._slots:
                    tasks.start_soon(function, header, cycles)
        except ExceptionGroup as errors:
            # When the peer is lost, every slot fails in the same way.
            raise errors.exceptions[0] from None

    async def _send(self, header: bytes, cycles: int) -> None:
        for _ in range(cycles):
            await self._peer.send(header, self._slots[header])

    async def _read(self, _: bytes, cycles: int) -> None:
        for _cycle in range(cycles):
            offer = await self._peer.receive()
            if offer.header not in self._slots:
                raise BenchError("the peer sent a transfer that is no part of the trial")
            await offer.read_into(self._slots[offer.header])

    def intact(self) -> bool:
        return self._memory == self._expected

    def details(self) -> dict[str, Any]:
        statistics = self._peer.statistics()
        rails: Counter[str] = Counter()
        for rail in statistics.rails:
            rails[rail.device] += rail.bytes_read
        shared = statistics.bytes_read_shared
        inline = statistics.bytes_read - rails.total() - shared
        return {"rails": dict(+rails), "shared_memory": shared, "inline": inline}
