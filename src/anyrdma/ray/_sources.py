"""A process's connections to those that it reads from."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from anyio import ClosedResourceError

from ..transfer import BlockingAgent, BlockingPeer, Future

#: How many connections are kept for later, beside those that are in use.
_MOST_IDLE = 64


@dataclass(frozen=True)
class Source:
    """An agent that has published. Its secret tells it from a later one on the same port."""

    host: str
    port: int
    secret: str = field(repr=False)


@dataclass
class _Link:
    connecting: Future[BlockingPeer]
    users: int = 0

    @property
    def peer(self) -> BlockingPeer | None:
        future = self.connecting
        has_succeeded = future.done() and not future.cancelled() and not future.exception()
        return future.result() if has_succeeded else None

    def close(self) -> None:
        """Start to close the peer, even if it arrives too late to be cancelled."""

        def close_peer(_: object) -> None:
            with suppress(ClosedResourceError):
                if peer := self.peer:
                    peer.start_close()

        self.connecting.start_cancel()
        self.connecting.add_done_callback(close_peer)


class Sources:
    """Has at most one peer for each source, and forgets it when it ends."""

    def __init__(self, agent: BlockingAgent) -> None:
        self._agent = agent
        # Callbacks take this on the agent's thread, so nothing may wait for the agent under it.
        self._lock = threading.RLock()
        #: The least recently used comes first.
        self._links: dict[Source, _Link] = {}

    @contextmanager
    def connection_to(self, source: Source) -> Iterator[Future[BlockingPeer]]:
        """Yield a future that other threads share, and that therefore must not be cancelled."""
        with self._lock:
            if link := self._links.pop(source, None):
                self._links[source] = link
            else:
                link = self._connect(source)
            link.users += 1
        try:
            yield link.connecting
        finally:
            with self._lock:
                link.users -= 1
                if not link.users and not link.peer:
                    self._drop(source, link)
                idle = [item for item in self._links.items() if not item[1].users]
                for item in idle[:-_MOST_IDLE]:
                    self._drop(*item)

    def _connect(self, source: Source) -> _Link:
        connecting = self._agent.start_connect(source.host, source.port, secret=source.secret)
        link = self._links[source] = _Link(connecting)

        def watch(_: object) -> None:
            with suppress(ClosedResourceError):
                if peer := link.peer:
                    peer.start_wait_closed().add_done_callback(lambda _: self._drop(source, link))
                else:
                    self._drop(source, link)

        connecting.add_done_callback(watch)
        return link

    def _drop(self, source: Source, link: _Link) -> None:
        with self._lock:
            if self._links.get(source) is link:
                del self._links[source]
                link.close()
