"""A fabric that lives in a task of its own."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self, final

from anyio.lowlevel import checkpoint_if_cancelled

from .. import Fabric, open_fabric
from ._tasks import spawn, stop
from ._transport import Transport


class _Host:
    """Holds the ``async with`` block open. It has no reference to the user's object."""

    def __init__(self, provider: str | None, spin: float | None) -> None:
        self.opened: asyncio.Future[Fabric] = asyncio.get_running_loop().create_future()
        self.closing = asyncio.Event()
        self.transports: set[Transport] = set()
        self.task = spawn(self._run(provider, spin), "fabric")

    async def _run(self, provider: str | None, spin: float | None) -> None:
        async with open_fabric(provider, spin) as fabric:
            self.opened.set_result(fabric)
            try:
                await self.closing.wait()
                # The fabric knows nothing of what transports have yet to send.
                while self.transports:
                    await asyncio.gather(*[each.close_with_fabric() for each in self.transports])
            finally:
                for transport in self.transports:
                    transport.abort_with_fabric()

    async def abort(self) -> None:
        await stop(self.task, self.task.cancel)


@final
class StartedFabric(Fabric):
    """A :class:`~anyrdma.Fabric` that lasts until it is closed. :func:`start_fabric` makes it."""

    def __init__(self, host: _Host) -> None:
        super().__init__(host.opened.result())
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
    outcomes: list[asyncio.Future[Any]] = [host.opened, host.task]
    try:
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
    except BaseException:
        await host.abort()
        raise
    if host.task.done():
        host.task.result()
    return StartedFabric(host)


async def given_or_private(fabric: Fabric | None) -> tuple[Fabric, StartedFabric | None]:
    """Return the fabric to use, and the one to close afterwards, if any."""
    if fabric is None:
        private = await start_fabric()
        return private, private
    if not isinstance(fabric, Fabric):
        raise TypeError(f"fabric must be an anyrdma.Fabric or None, not {fabric!r}")
    return fabric, None


@contextmanager
def enrolled(transport: Transport, fabric: Fabric | None) -> Iterator[None]:
    """Have a started fabric flush ``transport`` before it closes."""
    transports = fabric._host.transports if isinstance(fabric, StartedFabric) else set()
    transports.add(transport)
    try:
        yield
    finally:
        transports.discard(transport)
