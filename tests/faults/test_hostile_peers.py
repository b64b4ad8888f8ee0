"""A peer that breaks the rules of ``soft`` loses its own connection, and nobody else's."""

import logging
import random
import tracemalloc
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteStream
from soft.wiring import End
from stream_helpers import KIB, MIB, assert_joined, receive_all

import anyrdma
from anyrdma import Access, Options
from anyrdma._soft import mpa, wire
from anyrdma._soft.mpa import REPLY_KEY, REQUEST_KEY, Frame, FrameReader
from anyrdma._soft.wire import Cause
from anyrdma._stream import wire as protocol
from anyrdma._stream.wire import Greeting

pytestmark = pytest.mark.anyio

HOST = "127.0.0.1"
#: Far below every timeout of the listener's, so that none of them can be what ends a peer.
PROMPTLY = 10
PATIENT = Options(handshake_timeout=3600, stream_window=64 * KIB)
GREETING = Greeting(8, 4096, 64 * KIB).to_bytes()
OPEN = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_READ | Access.REMOTE_ATOMIC


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Leave out uvloop: the provider reads its own sockets, whatever the loop."""
    return request.param


def fpdu(header, payload):
    return header + payload + wire.TRAILERS[len(payload) & 3]


def untagged(kind, queue, number, body, *, offset=0, last=wire.LAST):
    length = wire.UNTAGGED_OVERHEAD + len(body)
    return fpdu(wire.UNTAGGED_HEADER.pack(length, kind | last, 0, queue, number, offset), body)


def send(number, body, **fields):
    return untagged(wire.SEND, wire.SEND_QUEUE, number, body, **fields)


def write(rkey, address, data=b"intruder"):
    length = wire.TAGGED_OVERHEAD + len(data)
    return fpdu(wire.TAGGED_HEADER.pack(length, wire.WRITE | wire.LAST, rkey, address), data)


def read(rkey, address, length=8, number=1):
    body = wire.READ_BODY.pack(number, 0, length, rkey, address)
    return untagged(wire.READ_REQUEST, wire.REQUEST_QUEUE, number, body)


def add(rkey, address):
    body = wire.ATOMIC_BODY.pack(wire.FETCH_ADD, 1, rkey, address, 1, 0, 0, wire.U64)
    return untagged(wire.ATOMIC_REQUEST, wire.REQUEST_QUEUE, 1, body)


def acknowledge(credit, progress):
    body = wire.ACKNOWLEDGE_BODY.pack(credit, progress)
    return untagged(wire.ACKNOWLEDGE, wire.RESPONSE_QUEUE, 1, body)


def message(kind, data=b"", *, slots=0, window=0, version=2):
    return protocol.HEADER.pack(version, kind, slots, window) + data


def terminate(cause, progress=0):
    body = wire.EXTENDED_TERMINATE_BODY.pack(cause, 0, progress)
    return untagged(wire.TERMINATE, wire.TERMINATE_QUEUE, 1, body)


class Server:
    """A stream listener, and an acceptor beside it."""

    def __init__(self, fabric, listener, acceptor):
        self.fabric = fabric
        self.listener = listener
        self.acceptor = acceptor
        self.port = listener.extra(SocketAttribute.local_port)

    async def honest_pair(self):
        return await self.fabric.connect(HOST, self.port), await self.listener.accept()

    @asynccontextmanager
    async def raw_stream(self):
        """Yield a TCP client that has got as far as a stream, and the listener's end of that."""
        async with await anyio.connect_tcp(HOST, self.port) as peer:
            await peer.send(mpa.request(16, False, GREETING))
            await take_reply(peer)
            await peer.send(send(1, message(protocol.HELLO)))
            yield peer, await self.listener.accept()

    @asynccontextmanager
    async def raw_connection(self):
        """The same for a connection."""
        port = self.acceptor.extra(SocketAttribute.local_port)
        async with await anyio.connect_tcp(HOST, port) as peer:
            await peer.send(mpa.request(16, False, b""))
            connection = await (await self.acceptor.next_incoming()).accept()
            await take_reply(peer)
            yield peer, connection


@asynccontextmanager
async def serving(options=PATIENT):
    """Yield a server, and check afterwards that an old client and a new one are both served."""
    with anyio.fail_after(PROMPTLY):
        async with anyrdma.open_fabric(provider="soft") as fabric:
            listener = await fabric.listen(HOST, 0, options)
            server = Server(fabric, listener, await fabric.create_acceptor(HOST, 0, options))
            bystanders = await server.honest_pair()
            yield server
            await assert_joined(*bystanders)
            await assert_joined(*await server.honest_pair())


async def take_reply(peer):
    reader = FrameReader(REPLY_KEY)
    while reader.feed(await peer.receive(reader.wanted)) is None:
        pass


async def until_hung_up(peer):
    data = bytearray()
    # A socket that is closed with unread input resets its peer.
    with suppress(anyio.BrokenResourceError):
        async for chunk in peer:
            data += chunk
    return bytes(data)


def cases(**named):
    return [pytest.param(*values, id=name) for name, values in named.items()]


@pytest.mark.parametrize(
    ("opening", "reason"),
    cases(
        http=(b"GET / HTTP/1.1\r\n\r\n", "does not speak iWARP"),
        one_byte=(b"\x16", "does not speak iWARP"),
        noise=(random.Random(0).randbytes(4096), "does not speak iWARP"),
        a_reply=(Frame(0, 1, None, b"").encode(REPLY_KEY), "does not speak iWARP"),
        mpa_version=(Frame(0, 9, None, b"").encode(REQUEST_KEY), "MPA revision 9"),
        oversized=(REQUEST_KEY + b"\0\1\xff\xff", "65535 bytes of private data"),
        markers=(Frame(0x80, 1, None, GREETING).encode(REQUEST_KEY), "MPA markers"),
        no_greeting=(mpa.request(16, False, b""), "no stream greeting"),
        stream_version=(mpa.request(16, False, b"ARDS\0" + GREETING[5:]), "version 0"),
        no_slots=(mpa.request(16, False, Greeting(0, 99, 9).to_bytes()), "offers 0 slots"),
    ),
)
async def test_a_bad_opening_is_turned_away_and_the_log_says_why(opening, reason, caplog):
    async with serving() as server, await anyio.connect_tcp(HOST, server.port) as peer:
        port = peer.extra(SocketAttribute.local_port)
        await peer.send(opening)
        await until_hung_up(peer)
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert f"turned {HOST}:{port} away" in record.message
    assert reason in record.message


async def test_a_truncated_opening_is_dropped_when_the_peer_stops(caplog):
    caplog.set_level(logging.INFO, "anyrdma")
    opening = mpa.request(16, False, GREETING)
    lengths = 0, 1, 19, 20, len(opening) - 1
    async with serving() as server:
        for length in lengths:
            async with await anyio.connect_tcp(HOST, server.port) as peer:
                if length:
                    await peer.send(opening[:length])
                await peer.send_eof()
                assert await until_hung_up(peer) == b""
    assert caplog.text.count("hung up during the handshake") == len(lengths)
    assert {record.levelno for record in caplog.records} == {logging.INFO}


async def test_silent_clients_hold_up_nobody():
    peers = []
    try:
        async with serving() as server:
            for index in range(50):
                peers.append(await anyio.connect_tcp(HOST, server.port))
                if index % 2:
                    await peers[-1].send(REQUEST_KEY)
    finally:
        for peer in peers:
            await peer.aclose()


async def test_a_silent_client_is_dropped_in_time(caplog):
    async with serving() as server:
        hasty = await server.fabric.listen(HOST, 0, Options(handshake_timeout=0.05))
        async with await anyio.connect_tcp(HOST, hasty.extra(SocketAttribute.local_port)) as peer:
            port = peer.extra(SocketAttribute.local_port)
            assert await until_hung_up(peer) == b""
    assert f"turned {HOST}:{port} away: it connected and said nothing" in caplog.text


@pytest.mark.parametrize(
    ("frames", "cause"),
    cases(
        zeros=(bytes(64), Cause.MALFORMED_MESSAGE),
        ones=(b"\xff" * 64, Cause.UNEXPECTED_OPCODE),
        ddp_version=(untagged(wire.SEND ^ 0x0300, 0, 1, b""), Cause.UNEXPECTED_OPCODE),
        rdmap_version=(untagged(wire.SEND ^ 0x00C0, 0, 1, b""), Cause.UNEXPECTED_OPCODE),
        queue=(untagged(wire.SEND, 9, 1, b""), Cause.INVALID_QUEUE),
        sequence=(send(2, b""), Cause.WRONG_SEQUENCE_NUMBER),
        far_offset=(send(1, b"x", offset=wire.U32), Cause.WRONG_MESSAGE_OFFSET),
        # Only the header is sent: nothing may wait for the rest.
        oversized=(b"\xff\xff" + read(0, 0)[2:20], Cause.MALFORMED_MESSAGE),
        invented_credit=(acknowledge(1, 0), Cause.MALFORMED_MESSAGE),
        invented_progress=(acknowledge(0, 1), Cause.MALFORMED_MESSAGE),
        unasked_response=(
            fpdu(wire.TAGGED_HEADER.pack(15, wire.READ_RESPONSE | wire.LAST, 1, 0), b"x"),
            Cause.UNEXPECTED_OPCODE,
        ),
    ),
)
async def test_a_bad_frame_is_terminated(frames, cause):
    async with serving() as server, server.raw_connection() as (peer, connection):
        await peer.send(frames)
        assert await until_hung_up(peer) == terminate(cause)
        await connection.wait_closed()


@pytest.mark.parametrize("length", [1, 21, 6000, -1])
async def test_a_truncated_frame_is_not_taken_for_the_end_of_the_stream(length):
    async with serving() as server, server.raw_stream() as (peer, stream):
        await peer.send(send(2, message(protocol.DATA, bytes(9000)))[:length])
        await peer.send_eof()
        with pytest.raises(anyio.BrokenResourceError):
            await receive_all(stream)


@pytest.mark.parametrize(
    ("messages", "reason"),
    cases(
        short=([b"x"], "only 1 bytes"),
        version=([message(protocol.DATA, b"x", version=1)], "version 1"),
        kind=([message(7)], "kind 7"),
        invented_slots=([message(protocol.CREDIT, slots=1)], "more credit"),
        invented_window=([message(protocol.CREDIT, window=1)], "more credit"),
        beyond_window=([message(protocol.DATA, bytes(15 * KIB))] * 5, "its window allows"),
        second_hello=([message(protocol.HELLO)], "hello once"),
        beyond_slot=([message(protocol.DATA, bytes(65_500))], "LOC_LEN_ERR"),
    ),
)
async def test_a_bad_stream_message_aborts_that_stream(messages, reason):
    async with serving() as server, server.raw_stream() as (peer, stream):
        await peer.send(b"".join(send(number, body) for number, body in enumerate(messages, 2)))
        await until_hung_up(peer)
        with pytest.raises(anyio.BrokenResourceError) as caught:
            await receive_all(stream)
        assert reason in str(caught.value.__cause__)


@pytest.mark.parametrize("request_", [write, read, add])
@pytest.mark.parametrize("trick", ["guessed", "revoked", "anothers", "unshared", "beyond"])
async def test_a_key_opens_only_what_it_was_given_for(trick, request_):
    secret = bytearray(b"a secret" * 8)
    async with (
        serving() as server,
        server.raw_connection() as (_, neighbour),
        server.raw_connection() as (peer, connection),
    ):
        owner = neighbour if trick == "anothers" else connection
        region = await owner.register(secret, Access.LOCAL_WRITE if trick == "unshared" else OPEN)
        rkey, address = region.remote.rkey, region.remote.address
        cause = Cause.INVALID_KEY if request_ is write else Cause.INVALID_SOURCE_KEY
        if trick == "guessed":
            rkey ^= 1
        elif trick == "revoked":
            await region.aclose()
        elif trick == "unshared":
            cause = Cause.MISSING_ACCESS_RIGHT
        elif trick == "beyond":
            address += len(secret)
            cause = Cause.OUT_OF_BOUNDS if request_ is write else Cause.SOURCE_OUT_OF_BOUNDS
        # One wrong guess is the last, so the right key behind it opens nothing.
        await peer.send(request_(rkey, address) + write(rkey ^ (trick == "guessed"), address))
        assert await until_hung_up(peer) == terminate(cause)
    assert secret == b"a secret" * 8


async def test_a_key_that_is_revoked_in_mid_write_takes_no_more():
    memory = bytearray(20_000)
    async with serving() as server, server.raw_connection() as (peer, connection):
        region = await connection.register(memory, OPEN)
        frame = write(region.remote.rkey, region.remote.address, b"x" * len(memory))
        # The answer to the READ shows that the start of the WRITE, sent with it, has been read.
        await peer.send(read(0, 0, 0) + frame[:116])
        await BufferedByteStream(peer).receive_exactly(20)
        await region.aclose()
        await peer.send(frame[116:])
        assert await until_hung_up(peer) == terminate(Cause.INVALID_KEY, progress=1)
    assert memory == b"x" * 100 + bytes(19_900)


@pytest.fixture
def peak_memory():
    """Give a function that starts measuring, and returns one that reads the peak."""

    def start():
        tracemalloc.start()
        return lambda: tracemalloc.get_traced_memory()[1]

    yield start
    tracemalloc.stop()


async def test_huge_reads_that_are_never_collected_hold_little(peak_memory):
    async with serving() as server, server.raw_connection() as (peer, connection):
        remote = (await connection.register(bytearray(64 * MIB), OPEN)).remote
        honest = await server.honest_pair()
        requests = [read(remote.rkey, remote.address, remote.length, n) for n in range(1, 18)]
        peak = peak_memory()
        await peer.send(b"".join(requests[:16]))
        await peer.receive(1)
        await assert_joined(*honest)
        # That was all that the READ depth allows.
        await peer.send(requests[16])
        await connection.wait_closed()
        assert peak() < 4 * MIB


@pytest.mark.parametrize("length", [0, 8])
async def test_a_flood_of_reads_is_terminated(length):
    async with serving() as server, server.raw_connection() as (peer, connection):
        remote = (await connection.register(bytearray(8), OPEN)).remote
        flood = [read(remote.rkey, remote.address, length, n) for n in range(1, 301)]
        # A SEND without a receive holds back the responses, however the flood is cut up.
        await peer.send(send(1, b"") + b"".join(flood))
        assert await until_hung_up(peer) == terminate(Cause.NO_BUFFER)


async def test_an_endless_message_is_cut_off(peak_memory):
    piece = bytes(60_000)
    async with serving() as server, server.raw_connection() as (peer, connection):
        peak = peak_memory()
        with suppress(anyio.BrokenResourceError):
            for offset in range(0, 4 * wire.EARLY_LIMIT, len(piece)):
                await peer.send(send(1, piece, offset=offset, last=0))
        await connection.wait_closed()
        assert peak() < 2 * wire.EARLY_LIMIT


def test_a_sender_that_reads_no_acknowledgements_cannot_run_up_credit():
    """What it is owed would otherwise outgrow the field that returns it."""
    end = End()
    end.capacity = 0
    end.queue.send_inline(0, b"", b"", False)
    sink = end.memory(60_000)
    within_credit = wire.EARLY_LIMIT // (len(sink.data) + wire.MESSAGE_COST)
    for number in range(1, within_credit + 2):
        assert not end.ended
        end.queue.post_receive(number, sink.segments())
        end.feed(send(number, bytes(len(sink.data))))
    assert "no buffer" in str(end.queue.failure())
