"""Sleeping on a provider's channel. Every such sleep is an ``anyio.wait_readable`` in here.

A descriptor can have only one waiter, and taking it from the background task would mean waking
that. So the background task sleeps on a *gate*, an epoll set that holds just the channel, which one
system call shuts or opens. The leader has a set of its own, with the channel and a *bell*, which
another task rings if it is the one to find what the leader waits for.
"""

from __future__ import annotations

import os
import select
from contextlib import ExitStack
from functools import partial
from select import EPOLLIN

import anyio
from anyio.abc import TaskGroup

from ..._model.provider import Channel, IdleLinks
from ..._util.event_loop import EventLoop
from ..._util.forking import blank
from ..._util.interrupts import defers_ctrl_c
from ..._util.signals import Signal
from .polling import Poller


class Sleepers:
    """A channel's background tasks, and its leader's way to sleep. ``pump.py`` says who does."""

    def __init__(self, loop: EventLoop, tasks: TaskGroup, channel: Channel, poller: Poller) -> None:
        self._loop = loop
        self._tasks = tasks
        self._channel = channel
        self._poller = poller
        self._descriptor = channel.fileno()
        with ExitStack() as stack:
            self._gate = stack.enter_context(select.epoll())
            self._leaders_set = stack.enter_context(select.epoll())
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, self._bell)
            self._gate.register(self._descriptor, EPOLLIN)
            self._leaders_set.register(self._descriptor, EPOLLIN)
            self._leaders_set.register(self._bell, EPOLLIN)
            self.close = stack.pop_all().close
        self._ring = partial(os.eventfd_write, self._bell, 1)
        self.shut_gate = partial(self._gate.modify, self._descriptor, 0)
        self.open_gate = partial(self._gate.modify, self._descriptor, EPOLLIN)
        self._leading = False
        self._idle_links: list[IdleLinks] = []
        self._background: set[anyio.CancelScope] = set()
        self._stopped = False
        self._start_background(self._gate.fileno(), None)

    async def lead(self, signal: Signal) -> None:
        """Sleep until ``signal`` is notified, or else the channel has news, and serve that."""
        seen = signal.count
        self._park()
        signal.wake, self._leading = self._ring, True
        try:
            await anyio.wait_readable(self._leaders_set.fileno())
        except anyio.ClosedResourceError:
            return
        finally:
            signal.wake, self._leading = None, False
            if signal.count != seen and not self._stopped:
                os.eventfd_read(self._bell)
        if signal.count == seen:
            self._poller.serve()

    def _park(self) -> None:
        for links in self._channel.park():
            self._idle_links.append(links)
            self._start_background(links.fileno(), links)

    def _start_background(self, descriptor: int, links: IdleLinks | None) -> None:
        with self._loop.starting_task():
            self._tasks.start_soon(self._serve, descriptor, links, name="anyrdma pump")

    @defers_ctrl_c
    async def _serve(self, descriptor: int, links: IdleLinks | None) -> None:
        # Cancelled tasks still wait for their completions, so only stop() ends this.
        with anyio.CancelScope(shield=True) as scope:
            self._background.add(scope)
            try:
                while not self._stopped:
                    await anyio.wait_readable(descriptor)
                    if not self._stopped:
                        if links is not None:
                            links.recall()
                        self._poller.serve()
                        self._park()
            except anyio.get_cancelled_exc_class():
                # asyncio's Task.cancel() goes through the shield, as when asyncio.run ends.
                if not self._stopped:
                    self._start_background(descriptor, links)
                raise
            finally:
                self._background.remove(scope)

    def catch_up(self, fetches: int) -> None:
        """Serve the channel until it has no more news, up to ``fetches`` times."""
        for links in self._idle_links:
            links.recall()
        readable = select.poll()
        readable.register(self._descriptor, select.POLLIN)
        while fetches and readable.poll(0):
            self._poller.serve()
            fetches -= 1
        self._poller.reap_listed()

    def stop(self) -> None:
        self._stopped = True
        for scope in self._background:
            scope.cancel()
        if self._leading:
            anyio.notify_closing(self._leaders_set.fileno())

    def after_fork(self) -> None:
        self._stopped = True
        if not self._gate.closed:
            # The event loop's epoll set is shared too, and must not lose the parent's entries.
            blank([self._gate.fileno(), self._leaders_set.fileno(), self._bell, self._descriptor])
