"""Noticing that the peer of an idle stream has gone."""

from __future__ import annotations

from typing import Final

from .._core.connections.queue_pair import ManagedQueuePair
from .._core.connections.queues import Reservation
from .._core.connections.states import State
from .._model.operations import WRITE, new_operation

#: A zero-length WRITE needs no receive, and fails if the peer's device is silent. Its key is not
#: looked up, but iWARP reserves zero, so this has the one that cxgb4's own probes have.
PROBE: Final = new_operation(WRITE, (), 0, 1)


def keep_alive(qp: ManagedQueuePair, sends: Reservation) -> None:
    """Probe the peer at each interval until the queue pair ends, unless the transport does so."""
    interval, timers = qp.options.keepalive, qp.runtime.timers
    if interval is None or qp.state.ended:
        return

    def probe() -> None:
        if not sends.free:
            qp.reap()
        if qp.state.ended:
            return
        timers.call_later(interval, probe)
        # With a reservation of one, the probe is signalled, and only one is in flight at a time.
        try:
            if not qp.link.keep_alive(interval) and sends.free:
                sends.post(PROBE)
        except Exception as error:
            qp.contain(error)

    def on_state(state: State) -> None:
        if state.ended:
            timers.cancel(probe)

    qp.observe(on_state)
    timers.call_later(interval, probe)
    qp.link.keep_alive(interval)
