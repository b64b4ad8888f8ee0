"""Two ends in memory, however the bytes are cut."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from soft.wiring import ALL, End, carry, operation, pair, settle

from anyrdma import Capability, UnsupportedError, WorkStatus
from anyrdma._model import operations as op
from anyrdma._soft.wire import EARLY_LIMIT

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
sizes = st.sampled_from([0, 1, 2, 3, 2048, 2049, 4100, 65517, 65518, 65520, 65521, 140_000])
requests = st.lists(
    st.tuples(st.booleans(), st.sampled_from(range(5)), sizes, st.booleans()), max_size=10
)


def in_two(memory, length):
    return memory.segments(0, length // 3) + memory.segments(length // 3, length - length // 3)


@quick
@given(requests, st.sampled_from([331, 4099, 65543, 1 << 30]), st.booleans(), st.booleans())
def test_any_mix_of_requests_moves_its_bytes(plan, step, crc, extended):
    ends = pair(step=step, crc=crc, extended=extended, reads=2)
    expected, copies, late = ([], []), [], ([], [])
    for wr_id, (side, opcode, size, early) in enumerate(plan):
        if not extended and opcode != op.READ:
            opcode &= ~1
        here, there = ends[side], ends[not side]
        data = random.Random(wr_id).randbytes(size + 1)
        local = here.memory(size + 1 if opcode == op.READ else data)
        remote = there.memory(data if opcode == op.READ else size + 1)
        copies.append((local if opcode == op.READ else remote, data[:size] + b"\0"))
        if opcode not in (op.WRITE, op.READ):
            receive = 100 + wr_id, in_two(remote, size)
            if early or late[not side]:
                late[not side].append(receive)
            else:
                there.queue.post_receive(*receive)
            immediate = None if opcode == op.SEND else wr_id
            notice = 100 + wr_id, 0, size, immediate, opcode == op.WRITE_WITH_IMMEDIATE
            expected[not side].append(notice)
        here.queue.post(wr_id, operation(opcode, in_two(local, size), remote, 0, wr_id), True)
        expected[side].append((wr_id, 0, 0, None, False))
        carry(here, there)
    for end, receives in zip(ends, late, strict=True):
        for receive in receives:
            end.queue.post_receive(*receive)
    settle(*ends)
    for end, wanted in zip(ends, expected, strict=True):
        assert by_queue(end.queue.poll()) == by_queue(wanted)
    assert all(memory.data == data for memory, data in copies)


def by_queue(completions):
    return sorted(completions, key=lambda completion: completion[0] >= 100)


def traffic(a, target):
    for opcode in range(7):
        a.queue.post(opcode, operation(opcode, a.memory(b"x" * 8), target), True)
    return bytearray(a.outbox)


@settings(quick, max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=4))
def test_damage_never_raises_or_reaches_other_memory(damage):
    a, b = pair(reads=8)
    whole = bytearray(24)
    target = b.memory(8)
    target.key = b.domain.register(memoryview(whole)[8:16], ALL)
    for wr_id in range(2):
        b.queue.post_receive(wr_id, target.segments())
    data = traffic(a, target)
    for index, value in damage:
        data[index % len(data)] = value
    b.feed(data)
    assert whole[:8] + whole[16:] == bytes(16)
    assert b.ended == (b.queue.failure() is not None)


def test_a_write_may_arrive_one_byte_at_a_time():
    a, b = pair(step=1)
    source, target = a.memory(random.Random(0).randbytes(4201)), b.memory(4201)
    b.queue.post_receive(9, ())
    a.queue.post(1, operation(op.WRITE_WITH_IMMEDIATE, source, target, operand=5), True)
    settle(a, b)
    assert target.data == source.data
    assert (a.statuses(), b.queue.poll()) == ([(1, 0)], [(9, 0, 4201, 5, True)])


def test_a_wrong_crc_places_nothing():
    a, b = pair(crc=True)
    target = b.memory(9000)
    a.queue.post(1, operation(op.WRITE, a.memory(b"x" * 9000), target), False)
    a.outbox[100] ^= 1
    settle(a, b)
    assert target.data == bytes(9000)
    assert "wrong crc" in str(a.queue.failure())


def test_an_early_send_completes_only_when_it_is_received():
    a, b = pair()
    a.queue.send_inline(1, b"he", b"llo", True)
    settle(a, b)
    assert a.statuses() == []
    sink = b.memory(5)
    b.queue.post_receive(2, sink.segments())
    settle(a, b)
    assert (a.statuses(), b.statuses(), sink.data) == ([(1, 0)], [(2, 0)], b"hello")


def test_a_sender_without_credit_waits_and_still_answers_reads():
    a, b = pair()
    source = a.memory(random.Random(0).randbytes(2 * EARLY_LIMIT + 5))
    a.queue.post(1, operation(op.SEND, source), True)
    settle(a, b)
    sink = b.memory(len(source.data))
    b.queue.post(2, operation(op.READ, sink.segments(0, 100_000), source), True)
    settle(a, b)
    assert (a.statuses(), b.statuses()) == ([], [(2, 0)])
    b.queue.post_receive(3, sink.segments())
    settle(a, b)
    assert (a.statuses(), b.statuses()) == ([(1, 0)], [(3, 0)])
    assert sink.data == source.data


@pytest.mark.parametrize("signalled", [False, True])
def test_a_flood_of_empty_sends_waits(signalled):
    count = 20_000
    a, b = pair(depth=count)
    for wr_id in range(count):
        a.queue.send_inline(wr_id, b"", b"", signalled)
    settle(a, b)
    for wr_id in range(count):
        b.queue.post_receive(wr_id, ())
    settle(a, b)
    assert b.statuses() == [(wr_id, 0) for wr_id in range(count)]
    assert len(a.statuses()) == count * signalled


def test_an_inline_send_does_not_borrow_its_payload():
    a, b = pair(step=1000)
    payload, sink = bytearray(b"x" * 9000), b.memory(18_000)
    for wr_id in range(2):
        b.queue.post_receive(wr_id, sink.segments(9000 * wr_id, 9000))
        a.queue.send_inline(wr_id, b"", memoryview(payload), False)
    payload.clear()
    settle(a, b)
    assert sink.data == b"x" * 18_000


def test_closing_tells_the_peer_what_took_effect():
    a, b = pair()
    b.queue.post_receive(9, ())
    a.queue.send_inline(1, b"", b"", True)
    b.feed(a.outbox[:24])
    b.queue.disconnect()
    a.feed(b.outbox)
    assert a.statuses() == [(1, WorkStatus.SUCCESS)]


def test_with_a_standard_peer_the_passive_side_speaks_second():
    a, b = End(extended=False), End(extended=False, first=False)
    assert b.queue.capabilities == Capability(0)
    with pytest.raises(UnsupportedError):
        b.queue.post(1, operation(op.SEND_WITH_IMMEDIATE), True)
    b.queue.send_inline(1, b"", b"hi", True)
    assert not b.outbox
    a.queue.post(2, operation(op.WRITE), False)
    carry(a, b)
    assert b"hi" in b.outbox
    assert b.statuses() == [(1, 0)]
