"""Seeing what happens: statistics, progress and the warning of a stall."""

import dataclasses

import anyio
import pytest
from anyio.abc import SocketAttribute
from transfer_helpers import KIB, noise, started

from anyrdma.transfer import DeclinedError, TransferStatistics
from anyrdma.transfer._loans import reading, watching

pytestmark = pytest.mark.anyio


@pytest.mark.carrier("rails")
async def test_statistics_say_what_is_under_way_and_what_has_moved(agents, target, monkeypatch):
    monkeypatch.setattr(reading, "LONGEST_PIECE", 4 * KIB)
    source, seen = noise(16 * KIB), []
    async with agents() as ends:
        await ends.sending_agent.register(source)
        async with ends.offered(source, b"step 1") as (offer, _):
            assert ends.sender.statistics().transfers == (
                TransferStatistics("send", b"step 1", 16 * KIB, 0, "the arrays to be read"),
            )
            await offer.read(progress=lambda _: seen.extend(ends.receiver.statistics().transfers))
        assert [each.bytes_moved // KIB for each in seen] == [4, 8, 12, 16]

        sending, (reader,) = (
            ends.sending_agent.statistics(),
            ends.receiving_agent.statistics().peers,
        )
        assert sending.bytes_sent == sending.bytes_registered == reader.bytes_read == 16 * KIB
        assert sending.bytes_read == reader.bytes_sent == 0
        assert (reader.transfers, reader.offers_waiting) == ((), 0)
        (rail,) = reader.rails
        assert (rail.provider, rail.bytes_read, rail.is_lost) == (target.provider, 16 * KIB, False)
        assert rail.device
        with pytest.raises(dataclasses.FrozenInstanceError):
            reader.bytes_read = 0

        assert ends.receiver.extra(SocketAttribute.remote_port) == ends.sending_agent.port
        async with started(ends.sender.wait_closed) as waiting:
            await anyio.wait_all_tasks_blocked()
            assert not waiting.ended.is_set()
            await ends.receiver.aclose()
        after = ends.sending_agent.statistics()
        assert (waiting.error, after.peers, after.bytes_sent) == (None, (), 16 * KIB)


async def test_a_progress_callback_that_raises_fails_only_its_read(agents):
    async with agents() as ends:
        async with ends.offered(b"data") as (offer, sending):
            with pytest.raises(ZeroDivisionError):
                await offer.read(progress=lambda size: size / 0)
        assert isinstance(sending.error, DeclinedError)
        assert bytes(await ends.move(b"more")) == b"more"


async def test_a_stall_is_logged_once_with_the_peer_and_the_wait(agents, monkeypatch, caplog):
    monkeypatch.setattr(watching, "_LOOK_PERIOD", 0.002)

    logged = anyio.Semaphore(0)
    monkeypatch.setattr(caplog.handler, "filters", [lambda _: logged.release() or True])

    async with agents() as ends, started(ends.sender.send, b"step 1", b"data") as send:
        await logged.acquire()
        # By the time that this has stalled, the send has done so for twice as long.
        async with started(ends.sender.fetch, "absent") as fetch:
            await logged.acquire()
            await fetch.cancel()
        await send.cancel()
    first, second = caplog.messages
    assert "waits for the arrays to be read (a send of b'step 1'" in first
    assert f"{ends.sender.statistics().address}; 0 of 4 bytes" in first
    assert "waits for the name to be published (a fetch of b'absent'" in second
