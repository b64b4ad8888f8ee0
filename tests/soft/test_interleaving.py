"""A long message holds up no short one of the other kind, unless the peer is a standard one."""

import random
from itertools import pairwise

import anyio
import pytest
from soft.wiring import carry, operation, pair, settle

from anyrdma import Access, RdmaAttribute, ReadWorkRequest
from anyrdma._model import operations
from anyrdma._soft import wire
from anyrdma.testing import stream_pair

MIB = 1 << 20
LONG = random.Random(0).randbytes(MIB + 1) * 12


def bytes_until_completion(source, target):
    """Carry both ways until ``target`` has a completion, and count what ``source`` sent."""
    count = 0
    while not target.queue.has_completions:
        assert source.outbox or target.outbox
        count += len(source.outbox)
        carry(source, target)
        carry(target, source)
    return count


@pytest.mark.parametrize("crc", [False, True])
def test_short_requests_pass_a_long_response(crc):
    reader, server = pair(step=200_000, crc=crc)
    sink = reader.memory(len(LONG))
    reader.queue.post(1, operation(operations.READ, sink, server.memory(LONG)), True)
    carry(reader, server)
    for wr_id in range(100, 200):
        reader.queue.post_receive(wr_id, reader.memory(4).segments())
        server.queue.send_inline(0, b"", b"ping", False)
    assert bytes_until_completion(server, reader) < 2 * MIB
    assert reader.statuses() == [(wr_id, 0) for wr_id in range(100, 200)]
    settle(reader, server)
    assert reader.statuses() == [(1, 0)]
    assert sink.data == LONG


@pytest.mark.parametrize("long", [operations.WRITE, operations.SEND], ids=["WRITE", "SEND"])
@pytest.mark.parametrize("short", [operations.READ, operations.WRITE], ids=["READ", "confirmation"])
def test_a_short_response_passes_a_long_request(long, short):
    a, b = pair(step=200_000)
    sink = b.memory(len(LONG))
    b.queue.post_receive(9, sink.segments())
    a.queue.post(1, operation(long, a.memory(LONG), sink), True)
    b.queue.post(2, operation(short, b.memory(8), a.memory(8)), True)
    assert bytes_until_completion(a, b) < 2 * MIB
    assert b.statuses() == [(2, 0)]
    settle(a, b)
    assert a.statuses() == [(1, 0)]
    assert sink.data == LONG


def busy_both_ways(extended):
    """Return the control words of what an end sends while it has long work of both kinds."""
    a, b = pair(step=200_000, extended=extended)
    sinks = [b.memory(len(LONG)) for _ in range(3)]
    b.queue.post(1, operation(operations.READ, sinks[0], a.memory(LONG)), True)
    carry(b, a)
    a.queue.post(2, operation(operations.WRITE, a.memory(LONG), sinks[1]), True)
    b.queue.post_receive(3, sinks[2].segments())
    a.queue.send_inline(4, b"", LONG[:MIB], False)
    sent = bytearray()
    while a.outbox or b.outbox:
        sent += a.outbox
        carry(a, b)
        carry(b, a)
    assert [sink.data for sink in sinks] == [LONG, LONG, LONG[:MIB].ljust(len(LONG), b"\0")]
    controls, at = [], 0
    while at < len(sent):
        length, control, word, queue, _, _ = wire.UNTAGGED_HEADER.unpack_from(sent, at)
        controls.append(control)
        if not length:
            length = 14 + queue if control & wire.TAGGED else 18 + word
        at += (length + 9) & ~3
    return controls


def kinds_cut_short(controls):
    """Return the kind of each FPDU that the rest of its message does not follow at once."""
    return [
        first
        for first, second in pairwise(controls)
        if not first & wire.LAST and second & wire.KIND_MASK != first
    ]


def test_long_messages_take_turns_and_an_inline_send_stays_whole():
    cut = kinds_cut_short(busy_both_ways(extended=True))
    assert cut[:20] == [wire.READ_RESPONSE, wire.WRITE] * 10
    assert wire.SEND not in cut


def test_a_standard_peer_gets_whole_messages():
    assert kinds_cut_short(busy_both_ways(extended=False)) == []


def test_a_standard_peer_gets_a_request_between_responses_that_each_fill_a_batch():
    reader, server = pair(step=200_000, extended=False)
    size = 16 * wire.MAX_TAGGED
    for wr_id in range(4):
        read = operation(operations.READ, reader.memory(size), server.memory(size))
        reader.queue.post(wr_id, read, True)
    carry(reader, server)
    reader.queue.post_receive(9, reader.memory(4).segments())
    server.queue.send_inline(0, b"", b"ping", False)
    settle(reader, server)
    assert [wr_id for wr_id, _ in reader.statuses()] == [0, 9, 1, 2, 3]


@pytest.mark.anyio
async def test_a_streams_bytes_pass_a_long_read():
    async with stream_pair() as (client, server):
        near, far = (end.extra(RdmaAttribute.connection) for end in (client, server))
        source = await far.register(b"\1" * (128 * MIB), Access.REMOTE_READ)
        sink = await near.register(copy := bytearray(128 * MIB))
        reading = await near.post(ReadWorkRequest(sink.scatter(), source.remote))
        while not copy[MIB]:
            await anyio.lowlevel.checkpoint()
        await server.send(b"ping")
        assert await client.receive() == b"ping"
        assert not copy[64 * MIB]
        await reading.wait()
        assert copy == source.buffer
