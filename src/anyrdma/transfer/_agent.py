"""The agent: a listener, its peers, and the memory that they share."""

from __future__ import annotations

import errno
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, final

import anyio
from anyio.abc import SocketAttribute, TaskGroup, TaskStatus
from anyio.lowlevel import checkpoint

from .. import (
    Fabric,
    Options,
    RdmaListener,
    RdmaStream,
    UnsupportedError,
    choose_provider,
    open_fabric,
)
from .._util.describing import describe
from .._util.event_loop import Owner
from .._util.interfaces import Host
from .._util.patience import wait_for_peer
from .._util.peer_log import PeerLog, intending_tcp
from .._util.scopes import background_tasks, close_all, open_task_group, scope
from .._util.secret import Secret, SecretArgument, find_secret
from .._util.signals import Signal
from .._util.timers import Timers
from ._loans.pins import Pinned, Pins
from ._loans.session import Session
from ._offer import header_bytes
from ._peer import Peer, PeerStatistics
from ._protocol.wire import ProtocolError, VersionError
from ._publishing import Publication, Publications, encode_name
from ._rails.choosing import NicChoice, choose_nics
from ._rails.devices import Devices
from ._rails.greeting import greet
from ._rails.nics import SOFT, RailNames
from ._rails.sharing import Rings, may_share
from ._serving import Handler, serve

#: The most streams that may be greeting at once, unless the backlog is longer.
_MOST_GREETING = 128
#: In seconds. When that many are, and none gets through for this long, the oldest has to go.
_GRACE = 0.25
#: How often to connect to an agent that drops the stream during the greeting.
_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class AgentStatistics:
    """What :meth:`Agent.statistics` returns."""

    #: The bytes of arrays that peers have read, and that it has read; former peers included.
    bytes_sent: int
    bytes_read: int
    #: The bytes that :meth:`Agent.register` has pinned.
    bytes_registered: int
    #: The names that are published.
    publications: tuple[str, ...]
    peers: tuple[PeerStatistics, ...]


@final
class Agent:
    """One process's end of any number of transfers. :func:`open_agent` makes it.

    ``async for`` yields the peers that connect.
    """

    def __init__(
        self,
        fabric: Fabric,
        listener: RdmaListener | None,
        nics: NicChoice,
        options: Options,
        secret: Secret,
        tasks: TaskGroup,
    ) -> None:
        self._fabric = fabric
        self._port = 0 if listener is None else listener.extra(SocketAttribute.local_port)
        self._nics = nics
        self._options = options
        self._secret = secret
        self._tasks = tasks
        self._owner = Owner()
        self._devices = Devices(fabric)
        self._pins = Pins()
        self._rings: set[Rings] = set()
        self._publications = Publications()
        self._timers = Timers(anyio.current_time, shield=False)
        #: The peers whose ``_run`` task is running.
        self._peers: dict[Peer, None] = {}
        #: What former peers have moved.
        self._bytes_sent = self._bytes_read = 0
        #: Is set while ``serve`` runs.
        self._on_peer: Callable[[Peer], object] | None = None
        self._has_published = False
        #: A peer that was lost with headers unsent.
        self._lost: Peer | None = None
        #: Peers that have greeted. Nothing more is read from them until they are accepted, unless
        #: the agent has published: then they are heard from at once, and are ``_early`` meanwhile.
        self._arrived: dict[Peer, None] = {}
        self._early: set[Peer] = set()
        self._arrivals = Signal()
        #: The streams that have yet to prove the secret, oldest first: the event that ends each
        #: one's greeting, and when it came.
        self._greeting: dict[anyio.Event, float] = {}
        self._last_arrival = -math.inf
        #: Is notified when a greeting ends, or a peer is accepted.
        self._room = Signal()
        self._log = PeerLog()
        self._listener_error: Exception | None = None
        self._is_closed = False

    @property
    def port(self) -> int:
        """The port that peers connect to, or 0 if it does not listen."""
        return self._port

    async def connect(self, host: Host, port: int, *, secret: SecretArgument = None) -> Peer:
        """Connect to another agent.

        :param secret: the other's, if that differs from this agent's. It is for this peer alone.
        :raises ConnectionRefusedError: if no agent listens there
        :raises PermissionError: if the two have different secrets
        :raises UnsupportedError: if the two have no rails on the same kind of network
        """
        call = f"connect to {host} port {port}"
        shared = self._secret if secret is None else await find_secret(secret)
        attempts = 0
        while True:
            self._check_open()
            with intending_tcp(self._nics.explains_tcp):
                stream = await self._fabric.connect(host, port, self._options)
            attempts += 1
            try:
                peer = await self._greet(stream, anyio.Event(), shared, dials=True)
            except PermissionError as error:
                raise PermissionError(error.errno, f"{call}: {error.strerror}") from None
            except (ProtocolError, anyio.BrokenResourceError) as error:
                # An agent takes us for a silent stranger if our loop stalls before we have proven
                # the secret, and aborts the stream.
                if isinstance(error, ProtocolError) or attempts == _ATTEMPTS:
                    raise ConnectionRefusedError(errno.ECONNREFUSED, f"{call}: {error}") from error
            else:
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
        self._room.notify()
        del self._arrived[peer := next(iter(self._arrived))]
        self._early.discard(peer)
        peer._is_owned = True
        return self._start(peer)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Peer:
        try:
            return await self.accept()
        except anyio.ClosedResourceError:
            raise StopAsyncIteration from None

    async def serve(
        self, handler: Handler, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
    ) -> None:
        """Accept peers, and run ``handler(offer)`` in a task for each offer of every peer.

        This goes on until the agent is closed. What a handler leaves unread or unanswered is
        declined. Its exception is logged, reaches a waiting sender as :exc:`RemoteError`, and ends
        nothing else.
        """
        self._check_open()
        if not callable(handler):
            raise TypeError(f"the handler must be an async function, not {type(handler).__name__}")
        if self._on_peer is not None:
            raise anyio.BusyResourceError("serving")

        async with background_tasks() as tasks:
            self._on_peer = lambda peer: tasks.start_soon(serve, peer, handler, tasks, self._log)
            try:
                for peer in self._peers.keys() - self._early:
                    self._on_peer(peer)
                task_status.started()
                async for peer in self:
                    # Its replies can be lost only to a caller that is gone, which is no failure.
                    peer._is_owned = False
            finally:
                self._on_peer = None

    async def publish(self, name: str, arrays: Any, *, header: Any = b"") -> Publication:
        """Lend ``arrays`` to every peer that fetches ``name``, until the result is closed.

        This takes the name from an earlier publication, whose reads go on until it is closed too.
        From now on, peers can fetch without having been accepted.
        """
        try:
            self._check_open()
            key, data, lent = encode_name(name), header_bytes(header), describe(arrays)
        finally:
            del arrays, header
        with ExitStack() as stack:
            stack.enter_context(lent)
            await checkpoint()
            self._check_open()
            stack.pop_all()
        if not self._has_published:
            self._has_published = True
            for peer in self._arrived:
                self._start_early(peer)
            self._room.notify()
        return self._publications.add(key, data, lent)

    def statistics(self) -> AgentStatistics:
        """Say what has moved, and what is under way with each peer."""
        # The blocking agent asks from another thread, for which making a list is atomic.
        peers = tuple([peer.statistics() for peer in list(self._peers)])
        return AgentStatistics(
            self._bytes_sent + sum([peer.bytes_sent for peer in peers]),
            self._bytes_read + sum([peer.bytes_read for peer in peers]),
            self._pins.nbytes,
            tuple([name.decode() for name in list(self._publications.by_name)]),
            peers,
        )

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
            devices_for = partial(self._nics.devices_for, self._devices)
            pinned = await self._pins.add(described.buffers, devices_for)
        if self._is_closed:
            # The agent may have let go of its other pins already.
            await pinned.aclose()
        self._check_open()
        return pinned

    def _check_open(self) -> None:
        if self._is_closed:
            raise anyio.ClosedResourceError("the agent is closed")
        self._owner.check_caller()

    async def _greet(
        self, stream: RdmaStream, ended: anyio.Event, secret: Secret, *, dials: bool
    ) -> Peer:
        """Greet until that succeeds, fails or times out, or until another task sets ``ended``."""
        host = stream.extra(SocketAttribute.remote_address)[0]
        timeout = self._options.connect_timeout if dials else self._options.handshake_timeout
        routes = memory = failure = None

        async def exchange_greetings() -> None:
            nonlocal routes, memory, failure
            try:
                nics = await self._nics.nics_for(stream)
                routes, memory = await greet(stream, nics, self._options, secret, dials=dials)
                self._nics.check_routes(host, nics, routes)
            except Exception as error:
                failure = error
            if isinstance(failure, UnsupportedError | VersionError | PermissionError):
                # Our greeting has to arrive, so that the peer can explain the failure too.
                with suppress(anyio.BrokenResourceError):
                    await stream.aclose()
            ended.set()

        try:
            async with open_task_group() as tasks:
                tasks.start_soon(exchange_greetings)
                await wait_for_peer(None, timeout, ended.is_set, ended.wait)
                tasks.cancel_scope.cancel()
            if routes is None:
                limit = "while others waited" if ended.is_set() else f"within {timeout:g} s"
                raise failure or TimeoutError(
                    errno.ETIMEDOUT, f"the peer did not greet as an agent {limit}"
                )
        except BaseException:
            if memory is not None:
                memory.close()
            await anyio.aclose_forcefully(stream)
            raise
        port = stream.extra(SocketAttribute.remote_port)
        name = f"{host} port {port}"
        session = Session(
            stream, routes, self._devices, self._pins, self._timers, self._owner, name
        )
        if memory is not None:
            session.rings = Rings(memory, session.headers, self._timers, self._rings, dials=dials)
        session.rails.on_fallback = partial(self._nics.warn_of_spare, host)
        return Peer(session, self._publications, self._options.close_timeout)

    def _start(self, peer: Peer) -> Peer:
        """Hand a peer to the program."""
        if peer not in self._peers and not peer._session.has_ended:
            self._peers[peer] = None
            self._tasks.start_soon(self._run, peer)
        if self._on_peer is not None:
            self._on_peer(peer)
        return peer

    def _start_early(self, peer: Peer) -> None:
        self._early.add(peer)
        peer._is_owned = False
        self._peers[peer] = None
        self._tasks.start_soon(self._run, peer)

    async def _run(self, peer: Peer) -> None:
        try:
            await peer._run()
        finally:
            del self._peers[peer]
            self._bytes_sent += peer._session.bytes_sent
            self._bytes_read += peer._session.bytes_read
            if peer in self._early:
                self._early.remove(peer)
                # One that only fetched is of no interest to a program that may never accept.
                if not peer._borrower.waiting:
                    del self._arrived[peer]
            # One is enough for the agent's block to raise, and more could add up for ever.
            if peer._has_unreported_loss and not (self._lost and self._lost._has_unreported_loss):
                self._lost = peer

    async def _listen(self, listener: RdmaListener) -> None:
        async with open_task_group() as greeters:
            try:
                while True:
                    stream = await listener.accept()
                    try:
                        await self._make_room()
                    except BaseException:
                        await anyio.aclose_forcefully(stream)
                        raise
                    self._greeting[ended := anyio.Event()] = anyio.current_time()
                    greeters.start_soon(self._admit, stream, ended)
            except Exception as error:
                # The peers that have connected need no listener.
                self._listener_error = error
                self._arrivals.notify()

    async def _make_room(self) -> None:
        """Wait until another stream may greet.

        Only peers that have proven the secret count towards the backlog, and they wait their turn.
        Streams that have not are bounded by dropping the oldest, so that silent ones cannot keep
        others out. None is dropped while others get through, since a crowd of true peers is slow.
        """
        backlog, greeting = self._options.backlog, self._greeting

        def has_room() -> bool:
            return len(greeting) < max(backlog, _MOST_GREETING)

        def is_full() -> bool:
            return len(self._arrived) - len(self._early) >= backlog

        if self._has_published and is_full():
            self._log.log(
                logging.WARNING,
                "%d peers have sent offers and left, which fills Options.backlog; no other can "
                "connect to port %d until the program calls accept or serve",
                backlog,
                self._port,
            )
        while is_full():
            await self._room.wait()
        if not has_room():
            oldest, since = next(iter(greeting.items()))
            left = max(since, self._last_arrival) + _GRACE - anyio.current_time()
            if not await wait_for_peer(None, max(left, 0), has_room, self._room.wait):
                del greeting[oldest]
                oldest.set()

    async def _admit(self, stream: RdmaStream, ended: anyio.Event) -> None:
        try:
            peer = await self._greet(stream, ended, self._secret, dials=False)
        except Exception as error:
            is_agent = isinstance(error, PermissionError | VersionError)
            level = logging.WARNING if is_agent else logging.INFO
            self._log.log(level, "turned away %r: %s", stream, error)
        else:
            self._arrived[peer] = None
            if self._has_published and not self._is_closed:
                self._start_early(peer)
            self._last_arrival = anyio.current_time()
            self._arrivals.notify()
        finally:
            self._greeting.pop(ended, None)
            self._room.notify()

    def _close(self) -> None:
        self._is_closed = True
        self._arrivals.notify()
        for peer in self._peers:
            peer._close()

    def _let_go(self) -> None:
        """Release what is left once all the tasks have ended."""
        self._publications.clear()
        self._owner.loop.let_go()
        for peer in self._arrived:
            peer._session.close_rings()

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else f"{len(self._peers)} peers"
        return f"<Agent on port {self._port}, {state}>"


@scope("anyrdma.transfer", "`open_blocking_agent(...)`")
async def open_agent(
    host: Host | None,
    port: int | None = 0,
    *,
    secret: SecretArgument = None,
    rails: RailNames = None,
    provider: str | None = None,
    options: Options | None = None,
    spin: float | None = None,
) -> AsyncIterator[Agent]:
    """Open an agent that listens on ``host``, for the length of an ``async with`` block.

    Its peers and its pinned memory end with it. An exception from the block comes out as itself.

    :param port: 0 for any free one, or ``None`` for an agent that only connects to others
    :param secret: what a peer must know. The default is ``ANYRDMA_SECRET``, or else a random one in
        ``~/.config/anyrdma/secret``. With ``False`` at both ends, none is needed.
    :param rails: the NICs that carry arrays: ``"nearest"``, ``"all"``, or local addresses or names
        of devices. The default is ``ANYRDMA_RAILS``, or else for each peer the NIC that reaches it.
        If that is no RDMA device and the peer is on another host, it is ``"nearest"``.
    :param provider: as for :func:`anyrdma.open_fabric`, and so is ``spin``
    """
    options = Options() if options is None else options
    options = replace(options, shared_memory=may_share(options))
    shared = await find_secret(secret)
    nics = await choose_nics(rails, provider)
    if nics.named and (await choose_provider(None, provider)).provider != SOFT:
        # The rails have been checked, and headers may go over a network that has no device.
        provider = "auto"
    async with open_fabric(provider, spin) as fabric, AsyncExitStack() as afterwards:
        with intending_tcp(nics.explains_tcp):
            listener = None if port is None else await fabric.listen(host, port, options)
        await nics.note_host(host, provider)
        async with background_tasks() as tasks:
            agent = Agent(fabric, listener, nics, options, shared, tasks)
            afterwards.callback(agent._let_go)
            if listener is not None:
                tasks.start_soon(agent._listen, listener)
            tasks.start_soon(agent._timers.run)
            try:
                yield agent
                agent._close()
                await close_all(filter(None, [*agent._peers, agent._lost]))
            finally:
                # This comes first, so that peers which are still open are aborted and not closed.
                tasks.cancel_scope.cancel()
                agent._close()
                agent._pins.clear()
