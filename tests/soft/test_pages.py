"""Equal short READs share a request and a response, and still succeed or fail one by one."""

import random
import struct
from array import array

import pytest
from soft.wiring import PLENTY, End, carry, operation, pair, settle

from anyrdma import Access, WorkStatus
from anyrdma._model.operations import READ, WRITE, paged
from anyrdma._soft import wire

PAGE = 4096
FLUSHED = WorkStatus.WR_FLUSH_ERR.value
REFUSED = WorkStatus.REM_ACCESS_ERR.value


def pages_read(sink, offsets, source, remote_offsets, length):
    here = array("Q", [sink.key.address + offset for offset in offsets])
    there = array("Q", [source.key.address + offset for offset in remote_offsets])
    first = operation(READ, sink.segments(offsets[0], length), source, remote_offsets[0])
    return paged(first, memoryview(here), memoryview(there))


def pages_chain(reader, *pages, first_id=0):
    return reader.queue.encode(first_id, [pages_read(*pages)])


def requested(count, length, remote_offsets=None, **terms):
    """Return the ends and their memory, with a request to fill the sink in the reader's outbox."""
    reader, server = pair(**terms)
    size = count * length
    sink, source = reader.memory(size), server.memory(random.Random(size).randbytes(size))
    offsets = range(0, size, length)
    chain = pages_chain(reader, sink, offsets, source, remote_offsets or offsets, length)
    reader.queue.post_chain(chain)
    return reader, server, sink, source


def failures(first, status, count):
    return [(first, status)] + [(wr_id, FLUSHED) for wr_id in range(first + 1, count)]


@pytest.mark.parametrize("seed", range(40))
def test_pages_land_in_their_places_however_they_are_cut(seed):
    chance = random.Random(seed)
    length = chance.choice([1, 3, 128, 2048, 2049, PAGE, 4099, 32_768, 32_769])
    count = chance.randint(1, min(600, 1_000_000 // length))
    terms = chance.choice([{}, {}, {}, {"long": False}, {"crc": True}, {"extended": False}])
    step = chance.choice([PLENTY, 200_003, 7_001, 1 + count * length // 500])
    reader, server = pair(step=step, reads=chance.choice([1, 4, 128]), **terms)
    size = 2 * count * length
    sink, source = reader.memory(size), server.memory(chance.randbytes(size))
    offsets = chance.sample(range(0, size, length), count)
    remote_offsets = [chance.randint(0, size - length) for _ in offsets]
    expected = bytearray(size)
    for here, there in zip(offsets, remote_offsets, strict=True):
        expected[here : here + length] = source.data[there : there + length]
    chain = pages_chain(reader, sink, offsets, source, remote_offsets, length)
    # Repeating it overflows the queue unless every page gives its slot back.
    for _ in range(min(1 + 1024 // count, 4)):
        sink.data[:] = bytes(size)
        reader.queue.post_chain(chain)
        settle(reader, server)
        assert reader.statuses() == [(count - 1, 0)]
        assert sink.data == expected


def test_a_request_and_its_response_keep_their_bytes():
    reader, server, _, source = requested(2, 3, [3, 0])
    key, address = source.key.rkey, source.key.address
    assert reader.outbox == bytes.fromhex(
        "002e 414e 00000000 00000001 00000001 00000000"
        f"00000001 00000003 {key:08x} {address + 3:016x} {address:016x} 00000000"
    )
    source.data[:] = b"abcdef"
    carry(reader, server)
    assert server.outbox == bytes.fromhex(
        "0014 c142 00000001 0000000000000000 646566 616263 0000 00000000"
    )


def test_a_peer_that_has_not_agreed_gets_ordinary_reads_and_refuses_pages():
    reader, *_ = requested(2, 8, long=False)
    assert [reader.outbox[at + 3] for at in (0, 52)] == [0x41, 0x41]
    server = End(long=False)
    carry(requested(2, 8)[0], server)
    assert wire.describe(wire.Cause.UNEXPECTED_OPCODE) in str(server.queue.failure())


def test_every_page_takes_a_slot():
    with pytest.raises(OSError, match="send queue is full"):
        requested(9, 8, depth=8)


@pytest.mark.parametrize("length", [8, PAGE])
@pytest.mark.parametrize("bad", [0, 1, 63, 64, 299])
@pytest.mark.parametrize("side", ["before", "after"])
def test_the_first_page_out_of_bounds_is_the_one_that_fails(length, bad, side):
    remote_offsets = list(range(0, 300 * length, length))
    remote_offsets[bad] = -1 if side == "before" else 299 * length + 1
    reader, server, sink, source = requested(300, length, remote_offsets)
    settle(reader, server)
    assert reader.statuses() == failures(bad, REFUSED, 300)
    assert sink.data == source.data[: bad * length].ljust(300 * length, b"\0")
    assert wire.describe(wire.Cause.SOURCE_OUT_OF_BOUNDS) in str(server.queue.failure())


def test_nothing_after_a_refused_page_takes_effect():
    reader, server, _, _ = requested(2, PAGE, [0, 2 * PAGE])
    target = server.memory(1)
    reader.queue.post(2, operation(WRITE, reader.memory(b"!"), target), True)
    settle(reader, server)
    assert reader.statuses() == failures(1, REFUSED, 3)
    assert target.data == b"\0"


def test_pages_need_the_right_to_read_and_to_be_written():
    for near, far, status in [
        (Access.LOCAL_WRITE, Access.LOCAL_WRITE | Access.REMOTE_WRITE, REFUSED),
        (Access.REMOTE_READ, Access.REMOTE_READ, WorkStatus.LOC_PROT_ERR.value),
    ]:
        reader, server = pair()
        sink, source = reader.memory(2, near), server.memory(b"ab", far)
        reader.queue.post_chain(pages_chain(reader, sink, [0, 1], source, [0, 1], 1))
        settle(reader, server)
        assert reader.statuses() == failures(0, status, 2)
        assert sink.data == bytes(2)


def test_pages_stop_when_their_source_is_deregistered():
    reader, server, sink, source = requested(1000, PAGE, reads=128, step=100_000)
    lent = bytes(source.data)
    carry(reader, server)
    source.key.close()
    source.data[:] = b"\xff" * len(lent)
    settle(reader, server)
    statuses = reader.statuses()
    done, _ = statuses[0]
    assert 0 < done < 1000
    assert statuses == failures(done, REFUSED, 1000)
    assert sink.data == lent[: done * PAGE].ljust(len(lent), b"\0")


def test_a_response_that_is_broken_off_flushes_the_pages_that_it_lacks():
    reader, server = pair()
    sink, source = reader.memory(4 * PAGE), server.memory(4 * PAGE)
    offsets = range(0, 4 * PAGE, PAGE)
    write = operation(WRITE, reader.memory(1), source)
    pages = pages_read(sink, offsets, source, offsets, PAGE)
    reader.queue.post_chain(reader.queue.encode(0, [write, pages]))
    carry(reader, server)
    reader.feed(server.outbox[: 2 * PAGE + 100])
    reader.queue.end(None)
    assert reader.statuses() == [(3, FLUSHED), (4, FLUSHED)]


def test_a_later_write_does_not_overtake_short_pages():
    reader, server, sink, source = requested(40, 2048, reads=16)
    lent = bytes(source.data)
    reader.queue.post(40, operation(WRITE, reader.memory(len(lent)), source), True)
    settle(reader, server)
    assert reader.statuses() == [(39, 0), (40, 0)]
    assert (sink.data, source.data) == (lent, bytes(len(lent)))


def request(number, length, count, extra=b""):
    body = wire.PAGES_BODY.pack(1, length, 1) + struct.pack(">Q", 0) * count + extra
    size, control = wire.UNTAGGED_OVERHEAD + len(body), wire.PAGES_REQUEST | wire.LAST
    return wire.UNTAGGED_HEADER.pack(size, control, 0, 1, number, 0) + body + bytes(4)


@pytest.mark.parametrize(
    "data",
    [
        request(1, 1, 0),
        request(1, 0, 1),
        request(1, 1, 257),
        request(1, 1025, 256),
        request(1, 1, 1, bytes(4)),
    ],
    ids=["no pages", "empty pages", "too many", "too long", "ragged"],
)
def test_a_request_beyond_the_limits_is_refused(data):
    server = End()
    server.feed(data)
    assert wire.describe(wire.Cause.MALFORMED_MESSAGE) in str(server.queue.failure())


def test_requests_for_pages_count_against_the_depth():
    reader, server = End(reads=3), End(reads=2)
    sink, source = reader.memory(PAGE), server.memory(PAGE)
    reader.queue.post_chain(pages_chain(reader, sink, [0] * 129, source, [0] * 129, PAGE))
    carry(reader, server)
    assert wire.describe(wire.Cause.NO_BUFFER) in str(server.queue.failure())
