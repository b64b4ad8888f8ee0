"""The logger, and what keeps peers from flooding it and us from warning without cause."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

logger = logging.getLogger("anyrdma")

_LINES = 60
_PERIOD = 60.0

tcp_is_intended = ContextVar("tcp_is_intended", default=False)


@contextmanager
def intending_tcp(intended: bool) -> Iterator[None]:
    """Keep ``auto`` from warning that it takes TCP, for a stream whose bulk data goes elsewhere."""
    token = tcp_is_intended.set(intended)
    try:
        yield
    finally:
        tcp_is_intended.reset(token)


@dataclass(slots=True)
class _Period:
    end: float
    lines: int = 0


class PeerLog:
    """Each level has an allowance of its own, so that chatter cannot crowd out an error."""

    def __init__(self) -> None:
        self._periods: dict[int, _Period] = {}

    def log(
        self, level: int, message: str, *arguments: object, error: BaseException | None = None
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
