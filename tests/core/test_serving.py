"""Serving connections: a task for each peer, iterating over messages, and their lengths."""

import dataclasses
import errno
import logging
import pickle
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from anyio.abc import SocketAttribute

import anyrdma
from anyrdma import (
    Access,
    ConnectionRejectedError,
    Message,
    Options,
    RdmaError,
    ReceiveWorkRequest,
    RemoteMemoryRegion,
)
from anyrdma._core.connections import connection as connection_module

pytestmark = pytest.mark.anyio

INBOX = Options(receive_buffers=4, max_message_size=64)


@pytest.fixture
def serving(target):
    """``async with serving(handler) as connect``. Leaving it waits for ``serve`` to return."""

    @asynccontextmanager
    async def serving(handler, options=INBOX):
        async with (
            anyrdma.open_fabric(target.provider) as fabric,
            anyio.create_task_group() as tasks,
            await fabric.create_acceptor(target.host, 0, options=options) as acceptor,
        ):
            port = acceptor.extra(SocketAttribute.local_port)

            async def connect(private_data=b""):
                outgoing = await fabric.prepare_connect(target.host, port, options=INBOX)
                return await outgoing.connect(private_data)

            tasks.start_soon(acceptor.serve, handler)
            yield connect

    return serving


async def echo(incoming):
    connection = await incoming.accept()
    async for message in connection:
        await connection.send(message.data)


async def check_echo(connection, data=b"hello"):
    await connection.send(data)
    assert (await connection.receive()).data == data


async def test_peers_are_served_at_once(serving):
    async with serving(echo) as connect, await connect() as first, await connect() as second:
        await check_echo(second, b"second")
        await check_echo(first, b"first")


async def test_the_connection_is_closed_after_its_handler(serving):
    async def answer_once(incoming):
        connection = await incoming.accept()
        await connection.send((await connection.receive()).data)

    async with serving(answer_once) as connect, await connect() as client:
        await client.send(b"once")
        assert [message.data async for message in client] == [b"once"]


async def test_a_handler_may_reject_or_give_no_answer(serving):
    async def choose(incoming):
        if incoming.private_data.startswith(b"yes"):
            await echo(incoming)
        elif incoming.private_data.startswith(b"no"):
            await incoming.reject(b"full")

    async with serving(choose) as connect:
        with pytest.raises(ConnectionRejectedError) as caught:
            await connect(b"no")
        assert caught.value.private_data.startswith(b"full")
        with pytest.raises(ConnectionRefusedError):
            await connect(b"maybe")
        async with await connect(b"yes") as client:
            await check_echo(client)


@pytest.mark.parametrize("call", ["receive", "send", "read_into", "in a task"])
async def test_a_peer_that_fails_its_handler_harms_no_other(serving, call, caplog):
    caplog.set_level(logging.INFO, "anyrdma")
    ended = anyio.Event()

    async def handler(incoming):
        if not incoming.private_data.startswith(b"bad"):
            return await echo(incoming)
        try:
            connection = await incoming.accept()
            await connection.receive()
            if call == "read_into":
                await connection.read_into(bytearray(8), RemoteMemoryRegion(4096, 8, 0x1234))
            await connection.wait_closed()
            if call == "in a task":
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(connection.send, b"late")
            await (connection.receive() if call == "receive" else connection.send(b"late"))
        finally:
            ended.set()

    async with serving(handler) as connect, await connect() as good:
        async with await connect(b"bad") as bad:
            # The handler's READ may end the connection before this SEND is acknowledged.
            with suppress(anyrdma.WorkError):
                await bad.send(b"go")
            if call == "read_into":
                await bad.wait_closed()
        await ended.wait()
        await check_echo(good)
        async with await connect() as later:
            await check_echo(later)
    assert "the handler of <IncomingConnection" in caplog.text


async def test_a_posted_receive_that_is_flushed_is_survived(serving):
    accepted = []

    async def handler(incoming):
        pending = await incoming.connection.post(ReceiveWorkRequest.only_immediate())
        accepted.append(await incoming.accept())
        await pending.wait()

    async with serving(handler, Options()) as connect:
        for _ in range(2):
            await (await connect()).aclose()
    assert len(accepted) == 2


@pytest.mark.parametrize("error", [KeyError(), anyio.BrokenResourceError(), anyio.EndOfStream()])
async def test_a_handlers_own_error_propagates_even_after_its_peer_has_gone(serving, error):
    async def handler(incoming):
        await (await incoming.accept()).wait_closed()
        raise type(error)

    with pytest.RaisesGroup(type(error), flatten_subgroups=True):
        async with serving(handler) as connect:
            await (await connect()).aclose()


async def test_a_peer_that_there_is_no_memory_for_is_turned_away(serving, monkeypatch, caplog):
    def no_memory(qp):
        if qp.peer_private_data.startswith(b"extra"):
            raise RdmaError(errno.ENOMEM, "no locked memory is left")
        return inbox(qp)

    inbox = connection_module.Inbox
    monkeypatch.setattr(connection_module, "Inbox", no_memory)
    async with serving(echo) as connect, await connect() as first:
        with pytest.raises(ConnectionRefusedError):
            await connect(b"extra")
        await check_echo(first)
        async with await connect() as later:
            await check_echo(later)
    assert "no locked memory is left" in caplog.text


async def test_handlers_in_a_given_task_group_outlive_serve(target):
    async with anyrdma.open_fabric(target.provider) as fabric, anyio.create_task_group() as tasks:
        acceptor = await fabric.create_acceptor(target.host, 0, options=INBOX)
        port = acceptor.extra(SocketAttribute.local_port)
        async with anyio.create_task_group() as accepting:
            accepting.start_soon(acceptor.serve, echo, tasks)
            outgoing = await fabric.prepare_connect(target.host, port, options=INBOX)
            client = await outgoing.connect()
            await acceptor.aclose()
        async with client:
            await check_echo(client)


async def test_iterating_gives_every_message_and_ends_with_the_peer(pair):
    async with pair(options=INBOX) as (a, b):
        for data in b"one", b"", b"three":
            await a.send(data)
        assert (await b.receive()).byte_length == 3
        await a.aclose()
        assert [(each.data, each.byte_length) async for each in b] == [(b"", 0), (b"three", 5)]
        await b.aclose()
        with pytest.raises(anyio.ClosedResourceError):
            await anext(b)


async def test_iterating_needs_receive_buffers(pair):
    async with pair() as (_, b):
        with pytest.raises(RuntimeError, match="receive_buffers"):
            await anext(b)


@pytest.mark.usefixtures("needs_immediates")
@pytest.mark.parametrize("size", [0, 5, 70_000])
async def test_a_write_with_immediate_gives_its_length(pair, size):
    async with pair(options=INBOX) as (a, b):
        region = await b.register(bytearray(100_000), Access.REMOTE_WRITE)
        await a.write(b"x" * size, region.remote, immediate=7)
        message = await b.receive()
        assert message.byte_length == size == bytes(region.buffer).count(b"x")

    expected = Message(b"", 7, True)
    assert (message, hash(message)) == (expected, hash(expected))
    assert dataclasses.astuple(message) == (b"", 7, True)
    assert Message.__match_args__ == ("data", "immediate", "is_write")
    assert pickle.loads(pickle.dumps(message)).byte_length == size
    assert dataclasses.replace(message, immediate=8).byte_length == size
