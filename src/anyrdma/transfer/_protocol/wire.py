"""The messages on the header stream, as docs/wire-transfer.md describes them. No I/O."""

from __future__ import annotations

import enum
import functools
import math
import struct
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from struct import Struct
from types import MappingProxyType
from typing import Final, NamedTuple

from ..._util.layout import Paging, Spec, Structure
from ..._util.ties import Ties
from .._arrays.spans import LONGEST_PIECE, MOST_SPANS, Place, Span

VERSION: Final = 2
MAGIC: Final = b"ARTR"
#: The number of a HELLO says which end sent it, so that an echo does not pass for an agent.
CONNECTED, ACCEPTED = 0, 1
CHALLENGE_SIZE: Final = 32
PROOF_SIZE: Final = 32

LONGEST_HEADER: Final = 1 << 20
LONGEST_OFFER: Final = 32 << 20
MOST_ARRAYS: Final = 1_000_000
MOST_NICS: Final = 32
#: The wants and grants that one loan may have open.
MOST_TICKETS: Final = 64
#: What a sender may have sent of offers that are yet to be received, and what each counts extra.
CREDIT: Final = 64 << 20
OFFER_COST: Final = 1024

HELLO, OFFER, RETURN, WITHDRAW, WANT, GRANT, RELEASE, DONE, DECLINE, CONFIRM, JOIN, JOINING = range(
    1, 13
)
PROOF: Final = 13

NO_AGENT: Final = "it is no transfer agent: it did not greet as one"

FRAME: Final = Struct(">B3xIQ")
# Version 1 counted its NICs in the last byte. It refuses a peer with none, and names the version.
_HELLO = Struct(">4sBx")
_NIC = Struct(">BBH")
_OFFER = Struct(">BB?xIIIQ")
_SPEC = Struct(">HHIBB")
_HOME = Struct(">IQ")
_TIE = Struct(">IIQ")
_WANT = Struct(">QB")
_SPAN = Struct(">IQI")
_GRANT = Struct(">I")
_PLACE = Struct(">IQ?")
TICKET: Final = Struct(">Q")

#: The least and the most bytes that each kind of message has.
_LENGTHS = {
    HELLO: (_HELLO.size, 4096),
    PROOF: (PROOF_SIZE, 4096),
    OFFER: (_OFFER.size, LONGEST_OFFER),
    WANT: (_WANT.size + _SPAN.size, _WANT.size + MOST_SPANS * _SPAN.size),
    GRANT: (_GRANT.size + _PLACE.size, _GRANT.size + MOST_SPANS * _PLACE.size),
    RELEASE: (TICKET.size, TICKET.size),
    JOIN: (0, 1024),
    JOINING: (1, 1024),
    **dict.fromkeys([RETURN, WITHDRAW, DONE, DECLINE, CONFIRM], (0, 0)),
}
# Sizes and addresses stay below these, so that no sum of them leaves 64 bits.
_SIZE_LIMIT, _ADDRESS_LIMIT = 1 << 56, 1 << 63
_MOST_DIMENSIONS = 64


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


class OfferBody(NamedTuple):
    header: bytes
    structure: Structure
    specs: Sequence[Spec]
    paging: Paging | None
    #: By the number of the sender's NIC, where all the arrays are, if they are pinned for it.
    homes: Mapping[int, Sequence[Place[int]]]
    ties: Ties = MappingProxyType({})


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
    return bytes([len(nics)]) + b"".join(_NIC.pack(*nic) for nic in nics)


def decode_nics(body: bytes) -> list[NicTerms]:
    count = int.from_bytes(body[:1])
    end = 1 + count * _NIC.size
    if not 0 < count <= MOST_NICS or len(body) < end:
        raise ProtocolError(f"its greeting lists {count} NICs in {len(body)} bytes")
    fields = _NIC.iter_unpack(body[1:end])
    return [NicTerms(network, bool(flags & 1), max(reads, 1)) for network, flags, reads in fields]


def encode_offer(offer: OfferBody) -> bytes:
    header, structure, specs, paging, homes, ties = offer
    if len(specs) > MOST_ARRAYS:
        raise ValueError(f"an offer can have {MOST_ARRAYS} arrays, not {len(specs)}; send several")
    parts = [header, *map(_encode_spec, specs)]
    pages = page_bytes = 0
    if paging is not None:
        pages, page_bytes = len(paging.offsets), paging.page_bytes
        parts.append(_swap(array("Q", paging.offsets)).tobytes())
        _check_paging(parts[-1], page_bytes)
    size = _OFFER.size + sum(map(len, parts)) + len(ties) * _TIE.size
    if size > LONGEST_OFFER:
        raise ValueError(
            f"the names, shapes and page indices take {size} bytes, and an offer can have "
            f"{LONGEST_OFFER}; send several"
        )
    # Without the places of pinned arrays the peer asks for them, so they may be left out.
    if size + len(homes) * (1 + len(specs) * _HOME.size) > LONGEST_OFFER:
        homes = {}
    for nic, places in homes.items():
        parts.append(bytes([nic]))
        parts += [_HOME.pack(rkey, address) for rkey, address, _ in places]
    if ties:
        parts += [_TIE.pack(number, *tie) for number, tie in ties.items()]
    start = _OFFER.pack(
        structure, len(homes), bool(ties), len(header), len(specs), pages, page_bytes
    )
    return b"".join([start, *parts])


def _swap(numbers: array[int]) -> array[int]:
    """Turn ``numbers`` from the host's byte order to the wire's, or back."""
    if sys.byteorder == "little":
        numbers.byteswap()
    return numbers


def _check_paging(offsets: bytes, page_bytes: int) -> None:
    # An offset is within the limit if its most significant byte is zero.
    if not 0 < page_bytes < _SIZE_LIMIT or offsets[::8].strip(b"\0"):
        raise ValueError("page_bytes must be positive, and it and each page's offset below 2**56")


# A cache's layers, and a model's, mostly repeat one spec.
@functools.lru_cache(maxsize=256)
def _encode_spec(spec: Spec) -> bytes:
    name, dtype = (spec.name or "").encode(), spec.dtype.encode()
    if max(len(name), len(dtype)) > 0xFFFF:
        raise ValueError(f"the name or the dtype of {spec.name!r:.80} has more than 65535 bytes")
    if len(spec.shape) > _MOST_DIMENSIONS:
        raise ValueError(
            f"an array has {len(spec.shape)} dimensions, and {_MOST_DIMENSIONS} fit; reshape it"
        )
    start = _SPEC.pack(len(name), len(dtype), spec.itemsize, spec.order == "F", len(spec.shape))
    return start + name + dtype + struct.pack(f">{len(spec.shape)}Q", *spec.shape)


def decode_offer(body: bytes) -> OfferBody:
    try:
        return _decode_offer(body)
    except (struct.error, ValueError, IndexError) as error:
        raise ProtocolError(f"it sent a malformed offer: {error}") from None


def _decode_offer(body: bytes) -> OfferBody:
    code, home_count, has_ties, header_size, count, pages, page_bytes = _OFFER.unpack_from(body)
    structure, at = Structure(code), _OFFER.size + header_size
    most = {Structure.NONE: 0, Structure.SINGLE: 1}.get(structure, MOST_ARRAYS)
    if header_size > LONGEST_HEADER or count > most or (most == 1 and not count):
        raise ValueError(f"{header_size} bytes of header and {count} arrays")
    if home_count > MOST_NICS:
        raise ValueError(f"it has homes on {home_count} NICs")
    header, named = body[_OFFER.size : at], structure is Structure.MAPPING
    specs: list[Spec] = []
    previous = b""
    for _ in range(count):
        if previous and body.startswith(previous, at):
            specs.append(specs[-1])
            at += len(previous)
        else:
            spec, end = _decode_spec(body, at, named)
            # A destination is matched by shape, which therefore has to say what the pages are.
            if page_bytes and (spec.shape[:-1] != (pages,) or spec.nbytes != pages * page_bytes):
                raise ValueError("the pages do not fit the arrays")
            specs.append(spec)
            previous, at = body[at:end], end
    if named and len({spec.name for spec in specs}) != count:
        raise ValueError("a name comes twice")
    paging = None
    if page_bytes or pages:
        offsets, at = body[at : at + 8 * pages], at + 8 * pages
        _check_paging(offsets, page_bytes)
        paging = Paging(_swap(array("Q", offsets)), page_bytes)
    homes = {}
    for _ in range(home_count):
        nic, start, at = body[at], at + 1, at + 1 + count * _HOME.size
        fields = _HOME.iter_unpack(body[start:at])
        homes[nic] = [(rkey, address % _ADDRESS_LIMIT, False) for rkey, address in fields]
    ties = {}
    if has_ties:
        if not 0 < len(body) - at < count * _TIE.size:
            raise ValueError(f"it has {len(body) - at} bytes of ties for {count} arrays")
        ties = {number: (first, offset) for number, first, offset in _TIE.iter_unpack(body[at:])}
        at = len(body)
    if at != len(body):
        raise ValueError(f"it has {len(body)} bytes and describes {at}")
    return OfferBody(header, structure, specs, paging, homes, ties)


def _decode_spec(body: bytes, at: int, named: bool) -> tuple[Spec, int]:
    name_size, dtype_size, itemsize, fortran, dimensions = _SPEC.unpack_from(body, at)
    dtype_at = at + _SPEC.size + name_size
    shape_at = dtype_at + dtype_size
    shape = struct.unpack_from(f">{dimensions}Q", body, shape_at)
    nbytes = math.prod(shape) * itemsize
    if dimensions > _MOST_DIMENSIONS or nbytes >= _SIZE_LIMIT or fortran > 1:
        raise ValueError(f"an array has {dimensions} dimensions and {nbytes.bit_length()}-bit size")
    name = body[at + _SPEC.size : dtype_at].decode() if named else None
    dtype = body[dtype_at:shape_at].decode()
    return Spec(name, dtype, shape, nbytes, itemsize, "CF"[fortran]), shape_at + 8 * dimensions


def encode_want(ticket: int, rail: int, spans: Sequence[Span]) -> bytes:
    return _WANT.pack(ticket, rail) + b"".join([_SPAN.pack(*span) for span in spans])


def decode_want(body: bytes, specs: Sequence[Spec]) -> tuple[int, int, list[Span]]:
    """Return the ticket, the rail and the spans, if those lie within the arrays."""
    if len(body) <= _WANT.size or (len(body) - _WANT.size) % _SPAN.size:
        raise ProtocolError("it sent a malformed want")
    spans = list(_SPAN.iter_unpack(body[_WANT.size :]))
    total = 0
    for number, start, length in spans:
        total += length
        if number >= len(specs) or not 0 < length <= specs[number].nbytes - start:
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
    return size, [(rkey, address % _ADDRESS_LIMIT, packed) for rkey, address, packed in fields]
