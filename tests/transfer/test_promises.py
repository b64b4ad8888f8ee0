"""What ``send`` and ``read_into`` promise, however they end."""

import anyio
import numpy
import pytest
from anyio.lowlevel import checkpoint
from cancel_points import METHODS, Cut, cancelling_by
from transfer_helpers import KIB, MIB, noise, started

from anyrdma import Connection
from anyrdma.transfer import DeclinedError, WithdrawnError

pytestmark = pytest.mark.anyio


async def test_a_send_lasts_until_its_offer_is_read_and_delays_no_other(agents):
    async with agents() as ends:
        async with ends.offered(b"first") as (first, sending):
            await ends.sender.send(b"a header alone")
            assert (await ends.receiver.receive()).header == b"a header alone"
            assert bytes(await ends.move(b"second")) == b"second"
            assert not sending.ended.is_set()
            assert bytes(await first.read()) == b"first"
        assert sending.error is None


async def test_an_offer_that_is_declined_or_left_says_so(agents):
    async with agents() as ends:
        async with ends.offered(b"data") as (offer, declined):
            await offer.decline()
        async with ends.offered(b"data") as (offer, left), offer:
            pass
    assert isinstance(declined.error, DeclinedError)
    assert isinstance(left.error, DeclinedError)


@pytest.mark.parametrize("pinned", [False, True])
async def test_a_withdrawn_offer_cannot_be_read(agents, pinned):
    source = noise(100 * KIB)
    async with agents() as ends:
        if pinned:
            await ends.sending_agent.register(source)
        await ends.move(source)
        async with ends.offered(source) as (offer, sending):
            await sending.cancel()
            with pytest.raises(WithdrawnError):
                await offer.read()
        assert (await ends.move(source) == source).all()


async def test_a_short_offer_cannot_be_read_once_its_withdrawal_has_come(agents):
    async with agents() as ends, ends.offered(b"short") as (offer, sending):
        await sending.cancel()
        await ends.move(b"behind the withdrawal")
        with pytest.raises(WithdrawnError):
            await offer.read()


@pytest.mark.host
async def test_offers_of_many_tasks_arrive_in_the_order_sent(agents):
    async with agents() as ends, anyio.create_task_group() as tasks:
        for number in range(200):
            tasks.start_soon(ends.sender.send, bytes([number]), bytes([number]) * 1000)
            await checkpoint()
            await checkpoint()

        async def read(offer):
            assert bytes(await offer.read()) == offer.header * 1000

        for number in range(200):
            offer = await ends.receiver.receive()
            assert offer.header == bytes([number])
            tasks.start_soon(read, offer)


@pytest.mark.host
async def test_unreceived_offers_hold_the_sender_back_and_delay_no_notice(agents):
    sent = 0

    async def flood():
        nonlocal sent
        for _ in range(80):
            await ends.sender.send(bytes([sent]) * MIB)
            sent += 1

    async with agents() as ends, ends.offered(b"early") as (early, sending), started(flood):
        while sent < 63:
            await checkpoint()
        assert bytes(await early.read()) == b"early"
        assert await sending.outcome() is None
        assert sent == 63
        for number in range(80):
            assert (await ends.receiver.receive()).header[-1] == number


@pytest.mark.parametrize("pinned", [False, True])
async def test_a_small_transfer_overtakes_a_large_one(agents, target, pinned):
    if target.name == "strict":
        pytest.skip("needs a device on which a READ takes time")
    source, destination = numpy.ones(64 * MIB, "u1"), numpy.zeros(64 * MIB, "u1")
    async with agents() as ends:
        if pinned:
            await ends.sending_agent.register(source)
        async with ends.offered(source) as (offer, _), started(offer.read_into, destination) as big:
            while not (destination[0] or destination[16 * MIB]):
                await checkpoint()
            assert bytes(await ends.move(b"small")) == b"small"
            await big.cancel()


async def test_a_read_that_cannot_finish_is_cancelled_and_the_others_go_on(agents, strict):
    source = noise(MIB)
    given_up, kept = numpy.zeros(MIB, "u1"), numpy.zeros(MIB, "u1")
    async with agents() as ends:
        await ends.sending_agent.register(source)
        await ends.move(source)
        async with ends.offered(source) as (one, sending), ends.offered(source) as (other, _):
            strict.cable.hold()
            async with (
                started(one.read_into, given_up) as first,
                started(other.read_into, kept) as second,
            ):
                while strict.cable.in_flight < 2:
                    await checkpoint()
                await first.cancel()
                strict.cable.release()
    assert isinstance(sending.error, DeclinedError)
    assert second.error is None
    assert (kept == source).all()
    assert not given_up.any()


@pytest.mark.carrier("rails")
async def test_unpinning_under_a_read_costs_no_other_transfer(agents, strict, monkeypatch):
    """The sender gives up its memory while the READ is on its way, which ends the connection."""
    execute = Connection.execute
    sources = noise(MIB, 1), noise(MIB, 2)
    kept, waiting = numpy.zeros(MIB, "u1"), []

    async def delayed(connection, work):
        with anyio.CancelScope(shield=True):
            if len(waiting) < 2:
                waiting.append(turn := anyio.Event())
                await turn.wait()
            return await execute(connection, work)

    async with agents() as ends:
        await ends.move(b"connect")
        monkeypatch.setattr(Connection, "execute", delayed)
        async with ends.offered(sources[0]) as (one, sending), started(one.read) as first:
            while not waiting:
                await checkpoint()
            async with (
                ends.offered(sources[1]) as (other, _),
                started(other.read_into, kept) as second,
            ):
                while len(waiting) < 2:
                    await checkpoint()
                await sending.cancel()
                made = len(strict.queue_pair_sizes)
                waiting[0].set()
                await first.outcome()
                waiting[1].set()
    assert isinstance(first.error, WithdrawnError)
    assert second.error is None
    assert (kept == sources[1]).all()
    assert len(strict.queue_pair_sizes) == made + 2


SOURCES = {"copied": 1000, "pinned for the call": 2 * MIB}


@pytest.mark.host
@cancelling_by(*METHODS)
@pytest.mark.parametrize("size", SOURCES.values(), ids=SOURCES)
async def test_cancelling_a_send_at_any_point_leaves_the_reader_right(
    agents, carrier, method, size
):
    lent, outcomes = noise(size).tobytes(), set()

    async def read_all():
        async for offer in ends.receiver:
            try:
                assert bytes(await offer.read()) == lent
                outcomes.add("read")
            except WithdrawnError:
                outcomes.add("withdrawn")

    async with agents() as ends, started(read_all) as reading:
        for point in range(200):
            source = bytearray(lent)
            await (cut := Cut(method, point))(ends.sender.send, b"", source)
            source[:] = bytes(size)
            if method != "task-repeatedly":
                source.clear()
            if not cut.reached:
                break
        await ends.sender.aclose()
    assert reading.error is None
    assert point > 0
    assert not cut.reached
    if carrier == "shortcuts" and size == SOURCES["copied"]:
        # These bytes come inside the offer, so a read that does not wait can be ahead of
        # every withdrawal.
        assert "read" in outcomes
    else:
        assert outcomes == {"read", "withdrawn"}


@pytest.mark.host
@cancelling_by(*METHODS)
@pytest.mark.parametrize("size", SOURCES.values(), ids=SOURCES)
async def test_cancelling_a_read_at_any_point_ends_its_writing(agents, method, size):
    source, given_up = noise(size), []
    async with agents() as ends:
        for point in range(200):
            destination = numpy.zeros(size, "u1")
            async with ends.offered(source) as (offer, sending):
                await (cut := Cut(method, point))(offer.read_into, destination)
                if cut.cancelled:
                    destination[:] = 0
                    given_up.append(destination)
            if not cut.cancelled:
                assert sending.error is None
                assert (destination == source).all()
            elif method == "scope":
                assert isinstance(sending.error, DeclinedError)
            if not cut.reached:
                break
        assert not cut.reached
    assert given_up
    assert not any(each.any() for each in given_up)
