"""The stream protocol, with both ends wired together in memory."""

import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyrdma._stream.protocol import (
    CLOSE_ACK,
    CREDIT,
    DATA,
    EOF,
    HEADER,
    HELLO,
    Greeting,
    ProtocolError,
    StreamProtocol,
)

GREETING = Greeting(slots=8, slot_size=1024, window=65536)


class End:
    def __init__(self, own, peer, connecting, outgoing):
        self.protocol = StreamProtocol(own, peer, connecting=connecting)
        self.slots = own.slots
        self.unsent = outgoing
        self.inbound = deque()
        self.received = b""
        self.peer = None

    def transmit(self, message):
        self.peer.inbound.append(message)
        assert len(self.peer.inbound) <= self.peer.slots, "a message would meet no receive"

    def flush(self):
        while self.protocol.wants_control():
            self.transmit(self.protocol.control_message())

    def moves(self):
        protocol = self.protocol
        if self.inbound:
            yield self.reap
        if protocol.buffered:
            yield self.read
        if self.unsent and protocol.sendable():
            yield self.send
        if not self.unsent and not protocol.eof_sent and protocol.greeted:
            yield self.send_eof
        drained = protocol.eof_received and not protocol.buffered
        if protocol.eof_sent and drained and not protocol.closing:
            yield self.close

    def reap(self, size):
        self.protocol.receive(memoryview(self.inbound.popleft()))

    def read(self, size):
        data = self.protocol.read(size)
        assert type(data) is bytes
        assert 0 < len(data) <= size
        self.received += data

    def send(self, size):
        size = min(size, self.protocol.sendable())
        payload, self.unsent = self.unsent[:size], self.unsent[size:]
        self.transmit(self.protocol.data_header(len(payload)) + payload)

    def send_eof(self, size):
        self.protocol.send_eof()

    def close(self, size):
        self.protocol.close()


greetings = st.builds(Greeting, st.integers(4, 9), st.integers(40, 3000), st.integers(50, 200_000))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(greetings, greetings, st.integers(0, 20_000), st.integers(0, 20_000), st.integers(0, 2**32))
def test_any_interleaving_delivers_the_bytes_and_ends(first, second, out, back, seed):
    rng = random.Random(seed)
    sent, answered = rng.randbytes(out), rng.randbytes(back)
    a, b = End(first, second, True, sent), End(second, first, False, answered)
    a.peer, b.peer = b, a
    a.flush()
    for _ in range(200_000):
        moves = [move for end in (a, b) for move in end.moves()]
        if not moves:
            break
        move = rng.choice(moves)
        move(rng.choice([1, 7, 300, 2000, 65536]))
        move.__self__.flush()
    else:
        pytest.fail("the two ends never fell silent")
    assert (b.received, a.received) == (sent, answered)
    assert a.protocol.finished
    assert b.protocol.finished


def test_the_greeting_keeps_its_bytes():
    golden = bytes.fromhex("41524453 01 00 0008 00000400 00010000")
    assert GREETING.to_bytes() == golden
    assert Greeting.from_bytes(golden + bytes(40), is_reply=True) == GREETING


def test_each_message_keeps_its_bytes():
    protocol = StreamProtocol(GREETING, GREETING, connecting=True)
    assert protocol.control_message() == bytes.fromhex("01 01 0000 00000000")
    protocol.receive(memoryview(bytes.fromhex("01 00 0001 00000000") + b"abc"))
    assert protocol.read(10) == b"abc"
    assert protocol.control_message() == bytes.fromhex("01 02 0001 00000003")
    assert protocol.data_header(5) == bytes.fromhex("01 00 0000 00000000")
    protocol.send_eof()
    assert protocol.control_message() == bytes.fromhex("01 03 0000 00000000")
    protocol.close()
    assert protocol.control_message() == bytes.fromhex("01 04 0000 00000000")
    protocol.receive(memoryview(bytes.fromhex("01 04 0000 00000000")))
    assert protocol.control_message() == bytes.fromhex("01 05 0001 00000000")


def test_a_newer_peer_may_ask_but_not_answer_with_its_version():
    newer = GREETING.to_bytes().replace(b"ARDS\x01", b"ARDS\x02") + b"more"
    assert Greeting.from_bytes(newer, is_reply=False) == GREETING
    with pytest.raises(ProtocolError, match="version 2"):
        Greeting.from_bytes(newer, is_reply=True)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not an anyrdma stream"),
        (bytes(56), "not an anyrdma stream"),
        (Greeting(3, 1024, 65536).to_bytes(), "too little"),
        (Greeting(8, 8, 65536).to_bytes(), "too little"),
        (Greeting(8, 1024, 0).to_bytes(), "too little"),
    ],
)
def test_a_bad_greeting_is_refused(data, reason):
    with pytest.raises(ProtocolError, match=reason):
        Greeting.from_bytes(data, is_reply=False)


def message(kind, slots=0, window=0, payload=b"", version=1):
    return HEADER.pack(version, kind, slots, window) + payload


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([b"\x01"], "only 1 bytes"),
        ([message(HELLO, version=2)], "version 2"),
        ([message(DATA, payload=b"x")], "hello"),
        ([message(HELLO), message(HELLO)], "hello"),
        ([message(HELLO, slots=1)], "more credit"),
        ([message(HELLO, window=1)], "more credit"),
        ([message(HELLO), *[message(CREDIT)] * 8], "slots"),
        ([message(HELLO), message(DATA, payload=bytes(65537))], "window"),
        ([message(HELLO), message(EOF), message(DATA, payload=b"x")], "after its end"),
        ([message(HELLO), message(EOF, payload=b"x")], "payload"),
        ([message(HELLO), message(CLOSE_ACK)], "unexpected"),
        ([message(HELLO), message(99)], "unexpected"),
    ],
)
def test_a_peer_that_breaks_the_rules_is_caught(messages, reason):
    protocol = StreamProtocol(GREETING, GREETING, connecting=False)
    for good in messages[:-1]:
        protocol.receive(memoryview(good))
    with pytest.raises(ProtocolError, match=reason):
        protocol.receive(memoryview(messages[-1]))
