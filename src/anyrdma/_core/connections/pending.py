"""Waiting for posted work, and what becomes of it when its task or its connection goes."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import final

from anyio.lowlevel import checkpoint

from ..._model.completions import WorkCompletion
from ..._model.errors import RdmaError
from ..._model.options import short_timeout
from ..._util.interrupts import defers_ctrl_c
from ..._util.patience import wait_for_peer
from ..._util.signals import WaitingLine
from ..running.runtime import Stage
from .states import State
from .tensor_work import after_run
from .work import Run, WorkQueue


@final
class PendingWork:
    """Work that has been posted. :meth:`Connection.post` makes it.

    Its buffers belong to the device until it is done, even if this object is dropped.
    """

    __slots__ = ("_is_seen", "_run")

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_seen = False

    @property
    def done(self) -> bool:
        """Whether the work has completed or failed, so that :meth:`wait` will not block."""
        return self._run.done

    @defers_ctrl_c
    async def wait(self) -> WorkCompletion:
        """Wait for the work to complete. Cancelling loses nothing, and leaves it in flight.

        :raises WorkError: if it failed, or was flushed because the connection broke
        """
        run, qp = self._run, self._run.owner.qp
        qp.runtime.check_caller()
        if run.done:
            await checkpoint()
        while not run.done:
            run.waiters = run.waiters or WaitingLine()
            await run.waiters.wait(lambda signal: qp.pump.wait(signal, qp))
        completion = run.result()
        if qp.domain._tensors and not self._is_seen:
            after_run(run.plan, qp.domain._tensors)
            self._is_seen = True
        return completion

    def __repr__(self) -> str:
        run = self._run
        state = "in flight" if not run.done else "failed" if run.failed else "done"
        return f"<PendingWork of {run.plan.count} requests, {state}>"


@defers_ctrl_c
async def abandon(run: Run, reason: BaseException) -> None:
    """Post no more of ``run``, and return only when the device is done with it."""
    qp = run.owner.qp
    if isinstance(reason, KeyboardInterrupt):
        qp.interrupt(reason)
        return
    run.owner.cut_short(run)
    if run.owner.receives:
        # Even a receive that has just completed has taken a message that nobody will see.
        if run.posted:
            qp.end(
                RdmaError(
                    "a posted receive was cancelled, and cannot be recalled; to wait with "
                    "a timeout, use post() and cancel PendingWork.wait()"
                )
            )
        return
    try:
        wait = partial(qp.pump.wait, run.signal, qp)
        seconds = qp.options.cancel_timeout
        seconds = short_timeout(qp.options) if seconds is None else seconds
        await wait_for_peer(qp, seconds, lambda: run.done, wait, shield=True)
    finally:
        # asyncio's Task.cancel() goes through the shield, and ends up here too.
        if not run.done:
            qp.end(
                RdmaError(
                    "work was cancelled and did not finish in time (see "
                    "Options.cancel_timeout), so the connection was aborted to free its buffers"
                )
            )


class Finisher:
    """Lets a queue's unfinished work finish, when its connection or its fabric closes."""

    __slots__ = ("_queue",)

    def __init__(self, queue: WorkQueue) -> None:
        self._queue = queue
        # There is nothing to abort, since the work ends with its queue pair.
        queue.qp.runtime.own(self, Stage.WORK, None)
        queue.qp.observe(self._on_state)

    def _on_state(self, state: State) -> None:
        if state.ended:
            self._queue.qp.runtime.disown(self)

    @defers_ctrl_c
    async def aclose(self) -> None:
        """Wait for the work, and end the queue pair if that outlasts its timeout."""
        qp, left = self._queue.qp, deque(self._queue.unfinished)

        def done() -> bool:
            while left and left[0].done:
                left.popleft()
            return not left

        if left and not await wait_for_peer(
            qp, qp.options.close_timeout, done, lambda: qp.pump.wait(left[0].signal, qp)
        ):
            qp.give_up_closing()
