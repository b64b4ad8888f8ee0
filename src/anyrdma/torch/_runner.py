"""One group on a thread of its own, which runs its collectives in the order called.

Those that callbacks start have an order of their own: see ``_callbacks``.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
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
from ._attaching import running_callback
from ._callbacks import Callbacks, describe_callback, wait_for_turn
from ._collectives import compare_callbacks
from ._messages import Mailbox
from ._work import Work


class _Job(NamedTuple):
    work: Work
    function: Callable[..., Awaitable[None]]
    arguments: tuple[object, ...]
    seconds: float
    #: Describes the callback that started it, if one did.
    callback: str | None


class _Lane:
    """Collectives that run one at a time. The first of ``jobs`` is under way."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.jobs: deque[_Job] = deque()
        self.changes = Signal()
        self.count = 0


class Runner:
    """Joins the group, or raises why it cannot. ``timeout`` may be changed at any time.

    :param ranks: the global number of each rank
    """

    _group: Group
    _mailbox: Mailbox

    def __init__(
        self, store: Store, rank: int, ranks: Sequence[int], name: str, timeout: float
    ) -> None:
        self.rank = rank
        self.ranks = ranks
        self.name = name
        self.timeout = timeout
        #: How many collectives the program has started, outside callbacks.
        self.count = 0
        self.callbacks = Callbacks(self._on_callback_return)
        self._opening = partial(
            open_group,
            rank,
            len(ranks),
            host=_host_of(store),
            store=store,
            timeout=timeout,
            name=name,
            ranks=ranks,
        )
        self._program_lane = _Lane("collective")
        self._callback_lane = _Lane("callbacks' collective")
        #: Once callbacks are out of step, a later one could be mismatched without a sign.
        self._mismatch: str | None = None
        self._waits_for_callbacks = True
        self._messages: dict[Work, anyio.CancelScope] = {}
        self._changes = Signal()
        self._is_stopping = self._has_stopped = False
        self._is_closed = False
        self._has_reported = False
        #: A disagreement that came to light after the last call had returned.
        self._unreported: GroupError | None = None
        self._joined = Work(f"joining group {name!r}", self.callbacks, [])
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
        seconds, lane, callback = seconds or self.timeout, self._program_lane, None
        if (running := running_callback()) is None:
            self.count += 1
        elif wait_for_turn(seconds):
            lane, callback = self._callback_lane, describe_callback(self.callbacks, *running)
        else:
            raise dist.DistBackendError(
                f"{work.name} timed out after {seconds:g} s, in the callback {running[0].name}: it "
                f"must follow the futures that were asked for earlier, and one of them, or its "
                f"callback, has not finished"
            )
        self._admit(work)
        lane.jobs.append(_Job(work, function, arguments, seconds, callback))
        self._thread.call_soon(lane.changes.notify)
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
        work.on_start()

    def close(self, *, abort: bool = False) -> None:
        """Leave the group: once its queued collectives and callbacks are done, or at once."""
        if self.callbacks.is_calling:
            self._waits_for_callbacks = False
        self._thread.close(abort=abort)

    def _on_callback_return(self) -> None:
        if self._is_stopping:
            self._thread.call_soon(self._changes.notify)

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
            self._program_lane.jobs.clear()
            self._callback_lane.jobs.clear()
            for work in list(self._unfinished):
                self._finish(work, _destroyed(work))
            self.callbacks.close()
        if (error := self._unreported) is not None:
            raise self._as_gloos(f"leaving group {self.name!r}", error)

    async def _serve(self) -> None:
        try:
            async with self._opening() as self._group:
                second = await self._group.subgroup(range(self._group.size), name="callbacks")
                assert second is not None
                async with anyio.create_task_group() as self._tasks:
                    self._mailbox = Mailbox(self._group, self.ranks, self._tasks)
                    self._tasks.start_soon(self._watch)
                    self._tasks.start_soon(self._run_lane, self._program_lane, self._group)
                    self._tasks.start_soon(self._run_lane, self._callback_lane, second)
                    self._finish(self._joined, None)
                    await self._wait_until_finished()
                    self._has_stopped = True
                    self._tasks.cancel_scope.cancel()
                # A broken group is left by raising, which waits for no frozen rank.
                if (broken := self._group.error) is not None:
                    raise broken
        except Exception as error:
            if not self._joined.is_completed():
                self._finish(self._joined, error)
            elif not isinstance(error, GroupError):
                raise
            elif error.is_disagreement and not self._has_reported:
                self._unreported = error

    async def _wait_until_finished(self) -> None:
        while not self._is_stopping:
            await self._changes.wait()
        while True:
            # A callback queues its collectives before it returns, so this order misses none.
            is_calling = self._waits_for_callbacks and self.callbacks.is_busy
            if self._program_lane.jobs or self._callback_lane.jobs:
                await self._changes.wait()
            elif not is_calling:
                return
            else:
                with anyio.move_on_after(self.timeout) as patience:
                    await self._changes.wait()
                if patience.cancelled_caught:
                    self._waits_for_callbacks = False

    async def _run_lane(self, lane: _Lane, group: Group) -> None:
        while True:
            while not lane.jobs:
                await lane.changes.wait()
            await self._run_first(lane, group)
            if self._is_stopping or lane is self._callback_lane:
                self._changes.notify()

    async def _run_first(self, lane: _Lane, group: Group) -> None:
        job, failure = lane.jobs[0], None
        group.timeout = job.seconds
        try:
            if job.callback is not None:
                await self._agree_on_callback(group, job.callback)
            await job.function(group, *job.arguments)
            if job.function is Group.barrier and lane is self._program_lane:
                await self._wait_for_callback_lane()
        except Exception as error:
            failure = error
        else:
            lane.count += 1
            job.work.outputs.origin = id(self.callbacks), f"{lane.name} {lane.count}"
        finally:
            group.timeout = self.timeout
        lane.jobs.popleft()
        self._finish(job.work, failure)

    async def _agree_on_callback(self, group: Group, callback: str) -> None:
        self._mismatch = self._mismatch or await compare_callbacks(group, callback, self.ranks)
        if self._mismatch is not None:
            raise dist.DistBackendError(f"in group {self.name!r}, {self._mismatch}")

    async def _wait_for_callback_lane(self) -> None:
        """As on Gloo, a barrier ends only after all the collectives that were started before it."""
        if jobs := self._callback_lane.jobs:
            last = jobs[-1].work
            while not last.is_completed():
                await self._changes.wait()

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

        if not self._has_stopped and not self._is_closed:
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
        self._has_reported |= isinstance(error, GroupError)
        if isinstance(error, OSError | anyio.BrokenResourceError | DeclinedError | WithdrawnError):
            error = self._as_gloos(work.name, error)
        self._unfinished.discard(work)
        work.finish(error)

    def _as_gloos(self, call: str, cause: Exception) -> Exception:
        """Programs catch what Gloo raises, which is a RuntimeError."""
        reason = str(cause).removeprefix(f"group {self.name!r}: ")
        error = dist.DistBackendError(f"{call} failed: {reason}")
        error.__cause__ = cause
        return error


def _destroyed(work: Work) -> Exception:
    return dist.DistBackendError(f"{work.name} failed: the process group has been destroyed")


def _host_of(store: Store) -> str | None:
    """Return the host of a ``tcp://`` store, unless a variable is there to choose the network."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    is_chosen = os.environ.get("MASTER_ADDR") or os.environ.get("GLOO_SOCKET_IFNAME")
    return store.host if isinstance(store, TCPStore) and not is_chosen else None
