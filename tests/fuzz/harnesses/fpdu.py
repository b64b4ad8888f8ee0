"""A queue pair, with requests of its own in flight, and a peer that sends anything.

Nothing may raise, memory beyond what was granted stays secret and intact, and every request
completes once.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import count
from types import SimpleNamespace

from anyrdma import Access
from anyrdma._model import operations
from anyrdma._model.operations import new_operation, new_segment, paged
from anyrdma._model.provider import QueueShape
from anyrdma._soft import memory, wire
from anyrdma._soft.framer import checksum
from anyrdma._soft.mpa import Terms
from anyrdma._soft.queue_pair import SCRATCH_SIZE, SoftQueuePair

from ._script import Script

SEEDS = [bytes([terms, 0, action]) + bytes(40) for terms in (0, 1, 3) for action in range(16)]

_ALL = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_READ | Access.REMOTE_ATOMIC
_SIZE = 70_000
_SIZES = (0, 1, 3, 8, 100, 2049, 5000, 65_517)
_STEPS = 40
_PAGES = 3
_SECRET = bytes(range(200, 232))
_SCRATCH = memoryview(bytearray(SCRATCH_SIZE))


class Victim:
    """A queue pair, and both its socket and its owner."""

    def __init__(self, terms: Terms, step: int) -> None:
        # Random keys would make a saved input useless.
        keys = count(1)
        memory.secrets = SimpleNamespace(randbits=lambda _: next(keys))  # type: ignore
        domain = memory.SoftDomain()
        self.whole = bytearray(_SECRET + bytes(_SIZE) + _SECRET)
        self.shared = domain.register(memoryview(self.whole)[len(_SECRET) : -len(_SECRET)], _ALL)
        self.private = domain.register(memoryview(bytearray(_SECRET)), Access.LOCAL_WRITE)
        self.inbox = memoryview(b"")
        self.step = step
        self.blocked = self.stalled = self.ended = False
        shape = QueueShape(send_depth=_STEPS * _PAGES, receive_depth=_STEPS, elements=2, reads=2)
        self.queue = SoftQueuePair(domain, shape, self, _SCRATCH)
        self.queue.start(self, terms)

    def feed(self, data: bytes) -> None:
        self.inbox = memoryview(data)
        while self.inbox and not self.ended:
            before = len(self.inbox)
            self.queue.receive()
            assert self.ended or len(self.inbox) < before

    def sendmsg(
        self, buffers: Sequence[bytes | memoryview], ancillary: object, flags: int, /
    ) -> int:
        if self.blocked:
            raise BlockingIOError
        data = b"".join(buffers)
        assert _SECRET not in data
        return min(len(data), max(self.step, 5000))

    def recv_into(self, buffer: memoryview, /) -> int:
        return self.recvmsg_into([buffer])[0]

    def recvmsg_into(self, buffers: Sequence[memoryview], /) -> tuple[int, object, object, object]:
        if not self.inbox:
            raise BlockingIOError
        most = max(self.step, len(self.inbox) // 2)
        total = 0
        for buffer in buffers:
            length = min(len(buffer), len(self.inbox), most - total)
            buffer[:length], self.inbox = self.inbox[:length], self.inbox[length:]
            total += length
        return total, [], 0, None

    def on_completion(self) -> None:
        pass

    def want_writable(self, wanted: bool) -> None:
        self.stalled = wanted

    def on_end(self, error: OSError | None, unsent: bytes) -> None:
        assert not self.ended
        self.ended = True


class Peer:
    """Builds FPDUs that are mostly right, so that the fuzzer gets past the first check."""

    def __init__(self, script: Script, victim: Victim, crc: bool) -> None:
        self._script = script
        self._victim = victim
        self._crc = crc
        self._numbers = [1, 1, 1, 1]
        self._send_offset = 0

    def _frame(self, header: bytes, payload: bytes) -> bytes:
        covered = header + payload + bytes(-len(payload) % 4)
        return covered + (checksum(covered) if self._crc else bytes(4))

    def _place(self) -> tuple[int, int]:
        script, victim = self._script, self._victim
        region = script.pick((victim.shared, victim.shared, victim.shared, victim.private))
        offset = script.pick((0, -region.address % 8, -8, _SIZE - 8, _SIZE - 4999, _SIZE))
        return script.usually(region.rkey, 4), script.usually(region.address + offset, 8)

    def _tagged(self, kind: int, key: int, offset: int) -> bytes:
        size, last = self._script.pick(_SIZES), self._script.pick((wire.LAST, 0))
        length = self._script.usually(wire.TAGGED_OVERHEAD + size, 2)
        return self._frame(wire.TAGGED_HEADER.pack(length, kind | last, key, offset), b"w" * size)

    def _untagged(self, kind: int, queue: int, body: bytes, last: int = wire.LAST) -> bytes:
        number, offset = self._numbers[queue], 0
        self._numbers[queue] += bool(last)
        if queue == wire.SEND_QUEUE:
            offset = self._send_offset
            self._send_offset = 0 if last else offset + len(body)
        header = wire.UNTAGGED_HEADER.pack(
            wire.UNTAGGED_OVERHEAD + len(body), kind | last, 7, queue, number, offset
        )
        if self._script.number() >= 0xF0:
            at = self._script.number() % len(header)
            header = header[:at] + bytes([self._script.number()]) + header[at + 1 :]
        return self._frame(header, body)

    def message(self, choice: int) -> bytes:
        script = self._script
        match choice:
            case 0:
                return self._tagged(wire.WRITE, *self._place())
            case 1:
                return self._tagged(wire.READ_RESPONSE, script.number() % 8, script.pick(_SIZES))
            case 2:
                kind = script.pick((wire.SEND, wire.SEND_SOLICITED, wire.SEND_IMMEDIATE))
                body = b"s" * script.pick(_SIZES)
                return self._untagged(kind, wire.SEND_QUEUE, body, script.pick((wire.LAST, 0)))
            case 3:
                size = script.usually(script.pick((*_SIZES, _SIZE)), 4)
                body = wire.READ_BODY.pack(1, script.usually(0, 8), size, *self._place())
                return self._untagged(wire.READ_REQUEST, wire.REQUEST_QUEUE, body)
            case 4:
                kind, mask = script.pick(((wire.FETCH_ADD, 0), (wire.COMPARE_SWAP, wire.U64)))
                operands = script.usually(1, 8), script.usually(mask, 8), 0, wire.U64
                body = wire.ATOMIC_BODY.pack(kind, 1, *self._place(), *operands)
                return self._untagged(wire.ATOMIC_REQUEST, wire.REQUEST_QUEUE, body)
            case 5:
                body = wire.IMMEDIATE_BODY.pack(1, script.usually(0, 4))
                return self._untagged(wire.IMMEDIATE, wire.SEND_QUEUE, body)
            case 6:
                kind = script.pick((wire.ACKNOWLEDGE, wire.ATOMIC_RESPONSE))
                body = wire.ACKNOWLEDGE_BODY.pack(script.number() % 8, script.number() % 8)
                return self._untagged(kind, wire.RESPONSE_QUEUE, body)
            case 7:
                body = script.take(script.number() % 16)
                return self._untagged(wire.TERMINATE, wire.TERMINATE_QUEUE, body)
            case 14:
                rkey, _ = self._place()
                addresses = [self._place()[1] for _ in range(script.pick((3, 1, 0, 257)))]
                body = wire.PAGES_BODY.pack(1, script.usually(script.pick(_SIZES), 4), rkey)
                body += struct.pack(f">{len(addresses)}Q", *addresses)
                return self._untagged(wire.PAGES_REQUEST, wire.REQUEST_QUEUE, body)
        return script.take(script.number())


def check(data: bytes) -> None:
    script = Script(data)
    bits = script.number()
    terms = Terms(
        extended=not bits & 1,
        crc=bool(bits & 2),
        reads_in=2,
        reads_out=0 if bits & 4 else 2,
        may_send_first=not bits & 8,
        long_frames=not bits & 3,
    )
    victim = Victim(terms, script.pick((SCRATCH_SIZE, 3, 19, 4099)))
    peer, queue, shared = Peer(script, victim, terms.crc), victim.queue, victim.shared
    standard = operations.WRITE, operations.SEND, operations.READ
    revoked, held = None, b""
    posted, unsignalled = set(), set()
    for wr_id in range(_PAGES, _STEPS * _PAGES + 1, _PAGES):
        if not script:
            break
        action = script.number() % 16
        if action < 9 or action == 14:
            # Keeping back a tail lets the program act in the middle of an FPDU.
            pending = held + peer.message(action)
            cut = max(0, len(pending) - script.pick((0, 0, 2, 9, 3000)))
            victim.feed(pending[:cut])
            held = pending[cut:]
        elif action < 12:
            size = script.pick(_SIZES)
            segments = (new_segment(shared.address, size, shared.lkey),) if size else ()
            if action == 9:
                queue.post_receive(wr_id, segments)
            else:
                opcode = script.pick(range(7) if terms.extended else standard)
                queue.post(wr_id, new_operation(opcode, segments, 0, 1), True)
            posted.add(wr_id)
        elif action == 12:
            victim.blocked = not victim.blocked
        elif action == 15:
            size, first = script.pick(_SIZES[1:-1]), wr_id - _PAGES + 1
            column = memoryview(array("Q", (shared.address + at for at in (_SIZE - size, 0, 7))))
            segment = new_segment(column[0], size, shared.lkey)
            page = new_operation(operations.READ, (segment,), column[0], 1)
            queue.post_chain(queue.encode(first, [paged(page, column, column)]))
            posted.add(wr_id)
            unsignalled.update(range(first, wr_id))
        else:
            shared.close()
            revoked = revoked or bytes(victim.whole)
        if victim.stalled:
            queue.transmit()
    victim.feed(held)
    assert victim.ended == (queue.failure() is not None)
    queue.end(None)
    completed = [wr_id for wr_id, *_ in queue.poll()]
    assert len(completed) == len(set(completed))
    assert set(completed) - unsignalled == posted
    assert victim.whole.startswith(_SECRET)
    assert victim.whole.endswith(_SECRET)
    assert victim.private.view == _SECRET
    assert revoked in (None, victim.whole)
