"""A peer that selects, calls and fetches gets only what is lent, and can make us hold little."""

import struct

import anyio
import numpy
import pytest
from scripted_peer import (
    CALL,
    CONFIRM,
    DECLINE,
    FETCH,
    FETCH_NOW,
    GRANT,
    JOIN,
    JOINING,
    OFFER,
    PROGRESS,
    REFUSE,
    REPLY,
    RETURN,
    WANT,
    WITHDRAW,
    cut,
    done,
    grant,
    greeted,
    message,
    offer,
    open_agent,
    select,
    spec,
    view,
    want,
)
from transfer_helpers import MIB, started

import anyrdma
from anyrdma import transfer
from anyrdma.transfer import _peer

pytestmark = [pytest.mark.anyio, pytest.mark.host]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def catch_up(script):
    """The answer to a JOIN shows that the agent has taken all before it, and said nothing."""
    await script.send(message(JOIN, 0))
    return (await script.expect(JOINING))[1]


async def assert_dropped(script, peer, reason):
    await script.wait_until_dropped()
    with pytest.raises(anyio.BrokenResourceError, match=reason):
        await peer.send(b"")


ROWS, COLUMNS = (0, 0, 1, 2), (1, 0, 1, 4)
FALSE_SELECTIONS = {
    "past the end": (select(1, cut(ROWS, (1, 1, 1, 4))), "not lent"),
    "before the start": (select(1, cut(ROWS, (1, 0, -1, 2))), "not lent"),
    "around the end of memory": (select(1, cut(ROWS, (1, 0, 1 << 62, 5))), "not lent"),
    "another page": (select(1, cut((0, 0, 1, 3), COLUMNS)), "not lent"),
    "another position": (select(1, cut(ROWS, COLUMNS, positions=[0, 2])), "not lent"),
    "uncounted positions": (select(1, cut(ROWS, COLUMNS, positions=[0])), "not lent"),
    "no step": (select(1, cut(ROWS, (1, 0, 0, 4))), "malformed selection"),
    "nothing": (select(1, cut(ROWS, (1, 0, 1, 0))), "malformed selection"),
    "another array": (select(1, cut(ROWS, COLUMNS, arrays=[1])), "malformed selection"),
    "cut short": (select(1, cut(ROWS, COLUMNS)[:-1]), "malformed selection"),
    "a dimension twice": (select(1, cut(ROWS, ROWS)), "each dimension once"),
    "pages inside": (select(1, cut(COLUMNS, ROWS)), "not outermost"),
    "an array twice": (select(1, cut(ROWS, COLUMNS, arrays=[0, 0])), "two cuts"),
    "twice": (select(1, cut(ROWS, COLUMNS)) * 2, "selected twice"),
    "too late": (want(1, 1, (0, 0, 8)) + select(1, cut(ROWS, COLUMNS)), "too late"),
    "a want beyond it": (select(1, cut(ROWS, (1, 3, 1, 1))) + want(1, 1, (0, 0, 3)), "not lent"),
}


@pytest.mark.parametrize("case", FALSE_SELECTIONS)
async def test_a_false_selection_ends_that_peer_and_its_loan(case):
    data, reason = FALSE_SELECTIONS[case]
    lent = transfer.Pages(bytes(64), [5, 1], 4)
    async with open_agent() as agent, greeted(agent) as (script, peer):
        async with started(peer.send, b"", lent) as sending:
            await script.expect(OFFER)
            await script.send(data)
        assert isinstance(sending.error, anyio.BrokenResourceError)
        await assert_dropped(script, peer, reason)


async def test_a_selection_of_a_strided_array_is_granted_without_what_lies_between():
    whole = numpy.arange(1, 49, dtype="u1").reshape(6, 8)
    lent = whole[::-2, 1::2]
    async with open_agent() as agent, greeted(agent) as (script, peer):
        async with started(peer.send, b"", lent) as sending:
            described = offer(1, spec(3, 4), views=[view(-16, 2, offset=32)])
            assert message(OFFER, *await script.expect(OFFER)) == described
            chosen = cut((0, 0, 1, 3), (1, 3, -2, 2), positions=[2, 0, 2])
            await script.send(select(1, chosen) + want(1, 9, (0, 0, 6)))
            size, rkey, address, packed = struct.unpack(">IIQB", (await script.expect(GRANT))[1])
            assert (size, packed) == (6, 1)
            connection = await script.connect_to((await catch_up(script))[1:])
            await script.expect(JOINING)
            region = await connection.register(arrived := bytearray(6))
            remote = anyrdma.RemoteMemoryRegion(address, 6, rkey)
            await connection.execute(anyrdma.ReadWorkRequest(region.scatter(), remote))
            assert arrived == lent[[2, 0, 2], ::-2].tobytes()
            await script.send(done(1, 6))
            await script.expect(CONFIRM)
        assert sending.error is None


async def test_progress_counts_each_byte_once_and_never_goes_back():
    async with open_agent() as agent, greeted(agent) as (script, peer):
        async with started(peer.send, b"", bytes(100)):
            await script.expect(OFFER)
            await script.send(b"".join(message(PROGRESS, 1, n.to_bytes(8)) for n in (40, 60, 10)))
            await catch_up(script)
            assert peer.statistics().bytes_sent == 60
            await script.send(done(1, 100))
        assert peer.statistics().bytes_sent == 100


@pytest.mark.parametrize(
    ("body", "error", "text"),
    [
        (b"", transfer.DeclinedError, "dropped the call"),
        (b"\0busy\xff", transfer.DeclinedError, "declined: busy\ufffd"),
        (b"\1KeyError: 7", transfer.RemoteError, "raised KeyError: 7"),
    ],
)
async def test_a_refusal_ends_its_call_and_a_reply_after_it_is_declined(body, error, text):
    async with open_agent() as agent, greeted(agent) as (script, peer):
        async with started(peer.call, b"ask") as calling:
            assert message(OFFER, *await script.expect(OFFER)) == offer(1, header=b"ask", role=CALL)
            await script.send(message(REFUSE, 1, body) * 2 + offer(5, spec(1), role=REPLY, call=1))
        assert type(calling.error) is error
        assert text in str(calling.error)
        assert await script.expect(DECLINE) == (5, b"")


async def test_only_the_first_reply_counts_and_those_to_no_call_are_not_kept():
    async with open_agent() as agent, greeted(agent) as (script, peer):
        replies = []

        async def call():
            replies.append(await peer.call(b""))

        async with started(call):
            await script.expect(OFFER)
            # Together they are more than the credit, which replies do not need.
            for number in range(1, 70):
                header = bytes([number]) * MIB
                await script.send(offer(number, header=header, role=REPLY, call=number // 2))
        assert replies[0].header == b"\2" * MIB
        assert [(await script.expect(DECLINE))[0] for _ in range(68)] == [1, *range(3, 70)]
        assert peer.statistics().offers_waiting == 0


async def test_a_malformed_reply_ends_that_peer_and_the_call():
    async with open_agent() as agent, greeted(agent) as (script, peer):
        async with started(peer.call, b"") as calling:
            await script.expect(OFFER)
            await script.send(offer(1, structure=9, role=REPLY, call=1))
        assert isinstance(calling.error, anyio.BrokenResourceError)
        await assert_dropped(script, peer, "malformed offer")


@pytest.mark.parametrize("role", [CALL, FETCH])
async def test_calls_and_fetches_keep_their_credit_while_they_wait(role):
    peers = []

    async def handler(offer):
        peers.append(offer.peer)
        await anyio.sleep_forever()

    async with (
        open_agent() as agent,
        greeted(agent) as (script, peer),
        started(agent.serve, handler) as serving,
    ):
        for number in range(1, 64):
            await script.send(offer(number, header=bytes(MIB), role=role))
        await catch_up(script)
        await anyio.wait_all_tasks_blocked()
        assert len(peers) == (63 if role == CALL else 0)
        await script.send(offer(64, header=bytes(MIB), role=role))
        await assert_dropped(script, peer, "without credit")
        await serving.cancel()


async def test_fetches_that_end_give_their_credit_back():
    async with open_agent() as agent, greeted(agent) as (script, _):
        for number in range(1, 9):
            role = FETCH if number % 2 else FETCH_NOW
            await script.send(offer(number, header=b"n" * MIB, role=role))
            if role == FETCH:
                await script.send(message(WITHDRAW, number))
            assert (await script.expect(REFUSE))[0] == number
        assert await script.expect(RETURN) == (8 * (32 + MIB + 1024), b"")


@pytest.mark.carrier("rails")
async def test_fetches_are_refused_while_too_many_arrays_are_unread(monkeypatch):
    monkeypatch.setattr(_peer, "MOST_ARRAYS", 5)
    async with open_agent() as agent, greeted(agent) as (script, _):
        publication = await agent.publish("w", [b"a", b"b"])
        for number in 1, 2:
            await script.send(offer(number, header=b"w", role=FETCH))
            reply = offer(number, spec(1), spec(1), role=REPLY, call=number)
            assert message(OFFER, *await script.expect(OFFER)) == reply
        await script.send(offer(3, header=b"w", role=FETCH))
        assert b"not yet read" in (await script.expect(REFUSE))[1]
        assert publication.statistics().readers == 2
        await script.send(done(1))
        await script.expect(CONFIRM)
        await script.send(offer(4, header=b"w", role=FETCH))
        await script.expect(OFFER)


async def test_fetching_again_gives_a_peer_no_more_than_1024_tickets():
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await agent.publish("w", b"a")
        for number in range(1, 19):
            await script.send(offer(number, header=b"w", role=FETCH))
            await script.expect(OFFER)
        for number in range(1, 18):
            wants = [want(number, 64 * number + n, (0, 0, 1)) for n in range(64)]
            # Declining a loan closes its tickets at once.
            await script.send(message(DECLINE, 1) * (number == 17) + b"".join(wants))
            for _ in wants:
                await script.expect(GRANT)
        await script.send(want(18, 1, (0, 0, 1)))
        await assert_dropped(script, peer, "too many at once")


async def test_single_bytes_that_are_granted_in_place_are_planned_a_few_at_a_time(monkeypatch):
    class PlannedError(Exception):
        pass

    async def execute(connection, work):
        raise PlannedError(len(work))

    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(MIB), views=[view(2)]))
        async with started((await peer.receive()).read) as reading:
            await script.join((await script.expect(JOIN))[1])
            _, body = await script.expect(WANT)
            monkeypatch.setattr(anyrdma.Connection, "execute", execute)
            await script.send(grant(int.from_bytes(body[:8]), MIB, (1, 0, 0)))
        assert reading.error.args == (65536,)
