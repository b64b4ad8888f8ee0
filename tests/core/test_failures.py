"""Failed completions, and connections that end under their work."""

import anyio
import pytest

from anyrdma import (
    Access,
    Options,
    ReadWorkRequest,
    ReceiveWorkRequest,
    RemoteMemoryRegion,
    SendWorkRequest,
    WorkError,
    WorkStatus,
    WriteWorkRequest,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def needs_confirmed_writes(target):
    if target.is_iwarp:
        pytest.skip("kernel iWARP completes a WRITE before the peer has checked it")


@pytest.mark.parametrize("fault", ["no right", "out of range", "revoked"])
async def test_a_refused_read_explains_itself_and_ends_the_connection(pair, target, fault):
    async with pair() as (a, b):
        near = await a.register(bytearray(8))
        access = Access.REMOTE_WRITE if fault == "no right" else Access.REMOTE_READ
        far = await b.register(bytearray(b"withheld"), access)
        remote = far.remote
        if fault == "out of range":
            remote = RemoteMemoryRegion(remote.address + 1, remote.length, remote.rkey)
        elif fault == "revoked":
            await far.aclose()
        request = ReadWorkRequest(near.scatter(), remote)

        with pytest.raises(WorkError) as caught:
            await a.execute(request)
        error = caught.value
        assert error.request is request
        assert error.status.name in str(error)
        # siw only flushes the READ when the peer terminates the connection.
        if not target.is_iwarp:
            assert error.status is WorkStatus.REM_ACCESS_ERR
            assert error.status.explanation in str(error)
        with pytest.raises(anyio.BrokenResourceError):
            await a.send(b"later")
        await b.wait_closed()


@pytest.mark.usefixtures("needs_confirmed_writes")
async def test_a_failure_in_a_chain_names_its_request_and_flushes_the_rest(pair):
    async with pair() as (a, b):
        source = await a.register(b"123")
        far = await b.register(bytearray(b"..."), Access.REMOTE_WRITE)
        locked = await b.register(bytearray(b"."), Access.REMOTE_READ)
        bystander = await a.post(ReceiveWorkRequest(()))
        chain = [
            WriteWorkRequest(source.gather(0, 1), far.remote),
            WriteWorkRequest(source.gather(1, 1), locked.remote),
            WriteWorkRequest(source.gather(2, 1), far.remote.sub_region(2)),
        ]
        with pytest.raises(WorkError) as caught:
            await a.execute(chain)
        assert caught.value.status is WorkStatus.REM_ACCESS_ERR
        assert caught.value.request is chain[1]
        with pytest.raises(WorkError) as caught:
            await bystander.wait()
        assert caught.value.status is WorkStatus.WR_FLUSH_ERR
        await source.aclose()


async def test_a_send_longer_than_its_receive_fails_without_overrunning(pair, target):
    memory = bytearray(b"." * 8)
    async with pair() as (a, b):
        source, inbox = await a.register(b"too long"), await b.register(memory)
        receive = ReceiveWorkRequest(inbox.scatter(0, 4))
        pending = await b.post(receive)
        await a.post(SendWorkRequest(source.gather()))
        with pytest.raises(WorkError) as caught:
            await pending.wait()
        assert caught.value.request is receive
        if target.provider == "soft":
            assert caught.value.status is WorkStatus.LOC_LEN_ERR
        await a.wait_closed()
    assert memory[4:] == b"...."


async def test_a_disconnection_flushes_posted_receives(pair):
    async with pair() as (a, b):
        pending = [await b.post(ReceiveWorkRequest(())) for _ in range(3)]
        await a.aclose()
        for each in pending:
            with pytest.raises(WorkError) as caught:
                await each.wait()
            assert caught.value.status is WorkStatus.WR_FLUSH_ERR
        with pytest.raises(anyio.BrokenResourceError):
            await b.send(b"anyone?")


@pytest.mark.parametrize("closer", ["local", "peer"])
async def test_closing_wakes_a_blocked_receive(pair, closer):
    async with pair(options=Options(receive_buffers=1)) as (a, b):

        async def receive():
            with pytest.raises(
                anyio.EndOfStream if closer == "peer" else anyio.ClosedResourceError
            ):
                await b.receive()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(receive)
            tasks.start_soon(b.wait_closed)
            await anyio.wait_all_tasks_blocked()
            await (a if closer == "peer" else b).aclose()


@pytest.mark.usefixtures("needs_waiting_sends")
async def test_a_disconnection_wakes_tasks_that_wait_for_room(pair):
    async with pair(options=Options(send_depth=1, close_timeout=0)) as (a, b):

        async def send():
            with pytest.raises(anyio.BrokenResourceError):
                await a.execute(SendWorkRequest(()))

        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(send)
            await anyio.wait_all_tasks_blocked()
            await b.aclose()
