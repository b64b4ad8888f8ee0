"""The exact bytes of docs/wire-soft.md."""

import select
import socket
from contextlib import closing

import pytest
from soft.wiring import End, operation

from anyrdma import ConnectionRejectedError, RdmaError
from anyrdma._model import operations as op
from anyrdma._model.addresses import Address
from anyrdma._model.provider import LinkChange, QueueShape
from anyrdma._soft import mpa
from anyrdma._soft.framer import checksum
from anyrdma._soft.mpa import REPLY_KEY, REQUEST_KEY, FrameReader
from anyrdma._soft.provider import SoftProvider

hexa = bytes.fromhex
ADDRESS, RKEY = 0x1122334455667788, 0xAABBCCDD
CONFIRM = "002e 4141 00000000 00000001 00000001 00000000 00000001" + "00" * 24 + "00000000"


def parse(key, tail):
    reader, frame = FrameReader(key), None
    for byte in key + hexa(tail):
        assert frame is None
        frame = reader.feed(bytes([byte]))
    return frame


def test_the_mpa_request_offers_the_extensions():
    assert mpa.request(16, False, b"hi") == b"MPA ID Req Frame" + hexa("15 02 0006 8010 c010 6869")


@pytest.mark.parametrize(
    ("reply", "signal"),
    [
        ("10 02 0004 8008 8008", "000e c140 00000001 0000000000000000 00000000"),
        (
            "10 02 0004 8008 4008",
            "002e 4141 00000000 00000001 00000001 00000000"
            "00000001 0000000000000000 00000000 00000001 0000000000000000 00000000",
        ),
        ("10 02 0004 0008 0008", ""),
        # Only the acknowledgement that closing sends.
        ("12 02 0004 8008 8008", "001e 414d 00000000 00000003 00000001" + "00" * 20),
    ],
    ids=["by WRITE", "by READ", "not peer-to-peer", "another soft"],
)
def test_the_ready_signal_that_the_reply_picks_is_sent_first(reply, signal):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        closing(SoftProvider()) as soft,
        closing(soft.resolve(Address(*server.getsockname()))) as link,
    ):
        shape = QueueShape(send_depth=1, receive_depth=1, elements=1, reads=8)
        link.create_queue_pair(link.device.create_domain(), shape)
        link.connect(b"")
        with server.accept()[0] as peer:
            assert peer.recv(100).startswith(REQUEST_KEY)
            peer.sendall(REPLY_KEY + hexa(reply))
            changes = []
            while LinkChange.ESTABLISHED not in changes:
                assert select.select([soft.channel], [], [], 10)[0]
                changes += [news.change for news in soft.channel.fetch()]
            link.close()
            assert peer.recv(100, socket.MSG_WAITALL) == hexa(signal)


@pytest.mark.parametrize(
    ("request_", "reply", "extended", "crc"),
    [
        ("15 02 0004 0004 0010", "13 02 0005 0008 0004 21", True, False),
        ("55 02 0004 0004 0010", "52 02 0005 0008 0004 21", True, True),
        ("14 02 0004 0004 0010", "12 02 0005 0008 0004 21", True, False),
        ("10 02 0004 0080 0080", "10 02 0005 0008 0008 21", False, False),
        ("16 02 0004 0080 0080", "10 02 0005 0008 0008 21", False, False),
        ("10 02 0004 8080 c080", "10 02 0005 8008 8008 21", False, False),
        ("10 02 0004 8080 4080", "10 02 0005 8008 4008 21", False, False),
        ("40 01 0000", "40 01 0001 21", False, True),
    ],
)
def test_the_mpa_reply_follows_what_was_asked(request_, reply, extended, crc):
    data, terms = mpa.accept(parse(REQUEST_KEY, request_), 8, False, b"!")
    assert data == b"MPA ID Rep Frame" + hexa(reply)
    assert (terms.extended, terms.may_send_first, terms.crc) == (extended, extended, crc)


@pytest.mark.parametrize(("flags", "extended"), [("12", True), ("14", False), ("16", False)])
def test_an_echoed_offer_is_no_agreement(flags, extended):
    terms = mpa.conclude(parse(REPLY_KEY, flags + "02 0004 0002 0008"), 8, False)
    assert (terms.extended, terms.reads_out) == (extended, 2)


@pytest.mark.parametrize(("flags", "long"), [("13", True), ("12", False), ("15", False)])
def test_long_frames_need_the_extensions_and_their_own_flag(flags, long):
    assert mpa.conclude(parse(REPLY_KEY, flags + "02 0004 0002 0008"), 8, False).long_frames == long


def test_a_rejection_carries_private_data():
    data = mpa.reject(parse(REQUEST_KEY, "14 02 0004 0004 0004"), b"no")
    assert data == REPLY_KEY + hexa("30 02 0006 0000 0000 6e6f")
    with pytest.raises(ConnectionRejectedError) as caught:
        mpa.conclude(parse(REPLY_KEY, data[16:].hex()), 8, False)
    assert caught.value.private_data == b"no"


@pytest.mark.parametrize("tail", ["00 03 0000", "00 01 0201", "10 02 0003", "80 01 0000"])
def test_an_unsupported_mpa_request_is_refused(tail):
    with pytest.raises(RdmaError, match="handshake"):
        mpa.check_supported(parse(REQUEST_KEY, tail))


@pytest.mark.parametrize(
    ("opcode", "data", "expected"),
    [
        (op.SEND, b"abc", "0015 4143 00000000 00000000 00000001 00000000 616263 00 00000000"),
        (op.SEND_WITH_IMMEDIATE, b"", "0012 414c 00000007 00000000 00000001 00000000 00000000"),
        (op.WRITE, b"a", "000f c140 aabbccdd 1122334455667788 61 000000 00000000"),
        (
            op.WRITE_WITH_IMMEDIATE,
            b"abcd",
            "0012 c140 aabbccdd 1122334455667788 61626364 00000000"
            "001a 4148 00000000 00000000 00000001 00000000 00000007 00000004 00000000",
        ),
        (
            op.READ,
            bytes(5),
            "002e 4141 00000000 00000001 00000001 00000000"
            "00000001 0000000000000000 00000005 aabbccdd 1122334455667788 00000000",
        ),
        (
            op.FETCH_ADD,
            bytes(8),
            "0046 414a 00000000 00000001 00000001 00000000 00000000 00000001 aabbccdd"
            "1122334455667788 0000000000000007 0000000000000000 0000000000000000"
            "ffffffffffffffff 00000000",
        ),
        (
            op.COMPARE_SWAP,
            bytes(8),
            "0046 414a 00000000 00000001 00000001 00000000 00000002 00000001 aabbccdd"
            "1122334455667788 0000000000000009 ffffffffffffffff 0000000000000007"
            "ffffffffffffffff 00000000",
        ),
    ],
)
def test_each_kind_of_request_is_framed_as_documented(opcode, data, expected):
    end = End()
    segments = end.memory(data).segments() if data else ()
    end.queue.post(1, operation(opcode, segments, operand=7, swap=9, place=(ADDRESS, RKEY)), False)
    assert end.outbox == hexa(expected)


def test_a_signalled_inline_send_is_followed_by_a_confirmation():
    end = End()
    end.queue.send_inline(1, b"a", b"bcd", True)
    send = "0016 4143 00000000 00000000 00000001 00000000 61626364 00000000"
    assert end.outbox == hexa(send + CONFIRM)


def test_responses_are_followed_by_a_last_acknowledgement():
    a, b = End(), End()
    target = b.memory(b"\5" * 8)
    a.queue.post(1, operation(op.READ, a.memory(2), target), True)
    a.queue.post(2, operation(op.FETCH_ADD, a.memory(8), target), True)
    b.feed(a.outbox)
    b.queue.disconnect()
    assert b.outbox == hexa(
        "0010 c142 00000001 0000000000000000 0505 0000 00000000"
        "001e 414b 00000000 00000003 00000001 00000000 00000002 0505050505050505 00000000"
        "001e 414d 00000000 00000003 00000002 00000000 00000000 0000000000000002 00000000"
    )


@pytest.mark.parametrize(
    ("extended", "length", "progress"), [(False, "0016", ""), (True, "001e", "0000000000000001")]
)
def test_a_terminate_gives_the_cause_and_any_progress(extended, length, progress):
    end = End(extended=extended)
    empty = "000e c140 00000000 0000000000000000 00000000"
    end.feed(hexa(empty + "000f c140 aabbccdd 1122334455667788 61 000000 00000000"))
    header = "4147 00000000 00000002 00000001 00000000"
    assert end.outbox == hexa(f"{length} {header} 1100 0000 {progress} 00000000")


def test_the_crc_is_that_of_iscsi():
    assert checksum(bytes(32)) == hexa("aa36918a")
