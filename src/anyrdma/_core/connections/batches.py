"""Encoding checked work as the steps in which it is posted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, groupby, pairwise
from typing import Any, TypeAlias, final

from ..._model.flags import Access
from ..._model.provider import OPCODE, READ, Operation
from ..memory.regions import MemoryRegion
from .checks import CheckedWork, check_capabilities, check_regions, check_requests, join
from .pages import PageRequests
from .parts import parts_of
from .queue_pair import ManagedQueuePair
from .queues import Step
from .requests import WorkRequest
from .steps import WINDOW, Cut, cut


@final
class Batch:
    """Requests that are checked and encoded once, to run many times on one connection.

    :meth:`Connection.batch` makes it. It runs once at a time, and is of no more use when any of
    its regions has been closed.
    """

    __slots__ = ("_first_id", "_qp", "_running", "_steps", "_work")

    def __init__(
        self, qp: ManagedQueuePair, work: CheckedWork, first_id: int, steps: Sequence[Step] | None
    ) -> None:
        self._qp = qp
        self._work = work
        self._first_id = first_id
        #: None until it first runs, if its encoding was deferred.
        self._steps = steps
        self._running = False

    def __len__(self) -> int:
        return len(self._work.requests)

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} requests, {self._work.length} bytes>"


Work: TypeAlias = WorkRequest | Batch | Iterable[WorkRequest | Batch]


def check_work(qp: ManagedQueuePair, work: Work) -> CheckedWork:
    """Check work that is yet to be encoded. A batch in it stands for its requests."""
    try:
        iterator = iter((work,) if isinstance(work, WorkRequest | Batch) else work)
    except TypeError:
        raise TypeError(
            f"work must be a request, a batch or an iterable of those, not {type(work).__name__}"
        ) from None
    items: list[Any] = list(iterator)
    if Batch not in set(map(type, items)):
        return check_requests(qp, items)
    pieces: list[CheckedWork] = []
    for are_batches, group in groupby(items, lambda item: isinstance(item, Batch)):
        if are_batches:
            pieces += [recheck(qp, batch)._work for batch in group]
        else:
            pieces.append(check_requests(qp, list(group)))
    return join(pieces)


def recheck(qp: ManagedQueuePair, batch: Batch) -> Batch:
    """Check what may have changed since ``batch`` was made."""
    if batch._qp is not qp:
        raise ValueError("the batch was made by another connection")
    check_regions(qp, batch._work.regions)
    check_capabilities(qp, batch._work.opcodes)
    return batch


def _needs_sinks(qp: ManagedQueuePair, work: CheckedWork) -> bool:
    return READ in work.opcodes and qp.device.reads_need_remote_write


def encode(qp: ManagedQueuePair, work: CheckedWork) -> Batch:
    """Make a batch. If it has READs on iWARP, ``encode_deferred`` has to finish it."""
    batch = defer(qp, work)
    if not _needs_sinks(qp, work):
        batch._steps = _steps(qp, work, batch._first_id, {})
    return batch


def defer(qp: ManagedQueuePair, work: CheckedWork) -> Batch:
    """Make a batch that is encoded when it first runs. One that is joined to others never is."""
    return Batch(qp, work, qp.take_ids(len(work.requests)), None)


async def encode_deferred(batch: Batch) -> None:
    """Encode a batch, on iWARP with keys that open the destinations of its READs to the peer."""
    qp, work = batch._qp, batch._work
    if not _needs_sinks(qp, work):
        batch._steps = _steps(qp, work, batch._first_id, {})
        return
    targets = work.regions if len(work.opcodes) == 1 else _read_targets(work)
    sinks = [region for region in targets if Access.REMOTE_WRITE not in region._access]
    await qp.domain._open_for_reads(sinks)
    qp.check_usable()
    check_regions(qp, work.regions)
    sink_keys = {each._lkey: each._read_sink.lkey for each in sinks if each._read_sink}
    batch._steps = _steps(qp, work, batch._first_id, sink_keys)


def _read_targets(work: CheckedWork) -> set[MemoryRegion]:
    targets: set[MemoryRegion] = set()
    for part in parts_of(work.requests):
        if not isinstance(part, PageRequests):
            reads = (request for request in part if request._operation[OPCODE] == READ)
            targets.update(region for request in reads for region in request._regions)
        elif part.opcode == READ:
            targets.add(part.region)
    return targets


def _with_sinks(operation: Operation, sink_keys: dict[int, int]) -> Operation:
    if operation[OPCODE] != READ or not sink_keys:
        return operation
    _, segments, length, address, rkey, operand, swap = operation
    segments = tuple((at, size, sink_keys.get(key, key)) for at, size, key in segments)
    return READ, segments, length, address, rkey, operand, swap


def _steps(
    qp: ManagedQueuePair, work: CheckedWork, first_id: int, sink_keys: dict[int, int]
) -> list[Step]:
    steps: list[Step] = []
    lengths: list[int] = []
    # The steps from ``oldest`` on may be in flight together, and have ``in_flight`` bytes.
    oldest = in_flight = 0
    in_doubt = qp.device.limits.completes_broken_reads and READ in work.opcodes
    for cuts, following in pairwise(chain(cut(work, qp.options.send_depth), [()])):
        part, start, end, length, waits = cuts[0]
        if (size := end - start) == 1 and len(cuts) == 1:
            operation = (
                part.operation(start) if isinstance(part, PageRequests) else part[start]._operation
            )
            payload = _with_sinks(operation, sink_keys)
        else:
            payload = _chain(qp, cuts[0], first_id, sink_keys)
        if len(cuts) > 1:
            chains = [payload]
            for each in cuts[1:]:
                chains.append(_chain(qp, each, first_id + size, sink_keys))
                size, length = size + each.end - each.start, length + each.length
            payload = qp.queue.link(chains)
        first_id += size
        lengths.append(length)
        in_flight += length
        while oldest < len(steps) and (waits or in_flight > WINDOW):
            in_flight -= lengths[oldest]
            oldest += 1
        # A step that has to wait acts on this one's success, so it cannot be what confirms it.
        interim = in_doubt and bool(following) and not following[0].waits
        steps.append(Step(first_id - 1, size, payload, oldest if waits else 0, oldest, interim))
    return steps


def _chain(qp: ManagedQueuePair, requests: Cut, first_id: int, sink_keys: dict[int, int]) -> Any:
    part, start, end, _, _ = requests
    if isinstance(part, PageRequests):
        page = _with_sinks(part.operation(start), sink_keys)
        local, remote = part.addresses[start:end], part.remote_addresses[start:end]
        return qp.queue.encode_pages(first_id, page, local, remote)
    operations = [request._operation for request in part[start:end]]
    if sink_keys:
        operations = [_with_sinks(operation, sink_keys) for operation in operations]
    return qp.queue.encode(first_id, operations)
