"""``execute``, ``post`` and ``batch``: many requests, full queues and many tasks."""

from random import Random

import anyio
import pytest

from anyrdma import (
    Access,
    Options,
    ReadWorkRequest,
    ReceiveWorkRequest,
    SendWorkRequest,
    WorkCompletion,
    WriteWorkRequest,
)

pytestmark = pytest.mark.anyio

READ_WRITE = Access.REMOTE_READ | Access.REMOTE_WRITE


def writes(source, remote, size):
    for offset in range(0, source.length, size):
        yield WriteWorkRequest(source.gather(offset, size), remote.sub_region(offset))


def reads(sink, remote, size):
    for offset in range(0, sink.length, size):
        yield ReadWorkRequest(sink.scatter(offset, size), remote.sub_region(offset))


async def test_empty_work_completes(pair):
    async with pair() as (a, _):
        for work in ([], iter(()), a.batch([])):
            assert await a.execute(work) == WorkCompletion(0)
        assert await (await a.post([])).wait() == WorkCompletion(0)


@pytest.mark.parametrize("depth", [1, 7])
async def test_more_requests_than_the_queue_holds_give_one_completion(pair, depth):
    data = Random(depth).randbytes(800)
    async with pair(options=Options(send_depth=depth, max_reads=2)) as (a, b):
        source, copy = await a.register(data), await a.register(bytearray(800))
        far = await b.register(bytearray(800), READ_WRITE)
        assert await a.execute(writes(source, far.remote, 16)) == WorkCompletion(800)
        pending = await a.post(reads(copy, far.remote, 16))
        assert await pending.wait() == WorkCompletion(800)
        assert copy.buffer == data


async def test_requests_of_different_kinds_run_in_order(pair):
    async with pair() as (a, b):
        source, copy = await a.register(b"oldnew"), await a.register(bytearray(3))
        far = await b.register(bytearray(3), READ_WRITE)
        notice = await b.post(ReceiveWorkRequest(()))
        completion = await a.execute(
            [
                WriteWorkRequest(source.gather(0, 3), far.remote),
                WriteWorkRequest(source.gather(3), far.remote),
                SendWorkRequest(()),
                ReadWorkRequest(copy.scatter(), far.remote),
            ]
        )
        await notice.wait()
        assert completion.byte_length == 9
        assert copy.buffer == far.buffer == b"new"


async def test_several_receives_report_the_bytes_that_arrived(pair):
    async with pair() as (a, b):
        inbox = await b.register(bytearray(b"." * 12))
        pending = await b.post(ReceiveWorkRequest(inbox.scatter(at, 4)) for at in (0, 4, 8))
        await a.send(b"a")
        await a.send(b"bb")
        assert not pending.done
        await a.send(b"cccc")
        assert (await pending.wait()).byte_length == 7
        assert pending.done
        assert inbox.buffer == b"a...bb..cccc"


@pytest.mark.usefixtures("needs_waiting_sends")
async def test_receives_wait_for_room_in_their_queue(pair):
    async with pair(options=Options(receive_depth=2)) as (a, b):
        inbox = await b.register(bytearray(5))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(b.execute, [ReceiveWorkRequest(inbox.scatter(i, 1)) for i in range(5)])
            await anyio.wait_all_tasks_blocked()
            for letter in b"abcde":
                await a.send(bytes([letter]))
        assert inbox.buffer == b"abcde"


async def test_a_request_may_be_in_flight_twice_and_awaited_in_any_order(pair):
    async with pair() as (a, b):
        inbox = await b.register(bytearray(8))
        receive = ReceiveWorkRequest(inbox.scatter())
        first, second = await b.post(receive), await b.post(receive)
        await a.send(b"1")
        await a.send(b"22")
        assert (await second.wait()).byte_length == 2
        assert first.done
        assert await first.wait() == await first.wait() == WorkCompletion(1)


async def test_work_that_nobody_awaits_still_frees_its_slots(pair):
    async with pair(options=Options(send_depth=2)) as (a, b):
        source = await a.register(bytes(range(20)))
        far = await b.register(bytearray(20), READ_WRITE)
        for request in writes(source, far.remote, 1):
            await a.post(request)
        await a.read_into(bytearray(1), far.remote)
        assert far.buffer == source.buffer


@pytest.mark.parametrize("spin", [0, None])
async def test_tasks_share_a_small_queue(pair, spin):
    async with pair(options=Options(send_depth=4), spin=spin) as (a, b):

        async def round_trip(count):
            data = Random(count).randbytes(count * 8)
            source, copy = await a.register(data), await a.register(bytearray(len(data)))
            far = await b.register(bytearray(len(data)), READ_WRITE)
            for work in (writes(source, far.remote, 8), reads(copy, far.remote, 8)):
                assert (await a.execute(work)).byte_length == len(data)
            assert copy.buffer == data

        async with anyio.create_task_group() as tasks:
            for count in (1, 2, 3, 5, 17, 30):
                tasks.start_soon(round_trip, count)


@pytest.mark.parametrize("depth", [3, 64])
async def test_a_batch_sends_what_the_buffer_holds_at_each_run(pair, depth):
    async with pair(options=Options(send_depth=depth)) as (a, b):
        source, copy = await a.register(bytearray(80)), await a.register(bytearray(80))
        far = await b.register(bytearray(80), READ_WRITE)
        batch = a.batch([*writes(source, far.remote, 8), *reads(copy, far.remote, 40)])
        for run in range(3):
            source.buffer[:] = data = Random(run).randbytes(80)
            assert await a.execute(batch) == WorkCompletion(160)
            assert copy.buffer == data


async def test_a_batch_runs_once_at_a_time(pair):
    async with pair() as (a, b):
        inbox = await b.register(bytearray(1))
        batch = b.batch([ReceiveWorkRequest(inbox.scatter())])
        for letter in (b"x", b"y"):
            pending = await b.post(batch)
            with pytest.raises(anyio.BusyResourceError):
                await b.post(batch)
            await a.send(letter)
            await pending.wait()
            assert inbox.buffer == letter
