"""Keeping a forked child away from its parent's sockets, queues and devices.

All the work is done at the fork, so that no message pays for a check of the process id.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn, Protocol
from weakref import WeakSet


class ForkObserver(Protocol):
    def after_fork(self) -> None:
        """Let go, in the child, without touching the event loop or what the parent shares."""


_observers: WeakSet[ForkObserver] = WeakSet()


def tell_of_forks(observer: ForkObserver) -> None:
    _observers.add(observer)


def _in_child() -> None:
    for observer in list(_observers):
        observer.after_fork()
    _observers.clear()


os.register_at_fork(after_in_child=_in_child)


def blank(descriptors: Iterable[int]) -> None:
    """Point ``descriptors`` at a dummy file, which closes this process's copies of the real ones.

    The numbers stay taken, because the objects that own them will still close them.
    """
    # With no descriptor to spare the child keeps its copies, and still never uses them.
    with suppress(OSError):
        nothing = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        try:
            for descriptor in descriptors:
                os.dup2(nothing, descriptor, inheritable=False)
        finally:
            os.close(nothing)


def refuse_inherited(*arguments: object) -> NoReturn:
    raise RuntimeError(
        "this fabric was opened before a fork, and it and all that it made belong to the parent "
        'process; use multiprocessing\'s "spawn" method, or, if the parent has used no RDMA '
        "device, open a new fabric in the child"
    )
