"""A pump on a fake channel, with fake queue pairs and a clock that only checkpoints move."""

import os
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import anyio
from anyio.lowlevel import checkpoint

from anyrdma._core.running.pump import Pump
from anyrdma._util.event_loop import running_loop
from anyrdma._util.signals import Signal
from anyrdma._util.timers import Timers

#: The length of a spin. A checkpoint takes one unit, unless a test says otherwise.
SPIN = 10


async def until(condition):
    with anyio.fail_after(10):
        while not condition():
            await checkpoint()


class FakeChannel:
    needs_arming = True

    def __init__(self):
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK)
        self.news = []
        #: The task that made each fetch that brought something.
        self.fetched_by = []

    def fileno(self):
        return self.descriptor

    def put(self, item):
        self.news.append(item)
        os.eventfd_write(self.descriptor, 1)

    def fetch(self):
        news, self.news = self.news, []
        if news:
            os.eventfd_read(self.descriptor)
            self.fetched_by.append(anyio.get_current_task().name)
        return news


class FakeSource:
    """As on a device, each arming brings one event, and only for a later completion."""

    def __init__(self, channel):
        self.queue = object()
        self.expected = []
        self.signal = Signal()
        self.armed = True
        self.arms = self.polls = self.landed = self.reaped = 0
        #: Each is called once, at the next arming or poll.
        self.before_arm = self.before_poll = self.after_poll = None
        self._channel = channel

    def post(self, count=1):
        self.expected += [None] * count

    def complete(self):
        self.landed += 1
        if self.armed:
            self.armed = False
            self._channel.put(self.queue)

    def arm(self):
        if hook := self.before_arm:
            self.before_arm = None
            hook()
        self.arms += 1
        self.armed = True

    def reap(self):
        if hook := self.before_poll:
            self.before_poll = None
            hook()
        self.polls += 1
        count, self.landed = self.landed, 0
        for _ in range(count):
            self.expected.pop()
            self.reaped += 1
            self.signal.notify()
        if hook := self.after_poll:
            self.after_poll = None
            hook()
        return count > 0


class Waiter:
    """A task that waits once."""

    def __init__(self):
        self.scope = anyio.CancelScope()
        self.ended = False

    async def run(self, pump, source):
        with self.scope:
            await pump.wait(source.signal, source)
        self.ended = True

    async def join(self):
        await until(lambda: self.ended)


class Rig:
    def __init__(self, tasks, spin):
        self.channel = FakeChannel()
        self.link_events = []
        self.now = 0
        #: How many checkpoints the pump has made, and how often it has put a task to sleep.
        self.checkpoints = self.sleeps = 0
        #: How long the checkpoint with each number takes, and what happens at the end of it.
        self.duration = lambda number: 1
        self.at_checkpoint = {}
        self._tasks = tasks
        self._waiters = []
        self._loop = running_loop()
        loop = replace(self._loop, checkpoint=self._checkpoint, new_event=self._new_event)
        self.timers = Timers(loop.time)
        tasks.start_soon(self.timers.run)
        self.pump = Pump(
            loop, tasks, self.timers, self.channel, spin, self.link_events.append, lambda: self.now
        )
        self.channel.park = self._park

    async def _checkpoint(self):
        await self._loop.checkpoint()
        self.checkpoints += 1
        self.now += self.duration(self.checkpoints)
        if action := self.at_checkpoint.pop(self.checkpoints, None):
            action()

    def _park(self):
        self.sleeps += anyio.get_current_task().name != "anyrdma pump"
        return ()

    def _new_event(self):
        event = self._loop.new_event()

        def wait():
            self.sleeps += 1
            return event.wait()

        return SimpleNamespace(set=event.set, wait=wait)

    def source(self, outstanding=0):
        source = FakeSource(self.channel)
        source.post(outstanding)
        self.pump.poller.add(source)
        return source

    async def dormant_source(self):
        source = self.source(1)
        source.complete()
        await until(lambda: source.reaped)
        source.polls = source.reaped = 0
        return source

    def start(self, source, name="waiter"):
        self._waiters.append(waiter := Waiter())
        self._tasks.start_soon(waiter.run, self.pump, source, name=name)
        return waiter

    async def asleep(self, source, name="waiter"):
        """Start a waiter, and return it once any spin is over."""
        sleeps = self.sleeps
        waiter = self.start(source, name)
        await until(lambda: self.sleeps > sleeps)
        return waiter

    def stop(self):
        for waiter in self._waiters:
            waiter.scope.cancel()
        self.pump.stop()
        self.timers.stop()


@asynccontextmanager
async def open_rig(spin):
    async with anyio.create_task_group() as tasks:
        rig = Rig(tasks, spin)
        try:
            with anyio.fail_after(20):
                yield rig
        finally:
            rig.stop()
    rig.pump.sleepers.close()
    os.close(rig.channel.descriptor)
