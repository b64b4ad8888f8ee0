"""Cancellation, by scope and by asyncio's ``Task.cancel()``."""

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.lowlevel import checkpoint
from cancel_points import cancelling_by

from anyrdma import (
    Access,
    Options,
    ReadWorkRequest,
    ReceiveWorkRequest,
    SendWorkRequest,
    WriteWorkRequest,
    open_fabric,
)

pytestmark = pytest.mark.anyio

by_each_method = cancelling_by("scope", "task", "task-twice")


async def test_work_in_a_cancelled_scope_is_never_posted(pair):
    async with pair() as (a, b):
        source = await a.register(b"lost")
        far = await b.register(bytearray(b"kept"), Access.REMOTE_READ | Access.REMOTE_WRITE)
        for call in (a.execute, a.post):
            with anyio.CancelScope() as scope:
                scope.cancel()
                await call(WriteWorkRequest(source.gather(), far.remote))
            assert scope.cancelled_caught
        await a.read_into(bytearray(1), far.remote)
        assert far.buffer == b"kept"


@by_each_method
async def test_cancelling_a_wait_loses_nothing(pair, blocked):
    async with pair() as (a, b):
        inbox = await b.register(bytearray(4))
        pending = await b.post(ReceiveWorkRequest(inbox.scatter()))
        async with blocked(pending.wait) as job:
            await job.cancel()
        assert job.cancelled
        await a.send(b"late")
        assert (await pending.wait()).byte_length == 4
        assert inbox.buffer == b"late"


@by_each_method
async def test_cancelling_receive_loses_nothing(pair, blocked):
    async with pair(options=Options(receive_buffers=1)) as (a, b):
        async with blocked(b.receive) as job:
            await job.cancel()
        assert job.cancelled
        await a.send(b"late")
        assert (await b.receive()).data == b"late"


async def test_a_message_survives_cancellation_at_any_checkpoint(pair):
    async with pair(options=Options(receive_buffers=16)) as (a, b):
        received = []

        async def receive():
            received.append((await b.receive()).data)

        for turns in range(10):
            async with anyio.create_task_group() as tasks:
                source = await a.register(bytes([turns]))
                tasks.start_soon(receive)
                await a.post(SendWorkRequest(source.gather()))
                for _ in range(turns):
                    await checkpoint()
                tasks.cancel_scope.cancel()
        await a.send(b"end")
        while received[-1:] != [b"end"]:
            await receive()
        assert received[:-1] == [bytes([turns]) for turns in range(10)]


@by_each_method
async def test_a_cancelled_execute_of_a_receive_aborts_the_connection(pair, blocked):
    async with pair() as (a, b):
        inbox = await b.register(bytearray(4))
        bystander = await b.post(ReceiveWorkRequest(()))
        async with blocked(b.execute, ReceiveWorkRequest(inbox.scatter())) as job:
            await job.cancel()
        assert job.cancelled
        await inbox.aclose()
        with pytest.raises(anyio.BrokenResourceError, match="cancel"):
            await bystander.wait()
        await a.wait_closed()


@pytest.mark.usefixtures("needs_waiting_sends")
@by_each_method
async def test_a_cancelled_execute_holds_on_until_the_device_is_done(pair, blocked):
    async with pair() as (a, b):
        source, inbox = await a.register(b"x" * 2000), await b.register(bytearray(2000))
        async with blocked(a.execute, SendWorkRequest(source.gather())) as job:
            await job.cancel()
            # A second Task.cancel() may cut the wait short, but only by ending the connection.
            aborted = job.ended.is_set()
            if not aborted:
                await b.execute(ReceiveWorkRequest(inbox.scatter()))
        assert job.cancelled
        await source.aclose()
        if aborted:
            assert job.method == "task-twice"
            with pytest.raises(anyio.BrokenResourceError, match="cancel"):
                await a.send(b"later")
        else:
            assert inbox.buffer == b"x" * 2000
            pending = await b.post(ReceiveWorkRequest(inbox.scatter()))
            await a.send(b"later")
            assert (await pending.wait()).byte_length == 5


@pytest.mark.usefixtures("needs_waiting_sends")
@by_each_method
async def test_a_cancelled_execute_aborts_after_close_timeout(pair, blocked):
    async with pair(options=Options(close_timeout=0.05)) as (a, b):
        source = await a.register(b"never received")
        bystander = await a.post(ReceiveWorkRequest(()))
        async with blocked(a.execute, SendWorkRequest(source.gather())) as job:
            await job.cancel()
        assert job.cancelled
        await source.aclose()
        with pytest.raises(anyio.BrokenResourceError, match="cancel"):
            await bystander.wait()
        await b.wait_closed()


@pytest.mark.usefixtures("needs_waiting_sends")
async def test_a_cancelled_execute_posts_no_more(pair):
    async with pair(options=Options(send_depth=1)) as (a, b):
        source, inbox = await a.register(b"123"), await b.register(bytearray(3))
        receive = ReceiveWorkRequest(inbox.scatter())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(a.execute, [SendWorkRequest(source.gather(i, 1)) for i in range(3)])
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.wait_all_tasks_blocked()
                await b.execute(receive)
        assert inbox.buffer[:1] == b"1"
        pending = await b.post(receive)
        await a.send(b"end")
        await pending.wait()
        assert inbox.buffer == b"end"


@pytest.mark.usefixtures("needs_waiting_sends")
@by_each_method
async def test_cancelling_a_wait_for_room_harms_nothing(pair, blocked):
    async with pair(options=Options(send_depth=1)) as (a, b):
        source, inbox = await a.register(b"unsent"), await b.register(bytearray(6))
        await a.post(SendWorkRequest(()))
        async with blocked(a.execute, SendWorkRequest(source.gather())) as job:
            await job.cancel()
        assert job.cancelled
        await source.aclose()
        pending = await b.post([ReceiveWorkRequest(inbox.scatter())] * 2)
        await a.send(b"end")
        assert (await pending.wait()).byte_length == 3


async def test_a_read_cancelled_at_any_checkpoint_is_whole_or_absent(pair):
    size = 200_000
    async with pair() as (a, b):
        far = await b.register(bytearray(b"x" * size), Access.REMOTE_READ)
        for turns in range(6):
            memory = bytearray(size)
            near = await a.register(memory)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(a.execute, ReadWorkRequest(near.scatter(), far.remote))
                for _ in range(turns):
                    await checkpoint()
                tasks.cancel_scope.cancel()
            arrived = memory.count(b"x")
            assert arrived in (0, size)
            await near.aclose()
            # READs finish in order, so a straggler would land before this one returns.
            await a.read_into(bytearray(1), far.remote)
            assert memory.count(b"x") == arrived


@by_each_method
async def test_cancelling_next_incoming_leaves_the_acceptor_working(target, join, blocked):
    async with open_fabric(target.provider) as fabric:
        acceptor = await fabric.create_acceptor(target.host, 0)
        async with blocked(acceptor.next_incoming) as job:
            await job.cancel()
        assert job.cancelled
        await join(fabric, acceptor)


@by_each_method
async def test_an_abandoned_connect_does_not_hold_up_the_next_peer(target, join, blocked):
    async with open_fabric(target.provider) as fabric:
        acceptor = await fabric.create_acceptor(target.host, 0)
        port = acceptor.extra(SocketAttribute.local_port)
        outgoing = await fabric.prepare_connect(target.host, port)
        async with blocked(outgoing.connect) as job:
            unanswered = await acceptor.next_incoming()
            await job.cancel()
        assert job.cancelled
        await join(fabric, acceptor)
        await unanswered.aclose()
