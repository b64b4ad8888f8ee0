"""The send queue: turns requests into FPDUs, and completes them in order. No I/O."""

from collections import deque
from typing import Final, TypeAlias

from .._model import operations
from .._model.completions import WorkStatus
from .._model.operations import Completion, Operation, Segment, new_operation
from . import wire
from .framer import Framer
from .memory import LOCAL_WRITE, SoftDomain
from .mpa import Terms
from .pages import PageReads
from .wire import (
    LAST,
    MAX_CONFIRMATIONS,
    MAX_TAGGED,
    MAX_UNTAGGED,
    MESSAGE_COST,
    TAGGED_HEADER,
    TAGGED_OVERHEAD,
    U32,
    U64,
    UNTAGGED_HEADER,
    UNTAGGED_OVERHEAD,
    Cause,
    Violation,
)

#: wr_id, operation, signalled, and data. The data is an inline SEND's header and payload, or the
#: pages that share one request, whose wr_id is then the last page's.
Work: TypeAlias = tuple[int, Operation, bool, tuple[bytes, bytes | memoryview] | PageReads | None]
_Sink: TypeAlias = tuple[Segment, ...] | PageReads

_WRITES: Final = frozenset({operations.WRITE, operations.WRITE_WITH_IMMEDIATE})
#: The operations that bring data back in a response.
_FETCHES: Final = frozenset({operations.READ, operations.COMPARE_SWAP, operations.FETCH_ADD})

#: The credit with a standard peer, which never returns any.
_UNLIMITED: Final = 1 << 62

_LAST_SEND: Final = wire.SEND | LAST


def count_requests(work: Work) -> int:
    _, _, _, data = work
    return len(data.addresses) if isinstance(data, PageReads) else 1


class CompletionQueue:
    """A queue pair's completions, and the queue slots that polling them frees."""

    def __init__(self) -> None:
        self.entries: list[Completion] = []
        self.send_slots = 0
        self.receive_slots = 0


class Requester:
    """Every message that asks something of the peer has a *serial* number, counted from one.

    Neither side sends it with the message, but the peer reports progress and failure by it.
    """

    def __init__(self, domain: SoftDomain, framer: Framer, completions: CompletionQueue) -> None:
        self._domain = domain
        self._framer = framer
        self._completions = completions
        self._extended = False
        self._long_frames = False
        self._read_depth = 0

        self.waiting: deque[Work] = deque()
        #: How much of the first waiting request has been framed.
        self.offset = 0
        #: Framed requests: their last serial, wr_id, signalled, and how many READs or atomics they
        #: stand for.
        self.in_flight: deque[tuple[int, int, bool, int]] = deque()
        self.serial = 0
        self.send_number = 0
        self.credit = 0
        self._request_number = 0

        #: Responses that are due: serial, identifier, destination, length, whether atomic.
        self._due: deque[tuple[int, int, _Sink, int, bool]] = deque()
        self._response_offset = 0
        #: How many of those count against the READ depth, and how many are confirmations.
        self._reads = 0
        self._confirmations = 0
        #: The serial of the latest response, and the latest known to have taken effect.
        self._answered = 0
        self._settled = 0
        #: Slots of finished requests, which the next completion will free.
        self._unsignalled_slots = 0

    def start(self, terms: Terms) -> None:
        self._extended = terms.extended
        self._long_frames = terms.long_frames
        self._read_depth = terms.reads_out
        self.credit = wire.EARLY_LIMIT if terms.extended else _UNLIMITED
        if terms.ready_signal is not None:
            # It names no memory, but Chelsio's devices refuse a key of zero.
            if terms.ready_signal == "READ":
                self._request_read((), 0, 0, 1)
            else:
                self._emit_write(new_operation(operations.WRITE, (), 0, 1))
            self.serial += 1

    def can_confirm(self) -> bool:
        return self._confirmations < MAX_CONFIRMATIONS

    def confirm(self) -> None:
        """Frame a zero-length READ. Its response shows that all before it took effect."""
        self._request_read((), 0, 0, 0)
        self.serial += 1

    def emit(self, only_one: bool) -> bool:
        """Frame waiting requests while there is room; say whether any was finished."""
        waiting, framer = self.waiting, self._framer
        finished = False
        while waiting and not framer.full:
            wr_id, operation, signalled, data = waiting[0]
            opcode = operation.opcode
            fetches = 1 if opcode in _FETCHES else 0
            confirm = signalled and self._extended and not fetches
            if confirm and not self.offset and not self.can_confirm():
                break
            if isinstance(data, PageReads):
                done, fetches = self._emit_pages(data), len(data.addresses)
            elif opcode in _WRITES:
                done = self._emit_write(operation)
            elif fetches:
                done = self._emit_fetch(operation)
            else:
                done = self._frame_inline(data[0], data[1]) if data else self._emit_send(operation)
            if not done:
                break
            waiting.popleft()
            self.offset = 0
            self.serial += 1
            self.in_flight.append((self.serial, wr_id, signalled, fetches))
            if confirm:
                self.confirm()
            finished = True
            if only_one:
                break
        return finished

    def _frame_inline(self, header: bytes, payload: bytes | memoryview) -> bool:
        """Frame a whole inline SEND, borrowing its payload. Say whether it had the credit."""
        length = len(header) + len(payload)
        if self.credit < length + MESSAGE_COST:
            return False
        self.credit -= length + MESSAGE_COST
        self.send_number += 1
        number = self.send_number & U32
        if length > MAX_UNTAGGED:
            self._frame_long_inline(number, header, memoryview(payload))
        else:
            size = UNTAGGED_OVERHEAD + length
            start = UNTAGGED_HEADER.pack(size, _LAST_SEND, 0, wire.SEND_QUEUE, number, 0)
            self._framer.add(start + header, payload)
        return True

    def _frame_long_inline(self, number: int, header: bytes, payload: memoryview) -> None:
        length, pack = len(header) + len(payload), UNTAGGED_HEADER.pack
        if self._long_frames:
            start = pack(0, _LAST_SEND, length, wire.SEND_QUEUE, number, 0)
            self._framer.add(start + header, payload)
            return
        for offset in range(0, length, MAX_UNTAGGED):
            end = min(offset + MAX_UNTAGGED, length)
            control = _LAST_SEND if end == length else wire.SEND
            size = UNTAGGED_OVERHEAD + end - offset
            start = pack(size, control, 0, wire.SEND_QUEUE, number, offset)
            piece = payload[max(offset - len(header), 0) : end - len(header)]
            self._framer.add(start if offset else start + header, piece)

    def _emit_write(self, operation: Operation) -> bool:
        opcode, segments, length = operation.opcode, operation.segments, operation.length
        address, rkey, immediate = operation.remote_address, operation.rkey, operation.operand
        if opcode == operations.WRITE_WITH_IMMEDIATE and self.credit < MESSAGE_COST:
            return False
        framer, offset = self._framer, self.offset
        while True:
            payload = self._domain.local(segments, offset, MAX_TAGGED, 0) if length else b""
            if payload is None:
                return self._fail_locally(WorkStatus.LOC_PROT_ERR)
            count = len(payload)
            control = wire.WRITE | LAST if offset + count == length else wire.WRITE
            target = (address + offset) & U64
            framer.add(TAGGED_HEADER.pack(TAGGED_OVERHEAD + count, control, rkey, target), payload)
            offset += count
            if offset == length:
                break
            self.offset = offset
            if framer.full:
                return False
        if opcode == operations.WRITE_WITH_IMMEDIATE:
            self.serial += 1
            self.send_number += 1
            self.credit -= MESSAGE_COST
            body = wire.IMMEDIATE_BODY.pack(immediate, length)
            framer.add_message(wire.IMMEDIATE, wire.SEND_QUEUE, self.send_number, body)
        return True

    def _emit_send(self, operation: Operation) -> bool:
        segments, length = operation.segments, operation.length
        is_plain = operation.opcode == operations.SEND
        kind, word = (wire.SEND, 0) if is_plain else (wire.SEND_IMMEDIATE, operation.operand)
        framer, offset = self._framer, self.offset
        number = (self.send_number + 1) & U32
        while True:
            payload = self._domain.local(segments, offset, MAX_UNTAGGED, 0) if length else b""
            if payload is None:
                return self._fail_locally(WorkStatus.LOC_PROT_ERR)
            count = len(payload)
            if self.credit < count + MESSAGE_COST:
                return False
            self.credit -= count
            control = kind | LAST if offset + count == length else kind
            header = UNTAGGED_HEADER.pack(
                UNTAGGED_OVERHEAD + count, control, word, wire.SEND_QUEUE, number, offset
            )
            framer.add(header, payload)
            offset += count
            if offset == length:
                self.credit -= MESSAGE_COST
                self.send_number += 1
                return True
            self.offset = offset
            if framer.full:
                return False

    def _emit_pages(self, pages: PageReads) -> bool:
        if not self._read_depth:
            return self._fail_locally(WorkStatus.LOC_QP_OP_ERR)
        if self._reads >= self._read_depth:
            return False
        self._reads += 1
        self._request_number = number = (self._request_number + 1) & U32
        body, length = pages.encode(number), pages.length * len(pages.addresses)
        self._framer.add_message(wire.PAGES_REQUEST, wire.REQUEST_QUEUE, number, body)
        self._due.append((self.serial + 1, number, pages, length, False))
        return True

    def _emit_fetch(self, operation: Operation) -> bool:
        opcode, segments, length = operation.opcode, operation.segments, operation.length
        address, rkey, operand = operation.remote_address, operation.rkey, operation.operand
        if not self._read_depth:
            return self._fail_locally(WorkStatus.LOC_QP_OP_ERR)
        if opcode != operations.READ and length != 8:
            return self._fail_locally(WorkStatus.LOC_LEN_ERR)
        if self._extended and not length:
            if not self.can_confirm():
                return False
        elif self._reads >= self._read_depth:
            return False
        if opcode == operations.READ:
            self._request_read(segments, length, address, rkey)
            return True
        self._reads += 1
        self._request_number = number = (self._request_number + 1) & U32
        if opcode == operations.FETCH_ADD:
            body = wire.ATOMIC_BODY.pack(wire.FETCH_ADD, number, rkey, address, operand, 0, 0, U64)
        else:
            body = wire.ATOMIC_BODY.pack(
                wire.COMPARE_SWAP, number, rkey, address, operation.swap, U64, operand, U64
            )
        self._framer.add_message(wire.ATOMIC_REQUEST, wire.REQUEST_QUEUE, number, body)
        self._due.append((self.serial + 1, number, segments, length, True))
        return True

    def _request_read(
        self, segments: tuple[Segment, ...], length: int, address: int, rkey: int
    ) -> None:
        if length or not self._extended:
            self._reads += 1
        else:
            self._confirmations += 1
        self._request_number = number = (self._request_number + 1) & U32
        # The sink STag only names the request, so the peer gets no key to our memory.
        body = wire.READ_BODY.pack(number, 0, length, rkey, address)
        self._framer.add_message(wire.READ_REQUEST, wire.REQUEST_QUEUE, number, body)
        self._due.append((self.serial + 1, number, segments, length, False))

    def _fail_locally(self, status: WorkStatus) -> bool:
        """Fail the first waiting request, once those before it have had their answers."""
        if self._due:
            return False
        self.settle(self.serial)
        raise Violation(Cause.LOCAL_FAILURE, status)

    def response_window(self, most: int) -> memoryview | None:
        """Return where the next bytes of a READ response belong."""
        if not self._due:
            return None
        _, _, sink, _, _ = self._due[0]
        if isinstance(sink, PageReads):
            return None
        return self._domain.local(sink, self._response_offset, most, LOCAL_WRITE)

    def _place(self, sink: _Sink, offset: int, data: memoryview) -> bool:
        if isinstance(sink, PageReads):
            return self._domain.scatter_pages(sink, offset, data)
        return self._domain.scatter(sink, offset, data)

    def on_read_response(
        self, stag: int, offset: int, count: int, data: memoryview | None, last: int
    ) -> None:
        """Take ``count`` bytes of a response. Without ``data``, they are in place already."""
        if not self._due:
            raise Violation(Cause.UNEXPECTED_OPCODE)
        serial, number, sink, length, atomic = self._due[0]
        end = offset + count
        if atomic or stag != number:
            raise Violation(Cause.INVALID_KEY, WorkStatus.BAD_RESP_ERR)
        if offset != self._response_offset or end > length or (last and end < length):
            raise Violation(Cause.OUT_OF_BOUNDS, WorkStatus.BAD_RESP_ERR)
        if data and not self._place(sink, offset, data):
            self.settle(serial - 1)
            raise Violation(Cause.LOCAL_FAILURE, WorkStatus.LOC_PROT_ERR)
        if last:
            self._response_offset = 0
            self._finish_response()
        else:
            self._response_offset = end

    def on_atomic_response(self, identifier: int, value: int) -> None:
        if not self._due:
            raise Violation(Cause.UNEXPECTED_OPCODE)
        serial, number, sink, _, atomic = self._due[0]
        if not atomic or identifier != number:
            raise Violation(Cause.MALFORMED_MESSAGE, WorkStatus.BAD_RESP_ERR)
        if not self._place(sink, 0, memoryview(wire.HOST_WORD.pack(value))):
            self.settle(serial - 1)
            raise Violation(Cause.LOCAL_FAILURE, WorkStatus.LOC_PROT_ERR)
        self._finish_response()

    def _finish_response(self) -> None:
        self._answered, _, _, length, _ = self._due.popleft()
        if length or not self._extended:
            self._reads -= 1
        else:
            self._confirmations -= 1
        self.settle(self._answered)

    def on_acknowledge(self, credit: int, serial: int) -> None:
        self.credit += credit
        if self.credit > wire.EARLY_LIMIT or serial > self.serial:
            raise Violation(Cause.MALFORMED_MESSAGE)
        self.settle(serial)

    def settle(self, serial: int) -> None:
        """Complete the requests up to a serial, stopping at one that lacks its response."""
        if serial > self._settled:
            self._settled = serial
        in_flight, completions = self.in_flight, self._completions
        while in_flight:
            own, wr_id, signalled, fetches = in_flight[0]
            if own > (self._answered if fetches else self._settled):
                break
            in_flight.popleft()
            self._unsignalled_slots += fetches or 1
            if signalled:
                completions.entries.append((wr_id, 0, 0, None, False))
                completions.send_slots += self._unsignalled_slots
                self._unsignalled_slots = 0

    def _settle_pages(self) -> int:
        """If a response of pages has been broken off, count and return those that came whole."""
        if not self._due:
            return 0
        serial, _, sink, _, _ = self._due[0]
        if not (isinstance(sink, PageReads) and self._response_offset):
            return 0
        self.settle(serial - 1)
        # The last page succeeds only with the end of the response.
        arrived = min(self._response_offset // sink.length, len(sink.addresses) - 1)
        self._unsignalled_slots += arrived
        return arrived

    def flush(self, status: WorkStatus) -> None:
        """Fail the oldest request with ``status``, and flush the others."""
        arrived = self._settle_pages()
        unfinished = [(wr_id, fetches or 1) for _, wr_id, _, fetches in self.in_flight]
        unfinished += [(work[0], count_requests(work)) for work in self.waiting]
        wr_ids = [last - back for last, count in unfinished for back in reversed(range(count))]
        del wr_ids[:arrived]
        self.in_flight.clear()
        self.waiting.clear()
        self._due.clear()
        self.offset = 0
        for wr_id in wr_ids:
            self._completions.entries.append((wr_id, status.value, 0, None, False))
            self._completions.send_slots += self._unsignalled_slots + 1
            self._unsignalled_slots = 0
            status = WorkStatus.WR_FLUSH_ERR
