"""soft against the kernel's iWARP, with either side listening."""

import random
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest
from anyio.abc import SocketAttribute

import anyrdma
from anyrdma import Access, Capability, RdmaAttribute, ReadWorkRequest, WriteWorkRequest
from anyrdma._soft import provider

pytestmark = [pytest.mark.anyio, pytest.mark.lab]

HOST = "198.51.100.2"
DATA = random.Random(0).randbytes(300_001)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["soft listens", "siw listens", "siw listens, CRC", "soft listens, CRC"])
def streams(request, monkeypatch):
    # siw never asks for a CRC, but uses one when its peer does.
    crc = "CRC" in request.param
    monkeypatch.setattr(provider, "SoftProvider", partial(provider.SoftProvider, crc=crc))
    passive, active = ("soft", "verbs") if "soft" in request.param else ("verbs", "soft")

    @asynccontextmanager
    async def open_streams():
        async with anyrdma.listen(HOST, 0, provider=passive) as listener:
            port = listener.extra(SocketAttribute.local_port)
            async with anyrdma.connect(HOST, port, provider=active) as client:
                server = await listener.accept()
                assert server.extra(RdmaAttribute.provider) == passive
                assert client.extra(RdmaAttribute.provider) == active
                yield client, server

    return open_streams


async def test_a_stream_carries_data_both_ways(streams):
    async def send(stream):
        await stream.send(DATA)
        await stream.send_eof()

    async with streams() as ends, anyio.create_task_group() as tasks:
        for stream in ends:
            tasks.start_soon(send, stream)
        for stream in ends:
            assert b"".join([chunk async for chunk in stream]) == DATA


async def test_either_end_can_write_and_read(streams):
    async with streams() as ends:
        connections = [stream.extra(RdmaAttribute.connection) for stream in ends]
        for here, there in (connections, connections[::-1]):
            assert not here.supports(Capability.IMMEDIATE)
            rights = Access.REMOTE_READ | Access.REMOTE_WRITE
            target = await there.register(bytearray(len(DATA)), rights)
            source, sink = await here.register(DATA), await here.register(bytearray(len(DATA)))
            await here.execute(WriteWorkRequest(source.gather(), target.remote))
            await here.execute(ReadWorkRequest(sink.scatter(), target.remote))
            assert bytes(target.buffer) == bytes(sink.buffer) == DATA


async def test_soft_listens_on_loopback_beside_a_wildcard_of_siw():
    async with anyrdma.listen("0.0.0.0", 0, provider="verbs") as wildcard:
        port = wildcard.extra(SocketAttribute.local_port)
        async with (
            anyrdma.listen("127.0.0.1", port, provider="soft"),
            anyrdma.connect("127.0.0.1", port, provider="soft"),
        ):
            with pytest.raises(OSError, match="in use"):
                async with anyrdma.listen("127.0.0.1", port, provider="soft"):
                    pass
