"""The listening side."""

from __future__ import annotations

import asyncio
import logging
import socket
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from ssl import SSLContext
from typing import final

import anyio

from .. import Fabric, Options, RdmaListener, RdmaStream
from ._fabric import StartedFabric, given_or_private
from ._sockets import SocketView, hosts_in_family, os_errors, port_number, stop_tcp
from ._tasks import abandon_closed_loops, as_if_running, spawn
from ._tls import Tls, tls_settings
from ._transport import Transport

logger = logging.getLogger("anyrdma.asyncio")

#: In seconds. An exception that leaves a server's block waits no longer for its connections.
_LEAVING_TIMEOUT = 1.0


def _close_now(listener: RdmaListener) -> None:
    """Free the port at once, as closing a socket does. ``aclose`` does that before it waits."""
    # Outside a task, it is that wait which anyio refuses.
    with closing(listener.aclose()) as steps, suppress(StopIteration, anyio.NoEventLoopError):
        steps.send(None)


class BaseServer(asyncio.AbstractServer):
    """A server that lasts as long as its task."""

    _loop: asyncio.AbstractEventLoop
    _task: asyncio.Task[None]
    _serving_forever = False

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """Return the event loop that the server runs in."""
        return self._loop

    async def serve_forever(self) -> None:
        """Accept connections until cancelled, which closes the server.

        After :meth:`close`, this waits for the connections and then raises ``CancelledError``.
        """
        if self._serving_forever:
            raise RuntimeError(f"{self!r} is already being awaited on serve_forever()")
        await self.start_serving()
        self._serving_forever = True
        try:
            await self.wait_closed()
        finally:
            self._serving_forever = False
            self.close()
        raise asyncio.CancelledError

    @abstractmethod
    def _abort_open_clients(self) -> None: ...

    async def wait_closed(self) -> None:
        """Wait until the server is closed and its last connection has ended."""
        await asyncio.wait([self._task])

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()
        if exc_info[0] is None:
            await self.wait_closed()
        else:
            # Otherwise an idle client would hold up the exception, or Ctrl-C, for ever.
            self._abort_open_clients()
            # Those that were closing already go on sending, in tasks of their own.
            with anyio.move_on_after(_LEAVING_TIMEOUT, shield=True):
                await self.wait_closed()


@final
class Server(BaseServer):
    """What :func:`create_server` and :func:`start_server` return."""

    def __init__(
        self,
        listeners: list[RdmaListener],
        protocol_factory: Callable[[], asyncio.BaseProtocol],
        tls: Tls | None,
        options: Options | None,
        fabric: Fabric,
        private: StartedFabric | None,
        sock: socket.socket | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._protocol_factory = protocol_factory
        self._tls = tls
        self._options = options
        self._fabric = fabric
        self._listeners = listeners
        self._given_socket = sock
        self._sockets = tuple(map(SocketView, listeners))
        self._started = asyncio.Event()
        self._closed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._handshakes: set[anyio.CancelScope] = set()
        self._transports: set[Transport] = set()
        self._task = spawn(self._run(private), "server")

    def __repr__(self) -> str:
        state = "closed" if self._closed.is_set() else "open"
        return f"<anyrdma.asyncio.Server on {self._sockets[0].getsockname()} ({state})>"

    @property
    def sockets(self) -> tuple[SocketView, ...]:
        """Until the server is closed, a stand-in for a socket for each host that it was given."""
        return () if self._closed.is_set() else self._sockets

    def is_serving(self) -> bool:
        """Return whether the server has begun to accept connections, and is not closed."""
        return self._started.is_set() and not self._closed.is_set()

    async def start_serving(self) -> None:
        """Begin to accept connections, unless that has begun."""
        if self._closed.is_set():
            raise RuntimeError(f"{self!r} is closed")
        self._started.set()

    def close(self) -> None:
        """Stop listening. Established connections stay open."""
        if self._loop.is_closed():
            abandon_closed_loops()
        if self._closed.is_set():
            return
        self._closed.set()
        if self._given_socket is not None:
            self._given_socket.close()
        if not self._loop.is_closed():
            self._started.set()
            with as_if_running(self._loop):
                for listener in self._listeners:
                    _close_now(listener)
                for handshake in self._handshakes:
                    handshake.cancel()

    def close_clients(self) -> None:
        """Close every established connection, once what was written to it is sent."""
        for transport in self._transports:
            transport.close()

    def abort_clients(self) -> None:
        """Abort every established connection."""
        for transport in self._transports:
            transport.abort()

    def _abort_open_clients(self) -> None:
        for transport in self._transports:
            if not transport.is_closing():
                transport.abort()

    async def _accept(self, listener: RdmaListener) -> None:
        try:
            await self._started.wait()
            async for stream in listener:
                self._start_connection(stream)
                # A closed stream's buffers are freed only with its last reference.
                del stream
        finally:
            self.close()

    async def _run(self, private: StartedFabric | None) -> None:
        try:
            await asyncio.gather(*[spawn(self._accept(each), "server") for each in self._listeners])
            if self._tasks:
                await asyncio.wait(self._tasks)
        finally:
            if private is not None:
                await private.aclose()

    def _start_connection(self, stream: RdmaStream) -> None:
        task = spawn(self._serve(Transport(stream, self._options)), "transport")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, transport: Transport) -> None:
        if await self._prepare(transport):
            self._transports.add(transport)
            try:
                await transport.run(self._fabric)
            finally:
                self._transports.discard(transport)

    async def _prepare(self, transport: Transport) -> bool:
        with anyio.CancelScope() as handshake:
            self._handshakes.add(handshake)
            if self._closed.is_set():
                handshake.cancel()
            try:
                await transport.prepare(self._make_protocol, self._tls)
            except Exception as error:
                # This is logged only for debugging, since any peer can cause it at will.
                logger.debug("could not set up %r: %r", transport, error)
            else:
                return True
            finally:
                self._handshakes.discard(handshake)
        return False

    def _make_protocol(self) -> asyncio.BaseProtocol:
        if self._closed.is_set():
            raise ConnectionAbortedError("the server is closed")
        try:
            return self._protocol_factory()
        except Exception as error:
            message = f"The protocol factory of {self!r} failed."
            self._loop.call_exception_handler({"message": message, "exception": error})
            raise


def _take_address(sock: socket.socket) -> tuple[str, int]:
    if sock.type != socket.SOCK_STREAM or sock.family not in (socket.AF_INET, socket.AF_INET6):
        raise ValueError(f"sock must be a TCP socket, not {sock!r}")
    if not sock.getsockname()[1]:
        sock.bind(("", 0))
    host, port, *_ = sock.getsockname()
    stop_tcp(sock)
    return host, port


async def _hosts(host: str | Iterable[str] | None, family: int, flags: int) -> list[str | None]:
    given = [host] if isinstance(host, str | bytes) or not isinstance(host, Iterable) else host
    found = [await hosts_in_family(None if each == "" else each, family, flags) for each in given]
    if not found:
        raise ValueError("host is an empty sequence; pass None for every address")
    return list(dict.fromkeys(each for hosts in found for each in hosts))


async def create_server(
    protocol_factory: Callable[[], asyncio.BaseProtocol],
    host: str | Iterable[str] | None = None,
    port: int | str | None = None,
    *,
    fabric: Fabric | None = None,
    ssl: SSLContext | None = None,
    ssl_handshake_timeout: float | None = None,
    ssl_shutdown_timeout: float | None = None,
    start_serving: bool = True,
    options: Options | None = None,
    family: int = socket.AF_UNSPEC,
    flags: int = socket.AI_PASSIVE,
    sock: socket.socket | None = None,
    backlog: int | None = None,
    reuse_address: bool | None = None,
    reuse_port: bool | None = None,
    keep_alive: bool | None = None,
) -> Server:
    """Serve a protocol, as :meth:`asyncio.loop.create_server` does.

    :param host: ``None`` or ``""`` means every address
    :param sock: a bound socket. The server takes over its address, and closes it at the end.
    :param backlog: replaces that of ``options``
    :param fabric: where the streams are made. By default the server has one of its own, which ends
        once the server and its last connection have.
    """
    if not callable(protocol_factory):
        raise TypeError(f"protocol_factory must be callable, not {protocol_factory!r}")
    tls = tls_settings(
        ssl,
        server_side=True,
        handshake_timeout=ssl_handshake_timeout,
        shutdown_timeout=ssl_shutdown_timeout,
    )
    if backlog is not None and isinstance(options, Options | None):
        options = replace(options or Options(), backlog=max(backlog, 1))
    if sock is not None:
        if host is not None or port is not None:
            raise ValueError("host/port and sock can not be specified at the same time")
        host, port = _take_address(sock)
    elif host is None and port is None:
        raise ValueError("Neither host/port nor sock were specified")
    hosts = await _hosts(host, family, flags)
    fabric, private = await given_or_private(fabric)
    listeners: list[RdmaListener] = []
    try:
        with os_errors():
            for each in hosts:
                listeners.append(await fabric.listen(each, port_number(port), options))
    except BaseException:
        for listener in listeners:
            _close_now(listener)
        if private is not None:
            await private._abort()
        raise
    server = Server(listeners, protocol_factory, tls, options, fabric, private, sock)
    if start_serving:
        await server.start_serving()
    return server
