"""Tasks that stand in for the kernel and the event loop, and so are hidden from the program.

Programs cancel or await all of ``asyncio.all_tasks()`` at shutdown, and expect their connections to
go on working. So these tasks are left out of it, and end with ``loop.shutdown_asyncgens()``, which
``asyncio.run`` calls once the program's own tasks have ended.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import sys
import threading
import types
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, cast

from .._util.exiting import call_at_childs_end, exit_error

#: More than the number of times that any of our tasks waits while it unwinds.
_MOST_WAITS = 32
#: In seconds. At the program's end, another thread's loop is given up if it is blocked this long.
_BLOCKED = 10.0
#: In seconds. At the program's end, each loop is run or awaited this long before the next.
_TURN = 0.005


class _HiddenTasks:
    """Those of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.running: set[asyncio.Task[Any]] = set()
        #: The tasks of connections, each with what closes it as a kernel would at an exit.
        self.lingering: dict[asyncio.Task[Any], Callable[[bool], None]] = {}
        self._loop = loop
        #: The last process to make a connection here. A forked child leaves its parent's alone.
        self.process = os.getpid()
        self._cancel_finalizer = call_at_childs_end(_end_loops)
        # Its first step makes it known to the loop, which holds it only weakly.
        self._guard = self._end_at_shutdown()
        with suppress(StopIteration):
            self._guard.asend(None).send(None)

    def forget(self, task: asyncio.Task[Any]) -> None:
        self.running.discard(task)
        self.lingering.pop(task, None)

    async def _end_at_shutdown(self) -> AsyncGenerator[None, None]:
        with suppress(GeneratorExit):
            yield
        if self.running:
            # The loop is closing the program's generators too, and those may write. Each has
            # begun after one turn.
            await asyncio.sleep(0)
            others = asyncio.all_tasks() - {asyncio.current_task()}
            if closing := [task for task in others if _closes_a_generator(task)]:
                await asyncio.wait(closing)
        await self.end()

    async def end(self, *, is_exiting: bool = False) -> None:
        try:
            # This runs while the exception that ends the program, if any, is being handled.
            if self.lingering and not isinstance(sys.exception(), KeyboardInterrupt):
                for close in list(self.lingering.values()):
                    close(is_exiting)
                await asyncio.wait(list(self.lingering))
        finally:
            while self.running:
                for task in self.running:
                    task.cancel()
                await asyncio.wait(self.running)
            _by_loop.pop(self._loop, None)
            self._cancel_finalizer()

    def abandon(self) -> None:
        """Unwind the tasks without their loop, which frees their ports and descriptors."""
        tasks, self.running, self.lingering = self.running, set(), {}
        self._cancel_finalizer()
        # Whatever needs the loop fails here, and there is nobody left to tell.
        for task in tasks:
            cast(Any, task)._log_destroy_pending = False
            with suppress(RuntimeError):
                task.cancel()
        for task in tasks:
            with suppress(Exception, asyncio.CancelledError):
                for _ in range(_MOST_WAITS):
                    cast(Coroutine[Any, Any, Any], task.get_coro()).throw(asyncio.CancelledError())
        with suppress(StopIteration, RuntimeError):
            self._guard.aclose().send(None)


_by_loop: dict[asyncio.AbstractEventLoop, _HiddenTasks] = {}


def _closes_a_generator(task: asyncio.Task[Any]) -> bool:
    # A task factory may have wrapped it in coroutines of its own.
    awaited: object = task.get_coro()
    while isinstance(awaited, types.CoroutineType):
        awaited = awaited.cr_await
    # The standard library has no public name for the type of what ``aclose()`` returns.
    return type(awaited).__name__ == "async_generator_athrow"


def abandon_closed_loops() -> None:
    """Clear up after loops that were closed without ``shutdown_asyncgens``."""
    for loop in list(_by_loop):
        if loop.is_closed() and (tasks := _by_loop.pop(loop, None)) is not None:
            tasks.abandon()


def finish(loop: asyncio.AbstractEventLoop) -> None:
    """Run a stopped loop until its connections have sent what they hold, and its tasks are over."""
    # Only one loop can run at a time.
    if (tasks := _by_loop.get(loop)) is not None and asyncio._get_running_loop() is None:
        ending = loop.create_task(tasks.end())
        ending.add_done_callback(lambda _: loop.stop())
        # A ``stop`` that the program has left behind ends a run early.
        while not ending.done():
            loop.run_forever()


@atexit.register
def _end_loops() -> None:
    """Close the connections of the loops that the program has not shut down."""
    own = {loop: tasks for loop, tasks in _by_loop.copy().items() if tasks.process == os.getpid()}
    if not isinstance(exit_error(), KeyboardInterrupt):
        endings = {
            loop: asyncio.run_coroutine_threadsafe(tasks.end(is_exiting=True), loop)
            for loop, tasks in own.items()
            if tasks.lingering and not loop.is_closed()
        }
        # They take turns, because a connection may lead from one of them to another.
        while endings:
            endings = {loop: end for loop, end in endings.items() if _needs_more_turns(loop, end)}
    for loop, tasks in own.items():
        if not loop.is_running():
            tasks.abandon()


def _needs_more_turns(loop: asyncio.AbstractEventLoop, ending: Future[None]) -> bool:
    """Give ``loop`` one turn, and say whether ``ending`` is still worth waiting for."""
    if loop.is_running():
        return not wait([ending], _TURN).done and _is_turning(loop)
    if loop.is_closed():
        return False
    timer = loop.call_later(_TURN, loop.stop)
    loop.run_forever()
    # If the program's own ``stop`` came first, ours must not cut a later run short.
    timer.cancel()
    return not ending.done()


def _is_turning(loop: asyncio.AbstractEventLoop) -> bool:
    turned = threading.Event()
    try:
        loop.call_soon_threadsafe(turned.set)
    except RuntimeError:  # Its thread has closed it.
        return False
    return turned.wait(_BLOCKED)


def _hidden_task(
    loop: asyncio.AbstractEventLoop, coroutine: Any, **settings: Any
) -> asyncio.Task[Any]:
    if loop not in _by_loop:
        abandon_closed_loops()
        _by_loop[loop] = _HiddenTasks(loop)
    task = asyncio.Task(coroutine, loop=loop, **settings)
    asyncio._unregister_task(task)
    _by_loop[loop].running.add(task)
    task.add_done_callback(_by_loop[loop].forget)
    return task


def spawn(coroutine: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    return _hidden_task(asyncio.get_running_loop(), coroutine, name=f"anyrdma {name}")


def linger(task: asyncio.Task[Any], close: Callable[[bool], None]) -> None:
    """Should the loop shut down, call ``close`` and let ``task`` end by itself.

    ``close`` is told whether the cause is the program's end.
    """
    if (tasks := _by_loop.get(task.get_loop())) is not None and task in tasks.running:
        tasks.lingering[task], tasks.process = close, os.getpid()


@types.coroutine
def hiding_children(coroutine: Coroutine[Any, Any, None]) -> Generator[Any, None, None]:
    """Await ``coroutine``, and hide the tasks and the asynchronous generators that it starts.

    The loop would otherwise close those generators at shutdown, from another task.
    """
    loop = asyncio.get_running_loop()
    thrown: BaseException | None = None
    while True:
        factory, hooks = loop.get_task_factory(), sys.get_asyncgen_hooks()
        loop.set_task_factory(_hidden_task)
        sys.set_asyncgen_hooks(None, None)
        try:
            awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
        except StopIteration:
            return
        finally:
            thrown = None
            sys.set_asyncgen_hooks(*hooks)
            loop.set_task_factory(factory)
        try:
            yield awaited
        except BaseException as error:
            thrown = error


@contextmanager
def as_if_running(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Let a call that comes between two runs of ``loop`` use anyio, which needs a running one."""
    if loop.is_running() or asyncio._get_running_loop() is not None:
        yield
        return
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(None)
