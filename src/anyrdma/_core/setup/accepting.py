"""The passive side of RDMA CM."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from logging import ERROR, INFO, WARNING
from typing import TYPE_CHECKING, Any, final

import anyio
from anyio.abc import AsyncResource, TaskGroup
from anyio.lowlevel import checkpoint

from ..._model.addresses import Address
from ..._model.options import Options
from ..._util.patience import Countdown
from ..._util.signals import Signal, WaitingLine
from ..connections.connection import Connection, new_connection
from ..connections.queue_pair import ManagedQueuePair
from ..connections.settings import check_settings, queue_shape
from ..memory.domain import Domain
from ..running.reactor import Reactor
from ..running.runtime import Runtime
from .connecting import private_bytes, woken_by_closing
from .listening import ListeningPort, Request
from .serving import run_handler, serve_each

if TYPE_CHECKING:
    from ..._util.buffers import Buffer


@final
class IncomingConnection(AsyncResource):
    """A peer's request to connect.

    :meth:`Acceptor.next_incoming` makes it. Closing it closes the connection, accepted or not.
    """

    def __init__(self, request: Request, connection: Connection) -> None:
        self._request = request
        self._connection = connection
        self._answered = False

    @property
    def connection(self) -> Connection:
        """The connection, on which to register memory and post receives first."""
        return self._connection

    @property
    def private_data(self) -> bytes:
        """What the peer passed to ``connect``. InfiniBand and RoCE pad it with zeros.

        Intel's iWARP adds four bytes of any value, so carry a length inside it.
        """
        return self._request.private_data

    async def accept(self, private_data: Buffer = b"") -> Connection:
        """Accept. If that fails or is cancelled, the connection is closed.

        :raises ~anyio.BrokenResourceError: if the peer has left, or does not finish connecting
        """
        qp = self._connection._qp
        try:
            data = private_bytes("accept", private_data, qp.device.limits.accept_private_data)
        finally:
            del private_data  # See borrowing.py.
        self._answer()
        try:
            await checkpoint()
            countdown = Countdown(
                qp.runtime.timers, qp.reactor, qp.options.handshake_timeout, self._give_up
            )
            try:
                if not qp.state.ended:
                    qp.link.accept(data)
                await qp.wait_established()
            except OSError as error:
                qp.end(error)
                raise qp.unusable() from qp.cause
            finally:
                countdown.cancel()
        except BaseException:
            self._connection._abort()
            raise
        return self._connection

    def _give_up(self) -> None:
        qp = self._connection._qp
        if qp.state.connecting:
            qp.end(TimeoutError("the peer did not finish connecting in time"))

    async def reject(self, private_data: Buffer = b"") -> None:
        """Turn the peer down, and close the connection."""
        qp = self._connection._qp
        try:
            data = private_bytes("reject", private_data, qp.device.limits.reject_private_data)
        finally:
            del private_data  # See borrowing.py.
        self._answer()
        if not qp.state.ended:
            self._request.reject(data)
        self._connection._abort()
        await checkpoint()

    def _answer(self) -> None:
        self._connection._qp.runtime.check_caller()
        if self._connection._qp.state.closed:
            raise self._connection._qp.unusable()
        if self._answered:
            raise RuntimeError("this request has been answered already")
        self._answered = True

    async def aclose(self) -> None:
        """Close the connection. A peer that has had no answer is refused."""
        await self._connection.aclose()

    def __repr__(self) -> str:
        return f"<IncomingConnection {self._connection._qp.describe()}>"


Handler = Callable[[IncomingConnection], Awaitable[object]]
_Errors = type[Exception] | tuple[type[Exception], ...]


@final
class Acceptor(AsyncResource, anyio.TypedAttributeProvider):
    """Listens for connections. :meth:`Fabric.create_acceptor` makes it.

    ``async for`` yields what :meth:`next_incoming` returns, until the acceptor is closed.
    """

    def __init__(
        self,
        runtime: Runtime,
        places: list[tuple[Reactor, Address]],
        options: Options,
        domain: Domain | None,
    ) -> None:
        self._runtime = runtime
        self._options = options
        self._domain = domain
        self._takers = takers = WaitingLine()

        # This must not hold the acceptor, or one that is dropped would go unnoticed.
        def on_change() -> None:
            if listening.closed:
                takers.notify_all()
            else:
                takers.notify_one()

        self._listening = listening = ListeningPort(runtime, places, options, domain, on_change)

    async def next_incoming(
        self, options: Options | None = None, domain: Domain | None = None
    ) -> IncomingConnection:
        """Wait for a peer's request. The arguments override those of the acceptor."""
        return await self._next(options, domain, survived=ConnectionResetError)

    async def _next(
        self,
        options: Options | None,
        domain: Domain | None,
        survived: _Errors,
    ) -> IncomingConnection:
        """Turn away any peer whose set-up raises one of ``survived``, and wait for another."""
        listening = self._listening
        self._runtime.warn_of_leaks()
        await checkpoint()
        listening.check_open()
        domain = domain or self._domain
        options = check_settings(self._runtime, options, domain, self._options)

        async def sleep(signal: Signal) -> None:
            with woken_by_closing(domain, signal):
                await signal.wait()
                listening.check_open()

        while True:
            while not listening.has_requests:
                await self._takers.wait(sleep)
            request = listening.take()
            link = request.link
            # A wildcard acceptor hears every device, and the peer chooses which it comes through.
            if domain is not None and link.device is not domain._device:
                devices = f"{link.device.name}, and the domain is on {domain._device.name}"
                listening.log_refusal(WARNING, link, f"it came through {devices}")
                request.reject()
                continue
            try:
                qp = ManagedQueuePair(
                    self._runtime,
                    request.reactor,
                    link,
                    options,
                    domain,
                    peer_private_data=request.private_data,
                )
                return IncomingConnection(request, new_connection(qp))
            except survived as error:
                peer_left = isinstance(error, ConnectionResetError)
                listening.log_refusal(INFO if peer_left else ERROR, link, error)

    async def serve(self, handler: Handler, task_group: TaskGroup | None = None) -> None:
        """Run ``handler`` in a new task for each peer's request, until the acceptor is closed.

        The handler accepts or rejects. The connection is closed after it: gracefully if it returned
        or took the last message, and otherwise by aborting. A :exc:`~anyio.BrokenResourceError`,
        :exc:`WorkError` or :exc:`~anyio.EndOfStream` that the handler's own connection raised is
        logged and survived, and so is a lack of memory or queues for one more peer. Other
        exceptions propagate.

        :param task_group: where handlers run, to outlive this call. Without one, this returns
            once its handlers have.
        """
        self._runtime.check_caller()
        # Options beyond the device would turn every peer away.
        if not self._listening.closed and (device := self._listening.sole_device) is not None:
            queue_shape(self._options, device, None)
        take = partial(self._next_or_stop, (OSError, ValueError))
        await serve_each(take, partial(_handle, handler), task_group)

    def __aiter__(self) -> Acceptor:
        return self

    async def __anext__(self) -> IncomingConnection:
        return await self._next_or_stop(ConnectionResetError)

    async def _next_or_stop(self, survived: _Errors) -> IncomingConnection:
        try:
            return await self._next(None, None, survived)
        except anyio.ClosedResourceError:
            if self._listening.closed:
                raise StopAsyncIteration from None
            raise

    async def aclose(self) -> None:
        """Stop listening. Connections that were handed out stay open."""
        await self._listening.aclose()

    def __del__(self) -> None:
        if hasattr(self, "_listening"):
            self._listening.note_dropped()

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        """The local address, port and family, and :attr:`RdmaAttribute.provider`."""
        return self._listening.attributes

    def __repr__(self) -> str:
        listening = self._listening
        state = "closed" if listening.closed else listening.provider
        return f"<Acceptor on {listening.address} ({state})>"


async def _handle(handler: Handler, incoming: IncomingConnection) -> None:
    connection = incoming.connection

    def is_own(callee: object) -> bool:
        return callee is incoming or callee is connection

    try:
        await run_handler(handler, incoming, connection._qp, is_own)
    finally:
        connection._abort()
