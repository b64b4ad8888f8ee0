"""Timeouts that blame a peer only for its own silence.

When our own event loop has stalled, a plain timer fires before the peer's answer is read, or even
before we have asked. So these timeouts are counted in steps, of which a stall uses up only one,
however long it lasts. After the last step, whatever has arrived is read before the peer is blamed.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Final, Protocol

import anyio

from .timers import LATEST, Timers

_FEWEST_STEPS: Final = 8


class Source(Protocol):
    """Where a peer's answer may be lying unread."""

    def catch_up(self, moment: float) -> None:
        """Dispatch all that had arrived by ``moment``."""


class Countdown:
    """Calls ``on_expiry`` after ``seconds``, unless it is cancelled first."""

    def __init__(
        self,
        timers: Timers,
        source: Source | None,
        seconds: float,
        on_expiry: Callable[[], None],
        longest_step: float = math.inf,
    ) -> None:
        self._timers = timers
        self._source = source
        self._step = min(seconds / _FEWEST_STEPS, longest_step)
        self._left = seconds
        self._on_expiry: Callable[[], None] | None = on_expiry
        self._start_step()

    def _start_step(self) -> None:
        self._started = self._timers.clock()
        self._timers.call_later(self._step, self._end_step)

    def _end_step(self) -> None:
        # A timer's usual lateness counts, or it would add up over many steps. A stall does not.
        self._left -= min(self._timers.clock() - self._started, self._step * LATEST)
        if self._left > self._step / 1000:  # Any less is an error of rounding.
            self._start_step()
            return
        if self._source is not None:
            self._source.catch_up(self._started + self._step)
        on_expiry, self._on_expiry = self._on_expiry, None
        if on_expiry is not None:
            on_expiry()

    def cancel(self) -> None:
        self._on_expiry = None
        self._timers.cancel(self._end_step)


async def wait_for_peer(
    source: Source | None,
    seconds: float,
    done: Callable[[], bool],
    wait: Callable[[], Awaitable[object]],
    *,
    shield: bool = False,
    steps: int = _FEWEST_STEPS,
) -> bool:
    """Call ``wait`` until ``done``, and say whether that came within ``seconds``.

    This does without :class:`Timers`, since it must end even if their task has been cancelled.
    """
    if not seconds:
        return done()
    for _ in range(steps):
        with anyio.move_on_after(seconds / steps, shield=shield) as step:
            while not done():
                await wait()
            return True
    if source is not None:
        source.catch_up(step.deadline)
    return done()
