"""The hot path of ``execute``: one plain request, which is often done by the first poll.

It takes the same steps as all other work (check, encode, post, wait), but makes a batch and an
entry in the table of posted work only if the request turns out to be still in flight. That is safe
because nothing else runs between the post and the poll. Whatever this file does not recognize at a
glance takes the general way, which also explains every mistake.
"""

from __future__ import annotations

from ..._model.completions import WorkCompletion
from ..._model.provider import LENGTH, OPCODE, READ, SEND, STATUS, WR_ID, WRITE
from ..._util.interrupts import defers_ctrl_c
from .batches import Batch
from .checks import CheckedWork
from .queue_pair import ManagedQueuePair
from .queues import Step
from .requests import WorkRequest
from .states import OPEN
from .work import PendingWork, WorkQueue, plain_completion


class Shortcut:
    def __init__(self, qp: ManagedQueuePair, sends: WorkQueue, *, may_send: bool) -> None:
        self._qp = qp
        self._sends = sends
        self._longest = qp.device.limits.message_size
        self._opcodes = {WRITE}
        if may_send:
            self._opcodes.add(SEND)
        if not qp.device.reads_need_remote_write:
            self._opcodes.add(READ)

    @defers_ctrl_c
    def run(self, request: WorkRequest) -> WorkCompletion | PendingWork | None:
        """Post ``request`` and poll once, or return None if it has to take the general way."""
        qp, sends = self._qp, self._sends
        operation, regions = request._operation, request._regions
        if not (
            operation[OPCODE] in self._opcodes
            and len(regions) == 1
            and regions[0]._domain is qp.domain
            and operation[LENGTH] <= self._longest
            and qp.state is OPEN
            and sends.queue.free
            and not sends.backlog
        ):
            return None

        wr_id, refusal = qp.take_ids(1), None
        try:
            try:
                qp.queue.post(wr_id, operation, True)
            except OSError as error:
                refusal = error
            polled = qp.queue.poll()
            if len(polled) == 1 and refusal is None:
                (completion,) = polled
                if completion[WR_ID] == wr_id and not completion[STATUS]:
                    return plain_completion(operation[LENGTH])
            work = CheckedWork([request], regions, (operation[OPCODE],), operation[LENGTH])
            pending = sends.adopt(Batch(qp, work, wr_id, [Step(wr_id, 1, operation)]))
        except BaseException as error:
            qp.interrupt(error)
            raise
        if polled:
            qp.reap(polled)
        if refusal is not None:
            qp.fail(refusal)
        return pending
