"""The facade: the scope that everything is made in."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from anyio import ConnectionFailed
from anyio.abc import ByteStreamConnectable
from anyio.lowlevel import checkpoint

from ._core.connections.connection import new_connection
from ._core.connections.queue_pair import ManagedQueuePair
from ._core.connections.settings import check_settings
from ._core.memory.domain import Domain, home_of
from ._core.running.runtime import Runtime, Stage, open_runtime
from ._core.setup.accepting import Acceptor
from ._core.setup.addressing import (
    check_address,
    find_device,
    places_to_listen,
    provider_setting,
)
from ._core.setup.connecting import OutgoingConnection, Way, check_local_host, find_route, ways_to
from ._core.setup.out_of_band import PreparedConnection, prepare
from ._model.errors import ConnectionRejectedError
from ._model.options import Options
from ._stream.accept_queue import AcceptQueue, RememberingAcceptQueue
from ._stream.handshake import connect_stream
from ._stream.listener import RdmaListener
from ._stream.stream import RdmaStream, closing, closing_all
from ._util.fields import seconds
from ._util.interfaces import Host
from ._util.scopes import scope

_T = TypeVar("_T")

#: Long enough for a peer in Python to wake up and answer.
_DEFAULT_SPIN = 500e-6


class Fabric:
    """Owns the tasks, devices and resources of RDMA. :func:`open_fabric` makes it.

    What it hands out can be used from any task, can be closed early, and is closed with it.

    A subclass passes an open fabric to ``super().__init__``, and is then that fabric under another
    name: it makes things in the same scope, and ends with it.
    """

    def __init__(self, source: Fabric | Runtime, /) -> None:
        if not isinstance(source, Fabric | Runtime):
            raise TypeError(
                f"a Fabric is made by `async with anyrdma.open_fabric()`, not from {source!r}"
            )
        self._runtime: Runtime = source._runtime if isinstance(source, Fabric) else source

    async def listen(
        self,
        host: Host | None,
        port: int,
        options: Options | None = None,
        domain: Domain | None = None,
    ) -> RdmaListener:
        """Listen for streams. A ``host`` of ``None`` means every address, and port 0 any port.

        :param options: the settings of the listener and of its streams
        :param domain: a domain for the streams to share. By default each has its own.
        :raises ValueError: if ``options`` ask more than the device allows. Where peers can come
            through several devices, each that meets such a device is turned away and logged.
        """
        options = check_settings(self._runtime, options, domain)
        self._runtime.warn_of_leaks()
        places = await places_to_listen(self._runtime, host, port, domain)
        return RdmaListener(self._runtime, AcceptQueue(self._runtime, places, options, domain))

    async def connect(
        self,
        host: Host,
        port: int,
        options: Options | None = None,
        domain: Domain | None = None,
        *,
        local_host: Host | None = None,
    ) -> RdmaStream:
        """Connect a stream, trying each address of ``host`` in turn.

        :param local_host: the local address to leave from, which also picks the device and, with
            ``"auto"``, the provider. By default the domain's device picks it, or else routing does.
        :raises ConnectionRefusedError: if nothing listens there
        """
        settings = check_settings(self._runtime, options, domain)
        self._runtime.warn_of_leaks()
        driver = await _first_that_works(
            await ways_to(host, port, local_host),
            lambda way: connect_stream(self._runtime, way, settings, domain),
        )
        return RdmaStream(driver)

    def connectable(
        self,
        host: Host,
        port: int,
        options: Options | None = None,
        domain: Domain | None = None,
        *,
        local_host: Host | None = None,
    ) -> ByteStreamConnectable:
        """Return an object whose ``connect()`` makes a new stream, for pools and channels.

        The arguments are those of :meth:`connect`. What that raises as an :exc:`OSError` comes
        out as the cause of an :exc:`~anyio.ConnectionFailed`.
        """
        check_settings(self._runtime, options, domain)
        check_address(host, port)
        check_local_host(local_host)
        return _Connectable(
            lambda: self.connect(host, port, options, domain, local_host=local_host)
        )

    async def prepare_connect(
        self,
        host: Host,
        port: int,
        options: Options | None = None,
        domain: Domain | None = None,
        *,
        local_host: Host | None = None,
    ) -> OutgoingConnection:
        """Prepare a connection to the first address of ``host`` that has a route, IPv4 first.

        The arguments are those of :meth:`connect`.
        """
        runtime = self._runtime
        settings = check_settings(runtime, options, domain)
        runtime.warn_of_leaks()

        async def prepare(way: Way) -> OutgoingConnection:
            reactor = await way.reactor(runtime, domain)
            link = await find_route(runtime, reactor, way, settings, domain)
            qp = ManagedQueuePair(runtime, reactor, link, settings, domain)
            return OutgoingConnection(new_connection(qp))

        return await _first_that_works(await ways_to(host, port, local_host), prepare)

    async def create_acceptor(
        self,
        host: Host | None,
        port: int,
        options: Options | None = None,
        domain: Domain | None = None,
    ) -> Acceptor:
        """Listen for connections. ``host`` and ``port`` are as for :meth:`listen`."""
        options = check_settings(self._runtime, options, domain)
        self._runtime.warn_of_leaks()
        places = await places_to_listen(self._runtime, host, port, domain)
        return Acceptor(self._runtime, places, options, domain)

    async def prepare_handshake(
        self,
        device: str | None = None,
        address: Host | None = None,
        device_port: int | None = None,
        gid_index: int | None = None,
        psn: int | None = None,
        options: Options | None = None,
        domain: Domain | None = None,
    ) -> PreparedConnection:
        """Prepare a connection that is made by swapping endpoints, without RDMA CM.

        :param device: the device's name. By default, the domain's, the address's or the first.
        :param address: a local address, or the peer's, which picks the device and the GID.
            On ``soft`` the default is loopback, so two hosts need it.
        :param device_port: by default the first that is active
        :param gid_index: by default, on RoCE, a routable RoCE v2 GID
        :param psn: the first packet sequence number. By default it is random.
        :raises UnsupportedError: on an iWARP device, which connects only through RDMA CM
        """
        options = check_settings(self._runtime, options, domain)
        self._runtime.warn_of_leaks()
        return await prepare(
            self._runtime, device, address, device_port, gid_index, psn, options, domain
        )

    async def open_domain(self, device: str | None = None, address: Host | None = None) -> Domain:
        """Open a protection domain that connections can share.

        :param device: the name of its device. By default, the first that is usable.
        :param address: instead, an address that is on the device, or is routed through it
        """
        await checkpoint()
        return Domain(self._runtime, *await find_device(self._runtime, device, address))

    @contextmanager
    def closing_first(
        self, aclose: Callable[[], Awaitable[None]], abort: Callable[[], None]
    ) -> Iterator[None]:
        """If the fabric ends during this block, await ``aclose()`` before closing its streams.

        That is for a layer that buffers what it writes to a stream, whose peer would otherwise see
        a clean end without those bytes.

        :param abort: called instead if the fabric is aborted, and also if ``aclose`` fails
        """
        resource = _Buffer(aclose)
        self._runtime.own(resource, Stage.BUFFERS, abort)
        try:
            yield
        finally:
            self._runtime.disown(resource)

    def __repr__(self) -> str:
        return f"<Fabric ({'closed' if self._runtime.closed else self._runtime.provider})>"


class _Buffer:
    def __init__(self, aclose: Callable[[], Awaitable[None]]) -> None:
        self.aclose = aclose


class _Connectable(ByteStreamConnectable):
    def __init__(self, connect: Callable[[], Awaitable[RdmaStream]]) -> None:
        self._connect = connect

    async def connect(self) -> RdmaStream:
        try:
            return await self._connect()
        except OSError as error:
            raise ConnectionFailed(str(error)) from error


async def _first_that_works(ways: list[Way], attempt: Callable[[Way], Awaitable[_T]]) -> _T:
    failures: list[OSError] = []
    for way in ways:
        try:
            return await attempt(way)
        except ConnectionRejectedError:
            raise
        except OSError as error:
            failures.append(error)
    for other in failures[1:]:
        failures[0].add_note(f"Also: {other}")
    raise failures[0]


@scope("anyrdma", "on asyncio `await anyrdma.asyncio.start_fabric()`")
async def open_fabric(
    provider: str | None = None, spin: float | None = None
) -> AsyncIterator[Fabric]:
    """Open a fabric, for the length of an ``async with`` block.

    If the block ends normally, what is still open is closed gracefully; otherwise it is aborted.
    An exception from the block comes out as itself. Closing raises as a stream's does.

    :param provider: ``"verbs"``, ``"soft"`` or ``"auto"``. The default is the environment variable
        ``ANYRDMA_PROVIDER``, or else ``"auto"``.
    :param spin: the longest that a task polls before it sleeps, in seconds. 0 turns polling off.
    """
    spin = _DEFAULT_SPIN if spin is None else seconds("spin", spin)
    if not 0 <= spin < math.inf:
        raise ValueError(f"spin must be zero or a finite, positive number of seconds, not {spin}")
    async with open_runtime(provider_setting(provider), spin) as runtime:
        yield Fabric(runtime)


@scope("anyrdma", "`await fabric.listen(...)` in an open fabric")
async def listen(
    host: Host | None,
    port: int,
    *,
    provider: str | None = None,
    spin: float | None = None,
    options: Options | None = None,
    domain: Domain | None = None,
) -> AsyncIterator[RdmaListener]:
    """Listen for streams, which end with the block. See :meth:`Fabric.listen`.

    :param domain: a domain for the streams to share. They are then made in its fabric, which stays
        open. By default they have a fabric of their own.
    """
    if domain is None:
        async with open_fabric(provider, spin) as fabric:
            yield await fabric.listen(host, port, options)
        return
    runtime = _home_of(domain, provider, spin)
    options = check_settings(runtime, options, domain)
    runtime.warn_of_leaks()
    places = await places_to_listen(runtime, host, port, domain)
    queue = RememberingAcceptQueue(runtime, places, options, domain)
    async with closing_all(queue.taken), RdmaListener(runtime, queue) as listener:
        yield listener


@scope("anyrdma", "`await fabric.connect(...)` in an open fabric")
async def connect(
    host: Host,
    port: int,
    *,
    provider: str | None = None,
    spin: float | None = None,
    options: Options | None = None,
    domain: Domain | None = None,
    local_host: Host | None = None,
) -> AsyncIterator[RdmaStream]:
    """Connect a stream, which ends with the block. See :meth:`Fabric.connect`.

    :param domain: a domain for the stream. It is then made in that domain's fabric, which stays
        open. By default it has a fabric of its own.
    """
    if domain is None:
        async with open_fabric(provider, spin) as fabric:
            yield await fabric.connect(host, port, options, local_host=local_host)
        return
    home = Fabric(_home_of(domain, provider, spin))
    stream = await home.connect(host, port, options, domain, local_host=local_host)
    async with closing(stream):
        yield stream


def _home_of(domain: Domain, provider: str | None, spin: float | None) -> Runtime:
    """Return the runtime of ``domain``, unless the other arguments ask for a different one."""
    if not isinstance(domain, Domain):
        raise TypeError(f"domain must come from fabric.open_domain(), not be {domain!r}")
    runtime, reactor = home_of(domain)
    own = reactor.kind.name
    if provider is not None and provider_setting(provider) not in ("auto", own):
        raise ValueError(f"provider is {provider!r}, but the domain is of the {own} provider")
    if spin is not None:
        raise ValueError("spin cannot go with domain; pass it to the domain's open_fabric()")
    return runtime
