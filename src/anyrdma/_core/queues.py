"""What a scope owns of a connection."""

from __future__ import annotations

from anyio.lowlevel import checkpoint

from .circuit import Circuit
from .inbox import Inbox
from .scope import Stage
from .work import WorkQueue


class Queues:
    """A circuit's queues, and their closing. It outlives a ``Connection`` that is dropped."""

    def __init__(self, circuit: Circuit, *, has_inbox: bool) -> None:
        self._circuit = circuit
        self.sends = WorkQueue(circuit, circuit.options.send_depth, receives=False)
        self.receives = WorkQueue(circuit, circuit.options.receive_depth, receives=True)
        circuit.scope.own(self, Stage.CONNECTIONS)
        try:
            self.inbox = Inbox(circuit) if has_inbox else None
        except BaseException:
            self._abort()
            raise

    async def aclose(self) -> None:
        circuit = self._circuit
        circuit.closed = True
        try:
            if self.inbox is not None:
                self.inbox.signal.notify()
            await self.sends.aclose()
            circuit.end()
            await (circuit.domain.aclose() if circuit.owns_domain else checkpoint())
        finally:
            self._abort()

    def _abort(self) -> None:
        circuit = self._circuit
        circuit.closed = True
        circuit.end()
        if circuit.owns_domain:
            circuit.domain._abort()
        circuit.scope.disown(self)

    def __str__(self) -> str:
        return f"connection {self._circuit}"
