"""Cancellation by scope, and by asyncio's ``Task.cancel()``, which goes through shields."""

import asyncio
import random

import anyio
import anyio.lowlevel
import pytest
from anyio import BrokenResourceError, ClosedResourceError
from cancel_points import cancelling_by
from stream_helpers import KIB, NARROW, assert_joined, listening, open_pair, receive_all

pytestmark = [pytest.mark.anyio, cancelling_by("scope", "task")]


async def pass_turns(turns):
    for _ in range(turns):
        await anyio.lowlevel.checkpoint()


async def cancel_by_scope(function, turns):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(function)
        await pass_turns(turns)
        tasks.cancel_scope.cancel()


async def cancel_by_task(function, turns):
    task = asyncio.create_task(function())
    await pass_turns(turns)
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


@pytest.fixture
def cancel(method):
    """Start a function, and cancel it after a number of turns of the event loop."""
    return cancel_by_scope if method == "scope" else cancel_by_task


async def test_a_cancelled_receive_loses_nothing(target, cancel):
    sent = bytes(range(40))
    received = bytearray()

    async def receive():
        received.extend(await server.receive())

    async with open_pair(target) as (client, server):
        for byte in sent:
            await client.send(bytes([byte]))
            await cancel(receive, byte % 5)
        await client.send_eof()
        assert received + await receive_all(server) == sent


async def test_a_cancelled_send_delivers_a_prefix_and_the_stream_goes_on(target, cancel):
    data = random.Random(0).randbytes(256 * KIB)

    async def finish():
        await client.send(b"the end")
        await client.send_eof()

    async with open_pair(target, NARROW) as (client, server):
        await cancel(lambda: client.send(data), 20)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(finish)
            received = await receive_all(server)
    assert received.endswith(b"the end")
    prefix = received.removesuffix(b"the end")
    assert 0 < len(prefix) < len(data)
    assert data.startswith(prefix)


async def test_a_cancelled_close_still_closes(target, cancel):
    async with open_pair(target) as (client, server):
        await client.send(b"data")
        await cancel(client.aclose, 2)
        with pytest.raises(ClosedResourceError):
            await client.send(b"x")
        # The close may have got through first. If the end looks clean, nothing may be missing.
        try:
            received = await receive_all(server)
        except BrokenResourceError:
            return
        assert received == b"data"


async def test_a_cancelled_accept_loses_no_stream(target, cancel):
    accepted = []

    async def accept():
        accepted.append(await listener.accept())

    async with listening(target) as (fabric, listener, port):
        await cancel(accept, 5)
        client = await fabric.connect(target.host, port)
        for turns in range(4):
            if not accepted:
                await cancel(accept, turns)
        await assert_joined(client, accepted[0] if accepted else await listener.accept())


async def test_a_cancelled_connect_leaves_the_fabric_and_the_listener_working(target, cancel):
    async with listening(target) as (fabric, listener, port):
        for turns in 1, 3, 8, 20:
            await cancel(lambda: fabric.connect(target.host, port), turns)
        client = await fabric.connect(target.host, port)

        async def greet(stream):
            await stream.send(b"!")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(listener.serve, greet)
            assert await receive_all(client) == b"!"
            tasks.cancel_scope.cancel()
