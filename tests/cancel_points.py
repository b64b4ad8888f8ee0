"""Cancels a call at a chosen checkpoint, by counting the times that it suspends."""

import asyncio
import types
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.lowlevel import checkpoint

METHODS = ("scope", "task", "task-repeatedly")
BACKENDS = {"asyncio": "asyncio", "uvloop": ("asyncio", {"use_uvloop": True}), "trio": "trio"}


def _loops_with(methods):
    """Pair each event loop with the methods that it has: trio has no ``Task.cancel()``."""
    for loop in BACKENDS:
        for method in methods:
            if method == "scope" or loop != "trio":
                yield loop, method


def cancelling_by(*methods):
    """Run a test for each event loop, with each ``method`` that it has."""
    cases = [
        pytest.param(BACKENDS[loop], method, id=f"{loop}-{method}")
        for loop, method in _loops_with(methods)
    ]
    return pytest.mark.parametrize(("anyio_backend", "method"), cases)


def in_every_way(operations, in_the_lab):
    """Run a test for each operation, event loop and method.

    The lab runs only what ``in_the_lab`` lists under a method, and on one event loop.
    """
    cases = []
    for operation in operations:
        for loop, method in _loops_with(METHODS):
            lab_loop = "trio" if method == "scope" else "asyncio"
            chosen = loop == lab_loop and operation in in_the_lab.get(method, ())
            name = f"{operation.__name__}-{loop}-{method}"
            marks = [] if chosen else [pytest.mark.host]
            cases.append(pytest.param(operation, BACKENDS[loop], method, id=name, marks=marks))
    return pytest.mark.parametrize(("operation", "anyio_backend", "method"), cases)


@asynccontextmanager
async def meanwhile(function, *args):
    """Make a call once the body has had the time to block, and wait for both."""

    async def later():
        for _ in range(6):
            await checkpoint()
        await function(*args)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(later)
        yield tasks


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
