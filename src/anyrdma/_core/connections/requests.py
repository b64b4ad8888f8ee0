"""Work requests: immutable values that hold their operation ready for a provider."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import Final, Self, TypeAlias, TypeVar, final

from ..._model import provider
from ..._model.provider import LENGTH, READ, RECEIVE, SEND, WRITE, Operation, Segment
from ..._model.remote_region import RemoteMemoryRegion
from ..._util.fields import unsigned
from ..memory.regions import GatherElement, MemoryRegion, ScatterElement

Gather: TypeAlias = GatherElement | Sequence[GatherElement]
Scatter: TypeAlias = ScatterElement | Sequence[ScatterElement]
_ElementT = TypeVar("_ElementT", GatherElement, ScatterElement)
_SEGMENT_LENGTH: Final = 1


def _unpack(
    elements: _ElementT | Sequence[_ElementT], kind: type[_ElementT]
) -> tuple[tuple[MemoryRegion, ...], tuple[Segment, ...], int]:
    """Return the regions, the segments and the total length of one element or several."""
    if isinstance(elements, kind):
        _, length, _ = segment = elements._segment
        return (elements._region,), (segment,) if length else (), length
    several = elements if isinstance(elements, Sequence) else (elements,)
    for element in several:
        if not isinstance(element, kind):
            call = "gather" if kind is GatherElement else "scatter"
            raise TypeError(
                f"expected a {kind.__name__} or a sequence of them, not "
                f"{type(element).__name__}; register the buffer and pass region.{call}()"
            )
    # Some hardware takes a length of zero to mean 2 GiB, so empty elements are left out.
    segments = tuple(element._segment for element in several if element._segment[_SEGMENT_LENGTH])
    regions = tuple(element._region for element in several)
    return regions, segments, sum(length for _, length, _ in segments)


def check_remote(remote: RemoteMemoryRegion, length: int) -> None:
    """Raise unless ``remote`` is a remote region with room for ``length`` bytes."""
    if type(remote) is not RemoteMemoryRegion:
        raise TypeError(
            f"expected a RemoteMemoryRegion, not {type(remote).__name__}; "
            f"the peer gets one from region.remote"
        )
    if length > remote._length:
        raise ValueError(
            f"the local data ({length} bytes) is longer than the remote region "
            f"({remote._length} bytes)"
        )


class WorkRequest:
    """The base of all work requests. They are immutable, and may be in flight twice."""

    __slots__ = ("_operation", "_regions")

    _operation: Operation
    _regions: tuple[MemoryRegion, ...]

    @property
    def length(self) -> int:
        """The total length of the local elements."""
        return self._operation[LENGTH]

    def _with_immediate(self, opcode: int, immediate: int) -> Self:
        _, segments, length, address, rkey, _, _ = self._operation
        immediate = unsigned("immediate", immediate, 32)
        request = object.__new__(type(self))
        request._regions = self._regions
        request._operation = (opcode, segments, length, address, rkey, immediate, 0)
        return request

    def __repr__(self) -> str:
        opcode, _, length, address, _, operand, _ = self._operation
        text = f"<{type(self).__name__} of {length} bytes"
        if opcode not in (SEND, provider.SEND_WITH_IMMEDIATE, RECEIVE):
            text += f" at {address:#x}"
        if opcode in (provider.SEND_WITH_IMMEDIATE, provider.WRITE_WITH_IMMEDIATE):
            text += f" with immediate {operand}"
        return text + ">"


@final
class SendWorkRequest(WorkRequest):
    """Send a message into the receive that the peer posted next."""

    __slots__ = ()

    def __init__(self, gather: Gather) -> None:
        self._regions, segments, length = _unpack(gather, GatherElement)
        self._operation = (SEND, segments, length, 0, 0, 0, 0)

    def with_immediate(self, immediate: int) -> SendWorkRequest:
        """Return a copy that also carries 32 bits of immediate data."""
        return self._with_immediate(provider.SEND_WITH_IMMEDIATE, immediate)

    @classmethod
    def only_immediate(cls, immediate: int) -> SendWorkRequest:
        """Return a request that carries immediate data and no bytes."""
        return cls(()).with_immediate(immediate)


@final
class ReceiveWorkRequest(WorkRequest):
    """Take the peer's next SEND, or the notice of its next WRITE with immediate."""

    __slots__ = ()

    def __init__(self, scatter: Scatter) -> None:
        self._regions, segments, length = _unpack(scatter, ScatterElement)
        self._operation = (RECEIVE, segments, length, 0, 0, 0, 0)

    @classmethod
    def only_immediate(cls) -> ReceiveWorkRequest:
        """Return a request with no buffer, for immediate data alone."""
        return cls(())


@final
class WriteWorkRequest(WorkRequest):
    """Write to the start of ``remote``. The peer's program takes no part."""

    __slots__ = ()

    def __init__(self, gather: Gather, remote: RemoteMemoryRegion) -> None:
        # Thousands are built at a time, so the usual case makes no call.
        segments: tuple[Segment, ...]
        if type(gather) is GatherElement and (length := gather._segment[1]):
            self._regions, segments = (gather._region,), (gather._segment,)
        else:
            self._regions, segments, length = _unpack(gather, GatherElement)
        if type(remote) is not RemoteMemoryRegion or length > remote._length:
            check_remote(remote, length)
        self._operation = (WRITE, segments, length, remote._address, remote._rkey, 0, 0)

    def with_immediate(self, immediate: int) -> WriteWorkRequest:
        """Return a copy that also completes one of the peer's receives, with these 32 bits."""
        return self._with_immediate(provider.WRITE_WITH_IMMEDIATE, immediate)


@final
class ReadWorkRequest(WorkRequest):
    """Fill ``scatter`` from the start of ``remote``. The peer's program takes no part."""

    __slots__ = ()

    def __init__(self, scatter: Scatter, remote: RemoteMemoryRegion) -> None:
        # Written out for speed, as in WriteWorkRequest.
        segments: tuple[Segment, ...]
        if type(scatter) is ScatterElement and (length := scatter._segment[1]):
            self._regions, segments = (scatter._region,), (scatter._segment,)
        else:
            self._regions, segments, length = _unpack(scatter, ScatterElement)
        if type(remote) is not RemoteMemoryRegion or length > remote._length:
            check_remote(remote, length)
        self._operation = (READ, segments, length, remote._address, remote._rkey, 0, 0)


def _atomic(
    opcode: int, scatter: Scatter, remote: RemoteMemoryRegion, operand: int, swap: int
) -> tuple[tuple[MemoryRegion, ...], Operation]:
    regions, segments, length = _unpack(scatter, ScatterElement)
    if length != 8 or len(segments) != 1:
        raise ValueError(
            f"an atomic's old value needs one scatter element of 8 bytes, not {length} bytes "
            f"in {len(segments)}; pass region.scatter(offset, 8)"
        )
    check_remote(remote, length)
    if remote._address % 8:
        raise ValueError(
            f"an atomic's remote address must be aligned to 8 bytes, "
            f"and {remote._address:#x} is not"
        )
    return regions, (opcode, segments, length, remote._address, remote._rkey, operand, swap)


@final
class FetchAddWorkRequest(WorkRequest):
    """Add to the 64-bit word at the start of ``remote``, and put its old value in ``scatter``.

    The word is unsigned and in host order, and wraps around. ``add`` may be negative.
    """

    __slots__ = ()

    def __init__(self, scatter: Scatter, remote: RemoteMemoryRegion, add: int) -> None:
        add = index(add)
        add = unsigned("add", add + (1 << 64) if -(1 << 63) <= add < 0 else add, 64)
        self._regions, self._operation = _atomic(provider.FETCH_ADD, scatter, remote, add, 0)


@final
class CompareSwapWorkRequest(WorkRequest):
    """Set the 64-bit word at the start of ``remote`` to ``desired``, if it is ``expected``.

    Either way its old value is put in ``scatter``. The word is unsigned and in host order.
    """

    __slots__ = ()

    def __init__(
        self, scatter: Scatter, remote: RemoteMemoryRegion, expected: int, desired: int
    ) -> None:
        operands = unsigned("expected", expected, 64), unsigned("desired", desired, 64)
        self._regions, self._operation = _atomic(provider.COMPARE_SWAP, scatter, remote, *operands)
