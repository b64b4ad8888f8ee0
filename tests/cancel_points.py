"""Cancels a call at a chosen checkpoint, by counting the times that it suspends."""

import asyncio
import types

import anyio

METHODS = ("scope", "task", "task-repeatedly")


class Cut:
    """``await cut(function, *args)`` makes a call, and cancels it at point number ``point``.

    Each suspension is a point. ``Task.cancel()`` can also land after the task has been woken and
    before it runs, so for that method the wake-up is a point too.
    """

    def __init__(self, method, point):
        self.method = method
        self.point = point
        #: Whether the call got as far as the point.
        self.reached = False
        #: Whether the call ended by being cancelled.
        self.cancelled = False
        self._passed = 0

    async def __call__(self, function, *args):
        """Return the call's result, or ``None`` if it was cancelled."""
        if self.method == "scope":
            with anyio.CancelScope() as scope:
                return await self._drive(function(*args), scope.cancel)
            self.cancelled = True
            return None

        async def call():
            return await self._drive(function(*args), task.cancel)

        task = asyncio.create_task(call())
        await asyncio.wait([task])
        try:
            # Fetching the exception also frees its traceback, and the buffers in its frames.
            result = task.result()
        except asyncio.CancelledError:
            result, self.cancelled = None, True
        assert self.cancelled == self.reached, "Task.cancel() was swallowed"
        return result

    def _is_due(self):
        self._passed += 1
        if self._passed == self.point + 1:
            self.reached = True
            return True
        return self.reached and self.method == "task-repeatedly"

    @types.coroutine
    def _drive(self, coroutine, cancel):
        resume, value = coroutine.send, None
        while True:
            try:
                request = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                del value
            if self._is_due():
                cancel()
            elif self.method != "scope" and asyncio.isfuture(request) and self._is_due():
                # Added before the task's own callback, so it runs first.
                request.add_done_callback(lambda _: cancel())
            try:
                resume, value = coroutine.send, (yield request)
            except BaseException as error:
                resume, value = coroutine.throw, error
