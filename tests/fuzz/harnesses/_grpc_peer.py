"""A peer that sends the HTTP/2 frames a script chooses, for both of gRPC's harnesses."""

import logging
import zlib
from collections.abc import Awaitable, Callable

import anyio
import hpack
import trio.testing
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

from ._script import Script

Fields = list[tuple[bytes, bytes]]

#: The longest message that the end under test accepts.
LIMIT = 1000
_ODD_FIELDS = [
    (b":status", b"100"),
    (b":status", b"503"),
    (b":method", b"HEAD"),
    (b":method", b"CONNECT"),
    (b":authority", b"\xff"),
    (b"content-length", b"5"),
    (b"content-type", b"text/html"),
    (b"grpc-encoding", b"gzip"),
    (b"grpc-encoding", b"br"),
    (b"grpc-timeout", b"1m"),
    (b"grpc-timeout", b"soon"),
    (b"grpc-status", b"5"),
    (b"grpc-message", b"%ff%"),
    (b"key-bin", b"A"),
    (b"", b""),
]
_BODIES = [b"", b"x", bytes(LIMIT), bytes(LIMIT + 1)]
_BODIES += [zlib.compress(body, wbits=31) for body in _BODIES]
_NUMBERS = (0, 1, 7, 8, 100, 16384, 65535, 2**31 - 1, 2**32 - 1)


class _Strict(logging.Handler):
    """An error that is only logged has still cost a connection, and is worth finding."""

    def emit(self, record: logging.LogRecord) -> None:
        raise AssertionError(self.format(record))


def run(main: Callable[[], Awaitable[None]]) -> None:
    """Time jumps whenever all tasks wait, so a hang is an error at once."""

    async def bounded() -> None:
        with anyio.fail_after(1e6):
            await main()

    # The suite imports this module, and its other tests log errors on purpose.
    logger, handler = logging.getLogger("anyrdma.grpc"), _Strict(logging.ERROR)
    logger.addHandler(handler)
    try:
        trio.run(bounded, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        logger.removeHandler(handler)


def _frame(kind: int, flags: int, stream_id: int, body: bytes) -> bytes:
    return len(body).to_bytes(3) + bytes([kind, flags]) + stream_id.to_bytes(4) + body


class Peer(ByteStream):
    def __init__(self, script: Script, preface: bytes, blocks: list[Fields]) -> None:
        self.closed = False
        self._script = script
        self._blocks = blocks
        self._greeting = preface + _frame(4, 0, 0, b"")
        self._encoder = hpack.Encoder()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        script = self._script
        await anyio.sleep(script.pick((0.01, 0)))
        if not script:
            raise anyio.EndOfStream
        data, self._greeting = self._greeting, b""
        count = script.number() % 4 + (not data)
        return data + b"".join(self._next_frame() for _ in range(count))

    def _next_frame(self) -> bytes:
        script = self._script
        kind = script.number() % 12
        stream_id = script.pick((1, 3, 5, 7, 9, 0, 2))
        flags = script.number() & 1
        match kind:
            case 0:
                body = script.pick(_BODIES)
                body = (
                    bytes([script.number() % 3]) + script.usually(len(body), 4).to_bytes(4) + body
                )
            case 1 | 5 | 9:
                fields = script.pick(self._blocks)
                extra = [script.pick(_ODD_FIELDS) for _ in range(script.number() % 3)]
                body = self._encoder.encode(script.pick((fields + extra, extra + fields)))
                flags |= 4
            case 3 | 8:
                body, flags = script.pick(_NUMBERS).to_bytes(4), 0
            case 4:
                body = (script.number() % 9).to_bytes(2) + script.pick(_NUMBERS).to_bytes(4)
                stream_id = flags = 0
            case 6 | 7:
                body, stream_id = script.pick(_NUMBERS).to_bytes(4) + bytes(4), 0
            case 2 | 10:
                kind, body = script.number() % 18, script.take(script.number() % 24)
            case _:
                return script.take(script.number() % 24 + 1) or b"\0"
        return _frame(kind, script.usually(flags, 1), stream_id, body)

    async def send(self, item: bytes) -> None:
        await checkpoint()

    async def send_eof(self) -> None:
        await checkpoint()

    async def aclose(self) -> None:
        self.closed = True
