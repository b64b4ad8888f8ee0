"""The calls of an event loop that would reach a listed port without RDMA, and so must raise."""

from __future__ import annotations

import asyncio
import errno
import os
import selectors
import socket
import stat
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from anyio.abc import SocketAttribute

from .. import RdmaStream, UnsupportedError
from ._ports import is_listening, local_port, peer_port, port_of

Factory = Callable[[], asyncio.BaseProtocol]


def refusal(port: int | None, what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        errno.EOPNOTSUPP,
        f"port {port} is listed to go over RDMA, but {what}; {remedy}, "
        "or take the port out of ANYRDMA_PORTS",
    )


class GuardedLoop(asyncio.SelectorEventLoop):
    def __init__(self, selector: selectors.BaseSelector | None) -> None:
        self._rdma_ports: frozenset[int] = frozenset()
        #: The sockets that ``sock_connect`` has left unconnected, and the streams it made instead.
        self._stand_ins: WeakKeyDictionary[socket.socket, RdmaStream] = WeakKeyDictionary()
        #: A TCP client's own port may happen to be a listed one, and that is no fault.
        self._accepted: WeakSet[socket.socket] = WeakSet()
        super().__init__(selector)

    def _check_not_connected(self, sock: socket.socket) -> None:
        if (port := peer_port(sock)) in self._rdma_ports:
            what = "this socket is already connected to it without RDMA"
            raise refusal(port, what, "connect with loop.sock_connect or loop.create_connection")

    def _check_raw_use(self, sock: socket.socket) -> None:
        if (stream := self._stand_ins.get(sock)) is not None:
            port = stream.extra(SocketAttribute.remote_port)
            raise refusal(port, "a socket cannot carry that", "pass it to loop.create_connection")
        if sock not in self._accepted:
            self._check_not_connected(sock)

    def _check_not_serving(self, sock: socket.socket) -> None:
        if (port := local_port(sock)) in self._rdma_ports:
            raise refusal(port, "the program accepts TCP peers there", "use loop.create_server")

    def _check_descriptor(self, watched: Any) -> None:
        try:
            descriptor = watched if isinstance(watched, int) else watched.fileno()
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                return
        except (AttributeError, TypeError, ValueError, OSError):
            # It is no descriptor, which asyncio goes on to say.
            return
        for stand_in in self._stand_ins:
            if stand_in.fileno() == descriptor:
                self._check_raw_use(stand_in)
        # Without this flag, a default timeout would change the mode of the program's descriptor.
        sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        try:
            if is_listening(sock):
                self._check_not_serving(sock)
            self._check_not_connected(sock)
        finally:
            sock.detach()

    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        self._check_descriptor(fd)
        super().add_reader(fd, callback, *args)

    def add_writer(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        self._check_descriptor(fd)
        super().add_writer(fd, callback, *args)

    async def sock_accept(self, sock: socket.socket) -> tuple[socket.socket, Any]:
        self._check_not_serving(sock)
        accepted, address = await super().sock_accept(sock)
        self._accepted.add(accepted)
        return accepted, address

    async def connect_accepted_socket(  # type: ignore[override]
        self, protocol_factory: Factory, sock: socket.socket, **keywords: Any
    ) -> tuple[asyncio.Transport, asyncio.BaseProtocol]:
        self._check_not_serving(sock)
        return await super().connect_accepted_socket(protocol_factory, sock, **keywords)

    async def sock_recv(self, sock: socket.socket, nbytes: int) -> bytes:
        self._check_raw_use(sock)
        return await super().sock_recv(sock, nbytes)

    async def sock_recv_into(self, sock: socket.socket, buf: Any) -> int:
        self._check_raw_use(sock)
        return await super().sock_recv_into(sock, buf)

    async def sock_sendall(self, sock: socket.socket, data: Any) -> None:
        self._check_raw_use(sock)
        await super().sock_sendall(sock, data)

    async def sock_sendfile(self, sock: socket.socket, *args: Any, **keywords: Any) -> int:
        self._check_raw_use(sock)
        return await super().sock_sendfile(sock, *args, **keywords)

    async def create_datagram_endpoint(  # type: ignore[override]
        self,
        protocol_factory: Factory,
        local_addr: Any = None,
        remote_addr: Any = None,
        **keywords: Any,
    ) -> tuple[asyncio.DatagramTransport, asyncio.BaseProtocol]:
        ports = [port_of(local_addr), port_of(remote_addr)]
        if (sock := keywords.get("sock")) is not None:
            ports += [local_port(sock), peer_port(sock)]
        for port in self._rdma_ports.intersection(ports):
            raise refusal(port, "datagrams cannot", "give them another port")
        return await super().create_datagram_endpoint(
            protocol_factory, local_addr, remote_addr, **keywords
        )
