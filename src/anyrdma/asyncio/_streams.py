"""``StreamReader`` and ``StreamWriter``."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from ssl import SSLContext
from typing import Any, cast

from .. import Fabric, Options
from .._util.fields import plain
from ._client import create_connection
from ._server import Server, create_server
from ._tls import tls_settings
from ._transport import Transport

_DEFAULT_LIMIT = 64 * 1024


class StreamReader(asyncio.StreamReader):
    """Gives out what came before a reset, since over TCP a peer's ``abort`` does not hide that."""

    _reset: ConnectionResetError | None = None
    _buffer: bytearray
    _waiter: object

    def set_exception(self, exc: Any) -> None:
        if isinstance(exc, ConnectionResetError) and self._buffer and self._waiter is None:
            self._reset = exc
        else:
            super().set_exception(exc)

    def exception(self) -> Any:
        return self._reset or super().exception()

    async def _wait_for_data(self, func_name: str) -> None:
        if self._reset is not None:
            raise self._reset
        await super()._wait_for_data(func_name)  # type: ignore[misc]


class StreamWriter(asyncio.StreamWriter):
    """Starts TLS without ``loop.start_tls``, which on uvloop takes only the loop's transports."""

    async def start_tls(
        self,
        sslcontext: SSLContext,
        *,
        server_hostname: str | None = None,
        ssl_handshake_timeout: float | None = None,
        ssl_shutdown_timeout: float | None = None,
    ) -> None:
        if not isinstance(sslcontext, SSLContext):
            raise TypeError(f"sslcontext must be an SSLContext, not {sslcontext!r}")
        tls = tls_settings(
            sslcontext,
            server_side=isinstance(self, _ServerWriter),
            hostname=server_hostname,
            handshake_timeout=ssl_handshake_timeout,
            shutdown_timeout=ssl_shutdown_timeout,
        )
        assert tls is not None
        await cast(Transport, self.transport).start_tls(tls)


class _ServerWriter(StreamWriter):
    """Takes the place of the plain writer that a server's protocol makes."""

    def __init__(self, reader: asyncio.StreamReader, plain: asyncio.StreamWriter) -> None:
        transport = plain.transport
        super().__init__(transport, transport.get_protocol(), reader, asyncio.get_running_loop())
        self.__plain = plain

    def __del__(self) -> None:
        """What dropping a writer does depends on Python's version, so the plain one decides."""


async def open_connection(
    host: str | None = None,
    port: int | str | None = None,
    *,
    fabric: Fabric | None = None,
    ssl: SSLContext | bool | None = None,
    limit: int = _DEFAULT_LIMIT,
    server_hostname: str | None = None,
    ssl_handshake_timeout: float | None = None,
    ssl_shutdown_timeout: float | None = None,
    options: Options | None = None,
    local_addr: tuple[str, int] | None = None,
    **socket_settings: Any,
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect, as :func:`asyncio.open_connection` does. See :func:`create_connection`."""
    reader = StreamReader(plain(limit))
    transport, protocol = await create_connection(
        lambda: asyncio.StreamReaderProtocol(reader),
        host,
        port,
        fabric=fabric,
        ssl=ssl,
        server_hostname=server_hostname,
        ssl_handshake_timeout=ssl_handshake_timeout,
        ssl_shutdown_timeout=ssl_shutdown_timeout,
        options=options,
        local_addr=local_addr,
        **socket_settings,
    )
    return reader, StreamWriter(transport, protocol, reader, asyncio.get_running_loop())


async def start_server(
    client_connected_cb: Callable[
        [asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None] | None
    ],
    host: str | Iterable[str] | None = None,
    port: int | str | None = None,
    *,
    fabric: Fabric | None = None,
    ssl: SSLContext | None = None,
    limit: int = _DEFAULT_LIMIT,
    ssl_handshake_timeout: float | None = None,
    ssl_shutdown_timeout: float | None = None,
    start_serving: bool = True,
    options: Options | None = None,
    **socket_settings: Any,
) -> Server:
    """Serve, as :func:`asyncio.start_server` does. See :func:`create_server`."""
    if not callable(client_connected_cb):
        raise TypeError(f"client_connected_cb must be callable, not {client_connected_cb!r}")
    if limit <= 0:
        raise ValueError(f"limit must be positive, not {limit}")

    def connected(
        reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> Awaitable[None] | None:
        return client_connected_cb(reader, _ServerWriter(reader, writer))

    return await create_server(
        lambda: asyncio.StreamReaderProtocol(StreamReader(plain(limit)), connected),
        host,
        port,
        fabric=fabric,
        ssl=ssl,
        ssl_handshake_timeout=ssl_handshake_timeout,
        ssl_shutdown_timeout=ssl_shutdown_timeout,
        start_serving=start_serving,
        options=options,
        **socket_settings,
    )
