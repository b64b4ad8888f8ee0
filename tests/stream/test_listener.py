"""Accepting, iterating and serving."""

import asyncio
import logging
import ssl

import anyio
import pytest
from anyio import BrokenResourceError, ClosedResourceError, EndOfStream
from stream_helpers import (
    assert_echoes,
    assert_joined,
    echo,
    listening,
    receive_all,
    receive_exactly,
)

from anyrdma import Options, RdmaAttribute, RemoteMemoryRegion, open_fabric

pytestmark = pytest.mark.anyio


async def test_a_client_can_connect_send_and_close_before_accept(target):
    async with listening(target) as (fabric, listener, port):
        async with await fabric.connect(target.host, port) as client:
            await client.send(b"early")
        assert await receive_all(await listener.accept()) == b"early"


async def test_closing_only_stops_accepting(target):
    async with listening(target) as (fabric, listener, port):
        client = await fabric.connect(target.host, port)
        server = await listener.accept()
        await listener.aclose()
        await listener.aclose()
        with pytest.raises(ClosedResourceError):
            await listener.accept()
        with pytest.raises(ConnectionRefusedError):
            await fabric.connect(target.host, port)
        await assert_joined(client, server)


async def test_closing_wakes_accept(target):
    async def close_later(listener):
        await anyio.wait_all_tasks_blocked()
        await listener.aclose()

    async with listening(target) as (_, listener, _), anyio.create_task_group() as tasks:
        tasks.start_soon(close_later, listener)
        with pytest.raises(ClosedResourceError):
            await listener.accept()


async def test_closing_breaks_streams_that_were_never_accepted(target):
    async with listening(target) as (fabric, listener, port):
        client = await fabric.connect(target.host, port)
        await listener.aclose()
        with pytest.raises(BrokenResourceError):
            await client.receive()


async def test_iteration_yields_streams_until_the_listener_closes(target):
    async with listening(target) as (fabric, listener, port):
        for name in b"a", b"b":
            await (await fabric.connect(target.host, port)).send(name)
        names = []
        async for stream in listener:
            names.append(await stream.receive())
            if len(names) == 2:
                await listener.aclose()
        assert sorted(names) == [b"a", b"b"]


async def test_peers_beyond_the_backlog_wait_their_turn(target):
    async def connect():
        await (await fabric.connect(target.host, port)).send(b"second")
        connected.set()

    connected = anyio.Event()
    async with listening(target, Options(backlog=1)) as (fabric, listener, port):
        first = await fabric.connect(target.host, port)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(connect)
            with pytest.raises(TimeoutError), anyio.fail_after(0.3):
                await connected.wait()
            await assert_joined(first, await listener.accept())
            assert await receive_exactly(await listener.accept(), 6) == b"second"


async def test_serve_runs_handlers_side_by_side(target):
    async def visit(number):
        async with await fabric.connect(target.host, port) as client:
            await client.send(b"%d" % number)
            assert await client.receive() == b"%d" % number
            arrived.append(number)
            if len(arrived) == count:
                everyone.set()
            await everyone.wait()

    count, arrived, everyone = 3 if target.slow else 30, [], anyio.Event()
    async with listening(target) as (fabric, listener, port), anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, echo)
        async with anyio.create_task_group() as clients:
            for number in range(count):
                clients.start_soon(visit, number)
        await listener.aclose()


async def test_serve_closes_a_stream_gracefully_after_its_handler(target):
    async def handler(stream):
        await stream.send(b"reply")

    async with listening(target) as (fabric, listener, port), anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, handler)
        assert await receive_all(await fabric.connect(target.host, port)) == b"reply"
        await listener.aclose()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_handler_that_awaits_a_cancelled_future_ends_only_its_stream(target, caplog):
    async def handler(stream):
        if await stream.receive() == b"stray":
            (future := asyncio.get_running_loop().create_future()).cancel()
            await future
        await stream.send(b"reply")

    async with listening(target) as (fabric, listener, port), anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, handler)
        healthy, stray = [await fabric.connect(target.host, port) for _ in range(2)]
        await stray.send(b"stray")
        with pytest.raises(BrokenResourceError):
            await stray.receive()
        await healthy.send(b"fine")
        assert await receive_all(healthy) == b"reply"
        await listener.aclose()
    assert "awaited something that was cancelled" in caplog.text


async def test_serve_returns_once_the_listener_is_closed_and_its_handlers_are_done(target):
    async def serve():
        await listener.serve(echo)
        returned.set()

    returned = anyio.Event()
    async with listening(target) as (fabric, listener, port), anyio.create_task_group() as tasks:
        tasks.start_soon(serve)
        async with await fabric.connect(target.host, port) as client:
            await assert_echoes(client)
            await listener.aclose()
            await assert_echoes(client)
            assert not returned.is_set()
        await returned.wait()


async def test_handlers_in_the_callers_task_group_outlive_serve(target):
    async with listening(target) as (fabric, listener, port), anyio.create_task_group() as handlers:
        client = await fabric.connect(target.host, port)
        async with anyio.create_task_group() as serving:
            serving.start_soon(listener.serve, echo, handlers)
            await assert_echoes(client)
            serving.cancel_scope.cancel()
        await assert_echoes(client)
        await client.aclose()


@pytest.mark.parametrize("where", ["directly", "in a task", "as a cause", "in a READ"])
async def test_serve_logs_and_survives_a_lost_peer(target, caplog, where):
    async def handler(stream):
        if where == "directly":
            await stream.receive()
        elif where == "in a task":
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(stream.receive)
        try:
            await stream.receive()
        except BrokenResourceError as error:
            if where == "as a cause":
                raise BrokenResourceError("the request is incomplete") from error
        connection = stream.extra(RdmaAttribute.connection)
        await connection.read_into(bytearray(1), RemoteMemoryRegion(4096, 1, 1))

    caplog.set_level(logging.INFO, "anyrdma")
    async with listening(target) as (fabric, listener, port), anyio.create_task_group() as tasks:
        client = await fabric.connect(target.host, port)

        async def leave_and_handle(stream):
            await listener.aclose()
            await anyio.aclose_forcefully(client)
            await handler(stream)

        tasks.start_soon(listener.serve, leave_and_handle)
    assert "lost its peer" in caplog.text


async def test_serve_closes_gracefully_when_a_handler_reaches_the_end(target):
    async def handler(stream):
        while True:
            await stream.send(await stream.receive())

    async with listening(target) as (fabric, listener, port), anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, handler)
        client = await fabric.connect(target.host, port)
        await client.send(b"all")
        await client.send_eof()
        assert await receive_all(client) == b"all"
        await listener.aclose()


@pytest.mark.parametrize("peer_has_closed", [False, True])
@pytest.mark.parametrize("error", [BrokenResourceError, EndOfStream, ssl.SSLError])
async def test_serve_does_not_blame_the_peer_for_a_handlers_own_error(
    target, error, peer_has_closed
):
    async def handler(stream):
        await listener.aclose()
        if peer_has_closed:
            await client.aclose()
            await receive_all(stream)
        if error is ssl.SSLError:
            raise error
        sender, receiver = anyio.create_memory_object_stream()
        with sender, receiver:
            (sender if error is EndOfStream else receiver).close()
            await (receiver.receive() if error is EndOfStream else sender.send(1))

    async with listening(target) as (fabric, listener, port):
        client = await fabric.connect(target.host, port)
        with pytest.RaisesGroup(error):
            await listener.serve(handler)


async def test_serve_does_not_blame_the_peer_for_another_stream(target):
    async def relay(stream):
        upstream = await fabric.connect(target.host, port)
        await listener.aclose()
        await upstream.receive()

    async def handler(stream):
        if not served:
            served.append(stream)
            await relay(stream)

    served = []
    async with listening(target) as (fabric, listener, port):
        await fabric.connect(target.host, port)
        with pytest.RaisesGroup(pytest.RaisesExc((BrokenResourceError, EndOfStream))):
            await listener.serve(handler)


async def test_serve_propagates_other_errors_and_aborts_the_stream(target):
    async def handler(stream):
        raise KeyError

    async with listening(target) as (fabric, listener, port):
        client = await fabric.connect(target.host, port)
        with pytest.RaisesGroup(KeyError, allow_unwrapped=True):
            await listener.serve(handler)
        with pytest.raises(BrokenResourceError):
            await client.receive()


async def test_serve_returns_if_the_listener_was_closed_before_it_started(target):
    async with listening(target) as (_, listener, _):
        await listener.aclose()
        assert await listener.serve(echo) is None


@pytest.mark.parametrize("field", ["send_depth", "max_reads", "max_elements"])
async def test_listen_refuses_options_beyond_its_device_and_frees_the_port(target, field):
    async with listening(target) as (fabric, listener, port):
        await listener.aclose()
        with pytest.raises(ValueError, match=f"Options.{field} .* allows at most"):
            await fabric.listen(target.host, port, Options(**{field: 2**30}))
        listener = await fabric.listen(target.host, port)
        await assert_joined(await fabric.connect(target.host, port), await listener.accept())


@pytest.mark.host
async def test_a_wildcard_listeners_options_are_checked_against_its_domain(target):
    async with open_fabric(target.provider) as fabric:
        domain = await fabric.open_domain(address=target.host)
        with pytest.raises(ValueError, match="max_reads"):
            await fabric.listen(None, 0, Options(max_reads=2**30), domain)


async def test_listen_counts_the_streams_own_share_of_the_send_queue():
    deepest = Options(send_depth=2**16)
    async with open_fabric("soft") as fabric:
        await fabric.prepare_handshake(options=deepest)
        with pytest.raises(ValueError, match="send_depth"):
            await fabric.listen("127.0.0.1", 0, deepest)


@pytest.mark.lab
@pytest.mark.parametrize("send_depth", [1, 64, 256])
async def test_many_streams_open_whatever_the_size_of_their_queues(target, send_depth):
    # On siw, a queue that would be mapped at one particular offset cannot be made.
    options = Options(send_depth=send_depth)
    async with listening(target, options) as (fabric, listener, port):
        for _ in range(20):
            ends = await fabric.connect(target.host, port, options), await listener.accept()
        await assert_joined(*ends)
