"""asyncio's TLS arguments, and a TLS session that encrypts without waiting."""

from __future__ import annotations

import errno
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from ssl import MemoryBIO, SSLContext, SSLWantReadError, SSLZeroReturnError, create_default_context

import anyio

from .. import RdmaStream
from .._util.fields import plain
from ._sockets import os_errors

# These are asyncio's defaults.
_HANDSHAKE_TIMEOUT = 60.0
_SHUTDOWN_TIMEOUT = 30.0
_LARGEST_RECORD = 16 * 1024


@dataclass(frozen=True)
class Tls:
    context: SSLContext
    server_side: bool
    hostname: str | None
    handshake_timeout: float
    shutdown_timeout: float


class Session:
    """TLS on a stream. The caller sends what :meth:`encrypt` returns."""

    def __init__(self, tls: Tls, stream: RdmaStream, received: bytes | memoryview) -> None:
        self._tls = tls
        self._stream = stream
        self._incoming, self._outgoing = MemoryBIO(), MemoryBIO()
        self._incoming.write(received)
        self._ssl = tls.context.wrap_bio(
            self._incoming, self._outgoing, tls.server_side, tls.hostname
        )

    def extra_info(self) -> dict[str, object]:
        return {
            "sslcontext": self._tls.context,
            "ssl_object": self._ssl,
            "peercert": self._ssl.getpeercert(),
            "cipher": self._ssl.cipher(),
            "compression": self._ssl.compression(),
        }

    def encrypt(self, data: bytes) -> bytes:
        done = self._ssl.write(data)
        while done < len(data):
            done += self._ssl.write(memoryview(data)[done:])
        return self._outgoing.read()

    async def receive(self, max_bytes: int) -> bytes:
        """As the stream's. As in asyncio, an end of file without close_notify is no error."""
        records = []
        while True:
            try:
                with suppress(SSLZeroReturnError):
                    while record := self._ssl.read(_LARGEST_RECORD):
                        records.append(record)
                if not records:
                    raise anyio.EndOfStream
            except SSLWantReadError:
                pass
            if records:
                return b"".join(records)
            self._incoming.write(await self._stream.receive(max_bytes))

    async def _converse(self, step: Callable[[], object]) -> None:
        while True:
            try:
                step()
                done = True
            except SSLWantReadError:
                done = False
            if self._outgoing.pending:
                await self._stream.send(self._outgoing.read())
            if done:
                return
            self._incoming.write(await self._stream.receive())

    async def handshake(self) -> None:
        timeout = self._tls.handshake_timeout
        with os_errors(), anyio.move_on_after(timeout):
            await self._converse(self._ssl.do_handshake)
            return
        raise ConnectionAbortedError(
            errno.ECONNABORTED, f"the TLS handshake took more than {timeout} seconds"
        )

    async def shut_down(self) -> None:
        timeout = self._tls.shutdown_timeout
        with anyio.move_on_after(timeout):
            # All our data is sent. A peer that has left, or goes on talking, cannot affect it.
            with suppress(OSError), os_errors():
                await self._converse(self._ssl.unwrap)
            return
        raise TimeoutError(errno.ETIMEDOUT, f"the TLS shutdown took more than {timeout} seconds")


def tls_settings(
    ssl: SSLContext | bool | None,
    *,
    server_side: bool,
    hostname: str | None = None,
    handshake_timeout: float | None,
    shutdown_timeout: float | None,
) -> Tls | None:
    for name, timeout in ("handshake", handshake_timeout), ("shutdown", shutdown_timeout):
        if timeout is not None and not ssl:
            raise ValueError(f"ssl_{name}_timeout is only meaningful with ssl")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"ssl_{name}_timeout must be a positive number, not {timeout}")
    if not ssl:
        if hostname is not None:
            raise ValueError("server_hostname is only meaningful with ssl")
        return None
    if ssl is True and not server_side:
        ssl = create_default_context()
        ssl.check_hostname = bool(hostname)
    if not isinstance(ssl, SSLContext):
        raise TypeError(f"ssl must be an SSLContext, not {ssl!r}")
    if ssl.check_hostname and not (hostname or server_side):
        # An SSLObject would skip the check silently.
        raise ValueError("the SSLContext checks host names, so it needs a server_hostname")
    return Tls(
        ssl,
        server_side,
        None if server_side else hostname or None,
        plain(handshake_timeout) or _HANDSHAKE_TIMEOUT,
        plain(shutdown_timeout) or _SHUTDOWN_TIMEOUT,
    )
