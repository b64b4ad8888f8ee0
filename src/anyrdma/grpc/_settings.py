"""The limits that channels and servers share, and their checks."""

from __future__ import annotations

import sys
from typing import NamedTuple

from grpc import Compression

from .._util.fields import integer

#: gRPC's usual limit.
DEFAULT_MAX_MESSAGE = 4 << 20
#: At 100 Gb/s this lasts for 160 microseconds, on top of the message that is arriving.
DEFAULT_WINDOW = 2 << 20

_LONGEST_MESSAGE = min(2**32 - 1, sys.maxsize - 1)
_ENCODINGS = {
    None: None,
    Compression.NoCompression: None,
    Compression.Deflate: b"deflate",
    Compression.Gzip: b"gzip",
}


class Limits(NamedTuple):
    max_receive: int
    max_send: int
    window: int


def check_limits(max_receive: int | None, max_send: int | None, window: int) -> Limits:
    return Limits(
        _message_limit("max_receive_message_length", max_receive),
        _message_limit("max_send_message_length", max_send),
        check_range("window", window, 1 << 16, 1 << 29),
    )


def _message_limit(name: str, limit: int | None) -> int:
    if limit is None or limit == -1:  # -1 is how grpcio's options say "no limit".
        return _LONGEST_MESSAGE
    return check_range(name, limit, 0, _LONGEST_MESSAGE)


def check_range(name: str, value: int, least: int, most: int = 2**31 - 1) -> int:
    value = integer(name, value)
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return value


def encoding_for(compression: Compression | None) -> bytes | None:
    """Return the name that ``compression`` has in headers."""
    try:
        return _ENCODINGS[compression]
    except KeyError:
        raise ValueError(f"compression must be a grpc.Compression, not {compression!r}") from None
