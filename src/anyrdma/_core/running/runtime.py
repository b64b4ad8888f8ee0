"""The owner of a fabric's tasks, providers and resources."""

from __future__ import annotations

import enum
import time
import warnings
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from ..._model.errors import explaining_shortage
from ..._model.provider import ProviderKind
from ..._util.budget import BufferBudget
from ..._util.event_loop import current_token, running_loop
from ..._util.forking import refuse_inherited, tell_of_forks
from ..._util.peer_log import PeerLog
from ..._util.scopes import close_all
from ..._util.timers import Timers
from .reactor import Reactor
from .threads import ThreadJobs

#: For this many seconds, what is dropped may only be waiting for its fabric's block to end.
_GRACE = 10.0

_ANOTHER_LOOP = "this fabric, with all that it made, belongs to another thread or event loop"
_REMEDY = "open a fabric in each, or hand the call to its own loop with anyio.from_thread.run"


class Resource(Protocol):
    @property
    def aclose(self) -> Callable[[], Awaitable[None]]: ...


async def close_after_block(
    resource: Resource, abort: Callable[[], None], error: BaseException | None
) -> None:
    """Close at the end of an ``async with`` block that raised ``error``, if anything."""
    # On trio Ctrl-C is no cancellation, and may have struck half way through a message.
    if isinstance(error, KeyboardInterrupt):
        abort()
        return
    try:
        await resource.aclose()
    except anyio.BrokenResourceError as loss:
        if error is None:
            raise
        error.add_note(f"Closing then failed too: {loss}")


class _ClosedWithItsLoopError(anyio.ClosedResourceError, RuntimeError):
    """What was used is both closed and another event loop's."""


class Stage(enum.Enum):
    """The order in which a runtime closes things."""

    LISTENERS = enum.auto()
    #: What holds bytes for a stream, and so has to hand them over before that closes.
    BUFFERS = enum.auto()
    # Both ends of a connection may be here, so all work finishes before either disconnects.
    WORK = enum.auto()
    STREAMS = enum.auto()
    CONNECTIONS = enum.auto()
    DOMAINS = enum.auto()


class Runtime:
    """The inside of a fabric. It closes, stage by stage, whatever it has been told to ``own``."""

    def __init__(self, tasks: TaskGroup, provider: str, spin: float) -> None:
        self.provider = provider
        self.loop = running_loop()
        self.timers = Timers(self.loop.time)
        self.buffer_budget = BufferBudget()
        self.threads = ThreadJobs(self.loop, tasks)
        self.peer_log = PeerLog()
        self.closed = False
        #: Whether this is a forked child's copy.
        self.inherited = False
        #: Whether the log has been told why ``auto`` took ``soft``.
        self.explained_fallback = False
        self._ended = False
        self._token = current_token()
        self._tasks = tasks
        self._spin = spin
        self._reactors: dict[ProviderKind, Reactor] = {}
        self._resources: dict[Resource, tuple[Stage, Callable[[], None] | None]] = {}
        self._dropped: deque[tuple[float, Resource]] = deque()
        tasks.start_soon(self.timers.run, name="anyrdma timers")
        tell_of_forks(self)

    def after_fork(self) -> None:
        self.inherited = True
        self._resources.clear()
        self.loop.let_go()
        self.threads.after_fork()
        for reactor in self._reactors.values():
            reactor.after_fork()

    def check_caller(self) -> None:
        """Refuse a call from another process, thread or event loop, before it can do harm."""
        if self.loop.identify() == self.loop.identity or self.loop.is_between_runs():
            return
        if self.inherited:
            refuse_inherited()
        if not self._ended:
            raise RuntimeError(f"{_ANOTHER_LOOP}; {_REMEDY}")
        if current_token() != self._token:
            raise _ClosedWithItsLoopError(f"{_ANOTHER_LOOP}, and is closed; open a new one here")

    def check_closer(self) -> None:
        """As ``check_caller``, for closing, which does nothing after a fork or the fabric's end."""
        if not (self.inherited or self._ended):
            self.check_caller()

    def check_open(self) -> None:
        self.check_caller()
        if self.closed:
            raise anyio.ClosedResourceError("the fabric is closed")

    def reactor(self, kind: ProviderKind) -> Reactor:
        """Return the provider's reactor, opening the provider on first use."""
        self.check_open()
        if kind not in self._reactors:
            with explaining_shortage(f"cannot open the {kind.name} provider"):
                self._reactors[kind] = Reactor(
                    kind, self.loop, self._tasks, self.timers, self._spin
                )
        return self._reactors[kind]

    def own(self, resource: Resource, stage: Stage, abort: Callable[[], None] | None) -> None:
        """:param abort: closes at once. Being synchronous, it is what no cancellation can skip."""
        self._resources[resource] = stage, abort

    def warn_of_leaks(self) -> None:
        """Warn of what was dropped long ago. Public methods call this directly, for the stack."""
        while self._dropped and time.monotonic() - self._dropped[0][0] >= _GRACE:
            if (leaked := self._dropped.popleft()[1]) in self._resources:
                message = f"unclosed {leaked}: it is held until its fabric closes"
                warnings.warn(message, ResourceWarning, stacklevel=3)

    def note_dropped(self, resource: Resource) -> None:
        """Record that the program can no longer close ``resource``. A finalizer may call this.

        Leaving that to the runtime is no mistake, unless the runtime lives on and makes more.
        """
        self._dropped.append((time.monotonic(), resource))

    def disown(self, resource: Resource) -> None:
        self._resources.pop(resource, None)

    def _in_stage(self, stage: Stage) -> dict[Resource, Callable[[], None] | None]:
        return {each: abort for each, (its, abort) in self._resources.items() if its is stage}

    async def _close_gracefully(self) -> None:
        self.closed = True
        losses = []
        for stage in Stage:
            try:
                await close_all(self._in_stage(stage))
            except anyio.BrokenResourceError as loss:
                losses.append(loss)
        if losses:
            raise losses[0]

    def _abort(self) -> None:
        self.closed = True
        try:
            for stage in Stage:
                for abort in filter(None, self._in_stage(stage).values()):
                    abort()
        finally:
            self.timers.stop()
            for reactor in self._reactors.values():
                reactor.stop()


@asynccontextmanager
async def open_runtime(provider: str, spin: float) -> AsyncIterator[Runtime]:
    runtime = None
    failure: BaseException | None = None
    try:
        async with anyio.create_task_group() as tasks:
            runtime = Runtime(tasks, provider, spin)
            try:
                yield runtime
                await runtime._close_gracefully()
            except Exception as error:
                # Kept by hand, since trio copies a group that passes through a nursery.
                failure = error
                raise
            finally:
                runtime._abort()
    except BaseExceptionGroup as group:
        # Our own tasks do not fail, so a group of one is only the task group's wrapping.
        if len(group.exceptions) != 1:
            raise
        failure = group.exceptions[0] if failure is None else failure
    finally:
        # Only now has the event loop let go of the descriptors.
        if runtime is not None and not runtime.inherited:
            runtime.threads.finish_all()
            for reactor in runtime._reactors.values():
                reactor.close()
            runtime._ended = True
            runtime.loop.let_go()

    if failure is not None:
        context = failure.__context__
        try:
            raise failure
        finally:
            failure.__context__ = context
            del failure, context
