"""The connecting side."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from ssl import SSLContext
from typing import TypeVar, cast

from .. import Fabric, Options, RdmaStream
from .._background import stop
from ._fabric import StartedFabric, given_or_private
from ._sockets import hosts_in_family, os_errors, port_number
from ._tasks import spawn
from ._tls import Tls, tls_settings
from ._transport import Transport

_P = TypeVar("_P", bound=asyncio.BaseProtocol)


def _local_host(local_addr: tuple[str, int] | None) -> str | None:
    match local_addr:
        case None:
            return None
        case (host, port) if not port:
            return host
        case (host, port):
            raise ValueError(f"the local port cannot be chosen; pass local_addr=({host!r}, 0)")
    raise TypeError(f"local_addr must be (host, 0), not {local_addr!r}")


async def create_connection(
    protocol_factory: Callable[[], _P],
    host: str | None = None,
    port: int | str | None = None,
    *,
    fabric: Fabric | None = None,
    ssl: SSLContext | bool | None = None,
    server_hostname: str | None = None,
    ssl_handshake_timeout: float | None = None,
    ssl_shutdown_timeout: float | None = None,
    options: Options | None = None,
    local_addr: tuple[str, int] | None = None,
    family: int = 0,
    proto: int = 0,
    flags: int = 0,
    sock: socket.socket | None = None,
    happy_eyeballs_delay: float | None = None,
    interleave: int | None = None,
    all_errors: bool = False,
) -> tuple[asyncio.Transport, _P]:
    """Connect a protocol, as :meth:`asyncio.loop.create_connection` does.

    :param fabric: where the stream is made. By default it has one of its own, which ends with it.
    :param local_addr: the local host to leave from, and port 0
    """
    if sock is not None:
        raise TypeError("a connected socket cannot be moved to RDMA; pass host and port, not sock")
    if host is None and port is None:
        raise ValueError("host and port were not specified")
    if host is None and ssl and server_hostname is None:
        raise ValueError("You must set server_hostname when using ssl without a host")
    local_host = _local_host(local_addr)
    tls = tls_settings(
        ssl,
        server_side=False,
        hostname=str(host) if ssl and server_hostname is None else server_hostname,
        handshake_timeout=ssl_handshake_timeout,
        shutdown_timeout=ssl_shutdown_timeout,
    )
    hosts = await hosts_in_family(host, family, flags)
    used, private = await given_or_private(fabric)
    try:
        failures: list[OSError] = []
        for each in hosts:
            try:
                with os_errors():
                    stream = await used.connect(
                        "localhost" if each is None else each,
                        port_number(port),
                        options,
                        local_host=local_host,
                    )
                break
            except OSError as error:
                if each is hosts[-1] and not all_errors:
                    raise
                failures.append(error)
        else:
            raise ExceptionGroup("create_connection failed", failures)
    except BaseException:
        if private is not None:
            await private._abort()
        raise
    return await attach(stream, protocol_factory, tls, fabric, options, private)


async def attach(
    stream: RdmaStream,
    protocol_factory: Callable[[], _P],
    tls: Tls | None,
    fabric: Fabric | None,
    options: Options | None = None,
    private: StartedFabric | None = None,
) -> tuple[asyncio.Transport, _P]:
    """Give a connected stream its transport, which closes it, and then ``private``."""
    try:
        with os_errors():
            transport = Transport(stream, options)
        await transport.prepare(protocol_factory, tls)
    except BaseException:
        if private is not None:
            await private._abort()
        raise
    protocol = cast(_P, transport.get_protocol())

    task = spawn(transport.run(fabric, None if private is None else private.aclose), "transport")
    try:
        # The task's first step calls connection_made.
        await asyncio.sleep(0)
    except BaseException:
        await stop(task, lambda: transport._fail(None))
        raise
    return transport, protocol
