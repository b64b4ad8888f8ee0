"""anyio's socket scenarios. Each also runs on anyio's own TCP stream, as a control."""

import random
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio import BrokenResourceError, BusyResourceError, ClosedResourceError, EndOfStream
from anyio.abc import SocketAttribute
from stream_helpers import (
    MIB,
    NARROW,
    assert_joined,
    open_pair,
    receive_all,
    receive_exactly,
    send_forever,
)

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def tcp_pair():
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        port = listener.extra(SocketAttribute.local_port)
        async with (
            await anyio.connect_tcp("127.0.0.1", port) as client,
            await listener.listeners[0].accept() as server,
        ):
            yield client, server


@pytest.fixture(params=["rdma", pytest.param("tcp", marks=pytest.mark.host)])
def pair(request, target):
    return tcp_pair() if request.param == "tcp" else open_pair(target, NARROW)


async def test_the_accepting_end_may_speak_first(pair):
    async with pair as (client, server):
        await assert_joined(server, client)


async def test_receive_returns_at_most_max_bytes(pair):
    async with pair as (client, server):
        await client.send(b"abcde")
        chunks = [await server.receive(2), await server.receive(max_bytes=1)]
        assert chunks == [b"ab", b"c"]
        assert {type(chunk) for chunk in chunks} == {bytes}
        for bad in 0, -1:
            with pytest.raises(ValueError, match="max_bytes"):
                await server.receive(bad)
        assert await server.receive() == b"de"


async def test_one_large_send_arrives_whole(pair):
    data = random.Random(0).randbytes(MIB + 1)
    async with pair as (client, server), anyio.create_task_group() as tasks:
        tasks.start_soon(client.send, data)
        assert await receive_exactly(server, len(data)) == data


async def test_eof_follows_the_data_and_leaves_the_other_direction_open(pair):
    async with pair as (client, server):
        await client.send(b"question")
        await client.send_eof()
        await client.send_eof()
        assert await receive_all(server) == b"question"
        with pytest.raises(EndOfStream):
            await server.receive()
        await server.send(b"answer")
        await server.send_eof()
        assert await receive_all(client) == b"answer"


async def test_a_receive_that_times_out_does_no_harm(pair):
    async with pair as (client, server):
        with pytest.raises(TimeoutError), anyio.fail_after(0.02):
            await server.receive()
        await assert_joined(client, server)


async def test_a_second_receiver_is_busy(pair):
    async with pair as (client, _), anyio.create_task_group() as tasks:
        tasks.start_soon(client.receive)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(BusyResourceError):
            await client.receive()
        tasks.cancel_scope.cancel()


async def test_a_second_sender_is_busy(pair):
    async with pair as (client, server):
        with pytest.RaisesGroup(BusyResourceError):
            async with anyio.create_task_group() as tasks:
                for _ in range(2):
                    tasks.start_soon(send_forever, client)
        # asyncio's transport would otherwise wait to flush what it has buffered.
        await anyio.aclose_forcefully(client)
        await anyio.aclose_forcefully(server)


async def test_closing_wakes_a_receiver(pair):
    async def close_later(stream):
        await anyio.wait_all_tasks_blocked()
        await stream.aclose()

    async with pair as (client, _), anyio.create_task_group() as tasks:
        tasks.start_soon(close_later, client)
        with pytest.raises(ClosedResourceError):
            await client.receive()


async def test_a_closed_stream_cannot_be_used(pair):
    async with pair as (client, _):
        await client.aclose()
        await client.aclose()
        with pytest.raises(ClosedResourceError):
            await client.receive()
        with pytest.raises(ClosedResourceError):
            await client.send(b"x")


async def test_what_was_sent_before_a_close_arrives(pair):
    async with pair as (client, server):
        await client.send(b"last words")
        await client.aclose()
        assert await receive_all(server) == b"last words"


async def test_sending_to_a_closed_peer_breaks(pair):
    async with pair as (client, server):
        await server.aclose()
        with pytest.raises(BrokenResourceError):
            await send_forever(client)
