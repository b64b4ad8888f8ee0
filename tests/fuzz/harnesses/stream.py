"""The stream's greeting and messages: only ProtocolError, within the window, the bytes intact.

The real protocol and receiver run on a stand-in for the queue pair and its pool of buffers.
"""

from collections import deque
from mmap import mmap
from types import SimpleNamespace
from typing import Any

from anyrdma import Access, MemoryRegion
from anyrdma._core.connections.dispatching import Dispatcher
from anyrdma._core.memory.kinds import HostMemory
from anyrdma._stream.pool import BufferPool, MessageBuffer
from anyrdma._stream.protocol import StreamProtocol
from anyrdma._stream.receiver import Receiver
from anyrdma._stream.sizes import DATA_OFFSET
from anyrdma._stream.wire import (
    DATA,
    HEADER,
    KIND_BITS,
    KIND_MASK,
    VERSION,
    Greeting,
    ProtocolError,
)

from ._script import Script

_OWN = Greeting(slots=8, slot_size=4040, window=128 * 1024)
_SIZES = (0, 1, 7, 1023, 1024, 4032, 8192, 40_000, 65_536)
_PATTERN = bytes(range(251)) * 263
_LARGEST_SCALE = 16
_GREETING_SIZE = 20

SEEDS = [
    bytes([side])
    + _OWN.to_bytes()
    + bytes([0, side ^ 1, 0, 0, 0])
    + bytes([0, DATA, 0, 0, 0, 0, 8]) * 16
    + bytes([3, 8, 4, 6, 8, 8])
    for side in (0, 1)
]


class _Pool(BufferPool):
    """Lends plain memory, and spoils what comes back so that a late read of it shows."""

    has_grown_buffers = 0

    def __init__(self) -> None:
        self.most = _OWN.slots
        self.first_capacity = self.capacity = _OWN.slot_size - HEADER.size
        self.scale = self.traffic = 0
        self.lent: list[MessageBuffer] = []

    def take(self) -> MessageBuffer:
        self.has_grown_buffers += bool(self.scale)
        memory = HostMemory(memoryview(mmap(-1, DATA_OFFSET + self.capacity)))
        keys: Any = SimpleNamespace(address=0, lkey=0, rkey=0)
        region = MemoryRegion(memory, Access.LOCAL_WRITE, keys, self, keys)
        self.lent.append(MessageBuffer(region, 0, self.capacity, self.scale, len(self.lent)))
        return self.lent[-1]

    def give_back(self, slot: MessageBuffer) -> None:
        self.has_grown_buffers -= bool(slot.scale)
        slot.message[:] = bytes(len(slot.message))

    def grow(self, capacity: int) -> None:
        self.scale = min((capacity - 1).bit_length(), _LARGEST_SCALE)
        self.capacity = 1 << self.scale

    def shrink(self) -> None:
        self.scale, self.capacity = 0, self.first_capacity

    def review(self) -> bool:
        quiet, self.traffic = self.traffic < self.capacity, 0
        return quiet


class _End:
    def __init__(self, peer: Greeting, connecting: bool) -> None:
        self.protocol = StreamProtocol(_OWN, peer, connecting=connecting)
        self.posted: deque[memoryview] = deque()
        self.unread = bytearray()
        limits = SimpleNamespace(message_size=1 << 30, completes_broken_reads=False)
        # It stands for the runtime, the device and the provider's queue pair.
        stand_in: Any = SimpleNamespace(
            loop=None, limits=limits, reads_need_remote_write=False, post_receive=self._post
        )
        self.pool = _Pool()
        qp: Any = Dispatcher(stand_in, None, stand_in, stand_in, 0)
        self.receiver = Receiver(qp, self.protocol, self.pool, lambda completion: None)

    def _post(self, wr_id: int, segments: object) -> None:
        memory = self.pool.lent[wr_id].message
        memory[:] = bytes(len(memory))
        self.posted.append(memory)

    def receive(self, message: bytes) -> None:
        memory = self.posted.popleft()
        message = message[: len(memory)]
        memory[: len(message)] = message
        self.receiver.take_message(len(message))
        if not self.protocol.closing:
            self.unread += message[HEADER.size :]

    def read(self, most: int, *, into: bool) -> None:
        if into:
            buffer = bytearray(most)
            chunk = bytes(buffer[: self.receiver.read_into(memoryview(buffer))])
        else:
            chunk = self.receiver.read(most)
        assert type(chunk) is bytes
        assert 0 < len(chunk) <= most
        assert self.unread.startswith(chunk)
        del self.unread[: len(chunk)]

    def flush(self) -> None:
        protocol = self.protocol
        if not protocol.needs_flush:
            assert not protocol.unsent
            assert not protocol.wants_control()
        while protocol.greeted:
            if size := protocol.deferred_sendable():
                protocol.deferred_header(size)
            elif protocol.wants_control():
                protocol.control_message()
            else:
                break


def check(data: bytes) -> None:
    script = Script(data)
    connecting = bool(script.number() & 1)
    try:
        peer = Greeting.from_bytes(script.take(_GREETING_SIZE), is_reply=connecting)
    except ProtocolError:
        return
    end = _End(peer, connecting)
    protocol = end.protocol
    end.flush()
    while script:
        writable = protocol.greeted and not (protocol.eof_sent or protocol.closing)
        match action := script.number() % 11:
            case 0 | 1 | 2:
                try:
                    end.receive(_message(script))
                except ProtocolError:
                    return
            case 3 | 4 if protocol.buffered:
                end.read(script.pick((*_SIZES[1:], 1 << 18)), into=action == 4)
            case 5 if writable and protocol.sendable():
                protocol.header(DATA, min(protocol.sendable(), script.number(2) + 1))
            case 6 if protocol.greeted:
                protocol.send_eof()
            case 7 if protocol.greeted:
                protocol.close()
                end.receiver.discard()
                end.unread.clear()
            case 8:
                end.receiver.review()
            case 9 if writable and protocol.window:
                protocol.defer(min(protocol.window, script.number() + 1))
            case 10:
                # The send queue is full, so the next message comes before any credit has gone.
                try:
                    end.receive(_message(script))
                except ProtocolError:
                    return
                continue
        end.flush()
        assert protocol.buffered == len(end.unread) <= _OWN.window
        assert len(end.posted) >= 4
        assert 0 <= protocol.slots <= peer.slots
        assert 0 <= protocol.window <= peer.window
        assert protocol.capacity > 0
        assert len(protocol._capacity_changes) <= peer.slots


def _message(script: Script) -> bytes:
    kind = script.number()
    if kind >= 0xF0:
        return script.take(script.number() % 16)
    kind &= KIND_MASK
    scale = script.number() % 32 << KIND_BITS
    header = HEADER.pack(VERSION, scale | kind, script.number() % 4, script.usually(0, 4))
    if kind != DATA:
        return header
    start = script.number()
    return header + _PATTERN[start : start + script.pick(_SIZES)]
