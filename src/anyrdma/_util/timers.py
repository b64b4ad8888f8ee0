"""Timers that are all served by one task, and so are cheap to set and to cancel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Final

import anyio

from .interrupts import defers_ctrl_c
from .peer_log import logger

Callback = Callable[[], None]

#: ``call_later`` takes up to this many times its delay.
LATEST: Final = 9 / 8


class Timers:
    """Callbacks, each due at most once. ``clock`` is the event loop's.

    With ``shield``, only :meth:`stop` ends :meth:`run`, so timers work while their owner closes.
    """

    def __init__(self, clock: Callable[[], float], *, shield: bool = True) -> None:
        self._shield = shield
        self.clock = clock
        self._due: dict[float, dict[Callback, None]] = {}
        self._deadlines: dict[Callback, float] = {}
        #: Its deadline is when ``run`` next wakes.
        self._sleep = anyio.CancelScope()
        self._stopped = False

    def call_later(self, delay: float, callback: Callback) -> None:
        """Call ``callback`` once, up to an eighth late. This replaces its earlier timer."""
        self.call_at(self._deadline_after(delay), callback)

    def call_at(self, deadline: float, callback: Callback) -> None:
        self.cancel(callback)
        if deadline == math.inf:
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
        grain = delay * (LATEST - 1)
        return math.ceil((self.clock() + delay) / grain) * grain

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
        now = self.clock()
        for deadline in sorted([each for each in self._due if each <= now]):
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
            with anyio.CancelScope(deadline=self.next_deadline, shield=self._shield) as self._sleep:
                await anyio.sleep_forever()
            self.call_due()

    def stop(self) -> None:
        self._stopped = True
        self._sleep.cancel()
