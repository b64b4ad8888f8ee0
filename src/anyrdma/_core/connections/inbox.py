"""The messages behind ``Connection.receive``."""

from __future__ import annotations

from collections import deque

from anyio import EndOfStream
from anyio.lowlevel import checkpoint

from ..._model.completions import Message
from ..._model.operations import Completion
from ..._util.interrupts import defers_ctrl_c
from ..._util.signals import WaitingLine
from ..memory.regions import segment_of
from .private_memory import register_until_end
from .queue_pair import ManagedQueuePair


class Inbox:
    """Equal slices of one region, each posted as a receive.

    A message keeps its slice until it is taken, which bounds what a peer can make us hold.
    """

    def __init__(self, qp: ManagedQueuePair) -> None:
        count, size = qp.options.receive_buffers, qp.options.max_message_size
        region = register_until_end(qp, count * size)
        self.arrived: deque[Completion] = deque()
        self._qp = qp
        self._receivers = WaitingLine()
        self._first_id = qp.take_ids(count)
        self._size = size
        self._view = region.buffer
        self._segments = [(segment_of(region.scatter(n * size, size)),) for n in range(count)]
        qp.observe(lambda state: self._receivers.notify_all())
        for number in range(count):
            self._post(self._first_id + number)

    def _post(self, wr_id: int) -> None:
        qp = self._qp
        if qp.state.ended:
            return
        qp.expected[wr_id] = self._on_message
        try:
            qp.queue.post_receive(wr_id, self._segments[wr_id - self._first_id])
        except OSError as error:
            qp.fail(error)

    def _on_message(self, completion: Completion) -> None:
        self.arrived.append(completion)
        self._receivers.notify_one()

    @defers_ctrl_c
    async def receive(self) -> Message:
        qp = self._qp
        if self.arrived or qp.state.ended or qp.state.closed:
            await checkpoint()
        while not (self.arrived or qp.state.ended or qp.state.closed):
            await self._receivers.wait(lambda signal: qp.pump.wait(signal, qp))
        if qp.state.closed:
            raise qp.unusable()
        if not self.arrived:
            raise EndOfStream if qp.cause is None else qp.unusable()

        wr_id, _, length, immediate, is_write = self.arrived.popleft()
        start = (wr_id - self._first_id) * self._size
        data = b"" if is_write else self._view[start : start + length].tobytes()
        self._post(wr_id)
        qp.poller.watch(qp)
        return Message(data, immediate, is_write, _written=length)
