"""An event loop that takes some ports over RDMA, for programs that cannot be changed.

``start_tls`` and ``sendfile`` are asyncio's own, which our transports accept.
"""

from __future__ import annotations

import asyncio
import errno
import os
import selectors
import socket
from collections.abc import Iterable
from functools import partial
from typing import Any, final

from .. import Fabric, RdmaStream
from ._bound_server import serve_in_place_of
from ._client import attach, create_connection
from ._fabric import StartedFabric, start_fabric
from ._guards import Factory, GuardedLoop, refusal
from ._ports import INTERNET, host_of, listed_ports, local_port, port_if_any, port_of
from ._server import create_server
from ._sockets import os_errors
from ._tasks import abandon_closed_loops, finish, linger, spawn
from ._tls import tls_settings

#: In seconds. Nothing tells when a program closes a socket, so we look.
_SWEEP_PAUSE = 0.1
#: How often to draw a new port when the one that was drawn is taken for RDMA.
_PORT_ATTEMPTS = 16
_BOTH_GIVEN = "host/port and sock can not be specified at the same time"


def new_event_loop(ports: int | str | Iterable[int] | None = None) -> asyncio.AbstractEventLoop:
    """Return an event loop whose connections and servers use RDMA on ``ports``, and TCP elsewhere.

    What cannot go over RDMA on one of those ports raises :exc:`~anyrdma.UnsupportedError`.

    :param ports: numbers, or text such as ``"6379,8000-8009"``. The default is the environment
        variable ``ANYRDMA_PORTS``.
    :raises ValueError: if no port is listed
    """
    return EventLoop(ports=ports)


@final
class EventLoop(GuardedLoop):
    """What :func:`new_event_loop` returns. It can be made wherever its base class can."""

    #: Transports read this. Over TCP the peer of an ``abort`` usually sees an end of file, and
    #: anyio's clients close every connection that way.
    _abort_sends_eof = True

    def __init__(
        self,
        selector: selectors.BaseSelector | None = None,
        *,
        ports: int | str | Iterable[int] | None = None,
    ) -> None:
        self._fabric: StartedFabric | None = None
        self._opening = asyncio.Lock()
        #: The streams of the stand-ins, which must outlast them to be closed.
        self._unclaimed: set[RdmaStream] = set()
        self._sweep_timer: asyncio.TimerHandle | None = None
        # This comes first, since asyncio's finalizer fails on a loop that it has not set up.
        super().__init__(selector)
        try:
            self._rdma_ports = listed_ports(ports)
        except BaseException:
            self.close()
            raise

    async def _get_fabric(self) -> Fabric:
        async with self._opening:
            # The program may go on after ``shutdown_asyncgens``, which ends the fabric.
            if self._fabric is not None and self._fabric._host.task.done():
                await self._fabric._abort()
                self._fabric = None
            if self._fabric is None:
                self._fabric = await start_fabric()
            return self._fabric

    def close(self) -> None:
        if self._fabric is None or self.is_running():
            super().close()
            return
        fabric, self._fabric = self._fabric, None
        try:
            # A kernel would go on sending what was written.
            fabric._closed = True
            finish(self)
        finally:
            super().close()
            abandon_closed_loops()

    # Connecting

    async def create_connection(  # type: ignore[override]
        self, protocol_factory: Factory, host: Any = None, port: Any = None, **keywords: Any
    ) -> tuple[asyncio.Transport, asyncio.BaseProtocol]:
        if (sock := keywords.get("sock")) is not None:
            if sock in self._stand_ins:
                if host is not None or port is not None:
                    raise ValueError(_BOTH_GIVEN)
                return await self._claim(protocol_factory, **keywords)
            self._check_not_connected(sock)
        elif (number := port_if_any(port)) is not None and number in self._rdma_ports:
            local_host = _local_host(number, keywords.pop("local_addr", None))
            return await create_connection(
                protocol_factory,
                _text(host),
                number,
                fabric=await self._get_fabric(),
                local_addr=None if local_host is None else (local_host, 0),
                **keywords,
            )
        return await super().create_connection(protocol_factory, host, port, **keywords)

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        """Connect a stream, and leave ``sock`` to stand for it until it is given a transport."""
        port = port_of(address) if sock.family in INTERNET else None
        if port is None or port not in self._rdma_ports:
            await super().sock_connect(sock, address)
            return
        if sock.type != socket.SOCK_STREAM:
            raise refusal(port, "datagrams cannot", "give them another port")
        if sock in self._stand_ins:
            raise OSError(errno.EISCONN, os.strerror(errno.EISCONN))
        local_host = _local_host(port, sock.getsockname())
        fabric = await self._get_fabric()
        with os_errors():
            stream = await fabric.connect(host_of(address), port, local_host=local_host)
        self._stand_ins[sock] = stream
        self._unclaimed.add(stream)
        if self._sweep_timer is None:
            self._sweep_timer = self.call_later(_SWEEP_PAUSE, self._sweep)

    async def _claim(
        self,
        protocol_factory: Factory,
        *,
        sock: socket.socket,
        ssl: Any = None,
        server_hostname: str | None = None,
        ssl_handshake_timeout: float | None = None,
        ssl_shutdown_timeout: float | None = None,
        **how_to_connect: object,
    ) -> tuple[asyncio.Transport, asyncio.BaseProtocol]:
        if ssl and server_hostname is None:
            raise ValueError("You must set server_hostname when using ssl without a host")
        tls = tls_settings(
            ssl,
            server_side=False,
            hostname=server_hostname,
            handshake_timeout=ssl_handshake_timeout,
            shutdown_timeout=ssl_shutdown_timeout,
        )
        stream = self._stand_ins.pop(sock)
        self._unclaimed.remove(stream)
        sock.close()
        return await attach(stream, protocol_factory, tls, self._fabric)

    def _sweep(self) -> None:
        """Close the streams whose sockets were closed or dropped without getting a transport."""
        for sock in [each for each in self._stand_ins if each.fileno() < 0]:
            del self._stand_ins[sock]
        for stream in self._unclaimed - set(self._stand_ins.values()):
            self._unclaimed.remove(stream)
            linger(spawn(stream.aclose(), "unclaimed stream"), lambda _: None)
        self._sweep_timer = self.call_later(_SWEEP_PAUSE, self._sweep) if self._unclaimed else None

    # Serving

    async def create_server(  # type: ignore[override]
        self, protocol_factory: Factory, host: Any = None, port: Any = None, **keywords: Any
    ) -> asyncio.AbstractServer:
        sock = keywords.get("sock")
        if sock is not None and local_port(sock) == 0:
            # Listening would draw a port, which may be a listed one.
            sock.bind(("", 0))
        number = port_if_any(port) if sock is None else local_port(sock)
        if sock is None and not number:
            return await self._serve_on_any_port(protocol_factory, host, port, **keywords)
        if number not in self._rdma_ports:
            return await super().create_server(protocol_factory, host, port, **keywords)
        fabric = await self._get_fabric()
        listen = partial(create_server, protocol_factory, fabric=fabric, **keywords)
        if sock is None:
            return await listen(host=_text(host), port=number)
        if host is not None or port is not None:
            raise ValueError(_BOTH_GIVEN)
        return await serve_in_place_of(
            sock,
            partial(listen, sock=None, family=socket.AF_UNSPEC, start_serving=False),
            keywords.get("start_serving", True),
        )

    async def _serve_on_any_port(
        self, factory: Factory, host: Any, port: Any, *, start_serving: bool = True, **keywords: Any
    ) -> asyncio.AbstractServer:
        """Let the kernel draw a port, and serve it over RDMA if it is a listed one."""
        attempts = 0
        while True:
            server = await super().create_server(
                factory, host, port, start_serving=False, **keywords
            )
            listed = self._rdma_ports.intersection(each.getsockname()[1] for each in server.sockets)
            if not listed:
                if start_serving:
                    await server.start_serving()
                return server
            server.close()
            try:
                return await self.create_server(
                    factory, host, min(listed), start_serving=start_serving, **keywords
                )
            except OSError as error:
                attempts += 1
                if error.errno != errno.EADDRINUSE or attempts == _PORT_ATTEMPTS:
                    raise


def _text(host: Any) -> Any:
    return host.decode() if isinstance(host, bytes) else host


def _local_host(port: int, local_address: Any) -> str | None:
    """Return the host that a connection to ``port`` is to leave from, if one was chosen."""
    if local_address is None:
        return None
    if port_of(local_address):
        raise refusal(port, "RDMA cannot leave from a chosen port", "bind to port 0")
    return None if local_address[0] in (None, "", "0.0.0.0", "::") else host_of(local_address)
