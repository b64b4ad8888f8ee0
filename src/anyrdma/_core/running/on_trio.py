"""Waiting on trio, where only a task can wait for a descriptor.

Waking one task so that it can wake another would double the cost of a message. So a task that has
to sleep anyway becomes the *leader*: it sleeps on the descriptor, and serves it. When there is no
leader, a background task does.

trio allows a descriptor only one waiter. The background task therefore sleeps on a *gate*, an epoll
set that holds just that descriptor. One system call shuts or opens the gate, so a leader can take
over without waking the background task.
"""

from __future__ import annotations

import select
from collections.abc import Awaitable, Callable
from functools import partial
from select import EPOLLIN
from threading import get_ident

import trio
from anyio.abc import TaskGroup
from trio.lowlevel import checkpoint, notify_closing, wait_readable

from ..._util.forking import blank
from ..._util.interrupts import PROTECTED, defers_ctrl_c
from ..._util.signals import Signal
from .event_loop import EventLoop


def running_loop() -> EventLoop:
    for function in PROTECTED:
        trio.lowlevel.enable_ki_protection(function)
    # A fabric cannot outlive its trio.run, and a thread has one at a time, so the thread tells.
    return EventLoop(
        identify=get_ident,
        identity=get_ident(),
        time=trio.current_time,
        checkpoint=checkpoint,
        checkpoint_if_cancelled=trio.lowlevel.checkpoint_if_cancelled,
        let_others_run=trio.lowlevel.cancel_shielded_checkpoint,
        before_work=trio.lowlevel.checkpoint_if_cancelled,
        after_prompt_work=trio.lowlevel.cancel_shielded_checkpoint,
        watch=TrioWatcher,
    )


class TrioWatcher:
    def __init__(self, tasks: TaskGroup, descriptor: int, on_readable: Callable[[], None]) -> None:
        self._descriptor = descriptor
        self._on_readable = on_readable
        self._gate = select.epoll()
        self._gate.register(descriptor, EPOLLIN)
        #: How many tasks are leading or polling. The gate is open while there are none.
        self._attendants = 0
        #: Whether another task has begun to wait since the leader did.
        self._joined = False
        self._stopped = False
        # Another task may find what the leader waits for, and must then wake it. Despite its name,
        # notify_closing does only that: the waiter gets ClosedResourceError, and the descriptor
        # can be waited on again. A cancel scope around each wait would do the same at a cost.
        self._wake_leader = partial(notify_closing, descriptor)
        tasks.start_soon(self._serve_in_background, name="anyrdma pump")

    @defers_ctrl_c
    async def _serve_in_background(self) -> None:
        # Cancelled tasks still wait for their completions, so only stop() ends this.
        with trio.CancelScope(shield=True):
            while not self._stopped:
                try:
                    await wait_readable(self._gate)
                except trio.ClosedResourceError:
                    return
                if not self._stopped:
                    self._on_readable()

    def sleep(self, signal: Signal) -> Awaitable[object]:
        if self._attendants or self._stopped:
            self._joined = True
            return signal.wait(trio.Event)
        # As trio's own sockets do, look before waiting: a checkpoint costs half as much as a wait.
        seen = signal.count
        if self._gate.poll(0, 1):
            self._on_readable()
            if signal.count != seen:
                return checkpoint()  # noqa: ASYNC105
        return self._lead(signal, seen)

    @defers_ctrl_c
    async def _lead(self, signal: Signal, seen: int) -> None:
        self._joined = False
        self.pause()
        try:
            # Once other tasks wait too, each of their messages would wake this one for nothing.
            while not self._joined:
                signal.wake = self._wake_leader
                try:
                    await wait_readable(self._descriptor)
                except trio.ClosedResourceError:
                    return
                finally:
                    signal.wake = None
                if self._stopped:
                    break
                self._on_readable()
                if signal.count != seen:
                    return
        finally:
            self.resume()
        if signal.count == seen:
            await signal.wait(trio.Event)

    def pause(self) -> None:
        if not self._attendants and not self._stopped:
            self._gate.modify(self._descriptor, 0)
        self._attendants += 1

    def resume(self) -> None:
        self._attendants -= 1
        if not self._attendants and not self._stopped:
            self._gate.modify(self._descriptor, EPOLLIN)

    def stop(self) -> None:
        self._stopped = True
        notify_closing(self._gate)

    def after_fork(self) -> None:
        self._stopped = True
        if not self._gate.closed:
            # The event loop's epoll set is shared too, and must not lose the parent's entries.
            blank([self._gate.fileno(), self._descriptor])

    def close(self) -> None:
        self._gate.close()
