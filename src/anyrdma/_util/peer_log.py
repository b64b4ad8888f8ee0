"""The logger, and a rate limit for the lines that peers can cause, so that they cannot flood it."""

import logging
from dataclasses import dataclass
from time import monotonic

logger = logging.getLogger("anyrdma")

_LINES = 60
_PERIOD = 60.0


@dataclass(slots=True)
class _Period:
    end: float
    lines: int = 0


class PeerLog:
    """Each level has an allowance of its own, so that chatter cannot crowd out an error."""

    def __init__(self) -> None:
        self._periods: dict[int, _Period] = {}

    def log(
        self, level: int, message: str, *arguments: object, error: Exception | None = None
    ) -> None:
        now = monotonic()
        period = self._periods.get(level)
        if period is None or now >= period.end:
            if period is not None and period.lines > _LINES:
                logger.log(level, "left out %d lines about peers", period.lines - _LINES)
            period = self._periods[level] = _Period(now + _PERIOD)
        period.lines += 1
        if period.lines <= _LINES:
            logger.log(level, message, *arguments, exc_info=error, stacklevel=2)
        elif period.lines == _LINES + 1:
            logger.log(level, "too many lines about peers: pausing for %.0f s", period.end - now)
