"""One descriptor that stands for several."""

import errno
import select
from contextlib import ExitStack

from .objects.failures import failed


class Selector:
    """Readable while any member is.

    A member that has failed stays ready for ever. It can be dropped from here, whereas a
    descriptor that was handed to the core would keep the core spinning.
    """

    def __init__(self, member: int) -> None:
        try:
            with ExitStack() as undo:
                self._epoll = undo.enter_context(select.epoll())
                self._epoll.register(member, select.EPOLLIN)
                undo.pop_all()
        except OSError as error:
            raise failed("epoll", error.errno or errno.EIO) from error
        self._members = {member}

    def fileno(self) -> int:
        return self._epoll.fileno()

    def add(self, member: int) -> None:
        try:
            self._epoll.register(member, select.EPOLLIN)
        except OSError as error:
            raise failed("epoll_ctl", error.errno or errno.EIO) from error
        self._members.add(member)

    def drop(self, member: int) -> None:
        if member in self._members:
            self._members.remove(member)
            self._epoll.unregister(member)

    def close(self) -> None:
        self._members.clear()
        self._epoll.close()
