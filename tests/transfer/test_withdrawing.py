"""A loan that ends early shows its reader nothing else, and costs other transfers nothing."""

import asyncio
import logging
import time
from contextlib import asynccontextmanager

import anyio
import numpy
import pytest
from anyio.lowlevel import checkpoint
from rail_helpers import Traffic, open_railed
from stalling import Stall, allow_stalls
from transfer_helpers import KIB, MIB, Ends, noise, started

from anyrdma import Access, WorkError
from anyrdma.testing import connection_pair
from anyrdma.transfer import WithdrawnError

pytestmark = pytest.mark.anyio

#: The size of the source, and whether it is registered.
SOURCES = {
    "copied": (60_000, False),
    "pinned for the call": (200 * KIB, False),
    "short and registered": (60_000, True),
    "long and registered": (200 * KIB, True),
}


@pytest.fixture(autouse=True)
def stalls(monkeypatch, caplog):
    allow_stalls(monkeypatch)
    caplog.set_level(logging.INFO, "anyrdma")


@asynccontextmanager
async def slow_peer_of(ends, host):
    """Connect the two agents again, and yield that pair of ends, with its reader's stall."""
    with Stall().applied() as stall:
        receiver = await ends.receiving_agent.connect(host, ends.sending_agent.port)
    slow = Ends(await ends.sending_agent.accept(), receiver, *ends[2:])
    await slow.move(b"connect")
    yield slow, stall


@asynccontextmanager
async def late_read(offer, destination, stall):
    """Yield a read whose READ arrives after the block, and only then hears what has happened."""

    async def read():
        with stall.applied():
            await offer.read_into(destination)

    stall.reads.shut()
    async with started(read) as reading:
        try:
            await stall.reads.until_holding(1)
            stall.hearing.shut()
            yield reading
            stall.reads.open()
            await stall.reads.until_holding(0)
        finally:
            stall.end()


async def check_a_late_read(ends, host, size, registered, end_send):
    source, destination = numpy.full(size, 1, "u1"), numpy.zeros(size, "u1")
    if registered:
        await ends.sending_agent.register(source)
    async with slow_peer_of(ends, host) as (slow, stall), slow.offered(source) as (offer, sending):
        async with late_read(offer, destination, stall) as reading:
            await end_send(slow, sending)
            source[:] = 2
            assert (await ends.move(source) == 2).all()
        assert isinstance(reading.error, WithdrawnError)
    assert destination.max() < 2
    return slow


async def cancel(slow, sending):
    await sending.cancel()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.carrier("rails")
async def test_a_late_read_gets_nothing_that_was_meant_for_another(
    agents, target, source, caplog, monkeypatch
):
    monkeypatch.setattr("anyrdma.transfer._rails.greeting._CANCEL_TIMEOUT", 0.05)
    async with agents() as ends:
        slow = await check_a_late_read(ends, target.host, *SOURCES[source], cancel)
        assert bytes(await slow.move(b"again")) == b"again"
        assert "key" not in caplog.text


@pytest.mark.carrier("rails")
async def test_nor_does_one_on_a_rail_that_was_made_out_of_band(strict):
    async with open_railed("strict0", "strict0") as ends:
        slow = await check_a_late_read(ends, "127.0.0.1", 60_000, True, cancel)
        assert bytes(await slow.move(b"again")) == b"again"


@pytest.mark.parametrize("source", ["copied", "long and registered"])
@pytest.mark.carrier("rails")
async def test_nor_does_one_whose_sender_closes_the_peer(agents, target, source):
    async with agents() as ends, anyio.create_task_group() as tasks:

        async def close(slow, sending):
            tasks.start_soon(slow.sender.aclose)
            assert isinstance(await sending.outcome(), anyio.ClosedResourceError)

        await check_a_late_read(ends, target.host, *SOURCES[source], close)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("source", ["copied", "long and registered"])
@pytest.mark.carrier("rails")
async def test_nor_does_one_whose_sender_will_not_wait(agents, target, source, anyio_backend):
    size, registered = SOURCES[source]
    lent, destination = numpy.full(size, 1, "u1"), numpy.zeros(size, "u1")
    async with agents() as ends, slow_peer_of(ends, target.host) as (slow, stall):
        if registered:
            await ends.sending_agent.register(lent)
        task = asyncio.create_task(slow.sender.send(b"", lent))
        async with late_read(await slow.receiver.receive(), destination, stall) as reading:
            while task.cancel():
                await checkpoint()
            lent[:] = 2
            assert (await ends.move(lent) == 2).all()
    assert isinstance(reading.error, WithdrawnError)
    assert destination.max() < 2


@pytest.mark.carrier("rails")
async def test_a_reader_that_connects_after_a_withdrawal_gets_nothing(agents, target):
    source, destination = numpy.full(MIB, 1, "u1"), numpy.zeros(MIB, "u1")
    async with agents() as ends:
        await ends.sending_agent.register(source)
        with Stall().applied() as stall:
            receiver = await ends.receiving_agent.connect(target.host, ends.sending_agent.port)
            slow = Ends(await ends.sending_agent.accept(), receiver, *ends[2:])
            # What is held here is the empty READ that ends the making of a rail.
            async with (
                slow.offered(source) as (offer, sending),
                late_read(offer, destination, stall) as reading,
            ):
                await sending.cancel()
                source[:] = 2
    assert isinstance(reading.error, WithdrawnError)
    assert destination.max() < 2


async def test_a_connection_s_failed_read_shows_nothing_of_an_earlier_one(target):
    async with connection_pair(target.provider, host=target.host) as (near, far):
        region = await far.register(bytearray(b"\1" * 1000), Access.REMOTE_READ)
        remote, destination = region.remote, bytearray(1000)
        await near.read_into(bytearray(1000), remote)
        await region.aclose()
        with pytest.raises(WorkError):
            await near.read_into(destination, remote)
    assert not any(destination)


@pytest.mark.parametrize("received", [False, True])
@pytest.mark.carrier("rails")
async def test_a_healthy_peer_lets_a_send_go_at_once(agents, monkeypatch, received):
    traffic, source = Traffic(monkeypatch), noise(KIB)
    async with agents() as ends:
        await ends.sending_agent.register(source)
        await ends.move(source)
        async with started(ends.sender.send, b"", source) as sending:
            offer = await (ends.receiver.receive() if received else anyio.wait_all_tasks_blocked())
            await sending.cancel()
        await ends.move(source)
        del offer
    # Had the sender's patience run out, it would have cut the rail.
    assert traffic.carriers[-1] is traffic.carriers[-2]


@pytest.mark.carrier("rails")
async def test_a_deadline_on_a_busy_event_loop_breaks_no_rail(agents, monkeypatch, caplog):
    traffic = Traffic(monkeypatch)
    async with agents() as ends:
        await ends.move(b"connect")
        before = traffic.carriers[-1]
        async with ends.offered(noise(200 * KIB)) as (offer, sending):
            with Stall().applied() as stall:
                stall.reads.shut()
                async with started(offer.read) as reading:
                    await stall.reads.until_holding(1)
                    sending.scope.cancel()
                    for _ in range(3):
                        await checkpoint()
                    # One turn of a loop with thousands of calls can outlast the sender's patience.
                    time.sleep(0.6)  # noqa: ASYNC251
                    for _ in range(5):
                        await checkpoint()
                    stall.end()
        assert isinstance(reading.error, WithdrawnError)
        await ends.move(b"again")
        assert traffic.carriers[-1] is before
        assert not caplog.text
