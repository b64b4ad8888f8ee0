"""Waiting on asyncio, where a descriptor stays registered and a callback serves it.

Registering for each wait would be slow for ``soft`` above all. Its descriptor is an epoll set, and
whenever one is added to another the kernel walks through every socket in it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint_if_cancelled

from ..._util.forking import blank
from ..._util.signals import Signal
from .event_loop import EventLoop


def running_loop() -> EventLoop:
    checkpoint = partial(asyncio.sleep, 0)
    loop, thread = asyncio.get_running_loop(), get_ident()

    def identify() -> object:
        try:
            return asyncio.get_running_loop()
        except RuntimeError:
            # The loop's own thread may make synchronous calls between two runs of it.
            return loop if get_ident() == thread and not _has_other_loop() else None

    return EventLoop(
        identify=identify,
        identity=loop,
        time=loop.time,
        checkpoint=checkpoint,
        checkpoint_if_cancelled=checkpoint_if_cancelled,
        let_others_run=checkpoint,
        before_work=checkpoint,
        after_prompt_work=None,
        watch=AsyncioWatcher,
        starting_task=partial(_using_factory, loop, loop.get_task_factory()),
    )


@contextmanager
def _using_factory(loop: asyncio.AbstractEventLoop, factory: Any) -> Iterator[None]:
    """Use the task factory that the fabric opened with. ``anyrdma.asyncio`` hides tasks with it."""
    current = loop.get_task_factory()
    loop.set_task_factory(factory)
    try:
        yield
    finally:
        loop.set_task_factory(current)


def _has_other_loop() -> bool:
    try:
        anyio.current_time()
    except anyio.NoEventLoopError:
        return False
    return True


class AsyncioWatcher:
    """The function runs outside any task, where anyio cannot tell which library is running."""

    def __init__(self, tasks: TaskGroup, descriptor: int, on_readable: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._descriptor = descriptor
        self._stopped = False
        self._loop.add_reader(descriptor, on_readable)

    def sleep(self, signal: Signal) -> Awaitable[object]:
        return signal.wait(asyncio.Event)

    def pause(self) -> None:
        """Do nothing: a callback that finds no work costs less than registering again."""

    resume = close = pause

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._loop.remove_reader(self._descriptor)

    def after_fork(self) -> None:
        if not self._stopped:
            self._stopped = True
            # The event loop's epoll set is shared too, and must not lose the parent's entry.
            blank([self._descriptor])
