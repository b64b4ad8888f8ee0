"""The stream protocol, with both ends wired together in memory and every move left to chance."""

import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyrdma._stream.protocol import PROMISED_WINDOW, StreamProtocol
from anyrdma._stream.wire import CREDIT, DATA, HEADER_SIZE, LEAST_SLOTS, SHRINK, Greeting

SIZES = [1, 7, 300, 2000, 65536]
#: Any scale is larger than the first slots, as in a real stream.
SCALES = [0, 0, 12, 13, 15]


class End:
    """Plays the sender, the receiver and the device around one ``StreamProtocol``."""

    def __init__(self, own, peer, connecting, rng):
        self.protocol = StreamProtocol(own, peer, connecting=connecting)
        self.own, self.rng, self.peer = own, rng, None
        self.to_send = self.deferred = self.copied = self.received = b""
        self.scale = 0
        #: The scale of each posted slot, the messages that have landed, and those that are held.
        self.posted, self.landed, self.held = deque([0] * own.slots), deque(), deque()
        #: How many more messages the send queue takes before some have to complete.
        self.room = 3
        self.may_end = self.may_close_early = False

    def transmit(self, message):
        peer = self.peer
        assert peer.posted, "a message would meet no receive"
        scale = peer.posted.popleft()
        assert len(message) <= (HEADER_SIZE + (1 << scale) if scale else peer.own.slot_size)
        peer.landed.append(message)
        self.room -= 1

    def flush(self):
        protocol = self.protocol
        if not protocol.needs_flush:
            assert not protocol.unsent
            assert not protocol.wants_control()
            return
        while self.room:
            if size := protocol.deferred_sendable():
                data, self.deferred = self.deferred[:size], self.deferred[size:]
                self.transmit(protocol.deferred_header(size) + data)
            elif protocol.wants_control():
                self.transmit(protocol.control_message())
            else:
                break

    def moves(self):
        protocol = self.protocol
        is_open = protocol.greeted and not (protocol.closing or protocol.peer_closed)
        if self.landed:
            yield self.reap
        if self.room < 3:
            yield self.complete
        if protocol.buffered:
            yield self.read
        if is_open and self.to_send and protocol.window:
            yield self.defer
            if protocol.sendable() and self.room:
                yield self.send
        if self.may_end and protocol.greeted and not self.to_send and not protocol.closing:
            if self.may_close_early or (protocol.eof_sent and self.has_read_all()):
                yield self.close
            elif not protocol.eof_sent:
                yield self.send_eof

    def has_read_all(self):
        return self.protocol.eof_received and not self.protocol.buffered

    def reap(self, size):
        message = self.landed.popleft()
        length = self.protocol.receive(memoryview(message), len(message))
        if length:
            self.held.append(message[HEADER_SIZE:])
        else:
            self.recycle()
        if len(self.held) > self.own.slots - LEAST_SLOTS or (self.held and size < 300):
            self.copy_out()
        assert self.protocol.buffered <= self.own.window

    def recycle(self):
        self.posted.append(self.scale)
        self.protocol.release_slot(self.scale)

    def copy_out(self):
        self.copied += self.held.popleft()
        self.recycle()

    def complete(self, size):
        self.room = 3

    def read(self, size):
        if not self.copied:
            self.copy_out()
        data, self.copied = self.copied[:size], self.copied[size:]
        self.protocol.note_read(len(data))
        self.received += data

    def take(self, size):
        data, self.to_send = self.to_send[:size], self.to_send[size:]
        return data

    def send(self, size):
        data = self.take(min(size, self.protocol.sendable()))
        self.transmit(self.protocol.header(DATA, len(data)) + data)

    def defer(self, size):
        data = self.take(min(size, self.protocol.window))
        self.deferred += data
        self.protocol.defer(len(data))

    def send_eof(self, size):
        self.protocol.send_eof()

    def close(self, size):
        self.protocol.close()
        while self.held:
            self.copy_out()

    def resize(self):
        self.scale = self.rng.choice(SCALES)
        if not self.scale:
            self.shrink()
        elif self.rng.random() < 0.5:
            self.protocol.send_control(CREDIT)

    def shrink(self):
        self.scale = 0
        while self.held:
            self.copy_out()
        self.protocol.send_control(SHRINK)


def join(first, second, seed):
    rng = random.Random(seed)
    a, b = End(first, second, True, rng), End(second, first, False, rng)
    a.peer, b.peer = b, a
    a.flush()
    return a, b, rng


def run_until_silent(a, b, rng, *, resizes=0, reading=True):
    # Some runs favour one end or one kind of move, so that queues fill up.
    weights = {}
    for _ in range(100_000):
        moves = [m for end in (a, b) for m in end.moves() if reading or m != end.read]
        if not moves:
            return
        odds = [weights.setdefault(move, rng.choice([1, 1, 20])) for move in moves]
        (move,) = rng.choices(moves, odds)
        move(rng.choice(SIZES))
        end = move.__self__
        if resizes and end.protocol.greeted and rng.random() < 0.1:
            resizes -= 1
            end.resize()
        end.flush()
    pytest.fail("the two ends never fell silent")


greetings = st.builds(Greeting, st.integers(4, 11), st.integers(40, 3000), st.integers(50, 200_000))
lengths = st.integers(0, 40_000)
seeds = st.integers(0, 2**32)
quickly = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@quickly
@given(greetings, greetings, lengths, lengths, seeds)
def test_any_interleaving_delivers_the_bytes_and_ends(first, second, out, back, seed):
    a, b, rng = join(first, second, seed)
    sent, answered = a.to_send, b.to_send = rng.randbytes(out), rng.randbytes(back)
    a.may_end = b.may_end = True
    run_until_silent(a, b, rng, resizes=40)
    assert (b.received, a.received) == (sent, answered)
    assert a.protocol.finished
    assert b.protocol.finished


@quickly
@given(greetings, greetings, lengths, lengths, seeds)
def test_a_close_follows_all_that_was_sent(first, second, out, back, seed):
    a, b, rng = join(first, second, seed)
    sent, answered = a.to_send, b.to_send = rng.randbytes(out), rng.randbytes(back)
    a.may_end = a.may_close_early = True
    run_until_silent(a, b, rng, resizes=40)
    assert b.received == sent
    assert answered.startswith(a.received)
    assert a.protocol.finished
    assert b.has_read_all()


@quickly
@given(greetings, greetings, lengths, lengths, seeds, st.booleans(), st.booleans())
def test_after_shrink_every_large_slot_is_used(first, second, out, back, seed, reading, both):
    a, b, rng = join(first, second, seed)
    a.to_send, b.to_send = bytes(out), bytes(back)
    a.scale, b.scale = 13, 15
    run_until_silent(a, b, rng, reading=reading)
    shrinking = [a, b] if both else [rng.choice([a, b])]
    for end in shrinking:
        end.shrink()
        end.flush()
    run_until_silent(a, b, rng, reading=reading)
    for end in shrinking:
        assert list(end.posted) == [0] * end.own.slots


@quickly
@given(greetings, greetings, lengths, lengths, seeds)
def test_a_reader_that_has_caught_up_leaves_room_to_send(first, second, out, back, seed):
    a, b, rng = join(first, second, seed)
    a.to_send, b.to_send = bytes(out), bytes(back)
    run_until_silent(a, b, rng, resizes=40)
    for end in a, b:
        assert end.protocol.sendable()
        assert end.protocol.window >= min(PROMISED_WINDOW, end.peer.own.window)
