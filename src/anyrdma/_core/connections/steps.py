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

from typing import Any, Final

from ..._model.operations import COMPARE_SWAP, FETCH_ADD, READ, RECEIVE, Operation
from .queue_pair import ManagedQueuePair

#: In bytes. A single request may be longer, and is then in flight by itself.
WINDOW: Final = 8 << 20
#: In bytes. Such a request is done before a task could wake.
_SHORT_REQUEST: Final = 1024


class Step:
    """What is posted at once. Only its last request is signalled."""

    __slots__ = ("after", "after_window", "interim", "last_id", "length", "payload", "size")

    def __init__(self, after: int) -> None:
        #: How many of the work's steps must have completed first, to keep its requests in order.
        self.after = after
        #: The same, to keep to the window as well.
        self.after_window = after
        #: How many requests it has, and how many of their bytes count towards the window.
        self.size = 0
        self.length = 0
        self.last_id = 0
        #: An operation if there is one request, and otherwise what the provider has encoded.
        self.payload: Any = []
        #: Whether only the next step's success confirms this one's: see ``completes_broken_reads``.
        self.interim = False


def longest_step(length: int) -> int:
    """Return how many of some work's ``length`` bytes may be posted at once."""
    # Work that overflows the window goes in halves, so that one is posted while the other runs.
    return WINDOW if length <= WINDOW else WINDOW // 2


def _must_wait(previous: int, opcode: int) -> bool:
    """The peer carries out an atomic when it arrives, so another atomic or a READ may follow it."""
    if previous == READ:
        return opcode != READ
    return previous in (COMPARE_SWAP, FETCH_ADD) and opcode not in (READ, COMPARE_SWAP, FETCH_ADD)


def cut(
    qp: ManagedQueuePair,
    operations: list[Operation],
    first_id: int,
    count: int,
    length: int,
    in_doubt: bool,
) -> list[Step]:
    """Return the steps of ``count`` requests, which have ``length`` bytes between them.

    :param in_doubt: whether a step's success is certain only once a later one has succeeded
    """
    most = qp.send_depth
    # Work that overflows the queue goes in halves too, unless its requests are short. Those gain
    # nothing by it, and fewer steps are cheaper.
    if count > most and length > count * _SHORT_REQUEST:
        most = max(most // 2, 1)
    steps = _divide(operations, most, longest_step(length))

    # The steps from ``oldest`` on may be in flight together, and have ``in_flight`` bytes.
    oldest = in_flight = 0
    for number in range(len(steps)):
        step = steps[number]
        in_flight += step.length
        while oldest < number and (step.after or in_flight > WINDOW):
            other = steps[oldest]
            in_flight -= other.length
            oldest += 1
        step.after_window = oldest
        # A step that has to wait acts on the one before it, so it cannot be what confirms that.
        if in_doubt and number and not step.after:
            other = steps[number - 1]
            other.interim = True
        step.payload = (
            step.payload[0] if step.size == 1 else qp.queue.encode(first_id, step.payload)
        )
        first_id += step.size
        step.last_id = first_id - 1
    return steps


def _divide(operations: list[Operation], most: int, longest: int) -> list[Step]:
    """Put up to ``most`` requests and ``longest`` bytes in each step."""
    steps: list[Step] = []
    step, chain = None, []
    previous = RECEIVE
    for operation in operations:
        # Receives are posted one at a time, and are no part of the window.
        is_receive = operation.opcode == RECEIVE
        length = 0 if is_receive else operation.length
        done = 0
        while done < operation.count:
            waits = operation.opcode != previous and _must_wait(previous, operation.opcode)
            previous = operation.opcode
            if (
                step is None
                or waits
                or is_receive
                or step.size == most
                or step.length + length > longest
            ):
                step = Step(len(steps) if waits else 0)
                chain = step.payload
                steps.append(step)
            size = operation.count - done
            if size > 1:
                size = max(1, min(size, most - step.size, (longest - step.length) // length))
            chain.append(operation.pages(done, done + size))
            step.size += size
            step.length += size * length
            done += size
    return steps
