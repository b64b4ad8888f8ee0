"""Closing what a program leaves open, once its last thread has ended."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.util import Finalize, is_exiting

#: What is left for the closer to call, by a key for each registration.
_deferred: dict[object, Callable[[], None]] = {}
os.register_at_fork(after_in_child=_deferred.clear)


class _Closer(threading.Thread):
    """Python waits for it as for the program's threads, and it waits for those."""

    def run(self) -> None:
        threading.main_thread().join()
        while thread := _other_thread():
            thread.join()
        # As with ``atexit``, the newest comes first, and one that fails does not stop the rest.
        with ExitStack() as stack:
            for key in list(_deferred):
                stack.callback(_call_deferred, key)


def _call_deferred(key: object) -> None:
    if close := _deferred.pop(key, None):
        close()


def call_at_childs_end(close: Callable[[], None]) -> Callable[[], None]:
    """Stand in for ``atexit``, which a forked child of multiprocessing skips. Return a canceller.

    Older Pythons run such a child's finalizers first, and wait for its threads only then.
    """
    key = object()

    def defer() -> None:
        _deferred[key] = close
        if not any(isinstance(thread, _Closer) for thread in threading.enumerate()):
            _Closer(name="anyrdma closer", daemon=False).start()

    def finalize() -> None:
        if exit_error() is not None or _other_thread() is None:
            close()
        else:
            defer()

    def cancel() -> None:
        finalizer.cancel()
        _deferred.pop(key, None)

    finalizer = Finalize(None, finalize, exitpriority=0)
    if is_exiting() and threading.current_thread() is not threading.main_thread():
        # The finalizers have run already.
        defer()
    return cancel


def exit_error() -> BaseException | None:
    """Return the exception that is ending the program, unless it is an ordinary exit."""
    if not isinstance(error := sys.exception(), SystemExit | None):
        return error
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _other_thread() -> threading.Thread | None:
    """Return a thread that the program's end has to wait for, if there is one but the main one."""
    for thread in threading.enumerate():
        is_ours = isinstance(thread, _Closer) or thread is threading.main_thread()
        if thread.is_alive() and not (thread.daemon or is_ours):
            return thread
    return None
