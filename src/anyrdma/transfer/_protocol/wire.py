"""The messages on the header stream, as docs/wire-transfer.md describes them. No I/O."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from struct import Struct
from typing import Final, NamedTuple

from .spans import LONGEST_PIECE, MOST_SPANS, Place, Span

VERSION: Final = 2
MAGIC: Final = b"ARTR"
#: The number of a HELLO says which end sent it, so that an echo does not pass for an agent.
CONNECTED, ACCEPTED = 0, 1
CHALLENGE_SIZE: Final = 32
PROOF_SIZE: Final = 32

LONGEST_OFFER: Final = 32 << 20
MOST_NICS: Final = 32
#: The wants and grants that one loan may have open.
MOST_TICKETS: Final = 64
#: What a sender may have sent of offers that are yet to be received, and what each counts extra.
CREDIT: Final = 64 << 20
OFFER_COST: Final = 1024

HELLO, OFFER, RETURN, WITHDRAW, WANT, GRANT, RELEASE, DONE, DECLINE, CONFIRM, JOIN, JOINING = range(
    1, 13
)
PROOF, SELECT, REFUSE, PROGRESS, PULL, FILLED, FREED, TAKEN, WINDOW = range(13, 22)
#: The first byte of a DECLINE or a REFUSE says whether a handler has raised. The reason follows.
LONGEST_REASON: Final = 4096

NO_AGENT: Final = "it is no transfer agent: it did not greet as one"

FRAME: Final = Struct(">B3xIQ")
# Version 1 counted its NICs in the last byte. It refuses a peer with none, and names the version.
_HELLO = Struct(">4sBx")
_NIC = Struct(">BBH")
_WANT = Struct(">QB")
_SPAN = Struct(">IQI")
_GRANT = Struct(">I")
_PLACE = Struct(">IQ?")
TICKET: Final = Struct(">Q")
COUNT: Final = Struct(">Q")
#: Where a chunk is in a ring, and its length.
CHUNK: Final = Struct(">II")

#: The least and the most bytes that each kind of message has.
_LENGTHS = {
    HELLO: (_HELLO.size, 4096),
    PROOF: (PROOF_SIZE, 4096),
    OFFER: (32, LONGEST_OFFER),
    SELECT: (1, LONGEST_OFFER),
    WANT: (_WANT.size + _SPAN.size, _WANT.size + MOST_SPANS * _SPAN.size),
    GRANT: (_GRANT.size + _PLACE.size, _GRANT.size + MOST_SPANS * _PLACE.size),
    RELEASE: (TICKET.size, TICKET.size),
    JOIN: (0, 1024),
    JOINING: (1, 1024),
    **dict.fromkeys([PROGRESS, DONE, TAKEN], (COUNT.size, COUNT.size)),
    **dict.fromkeys([DECLINE, REFUSE], (0, 1 + LONGEST_REASON)),
    **dict.fromkeys([RETURN, WITHDRAW, CONFIRM, FREED, WINDOW], (0, 0)),
    PULL: (4, LONGEST_OFFER),
    FILLED: (CHUNK.size, CHUNK.size),
}
ADDRESS_LIMIT: Final = 1 << 63


class ProtocolError(Exception):
    """The peer broke the protocol. Programs see it as the cause of a ``BrokenResourceError``."""


class VersionError(ProtocolError):
    """The peer is an agent, but too old."""


class Network(enum.IntEnum):
    """NICs can talk to each other if they have the same one. ``soft`` speaks iWARP."""

    IWARP = 1
    ROCE = 2
    INFINIBAND = 3


class NicTerms(NamedTuple):
    network: int
    has_address: bool
    reads: int
    #: Whether it is the stream's, and is to be used only for want of another.
    is_spare: bool = False


def cost_of(offer: bytes) -> int:
    """Return the credit that an offer takes."""
    return len(offer) + OFFER_COST


def frame(kind: int, number: int, body: bytes = b"") -> bytes:
    return FRAME.pack(kind, len(body), number) + body


class Deframer:
    """Collects whole messages. It holds one at most, and checks its length first."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._wanted = 0

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """Yield the kind, the number and the body of each message that ``data`` completes."""
        if self._pending:
            self._pending += data
            if len(self._pending) < self._wanted:
                return
            data, self._pending = bytes(self._pending), bytearray()
        start, self._wanted = 0, 0
        while len(data) - start >= FRAME.size:
            kind, length, number = unpack_frame(data, start)
            end = start + FRAME.size + length
            if end > len(data):
                self._wanted = end - start
                break
            yield kind, number, data[end - length : end]
            start = end
        if start < len(data):
            self._pending += data[start:]


def unpack_frame(data: bytes, start: int = 0) -> tuple[int, int, int]:
    kind, length, number = FRAME.unpack_from(data, start)
    if kind not in _LENGTHS:
        raise ProtocolError(f"it sent a message of unknown kind {kind}")
    least, most = _LENGTHS[kind]
    if not least <= length <= most:
        raise ProtocolError(f"it sent a message of kind {kind} with {length} bytes")
    return kind, length, number


def encode_hello(challenge: bytes) -> bytes:
    return _HELLO.pack(MAGIC, VERSION) + challenge


def check_hello(body: bytes) -> None:
    """A later version speaks this one to us, and may have put more at the end."""
    if len(body) < _HELLO.size or not body.startswith(MAGIC):
        raise ProtocolError(NO_AGENT)
    _, version = _HELLO.unpack_from(body)
    if version < VERSION:
        raise VersionError(
            f"it speaks version {version} of the transfer protocol, which has no secret, and this "
            f"agent version {VERSION}; upgrade anyrdma there"
        )
    if len(body) < _HELLO.size + CHALLENGE_SIZE:
        raise ProtocolError(NO_AGENT)


def encode_nics(nics: Sequence[NicTerms]) -> bytes:
    packed = (
        _NIC.pack(nic.network, nic.has_address | nic.is_spare << 1, nic.reads) for nic in nics
    )
    return bytes([len(nics)]) + b"".join(packed)


def after_nics(body: bytes) -> bytes:
    return body[1 + int.from_bytes(body[:1]) * _NIC.size :]


def decode_nics(body: bytes) -> list[NicTerms]:
    count = int.from_bytes(body[:1])
    end = 1 + count * _NIC.size
    if not 0 < count <= MOST_NICS or len(body) < end:
        raise ProtocolError(f"its greeting lists {count} NICs in {len(body)} bytes")
    fields = _NIC.iter_unpack(body[1:end])
    return [
        NicTerms(network, bool(flags & 1), max(reads, 1), bool(flags & 2))
        for network, flags, reads in fields
    ]


def encode_reason(reason: str, *, has_raised: bool = False) -> bytes:
    text = reason.encode(errors="replace")[:LONGEST_REASON]
    return bytes([has_raised]) + text if text else b""


def decode_reason(body: bytes) -> tuple[str, bool]:
    """Return the reason, and whether a handler has raised."""
    return body[1:].decode(errors="replace"), body.startswith(b"\1")


def encode_want(ticket: int, rail: int, spans: Sequence[Span]) -> bytes:
    return _WANT.pack(ticket, rail) + b"".join([_SPAN.pack(*span) for span in spans])


def decode_want(body: bytes, size_of: Callable[[int], int]) -> tuple[int, int, list[Span]]:
    """Return the ticket, the rail and the spans, if those lie within the arrays.

    :param size_of: gives the bytes of the array with a number, and 0 if there is none
    """
    if len(body) <= _WANT.size or (len(body) - _WANT.size) % _SPAN.size:
        raise ProtocolError("it sent a malformed want")
    spans = list(_SPAN.iter_unpack(body[_WANT.size :]))
    total = 0
    for number, start, length in spans:
        total += length
        if not 0 < length <= size_of(number) - start:
            raise ProtocolError("it asked for bytes that were not lent")
    if total > LONGEST_PIECE:
        raise ProtocolError(f"it asked for {total} bytes at once")
    ticket, rail = _WANT.unpack_from(body)
    return ticket, rail, spans


def encode_grant(size: int, places: Sequence[Place[int]]) -> bytes:
    return _GRANT.pack(size) + b"".join([_PLACE.pack(*place) for place in places])


def decode_grant(body: bytes, spans: Sequence[Span]) -> tuple[int, list[Place[int]]]:
    """Return how many of the wanted bytes are granted, and a place for each span that has any."""
    count, rest = divmod(len(body) - _GRANT.size, _PLACE.size)
    if rest or not 0 < count <= len(spans):
        raise ProtocolError("it sent a malformed grant")
    (size,) = _GRANT.unpack_from(body)
    before_last = sum([length for _, _, length in spans[: count - 1]])
    if not 0 < size - before_last <= spans[count - 1][2]:
        raise ProtocolError(f"it granted {size} bytes in {count} places")
    fields = _PLACE.iter_unpack(body[_GRANT.size :])
    return size, [(rkey, address % ADDRESS_LIMIT, packed) for rkey, address, packed in fields]
