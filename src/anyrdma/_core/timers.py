"""Coarse timers, all served by one task."""

from __future__ import annotations

import math
from collections.abc import Callable

import anyio

Callback = Callable[[], None]


class Timers:
    def __init__(self) -> None:
        self._due: dict[float, dict[Callback, None]] = {}
        self._deadlines: dict[Callback, float] = {}
        self._sleep = anyio.CancelScope()
        self._stopped = False

    def call_later(self, delay: float, callback: Callback) -> None:
        """Call ``callback`` once, up to an eighth late. This replaces its earlier timer."""
        self.cancel(callback)
        if delay == math.inf:
            return
        # Rounding lets the timers of a thousand idle streams share a few wake-ups.
        grain = delay / 8
        deadline = math.ceil((anyio.current_time() + delay) / grain) * grain
        self._deadlines[callback] = deadline
        self._due.setdefault(deadline, {})[callback] = None
        if deadline < self._sleep.deadline:
            self._sleep.deadline = deadline

    def call_sooner(self, delay: float, callback: Callback) -> None:
        """As ``call_later``, unless the callback is due before that anyway."""
        if anyio.current_time() + delay < self._deadlines.get(callback, math.inf):
            self.call_later(delay, callback)

    def cancel(self, callback: Callback) -> None:
        deadline = self._deadlines.pop(callback, None)
        if deadline is not None:
            del self._due[deadline][callback]
            if not self._due[deadline]:
                del self._due[deadline]

    async def run(self) -> None:
        while not self._stopped:
            deadline = min(self._due, default=math.inf)
            with anyio.CancelScope(deadline=deadline, shield=True) as self._sleep:
                await anyio.sleep_forever()
            deadline = self._sleep.deadline
            self._sleep = anyio.CancelScope()
            while not self._stopped and (callbacks := self._due.get(deadline)):
                callback = next(iter(callbacks))
                self.cancel(callback)
                callback()

    def stop(self) -> None:
        self._stopped = True
        self._sleep.cancel()
