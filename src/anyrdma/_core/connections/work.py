"""Posting work step by step: the table that keeps its memory alive meanwhile."""

from __future__ import annotations

from collections import OrderedDict
from functools import lru_cache

from ..._model.completions import WorkCompletion, WorkStatus
from ..._model.errors import WorkError, busy
from ..._model.operations import Completion
from ..._util.signals import Signal, WaitingLine
from .plans import Plan, Work, plan_work
from .queue_pair import ManagedQueuePair
from .queues import Queue, ReceiveQueue, Reservation
from .states import State

# They are immutable, and making one costs as much as posting a request.
_plain_completion = lru_cache(maxsize=64)(WorkCompletion)
#: How many steps of long work may run before other tasks get a turn.
_PROMPT_POLLS = 8


class Run:
    """One execution of a plan."""

    def __init__(self, owner: WorkQueue, plan: Plan, eager: bool) -> None:
        assert plan.steps is not None
        self.owner = owner
        self.plan = plan
        self.steps = plan.steps
        #: Whether its caller waits only for it to be posted. That may be the very task that lets
        #: it complete, so it ignores the window once all the rest fits in the queue.
        self.eager = eager
        #: How many of the steps have been posted, and how many have completed.
        self.posted = 0
        self.completed = 0
        self.done = False
        self.failed = False
        #: For the call that posts the work. Any number of other tasks may join ``waiters``.
        self.signal = Signal()
        self.waiters: WaitingLine | None = None
        #: If the work is receives: the bytes so far, and the latest completion.
        self._received = 0
        self._last: Completion | None = None

    def is_posted(self) -> bool:
        return self.done or self.posted == len(self.steps)

    def finishes_promptly(self) -> bool:
        """Poll while that brings something, since each completion may post the next step."""
        polls = _PROMPT_POLLS
        while polls and not self.done and self.owner.qp.pump.poll_briefly(self.owner.qp):
            polls -= 1
        return self.done

    def result(self) -> WorkCompletion:
        if self.failed:
            # Made afresh: a stored one would form a cycle that holds the caller's buffers.
            raise self._error()
        if self._last is None:
            return _plain_completion(self.plan.length)
        _, _, _, immediate, is_write = self._last
        return WorkCompletion(self._received, immediate, is_write)

    def on_step(self, completion: Completion) -> None:
        self.completed += 1
        if self.owner.receives:
            _, _, length, _, _ = self._last = completion
            self._received += length
        if self.completed == len(self.steps):
            self.owner.finish(self, False)
        else:
            self.owner.resume(self)

    def _error(self) -> Exception:
        qp, plan = self.owner.qp, self.plan
        cause = qp.cause
        if isinstance(cause, WorkError) and qp.failed_id is not None:
            position = qp.failed_id - plan.first_id
            if 0 <= position < plan.count:
                request = plan.request_at(position)
                which = f" (number {position} of {plan.count})" if plan.count > 1 else ""
                return WorkError(
                    f"{request!r}{which} failed with {cause}",
                    cause.status,
                    request,
                    vendor_error=cause.vendor_error,
                )
        if self.owner.ended_by_close:
            return qp.unusable()

        confirmed = self.steps[: self.completed]
        if confirmed and confirmed[-1].interim:
            confirmed.pop()
        request = plan.request_at(sum([step.size for step in confirmed]))
        error = WorkError(
            f"{request!r} was flushed (WR_FLUSH_ERR), because the connection with "
            f"{qp.remote_address} ended: {qp.reason}",
            WorkStatus.WR_FLUSH_ERR,
            request,
        )
        error.__cause__ = cause
        return error


class WorkQueue:
    """The program's work on one queue: its receives, or else all its other requests."""

    def __init__(self, qp: ManagedQueuePair, queue: Queue) -> None:
        self.qp = qp
        self.queue = queue
        self.receives = isinstance(queue, ReceiveQueue)
        #: Work with steps still to post. It takes turns, a step at a time.
        self.backlog: OrderedDict[Run, None] = OrderedDict()
        #: Work that has left the backlog until another of its own steps completes.
        self._paused: dict[Run, None] = {}
        #: All unfinished work. Through it, each buffer is held until the device is done.
        self.unfinished: dict[Run, None] = {}
        self.ended_by_close = False
        queue.on_room = self.advance
        qp.observe(self._on_state)

    @property
    def posted(self) -> int:
        return 0 if self.qp.state.ended else self.queue.depth - self.queue.free

    def start(self, plan: Plan, eager: bool) -> Run:
        """Post as much of ``plan`` as there is room for. The rest follows as room is made."""
        if plan.running:
            raise busy("the batch is running already; wait for it, or make a second one")
        run = Run(self, plan, eager)
        plan.running = True
        for region in plan.regions:
            region._users += 1
        self.unfinished[run] = None
        if not run.steps:
            self.finish(run, False)
        elif self.backlog or len(run.steps) > 1 or not self._post_next(run):
            self.backlog[run] = None
            self.advance()
        return run

    def advance(self) -> None:
        """Post what there is room for."""
        backlog = self.backlog
        if self._paused:
            # Room that other work has made may let eager work overrun its window. Each paused
            # piece has a step in flight, so there are no more of them than the queue is deep.
            for run in list(self._paused):
                if self._may_overrun(run):
                    self.resume(run)
        while backlog:
            run = next(iter(backlog))
            step = run.steps[run.posted]
            if run.completed < step.after_window and not self._may_overrun(run):
                self._paused[run] = backlog.pop(run)
                continue
            if step.size > self.queue.free:
                return
            if run.posted + 1 < len(run.steps):
                backlog.move_to_end(run)
            else:
                del backlog[run]
            self._post_next(run)

    def _post_next(self, run: Run) -> bool:
        """Post the next step, if there is room for it."""
        step = run.steps[run.posted]
        if step.size > self.queue.free:
            return False
        run.posted += 1
        if run.posted == len(run.steps):
            run.signal.notify()
        self.queue.post_step(step, run.on_step)
        return True

    def _may_overrun(self, run: Run) -> bool:
        step = run.steps[run.posted]
        rest = step.size + run.steps[-1].last_id - step.last_id
        return run.eager and run.completed >= step.after and rest <= self.queue.free

    def resume(self, run: Run) -> None:
        """Put paused work back in the backlog, which the queue is about to advance."""
        if run in self._paused:
            self.backlog[run] = self._paused.pop(run)

    def cut_short(self, run: Run) -> None:
        """Post no more of ``run``."""
        if not run.is_posted():
            self.backlog.pop(run, None)
            self._paused.pop(run, None)
            run.steps = run.steps[: run.posted]
            if run.completed == run.posted:
                self.finish(run, False)
            self.advance()

    def finish(self, run: Run, failed: bool) -> None:
        del self.unfinished[run]
        run.plan.running = False
        for region in run.plan.regions:
            region._users -= 1
            if region._domain is None and not region._users:
                self.qp.domain._release_now(region)
        run.failed = failed
        run.done = True
        run.signal.notify()
        if run.waiters is not None:
            run.waiters.notify_all()

    def _on_state(self, state: State) -> None:
        if state.ended:
            self.backlog.clear()
            self._paused.clear()
            for run in list(self.unfinished):
                self.ended_by_close = state.closed
                self.finish(run, True)


class WorkQueues:
    """A connection's two queues, and the rules for what may go on each.

    :param receives: None where the receive queues at both ends are a stream's
    :param has_inbox: whether the connection posts its own receives
    """

    def __init__(
        self, qp: ManagedQueuePair, sends: Reservation, receives: Queue | None, has_inbox: bool
    ) -> None:
        self._qp = qp
        self.sends = WorkQueue(qp, sends)
        self.receives = None if receives is None else WorkQueue(qp, receives)
        self._has_inbox = has_inbox

    def plan(self, work: Work) -> Plan:
        """Check work that is about to start. Encode it too, unless its READs need second keys."""
        if not self._qp.is_open:
            self._qp.check_usable()
        plan = plan_work(self._qp, work)
        self._queue_for(plan)
        if plan.steps is None and not plan.sinks():
            plan.encode([])
        return plan

    def start(self, plan: Plan, eager: bool) -> Run:
        try:
            return self._queue_for(plan).start(plan, eager)
        except KeyboardInterrupt as error:
            self._qp.interrupt(error)
            raise

    def _queue_for(self, plan: Plan) -> WorkQueue:
        if self.receives is None:
            if not plan.is_one_sided():
                raise RuntimeError(
                    "a stream's connection is for READ, WRITE and atomics only; "
                    "SENDs, receives and immediates would corrupt the stream"
                )
        elif plan.has_receives():
            if self._has_inbox:
                raise RuntimeError(
                    "this connection posts its own receives (Options.receive_buffers), "
                    "so use receive(), or set that option to 0"
                )
            return self.receives
        if not self._qp.is_open and self._qp.state.connecting:
            raise RuntimeError("only receives can be posted before the connection is made")
        return self.sends
