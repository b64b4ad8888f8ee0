"""Closing in the background, as a kernel does for a socket.

A cancelled ``aclose`` aborts an ``RdmaStream``, but a ``trio.SocketStream`` still delivers what was
sent, and then a clean end. trio relies on that: ``serve_listeners`` closes every stream forcefully
once its handler has returned. So each close runs in a task of the block that made the stream, and
``aclose`` only waits for that task.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from logging import WARNING

import anyio
import trio
from anyio.abc import TaskGroup

from .. import RdmaStream
from .._util.peer_log import PeerLog
from .._util.scopes import background_tasks

#: In seconds: how long a block that is in a hurry to end waits for the closes that have begun.
#: That is ample for a peer that is running, as when a server is cancelled after its last reply.
_GRACE = 1.0


@dataclass(eq=False)
class _Close:
    scope: trio.CancelScope = field(default_factory=lambda: trio.CancelScope(shield=True))
    done: trio.Event = field(default_factory=trio.Event)
    #: Whether a caller still waits for the outcome.
    is_awaited: bool = True
    loss: anyio.BrokenResourceError | None = None


class Closer:
    """Closes the streams of one ``connect`` or ``listen`` block."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._closes: set[_Close] = set()
        self._has_stopped = False
        self._peer_log = PeerLog()

    async def close(self, stream: RdmaStream) -> None:
        """Close ``stream`` gracefully. Cancelling this ends only the wait."""
        if self._has_stopped:
            # The block is closing all that is left, and reports any loss itself.
            await trio.lowlevel.checkpoint()
            return
        close = _Close()
        self._closes.add(close)
        self._tasks.start_soon(self._run, stream, close, name="anyrdma close")
        try:
            await close.done.wait()
        finally:
            close.is_awaited = False
        if close.loss is not None:
            raise close.loss

    @trio.lowlevel.enable_ki_protection
    async def _run(self, stream: RdmaStream, close: _Close) -> None:
        try:
            with close.scope:
                await stream.aclose()
            if close.scope.cancelled_caught:
                close.loss = anyio.BrokenResourceError(
                    f"the peer of {stream!r} may not have got all that was sent: "
                    "the stream's block ended first"
                )
        except anyio.BrokenResourceError as loss:
            close.loss = loss
        finally:
            self._closes.remove(close)
            close.done.set()
        if close.loss is not None and not close.is_awaited:
            # Raising it here would end every other stream of a listener too.
            self._peer_log.log(WARNING, "after a forceful close, %s", close.loss)

    async def wait(self, *, for_abandoned: bool) -> None:
        """Wait for the closes that a caller awaits, and perhaps for the others too."""
        while closes := [each for each in self._closes if for_abandoned or each.is_awaited]:
            for close in closes:
                await close.done.wait()

    def stop(self, grace: float) -> None:
        """Begin no more closes, and abort those that take longer than ``grace`` from now."""
        self._has_stopped = True
        for close in self._closes:
            close.scope.deadline = min(close.scope.deadline, trio.current_time() + grace)


@asynccontextmanager
async def open_closer() -> AsyncIterator[Closer]:
    async with background_tasks() as tasks:
        closer = Closer(tasks)
        try:
            yield closer
        except KeyboardInterrupt:
            closer.stop(0)
            raise
        finally:
            closer.stop(_GRACE)
