"""Metadata, timeouts and statuses as HTTP/2 header fields."""

from __future__ import annotations

import binascii
import math
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from grpc import StatusCode

from ._messages import Metadatum, Status, StatusError

Headers = list[tuple[bytes, bytes]]
AnyMetadata = Iterable[tuple[str | bytes, str | bytes]]

CONTENT_TYPE = (b"content-type", b"application/grpc")
ACCEPT_ENCODING = (b"grpc-accept-encoding", b"identity,deflate,gzip")

#: Fields of HTTP/1 that HTTP/2 forbids. grpcio carries them as metadata all the same, so we do.
_HOP_BY_HOP = frozenset(b"connection keep-alive proxy-connection transfer-encoding upgrade".split())
#: Fields that frame a request. Programs pass them on from other requests, so they are left out.
_OF_HTTP = frozenset([b"content-length", b"content-type", b"te"])
#: Fields that belong to gRPC or to HTTP, and so are not metadata.
_RESERVED = _OF_HTTP.union(
    b"grpc-accept-encoding grpc-encoding grpc-message grpc-status grpc-timeout".split()
)
_FIELD_NAME = re.compile(rb"[!-9;-@\[-~]+")
_CONTROL = re.compile(rb"[\0\r\n]")
_REQUIRED = frozenset([b":method", b":scheme", b":path"])
_OF_REQUESTS = _REQUIRED | {b":authority"}
_KEY = re.compile(r"[0-9a-z_.-]+")
_NAME = re.compile(r"[!-~]+")
_TEXT = re.compile(rb"[ -~]*")
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_SECONDS = {b"n": 1e-9, b"u": 1e-6, b"m": 1e-3, b"S": 1, b"M": 60, b"H": 3600}
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")

_NUMBERS = {code: b"%d" % code.value[0] for code in StatusCode}
_CODES = {number: code for code, number in _NUMBERS.items()}
#: What an answer from something other than a gRPC server, such as a proxy, stands for.
_HTTP_CODES = {
    b"400": StatusCode.INTERNAL,
    b"401": StatusCode.UNAUTHENTICATED,
    b"403": StatusCode.PERMISSION_DENIED,
    b"404": StatusCode.UNIMPLEMENTED,
    **dict.fromkeys([b"429", b"502", b"503", b"504"], StatusCode.UNAVAILABLE),
}


def header_size(headers: Headers) -> int:
    """Return the size as SETTINGS_MAX_HEADER_LIST_SIZE counts it."""
    return sum([len(name) + len(value) + 32 for name, value in headers])


def encode_name(what: str, name: str) -> bytes:
    """Check a method's path or an authority, for which a peer might end the whole connection."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {name!r}")
    if not _NAME.fullmatch(name):
        raise ValueError(f"{what} must be printable ASCII without spaces, not {name!r}")
    return name.encode()


def metadata_pairs(metadata: AnyMetadata | None) -> Iterable[Any]:
    if isinstance(metadata, Mapping):
        raise TypeError("metadata must be pairs of a key and a value: pass the mapping's items()")
    return metadata or ()


def encode_metadata(metadata: AnyMetadata | None) -> Headers:
    fields = [_encode_metadatum(key, value) for key, value in metadata_pairs(metadata)]
    return [field for field in fields if field[0] not in _OF_HTTP]


def _encode_metadatum(key: str | bytes, value: str | bytes) -> tuple[bytes, bytes]:
    if isinstance(key, bytes):
        key = key.decode("latin-1")
    if not isinstance(key, str) or not isinstance(value, str | bytes):
        raise TypeError(
            "a metadata key and its value must each be a str or bytes, "
            f"but {key!r} has a value of type {type(value).__name__}"
        )
    if not _KEY.fullmatch(key):
        raise ValueError(f"the metadata key {key!r} may have only a-z, 0-9, '_', '.' and '-'")
    name = key.encode()
    if name in _RESERVED and name not in _OF_HTTP:
        raise ValueError(f"the metadata key {key!r} is reserved")
    data = value.encode() if isinstance(value, str) else value
    if key.endswith("-bin"):
        return name, b64encode(data).rstrip(b"=")
    if not _TEXT.fullmatch(data):
        raise ValueError(f"the value of {key!r} must be printable ASCII, or its key end in '-bin'")
    return name, data.strip()


def decode_metadata(headers: Headers) -> tuple[Metadatum, ...]:
    metadata = []
    for name, value in headers:
        if name in _RESERVED or name.startswith(b":"):
            continue
        key = name.decode("latin-1")
        if not key.endswith("-bin"):
            metadata.append(Metadatum(key, value.decode("latin-1")))
            continue
        try:
            # A proxy may join a repeated field with commas, and padding is optional.
            metadata += [Metadatum(key, b64decode(part + b"==")) for part in value.split(b",")]
        except binascii.Error:
            raise StatusError(StatusCode.INTERNAL, f"the metadata {key!r} is not base64") from None
    return tuple(metadata)


def encode_timeout(seconds: float) -> bytes:
    """Round up, so that the server never gives up before the client has.

    Whole milliseconds let calls with the same timeout share an entry in the header table.
    """
    for unit in b"m", b"S", b"M", b"H":
        if (count := seconds / _SECONDS[unit]) <= 99_999_999:
            return b"%d%b" % (max(1, math.ceil(count)), unit)
    return b"99999999H"


def decode_timeout(value: bytes) -> float:
    if not (match := _TIMEOUT.fullmatch(value)):
        raise StatusError(StatusCode.INTERNAL, f"grpc-timeout is malformed: {value[:20]!r}")
    return int(match[1]) * _SECONDS[match[2]]


def encode_status(status: Status) -> Headers:
    headers = [(b"grpc-status", _NUMBERS[status.code])]
    if status.details:
        message = quote(status.details, _UNESCAPED, errors="replace")
        # HTTP/2 allows no space at either end of a value.
        headers.append((b"grpc-message", re.sub(r"^ | $", "%20", message).encode()))
    return headers + encode_metadata(status.metadata) if status.metadata else headers


def decode_status(headers: Headers) -> Status:
    fields = dict(headers)
    if (number := fields.get(b"grpc-status")) is None:
        return Status(StatusCode.UNKNOWN, "the server ended the call without a grpc-status")
    details = unquote(fields.get(b"grpc-message", b"").decode(errors="replace"))
    return Status(_CODES.get(number, StatusCode.UNKNOWN), details, decode_metadata(headers))


def is_well_formed(headers: Headers, pseudo: frozenset[bytes] = frozenset()) -> bool:
    """Check a block by RFC 9113, section 8.2. It may begin with each of ``pseudo``, once."""
    allowed = set(pseudo)
    for name, value in headers:
        if name in allowed:
            allowed.remove(name)
        elif _FIELD_NAME.fullmatch(name):
            allowed.clear()
        else:
            return False
        if _CONTROL.search(value):
            return False
    return True


def is_valid_request(headers: Headers) -> bool:
    fields = dict(headers)
    return (
        is_well_formed(headers, _OF_REQUESTS)
        and all(map(fields.get, _REQUIRED))
        and (is_grpc(fields) or _HOP_BY_HOP.isdisjoint(fields))
        and fields.get(b"te", b"trailers") == b"trailers"
    )


def is_grpc(fields: Mapping[bytes, bytes]) -> bool:
    kind = fields.get(b"content-type", b"")
    return kind == b"application/grpc" or kind.startswith(
        (b"application/grpc+", b"application/grpc;")
    )


def check_response(fields: Mapping[bytes, bytes]) -> None:
    """Raise unless these first headers of a response come from a gRPC server."""
    http_status = fields.get(b":status", b"")
    if b"grpc-status" not in fields and not (http_status == b"200" and is_grpc(fields)):
        raise StatusError(
            _HTTP_CODES.get(http_status, StatusCode.UNKNOWN),
            f"the answer is not gRPC: it has the HTTP status {http_status.decode('latin-1')} and "
            f"the content type {fields.get(b'content-type', b'').decode('latin-1')!r}",
        )
