"""The accepting side of a stream."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, final

from anyio import ClosedResourceError
from anyio.abc import Listener, TaskGroup
from anyio.lowlevel import checkpoint
from anyio.streams.tls import TLSStream

from .._core.connections.connection import RdmaAttribute
from .._core.running.runtime import Runtime
from .._core.setup.serving import run_handler, serve_each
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
        the stream, and otherwise by aborting. A :exc:`~anyio.BrokenResourceError`,
        :exc:`~anyio.EndOfStream` or :exc:`ssl.SSLError` that the handler's own stream raised, with
        or without anyio's TLS on top, is logged and survived. Other exceptions propagate.

        :param task_group: where handlers run, to outlive this call. Without one, this returns
            once its handlers have.
        """
        self._runtime.check_caller()
        await serve_each(self.__anext__, partial(_handle, handler), task_group)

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
    connection = stream.extra(RdmaAttribute.connection)

    def is_own(callee: object) -> bool:
        if isinstance(callee, RdmaStream | TLSStream):
            callee = callee.extra(RdmaAttribute.connection, None)
        return callee is connection

    try:
        await run_handler(handler, stream, stream._qp, is_own)
    finally:
        stream._driver.abort()
