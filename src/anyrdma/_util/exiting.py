"""Closing what a program leaves open, once its last thread has ended."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize, is_exiting


class _Closer(threading.Thread):
    """Python waits for it as for the program's threads, but closers do not wait for each other."""


def call_at_childs_end(close: Callable[[], None]) -> Callable[[], None]:
    """Stand in for ``atexit``, which a forked child of multiprocessing skips. Return a canceller.

    Older Pythons run such a child's finalizers first, and wait for its threads only then.
    """

    def after_threads() -> None:
        threading.main_thread().join()
        while thread := _other_thread():
            thread.join()
        close()

    def finalize() -> None:
        if exit_error() is not None or _other_thread() is None:
            close()
        else:
            closer.start()

    closer = _Closer(target=after_threads, name="anyrdma closer", daemon=False)
    if is_exiting() and threading.current_thread() is not threading.main_thread():
        # The finalizers have run already.
        closer.start()
        return lambda: None
    return Finalize(None, finalize, exitpriority=0).cancel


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
