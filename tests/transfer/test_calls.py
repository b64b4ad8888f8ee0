"""Calls, their replies, and serving."""

import asyncio
import random
from contextlib import asynccontextmanager

import anyio
import numpy
import pytest
from transfer_helpers import started

from anyrdma.transfer import DeclinedError, RemoteError, WithdrawnError

pytestmark = pytest.mark.anyio


@pytest.fixture
def served(agents):
    """``async with served(handler) as peer``."""

    @asynccontextmanager
    async def served(handler):
        async with anyio.create_task_group() as tasks, agents() as ends:
            await tasks.start(ends.receiving_agent.serve, handler)
            yield ends.sender

    return served


async def test_each_of_thousands_of_calls_gets_its_own_reply(served, target):
    count = 5000 if target.name == "soft" else 60
    rng = random.Random(0)
    scopes = [anyio.CancelScope() for _ in range(count)]
    early, late = set(range(0, count, 7)), set(range(3, count, 7))
    gates = [anyio.Event() for _ in range(count)]
    arrived, ended, replies, all_arrived = set(), set(), {}, anyio.Event()

    async def handler(offer):
        number = int(offer.header)
        try:
            values = await offer.read()
            arrived.add(number)
            if len(arrived) == count:
                all_arrived.set()
            await gates[number].wait()
            if number in late:
                # The cancellation crosses the reply.
                scopes[number].cancel()
            await offer.reply(offer.header, None if values is None else -values)
        finally:
            ended.add(number)

    async def call(number):
        with scopes[number]:
            arrays = numpy.full(3, number) if number % 25 == 0 else None
            reply = await peer.call(b"%d" % number, arrays)
            values = await reply.read()
            replies[number] = int(reply.header), arrays is None or values.tolist() == [-number] * 3

    async with served(handler) as peer:
        async with anyio.create_task_group() as tasks:
            for number in range(count):
                tasks.start_soon(call, number)
            await all_arrived.wait()
            for number in rng.sample(range(count), count):
                scopes[number].cancel() if number in early else gates[number].set()
        while len(ended) < count:
            await anyio.lowlevel.checkpoint()
        assert peer.statistics().transfers == ()
    assert replies == {number: (number, True) for number in set(range(count)) - early - late}


async def test_a_handler_that_fails_ends_nothing_else(served, caplog):
    async def handler(offer):
        async with offer:
            match offer.header:
                case b"raise":
                    raise KeyError("no such layer")
                case b"mismatch":
                    await offer.read_into(numpy.zeros(9))
                case b"decline":
                    await offer.decline("too busy")
                case b"unread":
                    await offer.reply(b"fine", {"n": 1})

    async with served(handler) as peer:
        for send, arrays in [(peer.call, None), (peer.call, b"data"), (peer.send, b"data")]:
            with pytest.raises(RemoteError, match="KeyError: 'no such layer'"):
                await send(b"raise", arrays)
            with pytest.raises(DeclinedError, match="too busy"):
                await send(b"decline", arrays)
            with pytest.raises(DeclinedError):
                await send(b"ignore", arrays)
        with pytest.raises(RemoteError, match=r"ValueError: the array has shape \(2,\)"):
            await peer.call(b"mismatch", numpy.zeros(2))
        reply = await peer.call(b"unread", b"data")
        assert (reply.header, await reply.read(), reply.peer) == (b"fine", {"n": 1}, peer)
    assert [each.exc_info[0] for each in caplog.records] == [KeyError] * 3 + [ValueError]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_handler_that_awaits_a_cancelled_future_ends_nothing_else(served, caplog):
    async def handler(offer):
        if offer.header == b"stray":
            (future := asyncio.get_running_loop().create_future()).cancel()
            await future
        await offer.reply(b"fine")

    async with served(handler) as peer:
        with pytest.raises(RemoteError, match="CancelledError"):
            await peer.call(b"stray")
        assert (await peer.call(b"")).header == b"fine"
    assert [each.exc_info[0] for each in caplog.records] == [asyncio.CancelledError]


async def test_a_handler_may_call_its_caller(agents):
    async def double(offer):
        await offer.reply(offer.header * 2)

    async def ask_back(offer):
        await offer.reply((await offer.peer.call(offer.header + b"b")).header)

    async with anyio.create_task_group() as tasks, agents() as ends:
        await tasks.start(ends.sending_agent.serve, double)
        await tasks.start(ends.receiving_agent.serve, ask_back)
        assert (await ends.sender.call(b"a")).header == b"abab"
        with pytest.raises(anyio.BusyResourceError):
            await ends.sending_agent.serve(double)


async def test_a_server_takes_new_peers_and_says_when_it_stops(agents, target):
    entered = anyio.Event()

    async def handler(offer):
        entered.set()
        await anyio.sleep_forever()

    async with agents() as ends, started(ends.sending_agent.serve, handler) as serving:
        peer = await ends.receiving_agent.connect(target.host, ends.sending_agent.port)
        async with started(peer.call, b"") as call:
            await entered.wait()
            await serving.cancel()
    assert isinstance(call.error, DeclinedError)
    assert "server was stopped" in str(call.error)


async def test_a_lost_caller_cancels_its_handler(served, caplog):
    entered, left = anyio.Event(), anyio.Event()

    async def handler(offer):
        entered.set()
        try:
            await anyio.sleep_forever()
        finally:
            left.set()

    async with served(handler) as peer, started(peer.call, b"") as call:
        await entered.wait()
        await anyio.aclose_forcefully(peer)
        await left.wait()
    assert isinstance(call.error, anyio.ClosedResourceError)
    assert not caplog.records


async def test_calls_can_be_answered_by_hand(agents):
    async with agents() as ends:
        async with started(ends.sender.call, b"cancelled") as call:
            offer = await ends.receiver.receive()
            assert offer.expects_reply
            await call.cancel()
        await ends.sender.send(b"plain")
        plain = await ends.receiver.receive()
        with pytest.raises(WithdrawnError):
            await offer.reply(b"")
        with pytest.raises(RuntimeError, match="no call"):
            await plain.reply(b"")

        async with started(ends.sender.call, b"answered") as call:
            await (offer := await ends.receiver.receive()).reply(b"")
            with pytest.raises(anyio.ClosedResourceError, match="answered"):
                await offer.reply(b"")
        assert (call.error, offer.expects_reply) == (None, False)

        async with started(ends.sender.call, b"dropped") as call:
            await ends.receiver.receive()
        assert isinstance(call.error, DeclinedError)

        async with started(ends.sender.call, b"lost") as call:
            offer = await ends.receiver.receive()
            await ends.receiver.aclose()
        assert isinstance(call.error, anyio.BrokenResourceError)


async def test_a_reply_that_crosses_a_cancellation_is_declined(agents):
    async with agents() as ends, started(ends.sender.call, b"") as call:
        offer = await ends.receiver.receive()
        call.scope.cancel()
        with pytest.raises(DeclinedError):
            await offer.reply(b"", b"late")


@pytest.mark.parametrize("reason", ["stale: é", "long" * 100_000], ids=["short", "long"])
async def test_a_decline_gives_its_reason(agents, reason):
    async with agents() as ends, ends.offered(b"data") as (offer, sending):
        await offer.decline(reason)
    assert isinstance(sending.error, DeclinedError)
    assert reason[:100] in str(sending.error)
