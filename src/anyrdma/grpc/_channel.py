"""The channel that generated stubs take."""

from __future__ import annotations

import math
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self, final

import anyio
import grpc.aio
from anyio.abc import ByteStreamConnectable, TaskGroup
from anyio.lowlevel import checkpoint
from grpc import ChannelConnectivity, Compression

from . import _calls
from ._calls import Deserializer, Serializer, feed, put_request
from ._client_connection import ClientStream
from ._deadlines import Deadlines
from ._dialer import Dialer
from ._headers import ACCEPT_ENCODING, CONTENT_TYPE, AnyMetadata, encode_metadata, encode_name
from ._loops import scheduler
from ._settings import DEFAULT_MAX_MESSAGE, DEFAULT_WINDOW, Limits, check_limits, encoding_for

_FIELDS = [(b"te", b"trailers"), CONTENT_TYPE, ACCEPT_ENCODING]
_USER_AGENT = (b"user-agent", b"grpc-python-anyrdma")


@final
class Channel(grpc.aio.Channel):
    """A ``grpc.aio.Channel`` on anyio. :func:`open_channel` makes it.

    It connects when the first call is made, and again whenever a call finds the connection gone.
    """

    def __init__(
        self,
        connectable: ByteStreamConnectable,
        tasks: TaskGroup,
        limits: Limits,
        authority: bytes,
        encoding: bytes | None,
    ) -> None:
        self._tasks = tasks
        self._limits = limits
        self._authority = authority
        self._encoding = encoding
        self._closed = False
        self._schedule = scheduler()
        self._dialer = Dialer(connectable, limits, tasks)
        self._deadlines = Deadlines()
        tasks.start_soon(self._deadlines.run)

    def unary_unary(
        self,
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Deserializer | None = None,
        _registered_method: bool | None = False,
    ) -> grpc.aio.UnaryUnaryMultiCallable[Any, Any]:
        return _UnaryUnary(self, method, request_serializer, response_deserializer)

    def unary_stream(
        self,
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Deserializer | None = None,
        _registered_method: bool | None = False,
    ) -> grpc.aio.UnaryStreamMultiCallable[Any, Any]:
        return _UnaryStream(self, method, request_serializer, response_deserializer)

    def stream_unary(
        self,
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Deserializer | None = None,
        _registered_method: bool | None = False,
    ) -> grpc.aio.StreamUnaryMultiCallable[Any, Any]:
        return _StreamUnary(self, method, request_serializer, response_deserializer)

    def stream_stream(
        self,
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Deserializer | None = None,
        _registered_method: bool | None = False,
    ) -> grpc.aio.StreamStreamMultiCallable[Any, Any]:
        return _StreamStream(self, method, request_serializer, response_deserializer)

    def get_state(self, try_to_connect: bool = False) -> ChannelConnectivity:
        """Return the state of the connection, and start connecting if asked to."""
        if try_to_connect:
            self._dialer.connect_soon()
        return self._dialer.state

    async def wait_for_state_change(self, last_observed_state: ChannelConnectivity) -> None:
        """Wait until the state is another than ``last_observed_state``."""
        await checkpoint()
        while self._dialer.state is last_observed_state:
            self._check_open()
            await self._dialer.changed.wait()

    async def channel_ready(self) -> None:
        """Try to connect until that succeeds."""
        await checkpoint()
        while self.get_state(try_to_connect=True) is not ChannelConnectivity.READY:
            self._check_open()
            await self._dialer.changed.wait()

    async def close(self, grace: float | None = None) -> None:
        """Take no more calls, and cancel those that are left after ``grace`` seconds."""
        self._closed = True
        try:
            with anyio.move_on_after(grace or 0):
                await self._dialer.wait_for_calls()
        finally:
            self._dialer.close()
        await checkpoint()
        await self._dialer.wait_closed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise grpc.aio.UsageError("the channel is closed")

    def _abandon(self, stream: ClientStream) -> None:
        """Cancel a call that was dropped. A finalizer calls this, so it must not act itself."""
        if stream.status is None:
            self._schedule(partial(self._deadlines.watch, stream, -math.inf))

    def __repr__(self) -> str:
        return f"<anyrdma.grpc.Channel ({self._dialer.state.name})>"


def _unchanged(message: bytes) -> bytes:
    return message


class _Method:
    _call_type: type[_calls.Call]

    def __init__(
        self,
        channel: Channel,
        path: str,
        serialize: Serializer | None,
        deserialize: Deserializer | None,
    ) -> None:
        self._channel = channel
        self._target = [
            (b":path", encode_name("method", path)),
            (b":authority", channel._authority),
        ]
        self._serialize = serialize or _unchanged
        self._deserialize = deserialize or _unchanged

    def _new_stream(
        self,
        metadata: AnyMetadata | None,
        credentials: object,
        wait_for_ready: bool | None,
        compression: Compression | None,
    ) -> ClientStream:
        channel = self._channel
        channel._check_open()
        if credentials is not None:
            raise ValueError("only grpcio can read its call credentials: pass a token as metadata=")
        encoding = channel._encoding if compression is None else encoding_for(compression)
        fields = [*_FIELDS, (b"grpc-encoding", encoding)] if encoding else [*_FIELDS]
        custom = [] if metadata is None else encode_metadata(metadata)
        if b"user-agent" not in dict(custom):
            fields.append(_USER_AGENT)
        return ClientStream(
            channel._limits,
            self._target,
            fields + custom,
            encoding,
            wait_for_ready=bool(wait_for_ready),
        )

    def _start(self, stream: ClientStream, timeout: float | None, *, by_hand: bool = False) -> Any:
        channel = self._channel
        if timeout is not None:
            if math.isnan(timeout):
                raise ValueError("timeout must be a number of seconds, not NaN")
            channel._deadlines.watch(stream, anyio.current_time() + timeout)
        channel._dialer.submit(stream)
        serialize = self._serialize if by_hand else None
        return self._call_type(stream, serialize, self._deserialize, channel._abandon)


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
        stream = self._new_stream(metadata, credentials, wait_for_ready, compression)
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
        if not isinstance(request_iterator, Iterable | AsyncIterable | None):
            kind = type(request_iterator).__name__
            raise TypeError(f"this method takes an iterable of requests, not one {kind}")
        stream = self._new_stream(metadata, credentials, wait_for_ready, compression)
        call = self._start(stream, timeout, by_hand=request_iterator is None)
        if request_iterator is not None:
            self._channel._tasks.start_soon(feed, stream, request_iterator, self._serialize)
        return call


class _UnaryUnary(_OneRequest, grpc.aio.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    _call_type = _calls.UnaryUnaryCall


class _UnaryStream(_OneRequest, grpc.aio.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    _call_type = _calls.UnaryStreamCall


class _StreamUnary(_ManyRequests, grpc.aio.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    _call_type = _calls.StreamUnaryCall


class _StreamStream(_ManyRequests, grpc.aio.StreamStreamMultiCallable):  # type: ignore[type-arg]
    _call_type = _calls.StreamStreamCall


@asynccontextmanager
async def open_channel(
    connectable: ByteStreamConnectable,
    *,
    authority: str = "localhost",
    compression: Compression | None = None,
    max_receive_message_length: int | None = DEFAULT_MAX_MESSAGE,
    max_send_message_length: int | None = None,
    window: int = DEFAULT_WINDOW,
) -> AsyncIterator[Channel]:
    """Open a channel for the length of an ``async with`` block, at whose end calls are cancelled.

    :param connectable: :meth:`Fabric.connectable() <anyrdma.Fabric.connectable>`, or one of
        anyio's, such as a ``TLSConnectable`` around it
    :param authority: the host name that requests carry, which a proxy may route by
    :param compression: for the calls that do not choose their own
    :param max_receive_message_length: in bytes, or ``None`` for no limit
    :param max_send_message_length: likewise
    :param window: how many bytes of a call may arrive beyond the message that is to be read next
    """
    if not callable(getattr(connectable, "connect", None)):
        raise TypeError(
            f"open_channel takes a connectable, such as fabric.connectable(host, port), "
            f"not {connectable!r}"
        )
    limits = check_limits(max_receive_message_length, max_send_message_length, window)
    settings = limits, encode_name("authority", authority), encoding_for(compression)
    failure: BaseException | None = None
    try:
        async with anyio.create_task_group() as tasks:
            channel = Channel(connectable, tasks, *settings)
            try:
                yield channel
                await channel.close()
            except Exception as error:
                failure = error  # If it is a group, trio hands back a copy.
                raise
            finally:
                channel._closed = True
                channel._dialer.close()
                tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        errors = [e for e in group.exceptions if not isinstance(e, anyio.get_cancelled_exc_class())]
        if len(errors) != 1:
            raise
        failure = errors[0] if failure is None else failure
    else:
        return
    # Raised out here, so that the group does not become its context.
    raise failure
