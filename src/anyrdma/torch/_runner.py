"""One group on a thread of its own, which runs its collectives in the order called."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import anyio
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from .._util.loop_thread import LoopThread
from .._util.signals import Signal
from ..group import Group, GroupError, open_group
from ..transfer import DeclinedError, WithdrawnError
from ._messages import Mailbox
from ._work import Work


class _Job(NamedTuple):
    work: Work
    function: Callable[..., Awaitable[None]]
    arguments: tuple[object, ...]
    seconds: float


class Runner:
    """Joins the group, or raises why it cannot. ``timeout`` may be changed at any time."""

    _group: Group
    _mailbox: Mailbox

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self.timeout = timeout
        host = _host_of(store)
        self._opening = partial(open_group, rank, size, host=host, store=store, timeout=timeout)
        self._jobs: deque[_Job] = deque()
        self._messages: dict[Work, anyio.CancelScope] = {}
        self._changes = Signal()
        self._is_stopping = False
        self._is_closed = False
        self._joined = Work("joining the group", [])
        self._unfinished = {self._joined}
        self._thread = LoopThread(self._running)
        try:
            self._joined.wait()
        except BaseException:
            self.close(abort=True)
            raise

    def collective(
        self,
        work: Work,
        seconds: float | None,
        function: Callable[..., Awaitable[None]],
        *arguments: object,
    ) -> Work:
        """Queue ``function(group, *arguments)``."""
        self._admit(work)
        self._jobs.append(_Job(work, function, arguments, seconds or self.timeout))
        self._thread.call_soon(self._changes.notify)
        return work

    def message(
        self, work: Work, function: Callable[..., Awaitable[int | None]], *arguments: object
    ) -> Work:
        """Start ``function(mailbox, *arguments)``. As in Gloo, its time runs only in ``wait``."""
        work.limit = self.timeout, self._give_up
        self._admit(work)
        self._thread.call_soon(partial(self._start_message, work, function, arguments))
        return work

    def _give_up(self, work: Work) -> None:
        self._thread.call_soon(partial(self._cancel, work))

    def _admit(self, work: Work) -> None:
        if self._thread.is_inherited:
            raise RuntimeError("the process group belongs to the parent process")
        # A signal handler could deadlock on a lock. The group's thread sets the flag before it
        # fails the work that is left, so in this order it misses none.
        self._unfinished.add(work)
        if self._is_closed:
            self._unfinished.discard(work)
            raise _destroyed(work)

    def close(self, *, abort: bool = False) -> None:
        """Leave the group: once its queued collectives are done, or at once."""
        self._thread.close(abort=abort)

    # The rest runs on the group's thread.

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._serve)
                yield
                self._is_stopping = True
                self._changes.notify()
        finally:
            self._is_closed = True
            self._jobs.clear()
            for work in list(self._unfinished):
                self._finish(work, _destroyed(work))

    async def _serve(self) -> None:
        try:
            async with self._opening() as self._group:
                async with anyio.create_task_group() as self._tasks:
                    self._mailbox = Mailbox(self._group, self._tasks)
                    self._tasks.start_soon(self._watch)
                    self._finish(self._joined, None)
                    while self._jobs or not self._is_stopping:
                        await (
                            self._run(self._jobs.popleft()) if self._jobs else self._changes.wait()
                        )
                    self._tasks.cancel_scope.cancel()
                # A broken group is left by raising, which waits for no frozen rank.
                if (broken := self._group.error) is not None:
                    raise broken
        except Exception as error:
            if not self._joined.is_completed():
                self._finish(self._joined, error)
            elif not isinstance(error, GroupError):
                raise

    async def _run(self, job: _Job) -> None:
        self._group.timeout = job.seconds
        try:
            await job.function(self._group, *job.arguments)
        except Exception as error:
            self._finish(job.work, error)
        else:
            self._finish(job.work, None)
        finally:
            self._group.timeout = self.timeout

    def _start_message(
        self, work: Work, function: Callable[..., Awaitable[int | None]], arguments: Any
    ) -> None:
        async def run(scope: anyio.CancelScope) -> None:
            try:
                with scope:
                    work.source = await function(self._mailbox, *arguments)
                if scope.cancelled_caught:
                    raise self._group.error or TimeoutError("it was given up")
            except Exception as error:
                self._finish(work, error)
            else:
                self._finish(work, None)
            finally:
                del self._messages[work]

        if not self._is_stopping and not self._is_closed:
            self._messages[work] = scope = anyio.CancelScope()
            if self._group.error is not None:
                scope.cancel()
            self._tasks.start_soon(run, scope)

    def _cancel(self, work: Work) -> None:
        if work in self._messages:
            self._messages[work].cancel()

    async def _watch(self) -> None:
        """When the group breaks, fail the messages too: the ranks they wait for may be stuck."""
        await self._group.wait_broken()
        for scope in self._messages.values():
            scope.cancel()

    def _finish(self, work: Work, error: Exception | None) -> None:
        if isinstance(error, OSError | anyio.BrokenResourceError | DeclinedError | WithdrawnError):
            # Programs catch what Gloo raises, which is a RuntimeError.
            cause, error = error, dist.DistBackendError(f"{work.name} failed: {error}")
            error.__cause__ = cause
        self._unfinished.discard(work)
        work.finish(error)


def _destroyed(work: Work) -> Exception:
    return dist.DistBackendError(f"{work.name} failed: the process group has been destroyed")


def _host_of(store: Store) -> str | None:
    """Return the host of a ``tcp://`` store, unless MASTER_ADDR is there to choose the network."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) and not os.environ.get("MASTER_ADDR") else None
