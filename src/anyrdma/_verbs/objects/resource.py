"""The lifetime that all the objects share."""

from __future__ import annotations

import atexit
import errno
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn, Self

from ..._model.errors import RdmaError
from ..._util.peer_log import logger
from .failures import failed
from .library import check_not_forked, declarations, note_use

# Guards the counts only. It is never held during a C call, since those can block.
_lock = threading.Lock()
# There are no finalizers: they would run in forked children and at arbitrary moments. An object
# that is never closed, or that its driver would not destroy, stays here with its parents and with
# any memory that the device could still write.
_live: set[Resource] = set()


def _disown_in_child() -> None:
    """Make closing do nothing in a forked child, where it would destroy the parent's objects."""
    global _lock
    _lock = threading.Lock()  # A thread that the child lacks may have held it.
    for resource in _live:
        resource._closed = True


def _warn_of_unclosed() -> None:
    for resource in _live.copy():
        if not resource._closed:
            warnings.warn(f"unclosed {type(resource).__name__}", ResourceWarning, stacklevel=1)


os.register_at_fork(after_in_child=_disown_in_child)
atexit.register(_warn_of_unclosed)


class Resource:
    """A C object, destroyed once it is closed and all that was made from it is destroyed.

    So objects can be closed in any order, twice, and from any thread, though not while another
    thread is calling a method of the same object.
    """

    _closed = False
    _children = 0
    _parents: tuple[Resource, ...] = ()

    @property
    def closed(self) -> bool:
        """Whether it has been closed. Its destruction may still be waiting."""
        return self._closed

    def close(self) -> None:
        """Refuse further use, and destroy it once no other object or posted request needs it.

        Closing again does nothing. Leaving a ``with`` block closes it too.
        """
        with _lock:
            if self._closed:
                return
            self._closed = True
            unused = not self._children
        if unused:
            self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _destroy(self) -> None:
        """Destroy the C object, or raise ``RdmaError`` and let go of nothing."""
        raise NotImplementedError

    def _disable(self) -> None:
        """Keep the device from reaching memory through this object, as far as that can be done."""

    def _dependents(self) -> list[Resource]:
        return [each for each in _live.copy() if self in each._parents]

    @contextmanager
    def _creating(self, *parents: Resource) -> Iterator[None]:
        """Hold the parents from before the C constructor runs, and let go if it fails."""
        check_not_forked()
        hold(parents)
        self._parents = parents
        _live.add(self)
        # Some drivers fail without setting errno, and an old value would pass for their reason.
        declarations().errno = 0
        try:
            yield
        except BaseException:
            self._closed = True
            self._release_parents()
            raise
        note_use()

    def _finish(self) -> None:
        try:
            self._destroy()
        except RdmaError as error:
            # Raising would break off the closing of other objects, in whichever thread this is.
            message = "the %s and all that it holds are kept until the process ends: %s"
            logger.error(message, type(self).__name__, error.strerror)
        else:
            self._release_parents()

    def _release_parents(self) -> None:
        parents, self._parents = self._parents, ()
        _live.discard(self)
        release(parents)

    def _check_open(self) -> None:
        if self._closed:
            self._refuse()

    def _refuse(self, *arguments: object) -> NoReturn:
        """Raise. Closing puts this in place of a C function, which spares hot paths a check."""
        raise RdmaError(errno.EBADF, f"the {type(self).__name__} is closed")


def check_destroyed(call: str, code: int) -> None:
    # EIO means that the device is gone, and its objects with it.
    if abs(code) not in (0, errno.EIO):
        raise failed(call, abs(code), "see the kernel log")


def hold(resources: Sequence[Resource]) -> None:
    """Put off the destruction of all of these, or of none if any is closed."""
    with _lock:
        for resource in resources:
            resource._check_open()
        for resource in resources:
            resource._children += 1


def release(resources: Sequence[Resource]) -> None:
    for resource in resources:
        with _lock:
            resource._children -= 1
            unused = resource._closed and not resource._children
        if unused:
            resource._finish()
