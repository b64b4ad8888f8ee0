"""The bytes of the stream protocol, and what it does about a peer that breaks its rules."""

import pytest

from anyrdma._stream.protocol import StreamProtocol
from anyrdma._stream.wire import (
    CLOSE,
    CLOSE_ACK,
    CREDIT,
    DATA,
    EOF,
    HEADER,
    HELLO,
    SHRINK,
    Greeting,
    ProtocolError,
)

GREETING = Greeting(slots=8, slot_size=1024, window=65536)


def deliver(protocol, data):
    """Receive a message, post its slot again, and return how much data it brought."""
    length = protocol.receive(memoryview(data), len(data))
    protocol.release_slot(0)
    return length


def test_the_greeting_keeps_its_bytes():
    golden = bytes.fromhex("41524453 02 00 0008 00000400 00010000 00000400")
    assert GREETING.to_bytes() == golden
    for data in golden[:16], golden, golden + bytes(36):
        assert Greeting.from_bytes(data, is_reply=True) == GREETING
        assert Greeting.from_bytes(data, is_reply=False) == GREETING


def test_each_message_keeps_its_bytes():
    protocol = StreamProtocol(GREETING, GREETING, connecting=True)
    assert protocol.control_message() == bytes.fromhex("02 01 0000 00000000")
    assert deliver(protocol, bytes.fromhex("02 00 0001 00000000") + b"abc") == 3
    protocol.note_read(3)
    assert protocol.control_message() == bytes.fromhex("02 02 0001 00000003")
    assert protocol.header(DATA, 5) == bytes.fromhex("02 00 0000 00000000")
    protocol.send_eof()
    assert protocol.control_message() == bytes.fromhex("02 03 0000 00000000")
    protocol.close()
    assert protocol.control_message() == bytes.fromhex("02 04 0000 00000000")
    deliver(protocol, bytes.fromhex("02 04 0000 00000000"))
    assert protocol.control_message() == bytes.fromhex("02 05 0001 00000000")


def test_messages_that_change_the_size_of_slots_keep_their_bytes():
    protocol = StreamProtocol(GREETING, GREETING, connecting=True)
    assert protocol.control_message() == bytes.fromhex("02 01 0000 00000000")
    data = bytes.fromhex("02 00 0001 00000000") + b"abc"
    assert protocol.receive(memoryview(data), len(data)) == 3
    protocol.note_read(3)
    protocol.release_slot(15)
    assert protocol.control_message() == bytes.fromhex("02 7a 0001 00000003")
    # Slots that are returned together go by the scale of the smallest.
    for scale in 20, 18, 20:
        protocol.receive(memoryview(bytes.fromhex("02 02 0000 00000000")), 8)
        protocol.release_slot(scale)
    assert protocol.header(DATA, 5) == bytes.fromhex("02 90 0003 00000000")
    deliver(protocol, bytes.fromhex("02 02 0002 00000000"))
    protocol.send_control(SHRINK)
    assert protocol.control_message() == bytes.fromhex("02 06 0001 00000000")
    protocol.send_eof()
    assert protocol.control_message() == bytes.fromhex("02 03 0000 00000000")
    protocol.close()
    assert protocol.control_message() == bytes.fromhex("02 04 0000 00000000")
    deliver(protocol, bytes.fromhex("02 04 0000 00000000"))
    assert protocol.control_message() == bytes.fromhex("02 05 0001 00000000")


def test_a_scale_holds_only_for_the_slots_that_come_with_it():
    protocol = StreamProtocol(GREETING, GREETING, connecting=True)
    protocol.control_message()
    capacities = []
    for credit in ["02 7a 0001", "02 a2 0000", "02 82 0001", "02 02 0001"]:
        deliver(protocol, bytes.fromhex(credit + "00000000"))
        capacities.append(protocol.capacity)
        protocol.header(DATA, 1)
    while protocol.slots:
        capacities.append(protocol.capacity)
        protocol.header(DATA, 1)
    assert capacities == [1016] * 7 + [1 << 15, 1 << 16, 1016]


def of_version(version):
    return b"ARDS" + bytes([version]) + GREETING.to_bytes()[5:]


def test_the_slot_size_at_the_end_counts_only_in_a_request():
    data = GREETING.to_bytes()[:16] + (99).to_bytes(4, "big")
    assert Greeting.from_bytes(data, is_reply=False).slot_size == 99
    assert Greeting.from_bytes(data, is_reply=True) == GREETING


def test_a_newer_peer_may_ask_but_not_answer_with_its_version():
    assert Greeting.from_bytes(of_version(3) + b"more", is_reply=False) == GREETING
    with pytest.raises(ProtocolError, match=r"version 3 .* upgrade anyrdma here"):
        Greeting.from_bytes(of_version(3), is_reply=True)


@pytest.mark.parametrize("is_reply", [False, True])
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not an anyrdma stream"),
        (GREETING.to_bytes()[:15], "not an anyrdma stream"),
        (b"HTTP" + GREETING.to_bytes()[4:], "not an anyrdma stream"),
        (GREETING._replace(slots=3).to_bytes(), "3 slots"),
        (GREETING._replace(slots=257).to_bytes(), "257 slots"),
        (GREETING._replace(slot_size=8).to_bytes(), "of 8 bytes"),
        (GREETING._replace(window=0).to_bytes(), "window of 0"),
        (of_version(0), "version 0"),
        (of_version(1), "version 1 .* upgrade anyrdma there"),
    ],
)
def test_a_bad_greeting_is_refused(data, reason, is_reply):
    with pytest.raises(ProtocolError, match=reason):
        Greeting.from_bytes(data, is_reply=is_reply)


def message(version, kind, slots=0, window=0, payload=b""):
    return HEADER.pack(version, kind, slots, window) + payload


def breaches():
    def of(kind, **fields):
        return message(2, kind, **fields)

    hello, data = of(HELLO), of(DATA, payload=b"x")
    return [
        ([b"\x01"], "only 1 bytes"),
        ([message(1, HELLO)], "version 1"),
        ([hello, data, message(1, DATA, payload=b"x")], "version 1"),
        ([data], "hello"),
        ([hello, hello], "hello"),
        ([of(HELLO, slots=1)], "more credit"),
        ([of(HELLO, window=1)], "more credit"),
        ([hello, data, of(DATA, slots=1)], "more credit"),
        ([hello, *[of(CREDIT)] * 8], "slots"),
        ([hello, *[data] * 8], "slots"),
        ([hello, of(DATA, payload=bytes(65537))], "window"),
        ([hello, of(EOF), data], "after its end"),
        ([hello, data, of(EOF), data], "after its end"),
        ([hello, data, of(CLOSE), data], "after its end"),
        ([hello, of(EOF, payload=b"x")], "payload"),
        ([hello, of(SHRINK, payload=b"x")], "payload"),
        ([hello, of(EOF), of(EOF)], "unexpected"),
        ([hello, of(CLOSE), of(CLOSE)], "unexpected"),
        ([hello, of(CLOSE_ACK)], "unexpected"),
        ([hello, of(7)], "unexpected"),
    ]


@pytest.mark.parametrize(("messages", "reason"), breaches())
def test_a_peer_that_breaks_the_rules_is_caught(messages, reason):
    protocol = StreamProtocol(GREETING, GREETING, connecting=False)
    for good in messages[:-1]:
        deliver(protocol, good)
    with pytest.raises(ProtocolError, match=reason):
        deliver(protocol, messages[-1])


def test_data_never_takes_the_last_slot():
    protocol = StreamProtocol(GREETING, GREETING, connecting=True)
    protocol.control_message()
    for _ in range(GREETING.slots - 2):
        assert protocol.sendable()
        protocol.header(DATA, 1)
    assert (protocol.slots, protocol.sendable()) == (1, 0)
    protocol.defer(1)
    assert not protocol.deferred_sendable()


def test_bytes_that_were_read_count_against_the_window_until_it_is_returned():
    protocol = StreamProtocol(GREETING, GREETING, connecting=False)
    deliver(protocol, message(2, HELLO))
    protocol.note_read(deliver(protocol, message(2, DATA, payload=bytes(GREETING.window))))
    with pytest.raises(ProtocolError, match="window"):
        deliver(protocol, message(2, DATA, payload=b"x"))
