"""What the path of a message needs from the event loop.

anyio looks up the running library at every call, and on asyncio its ``wait_readable`` registers
the descriptor anew each time, which costs more than all the rest of a short message. So a fabric
picks these few calls once, from ``on_asyncio.py`` or ``on_trio.py``. All else goes through anyio.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from ..._util.signals import Signal


class Watcher(Protocol):
    """Calls a function whenever a descriptor is readable."""

    def sleep(self, signal: Signal) -> Awaitable[object]:
        """Wait for the next ``signal.notify()``. The function may run in the waiting task."""

    def pause(self) -> None:
        """Hear that the caller polls the descriptor, so that no task need be woken for it."""

    def resume(self) -> None:
        """Undo ``pause``."""

    def stop(self) -> None:
        """Make no more calls."""

    def after_fork(self) -> None:
        """Stop, in a forked child, without touching what the parent shares."""

    def close(self) -> None:
        """Release what is held, once the task group has ended."""


@dataclass(slots=True, kw_only=True)
class EventLoop:
    #: Returns ``identity`` if the caller is in this event loop, and something else if not.
    identify: Callable[[], object]
    identity: object
    time: Callable[[], float]
    checkpoint: Callable[[], Awaitable[None]]
    checkpoint_if_cancelled: Callable[[], Awaitable[None]]
    #: The second half of a checkpoint. It may or may not raise if the task has been cancelled.
    let_others_run: Callable[[], Awaitable[None]]
    #: A checkpoint for an operation that may or may not have to wait: what to await before it, and
    #: what, if anything, after it if it did not wait. Each library has its own cheapest way.
    before_work: Callable[[], Awaitable[None]]
    after_prompt_work: Callable[[], Awaitable[None]] | None
    #: Takes the task group, the descriptor and the function.
    watch: Callable[[TaskGroup, int, Callable[[], None]], Watcher]
    #: Returns a context in which to start a task of the fabric's from one of the program's.
    starting_task: Callable[[], AbstractContextManager[None]] = nullcontext

    def let_go(self) -> None:
        """Match no caller from now on, and suit any event loop: the fabric has ended, or forked."""
        self.identity = object()
        self.checkpoint = self.let_others_run = self.before_work = checkpoint
        self.after_prompt_work = None
        self.checkpoint_if_cancelled = checkpoint_if_cancelled
