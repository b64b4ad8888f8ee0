"""Peers and offers for programs that have no event loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial as bind
from types import TracebackType
from typing import Any, final

import anyio

from .._util.blocking import Arrivals, Blocking, close_on, has_failed, with_arrays
from .._util.layout import Spec
from .._util.loop_thread import Call, Future, LoopThread
from ._offer import DEFAULT_MAX_BYTES, Offer
from ._peer import Peer, PeerStatistics

_Progress = Callable[[int], object] | None


@final
class BlockingPeer(Blocking[Peer], anyio.TypedAttributeProvider):
    """A :class:`Peer` of a :class:`BlockingAgent`.

    After a ``start_`` method, leave the header and the arrays alone until the future is done.
    """

    def __init__(self, thread: LoopThread[Any], peer: Peer) -> None:
        super().__init__(thread, peer)

        async def receive() -> BlockingOffer:
            offer = peer._take() if peer._borrower.is_ready else await peer.receive()
            return BlockingOffer(self, offer)

        self._arrivals = Arrivals(
            thread, receive, f"an offer from the peer at {peer._session.name}"
        )

    def send(self, header: Any, arrays: Any = None, timeout: float | None = None) -> None:
        """See :meth:`Peer.send`."""
        call = with_arrays(self._thread, bind(self._inner.send, header), arrays)
        # Here and below, these may be temporary views, which a traceback would keep alive.
        del header, arrays
        call.run(timeout)

    def start_send(self, header: Any, arrays: Any = None) -> Future[None]:
        """Start to :meth:`send`."""
        call = with_arrays(self._thread, bind(self._inner.send, header), arrays)
        del header, arrays
        return call.start()

    async def _wrap(self, function: Callable[..., Awaitable[Offer]], arrays: Any) -> BlockingOffer:
        return BlockingOffer(self, await function(arrays))

    def call(self, header: Any, arrays: Any = None, timeout: float | None = None) -> BlockingOffer:
        """See :meth:`Peer.call`."""
        call = with_arrays(self._thread, bind(self._wrap, bind(self._inner.call, header)), arrays)
        del header, arrays
        return call.run(timeout)

    def start_call(self, header: Any, arrays: Any = None) -> Future[BlockingOffer]:
        """Start to :meth:`call`."""
        call = with_arrays(self._thread, bind(self._wrap, bind(self._inner.call, header)), arrays)
        del header, arrays
        return call.start()

    def fetch(self, name: str, timeout: float | None = None, *, wait: bool = True) -> BlockingOffer:
        """See :meth:`Peer.fetch`."""
        return Call(self._thread, self._wrap, bind(self._inner.fetch, wait=wait), name).run(timeout)

    def start_fetch(self, name: str, *, wait: bool = True) -> Future[BlockingOffer]:
        """Start to :meth:`fetch`."""
        return Call(self._thread, self._wrap, bind(self._inner.fetch, wait=wait), name).start()

    def receive(self, timeout: float | None = None) -> BlockingOffer:
        """See :meth:`Peer.receive`. A timeout of 0 takes an offer that is waiting."""
        return self._arrivals.take(timeout)

    def start_receive(self) -> Future[BlockingOffer]:
        """Start to :meth:`receive`. Cancelling loses no offer."""
        return self._arrivals.start()

    def __iter__(self) -> Iterator[BlockingOffer]:
        """Yield the peer's offers, until it disconnects."""
        with suppress(anyio.EndOfStream, anyio.ClosedResourceError):
            while True:
                yield self.receive()

    def statistics(self) -> PeerStatistics:
        """See :meth:`Peer.statistics`."""
        return self._inner.statistics()

    @property
    def extra_attributes(self) -> Any:
        return self._inner.extra_attributes

    def wait_closed(self, timeout: float | None = None) -> None:
        """See :meth:`Peer.wait_closed`."""
        with suppress(anyio.ClosedResourceError):
            awaited = f"the peer at {self._inner._session.name} to disconnect"
            Call(self._thread, self._inner.wait_closed).run(timeout, awaited)

    def start_wait_closed(self) -> Future[None]:
        """Start to :meth:`wait_closed`."""
        return Call(self._thread, self._inner.wait_closed).start()

    def close(self) -> None:
        """See :meth:`Peer.aclose`."""
        close_on(self._thread, self._inner.aclose)

    def start_close(self) -> Future[None]:
        """Start to :meth:`close`. Cancelling aborts the peer."""
        return Call(self._thread, self._inner.aclose).start()

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        if has_failed(exc_val):
            close_on(self._thread, self._inner.__aexit__, exc_type, exc_val, exc_tb)
        else:
            self.close()


@final
class BlockingOffer(Blocking[Offer]):
    """An :class:`Offer` of a :class:`BlockingPeer`. A ``with`` block declines what is left of it.

    After a ``start_`` method, leave the arrays alone until the future is done. ``progress`` is
    called on the agent's thread.
    """

    def __init__(self, peer: BlockingPeer, offer: Offer) -> None:
        super().__init__(peer._thread, offer)
        self._peer = peer

    @property
    def peer(self) -> BlockingPeer:
        """Who sent it."""
        return self._peer

    @property
    def expects_reply(self) -> bool:
        """Whether it is a call that is yet to be answered."""
        return self._inner.expects_reply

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

    def read_into(
        self,
        arrays: Any,
        partial: bool = False,
        timeout: float | None = None,
        *,
        select: Any = None,
        cast: bool = False,
        progress: _Progress = None,
    ) -> None:
        """See :meth:`Offer.read_into`."""
        read = bind(
            self._inner.read_into, partial=partial, select=select, cast=cast, progress=progress
        )
        call = with_arrays(self._thread, read, arrays)
        del arrays
        call.run(timeout)

    def start_read_into(
        self,
        arrays: Any,
        partial: bool = False,
        *,
        select: Any = None,
        cast: bool = False,
        progress: _Progress = None,
    ) -> Future[None]:
        """Start to :meth:`read_into`."""
        read = bind(
            self._inner.read_into, partial=partial, select=select, cast=cast, progress=progress
        )
        call = with_arrays(self._thread, read, arrays)
        del arrays
        return call.start()

    def read(
        self,
        max_bytes: int = DEFAULT_MAX_BYTES,
        timeout: float | None = None,
        *,
        like: str = "numpy",
        select: Any = None,
        progress: _Progress = None,
    ) -> Any:
        """See :meth:`Offer.read`."""
        read = bind(self._inner.read, max_bytes, like=like, select=select, progress=progress)
        return Call(self._thread, read).run(timeout)

    def start_read(
        self,
        max_bytes: int = DEFAULT_MAX_BYTES,
        *,
        like: str = "numpy",
        select: Any = None,
        progress: _Progress = None,
    ) -> Future[Any]:
        """Start to :meth:`read`."""
        read = bind(self._inner.read, max_bytes, like=like, select=select, progress=progress)
        return Call(self._thread, read).start()

    def reply(self, header: Any, arrays: Any = None, timeout: float | None = None) -> None:
        """See :meth:`Offer.reply`."""
        call = with_arrays(self._thread, bind(self._inner.reply, header), arrays)
        del header, arrays
        call.run(timeout)

    def start_reply(self, header: Any, arrays: Any = None) -> Future[None]:
        """Start to :meth:`reply`."""
        call = with_arrays(self._thread, bind(self._inner.reply, header), arrays)
        del header, arrays
        return call.start()

    def decline(self, reason: str = "") -> None:
        """See :meth:`Offer.decline`."""
        close_on(self._thread, self._inner.decline, reason)

    def __exit__(self, *exc_info: object) -> None:
        close_on(self._thread, self._inner.__aexit__, *exc_info)
