"""Posting batches and waiting for them: the table that keeps their memory alive meanwhile."""

from __future__ import annotations

from collections import OrderedDict, deque
from functools import lru_cache, partial
from typing import final

from anyio.lowlevel import checkpoint

from ..._model.completions import WorkCompletion, WorkStatus
from ..._model.errors import RdmaError, WorkError
from ..._model.provider import Completion
from ..._util.patience import wait_for_peer
from ..._util.signals import Signal, WaitingLine
from ..running.runtime import Stage
from .batches import Batch
from .queue_pair import ManagedQueuePair
from .queues import ReceiveQueue, Reservation, Step
from .states import State

# They are immutable, and making one costs as much as posting a request.
plain_completion = lru_cache(maxsize=64)(WorkCompletion)


@final
class PendingWork:
    """Work that has been posted. :meth:`Connection.post` makes it.

    Its buffers belong to the device until it is done, even if this object is dropped.
    """

    __slots__ = (
        "_batch",
        "_completed",
        "_done",
        "_failed",
        "_last",
        "_length",
        "_owner",
        "_posted",
        "_signal",
        "_steps",
        "_waiters",
    )

    def __init__(self, owner: WorkQueue, batch: Batch) -> None:
        assert batch._steps is not None
        self._owner = owner
        self._batch = batch
        self._steps = batch._steps
        #: How many of the steps have been posted, and how many have completed.
        self._posted = 0
        self._completed = 0
        self._length = 0 if owner.receives else batch._work.length
        #: The latest completion, if the work is receives.
        self._last: Completion | None = None
        self._done = False
        self._failed = False
        #: For the call that posts the work. Any number of tasks may call ``wait``.
        self._signal = Signal()
        self._waiters: WaitingLine | None = None

    @property
    def done(self) -> bool:
        """Whether the work has completed or failed, so that :meth:`wait` will not block."""
        return self._done

    async def wait(self) -> WorkCompletion:
        """Wait for the work to complete. Cancelling loses nothing, and leaves it in flight.

        :raises WorkError: if it failed, or was flushed because the connection broke
        """
        qp = self._owner.qp
        qp.runtime.check_caller()
        if self._done:
            await checkpoint()
        while not self._done:
            self._waiters = self._waiters or WaitingLine()
            await self._waiters.wait(lambda signal: qp.pump.wait(signal, qp))
        return self._result()

    @property
    def _is_posted(self) -> bool:
        return self._done or self._posted == len(self._steps)

    @property
    def _next_step(self) -> Step:
        return self._steps[self._posted]

    def _result(self) -> WorkCompletion:
        if self._failed:
            # Made afresh: a stored one would form a cycle that holds the caller's buffers.
            raise self._owner.error_for(self)
        if self._last is None:
            return plain_completion(self._length)
        _, _, _, immediate, is_write = self._last
        return WorkCompletion(self._length, immediate, is_write)

    def _on_step(self, completion: Completion) -> None:
        self._completed += 1
        if self._owner.receives:
            _, _, length, _, _ = self._last = completion
            self._length += length
        if self._completed == len(self._steps):
            self._owner.finish(self)
        else:
            self._owner.resume(self)

    def __repr__(self) -> str:
        state = "in flight" if not self._done else "failed" if self._failed else "done"
        return f"<PendingWork of {len(self._batch)} requests, {state}>"


class WorkQueue:
    """The program's work on one queue: its receives, or else all its other requests."""

    def __init__(self, qp: ManagedQueuePair, queue: Reservation | ReceiveQueue) -> None:
        self.qp = qp
        self.queue = queue
        self.receives = isinstance(queue, ReceiveQueue)
        #: Work with steps still to post. It takes turns, a step at a time. The value says whether
        #: its caller waits only for it to be posted.
        self.backlog: OrderedDict[PendingWork, bool] = OrderedDict()
        #: Work that has left the backlog until another of its own steps completes.
        self._paused: dict[PendingWork, bool] = {}
        #: All unfinished work. Through it, each buffer is held until the device is done.
        self._unfinished: dict[PendingWork, None] = {}
        self._ended_by_close = False
        queue.on_room = self._advance
        qp.observe(self._on_state)
        if not self.receives:
            qp.runtime.own(self, Stage.WORK)

    @property
    def posted(self) -> int:
        return 0 if self.qp.state.ended else self.queue.depth - self.queue.free

    def start(self, batch: Batch, *, eager: bool) -> PendingWork:
        """Post as much of ``batch`` as there is room for. The rest follows as room is made.

        :param eager: ignore the window once all the rest fits in the queue. The caller of ``post``
            may be the very task that lets the work complete, so it must not wait for that.
        """
        work = self._enter(batch)
        if work._steps:
            self.backlog[work] = eager
            self._advance()
        else:
            self.finish(work)
        return work

    def adopt(self, batch: Batch) -> PendingWork:
        """Enter a batch of one request that the caller has just posted."""
        work = self._enter(batch)
        work._posted = 1
        self.queue.expect(batch._first_id, 1, work._on_step)
        return work

    def _enter(self, batch: Batch) -> PendingWork:
        work = PendingWork(self, batch)
        batch._running = True
        for region in batch._work.regions:
            region._users += 1
        self._unfinished[work] = None
        return work

    def _advance(self) -> None:
        """Post what there is room for."""
        backlog = self.backlog
        if self._paused:
            # Room that other work has made may let eager work overrun its window. Each paused
            # piece has a step in flight, so there are no more of them than the queue is deep.
            for work in [work for work, eager in self._paused.items() if eager]:
                if self._may_overrun(work):
                    self.resume(work)
        while backlog:
            work = next(iter(backlog))
            step = work._next_step
            if work._completed < step.after_window and not (
                backlog[work] and self._may_overrun(work)
            ):
                self._paused[work] = backlog.pop(work)
                continue
            if step.size > self.queue.free:
                return
            work._posted += 1
            if work._posted < len(work._steps):
                backlog.move_to_end(work)
            else:
                del backlog[work]
                work._signal.notify()
            self.queue.post_step(step, work._on_step)

    def _may_overrun(self, work: PendingWork) -> bool:
        step = work._next_step
        rest = step.size + work._steps[-1].last_id - step.last_id
        return work._completed >= step.after and rest <= self.queue.free

    def resume(self, work: PendingWork) -> None:
        """Put paused work back in the backlog, which the queue is about to advance."""
        if work in self._paused:
            self.backlog[work] = self._paused.pop(work)

    def finish(self, work: PendingWork, *, failed: bool = False) -> None:
        del self._unfinished[work]
        batch = work._batch
        batch._running = False
        for region in batch._work.regions:
            region._users -= 1
            if region._domain is None and not region._users:
                self.qp.domain._release_now(region)
        work._failed = failed
        work._done = True
        work._signal.notify()
        if work._waiters is not None:
            work._waiters.notify_all()

    async def abandon(self, work: PendingWork, reason: BaseException) -> None:
        """Post no more of ``work``, and return only when the device is done with it."""
        qp = self.qp
        if isinstance(reason, KeyboardInterrupt):
            qp.interrupt(reason)
            return
        if not work._is_posted:
            self.backlog.pop(work, None)
            self._paused.pop(work, None)
            work._steps = work._steps[: work._posted]
            if work._completed == work._posted:
                self.finish(work)
            self._advance()

        if self.receives:
            # Even a receive that has just completed has taken a message that nobody will see.
            if work._posted:
                qp.end(
                    RdmaError(
                        "a posted receive was cancelled, and cannot be recalled; to wait with "
                        "a timeout, use post() and cancel PendingWork.wait()"
                    )
                )
            return
        try:
            wait = partial(qp.pump.wait, work._signal, qp)
            await wait_for_peer(qp, qp.options.close_timeout, lambda: work._done, wait, shield=True)
        finally:
            # asyncio's Task.cancel() goes through the shield, and ends up here too.
            if not work._done:
                qp.end(
                    RdmaError(
                        "work was cancelled and did not finish in time (see "
                        "Options.close_timeout), so the connection was aborted to free its buffers"
                    )
                )

    async def aclose(self) -> None:
        """Let what is unfinished finish, and end the queue pair if that outlasts its timeout."""
        qp = self.qp
        if qp.state.ended or not self._unfinished:
            return
        left = deque(self._unfinished)

        def done() -> bool:
            while left and left[0]._done:
                left.popleft()
            return not left

        if not await wait_for_peer(
            qp, qp.options.close_timeout, done, lambda: qp.pump.wait(left[0]._signal, qp)
        ):
            qp.give_up_closing()

    def _abort(self) -> None:
        """Do nothing: the work ends with its queue pair."""

    def _on_state(self, state: State) -> None:
        if not state.ended:
            return
        self.qp.runtime.disown(self)
        self.backlog.clear()
        self._paused.clear()
        for work in list(self._unfinished):
            self._ended_by_close = state.closed
            self.finish(work, failed=True)

    def error_for(self, work: PendingWork) -> Exception:
        qp, batch = self.qp, work._batch
        requests, cause = batch._work.requests, qp.cause
        if isinstance(cause, WorkError) and qp.failed_id is not None:
            position = qp.failed_id - batch._first_id
            if 0 <= position < len(requests):
                request = requests[position]
                which = f" (number {position} of {len(requests)})" if len(requests) > 1 else ""
                return WorkError(
                    f"{request!r}{which} failed with {cause}",
                    cause.status,
                    request,
                    vendor_error=cause.vendor_error,
                )
        if self._ended_by_close:
            return qp.unusable()

        confirmed = list(work._steps[: work._completed])
        if confirmed and confirmed[-1].interim:
            confirmed.pop()
        request = requests[sum(step.size for step in confirmed)]
        error = WorkError(
            f"{request!r} was flushed (WR_FLUSH_ERR), because the connection with "
            f"{qp.remote_address} ended: {qp.reason}",
            WorkStatus.WR_FLUSH_ERR,
            request,
        )
        error.__cause__ = cause
        return error
