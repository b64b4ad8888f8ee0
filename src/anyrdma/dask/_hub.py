"""One fabric for each event loop, for as long as a comm or a listener uses it.

Dask has no scope to offer, and closes things from ordinary functions and from finalizers.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

from .. import Fabric, open_fabric

_hubs: dict[asyncio.AbstractEventLoop, Hub] = {}
#: An event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


class Hub:
    """``with current_hub() as hub:`` keeps its fabric open, and so does :meth:`spawn`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._users = 0
        self._unused = asyncio.Event()
        self._opened: asyncio.Future[Fabric] = self._loop.create_future()
        self._task = spawn(self._run())

    async def _run(self) -> None:
        try:
            # Polling would take the GIL from the threads that compute.
            async with open_fabric(spin=0) as fabric:
                self._opened.set_result(fabric)
                await self._unused.wait()
        finally:
            self._retire()

    async def fabric(self) -> Fabric:
        if not self._opened.done():
            outcomes: list[asyncio.Future[Any]] = [self._opened, self._task]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()
        return self._opened.result()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.__enter__()
        task = spawn(work)
        task.add_done_callback(self.__exit__)
        return task

    def __enter__(self) -> Hub:
        self._users += 1
        return self

    def __exit__(self, *outcome: object) -> None:
        self._users -= 1
        if not self._users:
            self._retire()
            self._unused.set()

    def _retire(self) -> None:
        if _hubs.get(self._loop) is self:
            del _hubs[self._loop]


def current_hub() -> Hub:
    loop = asyncio.get_running_loop()
    if loop not in _hubs:
        _hubs[loop] = Hub()
    return _hubs[loop]
