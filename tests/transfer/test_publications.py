"""Publishing arrays, and fetching them by name."""

import threading
from contextlib import asynccontextmanager

import anyio
import numpy
import pytest
from group_helpers import until
from transfer_helpers import KIB, noise, shrink_rings, started

from anyrdma import Options, transfer
from anyrdma.transfer import DeclinedError, PublicationStatistics, WithdrawnError
from anyrdma.transfer._loans import reading

pytestmark = pytest.mark.anyio


async def test_a_publisher_need_never_accept(target, carrier):
    weights = {"w": noise(80 * KIB).reshape(80, KIB), "step": 3}
    keywords = {"provider": target.provider, "spin": 0, "options": Options(backlog=2)}
    async with (
        transfer.open_agent(target.host, **keywords) as publisher,
        transfer.open_agent(target.host, **keywords) as reader,
    ):
        # One comes before the publication, and in all there are more than the backlog.
        peers = [await reader.connect(target.host, publisher.port)]
        publication = await publisher.publish("weights", weights, header=b"v3")
        peers += [await reader.connect(target.host, publisher.port) for _ in range(3)]
        offers = [await peer.fetch("weights") for peer in peers]
        assert publication.statistics() == PublicationStatistics(readers=4, reads=0)
        for row, offer in enumerate(offers):
            copy = await offer.read(select={"w": slice(row, None)})
            assert (offer.header, copy["step"]) == (b"v3", 3)
            assert numpy.array_equal(copy["w"], weights["w"][row:])
        if carrier == "shortcuts":
            # The last read has not waited for the publisher to hear of it. This does.
            with pytest.raises(DeclinedError):
                await peers[-1].fetch("absent", wait=False)
        await publication.aclose()
        assert publication.statistics() == PublicationStatistics(readers=0, reads=4)


async def test_a_fetch_waits_for_its_name_unless_told_not_to(agents):
    async def fetch():
        assert bytes(await (await ends.receiver.fetch("later")).read()) == b"here"

    async with agents() as ends:
        async with started(fetch) as waiting, started(fetch) as cancelled:
            await anyio.wait_all_tasks_blocked()
            with pytest.raises(DeclinedError, match="nothing is published as 'later'"):
                await ends.receiver.fetch("later", wait=False)
            await cancelled.cancel()
            await ends.sending_agent.publish("later", b"here")
        assert waiting.error is None
        for call in ends.receiver.fetch(b"later"), ends.sending_agent.publish(7, b""):
            with pytest.raises(TypeError, match="name must be a string"):
                await call


async def test_a_name_goes_to_the_newest_and_closing_withdraws(agents):
    async with agents() as ends:
        agent, peer = ends.sending_agent, ends.receiver
        old = await agent.publish("w", memory := bytearray(b"old"))
        first, second = await peer.fetch("w"), await peer.fetch("w")
        async with await agent.publish("w", b"new"):
            assert bytes(await first.read()) == b"old"
            await old.aclose()
            memory.extend(b" and free")
            assert bytes(await (await peer.fetch("w")).read()) == b"new"
            with pytest.raises(WithdrawnError):
                await second.read()
            assert agent.statistics().publications == ("w",)
        with pytest.raises(DeclinedError):
            await peer.fetch("w", wait=False)
        assert agent.statistics().publications == ()


async def test_the_agents_end_frees_a_publication_that_has_lost_its_name(agents):
    async with agents() as ends:
        old = await ends.sending_agent.publish("w", memory := bytearray(b"old"))
        await ends.sending_agent.publish("w", b"new")
    memory.clear()
    assert old.statistics().readers == 0


async def test_a_publisher_says_when_unaccepted_peers_fill_its_backlog(target, caplog):
    keywords = {"provider": target.provider, "spin": 0, "options": Options(backlog=1)}
    async with (
        transfer.open_agent(target.host, **keywords) as publisher,
        transfer.open_agent(target.host, **keywords) as reader,
    ):
        await publisher.publish("w", b"data")
        async with await reader.connect(target.host, publisher.port) as peer:
            await peer.send(b"thanks")
        await until(lambda: not publisher.statistics().peers)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reader.connect, target.host, publisher.port)
            await until(lambda: "accept or serve" in caplog.text)
            assert [each.header async for each in await publisher.accept()] == [b"thanks"]


async def test_offers_of_a_peer_that_fetches_wait_to_be_accepted(agents, target):
    async with agents() as ends:
        await ends.sending_agent.publish("w", b"data")
        async with await ends.receiving_agent.connect(target.host, ends.sending_agent.port) as peer:
            await (await peer.fetch("w")).read()
            await peer.send(b"goodbye")
        assert [each.header async for each in await ends.sending_agent.accept()] == [b"goodbye"]


@asynccontextmanager
async def frozen_reader(target, port, destination):
    """Yield a read whose agent stands still after the first piece, until the block ends."""
    frozen, thawed = threading.Event(), threading.Event()

    def freeze(_):
        frozen.set()
        thawed.wait(60)

    def start():
        offer = agent.connect(target.host, port).fetch("w")
        read = offer.start_read_into(destination, progress=freeze)
        assert frozen.wait(60)
        return read

    agent = transfer.open_blocking_agent(target.host, provider=target.provider)
    try:
        yield (read := await anyio.to_thread.run_sync(start))
        thawed.set()
        await anyio.to_thread.run_sync(read.exception)
    finally:
        thawed.set()
        await anyio.to_thread.run_sync(agent.close)


@pytest.mark.parametrize("registered", [False, True])
async def test_a_frozen_reader_holds_up_nobody_and_sees_no_later_bytes(
    agents, target, monkeypatch, registered
):
    monkeypatch.setattr(reading, "LONGEST_PIECE", 32 * KIB)
    shrink_rings(monkeypatch, 64 * KIB)
    source, copy = numpy.ones(256 * KIB, "u1"), numpy.zeros(256 * KIB, "u1")
    async with agents() as ends:
        if registered:
            await ends.sending_agent.register(source)
        publication = await ends.sending_agent.publish("w", source)
        async with frozen_reader(target, ends.sending_agent.port, copy) as read:
            assert (await (await ends.receiver.fetch("w")).read()).all()
            await publication.aclose()
            source[:] = 2
    assert isinstance(read.exception(), WithdrawnError)
    assert set(numpy.unique(copy)) == {0, 1}
