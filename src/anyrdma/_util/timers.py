"""Coarse timers, all served by one task."""

from __future__ import annotations

import math
from collections.abc import Callable

import anyio

from .interrupts import defers_ctrl_c
from .peer_log import logger

Callback = Callable[[], None]


class Timers:
    """Callbacks, each due at most once. ``clock`` is the event loop's."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._due: dict[float, dict[Callback, None]] = {}
        self._deadlines: dict[Callback, float] = {}
        #: Its deadline is when ``run`` next wakes.
        self._sleep = anyio.CancelScope()
        self._stopped = False

    def call_later(self, delay: float, callback: Callback) -> None:
        """Call ``callback`` once, up to an eighth late. This replaces its earlier timer."""
        self.cancel(callback)
        if (deadline := self._deadline_after(delay)) == math.inf:
            return
        self._deadlines[callback] = deadline
        self._due.setdefault(deadline, {})[callback] = None
        if deadline < self._sleep.deadline:
            self._sleep.deadline = deadline

    def call_sooner(self, delay: float, callback: Callback) -> None:
        """As ``call_later``, unless the callback is due before that anyway."""
        if self._deadline_after(delay) < self._deadlines.get(callback, math.inf):
            self.call_later(delay, callback)

    def _deadline_after(self, delay: float) -> float:
        if delay == math.inf:
            return delay
        # Rounding lets the timers of a thousand idle streams share a few wake-ups.
        grain = delay / 8
        return math.ceil((self._clock() + delay) / grain) * grain

    def cancel(self, callback: Callback) -> None:
        deadline = self._deadlines.pop(callback, None)
        if deadline is not None:
            del self._due[deadline][callback]
            if not self._due[deadline]:
                del self._due[deadline]

    @property
    def next_deadline(self) -> float:
        return min(self._due, default=math.inf)

    def call_due(self) -> None:
        """Call what is due, earliest first."""
        now = self._clock()
        while not self._stopped and (deadline := self.next_deadline) <= now:
            # A callback may cancel others, so each is looked up only when its turn comes.
            while not self._stopped and (callbacks := self._due.get(deadline)):
                callback = next(iter(callbacks))
                self.cancel(callback)
                try:
                    callback()
                except Exception:
                    logger.exception("a timer failed unexpectedly")

    @defers_ctrl_c
    async def run(self) -> None:
        while not self._stopped:
            with anyio.CancelScope(deadline=self.next_deadline, shield=True) as self._sleep:
                await anyio.sleep_forever()
            self.call_due()

    def stop(self) -> None:
        self._stopped = True
        self._sleep.cancel()
