"""The channel that generated stubs take."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from typing import Any, Self, final

import anyio
import grpc.aio
from anyio.abc import ByteStreamConnectable
from anyio.lowlevel import checkpoint
from grpc import ChannelConnectivity, Compression

from .._util.fields import plain
from .._util.scopes import background_tasks, scope
from ._calls import Deserializer, Serializer
from ._headers import encode_name
from ._interception import sort_interceptors
from ._methods import Client, StreamStream, StreamUnary, UnaryStream, UnaryUnary
from ._settings import DEFAULT_MAX_MESSAGE, DEFAULT_WINDOW, check_limits, encoding_for


@final
class Channel(grpc.aio.Channel):
    """A ``grpc.aio.Channel`` on anyio. :func:`open_channel` makes it.

    It connects when the first call is made, and again whenever a call finds the connection gone.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._dialer = client.dialer

    def unary_unary(
        self,
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Deserializer | None = None,
        _registered_method: bool | None = False,
    ) -> grpc.aio.UnaryUnaryMultiCallable[Any, Any]:
        """Return the callable for a method that has one request and one response."""
        return UnaryUnary(self._client, method, request_serializer, response_deserializer)

    def unary_stream(
        self,
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Deserializer | None = None,
        _registered_method: bool | None = False,
    ) -> grpc.aio.UnaryStreamMultiCallable[Any, Any]:
        """Return the callable for a method that has one request and a stream of responses."""
        return UnaryStream(self._client, method, request_serializer, response_deserializer)

    def stream_unary(
        self,
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Deserializer | None = None,
        _registered_method: bool | None = False,
    ) -> grpc.aio.StreamUnaryMultiCallable[Any, Any]:
        """Return the callable for a method that has a stream of requests and one response."""
        return StreamUnary(self._client, method, request_serializer, response_deserializer)

    def stream_stream(
        self,
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Deserializer | None = None,
        _registered_method: bool | None = False,
    ) -> grpc.aio.StreamStreamMultiCallable[Any, Any]:
        """Return the callable for a method that has a stream in each direction."""
        return StreamStream(self._client, method, request_serializer, response_deserializer)

    def get_state(self, try_to_connect: bool = False) -> ChannelConnectivity:
        """Return the state of the connection, and start connecting if asked to."""
        if try_to_connect:
            self._dialer.connect_soon()
        return self._dialer.state

    async def wait_for_state_change(self, last_observed_state: ChannelConnectivity) -> None:
        """Wait until the state is another than ``last_observed_state``."""
        await checkpoint()
        while self._dialer.state is last_observed_state:
            self._client.check_open()
            await self._dialer.changes.wait()

    async def channel_ready(self) -> None:
        """Try to connect until that succeeds."""
        await checkpoint()
        while self.get_state(try_to_connect=True) is not ChannelConnectivity.READY:
            self._client.check_open()
            await self._dialer.changes.wait()

    async def close(self, grace: float | None = None) -> None:
        """Take no more calls, and cancel those that are left after ``grace`` seconds."""
        self._client.closed = True
        try:
            with anyio.move_on_after(plain(grace) or 0):
                await self._client.wait_for_calls()
        finally:
            self._client.close()
        await checkpoint()
        await self._dialer.wait_closed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<anyrdma.grpc.Channel ({self._dialer.state.name})>"


@scope("anyrdma.grpc")
async def open_channel(
    connectable: ByteStreamConnectable,
    *,
    authority: str = "localhost",
    interceptors: Iterable[grpc.aio.ClientInterceptor] | None = None,
    compression: Compression | None = None,
    max_receive_message_length: int | None = DEFAULT_MAX_MESSAGE,
    max_send_message_length: int | None = None,
    window: int = DEFAULT_WINDOW,
) -> AsyncIterator[Channel]:
    """Open a channel for the length of an ``async with`` block, at whose end calls are cancelled.

    :param connectable: :meth:`Fabric.connectable() <anyrdma.Fabric.connectable>`, or one of
        anyio's, such as a ``TLSConnectable`` around it
    :param authority: the host name that requests carry, which a proxy may route by
    :param interceptors: ``grpc.aio``'s client interceptors of any shape, outermost first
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
    chains = sort_interceptors(interceptors)
    async with background_tasks() as tasks:
        client = Client(connectable, tasks, *settings, chains)
        channel = Channel(client)
        try:
            yield channel
            await channel.close()
        finally:
            client.close()
