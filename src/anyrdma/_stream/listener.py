"""The accepting side of a stream."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from logging import INFO
from ssl import SSLError
from typing import Any, final

from anyio import BrokenResourceError, ClosedResourceError, EndOfStream
from anyio.abc import Listener, TaskGroup
from anyio.lowlevel import checkpoint

from .._core.running.runtime import Runtime
from .._util.scopes import open_task_group
from .accept_queue import AcceptQueue
from .stream import RdmaStream

Handler = Callable[[RdmaStream], Awaitable[object]]


@final
class RdmaListener(Listener[RdmaStream]):
    """Accepts streams. :func:`listen` and :meth:`Fabric.listen` make it.

    Handshakes go on in the background, so peers connect before :meth:`accept` is called, and no
    failed handshake shows here. ``async for`` yields streams until the listener is closed.
    """

    def __init__(self, runtime: Runtime, accept_queue: AcceptQueue) -> None:
        self._runtime = runtime
        self._accept_queue = accept_queue
        self._listening = accept_queue.listening

    async def accept(self) -> RdmaStream:
        """Return the next stream, which the caller closes. Cancelling loses none."""
        self._runtime.warn_of_leaks()
        await checkpoint()
        return RdmaStream(await self._accept_queue.take())

    async def serve(self, handler: Handler, task_group: TaskGroup | None = None) -> None:
        """Run ``handler`` in a new task for each stream, until the listener is closed.

        Each stream is closed after its handler: gracefully if that returned or reached the end of
        the stream, and otherwise by aborting. A handler's :exc:`~anyio.BrokenResourceError`,
        :exc:`~anyio.EndOfStream` or :exc:`ssl.SSLError`, which any peer can cause, is logged and
        survived. Other exceptions propagate.

        :param task_group: where handlers run, to outlive this call. Without one, this returns
            once its handlers have.
        """
        self._runtime.check_caller()
        async with AsyncExitStack() as stack:
            if task_group is None:
                task_group = await stack.enter_async_context(open_task_group())
            async for stream in self:
                task_group.start_soon(_handle, handler, stream)

    def __aiter__(self) -> RdmaListener:
        return self

    async def __anext__(self) -> RdmaStream:
        try:
            return await self.accept()
        except ClosedResourceError:
            raise StopAsyncIteration from None

    async def aclose(self) -> None:
        """Stop accepting. Streams that were handed out stay open."""
        await self._listening.aclose()

    def __del__(self) -> None:
        self._listening.note_dropped()

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        """The local address, port and family, and :attr:`RdmaAttribute.provider`."""
        return self._listening.attributes

    def __repr__(self) -> str:
        listening = self._listening
        state = "closed" if listening.closed else listening.provider
        return f"<RdmaListener on {listening.address} ({state})>"


async def _handle(handler: Handler, stream: RdmaStream) -> None:
    log = stream._qp.runtime.peer_log.log
    try:
        try:
            await handler(stream)
        except* EndOfStream:
            log(INFO, "the handler of %r reached the end of a stream", stream)
        await stream.aclose()
    except* BrokenResourceError as broken:
        log(INFO, "the handler of %r lost its peer: %s", stream, broken.exceptions[0])
    except* SSLError as failed:
        # TLSStream raises this for a bad record, and when it is closed after its peer vanished.
        log(INFO, "the handler of %r lost its TLS session: %s", stream, failed.exceptions[0])
    finally:
        stream._driver.abort()
