"""What the core asks a provider to do, and what it hears back.

These are made for every request, so functions make them: compiled, that is several times quicker
than calling a class. Only whoever makes one changes it.
"""

from __future__ import annotations

from typing import Any, Final, TypeAlias

# The values are those of enum ibv_wr_opcode.
WRITE: Final = 0
WRITE_WITH_IMMEDIATE: Final = 1
SEND: Final = 2
SEND_WITH_IMMEDIATE: Final = 3
READ: Final = 4
COMPARE_SWAP: Final = 5
FETCH_ADD: Final = 6
RECEIVE: Final = 7

#: wr_id, status (a ``WorkStatus`` value), byte length, immediate (in host order), is_write.
#: The last three mean something only for a receive that succeeded. A completion that failed has the
#: vendor's error code, or zero, in place of the length.
Completion: TypeAlias = tuple[int, int, int, int | None, bool]


class Segment:
    """Registered local memory, as in ``struct ibv_sge``."""

    __slots__ = ("address", "length", "lkey")

    address: int
    length: int
    lkey: int


def new_segment(address: int, length: int, lkey: int) -> Segment:
    segment = Segment.__new__(Segment)
    segment.address = address
    segment.length = length
    segment.lkey = lkey
    return segment


class Operation:
    """One request, or ``count`` *pages*: READs or WRITEs that differ only in their addresses.

    The other fields of a paged operation describe its first page, which has one segment.
    """

    __slots__ = (
        "address",
        "columns",
        "count",
        "length",
        "lkey",
        "opcode",
        "operand",
        "remote_address",
        "rkey",
        "several",
        "swap",
    )

    opcode: int
    #: Most have one segment, which these two and ``length`` describe, to save making an object.
    address: int
    lkey: int
    #: The segments if there are several, and otherwise None.
    several: Any
    #: Their total length.
    length: int
    remote_address: int
    rkey: int
    #: The immediate (in host order), the addend or the expected value.
    operand: int
    swap: int
    count: int
    #: The local and the remote address of each page, as two views of 64-bit words, or else None.
    columns: Any

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The local memory. No segment is empty, and there may be none."""
        if self.several is not None:
            return self.several  # type: ignore[no-any-return]
        return (new_segment(self.address, self.length, self.lkey),) if self.length else ()

    def elements(self) -> int:
        """Return how many segments there are."""
        return (1 if self.length else 0) if self.several is None else len(self.several)

    def with_segments(self, segments: tuple[Segment, ...]) -> Operation:
        """Return a copy that reaches the same local memory through other keys."""
        copy = new_operation(self.opcode, segments, self.remote_address, self.rkey)
        copy.operand, copy.swap = self.operand, self.swap
        copy.count, copy.columns = self.count, self.columns
        return copy

    def page(self, position: int) -> Operation:
        """Return one of the requests, as an operation of its own."""
        if self.columns is None:
            return self
        addresses, remote_addresses = self.columns
        page = simple_operation(self.opcode, addresses[position], self.length, self.lkey)
        page.remote_address, page.rkey = remote_addresses[position], self.rkey
        return page

    def pages(self, start: int, end: int) -> Operation:
        """Return the requests from ``start`` up to ``end``."""
        if end - start == self.count:
            return self
        addresses, remote_addresses = self.columns
        return paged(self.page(start), addresses[start:end], remote_addresses[start:end])


def simple_operation(opcode: int, address: int, length: int, lkey: int) -> Operation:
    """Return an operation with one segment, or with none if ``length`` is zero."""
    operation = Operation.__new__(Operation)
    operation.opcode = opcode
    operation.address = address
    operation.length = length
    operation.lkey = lkey
    operation.remote_address = operation.rkey = operation.operand = operation.swap = 0
    operation.count = 1
    operation.several = operation.columns = None
    return operation


def new_operation(
    opcode: int, segments: tuple[Segment, ...], remote_address: int = 0, rkey: int = 0
) -> Operation:
    operation = simple_operation(opcode, 0, 0, 0)
    for segment in segments:
        operation.address, operation.lkey = segment.address, segment.lkey
        operation.length += segment.length
    if len(segments) > 1:
        operation.several = segments
    operation.remote_address, operation.rkey = remote_address, rkey
    return operation


def paged(first: Operation, addresses: memoryview, remote_addresses: memoryview) -> Operation:
    """Return an operation that repeats ``first`` for each pair of addresses."""
    operation = first.with_segments(first.segments)
    operation.count = len(addresses)
    if operation.count != 1:
        operation.columns = addresses, remote_addresses
    return operation
