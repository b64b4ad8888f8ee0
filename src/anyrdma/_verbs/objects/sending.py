"""The requests of a send queue: checking them, and building their C structures."""

from __future__ import annotations

import errno
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from socket import htonl
from typing import Any

from ..._model.errors import UnsupportedError
from ..._model.provider import Access, Capability
from ..._model.remote_region import RemoteMemoryRegion
from ..._util.fields import unsigned
from . import abi
from .address_handle import Destination
from .completions import Opcode
from .data_path import guard_length
from .ledger import Entry
from .library import load
from .memory_window import MemoryWindow
from .protection_domain import (
    WRITING,
    LocalMemory,
    MemoryRegion,
    ProtectionDomain,
    Span,
    element_array,
    spans_of,
)
from .queue_states import QueuePairType, QueueStates
from .resource import Resource

# These bring data back, which only a reliable connection can.
_FETCHING = (Opcode.RDMA_READ, Opcode.FETCH_ADD, Opcode.COMP_SWAP)


@dataclass(slots=True)
class Request:
    #: A ``struct ibv_send_wr *``, and the memory that it points into.
    raw: Any
    pointees: tuple[object, ...]
    length: int
    entry: Entry
    #: Called just before the device gets the request. It returns what to call on success.
    prepare: Callable[[], Callable[[], None]] | None = None
    window: MemoryWindow | None = None
    #: A second ``struct ibv_send_wr *``, which follows the first and completes in its place.
    guard: Any = None

    @property
    def raws(self) -> list[Any]:
        return [self.raw] if self.guard is None else [self.raw, self.guard]


class SendTarget(QueueStates):
    """What building a request needs to know of its queue pair."""

    domain: ProtectionDomain
    elements: int
    max_inline: int


class Sender:
    """The posting methods that a queue pair and its batches share."""

    @property
    def _queue_pair(self) -> SendTarget:
        raise NotImplementedError

    def _submit(self, request: Request) -> None:
        raise NotImplementedError

    def post_send(
        self,
        data: LocalMemory | bytes = (),
        *,
        to: Destination | None = None,
        immediate: int | None = None,
        invalidate: int | None = None,
        wr_id: int = 0,
        signalled: bool = True,
        fence: bool = False,
        solicited: bool = False,
    ) -> None:
        """SEND registered memory, or up to ``max_inline`` plain bytes.

        :param to: where a datagram goes (UD)
        :param invalidate: the key of a window of the peer's, to revoke on arrival
        :param immediate: 32 bits for the receiver's completion; standard iWARP has none
        :param solicited: wake a receiver that waits only for solicited completions
        """
        queue_pair = self._queue_pair
        datagram = queue_pair.type is QueuePairType.UD
        if datagram != (to is not None):
            raise ValueError("post_send: UD needs to=Destination(...), and RC and UC take none")
        if invalidate is not None and (immediate is not None or datagram):
            raise ValueError("post_send: invalidate goes with neither an immediate nor UD")
        uses = () if to is None else (to.handle,)
        request = self._build(Opcode.SEND, data, wr_id, signalled, fence, solicited, uses)
        raw = request.raw
        raw.opcode = abi.IBV_WR_SEND
        if immediate is not None:
            raw.opcode, raw.imm_data = abi.IBV_WR_SEND_WITH_IMM, self._immediate(immediate)
        if invalidate is not None:
            raw.opcode = abi.IBV_WR_SEND_WITH_INV
            raw.invalidate_rkey = unsigned("invalidate", invalidate, 32)
        if to is not None:
            if to.handle.domain is not queue_pair.domain:
                raise ValueError("the address handle belongs to another protection domain")
            raw.wr.ud = (to.handle._pointer, to.qp_number, to.qkey)
        self._submit(request)

    def post_write(
        self,
        data: LocalMemory | bytes,
        remote: RemoteMemoryRegion,
        *,
        immediate: int | None = None,
        wr_id: int = 0,
        signalled: bool = True,
        fence: bool = False,
        solicited: bool = False,
    ) -> None:
        """WRITE to the start of ``remote``. With an immediate it uses up a receive there.

        :raises ValueError: if ``remote`` is shorter than the data
        :raises UnsupportedError: with an immediate on standard iWARP
        """
        request = self._build(Opcode.RDMA_WRITE, data, wr_id, signalled, fence, solicited)
        raw = _set_remote(request, remote)
        raw.opcode = abi.IBV_WR_RDMA_WRITE
        if immediate is not None:
            raw.opcode, raw.imm_data = abi.IBV_WR_RDMA_WRITE_WITH_IMM, self._immediate(immediate)
        self._submit(request)

    def post_read(
        self,
        into: LocalMemory,
        remote: RemoteMemoryRegion,
        *,
        wr_id: int = 0,
        signalled: bool = True,
        fence: bool = False,
    ) -> None:
        """READ from the start of ``remote``, as much as ``into`` holds (RC).

        :raises ValueError: if ``remote`` is shorter than that
        """
        request = self._build(Opcode.RDMA_READ, into, wr_id, signalled, fence)
        if request.raw.num_sge > 1 and self._queue_pair.context.is_iwarp:
            raise ValueError("post_read: iWARP reads into one element only")
        _set_remote(request, remote).opcode = abi.IBV_WR_RDMA_READ
        if signalled and request.length and self._queue_pair.context._vendor.completes_broken_reads:
            _add_guard(request)
        self._submit(request)

    def post_fetch_add(
        self,
        into: MemoryRegion | Span,
        remote: RemoteMemoryRegion,
        add: int,
        *,
        wr_id: int = 0,
        signalled: bool = True,
        fence: bool = False,
    ) -> None:
        """Add to 8 remote bytes, and put their old value in ``into``.

        ``remote`` must be aligned to 8. It needs RC, and a device with atomics.
        """
        request = self._build(Opcode.FETCH_ADD, into, wr_id, signalled, fence)
        self._atomic(request, abi.IBV_WR_ATOMIC_FETCH_AND_ADD, remote, unsigned("add", add, 64), 0)

    def post_compare_swap(
        self,
        into: MemoryRegion | Span,
        remote: RemoteMemoryRegion,
        expected: int,
        desired: int,
        *,
        wr_id: int = 0,
        signalled: bool = True,
        fence: bool = False,
    ) -> None:
        """Replace 8 remote bytes if they are ``expected``, and put their old value in ``into``.

        ``remote`` must be aligned to 8. It needs RC, and a device with atomics.
        """
        request = self._build(Opcode.COMP_SWAP, into, wr_id, signalled, fence)
        operands = unsigned("expected", expected, 64), unsigned("desired", desired, 64)
        self._atomic(request, abi.IBV_WR_ATOMIC_CMP_AND_SWP, remote, *operands)

    def post_bind(
        self,
        window: MemoryWindow,
        memory: MemoryRegion | Span,
        access: Access,
        *,
        wr_id: int = 0,
        signalled: bool = True,
        fence: bool = False,
    ) -> RemoteMemoryRegion:
        """Open memory to this queue pair's peer through an unbound window, under a new key.

        A SEND that is posted after this may carry the result.

        :param memory: in a region that was registered with ``bindable=True``
        :param access: what the peer may do through the window
        :returns: what the peer needs to reach the memory
        """
        queue_pair = self._queue_pair
        span = memory.span() if isinstance(memory, MemoryRegion) else memory
        region = span.region
        if not spans_of(span, queue_pair.domain, 1, writes=bool(access & WRITING)):
            raise ValueError("post_bind: the memory is empty")
        if not region.bindable:
            raise ValueError("post_bind: the region must be registered with bindable=True")
        request = self._build(Opcode.BIND_MW, (), wr_id, signalled, fence, uses=(region, window))
        self._attach(request, window)
        rkey, rights = window._next_key(), (access & ~Access.LOCAL_WRITE).value
        request.raw.opcode = abi.IBV_WR_BIND_MW
        where = (region._pointer, span.address, span.length, rights)
        request.raw.bind_mw = (window._pointer, rkey, where)

        def prepare() -> Callable[[], None]:
            serial = window._begin(rkey, region, queue_pair)
            # Binding succeeds only if earlier bindings have ended, as when the peer revoked them.
            return partial(window._end, serial - 1)

        request.prepare = prepare
        self._submit(request)
        return RemoteMemoryRegion(span.address, span.length, rkey)

    def post_revoke(
        self, window: MemoryWindow, *, wr_id: int = 0, signalled: bool = True, fence: bool = False
    ) -> None:
        """Invalidate a window's key, after which it can be bound again."""
        request = self._build(Opcode.LOCAL_INV, (), wr_id, signalled, fence, uses=(window,))
        self._attach(request, window)
        request.raw.opcode = abi.IBV_WR_LOCAL_INV

        def prepare() -> Callable[[], None]:
            request.raw.invalidate_rkey = window.rkey
            return partial(window._end, window._serial)

        request.prepare = prepare
        self._submit(request)

    def _build(
        self,
        opcode: Opcode,
        data: LocalMemory | bytes,
        wr_id: int,
        signalled: bool,
        fence: bool,
        solicited: bool = False,
        uses: tuple[Resource, ...] = (),
    ) -> Request:
        library, queue_pair = load(), self._queue_pair
        ffi, kind = library.ffi, queue_pair.type
        queue_pair._check_open()
        fetches = opcode in _FETCHING
        if (kind is QueuePairType.UD and opcode is not Opcode.SEND) or (
            kind is QueuePairType.UC and fetches
        ):
            raise ValueError(f"a {kind.name} queue pair cannot do {opcode.name}")
        flags = (
            abi.IBV_SEND_SIGNALED * bool(signalled)
            | abi.IBV_SEND_FENCE * bool(fence)
            | abi.IBV_SEND_SOLICITED * bool(solicited)
        )
        copy = None
        if isinstance(data, bytes) and data and not fetches:
            length = len(data)
            if length > queue_pair.max_inline:
                raise ValueError(
                    f"{length} bytes exceed max_inline, {queue_pair.max_inline}; register them"
                )
            flags |= abi.IBV_SEND_INLINE
            copy = ffi.new("char[]", data)
            elements = ffi.new("struct ibv_sge[]", [(library.address_of(copy), length, 0)])
        else:
            memory: Any = data
            spans = spans_of(memory, queue_pair.domain, queue_pair.elements, writes=fetches)
            length = sum(span.length for span in spans)
            uses += tuple(span.region for span in spans)
            elements = element_array(spans, queue_pair.domain)
        raw = ffi.new("struct ibv_send_wr *")
        raw.sg_list, raw.num_sge, raw.send_flags = elements, len(elements), flags
        return Request(raw, (elements, copy), length, Entry(wr_id, opcode, uses))

    def _attach(self, request: Request, window: MemoryWindow) -> None:
        window._check_open()
        if window.domain is not self._queue_pair.domain:
            raise ValueError("the window belongs to another protection domain")
        request.window = window

    def _atomic(
        self, request: Request, opcode: int, remote: RemoteMemoryRegion, operand: int, swap: int
    ) -> None:
        self._require_capability(Capability.ATOMIC, "atomics")
        if request.length != 8 or remote.length < 8 or remote.address % 8:
            raise ValueError("an atomic needs 8 local bytes, and 8 remote ones aligned to 8")
        request.raw.opcode = opcode
        request.raw.wr.atomic = (remote.address, operand, swap, remote.rkey)
        self._submit(request)

    def _immediate(self, value: int) -> int:
        self._require_capability(Capability.IMMEDIATE, "immediate data")
        return htonl(unsigned("immediate", value, 32))

    def _require_capability(self, capability: Capability, feature: str) -> None:
        context = self._queue_pair.context
        if capability not in context._capabilities:
            kind = "iWARP," if context.is_iwarp else "a device"
            raise UnsupportedError(errno.EOPNOTSUPP, f"{context.name} is {kind} without {feature}")


def _add_guard(read: Request) -> None:
    ffi, raw = load().ffi, read.raw
    last, end = raw.sg_list[raw.num_sge - 1], raw.wr.rdma.remote_addr + read.length
    if size := guard_length(read.length, end, last.length):
        tail = ffi.new("struct ibv_sge[]", [(last.addr + last.length - size, size, last.lkey)])
        read.guard = guard = ffi.new("struct ibv_send_wr *", raw[0])
        guard.sg_list, guard.num_sge, guard.send_flags = tail, 1, abi.IBV_SEND_SIGNALED
        guard.wr.rdma.remote_addr = end - size
        raw.send_flags &= ~abi.IBV_SEND_SIGNALED
        read.pointees += (tail,)
        read.entry = read.entry._replace(length=read.length)


def _set_remote(request: Request, remote: RemoteMemoryRegion) -> Any:
    if request.length > remote.length:
        raise ValueError(f"{request.length} bytes exceed the remote region of {remote.length}")
    request.raw.wr.rdma = (remote.address, remote.rkey)
    return request.raw
