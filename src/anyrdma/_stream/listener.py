"""The accepting side of a stream."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from logging import INFO
from ssl import SSLError
from traceback import walk_tb
from typing import Any, final

from anyio import BrokenResourceError, ClosedResourceError, EndOfStream
from anyio.abc import Listener, TaskGroup
from anyio.lowlevel import checkpoint
from anyio.streams.tls import TLSStream

from .._core.connections.connection import RdmaAttribute
from .._core.running.runtime import Runtime
from .._model.errors import WorkError
from .._util.scopes import open_task_group
from .accept_queue import AcceptQueue
from .stream import RdmaStream

Handler = Callable[[RdmaStream], Awaitable[object]]

#: What any peer can make a stream raise. TLS has the last, for a bad record.
_ENDINGS = (BrokenResourceError, EndOfStream, SSLError)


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
        except BaseException as error:
            group = BaseExceptionGroup("", [_before_closing(error)])
            # Once the stream has ended, the same errors follow from the handler's own queues.
            is_peers = group.subgroup(lambda each: _was_raised_by(stream, each)) is not None
            if (own := group.split(_ENDINGS)[1] if is_peers else group) is not None:
                raise own.exceptions[0]  # noqa: B904 (it keeps the cause that it has)
            if group.split(EndOfStream)[1] is not None:
                log(INFO, "the handler of %r lost its peer: %s", stream, _first_of(group))
                return
            log(INFO, "the handler of %r reached the end of its stream", stream)
        try:
            await stream.aclose()
        except BrokenResourceError as error:
            log(INFO, "the handler of %r lost its peer: %s", stream, error)
    finally:
        stream._driver.abort()


def _before_closing(error: BaseException) -> BaseException:
    """Return what ended an ``async with`` block, if ``error`` only came of closing after it."""
    lines = dict(walk_tb(error.__traceback__))
    earlier = error.__context__ if isinstance(error, _ENDINGS) else None
    while earlier is not None:
        # An except clause comes below what it catches. Only the exit of a block counts as above.
        if (at := earlier.__traceback__) and lines.get(at.tb_frame, at.tb_lineno) < at.tb_lineno:
            return earlier
        earlier = earlier.__context__
    return error


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _was_raised_by(stream: RdmaStream, error: BaseException) -> bool:
    """Say whether ``error`` is an ending that came out of a call on ``stream``.

    The stream's state cannot tell: a handler's own error may come after its peer has closed, and
    TLS ends or fails on a stream that is healthy. So this looks for the call in the traceback.
    """
    if not isinstance(error, _ENDINGS):
        return False
    if isinstance(error, WorkError) and stream._qp.state.ended:
        return True
    connection = stream.extra(RdmaAttribute.connection)
    for frame, _ in walk_tb(error.__traceback__):
        callee = frame.f_locals.get("self")
        if isinstance(callee, RdmaStream | TLSStream):
            callee = callee.extra(RdmaAttribute.connection, None)
        if callee is connection:
            return True
    return error.__cause__ is not None and _was_raised_by(stream, error.__cause__)
