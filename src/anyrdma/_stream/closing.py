"""Streams that end with an ``async with`` block, in a fabric that outlives it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property
from weakref import WeakSet

import anyio

from .accept_queue import AcceptQueue
from .driver import StreamDriver
from .stream import RdmaStream


class RememberingAcceptQueue(AcceptQueue):
    @cached_property
    def taken(self) -> WeakSet[StreamDriver]:
        """The streams that were handed out. The runtime keeps alive those that are open."""
        return WeakSet()

    async def take(self) -> StreamDriver:
        driver = await super().take()
        self.taken.add(driver)
        return driver


def closing(stream: RdmaStream) -> AbstractAsyncContextManager[None]:
    return closing_all([stream._driver])


@asynccontextmanager
async def closing_all(drivers: Collection[StreamDriver]) -> AsyncIterator[None]:
    """Close as a fabric does: gracefully if the block ends normally, and otherwise at once."""
    try:
        yield
        async with anyio.create_task_group() as closers:
            for driver in list(drivers):
                closers.start_soon(driver.aclose)
    finally:
        for driver in list(drivers):
            driver.abort()
