"""Knowing which future's callback a thread is in.

PyTorch keeps no record of it, runs a callback inside ``then`` if the future is complete, and hands
programs a future of its own in place of ours. So we wrap the two methods that attach a callback,
for all futures, and each callback then says when it starts and ends.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch

_Callback = Callable[[Any], object]
_Method = Callable[[Any, Any], object]


class Attachment(NamedTuple):
    """One callback. Attachments are numbered in the order in which they are made."""

    name: str
    number: int
    #: The callback that attached this one, or None if the program did.
    parent: int | None
    #: The first of its ancestors, which the program attached. It may be this one.
    root: int


class _Running(threading.local):
    #: The callbacks that this thread is in, with their futures. The innermost is last.
    stack: tuple[tuple[Attachment, torch.Future[object]], ...] = ()


_running = _Running()
_numbers = itertools.count()
#: PyTorch keeps a callback until it has run, even if its future is dropped, and so do we.
_unfinished: dict[int, Attachment] = {}


def _forget_parents_callbacks() -> None:
    _unfinished.clear()
    _running.stack = ()


os.register_at_fork(after_in_child=_forget_parents_callbacks)


def _follow(callback: _Callback) -> _Callback:
    # A partial has no name of its own, and neither has an instance with ``__call__``.
    named = getattr(callback, "func", callback)
    name, number = getattr(named, "__qualname__", type(named).__qualname__), next(_numbers)
    if running := running_callback():
        attachment = Attachment(name, number, running[0].number, running[0].root)
    else:
        attachment = Attachment(name, number, None, number)

    def run(future: torch.Future[object]) -> object:
        outer = _running.stack
        try:
            _running.stack = (*outer, (attachment, future))
            return callback(future)
        finally:
            _running.stack = outer
            _unfinished.pop(number, None)

    _unfinished[number] = attachment
    return run


@cache
def follow_callbacks() -> None:
    """Wrap the methods, once. Those of ``torch.futures.Future`` call these."""

    def following(method: _Method) -> _Method:
        @wraps(method)
        def attach(future: Any, callback: Any) -> object:
            # PyTorch itself refuses what cannot be called.
            return method(future, _follow(callback) if callable(callback) else callback)

        return attach

    for name in "then", "add_done_callback":
        setattr(torch.Future, name, following(getattr(torch.Future, name)))


def running_callback() -> tuple[Attachment, torch.Future[object]] | None:
    """Return the innermost callback that this thread is in, and its future."""
    return stack[-1] if (stack := _running.stack) else None


def count_overtaken(own: Attachment) -> int:
    """Count the namesakes that would have finished by now, had every callback run at once."""
    callers = {attachment for attachment, _ in _running.stack}
    earlier = itertools.takewhile(lambda each: each is not own, list(_unfinished.values()))
    return sum(
        each.name == own.name and (each.root < own.root or each.parent == own.parent)
        for each in earlier
        if each not in callers
    )
