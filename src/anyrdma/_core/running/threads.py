"""Blocking calls whose clean-up must happen, whatever becomes of the tasks around them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from ..._util.event_loop import EventLoop
from ..._util.interrupts import defers_ctrl_c


class _Job:
    def __init__(self, function: Callable[[], None], then: Callable[[], None]) -> None:
        self._function = function
        self.then = then
        self._lock = threading.Lock()
        self._started = False

    def run_once(self) -> None:
        """Run the function, or else wait for the thread that has started it."""
        with self._lock:
            if not self._started:
                self._started = True
                self._function()


class ThreadJobs:
    """Runs each function in a thread, and afterwards its ``then`` in the event loop's thread.

    asyncio's ``Task.cancel()`` goes through shields, and can stop a task before it has begun. Both
    calls then happen all the same, at the price of blocking the event loop.
    """

    def __init__(self, loop: EventLoop, tasks: TaskGroup) -> None:
        self._loop = loop
        self._tasks = tasks
        self._unfinished: dict[_Job, Coroutine[None, None, None]] = {}

    def start(self, function: Callable[[], None], then: Callable[[], None]) -> None:
        job = _Job(function, then)
        self._unfinished[job] = coroutine = self._run(job)
        with self._loop.starting_task():
            self._tasks.start_soon(lambda: coroutine, name="anyrdma worker")

    @defers_ctrl_c
    async def _run(self, job: _Job) -> None:
        try:
            # RuntimeError means that no thread could be started.
            with anyio.CancelScope(shield=True), suppress(RuntimeError):
                await anyio.to_thread.run_sync(job.run_once)
        finally:
            self._finish(job)

    def _finish(self, job: _Job) -> None:
        if job in self._unfinished:
            del self._unfinished[job]
            try:
                job.run_once()
            finally:
                job.then()

    def finish_all(self) -> None:
        """Finish the jobs whose tasks never ran."""
        for job, coroutine in list(self._unfinished.items()):
            coroutine.close()
            self._finish(job)

    def after_fork(self) -> None:
        """Forget the jobs, whose threads the child lacks."""
        self._unfinished.clear()
