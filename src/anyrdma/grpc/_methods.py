"""The callables that a stub holds, one for each method. Calling one starts a call."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Iterable
from functools import partial
from typing import Any

import anyio
import grpc.aio
from anyio.abc import ByteStreamConnectable, TaskGroup
from grpc import Compression
from grpc.aio import ClientCallDetails, Metadata

from .._util.timers import Timers
from . import _calls, _intercepted_calls
from ._calls import Deserializer, Serializer, feed, put_request
from ._client_connection import ClientStream
from ._dialer import CLOSED, Dialer
from ._headers import (
    ACCEPT_ENCODING,
    CONTENT_TYPE,
    AnyMetadata,
    encode_metadata,
    encode_name,
    metadata_pairs,
)
from ._interception import Interception
from ._loops import scheduler
from ._settings import Limits, encoding_for

_FIELDS = [(b"te", b"trailers"), CONTENT_TYPE, ACCEPT_ENCODING]
_USER_AGENT = (b"user-agent", b"grpc-python-anyrdma")


class Client:
    """What a channel and all its methods share."""

    def __init__(
        self,
        connectable: ByteStreamConnectable,
        tasks: TaskGroup,
        limits: Limits,
        authority: bytes,
        encoding: bytes | None,
        interceptors: dict[str, list[Any]],
    ) -> None:
        self.tasks = tasks
        self.limits = limits
        self.authority = authority
        self.encoding = encoding
        self.interceptors = interceptors
        #: The calls whose interceptors are running.
        self._intercepting: set[Interception] = set()
        self.closed = False
        self.schedule = scheduler()
        self.dialer = Dialer(connectable, limits, tasks)
        self.timers = Timers(anyio.current_time, shield=False)
        tasks.start_soon(self.timers.run)

    def check_open(self) -> None:
        if self.closed:
            raise grpc.aio.UsageError("the channel is closed")

    def intercept(self, state: Interception, details: ClientCallDetails, request: Any) -> None:
        async def run() -> None:
            try:
                await state.run(details, request)
            finally:
                self._intercepting.discard(state)

        self._intercepting.add(state)
        self.tasks.start_soon(run)

    async def wait_for_calls(self) -> None:
        for state in list(self._intercepting):
            await state.wait_until_settled()
        await self.dialer.wait_for_calls()

    def close(self) -> None:
        self.closed = True
        for state in list(self._intercepting):
            state.cancel(CLOSED)
        self.dialer.close()

    def abandon(self, stream: ClientStream) -> None:
        """Cancel a call that was dropped.

        A finalizer calls this, at any moment and in any thread, so it only has the event loop give
        the call a deadline that has passed.
        """
        if stream.status is None:
            self.schedule(partial(stream.set_deadline, self.timers, -math.inf))


def _unchanged(message: bytes) -> bytes:
    return message


class _Method(ABC):
    _shape: str
    _call_type: type[_calls.Call]
    _intercepted_type: type[_intercepted_calls.InterceptedCall]

    def __init__(
        self,
        client: Client,
        path: str,
        serialize: Serializer | None,
        deserialize: Deserializer | None,
    ) -> None:
        self._client = client
        self._target = [
            (b":path", encode_name("method", path)),
            (b":authority", client.authority),
        ]
        self._serialize = serialize or _unchanged
        self._deserialize = deserialize or _unchanged
        self._interceptors = client.interceptors[self._shape]

    @abstractmethod
    def _send(self, request: Any, stream: ClientStream, timeout: float | None) -> Any:
        """Start a call, past any interceptors."""

    def _call(
        self,
        request: Any,
        timeout: float | None,
        metadata: AnyMetadata | None,
        credentials: grpc.CallCredentials | None,
        wait_for_ready: bool | None,
        compression: Compression | None,
    ) -> Any:
        client = self._client
        client.check_open()
        if not self._interceptors:
            stream = self._new_stream(metadata, credentials, wait_for_ready, compression)
            return self._send(request, stream, timeout)

        # Interceptors get a copy of the metadata, so that what they add does not pile up in it.
        pairs = Metadata(*metadata_pairs(metadata))
        path: Any = self._target[0][1]  # It is bytes in grpc.aio too.
        details = ClientCallDetails(path, timeout, pairs, credentials, wait_for_ready)
        deadline = None if timeout is None else anyio.current_time() + float(timeout)
        state = Interception(
            self._interceptors,
            partial(self._continue, compression),
            streams_responses=self._shape.endswith("stream"),
        )
        writes = request is None and isinstance(self, _ManyRequests)
        client.intercept(state, details, state if writes else request)
        return self._intercepted_type(state, deadline, client.schedule, caller_writes=writes)

    def _continue(
        self, compression: Compression | None, details: ClientCallDetails, request: Any
    ) -> Any:
        method: str | bytes = details.method
        path = encode_name("method", method.decode() if isinstance(method, bytes) else method)
        metadata: Any = details.metadata
        stream = self._new_stream(
            metadata, details.credentials, details.wait_for_ready, compression
        )
        stream.target = [(b":path", path), *self._target[1:]]
        return self._send(request, stream, details.timeout)

    def _new_stream(
        self,
        metadata: AnyMetadata | None,
        credentials: object,
        wait_for_ready: bool | None,
        compression: Compression | None,
    ) -> ClientStream:
        client = self._client
        if credentials is not None:
            raise ValueError("only grpcio can read its call credentials: pass a token as metadata=")
        encoding = client.encoding if compression is None else encoding_for(compression)
        fields = [*_FIELDS, (b"grpc-encoding", encoding)] if encoding else [*_FIELDS]
        custom = [] if metadata is None else encode_metadata(metadata)
        if b"user-agent" not in dict(custom):
            fields.append(_USER_AGENT)
        return ClientStream(
            client.limits,
            self._target,
            fields + custom,
            encoding,
            wait_for_ready=bool(wait_for_ready),
        )

    def _start(
        self, stream: ClientStream, timeout: float | None, *, caller_writes: bool = False
    ) -> Any:
        client = self._client
        if timeout is not None:
            if math.isnan(timeout):
                raise ValueError("timeout must be a number of seconds, not NaN")
            stream.set_deadline(client.timers, anyio.current_time() + float(timeout))
        client.dialer.submit(stream)
        serialize = self._serialize if caller_writes else None
        return self._call_type(stream, serialize, self._deserialize, client.abandon)


class _OneRequest(_Method):
    def __call__(
        self,
        request: Any,
        *,
        timeout: float | None = None,
        metadata: AnyMetadata | None = None,
        credentials: grpc.CallCredentials | None = None,
        wait_for_ready: bool | None = None,
        compression: Compression | None = None,
    ) -> Any:
        return self._call(request, timeout, metadata, credentials, wait_for_ready, compression)

    def _send(self, request: Any, stream: ClientStream, timeout: float | None) -> Any:
        stream.spare_request = message = self._serialize(request)
        put_request(stream, message)
        stream.end()
        return self._start(stream, timeout)


class _ManyRequests(_Method):
    def __call__(
        self,
        request_iterator: _calls.Requests | None = None,
        timeout: float | None = None,
        metadata: AnyMetadata | None = None,
        credentials: grpc.CallCredentials | None = None,
        wait_for_ready: bool | None = None,
        compression: Compression | None = None,
    ) -> Any:
        return self._call(
            request_iterator, timeout, metadata, credentials, wait_for_ready, compression
        )

    def _send(self, request: Any, stream: ClientStream, timeout: float | None) -> Any:
        if not isinstance(request, Iterable | AsyncIterable | None):
            kind = type(request).__name__
            raise TypeError(f"this method takes an iterable of requests, not one {kind}")
        call = self._start(stream, timeout, caller_writes=request is None)
        if request is not None and not call.done():
            self._client.tasks.start_soon(feed, stream, request, self._serialize)
        return call


class UnaryUnary(_OneRequest, grpc.aio.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    _shape = "unary_unary"
    _call_type = _calls.UnaryUnaryCall
    _intercepted_type = _intercepted_calls.InterceptedUnaryUnaryCall


class UnaryStream(_OneRequest, grpc.aio.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    _shape = "unary_stream"
    _call_type = _calls.UnaryStreamCall
    _intercepted_type = _intercepted_calls.InterceptedUnaryStreamCall


class StreamUnary(_ManyRequests, grpc.aio.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    _shape = "stream_unary"
    _call_type = _calls.StreamUnaryCall
    _intercepted_type = _intercepted_calls.InterceptedStreamUnaryCall


class StreamStream(_ManyRequests, grpc.aio.StreamStreamMultiCallable):  # type: ignore[type-arg]
    _shape = "stream_stream"
    _call_type = _calls.StreamStreamCall
    _intercepted_type = _intercepted_calls.InterceptedStreamStreamCall
