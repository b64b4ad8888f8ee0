"""The passive side of RDMA CM."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from logging import INFO, WARNING
from typing import TYPE_CHECKING, Any, final

import anyio
from anyio.abc import AsyncResource
from anyio.lowlevel import checkpoint

from ..._model.addresses import Address
from ..._model.options import Options
from ..._util.patience import Countdown
from ..._util.signals import Signal, WaitingLine
from ..connections.connection import Connection, new_connection
from ..connections.queue_pair import ManagedQueuePair
from ..connections.settings import check_settings
from ..memory.domain import Domain
from ..running.reactor import Reactor
from ..running.runtime import Runtime
from .connecting import private_bytes, woken_by_closing
from .listening import ListeningPort, Request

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
                break
            except ConnectionResetError as error:
                listening.log_refusal(INFO, link, error)
        return IncomingConnection(request, new_connection(qp))

    def __aiter__(self) -> Acceptor:
        return self

    async def __anext__(self) -> IncomingConnection:
        try:
            return await self.next_incoming()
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
