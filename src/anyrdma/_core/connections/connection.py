"""The public face of a reliable connection."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeAlias, final

import anyio
from anyio import TypedAttributeSet, typed_attribute
from anyio.abc import AsyncResource, SocketAttribute
from anyio.lowlevel import checkpoint

from ..._model.addresses import Address
from ..._model.completions import Message, WorkCompletion
from ..._model.operations import READ, WRITE
from ..._model.provider import Access, Capability
from ..._model.remote_region import RemoteMemoryRegion, check_remote
from ..._util.fields import unsigned
from ..._util.interrupts import defers_ctrl_c
from ..memory.domain import Domain
from ..memory.regions import GatherElement, MemoryRegion, ScatterElement
from ..running.runtime import close_after_block
from .inbox import Inbox
from .pages import PagedRequest
from .pending import Finisher, PendingWork, abandon
from .plans import Batch, Plan, Work, plan_work
from .queue_pair import ManagedQueuePair
from .queues import ReceiveQueue, Reservation, SendQueue
from .requests import (
    CompareSwapWorkRequest,
    FetchAddWorkRequest,
    ReadWorkRequest,
    SendWorkRequest,
    WorkRequest,
    WriteWorkRequest,
)
from .staging import LocalData, Staging
from .steps import WINDOW, longest_step
from .tensor_work import after_run, before_run
from .work import WorkQueues

if TYPE_CHECKING:
    from ..._util.buffers import Buffer
    from .staging import Destination, Source

Attributes: TypeAlias = dict[Any, Callable[[], Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class ConnectionStatistics:
    """What :meth:`Connection.statistics` returns."""

    #: SENDs, WRITEs, READs and atomics that the device has.
    sends_posted: int
    #: The program's own receives that the device has.
    receives_posted: int
    #: Calls that wait for room in a queue, or in the buffer that short data is copied through.
    waiting_for_room: int
    #: Messages that wait for ``receive``.
    messages_buffered: int
    #: In the connection's domain, anyrdma's own buffers included.
    registered_bytes: int


@final
class Connection(AsyncResource, anyio.TypedAttributeProvider):
    """A reliable connection that adds no bytes of its own, so its peer can be any verbs program.

    Any number of tasks may use it at once. The first request that fails ends it. ``async for``
    yields what :meth:`receive` returns, until the peer has disconnected.
    """

    def __init__(
        self,
        qp: ManagedQueuePair,
        sends: Reservation,
        receives: ReceiveQueue | None = None,
        inbox: Inbox | None = None,
    ) -> None:
        self._qp = qp
        self._queues = WorkQueues(qp, sends, receives, inbox is not None)
        self._finisher = Finisher(self._queues.sends)
        self._inbox = inbox
        self._staging = Staging(qp)
        self._loop = qp.runtime.loop
        self._tensors = qp.domain._tensors

    @property
    def domain(self) -> Domain:
        """The protection domain: the one that was passed in, or else this connection's own."""
        return self._qp.domain

    @property
    def peer_private_data(self) -> bytes:
        """What the peer passed to ``connect`` or ``accept``. Some devices add bytes to it."""
        return self._qp.peer_private_data

    def supports(self, capability: Capability) -> bool:
        """Say whether the device, and once connected the peer, has ``capability``.

        A stream's connection never has immediates, since the peer's receives are the stream's.
        """
        if self._queues.receives is None and Capability.IMMEDIATE in capability:
            return False
        return capability in self._qp.queue.capabilities

    async def register(self, buffer: Buffer, access: Access = Access.NONE) -> MemoryRegion:
        """Register a buffer in this connection's domain. See :meth:`Domain.register`."""
        try:
            return await self._open_domain().register(buffer, access)
        finally:
            del buffer  # See borrowing.py.

    async def register_address(
        self,
        address: int,
        length: int,
        access: Access = Access.NONE,
        *,
        owner: object,
        host_accessible: bool = False,
    ) -> MemoryRegion:
        """Register memory at a pointer. See :meth:`Domain.register_address`."""
        return await self._open_domain().register_address(
            address, length, access, owner=owner, host_accessible=host_accessible
        )

    async def register_dmabuf(
        self,
        descriptor: int,
        offset: int,
        length: int,
        access: Access = Access.NONE,
        *,
        owner: object,
    ) -> MemoryRegion:
        """Register part of a dma-buf. See :meth:`Domain.register_dmabuf`."""
        domain = self._open_domain()
        return await domain.register_dmabuf(descriptor, offset, length, access, owner=owner)

    def _open_domain(self) -> Domain:
        if self._qp.state.closed:
            raise self._qp.unusable()
        return self._qp.domain

    def batch(self, requests: Work) -> Batch:
        """Check and encode ``requests`` once, to pass to :meth:`execute` or :meth:`post`."""
        plan = self._plan([requests] if isinstance(requests, Batch) else requests)
        if not plan.sinks():
            plan.encode([])
        return Batch(plan)

    def read_batch(
        self,
        region: MemoryRegion | ScatterElement,
        offsets: Iterable[int],
        remote: RemoteMemoryRegion,
        remote_offsets: Iterable[int],
        length: int,
    ) -> Batch:
        """Return a batch that READs pages of ``length`` bytes from ``remote`` into ``region``.

        Page ``i`` goes from ``remote_offsets[i]`` to ``offsets[i]``. The offsets count bytes, and
        are sequences or, faster, NumPy arrays of integers. They are copied.

        :raises ValueError: if their dtype cannot reach the whole region, so they may have wrapped
        """
        pages = PagedRequest(READ, region, offsets, remote, remote_offsets, length)
        return Batch(self._plan(pages))

    def write_batch(
        self,
        region: MemoryRegion | GatherElement,
        offsets: Iterable[int],
        remote: RemoteMemoryRegion,
        remote_offsets: Iterable[int],
        length: int,
    ) -> Batch:
        """Return a batch that WRITEs pages of ``region`` to ``remote``. See :meth:`read_batch`."""
        pages = PagedRequest(WRITE, region, offsets, remote, remote_offsets, length)
        return Batch(self._plan(pages))

    def _plan(self, work: Work) -> Plan:
        """Return a plan that is encoded when it first runs. One that joins others never is."""
        self._qp.check_usable()
        return plan_work(self._qp, work)

    @defers_ctrl_c
    async def execute(self, work: Work) -> WorkCompletion:
        """Run a request or a batch, or any number of those in order.

        However this call ends, the device is done with the buffers. A request cannot be recalled,
        so when cancelled it posts no more and waits for what is in flight. If that outlasts
        ``cancel_timeout``, or is a receive, it aborts the connection.

        :raises WorkError: if a request fails, or the connection breaks meanwhile
        """
        qp, loop = self._qp, self._loop
        qp.check_caller()
        if self._tensors:
            work = await self._prepare_tensors(work)
        await loop.before_work()
        plan = self._queues.plan(work)
        if plan.steps is None:
            await self._encode_with_sinks(plan)
        run = self._queues.start(plan, False)
        try:
            if run.finishes_promptly() and loop.after_prompt_work is not None:
                await loop.after_prompt_work()
            while not run.done:
                await qp.pump.wait(run.signal, qp)
        except GeneratorExit:
            raise
        except BaseException as error:
            await abandon(run, error)
            raise
        completion = run.result()
        if self._tensors:
            after_run(plan, self._tensors)
        return completion

    @defers_ctrl_c
    async def post(self, work: Work) -> PendingWork:
        """Post work as :meth:`execute` does, but wait only until all of it has been posted.

        That takes room in the queue, and the answer to any READ or atomic that others must follow.
        """
        qp = self._qp
        qp.check_caller()
        if self._tensors:
            work = await self._prepare_tensors(work)
        await self._loop.checkpoint()
        plan = self._queues.plan(work)
        if plan.steps is None:
            await self._encode_with_sinks(plan)
        run = self._queues.start(plan, True)
        qp.poller.watch(qp)
        try:
            while not run.is_posted():
                await qp.pump.wait(run.signal, qp)
        except GeneratorExit:
            raise
        except BaseException as error:
            await abandon(run, error)
            raise
        return PendingWork(run)

    async def _prepare_tensors(self, work: Work) -> Batch:
        await before_run(plan := self._queues.plan(work), self._tensors)
        return Batch(plan)

    async def _encode_with_sinks(self, plan: Plan) -> None:
        sinks = plan.sinks()
        await self._qp.domain._open_for_reads(sinks)
        self._qp.check_usable()
        plan.check()
        if plan.steps is None:
            plan.encode(sinks)

    async def send(self, data: Source, immediate: int | None = None) -> None:
        """SEND any buffer or tensor, a region or a gather element. It ends as :meth:`execute` does.

        :param immediate: 32 bits to carry besides the data
        """
        local = LocalData("send", data)
        del data
        with local:
            async with self._staging.place(local) as (region, at):
                request = SendWorkRequest(region.gather(at, local.length))
                if immediate is not None:
                    request = request.with_immediate(immediate)
                await self.execute(request)

    async def write(
        self, data: Source, remote: RemoteMemoryRegion, immediate: int | None = None
    ) -> None:
        """WRITE what :meth:`send` takes to the start of ``remote``. It ends as that does.

        :param immediate: 32 bits that complete one of the peer's receives, after all the data
        """
        local = LocalData("write", data)
        del data
        with local:
            check_remote(remote, local.length)
            async with self._staging.place(local) as (region, at):
                # The peer's completion gives the length of the request that has the immediate.
                requests = [
                    WriteWorkRequest(region.gather(at + start, size), remote.sub_region(start))
                    for start, size in self._pieces(local.length, whole=immediate is not None)
                ]
                if immediate is not None:
                    requests[-1] = requests[-1].with_immediate(immediate)
                await self.execute(requests if len(requests) > 1 else requests[0])

    async def read_into(self, buffer: Destination, remote: RemoteMemoryRegion) -> None:
        """Fill any buffer, a region or a scatter element by READ from the start of ``remote``."""
        local = LocalData("read_into", buffer, incoming=True)
        del buffer
        with local:
            check_remote(remote, local.length)
            async with self._staging.place(local) as (region, at):
                requests = self._reads(region, at, remote, local.length)
                await self.execute(requests if len(requests) > 1 else requests[0])

    async def read_pages_into(
        self,
        buffer: Destination,
        remote: RemoteMemoryRegion,
        remote_offsets: Collection[int],
        length: int,
    ) -> None:
        """Fill what :meth:`read_into` takes with pages, end to end. See :meth:`read_batch`."""
        local = LocalData("read_pages_into", buffer, incoming=True)
        del buffer
        with local:
            length = unsigned("length", length, 64)
            if local.length != len(remote_offsets) * length:
                raise ValueError(
                    f"read_pages_into: the buffer has {local.length} bytes, which is not "
                    f"{len(remote_offsets)} pages of {length}"
                )
            if not local.length:
                await checkpoint()
                return
            async with self._staging.place(local) as (region, at):
                offsets = range(at, at + local.length, length)
                if length <= WINDOW:
                    batch = self.read_batch(region, offsets, remote, remote_offsets, length)
                else:
                    pages = PagedRequest(READ, region, offsets, remote, remote_offsets, length)
                    batch = self.batch(
                        request
                        for page, offset in enumerate(offsets)
                        for request in self._reads(region, offset, pages.remote_page(page), length)
                    )
                await self.execute(batch)

    async def fetch_add(self, remote: RemoteMemoryRegion, add: int) -> int:
        """Add to the peer's 64-bit word, and return its old value."""
        return await self._atomic(lambda old: FetchAddWorkRequest(old, remote, add))

    async def compare_swap(self, remote: RemoteMemoryRegion, expected: int, desired: int) -> int:
        """Set the peer's 64-bit word to ``desired`` if it is ``expected``; return its old value."""
        return await self._atomic(
            lambda old: CompareSwapWorkRequest(old, remote, expected, desired)
        )

    async def _atomic(self, make_request: Callable[[ScatterElement], WorkRequest]) -> int:
        old = bytearray(8)
        with LocalData("an atomic", old, incoming=True) as local:
            async with self._staging.place(local) as (region, at):
                await self.execute(make_request(region.scatter(at, 8)))
        return int.from_bytes(old, sys.byteorder)

    def _reads(
        self, region: MemoryRegion, at: int, remote: RemoteMemoryRegion, length: int
    ) -> list[ReadWorkRequest]:
        return [
            ReadWorkRequest(region.scatter(at + start, size), remote.sub_region(start))
            for start, size in self._pieces(length)
        ]

    def _pieces(self, length: int, *, whole: bool = False) -> list[tuple[int, int]]:
        """Cut ``length`` into pieces that fit the device and, unless ``whole``, the window."""
        size = self._qp.device.limits.message_size
        if not whole:
            size = min(size, longest_step(length))
        return [(start, min(size, length - start)) for start in range(0, length or 1, size)]

    async def receive(self) -> Message:
        """Return the next message. Cancelling loses nothing.

        This needs ``Options(receive_buffers=N)``.

        :raises ~anyio.EndOfStream: once the peer has disconnected and all its messages are taken
        """
        self._qp.runtime.check_caller()
        if self._inbox is None:
            raise RuntimeError(
                "a stream's connection cannot receive; use the stream"
                if self._queues.receives is None
                else "receive() needs buffers that were posted before connecting; "
                "pass Options(receive_buffers=N), or post a ReceiveWorkRequest"
            )
        return await self._inbox.receive()

    def __aiter__(self) -> Connection:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.receive()
        except anyio.EndOfStream:
            raise StopAsyncIteration from None

    def statistics(self) -> ConnectionStatistics:
        """Return a snapshot of the connection's queues."""
        sends, receives = self._queues.sends, self._queues.receives
        waiting = len(sends.backlog) + self._staging.waiting
        return ConnectionStatistics(
            sends_posted=sends.posted,
            receives_posted=0 if receives is None else receives.posted,
            waiting_for_room=waiting + (len(receives.backlog) if receives else 0),
            messages_buffered=0 if self._inbox is None else len(self._inbox.arrived),
            registered_bytes=sum(region._length for region in self._qp.domain._regions),
        )

    async def wait_closed(self) -> None:
        """Wait until the connection has ended, at either side and for any reason."""
        self._qp.runtime.check_closer()
        await checkpoint()
        await self._qp.wait_until(lambda state: state.ended)

    async def aclose(self) -> None:
        """Let posted sends finish, for up to ``close_timeout``, and disconnect.

        This also closes the connection's regions, unless its domain is shared.
        """
        self._qp.runtime.check_closer()
        try:
            await self._staging.drain()
            self._qp.begin_closing()
            await self._finisher.aclose()
            await self._qp.aclose()
        finally:
            self._abort()

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        self._qp.runtime.check_closer()
        await close_after_block(self, self._abort, exc_val)

    def _abort(self) -> None:
        self._qp.abort()

    def __del__(self) -> None:
        if not self._qp.state.closed:
            self._qp.runtime.note_dropped(self._qp)

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        """Both ends' addresses and ports, the family, the provider and the device."""
        qp = self._qp
        return {
            **local_attributes(qp.reactor.provider.name, qp.local_address),
            RdmaAttribute.device: lambda: qp.device.name,
            SocketAttribute.remote_address: lambda: tuple(qp.remote_address),
            SocketAttribute.remote_port: lambda: qp.remote_address.port,
        }

    def __repr__(self) -> str:
        return f"<Connection {self._qp.describe()}>"


def new_connection(qp: ManagedQueuePair) -> Connection:
    """Return a connection that has ``qp`` to itself. If that fails, ``qp`` is closed."""
    options = qp.options
    try:
        sends = SendQueue(qp).reserve(options.send_depth)
        inbox = Inbox(qp) if options.receive_buffers else None
        return Connection(qp, sends, ReceiveQueue(qp, options.receive_depth), inbox)
    except BaseException:
        qp.abort()
        raise


class RdmaAttribute(TypedAttributeSet):
    """What ``extra()`` offers, besides the addresses in :class:`anyio.abc.SocketAttribute`."""

    #: ``"verbs"`` or ``"soft"``.
    provider: str = typed_attribute()
    #: The name of the device, such as ``"mlx5_0"``. A listener has none.
    device: str = typed_attribute()
    #: A stream's connection, for READ, WRITE and atomics.
    connection: Connection = typed_attribute()


def local_attributes(provider: str, address: Address) -> Attributes:
    return {
        RdmaAttribute.provider: lambda: provider,
        SocketAttribute.family: lambda: address.family,
        SocketAttribute.local_address: lambda: tuple(address),
        SocketAttribute.local_port: lambda: address.port,
    }
