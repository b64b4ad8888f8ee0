"""Polling a queue pair, and passing each completion to whoever expects it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..._model.operations import Completion
from ..._model.provider import Device, QueuePair
from ..running.pump import Pump
from ..running.runtime import Runtime
from .states import State

Handler: TypeAlias = Callable[[Completion], None]


class Dispatcher:
    """The part of a ``ManagedQueuePair`` that every message passes through."""

    def __init__(
        self, runtime: Runtime, pump: Pump, device: Device, queue: QueuePair, send_depth: int
    ) -> None:
        self.runtime = runtime
        self.pump = pump
        self.queue = queue
        # Compiled code reads these copies much sooner than it would find the originals.
        self.send_depth = send_depth
        self.longest_message = device.limits.message_size
        self.completes_broken_reads = device.limits.completes_broken_reads
        self.reads_need_remote_write = device.reads_need_remote_write
        self._loop = runtime.loop
        self.set_state(State.CONNECTING)
        #: What to call when the request with each id succeeds.
        self.expected: dict[int, Handler] = {}
        #: How many of the send queue's clients have signalled requests in flight, and how many of
        #: those need to hear at once when one completes. ``queues.py`` keeps these counts.
        self.busy_senders = 0
        self.waiting_senders = 0
        #: Whether the present ``reap`` has to poll once more before it returns.
        self.poll_again = False
        self._dispatching = False
        self._next_id = 1

    def set_state(self, state: State) -> None:
        self.state = state
        self.is_open = state is State.OPEN
        self.failing = state.failing
        self.ended = state.ended

    def check_caller(self) -> None:
        if self._loop.identify() != self._loop.identity:
            self.runtime.check_caller()

    def take_ids(self, count: int) -> int:
        """Return the first of ``count`` consecutive new ids."""
        first = self._next_id
        self._next_id = first + count
        return first

    def arm(self) -> None:
        try:
            if self.waiting_senders:
                self.queue.arm()
            else:
                self.queue.arm_receives()
        except BaseException as error:
            self.contain(error)

    def reap(self) -> bool:
        """Poll, dispatch the completions, and say whether there were any.

        If a handler calls this, the poll is put off until the present completions are dispatched.
        """
        if self._dispatching:
            self.poll_again = True
            return False
        if self.ended:
            return False
        try:
            completions = self.queue.poll() if self.busy_senders else self.queue.poll_receives()
            if completions:
                self._dispatch(completions)
            while self.poll_again and not self.ended:
                self.poll_again = False
                failing = self.failing
                self._dispatch(self.queue.poll())
                if failing and not self.ended:
                    self._end_after_failure()
        except BaseException as error:
            self.contain(error)
            return True
        return len(completions) > 0

    def _dispatch(self, completions: Sequence[Completion]) -> None:
        self._dispatching = True
        try:
            for completion in completions:
                wr_id, status, _, _, _ = completion
                if status:
                    self._note_failure(completion)
                elif (handler := self.expected.pop(wr_id, None)) is not None:
                    handler(completion)
        finally:
            self._dispatching = False

    # The subclass deals with all that goes wrong.

    def _note_failure(self, completion: Completion) -> None:
        raise NotImplementedError

    def _end_after_failure(self) -> None:
        raise NotImplementedError

    def contain(self, error: BaseException) -> None:
        raise NotImplementedError
