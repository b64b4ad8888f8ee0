"""What stands in for the send ring on a device that takes even long messages inline.

Such a device holds the data until it has sent it. A peer may grant any amount of credit and then
read nothing, so it is our own completions that bound how much that can be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from .._core.connections.queues import Reservation
from .._model.provider import Completion
from .byte_queue import Chunk, joined
from .send_ring import NO_ROOM

#: One message in every 4 MiB is signalled, and sending stops while three of those are in flight.
_BYTES_PER_SIGNAL: Final = 4 << 20
_MOST_SIGNALS: Final = 3


class InlineSends:
    wants_message = False

    def __init__(self, sends: Reservation, longest: int) -> None:
        self._sends = sends
        self._longest = longest
        self._unsignalled_bytes = 0
        self._signals = 0

    def room_for(self, length: int) -> int:
        return NO_ROOM if self._signals == _MOST_SIGNALS else min(length, self._longest)

    def post(self, header: bytes, pieces: Sequence[Chunk]) -> None:
        payload, handler = joined(pieces), None
        self._unsignalled_bytes += len(payload)
        if self._unsignalled_bytes >= _BYTES_PER_SIGNAL:
            self._unsignalled_bytes, handler = 0, self._on_sent
            self._signals += 1
        self._sends.send_inline(header, payload, handler)

    def _on_sent(self, completion: Completion) -> None:
        self._signals -= 1

    def next_handler(self) -> None:
        """Return nothing, since short messages free nothing."""

    def review(self) -> bool:
        """Say that no review is needed, since there is no memory to give back."""
        return False
