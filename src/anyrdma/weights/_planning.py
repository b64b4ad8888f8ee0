"""Working out which source gives which part of each tensor that a subscriber needs. No I/O.

A model's tensors have few distinct shapes, and those of one shape are sharded alike. So the
geometry is solved once for each distinct case, and each tensor then costs only its share-out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import add, gt, sub
from typing import Any, NamedTuple, Self

from ._shards import Box, Shape

#: A box's first index in each dimension, and the index after its last.
_Bounds = tuple[Shape, Shape]


class Manifest:
    """What one source has."""

    def __init__(self, numbers: dict[str, int], boxes: list[Box], ties: dict[str, str]) -> None:
        #: By name, the number of its box among the distinct ones.
        self.numbers = numbers
        self.boxes = boxes
        #: For each name that is tied to an earlier one, the first.
        self.ties = ties

    @classmethod
    def of(cls, names: Sequence[str], boxes: Sequence[Box], ties: dict[str, str]) -> Self:
        distinct: dict[Box, int] = {}
        numbers = [distinct.setdefault(box, len(distinct)) for box in boxes]
        return cls(dict(zip(names, numbers, strict=True)), list(distinct), ties)

    def to_data(self) -> dict[str, Any]:
        return {"boxes": self.boxes, "numbers": self.numbers, "ties": self.ties}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        return cls(data["numbers"], [Box(*fields) for fields in data["boxes"]], data["ties"])


class Need(NamedTuple):
    #: The tensor goes by several names if they are tied in the destination.
    names: tuple[str, ...]
    box: Box


class Piece(NamedTuple):
    """A part of a need, which one source has."""

    source: int
    #: The source's box, and the slices of it.
    held: Box
    select: tuple[slice, ...]
    #: Where it starts within the need.
    start: Shape
    size: Shape


class Plan(NamedTuple):
    #: For each need, the name by which the sources know it, and its pieces.
    names: list[str]
    pieces: list[list[Piece]]
    #: What no source has, if there is any such thing. The rest is then incomplete.
    gap: str | None


def plan(needs: Sequence[Need], manifests: Sequence[Manifest]) -> Plan:
    """Cover each need exactly once, and spread the bytes over the sources that have the same.

    Among equals the earlier source is taken, so each subscriber shuffles them.

    :raises ValueError: if a source has a tensor of another shape
    """
    names = [_name_of(need, manifests) for need in needs]
    rows = zip(*[map(manifest.numbers.get, names) for manifest in manifests], strict=True)
    solutions: dict[object, tuple[list[Piece], list[tuple[int, list[Piece]]]]] = {}
    loads = [0] * len(manifests)
    found: list[list[Piece]] = []
    for need, name, row in zip(needs, names, rows if manifests else [()] * len(needs), strict=True):
        if (solution := solutions.get((need.box, row))) is None:
            held = {
                source: manifests[source].boxes[number]
                for source, number in enumerate(row)
                if number is not None
            }
            choices, gap = _solve(name, need.box, held)
            if gap is not None:
                return Plan(names, found, gap)
            solution = solutions[need.box, row] = (
                [each[0] for each in choices if len(each) == 1],
                [(math.prod(each[0].size), each) for each in choices if len(each) > 1],
            )
        pieces, open_choices = solution
        if open_choices:
            pieces = pieces.copy()
            for count, equals in open_choices:
                pieces.append(piece := min(equals, key=lambda each: loads[each.source]))
                loads[piece.source] += count
        found.append(pieces)
    return Plan(names, found, None)


def _name_of(need: Need, manifests: Sequence[Manifest]) -> str:
    """Return the one of a need's names that most sources have."""
    if len(need.names) == 1:
        return need.names[0]
    for manifest in manifests:
        firsts = {
            manifest.ties.get(name, name): name
            for name in need.names
            if name in manifest.numbers and 0 not in manifest.boxes[manifest.numbers[name]].size
        }
        if len(firsts) > 1:
            raise ValueError(
                "{!r} and {!r} are tied in the destination but not at the source, so one would "
                "overwrite the other; untie them, or leave one out".format(*firsts.values())
            )
    return max(need.names, key=lambda name: sum([name in each.numbers for each in manifests]))


def _solve(name: str, need: Box, held: dict[int, Box]) -> tuple[list[list[Piece]], str | None]:
    """Cut a need into parts, and return the pieces that could serve for each; or else a gap."""
    for box in held.values():
        if box.whole != need.whole:
            raise ValueError(
                f"{name!r} has shape {need.whole} in the destination, and {box.whole} at a source"
            )
    if 0 in need.size:
        return [], None
    if not held:
        return [], f"no source has {name!r}"
    # A replica that has rounded its values does not stand in for a source that has not.
    widest = max([box.itemsize for box in held.values()])
    wanted = need.start, tuple(map(add, need.start, need.size))
    # float16 and bfloat16 each lose something of the other, so then the need's own dtype is best.
    own = {source: box for source, box in held.items() if box.dtype == need.dtype}
    if own and len(own) < len(held) and need.itemsize == widest:
        from_own, gap = _solve(name, need, own)
        if gap is None:
            return from_own, None
    holders: dict[_Bounds, list[int]] = {}
    for source, box in held.items():
        is_exact = box.itemsize == widest or box.dtype == need.dtype
        bounds = box.start, tuple(map(add, box.start, box.size))
        if is_exact and 0 not in box.size and (common := _common(wanted, bounds)):
            holders.setdefault(common, []).append(source)
    having_all = holders.pop(wanted, [])
    left, choices = [wanted], []

    def choose(part: _Bounds, sources: Iterable[int]) -> None:
        start, size = tuple(map(sub, part[0], need.start)), tuple(map(sub, part[1], part[0]))
        choices.append(
            [Piece(each, held[each], _slices(part, held[each]), start, size) for each in sources]
        )

    for bounds in sorted(holders):
        still_left: list[_Bounds] = []
        for rest in left:
            if common := _common(rest, bounds):
                choose(common, sorted(holders[bounds] + having_all))
                still_left += _without(rest, common)
            else:
                still_left.append(rest)
        left = still_left
    if left and not having_all:
        where = ", ".join(f"{start}:{end}" for start, end in zip(*left[0], strict=True))
        is_mixed = any(box.itemsize < widest for box in held.values())
        precision = (
            f" in {8 * widest} bits, and narrower parts are not mixed in" if is_mixed else ""
        )
        return [], f"no source has [{where}] of {name!r}{precision}"
    for rest in left:
        choose(rest, having_all)
    return choices, None


def _common(one: _Bounds, other: _Bounds) -> _Bounds | None:
    start, end = tuple(map(max, one[0], other[0])), tuple(map(min, one[1], other[1]))
    return (start, end) if all(map(gt, end, start)) else None


def _without(outer: _Bounds, inner: _Bounds) -> Iterator[_Bounds]:
    """Yield boxes that make up the rest of ``outer``."""
    start, end = map(list, outer)
    for axis, (low, high) in enumerate(zip(*inner, strict=True)):
        if start[axis] < low:
            yield tuple(start), (*end[:axis], low, *end[axis + 1 :])
        if high < end[axis]:
            yield (*start[:axis], high, *start[axis + 1 :]), tuple(end)
        start[axis], end[axis] = low, high


def _slices(part: _Bounds, within: Box) -> tuple[slice, ...]:
    return tuple(map(slice, map(sub, part[0], within.start), map(sub, part[1], within.start)))
