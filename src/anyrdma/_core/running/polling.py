"""Fetching a channel's news and reaping its queue pairs, so that no completion is missed.

A completion queue raises one event each time that it is armed, and only for completions that come
later. So each queue pair is in one of three conditions:

- *Armed*, and polled since. Its next completion makes the channel readable.
- *Listed*: its event has been fetched, and it is polled along with the channel, for as long as the
  polls find something. That saves an interrupt and two system calls for each message. A task that
  ends one call mostly begins the next at once, so it may *linger* on the list for a
  moment while nobody polls, unless a task sleeps until it completes something.
- *Dormant*: it has nothing outstanding, and is neither armed nor listed until work on it outlasts
  a first poll. Work that completes promptly then costs no interrupt and no system call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from os import sched_yield
from typing import Final, Protocol

from ..._model.provider import Channel, LinkEvent, QueuePair
from ..._util.timers import Timers

#: After this many empty polls in a row, arming a queue pair costs less than to go on polling it.
_MOST_MISSES: Final = 8
#: A fetch is a system call, so while queue pairs are listed only one poll in so many has one.
_POLLS_PER_FETCH: Final = 8
#: In seconds. The timer that ends this costs as much as a round trip, so it has to be rare.
_LINGER: Final = 0.02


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


class Poller:
    """Whoever polls dispatches all that turns up, for every task.

    :param timers: what ends lingering, or None if there is to be none
    """

    def __init__(
        self, channel: Channel, on_link_event: Callable[[LinkEvent], None], timers: Timers | None
    ) -> None:
        self._timers = timers
        self._is_lingering = False
        #: How many tasks sleep until each queue pair completes something.
        self._sleepers: dict[CompletionSource | None, int] = {}
        self._fetch: Callable[[], Sequence[QueuePair | LinkEvent]] = channel.fetch
        self._needs_arming = channel.needs_arming
        self._on_link_event = on_link_event
        self._sources: dict[object, CompletionSource] = {}
        #: With each, how many polls in a row have found nothing.
        self._listed: dict[CompletionSource, int] = {}
        self._dormant: set[CompletionSource] = set()
        #: How many tasks are between ``begin`` and ``end``.
        self.pollers = 0
        #: How many polls there have been.
        self.polls = 0

    def add(self, source: CompletionSource) -> None:
        """Start to serve a new queue pair, which is armed."""
        self._sources[source.queue] = source

    def remove(self, source: CompletionSource) -> None:
        del self._sources[source.queue]
        self._listed.pop(source, None)
        self._dormant.discard(source)

    def note_unarmed(self, source: CompletionSource) -> None:
        """Treat ``source`` as dormant, since it is not armed for what has just been posted."""
        self._dormant.add(source)

    def is_listed(self, source: CompletionSource | None) -> bool:
        return source in self._listed

    def note_sleepers(self, source: CompletionSource | None, change: int) -> None:
        if count := self._sleepers.pop(source, 0) + change:
            self._sleepers[source] = count

    def watch(self, source: CompletionSource | None) -> None:
        """Make sure that what has been posted will be reaped. This may reap at once."""
        if source is not None and source in self._dormant:
            self._dormant.remove(source)
            self._listed[source] = 0
        if self._listed and not (self.pollers and self._needs_arming):
            self._settle_all()

    def begin(self) -> None:
        """Promise to poll, or else to call ``end``, before the event loop next sleeps."""
        self.pollers += 1

    def end(self, may_linger: bool) -> None:
        self.pollers -= 1
        if self.pollers or not self._listed:
            return
        if self._timers is None or not (may_linger and self._can_linger()):
            self._settle_all()
        elif not self._is_lingering:
            self._is_lingering = True
            self._timers.call_later(_LINGER, self._stop_lingering)

    def _can_linger(self) -> bool:
        for source in self._listed:
            # One with little outstanding is about to become dormant, which is cheaper still.
            if source in self._sleepers or len(source.expected) <= 1:
                return False
        return True

    def _stop_lingering(self) -> None:
        self._is_lingering = False
        self.watch(None)

    def serve(self) -> None:
        """Deal with what has made the channel readable."""
        self.begin()
        try:
            self._take_news()
        finally:
            self.end(False)

    def look(self, source: CompletionSource | None) -> None:
        """Poll as little as it takes to see what ``source`` has."""
        if source not in self._listed:
            self._take_news()
        if source is not None and source in self._listed:
            self._listed[source] = 0
            source.reap()

    def poll(self) -> bool:
        """Fetch, and reap what is listed. Say whether either brought anything."""
        self.polls += 1
        found = False
        if not self._listed or not self.polls % _POLLS_PER_FETCH:
            found = self._take_news()
        return self.reap_listed() or found

    def reap_listed(self) -> bool:
        found = False
        if self._listed:
            for source in list(self._listed):
                if self._reap_one(source):
                    found = True
        return found

    def spin(self, polls: int, source: CompletionSource | None) -> None:
        """Poll up to ``polls`` times, until something turns up."""
        while polls and not self.poll():
            if source is not None and source in self._listed:
                self._listed[source] = 0
            # If it is armed, a completion is there some microseconds before its event is.
            elif source is not None and self._needs_arming and source.reap():
                return
            polls -= 1
            # The peer may need this very core in order to answer.
            sched_yield()

    def reap_soon(self, polls: int, source: CompletionSource) -> bool:
        """As ``spin``, for only one queue pair, and only if it needs no fetch."""
        while polls and self._needs_arming:
            polls -= 1
            sched_yield()
            if source.reap():
                return True
        return False

    def _take_news(self) -> bool:
        """Pass on link events, and list the queue pairs that have fired."""
        news = self._fetch()
        for item in news:
            if type(item) is LinkEvent:
                self._on_link_event(item)
            elif (source := self._sources.get(item)) is not None:
                self._listed[source] = 0
                self._dormant.discard(source)
        if not self._needs_arming and self._listed:
            self._settle_all()
        return len(news) > 0

    def _reap_one(self, source: CompletionSource) -> bool:
        found = source.reap()
        # A handler may have removed it.
        if (misses := self._listed.get(source)) is not None:
            if found or misses < _MOST_MISSES:
                self._listed[source] = 0 if found else misses + 1
            else:
                del self._listed[source]
                self._settle(source)
        return found

    def _settle(self, source: CompletionSource) -> None:
        """Reap a queue pair that has left the list, and leave it armed or dormant."""
        if not self._needs_arming:
            source.reap()
            return
        # If this poll leaves nothing outstanding, it saves arming. With more outstanding that is
        # unlikely, and the poll that has to follow the arming can be the only one.
        if len(source.expected) <= 1:
            source.reap()
        if source.expected:
            source.arm()
            source.reap()
        elif source.queue in self._sources:
            self._dormant.add(source)

    def _settle_all(self) -> None:
        try:
            while self._listed:
                source, _ = self._listed.popitem()
                self._settle(source)
        except BaseException:
            # Ctrl-C has ended one queue pair. The others would never be heard of again.
            self._settle_all()
            raise

    def stop(self) -> None:
        self._fetch = tuple

    def after_fork(self) -> None:
        """Leave the channel and its queue pairs to the parent."""
        self.stop()
        self._listed.clear()
        self._dormant.clear()
        for source in self._sources.values():
            source.after_fork()
