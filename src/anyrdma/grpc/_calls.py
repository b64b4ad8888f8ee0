"""What a stub returns: the four kinds of call, with the methods that ``grpc.aio`` gives them."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from inspect import isasyncgen
from typing import Any

import grpc.aio
from anyio.lowlevel import checkpoint
from grpc import StatusCode
from grpc.aio import EOF, AioRpcError, Metadata

from ._client_connection import ClientStream
from ._loops import run_interruptibly
from ._messages import Status, StatusError
from ._settings import Limits
from ._stream import logger

Serializer = Callable[[Any], bytes]
Deserializer = Callable[[bytes], Any]
Requests = Iterable[Any] | AsyncIterable[Any]

CANCELLED = Status(StatusCode.CANCELLED, "Locally cancelled by application!")


class _WriteAfterFailureError(AioRpcError, asyncio.InvalidStateError):
    """grpc.aio raises ``InvalidStateError`` here, which alone would not say why the call failed."""


def put_request(stream: ClientStream, request: bytes) -> None:
    try:
        stream.put(request, stream.encoding)
    except StatusError as error:
        stream.abort(error.status)


async def feed(stream: ClientStream, requests: Requests, serialize: Serializer) -> None:
    """Send what an iterator yields, until it or the call ends."""

    async def send(request: object) -> bool:
        if stream.status is None:
            put_request(stream, serialize(request))
            await stream.drain()
        return stream.status is None

    async def send_all() -> None:
        try:
            if isinstance(requests, AsyncIterable):
                try:
                    async for request in requests:
                        if not await send(request):
                            return
                finally:
                    if isasyncgen(requests):  # Other iterables may be reused for another call.
                        await requests.aclose()
            else:
                for request in requests:
                    if not await send(request):
                        return
            stream.end()
        except Exception as error:
            logger.exception("the request iterator of a call failed")
            stream.abort(Status(StatusCode.CANCELLED, f"the request iterator raised {error!r}"))

    try:
        if stream.status is None:
            await run_interruptibly(send_all(), stream.on_finish)
    except* Exception:
        # On trio an error can come in one group with a cancellation, which send_all misses.
        logger.exception("the request iterator of a call failed")
    finally:
        if not stream.ending:
            stream.abort(Status(StatusCode.CANCELLED, "the request iterator was cancelled"))


class MessageIterator(ABC):
    """Gives ``async for`` to whatever can ``read`` messages until it returns ``EOF``."""

    @abstractmethod
    async def read(self) -> Any: ...

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        if (response := await self.read()) is EOF:
            raise StopAsyncIteration
        return response


def check_caller_writes(caller_writes: bool, method: str) -> None:
    if not caller_writes:
        raise grpc.aio.UsageError(
            f"{method}() cannot be used on a call that has a request iterator"
        )


class Call(grpc.aio.Call):
    def __init__(
        self,
        stream: ClientStream,
        serialize: Serializer | None,
        deserialize: Deserializer,
        abandon: Callable[[ClientStream], None],
    ) -> None:
        """``serialize`` is ``None`` unless the caller is to write the requests."""
        self.stream = stream
        self._serialize = serialize
        self._deserialize = deserialize
        self._abandon = abandon

    def done(self) -> bool:
        return self.stream.status is not None

    def cancelled(self) -> bool:
        return self.stream.status is not None and self.stream.status.code is StatusCode.CANCELLED

    def cancel(self) -> bool:
        running = not self.done()
        self.stream.abort(CANCELLED)
        return running

    def time_remaining(self) -> float | None:
        return self.stream.time_remaining()

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        if self.done():
            callback(self)
        else:
            self.stream.on_finish.append(partial(callback, self))

    async def initial_metadata(self) -> Metadata:
        await self._wait_until(lambda: self.stream.initial_metadata is not None)
        return Metadata(*self.stream.initial_metadata or ())

    async def trailing_metadata(self) -> Metadata:
        return Metadata(*(await self._status()).metadata)

    async def code(self) -> StatusCode:
        return (await self._status()).code

    async def details(self) -> str:
        return (await self._status()).details

    async def debug_error_string(self) -> str:
        return await self.details()

    async def wait_for_connection(self) -> None:
        await self._wait_until(lambda: self.stream.carrier is not None)
        self._raise_if_failed()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        await checkpoint()
        while not (self.done() or condition()):
            await self.stream.changes.wait()

    async def _status(self) -> Status:
        await self._wait_until(self.done)
        assert self.stream.status is not None
        return self.stream.status

    def _raise_if_failed(self, kind: type[AioRpcError] = AioRpcError) -> None:
        status = self.stream.status
        if status is not None and status.code is not StatusCode.OK:
            initial = Metadata(*self.stream.initial_metadata or ())
            raise kind(
                status.code, initial, Metadata(*status.metadata), status.details, status.details
            )

    def _fail(self, status: Status) -> None:
        """Fail the call for what its response holds, even if the server thought it went well."""
        self.stream.abort(status)
        self.stream.status = status
        self.stream.incoming.data.clear()
        self._raise_if_failed()

    async def _receive(self, *, must_yield: bool) -> Any:
        try:
            if must_yield and self.stream.readable:
                await checkpoint()
            message = await self.stream.receive()
        except StatusError as error:
            self._fail(error.status)
        except BaseException:
            self.cancel()
            raise
        if message is None:
            self._raise_if_failed()
            return EOF
        try:
            return self._deserialize(message)
        except Exception as error:
            self._fail(Status(StatusCode.INTERNAL, f"the response could not be parsed: {error!r}"))

    def __repr__(self) -> str:
        status = self.stream.status
        path = dict(self.stream.target)[b":path"].decode()
        return f"<{type(self).__name__} {path} ({status.code.name if status else 'running'})>"


class _OneResponse(Call):
    _response: Any = EOF

    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def _status(self) -> Status:
        # The response is read first, because a bad one changes the status, and because the trailers
        # cannot arrive while one that is too long fills the window.
        await self._wait_until(lambda: self.stream.readable)
        with suppress(AioRpcError):
            await self._result()
        return await super()._status()

    async def _result(self) -> Any:
        response = await self._receive(must_yield=True)
        while response is not EOF:
            if self._response is not EOF:
                self._fail(Status(StatusCode.INTERNAL, "the server sent more than one response"))
            self._response = response
            response = await self._receive(must_yield=False)
        if self._response is EOF:
            self._fail(Status(StatusCode.INTERNAL, "the server sent no response"))
        return self._response


class _ManyResponses(MessageIterator, Call):
    async def read(self) -> Any:
        return await self._receive(must_yield=True)

    def __del__(self) -> None:
        self._abandon(self.stream)


class _ManyRequests(Call):
    async def write(self, request: Any) -> None:
        stream = self.stream
        check_caller_writes(self._serialize is not None, "write")
        assert self._serialize is not None
        if stream.ending or self.done():
            await checkpoint()
            self._raise_if_failed(_WriteAfterFailureError)
            raise asyncio.InvalidStateError("the call has ended, or done_writing() was called")
        put_request(stream, self._serialize(request))
        try:
            await stream.drain()
        except BaseException:
            self.cancel()
            raise
        self._raise_if_failed()

    async def done_writing(self) -> None:
        check_caller_writes(self._serialize is not None, "done_writing")
        if not self.stream.ending:
            self.stream.end()
        await checkpoint()


class UnaryUnaryCall(_OneResponse, grpc.aio.UnaryUnaryCall):  # type: ignore[type-arg]
    pass


class UnaryStreamCall(_ManyResponses, grpc.aio.UnaryStreamCall):  # type: ignore[type-arg]
    pass


class StreamUnaryCall(_ManyRequests, _OneResponse, grpc.aio.StreamUnaryCall):  # type: ignore[type-arg]
    def __del__(self) -> None:
        if self._serialize is not None and not self.stream.ending:
            self._abandon(self.stream)


class StreamStreamCall(_ManyRequests, _ManyResponses, grpc.aio.StreamStreamCall):  # type: ignore[type-arg]
    pass


@grpc.aio.StreamUnaryCall.register
class Answer(UnaryUnaryCall):
    """A call that is over from the start, since an interceptor has answered it by itself."""

    def __init__(self, response: object = None) -> None:
        self._response = response
        self.stream = ClientStream(
            Limits(0, 0, 0), [(b":path", b"")], [], None, wait_for_ready=False
        )
        self.stream.finish(Status(StatusCode.OK))

    async def debug_error_string(self) -> Any:
        return None
