"""The bodies of OFFER, SELECT and PULL, which describe arrays. No I/O."""

from __future__ import annotations

import enum
import functools
import math
import struct
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from struct import Struct
from types import MappingProxyType
from typing import Any, Final, NamedTuple, TypeAlias

from ..._util import trees
from ..._util.layout import Spec, Structure
from ..._util.ties import Ties
from ..._util.views import Cut, View, reach_of
from .spans import Place, Span
from .wire import ADDRESS_LIMIT, LONGEST_OFFER, MOST_NICS, ProtocolError

LONGEST_HEADER: Final = 1 << 20
MOST_ARRAYS: Final = 1_000_000
#: The flags of an offer. With the second, its arrays can be had through shared memory.
_IS_INLINE, _CAN_BE_PULLED, _HAS_ZONES = 1, 2, 4

_OFFER = Struct(">BBBBQIIIII")
_ROLE = Struct(">2xBxQ")
_SPEC = Struct(">HHIBB")
_VIEW = Struct(">IIQ")
_HOME = Struct(">IQ")
_TIE = Struct(">IIQ")
_ZONE = Struct(f">I{MOST_NICS}s")
_CUT = Struct(">IIB")
_AXIS = Struct(">BQqQ")

# Sizes and offsets stay below this, so that no sum of them and an address leaves 64 bits.
_SIZE_LIMIT = 1 << 56
_MOST_DIMENSIONS = 64
_NOTHING: Mapping[Any, Any] = MappingProxyType({})

#: An array's number, and each rail's distance from it and from the arrays up to the next zone.
Zone: TypeAlias = tuple[int, bytes]


class Role(enum.IntEnum):
    PLAIN = 0
    CALL = 1
    REPLY = 2
    #: Its header is a publication's name.
    FETCH = 3
    #: The same, to be refused if there is none.
    FETCH_NOW = 4


class OfferBody(NamedTuple):
    header: bytes
    structure: Structure
    specs: Sequence[Spec]
    views: Mapping[int, View] = _NOTHING
    #: By the number of the sender's NIC, where all the arrays are, if they are pinned for it.
    homes: Mapping[int, Sequence[Place[int]]] = _NOTHING
    ties: Ties = _NOTHING
    tree: Any = None
    role: int = Role.PLAIN
    #: For a reply, the number of the call.
    call: int = 0
    #: The bytes of all the arrays, end to end, if they are short enough to come along.
    data: bytes | None = None
    can_be_pulled: bool = False
    zones: Sequence[Zone] = ()


def is_loan(structure: Structure, count: int) -> bool:
    """Say whether an offer with so many arrays has to be answered. Plain values need not be."""
    return bool(count) or structure in (Structure.SEQUENCE, Structure.MAPPING)


def role_of(body: bytes) -> tuple[int, int]:
    """Return an offer's role and its call, without decoding the rest."""
    role, call = _ROLE.unpack_from(body)
    if role > Role.FETCH_NOW:
        raise ProtocolError(f"it sent an offer with the unknown role {role}")
    if role >= Role.FETCH and body[0] != Structure.NONE:
        raise ProtocolError("it sent a fetch that has arrays")
    return role, call


def encode_offer(offer: OfferBody) -> bytes:
    header, structure, specs, views, homes, ties, tree, role, call, data, can_pull, zones = offer
    if len(specs) > MOST_ARRAYS:
        raise ValueError(f"an offer can have {MOST_ARRAYS} arrays, not {len(specs)}; send several")
    text = trees.encode(tree) if structure is Structure.TREE else b""
    parts = [header, text, *map(_encode_spec, specs)]
    groups = _grouped(views) if views else ()
    for view, numbers in groups:
        # Pages are counted from 1, so that 0 can say that there are none.
        pages = 0 if view.pages is None else len(view.pages) + 1
        parts += [_VIEW.pack(len(numbers), pages, view.offset), _numbers("I", numbers)]
        parts += [bytes([len(view.strides)]), _numbers("q", view.strides)]
        parts.append(_numbers("Q", view.pages or ()))
    if ties:
        parts += [_TIE.pack(number, *tie) for number, tie in ties.items()]
    size = _OFFER.size + sum(map(len, parts))
    if size > LONGEST_OFFER:
        raise ValueError(
            f"the names, shapes, plain values and page indices take {size} bytes, and an offer "
            f"can have {LONGEST_OFFER}; send several"
        )
    # Without the bytes or their places the peer asks for them, and zones are only advice.
    size += len(homes) * (1 + len(specs) * _HOME.size) + 4 + len(zones) * _ZONE.size
    if size + len(data or b"") > LONGEST_OFFER:
        homes, zones, data = {}, (), None
    if zones:
        parts += [len(zones).to_bytes(4), *(_ZONE.pack(*zone) for zone in zones)]
    for nic, places in homes.items():
        parts.append(bytes([nic]))
        parts += [_HOME.pack(rkey, address) for rkey, address, _ in places]
    counts = len(header), len(text), len(specs), len(groups), len(ties)
    flags = _IS_INLINE * (data is not None) | _CAN_BE_PULLED * can_pull | _HAS_ZONES * bool(zones)
    start = _OFFER.pack(structure, len(homes), role, flags, call, *counts)
    return b"".join([start, *parts, data or b""])


def _grouped(items: Mapping[int, Any]) -> list[tuple[Any, list[int]]]:
    """Return each distinct view or cut with its arrays. Pages are compared by identity."""
    groups: dict[object, tuple[Any, list[int]]] = {}
    for number, item in items.items():
        groups.setdefault((item[:-1], id(item[-1])), (item, []))[1].append(number)
    return list(groups.values())


def _numbers(code: str, values: Sequence[int]) -> bytes:
    return _swap(array(code, values)).tobytes()


def _numbers_at(code: str, body: bytes, at: int, count: int) -> tuple[array[int], int]:
    numbers = array(code)
    if (end := at + count * numbers.itemsize) > len(body):
        raise ValueError("it is cut short")
    numbers.frombytes(body[at:end])
    return _swap(numbers), end


def _swap(numbers: array[int]) -> array[int]:
    """Turn ``numbers`` from the host's byte order to the wire's, or back."""
    if sys.byteorder == "little":
        numbers.byteswap()
    return numbers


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
    # Broadcasting makes such an array out of a few bytes.
    if max(spec.nbytes, *spec.shape, 0) >= _SIZE_LIMIT:
        raise ValueError(f"an array has shape {spec.shape}, and its size must be below 2**56")
    start = _SPEC.pack(len(name), len(dtype), spec.itemsize, spec.order == "F", len(spec.shape))
    return start + name + dtype + struct.pack(f">{len(spec.shape)}Q", *spec.shape)


def decode_offer(body: bytes) -> OfferBody:
    try:
        return _decode_offer(body)
    except (struct.error, ValueError, IndexError) as error:
        raise ProtocolError(f"it sent a malformed offer: {error}") from None


def _decode_offer(body: bytes) -> OfferBody:
    code, home_count, role, flags, call, header_size, tree_size, count, view_count, tie_count = (
        _OFFER.unpack_from(body)
    )
    structure, at = Structure(code), _OFFER.size + header_size + tree_size
    most = MOST_ARRAYS if structure > Structure.SINGLE else code
    if header_size > LONGEST_HEADER or count > most or (most == 1 and not count):
        raise ValueError(f"{header_size} bytes of header and {count} arrays")
    if home_count > MOST_NICS:
        raise ValueError(f"it has homes on {home_count} NICs")
    header, tree = body[_OFFER.size : at - tree_size], None
    if structure is Structure.TREE:
        tree = trees.decode(body[at - tree_size : at], count)
    elif tree_size:
        raise ValueError("it is flat, and has a tree")
    specs: list[Spec] = []
    previous, named = b"", structure >= Structure.MAPPING
    for _ in range(count):
        if previous and body.startswith(previous, at):
            specs.append(specs[-1])
            at += len(previous)
        else:
            spec, end = _decode_spec(body, at, named)
            specs.append(spec)
            previous, at = body[at:end], end
    if structure is Structure.MAPPING and len({spec.name for spec in specs}) != count:
        raise ValueError("a name comes twice")
    views: dict[int, View] = {}
    if max(view_count, tie_count) > count:
        raise ValueError("it has more views or ties than arrays")
    for _ in range(view_count):
        at = _decode_view(body, at, specs, views)
    ties = {}
    if tie_count:
        start, at = at, at + tie_count * _TIE.size
        fields = _TIE.iter_unpack(body[start:at])
        ties = {number: (first, offset) for number, first, offset in fields}
    zones: Sequence[Zone] = ()
    if flags & _HAS_ZONES:
        start, at = at + 4, at + 4 + int.from_bytes(body[at : at + 4]) * _ZONE.size
        zones = list(_ZONE.iter_unpack(body[start:at])) or ()
    homes = {}
    for _ in range(home_count):
        nic, start, at = body[at], at + 1, at + 1 + count * _HOME.size
        fields = _HOME.iter_unpack(body[start:at])
        homes[nic] = [(rkey, address % ADDRESS_LIMIT, False) for rkey, address in fields]
    data = None
    if flags & _IS_INLINE:
        if views:
            raise ValueError("its arrays are inline, and have views")
        start, at = at, at + sum([spec.nbytes for spec in specs])
        data = body[start:at]
    if at != len(body):
        raise ValueError(f"it has {len(body)} bytes and describes {at}")
    can_be_pulled = bool(flags & _CAN_BE_PULLED)
    return OfferBody(
        header, structure, specs, views, homes, ties, tree, role, call, data, can_be_pulled, zones
    )


def _decode_spec(body: bytes, at: int, named: bool) -> tuple[Spec, int]:
    name_size, dtype_size, itemsize, fortran, dimensions = _SPEC.unpack_from(body, at)
    dtype_at = at + _SPEC.size + name_size
    shape_at = dtype_at + dtype_size
    shape = struct.unpack_from(f">{dimensions}Q", body, shape_at)
    nbytes = math.prod(shape) * itemsize
    is_huge = nbytes >= _SIZE_LIMIT or (not nbytes and max(shape, default=0) >= _SIZE_LIMIT)
    if dimensions > _MOST_DIMENSIONS or is_huge or fortran > 1:
        raise ValueError(f"an array has {dimensions} dimensions and {nbytes.bit_length()}-bit size")
    name = body[at + _SPEC.size : dtype_at].decode() if named else None
    dtype = body[dtype_at:shape_at].decode()
    return Spec(name, dtype, shape, nbytes, itemsize, "CF"[fortran]), shape_at + 8 * dimensions


def _decode_view(body: bytes, at: int, specs: Sequence[Spec], views: dict[int, View]) -> int:
    count, page_count, offset = _VIEW.unpack_from(body, at)
    numbers, at = _numbers_at("I", body, at + _VIEW.size, count)
    strides, at = _numbers_at("q", body, at + 1, body[at])
    pages, end = _numbers_at("Q", body, at, max(page_count - 1, 0))
    # An offset is within the limit if its most significant byte is zero.
    if body[at:end:8].strip(b"\0") or offset >= _SIZE_LIMIT or (page_count and strides[0]):
        raise ValueError("an offset is 2**56 or more, or pages have a stride")
    view, checked = View(offset, tuple(strides), pages if page_count else None), None
    for number in numbers:
        if number in views:
            raise ValueError("an array has two views")
        if (spec := specs[number]) is not checked:
            before, size = reach_of(spec.shape, strides, spec.itemsize)
            is_outside = spec.nbytes and (before > offset or size >= _SIZE_LIMIT)
            if is_outside or (page_count and spec.shape[0] != len(pages)):
                raise ValueError("the strides or the pages do not fit the arrays")
        views[number], checked = view, spec
    return end


def encode_pull(numbers: Sequence[int]) -> bytes:
    return _numbers("I", numbers)


def decode_pull(body: bytes, size_of: Callable[[int], int]) -> list[Span]:
    """Return a span for the whole of each array that is named, if those were lent."""
    numbers, end = _numbers_at("I", body, 0, min(len(body) // 4, MOST_ARRAYS))
    if end != len(body) or len(set(numbers)) != len(numbers):
        raise ProtocolError("it sent a malformed pull")
    spans = []
    for number in numbers:
        if not (size := size_of(number)):
            raise ProtocolError("it asked for bytes that were not lent")
        spans.append((number, 0, size))
    return spans


def encode_select(cuts: Mapping[int, Cut]) -> bytes:
    parts = []
    for (axes, positions), numbers in _grouped(cuts):
        parts += [_CUT.pack(len(numbers), len(positions or ()), len(axes)), _numbers("I", numbers)]
        for axis, indices in axes:
            # The step of a single index says nothing, and may be of any size.
            step = indices.step if len(indices) > 1 else 1
            parts.append(_AXIS.pack(axis, indices.start, step, len(indices)))
        parts.append(_numbers("Q", positions or ()))
    if (size := sum(map(len, parts))) > LONGEST_OFFER:
        raise ValueError(f"select takes {size} bytes to describe, and {LONGEST_OFFER} fit")
    return b"".join(parts)


def decode_select(body: bytes, specs: Sequence[Spec], views: Mapping[int, View]) -> dict[int, Cut]:
    """Return the cuts by the numbers of their arrays, if they lie within those."""
    cuts: dict[int, Cut] = {}
    at = 0
    try:
        while at < len(body):
            count, position_count, dimensions = _CUT.unpack_from(body, at)
            numbers, start = _numbers_at("I", body, at + _CUT.size, count)
            at = start + dimensions * _AXIS.size
            axes = [
                (axis, range(first, first + step * length, step))
                for axis, first, step, length in _AXIS.iter_unpack(body[start:at])
            ]
            positions, at = _numbers_at("Q", body, at, position_count)
            cut, last = Cut(tuple(axes), positions or None), max(positions, default=0)
            for number in numbers:
                if number in cuts:
                    raise ValueError("an array has two cuts")
                _check_cut(cut, last, specs[number], views.get(number))
                cuts[number] = cut
    except (struct.error, ValueError, IndexError, OverflowError) as error:
        raise ProtocolError(f"it sent a malformed selection: {error}") from None
    return cuts


def _check_cut(cut: Cut, last_position: int, spec: Spec, view: View | None) -> None:
    axes, positions = cut
    if sorted([axis for axis, _ in axes]) != list(range(len(spec.shape))):
        raise ValueError("it does not have each dimension once")
    if (positions or (view and view.pages is not None)) and axes[0][0] != 0:
        raise ValueError("pages are not outermost")
    for axis, indices in axes:
        if positions and axis == 0:
            fits = indices == range(len(positions)) and last_position < spec.shape[0]
        else:
            fits = 0 <= indices[0] < spec.shape[axis] and 0 <= indices[-1] < spec.shape[axis]
        if not fits:
            raise ValueError("it names elements that were not lent")
