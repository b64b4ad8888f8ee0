"""Carries out the peer's requests: receives, placement, READs and atomics. No I/O."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from .._model.completions import WorkStatus
from .._model.operations import Segment
from . import pages, wire
from .framer import Framer
from .memory import LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE, SoftDomain
from .mpa import Terms
from .pages import MOST_TAKEN, SHORT_READ
from .requester import CompletionQueue
from .wire import (
    EARLY_LIMIT,
    LAST,
    MAX_TAGGED,
    MESSAGE_COST,
    TAGGED_HEADER,
    TAGGED_OVERHEAD,
    U32,
    U64,
    Cause,
    Violation,
)

#: From this much on, credit goes back with whatever else is sent.
CREDIT_STEP: Final = EARLY_LIMIT // 4
#: From this much on, it goes back by itself. What is left is enough for the longest inline SEND.
CREDIT_LIMIT: Final = EARLY_LIMIT * 5 // 8


@dataclass(slots=True)
class _Early:
    """A SEND or an immediate that has no receive yet."""

    serial: int
    data: bytearray = field(default_factory=bytearray)
    #: The length, immediate and is_write to report, once it is all here.
    result: tuple[int, int | None, bool] | None = None


@dataclass(slots=True)
class _Read:
    serial: int
    sink_key: int
    sink_offset: int
    length: int
    rkey: int
    address: int
    #: The bytes, if they were taken when the request arrived.
    data: bytes | None = None
    #: If it is for pages: the length of one, and the addresses of those that the peer may read.
    pages: tuple[int, Sequence[int]] | None = None


@dataclass(slots=True)
class _Atomic:
    serial: int
    operation: int
    identifier: int
    rkey: int
    address: int
    operand: int
    expected: int
    #: The old value, once it has run.
    result: int | None = None


class _Refusal(NamedTuple):
    serial: int
    cause: Cause


class Responder:
    """Requests take effect in order of their serial numbers (see ``Requester``).

    A response or a refusal therefore waits for every SEND before it to meet a receive, and a
    refusal waits for the responses before it. WRITEs are placed as they come.
    """

    def __init__(self, domain: SoftDomain, framer: Framer, completions: CompletionQueue) -> None:
        self._domain = domain
        self._framer = framer
        self._completions = completions
        self._extended = False
        self._long_frames = False
        self._read_depth = 0

        #: How many requests have arrived whole.
        self._serial = 0
        #: wr_id, segments, their total length.
        self.receives: deque[tuple[int, tuple[Segment, ...], int]] = deque()
        self.early: deque[_Early] = deque()
        #: The credit that the early messages have used.
        self._held = 0
        #: Credit to return.
        self.owed = 0
        self._send_number = 1
        self._send_offset = 0

        self.responses: deque[_Read | _Atomic] = deque()
        #: How much of the first response has been framed.
        self.offset = 0
        self._request_number = 1
        self._response_number = 0
        self._reads = 0
        #: The serial of the first request that failed, and why. Later ones are ignored.
        self.refusal: _Refusal | None = None

    def start(self, terms: Terms) -> None:
        self._extended = terms.extended
        self._long_frames = terms.long_frames
        self._read_depth = terms.reads_in

    @property
    def carried_out(self) -> int:
        """The serial up to which every SEND has met a receive and every WRITE is placed."""
        if self.early:
            return self.early[0].serial - 1
        return self.refusal.serial - 1 if self.refusal else self._serial

    def _refuse(self, serial: int, cause: Cause) -> None:
        self.refusal = _Refusal(serial, cause)
        while self.responses and self.responses[-1].serial >= serial:
            self.responses.pop()
        while self.early and self.early[-1].serial >= serial:
            self.early.pop()

    def _refuse_access(self, serial: int, rkey: int, right: int) -> None:
        region = self._domain.by_rkey.get(rkey)
        if region is None:
            cause = Cause.INVALID_KEY if right == REMOTE_WRITE else Cause.INVALID_SOURCE_KEY
        elif region.rights & right:
            cause = Cause.OUT_OF_BOUNDS if right == REMOTE_WRITE else Cause.SOURCE_OUT_OF_BOUNDS
        else:
            cause = Cause.MISSING_ACCESS_RIGHT
        self._refuse(serial, cause)

    def write_window(self, rkey: int, address: int, count: int) -> memoryview | None:
        return None if self.refusal else self._domain.remote(rkey, address, count, REMOTE_WRITE)

    def on_write(
        self, rkey: int, address: int, count: int, data: memoryview | None, last: int
    ) -> None:
        """Take ``count`` bytes of a WRITE. Without ``data``, they are in place already."""
        if self.refusal:
            return
        if data:
            target = self._domain.remote(rkey, address, count, REMOTE_WRITE)
            if target is None:
                self._refuse_access(self._serial + 1, rkey, REMOTE_WRITE)
                return
            target[:] = data
        if last:
            self._serial += 1

    def send_window(self, most: int) -> memoryview | None:
        if self.refusal or not self.receives:
            return None
        _, segments, _ = self.receives[0]
        return self._domain.local(segments, self._send_offset, most, LOCAL_WRITE)

    def on_send(
        self,
        number: int,
        offset: int,
        count: int,
        data: memoryview | None,
        last: int,
        immediate: int | None,
        written: int | None = None,
    ) -> None:
        """Take ``count`` bytes of a SEND. Without ``data``, they are in place already.

        With ``written``, this is instead the immediate that follows a WRITE of that many bytes.
        """
        if self.refusal:
            return
        if number != self._send_number:
            raise Violation(Cause.WRONG_SEQUENCE_NUMBER)
        if offset != self._send_offset:
            raise Violation(Cause.WRONG_MESSAGE_OFFSET)
        end = offset + count
        length, is_write = (end, False) if written is None else (written, True)
        cost = count + MESSAGE_COST if last else count
        # A peer that keeps to its credit is never owed more than this. One that ignores it, and
        # reads no acknowledgements, could otherwise make the debt grow without limit.
        if self.owed + cost > EARLY_LIMIT and self._extended:
            raise Violation(Cause.NO_BUFFER)
        if self.receives:
            _, segments, room = self.receives[0]
            if end > room or (data and not self._domain.scatter(segments, offset, data)):
                self._fail_receive(self._serial + 1, end > room)
                return
            self.owed += cost
            if last:
                self._complete(0, length, immediate, is_write)
        else:
            self._held += cost
            if self._held > EARLY_LIMIT:
                raise Violation(Cause.NO_BUFFER)
            if not self.early or self.early[-1].result:
                self.early.append(_Early(self._serial + 1))
            if data:
                self.early[-1].data += data
            if last:
                self.early[-1].result = length, immediate, is_write
        if last:
            self._serial += 1
            self._send_number = (number + 1) & U32
            self._send_offset = 0
        else:
            self._send_offset = end

    def match_early(self) -> None:
        """Give the oldest early message to the receive that has just been posted."""
        _, segments, room = self.receives[0]
        message = self.early.popleft()
        cost = len(message.data)
        if cost > room or not self._domain.scatter(segments, 0, memoryview(message.data)):
            self._fail_receive(message.serial, cost > room)
            return
        if message.result:
            cost += MESSAGE_COST
            length, immediate, is_write = message.result
            self._complete(0, length, immediate, is_write)
        self._held -= cost
        self.owed += cost

    def _fail_receive(self, serial: int, too_long: bool) -> None:
        status = WorkStatus.LOC_LEN_ERR if too_long else WorkStatus.LOC_PROT_ERR
        self._complete(status.value, 0, None, False)
        self._refuse(serial, Cause.MESSAGE_TOO_LONG if too_long else Cause.FAULTY_RECEIVE)

    def _complete(self, status: int, length: int, immediate: int | None, is_write: bool) -> None:
        wr_id, _, _ = self.receives.popleft()
        self._completions.entries.append((wr_id, status, length, immediate, is_write))
        self._completions.receive_slots += 1

    def _admit(self, number: int, counts: bool) -> None:
        """Number a READ or an atomic. All but a confirmation count against the READ depth."""
        if number != self._request_number:
            raise Violation(Cause.WRONG_SEQUENCE_NUMBER)
        if counts:
            self._reads += 1
        confirmations = len(self.responses) + 1 - self._reads
        if self._reads > self._read_depth or confirmations > wire.MAX_CONFIRMATIONS:
            raise Violation(Cause.NO_BUFFER)
        self._request_number = (number + 1) & U32
        self._serial += 1

    def _is_next(self) -> bool:
        """Whether all earlier requests have taken effect, so that a new one can run at once.

        Running it then keeps a later WRITE from overtaking it.
        """
        if self.early:
            return False
        if not self.responses:
            return True
        latest = self.responses[-1]
        return (latest.data if isinstance(latest, _Read) else latest.result) is not None

    def on_read_request(self, number: int, body: memoryview) -> None:
        if self.refusal:
            return
        read = _Read(self._serial + 1, *wire.READ_BODY.unpack(body))
        self._admit(number, bool(read.length) or not self._extended)
        source = self._source(read, 0)
        if source is None:
            return
        if read.length <= SHORT_READ and self._is_next():
            read.data = bytes(source)
        self.responses.append(read)

    def on_pages_request(self, number: int, body: memoryview) -> None:
        if self.refusal:
            return
        sink_key, length, rkey, addresses = pages.decode(body)
        self._admit(number, True)
        views = self._domain.remote_pages(rkey, addresses, length)
        if len(views) < len(addresses):
            # The pages before the faulty one are still sent, which tells the peer which it is.
            self._refuse_access(self._serial + bool(views), rkey, REMOTE_READ)
        if views:
            read = _Read(self._serial, sink_key, 0, length * len(addresses), rkey, 0)
            read.pages = length, addresses[: len(views)]
            if length <= SHORT_READ and read.length <= MOST_TAKEN and self._is_next():
                read.data = b"".join(views)
            self.responses.append(read)

    def _source(self, read: _Read, offset: int) -> memoryview | bytes | None:
        """Return the rest of what a READ asks for, or refuse it."""
        if not read.length:
            return b""
        source: memoryview | bytes | None
        if read.pages:
            length, addresses = read.pages
            views = self._domain.remote_pages(read.rkey, addresses, length)
            source = b"".join(views) if views else None
        else:
            rest = read.length - offset
            source = self._domain.remote(read.rkey, read.address + offset, rest, REMOTE_READ)
        if source is None:
            self._refuse_access(read.serial, read.rkey, REMOTE_READ)
        return source

    def on_atomic_request(self, number: int, body: memoryview) -> None:
        if self.refusal:
            return
        operation, identifier, rkey, address, operand, mask, expected, compare_mask = (
            wire.ATOMIC_BODY.unpack(body)
        )
        self._admit(number, True)
        atomic = _Atomic(self._serial, operation, identifier, rkey, address, operand, expected)
        unmasked = (wire.FETCH_ADD, 0, U64), (wire.COMPARE_SWAP, U64, U64)
        if address % 8 or (operation, mask, compare_mask) not in unmasked:
            self._refuse(atomic.serial, Cause.MALFORMED_MESSAGE)
        elif self._target(atomic) is not None:
            if self._is_next():
                self._run(atomic)
            self.responses.append(atomic)

    def _target(self, atomic: _Atomic) -> memoryview | None:
        target = self._domain.remote(atomic.rkey, atomic.address, 8, REMOTE_ATOMIC)
        if target is None:
            self._refuse_access(atomic.serial, atomic.rkey, REMOTE_ATOMIC)
        return target

    def _run(self, atomic: _Atomic) -> bool:
        target = self._target(atomic)
        if target is None:
            return False
        (old,) = wire.HOST_WORD.unpack(target)
        if atomic.operation == wire.FETCH_ADD:
            target[:] = wire.HOST_WORD.pack((old + atomic.operand) & U64)
        elif old == atomic.expected:
            target[:] = wire.HOST_WORD.pack(atomic.operand)
        atomic.result = old
        return True

    def emit(self) -> bool:
        """Frame the first response, as far as there is room; say whether it is finished."""
        response = self.responses[0]
        if self.early and self.early[0].serial <= response.serial:
            return False
        if isinstance(response, _Read):
            if not self._emit_read(response):
                return False
            if response.length or not self._extended:
                self._reads -= 1
        else:
            if response.result is None and not self._run(response):
                return False
            body = wire.ATOMIC_RESPONSE_BODY.pack(response.identifier, response.result)
            self._add_response(wire.ATOMIC_RESPONSE, body)
            self._reads -= 1
        self.responses.popleft()
        return True

    def _emit_read(self, read: _Read) -> bool:
        framer, offset = self._framer, self.offset
        source = self._source(read, offset) if read.data is None else read.data
        self.offset = 0
        if source is None:
            return False
        # A long FPDU has its size in the upper half of its offset.
        may_be_long = self._long_frames and not (read.sink_offset + read.length) >> 32
        # Pages take one FPDU, so that they are gathered only once.
        least = wire.MAX_PAGES_BYTES if read.pages else MAX_TAGGED
        while True:
            most = max(framer.room, least) if may_be_long else MAX_TAGGED
            payload, source = source[:most], source[most:]
            size, sink = len(payload), (read.sink_offset + offset) & U64
            control = wire.READ_RESPONSE | (LAST if offset + size == read.length else 0)
            if size > MAX_TAGGED:
                header = TAGGED_HEADER.pack(0, control, read.sink_key, size << 32 | sink)
            else:
                header = TAGGED_HEADER.pack(TAGGED_OVERHEAD + size, control, read.sink_key, sink)
            framer.add(header, payload)
            if not source:
                return True
            offset += size
            if framer.full:
                self.offset = offset
                return False

    def acknowledge(self) -> None:
        """Return credit, and report progress."""
        if self._extended:
            body = wire.ACKNOWLEDGE_BODY.pack(self.owed, self.carried_out)
            self._add_response(wire.ACKNOWLEDGE, body)
        self.owed = 0

    def _add_response(self, kind: int, body: bytes) -> None:
        self._response_number += 1
        self._framer.add_message(kind, wire.RESPONSE_QUEUE, self._response_number, body)

    def terminate(self, cause: Cause) -> None:
        if self._extended:
            body = wire.EXTENDED_TERMINATE_BODY.pack(cause, 0, self.carried_out)
        else:
            body = wire.TERMINATE_BODY.pack(cause, 0)
        self._framer.add_message(wire.TERMINATE, wire.TERMINATE_QUEUE, 1, body)

    def flush(self) -> None:
        self.early.clear()
        self.responses.clear()
        while self.receives:
            self._complete(WorkStatus.WR_FLUSH_ERR.value, 0, None, False)
