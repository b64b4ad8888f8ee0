"""The agent for programs that have no event loop."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial as bind
from typing import Any, final
from weakref import WeakValueDictionary

import anyio

from .. import Options
from .._util.blocking import Arrivals, Blocking, BlockingOwner, close_on, open_on, with_arrays
from .._util.interfaces import Host
from .._util.loop_thread import Call, Future, LoopThread
from .._util.secret import SecretArgument
from ._agent import Agent, AgentStatistics, open_agent
from ._blocking_peer import BlockingOffer, BlockingPeer
from ._loans.pins import Pinned
from ._offer import Offer
from ._peer import Peer
from ._publishing import Publication, PublicationStatistics
from ._rails.nics import RailNames


@final
class BlockingAgent(BlockingOwner[Agent]):
    """An :class:`Agent` on a thread of its own. :func:`open_blocking_agent` makes it.

    Any thread may use it, and all that it makes. A call that outlasts its ``timeout``, in seconds,
    is cancelled and raises :exc:`TimeoutError`. Its ``start_`` form returns a :class:`Future`.
    """

    def __init__(self, thread: LoopThread[Agent]) -> None:
        super().__init__(thread)
        agent = thread.value

        async def accept() -> BlockingPeer:
            return self._peer(agent._take() if agent._is_ready else await agent.accept())

        self._arrivals = Arrivals(thread, accept, f"a peer to connect to port {agent.port}")
        self._peers: WeakValueDictionary[Peer, BlockingPeer] = WeakValueDictionary()
        #: The threads that are in a handler.
        self._handlers: set[int] = set()

    def _peer(self, peer: Peer) -> BlockingPeer:
        if (found := self._peers.get(peer)) is None:
            found = self._peers[peer] = BlockingPeer(self._thread, peer)
        return found

    @property
    def port(self) -> int:
        """The port that peers connect to."""
        return self._inner.port

    def _connecting(self, host: Host, port: int, secret: SecretArgument) -> Call[BlockingPeer]:
        # Among the call's arguments, the secret would show in a repr.
        async def connect() -> BlockingPeer:
            return self._peer(await self._inner.connect(host, port, secret=secret))

        return Call(self._thread, connect)

    def connect(
        self, host: Host, port: int, timeout: float | None = None, *, secret: SecretArgument = None
    ) -> BlockingPeer:
        """See :meth:`Agent.connect`."""
        call = self._connecting(host, port, secret)
        return open_on(call, timeout, f"an agent at {host} port {port} to answer")

    def start_connect(
        self, host: Host, port: int, *, secret: SecretArgument = None
    ) -> Future[BlockingPeer]:
        """Start to :meth:`connect`."""
        return self._connecting(host, port, secret).start()

    def accept(self, timeout: float | None = None) -> BlockingPeer:
        """See :meth:`Agent.accept`. A timeout of 0 takes a peer that is waiting."""
        return self._arrivals.take(timeout)

    def start_accept(self) -> Future[BlockingPeer]:
        """Start to :meth:`accept`. Cancelling loses no peer."""
        return self._arrivals.start()

    def __iter__(self) -> Iterator[BlockingPeer]:
        """Yield the peers that connect, until the agent is closed."""
        with suppress(anyio.ClosedResourceError):
            while True:
                yield self.accept()

    async def _serve(self, handler: Callable[[BlockingOffer], object], threads: int) -> None:
        if not callable(handler):
            raise TypeError(f"the handler must be a function, not {type(handler).__name__}")
        if inspect.iscoroutinefunction(handler):
            raise TypeError("the handler runs on a thread, so it cannot be async; use open_agent")
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        limiter = anyio.CapacityLimiter(threads)

        def run(offer: BlockingOffer) -> None:
            self._handlers.add(threading.get_ident())
            try:
                handler(offer)
            except SystemExit as error:
                # At the program's end, this is how a handler's call says that the agent is closed.
                if self._thread.is_exiting:
                    raise anyio.ClosedResourceError("the agent is closed") from None
                raise RuntimeError(f"{error!r} cannot end the program from a handler") from error
            finally:
                self._handlers.remove(threading.get_ident())

        async def handle(offer: Offer) -> None:
            blocking = BlockingOffer(self._peer(offer.peer), offer)
            await anyio.to_thread.run_sync(run, blocking, limiter=limiter)

        with suppress(anyio.ClosedResourceError):
            await self._inner.serve(handle)

    def serve(self, handler: Callable[[BlockingOffer], object], *, threads: int = 32) -> None:
        """As :meth:`Agent.serve`, with up to so many handlers at once, each on a thread.

        A thread cannot be cancelled, so a handler finds out from :exc:`WithdrawnError`.
        """
        with suppress(anyio.ClosedResourceError):
            Call(self._thread, self._serve, handler, threads).run()

    def start_serve(
        self, handler: Callable[[BlockingOffer], object], *, threads: int = 32
    ) -> Future[None]:
        """Start to :meth:`serve`."""
        return Call(self._thread, self._serve, handler, threads).start()

    async def _publish(self, name: str, header: Any, arrays: Any) -> BlockingPublication:
        publication = await self._inner.publish(name, arrays, header=header)
        return BlockingPublication(self._thread, publication)

    def publish(self, name: str, arrays: Any, *, header: Any = b"") -> BlockingPublication:
        """See :meth:`Agent.publish`."""
        call = with_arrays(self._thread, bind(self._publish, name, header), arrays)
        # Here and below, these may be temporary views, which a traceback would keep alive.
        del arrays, header
        return open_on(call, None, "the agent")

    def start_publish(
        self, name: str, arrays: Any, *, header: Any = b""
    ) -> Future[BlockingPublication]:
        """Start to :meth:`publish`."""
        call = with_arrays(self._thread, bind(self._publish, name, header), arrays)
        del arrays, header
        return call.start()

    async def _register(self, arrays: Any) -> BlockingPinned:
        return BlockingPinned(self._thread, await self._inner.register(arrays))

    def register(self, arrays: Any, timeout: float | None = None) -> BlockingPinned:
        """See :meth:`Agent.register`."""
        call = with_arrays(self._thread, self._register, arrays)
        del arrays
        return open_on(call, timeout, "the memory to be pinned")

    def start_register(self, arrays: Any) -> Future[BlockingPinned]:
        """Start to :meth:`register`."""
        call = with_arrays(self._thread, self._register, arrays)
        del arrays
        return call.start()

    def statistics(self) -> AgentStatistics:
        """See :meth:`Agent.statistics`."""
        return self._inner.statistics()

    def close(self, *, abort: bool = False) -> None:
        """Close all peers, and stop the thread. Calls under way raise ``ClosedResourceError``.

        Closing waits for the handlers, so in a handler this only starts it.

        :param abort: whether to wait for no peer. Headers may then be lost, and peers see this
            agent as lost.
        """
        if threading.get_ident() in self._handlers:
            self._thread.ask_to_stop(abort)
        else:
            self._thread.close(abort=abort)


@final
class BlockingPinned(Blocking[Pinned]):
    """Memory that :meth:`BlockingAgent.register` has pinned."""

    def close(self) -> None:
        """See :meth:`Pinned.aclose`."""
        close_on(self._thread, self._inner.aclose)

    def __exit__(self, *exc_info: object) -> None:
        self.close()


@final
class BlockingPublication(Blocking[Publication]):
    """What :meth:`BlockingAgent.publish` returns."""

    def statistics(self) -> PublicationStatistics:
        """See :meth:`Publication.statistics`."""
        return self._inner.statistics()

    def close(self) -> None:
        """See :meth:`Publication.aclose`."""
        close_on(self._thread, self._inner.aclose)

    def start_close(self) -> Future[None]:
        """Start to :meth:`close`. The arrays may be changed once the future is done."""
        return Call(self._thread, self._inner.aclose).start()

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def open_blocking_agent(
    host: Host | None,
    port: int | None = 0,
    *,
    secret: SecretArgument = None,
    rails: RailNames = None,
    provider: str | None = None,
    options: Options | None = None,
    spin: float | None = 0,
) -> BlockingAgent:
    """Open an agent on a thread of its own. The arguments are those of :func:`open_agent`.

    Close it, or use it in a ``with`` block. One that is left open is closed when the program ends.
    By default it does not poll, which would take the GIL from the threads that compute.
    """
    # A partial would show the secret in its repr.
    return BlockingAgent(
        LoopThread(
            lambda: open_agent(
                host,
                port,
                secret=secret,
                rails=rails,
                provider=provider,
                options=options,
                spin=spin,
            )
        )
    )
