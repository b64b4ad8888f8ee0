"""Resolving routes in a thread, for hosts that run ibacm.

There ``rdma_resolve_route`` first asks that daemon, on RoCE too, and waits without a timeout.
"""

import errno
import os
import threading
from collections import deque

from .._model.errors import RdmaError
from .discovery import exists
from .objects.connection_manager import CmId
from .objects.failures import failed
from .objects.resource import hold, release

#: Where librdmacm looks for the daemon.
FILES = ("/run/ibacm.sock", "/run/ibacm.port")


def is_present() -> bool:
    return any(map(exists, FILES))


class RouteResolver:
    """Works through its ids in one thread, since librdmacm asks one question at a time anyway.

    Success is reported on the id's channel as usual. The descriptor is readable after a failure.
    """

    def __init__(self, timeout: float) -> None:
        try:
            self._fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        except OSError as error:
            raise failed("eventfd", error.errno or errno.EIO) from error
        self._timeout = timeout
        # The lock guards the descriptor and all of these.
        self._lock = threading.Lock()
        self._waiting: deque[CmId] = deque()
        self._failures: list[tuple[CmId, RdmaError]] = []
        self._running = False
        self._closed = False

    def fileno(self) -> int:
        return self._fd

    def start(self, cm_id: CmId) -> None:
        """Resolve the id's route. It may be closed at any time."""
        with self._lock:
            if not self._running:
                try:
                    threading.Thread(target=self._run, name="anyrdma-route", daemon=True).start()
                except RuntimeError as error:
                    raise RdmaError(errno.EAGAIN, f"rdma_resolve_route: {error}") from None
                self._running = True
            # While the daemon hangs, ids that were given up must not pile up.
            while self._waiting and self._waiting[0].closed:
                self._waiting.popleft()
            self._waiting.append(cm_id)

    def take_failures(self) -> list[tuple[CmId, RdmaError]]:
        with self._lock:
            failures, self._failures = self._failures, []
            if failures:
                os.eventfd_read(self._fd)
        return failures

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._waiting.clear()
            os.close(self._fd)

    def _run(self) -> None:
        while (cm_id := self._next()) is not None:
            try:
                hold([cm_id])
                try:
                    cm_id.resolve_route(self._timeout)
                finally:
                    release([cm_id])
            except RdmaError as error:
                with self._lock:
                    if not (self._closed or cm_id.closed):
                        self._failures.append((cm_id, error))
                        os.eventfd_write(self._fd, 1)

    def _next(self) -> CmId | None:
        with self._lock:
            self._running = bool(self._waiting)
            return self._waiting.popleft() if self._waiting else None
