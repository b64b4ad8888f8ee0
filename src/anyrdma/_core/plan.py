"""Work that has been checked against one connection, and cut into steps for its queue."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, final

from anyio import ClosedResourceError

from .._model import provider
from .._model.errors import UnsupportedError
from .._model.flags import Access, Capability
from .._model.provider import READ, RECEIVE, Operation
from .._model.regions import MemoryRegion
from .._model.requests import WorkRequest
from .circuit import Circuit

#: What is posted at once: the id of its last request, how many it has, and an operation (for one)
#: or an encoded chain (for several). Only the last is signalled.
Step = tuple[int, int, Any]

_NEEDS = {
    provider.SEND_WITH_IMMEDIATE: Capability.IMMEDIATE,
    provider.WRITE_WITH_IMMEDIATE: Capability.IMMEDIATE,
    provider.COMPARE_SWAP: Capability.ATOMIC,
    provider.FETCH_ADD: Capability.ATOMIC,
}
_REMEDIES = {
    Capability.IMMEDIATE: "immediate data; follow the WRITE with a SEND, or put it in the message",
    Capability.ATOMIC: "atomics; ask the peer to do it, with a SEND",
}


@final
class Batch:
    """Requests that are checked and encoded once, to run many times on one connection.

    :meth:`Connection.batch` makes it. It runs once at a time, and is of no more use when any of
    its regions has been closed.
    """

    __slots__ = (
        "_circuit",
        "_count",
        "_first_id",
        "_length",
        "_opcodes",
        "_regions",
        "_requests",
        "_running",
        "_steps",
    )

    def __init__(
        self,
        circuit: Circuit,
        requests: Sequence[WorkRequest],
        regions: Collection[MemoryRegion],
        opcodes: Collection[int],
        length: int,
    ) -> None:
        self._circuit = circuit
        self._requests = requests
        self._regions = regions
        self._opcodes = opcodes
        self._length = length
        self._count = len(requests)
        self._first_id = circuit.take_ids(self._count)
        self._steps: Sequence[Step] | None = None
        self._running = False

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<Batch of {self._count} requests, {self._length} bytes>"


def plan(circuit: Circuit, work: Iterable[WorkRequest]) -> Batch:
    """Check all of ``work`` against the device's limits, and encode it if that is possible yet."""
    try:
        iterator = iter(work)
    except TypeError:
        raise TypeError(
            f"work must be a request, an iterable of requests or a batch, not {type(work).__name__}"
        ) from None
    requests = list(iterator)
    regions: set[MemoryRegion] = set()
    opcodes: set[int] = set()
    total = 0
    longest = circuit.device.limits.message_size
    for request in requests:
        if not isinstance(request, WorkRequest):
            raise TypeError(f"expected a work request, not {type(request).__name__}")
        operation = request._operation
        if len(operation[1]) > 1 or operation[2] > longest:
            check_size(circuit, operation)
        regions.update(request._regions)
        opcodes.add(operation[0])
        total += operation[2]
    if RECEIVE in opcodes and len(opcodes) > 1:
        raise ValueError(
            "receives have a queue of their own, so they cannot be chained with other requests; "
            "post them first, by themselves"
        )
    check_regions(circuit, regions)
    check_capabilities(circuit, opcodes)
    batch = Batch(circuit, requests, regions, opcodes, total)
    if READ not in opcodes or not circuit.device.reads_need_remote_write:
        _encode(batch, [request._operation for request in requests])
    return batch


async def encode_with_read_sinks(batch: Batch) -> None:
    """Encode a batch whose READs need their destinations opened to the peer first."""
    sinks = {
        region
        for request in batch._requests
        if request._operation[0] == READ
        for region in request._regions
        if Access.REMOTE_WRITE not in region._access
    }
    circuit = batch._circuit
    await circuit.domain._open_for_reads(sinks)
    if circuit.ended:
        raise circuit.unusable()
    check_regions(circuit, sinks)
    keys = {region._lkey: region._read_sink.lkey for region in sinks if region._read_sink}

    def redirect(operation: Operation) -> Operation:
        if operation[0] != READ:
            return operation
        segments = tuple((at, length, keys.get(key, key)) for at, length, key in operation[1])
        return (READ, segments, *operation[2:])

    _encode(batch, [redirect(request._operation) for request in batch._requests])


def _encode(batch: Batch, operations: Sequence[Operation]) -> None:
    circuit = batch._circuit
    depth = circuit.options.send_depth
    # Work that overflows the queue goes in halves, so that one is posted while the other runs.
    size = depth if len(operations) <= depth else max(depth // 2, 1)
    if RECEIVE in batch._opcodes:
        size = 1
    steps: list[Step] = []
    for start in range(0, len(operations), size):
        part = operations[start : start + size]
        first_id = batch._first_id + start
        payload = part[0] if len(part) == 1 else circuit.queue.encode(first_id, part)
        steps.append((first_id + len(part) - 1, len(part), payload))
    batch._steps = steps


def check_size(circuit: Circuit, operation: Operation) -> None:
    opcode, segments, length = operation[:3]
    name, limits = circuit.device.name, circuit.device.limits
    if length > limits.message_size and opcode != RECEIVE:
        raise ValueError(
            f"the request has {length} bytes, and {name} moves at most {limits.message_size} "
            f"in one; split it into several"
        )
    if opcode == READ and len(segments) > limits.read_elements:
        raise ValueError(
            f"the READ has {len(segments)} scatter elements, and {name} allows at most "
            f"{limits.read_elements}; use one request for each"
        )
    if len(segments) > circuit.shape.elements:
        raise ValueError(
            f"the request has {len(segments)} elements, and the connection allows at most "
            f"{circuit.shape.elements}; split it, or raise Options.max_elements "
            f"({name} allows {limits.elements})"
        )


def check_regions(circuit: Circuit, regions: Iterable[MemoryRegion]) -> None:
    for region in regions:
        if region._domain is not circuit.domain:
            if region._domain is None:
                raise ClosedResourceError("the work uses a memory region that is closed")
            raise ValueError(
                "the work uses a memory region of another protection domain; register the "
                "buffer on this connection, or share a domain from fabric.open_domain()"
            )


def check_capabilities(circuit: Circuit, opcodes: Iterable[int]) -> None:
    for opcode in opcodes:
        if opcode in _NEEDS and _NEEDS[opcode] not in circuit.queue.capabilities:
            raise UnsupportedError(
                f"this connection on {circuit.device.name} does not support "
                f"{_REMEDIES[_NEEDS[opcode]]} (see Connection.supports)"
            )
