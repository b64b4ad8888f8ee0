"""However a call ends, its exception does not keep the caller's buffer from being closed."""

import mmap
import threading

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.lowlevel import checkpoint
from cancel_points import cancelling_by

from anyrdma import Access, Options, RemoteMemoryRegion, open_fabric

pytestmark = pytest.mark.anyio

READ_WRITE = Access.REMOTE_READ | Access.REMOTE_WRITE
#: Copied, registered at once, and registered in a thread.
SIZES = [4096, 128 << 10, 2 << 20]

# Each passes a temporary view, which only the call itself holds.
CALLS = {
    "send": lambda near, data, remote: near.send(memoryview(data)),
    "write": lambda near, data, remote: near.write(memoryview(data), remote),
    "read_into": lambda near, data, remote: near.read_into(memoryview(data), remote),
    "read_pages_into": lambda near, data, remote: near.read_pages_into(
        memoryview(data), remote, [0], len(data)
    ),
}


async def failure_of(call, kind):
    """Return the exception, and with it all the frames of its traceback."""
    with pytest.raises(kind) as caught:
        await call
    return caught.value


@pytest.mark.host
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["write", "read_into", "read_pages_into"])
async def test_after_cancellation_at_any_checkpoint(pair, name, size):
    held = []

    async def run(call):
        try:
            await call
        except anyio.get_cancelled_exc_class() as error:
            held.append(error)
            raise

    async with pair() as (a, b):
        far = await b.register(bytearray(size), READ_WRITE)
        for turns in range(8):
            with mmap.mmap(-1, size) as data:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(run, CALLS[name](a, data, far.remote))
                    for _ in range(turns):
                        await checkpoint()
                    tasks.cancel_scope.cancel()
    assert held


@pytest.mark.host
@pytest.mark.usefixtures("needs_waiting_sends")
@pytest.mark.parametrize("size", [*SIZES, 32 << 20])
async def test_after_a_timeout_that_aborts_the_connection(pair, size):
    async with pair(options=Options(close_timeout=0.01)) as (a, _):
        data = bytearray(size)
        with pytest.raises(TimeoutError) as caught, anyio.fail_after(0.05):
            await a.send(data)
        data.clear()
        assert caught.value.__traceback__


@pytest.mark.parametrize("size", SIZES[1:2])
@pytest.mark.parametrize("name", ["read_into", "read_pages_into"])
async def test_after_the_peer_refuses(pair, name, size):
    async with pair() as (a, b):
        shut = await b.register(bytearray(size))
        with mmap.mmap(-1, size) as data:
            held = [await failure_of(CALLS[name](a, data, shut.remote), anyio.BrokenResourceError)]
            for call in CALLS.values():
                held.append(await failure_of(call(a, data, shut.remote), anyio.BrokenResourceError))


@pytest.mark.host
@pytest.mark.usefixtures("needs_waiting_sends")
@pytest.mark.parametrize("size", [*SIZES, 32 << 20])
async def test_after_the_peer_leaves(pair, size):
    async def leave(near, far):
        while not near.statistics().sends_posted:
            await checkpoint()
        await far.aclose()

    async with pair() as (a, b), anyio.create_task_group() as tasks:
        tasks.start_soon(leave, a, b)
        with mmap.mmap(-1, size) as data:
            held = await failure_of(a.send(data), anyio.BrokenResourceError)
        assert held.__traceback__


@pytest.mark.host
@pytest.mark.parametrize("size", SIZES[:2])
async def test_after_a_mistake(pair, size):
    short, long = RemoteMemoryRegion(0, 1, 0), RemoteMemoryRegion(0, size, 0)
    async with pair() as (a, _):
        with mmap.mmap(-1, size) as data:
            calls = [
                a.write(memoryview(data), short),
                a.write(memoryview(data)[::2], long),
                a.write(data, long, immediate=-1),
                a.send(memoryview(data), immediate=-1),
                a.read_into(memoryview(data), short),
                a.read_into(memoryview(data).toreadonly(), long),
                a.read_pages_into(memoryview(data), long, [0], 1),
                a.read_pages_into(memoryview(data), short, [0], size),
                a.register(memoryview(data)[::2]),
                a.register(memoryview(data).toreadonly(), Access.REMOTE_WRITE),
            ]
            held = [await failure_of(call, ValueError) for call in calls]
            held.append(await failure_of(a.domain.register(memoryview(data), 1), TypeError))
            await a.aclose()
            held.append(await failure_of(a.register(memoryview(data)), anyio.ClosedResourceError))


@pytest.mark.parametrize("size", SIZES)
async def test_after_registration_fails(pair, strict, size):
    async with pair() as (a, _):
        strict.pin_limit = strict.pinned
        with mmap.mmap(-1, size) as data:
            held = [
                await failure_of(call(memoryview(data)), OSError) for call in (a.register, a.send)
            ]
        assert all(error.__traceback__ for error in held)


@cancelling_by("scope", "task")
@pytest.mark.parametrize("name", ["register", "send"])
async def test_after_cancellation_while_a_thread_pins(pair, strict, blocked, monkeypatch, name):
    pinned, resume = threading.Event(), threading.Event()

    def pin_slowly(*arguments):
        registration = pin(*arguments)
        pinned.set()
        resume.wait(10)
        return registration

    async with pair() as (a, _):
        # Nothing public can hold a registration half way.
        pin = type(a.domain._protection).register
        monkeypatch.setattr(type(a.domain._protection), "register", pin_slowly)
        with mmap.mmap(-1, SIZES[-1]) as data:
            async with blocked(getattr(a, name), data) as job:
                assert await anyio.to_thread.run_sync(pinned.wait, 10)
                await job.cancel()
                ended_early = job.ended.is_set()
                resume.set()
        assert job.cancelled
        assert not ended_early


@pytest.mark.host
async def test_after_private_data_is_refused(target):
    async with open_fabric(target.provider) as fabric, anyio.create_task_group() as tasks:
        acceptor = await fabric.create_acceptor(target.host, 0)
        port = acceptor.extra(SocketAttribute.local_port)
        outgoing = await fabric.prepare_connect(target.host, port)

        async def reject():
            incoming = await acceptor.next_incoming()
            with mmap.mmap(-1, 4096) as data:
                for answer in (incoming.accept, incoming.reject):
                    held.append(await failure_of(answer(memoryview(data)), ValueError))
            await incoming.reject()

        tasks.start_soon(reject)
        with mmap.mmap(-1, 4096) as data:
            held = [await failure_of(outgoing.connect(memoryview(data)), ValueError)]
            held.append(await failure_of(outgoing.connect(memoryview(data)[:8]), ConnectionError))
