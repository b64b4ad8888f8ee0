"""Work requests: immutable values that hold their operation ready for a provider."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import Any, Self, TypeAlias

from ..._model.operations import (
    COMPARE_SWAP,
    FETCH_ADD,
    READ,
    RECEIVE,
    SEND,
    SEND_WITH_IMMEDIATE,
    WRITE,
    WRITE_WITH_IMMEDIATE,
    Operation,
    new_operation,
    simple_operation,
)
from ..._model.remote_region import RemoteMemoryRegion, aimed_at
from ..._util.fields import unsigned
from ..memory.regions import Element, GatherElement, MemoryRegion, ScatterElement, segment_of

Gather: TypeAlias = GatherElement | Sequence[GatherElement]
Scatter: TypeAlias = ScatterElement | Sequence[ScatterElement]


class WorkRequest:
    """The base of all work requests. They are immutable, and may be in flight twice."""

    __slots__ = ("_more_regions", "_operation", "_region")

    _operation: Operation
    #: The region of the first element, if there is one, and those of the others.
    _region: MemoryRegion | None
    _more_regions: tuple[MemoryRegion, ...]

    @property
    def length(self) -> int:
        """The total length of the local elements."""
        return self._operation.length

    def _take(self, opcode: int, elements: Any, kind: type[Element]) -> Operation:
        """Hold the regions of one element or several, and return an operation on them."""
        if type(elements) is kind:
            element = elements
            self._region, self._more_regions = element._region, ()
            return simple_operation(opcode, element._address, element._length, element._lkey)
        several = list(elements) if isinstance(elements, Sequence) else [elements]
        for each in several:
            if type(each) is not kind:
                call = "gather" if kind is GatherElement else "scatter"
                raise TypeError(
                    f"expected a {kind.__name__} or a sequence of them, not "
                    f"{type(each).__name__}; register the buffer and pass region.{call}()"
                )
        self._region = several[0].region if several else None
        self._more_regions = tuple([each.region for each in several[1:]])
        # Some hardware takes a length of zero to mean 2 GiB, so empty elements are left out.
        return new_operation(opcode, tuple([segment_of(each) for each in several if each.length]))

    def _with_immediate(self, opcode: int, immediate: int) -> Self:
        old = self._operation
        request = type(self).__new__(type(self))
        request._region, request._more_regions = self._region, self._more_regions
        request._operation = new_operation(opcode, old.segments, old.remote_address, old.rkey)
        request._operation.operand = unsigned("immediate", immediate, 32)
        return request

    def _make_atomic(self, opcode: int, scatter: Scatter, remote: RemoteMemoryRegion) -> None:
        operation = self._take(opcode, scatter, ScatterElement)
        if operation.length != 8 or operation.elements() != 1:
            raise ValueError(
                f"an atomic's old value needs one scatter element of 8 bytes, not "
                f"{operation.length} bytes in {operation.elements()}; "
                f"pass region.scatter(offset, 8)"
            )
        self._operation = aimed_at(remote, operation)
        if remote.address % 8:
            raise ValueError(
                f"an atomic's remote address must be aligned to 8 bytes, "
                f"and {remote.address:#x} is not"
            )

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        operation = self._operation
        text = f"<{type(self).__name__} of {operation.length} bytes"
        if operation.opcode not in (SEND, SEND_WITH_IMMEDIATE, RECEIVE):
            text += f" at {operation.remote_address:#x}"
        if operation.opcode in (SEND_WITH_IMMEDIATE, WRITE_WITH_IMMEDIATE):
            text += f" with immediate {operation.operand}"
        return text + ">"


class SendWorkRequest(WorkRequest):
    """Send a message into the receive that the peer posted next."""

    __slots__ = ()

    def __init__(self, gather: Gather) -> None:
        self._operation = self._take(SEND, gather, GatherElement)

    def with_immediate(self, immediate: int) -> SendWorkRequest:
        """Return a copy that also carries 32 bits of immediate data."""
        return self._with_immediate(SEND_WITH_IMMEDIATE, immediate)

    @classmethod
    def only_immediate(cls, immediate: int) -> SendWorkRequest:
        """Return a request that carries immediate data and no bytes."""
        return cls(()).with_immediate(immediate)


class ReceiveWorkRequest(WorkRequest):
    """Take the peer's next SEND, or the notice of its next WRITE with immediate."""

    __slots__ = ()

    def __init__(self, scatter: Scatter) -> None:
        self._operation = self._take(RECEIVE, scatter, ScatterElement)

    @classmethod
    def only_immediate(cls) -> ReceiveWorkRequest:
        """Return a request with no buffer, for immediate data alone."""
        return cls(())


class WriteWorkRequest(WorkRequest):
    """Write to the start of ``remote``. The peer's program takes no part."""

    __slots__ = ()

    def __init__(self, gather: Gather, remote: RemoteMemoryRegion) -> None:
        self._operation = aimed_at(remote, self._take(WRITE, gather, GatherElement))

    def with_immediate(self, immediate: int) -> WriteWorkRequest:
        """Return a copy that also completes one of the peer's receives, with these 32 bits."""
        return self._with_immediate(WRITE_WITH_IMMEDIATE, immediate)


class ReadWorkRequest(WorkRequest):
    """Fill ``scatter`` from the start of ``remote``. The peer's program takes no part."""

    __slots__ = ()

    def __init__(self, scatter: Scatter, remote: RemoteMemoryRegion) -> None:
        self._operation = aimed_at(remote, self._take(READ, scatter, ScatterElement))


class FetchAddWorkRequest(WorkRequest):
    """Add to the 64-bit word at the start of ``remote``, and put its old value in ``scatter``.

    The word is unsigned and in host order, and wraps around. ``add`` may be negative.
    """

    __slots__ = ()

    def __init__(self, scatter: Scatter, remote: RemoteMemoryRegion, add: int) -> None:
        add = index(add)
        wrapped = add + 2**64 if -(2**63) <= add < 0 else add
        self._make_atomic(FETCH_ADD, scatter, remote)
        self._operation.operand = unsigned("add", wrapped, 64)


class CompareSwapWorkRequest(WorkRequest):
    """Set the 64-bit word at the start of ``remote`` to ``desired``, if it is ``expected``.

    Either way its old value is put in ``scatter``. The word is unsigned and in host order.
    """

    __slots__ = ()

    def __init__(
        self, scatter: Scatter, remote: RemoteMemoryRegion, expected: int, desired: int
    ) -> None:
        self._make_atomic(COMPARE_SWAP, scatter, remote)
        self._operation.operand = unsigned("expected", expected, 64)
        self._operation.swap = unsigned("desired", desired, 64)
