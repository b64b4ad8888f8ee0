"""A task for each peer of a listener or an acceptor, where one peer's failure ends no other's."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from logging import ERROR, INFO
from ssl import SSLError
from traceback import walk_tb
from typing import Any, TypeVar

from anyio import BrokenResourceError, EndOfStream
from anyio.abc import AsyncResource, TaskGroup

from ..._model.errors import WorkError
from ..._util.scopes import first_error, is_stray_cancellation, open_task_group
from ..connections.queue_pair import ManagedQueuePair

_Peer = TypeVar("_Peer", bound=AsyncResource)

#: What any peer can make a stream or a connection raise. TLS has the last, for a bad record.
_ENDINGS = (BrokenResourceError, EndOfStream, SSLError)


async def serve_each(
    take: Callable[[], Awaitable[_Peer]],
    handle: Callable[[_Peer], Coroutine[Any, Any, None]],
    task_group: TaskGroup | None,
) -> None:
    """Start a task for each peer that ``take`` returns, until it raises ``StopAsyncIteration``."""
    async with AsyncExitStack() as stack:
        if task_group is None:
            task_group = await stack.enter_async_context(open_task_group())
        with suppress(StopAsyncIteration):
            while True:
                task_group.start_soon(handle, await take())


async def run_handler(
    handler: Callable[[_Peer], Awaitable[object]],
    peer: _Peer,
    qp: ManagedQueuePair,
    is_own: Callable[[object], bool],
) -> None:
    """Run ``handler``, and close ``peer`` gracefully if it ended well. The caller then aborts it.

    :param is_own: says whether an object's methods work on this peer's queue pair
    """
    log = qp.runtime.peer_log.log
    try:
        await handler(peer)
    except BaseException as error:
        if is_stray_cancellation(error):
            log(ERROR, "the handler of %r awaited something that was cancelled", peer, error=error)
            return
        group = BaseExceptionGroup("", [_before_closing(error)])
        # Once the peer has gone, the same errors follow from the handler's own queues.
        is_peers = group.subgroup(lambda each: _was_raised_by(qp, is_own, each)) is not None
        if (own := group.split(_ENDINGS)[1] if is_peers else group) is not None:
            raise own.exceptions[0]  # noqa: B904 (it keeps the cause that it has)
        if group.split(EndOfStream)[1] is not None:
            log(INFO, "the handler of %r lost its peer: %s", peer, first_error(group))
            return
        log(INFO, "the handler of %r reached the end of its stream", peer)
    try:
        await peer.aclose()
    except BrokenResourceError as error:
        log(INFO, "the handler of %r lost its peer: %s", peer, error)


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


def _was_raised_by(
    qp: ManagedQueuePair, is_own: Callable[[object], bool], error: BaseException
) -> bool:
    """Say whether ``error`` is an ending that came out of a call on one of the peer's objects.

    The queue pair's state cannot tell: a handler's own error may come after its peer has closed,
    and TLS ends or fails on a stream that is healthy. So this looks for the call in the traceback.
    """
    if not isinstance(error, _ENDINGS):
        return False
    if isinstance(error, WorkError) and qp.state.ended:
        return True
    if any(is_own(frame.f_locals.get("self")) for frame, _ in walk_tb(error.__traceback__)):
        return True
    return error.__cause__ is not None and _was_raised_by(qp, is_own, error.__cause__)
