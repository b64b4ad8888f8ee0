"""The context that a servicer's method is given, which also says who is calling."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, Self

import grpc.aio
from anyio import TypedAttributeProvider
from anyio.abc import ByteStream, SocketAttribute
from anyio.lowlevel import checkpoint
from anyio.streams.tls import TLSAttribute
from grpc import Compression, StatusCode
from grpc.aio import EOF, AbortError, UsageError

from ._calls import MessageIterator
from ._headers import AnyMetadata, decode_metadata, encode_metadata
from ._messages import Metadatum, Status, StatusError
from ._server_connection import ServerStream
from ._settings import encoding_for

_BY_NUMBER = {code.value[0]: code for code in StatusCode}


class _TooLateError(UsageError, RuntimeError):
    """grpc.aio raises ``RuntimeError`` here, and ``UsageError`` for other such mistakes."""


class Context(grpc.aio.ServicerContext, TypedAttributeProvider):  # type: ignore[type-arg]
    """As ``grpc.aio``'s, and ``extra()`` gives the attributes of the call's byte stream."""

    def __init__(
        self,
        stream: ServerStream,
        handler: grpc.RpcMethodHandler[Any, Any],
        metadata: tuple[Metadatum, ...],
        encoding: bytes | None,
    ) -> None:
        self._stream = stream
        self._handler = handler
        self._metadata = metadata
        self._encoding = encoding
        self._compress_next = True
        self._code: StatusCode | None = None
        self._details = ""
        self._trailing: tuple[Metadatum, ...] = ()

    async def read(self) -> Any:
        if self._stream.readable:
            await checkpoint()
        return await self._receive()

    async def _receive(self) -> Any:
        try:
            message = await self._stream.receive()
        except StatusError as error:
            self._fail(error.status)
        self._check_running()
        if message is None:
            return EOF
        deserialize = self._handler.request_deserializer
        try:
            return message if deserialize is None else deserialize(message)
        except Exception as error:
            self._fail(Status(StatusCode.INTERNAL, f"the request could not be parsed: {error!r}"))

    async def write(self, message: Any) -> None:
        if self.done():
            await checkpoint()
        self._send(message)
        await self._stream.drain()

    def _send(self, message: Any) -> None:
        self._check_running()
        serialize = self._handler.response_serializer
        data = message if serialize is None else serialize(message)
        if not self._stream.responded:
            self._respond(())
        compress, self._compress_next = self._compress_next, True
        try:
            self._stream.put(b"" if data is None else data, self._encoding if compress else None)
        except StatusError as error:
            self._fail(error.status)

    async def send_initial_metadata(self, initial_metadata: AnyMetadata) -> None:
        await checkpoint()
        self._check_running()
        if self._stream.responded:
            raise UsageError("the initial metadata has already been sent")
        self._respond(initial_metadata)

    def _respond(self, metadata: AnyMetadata) -> None:
        fields = encode_metadata(metadata)
        if self._encoding is not None:
            accepted = dict(self._stream.request).get(b"grpc-accept-encoding", b"")
            if self._encoding in map(bytes.strip, accepted.split(b",")):
                fields.insert(0, (b"grpc-encoding", self._encoding))
            else:
                self._encoding = None
        try:
            self._stream.respond(fields)
        except StatusError as error:
            self._fail(error.status)

    async def abort(
        self, code: StatusCode, details: str = "", trailing_metadata: AnyMetadata = ()
    ) -> NoReturn:
        self.set_code(code)
        if details:
            self.set_details(details)
        if trailing_metadata:
            self.set_trailing_metadata(trailing_metadata)
        self._fail(self._status())

    async def abort_with_status(self, status: grpc.Status) -> NoReturn:
        await self.abort(status.code, status.details, status.trailing_metadata)

    def _fail(self, status: Status) -> NoReturn:
        """Settle the status, so that it holds even if the servicer catches the exception."""
        self._stream.conclude(status)
        raise AbortError(status.details)

    def _check_running(self) -> None:
        if status := self._stream.status or self._stream.outcome:
            raise AbortError(f"the call has ended with {status.code.name}: {status.details}")

    def _status(self) -> Status:
        return Status(self._code or StatusCode.OK, self._details, self._trailing)

    def set_code(self, code: StatusCode) -> None:
        if not isinstance(code, StatusCode) and code not in _BY_NUMBER:
            raise ValueError(f"code must be a grpc.StatusCode, not {code!r}")
        self._code = code if isinstance(code, StatusCode) else _BY_NUMBER[code]

    def code(self) -> Any:
        return self._code

    def set_details(self, details: str | bytes | None) -> None:
        text = details.decode(errors="replace") if isinstance(details, bytes) else details
        self._details = "" if text is None else str(text)

    def details(self) -> str:
        return self._details

    def set_trailing_metadata(self, trailing_metadata: AnyMetadata) -> None:
        # Encoding it now raises any mistake here, in the servicer.
        self._trailing = decode_metadata(encode_metadata(trailing_metadata))

    def trailing_metadata(self) -> Any:
        return self._trailing

    def invocation_metadata(self) -> Any:
        return self._metadata

    def set_compression(self, compression: Compression) -> None:
        if self._stream.responded:
            raise _TooLateError("compression must be set before the initial metadata is sent")
        self._encoding = encoding_for(compression)

    def disable_next_message_compression(self) -> None:
        self._compress_next = False

    def peer(self) -> str:
        return peer_name(self._stream.connection.transport)

    def auth_context(self) -> dict[str, list[bytes]]:
        return auth_context(self._stream.connection.transport)

    def peer_identity_key(self) -> str | None:
        return identity_key(self.auth_context())

    def peer_identities(self) -> list[bytes] | None:
        key = self.peer_identity_key()
        return None if key is None else self.auth_context()[key]

    def time_remaining(self) -> Any:
        return self._stream.time_remaining()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        if self._stream.status is None:
            self._stream.on_finish.append(partial(callback, self))
        else:
            callback(self)

    def cancelled(self) -> bool:
        return self._stream.status is not None and not self._stream.ending

    def done(self) -> bool:
        return self._stream.status is not None or self._stream.ending

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return self._stream.connection.transport.extra_attributes


class Requests(MessageIterator):
    """The request iterator of a method that takes a stream."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def read(self) -> Any:
        return await self._context.read()


def peer_name(transport: ByteStream) -> str:
    match transport.extra(SocketAttribute.remote_address, None):
        case (host, port):
            return f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"
        case str(path):
            return f"unix:{path}"
    return "unknown"


def auth_context(transport: ByteStream) -> dict[str, list[bytes]]:
    if transport.extra(TLSAttribute.ssl_object, None) is None:
        return {"transport_security_type": [b"insecure"], "security_level": [b"TSI_SECURITY_NONE"]}
    context = {
        "transport_security_type": [b"ssl"],
        "security_level": [b"TSI_PRIVACY_AND_INTEGRITY"],
    }
    certificate: Any = transport.extra(TLSAttribute.peer_certificate)
    encoded = transport.extra(TLSAttribute.peer_certificate_binary)
    if certificate and encoded:
        subject = [attribute for part in certificate.get("subject", ()) for attribute in part]
        found = {
            "x509_common_name": [value for kind, value in subject if kind == "commonName"],
            "x509_subject_alternative_name": [
                value
                for _, value in certificate.get("subjectAltName", ())
                if isinstance(value, str)
            ],
            "x509_pem_cert": [ssl.DER_cert_to_PEM_cert(encoded)],
        }
        context |= {key: [v.encode() for v in values] for key, values in found.items() if values}
    return context


def identity_key(context: dict[str, list[bytes]]) -> str | None:
    keys = "x509_subject_alternative_name", "x509_common_name"
    return next((key for key in keys if key in context), None)
