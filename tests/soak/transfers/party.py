"""One end of a pair of peers, which sends and reads at once and judges every call."""

import gc
import itertools
import random
import statistics
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

import anyio

import anyrdma
from anyrdma import transfer

from .cancelling import cancel_part_way, some_time
from .meddling import delay_notices
from .plans import CANCELLATIONS, Fate, Plan, Side


class TransferError(Exception):
    """A wrong byte, a late byte, a wrong outcome, a hang or a leak."""


class Settings(NamedTuple):
    seed: int
    host: str
    provider: str
    #: The rails of the first agent, and those of its peers.
    rails: tuple[str | None, str | None]
    backend: str
    #: The size of each buffer.
    room: int
    #: How many sends each end has under way.
    lanes: int
    #: In seconds. A call that takes longer has hung.
    patience: float
    #: Whether arrays go through shared memory, and not over the rails.
    shared_memory: bool

    def open_agent(
        self, end: int, secret: str = "soak"
    ) -> AbstractAsyncContextManager[transfer.Agent]:
        long = 2 * self.patience
        options = anyrdma.Options(
            ack_timeout=0.25,
            retries=4,
            keepalive=long,
            connect_timeout=long,
            shared_memory=self.shared_memory,
        )
        return transfer.open_agent(
            self.host,
            secret=f"{secret} {self.seed}",
            rails=self.rails[end],
            provider=self.provider,
            options=options,
            spin=0,
        )


class Party:
    def __init__(self, name: str, settings: Settings, tally: Counter[str]) -> None:
        self.name = name
        self.settings = settings
        self.tally = tally
        self.dice = random.Random(f"{settings.seed}/{name}")
        self.noise = memoryview(random.Random(settings.seed).randbytes(2 * settings.room))
        #: What a destination holds between reads, and what a source holds between sends.
        self.blank, self.scribble = (memoryview(byte * settings.room) for byte in (b"\0", b"\xee"))
        self.numbers = itertools.count()
        self.durations = deque([0.02], maxlen=15)
        #: The calls under way that are going to be cancelled.
        self.doomed: set[Plan] = set()
        self.reads = 0
        self.is_stopping = False
        self.may_lose_peer = False

    async def run(self, agent: transfer.Agent, peer: transfer.Peer) -> None:
        """Send until told to stop, and read until the peer has stopped or is lost."""
        self.peer = peer
        if peer.statistics().shared_memory != self.settings.shared_memory:
            raise TransferError(f"{self.name}: the arrays would go another way than was asked for")
        delay_notices(peer, self.dice)
        await self._run(agent)
        # The agent is still open, so it is not its closing that has let go of the buffers.
        gc.collect()
        for buffer in itertools.chain(*self.sources, *self.destinations):
            try:
                buffer.clear()
            except BufferError:
                raise TransferError(f"{self.name}: a buffer is still held") from None

    async def _run(self, agent: transfer.Agent) -> None:
        room, lanes = self.settings.room, self.settings.lanes
        # Each lane has an unpinned buffer and a pinned one.
        self.sources = [(bytearray(room), bytearray(room)) for _ in range(lanes)]
        self.destinations = [(bytearray(room), bytearray(room)) for _ in range(lanes)]
        pins = [await agent.register(buffer) for _, buffer in self.sources + self.destinations]
        async with anyio.create_task_group() as readers:
            for buffers in self.destinations:
                readers.start_soon(self._keep_reading, buffers)
            async with anyio.create_task_group() as senders:
                for buffers in self.sources:
                    senders.start_soon(self._keep_sending, buffers)
            # An empty header tells one of the peer's readers to stop.
            for _ in range(0 if self.may_lose_peer else lanes):
                await self.peer.send(b"")
        # After a failure the agent unpins them, since a cancellation here would hide the cause.
        for pinned in pins:
            await pinned.aclose()

    async def _keep_sending(self, buffers: tuple[bytearray, bytearray]) -> None:
        while not self.is_stopping:
            await self.send(self.draw(), buffers)

    def draw(self) -> Plan:
        header = f"{self.settings.seed}/{self.name}/{next(self.numbers)}"
        return Plan(header.encode(), self.settings.room)

    async def send(self, plan: Plan, buffers: tuple[bytearray, bytearray]) -> None:
        memory, extents = buffers[plan.sender.pinned], plan.extents(plan.sender)
        view = memoryview(memory)
        for start, source, size in extents:
            view[start : start + size] = self.noise[source : source + size]

        async def send() -> None:
            try:
                await self.peer.send(plan.header, plan.arrays(plan.sender, memory))
            finally:
                view[:] = self.scribble

        outcome = await self._call("send", plan, plan.sender, send)
        if outcome == "succeeded" and plan.reader.fate is Fate.DECLINE:
            raise TransferError(f"{plan}: the send succeeded")
        if outcome == "DeclinedError" and plan.reader.fate is Fate.NONE:
            raise TransferError(f"{plan}: the send was declined")

    async def _keep_reading(self, buffers: tuple[bytearray, bytearray]) -> None:
        plan = None
        try:
            async for offer in self.peer:
                if not offer.header:
                    break
                self._check_blank(buffers, plan)
                async with offer:
                    plan = Plan(offer.header, self.settings.room)
                    if plan.reader.fate is not Fate.DECLINE:
                        await self._read(plan, offer, buffers[plan.reader.pinned])
                if self.dice.random() < 0.3:
                    # The next read could cover a late byte up, so some of them wait.
                    await some_time(self.dice, statistics.median(self.durations))
        except anyio.BrokenResourceError:
            if not self.may_lose_peer:
                raise
        self._check_blank(buffers, plan)

    async def _read(self, plan: Plan, offer: transfer.Offer, memory: bytearray) -> None:
        async def read() -> None:
            view = memoryview(memory)
            try:
                await offer.read_into(plan.arrays(plan.reader, memory))
                for start, source, size in extents:
                    if not memory.startswith(self.noise[source : source + size], start):
                        raise TransferError(f"{plan}: wrong bytes were read, at {start} or later")
                self.reads += 1
            finally:
                for start, _, size in extents:
                    view[start : start + size] = self.blank[:size]

        extents = plan.extents(plan.reader)
        outcome = await self._call("read", plan, plan.reader, read)
        if outcome == "WithdrawnError" and plan.sender.fate is Fate.NONE:
            raise TransferError(f"{plan}: the offer was withdrawn")

    def _check_blank(self, buffers: tuple[bytearray, bytearray], plan: Plan | None) -> None:
        if not all(buffer.startswith(self.blank) for buffer in buffers):
            raise TransferError(f"{plan}: bytes landed after the read, or outside its arrays")

    async def _call(
        self, verb: str, plan: Plan, side: Side, function: Callable[[], Awaitable[None]]
    ) -> str:
        """Let a call meet its fate, and return how it ended."""
        outcome = "was cancelled"

        async def call() -> None:
            nonlocal outcome
            started = anyio.current_time()
            try:
                await function()
            except (transfer.DeclinedError, transfer.WithdrawnError) as error:
                outcome = type(error).__name__
            except anyio.BrokenResourceError as error:
                if not self.may_lose_peer:
                    raise TransferError(f"{plan}: the {verb} failed") from error
                outcome, self.is_stopping = "lost its peer", True
            else:
                outcome = "succeeded"
                self.durations.append(anyio.current_time() - started)

        with anyio.move_on_after(self.settings.patience) as waiting:
            if side.fate in CANCELLATIONS:
                self.doomed.add(plan)
                await cancel_part_way(call, side.fate, self.dice, statistics.median(self.durations))
                self.doomed.remove(plan)
            else:
                await call()
        if waiting.cancel_called:
            raise TransferError(f"{plan}: the {verb} hung")
        self.tally[f"{verb} {outcome}"] += 1
        return outcome
