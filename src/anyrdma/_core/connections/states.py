"""The life of a queue pair, as a state machine.

A queue pair is CONNECTING until the connection manager establishes it, and then OPEN. From there
two things can happen to it, in either order, and the states record which of them have:

- It *fails*: a request completes with an error, a post is refused, or the link ends. It is not
  destroyed on the spot, because what has completed already may be the peer's last data. So it is
  FAILING for as long as it takes to dispatch that, during which no task runs.
- The program *closes* it. It is then CLOSING while posted work finishes, and refuses new work.

Then it is destroyed. It stays BROKEN until the program closes it too, since a call on a broken
connection and a call on a closed one raise different errors.

FLUSHED is for iWARP, where a connection that is refused flushes its receives before the connection
manager says why. A flush alone is therefore no failure until the connection has been made.
"""

from __future__ import annotations

import enum
from typing import Final


class State(enum.Enum):
    CONNECTING = "not yet connected"
    FLUSHED = "not yet connected, and flushed"
    OPEN = "open"
    FAILING = "failing"
    BROKEN = "ended"
    CLOSING = "closing"
    CLOSING_AND_FAILING = "closing and failing"
    CLOSED = "closed"

    def __init__(self, description: str) -> None:
        name = self._name_
        self.connecting = name in ("CONNECTING", "FLUSHED")
        self.failing = name in ("FAILING", "CLOSING_AND_FAILING")
        #: Whether the queue pair is destroyed, so that the device is done with every buffer.
        self.ended = name in ("BROKEN", "CLOSED")
        #: Whether the local side has asked to close.
        self.closed = name in ("CLOSING", "CLOSING_AND_FAILING", "CLOSED")


class Trigger(enum.Enum):
    ESTABLISH = enum.auto()
    FLUSH = enum.auto()
    FAIL = enum.auto()
    CLOSE = enum.auto()
    DESTROY = enum.auto()


#: A trigger that is not listed for a state leaves it as it is.
TRANSITIONS: Final[dict[State, dict[Trigger, State]]] = {
    State.CONNECTING: {
        Trigger.ESTABLISH: State.OPEN,
        Trigger.FLUSH: State.FLUSHED,
        Trigger.FAIL: State.FAILING,
        Trigger.CLOSE: State.CLOSING,
        Trigger.DESTROY: State.BROKEN,
    },
    State.FLUSHED: {
        Trigger.ESTABLISH: State.OPEN,
        Trigger.FAIL: State.FAILING,
        Trigger.CLOSE: State.CLOSING,
        Trigger.DESTROY: State.BROKEN,
    },
    State.OPEN: {
        Trigger.FLUSH: State.FAILING,
        Trigger.FAIL: State.FAILING,
        Trigger.CLOSE: State.CLOSING,
        Trigger.DESTROY: State.BROKEN,
    },
    State.FAILING: {
        Trigger.CLOSE: State.CLOSING_AND_FAILING,
        Trigger.DESTROY: State.BROKEN,
    },
    State.BROKEN: {
        Trigger.CLOSE: State.CLOSED,
    },
    State.CLOSING: {
        Trigger.FLUSH: State.CLOSING_AND_FAILING,
        Trigger.FAIL: State.CLOSING_AND_FAILING,
        Trigger.DESTROY: State.CLOSED,
    },
    State.CLOSING_AND_FAILING: {
        Trigger.DESTROY: State.CLOSED,
    },
    State.CLOSED: {},
}
