"""An HTTP client over RDMA streams: a transport for httpx2. See ``docs/http.md``."""

from __future__ import annotations

import ssl
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, final

import anyio
from anyio import BrokenResourceError, BusyResourceError, ClosedResourceError, EndOfStream
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.tls import TLSAttribute, TLSStream

from . import Fabric, Options, RdmaStream

try:
    import h2.exceptions
    import httpcore2
    import httpx2
except ModuleNotFoundError as _missing:
    raise ImportError(
        f"anyrdma.http needs {_missing.name}: pip install 'anyrdma[http]'", name=_missing.name
    ) from _missing

__all__ = ["Transport"]

_DEFAULT_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=20)
#: httpcore2 shields closing from cancellation, so a frozen server must not hold it up for long.
_CLOSE_TIMEOUT = 1.0
#: ``ssl.SSLError`` is an ``OSError``.
_STREAM_ERRORS = (OSError, BrokenResourceError, ClosedResourceError, EndOfStream)
_ERRORS: dict[type[Exception], type[httpx2.TransportError]] = {
    httpcore2.ConnectTimeout: httpx2.ConnectTimeout,
    httpcore2.ReadTimeout: httpx2.ReadTimeout,
    httpcore2.WriteTimeout: httpx2.WriteTimeout,
    httpcore2.PoolTimeout: httpx2.PoolTimeout,
    httpcore2.ConnectError: httpx2.ConnectError,
    httpcore2.ReadError: httpx2.ReadError,
    httpcore2.WriteError: httpx2.WriteError,
    httpcore2.UnsupportedProtocol: httpx2.UnsupportedProtocol,
    httpcore2.LocalProtocolError: httpx2.LocalProtocolError,
    httpcore2.RemoteProtocolError: httpx2.RemoteProtocolError,
    # httpcore2 lets this through when a bad frame arrives in the middle of a body.
    h2.exceptions.ProtocolError: httpx2.RemoteProtocolError,
}


@final
class Transport(httpx2.AsyncBaseTransport):
    """Carries an ``httpx2.AsyncClient``'s requests over a pool of streams from ``fabric``.

    Closing it closes those streams, and leaves the fabric open.

    :param verify: the context for ``https``, or whether to check certificates with a default one
    :param trust_env: whether the default context obeys ``SSL_CERT_FILE`` and ``SSL_CERT_DIR``
    :param http1: whether HTTP/1.1 may be used. Without it, ``http`` URLs use HTTP/2 too.
    :param http2: whether HTTP/2 may be used
    :param limits: the size of the pool, and how long it keeps idle streams
    :param retries: how many more times to try to connect
    :param options: the settings of each stream
    """

    def __init__(
        self,
        fabric: Fabric,
        *,
        verify: ssl.SSLContext | bool = True,
        trust_env: bool = True,
        http1: bool = True,
        http2: bool = False,
        limits: httpx2.Limits = _DEFAULT_LIMITS,
        retries: int = 0,
        options: Options | None = None,
    ) -> None:
        if not isinstance(fabric, Fabric):
            raise TypeError(f"fabric must be an open anyrdma.Fabric, not {fabric!r}")
        if not isinstance(verify, ssl.SSLContext | bool):
            raise TypeError(f"verify must be an ssl.SSLContext, True or False, not {verify!r}")
        if not (http1 or http2):
            raise ValueError("at least one of http1 and http2 must be true")
        if not isinstance(limits, httpx2.Limits):
            raise TypeError(f"limits must be an httpx2.Limits, not {limits!r}")
        if not isinstance(retries, int):
            raise TypeError(f"retries must be an integer, not {retries!r}")
        if retries < 0:
            raise ValueError(f"retries must be zero or more, not {retries}")
        if not isinstance(options, Options | None):
            raise TypeError(f"options must be an anyrdma.Options, not {options!r}")
        new_connection = partial(
            _Connection,
            fabric,
            options,
            ssl_context=httpx2.create_ssl_context(verify=verify, trust_env=trust_env),
            keepalive_expiry=limits.keepalive_expiry,
            http1=http1,
            http2=http2,
            retries=retries,
        )
        self._pool = _Pool(new_connection, limits)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send a request, and return once the head of its response has arrived."""
        url = request.url
        with _as_httpx_errors():
            response = await self._pool.handle_async_request(
                httpcore2.Request(
                    request.method,
                    httpcore2.URL(
                        scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
                    ),
                    headers=request.headers.raw,
                    content=request.stream,
                    extensions=request.extensions,
                )
            )
        return httpx2.Response(
            response.status,
            headers=response.headers,
            stream=_Body(response),
            extensions=response.extensions,
        )

    async def aclose(self) -> None:
        """Close every stream in the pool."""
        await self._pool.aclose()


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except tuple(_ERRORS) as error:
        kind = next(_ERRORS[base] for base in type(error).__mro__ if base in _ERRORS)
        raise kind(str(error)) from error


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: httpcore2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        assert isinstance(self._response.stream, AsyncIterable)
        chunks = aiter(self._response.stream)
        try:
            with _as_httpx_errors():
                async for chunk in chunks:
                    yield chunk
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def aclose(self) -> None:
        await self._response.aclose()


class _Pool(httpcore2.AsyncConnectionPool):
    def __init__(
        self, new_connection: Callable[[httpcore2.Origin], _Connection], limits: httpx2.Limits
    ) -> None:
        super().__init__(
            max_connections=limits.max_connections,
            max_keepalive_connections=limits.max_keepalive_connections,
        )
        self._new_connection = new_connection

    def create_connection(self, origin: httpcore2.Origin) -> _Connection:
        return self._new_connection(origin)


class _Connection(httpcore2.AsyncHTTPConnection):
    """A connection that is reused only while it is known to be sound.

    httpcore2 never looks at an idle HTTP/2 connection, and never resets an abandoned HTTP/2
    request, which goes on using up the connection's window and its quota of requests. So a
    connection with an unfinished request is retired: it closes after its last one.
    """

    def __init__(
        self, fabric: Fabric, options: Options | None, origin: httpcore2.Origin, **settings: Any
    ) -> None:
        self._dialer = _Dialer(fabric, options, self.can_multiplex)
        self._in_flight = 0
        self._retired = False
        super().__init__(origin, network_backend=self._dialer, **settings)

    async def handle_async_request(self, request: httpcore2.Request) -> httpcore2.Response:
        if self._retired:
            raise httpcore2.ConnectionNotAvailable
        self._in_flight += 1
        try:
            response = await super().handle_async_request(request)
        except BaseException as error:
            await self.release(cleanly=isinstance(error, httpcore2.ConnectionNotAvailable))
            raise
        response.stream = _WatchedBody(response.stream, self)
        return response

    async def release(self, *, cleanly: bool) -> None:
        self._in_flight -= 1
        self._retired |= not cleanly
        if self._retired and not self._in_flight:
            await self.aclose()

    def is_available(self) -> bool:
        return not self._retired and super().is_available()

    def is_closed(self) -> bool:
        return (self._retired and not self._in_flight) or super().is_closed()

    def has_expired(self) -> bool:
        stream = self._dialer.stream
        if stream is not None and not self._in_flight and stream.is_readable():
            return True
        return super().has_expired()

    async def aclose(self) -> None:
        self._retired = True
        try:
            await super().aclose()
        finally:
            # httpcore2 does not own the stream until it has chosen a version of HTTP.
            if self._dialer.stream is not None:
                await self._dialer.stream.aclose()


class _WatchedBody:
    """Tells a connection when a response is over, and whether it was read to its end."""

    def __init__(self, body: Any, connection: _Connection) -> None:
        self._body = body
        self._connection = connection
        self._finished = False

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        chunks = aiter(self._body)
        try:
            async for chunk in chunks:
                yield chunk
            self._finished = True
        finally:
            await chunks.aclose()

    async def aclose(self) -> None:
        try:
            await self._body.aclose()
        finally:
            await self._connection.release(cleanly=self._finished)


@contextmanager
def _operation(
    name: str, timeout: float | None, timed_out: type[Exception], failed: type[Exception]
) -> Iterator[None]:
    """Limit the time that a block takes, and turn its errors into httpcore2's."""
    with anyio.move_on_after(timeout) as scope:
        try:
            yield
        except TimeoutError as error:
            raise timed_out(str(error)) from error
        except (*_STREAM_ERRORS, ValueError) as error:
            # The errors that TLSStream raises have no message, but their causes have.
            raise failed(str(error) or str(error.__cause__ or f"{name} failed")) from error
    if scope.cancelled_caught:
        raise timed_out(f"{name} took more than {timeout} s")


class _Dialer(httpcore2.AsyncNetworkBackend):
    """Makes the stream of one connection."""

    def __init__(self, fabric: Fabric, options: Options | None, is_h2: Callable[[], bool]) -> None:
        self._fabric = fabric
        self._options = options
        self._is_h2 = is_h2
        self.stream: _NetworkStream | None = None

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,  # noqa: ASYNC109
        local_address: str | None = None,
        socket_options: object = None,
    ) -> _NetworkStream:
        with _operation("connecting", timeout, httpcore2.ConnectTimeout, httpcore2.ConnectError):
            stream = await self._fabric.connect(host, port, self._options)
        self.stream = _NetworkStream(stream, self._is_h2)
        return self.stream

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)


class _QueuedStream(ByteStream):
    """A stream whose ``send`` only queues, and whose ``flush`` loses nothing if it is cancelled.

    HTTP/2 requests share a stream, so cancelling one must not tear a frame or a TLS record.
    """

    def __init__(self, stream: RdmaStream) -> None:
        self._stream = stream
        self._unsent = b""
        self._flushing = anyio.Lock(fast_acquire=True)

    async def send(self, item: bytes) -> None:
        self._unsent += item

    async def flush(self) -> None:
        if self._unsent:
            async with self._flushing:
                before = self._stream.statistics().bytes_sent
                try:
                    await self._stream.send(self._unsent)
                finally:
                    self._unsent = self._unsent[self._stream.statistics().bytes_sent - before :]

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if self._unsent and not self._flushing.locked():
            # A server that has stopped listening may have answered first.
            with suppress(BrokenResourceError):
                await self.flush()
        return await self._stream.receive(max_bytes)

    async def send_eof(self) -> None:
        await self.flush()
        await self._stream.send_eof()

    async def aclose(self) -> None:
        async with self._stream:
            with suppress(BrokenResourceError, ClosedResourceError):
                await self.flush()

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return self._stream.extra_attributes


class _NetworkStream(httpcore2.AsyncNetworkStream):
    def __init__(self, stream: RdmaStream, is_h2: Callable[[], bool]) -> None:
        self._rdma = stream
        self._is_h2 = is_h2
        self._queued = _QueuedStream(stream)
        self._top: ByteStream = self._queued
        self._ssl_object: ssl.SSLObject | None = None
        self._peeked = b""
        #: Calls that are under way or that failed. With any, closing does not wait for the peer.
        self._unfinished = 0
        self._closed = False

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:  # noqa: ASYNC109
        data, self._peeked = self._peeked, b""
        if not data:
            self._unfinished += 1
            with (
                _operation("reading", timeout, httpcore2.ReadTimeout, httpcore2.ReadError),
                suppress(EndOfStream),
            ):
                data = await self._top.receive(max_bytes)
            self._unfinished -= 1
        return data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:  # noqa: ASYNC109
        self._unfinished += 1
        with _operation("writing", timeout, httpcore2.WriteTimeout, httpcore2.WriteError):
            if buffer:
                await self._top.send(buffer)
            try:
                await self._queued.flush()
            except BrokenResourceError:
                # HTTP/2 acknowledges as it reads, which must not cost it an answer that came
                # before the server closed. Reading reports the loss, after that answer.
                if not self._is_h2():
                    raise
        self._unfinished -= 1

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> _NetworkStream:
        errors = httpcore2.ConnectTimeout, httpcore2.ConnectError
        try:
            with _operation("the TLS handshake", timeout, *errors):
                # HTTP marks the ends of its own messages, and many servers send no close_notify.
                self._top = await TLSStream.wrap(
                    self._top,
                    server_side=False,
                    hostname=server_hostname,
                    ssl_context=ssl_context,
                    standard_compatible=False,
                )
                await self._queued.flush()
        except BaseException:
            await anyio.aclose_forcefully(self._rdma)
            raise
        self._ssl_object = self._top.extra(TLSAttribute.ssl_object)
        return self

    async def aclose(self) -> None:
        if self._closed:
            return
        self._closed = True
        with anyio.move_on_after(0 if self._unfinished else _CLOSE_TIMEOUT):
            try:
                if isinstance(self._top, TLSStream):
                    # This queues our close_notify, and gives up on the peer's at once.
                    with anyio.move_on_after(0), suppress(*_STREAM_ERRORS, BusyResourceError):
                        await self._top.unwrap()
            finally:
                await self._queued.aclose()

    def is_readable(self) -> bool:
        statistics = self._rdma.statistics()
        if statistics.bytes_buffered or statistics.input_ended or self._peeked:
            return True
        if self._ssl_object is None:
            return False
        # A close_notify that arrived with the last response is already inside OpenSSL.
        try:
            self._peeked = self._ssl_object.read(1)
        except ssl.SSLError as error:
            return not isinstance(error, ssl.SSLWantReadError)
        return True

    def get_extra_info(self, info: str) -> Any:
        match info:
            case "is_readable":
                return self.is_readable()
            case "ssl_object":
                return self._ssl_object
            case "client_addr":
                return self._rdma.extra(SocketAttribute.local_address)
            case "server_addr":
                return self._rdma.extra(SocketAttribute.remote_address)
        return None
