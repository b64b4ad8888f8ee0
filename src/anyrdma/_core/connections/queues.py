"""Posting to a queue pair's two queues, and counting the room in them.

A full queue is an error to a device, so every post goes through this count. Several clients use
one send queue: a stream's messages, its keepalive, and the program's own requests. Each *reserves*
part of the depth, so that none can keep another waiting.

A *quiet* reservation's completions wake nobody. They are reaped when the queue pair is polled for
some other reason, or when the client has run out of room and asks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Final

from ..._model.operations import Completion, Operation
from .dispatching import Handler
from .queue_pair import ManagedQueuePair
from .states import State
from .steps import Step

#: The id of unsignalled requests. They complete only by failing, which ends the queue pair.
_UNSIGNALLED: Final = 0


class Queue:
    def __init__(self, qp: ManagedQueuePair, depth: int) -> None:
        self._qp = qp
        self.depth = depth
        #: How many more requests may be posted. It is zero for good once the queue pair fails.
        self.free = depth
        #: Called when a completion has made room.
        self.on_room: Callable[[], None] | None = None
        #: For each signalled request in flight: the room that it will free, and its handler.
        self._signalled: deque[tuple[int, Handler | None]] = deque()
        self._unsignalled = 0
        qp.observe(self._on_state)

    def expect(self, wr_id: int, count: int, handler: Handler | None) -> None:
        """Count a post of ``count`` requests, the last of them signalled."""
        self.free -= count
        self._signalled.append((self._unsignalled + count, handler))
        self._unsignalled = 0
        self._qp.expected[wr_id] = self._on_completion

    def post_step(self, step: Step, handler: Handler) -> None:
        self.expect(step.last_id, step.size, handler)
        try:
            self._post_step(step)
        except OSError as error:
            self._qp.fail(error)

    def _post_step(self, step: Step) -> None:
        raise NotImplementedError

    def _on_completion(self, completion: Completion) -> None:
        self._complete(completion)

    def _complete(self, completion: Completion) -> None:
        # A queue completes in order, and a completion also frees the unsignalled ones before it.
        count, handler = self._signalled.popleft()
        if not self._qp.failing:
            self.free += count
        if handler is not None:
            handler(completion)
        if self.on_room is not None:
            self.on_room()

    def _on_state(self, state: State) -> None:
        # Part of a post that was refused may have been queued, so nothing more may follow.
        if state.failing or state.ended:
            self.free = 0
        if state.ended:
            self._signalled.clear()
            self.on_room = None


class ReceiveQueue(Queue):
    """The receive queue, for the program's own receives."""

    def _post_step(self, step: Step) -> None:
        self._qp.queue.post_receive(step.last_id, step.payload.segments)


class Reservation(Queue):
    """One client's part of the send queue. The client checks ``free`` before it posts.

    Each completion takes time to dispatch. So a request without a handler is signalled only when
    half of the reservation is waiting to be freed.
    """

    def __init__(self, qp: ManagedQueuePair, depth: int, *, quiet: bool) -> None:
        Queue.__init__(self, qp, depth)
        self._most_unsignalled = (depth - 1) // 2
        self._quiet = quiet
        self._starts_unarmed = qp.shape.quiet_sends
        self._waiting = False

    def expect(self, wr_id: int, count: int, handler: Handler | None) -> None:
        qp = self._qp
        if not self._signalled:
            qp.busy_senders += 1
            if not self._quiet:
                self._set_waiting(True)
                if self._starts_unarmed:
                    qp.pump.poller.note_unarmed(qp)
        Queue.expect(self, wr_id, count, handler)

    def _complete(self, completion: Completion) -> None:
        is_last = len(self._signalled) == 1
        if is_last:
            self._qp.busy_senders -= 1
        if self._waiting and (is_last or self._quiet):
            self._set_waiting(False)
        Queue._complete(self, completion)

    def _set_waiting(self, waiting: bool) -> None:
        self._waiting = waiting
        self._qp.waiting_senders += 1 if waiting else -1

    def has_lost_requests(self) -> bool:
        """Say whether one failed or was flushed. Only one client may post unsignalled ones."""
        return not self._qp.unserved.isdisjoint((None, self._on_completion))

    def seek_room(self) -> bool:
        """Reap, and say whether that brought anything. If not, ``on_room`` is sure to follow."""
        qp = self._qp
        if qp.reap():
            return True
        if self._waiting or not self._signalled:
            return False
        self._set_waiting(True)
        qp.arm()
        return qp.reap()

    def _post_step(self, step: Step) -> None:
        if step.size == 1:
            self._qp.queue.post(step.last_id, step.payload, True, step.interim)
        else:
            self._qp.queue.post_chain(step.payload, step.interim)

    def post(self, operation: Operation, handler: Handler | None = None) -> None:
        wr_id = self._count_one(handler)
        try:
            self._qp.queue.post(wr_id, operation, wr_id != _UNSIGNALLED)
        except OSError as error:
            self._qp.fail(error)

    def send_inline(
        self, header: bytes, payload: bytes | memoryview, handler: Handler | None = None
    ) -> None:
        wr_id = self._count_one(handler)
        try:
            self._qp.queue.send_inline(wr_id, header, payload, wr_id != _UNSIGNALLED)
        except OSError as error:
            self._qp.fail(error)

    def _count_one(self, handler: Handler | None) -> int:
        """Count a request that is about to be posted, and return its id."""
        if handler is None and self._unsignalled < self._most_unsignalled:
            self._unsignalled += 1
            self.free -= 1
            return _UNSIGNALLED
        wr_id = self._qp.take_ids(1)
        self.expect(wr_id, 1, handler)
        return wr_id


class SendQueue:
    """Shares out the depth of a queue pair's send queue."""

    def __init__(self, qp: ManagedQueuePair) -> None:
        self._qp = qp
        self._unreserved = qp.shape.send_depth

    def reserve(self, depth: int, *, quiet: bool = False) -> Reservation:
        assert depth <= self._unreserved, "the queue pair was made too shallow for its clients"
        self._unreserved -= depth
        return Reservation(self._qp, depth, quiet=quiet)
