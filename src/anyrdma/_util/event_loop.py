"""The running event loop's cheapest checkpoints and events.

anyio looks up the running library at every call, which costs a fifth as much as a checkpoint. So a
fabric or an agent picks the calls that every message makes, once. All else goes through anyio,
and that includes every wait for a descriptor.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from .interrupts import PROTECTED
from .signals import Event


@dataclass(slots=True, kw_only=True)
class EventLoop:
    #: Returns ``identity`` if the caller is in this event loop, and something else if not.
    identify: Callable[[], object]
    identity: object
    time: Callable[[], float]
    new_event: Callable[[], Event]
    checkpoint: Callable[[], Awaitable[None]]
    checkpoint_if_cancelled: Callable[[], Awaitable[None]]
    #: The second half of a checkpoint. It may or may not raise if the task has been cancelled.
    let_others_run: Callable[[], Awaitable[None]]
    #: A checkpoint for an operation that may or may not have to wait: what to await before it, and
    #: what, if anything, after it if it did not wait. Each library has its own cheapest way.
    before_work: Callable[[], Awaitable[None]]
    after_prompt_work: Callable[[], Awaitable[None]] | None
    #: Returns a context in which to start a task of the fabric's from one of the program's.
    starting_task: Callable[[], AbstractContextManager[None]] = nullcontext

    #: The thread of a loop that can be run again, so that it may make calls between two runs.
    thread: int | None = None

    def is_between_runs(self) -> bool:
        return get_ident() == self.thread and current_token() is None

    def let_go(self) -> None:
        """Match no caller from now on, and suit any event loop: its owner has ended, or forked."""
        self.identity, self.thread = object(), None
        self.checkpoint = self.let_others_run = self.before_work = checkpoint
        self.after_prompt_work = None
        self.checkpoint_if_cancelled = checkpoint_if_cancelled
        self.new_event = anyio.Event


class Owner:
    """The event loop that an agent was made on. A call from another would hang, or corrupt it."""

    __slots__ = ("_token", "loop")

    def __init__(self) -> None:
        self._token = current_token()
        self.loop = running_loop()

    def check_caller(self) -> None:
        if self.loop.identify() != self.loop.identity and current_token() != self._token:
            raise RuntimeError(
                "this agent, with all that it made, belongs to another thread or event loop; open "
                "an agent in each, or use open_blocking_agent, which any thread may call"
            )


def running_loop() -> EventLoop:
    on_trio = anyio.get_cancelled_exc_class().__module__.startswith("trio")
    return _trio_loop() if on_trio else _asyncio_loop()


def current_token() -> object:
    """Return what stands for the running event loop, or None if there is none."""
    try:
        return anyio.lowlevel.current_token()
    except anyio.NoEventLoopError:
        return None


def _trio_loop() -> EventLoop:
    import trio  # It is not installed unless the program uses it.

    for function in PROTECTED:
        trio.lowlevel.enable_ki_protection(function)
    # A fabric cannot outlive its trio.run, and a thread has one at a time, so the thread tells.
    return EventLoop(
        identify=get_ident,
        identity=get_ident(),
        time=trio.current_time,
        new_event=trio.Event,
        checkpoint=trio.lowlevel.checkpoint,
        checkpoint_if_cancelled=trio.lowlevel.checkpoint_if_cancelled,
        let_others_run=trio.lowlevel.cancel_shielded_checkpoint,
        before_work=trio.lowlevel.checkpoint_if_cancelled,
        after_prompt_work=trio.lowlevel.cancel_shielded_checkpoint,
    )


def _asyncio_loop() -> EventLoop:
    sleep = partial(asyncio.sleep, 0)
    loop = asyncio.get_running_loop()
    return EventLoop(
        identify=asyncio._get_running_loop,
        thread=get_ident(),
        identity=loop,
        time=loop.time,
        new_event=asyncio.Event,
        checkpoint=sleep,
        checkpoint_if_cancelled=anyio.lowlevel.current_token().backend_class.checkpoint_if_cancelled,
        let_others_run=sleep,
        before_work=sleep,
        after_prompt_work=None,
        starting_task=partial(_using_factory, loop, loop.get_task_factory()),
    )


@contextmanager
def _using_factory(loop: asyncio.AbstractEventLoop, factory: Any) -> Iterator[None]:
    """Use the task factory that the fabric opened with. ``anyrdma.asyncio`` hides tasks with it."""
    current = loop.get_task_factory()
    loop.set_task_factory(factory)
    try:
        yield
    finally:
        loop.set_task_factory(current)
