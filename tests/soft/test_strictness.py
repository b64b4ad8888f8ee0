"""What hardware refuses, soft refuses, and with the same status."""

import errno
import mmap
import sys

import pytest
from soft.wiring import ALL, End, Registered, carry, operation, pair, settle

from anyrdma import Access, RdmaError
from anyrdma import WorkStatus as Status
from anyrdma._model import operations as op
from anyrdma._soft.memory import SoftDomain
from anyrdma._soft.wire import EARLY_LIMIT

RIGHTS = {
    op.WRITE: Access.REMOTE_WRITE,
    op.WRITE_WITH_IMMEDIATE: Access.REMOTE_WRITE,
    op.READ: Access.REMOTE_READ,
    op.FETCH_ADD: Access.REMOTE_ATOMIC,
}


@pytest.mark.parametrize("opcode", RIGHTS)
@pytest.mark.parametrize("fault", ["lkey", "closed", "domain", "before", "beyond", "right"])
def test_exactly_the_bad_request_fails(opcode, fault):
    a, b = pair()
    good, local = b.memory(200_000), a.memory(b"x" * 8)
    access = ALL & ~RIGHTS[opcode] if fault == "right" else ALL
    bad = Registered(SoftDomain() if fault == "domain" else b.domain, 15, access)
    place = (bad.key.address, bad.key.lkey) if fault == "lkey" else None
    request = operation(
        opcode, local, bad, {"before": -8, "beyond": 8}.get(fault, 0), 1, place=place
    )
    if fault == "closed":
        bad.key.close()
    a.queue.post(1, operation(op.READ, a.memory(200_000), good), True)
    a.queue.post(2, operation(op.WRITE, local, good), False)
    a.queue.post(3, request, False)
    a.queue.post(4, operation(op.WRITE, local, good, 8), False)
    settle(a, b)
    assert a.statuses() == [(1, 0), (3, Status.REM_ACCESS_ERR), (4, Status.WR_FLUSH_ERR)]
    assert (good.data[:16], bad.data) == (b"x" * 8 + bytes(8), bytes(15))
    assert "refused" in str(b.queue.failure())


@pytest.mark.parametrize("early", [False, True])
def test_a_send_that_is_too_long_fails_at_both_ends(early):
    a, b = pair()
    for wr_id, data in enumerate([b"fits", b"too long", b"next"]):
        a.queue.send_inline(wr_id, b"", data, True)
    if early:
        settle(a, b)
    for wr_id in range(3):
        b.queue.post_receive(wr_id, b.memory(4).segments())
    settle(a, b)
    assert a.statuses() == [(0, 0), (1, Status.REM_INV_REQ_ERR), (2, Status.WR_FLUSH_ERR)]
    assert b.statuses() == [(0, 0), (1, Status.LOC_LEN_ERR), (2, Status.WR_FLUSH_ERR)]


def test_a_refusal_waits_for_an_early_send():
    a, b = pair()
    a.queue.send_inline(1, b"", b"", True)
    a.queue.post(2, operation(op.WRITE, a.memory(1)), True)
    settle(a, b)
    b.queue.post_receive(3, ())
    settle(a, b)
    assert (a.statuses(), b.statuses()) == ([(1, 0), (2, Status.REM_ACCESS_ERR)], [(3, 0)])


@pytest.mark.parametrize("opcode", [op.WRITE, op.READ])
def test_empty_requests_need_no_key(opcode):
    a, b = pair()
    a.queue.post(1, operation(opcode), True)
    settle(a, b)
    assert a.statuses() == [(1, 0)]


def test_atomics_take_effect_in_order_and_must_be_aligned():
    a, b = pair()
    target, old = b.memory(16), a.memory(24)
    for wr_id, (opcode, operand, swap) in enumerate(
        [(op.FETCH_ADD, 2**64 - 1, 0), (op.COMPARE_SWAP, 5, 6), (op.COMPARE_SWAP, 2**64 - 1, 7)]
    ):
        result = old.segments(8 * wr_id, 8)
        a.queue.post(wr_id, operation(opcode, result, target, 0, operand, swap), False)
    a.queue.post(3, operation(op.FETCH_ADD, a.memory(8), target, 4, 1), True)
    settle(a, b)
    assert a.statuses() == [(3, Status.REM_INV_REQ_ERR)]
    assert old.data == bytes(8) + b"\xff" * 16
    assert target.data == (7).to_bytes(8, sys.byteorder) + bytes(8)


@pytest.mark.parametrize("opcode", [op.WRITE, op.SEND, op.READ])
def test_local_keys_are_checked(opcode):
    a, b = pair()
    local = a.memory(8, Access.NONE) if opcode == op.READ else Registered(SoftDomain(), 8)
    a.queue.post(1, operation(op.WRITE), True)
    a.queue.post(2, operation(opcode, local, b.memory(8)), False)
    settle(a, b)
    assert a.statuses() == [(1, 0), (2, Status.LOC_PROT_ERR)]


def test_a_key_revoked_in_mid_write_stops_it():
    a, b = pair(step=10_000)
    target = b.memory(60_000)
    a.queue.post(1, operation(op.WRITE, a.memory(b"x" * 60_000), target), True)
    carry(a, b)
    target.key.close()
    placed = target.data.count(b"x")
    settle(a, b)
    assert 0 < placed == target.data.count(b"x") < 60_000
    assert a.statuses() == [(1, Status.REM_ACCESS_ERR)]


def test_a_key_revoked_in_mid_read_lets_go_of_the_memory():
    a, b = pair(step=100_000)
    source, sink = b.memory(b"x" * 3_000_000), a.memory(3_000_000)
    a.queue.post(1, operation(op.READ, sink, source), True)
    carry(a, b)
    source.key.close()
    source.data[:] = b"secret"  # Resizing would raise if a view remained.
    settle(a, b)
    assert set(sink.data) == {0, ord("x")}
    assert a.statuses() == [(1, Status.REM_ACCESS_ERR)]


def test_only_polling_frees_slots():
    a, b = pair(depth=2)
    for wr_id in range(2):
        b.queue.post_receive(wr_id, ())
        a.queue.send_inline(wr_id, b"", b"", wr_id == 1)
    settle(a, b)
    for end, post in [
        (a, lambda: a.queue.send_inline(2, b"", b"", False)),
        (b, lambda: b.queue.post_receive(2, ())),
    ]:
        with pytest.raises(RdmaError) as caught:
            post()
        assert caught.value.errno == errno.ENOMEM
        end.queue.poll()
        post()
        post()


def test_the_read_depth_is_enforced():
    a, b = End(reads=3), End(reads=2)
    for wr_id in range(3):
        a.queue.post(wr_id, operation(op.READ, a.memory(1), b.memory(1)), True)
    settle(a, b)
    assert "no buffer" in str(b.queue.failure())


def test_a_peer_that_ignores_credit_is_dropped():
    a, b = pair(extended=False)
    a.queue.post(1, operation(op.SEND, a.memory(EARLY_LIMIT + 1)), True)
    settle(a, b)
    assert "no buffer" in str(b.queue.failure())


def test_a_standard_peer_gets_no_extensions():
    a, b = End(), End(extended=False)
    target = b.memory(8)
    a.queue.post(1, operation(op.FETCH_ADD, a.memory(8), target, 0, 1), True)
    settle(a, b)
    assert (a.statuses(), target.data) == ([(1, Status.REM_INV_REQ_ERR)], bytes(8))


def test_a_write_reaches_beyond_4_gib():
    a, b = pair()
    far = (4 << 30) + 1
    with mmap.mmap(-1, far + 2, mmap.MAP_PRIVATE | 0x4000) as huge:  # MAP_NORESERVE
        target = b.memory(1)
        target.key = b.domain.register(memoryview(huge), ALL)
        a.queue.post(1, operation(op.WRITE, a.memory(b"hi"), target, far), True)
        settle(a, b)
        target.key.close()
        assert (huge[far:], huge[:3]) == (b"hi", bytes(3))
