"""Catching mistakes in work before any of it is posted."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from anyio import ClosedResourceError

from ..._model import provider
from ..._model.errors import UnsupportedError
from ..._model.flags import Capability
from ..._model.provider import LENGTH, OPCODE, READ, RECEIVE, SEGMENTS
from ..memory.regions import MemoryRegion
from .pages import PageRequests
from .parts import Part, Parts
from .queue_pair import ManagedQueuePair
from .requests import WorkRequest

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


class CheckedWork(NamedTuple):
    """Requests that a queue pair can take, and what they have between them."""

    requests: Part | Parts
    regions: Collection[MemoryRegion]
    opcodes: Collection[int]
    length: int


def check_requests(qp: ManagedQueuePair, requests: list[WorkRequest]) -> CheckedWork:
    regions: set[MemoryRegion] = set()
    opcodes: set[int] = set()
    total = 0
    latest_regions: tuple[MemoryRegion, ...] = ()
    latest_opcode = -1
    longest = qp.device.limits.message_size
    for request in requests:
        if not isinstance(request, WorkRequest):
            raise TypeError(f"expected a work request or a batch, not {type(request).__name__}")
        operation = request._operation
        if len(operation[SEGMENTS]) > 1 or operation[LENGTH] > longest:
            _check_size(qp, operation[OPCODE], len(operation[SEGMENTS]), operation[LENGTH])
        # Neighbours mostly agree, and comparing is cheaper than adding to a set.
        if request._regions != latest_regions:
            latest_regions = request._regions
            regions.update(latest_regions)
        if operation[OPCODE] != latest_opcode:
            latest_opcode = operation[OPCODE]
            opcodes.add(latest_opcode)
        total += operation[LENGTH]
    _check_one_queue(opcodes)
    check_regions(qp, regions)
    if RECEIVE in opcodes and qp.device.limits.copied_receive:
        _check_in_host_memory(qp, regions)
    check_capabilities(qp, opcodes)
    return CheckedWork(requests, regions, opcodes, total)


def check_pages(qp: ManagedQueuePair, pages: PageRequests) -> CheckedWork:
    check_regions(qp, (pages.region,))
    if pages.length > qp.device.limits.message_size:
        _check_size(qp, pages.opcode, 1, pages.length)
    return CheckedWork(pages, (pages.region,), (pages.opcode,), pages.length * len(pages))


def join(pieces: list[CheckedWork]) -> CheckedWork:
    opcodes = {opcode for piece in pieces for opcode in piece.opcodes}
    _check_one_queue(opcodes)
    return CheckedWork(
        Parts(piece.requests for piece in pieces),
        {region for piece in pieces for region in piece.regions},
        opcodes,
        sum(piece.length for piece in pieces),
    )


def _check_one_queue(opcodes: Collection[int]) -> None:
    if RECEIVE in opcodes and len(opcodes) > 1:
        raise ValueError(
            "receives have a queue of their own, so they cannot be chained with other requests; "
            "post them first, by themselves"
        )


def _check_in_host_memory(qp: ManagedQueuePair, regions: Iterable[MemoryRegion]) -> None:
    if any(region._memory.view is None for region in regions):
        raise UnsupportedError(
            f"the driver of {qp.device.name} copies messages of up to "
            f"{qp.device.limits.copied_receive} bytes with the CPU, so a receive cannot use a "
            f"GPU's memory; use READ or WRITE, or start the program with MLX5_SCATTER_TO_CQE=0"
        )


def _check_size(qp: ManagedQueuePair, opcode: int, elements: int, length: int) -> None:
    name, limits = qp.device.name, qp.device.limits
    if length > limits.message_size and opcode != RECEIVE:
        raise ValueError(
            f"the request has {length} bytes, and {name} moves at most {limits.message_size} "
            f"in one; split it into several"
        )
    if opcode == READ and elements > limits.read_elements:
        raise ValueError(
            f"the READ has {elements} scatter elements, and {name} allows at most "
            f"{limits.read_elements}; use one request for each"
        )
    if elements > qp.shape.elements:
        raise ValueError(
            f"the request has {elements} elements, and the connection allows at most "
            f"{qp.shape.elements}; split it, or raise Options.max_elements "
            f"({name} allows {limits.elements})"
        )


def check_regions(qp: ManagedQueuePair, regions: Iterable[MemoryRegion]) -> None:
    for region in regions:
        if region._domain is not qp.domain:
            if region._domain is None:
                raise ClosedResourceError("the work uses a memory region that is closed")
            raise ValueError(
                "the work uses a memory region of another protection domain; register the "
                "buffer on this connection, or share a domain from fabric.open_domain()"
            )


def check_capabilities(qp: ManagedQueuePair, opcodes: Iterable[int]) -> None:
    for opcode in opcodes:
        if opcode in _NEEDS and _NEEDS[opcode] not in qp.queue.capabilities:
            raise UnsupportedError(
                f"this connection on {qp.device.name} does not support "
                f"{_REMEDIES[_NEEDS[opcode]]} (see Connection.supports)"
            )
