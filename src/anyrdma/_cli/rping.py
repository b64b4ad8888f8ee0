"""The protocol of rdma-core's ``rping``.

In a round the client advertises its source, which the server READs, and then its sink, to which
the server WRITEs the text back. The server answers each step with 16 bytes that mean nothing.
"""

import errno
import itertools
import time
from struct import Struct
from typing import Self

import anyio

from anyrdma import (
    Access,
    Connection,
    MemoryRegion,
    Options,
    ReadWorkRequest,
    RemoteMemoryRegion,
    WorkError,
    WorkStatus,
    WriteWorkRequest,
)

from .parameters import format_size

PORT = 7174

#: What rping takes unless it is told otherwise.
_RPING_SIZE = 64
_ADVERT = Struct(">QII")  # address, key, length
#: What our server says as it accepts, and rping ignores: a magic string, and its largest size.
_LIMIT = Struct(">4sQ")
_MAGIC = b"most"
_GO_AHEAD = bytes(_ADVERT.size)
_LETTERS = bytes(range(ord("A"), ord("z") + 1))


class PingError(OSError):
    """The peer broke the protocol, or the data came back changed."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EPROTO, message)


def options(timeout: float) -> Options:
    return Options(
        send_depth=16,
        receive_depth=2,
        receive_buffers=2,
        # Room for another program's greeting, so that the error can say what is wrong.
        max_message_size=1024,
        # rping allows one READ at a time, and an iWARP peer refuses a connection that wants more.
        max_reads=1,
        connect_timeout=timeout,
        handshake_timeout=timeout,
        # Ctrl-C should not wait long for a dead peer.
        close_timeout=1,
    )


def limit_notice(size: int) -> bytes:
    return _LIMIT.pack(_MAGIC, size)


def text_for(number: int, size: int) -> bytes:
    """Return the ``size`` bytes that rping sends in this round, counted from 0."""
    start = number % len(_LETTERS)
    letters = (_LETTERS[start:] + _LETTERS[:start]) * (size // len(_LETTERS) + 1)
    return (b"rdma-ping-%d: " % number + letters)[: size - 1] + b"\0"


async def _receive(connection: Connection) -> bytes:
    data = (await connection.receive()).data
    if len(data) != _ADVERT.size:
        raise PingError(f"the peer does not speak rping: it sent {len(data)} bytes, not 16")
    return bytes(data)


class Client:
    def __init__(self, connection: Connection, source: MemoryRegion, sink: MemoryRegion) -> None:
        self._connection = connection
        self._source = source
        self._sink = sink
        self._numbers = itertools.count()

    @classmethod
    async def prepare(cls, connection: Connection, size: int) -> Self:
        source = await connection.register(bytearray(size), Access.REMOTE_READ)
        sink = await connection.register(bytearray(size), Access.REMOTE_WRITE)
        return cls(connection, source, sink)

    async def ping(self) -> float:
        """Run one round, check what came back, and return the seconds that it took."""
        number, size = next(self._numbers), len(self._source.buffer)
        self._source.buffer[:] = text = text_for(number, size)
        # No text has this byte, so whatever the server leaves unwritten shows.
        self._sink.buffer[:] = b"\xff" * size
        started = time.perf_counter()
        for remote in (self._source.remote, self._sink.remote):
            advert = _ADVERT.pack(remote.address, remote.rkey, remote.length)
            try:
                await self._connection.send(advert)
                await _receive(self._connection)
            except (anyio.EndOfStream, anyio.BrokenResourceError):
                if not number:
                    self._blame_size(size)
                raise
        elapsed = time.perf_counter() - started
        if self._sink.buffer.tobytes() != text:
            raise PingError(f"the data of ping {number} came back changed")
        return elapsed

    def _blame_size(self, size: int) -> None:
        """Raise if it is for the size that the server has hung up, which it cannot say itself."""
        notice = self._connection.peer_private_data
        if notice.startswith(_MAGIC) and len(notice) >= _LIMIT.size:
            if size > (most := _LIMIT.unpack_from(notice)[1]):
                raise PingError(
                    f"the server takes at most {format_size(most)}; "
                    f"send less, or start it with --size {size}"
                )
        elif size > _RPING_SIZE:
            raise PingError(
                "the peer disconnected; if it is rping, its -S must be at least the client's, "
                "and under 64 KiB"
            )


class Server:
    """Serves one client. Its buffer grows to what the client sends, up to ``max_size``."""

    def __init__(self, connection: Connection, max_size: int) -> None:
        self._connection = connection
        self._max_size = max_size
        self._region: MemoryRegion | None = None

    async def next_source(self) -> RemoteMemoryRegion | None:
        """Wait for a round to start. Return ``None`` if the client disconnects instead."""
        try:
            return await self._advert()
        except anyio.EndOfStream:
            return None

    async def echo(self, source: RemoteMemoryRegion) -> None:
        """Finish the round. As in rping, the text ends with its first NUL."""
        connection = self._connection
        region = await self._region_for(source.length)
        await connection.execute(ReadWorkRequest(region.scatter(0, source.length), source))
        text, end, _ = region.buffer[: source.length].tobytes().partition(b"\0")
        await connection.send(_GO_AHEAD)

        sink, length = await self._advert(), len(text) + len(end)
        if sink.length < length:
            raise PingError(f"the client left room for {sink.length} of its {length} bytes")
        await connection.execute(WriteWorkRequest(region.gather(0, length), sink))
        try:
            await connection.send(_GO_AHEAD)
        except WorkError as error:
            # A client that is done may disconnect before its device has acknowledged this.
            if error.status is not WorkStatus.WR_FLUSH_ERR:
                raise

    async def _advert(self) -> RemoteMemoryRegion:
        address, key, length = _ADVERT.unpack(await _receive(self._connection))
        if not length or address + length >= 2**64:
            raise PingError(f"the client advertised {length} bytes at {address:#x}")
        return RemoteMemoryRegion(address, length, key)

    async def _region_for(self, size: int) -> MemoryRegion:
        if size > self._max_size:
            raise PingError(f"the client sends {size} bytes, and --size allows {self._max_size}")
        if self._region is None or len(self._region.buffer) < size:
            if self._region is not None:
                await self._region.aclose()
            self._region = await self._connection.register(bytearray(size))
        return self._region
