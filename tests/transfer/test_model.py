"""Seeded walks in which several peers' sends, reads, closes, stalls and cancellations interleave.

One agent, the hub, has a link to each of several others, and arrays go both ways. All the links
share the hub's slabs, and each source buffer is refilled the moment that its send ends. Every loan
has bytes of its own, so any that stray are seen. The model notes what has befallen each loan, and
works out from that alone how its two calls may end.
"""

import random
from collections import Counter
from contextlib import AsyncExitStack

import anyio
import numpy
import pytest
from anyio.lowlevel import checkpoint
from stalling import Stall, allow_stalls
from transfer_helpers import KIB, Call, shrink_rings

from anyrdma import transfer
from anyrdma.transfer import DeclinedError, Pages, WithdrawnError

pytestmark = pytest.mark.anyio

ROOM, PAGE = 192 * KIB, 4 * KIB
#: What a destination holds before its read, and a source between its loans. No loan has either.
BLANK, SCRIBBLE = 0, 255
LOST = {anyio.BrokenResourceError, anyio.ClosedResourceError}
#: The ways to lay a loan out in a buffer: for the call, and as the bytes that move.
SHAPES = {
    "short": (lambda memory: memory[:60_000], slice(60_000)),
    "long": (lambda memory: memory, slice(None)),
    "mixed": (lambda memory: numpy.split(memory, [100, 30_000]), slice(None)),
    "pages": (lambda memory: Pages(memory, range(9, -1, -1), PAGE), slice(10 * PAGE)),
    "inline": (lambda memory: numpy.split(memory[:9000], [100]), slice(9000)),
}


class End:
    """One end of a link."""

    def __init__(self, sources):
        #: The agent's buffers that no loan is using.
        self.sources = sources
        self.stall = Stall()
        self.is_closed = False
        self.latest = -1


class Loan:
    def __init__(self, number, sender, shape, seed):
        self.number, self.sender, self.reader, self.shape = number, sender, sender.other, shape
        self.arrays, self.used = SHAPES[shape]
        self.bytes = numpy.random.default_rng([seed, number]).integers(1, 255, ROOM, "u1")
        self.sending, self.reading, self.offer = Call(), None, None
        self.destination = numpy.full(ROOM, BLANK, "u1")
        #: What the destination held when the read ended.
        self.result = None
        self.is_refused = False

    async def send(self, source):
        source[:] = self.bytes
        try:
            await self.sender.peer.send(str(self.number).encode(), self.arrays(source))
        finally:
            source[:] = SCRIBBLE
            self.sender.sources.append(source)

    async def read(self, offer):
        try:
            with self.reader.stall.applied():
                await offer.read_into(self.arrays(self.destination))
        finally:
            self.result = self.destination.copy()

    def check(self, carrier):
        """Compare how the calls ended with what the model allows, and return the former."""
        sent, read = outcome(self.sending), self.reading and outcome(self.reading)
        is_withdrawn = self.sending.scope.cancel_called
        is_given_up = self.reading is not None and self.reading.scope.cancel_called
        may_send = {"done"} if self.reading else set()
        may_read = {"done"} if self.reading else {None}
        if is_withdrawn:
            may_send |= {"cancelled"}
            may_read |= {WithdrawnError}
        if is_given_up:
            may_read |= {"cancelled"}
        if is_given_up or self.is_refused:
            may_send |= {DeclinedError}
        if self.sender.is_closed or self.reader.is_closed:
            may_send |= {*LOST, DeclinedError}
            may_read |= {*LOST, WithdrawnError}
        assert sent in may_send, (str(self), self.sending.error)
        assert read in may_read, (str(self), self.reading.error)
        if read == "done" and carrier == "rails":
            assert sent == "done", str(self)
        elif read == "done":
            # Bytes that the sender copied need no confirming, so the news of such a read can
            # cross a cancellation or a close.
            assert sent in may_send - {DeclinedError}, str(self)
        if self.reading:
            lent = numpy.full(ROOM, BLANK, "u1")
            lent[self.used] = self.bytes[self.used]
            is_right = self.result == lent
            if "done" not in (sent, read):
                is_right |= self.result == BLANK
            assert is_right.all(), f"{self} has bytes that are not its own"
            assert (self.destination == self.result).all(), f"{self} was written after its read"
        return sent, read

    def __str__(self):
        return f"loan {self.number} ({self.shape})"


def outcome(call):
    if call.error is not None:
        return type(call.error)
    return "cancelled" if call.scope.cancelled_caught else "done"


class Walk:
    def __init__(self, seed, host, tasks, carrier):
        self.seed, self.host, self.tasks = seed, host, tasks
        self.shapes = [name for name in SHAPES if name != "inline" or carrier == "shortcuts"]
        self.dice = random.Random(seed)
        self.agents, self.ends, self.closed, self.loans = [], [], [], []

    async def add_agent(self, agent):
        sources = [numpy.full(ROOM, SCRIBBLE, "u1") for _ in range(4 if self.agents else 8)]
        await agent.register(sources[::2])
        self.agents.append((agent, sources))
        if len(self.agents) > 1:
            await self.link(self.agents[-1])

    async def link(self, spoke):
        (hub, hub_sources), (agent, sources) = self.agents[0], spoke
        near, far = End(hub_sources), End(sources)
        near.other, far.other = far, near
        near.spoke = far.spoke = spoke
        with far.stall.applied():
            far.peer = await agent.connect(self.host, hub.port)
        with near.stall.applied():
            near.peer = await hub.accept()
        for end in near, far:
            self.ends.append(end)
            self.tasks.start_soon(self.receive_all, end)

    async def receive_all(self, end):
        try:
            async for offer in end.peer:
                loan = self.loans[int(offer.header)]
                assert loan.reader is end
                assert loan.number > end.latest
                end.latest, loan.offer = loan.number, offer
                del offer
        except anyio.BrokenResourceError:
            assert end.is_closed or end.other.is_closed

    def pick(self, items, wanted):
        return self.dice.choice([each for each in items if wanted(each)] or [None])

    # Each of these is a step.

    async def send(self):
        if end := self.pick(self.ends, lambda end: end.sources):
            loan = Loan(len(self.loans), end, self.dice.choice(self.shapes), self.seed)
            self.loans.append(loan)
            source = end.sources.pop(self.dice.randrange(len(end.sources)))
            self.tasks.start_soon(loan.sending.run, loan.send, source)
            # Trio starts tasks in any order, and offers have to be sent in that of their numbers.
            for _ in range(3):
                await checkpoint()

    async def read(self):
        if loan := self.pick(self.loans, lambda loan: loan.offer):
            loan.reading, offer, loan.offer = Call(), loan.offer, None
            self.tasks.start_soon(loan.reading.run, loan.read, offer)

    async def refuse(self):
        if loan := self.pick(self.loans, lambda loan: loan.offer):
            loan.is_refused, offer, loan.offer = True, loan.offer, None
            if self.dice.random() < 0.5:
                await offer.decline()

    async def cancel_a_send(self):
        under_way = [loan for loan in self.loans if not loan.sending.ended.is_set()]
        # The loans that are being read have the most to go wrong.
        if loan := self.pick(under_way, lambda loan: loan.reading) or self.pick(under_way, bool):
            loan.sending.scope.cancel()
            if self.dice.random() < 0.5:
                await loan.sending.ended.wait()

    async def cancel_a_read(self):
        if loan := self.pick(self.loans, lambda loan: loan.reading and loan.result is None):
            loan.reading.scope.cancel()

    async def stall(self):
        stall = self.dice.choice(self.ends).stall
        self.dice.choice([stall.reads, stall.reads, stall.hearing]).shut()

    async def resume(self):
        gates = [gate for end in self.ends for gate in (end.stall.hearing, end.stall.reads)]
        if gate := self.pick(gates, lambda gate: gate.is_shut):
            gate.open()

    async def close(self):
        end = self.dice.choice(self.ends)
        end.is_closed = True
        close = self.dice.choice([transfer.Peer.aclose, anyio.aclose_forcefully])
        self.tasks.start_soon(close, end.peer)
        for each in end, end.other:
            self.ends.remove(each)
            self.closed.append(each)
        await self.link(end.spoke)

    async def run(self, steps):
        weights = {
            self.send: 25, self.read: 25, self.refuse: 3, self.cancel_a_send: 8,
            self.cancel_a_read: 3, self.stall: 8, self.resume: 10, self.close: 1,
        }  # fmt: skip
        try:
            for step in self.dice.choices(list(weights), list(weights.values()), k=steps):
                await step()
                for _ in range(self.dice.choice([0, 1, 5, 20])):
                    await checkpoint()
        finally:
            for end in self.ends + self.closed:
                end.stall.end()
        # Left alone, every call must now end.
        while any(loan.offer or not loan.sending.ended.is_set() for loan in self.loans):
            await self.read()
            await checkpoint()
        for loan in self.loans:
            if loan.reading:
                await loan.reading.ended.wait()


@pytest.mark.parametrize("seed", range(3))
async def test_each_peer_gets_only_its_own_bytes_whatever_befalls_it(
    target, monkeypatch, seed, carrier
):
    shrink_rings(monkeypatch, 64 * KIB)
    allow_stalls(monkeypatch)
    monkeypatch.setattr("anyrdma.transfer._rails.greeting._CANCEL_TIMEOUT", 0.02)
    async with AsyncExitStack() as stack:
        agents = [
            await stack.enter_async_context(
                transfer.open_agent(target.host, provider=target.provider, spin=0)
            )
            for _ in range(4)
        ]
        async with anyio.create_task_group() as tasks:
            walk = Walk(seed, target.host, tasks, carrier)
            for agent in agents:
                await walk.add_agent(agent)
            await walk.run(150 if target.slow else 400)
            tasks.cancel_scope.cancel()
    tally = Counter(loan.check(carrier) for loan in walk.loans)
    assert tally["done", "done"], tally
    assert tally["cancelled", WithdrawnError], tally
