"""A server in place of a socket that the program has bound, and may share with other processes.

Workers that inherit one TCP socket all accept from it, but an RDMA port has a single listener. So
the first of them listens, and the others stand by to take over when it ends.
"""

from __future__ import annotations

import asyncio
import errno
import fcntl
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import final

from ._ports import host_of
from ._server import BaseServer, Server
from ._sockets import stop_tcp
from ._tasks import spawn

logger = logging.getLogger("anyrdma.asyncio")

#: Takes a host and a port, and returns a server that is not serving yet.
Listen = Callable[[str | None, int], Awaitable[Server]]

#: In seconds. Nothing tells when a lock is released, short of blocking a thread on it.
_STANDBY_PAUSE = 0.1


async def serve_in_place_of(
    sock: socket.socket, listen: Listen, start_serving: bool
) -> BoundServer:
    """Listen where ``sock`` is bound. It stays bound, and is closed with the server."""
    if sock.type != socket.SOCK_STREAM:
        raise ValueError(f"A Stream Socket was expected, got {sock!r}")
    host, port = _address_of(sock)
    stop_tcp(sock)
    listen_there = partial(listen, host, port)
    if _claim(sock):
        try:
            server = BoundServer(sock, await listen_there())
        except BaseException:
            fcntl.lockf(sock, fcntl.LOCK_UN)
            raise
    else:
        logger.warning(
            "process %d stands by: only one process can listen on RDMA port %d, and another that "
            "shares its socket does. To use every worker, give each a port of its own",
            os.getpid(),
            port,
        )
        server = BoundServer(sock, listen_there)
    if start_serving:
        await server.start_serving()
    return server


@final
class BoundServer(BaseServer):
    def __init__(
        self, sock: socket.socket, server: Server | Callable[[], Awaitable[Server]]
    ) -> None:
        """Take the server, or what makes one once it is this process's turn."""
        self._loop = asyncio.get_running_loop()
        self._socket = sock
        self._address = sock.getsockname()
        self._started = False
        self._closed = False
        self._server: Server | None = None
        self._task = spawn(self._run(server), "bound server")
        if isinstance(server, Server):
            self._server = server

    def __repr__(self) -> str:
        return f"<anyrdma server in place of the socket on {self._address}>"

    async def _run(self, server: Server | Callable[[], Awaitable[Server]]) -> None:
        try:
            if not isinstance(server, Server):
                await self._stand_by(server)
            if self._server is not None:
                await self._server.wait_closed()
        except Exception as error:
            message = f"{self!r} could not take over from another process."
            self._loop.call_exception_handler({"message": message, "exception": error})
        finally:
            self.close()

    async def _stand_by(self, listen: Callable[[], Awaitable[Server]]) -> None:
        while self._server is None and not self._closed:
            try:
                if _claim(self._socket):
                    self._server = await listen()
            except OSError as error:
                # A process that dies may lose its lock a little before its listener.
                if error.errno != errno.EADDRINUSE:
                    raise
            if self._server is None:
                await asyncio.sleep(_STANDBY_PAUSE)
        if self._closed:
            self.close()
        elif self._started:
            await self.start_serving()

    @property
    def sockets(self) -> tuple[socket.socket, ...]:
        return () if self._closed else (self._socket,)

    def is_serving(self) -> bool:
        return self._started and not self._closed

    async def start_serving(self) -> None:
        if self._closed:
            raise RuntimeError(f"{self!r} is closed")
        self._started = True
        if self._server is not None:
            await self._server.start_serving()

    def close(self) -> None:
        self._closed = True
        if self._server is not None:
            self._server.close()
        self._socket.close()

    def close_clients(self) -> None:
        if self._server is not None:
            self._server.close_clients()

    def abort_clients(self) -> None:
        if self._server is not None:
            self._server.abort_clients()

    def _abort_open_clients(self) -> None:
        if self._server is not None:
            self._server._abort_open_clients()


def _address_of(sock: socket.socket) -> tuple[str | None, int]:
    address = sock.getsockname()
    if address[0] == "::" and not sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
        return None, address[1]
    return host_of(address), address[1]


def _claim(sock: socket.socket) -> bool:
    """Return whether this process is the one, of those that share ``sock``, that is to listen.

    The kernel releases the lock when the process closes the socket, or dies.
    """
    try:
        fcntl.lockf(sock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
