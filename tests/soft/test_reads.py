"""Long READs come in long FPDUs, and short ones are read from the socket together."""

import random

import pytest
from soft.wiring import PLENTY, End, carry, operation, pair, settle

from anyrdma import WorkStatus
from anyrdma._model.operations import FETCH_ADD, READ, WRITE
from anyrdma._soft import wire

FULL = wire.MAX_TAGGED
FRAME = FULL + 20
PAGE = 4096
PAGE_FRAME = PAGE + 20
REQUEST = wire.UNTAGGED_HEADER.size + wire.READ_BODY.size + 4
FLUSHED = WorkStatus.WR_FLUSH_ERR.value


def noise(size):
    return random.Random(size).randbytes(size)


def post_reads(reader, sink, source, lengths):
    """Post, all at once, READs that fill the sink from its start."""
    works, at = [], 0
    for wr_id, length in enumerate(lengths):
        works.append((wr_id, operation(READ, sink.segments(at, length), source, at), True, None))
        at += length
    reader.queue._submit(works, len(works))


def requested(lengths, **terms):
    """Return a reader and a server, with the requests still in the reader's outbox."""
    reader, server = pair(**{"reads": 128, **terms})
    sink, source = reader.memory(sum(lengths)), server.memory(noise(sum(lengths)))
    post_reads(reader, sink, source, lengths)
    return reader, server, sink, source


def answered(lengths, **terms):
    """Return a reader, its sink, and the responses that it awaits."""
    reader, server, sink, _ = requested(lengths, **terms)
    carry(reader, server)
    while server.stalled:
        server.queue.transmit()
    return reader, sink, bytearray(server.outbox)


@pytest.mark.parametrize("step", [PLENTY, 200_003, FRAME, 7_001])
@pytest.mark.parametrize(
    "terms", [{}, {"long": False}, {"crc": True}, {"extended": False}], ids=str
)
def test_reads_of_every_length_arrive_intact_however_they_are_cut(step, terms):
    lengths = [0, 1, 2, 3, 2049, PAGE, 4099, 16_383, 16_385] * 20 + [PAGE] * 300
    lengths += [FULL, FULL + 1, 2 * FULL, 2 * FULL + 1, 16 * FULL, 17 * FULL, 40 * FULL + 7]
    random.Random(step).shuffle(lengths)
    reader, server, sink, source = requested(lengths, step=step, **terms)
    settle(reader, server)
    assert reader.statuses() == [(wr_id, 0) for wr_id in range(len(lengths))]
    assert sink.data == source.data


def test_a_long_response_keeps_its_bytes():
    _, _, data = answered([(1 << 20) + 70_000])
    assert [data[at : at + 16].hex(" ", -4) for at in (0, (1 << 20) + 20)] == [
        "00008142 00000001 00100000 00000000",
        "0000c142 00000001 00011170 00100000",
    ]


@pytest.mark.parametrize("terms", [{"long": False}, {"extended": False}], ids=str)
def test_any_other_peer_gets_ordinary_frames(terms):
    _, _, data = answered([3 * FULL], **terms)
    starts = [data[at : at + 3].hex() for at in range(0, len(data), FRAME)]
    assert starts == ["fffe81", "fffe81", "fffec1"]


def test_an_ordinary_response_is_taken_where_a_long_one_could_come():
    reader, sink, _ = answered([4 * FULL])
    reader.feed(answered([4 * FULL], long=False)[2])
    assert reader.statuses() == [(0, 0)]
    assert sink.data == noise(4 * FULL)


def test_a_long_response_may_be_split_anywhere_around_its_ends():
    for cut in *range(1, 24), *range(-150, -90):
        reader, sink, data = answered([4 * FULL + 1, 100])
        reader.feed(data[:cut])
        reader.feed(data[cut:])
        assert reader.statuses() == [(0, 0), (1, 0)]
        assert sink.data == noise(4 * FULL + 101)


@pytest.mark.parametrize("lengths", [[16 * FULL], [PAGE] * 128], ids=["long", "pages"])
def test_responses_are_read_in_few_calls(lengths):
    (reader, _, data), calls = answered(lengths), []
    read = reader.recvmsg_into
    reader.recvmsg_into = lambda buffers: calls.append(None) or read(buffers)
    reader.feed(data)
    assert reader.statuses() == [(wr_id, 0) for wr_id in range(len(lengths))]
    assert len(calls) <= 4


def test_a_response_that_is_longer_than_its_read_stays_out_of_other_memory():
    *_, data = answered([8 * FULL])
    reader = End()
    sink = reader.memory(8 * FULL)
    reader.queue.post(0, operation(READ, sink.segments(0, 4 * FULL)), True)
    reader.feed(data)
    assert reader.statuses() == [(0, WorkStatus.BAD_RESP_ERR.value)]
    assert not any(sink.data[4 * FULL :])


@pytest.mark.parametrize("length", [PAGE, 3 * FULL])
def test_responses_may_be_scattered(length):
    reader, server = pair()
    source, sinks = server.memory(noise(length)), [reader.memory(length) for _ in range(3)]
    for wr_id, sink in enumerate(sinks):
        segments = sink.segments(100) + sink.segments(0, 100)
        reader.queue.post(wr_id, operation(READ, segments, source), True)
    settle(reader, server)
    assert [sink.data for sink in sinks] == [source.data[-100:] + source.data[:-100]] * 3


@pytest.mark.parametrize("field", [1, 7, 15], ids=["length", "stag", "offset"])
def test_a_wrong_response_among_pages_fails_its_read(field):
    reader, sink, data = answered([PAGE] * 4)
    data[2 * PAGE_FRAME + field] ^= 4
    reader.feed(data)
    bad = WorkStatus.BAD_RESP_ERR.value
    assert reader.statuses() == [(0, 0), (1, 0), (2, bad), (3, FLUSHED)]
    assert not any(sink.data[2 * PAGE :])


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        (1, wire.Cause.MALFORMED_MESSAGE),
        (11, wire.Cause.MALFORMED_MESSAGE),
        (15, wire.Cause.WRONG_SEQUENCE_NUMBER),
        (19, wire.Cause.MALFORMED_MESSAGE),
        (39, wire.Cause.INVALID_SOURCE_KEY),
        (40, wire.Cause.SOURCE_OUT_OF_BOUNDS),
    ],
    ids=["length", "queue", "number", "offset", "key", "address"],
)
def test_a_wrong_request_among_pages_is_refused(field, cause):
    reader, server, sink, _ = requested([PAGE] * 4)
    reader.outbox[2 * REQUEST + field] ^= 1
    settle(reader, server)
    assert wire.describe(cause) in str(server.queue.failure())
    assert not any(sink.data[2 * PAGE :])


def test_pages_beyond_the_depth_are_refused():
    reader, server = End(reads=5), End(reads=4)
    post_reads(reader, reader.memory(5 * PAGE), server.memory(5 * PAGE), [PAGE] * 5)
    carry(reader, server)
    assert wire.describe(wire.Cause.NO_BUFFER) in str(server.queue.failure())


def test_pages_stop_when_their_source_is_deregistered():
    reader, server, sink, source = requested([30_000] * 100, step=100_000)
    carry(reader, server)
    source.key.close()
    source.data[:] = b"\xff" * len(source.data)
    settle(reader, server)
    statuses = [status for _, status in reader.statuses()]
    done = statuses.index(WorkStatus.REM_ACCESS_ERR.value)
    assert statuses[:done] == [0] * done
    assert sink.data == noise(3_000_000)[: done * 30_000].ljust(3_000_000, b"\0")


def test_short_reads_keep_their_place_among_writes_and_atomics():
    reader, server = pair(reads=128)
    word, sink = server.memory(8), reader.memory(40)
    ones = reader.memory(wire.HOST_WORD.pack(100))
    operations = [
        operation(READ, sink.segments(0, 8), word),
        operation(FETCH_ADD, sink.segments(8, 8), word, operand=1),
        operation(READ, sink.segments(16, 8), word),
        operation(READ, sink.segments(24, 8), word),
        operation(WRITE, ones, word),
        operation(READ, sink.segments(32, 8), word),
    ]
    reader.queue.post_chain(reader.queue.encode(0, operations))
    settle(reader, server)
    assert reader.statuses() == [(5, 0)]
    assert memoryview(sink.data).cast("Q").tolist() == [0, 0, 1, 1, 100]
