"""Runs a channel's interceptors for one call, in a task of their own, as ``grpc.aio`` does."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import grpc.aio
from grpc.aio import EOF, AioRpcError, ClientCallDetails, Metadata

from .._util.signals import Signal
from ._calls import CANCELLED, Answer, Call
from ._loops import run_interruptibly
from ._messages import Status
from ._stream import Stream, run_callback

#: In grpc.aio's order: an interceptor that has several of these classes counts as the first.
_SHAPES = {
    "unary_unary": grpc.aio.UnaryUnaryClientInterceptor,
    "unary_stream": grpc.aio.UnaryStreamClientInterceptor,
    "stream_unary": grpc.aio.StreamUnaryClientInterceptor,
    "stream_stream": grpc.aio.StreamStreamClientInterceptor,
}


def sort_interceptors(interceptors: Iterable[object] | None) -> dict[str, list[Any]]:
    """Return the ``intercept_…`` methods for each shape of call, outermost first."""
    methods: dict[str, list[Any]] = {shape: [] for shape in _SHAPES}
    for interceptor in interceptors or ():
        shape = next((s for s, kind in _SHAPES.items() if isinstance(interceptor, kind)), None)
        if shape is None:
            raise ValueError(
                "interceptors must derive from grpc.aio.UnaryUnaryClientInterceptor or one of its "
                f"three siblings, and {interceptor!r} does not"
            )
        methods[shape].append(getattr(interceptor, f"intercept_{shape}"))
    return methods


class _Filtered:
    """A call whose responses come from the iterator that an interceptor returned."""

    def __init__(self, call: Any, responses: AsyncIterable[Any]) -> None:
        self._call = call
        self._responses = aiter(responses)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._responses

    async def read(self) -> Any:
        return await anext(self._responses, EOF)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)


grpc.aio.UnaryStreamCall.register(_Filtered)
grpc.aio.StreamStreamCall.register(_Filtered)


class Interception:
    """An intercepted call's state. It is apart from the caller's object, so that can be dropped.

    To the interceptors it is also the iterator of what the caller writes.
    """

    def __init__(
        self,
        interceptors: Sequence[Any],
        start: Callable[[ClientCallDetails, Any], Call],
        *,
        streams_responses: bool,
    ) -> None:
        #: The call that the outermost interceptor returned, or what it raised.
        self.call: Any = None
        self.error: Exception | None = None
        self.on_finish: list[Callable[[], object]] = []
        self.written: deque[Any] = deque()
        self.done_writing = False
        self._interceptors = interceptors
        self._start = start
        self._streams_responses = streams_responses
        self._latest: Any = None
        self._streams: set[Stream] = set()
        self._interruptions: list[Callable[[], object]] = []
        self.changes = Signal()

    @property
    def settled(self) -> bool:
        return self.call is not None or self.error is not None

    def done(self) -> bool:
        return self.error is not None or (self.call is not None and self.call.done())

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.changes.wait()

    async def wait_until_settled(self) -> None:
        await self.wait_until(lambda: self.settled)

    async def run(self, details: ClientCallDetails, request: Any) -> None:
        try:
            if not self.settled:
                await run_interruptibly(self._run_chain(details, request), self._interruptions)
        except* Exception as group:
            # On trio an error can come in one group with a cancellation, which _run_chain misses.
            self._fail(group.exceptions[0])
        finally:
            if not self.settled:
                self.cancel()

    async def _run_chain(self, details: ClientCallDetails, request: Any) -> None:
        try:
            call = await self._continue(0, details, request)
            if self.settled:
                call.cancel()
            elif not call.done():
                call.add_done_callback(lambda _: self._finish())
        except Exception as error:
            self._fail(error)
        if not self.settled:
            self.call = call
            self.changes.notify()
            if call.done():
                self._finish()

    async def _continue(self, depth: int, details: ClientCallDetails, request: Any) -> Any:
        if self.error is not None:
            raise self.error  # An interceptor that retries must not revive a cancelled call.
        if depth == len(self._interceptors):
            result: Any = self._start(details, request)
            if not result.done():
                self._streams.add(stream := result.stream)
                stream.on_finish.append(partial(self._streams.discard, stream))
        else:
            intercept = self._interceptors[depth]
            result = await intercept(partial(self._continue, depth + 1), details, request)
            if not isinstance(result, grpc.aio.Call):
                if not self._streams_responses:
                    result = Answer(result)
                elif isinstance(result, AsyncIterable):
                    result = _Filtered(self._latest or Answer(), result)
                else:
                    raise TypeError(
                        f"{intercept.__qualname__} must return a call or an async iterator, "
                        f"not {result!r}"
                    )
        self._latest = result
        return result

    def cancel(self, status: Status = CANCELLED) -> bool:
        if self.call is not None:
            running = bool(self.call.cancel())
        elif running := self.error is None:
            self._fail(AioRpcError(status.code, Metadata(), Metadata(), *[status.details] * 2))
            for interrupt in self._interruptions:
                interrupt()
        self._abort_streams()
        return running

    def _fail(self, error: Exception) -> None:
        if not self.settled:
            self.error = error
            self._abort_streams()
            self._finish()

    def _abort_streams(self) -> None:
        for stream in list(self._streams):
            stream.abort(CANCELLED)

    def _finish(self) -> None:
        self.changes.notify()
        if self.settled:
            callbacks, self.on_finish = self.on_finish, []
            for callback in callbacks:
                run_callback(callback)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        await self.wait_until(lambda: self.written or self.done_writing or self.done())
        if not self.written:
            raise StopAsyncIteration
        self.changes.notify()
        return self.written.popleft()
