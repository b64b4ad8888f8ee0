"""A peer that breaks the protocol ends only itself."""

import struct
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest
from scripted_peer import (
    CONFIRM,
    DECLINE,
    DONE,
    FETCH,
    FILLED,
    FREED,
    GRANT,
    HOST,
    JOIN,
    JOINING,
    OFFER,
    PROGRESS,
    PULL,
    REFUSE,
    RELEASE,
    RETURN,
    WANT,
    WITHDRAW,
    Scripted,
    cut,
    done,
    grant,
    greeted,
    hello,
    message,
    offer,
    open_agent,
    release,
    scripted,
    select,
    serving,
    spec,
    start_of,
    view,
    want,
)
from transfer_helpers import KIB, MIB, Ends, noise, started

import anyrdma
from anyrdma import transfer

pytestmark = [pytest.mark.anyio, pytest.mark.host]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@asynccontextmanager
async def agent_with_honest_peer(**options):
    """The honest peer has a loan open all along, which it reads at the end; and then it sends."""
    lent = noise(200 * KIB)
    async with open_agent(**options) as agent, open_agent() as honest:
        theirs = await honest.connect(HOST, agent.port)
        ours = await agent.accept()
        async with Ends(ours, theirs, agent, honest).offered(lent) as (open_offer, sending):
            yield agent
            assert (await open_offer.read() == lent).all()
            assert await sending.outcome() is None
        assert (await Ends(theirs, ours, honest, agent).move(lent) == lent).all()


async def assert_lost(script, peer, reason):
    with pytest.raises(anyio.BrokenResourceError, match=f"port .* was lost: .*{reason}"):
        async for _ in peer:
            pass
    await script.wait_until_dropped()
    with pytest.raises(anyio.BrokenResourceError, match=reason):
        await peer.send(b"")


OUT_OF_PLACE = {
    "text": (b"GET / HTTP/1.1\r\n\r\n", "unknown kind 71"),
    "zeros": (bytes(64), "unknown kind 0"),
    "a later version's message": (message(22, 0), "unknown kind 22"),
    "pull without shared memory": (message(PULL, 1, bytes(4)), "memory to be shared"),
    "chunk without shared memory": (message(FILLED, 1, bytes(8)), "memory to be shared"),
    "room without shared memory": (message(FREED, 0), "memory to be shared"),
    "second greeting": (hello(), "greeted twice"),
    "endless offer": (start_of(OFFER, 1, 32 * MIB + 1), "kind 2 with 33554433 bytes"),
    "notice with a body": (message(CONFIRM, 1, b"?"), "kind 10 with 1 bytes"),
    "done without a count": (message(DONE, 1), "kind 8 with 0 bytes"),
    "progress without a count": (message(PROGRESS, 1), "kind 16 with 0 bytes"),
    "endless reason": (start_of(REFUSE, 1, 4098), "kind 15 with 4098 bytes"),
    "empty selection": (select(1), "kind 14 with 0 bytes"),
    "unknown role": (offer(1, role=5), "unknown role 5"),
    "fetch with arrays": (offer(1, spec(1), role=FETCH), "a fetch that has arrays"),
    "tree of other arrays": (offer(1, spec(1), tree=b'["list",[],[]]'), "structure has 2 arrays"),
    "view before its buffer": (offer(1, spec(4), views=[view(-1, offset=2)]), "do not fit"),
    "short release": (message(RELEASE, 1, b"\1"), "kind 7 with 1 bytes"),
    "offer 0": (offer(0), "old number"),
    "offer twice": (offer(1) + offer(1), "old number"),
    "unknown structure": (offer(1, structure=5), "malformed offer"),
    "name twice": (offer(1, *[spec(1, name=b"w")] * 2, structure=3), "a name comes twice"),
    "vast array": (offer(1, spec(1 << 40, 1 << 40)), "81-bit size"),
    "other pages": (offer(1, spec(2, 8), views=[view(0, 1, pages=[0] * 4)]), "pages do not fit"),
    "unused credit": (message(RETURN, 1), "more credit than was used"),
    "join of no rail": (message(JOIN, 1), "named rail 1"),
    "answer for no rail": (message(JOINING, 1 << 40, b"\0"), "named rail"),
    "unknown news of a rail": (message(JOINING, 0, b"\5"), "unknown kind 5 about a rail"),
    "join twice": (message(JOIN, 0) * 2, "again before it had an answer"),
}


@pytest.mark.parametrize("case", OUT_OF_PLACE)
async def test_a_message_out_of_place_ends_that_peer(case):
    data, reason = OUT_OF_PLACE[case]
    async with agent_with_honest_peer() as agent, greeted(agent) as (script, peer):
        await script.send(data)
        await assert_lost(script, peer, reason)


async def test_a_notice_about_no_open_loan_is_ignored():
    notices = [message(kind, 7) for kind in (WITHDRAW, DECLINE, CONFIRM, REFUSE)]
    notices += [done(7), message(PROGRESS, 7, bytes(8)), select(7, cut())]
    notices += [want(7, 1, (0, 0, 1)), release(7, 1), grant(1, 1, (1, 0, 0))]
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(b"".join(notices) + message(JOINING, 0, b"\0") + offer(1, header=b"on"))
        assert (await peer.receive()).header == b"on"


@pytest.mark.parametrize(("header", "count"), [(0, 63_550), (MIB, 63)])
async def test_credit_may_be_used_up_but_not_overdrawn(header, count):
    assert count == 64 * MIB // (32 + header + 1024)
    async with agent_with_honest_peer() as agent, greeted(agent) as (script, peer):
        await script.send(b"".join(offer(n + 1, header=bytes(header)) for n in range(count)))
        # The answer shows that the agent has taken all of those.
        await script.send(message(JOIN, 0))
        await script.expect(JOINING)
        await script.send(offer(count + 1, header=bytes(header)))
        await script.wait_until_dropped()
        with pytest.raises(anyio.BrokenResourceError, match="without credit"):
            await peer.send(b"")


FALSE_WANTS = {
    "another array": (want(1, 1, (1, 0, 1)), "not lent"),
    "past the end": (want(1, 1, (0, MIB - 1, 2)), "not lent"),
    "around the end of memory": (want(1, 1, (0, 2**64 - 1, 2)), "not lent"),
    "nothing": (want(1, 1, (0, 0, 0)), "not lent"),
    "too much": (want(1, 1, *[(0, 0, MIB)] * 17), "bytes at once"),
    "too many spans": (want(1, 1, *[(0, 0, 1)] * 1025), "kind 5 with"),
    "half a span": (message(WANT, 1, bytes(33)), "malformed want"),
    "no such rail": (want(1, 1, (0, 0, 1), rail=1), "named rail 1"),
    "ticket twice": (want(1, 1, (0, 0, 1)) * 2, "ticket twice"),
    "too many tickets": (b"".join(want(1, n, (0, 0, 1)) for n in range(65)), "too many at once"),
    "release of no ticket": (release(1, 5), "had not been granted"),
}


@pytest.mark.parametrize("case", FALSE_WANTS)
async def test_a_false_want_ends_that_peer_and_its_loan(case):
    data, reason = FALSE_WANTS[case]
    lent = bytearray(MIB)
    async with agent_with_honest_peer() as agent, greeted(agent) as (script, peer):
        async with started(peer.send, b"", lent) as sending:
            await script.expect(OFFER)
            await script.send(data)
        assert isinstance(sending.error, anyio.BrokenResourceError)
        assert reason in str(sending.error)
        # This would fail if the agent still held the memory.
        lent.clear()
        await assert_lost(script, peer, reason)


async def test_a_peer_that_falls_silent_with_every_ticket_delays_no_other():
    lent = noise(KIB)
    async with open_agent() as agent, open_agent() as honest:
        theirs = await honest.connect(HOST, agent.port)
        ends = Ends(await agent.accept(), theirs, agent, honest)
        async with greeted(agent) as (script, peer), started(peer.send, b"", lent) as sending:
            await script.expect(OFFER)
            await script.send(b"".join(want(1, n, (0, 0, 1)) for n in range(64)) + b"\x05\0")
            assert [(await script.expect(GRANT))[0] for _ in range(64)] == list(range(64))
            assert (await ends.move(lent) == lent).all()
            await sending.cancel()
            assert await script.expect(WITHDRAW) == (1, b"")


FALSE_GRANTS = {
    "nothing": (0, 1, "granted 0 bytes"),
    "too much": (201, 2, "granted 201 bytes"),
    "too few places": (200, 1, "200 bytes in 1 places"),
    "a place to spare": (100, 2, "100 bytes in 2 places"),
    "too many places": (200, 3, "malformed grant"),
}


@pytest.mark.parametrize("case", FALSE_GRANTS)
async def test_a_false_grant_ends_that_peer_and_the_read(case):
    size, places, reason = FALSE_GRANTS[case]
    async with agent_with_honest_peer() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(100), spec(100)))
        async with started((await peer.receive()).read) as reading:
            await script.join((await script.expect(JOIN))[1])
            _, body = await script.expect(WANT)
            await script.send(grant(int.from_bytes(body[:8]), size, *[(1, 0, 1)] * places))
        assert isinstance(reading.error, anyio.BrokenResourceError)
        assert reason in str(reading.error)
        await assert_lost(script, peer, reason)


@pytest.mark.parametrize("address", [0, 2**64 - 1])
async def test_grants_of_memory_that_is_not_there_fail_the_read(address):
    destination = bytearray(100)
    async with agent_with_honest_peer() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(100)))
        async with started((await peer.receive()).read_into, destination) as reading:
            for _ in range(20):
                kind, _, body = await script.next()
                if kind == JOIN:
                    await script.join(body)
                elif kind == WANT:
                    await script.send(grant(int.from_bytes(body[:8]), 100, (12345, address, 1)))
                elif kind != RELEASE:
                    break
            assert kind == DECLINE
        assert isinstance(reading.error, anyio.BrokenResourceError)
        assert "no rail reaches the peer" in str(reading.error)
        assert not any(destination)


@pytest.mark.parametrize(
    ("answer", "error"), [(CONFIRM, type(None)), (WITHDRAW, transfer.WithdrawnError)]
)
async def test_a_read_in_short_grants_succeeds_only_if_it_is_confirmed(answer, error):
    lent, destination = noise(100), bytearray(100)
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(100)))
        async with started((await peer.receive()).read_into, destination) as reading:
            connection = await script.join((await script.expect(JOIN))[1])
            remote = (await connection.register(lent, anyrdma.Access.REMOTE_READ)).remote
            for start, size, packed in (0, 30, 0), (30, 30, 1), (60, 40, 0):
                _, body = await script.expect(WANT)
                ticket, *asked = struct.unpack(">QBIQI", body)
                assert asked == [0, 0, start, 100 - start]
                place = remote.rkey, remote.address + start * packed, packed
                await script.send(grant(ticket, size, place))
                assert await script.expect(RELEASE) == (1, body[:8])
            assert await script.expect(DONE) == (1, (100).to_bytes(8))
            await script.send(message(answer, 1))
        assert isinstance(reading.error, error)
        assert destination == lent.tobytes()


async def test_a_refused_rail_fails_the_read_with_the_reason():
    async with agent_with_honest_peer() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(100)))
        async with started((await peer.receive()).read) as reading:
            for _ in range(3):
                await script.expect(JOIN)
                await script.send(message(JOINING, 0, b"\1the cable is out"))
        assert isinstance(reading.error, anyio.BrokenResourceError)
        assert "at the peer, 'the cable is out'" in str(reading.error)


async def test_a_peer_that_asks_and_never_reads_is_dropped():
    """Returning credit unread is the quickest way to make an agent queue its messages."""
    lent = dict.fromkeys([f"{n:60000}" for n in range(280)], b"")
    async with (
        agent_with_honest_peer() as agent,
        greeted(agent) as (script, peer),
        AsyncExitStack() as sends,
    ):
        for number in range(1, 12):
            sending = await sends.enter_async_context(started(peer.send, b"", lent))
            await anyio.wait_all_tasks_blocked()
            if sending.ended.is_set():
                break
            await script.send(message(RETURN, 280 * 60000) + message(DECLINE, number))
            await sending.outcome()
        assert number > 8
        assert isinstance(sending.error, anyio.BrokenResourceError)
        assert "does not read the answers" in str(sending.error)


async def test_read_allocates_no_more_than_max_bytes():
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, spec(1 << 50)))
        with pytest.raises(ValueError, match="max_bytes"):
            await (await peer.receive()).read()
        await script.expect(DECLINE)
        # NumPy would give each of these strings one character.
        await script.send(offer(2, spec(MIB, dtype=b"U0", itemsize=0)))
        async with anyio.create_task_group() as tasks:

            async def confirm():
                await script.expect(DONE)
                await script.send(message(CONFIRM, 2))

            tasks.start_soon(confirm)
            array = await (await peer.receive()).read(max_bytes=0)
        assert array.nbytes == 0


async def test_nothing_is_received_after_a_malformed_offer():
    async with open_agent() as agent, greeted(agent) as (script, peer):
        await script.send(offer(1, header=b"first") + offer(2, structure=9) + offer(3))
        assert (await peer.receive()).header == b"first"
        for _ in range(2):
            with pytest.raises(anyio.BrokenResourceError, match="malformed offer"):
                await peer.receive()


async def test_a_later_version_is_spoken_to_in_this_one():
    later = {"version": 9, "nics": [(77, 0, 1), (1, 0xFF, 16)], "rest": b"what version 9 adds"}
    async with open_agent() as agent, greeted(agent, **later) as (script, peer):
        await peer.send(b"old")
        assert message(OFFER, *await script.expect(OFFER)) == offer(1, header=b"old")
        await script.send(offer(1, header=b"new"))
        assert (await peer.receive()).header == b"new"


@pytest.mark.parametrize(
    "greeting",
    [b"", hello()[:-1], b"?", offer(1), hello(), hello() + offer(1), hello(end=1)],
    ids=["silent", "unfinished", "text", "offer", "no proof", "offer for a proof", "wrong end"],
)
async def test_peers_that_do_not_greet_lock_nobody_out(greeting):
    async with (
        open_agent(backlog=2, handshake_timeout=0.2) as agent,
        open_agent() as honest,
        AsyncExitStack() as stack,
    ):
        scripts = [await stack.enter_async_context(scripted(agent)) for _ in range(3)]
        for script in scripts if greeting else ():
            await script.send(greeting)
        await (await honest.connect(HOST, agent.port)).send(b"honest")
        assert (await (await agent.accept()).receive()).header == b"honest"
        for script in scripts:
            await script.wait_until_dropped()


async def test_peers_beyond_the_backlog_wait_until_others_are_accepted():
    async with open_agent(backlog=1) as agent, open_agent() as honest, scripted(agent) as script:
        await script.greet()
        await anyio.wait_all_tasks_blocked()
        async with started(honest.connect, HOST, agent.port) as connecting:
            await anyio.wait_all_tasks_blocked()
            assert not connecting.ended.is_set()
            await agent.accept()
        assert connecting.error is None


async def echo(stream):
    async for data in stream:
        await stream.send(data)


def answering(data):
    async def serve(stream):
        await stream.receive()
        await stream.send(data)
        await stream.receive()

    return serve


async def hang_up(stream):
    await stream.receive()


async def listen_only(stream):
    async for _ in stream:
        pass


SERVERS = {
    "echo": echo,
    "short answer": answering(b"-ERR\r\n"),
    "long answer": answering(b"\1" * 100),
    "other magic": answering(hello(end=1).replace(b"ARTR", b"ARDS")),
    "hangs up": hang_up,
}


@pytest.mark.parametrize("server", SERVERS)
async def test_connecting_to_another_kind_of_server_fails_at_once(server):
    async with serving(SERVERS[server]) as port, open_agent(connect_timeout=3600) as agent:
        with pytest.raises(ConnectionRefusedError, match=f"port {port}: .* transfer agent"):
            await agent.connect(HOST, port)


async def test_connecting_to_a_silent_server_times_out():
    async with serving(listen_only) as port, open_agent(connect_timeout=1) as agent:
        with pytest.raises(TimeoutError, match="did not greet as an agent within 1 s"):
            await agent.connect(HOST, port)


async def test_an_agent_on_another_kind_of_network_is_explained():
    async def on_infiniband(stream):
        await Scripted(None, stream).greet(end=1, nics=[(3, 0, 16)])

    async with serving(on_infiniband) as port, open_agent() as agent:
        with pytest.raises(anyrdma.UnsupportedError, match="the peer's on InfiniBand"):
            await agent.connect(HOST, port)
