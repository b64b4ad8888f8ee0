"""Calls a servicer's method, whichever of the shapes it has, and settles the call's status.

Methods that are not ``async`` run in threads, as in ``grpc.aio``. Generated base classes have them,
and so do the ordinary health and reflection services.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from inspect import isasyncgen, isasyncgenfunction, iscoroutinefunction
from typing import Any, NoReturn, Self

import anyio
import grpc
from anyio import from_thread
from anyio.lowlevel import current_token
from grpc import StatusCode
from grpc.aio import EOF, AbortError

from ._context import Context, Requests
from ._headers import AnyMetadata
from ._messages import Status
from ._stream import run_callback

_SHAPES = {
    (False, False): "unary_unary",
    (False, True): "unary_stream",
    (True, False): "stream_unary",
    (True, True): "stream_stream",
}


async def invoke(context: Context, threads: anyio.CapacityLimiter) -> None:
    handler = context._handler
    shape = _SHAPES[handler.request_streaming, handler.response_streaming]
    method: Callable[..., Any] = getattr(handler, shape)
    request = EOF
    if not handler.request_streaming and (request := await context._receive()) is EOF:
        context._fail(Status(StatusCode.INTERNAL, "the client sent no request"))

    if iscoroutinefunction(method) or isasyncgenfunction(method):
        result = method(Requests(context) if request is EOF else request, context)
        if isasyncgen(result):
            async with aclosing(result):
                async for response in result:
                    await context.write(response)
        else:
            result = await result
    else:
        # A thread cannot be interrupted, and must not be left behind: it learns from its context.
        context._stream.interruptions.clear()
        result = await anyio.to_thread.run_sync(
            run_method, method, request, ThreadContext(context), limiter=threads
        )

    status = context._status()
    if not handler.response_streaming and status.code is StatusCode.OK:
        context._send(result)
    context._stream.conclude(status)


class ThreadContext:
    """Gives any thread, even a servicer's own, the methods of ``grpc.ServicerContext``."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._loop = current_token()
        self._loop_thread = threading.get_ident()
        remaining = context.time_remaining()
        self._deadline = None if remaining is None else time.monotonic() + remaining
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] | None = []
        context.add_done_callback(self._on_done)

    def _run(self, function: Callable[..., Any], *args: object) -> Any:
        self._context._check_running()  # A thread may outlive its call, and even the loop.
        return from_thread.run(function, *args, token=self._loop)

    def _on_done(self, context: Context) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            run_callback(callback)

    def add_callback(self, callback: Callable[[], object]) -> bool:
        # This must not wait for the event loop: callers hold locks that their callbacks take.
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return True
        callback()
        return True

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        self.add_callback(partial(callback, self))

    def is_active(self) -> bool:
        return not self._context.done()

    def cancel(self) -> None:
        stream = self._context._stream
        status = self._context._status()._replace(code=grpc.StatusCode.CANCELLED)
        if threading.get_ident() == self._loop_thread:  # Callbacks run there.
            stream.abort(status)
        elif stream.status is None:
            from_thread.run_sync(stream.abort, status, token=self._loop)

    def time_remaining(self) -> Any:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def send_initial_metadata(self, initial_metadata: AnyMetadata) -> None:
        self._run(self._context.send_initial_metadata, initial_metadata)

    def abort(
        self, code: grpc.StatusCode, details: str = "", trailing_metadata: AnyMetadata = ()
    ) -> NoReturn:
        self._context._check_running()
        from_thread.run(self._context.abort, code, details, trailing_metadata, token=self._loop)

    def abort_with_status(self, status: grpc.Status) -> NoReturn:
        self.abort(status.code, status.details, status.trailing_metadata)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class _ThreadRequests:
    """The request iterator. It is not a generator, which only one thread at a time could read."""

    def __init__(self, context: ThreadContext) -> None:
        self._context = context

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        inner = self._context._context
        try:
            request = self._context._run(inner.read)
        except AbortError:
            outcome = inner._stream.outcome
            if outcome is None or outcome.code is not grpc.StatusCode.OK:
                raise
            request = EOF  # The servicer has returned, and left a thread reading.
        if request is EOF:
            raise StopIteration
        return request


def run_method(method: Callable[..., Any], request: Any, context: ThreadContext) -> Any:
    """Return the response, or send the responses. A ``request`` of ``EOF`` means a stream."""
    inner = context._context
    inner._check_running()  # It may have ended while it waited for a thread.
    result = method(_ThreadRequests(context) if request is EOF else request, context)
    if inner._handler.response_streaming:
        for response in result:
            from_thread.run(inner.write, response)
    return result
