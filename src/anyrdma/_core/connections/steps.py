"""Deciding where work is cut into steps, and what each step has to wait for.

There are three reasons to cut:

- The queue holds only so many requests.
- What has been posted cannot be recalled. So that cancelled work stops soon, only a *window* of its
  bytes is in flight at a time.
- A device starts a request without waiting for the answer to an earlier READ or atomic. The later
  request could then change what is fetched, or send local bytes that are yet to arrive. A fence
  would prevent that, but not every device has one, so the later request waits here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from ..._model import provider
from ..._model.provider import COMPARE_SWAP, FETCH_ADD, LENGTH, OPCODE, READ, RECEIVE
from .checks import CheckedWork
from .pages import PageRequests
from .parts import Part, Parts, parts_of

#: In bytes. A single request may be longer, and is then in flight by itself.
WINDOW: Final = 8 << 20
#: In bytes. Such a request is done before a task could wake.
_SHORT_REQUEST = 1024

_ATOMICS = (COMPARE_SWAP, FETCH_ADD)
_FETCHES = frozenset({READ, *_ATOMICS})
_STORES = (
    provider.WRITE,
    provider.WRITE_WITH_IMMEDIATE,
    provider.SEND,
    provider.SEND_WITH_IMMEDIATE,
)
#: Neighbours of which the second must wait. The peer carries out an atomic when it arrives, so
#: another atomic or a READ can safely follow it.
_HAZARDS = frozenset(
    [(fetch, store) for fetch in _FETCHES for store in _STORES]
    + [(READ, atomic) for atomic in _ATOMICS]
)


class Cut(NamedTuple):
    """Requests of one part that belong to one step."""

    part: Part
    start: int
    end: int
    #: The bytes that count towards the window.
    length: int
    #: Whether all earlier steps must have completed first.
    waits: bool


def longest_step(length: int) -> int:
    """Return how many of some work's ``length`` bytes may be posted at once."""
    # Work that overflows the window goes in halves, so that one is posted while the other runs.
    return WINDOW if length <= WINDOW else WINDOW // 2


def cut(work: CheckedWork, depth: int) -> Iterator[Sequence[Cut]]:
    """Yield the steps, each as the cuts that it is made of."""
    count, opcodes = len(work.requests), work.opcodes
    # Work that overflows the queue goes in halves too, unless its requests are short. Those gain
    # nothing by it, and fewer steps are cheaper.
    whole = count <= depth or work.length <= count * _SHORT_REQUEST
    most = 1 if RECEIVE in opcodes else depth if whole else max(depth // 2, 1)
    longest = longest_step(work.length)
    cuts = _cut_parts(work, most, longest)
    return (
        _gather(cuts, most, longest) if isinstance(work.requests, Parts) else zip(cuts, strict=True)
    )


def _gather(cuts: Iterator[Cut], most: int, longest: int) -> Iterator[list[Cut]]:
    """Let short parts share a step, since each step's completion costs a wake-up."""
    step: list[Cut] = []
    size = length = 0
    for each in cuts:
        _, start, end, more, waits = each
        size, length = size + end - start, length + more
        if step and (waits or size > most or length > longest):
            yield step
            step, size, length = [], end - start, more
        step.append(each)
    if step:
        yield step


def _cut_parts(work: CheckedWork, most: int, longest: int) -> Iterator[Cut]:
    opcodes = work.opcodes
    by_count_alone = RECEIVE in opcodes or (
        work.length <= WINDOW and (len(opcodes) == 1 or _FETCHES.isdisjoint(opcodes))
    )
    previous = -1
    for part in parts_of(work.requests):
        if by_count_alone:
            for start in range(0, len(part), most):
                yield Cut(part, start, min(start + most, len(part)), 0, False)
        elif isinstance(part, PageRequests):
            size = max(1, min(most, longest // part.length))
            for start in range(0, len(part), size):
                end = min(start + size, len(part))
                waits = (previous, part.opcode) in _HAZARDS
                previous = part.opcode
                yield Cut(part, start, end, (end - start) * part.length, waits)
        else:
            start, length, waits = 0, 0, False
            for position, request in enumerate(part):
                opcode, more = request._operation[OPCODE], request._operation[LENGTH]
                hazard = opcode != previous and (previous, opcode) in _HAZARDS
                if position == start:
                    waits = hazard
                elif hazard or position - start == most or length + more > longest:
                    yield Cut(part, start, position, length, waits)
                    start, length, waits = position, 0, hazard
                previous = opcode
                length += more
            if part:
                yield Cut(part, start, len(part), length, waits)
