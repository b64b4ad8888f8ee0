"""Listening, connecting and addresses, as Dask asks for them."""

from __future__ import annotations

import asyncio
import logging
import math
import socket
from collections.abc import Callable, Mapping
from inspect import isawaitable
from typing import Any, final

import anyio
import dask.config
import psutil
from anyio.abc import SocketAttribute
from distributed.comm import registry
from distributed.comm.addressing import get_address_host, parse_host_port, unparse_host_port
from distributed.comm.core import BaseListener, CommClosedError, Connector
from distributed.comm.utils import ensure_concrete_host
from distributed.utils import ensure_ip, get_ip
from distributed.worker import Worker

from .. import RdmaAttribute, RdmaListener, choose_provider
from .._background import spawn
from ._comm import PREFIX, RdmaComm, uri
from ._shared_fabric import SharedFabric, refusal_time, shared_fabric, stream_options

logger = logging.getLogger("anyrdma.dask")


@final
class Backend(registry.Backend):
    """What the ``distributed.comm.backends`` entry point ``rdma`` names.

    Dask calls its methods. In each, ``loc`` is an address without the ``rdma://``.
    """

    def get_connector(self) -> Connector:
        """Return what opens comms to ``rdma://`` addresses."""
        return _Connector()

    def get_listener(
        self, loc: str, handle_comm: Callable[..., Any], deserialize: bool, **connection_args: Any
    ) -> BaseListener:
        """Return a listener, not yet started, that passes each new comm to ``handle_comm``."""
        return _Listener(loc, handle_comm, deserialize, **connection_args)

    def get_address_host(self, loc: str) -> str:
        """Return the host in ``loc``."""
        return parse_host_port(loc)[0]

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        """Return the host and the port in ``loc``."""
        return parse_host_port(loc)

    def resolve_address(self, loc: str) -> str:
        """Return ``loc`` with an IP address in place of a host name."""
        host, port = parse_host_port(loc)
        return unparse_host_port(ensure_ip(host), port)

    def get_local_address_for(self, loc: str) -> str:
        """Return the local IP address that the route to ``loc`` starts from."""
        return unparse_host_port(get_ip(ensure_ip(parse_host_port(loc)[0])))


def _refuse_encryption(address: str, connection_args: Mapping[str, Any]) -> None:
    configured = dask.config.get("distributed.comm.require-encryption")
    if connection_args.get("require_encryption", configured):
        raise RuntimeError(
            f"encryption required by Dask configuration, and {PREFIX}{address} would not have "
            f"it; use tls://"
        )


class _Connector(Connector):
    """Dask limits the time that ``connect`` takes, but not that of its own handshake afterwards.

    The peer's kernel refuses us if nothing listens, however busy its program is. So a peer that has
    not refused in good time gets a comm that is still connecting, and the handshake waits for it.
    """

    def __init__(self) -> None:
        #: How long Dask let the last attempt take, if it cut that short. It does not tell us the
        #: timeout that its caller gave, which may be less than the configured one.
        self._allowed = math.inf

    async def connect(
        self, address: str, deserialize: bool = True, **connection_args: Any
    ) -> RdmaComm:
        _refuse_encryption(address, connection_args)
        host, port = parse_host_port(address)
        with shared_fabric() as shared:
            comm = RdmaComm(shared, PREFIX + address, deserialize)
            seconds, self._allowed = min(refusal_time(), self._allowed), math.inf
            start = anyio.current_time()
            try:
                await comm.dial(host, port, seconds)
            except asyncio.CancelledError:
                self._allowed = anyio.current_time() - start
                raise
            return comm


class _Listener(BaseListener):
    prefix = PREFIX  # Workers read this.

    def __init__(
        self,
        address: str,
        handler: Callable[[RdmaComm], object],
        deserialize: bool,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        _refuse_encryption(address, connection_args)
        self._host, self._port = parse_host_port(address, default_port)
        self._handler = handler
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._default_host = default_host or _host_towards_scheduler(handler)
        self._stop: Callable[[], None] | None = None

    async def start(self) -> None:
        with shared_fabric() as shared:
            fabric = await shared.fabric()
            if shared.stopping:  # One of them may have this port.
                await asyncio.wait(shared.stopping)
            listener = await fabric.listen(self._host or None, self._port, stream_options())
            scope = anyio.CancelScope()
            task = shared.spawn(self._accept(shared, listener, scope), "listener")

        def stop() -> None:
            if not task.done():
                scope.cancel()
                shared.stopping.add(task)
                task.add_done_callback(shared.stopping.discard)

        self._stop = stop
        self._host = listener.extra(SocketAttribute.local_address)[0]
        self._port = listener.extra(SocketAttribute.local_port)
        wildcard = self._host in ("0.0.0.0", "::")
        if (
            wildcard
            and not self._default_host
            and listener.extra(RdmaAttribute.provider) == "verbs"
        ):
            self._default_host = await _host_on_a_device(ensure_concrete_host(self._host))

    async def _accept(
        self, shared: SharedFabric, listener: RdmaListener, scope: anyio.CancelScope
    ) -> None:
        async with listener:
            with scope:
                async for stream in listener:
                    peer = uri(stream.extra(SocketAttribute.remote_address))
                    comm = RdmaComm(shared, peer, self._deserialize)
                    comm.attach(stream)
                    spawn(self._serve(comm, scope), "comm handler")
                    del stream, comm  # Its buffers are freed only with the last reference.

    async def _serve(self, comm: RdmaComm, accepting: anyio.CancelScope) -> None:
        if accepting.cancel_called:  # It is too late for abort_handshaking_comms() to find it.
            comm.abort()
            return
        comm.allow_offload = self._allow_offload
        try:
            await self.on_connection(comm)
        except CommClosedError as error:
            logger.info("a comm closed before its handshake was complete: %s", error)
            return
        if isawaitable(outcome := self._handler(comm)):
            await outcome

    def stop(self) -> None:
        if self._stop is not None:
            self._stop()

    def get_host_port(self) -> tuple[str, int]:
        if self._stop is None:
            raise ValueError("the listener has not been started")
        return self._host, self._port

    @property
    def listen_address(self) -> str:
        return uri(self.get_host_port())

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        return uri((ensure_concrete_host(host, self._default_host), port))


def _host_towards_scheduler(handler: object) -> str | None:
    """A worker passes this as ``default_host`` to tcp:// and tls://, but to no other scheme."""
    worker = getattr(handler, "__self__", None)
    if not isinstance(worker, Worker):
        return None
    host: str = get_ip(get_address_host(worker.scheduler.address))
    return host


async def _host_on_a_device(usual: str) -> str:
    """Dask would advertise the default route's address, which often has no RDMA."""
    family = socket.AF_INET6 if ":" in usual else socket.AF_INET
    local = [entry for entries in psutil.net_if_addrs().values() for entry in entries]
    for host in usual, *(entry.address for entry in local if entry.family == family):
        if (await choose_provider(host)).device is not None:
            return host
    return usual
