"""Memory is held while the device may use it, and nothing outlives its scope."""

import gc
import weakref
from contextlib import suppress

import anyio
import pytest
from anyio.abc import SocketAttribute
from cancel_points import cancelling_by
from leak_watch import process_resources
from overriding import override

from anyrdma import (
    Access,
    Options,
    ReadWorkRequest,
    ReceiveWorkRequest,
    RemoteMemoryRegion,
    SendWorkRequest,
    WorkError,
    WriteWorkRequest,
    open_fabric,
)

pytestmark = pytest.mark.anyio


class Watchable(bytearray):
    """Unlike its base, it can be weakly referenced."""


class BodyError(Exception):
    pass


async def test_a_registered_buffer_cannot_move_until_its_region_closes(pair):
    memory = bytearray(8)
    async with pair() as (a, _):
        region = await a.register(memory)
        region.buffer.release()
        with pytest.raises(BufferError):
            memory.extend(b"more")
        await region.aclose()
        memory.extend(b"more")


async def test_posted_work_keeps_memory_that_the_program_dropped(pair):
    async with pair() as (a, b):
        memory = Watchable(4)
        watcher = weakref.ref(memory)
        await b.post(ReceiveWorkRequest((await b.register(memory)).scatter()))
        after = await b.post(ReceiveWorkRequest(()))
        del memory
        gc.collect()
        await a.post(SendWorkRequest((await a.register(bytearray(b"held"))).gather()))
        await a.send(b"")
        await after.wait()
        assert watcher() == b"held"
    gc.collect()
    assert watcher() is None


async def test_a_region_in_use_refuses_to_close(pair):
    async with pair() as (a, b):
        inbox = await b.register(bytearray(4))
        pending = await b.post(ReceiveWorkRequest(inbox.scatter()))
        with pytest.raises(anyio.BusyResourceError):
            await inbox.aclose()
        await a.send(b"data")
        await pending.wait()
        assert inbox.buffer == b"data"
        await inbox.aclose()


@pytest.mark.usefixtures("needs_waiting_sends")
async def test_closing_lets_posted_sends_finish(pair):
    async with pair() as (a, b):
        source, inbox = await a.register(b"last words"), await b.register(bytearray(10))
        await a.post(SendWorkRequest(source.gather()))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(a.aclose)
            await anyio.wait_all_tasks_blocked()
            await b.execute(ReceiveWorkRequest(inbox.scatter()))
        assert inbox.buffer == b"last words"


@pytest.mark.usefixtures("needs_waiting_sends")
@pytest.mark.parametrize("how", ["close_timeout", "cancellation"])
async def test_closing_gives_up_on_a_stuck_send(pair, how):
    memory = bytearray(b"stuck")
    options = Options(close_timeout=0.05 if how == "close_timeout" else 3600)
    async with pair(options=options) as (a, b):
        pending = await a.post(SendWorkRequest((await a.register(memory)).gather()))
        await (a.aclose() if how == "close_timeout" else anyio.aclose_forcefully(a))
        with pytest.raises((anyio.ClosedResourceError, anyio.BrokenResourceError)):
            await pending.wait()
        await b.wait_closed()
    memory.clear()


async def test_everything_can_be_closed_twice_at_once(target, join):
    async with open_fabric(target.provider) as fabric:
        acceptor = await fabric.create_acceptor(target.host, 0)
        domain = await fabric.open_domain(address=target.host)
        a, b = await join(fabric, acceptor)
        region = await a.register(bytearray(8))
        port = acceptor.extra(SocketAttribute.local_port)
        outgoing = await fabric.prepare_connect(target.host, port)
        for resource in (region, a, b, outgoing, acceptor, domain):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(resource.aclose)
                tasks.start_soon(resource.aclose)
            await resource.aclose()
        for call in (
            lambda: a.send(b"x"),
            lambda: a.execute(SendWorkRequest(())),
            lambda: b.post(ReceiveWorkRequest(())),
            lambda: a.register(bytearray(1)),
            outgoing.connect,
            acceptor.next_incoming,
        ):
            with pytest.raises(anyio.ClosedResourceError):
                await call()


async def test_what_a_fabric_made_is_closed_with_it(target, join):
    memory = bytearray(8)
    async with open_fabric(target.provider) as fabric:
        acceptor = await fabric.create_acceptor(target.host, 0)
        a, b = await join(fabric, acceptor)
        region = await b.register(memory)
        pending = await b.post(ReceiveWorkRequest(region.scatter()))
    assert pending.done
    memory.clear()
    for call in (
        lambda: a.send(b"x"),
        acceptor.next_incoming,
        lambda: fabric.create_acceptor(target.host, 0),
    ):
        with pytest.raises(anyio.ClosedResourceError):
            await call()


@pytest.mark.parametrize("ending", ["return", "exception", "cancellation"])
async def test_a_scope_leaves_nothing_behind(target, join, ending):
    async def leave_things_open():
        with suppress(BodyError), anyio.CancelScope() as scope:
            async with open_fabric(target.provider) as fabric:
                acceptor = await fabric.create_acceptor(target.host, 0)
                domain = await fabric.open_domain(address=target.host)
                await domain.register(bytearray(100_000))
                a, b = await join(fabric, acceptor)
                far = await b.register(bytearray(100_000), Access.REMOTE_READ)
                await b.post(ReceiveWorkRequest(far.scatter()))
                await a.read_into(bytearray(100_000), far.remote)
                await fabric.prepare_connect(
                    target.host, acceptor.extra(SocketAttribute.local_port)
                )
                if ending == "exception":
                    raise BodyError
                if ending == "cancellation":
                    scope.cancel()
                    await anyio.sleep_forever()

    # The first run opens librdmacm's cached contexts, which are exempt.
    await leave_things_open()
    before = process_resources()
    await leave_things_open()
    assert process_resources() == before


@cancelling_by("scope", "task", "task-twice")
async def test_cancelling_the_task_that_owns_a_fabric_releases_everything(pair, blocked):
    memory = bytearray(100_000)
    ready = anyio.Event()

    async def own():
        async with pair() as (_, b):
            await b.post(ReceiveWorkRequest((await b.register(memory)).scatter()))
            ready.set()
            await anyio.sleep_forever()

    async with pair() as (a, _):
        await a.register(bytearray(100_000))
    before = process_resources()
    async with blocked(own) as job:
        await ready.wait()
        await job.cancel()
    assert job.cancelled
    memory.clear()
    assert process_resources() == before


async def test_closed_connections_and_regions_do_not_pile_up_in_a_fabric(target, join):
    async with open_fabric(target.provider) as fabric:
        acceptor = await fabric.create_acceptor(target.host, 0)

        async def churn():
            a, b = await join(fabric, acceptor)
            async with a, b:
                await b.register(bytearray(10_000))
                for _ in range(10):
                    await (await a.register(bytearray(10_000))).aclose()

        await churn()
        before = process_resources()
        for _ in range(3):
            await churn()
        assert process_resources() == before


async def test_an_exception_from_the_body_comes_out_as_itself(pair):
    error = BodyError()

    async def fail():
        async with pair(options=Options(receive_buffers=1)) as (a, b):
            await a.send(b"wake")
            await b.receive()
            raise error

    with pytest.raises(BodyError) as caught:
        await fail()
    assert caught.value is error


async def test_a_group_from_the_body_is_not_unwrapped():
    group = ExceptionGroup("the body's own", [BodyError()])
    with pytest.raises(ExceptionGroup) as caught:
        async with open_fabric("soft"):
            raise group
    assert caught.value is group


async def test_a_normal_exit_finishes_posted_work_before_either_end_disconnects(pair, target):
    size = 2**20 if target.slow else 2**25
    destination = bytearray(size)
    async with pair() as (a, b):
        source = await b.register(b"x" * size, Access.REMOTE_READ)
        sink = await a.register(destination)
        pending = await a.post(ReadWorkRequest(sink.scatter(), source.remote))
    assert (await pending.wait()).byte_length == size
    assert destination == b"x" * size


async def test_a_busy_region_lets_an_exception_through_and_goes_with_its_work(pair):
    buffer = bytearray(4)
    async with pair() as (a, b):
        with pytest.raises(BodyError):  # noqa: PT012
            async with await b.register(buffer) as region:
                pending = await b.post(ReceiveWorkRequest(region.scatter()))
                raise BodyError
        with pytest.raises(BufferError):
            buffer.clear()
        await a.send(b"last")
        await pending.wait()
        assert buffer == b"last"
        buffer.clear()


async def test_a_failed_helper_lets_go_of_its_buffer_without_garbage_collection(pair):
    buffer = bytearray(100_000)
    gc.disable()
    try:
        async with pair() as (a, _):
            with suppress(WorkError):
                await a.read_into(buffer, RemoteMemoryRegion(4096, len(buffer), 0x1234))
                pytest.fail("a READ with an invented key succeeded")
            buffer.clear()
    finally:
        gc.enable()


async def test_an_interrupt_between_posting_and_polling_ends_the_connection(pair, monkeypatch):
    class Interrupt(BaseException):
        """Stands for Ctrl-C, which can arrive at any line."""

    def interrupt():
        raise Interrupt

    async with pair() as (a, b):
        remote = (await b.register(bytearray(8), Access.REMOTE_WRITE)).remote
        source = await a.register(bytes(8))
        # There is no public way to choose the line.
        override(monkeypatch, a._qp, "queue", poll=interrupt)
        with pytest.raises(Interrupt):
            await a.execute(WriteWorkRequest(source.gather(), remote))
        with pytest.raises(anyio.BrokenResourceError, match="Interrupt interrupted"):
            await a.send(b"x")
