"""The active side of RDMA CM."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, final

import anyio
from anyio.abc import AsyncResource
from anyio.lowlevel import checkpoint

from ..._model.addresses import Address
from ..._model.errors import RdmaError
from ..._model.options import Options
from ..._model.provider import Link, LinkChange, LinkEvent
from ..._util.buffers import flat_view
from ..._util.interfaces import Host
from ..._util.interrupts import defers_ctrl_c
from ..._util.patience import Countdown
from ..._util.signals import Signal
from ..connections.connection import Connection
from ..connections.queue_pair import ManagedQueuePair
from ..connections.settings import traffic_of
from ..connections.states import State
from ..memory.domain import Domain
from ..running.reactor import Reactor
from ..running.runtime import Runtime, Stage
from .addressing import ask, check_address, reactor_for, resolve

if TYPE_CHECKING:
    from ..._util.buffers import Buffer


def private_bytes(call: str, data: Buffer, most: int) -> bytes:
    try:
        with flat_view(data) as view:
            if len(view) > most:
                raise ValueError(
                    f"{call}: the private data has {len(view)} bytes, and at most {most} fit; "
                    f"send the rest once connected"
                )
            return view.tobytes()
    finally:
        del data


def _timed_out(options: Options) -> TimeoutError:
    return TimeoutError(
        errno.ETIMEDOUT, f"no answer in {options.connect_timeout:g} s (Options.connect_timeout)"
    )


class _Waker:
    def __init__(self, signal: Signal) -> None:
        self._signal = signal

    def end(self, cause: BaseException) -> None:
        self._signal.notify()


@contextmanager
def woken_by_closing(domain: Domain | None, signal: Signal) -> Iterator[None]:
    """Notify ``signal`` if ``domain`` closes, for a task that has no queue pair in it yet."""
    if domain is None:
        yield
        return
    domain._check_open()
    domain._users.add(waker := _Waker(signal))
    try:
        yield
    finally:
        domain._users.discard(waker)
    domain._check_open()


class _Resolution:
    """A link on its way to a route. It is in the runtime's table so that closing wakes its task."""

    def __init__(self) -> None:
        self.event: LinkEvent | None = None
        self.signal = Signal()

    def on_event(self, event: LinkEvent) -> None:
        self.event = event
        self.signal.notify()

    async def aclose(self) -> None:
        self.signal.notify()


class Way(NamedTuple):
    """A peer's address, and the local one to leave from, unless routing is to choose."""

    address: Address
    source: str | None

    async def reactor(self, runtime: Runtime, domain: Domain | None) -> Reactor:
        deciding = self.address if self.source is None else Address(self.source, 0)
        return await reactor_for(runtime, deciding, domain)


def check_local_host(local_host: Host | None) -> str | None:
    """Return the host's name. As for ``anyio.connect_tcp``, an empty one asks for nothing."""
    if local_host is None or local_host == "":
        return None
    try:
        return check_address(local_host, 0)[0]
    except (TypeError, ValueError) as error:
        message = f"local_host must be a name or an IP address, without a port, not {local_host!r}"
        raise type(error)(message) from None


async def ways_to(host: Host, port: int, local_host: Host | None) -> list[Way]:
    """Pair each address of ``host`` with the first of ``local_host`` that is of its family."""
    local_host = check_local_host(local_host)
    addresses = await resolve(host, port)
    if local_host is None:
        return [Way(address, None) for address in addresses]
    sources = {
        source.family: None if source.is_wildcard else source.host
        for source in reversed(await resolve(local_host, 0))
    }
    ways = [Way(each, sources[each.family]) for each in addresses if each.family in sources]
    if not ways:
        raise ValueError(
            f"local_host {local_host} cannot reach {host}; both must be IPv4, or both IPv6"
        )
    return ways


@defers_ctrl_c
async def find_route(
    runtime: Runtime, reactor: Reactor, way: Way, options: Options, domain: Domain | None
) -> Link:
    """Return a link that is ready for its queue pair."""
    address, source = way
    if not address.port:
        raise ValueError("cannot connect to port 0; ask the listener for its local_port")
    if source is None and domain is not None:
        kind = reactor.kind
        source = await ask(kind, partial(kind.source_on, domain._device.name, address))
    resolution = _Resolution()
    with reactor.naming_errors(f"connect to {address}"):
        runtime.check_open()
        link = reactor.provider.resolve(address, source, traffic_of(options))
        reactor.routes[link] = resolution.on_event
        runtime.own(resolution, Stage.LISTENERS, resolution.signal.notify)
        countdown = Countdown(
            runtime.timers, reactor, options.connect_timeout, resolution.signal.notify
        )
        try:
            with woken_by_closing(domain, resolution.signal):
                await reactor.pump.wait(resolution.signal)
            runtime.check_open()
            if resolution.event is None:
                raise _timed_out(options)
            if resolution.event.change is not LinkChange.RESOLVED:
                raise resolution.event.error or RdmaError("no route was found")
        except BaseException:
            reactor.release(link)
            raise
        finally:
            countdown.cancel()
            runtime.disown(resolution)
    return link


async def connect(qp: ManagedQueuePair, private_data: bytes, spent: float = 0.0) -> None:
    """Connect, and wait until established. On failure the caller closes the queue pair.

    :param spent: the part of ``connect_timeout`` that earlier attempts have used
    """

    def give_up() -> None:
        if qp.state.connecting:
            qp.end(_timed_out(qp.options))

    with qp.reactor.naming_errors(f"connect to {qp.remote_address}"):
        countdown = Countdown(
            qp.runtime.timers, qp.reactor, qp.options.connect_timeout - spent, give_up
        )
        try:
            if not qp.state.ended and qp.link.connect_blocks:
                await _connect_in_thread(qp, private_data)
            elif not qp.state.ended:
                qp.link.connect(private_data)
            await qp.wait_established()
        finally:
            countdown.cancel()


async def _connect_in_thread(qp: ManagedQueuePair, private_data: bytes) -> None:
    """Return once the call has, or the queue pair has ended."""

    def on_state(state: State) -> None:
        if state.ended:
            scope.cancel()

    with anyio.CancelScope() as scope:
        qp.observe(on_state)
        try:
            # The link cleans up after a thread that is abandoned.
            await anyio.to_thread.run_sync(qp.link.connect, private_data, abandon_on_cancel=True)
        finally:
            qp.stop_observing(on_state)


@final
class OutgoingConnection(AsyncResource):
    """A connection that has its route, and is yet to be made.

    :meth:`Fabric.prepare_connect` makes it. Closing it closes the connection.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._used = False

    @property
    def connection(self) -> Connection:
        """The connection, on which to register memory and post receives first."""
        return self._connection

    async def connect(self, private_data: Buffer = b"") -> Connection:
        """Connect. If that fails or is cancelled, the connection is closed.

        :raises ConnectionRefusedError: if nothing listens there
        :raises ConnectionRejectedError: if the peer turned the connection down
        """
        qp = self._connection._qp
        try:
            data = private_bytes("connect", private_data, qp.device.limits.connect_private_data)
        finally:
            del private_data  # See borrowing.py.
        qp.runtime.check_caller()
        if qp.state.closed:
            raise qp.unusable()
        if self._used:
            raise RuntimeError("connect() has been called already")
        self._used = True
        try:
            await checkpoint()
            await connect(qp, data)
        except BaseException:
            self._connection._abort()
            raise
        return self._connection

    async def aclose(self) -> None:
        """Close the connection, whether it has been made or not."""
        await self._connection.aclose()

    def __repr__(self) -> str:
        return f"<OutgoingConnection {self._connection._qp.describe()}>"
