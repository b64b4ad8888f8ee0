"""Moves news from a provider's channel to the tasks that wait for it.

In Python, waking a task costs more than the verbs do, so a task that wants a completion fetches
it itself where it can. At any time a channel is attended by

- a *spinner*, which polls between checkpoints for a short while, or
- a *leader*, which sleeps on the channel's descriptor, or, failing both,
- the pump's own task.

Whoever attends dispatches everything that turns up, and all other waiters sleep on their signals.

The pump's task sleeps not on the channel but on a *gate*, an epoll descriptor that watches the
channel. One system call shuts or opens the gate, so a task can take over without waking the pump.

Arming is one-shot, and covers only completions that come later. So a queue whose event has been
fetched stays on the poll list until it has been armed and *then* polled, and the list is emptied
before anybody sleeps. Every queue is armed or on that list, however a waiter leaves. The exception
is a queue with nothing outstanding, which is left *dormant* until work on it outlasts a first poll:
work that completes promptly then costs no interrupt and no system call.
"""

from __future__ import annotations

import select
from collections.abc import Callable, Sized
from math import inf
from os import sched_yield
from time import perf_counter
from typing import Protocol

import anyio
from anyio import ClosedResourceError, notify_closing, wait_readable
from anyio.lowlevel import checkpoint

from .._model.forking import blank, refuse_inherited
from .._model.provider import Channel, LinkEvent, QueuePair

#: After spins that found nothing, at most this many waits go without one.
_LONGEST_REST = 64
#: A checkpoint costs about as much as this many polls, and nothing is noticed during it.
_POLLS_PER_CHECKPOINT = range(8)
_ONE_POLL = range(1)
#: A checkpoint that takes this many times as long as the quickest has run other tasks.
_BUSY_CHECKPOINT = 3
#: Their time is added to a spin, up to this many times its length.
_LONGEST_SPIN = 4


class Signal:
    """Tells any number of tasks that what they wait for may have changed."""

    __slots__ = ("_event", "count", "leading")

    def __init__(self) -> None:
        self.count = 0
        #: The descriptor on which a waiter sleeps as the leader.
        self.leading: int | None = None
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        self.count += 1
        if self._event is not None:
            self._event.set()
            self._event = None
        if self.leading is not None:
            # This only wakes the waiter, and spares each wait a cancel scope.
            notify_closing(self.leading)
            self.leading = None

    async def wait(self) -> None:
        """Sleep until the next ``notify``, leaving the polling to others."""
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()


class Reaper(Protocol):
    """The owner of a queue pair."""

    queue: QueuePair
    #: Neither armed nor on the poll list. Whoever posts to it must ``watch`` or ``wait``.
    dormant: bool
    ended: bool

    @property
    def expected(self) -> Sized:
        """The completions that are outstanding."""

    def reap(self) -> bool:
        """Poll the queue pair, dispatch its completions, and say whether there were any."""


class Pump:
    """Attends one channel, and reaps the queue pairs that report on it."""

    def __init__(
        self, channel: Channel, spin: float, on_link_event: Callable[[LinkEvent], None]
    ) -> None:
        self._fetch = channel.fetch
        self._descriptor = channel.fileno()
        self._spin = spin
        self._on_link_event = on_link_event
        self._gate = select.epoll()
        self._gate.register(self._descriptor, select.EPOLLIN)
        self._reapers: dict[object, Reaper] = {}
        self._poll_list: dict[Reaper, None] = {}
        self._spinning = False
        self._led = False
        self._quickest_checkpoint = inf
        #: A count by which a leader notices that others have begun to wait.
        self._waits = 0
        #: How many waits are still to go without a spin, and how many after the next vain one.
        self._rest = 0
        self._next_rest = 0
        self._stopped = False

    def add(self, reaper: Reaper) -> None:
        self._reapers[reaper.queue] = reaper

    def remove(self, reaper: Reaper) -> None:
        del self._reapers[reaper.queue]
        self._poll_list.pop(reaper, None)

    def watch(self, reaper: Reaper) -> None:
        """Make sure that what has been posted to a dormant queue pair will be reaped."""
        if reaper.dormant and reaper.queue in self._reapers:
            reaper.dormant = False
            self._poll_list[reaper] = None
            if not self._spinning:
                self._settle()

    async def run(self) -> None:
        # Cancelled tasks still wait for their completions, so only stop() ends this.
        with anyio.CancelScope(shield=True):
            while not self._stopped:
                try:
                    await wait_readable(self._gate)
                except ClosedResourceError:
                    return
                if not self._stopped:
                    self._collect()
                    self._settle()

    def stop(self) -> None:
        self._stopped = True
        notify_closing(self._gate)

    def after_fork(self) -> None:
        """Leave the channel and its queue pairs to the parent."""
        self._stopped = True
        self._fetch = tuple
        self.wait = self.checkpoint = refuse_inherited  # type: ignore[assignment, method-assign]
        self._poll_list.clear()
        for reaper in self._reapers.values():
            reaper.ended = True
        if not self._gate.closed:
            # The event loop's epoll set is shared too, and must not lose the parent's entries.
            blank([self._gate.fileno(), self._descriptor])

    def close(self) -> None:
        self._gate.close()

    async def wait(self, signal: Signal, reaper: Reaper) -> None:
        """Wait for the next ``signal.notify()``, which ``reaper`` should bring. A checkpoint."""
        seen = signal.count
        if self._spin and not (self._spinning or self._rest):
            self._waits += 1
            await self._spin_for(signal, reaper)
        else:
            self.watch(reaper)
            if signal.count != seen:
                await checkpoint()
            elif not self._spinning:
                self._waits += 1
                self._rest = max(self._rest - 1, 0)
        if signal.count == seen and not (self._led or self._spinning):
            await self._lead(signal)
        if signal.count == seen:
            await signal.wait()

    async def checkpoint(self) -> None:
        """Be a checkpoint, in place of the pump's task, which costs more to wake than a poll."""
        if self._spinning or self._led or self._stopped or not self._spin:
            await checkpoint()
            return
        self._gate.modify(self._descriptor, 0)
        try:
            await checkpoint()
            if not self._stopped:
                self._collect()
        finally:
            self._leave()

    def _leave(self) -> None:
        """Stop attending the channel, and hand it to the leader or the pump's task."""
        if not self._stopped and not self._spinning:
            self._settle()
            if not self._led:
                self._gate.modify(self._descriptor, select.EPOLLIN)

    async def _spin_for(self, signal: Signal, reaper: Reaper) -> None:
        seen = signal.count
        if not self._led:
            self._gate.modify(self._descriptor, 0)
        self._spinning = True
        try:
            self.watch(reaper)
            # Not the event loop's clock, which a test may have stopped.
            now = perf_counter()
            deadline, limit = now + self._spin, now + _LONGEST_SPIN * self._spin
            while True:
                await checkpoint()
                if signal.count != seen:
                    return
                away = perf_counter() - now
                if away < self._quickest_checkpoint:
                    self._quickest_checkpoint = away
                if away > _BUSY_CHECKPOINT * self._quickest_checkpoint:
                    # Other tasks are at work, often on what the peer has yet to be sent.
                    deadline = min(deadline + away, limit)
                    polls = _ONE_POLL
                else:
                    polls = _POLLS_PER_CHECKPOINT
                for _ in polls:
                    if self._collect() or reaper.reap():
                        break
                    # The peer may need this very core in order to answer.
                    sched_yield()
                if (now := perf_counter()) > deadline:
                    self._rest = self._next_rest
                    self._next_rest = min(2 * self._next_rest + 1, _LONGEST_REST)
                    return
                if signal.count != seen:
                    self._next_rest = 0
                    return
        finally:
            self._spinning = False
            self._leave()

    async def _lead(self, signal: Signal) -> None:
        """Sleep on the channel itself, until ``signal`` is notified or others wait too."""
        seen = signal.count
        waits = self._waits
        self._gate.modify(self._descriptor, 0)
        self._led = True
        try:
            # Once other tasks wait too, each of their messages would wake this one for nothing.
            while self._waits == waits:
                signal.leading = self._descriptor
                try:
                    await wait_readable(self._descriptor)
                except ClosedResourceError:
                    return
                finally:
                    signal.leading = None
                if signal.count != seen:
                    return
                self._collect()
                self._settle()
                if signal.count != seen:
                    return
        finally:
            self._led = False
            if not self._stopped and not self._spinning:
                self._gate.modify(self._descriptor, select.EPOLLIN)

    def _collect(self) -> bool:
        """Fetch, reap the poll list, and say whether either brought anything."""
        found = False
        for news in self._fetch():
            found = True
            if type(news) is LinkEvent:
                self._on_link_event(news)
            elif (reaper := self._reapers.get(news)) is not None:
                reaper.dormant = False
                self._poll_list[reaper] = None
        if self._poll_list:
            for reaper in tuple(self._poll_list):
                found |= reaper.reap()
        return found

    def _settle(self) -> None:
        """Empty the poll list, leaving each queue pair armed or dormant."""
        while self._poll_list:
            reaper, _ = self._poll_list.popitem()
            if reaper.expected:
                reaper.queue.arm()
                reaper.reap()
            else:
                reaper.dormant = True
