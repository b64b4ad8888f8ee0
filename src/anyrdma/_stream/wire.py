"""The bytes of the stream protocol. ``docs/wire-stream.md`` specifies them."""

from __future__ import annotations

import struct
from errno import EPROTO
from typing import Final, NamedTuple

VERSION: Final = 2

#: Version, scale and kind, slots returned, window returned.
HEADER: Final = struct.Struct(">BBHI")
HEADER_SIZE: Final = HEADER.size
#: The kind is in the low bits of its byte, and the scale is above them.
KIND_BITS: Final = 3
KIND_MASK: Final = (1 << KIND_BITS) - 1

DATA: Final = 0
HELLO: Final = 1
CREDIT: Final = 2
EOF: Final = 3
CLOSE: Final = 4
CLOSE_ACK: Final = 5
SHRINK: Final = 6

#: With fewer slots in circulation, each CREDIT would call for another.
LEAST_SLOTS: Final = 4
#: Each SHRINK makes us send that many messages.
MOST_SLOTS: Final = 256

#: Magic, version, slots, slot size, window.
_GREETING: Final = struct.Struct(">4sBxHII")
#: A request has its slot size here too, and this is the one that counts.
_REQUEST_END: Final = struct.Struct(">I")
_MAGIC: Final = b"ARDS"


class ProtocolError(ConnectionError):
    """The peer broke the stream protocol."""

    errno = EPROTO


class VersionError(ProtocolError):
    """The peer speaks another version of it."""


#: The private data of the rejection that such a peer gets.
UPGRADE: Final = b"upgrade anyrdma: this listener speaks stream version %d" % VERSION


class Greeting(NamedTuple):
    """What one side can receive. It travels as the private data of connect and accept."""

    slots: int
    slot_size: int
    window: int

    def to_bytes(self) -> bytes:
        start = _GREETING.pack(_MAGIC, VERSION, self.slots, self.slot_size, self.window)
        return start + _REQUEST_END.pack(self.slot_size)

    @classmethod
    def from_bytes(cls, data: bytes, *, is_reply: bool) -> Greeting:
        if len(data) < _GREETING.size or not data.startswith(_MAGIC):
            raise ProtocolError("the peer is not an anyrdma stream: it sent no stream greeting")
        _, version, slots, slot_size, window = _GREETING.unpack_from(data)
        # A request names the newest version that its sender knows, and the reply picks one.
        if version < VERSION or (is_reply and version > VERSION):
            raise VersionError(
                f"the peer speaks version {version} of the stream protocol, and this end version "
                f"{VERSION}; upgrade anyrdma {'there' if version < VERSION else 'here'}"
            )
        if not is_reply and len(data) >= _GREETING.size + _REQUEST_END.size:
            slot_size = _REQUEST_END.unpack_from(data, _GREETING.size)[0] or slot_size
        if not LEAST_SLOTS <= slots <= MOST_SLOTS or slot_size <= HEADER_SIZE or not window:
            raise ProtocolError(
                f"the peer's greeting offers {slots} slots of {slot_size} bytes and a window of "
                f"{window}; it must offer {LEAST_SLOTS} to {MOST_SLOTS} slots, and room for data"
            )
        return cls(slots, slot_size, window)
