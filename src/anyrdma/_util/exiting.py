"""Closing what a program leaves open, once its last thread has ended."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize


class _Closer(threading.Thread):
    """Python waits for it as for the program's threads, but closers do not wait for each other."""


def call_at_exit(close: Callable[[bool], None]) -> Callable[[], None]:
    """Have ``close`` told whether an exception has ended the program. Return what cancels that."""

    def at_exit() -> None:
        close(_has_failed())

    def after_threads() -> None:
        threading.main_thread().join()
        while thread := _other_thread():
            thread.join()
        close(False)

    def at_childs_end() -> None:
        # Older Pythons run a child's finalizers first, and wait for its threads only then.
        if _has_failed() or _other_thread() is None:
            at_exit()
        else:
            _Closer(target=after_threads, name="anyrdma closer").start()

    def cancel() -> None:
        atexit.unregister(at_exit)
        finalizer.cancel()

    atexit.register(at_exit)
    # multiprocessing ends a forked child without those handlers, but with its own.
    finalizer = Finalize(None, at_childs_end, exitpriority=0)
    return cancel


def _has_failed() -> bool:
    is_raising = not isinstance(sys.exception(), SystemExit | None)
    return is_raising or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


def _other_thread() -> threading.Thread | None:
    """Return a thread that the program's end has to wait for, if there is one but the main one."""
    for thread in threading.enumerate():
        is_ours = isinstance(thread, _Closer) or thread is threading.main_thread()
        if thread.is_alive() and not (thread.daemon or is_ours):
            return thread
    return None
