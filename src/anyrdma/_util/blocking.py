"""What the objects share that stand, in any thread, for others on a loop thread."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, Generic, NoReturn, Self, TypeVar

import anyio

from .describing import describe
from .loop_thread import Call, Future, LoopThread, seconds_in

_T = TypeVar("_T")
_R = TypeVar("_R", bound="Blocking[Any]")


class Arrivals(Generic[_T]):
    """Hands peers or offers to other threads. One whose taker is interrupted stays for the next."""

    def __init__(
        self, thread: LoopThread[Any], fetch: Callable[[], Awaitable[_T]], awaited: str
    ) -> None:
        self._thread = thread
        self._fetch = fetch
        self._awaited = awaited
        self._fetched: deque[_T] = deque()
        self._fetching: anyio.Lock | None = None

    async def _fill(self) -> None:
        self._fetching = self._fetching or anyio.Lock(fast_acquire=True)
        async with self._fetching:
            if not self._fetched:
                self._fetched.append(await self._fetch())

    async def _next(self) -> _T:
        while True:
            await self._fill()
            with suppress(IndexError):
                return self._fetched.popleft()

    def start(self) -> Future[_T]:
        return Call(self._thread, self._next).start()

    def take(self, timeout: float | None) -> _T:
        seconds = seconds_in(timeout)
        deadline = time.monotonic() + (seconds or 0)
        while True:
            Call(self._thread, self._fill).run(seconds, self._awaited)
            try:
                # Python looks for Ctrl-C after a call such as popleft(), but not after this.
                for item in iter(self._fetched.popleft, None):
                    return item
            except IndexError:
                # Another thread was quicker.
                seconds = seconds and max(0, deadline - time.monotonic())


def open_on(call: Call[_R], timeout: float | None, awaited: str) -> _R:
    """Return the call's resource, or close it if Ctrl-C keeps it from the caller."""
    try:
        return call.run(timeout, awaited)
    except BaseException:
        if call.done() and not call.cancelled() and not call.exception() and call.result():
            close_on(call.result()._thread, anyio.aclose_forcefully, call.result()._inner)
        raise


def close_on(
    thread: LoopThread[Any], function: Callable[..., Awaitable[None]], *arguments: object
) -> None:
    # If the agent is closed, so is all that it had. A forked child leaves its parent's alone.
    if not thread.is_inherited:
        with suppress(anyio.ClosedResourceError):
            Call(thread, function, *arguments).run()


def with_arrays(
    thread: LoopThread[Any], function: Callable[[Any], Awaitable[_T]], arrays: Any
) -> Call[_T]:
    """Take the arrays in the caller's thread, which has the CUDA stream and may free them next."""
    try:
        return Call(thread, function, describe(arrays))
    except Exception as error:
        return Call(thread, _raise, error)
    finally:
        del function, arrays


async def _raise(error: Exception) -> NoReturn:
    try:
        raise error
    finally:
        del error


def has_failed(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


class Blocking(Generic[_T]):
    """Stands for an object that lives on an agent's thread."""

    def __init__(self, thread: LoopThread[Any], inner: _T) -> None:
        self._thread = thread
        self._inner = inner

    def __enter__(self) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Blocking{repr(self._inner)[1:]}"


class BlockingOwner(Blocking[_T]):
    """Stands for the object that a thread keeps open, and so stops the thread with itself."""

    def __init__(self, thread: LoopThread[_T]) -> None:
        super().__init__(thread, thread.value)

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        self._thread.close(abort=has_failed(exc_val))
