"""The server that generated ``add_…_to_server`` functions take."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, final

import anyio
import grpc.aio
from anyio.abc import ByteStream, Listener
from anyio.lowlevel import checkpoint
from grpc import Compression, StatusCode

from .._util.fields import plain
from .._util.scopes import open_task_group
from .._util.signals import Signal
from .._util.timers import Timers
from ._context import Context
from ._headers import decode_metadata, decode_timeout, is_grpc
from ._invocation import invoke
from ._loops import run_interruptibly
from ._messages import WBITS, Metadatum, Status, StatusError
from ._server_connection import ServerConnection, ServerStream
from ._settings import DEFAULT_MAX_MESSAGE, DEFAULT_WINDOW, check_limits, check_range, encoding_for
from ._stream import logger

#: Threads for methods that are not async. A limiter of our own keeps them from using up anyio's.
_THREADS = 64
_STOPPED = Status(StatusCode.UNAVAILABLE, "the server has stopped")


class _CallDetails(NamedTuple):
    method: str
    invocation_metadata: tuple[Metadatum, ...]


@final
class Server:
    """A gRPC server for servicers that are written for ``grpc.aio``.

    :param interceptors: ``grpc.aio.ServerInterceptor`` objects, outermost first
    :param compression: for the responses whose servicer does not choose
    :param maximum_concurrent_rpcs: calls beyond this many fail with ``RESOURCE_EXHAUSTED``
    :param max_concurrent_streams: calls beyond this many on one connection wait at the client.
        With ``None`` the limit starts at 256, and grows whenever calls would stall.
    :param max_receive_message_length: in bytes, or ``None`` for no limit
    :param max_send_message_length: likewise
    :param window: how many bytes of a call may arrive beyond the message that is to be read next
    """

    def __init__(
        self,
        *,
        interceptors: Iterable[grpc.aio.ServerInterceptor] | None = (),
        compression: Compression | None = None,
        maximum_concurrent_rpcs: int | None = None,
        max_concurrent_streams: int | None = None,
        max_receive_message_length: int | None = DEFAULT_MAX_MESSAGE,
        max_send_message_length: int | None = None,
        window: int = DEFAULT_WINDOW,
    ) -> None:
        self._limits = check_limits(max_receive_message_length, max_send_message_length, window)
        self._encoding = encoding_for(compression)
        self._max_streams: int | None = None
        if max_concurrent_streams is not None:
            self._max_streams = check_range("max_concurrent_streams", max_concurrent_streams, 1)
        self._max_calls: int | None = None
        if maximum_concurrent_rpcs is not None:
            self._max_calls = check_range("maximum_concurrent_rpcs", maximum_concurrent_rpcs, 1)
        self._find_handler: Callable[[Any], Awaitable[Any]] = self._look_up
        for interceptor in reversed(list(interceptors or ())):
            if not hasattr(interceptor, "intercept_service"):
                raise TypeError(f"interceptors must be ServerInterceptors, not {interceptor!r}")
            self._find_handler = partial(interceptor.intercept_service, self._find_handler)
        self._methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        self._generic_handlers: list[grpc.GenericRpcHandler] = []
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._calls = 0
        self._stopping = self._stopped = False
        #: For each call of serve(): the scope in which it accepts, and its connections.
        self._serving: dict[anyio.CancelScope, set[ServerConnection]] = {}
        #: Notified when a connection or a call of serve() ends.
        self._ends = Signal()

    def add_generic_rpc_handlers(
        self, generic_rpc_handlers: Iterable[grpc.GenericRpcHandler]
    ) -> None:
        """Add handlers that are asked, in turn, about methods that are not registered."""
        self._generic_handlers += generic_rpc_handlers

    def add_registered_method_handlers(
        self, service_name: str, method_handlers: Mapping[str, grpc.RpcMethodHandler[Any, Any]]
    ) -> None:
        """Add the methods of a service, by name."""
        for name, handler in method_handlers.items():
            self._methods[f"/{service_name}/{name}"] = handler

    async def serve(self, listener: Listener[Any]) -> None:
        """Serve calls from any anyio listener, and close it at the end.

        This returns after :meth:`stop`, or once the listener has been closed and the calls in
        progress have finished. Cancelling it cancels them. Several may run at once.
        """
        if not callable(getattr(listener, "serve", None)):
            raise TypeError(f"serve takes a listener, as from fabric.listen(), not {listener!r}")
        accepting = anyio.CancelScope()
        connections = self._serving[accepting] = set()
        timers = Timers(anyio.current_time, shield=False)
        if self._stopping:
            accepting.cancel()

        async def serve_connection(transport: ByteStream) -> None:
            try:
                async with open_task_group() as handlers:
                    answer = partial(self._answer, timers)
                    connection = ServerConnection(
                        transport, self._limits, self._max_streams, handlers, answer
                    )
                    connections.add(connection)
                    if self._stopped:
                        connection.close(_STOPPED)
                    elif accepting.cancel_called:
                        connection.drain()
                    await connection.run()
            finally:
                connections.discard(connection)
                self._ends.notify()

        try:
            async with open_task_group() as tasks:
                tasks.start_soon(timers.run)
                try:
                    with accepting:
                        await listener.serve(serve_connection, tasks)
                except* anyio.ClosedResourceError:
                    pass  # How anyio's own listeners say that they were closed.
                finally:
                    accepting.cancel()
                    await anyio.aclose_forcefully(listener)
                for connection in connections:
                    connection.drain()
                while connections:
                    await self._ends.wait()
                tasks.cancel_scope.cancel()
        finally:
            del self._serving[accepting]
            self._ends.notify()

    async def stop(self, grace: float | None = None) -> None:
        """Take no more calls, and cancel those that are left after ``grace`` seconds.

        This returns once every :meth:`serve` has. A server that was stopped stays so.
        """
        self._stopping = True
        for accepting in self._serving:
            accepting.cancel()
        try:
            with anyio.move_on_after(plain(grace) or 0):
                await self._wait_until_idle()
        finally:
            self._stopped = True
            for connections in self._serving.values():
                for connection in connections:
                    connection.close(_STOPPED)
        await checkpoint()
        await self._wait_until_idle()

    async def _wait_until_idle(self) -> None:
        while self._serving:
            await self._ends.wait()

    async def _answer(self, timers: Timers, stream: ServerStream) -> None:
        if stream.status is not None:
            return
        if self._calls == self._max_calls:
            details = f"the server is at its maximum_concurrent_rpcs ({self._calls})"
            stream.conclude(Status(StatusCode.RESOURCE_EXHAUSTED, details))
            return
        self._calls += 1
        try:
            await run_interruptibly(self._handle(timers, stream), stream.interruptions)
        except* Exception:
            # On trio an error can come in one group with a cancellation, which _handle misses.
            _log_failure(stream)
        finally:
            self._calls -= 1
            stream.conclude(Status(StatusCode.CANCELLED, "the servicer was cancelled"))

    async def _handle(self, timers: Timers, stream: ServerStream) -> None:
        context = None
        try:
            details = _read_request(stream, timers)
            if (handler := await self._find_handler(details)) is None:
                raise StatusError(StatusCode.UNIMPLEMENTED, "Method not found!")
            context = Context(stream, handler, details.invocation_metadata, self._encoding)
            await invoke(context, self._threads)
        except StatusError as error:
            stream.conclude(error.status)
        except Exception as error:
            if stream.status is None and not stream.ending:
                status = context._status() if context else Status(StatusCode.OK)
                code = StatusCode.UNKNOWN if status.code is StatusCode.OK else status.code
                text = f"Unexpected {type(error)}: {error}"[:1000]
                stream.conclude(Status(code, text, status.metadata))
            elif isinstance(error, grpc.aio.AbortError):
                return
            _log_failure(stream)

    async def _look_up(self, details: Any) -> grpc.RpcMethodHandler[Any, Any] | None:
        if (handler := self._methods.get(details.method)) is not None:
            return handler
        offers = (generic.service(details) for generic in self._generic_handlers)
        return next((offer for offer in offers if offer is not None), None)

    def __repr__(self) -> str:
        state = "stopped" if self._stopping else f"{self._calls} calls"
        return f"<anyrdma.grpc.Server ({state})>"


def _log_failure(stream: ServerStream) -> None:
    logger.exception("the servicer of %r failed", dict(stream.request).get(b":path"))


def _read_request(stream: ServerStream, timers: Timers) -> _CallDetails:
    fields = dict(stream.request)
    if fields.get(b":method") != b"POST" or not is_grpc(fields):
        # An error in HTTP's own terms, so that a client of another kind does not see success.
        stream.response = [(b":status", b"415" if fields.get(b":method") == b"POST" else b"405")]
        raise StatusError(StatusCode.INTERNAL, "gRPC needs a POST of application/grpc")
    stream.incoming.encoding = encoding = fields.get(b"grpc-encoding", b"identity")
    if encoding != b"identity" and encoding not in WBITS:
        raise StatusError(StatusCode.UNIMPLEMENTED, f"unknown grpc-encoding {encoding[:20]!r}")
    if (timeout := fields.get(b"grpc-timeout")) is not None:
        stream.set_deadline(timers, anyio.current_time() + decode_timeout(timeout))
    return _CallDetails(
        fields.get(b":path", b"").decode("latin-1"), decode_metadata(stream.request)
    )
