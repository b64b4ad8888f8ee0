"""Catching the mistakes in some work, before any of it is posted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final, TypeAlias

from anyio import ClosedResourceError

from ..._model import operations
from ..._model.errors import UnsupportedError
from ..._model.operations import READ, RECEIVE, Operation, new_segment
from ..._model.provider import Access, Capability
from ..memory.regions import MemoryRegion
from .pages import PagedRequest
from .queue_pair import ManagedQueuePair
from .requests import WorkRequest
from .steps import Step, cut

# A set of opcodes is an integer, with a bit for each.
_READS: Final = 1 << READ
_RECEIVES: Final = 1 << RECEIVE
_IMMEDIATES: Final = 1 << operations.SEND_WITH_IMMEDIATE | 1 << operations.WRITE_WITH_IMMEDIATE
_ATOMICS: Final = 1 << operations.COMPARE_SWAP | 1 << operations.FETCH_ADD
#: Those that use one of the peer's receives, or one of ours.
_TWO_SIDED: Final = _IMMEDIATES | 1 << operations.SEND | _RECEIVES


class Plan:
    """Requests that a queue pair can take, and what they have between them."""

    __slots__ = (
        "count",
        "first_id",
        "length",
        "opcodes",
        "qp",
        "regions",
        "requests",
        "running",
        "steps",
    )

    def __init__(self, qp: ManagedQueuePair) -> None:
        self.qp = qp
        self.requests: list[WorkRequest] = []
        #: How many requests there are, if each page counts as one. Each has an id.
        self.count = 0
        self.first_id = 0
        self.length = 0
        self.opcodes = 0
        self.regions: set[MemoryRegion] = set()
        #: None until it is encoded.
        self.steps: list[Step] | None = None
        self.running = False

    def has_receives(self) -> bool:
        return self.opcodes & _RECEIVES != 0

    def is_one_sided(self) -> bool:
        return self.opcodes & _TWO_SIDED == 0

    def add(self, items: Iterable[Any]) -> None:
        """Append requests, and those of batches."""
        latest = None
        for item in items:
            if type(item) is Batch:
                self.add(plan_of(self.qp, item).requests)
                continue
            if not isinstance(item, WorkRequest):
                raise TypeError(f"expected a work request or a batch, not {type(item).__name__}")
            request = item
            operation = request._operation
            if operation.several is not None or operation.length > self.qp.longest_message:
                self._check_size(operation)
            # Neighbours mostly share a region, and comparing is cheaper than adding to a set.
            if request._region is not latest or request._more_regions:
                latest = request._region
                _add_regions(self.regions, request)
            self.requests.append(request)
            self.opcodes |= 1 << operation.opcode
            self.count += operation.count
            self.length += operation.count * operation.length

    def _check_size(self, operation: Operation) -> None:
        name, limits, most = self.qp.device.name, self.qp.device.limits, self.qp.shape.elements
        elements = operation.elements()
        if operation.length > limits.message_size and operation.opcode != RECEIVE:
            raise ValueError(
                f"the request has {operation.length} bytes, and {name} moves at most "
                f"{limits.message_size} in one; split it into several"
            )
        if operation.opcode == READ and elements > limits.read_elements:
            raise ValueError(
                f"the READ has {elements} scatter elements, and {name} allows at most "
                f"{limits.read_elements}; use one request for each"
            )
        if elements > most:
            raise ValueError(
                f"the request has {elements} elements, and the connection allows at most "
                f"{most}; split it, or raise Options.max_elements ({name} allows {limits.elements})"
            )

    def check(self) -> None:
        """Check the whole. Regions close and capabilities shrink, so this precedes each run."""
        domain = self.qp.domain
        if self.opcodes & _RECEIVES and self.opcodes != _RECEIVES:
            raise ValueError(
                "receives have a queue of their own, so they cannot be chained with other "
                "requests; post them first, by themselves"
            )
        for region in self.regions:
            if region._domain is None:
                raise ClosedResourceError("the work uses a memory region that is closed")
            if region._domain is not domain:
                raise ValueError(
                    "the work uses a memory region of another protection domain; register the "
                    "buffer on this connection, or share a domain from fabric.open_domain()"
                )
            if self.opcodes == _RECEIVES and region._memory.view is None:
                self._check_receive_on_gpu()
        if self.opcodes & _IMMEDIATES:
            remedy = "follow the WRITE with a SEND, or put it in the message"
            self._require(Capability.IMMEDIATE, f"immediate data; {remedy}")
        if self.opcodes & _ATOMICS:
            self._require(Capability.ATOMIC, "atomics; ask the peer to do it, with a SEND")

    def _check_receive_on_gpu(self) -> None:
        device = self.qp.device
        if device.limits.copied_receive:
            raise UnsupportedError(
                f"the driver of {device.name} copies messages of up to "
                f"{device.limits.copied_receive} bytes with the CPU, so a receive cannot use a "
                f"GPU's memory; use READ or WRITE, or start the program with MLX5_SCATTER_TO_CQE=0"
            )

    def _require(self, capability: Capability, description: str) -> None:
        if capability not in self.qp.queue.capabilities:
            raise UnsupportedError(
                f"this connection on {self.qp.device.name} does not support {description} "
                f"(see Connection.supports)"
            )

    def sinks(self) -> list[MemoryRegion]:
        """Return the regions that READs reach through a second key: see ``_open_for_reads``."""
        if not (self.opcodes & _READS and self.qp.reads_need_remote_write):
            return []
        regions: set[MemoryRegion] = set()
        for request in self.requests:
            if request._operation.opcode == READ:
                _add_regions(regions, request)
        return [region for region in regions if Access.REMOTE_WRITE not in region._access]

    def encode(self, sinks: list[MemoryRegion]) -> None:
        """Cut the work into steps. ``sinks`` have their second keys by now."""
        keys = sinks and {each._lkey: each._read_sink.lkey for each in sinks if each._read_sink}
        chain = []
        for request in self.requests:
            operation = request._operation
            if keys and operation.opcode == READ:
                operation = _with_keys(operation, keys)
            chain.append(operation)
        qp = self.qp
        self.first_id = qp.take_ids(self.count)
        in_doubt = self.opcodes & _READS != 0 and qp.completes_broken_reads
        self.steps = cut(qp, chain, self.first_id, self.count, self.length, in_doubt)

    def request_at(self, position: int) -> WorkRequest:
        for request in self.requests:
            if position < request._operation.count:
                break
            position -= request._operation.count
        found: Any = request
        return found.request_at(position) if isinstance(found, PagedRequest) else request


def _add_regions(regions: set[MemoryRegion], request: WorkRequest) -> None:
    if request._region is not None:
        regions.add(request._region)
    for region in request._more_regions:
        regions.add(region)


def _with_keys(operation: Operation, keys: dict[int, int]) -> Operation:
    segments = [
        new_segment(each.address, each.length, keys.get(each.lkey, each.lkey))
        for each in operation.segments
    ]
    return operation.with_segments(tuple(segments))


class Batch:
    """Requests that are checked and encoded once, to run many times on one connection.

    :meth:`Connection.batch` makes it. It runs once at a time, and is of no more use when any of
    its regions has been closed.
    """

    __slots__ = ("_plan",)

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __len__(self) -> int:
        return self._plan.count

    def __repr__(self) -> str:
        return f"<Batch of {self._plan.count} requests, {self._plan.length} bytes>"


Work: TypeAlias = WorkRequest | Batch | Iterable[WorkRequest | Batch]


def plan_of(qp: ManagedQueuePair, batch: Batch) -> Plan:
    if batch._plan.qp is not qp:
        raise ValueError("the batch was made by another connection")
    return batch._plan


def plan_work(qp: ManagedQueuePair, work: Work) -> Plan:
    """Return a batch's plan, or else a new one. Either has just been checked."""
    if type(work) is Batch:
        plan = plan_of(qp, work)
    else:
        try:
            items = (work,) if isinstance(work, WorkRequest) else iter(work)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(
                f"work must be a request, a batch or an iterable of those, "
                f"not {type(work).__name__}"
            ) from None
        plan = Plan(qp)
        plan.add(items)
    plan.check()
    return plan
