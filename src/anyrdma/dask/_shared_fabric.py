"""One fabric for each event loop, for as long as a comm or a listener uses it.

Dask has no scope to offer, and closes things from ordinary functions and from finalizers.

Its streams are patient, because a worker's event loop stands still while a task holds the GIL.
TCP's kernel connects and closes on its behalf, but a stream needs that loop for both.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

import anyio
import dask.config
from dask.utils import parse_timedelta

from .. import Options
from .._background import BackgroundFabric, spawn

#: In seconds, as are the others. How long data that is still here may hold up the loop's end.
SHUTDOWN_TIMEOUT = 120
_LEAST_PATIENCE = 60
_WITHOUT_TTL = 24 * 3600

_by_loop: dict[asyncio.AbstractEventLoop, SharedFabric] = {}


class SharedFabric(BackgroundFabric):
    """It stays open during ``with shared_fabric():``, and while any task of :meth:`spawn` runs."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._users = 0
        self._tasks: set[asyncio.Task[None]] = set()
        #: The tasks of closed comms that still have data to send.
        self.flushing: set[asyncio.Task[None]] = set()
        #: The tasks of stopped listeners that still have their ports.
        self.stopping: set[asyncio.Task[None]] = set()
        # Polling would take the GIL from the threads that compute.
        super().__init__(provider=None, spin=0)

    async def _run(self, provider: str | None, spin: float | None) -> None:
        try:
            await super()._run(provider, spin)
        finally:
            self._stop_sharing()

    async def _keep_open(self) -> None:
        try:
            await super()._keep_open()
        finally:
            # The loop is ending. A comm's task that is cancelled closes it, in a limited time.
            if closing := self.flushing | {task for task in self._tasks if task.cancelling()}:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(closing)

    def spawn(self, work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        self.__enter__()
        self._tasks.add(task := spawn(work, name))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self.__exit__)
        return task

    def __enter__(self) -> SharedFabric:
        self._users += 1
        return self

    def __exit__(self, *outcome: object) -> None:
        self._users -= 1
        if not self._users:
            self._stop_sharing()
            self.closing.set()

    def _stop_sharing(self) -> None:
        if _by_loop.get(self._loop) is self:
            del _by_loop[self._loop]


def shared_fabric() -> SharedFabric:
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        _by_loop[loop] = SharedFabric()
    return _by_loop[loop]


def _seconds(key: str) -> float:
    return float(parse_timedelta(dask.config.get(key) or 0))


def patience() -> float:
    """How long a peer may be busy: until a scheduler would take it for dead."""
    ttl = _seconds("distributed.scheduler.worker-ttl") or _WITHOUT_TTL
    return max(ttl, _seconds("distributed.comm.timeouts.connect"), _LEAST_PATIENCE)


def refusal_time() -> float:
    """How long to wait for a refusal. Dask cuts its first attempt short after a fifth."""
    return _seconds("distributed.comm.timeouts.connect") / 6


def stream_options() -> Options:
    return Options(
        connect_timeout=patience(),
        close_timeout=max(patience(), SHUTDOWN_TIMEOUT),
        handshake_timeout=_LEAST_PATIENCE,
        # Large frames go by READ, so bulk needs no window, and a cluster has many streams.
        stream_window=2 << 20,
    )
