# pyright: strict
"""A user's program, which `nox -s package` runs and checks against the installed package."""

import asyncio
from typing import assert_type

import anyio
import grpc.aio
import httpx2
from anyio.abc import ByteStream, SocketAttribute

import anyrdma
import anyrdma.asyncio
import anyrdma.grpc
import anyrdma.http
from anyrdma import Access, Options, RdmaAttribute, ReadWorkRequest, WriteWorkRequest, lowlevel


async def echo(stream: ByteStream) -> None:
    async for chunk in stream:
        await stream.send(chunk)


async def streams() -> None:
    async with anyrdma.listen("127.0.0.1", 0) as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, echo)
        port = listener.extra(SocketAttribute.local_port)
        async with anyrdma.connect("127.0.0.1", port, options=Options(keepalive=None)) as stream:
            await stream.send(bytearray(b"hello"))
            assert_type(await stream.receive(), bytes)
            assert_type(stream.extra(RdmaAttribute.connection), anyrdma.Connection)
            assert_type(stream.statistics().bytes_sent, int)
        await listener.aclose()


async def work_requests() -> None:
    async with anyrdma.testing.connection_pair() as (near, far):
        local = await near.register(bytearray(64))
        remote = (
            await far.register(bytearray(64), Access.REMOTE_READ | Access.REMOTE_WRITE)
        ).remote
        completion = await near.execute(WriteWorkRequest(local.gather(), remote))
        assert_type(completion.immediate, int | None)
        pending = await near.post([ReadWorkRequest(local.scatter(0, 8), remote.sub_region(8))])
        assert_type(await pending.wait(), anyrdma.WorkCompletion)
        await near.execute(near.read_batch(local, [0, 32], remote, [32, 0], 32))
        try:
            await near.read_into(bytearray(8), anyrdma.RemoteMemoryRegion(0, 8, 1))
        except anyrdma.WorkError as error:
            assert_type(error.status, anyrdma.WorkStatus)


async def hang_up(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.close()


async def adapters() -> None:
    async with await anyrdma.asyncio.start_fabric() as fabric:
        async with await anyrdma.asyncio.start_server(hang_up, "127.0.0.1", 0, fabric=fabric):
            pass
        async with anyrdma.grpc.open_channel(fabric.connectable("127.0.0.1", 1)) as channel:
            usual: grpc.aio.Channel = channel
            assert_type(usual.get_state(), grpc.ChannelConnectivity)
        await anyrdma.grpc.Server(maximum_concurrent_rpcs=8).stop(grace=1)
        await httpx2.AsyncClient(transport=anyrdma.http.Transport(fabric)).aclose()


def pin(domain: lowlevel.ProtectionDomain) -> int:
    with domain.register(bytearray(64)) as region:
        return region.lkey


for job in streams, work_requests, adapters:
    anyio.run(job)
