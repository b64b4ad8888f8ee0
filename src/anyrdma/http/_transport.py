"""The transport: httpx2's requests, responses and errors, as httpcore2's and back."""

from __future__ import annotations

import ssl
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import final

import h2.exceptions
import httpcore2
import httpx2

from .. import Fabric, Options
from .._util.fields import plain
from ._pool import Pool, PooledConnection

_DEFAULT_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=20)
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
    :param local_address: the local host that streams leave from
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
        local_address: str | None = None,
    ) -> None:
        if not isinstance(fabric, Fabric):
            raise TypeError(f"fabric must be an open anyrdma.Fabric, not {fabric!r}")
        if not isinstance(verify, ssl.SSLContext | bool):
            raise TypeError(f"verify must be an ssl.SSLContext, True or False, not {verify!r}")
        if not (http1 or http2):
            raise ValueError("at least one of http1 and http2 must be true")
        if not isinstance(limits, httpx2.Limits):
            raise TypeError(f"limits must be an httpx2.Limits, not {limits!r}")
        if not isinstance(retries := plain(retries), int):
            raise TypeError(f"retries must be an integer, not {retries!r}")
        if retries < 0:
            raise ValueError(f"retries must be zero or more, not {retries}")
        if not isinstance(options, Options | None):
            raise TypeError(f"options must be an anyrdma.Options, not {options!r}")
        if not isinstance(local_address, str | None):
            raise TypeError(f"local_address must be a host, as a string, not {local_address!r}")
        new_connection = partial(
            PooledConnection,
            fabric,
            options,
            ssl_context=httpx2.create_ssl_context(verify=verify, trust_env=trust_env),
            keepalive_expiry=plain(limits.keepalive_expiry),
            http1=http1,
            http2=http2,
            retries=retries,
            local_address=local_address,
        )
        self._pool = Pool(new_connection, limits)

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
