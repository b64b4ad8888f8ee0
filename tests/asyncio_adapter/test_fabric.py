"""Started, scoped and private fabrics, and what is left when they end."""

import asyncio
import gc
import subprocess
import sys
from contextlib import suppress

import anyio
import pytest
from anyio.abc import SocketAttribute
from leak_watch import process_resources, returns_to

import anyrdma
from anyrdma.asyncio import open_connection, start_fabric, start_server

pytestmark = pytest.mark.anyio
host = pytest.mark.host


async def greet(reader, writer):
    writer.write(await reader.readline())
    writer.close()


async def assert_greets(address, **settings):
    reader, writer = await open_connection(*address, **settings)
    writer.write(b"hello\n")
    assert await reader.read() == b"hello\n"
    writer.close()
    await writer.wait_closed()


def is_pending_and_ours(task):
    return type(task) is asyncio.Task and "anyrdma" in task.get_name() and not task.done()


async def stream_pair(fabric, target):
    async with await fabric.listen(target.host, 0) as listener:
        port = listener.extra(SocketAttribute.local_port)
        return await fabric.connectable(target.host, port).connect(), await listener.accept()


@host
async def test_a_started_fabric_is_a_fabric_that_any_task_can_close(target):
    before = process_resources()
    fabric = await asyncio.create_task(start_fabric(provider=target.provider, spin=0))
    assert isinstance(fabric, anyrdma.Fabric)
    near, far = await stream_pair(fabric, target)
    await near.send(b"x")
    assert await far.receive() == b"x"
    await asyncio.gather(fabric.aclose(), fabric.aclose())
    await fabric.aclose()
    with pytest.raises(anyio.ClosedResourceError):
        await near.send(b"x")
    with pytest.raises(ConnectionAbortedError, match="fabric is closed"):
        await start_server(greet, target.host, 0, fabric=fabric)
    assert process_resources() == before


@host
async def test_a_bad_setting_comes_out_of_start_fabric():
    with pytest.raises(ValueError, match="spin"):
        await start_fabric(spin=-1)


@host
async def test_closing_a_fabric_sends_what_its_transports_hold(rdma, target):
    far = rdma.Recorder()
    server = await rdma.create_server(lambda: far, target.host, 0)
    async with await start_fabric(target.provider) as fabric:
        _, writer = await open_connection(*server.sockets[0].getsockname(), fabric=fabric)
        writer.write(bytes(8 << 20))
    assert await far.lost is None
    assert len(far.data) == 8 << 20


@host
@pytest.mark.parametrize("how", ["asyncio.timeout", "cancel scope", "close_timeout"])
async def test_a_close_that_is_cut_short_aborts(rdma, target, how):
    accepted = asyncio.Queue()
    address = await rdma.serve(lambda *ends: accepted.put_nowait(ends))
    fabric = await start_fabric(target.provider)
    options = anyrdma.Options(close_timeout=0.02 if how == "close_timeout" else 1000)
    _, writer = await open_connection(*address, fabric=fabric, options=options)
    reader, _ = await accepted.get()
    writer.write(bytes(8 << 20))
    if how == "asyncio.timeout":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(fabric.aclose(), 0.02)
    elif how == "cancel scope":
        await anyio.aclose_forcefully(fabric)
    else:
        with pytest.raises(anyio.BrokenResourceError, match="close_timeout"):
            await fabric.aclose()
    assert "closed" in repr(fabric)
    timed_out = pytest.raises(TimeoutError, match="close_timeout")
    aborted = pytest.raises(ConnectionAbortedError, match="fabric is closed")
    with timed_out if how == "close_timeout" else aborted:
        await writer.wait_closed()
    with pytest.raises(ConnectionResetError):
        await reader.read()


@host
@pytest.mark.parametrize("closes", [True, False])
async def test_a_scoped_fabric_sends_what_its_transports_hold(rdma, target, closes):
    far = rdma.Recorder()
    server = await rdma.create_server(lambda: far, target.host, 0)
    async with anyrdma.open_fabric(target.provider) as fabric:
        _, writer = await open_connection(*server.sockets[0].getsockname(), fabric=fabric)
        writer.write(bytes(32 << 20))
        if closes:
            writer.close()
    assert await far.lost is None
    assert len(far.data) == 32 << 20


@host
@pytest.mark.parametrize("closes", [True, False])
async def test_a_close_does_not_wait_for_a_peer_that_is_waiting_to_send(rdma, target, closes):
    accepted = asyncio.Queue()
    address = await rdma.serve(lambda *ends: accepted.put_nowait(ends))
    _, near = await open_connection(*address, fabric=rdma.fabric)
    reader, far = await accepted.get()
    near.transport.pause_reading()
    near.write(bytes(8 << 20))
    far.write(bytes(8 << 20))
    near.close()
    if closes:
        far.close()
    # The end that closes first may cut the other short.
    with suppress(ConnectionError):
        await far.drain()
    if not closes:
        assert len(await reader.read()) == 8 << 20
        far.close()
    await asyncio.gather(near.wait_closed(), far.wait_closed(), return_exceptions=True)


@host
async def test_a_scoped_fabric_serves_too_and_ends_its_server(target):
    async with anyrdma.open_fabric(target.provider) as fabric:
        server = await start_server(greet, target.host, 0, fabric=fabric)
        await assert_greets(server.sockets[0].getsockname(), fabric=fabric)
    await server.wait_closed()
    assert not server.is_serving()


@host
async def test_private_fabrics_end_with_their_users(target, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", target.provider)

    async def use():
        async with await start_server(greet, target.host, 0) as server:
            address = server.sockets[0].getsockname()
            await assert_greets(address)
        with pytest.raises(ConnectionRefusedError):
            await open_connection(*address)

    # The first use opens the devices, which then stay open.
    await use()
    assert not [task for task in gc.get_objects() if is_pending_and_ours(task)]
    before = process_resources()
    await use()
    await returns_to(before, process_resources)


@host
async def test_cancelling_a_connect_at_any_step_leaks_nothing(rdma, tls, target, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", target.provider)
    server = await rdma.create_server(asyncio.Protocol, target.host, 0, ssl=tls.server)
    address = server.sockets[0].getsockname()
    # A device's first queue pair starts its pump, which then lasts as long as the fabric.
    await (await rdma.fabric.prepare_connect(*address)).aclose()
    before = process_resources()
    for steps in range(1000):
        task = asyncio.create_task(open_connection(*address, ssl=tls.client))
        for _ in range(steps):
            await asyncio.sleep(0)
        if not task.cancel():
            break
        await asyncio.wait([task])
        assert task.cancelled()
    _, writer = task.result()
    writer.close()
    await writer.wait_closed()
    gc.collect()
    await returns_to(before, process_resources)


def run_program(body, anyio_backend):
    runner = "asyncio" if anyio_backend == "asyncio" else "uvloop"
    program = (
        f"import asyncio, {runner}\nfrom anyrdma.asyncio import *\n{body}\n{runner}.run(main())"
    )
    command = [sys.executable, "-W", "always", "-c", program]
    return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)


LEAVES_EVERYTHING_OPEN = """
async def main():
    made = asyncio.Queue()
    class Deaf(asyncio.Protocol):
        def connection_made(self, transport):
            transport.pause_reading()
            transport.write(bytes(8 << 20))
            made.put_nowait(transport)
        def connection_lost(self, error):
            print(type(error).__name__)
    server = await create_server(Deaf, "127.0.0.1", 0)
    transport, _ = await create_connection(Deaf, *server.sockets[0].getsockname())
    await create_connection(Deaf, *server.sockets[0].getsockname())
    transport.close()
    for _ in range(4):
        await made.get()
"""


def test_a_program_can_end_with_everything_open(anyio_backend):
    result = run_program(LEAVES_EVERYTHING_OPEN, anyio_backend)
    # The one that was closed goes on sending, until its peer is aborted like the others.
    assert sorted(result.stdout.split()) == [
        *["ConnectionAbortedError"] * 3,
        "ConnectionResetError",
    ]
    (warning,) = result.stderr.splitlines()
    assert "dropped up to" in warning


def test_a_dropped_fabric_warns(anyio_backend):
    result = run_program("async def main(): await start_fabric()", anyio_backend)
    assert result.stderr.count("ResourceWarning: unclosed <Fabric") == 1
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("turns", [0, 1, 2, 3])
async def test_cancelling_every_task_during_a_long_registration_spares_the_fabric(rdma, turns):
    (_, writer), (reader, _) = await rdma.streams()
    domain = await rdma.fabric.open_domain(address=rdma.host)
    known = asyncio.all_tasks()
    registering = asyncio.create_task(domain.register(bytearray(4 << 20)))
    for _ in range(turns):
        await asyncio.sleep(0)
    listed = asyncio.all_tasks() - known
    for task in listed:
        task.cancel()
    await asyncio.wait([registering])
    assert listed <= {registering}
    writer.write(b"still here")
    assert await reader.readexactly(10) == b"still here"
