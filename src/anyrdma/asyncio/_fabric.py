"""A fabric that lives in a task of its own."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Coroutine
from types import TracebackType
from typing import Any, Self, final

from anyio.lowlevel import checkpoint_if_cancelled

from .. import Fabric
from .._background import BackgroundFabric
from ._tasks import hiding_children, spawn


class _Host(BackgroundFabric):
    """Has no reference to the :class:`StartedFabric`, which can therefore warn if it is dropped."""

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def run() -> None:
            await hiding_children(coroutine)

        task = spawn(run(), "fabric")
        # The task may be cancelled before its first step.
        task.add_done_callback(lambda _: coroutine.close())
        return task


@final
class StartedFabric(Fabric):
    """A :class:`~anyrdma.Fabric` that lasts until it is closed. :func:`start_fabric` makes it."""

    def __init__(self, fabric: Fabric, host: _Host) -> None:
        super().__init__(fabric)
        self._host = host
        self._closed = False

    async def aclose(self) -> None:
        """Close everything in the fabric gracefully, or abort it if this is cancelled.

        Any task may call this, any number of times.
        """
        self._closed = True
        host = self._host
        try:
            await checkpoint_if_cancelled()
            host.closing.set()
            await asyncio.wait([host.task])
        finally:
            await host.abort()
        if not host.task.cancelled():
            host.task.result()

    async def _abort(self) -> None:
        self._closed = True
        await self._host.abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        await (self.aclose() if exc_type is None else self._abort())

    def __del__(self) -> None:
        if not self._closed:
            warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=1, source=self)


async def start_fabric(provider: str | None = None, spin: float | None = None) -> StartedFabric:
    """Open a fabric that needs no ``async with`` block.

    The arguments are those of :func:`anyrdma.open_fabric`.
    """
    host = _Host(provider, spin)
    try:
        fabric = await host.fabric()
    except BaseException:
        await host.abort()
        raise
    return StartedFabric(fabric, host)


async def given_or_private(fabric: Fabric | None) -> tuple[Fabric, StartedFabric | None]:
    """Return the fabric to use, and the one to close afterwards, if any."""
    if fabric is None:
        private = await start_fabric()
        return private, private
    if not isinstance(fabric, Fabric):
        raise TypeError(f"fabric must be an anyrdma.Fabric or None, not {fabric!r}")
    return fabric, None
