"""What programs ask of sockets, of which RDMA has none, and the errors that they expect."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import Any

from anyio import BrokenResourceError, ClosedResourceError, EndOfStream
from anyio.abc import SocketAttribute

from .. import RdmaListener, RdmaStream


class SocketView:
    """Tells the addresses of a stream or a listener. Options are remembered, and do nothing."""

    type = socket.SOCK_STREAM
    proto = socket.IPPROTO_TCP

    def __init__(self, owner: RdmaStream | RdmaListener) -> None:
        self.family = owner.extra(SocketAttribute.family)
        self._local = owner.extra(SocketAttribute.local_address)
        self._remote = owner.extra(SocketAttribute.remote_address, None)
        self._stream = owner if isinstance(owner, RdmaStream) else None
        self._event: FileIO | None = None
        self._options: dict[tuple[int, int], Any] = {
            (socket.SOL_SOCKET, socket.SO_TYPE): self.type,
            (socket.IPPROTO_TCP, socket.TCP_NODELAY): 1,
        }

    def __repr__(self) -> str:
        return f"<anyrdma socket view, laddr={self._local}, raddr={self._remote}>"

    def getsockname(self) -> Any:
        return self._local

    def getpeername(self) -> Any:
        if self._remote is None:
            raise OSError(errno.ENOTCONN, "a listener has no peer")
        return self._remote

    def setsockopt(self, level: int, option: int, value: Any, length: int = 0, /) -> None:
        self._options[level, option] = value

    def getsockopt(self, level: int, option: int, length: int = 0, /) -> Any:
        return self._options.get((level, option), bytes(length) if length else 0)

    def fileno(self) -> int:
        """Return a descriptor that is readable if the stream is now, or -1 if there is no stream.

        Connection pools poll this to learn whether the peer has closed an idle connection.
        """
        if self._stream is None:
            return -1
        if self._event is None:
            self._event = FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        descriptor, state = self._event.fileno(), self._stream.statistics()
        with suppress(BlockingIOError):
            os.eventfd_read(descriptor)
        if state.bytes_buffered or state.input_ended:
            os.eventfd_write(descriptor, 1)
        return descriptor

    def _close(self) -> None:
        self._stream = None
        if self._event is not None:
            self._event.close()

    def gettimeout(self) -> float:
        return 0.0


def port_number(port: int | str | None) -> int:
    """Return a port that is given in any of the ways that ``getaddrinfo`` takes."""
    if isinstance(port, str):
        return int(port) if port.isdecimal() else socket.getservbyname(port, "tcp")
    return 0 if port is None else port


async def hosts_in_family(host: str | None, family: int, flags: int) -> list[str | None]:
    """Return the addresses of ``host`` in ``family``. Without one, the fabric looks it up."""
    if not family:
        return [host]
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(host, 0, family=family, type=socket.SOCK_STREAM, flags=flags)
    return list(dict.fromkeys(str(each[4][0]) for each in found))


def stop_tcp(sock: socket.socket) -> None:
    """Have the kernel refuse TCP peers, and let ``soft`` and iWARP bind the same TCP port."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        # On Linux this undoes listen(), for every process that shares the socket.
        sock.shutdown(socket.SHUT_RD)
    except OSError as error:
        if error.errno != errno.ENOTCONN:
            raise


@contextmanager
def os_errors() -> Iterator[None]:
    try:
        yield
    except EndOfStream:
        raise ConnectionResetError(errno.ECONNRESET, "the peer closed the connection") from None
    except ClosedResourceError as error:
        raise fabric_closed() from error
    except BrokenResourceError as error:
        message = str(error) or "the connection was lost"
        if isinstance(error.__cause__, BrokenPipeError):
            raise BrokenPipeError(errno.EPIPE, message) from error
        raise ConnectionResetError(errno.ECONNRESET, message) from error


def fabric_closed() -> OSError:
    return ConnectionAbortedError(errno.ECONNABORTED, "the fabric is closed")
