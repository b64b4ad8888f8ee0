"""Telling waiting tasks that something has changed."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Protocol

import anyio


class Event(Protocol):
    """An event of anyio, asyncio or trio."""

    def set(self) -> None: ...
    def wait(self) -> Awaitable[object]: ...


class Signal:
    """Tells any number of tasks that what they wait for may have changed.

    It is a condition variable without the lock, which tasks on one event loop do not need.
    """

    __slots__ = ("_event", "count", "wake")

    def __init__(self) -> None:
        #: How often it has been notified, for a task that polls instead of sleeping.
        self.count = 0
        #: Wakes the one waiter, if any, that sleeps on something other than this signal.
        self.wake: Callable[[], None] | None = None
        self._event: Event | None = None

    def notify(self) -> None:
        self.count += 1
        if self._event is not None:
            self._event.set()
            self._event = None
        if self.wake is not None:
            self.wake()
            self.wake = None

    def wait(self, new_event: Callable[[], Event] = anyio.Event) -> Awaitable[object]:
        """Sleep until the next ``notify``. Await the result at once."""
        if self._event is None:
            self._event = new_event()
        return self._event.wait()


class WaitingLine:
    """Tasks that wait in turn, so that the cost of waking or cancelling one is always the same.

    A signal wakes all its waiters, and asyncio searches through them for one that is cancelled.
    Here each has a signal of its own. As with a signal, a woken task must look again.
    """

    __slots__ = ("_signals",)

    def __init__(self) -> None:
        self._signals: OrderedDict[Signal, None] = OrderedDict()

    def notify_one(self) -> None:
        """Wake the task that has waited longest."""
        if self._signals:
            signal, _ = self._signals.popitem(last=False)
            signal.notify()

    def notify_all(self) -> None:
        while self._signals:
            self.notify_one()

    async def wait(self, sleep: Callable[[Signal], Awaitable[object]] = Signal.wait) -> None:
        """Join the line, and ``sleep``. A task that is woken but raises passes its turn on."""
        signal = Signal()
        self._signals[signal] = None
        try:
            await sleep(signal)
        except GeneratorExit:
            raise
        except BaseException:
            if signal.count:
                self.notify_one()
            raise
        finally:
            self._signals.pop(signal, None)
