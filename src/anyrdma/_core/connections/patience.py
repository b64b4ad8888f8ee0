"""Timeouts that blame a peer only for its own silence.

When our own event loop has stalled, a plain timer fires before the peer's answer is read, or even
before we have asked. So a timeout is counted in steps, of which a stall uses up only one, and
after the last we look at what has arrived.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Final

import anyio

from ..running.reactor import Reactor
from ..running.runtime import Runtime
from .queue_pair import ManagedQueuePair

_STEPS: Final = 8


class Countdown:
    """Calls ``on_expiry`` after ``timeout`` seconds, unless it is cancelled first."""

    def __init__(
        self, runtime: Runtime, reactor: Reactor, timeout: float, on_expiry: Callable[[], None]
    ) -> None:
        self._runtime = runtime
        self._reactor = reactor
        self._step = timeout / _STEPS
        self._steps_left = _STEPS
        self._on_expiry: Callable[[], None] | None = on_expiry
        self._start_step()

    def _start_step(self) -> None:
        self._due = self._runtime.loop.time() + self._step
        self._runtime.timers.call_later(self._step, self._end_step)

    def _end_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left:
            self._start_step()
            return
        self._reactor.catch_up(self._due)
        on_expiry, self._on_expiry = self._on_expiry, None
        if on_expiry is not None:
            on_expiry()

    def cancel(self) -> None:
        self._on_expiry = None
        self._runtime.timers.cancel(self._end_step)


async def wait_for_peer(
    qp: ManagedQueuePair,
    seconds: float,
    done: Callable[[], bool],
    wait: Callable[[], Awaitable[object]],
    *,
    shield: bool = False,
) -> bool:
    """Call ``wait`` until ``done``, and say whether that came in time.

    This does without the fabric's timers, since it must end even if their task has been cancelled.
    """
    if not seconds:
        return done()
    for _ in range(_STEPS):
        with anyio.move_on_after(seconds / _STEPS, shield=shield) as step:
            while not done():
                await wait()
            return True
    qp.reactor.catch_up(step.deadline)
    qp.reap()
    return done()
