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
from functools import cache, partial, wraps
from inspect import isroutine
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

_Callback = Callable[[Any], object]
_Method = Callable[[Any, Any], object]

#: PyTorch's own ``then``, for a link that programs do not see.
unfollowed_then: Callable[[Any, _Callback], Any] = torch.Future.then


class Attachment(NamedTuple):
    """One callback. Attachments are numbered in the order in which they are made."""

    #: Says which function it is, in words that all ranks share.
    name: str
    number: int
    #: False if its future is the program's own or came from ``then``, and so may pass a value on.
    is_first_link: bool
    #: The callback that attached this one, or None if the program did.
    parent: int | None
    #: The first of its ancestors, which the program attached. It may be this one.
    root: int
    #: Its own name and its ancestors'.
    names: frozenset[str]


class _Running(threading.local):
    #: The callbacks that this thread is in, with their futures. The innermost is last.
    stack: tuple[tuple[Attachment, torch.Future[object]], ...] = ()


_running = _Running()
_numbers = itertools.count()
#: PyTorch keeps a callback until it has run, even if its future is dropped, and so do we.
_unfinished: dict[int, Attachment] = {}
_later_links: WeakSet[object] = WeakSet()


def _forget_parents_callbacks() -> None:
    _unfinished.clear()
    _running.stack = ()


os.register_at_fork(after_in_child=_forget_parents_callbacks)


@cache
def follow_callbacks() -> None:
    """Wrap the methods, once. Those of ``torch.futures.Future`` call these."""

    def following(method: _Method) -> _Method:
        @wraps(method)
        def attach(future: Any, callback: Any) -> object:
            # PyTorch itself refuses what cannot be called.
            link = method(future, _follow(future, callback) if callable(callback) else callback)
            if link is not None:
                _later_links.add(link)
            return link

        return attach

    for name in "then", "add_done_callback":
        setattr(torch.Future, name, torch.compiler.disable(following(getattr(torch.Future, name))))


def _follow(future: object, callback: _Callback) -> _Callback:
    name, number = _name_of(callback), next(_numbers)
    is_first_link = type(future) is torch.Future and future not in _later_links
    own = Attachment(name, number, is_first_link, None, number, frozenset([name]))
    if running := running_callback():
        parent, _ = running
        own = own._replace(parent=parent.number, root=parent.root, names=parent.names | own.names)

    def run(done: torch.Future[object]) -> object:
        outer = _running.stack
        try:
            _running.stack = (*outer, (own, done))
            return callback(done)
        finally:
            _running.stack = outer
            _unfinished.pop(number, None)

    _unfinished[number] = own
    return run


def _name_of(callback: _Callback) -> str:
    function = callback.func if isinstance(callback, partial) else callback
    if not isroutine(function):
        return type(function).__qualname__
    name = getattr(function, "__qualname__", "")
    # All the lambdas in one function have the same name.
    code = getattr(function, "__code__", None)
    return name if code is None else f"{name} of line {code.co_firstlineno}"


def running_callback() -> tuple[Attachment, torch.Future[object]] | None:
    """Return the innermost callback that this thread is in, and its future."""
    return stack[-1] if (stack := _running.stack) else None


def count_overtaken(own: Attachment) -> int:
    """Count the unfinished callbacks that another rank could take for ``own``, or its ancestor.

    Only those count that would have finished by now, had every callback run as it was attached:
    earlier ones from the same parent, and those from an earlier root. So a rank whose futures were
    all complete counts none, and neither does one that has kept the same order.
    """
    callers = {attachment for attachment, _ in _running.stack}
    earlier = itertools.takewhile(lambda each: each is not own, list(_unfinished.values()))
    return sum(
        each.name in own.names and (each.parent == own.parent or each.root < own.root)
        for each in earlier
        if each not in callers
    )
