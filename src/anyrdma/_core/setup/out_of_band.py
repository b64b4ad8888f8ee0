"""Connecting out of band: the program carries the endpoints, and RDMA CM takes no part."""

from __future__ import annotations

import secrets
from typing import final

import anyio
from anyio.abc import AsyncResource, ByteStream
from anyio.lowlevel import checkpoint

from ..._model.addresses import Endpoint
from ..._model.options import Options
from ..._model.provider import DirectLink
from ..._util.fields import unsigned
from ..._util.interfaces import Host
from ..._util.patience import Countdown
from ..connections.connection import Connection, new_connection
from ..connections.queue_pair import ManagedQueuePair
from ..connections.states import State
from ..memory.domain import Domain
from ..running.runtime import Runtime
from .addressing import find_device, resolve


@final
class PreparedConnection(AsyncResource):
    """A connection that waits for its peer's endpoint.

    :meth:`Fabric.prepare_handshake` makes it. Closing it closes the connection.
    """

    def __init__(self, link: DirectLink, connection: Connection) -> None:
        self._link = link
        self._connection = connection
        self._endpoint = link.endpoint
        self._called = False
        self._peer: Endpoint | None = None
        self._joined = anyio.Event()
        self._failure: Exception | None = None

    @property
    def connection(self) -> Connection:
        """The connection, on which to register memory and post receives first."""
        return self._connection

    @property
    def endpoint(self) -> Endpoint:
        """What to tell the peer."""
        return self._endpoint

    async def handshake(self, peer_endpoint: Endpoint) -> Connection:
        """Make the connection ready to send. This does not wait for the peer to do the same.

        If it fails, the connection is closed, since its queue pair may be half way through.
        """
        if not isinstance(peer_endpoint, Endpoint):
            raise TypeError(
                f"expected an Endpoint, not {type(peer_endpoint).__name__}; see Endpoint.from_bytes"
            )
        await checkpoint()
        qp = self._connection._qp
        qp.check_usable()
        if self._called or self._peer not in (None, peer_endpoint):
            raise RuntimeError("handshake() has been called already")
        if self._peer is None:
            self._start_joining(peer_endpoint)
        self._called = True
        try:
            # The wait is short. After asyncio's Task.cancel(), another call takes it up again.
            with anyio.CancelScope(shield=True):
                if self._link.connect_blocks:
                    await self._joined.wait()
        except BaseException:
            self._called = False
            raise
        qp.check_usable()
        if self._failure is not None:
            self._connection._abort()
            raise self._failure
        qp.establish()
        if self._link.awaits_peer:
            timeout = qp.options.connect_timeout
            self._countdown = Countdown(qp.runtime.timers, qp.reactor, timeout, self._give_up)
            qp.observe(self._on_state)
        return self._connection

    def _start_joining(self, peer: Endpoint) -> None:
        def join() -> None:
            try:
                self._link.join(peer)
            except Exception as error:
                self._failure = error

        self._peer = peer
        if self._link.connect_blocks:
            self._connection._qp.runtime.threads.start(join, self._joined.set)
        else:
            join()

    def _on_state(self, state: State) -> None:
        if state.ended:
            self._countdown.cancel()

    def _give_up(self) -> None:
        if self._link.awaits_peer:
            self._connection._qp.end(
                TimeoutError("the peer did not call handshake() within Options.connect_timeout")
            )

    async def aclose(self) -> None:
        """Close the connection, whether it has been made or not."""
        await self._connection.aclose()

    def __repr__(self) -> str:
        return f"<PreparedConnection {self._connection._qp.describe()}>"


async def prepare(
    runtime: Runtime,
    name: str | None,
    address: Host | None,
    port: int | None,
    gid_index: int | None,
    psn: int | None,
    options: Options,
    domain: Domain | None,
) -> PreparedConnection:
    port = None if port is None else unsigned("device_port", port, 8)
    gid_index = None if gid_index is None else unsigned("gid_index", gid_index, 8)
    psn = secrets.randbits(24) if psn is None else unsigned("psn", psn, 24)
    await checkpoint()
    local = None if address is None else (await resolve(address, 0))[0]
    host = None if local is None or local.is_wildcard else local.host
    if domain is None or name is not None:
        reactor, device = await find_device(runtime, name, host if name is None else None)
    else:
        reactor, device = domain._reactor, domain._device
    runtime.check_open()
    link = reactor.provider.open_direct(device, host, port, gid_index, psn)
    qp = ManagedQueuePair(runtime, reactor, link, options, domain)
    return PreparedConnection(link, new_connection(qp))


async def exchange_endpoints(stream: ByteStream, endpoint: Endpoint) -> Endpoint:
    """Send ``endpoint`` over any byte stream, and return the one that the peer sends likewise.

    Nothing beyond the peer's endpoint is read, so the stream can be used afterwards.

    :raises ~anyio.IncompleteRead: if the stream ends first
    """
    await stream.send(endpoint.to_bytes())
    data = b""
    try:
        while len(data) < Endpoint.SIZE:
            data += await stream.receive(Endpoint.SIZE - len(data))
    except anyio.EndOfStream:
        raise anyio.IncompleteRead from None
    return Endpoint.from_bytes(data)
