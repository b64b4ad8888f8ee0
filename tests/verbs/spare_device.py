"""Scenarios that harm a spare device. Each needs a process, which holds the device until it exits.

Usage, in the lab: spare_device.py SCENARIO DEVICE INTERFACE ADDRESS
"""

import os
import select
import sys
import threading
from contextlib import AsyncExitStack

import anyio

import anyrdma
from anyrdma._verbs.objects.async_events import AsyncEvent, AsyncEventChannel, AsyncEventType
from anyrdma._verbs.objects.context import Context
from anyrdma.testing import connection_pair, stream_pair

SCENARIO, DEVICE, INTERFACE, HOST = sys.argv[1:]
OPTIONS = anyrdma.Options(receive_buffers=2)


async def fails(call, text):
    error = None
    try:
        await call()
    except (anyio.BrokenResourceError, OSError) as caught:
        error = caught
    assert text in str(error), (call, error)


async def port_down():
    down = f"port 1 of {DEVICE} went down"
    ready, heard = threading.Event(), []

    async def elsewhere():
        async with stream_pair("verbs", host=HOST) as (stream, _):
            ready.set()
            await fails(stream.receive, down)
            heard.append(True)

    thread = threading.Thread(target=anyio.run, args=[elsewhere], daemon=True)
    thread.start()
    ready.wait()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        channel = stack.enter_context(AsyncEventChannel(Context.open(DEVICE)))
        a, b = await enter(connection_pair("verbs", host=HOST, options=OPTIONS))
        unrelated, peer = await enter(stream_pair("verbs", host="192.0.2.2"))
        fabric = await enter(anyrdma.open_fabric("verbs"))
        prepared = await fabric.prepare_handshake(DEVICE, options=OPTIONS)
        direct = await prepared.handshake(prepared.endpoint)
        await direct.send(b"to itself")
        assert (await direct.receive()).data == b"to itself"
        listener = await fabric.listen(HOST, 7000)

        async with anyio.create_task_group() as tasks:
            for connection in a, b, direct:
                tasks.start_soon(fails, connection.receive, down)
            await anyio.wait_all_tasks_blocked()
            await anyio.run_process(["ip", "link", "set", INTERFACE, "down"])
        thread.join()
        assert heard
        assert select.select([channel], [], [], 0)[0]
        assert AsyncEvent(AsyncEventType.PORT_ERR, port=1) in channel.get_events()
        await unrelated.send(b"unharmed")
        assert await peer.receive() == b"unharmed"

        await anyio.run_process(["ip", "link", "set", INTERFACE, "up"])
        while AsyncEvent(AsyncEventType.PORT_ACTIVE, port=1) not in channel.get_events():
            await anyio.wait_readable(channel)
        with AsyncEventChannel(channel.context) as late:
            assert AsyncEventType.PORT_ERR not in [event.type for event in late.get_events()]
        with anyio.move_on_after(0.2) as still_listening:
            await listener.accept()
        assert still_listening.cancelled_caught
    assert not [each for each in threading.enumerate() if each.name.startswith("anyrdma-events")]


async def removal():
    removed = f"{DEVICE} was removed"
    async with (
        connection_pair("verbs", host=HOST, options=OPTIONS) as (a, b),
        anyrdma.open_fabric("verbs") as fabric,
    ):
        listener = await fabric.listen(HOST, 0)
        domain = await fabric.open_domain(DEVICE)
        prepared = await fabric.prepare_handshake(DEVICE, options=OPTIONS)
        direct = await prepared.handshake(prepared.endpoint)
        async with anyio.create_task_group() as tasks:
            for call in a.receive, b.receive, direct.receive, listener.accept:
                tasks.start_soon(fails, call, removed)
            await anyio.wait_all_tasks_blocked()
            # The deletion blocks until this process exits, so the test runs it.
            print("ready", flush=True)
        before = os.times()
        await anyio.sleep(0.5)
        assert sum(os.times()[:2]) - sum(before[:2]) < 0.25, "something spins"
        await fails(lambda: fabric.prepare_handshake(domain=domain), removed)


anyio.run(globals()[SCENARIO])
