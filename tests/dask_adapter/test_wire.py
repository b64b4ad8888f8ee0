"""Version 2 of the records, pinned, with a plain stream playing the other end."""

import asyncio
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.abc import SocketAttribute
from distributed.comm import CommClosedError
from distributed.protocol import Serialized, dumps
from hypothesis import given, settings
from hypothesis import strategies as st
from stream_helpers import receive_exactly

import anyrdma
from anyrdma import Access, RdmaAttribute, RemoteMemoryRegion
from anyrdma.dask import Backend, _frames

pytestmark = pytest.mark.anyio

LARGE = bytes(range(256)) * 2048
HELLO = bytes.fromhex("444b 02 01 00000001  0000000000000003  a26869")
DONE = bytes.fromhex("444b 02 02 00000000")
RESEND = bytes.fromhex("444b 02 03 00000000")
THREE_FRAMES = bytes.fromhex("444b 02 01 00000003")
OFFERED_LENGTH = bytes.fromhex("8000000000080000")

MESSAGE = [Serialized({"serializer": "opaque"}, [LARGE])]
SMALL_FRAMES = dumps(MESSAGE)[:2]
SMALL_LENGTHS = b"".join(len(frame).to_bytes(8) for frame in SMALL_FRAMES)
BEFORE_REGION = THREE_FRAMES + SMALL_LENGTHS + OFFERED_LENGTH + b"".join(SMALL_FRAMES)
WITHOUT_OFFER = BEFORE_REGION.replace(OFFERED_LENGTH, len(LARGE).to_bytes(8)) + LARGE


@asynccontextmanager
async def comm_and_stream():
    async with anyrdma.listen("127.0.0.1", 0, provider="soft") as listener:
        address = f"127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        comm = await Backend().get_connector().connect(address, deserialize=False)
        try:
            yield comm, await listener.accept()
        finally:
            await comm.close()


async def test_a_small_message_is_the_same_bytes_in_both_directions():
    async with comm_and_stream() as (comm, stream):
        await comm.write("hi")
        assert await receive_exactly(stream, len(HELLO)) == HELLO
        await stream.send(HELLO)
        assert await comm.read() == "hi"


@pytest.mark.parametrize("size", [0, 1, 70_000, 400_000])
async def test_a_frame_that_comes_in_pieces_is_filled_to_its_end_and_no_further(size):
    frame = LARGE[:size]
    frames = dumps([Serialized({"serializer": "opaque"}, [frame])])
    head = _frames.encode_head(_frames.Kind.MESSAGE, [len(each) for each in frames])
    rest = b"".join(frames) + HELLO
    async with comm_and_stream() as (comm, stream):
        for byte in head:
            await stream.send(bytes([byte]))
        for start in range(0, len(rest), 9973):
            await stream.send(rest[start : start + 9973])
        (message,) = await comm.read()
        assert message.frames == [frame]
        assert await comm.read() == "hi"


@pytest.mark.parametrize("answer", [DONE, RESEND], ids=["read", "unread"])
async def test_it_offers_a_large_frame(answer):
    async with comm_and_stream() as (comm, stream):
        write = asyncio.create_task(comm.write(MESSAGE))
        assert await receive_exactly(stream, len(BEFORE_REGION)) == BEFORE_REGION
        remote = RemoteMemoryRegion.from_bytes(await receive_exactly(stream, 24))
        await stream.extra(RdmaAttribute.connection).read_into(
            data := bytearray(len(LARGE)), remote
        )
        assert data == LARGE
        await stream.send(answer)
        if answer == RESEND:
            assert await receive_exactly(stream, len(WITHOUT_OFFER)) == WITHOUT_OFFER
        await write


async def test_it_reads_an_offered_frame():
    async with comm_and_stream() as (comm, stream):
        region = await stream.extra(RdmaAttribute.connection).register(LARGE, Access.REMOTE_READ)
        await stream.send(BEFORE_REGION + region.remote.to_bytes())
        (message,) = await comm.read()
        assert message.frames == [LARGE]
        assert await receive_exactly(stream, 8) == DONE


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"GET / HTTP/1.1\r\n", "not a Dask comm"),
        (b"DK\x01" + HELLO[3:], "speaks version 1.*upgrade"),
        (b"DK\x02\x09" + bytes(4), "kind 9"),
        (b"DK\x02\x01" + b"\xff" * 4, "4294967295 frames"),
        (DONE[:-1] + b"\x01", "kind 2 with 1 frames"),
        (DONE, "out of turn"),
        (RESEND, "out of turn"),
        (HELLO[:8] + b"\x7f" * 8, "no room"),
        (BEFORE_REGION + bytes(24), "RemoteMemoryRegion"),
        (BEFORE_REGION + RemoteMemoryRegion(64, 1, 7).to_bytes(), "differ in length"),
        (HELLO[:-1], "the peer closed"),
    ],
)
async def test_a_bad_record_closes_the_comm_and_says_why(data, reason):
    async with comm_and_stream() as (comm, stream):
        await stream.send(data)
        await stream.send_eof()
        with pytest.raises(CommClosedError, match=reason):
            await comm.read()


async def test_a_peer_is_read_only_one_message_ahead():
    async with comm_and_stream() as (_, stream):
        with anyio.move_on_after(0.2):
            await stream.send(HELLO * 400_000)
        assert stream.statistics().bytes_sent < 3 << 20


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 2**64 - 1), max_size=20))
def test_any_header_survives_a_round_trip(lengths):
    head = _frames.encode_head(_frames.Kind.MESSAGE, lengths)
    assert _frames.decode_header(head[:8]) == (_frames.Kind.MESSAGE, len(lengths))
    assert head[8:] == b"".join(length.to_bytes(8) for length in lengths)
