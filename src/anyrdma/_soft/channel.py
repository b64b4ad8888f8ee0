"""One epoll descriptor for all of a provider's sockets.

asyncio adds a descriptor to its own epoll set for each wait, and when that descriptor is an epoll
set too, the kernel walks through every socket in it. So while there are many sockets, the idle ones
are *parked* in other sets, whose waits seldom end. A socket comes back when it has news.
"""

import os
import select
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Final

from .._model.provider import LinkEvent, QueuePair
from .._util.forking import blank, tell_of_forks

_SOCKETS_PER_FETCH: Final = 64
#: Walking through this many sockets costs little beside the rest of a wait.
_MOST_UNPARKED: Final = 32
#: In seconds. A socket is parked once it has had no news for one whole such period.
_IDLE: Final = 0.02
#: Waking a parked socket costs a walk through its set.
_SOCKETS_PER_SET: Final = 128


class ParkedSockets:
    def __init__(self, unpark: Callable[[int], None]) -> None:
        self.epoll = select.epoll()
        self.count = 0
        self._unpark = unpark

    def fileno(self) -> int:
        return self.epoll.fileno()

    def recall(self) -> None:
        for descriptor, _ in self.epoll.poll(0, _SOCKETS_PER_SET):
            self._unpark(descriptor)


class SoftChannel:
    """Level-triggered, so work that ``fetch`` leaves undone keeps the descriptor readable."""

    needs_arming = False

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
        #: What each socket is watched for.
        self._masks: dict[int, int] = {}
        #: The sockets that are not parked, and whether each has had news in the present period.
        self._active: dict[int, bool] = {}
        self._period_end = 0.0
        self._parked: dict[int, ParkedSockets] = {}
        self._sets: list[ParkedSockets] = []
        self._events: list[LinkEvent] = []
        self._ready: dict[QueuePair, None] = {}
        #: Whether a fetch is running or the eventfd has been written. Either way, further news will
        #: be fetched without another system call.
        self._fetch_is_coming = False
        tell_of_forks(self)

    def after_fork(self) -> None:
        # The child's copies would keep ports bound, and hide the parent's closing from its peers.
        blank([*self._handlers, *[each.fileno() for each in self._sets]])

    def fileno(self) -> int:
        return self._epoll.fileno()

    def fetch(self) -> Sequence[QueuePair | LinkEvent]:
        self._fetch_is_coming = True
        try:
            for descriptor, mask in self._epoll.poll(0, _SOCKETS_PER_FETCH):
                if descriptor in self._active:
                    self._active[descriptor] = True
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

    def park(self) -> Sequence[ParkedSockets]:
        if len(self._active) <= _MOST_UNPARKED or monotonic() < self._period_end:
            return ()
        known = len(self._sets)
        # Only speed depends on parking, so it may fail for want of descriptors or memory.
        with suppress(OSError):
            for descriptor, had_news in list(self._active.items()):
                if had_news:
                    self._active[descriptor] = False
                else:
                    self._park(descriptor)
        self._period_end = monotonic() + _IDLE
        return self._sets[known:]

    def _park(self, descriptor: int) -> None:
        for sockets in self._sets:
            if sockets.count < _SOCKETS_PER_SET:
                break
        else:
            self._sets.append(sockets := ParkedSockets(self._unpark))
        sockets.epoll.register(descriptor, self._masks[descriptor])
        sockets.count += 1
        self._parked[descriptor] = sockets
        self._epoll.unregister(descriptor)
        del self._active[descriptor]

    def _unpark(self, descriptor: int) -> None:
        # In this order it needs no more watches than it has, and so cannot meet the user's limit.
        self._remove(descriptor)
        self._epoll.register(descriptor, self._masks[descriptor])
        self._active[descriptor] = True

    def _remove(self, descriptor: int) -> None:
        """Take a socket out of whichever set has it."""
        if sockets := self._parked.pop(descriptor, None):
            sockets.count -= 1
            sockets.epoll.unregister(descriptor)
        else:
            del self._active[descriptor]
            self._epoll.unregister(descriptor)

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
        if descriptor in self._parked:
            self._unpark(descriptor)
        if descriptor not in self._active:
            self._epoll.register(descriptor, mask)
        elif mask != self._masks[descriptor]:
            self._epoll.modify(descriptor, mask)
        self._active[descriptor] = True
        self._masks[descriptor] = mask
        self._handlers[descriptor] = handler

    def close_socket(self, sock: socket.socket) -> None:
        # Closing alone would leave it in the set if a forked child holds a copy.
        if self._handlers.pop(sock.fileno(), None):
            del self._masks[sock.fileno()]
            self._remove(sock.fileno())
        sock.close()

    def close(self) -> None:
        if not self._epoll.closed:
            self._handlers.clear()
            while self._sets:
                self._sets.pop().epoll.close()
            self._epoll.close()
            os.close(self._wakeup_fd)
