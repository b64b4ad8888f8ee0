"""One epoll descriptor for all of a provider's sockets."""

import os
import select
import socket
from collections.abc import Callable, Sequence
from typing import Final

from .._model.provider import LinkEvent, QueuePair
from .._util.forking import blank, tell_of_forks

_SOCKETS_PER_FETCH: Final = 64


class SoftChannel:
    """Level-triggered, so work that ``fetch`` leaves undone keeps the descriptor readable."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        try:
            # Writing to this makes the epoll descriptor readable, for news that no socket causes.
            self._wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        except OSError:
            self._epoll.close()
            raise
        self._handlers: dict[int, Callable[[int], None]] = {self._wakeup_fd: self._drain_wakeup}
        self._epoll.register(self._wakeup_fd, select.EPOLLIN)
        self._events: list[LinkEvent] = []
        self._ready: dict[QueuePair, None] = {}
        #: Whether a fetch is running or the eventfd has been written. Either way, further news will
        #: be fetched without another system call.
        self._fetch_is_coming = False
        tell_of_forks(self)

    def after_fork(self) -> None:
        # The child's copies would keep ports bound, and hide the parent's closing from its peers.
        blank(self._handlers)

    def fileno(self) -> int:
        return self._epoll.fileno()

    def fetch(self) -> Sequence[QueuePair | LinkEvent]:
        self._fetch_is_coming = True
        try:
            for descriptor, mask in self._epoll.poll(0, _SOCKETS_PER_FETCH):
                if handler := self._handlers.get(descriptor):
                    handler(mask)
        finally:
            self._fetch_is_coming = False
        if not (self._ready or self._events):
            return ()
        news: list[QueuePair | LinkEvent] = [*self._ready, *self._events]
        self._ready.clear()
        self._events.clear()
        return news

    def _drain_wakeup(self, mask: int) -> None:
        os.eventfd_read(self._wakeup_fd)

    def _wake(self) -> None:
        self._fetch_is_coming = True
        os.eventfd_write(self._wakeup_fd, 1)

    def report(self, event: LinkEvent) -> None:
        self._events.append(event)
        if not self._fetch_is_coming:
            self._wake()

    def report_completions(self, queue_pair: QueuePair) -> None:
        self._ready[queue_pair] = None
        if not self._fetch_is_coming:
            self._wake()

    def discard_news(self, link: object, queue_pair: QueuePair | None) -> None:
        """Drop the news of a link that is being closed."""
        if self._events:
            self._events = [event for event in self._events if event.link is not link]
        if queue_pair is not None:
            self._ready.pop(queue_pair, None)

    def watch(self, sock: socket.socket, mask: int, handler: Callable[[int], None]) -> None:
        descriptor = sock.fileno()
        if descriptor in self._handlers:
            self._epoll.modify(descriptor, mask)
        else:
            self._epoll.register(descriptor, mask)
        self._handlers[descriptor] = handler

    def close_socket(self, sock: socket.socket) -> None:
        # Closing alone would leave it in the set if a forked child holds a copy.
        if self._handlers.pop(sock.fileno(), None):
            self._epoll.unregister(sock)
        sock.close()

    def close(self) -> None:
        if not self._epoll.closed:
            self._handlers.clear()
            self._epoll.close()
            os.close(self._wakeup_fd)
