"""The agent for programs that have no event loop."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial as bind
from types import TracebackType
from typing import Any, Generic, NoReturn, Self, TypeVar, final

import anyio
from anyio.abc import AsyncResource

from .. import Options
from .._util.describing import describe
from .._util.interfaces import Host
from .._util.layout import Spec
from .._util.loop_thread import Call, LoopThread, seconds_in
from .._util.secret import SecretArgument
from ._agent import Agent, open_agent
from ._loans.pins import Pinned
from ._offer import DEFAULT_MAX_BYTES, Offer
from ._peer import Peer
from ._rails.nics import RailNames

_T = TypeVar("_T")
_R = TypeVar("_R", bound=AsyncResource)


class _Arrivals(Generic[_T]):
    """Hands peers or offers to other threads. One whose taker is interrupted stays for the next."""

    def __init__(self, thread: LoopThread[Agent], fetch: Callable[[], Awaitable[_T]]) -> None:
        self._thread = thread
        self._fetch = fetch
        self._fetched: deque[_T] = deque()
        self._fetching: anyio.Lock | None = None

    async def _fill(self) -> None:
        self._fetching = self._fetching or anyio.Lock(fast_acquire=True)
        async with self._fetching:
            if not self._fetched:
                self._fetched.append(await self._fetch())

    def take(self, timeout: float | None) -> _T:
        seconds = seconds_in(timeout)
        deadline = time.monotonic() + (seconds or 0)
        while True:
            Call(self._thread, self._fill).run(seconds)
            try:
                # Python looks for Ctrl-C after a call such as popleft(), but not after this.
                for item in iter(self._fetched.popleft, None):
                    return item
            except IndexError:
                # Another thread was quicker.
                seconds = seconds and max(0, deadline - time.monotonic())


def _open(call: Call[_R], thread: LoopThread[Agent], timeout: float | None) -> _R:
    """Return the call's resource, or close it if Ctrl-C keeps it from the caller."""
    try:
        return call.run(timeout)
    except BaseException:
        if call.done() and not call.cancelled() and not call.exception() and call.result():
            _close(thread, anyio.aclose_forcefully, call.result())
        raise


def _close(
    thread: LoopThread[Agent], function: Callable[..., Awaitable[None]], *arguments: object
) -> None:
    # If the agent is closed, so is all that it had. A forked child leaves its parent's alone.
    if not thread.is_inherited:
        with suppress(anyio.ClosedResourceError):
            Call(thread, function, *arguments).run()


def _with_arrays(
    thread: LoopThread[Agent], function: Callable[[Any], Awaitable[_T]], arrays: Any
) -> Call[_T]:
    """Take the arrays in the caller's thread, which has the CUDA stream and may free them next."""
    try:
        return Call(thread, function, describe(arrays))
    except Exception as error:
        return Call(thread, _raise, error)
    finally:
        del function, arrays


async def _raise(error: Exception) -> NoReturn:
    try:
        raise error
    finally:
        del error


def _has_failed(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


class _Blocking(Generic[_T]):
    """Stands for an object that lives on an agent's thread."""

    def __init__(self, thread: LoopThread[Agent], inner: _T) -> None:
        self._thread = thread
        self._inner = inner

    def __enter__(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Blocking{repr(self._inner)[1:]}"


@final
class BlockingAgent(_Blocking[Agent]):
    """An :class:`Agent` on a thread of its own. :func:`open_blocking_agent` makes it.

    Any thread may use it, and all that it makes. A call that outlasts its ``timeout``, in seconds,
    is cancelled and raises :exc:`TimeoutError`.
    """

    def __init__(self, thread: LoopThread[Agent]) -> None:
        super().__init__(thread, agent := thread.value)

        async def accept() -> BlockingPeer:
            return BlockingPeer(thread, agent._take() if agent._is_ready else await agent.accept())

        self._arrivals = _Arrivals(thread, accept)

    @property
    def port(self) -> int:
        """The port that peers connect to."""
        return self._inner.port

    def connect(self, host: Host, port: int, timeout: float | None = None) -> BlockingPeer:
        """See :meth:`Agent.connect`."""
        call = Call(self._thread, self._inner.connect, host, port)
        return BlockingPeer(self._thread, _open(call, self._thread, timeout))

    def accept(self, timeout: float | None = None) -> BlockingPeer:
        """See :meth:`Agent.accept`. A timeout of 0 takes a peer that is waiting."""
        return self._arrivals.take(timeout)

    def __iter__(self) -> Iterator[BlockingPeer]:
        """Yield the peers that connect, until the agent is closed."""
        with suppress(anyio.ClosedResourceError):
            while True:
                yield self.accept()

    def register(self, arrays: Any, timeout: float | None = None) -> BlockingPinned:
        """See :meth:`Agent.register`."""
        call = _with_arrays(self._thread, self._inner.register, arrays)
        # Here and below, these may be temporary views, which a traceback would keep alive.
        del arrays
        return BlockingPinned(self._thread, _open(call, self._thread, timeout))

    def close(self) -> None:
        """Close all peers, and stop the thread. Calls under way raise ``ClosedResourceError``."""
        self._thread.close()

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        self._thread.close(abort=_has_failed(exc_val))


@final
class BlockingPeer(_Blocking[Peer]):
    """A :class:`Peer` of a :class:`BlockingAgent`."""

    def __init__(self, thread: LoopThread[Agent], peer: Peer) -> None:
        super().__init__(thread, peer)

        async def receive() -> BlockingOffer:
            offer = peer._take() if peer._borrower.is_ready else await peer.receive()
            return BlockingOffer(thread, offer)

        self._arrivals = _Arrivals(thread, receive)

    def send(self, header: Any, arrays: Any = None, timeout: float | None = None) -> None:
        """See :meth:`Peer.send`."""
        call = _with_arrays(self._thread, bind(self._inner.send, header), arrays)
        del header, arrays
        call.run(timeout)

    def start_send(self, header: Any, arrays: Any = None) -> Future[None]:
        """Start to :meth:`send`. Leave the header and the arrays alone until the future is done.

        Its ``cancel`` works at any stage, and returns once they may be changed.
        """
        call = _with_arrays(self._thread, bind(self._inner.send, header), arrays)
        del header, arrays
        return call.start()

    def receive(self, timeout: float | None = None) -> BlockingOffer:
        """See :meth:`Peer.receive`. A timeout of 0 takes an offer that is waiting."""
        return self._arrivals.take(timeout)

    def __iter__(self) -> Iterator[BlockingOffer]:
        """Yield the peer's offers, until it disconnects."""
        with suppress(anyio.EndOfStream, anyio.ClosedResourceError):
            while True:
                yield self.receive()

    def close(self) -> None:
        """See :meth:`Peer.aclose`."""
        _close(self._thread, self._inner.aclose)

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        if _has_failed(exc_val):
            _close(self._thread, self._inner.__aexit__, exc_type, exc_val, exc_tb)
        else:
            self.close()


@final
class BlockingOffer(_Blocking[Offer]):
    """An :class:`Offer` of a :class:`BlockingPeer`. A ``with`` block declines it if unread."""

    @property
    def header(self) -> bytes:
        """What the sender passed."""
        return self._inner.header

    @property
    def specs(self) -> tuple[Spec, ...]:
        """What each array is, in the sender's order."""
        return self._inner.specs

    @property
    def nbytes(self) -> int:
        """The size of all the arrays together."""
        return self._inner.nbytes

    def read_into(self, arrays: Any, partial: bool = False, timeout: float | None = None) -> None:
        """See :meth:`Offer.read_into`."""
        call = _with_arrays(self._thread, bind(self._inner.read_into, partial=partial), arrays)
        del arrays
        call.run(timeout)

    def start_read_into(self, arrays: Any, partial: bool = False) -> Future[None]:
        """Start to :meth:`read_into`. Leave the arrays alone until the future is done.

        Its ``cancel`` works at any stage, and returns once nothing more can be written to them.
        """
        call = _with_arrays(self._thread, bind(self._inner.read_into, partial=partial), arrays)
        del arrays
        return call.start()

    def read(self, max_bytes: int = DEFAULT_MAX_BYTES, timeout: float | None = None) -> Any:
        """See :meth:`Offer.read`."""
        return Call(self._thread, self._inner.read, max_bytes).run(timeout)

    def decline(self) -> None:
        """See :meth:`Offer.decline`."""
        _close(self._thread, self._inner.decline)

    def __exit__(self, *exc_info: object) -> None:
        _close(self._thread, self._inner.__aexit__)


@final
class BlockingPinned(_Blocking[Pinned]):
    """Memory that :meth:`BlockingAgent.register` has pinned."""

    def close(self) -> None:
        """See :meth:`Pinned.aclose`."""
        _close(self._thread, self._inner.aclose)

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def open_blocking_agent(
    host: Host | None,
    port: int = 0,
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
