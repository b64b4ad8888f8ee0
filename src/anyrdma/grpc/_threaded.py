"""Runs methods that are not ``async`` in threads, as ``grpc.aio`` does.

Generated base classes have them, and so do the ordinary health and reflection services.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc
from anyio import from_thread
from grpc.aio import EOF

from ._context import Context
from ._headers import AnyMetadata
from ._stream import run_callback


class ThreadContext:
    """Gives a thread the methods of ``grpc.ServicerContext``."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] | None = []
        context.add_done_callback(self._on_done)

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

    def is_active(self) -> bool:
        return not self._context.done()

    def cancel(self) -> None:
        context = self._context
        from_thread.run_sync(
            context._stream.abort, context._status()._replace(code=grpc.StatusCode.CANCELLED)
        )

    def time_remaining(self) -> Any:
        return from_thread.run_sync(self._context.time_remaining)

    def send_initial_metadata(self, initial_metadata: AnyMetadata) -> None:
        from_thread.run(self._context.send_initial_metadata, initial_metadata)

    def abort(
        self, code: grpc.StatusCode, details: str = "", trailing_metadata: AnyMetadata = ()
    ) -> NoReturn:
        from_thread.run(self._context.abort, code, details, trailing_metadata)

    def abort_with_status(self, status: grpc.Status) -> NoReturn:
        from_thread.run(self._context.abort_with_status, status)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def _requests(self) -> Iterator[Any]:
        while (request := from_thread.run(self._context.read)) is not EOF:
            yield request


def run_method(method: Callable[..., Any], request: Any, context: ThreadContext) -> Any:
    """Return the response, or send the responses. A ``request`` of ``EOF`` means a stream."""
    inner = context._context
    inner._check_running()  # It may have ended while it waited for a thread.
    result = method(context._requests() if request is EOF else request, context)
    if inner._handler.response_streaming:
        for response in result:
            from_thread.run(inner.write, response)
    return result
