"""The agent: a listener, its peers, and the memory that they share."""

from __future__ import annotations

import errno
import logging
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self, final

import anyio
from anyio.abc import SocketAttribute, TaskGroup
from anyio.lowlevel import checkpoint

from .. import (
    Fabric,
    Options,
    RdmaError,
    RdmaListener,
    RdmaStream,
    choose_provider,
    open_fabric,
)
from .._util.describing import describe
from .._util.interfaces import Host
from .._util.loop_thread import Owner
from .._util.patience import wait_for_peer
from .._util.peer_log import intending_tcp
from .._util.scopes import background_tasks, close_all, open_task_group, scope
from .._util.signals import Signal
from ._loans.pins import Pinned, Pins
from ._loans.session import Session
from ._peer import Peer
from ._protocol.wire import ProtocolError
from ._rails.devices import Devices
from ._rails.greeting import greet
from ._rails.nics import SOFT, Nic, RailNames, find_nics, nic_at, nic_of, rail_names

logger = logging.getLogger("anyrdma")


@final
class Agent:
    """One process's end of any number of transfers. :func:`open_agent` makes it.

    ``async for`` yields the peers that connect.
    """

    def __init__(
        self,
        fabric: Fabric,
        listener: RdmaListener,
        nics: Sequence[Nic],
        own_nic: Nic | None,
        options: Options,
        tasks: TaskGroup,
    ) -> None:
        self._fabric = fabric
        self._listener = listener
        self._port = listener.extra(SocketAttribute.local_port)
        #: If there are none, each peer's rail is the NIC of its stream.
        self._nics = nics
        self._own_nic = own_nic
        self._options = options
        self._tasks = tasks
        self._owner = Owner()
        self._devices = Devices(fabric)
        self._pins = Pins()
        self._peers: set[Peer] = set()
        #: Peers that have greeted. Nothing more is read from them until they are accepted.
        self._arrived: deque[Peer] = deque()
        self._arrivals = Signal()
        self._backlog = anyio.Semaphore(options.backlog)
        self._listener_error: Exception | None = None
        self._is_closed = False

    @property
    def port(self) -> int:
        """The port that peers connect to."""
        return self._port

    async def connect(self, host: Host, port: int) -> Peer:
        """Connect to another agent.

        :raises ConnectionRefusedError: if no agent listens there
        :raises UnsupportedError: if the two have no rails on the same kind of network
        """
        self._check_open()
        with intending_tcp(bool(self._nics)):
            stream = await self._fabric.connect(host, port, self._options)
        try:
            peer = await self._greet(stream, self._options.connect_timeout, dials=True)
        except (ProtocolError, anyio.BrokenResourceError) as error:
            message = f"connect to {host} port {port}: {error}"
            raise ConnectionRefusedError(errno.ECONNREFUSED, message) from error
        self._check_open()
        return self._start(peer)

    async def accept(self) -> Peer:
        """Return the next peer that has connected. Cancelling loses none."""
        self._check_open()
        await checkpoint()
        while not self._is_ready:
            await self._arrivals.wait()
        return self._take()

    @property
    def _is_ready(self) -> bool:
        return bool(self._arrived or self._listener_error) or self._is_closed

    def _take(self) -> Peer:
        self._check_open()
        if not self._arrived:
            cause = self._listener_error
            raise anyio.BrokenResourceError(f"the agent can no longer listen: {cause}") from cause
        self._backlog.release()
        return self._start(self._arrived.popleft())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Peer:
        try:
            return await self.accept()
        except anyio.ClosedResourceError:
            raise StopAsyncIteration from None

    async def register(self, arrays: Any) -> Pinned:
        """Pin ``arrays``, so that no transfer to or from any part of them has to.

        Every peer can then read all of them. Of ``Pages``, the whole buffers are pinned.
        """
        try:
            self._check_open()
            described = describe(arrays)
        finally:
            del arrays
        with described:
            await checkpoint()
            nics = self._nics
            # With a wildcard for a host, the devices in use are a better guess than the first.
            if not nics and self._own_nic and (self._own_nic.address or not self._devices.opened):
                nics = [self._own_nic]
            for nic in nics:
                await self._devices.open(nic)
            pinned = await self._pins.add(described.buffers, list(self._devices.opened.values()))
        if self._is_closed:
            # The agent may have let go of its other pins already.
            await pinned.aclose()
        self._check_open()
        return pinned

    def _check_open(self) -> None:
        if self._is_closed:
            raise anyio.ClosedResourceError("the agent is closed")
        self._owner.check_caller()

    async def _greet(self, stream: RdmaStream, timeout: float, *, dials: bool) -> Peer:  # noqa: ASYNC109
        routes = failure = None
        ended = anyio.Event()

        async def exchange_greetings() -> None:
            nonlocal routes, failure
            try:
                nics = self._nics or [await nic_of(stream)]
                routes = await greet(stream, nics, self._options, dials=dials)
            except Exception as error:
                failure = error
            ended.set()

        try:
            async with open_task_group() as tasks:
                tasks.start_soon(exchange_greetings)
                await wait_for_peer(None, timeout, ended.is_set, ended.wait)
                tasks.cancel_scope.cancel()
            if routes is None:
                if isinstance(failure, RdmaError):
                    # Our greeting has to arrive, so that the peer can explain the failure too.
                    await stream.aclose()
                raise failure or TimeoutError(
                    errno.ETIMEDOUT, f"the peer did not greet as an agent within {timeout:g} s"
                )
        except BaseException:
            await anyio.aclose_forcefully(stream)
            raise
        host = stream.extra(SocketAttribute.remote_address)[0]
        port = stream.extra(SocketAttribute.remote_port)
        session = Session(stream, routes, self._devices, self._pins, f"{host} port {port}")
        return Peer(session, self._options.close_timeout)

    def _start(self, peer: Peer) -> Peer:
        async def run() -> None:
            try:
                await peer._run()
            finally:
                self._peers.discard(peer)

        self._peers.add(peer)
        self._tasks.start_soon(run)
        return peer

    async def _listen(self) -> None:
        async def admit(stream: RdmaStream) -> None:
            try:
                peer = await self._greet(stream, self._options.handshake_timeout, dials=False)
            except Exception as error:
                logger.info("turned away %r: %s", stream, error)
                self._backlog.release()
            else:
                self._arrived.append(peer)
                self._arrivals.notify()

        async with open_task_group() as greeters:
            try:
                while True:
                    await self._backlog.acquire()
                    greeters.start_soon(admit, await self._listener.accept())
            except Exception as error:
                # The peers that have connected need no listener.
                self._listener_error = error
                self._arrivals.notify()

    def _close(self) -> None:
        self._is_closed = True
        self._arrivals.notify()
        for peer in self._peers:
            peer._close()

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else f"{len(self._peers)} peers"
        return f"<Agent on port {self._port}, {state}>"


@scope("anyrdma.transfer", "`open_blocking_agent(...)`")
async def open_agent(
    host: Host | None,
    port: int = 0,
    *,
    rails: RailNames = None,
    provider: str | None = None,
    options: Options | None = None,
    spin: float | None = None,
) -> AsyncIterator[Agent]:
    """Open an agent that listens on ``host``, for the length of an ``async with`` block.

    Its peers and its pinned memory end with it. An exception from the block comes out as itself.

    :param rails: the NICs that carry arrays: ``"all"``, or local addresses or names of devices.
        The default is ``ANYRDMA_RAILS``, or else for each peer the NIC that reaches it.
    :param provider: as for :func:`anyrdma.open_fabric`, and so is ``spin``
    """
    options = Options() if options is None else options
    nics = await find_nics(*rail_names(rails), provider)
    if nics and (await choose_provider(None, provider)).provider != SOFT:
        # The rails have been checked, and headers may go over a network that has no device.
        provider = "auto"
    async with open_fabric(provider, spin) as fabric:
        with intending_tcp(bool(nics)):
            listener = await fabric.listen(host, port, options)
        own_nic = None if nics else await nic_at(host or None, provider)
        async with background_tasks() as tasks:
            agent = Agent(fabric, listener, nics, own_nic, options, tasks)
            tasks.start_soon(agent._listen)
            try:
                yield agent
                agent._close()
                await close_all(agent._peers)
            finally:
                # This comes first, so that peers which are still open are aborted and not closed.
                tasks.cancel_scope.cancel()
                agent._close()
                agent._pins.clear()
