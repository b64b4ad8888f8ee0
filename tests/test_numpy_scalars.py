"""NumPy's scalars work wherever a number does, and nothing that is done with them wraps."""

import asyncio
import dataclasses

import anyio
import httpx2
import numpy as np
import pytest
from anyio.abc import SocketAttribute
from grpc_adapter.rig import stub_for
from stream_helpers import open_pair

import anyrdma
import anyrdma.asyncio
import anyrdma.http
from anyrdma import Endpoint, FetchAddWorkRequest, Options, RemoteMemoryRegion, SendWorkRequest
from anyrdma import lowlevel as ll
from anyrdma.testing import connection_pair

pytestmark = [pytest.mark.anyio, pytest.mark.host]

TIMES = {
    "close_timeout",
    "cancel_timeout",
    "keepalive",
    "connect_timeout",
    "handshake_timeout",
    "ack_timeout",
}
SMALL = {"service_level", "retries"}


NUMBERS = [field.name for field in dataclasses.fields(Options) if field.name != "shared_memory"]


@pytest.mark.parametrize("value", [np.int64(1), np.array([1, 2])])
def test_a_switch_is_no_number(value):
    with pytest.raises(TypeError, match="shared_memory"):
        Options(shared_memory=value)


@pytest.mark.parametrize("name", NUMBERS)
def test_an_option_is_stored_as_a_plain_number(name):
    number = 65536 if name.startswith("stream") else 5 if name in SMALL else 200
    given = [np.int64(number), np.min_scalar_type(number).type(number)]
    if name in TIMES:
        given += [np.float16(number), np.float32(number), np.float64(number)]
    for value in given:
        stored = getattr(Options(**{name: value}), name)
        assert (stored, type(stored)) == (number, type(value.item()))
    for value in np.True_, np.complex64(number), np.timedelta64(number, "ms"), np.array([1, 2]):
        with pytest.raises(TypeError, match=name):
            Options(**{name: value})


def test_a_count_is_no_float():
    with pytest.raises(TypeError, match="backlog"):
        Options(backlog=np.float32(8))


async def test_a_narrow_max_bytes_reads_a_long_stream(target):
    data = bytes(range(250)) * 800
    async with open_pair(target, spin=np.float32(1e-4)) as (client, server):
        await client.send(data)
        received = b""
        while len(received) < len(data):
            chunk = await server.receive(np.uint16(1000))
            assert 0 < len(chunk) <= 1000
            received += chunk
        assert received == data


async def test_ports_may_be_scalars(target):
    settings = {"provider": target.provider, "options": Options(backlog=np.int8(127))}
    async with anyrdma.listen(target.host, np.uint8(0), **settings) as listener:
        port = np.uint16(listener.extra(SocketAttribute.local_port))
        async with anyrdma.connect(target.host, port, **settings) as stream:
            assert type(stream.extra(SocketAttribute.remote_port)) is int


async def test_regions_and_requests_do_not_wrap(target):
    remote = RemoteMemoryRegion(np.uint8(200), np.uint16(1000), np.int8(1))
    part = remote.sub_region(np.uint8(200), np.uint8(200))
    assert (part.address, part.length) == (400, 200)
    assert type(Endpoint(qp_number=np.uint8(1), psn=np.int32(2)).psn) is int
    async with connection_pair(target.provider, host=target.host) as (connection, _):
        region = await connection.register(bytearray(1000))
        halves = [region.gather(np.uint8(200), np.uint8(200))] * 2
        assert SendWorkRequest(halves).with_immediate(np.int8(1)).length == 400
        word = region.scatter(np.uint8(248), np.uint8(8))
        assert FetchAddWorkRequest(word, remote, np.int8(-1)).length == 8


async def test_lowlevel_objects_hold_plain_numbers(strict):
    context = ll.Context.open(anyrdma.devices()[0].name)
    with (
        ll.ProtectionDomain(context) as domain,
        ll.CompletionChannel(context) as channel,
        ll.CompletionQueue(channel, np.int8(64)) as queue,
    ):
        assert type(queue.depth) is int
        assert queue.poll(np.int8(100)) == []
        with domain.register(bytearray(1000)) as region:
            assert ll.Span(region, np.uint8(200), np.uint8(200)).address == region.address + 200


async def test_a_grpc_timeout_is_not_rounded_with_the_clock():
    async def echo(request, context):
        return request

    async with stub_for(echo, maximum_concurrent_rpcs=np.int8(2)) as stub:
        call = stub(b"x", timeout=np.float16(60))
        assert type(call.time_remaining()) is float
        assert await call == b"x"


async def test_the_http_transport_takes_scalars():
    async def answer(listener):
        async with await listener.accept() as stream:
            await stream.receive()
            await stream.send(b"HTTP/1.1 204 No Content\r\n\r\n")

    async with anyrdma.open_fabric("soft") as fabric, anyio.create_task_group() as tasks:
        listener = await fabric.listen("127.0.0.1", 0)
        tasks.start_soon(answer, listener)
        transport = anyrdma.http.Transport(fabric, retries=np.int8(1))
        async with httpx2.AsyncClient(transport=transport, timeout=np.float16(60)) as client:
            url = f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}/"
            assert (await client.get(url)).status_code == 204


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_asyncio_adapter_takes_scalars():
    async with await anyrdma.asyncio.start_fabric("soft", np.float32(0)) as fabric:
        listener = await fabric.listen("127.0.0.1", 0)
        port = np.uint16(listener.extra(SocketAttribute.local_port))
        reader, writer = await anyrdma.asyncio.open_connection(
            "127.0.0.1", port, fabric=fabric, limit=np.uint16(60_000)
        )
        writer.transport.set_write_buffer_limits(low=np.uint16(60_000))
        assert writer.transport.get_write_buffer_limits() == (60_000, 240_000)
        await (await listener.accept()).send(bytes(200_000))
        assert await asyncio.wait_for(reader.readexactly(200_000), 60) == bytes(200_000)
        writer.close()
