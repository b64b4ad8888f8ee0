"""What is under way with one peer, for its statistics, its timeouts and the warning of a stall."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from ..._util.loop_thread import last_awaited
from ..._util.peer_log import PeerLog
from ..._util.timers import Timers

#: In seconds. A transfer is looked at this often, and has stalled if so many looks find it idle.
_LOOK_PERIOD, _STALLED_LOOKS = 5.0, 6
_HEADER_SHOWN = 40


@dataclass(frozen=True, slots=True)
class TransferStatistics:
    """One call that is under way."""

    #: ``"send"``, ``"read"``, ``"call"``, ``"fetch"`` or ``"reply"``.
    kind: str
    #: The header, or the name that is fetched.
    header: bytes
    #: The size of its arrays.
    nbytes: int
    #: How many of those have moved. A sender hears of that about once a second.
    bytes_moved: int
    #: Such as ``"the arrays to be read"``.
    waiting_for: str


class Activity:
    """One call, for the length of a ``with`` block."""

    __slots__ = ("_watch", "header", "idle_looks", "kind", "moved", "nbytes", "waiting_for")

    def __init__(self, watch: Watch, kind: str, header: bytes, waiting_for: str) -> None:
        self._watch = watch
        self.kind = kind
        self.header = header
        self.waiting_for = waiting_for
        self.nbytes = self.moved = self.idle_looks = 0

    def __enter__(self) -> Self:
        self._watch.add(self)
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        del self._watch.activities[self]
        if exc_type is not None:
            last_awaited.set(str(self))

    def note_progress(self, moved: int) -> None:
        self.moved = moved
        # One that has been warned of is not warned of again.
        if self.idle_looks <= _STALLED_LOOKS:
            self.idle_looks = 0

    def statistics(self) -> TransferStatistics:
        return TransferStatistics(self.kind, self.header, self.nbytes, self.moved, self.waiting_for)

    def __str__(self) -> str:
        header = repr(self.header[:_HEADER_SHOWN]) + "..." * (len(self.header) > _HEADER_SHOWN)
        moved = f"; {self.moved} of {self.nbytes} bytes have moved" if self.nbytes else ""
        return f"{self.waiting_for} (a {self.kind} of {header}, with {self._watch.peer}{moved})"


class Watch:
    """Its timer runs only while something is under way, and no transfer reads the clock for it."""

    def __init__(self, timers: Timers, peer: str) -> None:
        self.peer = f"the peer at {peer}"
        self.activities: dict[Activity, None] = {}
        self._timers = timers
        self._is_set = False
        self._log = PeerLog()

    def add(self, activity: Activity) -> None:
        self.activities[activity] = None
        if not self._is_set:
            self._is_set = True
            self._timers.call_later(_LOOK_PERIOD, self._look)

    def _look(self) -> None:
        for activity in self.activities:
            activity.idle_looks += 1
            # The first look may have come just after the call began.
            if activity.idle_looks == _STALLED_LOOKS + 1:
                seconds = _LOOK_PERIOD * _STALLED_LOOKS
                message = "a transfer has made no progress for %g s: it waits for %s"
                self._log.log(logging.WARNING, message, seconds, str(activity))
        self._is_set = bool(self.activities)
        if self._is_set:
            self._timers.call_later(_LOOK_PERIOD, self._look)

    def stop(self) -> None:
        self._timers.cancel(self._look)
