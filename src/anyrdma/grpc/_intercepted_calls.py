"""What a stub returns when there are interceptors: it stands for the call that they will return."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio
import grpc.aio
from anyio.lowlevel import checkpoint
from grpc import StatusCode
from grpc.aio import EOF, AioRpcError, Metadata

from ._calls import MessageIterator, check_caller_writes
from ._interception import Interception


class InterceptedCall(grpc.aio.Call):
    def __init__(
        self,
        state: Interception,
        deadline: float | None,
        schedule: Callable[[Callable[[], Any]], None],
        *,
        caller_writes: bool,
    ) -> None:
        self._state = state
        self._deadline = deadline
        self._schedule = schedule
        self._caller_writes = caller_writes

    def done(self) -> bool:
        return self._state.done()

    def cancelled(self) -> bool:
        call, error = self._state.call, self._state.error
        if call is not None:
            return bool(call.cancelled())
        return isinstance(error, AioRpcError) and error.code() is StatusCode.CANCELLED

    def cancel(self) -> bool:
        return self._state.cancel()

    def time_remaining(self) -> float | None:
        if self._state.call is not None:
            return self._state.call.time_remaining()  # type: ignore[no-any-return]
        return None if self._deadline is None else max(0, self._deadline - anyio.current_time())

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        if self.done():
            callback(self)
        else:
            self._state.on_finish.append(partial(callback, self))

    async def initial_metadata(self) -> Metadata:
        return await self._ask("initial_metadata") or Metadata()

    async def trailing_metadata(self) -> Metadata:
        return await self._ask("trailing_metadata") or Metadata()

    async def code(self) -> Any:
        return await self._ask("code")

    async def details(self) -> str:
        return await self._ask("details") or ""

    async def debug_error_string(self) -> Any:
        return await self._ask("debug_error_string")

    async def wait_for_connection(self) -> None:
        await (await self._call()).wait_for_connection()

    async def _call(self) -> Any:
        state = self._state
        await checkpoint()
        await state.wait_until_settled()
        if state.error is not None:
            raise state.error
        return state.call

    async def _ask(self, name: str) -> Any:
        """Ask the call, or else the error that the interceptors raised in its place."""
        try:
            call = await self._call()
        except AioRpcError as error:
            return getattr(error, name)()
        return await getattr(call, name)()

    @contextmanager
    def _cancelling_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.cancel()
            raise

    def _abandon(self) -> None:
        # A finalizer runs at any moment and in any thread, so it leaves the work to the loop.
        self._schedule(self._state.cancel)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} ({'done' if self.done() else 'running'})>"


class _OneResponse(InterceptedCall):
    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def _result(self) -> Any:
        with self._cancelling_on_error():
            return await (await self._call())


class _ManyResponses(MessageIterator, InterceptedCall):
    _responses: AsyncIterator[Any] | None = None

    async def read(self) -> Any:
        with self._cancelling_on_error():
            if self._responses is None:
                self._responses = aiter(await self._call())
            return await anext(self._responses, EOF)

    def __del__(self) -> None:
        self._abandon()


class _ManyRequests(InterceptedCall):
    async def write(self, request: Any) -> None:
        # This does not wait for the interceptors, since they may be waiting for the response.
        state = self._state
        check_caller_writes(self._caller_writes, "write")
        if not (state.done_writing or state.done()):
            state.written.append(request)
            state.changes.notify()
            with self._cancelling_on_error():
                await state.wait_until(lambda: not state.written or state.done())
            if not state.written:
                return
        await checkpoint()
        raise asyncio.InvalidStateError(
            "the call has ended, or done_writing() was called"
        ) from state.error

    async def done_writing(self) -> None:
        check_caller_writes(self._caller_writes, "done_writing")
        self._state.done_writing = True
        self._state.changes.notify()
        await checkpoint()


class InterceptedUnaryUnaryCall(_OneResponse, grpc.aio.UnaryUnaryCall):  # type: ignore[type-arg]
    pass


class InterceptedUnaryStreamCall(_ManyResponses, grpc.aio.UnaryStreamCall):  # type: ignore[type-arg]
    pass


class InterceptedStreamUnaryCall(_ManyRequests, _OneResponse, grpc.aio.StreamUnaryCall):  # type: ignore[type-arg]
    def __del__(self) -> None:
        if self._caller_writes and not self._state.done_writing:
            self._abandon()


class InterceptedStreamStreamCall(_ManyRequests, _ManyResponses, grpc.aio.StreamStreamCall):  # type: ignore[type-arg]
    pass
