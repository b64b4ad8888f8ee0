"""trio's own stream checks, through an adapter that does nothing but translate."""

from contextlib import contextmanager

import anyio
import pytest
import trio
import trio.testing
from stream_helpers import NARROW, listening


@contextmanager
def trio_errors():
    try:
        yield
    except anyio.BusyResourceError as error:
        raise trio.BusyResourceError from error
    except anyio.ClosedResourceError as error:
        raise trio.ClosedResourceError from error
    except anyio.BrokenResourceError as error:
        raise trio.BrokenResourceError from error


class TrioStream(trio.abc.HalfCloseableStream):
    def __init__(self, stream):
        self.stream = stream

    async def send_all(self, data):
        with trio_errors():
            await self.stream.send(data)

    async def wait_send_all_might_not_block(self):
        with trio_errors():
            await self.stream.wait_send_might_not_block()

    async def send_eof(self):
        with trio_errors():
            await self.stream.send_eof()

    async def receive_some(self, max_bytes=None):
        with trio_errors():
            try:
                return await self.stream.receive(65536 if max_bytes is None else max_bytes)
            except anyio.EndOfStream:
                return b""

    async def aclose(self):
        await self.stream.aclose()


@pytest.mark.trio
async def test_passes_as_a_half_closeable_stream(target):
    async with listening(target, NARROW) as (fabric, listener, port):

        async def make():
            client = await fabric.connect(target.host, port, options=NARROW)
            return TrioStream(client), TrioStream(await listener.accept())

        async def make_clogged():
            pair = await make()
            for stream in pair:
                await stream.send_all(bytes(NARROW.stream_window))
            return pair

        await trio.testing.check_half_closeable_stream(make, make_clogged)
