"""What the public ``async with`` blocks share: their tasks, and their advice on misuse."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import wraps
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

import anyio
from anyio.abc import TaskGroup

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Scope(Generic[_T]):
    def __init__(self, manager: Any, name: str, instead: str) -> None:
        self._manager = manager
        self._name = name
        self._instead = instead

    def __aenter__(self) -> Coroutine[Any, Any, _T]:
        return self._manager.__aenter__()  # type: ignore[no-any-return]

    def __aexit__(self, *exc_info: object) -> Coroutine[Any, Any, bool | None]:
        return self._manager.__aexit__(*exc_info)  # type: ignore[no-any-return]

    def __call__(self, function: Callable[..., Awaitable[Any]]) -> Any:
        """Serve as a decorator, as what ``asynccontextmanager`` makes does."""
        return self._manager(function)

    def _advice(self) -> str:
        return f"write `async with {self._name}(...) as ...:`"

    def __await__(self) -> NoReturn:
        instead = f", or {self._instead}" if self._instead else ""
        raise TypeError(f"{self._name}() cannot be awaited; {self._advice()}{instead}")

    def __enter__(self) -> NoReturn:
        raise TypeError(f"{self._name}() cannot be used in a plain `with`; {self._advice()}")

    def __exit__(self, *exc_info: object) -> None:
        """Exist, since `with` looks for this before it calls ``__enter__``."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(f"{self._name}() has no {name!r} until entered; {self._advice()}")

    def __repr__(self) -> str:
        return f"<{self._name}(), for use with `async with`>"


def scope(
    module: str, instead: str = ""
) -> Callable[[Callable[_P, AsyncIterator[_T]]], Callable[_P, AbstractAsyncContextManager[_T]]]:
    """Do what ``asynccontextmanager`` does, for a public function of ``module``.

    :param instead: the other choice of someone who tried ``await``
    """

    def decorate(
        function: Callable[_P, AsyncIterator[_T]],
    ) -> Callable[_P, AbstractAsyncContextManager[_T]]:
        make, name = asynccontextmanager(function), f"{module}.{function.__name__}"

        @wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> AbstractAsyncContextManager[_T]:
            return _Scope(make(*args, **kwargs), name, instead)

        return call

    return decorate


@asynccontextmanager
async def open_task_group() -> AsyncIterator[TaskGroup]:
    """Yield anyio's task group, but let Ctrl-C, or an exit in a signal handler, out as itself.

    trio raises those in whichever task is running, or else in the main one, and a task group would
    wrap them. A program's ``except KeyboardInterrupt`` would then miss.
    """
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
        return
    except BaseExceptionGroup as group:
        errors = [e for e in group.exceptions if not isinstance(e, anyio.get_cancelled_exc_class())]
        if len(errors) != 1 or not isinstance(errors[0], KeyboardInterrupt | SystemExit):
            del errors  # Their tracebacks refer to this frame.
            raise
    # It is raised out here, so that the group does not become its context.
    raise errors.pop()


@asynccontextmanager
async def background_tasks() -> AsyncIterator[TaskGroup]:
    """Yield a task group whose tasks serve the block, and are cancelled when it ends.

    A task group wraps every exception in a group, but a program's ``except`` clauses should work
    around our blocks as around any other. So an exception that is alone comes out as itself.
    """
    failure: BaseException | None = None
    try:
        async with anyio.create_task_group() as tasks:
            try:
                yield tasks
            except Exception as error:
                failure = error  # If this is a group itself, trio hands back only a copy.
                raise
            finally:
                tasks.cancel_scope.cancel()
        return
    except BaseExceptionGroup as group:
        errors = [e for e in group.exceptions if not isinstance(e, anyio.get_cancelled_exc_class())]
        if len(errors) != 1:
            raise
        failure = errors[0] if failure is None else failure
        del errors
    # It is raised out here, so that the group does not become its context.
    try:
        raise failure
    finally:
        del failure  # Its traceback refers to this frame.


def first_error(error: BaseException) -> BaseException:
    """Return the first exception in a group, however deep, or else ``error`` itself."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def is_stray_cancellation(error: BaseException) -> bool:
    """Say whether ``error`` came of awaiting a cancelled future, in a task that is not cancelled.

    If that ended a handler's task, its task group would cancel all the others without a word.
    """
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    return task is not None and not task.cancelling()


async def close_all(resources: Iterable[Any]) -> None:
    """Close them all at once. One that loses data stops no other, and its error comes last."""
    losses: list[anyio.BrokenResourceError] = []

    async def close(resource: Any) -> None:
        try:
            await resource.aclose()
        except anyio.BrokenResourceError as loss:
            losses.append(loss)

    if resources := list(resources):
        async with open_task_group() as closers:
            for resource in resources:
                closers.start_soon(close, resource)
    for other in losses[1:]:
        losses[0].add_note(f"Also: {other}")
    if losses:
        raise losses[0]
