"""One bad peer cannot stop a listener or hold up the handshake of another."""

import contextlib
import logging

import anyio
import pytest
from anyio.abc import SocketAttribute
from stream_helpers import assert_joined, listening

from anyrdma import ConnectionRejectedError, Options

pytestmark = pytest.mark.anyio

#: So long that a listener which waited for a bad peer would hit the test's timeout.
PATIENT = Options(handshake_timeout=3600)


async def stream_private_data(fabric, target):
    """Learn what a stream presents when it connects, by turning one down."""

    async def connect():
        with pytest.raises(ConnectionRefusedError):
            await fabric.connect(target.host, acceptor.extra(SocketAttribute.local_port))

    acceptor = await fabric.create_acceptor(target.host, 0)
    async with acceptor, anyio.create_task_group() as tasks:
        tasks.start_soon(connect)
        incoming = await acceptor.next_incoming()
        private_data = incoming.connection.peer_private_data
        await incoming.reject()
    return private_data


async def connect_plainly(fabric, target, port, private_data):
    outgoing = await fabric.prepare_connect(target.host, port, options=Options(receive_buffers=2))
    return await outgoing.connect(private_data=private_data)


async def assert_next_client_is_served(fabric, target, listener, port):
    client = await fabric.connect(target.host, port)
    await assert_joined(client, await listener.accept())


async def test_a_client_that_is_not_a_stream_is_rejected_and_logged(target, caplog):
    caplog.set_level(logging.DEBUG, "anyrdma")
    async with listening(target) as (fabric, listener, port):
        for private_data in b"", b"GET / HTTP/1.1\r\n", b"\xff" * 56:
            caplog.clear()
            with pytest.raises(ConnectionRejectedError):
                await connect_plainly(fabric, target, port, private_data)
            assert any(record.name.startswith("anyrdma") for record in caplog.records)
        await assert_next_client_is_served(fabric, target, listener, port)


async def test_a_client_of_version_1_is_told_to_upgrade(target, caplog):
    async with listening(target) as (fabric, _, port):
        greeting = bytes.fromhex("41524453 01 00 000a 00008000 00010000")
        with pytest.raises(ConnectionRejectedError) as rejection:
            await connect_plainly(fabric, target, port, greeting)
    assert b"upgrade anyrdma" in rejection.value.private_data
    assert "upgrade anyrdma there" in caplog.text


async def test_a_listener_of_version_1_makes_connect_say_to_upgrade(target):
    async def answer():
        incoming = await acceptor.next_incoming()
        with contextlib.suppress(OSError):  # The client hangs up as soon as it has the reply.
            await incoming.accept(bytes.fromhex("41524453 01 00 000a 00008000 00010000"))

    async with listening(target) as (fabric, _, _), anyio.create_task_group() as tasks:
        acceptor = await fabric.create_acceptor(target.host, 0)
        tasks.start_soon(answer)
        with pytest.raises(ConnectionError, match=r"version 1 .* upgrade anyrdma there"):
            await fabric.connect(target.host, acceptor.extra(SocketAttribute.local_port))


async def test_silent_clients_hold_up_nobody(target):
    async with listening(target, PATIENT) as (fabric, listener, port):
        private_data = await stream_private_data(fabric, target)
        for _ in range(2):
            await connect_plainly(fabric, target, port, private_data)
        await assert_next_client_is_served(fabric, target, listener, port)


async def test_a_silent_client_is_dropped_and_its_place_in_the_backlog_freed(target):
    options = Options(backlog=1, handshake_timeout=2 if target.slow else 0.5)
    async with listening(target, options) as (fabric, listener, port):
        private_data = await stream_private_data(fabric, target)
        silent = await connect_plainly(fabric, target, port, private_data)
        await silent.wait_closed()
        await assert_next_client_is_served(fabric, target, listener, port)


async def test_a_peer_that_breaks_the_protocol_is_named_in_a_warning(target, caplog):
    async with listening(target, PATIENT) as (fabric, _, port):
        private_data = await stream_private_data(fabric, target)
        caplog.clear()
        babbler = await connect_plainly(fabric, target, port, private_data)
        with contextlib.suppress(anyio.BrokenResourceError):
            await babbler.send(b"x")
        await babbler.wait_closed()
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert f"{target.client_host}:" in record.message


async def test_clients_that_babble_or_leave_do_not_stop_the_listener(target):
    async with listening(target, PATIENT) as (fabric, listener, port):
        private_data = await stream_private_data(fabric, target)
        for nonsense in b"x", b"\xff" * 100:
            babbler = await connect_plainly(fabric, target, port, private_data)
            # The listener may hang up before the SEND is acknowledged.
            with contextlib.suppress(anyio.BrokenResourceError):
                await babbler.send(nonsense)
            await babbler.wait_closed()
        await anyio.aclose_forcefully(await connect_plainly(fabric, target, port, private_data))
        await assert_next_client_is_served(fabric, target, listener, port)
