"""Every loan comes to an end that both sides agree on, and gives back what it held."""

import errno
import gc
import logging
import os
import signal
import struct
import threading
from contextlib import suppress

import anyio
import numpy
import pytest
import trio
import trio.testing
from rail_helpers import LOOPBACK, move_intact, open_railed
from scripted_peer import (
    CONFIRM,
    DECLINE,
    DONE,
    GRANT,
    JOIN,
    JOINING,
    OFFER,
    WITHDRAW,
    done,
    greeted,
    message,
    offer,
    open_agent,
    release,
    spec,
    want,
)
from stalling import Stall, allow_stalls
from strict_double import adapter_for, installed
from targets import soft_target, strict_target
from transfer_helpers import KIB, MIB, noise, open_ends, started

from anyrdma import Domain, Fabric, RdmaError
from anyrdma.transfer import DeclinedError, WithdrawnError, open_blocking_agent

pytestmark = pytest.mark.anyio


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def test_two_peers_that_close_with_headers_queued_do_not_wait_for_each_other(agents):
    async def send(peer):
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await peer.send(bytes(MIB))

    async with agents() as ends:
        peers = ends.sender, ends.receiver
        with anyio.fail_after(30):
            async with anyio.create_task_group() as tasks:
                for peer in peers * 12:
                    tasks.start_soon(send, peer)
                for _ in range(3):
                    await anyio.lowlevel.checkpoint()
                for peer in peers:
                    tasks.start_soon(peer.aclose)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("how", ["at once", "after a mismatch", "in another thread", "in a cycle"])
async def test_an_offer_that_is_dropped_is_declined(agents, how):
    async with agents() as ends, started(ends.sender.send, b"", b"data") as sending:
        held = [await ends.receiver.receive()]
        if how == "after a mismatch":
            with pytest.raises(ValueError, match="shape"):
                await held[0].read_into(bytearray(5))
        if how == "in another thread":
            threading.Thread(target=held.clear).start()
        elif how == "in a cycle":
            held.append(held)
            del held
            gc.collect()
        else:
            held.clear()
    assert isinstance(sending.error, DeclinedError)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("attempt", [None, "read_into", "start_read_into"])
def test_so_is_one_of_a_blocking_agent(attempt):
    with open_blocking_agent(LOOPBACK, provider="soft") as agent:
        sent = agent.connect(LOOPBACK, agent.port).start_send(b"", b"data")
        unread = agent.accept().receive()
        if attempt == "read_into":
            with pytest.raises(ValueError, match="shape"):
                unread.read_into(bytearray(5))
        elif attempt:
            assert isinstance(unread.start_read_into(bytearray(5)).exception(), ValueError)
        del unread
        assert isinstance(sent.exception(30), DeclinedError)


@pytest.mark.parametrize("received", [False, True])
async def test_a_withdrawal_is_answered_though_the_program_does_nothing(received):
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(100)))
        _unread = received and await peer.receive()
        await script.send(message(WITHDRAW, 1))
        assert await script.expect(DECLINE) == (1, b"")


@pytest.mark.parametrize(("answer", "error"), [(CONFIRM, type(None)), (WITHDRAW, WithdrawnError)])
async def test_a_read_waits_for_its_confirmation_however_late(monkeypatch, answer, error):
    monkeypatch.setattr("anyrdma.transfer._loans.reading._CONFIRM_TIMEOUT", 0)
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(0)))
        async with started((await peer.receive()).read) as reading:
            await script.expect(DONE)
            await anyio.wait_all_tasks_blocked()
            assert not reading.ended.is_set()
            await script.send(message(answer, 1))
    assert isinstance(reading.error, error)


def refuse_to_pin(monkeypatch):
    async def register(*arguments):
        raise RdmaError(errno.ENOMEM, "there is no locked memory left")

    monkeypatch.setattr(Domain, "register", register)


async def ask_for_the_only_room_twice(script, monkeypatch):
    """Return the place that is granted first. The second grant then waits for it."""
    await script.expect(OFFER)
    await script.send(want(1, 1, (0, 0, 64 * KIB)))
    _, granted = await script.expect(GRANT)
    refuse_to_pin(monkeypatch)
    await script.send(want(1, 2, (0, 0, 64 * KIB)))
    await anyio.wait_all_tasks_blocked()
    return struct.unpack(">IIQB", granted)


async def test_room_that_is_released_goes_to_the_grant_that_waits_for_it(monkeypatch):
    async with open_agent() as agent, greeted(agent) as (script, peer):
        async with started(peer.send, b"", bytes(64 * KIB)) as sending:
            place = await ask_for_the_only_room_twice(script, monkeypatch)
            await script.send(release(1, 1))
            with anyio.fail_after(10):
                assert await script.expect(GRANT) == (2, struct.pack(">IIQB", *place))
            await script.send(done(1))
        assert sending.error is None


async def test_a_loan_that_waits_for_another_peer_s_room_can_be_declined(monkeypatch):
    async with (
        open_agent() as agent,
        greeted(agent) as (one, keeper),
        greeted(agent) as (two, peer),
        started(keeper.send, b"", bytes(64 * KIB)) as keeping,
    ):
        await ask_for_the_only_room_twice(one, monkeypatch)
        async with started(peer.send, b"", bytes(KIB)) as sending:
            await two.expect(OFFER)
            await two.send(want(1, 1, (0, 0, KIB)))
            await anyio.wait_all_tasks_blocked()
            await two.send(message(DECLINE, 1))
        await keeping.cancel()
    assert isinstance(sending.error, DeclinedError)


@pytest.mark.host
async def test_each_task_of_a_read_does_without_a_second_pin_that_iwarp_has_no_room_for():
    source, destination = noise(17 * MIB), numpy.zeros(17 * MIB, "u1")
    with installed(adapter := adapter_for("irdma")):
        async with open_ends(strict_target("irdma")) as ends:
            await ends.move(b"connect")
            await ends.sending_agent.register(source)
            await ends.receiving_agent.register(destination)
            adapter.pin_limit = adapter.pinned + 4 * MIB
            await ends.move(source, destination)
    assert (destination == source).all()


def fail_at_first(monkeypatch, method, error, times):
    """Make one of the fabric's methods fail so many times."""
    real, failures = getattr(Fabric, method), iter(range(times))

    async def failing(*arguments, **keywords):
        if next(failures, None) is not None:
            raise error
        return await real(*arguments, **keywords)

    monkeypatch.setattr(Fabric, method, failing)


@pytest.mark.host
@pytest.mark.parametrize("sender_dials", [False, True])
@pytest.mark.parametrize("method", ["prepare_connect", "create_acceptor"])
@pytest.mark.carrier("rails")
async def test_a_rail_waits_for_descriptors_at_either_end(
    monkeypatch, caplog, method, sender_dials
):
    monkeypatch.setattr("anyrdma.transfer._rails.rails._SHORTAGE_PAUSE", 0.01)
    async with open_railed(None, None, sender_dials=sender_dials, provider="soft") as ends:
        fail_at_first(monkeypatch, method, RdmaError(errno.EMFILE, "too many open files"), 2)
        # This is less than the time after which a rail gives up on a silent peer.
        with anyio.fail_after(8):
            await move_intact(ends, KIB)
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert len(warnings) == 2
    assert all("too many open files" in each for each in warnings)


@pytest.mark.host
@pytest.mark.carrier("rails")
async def test_a_sender_that_accepts_and_then_cannot_connect_says_why(monkeypatch):
    async with open_railed(None, None, sender_dials=True, provider="soft") as ends:
        fail_at_first(monkeypatch, "prepare_connect", OSError("the cable is out"), 3)
        async with ends.offered(b"data") as (unreachable, _):
            with (
                anyio.fail_after(8),
                pytest.raises(anyio.BrokenResourceError, match="cable is out"),
            ):
                await unreachable.read()
        await move_intact(ends, KIB)


async def test_news_of_an_earlier_connection_is_no_answer():
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(100)))
        async with started((await peer.receive()).read) as reading:
            for _ in range(3):
                await script.expect(JOIN)
                await script.send(message(JOINING, 0, b"\3earlier") + message(JOINING, 0, b"\1now"))
        assert "at the peer, 'now'" in str(reading.error)


@pytest.mark.host
@pytest.mark.carrier("rails")
def test_ctrl_c_comes_out_of_a_long_read_as_itself(monkeypatch):
    allow_stalls(monkeypatch)

    async def interrupt(stall):
        await stall.reads.until_holding(2)
        os.kill(os.getpid(), signal.SIGINT)
        await trio.testing.wait_all_tasks_blocked()
        stall.end()

    async def main():
        async with open_ends(soft_target()) as ends:
            await ends.move(b"connect")
            async with ends.offered(bytes(32 * MIB)) as (long, sending):
                with Stall().applied() as stall:
                    stall.reads.shut()
                    trio.lowlevel.spawn_system_task(interrupt, stall)
                    with pytest.raises(KeyboardInterrupt):
                        await long.read()
            assert isinstance(sending.error, DeclinedError)
            await move_intact(ends, KIB)

    trio.run(main)
