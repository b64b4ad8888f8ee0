"""Every sleep on a channel is ``anyio.wait_readable``, and idle streams cost nothing."""

import os
import select
from pathlib import Path

import anyio
import pytest
from anyio.lowlevel import checkpoint
from core.pump_rig import until
from stream_helpers import assert_joined, listening, open_pair

from anyrdma._soft import channel

pytestmark = [pytest.mark.anyio, pytest.mark.host]


class Sleeps:
    """Stands in for ``anyio.wait_readable``, and can keep its callers asleep."""

    def __init__(self, monkeypatch):
        self.count = 0
        self.descriptors = []
        self._released = None
        self._wait = anyio.wait_readable
        monkeypatch.setattr(anyio, "wait_readable", self.wait)

    async def wait(self, descriptor):
        self.count += 1
        self.descriptors.append(descriptor)
        try:
            await self._wait(descriptor)
            if self._released is not None:
                await self._released.wait()
        finally:
            self.descriptors.remove(descriptor)

    def hold(self):
        self._released = anyio.Event()

    def release(self):
        self._released.set()
        self._released = None

    def any_is_readable(self):
        return bool(select.select(self.descriptors, [], [], 0)[0])


@pytest.mark.parametrize("readers", [0, 1, 2])
@pytest.mark.parametrize("spin", [0, None])
async def test_only_wait_readable_brings_news(target, monkeypatch, spin, readers):
    sleeps, heard = Sleeps(monkeypatch), []

    async def read(stream):
        heard.append(await stream.receive())

    async with open_pair(target, spin=spin) as (a, b), anyio.create_task_group() as tasks:
        for stream in (b, a)[:readers]:
            tasks.start_soon(read, stream)
        await anyio.wait_all_tasks_blocked()
        sleeps.hold()
        a.send_nowait(b"x")
        b.send_nowait(b"x")
        await until(sleeps.any_is_readable)
        for _ in range(20):
            await checkpoint()
        assert (heard, b.statistics().bytes_buffered) == ([], 0)
        sleeps.release()
        await until(lambda: len(heard) == readers and (heard or b.statistics().bytes_buffered))


@pytest.mark.parametrize("spin", [0, None])
async def test_an_idle_program_is_not_woken(target, monkeypatch, spin):
    sleeps = Sleeps(monkeypatch)
    async with open_pair(target, spin=spin) as (a, b), anyio.create_task_group() as tasks:
        await assert_joined(a, b)
        tasks.start_soon(a.receive)
        tasks.start_soon(b.receive)
        await anyio.wait_all_tasks_blocked()
        await until(lambda: not sleeps.any_is_readable())
        before = sleeps.count, a._qp.poller.polls
        await anyio.sleep(0.05)
        assert (sleeps.count, a._qp.poller.polls) == before
        tasks.cancel_scope.cancel()


def sockets_behind(descriptor):
    """Count what the kernel walks through when an epoll set is added to another."""
    lines = Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines()
    members = [int(line.split()[1]) for line in lines if line.startswith("tfd:")]
    is_socket = os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:")
    return is_socket + sum(map(sockets_behind, members))


async def test_idle_sockets_are_kept_out_of_a_busy_streams_waits(target, monkeypatch):
    if target.provider != "soft":
        pytest.skip("needs a provider with a socket for each link")
    sleeps = Sleeps(monkeypatch)
    monkeypatch.setattr(channel, "_IDLE", 0.0)
    async with listening(target) as (fabric, listener, port):
        pairs = [
            (await fabric.connect(target.host, port), await listener.accept()) for _ in range(150)
        ]
        busy, quiet = pairs[0]
        for _ in range(3):
            busy.send_nowait(b"x")
            await until(lambda: quiet.statistics().bytes_buffered)
            await quiet.receive()
        await anyio.wait_all_tasks_blocked()
        sizes = sorted(map(sockets_behind, sleeps.descriptors))
        assert sum(sizes) == 301
        assert sizes[-1] <= 128
        assert sockets_behind(busy._qp.reactor.provider.channel.fileno()) <= 32
        # Each comes back for its own news, and so does the listener.
        for pair in pairs:
            await assert_joined(*pair)
        await assert_joined(await fabric.connect(target.host, port), await listener.accept())
