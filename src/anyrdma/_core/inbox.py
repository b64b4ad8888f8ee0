"""The messages behind ``Connection.receive``."""

from __future__ import annotations

from collections import deque

from anyio import EndOfStream
from anyio.lowlevel import checkpoint

from .._model.completions import Message
from .._model.provider import Completion
from .circuit import Circuit
from .pump import Signal
from .slots import ReceiveSlots


class Inbox:
    """A message keeps its slot until it is taken, which bounds what a peer can make us hold."""

    def __init__(self, circuit: Circuit) -> None:
        self.signal = Signal()
        self._circuit = circuit
        self.arrived: deque[Completion] = deque()
        options = circuit.options
        self._slots = ReceiveSlots(
            circuit, options.receive_buffers, options.max_message_size, self._on_message
        )
        circuit.on_end.append(self.signal.notify)

    def _on_message(self, completion: Completion) -> None:
        self.arrived.append(completion)
        self.signal.notify()

    async def receive(self) -> Message:
        circuit = self._circuit
        if self.arrived or circuit.ended or circuit.closed:
            await checkpoint()
        while not (self.arrived or circuit.ended or circuit.closed):
            await circuit.pump.wait(self.signal, circuit)
        if circuit.closed:
            raise circuit.unusable()
        if not self.arrived:
            raise EndOfStream if circuit.cause is None else circuit.unusable()

        wr_id, _, length, immediate, is_write = self.arrived.popleft()
        data = b"" if is_write else self._slots.view(wr_id, length).tobytes()
        self._slots.post(wr_id)
        circuit.pump.watch(circuit)
        return Message(data, immediate, is_write)
