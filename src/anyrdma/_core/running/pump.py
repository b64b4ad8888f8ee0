"""Moves news from a provider's channel to the tasks that wait for it.

A task that waits first *spins*: it polls between checkpoints for a short while, since in Python
waking up costs more than the verbs do. Then it sleeps, and the channel is served whenever its
descriptor is readable. Whoever polls or serves dispatches all that turns up, for every task.

A completion queue raises one event each time that it is armed, and only for completions that come
later. So a queue whose event has been fetched stays on the *poll list* until it has been armed and
then polled, and the list is emptied unless a task is spinning. The exception is a queue with
nothing outstanding, which is left *dormant*, neither armed nor listed, until work on it outlasts a
first poll. Work that completes promptly then costs no interrupt and no system call.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence, Sized
from math import inf
from os import sched_yield
from time import perf_counter
from typing import Protocol

from anyio.abc import TaskGroup

from ..._model.provider import Channel, LinkEvent, QueuePair
from ..._util.forking import refuse_inherited
from ..._util.interrupts import defers_ctrl_c
from ..._util.signals import Signal
from .event_loop import EventLoop

#: After spins that found nothing, at most this many waits in a row go without a spin.
_LONGEST_BACKOFF = 64
#: A checkpoint costs about as much as this many polls, and nothing is noticed during it.
_POLLS_PER_CHECKPOINT = range(8)
_ONE_POLL = range(1)
#: A checkpoint that takes this many times as long as the quickest has run other tasks.
_BUSY_CHECKPOINT = 3
#: Their time is added to a spin, up to this many times its length.
_LONGEST_SPIN = 4


class CompletionSource(Protocol):
    """A queue pair, with what it takes to dispatch its completions."""

    queue: QueuePair

    @property
    def expected(self) -> Sized:
        """The completions that are outstanding."""

    def arm(self) -> None:
        """Ask for an event after the next completion that somebody waits for."""

    def reap(self) -> bool:
        """Poll, dispatch the completions, and say whether there were any."""

    def after_fork(self) -> None: ...


class Pump:
    """Serves one channel, and reaps the queue pairs that report on it.

    :param clock: times the spins. It is not the event loop's, which a test may have stopped.
    """

    def __init__(
        self,
        loop: EventLoop,
        tasks: TaskGroup,
        channel: Channel,
        spin: float,
        on_link_event: Callable[[LinkEvent], None],
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self._loop = loop
        self._fetch = channel.fetch
        self._spin = spin
        self._on_link_event = on_link_event
        self._clock = clock
        self._sources: dict[object, CompletionSource] = {}
        self._poll_list: dict[CompletionSource, None] = {}
        self._dormant: set[CompletionSource] = set()
        self._spinning = False
        self._quickest_checkpoint = inf
        #: How many waits are still to go without a spin.
        self._spins_to_skip = 0
        #: What that is set to if the next spin finds nothing. It doubles each time.
        self._backoff = 0
        self._watcher = loop.watch(tasks, channel.fileno(), self._serve)

    def add(self, source: CompletionSource) -> None:
        """Start to serve a new queue pair, which is armed."""
        self._sources[source.queue] = source

    def remove(self, source: CompletionSource) -> None:
        del self._sources[source.queue]
        self._poll_list.pop(source, None)
        self._dormant.discard(source)

    def note_unarmed(self, source: CompletionSource) -> None:
        """Treat ``source`` as dormant, since it is not armed for what has just been posted."""
        self._dormant.add(source)

    @defers_ctrl_c
    def watch(self, source: CompletionSource) -> None:
        """Make sure that what has been posted will be reaped. This may reap at once."""
        if source in self._dormant:
            self._dormant.remove(source)
            self._poll_list[source] = None
            if not self._spinning:
                self._empty_poll_list()

    @defers_ctrl_c
    def wait(self, signal: Signal, source: CompletionSource) -> Awaitable[object]:
        """Wait for the next ``signal.notify()``, which ``source`` should bring. A checkpoint.

        Await the result at once.
        """
        if self._spin and not self._spinning:
            if not self._spins_to_skip:
                return self._spin_then_sleep(signal, source)
            self._spins_to_skip -= 1
        if self._dormant and source in self._dormant:
            seen = signal.count
            self.watch(source)
            if signal.count != seen:
                return self._loop.checkpoint()
        return self._watcher.sleep(signal)

    def checkpoint(self) -> Awaitable[None]:
        """Be a checkpoint. Where polling is allowed, poll too, so that no task is woken to."""
        if self._spin and not self._spinning:
            return self._checkpoint_and_poll()
        return self._loop.checkpoint()

    @defers_ctrl_c
    async def _checkpoint_and_poll(self) -> None:
        self._watcher.pause()
        try:
            await self._loop.checkpoint()
            if not self._spinning:
                self._serve()
        finally:
            self._watcher.resume()

    @defers_ctrl_c
    async def _spin_then_sleep(self, signal: Signal, source: CompletionSource) -> None:
        seen = signal.count
        self._watcher.pause()
        self._spinning = True
        try:
            self.watch(source)
            await self._poll_until_notified(signal, seen, source)
        finally:
            self._spinning = False
            self._watcher.resume()
            self._empty_poll_list()
        if signal.count == seen:
            await self._watcher.sleep(signal)

    async def _poll_until_notified(
        self, signal: Signal, seen: int, source: CompletionSource
    ) -> None:
        """Poll until ``signal`` has moved on from ``seen``, or the time for a spin is up."""
        clock = self._clock
        now = clock()
        deadline, limit = now + self._spin, now + _LONGEST_SPIN * self._spin
        while True:
            await self._loop.checkpoint()
            if signal.count != seen:
                self._backoff = 0
                return
            away = clock() - now
            if away < self._quickest_checkpoint:
                self._quickest_checkpoint = away
            if away > _BUSY_CHECKPOINT * self._quickest_checkpoint:
                # Other tasks are at work, often on the very request that the peer is to answer.
                deadline = min(deadline + away, limit)
                polls = _ONE_POLL
            else:
                polls = _POLLS_PER_CHECKPOINT
            for _ in polls:
                if self._poll() or source.reap():
                    break
                # The peer may need this very core in order to answer.
                sched_yield()
            if (now := clock()) > deadline:
                self._spins_to_skip = self._backoff
                self._backoff = min(2 * self._backoff + 1, _LONGEST_BACKOFF)
                return
            if signal.count != seen:
                self._backoff = 0
                return

    def _poll(self) -> bool:
        """Fetch, and reap the poll list without arming. Say whether either brought anything."""
        found = False
        if news := self._fetch():
            self._take(news)
            found = True
        if self._poll_list:
            for source in tuple(self._poll_list):
                found |= source.reap()
        return found

    @defers_ctrl_c
    def _serve(self) -> None:
        news = self._fetch()
        # Mostly one stream has a message. It needs only the last two steps of the general way.
        source = self._sources.get(news[0]) if len(news) == 1 else None
        if source is not None and len(source.expected) > 1 and source not in self._dormant:
            source.arm()
            source.reap()
        elif news:
            try:
                self._take(news)
            finally:
                self._empty_poll_list()

    def _take(self, news: Sequence[QueuePair | LinkEvent]) -> None:
        """Pass on link events, and list the queue pairs that have fired."""
        for item in news:
            if type(item) is LinkEvent:
                self._on_link_event(item)
            elif item in self._sources:
                source = self._sources[item]
                self._poll_list[source] = None
                if source in self._dormant:
                    self._dormant.remove(source)

    def _empty_poll_list(self) -> None:
        """Reap each listed queue pair, and leave it armed or dormant."""
        try:
            while self._poll_list:
                source, _ = self._poll_list.popitem()
                # If this poll leaves nothing outstanding, it saves arming. With more outstanding
                # that is unlikely, and the poll that has to follow the arming can be the only one.
                if len(source.expected) <= 1:
                    source.reap()
                if source.expected:
                    source.arm()
                    source.reap()
                elif source.queue in self._sources:
                    self._dormant.add(source)
        except BaseException:
            # Ctrl-C has ended one queue pair. The others would never be heard of again.
            self._empty_poll_list()
            raise

    def stop(self) -> None:
        self._fetch = tuple
        self._watcher.stop()

    def after_fork(self) -> None:
        """Leave the channel and its queue pairs to the parent."""
        self._fetch = tuple
        self.wait = self.checkpoint = refuse_inherited  # type: ignore[assignment, method-assign]
        self._poll_list.clear()
        self._dormant.clear()
        for source in self._sources.values():
            source.after_fork()
        self._watcher.after_fork()

    def close(self) -> None:
        self._watcher.close()
