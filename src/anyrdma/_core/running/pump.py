"""Waiting for a provider's channel, and sleeping on it as seldom as can be.

A sleep costs as much as several checkpoints, and waking one task so that it can wake another
costs more still. So the channel is served by the first of these that there is:

1. A task that is awake in the pump. It polls whenever it has let the others run: once in
   ``checkpoint``, and for a short while, a *spin*, if it has something to wait for.
2. The *leader*: a task that has to sleep anyway, and so does that on the channel. Any others sleep
   on their signals.
3. A background task.

Whoever calls in here protects itself from Ctrl-C: see ``interrupts.py``.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from math import inf
from time import perf_counter
from typing import Final

from anyio.abc import TaskGroup

from ..._model.provider import Channel, LinkEvent
from ..._util.event_loop import EventLoop
from ..._util.forking import refuse_inherited
from ..._util.signals import Signal
from ..._util.timers import Timers
from .polling import CompletionSource, Poller
from .sleeping import Sleepers

#: After spins that found nothing, at most this many waits in a row go without a spin.
_LONGEST_BACKOFF: Final = 64
#: A checkpoint costs about as much as this many polls, and nothing is noticed during it.
_POLLS_PER_CHECKPOINT: Final = 8
#: A checkpoint that takes this many times as long as the quickest has run other tasks.
_BUSY_CHECKPOINT: Final = 3
#: Their time is added to a spin, up to this many times its length.
_LONGEST_SPIN: Final = 4


class Pump:
    """Serves one channel.

    :param clock: times the spins. It is not the event loop's, which a test may have stopped.
    """

    def __init__(
        self,
        loop: EventLoop,
        tasks: TaskGroup,
        timers: Timers,
        channel: Channel,
        spin: float,
        on_link_event: Callable[[LinkEvent], None],
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self.poller = Poller(channel, on_link_event, timers if spin else None)
        self.sleepers = Sleepers(loop, tasks, channel, self.poller)
        self._loop = loop
        self._shut_gate, self._open_gate = self.sleepers.shut_gate, self.sleepers.open_gate
        #: How many tasks are polling or leading. The gate is open while there are none.
        self._attendants = 0
        self._gate_is_shut = False
        #: Whether another task has begun to wait since the leader did.
        self._joined = False
        self._stopped = False
        self._inherited = False

        self._spin = spin
        self._clock = clock
        self._spinning = False
        self._quickest_checkpoint = inf
        #: How many waits are still to go without a spin.
        self._spins_to_skip = 0
        #: What that is set to if the next spin finds nothing. It doubles each time.
        self._backoff = 0

    def checkpoint(self, source: CompletionSource) -> Awaitable[None]:
        """Be a checkpoint. Where polling is allowed, poll too, so that no task is woken to."""
        return self._checkpoint_and_poll(source) if self._spin else self._loop.checkpoint()

    async def _checkpoint_and_poll(self, source: CompletionSource) -> None:
        poller = self.poller
        polls = poller.polls
        self._attend(source)
        try:
            await self._loop.checkpoint()
            if poller.polls == polls:
                poller.poll()
        finally:
            try:
                poller.end(True)
            finally:
                self._leave()

    async def wait(self, signal: Signal, source: CompletionSource | None = None) -> None:
        """Wait for the next ``signal.notify()``, which ``source`` should bring. A checkpoint."""
        poller = self.poller
        seen, has_yielded = signal.count, False
        self._joined = True
        self._attend(source)
        try:
            try:
                poller.watch(source)
                if signal.count == seen and self._may_spin():
                    await self._spin_until_notified(signal, seen, source)
                    has_yielded = True
                elif self._attendants == 1 or poller.is_listed(source):
                    # Otherwise a look is a system call, for what the other task is about to find.
                    poller.look(source)
                    if signal.count != seen:
                        await self._loop.checkpoint()
                        return
            finally:
                poller.end(signal.count != seen)
            if signal.count == seen and self._attendants == 1 and not self._stopped:
                await self._lead(signal, seen, source)
                has_yielded = True
        finally:
            self._leave()
        if signal.count == seen:
            poller.note_sleepers(source, 1)
            try:
                await signal.wait(self._loop.new_event)
            finally:
                poller.note_sleepers(source, -1)
        elif not has_yielded:
            await self._loop.checkpoint()

    async def _lead(self, signal: Signal, seen: int, source: CompletionSource | None) -> None:
        self._joined = False
        self._set_gate(True)
        self.poller.note_sleepers(source, 1)
        try:
            # Once other tasks wait too, each of their messages would wake this one for nothing.
            while signal.count == seen and not (self._joined or self._stopped):
                await self.sleepers.lead(signal)
        finally:
            self.poller.note_sleepers(source, -1)

    def _may_spin(self) -> bool:
        if self._spinning or not self._spin:
            return False
        self._spins_to_skip -= 1
        return self._spins_to_skip < 0

    def poll_briefly(self, source: CompletionSource) -> bool:
        """Reap what ``source`` completes within a few polls, and say whether it did.

        A device answers sooner than a checkpoint would end. But polling holds up other tasks, so
        it is only for one that is alone, and whose recent spins have succeeded.
        """
        if source.reap():
            return True
        if not self._spin or self._attendants or self._backoff or len(source.expected) > 1:
            return False
        return self.poller.reap_soon(_POLLS_PER_CHECKPOINT, source)

    async def _spin_until_notified(
        self, signal: Signal, seen: int, source: CompletionSource | None
    ) -> None:
        """Poll until ``signal`` has moved on from ``seen``, or the time for a spin is up."""
        clock = self._clock
        now = clock()
        deadline, limit = now + self._spin, now + _LONGEST_SPIN * self._spin
        self._spinning = True
        try:
            while signal.count == seen:
                await self._loop.checkpoint()
                if signal.count != seen:
                    break
                away, polls = clock() - now, _POLLS_PER_CHECKPOINT
                if away < self._quickest_checkpoint:
                    self._quickest_checkpoint = away
                elif away > _BUSY_CHECKPOINT * self._quickest_checkpoint:
                    # Other tasks are at work, often on the very request that the peer is to answer.
                    deadline, polls = min(deadline + away, limit), 1
                self.poller.spin(polls, source)
                if (now := clock()) > deadline:
                    self._spins_to_skip = self._backoff
                    self._backoff = min(2 * self._backoff + 1, _LONGEST_BACKOFF)
                    return
            self._backoff = 0
        finally:
            self._spinning = False

    def _attend(self, source: CompletionSource | None) -> None:
        """Begin to poll."""
        if self._inherited:
            refuse_inherited()
        # A listed queue pair raises no events, so it could not wake the background task anyway.
        if not self.poller.is_listed(source):
            self._set_gate(True)
        self._attendants += 1
        self.poller.begin()

    def _leave(self) -> None:
        self._attendants -= 1
        if not self._attendants:
            self._set_gate(False)

    def _set_gate(self, shut: bool) -> None:
        if shut != self._gate_is_shut and not self._stopped:
            (self._shut_gate if shut else self._open_gate)()
            self._gate_is_shut = shut

    def stop(self) -> None:
        self._stopped = True
        self.poller.stop()
        self.sleepers.stop()

    def after_fork(self) -> None:
        """Leave the channel and its queue pairs to the parent."""
        self._stopped = self._inherited = True
        self.poller.after_fork()
        self.sleepers.after_fork()
