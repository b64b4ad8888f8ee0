"""Posting and polling as the provider does it, with no checks and no bookkeeping.

The caller has checked each request, holds its memory, and has counted the slots of the queues. On a
device that ``completes_broken_reads``, a signalled READ may take two.

The C structures are reached as arrays of 64-bit *words* and 32-bit *halves*, at the places that
``abi.py`` gives. Compiled, each access is then one instruction and a bounds check.
"""

from __future__ import annotations

import errno
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from socket import htonl, ntohl
from typing import Any, NoReturn

from ..._model.errors import RdmaError
from ..._model.operations import (
    COMPARE_SWAP,
    READ,
    SEND,
    Completion,
    Operation,
    Segment,
    new_operation,
    new_segment,
    simple_operation,
)
from . import abi, calls
from .abi import IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM
from .context import Context
from .failures import failed, post_failed
from .library import load
from .protection_domain import ProtectionDomain

#: A READ of up to the least MTU has one response, which cannot come out of sequence.
_ONE_PACKET = 256
_CACHE_LINE = 64
_NO_EVENT = (errno.EAGAIN, errno.EINTR)

# Sizes in words, and the places of members in words or in halves, as wide as each is.
_SGE, _SEND_WR, _RECV_WR, _WC = (abi.SIZES[name] // 8 for name in abi.SIZES)
_ADDRESS, _LENGTH, _LKEY = abi.places("ibv_sge")
_WR_ID, _NEXT, _SG_LIST, _NUM_SGE = abi.places("ibv_recv_wr")
_OPCODE, _FLAGS, _IMMEDIATE, _REMOTE, _RKEY, _OPERAND, _SWAP, _ATOMIC_RKEY = abi.places(
    "ibv_send_wr"
)[4:]
_WC_ID, _WC_STATUS, _WC_OPCODE, _WC_ERROR, _WC_LENGTH, _WC_IMMEDIATE, _WC_FLAGS = abi.places(
    "ibv_wc"
)


class Block:
    """Zeroed C memory."""

    __slots__ = ("address", "halves", "view", "words")

    def __init__(self, words: int) -> None:
        library = load()
        memory = library.ffi.new("uint64_t[]", words)
        self.address = library.address_of(memory)
        # The views are what keeps the memory alive.
        self.view = memoryview(library.ffi.buffer(memory))
        self.words = self.view.cast("Q")
        self.halves = self.view.cast("I")


class Chain:
    """Linked send requests, ready to post any number of times."""

    __slots__ = ("block", "last", "last_at")

    def __init__(self, block: Block, last: Operation, last_at: int) -> None:
        self.block = block
        self.last = last
        self.last_at = last_at


@lru_cache(maxsize=16)
def _counting(step: int, count: int) -> tuple[int, int]:
    """Return ``count`` 64-bit words as one integer, twice: all ones, and 0, step, 2 * step..."""
    ones, steps = array("Q", [1]) * count, array("Q", range(0, step * count, step))
    return int.from_bytes(ones, sys.byteorder), int.from_bytes(steps, sys.byteorder)


def _ramp(start: int, step: int, count: int) -> memoryview:
    """Return ``start``, ``start + step`` and so on as 64-bit words, with no object for each."""
    ones, steps = _counting(step, count)
    return memoryview((start * ones + steps).to_bytes(8 * count, sys.byteorder)).cast("Q")


def guard_length(length: int, remote_end: int, last_element: int) -> int:
    """Return how many of a READ's last bytes a second READ must fetch again, which may be none.

    A device that ``completes_broken_reads`` flushes the second, which shows the fault. An empty
    READ will not do, because after one rxe cannot repeat the responses to earlier READs. Starting
    at a cache line keeps it from fetching part of a word that the peer is changing.
    """
    return 0 if length <= _ONE_PACKET else min(last_element, (remote_end - 1) % _CACHE_LINE + 1)


class Poster:
    """Posts to one queue pair, whose C object is at ``address``."""

    def __init__(
        self, domain: ProtectionDomain, address: int, elements: int, max_inline: int
    ) -> None:
        self._context = context = domain.context
        self._address = address
        self._max_inline = max_inline
        # Drivers copy inline data with the CPU, which would crash on a GPU's memory.
        self._never_inline = domain._device_keys
        self._post_send = load().address_of(context._pointer.ops.post_send)
        self._post_recv = load().address_of(context._pointer.ops.post_recv)
        self._refuse: Callable[[], NoReturn] | None = None
        self._follows_reads = context._vendor.completes_broken_reads
        # siw refuses a receive without elements, and takes such a READ's length from whatever was
        # in the slot before, as some other drivers do. Elsewhere an empty element is the hazard:
        # it can mean 2 GiB.
        needs_one = context.is_iwarp or context._vendor.reads_first_element
        self._no_segments = (new_segment(0, 0, 0),) if needs_one else ()

        # Drivers copy a request as it is posted, so one place serves for all that go singly. After
        # it come the request that follows a READ, the pointer to a refused one, and inline bytes.
        self._follower_at = _SEND_WR + max(elements, 1) * _SGE
        self._refused_at = self._follower_at + _SEND_WR + _SGE
        self._scratch = Block(self._refused_at + 1 + (max_inline + 7) // 8)
        self._inline = self._scratch.view[8 * (self._refused_at + 1) :][:max_inline]

    def disable(self, refuse: Callable[[], NoReturn]) -> None:
        self._refuse = refuse

    def post(
        self, wr_id: int, operation: Operation, signalled: bool, interim: bool = False
    ) -> None:
        self._pack(self._scratch, 0, wr_id, operation)
        self._end_chain(self._scratch, 0, signalled)
        if signalled and not interim:
            self._follow_read(self._scratch, 0, operation)
        self._submit(self._post_send, self._scratch)

    def send_inline(
        self, wr_id: int, header: bytes, payload: bytes | memoryview, signalled: bool
    ) -> None:
        message = header + payload
        self._inline[: len(message)] = message
        copy = self._scratch.address + 8 * (self._refused_at + 1)
        self.post(wr_id, simple_operation(SEND, copy, len(message), 0), signalled)

    def encode(self, first_wr_id: int, operations: Sequence[Operation]) -> Chain:
        if not operations:
            raise ValueError("a chain needs at least one operation")
        size = 0
        for operation in operations:
            size += operation.count * (_SEND_WR + _SGE * (operation.elements() or 1))
        block = Block(size)
        at = last_at = 0
        for operation in operations:
            last_at, at = at, self._pack(block, at, first_wr_id, operation)
            if operation.count > 1:
                row = at - last_at
                at = self._repeat(block, last_at, row, operation)
                last_at = at - row
            first_wr_id += operation.count
        self._end_chain(block, last_at, True)
        return Chain(block, operation.page(operation.count - 1), last_at)

    def post_chain(self, chain: Chain, interim: bool = False) -> None:
        """Post a chain. If this raises, a leading part may have been posted."""
        if not interim:
            self._follow_read(chain.block, chain.last_at, chain.last)
        self._submit(self._post_send, chain.block)

    def post_receive(self, wr_id: int, segments: tuple[Segment, ...]) -> None:
        end = self._pack_segments(self._scratch, _RECV_WR, segments)
        self._pack_head(self._scratch, 0, wr_id, _RECV_WR, end)
        self._scratch.words[_NEXT] = 0
        self._submit(self._post_recv, self._scratch)

    def _pack_head(self, block: Block, at: int, wr_id: int, elements_at: int, end: int) -> None:
        """Pack what sends and receives share."""
        block.words[at + _WR_ID] = wr_id
        block.words[at + _NEXT] = block.address + 8 * end
        block.words[at + _SG_LIST] = block.address + 8 * elements_at
        block.halves[2 * at + _NUM_SGE] = (end - elements_at) // _SGE

    def _pack_element(self, block: Block, at: int, address: int, length: int, lkey: int) -> int:
        block.words[at + _ADDRESS] = address
        block.halves[2 * at + _LENGTH] = length
        block.halves[2 * at + _LKEY] = lkey
        return at + _SGE

    def _pack_segments(self, block: Block, at: int, segments: tuple[Segment, ...]) -> int:
        for segment in segments or self._no_segments:
            at = self._pack_element(block, at, segment.address, segment.length, segment.lkey)
        return at

    def _pack(self, block: Block, at: int, wr_id: int, operation: Operation) -> int:
        """Pack an unsignalled send request, linked to the place after it, and return that."""
        half = 2 * at
        block.halves[half + _OPCODE] = operation.opcode
        block.halves[half + _FLAGS] = IBV_SEND_INLINE if self._may_inline(operation) else 0
        block.words[at + _REMOTE] = operation.remote_address
        # In enum ibv_wr_opcode the WRITEs and SENDs come first, then READ, and then the atomics.
        if operation.opcode < COMPARE_SWAP:
            block.halves[half + _RKEY] = operation.rkey
            block.halves[half + _IMMEDIATE] = htonl(operation.operand) if operation.operand else 0
        else:
            block.words[at + _OPERAND] = operation.operand
            block.words[at + _SWAP] = operation.swap
            block.halves[half + _ATOMIC_RKEY] = operation.rkey
        first = at + _SEND_WR
        if operation.elements() == 1:
            end = self._pack_element(
                block, first, operation.address, operation.length, operation.lkey
            )
        else:
            end = self._pack_segments(block, first, operation.segments)
        self._pack_head(block, at, wr_id, first, end)
        return end

    def _may_inline(self, operation: Operation) -> bool:
        if operation.opcode >= READ or not 0 < operation.length <= self._max_inline:
            return False
        if self._never_inline:
            for segment in operation.segments:
                if segment.lkey in self._never_inline:
                    return False
        return True

    def _repeat(self, block: Block, at: int, row: int, pages: Operation) -> int:
        """Copy the request at ``at`` for each page, and fill in what differs a column at a time."""
        count = pages.count
        end = at + count * row
        block.view[8 * at : 8 * end] = bytes(block.view[8 * at : 8 * (at + row)]) * count
        words = block.view.cast("Q")[at:end]
        words[_WR_ID::row] = _ramp(words[_WR_ID], 1, count)
        words[_NEXT::row] = _ramp(words[_NEXT], 8 * row, count)
        words[_SG_LIST::row] = _ramp(words[_SG_LIST], 8 * row, count)
        words[_SEND_WR + _ADDRESS :: row], words[_REMOTE::row] = pages.columns
        return end

    def _end_chain(self, block: Block, at: int, signalled: bool) -> None:
        block.words[at + _NEXT] = 0
        if signalled:
            block.halves[2 * at + _FLAGS] |= IBV_SEND_SIGNALED

    def _follow_read(self, block: Block, at: int, read: Operation) -> None:
        """Have a second READ complete in the place of a READ that needs a guard."""
        if not self._follows_reads or read.opcode != READ or not read.length:
            return
        last = read.segments[-1]
        end = read.remote_address + read.length
        size = guard_length(read.length, end, last.length)
        if not size:
            return
        tail = new_segment(last.address + last.length - size, size, last.lkey)
        follower = new_operation(READ, (tail,), end - size, read.rkey)
        self._pack(self._scratch, self._follower_at, block.words[at + _WR_ID], follower)
        self._end_chain(self._scratch, self._follower_at, True)
        block.words[at + _NEXT] = self._scratch.address + 8 * self._follower_at
        block.halves[2 * at + _FLAGS] = 0

    def _submit(self, function: int, block: Block) -> None:
        if self._refuse is not None:
            self._refuse()
        refused = self._scratch.address + 8 * self._refused_at
        code = calls.call(function, self._address, block.address, refused)
        if code:
            last_errno = calls.last_errno()
            # The core has checked the request, so this can only be the end of the connection.
            if abs(code) == self._context._vendor.errno_when_ended:
                code = errno.ENOTCONN
            name = "ibv_post_send" if function == self._post_send else "ibv_post_recv"
            raise post_failed(f"{name} on {self._context.name}", code, last_errno)


class Events:
    """Reads the events of the completion channel at ``address``."""

    def __init__(self, context: Context, address: int) -> None:
        library = load()
        #: The open queues, by the address of their C objects, and those that are armed.
        self.queues: dict[int, Entries] = {}
        self.armed: set[Entries] = set()
        #: Hears of a failure, in place of the caller.
        self.on_error: Callable[[RdmaError], None] | None = None
        self._name = context.name
        self._address = address
        self._get_event = library.address_of(library.verbs.ibv_get_cq_event)
        self._out = Block(2)

    def get(self) -> list[Any]:
        """Return what stands for each queue that has fired, and so is no longer armed."""
        fired: list[Any] = []
        out = self._out.address
        while not calls.call(self._get_event, self._address, out, out + 8):
            # Until the acknowledgement no other thread can free the queue and reuse its address.
            queue = self.queues.get(self._out.words[0])
            if queue is None:
                _acknowledge(self._out.words[0], 1)
            else:
                self.armed.discard(queue)
                fired.append(queue.reported_as)
                queue.unacknowledged += 1
                if queue.unacknowledged >= queue.acknowledge_at:
                    queue.acknowledge()
            if not self.armed:
                # Another read could only say EAGAIN.
                return fired
        code = calls.last_errno()
        # A lasting error comes again on the next call, when no events would be lost by raising.
        if code not in _NO_EVENT and not fired:
            _report(failed(f"ibv_get_cq_event on {self._name}", code), self.on_error)
        return fired


def _acknowledge(address: int, count: int) -> None:
    ffi, verbs, _ = load()
    verbs.ibv_ack_cq_events(ffi.cast("struct ibv_cq *", address), count)


def _report(error: RdmaError, handler: Callable[[RdmaError], None] | None) -> None:
    if handler is None:
        raise error
    handler(error)


class Entries:
    """Arms the completion queue at ``address``, and polls it into room for ``room`` entries."""

    def __init__(self, context: Context, address: int, room: int, events: Events | None) -> None:
        self.room = room
        self.block = Block(room * _WC)
        #: What the channel returns when the queue has fired.
        self.reported_as: Any = None
        #: The events that have been read and not acknowledged, and how many there may be. The
        #: provider raises that, since it reads events and closes queues in the same thread.
        self.unacknowledged = 0
        self.acknowledge_at = 1
        #: These hear of a failure, in place of the caller.
        self.on_poll_error: Callable[[RdmaError], None] | None = None
        self.on_arm_error: Callable[[RdmaError], None] | None = None
        self._events = events
        self._notify = load().address_of(context._pointer.ops.req_notify_cq)
        self._name = context.name
        self._address = address
        self._poll_cq = load().address_of(context._pointer.ops.poll_cq)
        self._refuse: Callable[[], NoReturn] | None = None

    def disable(self, refuse: Callable[[], NoReturn]) -> None:
        self._refuse = refuse

    def acknowledge(self) -> None:
        count, self.unacknowledged = self.unacknowledged, 0
        if count:
            _acknowledge(self._address, count)

    def arm(self) -> None:
        if self._events is None:
            raise ValueError("arm: the queue was made without a completion channel")
        if self._refuse is not None:
            self._refuse()
        # Some drivers lose or postpone a second request that precedes reading the first's event.
        if self not in self._events.armed:
            code = calls.call(self._notify, self._address, 0, 0)
            if code:
                _report(failed(f"ibv_req_notify_cq on {self._name}", abs(code)), self.on_arm_error)
            else:
                self._events.armed.add(self)

    def fill(self, most: int) -> int:
        """Return what ``ibv_poll_cq`` does."""
        if self._refuse is not None:
            self._refuse()
        return calls.call(self._poll_cq, self._address, min(most, self.room), self.block.address)

    def error(self) -> RdmaError:
        return failed(f"ibv_poll_cq on {self._name}", errno.EIO)

    def decode(self, position: int) -> Completion:
        block, half = self.block, 2 * _WC * position
        wr_id, status = block.words[_WC * position + _WC_ID], block.halves[half + _WC_STATUS]
        if status:
            return wr_id, status, block.halves[half + _WC_ERROR], None, False
        immediate = None
        if block.halves[half + _WC_FLAGS] & IBV_WC_WITH_IMM:
            immediate = ntohl(block.halves[half + _WC_IMMEDIATE])
        is_write = block.halves[half + _WC_OPCODE] == IBV_WC_RECV_RDMA_WITH_IMM
        return wr_id, status, block.halves[half + _WC_LENGTH], immediate, is_write

    def drain(self) -> list[Completion]:
        """Remove every completion."""
        completions = []
        count = self.room
        while count == self.room:
            count = self.fill(self.room)
            for position in range(count):
                completions.append(self.decode(position))
        if count < 0:
            _report(self.error(), self.on_poll_error)
        return completions
