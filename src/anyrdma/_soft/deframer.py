"""Splits the incoming bytes into FPDUs, and hands them on. No I/O."""

from typing import Final

from . import wire
from .framer import checksum
from .mpa import Terms
from .requester import Requester
from .responder import Responder
from .wire import (
    KIND_MASK,
    LAST,
    READ_REQUEST,
    READ_RESPONSE,
    SEND,
    SEND_IMMEDIATE,
    TAGGED,
    TAGGED_HEADER,
    U32,
    UNTAGGED_HEADER,
    WRITE,
    Cause,
    Terminated,
    Violation,
)

#: An FPDU up to this size is collected whole; a longer one is placed as it arrives.
_COLLECT_LIMIT: Final = 4096
#: Shorter payloads are cheaper to copy, many from one read, than to read into place one by one.
_SHORTEST_PLACED: Final = 16384

_TAGGED_SIZE: Final = TAGGED_HEADER.size
_UNTAGGED_SIZE: Final = UNTAGGED_HEADER.size

#: The queue and the size of the body of each message that carries no payload.
_CONTROL: Final = {
    wire.READ_REQUEST: (wire.REQUEST_QUEUE, wire.READ_BODY.size),
    wire.IMMEDIATE: (wire.SEND_QUEUE, wire.IMMEDIATE_BODY.size),
    wire.ATOMIC_REQUEST: (wire.REQUEST_QUEUE, wire.ATOMIC_BODY.size),
    wire.ATOMIC_RESPONSE: (wire.RESPONSE_QUEUE, wire.ATOMIC_RESPONSE_BODY.size),
    wire.ACKNOWLEDGE: (wire.RESPONSE_QUEUE, wire.ACKNOWLEDGE_BODY.size),
}
_STANDARD_PAYLOADS: Final = frozenset({WRITE, READ_RESPONSE, SEND, wire.SEND_SOLICITED})
_EXTENDED_PAYLOADS: Final = _STANDARD_PAYLOADS | {SEND_IMMEDIATE}


class Deframer:
    def __init__(self, requester: Requester, responder: Responder) -> None:
        self._requester = requester
        self._responder = responder
        self._crc = False
        self._extended = False
        self._long_frames = False
        self._payloads = _STANDARD_PAYLOADS
        self._response_number = 1
        #: Whether the header of an FPDU has arrived.
        self.heard = False

        #: The start of an FPDU that is being collected.
        self._collected = b""
        #: The payload still to come of an FPDU that is being placed, and then its trailer.
        self.missing = 0
        self._trailer = 0
        #: That FPDU's kind, STag or sequence number, LAST bit and immediate.
        self._open: tuple[int, int, int, int | None] = (0, 0, 0, None)
        self._offset = 0
        self._piece_size = 0

    def start(self, terms: Terms) -> None:
        self._crc = terms.crc
        self._extended = terms.extended
        self._long_frames = terms.long_frames
        if terms.extended:
            self._payloads = _EXTENDED_PAYLOADS

    @property
    def between_frames(self) -> bool:
        return not (self._collected or self.missing or self._trailer)

    @property
    def lookahead(self) -> int:
        """How much to read behind the open payload, to have the next header and no more."""
        return self._trailer + _UNTAGGED_SIZE

    def window(self) -> memoryview | None:
        """Return where the next bytes belong, if they can be read straight into place.

        Keys are checked anew on each call, so the view must not be kept.
        """
        if self._piece_size < _SHORTEST_PLACED:
            return None
        kind, key, _, _ = self._open
        if kind == WRITE:
            return self._responder.write_window(key, self._offset, self.missing)
        if kind == READ_RESPONSE:
            return self._requester.response_window(self.missing)
        return self._responder.send_window(self.missing)

    def advance(self, count: int, data: memoryview | None = None) -> None:
        """Take more of the open payload. Without ``data``, it has been put in the window."""
        kind, key, last, immediate = self._open
        offset = self._offset
        self._offset += count
        self.missing -= count
        if self.missing:
            last = 0
        self._place(kind, key, offset, count, data, last, immediate)

    def _place(
        self,
        kind: int,
        key: int,
        offset: int,
        count: int,
        data: memoryview | None,
        last: int,
        immediate: int | None,
    ) -> None:
        if kind == WRITE:
            self._responder.on_write(key, offset, count, data, last)
        elif kind == READ_RESPONSE:
            self._requester.on_read_response(key, offset, count, data, last)
        else:
            self._responder.on_send(key, offset, count, data, last, immediate)

    def feed(self, data: memoryview) -> None:
        """Take bytes from the wire, keeping no view of them."""
        at = 0
        if self._trailer:
            if self.missing:
                at = min(self.missing, len(data))
                self.advance(at, data[:at])
            skipped = min(self._trailer, len(data) - at)
            self._trailer -= skipped
            at += skipped
        elif self._collected:
            data = memoryview(self._collected + data)
            self._collected = b""
        size = len(data)

        # No FPDU is shorter than the longer of the two headers.
        while size - at >= _UNTAGGED_SIZE:
            self.heard = True
            immediate = None
            length, control, word, queue, key, offset = UNTAGGED_HEADER.unpack_from(data, at)
            kind = control & KIND_MASK
            if control & TAGGED:
                _, _, key, offset = TAGGED_HEADER.unpack_from(data, at)
                body, queue = at + _TAGGED_SIZE, wire.SEND_QUEUE
            else:
                body = at + _UNTAGGED_SIZE
                if kind == SEND_IMMEDIATE:
                    immediate = word
            # The length leaves out its own 2 bytes, padding to a multiple of 4, and the CRC's 4.
            end = at + 2 + length
            has_payload = kind in self._payloads
            if end < body:
                count, offset = self._long_payload(length, kind, word, offset)
                end = body + count
                length = end - at - 2
            following = at + ((length + 9) & ~3)
            if not has_payload:
                self._check_control(kind, control, queue, offset, end - body)
            elif queue != wire.SEND_QUEUE:
                raise Violation(Cause.INVALID_QUEUE)

            if following > size:
                # With a CRC, nothing may be placed before it has been checked.
                if self._crc or not has_payload or length <= _COLLECT_LIMIT:
                    break
                self._open = kind, key, control & LAST, immediate
                self._offset = offset
                self.missing = self._piece_size = end - body
                self._trailer = following - max(end, size)
                if piece := data[body:end]:
                    self.advance(len(piece), piece)
                return
            if self._crc:
                covered = following - 4
                if checksum(bytes(data[at:covered])) != data[covered:following]:
                    raise Violation(Cause.WRONG_CRC)

            at = following
            if has_payload:
                self._place(
                    kind, key, offset, end - body, data[body:end], control & LAST, immediate
                )
            else:
                self._on_control(kind, key, data[body:end])
        if at < size:
            self._collected = bytes(data[at:])

    def _long_payload(self, length: int, kind: int, word: int, offset: int) -> tuple[int, int]:
        """Return the size and the offset of the payload of an FPDU whose length is too short."""
        size = word
        if kind == READ_RESPONSE:
            size, offset = divmod(offset, 1 << 32)
        is_long = self._long_frames and not length and kind in (SEND, READ_RESPONSE)
        if not (is_long and _COLLECT_LIMIT < size <= wire.MAX_LONG):
            raise Violation(Cause.MALFORMED_MESSAGE)
        return size, offset

    def _check_control(self, kind: int, control: int, queue: int, offset: int, size: int) -> None:
        if kind == wire.TERMINATE:
            if size < wire.TERMINATE_BODY.size:
                raise Violation(Cause.MALFORMED_MESSAGE)
        elif kind == wire.PAGES_REQUEST and self._long_frames:
            if queue != wire.REQUEST_QUEUE or offset or not control & LAST:
                raise Violation(Cause.MALFORMED_MESSAGE)
        elif kind != READ_REQUEST and not (self._extended and kind in _CONTROL):
            raise Violation(Cause.UNEXPECTED_OPCODE)
        elif (queue, size) != _CONTROL[kind] or offset or not control & LAST:
            raise Violation(Cause.MALFORMED_MESSAGE)

    def _on_control(self, kind: int, number: int, body: memoryview) -> None:
        if kind == READ_REQUEST:
            self._responder.on_read_request(number, body)
        elif kind == wire.IMMEDIATE:
            immediate, written = wire.IMMEDIATE_BODY.unpack(body)
            self._responder.on_send(number, 0, 0, None, LAST, immediate, written)
        elif kind == wire.PAGES_REQUEST:
            self._responder.on_pages_request(number, body)
        elif kind == wire.ATOMIC_REQUEST:
            self._responder.on_atomic_request(number, body)
        elif kind == wire.TERMINATE:
            if self._extended and len(body) == wire.EXTENDED_TERMINATE_BODY.size:
                _, _, carried_out = wire.EXTENDED_TERMINATE_BODY.unpack(body)
                self._requester.settle(carried_out)
            cause, _ = wire.TERMINATE_BODY.unpack_from(body)
            raise Terminated(cause)
        else:
            if number != self._response_number:
                raise Violation(Cause.WRONG_SEQUENCE_NUMBER)
            self._response_number = (number + 1) & U32
            if kind == wire.ACKNOWLEDGE:
                self._requester.on_acknowledge(*wire.ACKNOWLEDGE_BODY.unpack(body))
            else:
                self._requester.on_atomic_response(*wire.ATOMIC_RESPONSE_BODY.unpack(body))
