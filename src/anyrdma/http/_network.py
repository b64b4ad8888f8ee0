"""An RDMA stream as httpcore2's network stream, with TLS and timeouts."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import httpcore2
from anyio import BrokenResourceError, BusyResourceError, ClosedResourceError, EndOfStream
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.tls import TLSAttribute, TLSStream

from .. import Fabric, Options, RdmaStream
from .._util.fields import plain

#: httpcore2 shields closing from cancellation, so a frozen server must not hold it up for long.
_CLOSE_TIMEOUT = 1.0
#: ``ssl.SSLError`` is an ``OSError``.
_STREAM_ERRORS = (OSError, BrokenResourceError, ClosedResourceError, EndOfStream)


@contextmanager
def _operation(
    name: str, timeout: float | None, timed_out: type[Exception], failed: type[Exception]
) -> Iterator[None]:
    """Limit the time that a block takes, and turn its errors into httpcore2's."""
    with anyio.move_on_after(plain(timeout)) as scope:
        try:
            yield
        except TimeoutError as error:
            raise timed_out(str(error)) from error
        except (*_STREAM_ERRORS, ValueError) as error:
            # The errors that TLSStream raises have no message, but their causes have.
            raise failed(str(error) or str(error.__cause__ or f"{name} failed")) from error
    if scope.cancelled_caught:
        raise timed_out(f"{name} took more than {timeout} s")


class NetworkBackend(httpcore2.AsyncNetworkBackend):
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
            stream = await self._fabric.connect(host, port, self._options, local_host=local_address)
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
        # A response has shown by now that its request arrived, or else the caller has an error.
        with suppress(BrokenResourceError, ClosedResourceError):
            async with self._stream:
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
                # HTTP/2 writes acknowledgements while it reads. Raising here would lose a response
                # that came before the server closed, so the next read after it reports the loss.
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
