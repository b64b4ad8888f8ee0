"""A stream and the program's own work share a send queue, which is armed only on demand."""

from contextlib import asynccontextmanager
from random import Random

import anyio
import pytest
from core.pump_rig import until
from stream_helpers import KIB, assert_joined, open_pair, receive_exactly

from anyrdma import (
    Access,
    Options,
    RdmaAttribute,
    ReadWorkRequest,
    WorkError,
    WorkStatus,
    WriteWorkRequest,
)

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("timing", ["at once", "before arm", "late"]),
    pytest.mark.parametrize("spin", [0, None], ids=["sleeping", "spinning"]),
]
DATA = Random(0).randbytes(256 * KIB)
DEPTH = 4


class Ends:
    """Two ends of a stream, with memory for one-sided work from ``a`` to ``b``."""

    async def set_up(self, a, b):
        self.a, self.b = a, b
        self.connection, peer = (end.extra(RdmaAttribute.connection) for end in (a, b))
        self.source = await self.connection.register(DATA[:256])
        self.sink = await self.connection.register(bytearray(256))
        self.far = await peer.register(bytearray(256), Access.REMOTE_READ | Access.REMOTE_WRITE)
        self.forbidden = await peer.register(bytearray(8), Access.REMOTE_READ)

    def write(self, at):
        return WriteWorkRequest(self.source.gather(at, 1), self.far.remote.sub_region(at))

    async def write_and_read_back(self):
        for at in range(0, 256, 16):
            await self.connection.execute(self.write(at))
            await self.connection.execute([self.write(at + n) for n in range(1, 16)])
            remote = self.far.remote.sub_region(at)
            await self.connection.execute(ReadWorkRequest(self.sink.scatter(at, 16), remote))
        assert self.sink.buffer == DATA[:256]


@pytest.fixture
def ends(target, strict, timing, spin):
    @asynccontextmanager
    async def ends():
        strict.timing = timing
        with anyio.fail_after(10):
            async with open_pair(target, Options(send_depth=DEPTH, keepalive=None), spin) as pair:
                opened = Ends()
                await opened.set_up(*pair)
                yield opened

    return ends


async def test_work_completes_while_the_stream_is_idle(ends):
    async with ends() as e:
        await e.write_and_read_back()
        await assert_joined(e.a, e.b)


@pytest.mark.parametrize("size", [200, 32 * KIB])
async def test_work_completes_while_the_stream_is_busy(ends, size):
    data = DATA[: 200 * size]

    async def send(stream):
        for start in range(0, len(data), size):
            await stream.send(data[start : start + size])

    async def check(stream):
        assert await receive_exactly(stream, len(data)) == data

    async with ends() as e, anyio.create_task_group() as tasks:
        for stream in e.a, e.b:
            tasks.start_soon(send, stream)
            tasks.start_soon(check, stream)
        await e.write_and_read_back()


async def test_posted_work_completes_though_nobody_waits(ends, strict):
    async with ends() as e:
        for at in range(3):
            with strict.cable.held():
                pending = await e.connection.post(e.write(at))
                assert not pending.done
            await until(lambda pending=pending: pending.done)
        assert e.far.buffer[:3] == DATA[:3]


async def test_work_cannot_take_the_room_of_the_stream(ends, strict):
    async with ends() as e, anyio.create_task_group() as tasks:
        await assert_joined(e.a, e.b)
        with strict.cable.held(deliver=True):
            for at in range(100):
                tasks.start_soon(e.connection.execute, e.write(at))
            await until(lambda: e.connection.statistics().waiting_for_room == 100 - DEPTH)
            assert e.connection.statistics().sends_posted == len(strict.writes) == DEPTH
            await assert_joined(e.a, e.b)
    assert len(strict.writes) == 100


async def test_the_stream_cannot_take_the_room_of_work(ends, strict):
    async with ends() as e:
        with strict.cable.held(deliver=True):
            # Bytes arrive until the stream's part of the queue is full, and then they are queued.
            sent = 0
            while not e.a._protocol.unsent:
                await e.a.send(DATA[sent : sent + 1])
                sent += 1
                if not e.a._protocol.unsent:
                    assert await e.b.receive() == DATA[sent - 1 : sent]
            assert not e.a._driver.sender._sends.free
            pending = [await e.connection.post(e.write(at)) for at in range(DEPTH)]
            assert e.far.buffer[:DEPTH] == DATA[:DEPTH]
        assert await e.b.receive() == DATA[sent - 1 : sent]
        for work in pending:
            await work.wait()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("delayed", [False, True], ids=["prompt", "delayed"])
async def test_a_failed_request_reports_its_real_status(ends, strict, count, delayed):
    async def release():
        await anyio.wait_all_tasks_blocked()
        assert strict.cable.in_flight >= count
        strict.cable.release()

    async with ends() as e:
        await assert_joined(e.a, e.b)
        bad = WriteWorkRequest(e.source.gather(0, 8), e.forbidden.remote)
        async with anyio.create_task_group() as tasks:
            if delayed:
                strict.cable.hold()
                tasks.start_soon(release)
            with pytest.raises(WorkError) as failure:
                await e.connection.execute(bad if count == 1 else [e.write(0), bad, e.write(1)])
        assert failure.value.status is WorkStatus.REM_ACCESS_ERR
        assert failure.value.request is bad
        with pytest.raises(anyio.BrokenResourceError, match="REM_ACCESS_ERR"):
            await e.a.receive()
