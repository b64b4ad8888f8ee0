"""An event loop on a thread of its own, and futures that are safe to cancel at any stage.

Ctrl-C can raise in the caller's thread at the start of any function and after any call. So that
thread never holds a lock outside a plain ``with`` block if the loop's thread could need it.

A signal handler runs at the same points, and may wait for the loop's thread while the code that it
has interrupted stands still. So our own code takes no lock at all that the loop's thread needs. For
the locks that ``concurrent.futures`` takes, see :meth:`LoopThread.wait`.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextvars
import math
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

import anyio

from .exiting import call_at_childs_end, exit_error
from .fields import plain
from .scopes import background_tasks

_T = TypeVar("_T")

#: In seconds. A signal that comes just before a wait does not interrupt it, so none is longer.
_LONGEST_WAIT = 0.25
#: After this many such waits, a future's lock is taken to be held by code that cannot go on.
_MOST_LOCKED_WAITS = 4


#: What a task was waiting for when it was cancelled, so that a timeout can say so.
last_awaited: contextvars.ContextVar[str] = contextvars.ContextVar("last_awaited")


class _DeadlockError(RuntimeError):
    """A signal handler has interrupted code that holds a lock which the loop's thread needs."""


def seconds_in(timeout: float | None) -> float | None:
    seconds = plain(timeout)
    if seconds is None:
        return None
    if isinstance(seconds, int | float) and seconds >= 0:
        # A larger integer would overflow the clock, on the loop's thread.
        return min(seconds, sys.float_info.max)
    raise ValueError(f"timeout must be None or a number of seconds from 0 up, not {timeout!r}")


def scheduler() -> Callable[[Callable[[], object]], None]:
    """Return a way to have the running event loop call a function soon, if it still runs by then.

    It takes no lock, so any thread, finalizer or signal handler may use it.
    """
    process = os.getpid()
    schedule: Callable[[Callable[[], object]], object]
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        # A caller's own context may say that it is running under trio.
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        schedule = partial(loop.call_soon_threadsafe, context=context)
    else:
        import trio  # It is not installed unless the program uses it.

        schedule = trio.lowlevel.current_trio_token().run_sync_soon

    def call_soon(function: Callable[[], object]) -> None:
        if os.getpid() == process:
            with suppress(RuntimeError):
                schedule(function)

    return call_soon


class Latch:
    """An event that Ctrl-C cannot leave locked, as it can a ``threading.Event``."""

    def __init__(self) -> None:
        self.is_set = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        self.is_set = True
        self._lock.release()

    def wait(self, seconds: float = math.inf) -> bool:
        """Say whether it was set in time."""
        deadline = time.monotonic() + seconds
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            if self._lock.acquire(timeout=min(left, _LONGEST_WAIT)):
                self._lock.release()
        return self.is_set


def _hasten(how: Callable[[], object], wait: Callable[[], object]) -> None:
    """Call ``how`` and ``wait``. Ctrl-C is held back, since until then memory is not safe."""
    interruption = None
    while True:
        try:
            how()
            wait()
            break
        except (KeyboardInterrupt, SystemExit) as error:
            interruption = error
    if interruption is not None:
        raise interruption


class _Loop(asyncio.SelectorEventLoop):
    """Lets a ``SystemExit`` from a program's callback unwind the tasks, as any error would.

    asyncio would stop at once, and so leave the connections open with nobody to serve them.
    """

    def run_until_complete(self, future: Any) -> Any:
        task = asyncio.ensure_future(future, loop=self)
        while not task.done():
            with suppress(SystemExit):
                super().run_until_complete(task)
        return task.result()


class _Condition(threading.Condition):
    """Its ``with`` block is the lock's own. Otherwise Ctrl-C in ``done()`` could hang the loop."""

    __enter__ = property(lambda self: self._lock.__enter__)
    __exit__ = property(lambda self: self._lock.__exit__)


class Future(concurrent.futures.Future[_T]):
    """A call that is under way on an agent's thread. Its memory is safe once it is done."""

    def start_cancel(self) -> None:
        """Ask for the call to stop, and return at once, which ``cancel`` does not."""
        raise NotImplementedError


class Call(Future[_T]):
    """It is pending until its task has ended, so that ``cancel`` works for as long as that runs."""

    def __init__(
        self, thread: LoopThread[Any], function: Callable[..., Awaitable[_T]], *arguments: object
    ) -> None:
        super().__init__()
        self._condition = _Condition()
        self._thread = thread
        self._function: Callable[[], Awaitable[_T]] | None = partial(function, *arguments)
        self._seconds: float | None = None
        self._awaited = ""
        self._scope: anyio.CancelScope | None = None
        self._is_unwanted = False
        #: ``run`` takes its error from here. The traceback comes to refer to this call, so an error
        #: that the future kept would make a cycle, and so keep a dropped offer open.
        self._errors: list[Exception] | None = None
        #: With the latch, these tell the future's state without its lock.
        self._is_ending = self._is_cancelled = False
        self._ended = ended = Latch()

        def on_done(_: object) -> None:
            thread.settling = None
            ended.set()

        # This callback comes first, so that cancel() does not wait for the program's own.
        self.add_done_callback(on_done)

    def start(self) -> Call[_T]:
        """Run the function in a task. Tasks start in the order of these calls."""
        try:
            self._thread.submit(self)
        except BaseException:
            self._give_up()
            raise
        return self

    def run(self, timeout: float | None = None, awaited: str = "the call to finish") -> _T:
        """Return what the function does. Its own task keeps the time, so no late result is lost.

        :param awaited: goes into the error of a timeout, unless the task has set ``last_awaited``
        """
        try:
            self._awaited = awaited
            self._thread.check_caller()
            self._seconds = seconds_in(timeout)
            self._errors = []
            self._thread.submit(self)
            self._thread.wait(self._ended)
            if self._errors:
                raise self._errors.pop()
            return self.result()
        except BaseException as error:
            self._give_up()
            is_closed = isinstance(error, anyio.ClosedResourceError)
            if is_closed and self._thread.is_exiting and threading.current_thread().daemon:
                # The program is over, and this is how a thread ends without a traceback.
                raise SystemExit from None
            raise

    def _give_up(self) -> None:
        if self in self._thread.calls and not self._thread.has_ended:
            self.cancel()
        self._function = None

    def done(self) -> bool:
        if self._is_ending and not self._ended.is_set:
            # concurrent.futures.wait() may have said so already, and the latch is about to agree.
            with suppress(_DeadlockError):
                self._thread.wait(self._ended)
        return self._ended.is_set

    def cancelled(self) -> bool:
        return self.done() and self._is_cancelled

    def cancel(self) -> bool:
        """Stop the call, and return once its memory is safe. False means that it had finished."""
        if not self.done():
            thread = self._thread
            thread.check_caller()
            _hasten(partial(thread.call_soon, self._interrupt), partial(thread.wait, self._ended))
        return self.cancelled()

    def start_cancel(self) -> None:
        if not self._is_ending:
            self._thread.call_soon(self._interrupt)

    def result(self, timeout: float | None = None) -> _T:
        self._wait(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()

    def _wait(self, timeout: float | None) -> None:
        if not self.done():
            self._thread.check_caller()
            if not self._thread.wait(self._ended, math.inf if timeout is None else plain(timeout)):
                raise TimeoutError

    # The rest runs on the loop's thread.

    def spawn(self) -> None:
        if self._thread.has_stopped or self._is_ending:
            self.end()
            return
        self._scope = anyio.CancelScope()
        self._thread.tasks.start_soon(self._run, self._scope)

    def _interrupt(self) -> None:
        self._is_unwanted = True
        if self._scope is None:
            # Ctrl-C came half way through submit().
            self.end()
        else:
            self._scope.cancel()

    def _begin(self) -> Awaitable[_T]:
        # The arguments may be temporary views, which a traceback must not keep alive.
        function, self._function = self._function, None
        assert function is not None
        return function()

    async def _run(self, scope: anyio.CancelScope) -> None:
        timer = None
        if self._seconds is not None:
            # Unlike a deadline, this lets a call with a timeout of 0 do what takes no waiting.
            timer = asyncio.get_running_loop().call_later(self._seconds, scope.cancel)
        try:
            with scope:
                self._settle(self.set_result, await self._begin())
            if scope.cancelled_caught and not self._is_unwanted:
                awaited = last_awaited.get(self._awaited)
                raise TimeoutError(
                    f"the timeout of {self._seconds:g} s ran out waiting for {awaited}"
                )
        except Exception as error:
            # This frame is left out of the traceback, where it would make a cycle with the call.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            if self._errors is None:
                self._settle(self.set_exception, error)
            else:
                self._errors.append(error)
                self._settle(self.set_result, None)
        finally:
            if timer is not None:
                timer.cancel()
            self.end()
            # On newer Pythons the traceback's frames still lead back to this one.
            del self

    def _settle(self, method: Callable[..., object], *arguments: object) -> None:
        """Call one of the future's methods that take its lock, and those of its waiters."""
        self._is_ending = True
        self._thread.settling = self
        method(*arguments)
        self._thread.settling = None

    def end(self) -> None:
        self._function = None
        if not self._is_ending:
            if self._is_unwanted:
                self._is_cancelled = True
                self._settle(super().cancel)
                # Only this wakes concurrent.futures.wait() for a future that was cancelled.
                self._settle(self.set_running_or_notify_cancel)
            else:
                self._settle(self.set_exception, anyio.ClosedResourceError("the agent is closed"))
        self._thread.calls.discard(self)


class LoopThread(Generic[_T]):
    """Keeps a context open on an event loop of its own, until ``close`` or the program's end."""

    value: _T

    def __init__(self, context: Callable[[], AbstractAsyncContextManager[_T]]) -> None:
        #: Those that have been submitted, and have yet to end.
        self.calls: set[Call[Any]] = set()
        self.is_exiting = False
        self._cancel_finalizer: Callable[[], None] = lambda: None
        #: Whether it is too late to start a task, and whether every task has ended.
        self.has_stopped = self.has_ended = False
        #: The future whose locks the loop's thread is taking.
        self.settling: Call[Any] | None = None
        self._process = os.getpid()
        self._is_open = False
        self._is_closing = False
        self._opened, self._stopped = Latch(), Latch()
        self._error: BaseException | None = None
        self._is_joined = False
        #: If the loop has closed this does nothing, and its thread ends the calls that are left.
        self.call_soon: Callable[[Callable[[], object]], None] = lambda function: None
        # A daemon does not hold up the program's end, at which it is closed.
        self._thread = threading.Thread(
            target=self._main, args=(context,), name="anyrdma.transfer", daemon=True
        )
        self._thread.start()
        try:
            _hasten(lambda: None, self._opened.wait)
            atexit.register(self._close_at_exit)
            self._cancel_finalizer = call_at_childs_end(self._close_at_exit)
        except BaseException:
            self.close(abort=True)
            raise
        if not self._is_open:
            self.close()

    def _main(self, context: Callable[[], AbstractAsyncContextManager[_T]]) -> None:
        try:
            anyio.run(self._keep_open, context, backend_options={"loop_factory": _Loop})
        except BaseException as error:
            # At exit, some versions of Python refuse asyncio the thread that shuts down its pool.
            if not (self.is_exiting and isinstance(error, RuntimeError)):
                self._error = self._error or error
        finally:
            self._is_closing = self.has_ended = True
            for call in list(self.calls):
                call.end()
            if not self._is_open:
                self._opened.set()
            self._stopped.set()

    async def _keep_open(self, context: Callable[[], AbstractAsyncContextManager[_T]]) -> None:
        self._stop, self._abort = anyio.Event(), anyio.CancelScope()
        self.call_soon = scheduler()
        try:
            async with background_tasks() as self.tasks:
                try:
                    with self._abort:
                        async with context() as self.value:
                            self._is_open = True
                            self._opened.set()
                            await self._stop.wait()
                finally:
                    self.has_stopped = True
        except Exception as error:
            self._error = error

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, in which the thread does not exist."""
        return os.getpid() != self._process

    def _check_process(self) -> None:
        if self.is_inherited:
            raise RuntimeError("the agent belongs to the parent process; open another in this one")

    def check_caller(self) -> None:
        """Refuse a wait that could never end."""
        self._check_process()
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "a future's callback runs on the agent's own thread, so it cannot wait for the "
                "agent; use the call's start_ form, or hand the work to another thread"
            )

    def wait(self, latch: Latch, seconds: float = math.inf) -> bool:
        """Say whether the loop's thread has set ``latch`` in time.

        ``concurrent.futures.wait`` and the like hold a future's locks for a moment. If a signal
        handler interrupts them there, the loop's thread stops at that future until it returns.
        """
        deadline = time.monotonic() + seconds
        settling, locked_waits = None, 0
        while not latch.wait(min(deadline - time.monotonic(), _LONGEST_WAIT)):
            if not time.monotonic() < deadline:
                return False
            locked_waits = locked_waits + 1 if settling and settling is self.settling else 0
            settling = self.settling
            is_main = threading.current_thread() is threading.main_thread()
            if locked_waits >= _MOST_LOCKED_WAITS and is_main:
                raise _DeadlockError(
                    "this signal handler has interrupted code that holds a future's lock, so it "
                    "cannot wait for the agent; make the call after the handler has returned"
                )
        return True

    def submit(self, call: Call[Any]) -> None:
        self._check_process()
        # The loop's thread sets the flag before it ends the calls that are left, so in this order
        # it misses none.
        self.calls.add(call)
        if self._is_closing:
            self.calls.discard(call)
            raise anyio.ClosedResourceError("the agent is closed")
        self.call_soon(call.spawn)

    def close(self, *, abort: bool = False) -> None:
        """End the context: gracefully, or at once. Ctrl-C turns the first into the second."""
        if self.is_inherited:
            return
        self.check_caller()
        try:
            self.ask_to_stop(abort)
            self.wait(self._stopped)
        except _DeadlockError:
            # The closing goes on as soon as the handler has returned.
            return
        except BaseException:
            _hasten(partial(self.ask_to_stop, True), partial(self.wait, self._stopped))
            raise
        # Joining takes a lock too, so a handler must not do it again.
        if not self._is_joined:
            self._is_joined = True
            self._thread.join()
        atexit.unregister(self._close_at_exit)
        self._cancel_finalizer()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def ask_to_stop(self, abort: bool = False) -> None:
        self._is_closing = True
        self.call_soon(lambda: self._abort.cancel() if abort else self._stop.set())

    def _close_at_exit(self) -> None:
        self.is_exiting = True
        # A program that an exception has ended must not look to its peers as if it had finished.
        self.close(abort=exit_error() is not None)
