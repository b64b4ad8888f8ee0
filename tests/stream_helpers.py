"""What the stream and listener tests share."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from anyio.abc import ByteStream, SocketAttribute
from targets import Target

import anyrdma
from anyrdma import Fabric, Options, RdmaListener, RdmaStream
from anyrdma.testing import stream_pair

KIB = 1024
MIB = 1024 * KIB
#: The least window there is, so that a test fills it quickly.
NARROW = Options(stream_window=64 * KIB)


def open_pair(
    target: Target, options: Options | None = None, spin: float | None = None
) -> AbstractAsyncContextManager[tuple[RdmaStream, RdmaStream]]:
    return stream_pair(target.provider, host=target.host, options=options, spin=spin)


@asynccontextmanager
async def listening(
    target: Target, options: Options | None = None
) -> AsyncIterator[tuple[Fabric, RdmaListener, int]]:
    async with anyrdma.open_fabric(provider=target.provider) as fabric:
        listener = await fabric.listen(target.host, 0, options=options)
        yield fabric, listener, listener.extra(SocketAttribute.local_port)


async def receive_exactly(stream: ByteStream, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        data += await stream.receive(count - len(data))
    return bytes(data)


async def receive_all(stream: ByteStream) -> bytes:
    return b"".join([chunk async for chunk in stream])


async def send_forever(stream: ByteStream) -> None:
    while True:
        await stream.send(bytes(64 * KIB))


async def echo(stream: ByteStream) -> None:
    async for chunk in stream:
        await stream.send(chunk)


async def assert_echoes(stream: ByteStream) -> None:
    await stream.send(b"ping")
    assert await receive_exactly(stream, 4) == b"ping"


async def assert_joined(one: ByteStream, other: ByteStream) -> None:
    for sender, receiver in (one, other), (other, one):
        await sender.send(b"ping")
        assert await receive_exactly(receiver, 4) == b"ping"
