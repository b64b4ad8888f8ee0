"""Memory that two agents on one host share: a ring for each direction.

The sender copies lent bytes into its ring, and the reader copies them out. So a peer sees only what
was lent to it, and neither end ever has a way into the other's own memory. The rings hold nothing
but those bytes. Where they are, and when their room is free again, is said on the header stream.
So a peer that scribbles on the rings can spoil only the arrays that it sends or reads itself.

The memory is a memfd, which has no name in any file system and goes when its last user does. Its
size is sealed, since touching a mapping beyond the end of its file would kill the process.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from struct import Struct
from typing import Final

import anyio

from ... import Options
from ..._util.forking import refuse_inherited, tell_of_forks
from ..._util.signals import Signal
from ..._util.timers import Timers
from ..._util.typed import variable
from .._protocol import wire
from .._protocol.header_stream import HeaderStream
from .._protocol.wire import ProtocolError

RING_SIZE: Final = 8 << 20
#: The reader copies one chunk while the sender copies the next.
LONGEST_CHUNK: Final = RING_SIZE // 2
#: An agent divides these bytes between the rings that it reads from, as their *windows*.
_ALL_WINDOWS, _LEAST_WINDOW = 32 << 20, 256 << 10

#: A process's id, its descriptor of the memfd, and the random part of the memfd's name.
_INVITATION = Struct(">II16s")
# A Python that was built against an old C library, as conda's is, has neither these constants nor
# os.memfd_create. They are the same on every architecture.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
#: F_SEAL_SEAL, F_SEAL_SHRINK and F_SEAL_GROW.
_SEALS = 1 | 2 | 4
#: A ring that is unused for so many seconds gives the system its pages, but for these bytes.
_IDLE, _KEPT = 2.0, 64 << 10
_SWITCHES = {
    **dict.fromkeys(["", "1", "true", "yes", "on"], True),
    **dict.fromkeys(["0", "false", "no", "off"], False),
}


def may_share(options: Options) -> bool:
    if options.shared_memory is not None:
        return options.shared_memory
    if (text := variable("ANYRDMA_SHARED_MEMORY")).lower() not in _SWITCHES:
        raise ValueError(f"ANYRDMA_SHARED_MEMORY is {text!r}, but it must be 0 or 1")
    return _SWITCHES[text.lower()]


@contextmanager
def invite() -> Iterator[tuple[mmap.mmap | None, bytes]]:
    """Yield new memory, and what lets a peer map it during the block; or else None and nothing."""
    memory, invitation, nonce = None, b"", secrets.token_bytes(16)
    with ExitStack() as stack:
        # A seccomp filter may forbid any of this.
        with suppress(OSError):
            descriptor = _create_memfd(_name(nonce))
            stack.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, 2 * RING_SIZE)
            fcntl.fcntl(descriptor, _F_ADD_SEALS, _SEALS)
            memory = mmap.mmap(descriptor, 2 * RING_SIZE)
            invitation = _INVITATION.pack(os.getpid(), descriptor, nonce)
        yield memory, invitation


def _create_memfd(name: str) -> int:
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if (
        create is None
        or (descriptor := create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0
    ):
        raise OSError(ctypes.get_errno() if create else errno.ENOSYS, "memfd_create failed")
    return int(descriptor)


async def attach(invitation: bytes) -> mmap.mmap | None:
    """Map a peer's memory, if that peer is a process of this user that this one can see."""
    if len(invitation) < _INVITATION.size:
        return None
    # Looking into a process can wait for it. The program may be using all of the default limiter,
    # and RuntimeError means that no thread could be started.
    with suppress(RuntimeError):
        fields = _INVITATION.unpack_from(invitation)
        return await anyio.to_thread.run_sync(_map, *fields, limiter=anyio.CapacityLimiter(1))
    return None


def _map(process: int, number: int, nonce: bytes) -> mmap.mmap | None:
    with suppress(OSError), ExitStack() as stack:
        # A peer on another host names whatever has those numbers here, which must not be opened.
        path, expected = f"/proc/{process}/fd/{number}", f"/memfd:{_name(nonce)} (deleted)"
        if os.readlink(path) != expected:
            return None
        stack.callback(os.close, handle := os.open(path, os.O_PATH))
        if os.readlink(path := f"/proc/self/fd/{handle}") != expected:
            return None
        stack.callback(os.close, descriptor := os.open(path, os.O_RDWR))
        # Touching a hole among reserved huge pages would kill this process, if none were free.
        if os.fstatvfs(descriptor).f_bsize != mmap.PAGESIZE:
            return None
        # The size means something only once it is known to be sealed.
        if fcntl.fcntl(descriptor, _F_GET_SEALS) & _SEALS == _SEALS:
            status = os.fstat(descriptor)
            if (status.st_uid, status.st_size) == (os.geteuid(), 2 * RING_SIZE):
                return mmap.mmap(descriptor, 2 * RING_SIZE)
    return None


def _name(nonce: bytes) -> str:
    return f"anyrdma-{nonce.hex()}"


class Rings:
    """This end's view of the two rings. A ring's bytes are filled and freed in the same order.

    :param family: all those of the agent that are open
    """

    def __init__(
        self,
        memory: mmap.mmap,
        headers: HeaderStream,
        timers: Timers,
        family: set[Rings],
        *,
        dials: bool,
    ) -> None:
        self._family = family
        family.add(self)
        self._memory = memory
        self._is_inherited = False
        self._headers = headers
        self._timers = timers
        self._own, self._other = (0, RING_SIZE) if dials else (RING_SIZE, 0)
        self._view = memoryview(memory)
        #: Where the next chunk goes, and how many bytes before that the peer has yet to free.
        self._head = self._filled = 0
        #: How much of this end's ring is in use, and how much the peer wants to be. The first
        #: follows the second only while the ring is empty.
        self._size = self._window = RING_SIZE
        #: The window that this end has last asked for, and the least that the peer may be using.
        self._asked = self._least_asked = RING_SIZE
        self._changes = Signal()
        self._line = anyio.Lock(fast_acquire=True)
        self._waiting = 0
        self._is_timed = self._was_used = False
        #: What this end has finished with of the peer's ring, and has yet to say so.
        self._owed = 0
        tell_of_forks(self)

    async def room(self, most: int) -> memoryview:
        """Return room for a chunk. The caller fills some, and calls ``send`` before it waits."""
        if self._waiting or self._lacks(most):
            self._waiting += 1
            try:
                async with self._line:
                    while self._lacks(most):
                        await self._changes.wait()
            finally:
                self._waiting -= 1
        if self._is_inherited:
            refuse_inherited()
        # Starting over keeps to the pages that are resident, and likely to be in a cache.
        if not self._filled:
            self._head, self._size = 0, self._window
        elif self._head == self._size:
            self._head = 0
        start = self._own + self._head
        return self._view[start : start + min(most, self._size // 2, self._size - self._head)]

    def _lacks(self, most: int) -> bool:
        return self._filled > self._size - min(most, self._size // 2)

    def send(self, number: int, length: int) -> None:
        self._headers.post(wire.FILLED, number, wire.CHUNK.pack(self._head, length))
        self._head += length
        self._filled += length
        self._was_used = True
        if not self._is_timed and self._head > _KEPT:
            self._is_timed = True
            self._timers.call_later(_IDLE, self._shrink)

    def on_freed(self, length: int, body: bytes) -> None:
        if length > self._filled:
            raise ProtocolError("it freed more of the ring than was filled")
        self._filled -= length
        self._changes.notify()

    def on_window(self, size: int, body: bytes) -> None:
        if not _LEAST_WINDOW <= size <= RING_SIZE:
            raise ProtocolError(f"it asked for a window of {size} bytes")
        self._window = size

    def ask_for_window(self) -> None:
        """Keep the peer to its share. The caller posts a PULL next."""
        window = min(RING_SIZE, max(_ALL_WINDOWS // len(self._family), _LEAST_WINDOW))
        if window != self._asked:
            self._asked, self._least_asked = window, min(window, self._least_asked)
            self._headers.post(wire.WINDOW, window, more=True)

    def _shrink(self) -> None:
        if self._was_used or self._filled:
            self._was_used = False
            self._timers.call_later(_IDLE, self._shrink)
        else:
            self._is_timed = False
            self._give_back(self._own + _KEPT, RING_SIZE - _KEPT)

    def _give_back(self, start: int, length: int) -> None:
        if not self._is_inherited:
            with suppress(OSError):
                self._memory.madvise(mmap.MADV_REMOVE, start, length)

    def chunk(self, body: bytes) -> memoryview:
        """Return the chunk that a FILLED names. The caller uses it at once, and calls ``free``."""
        offset, length = wire.CHUNK.unpack(body)
        if not 0 < length <= min(LONGEST_CHUNK, RING_SIZE - offset):
            raise ProtocolError("it filled what lies outside its ring")
        self._owed += length
        return self._view[self._other + offset : self._other + offset + length]

    def free(self, *, at_once: bool, more: bool = False) -> None:
        """Give the peer its room back. Unless it may need that soon, it can wait for more."""
        if self._owed and (at_once or self._owed >= self._least_asked // 2):
            self._headers.post(wire.FREED, self._owed, more=more)
            self._owed = 0

    def close(self) -> None:
        self._family.discard(self)
        self._timers.cancel(self._shrink)
        if not self._memory.closed:
            # A frozen peer's mapping would keep the pages. This end's ring is the peer's to give
            # back, since it may yet be copying from it.
            self._give_back(self._other, RING_SIZE)
            self._unmap()

    def after_fork(self) -> None:
        """A child's copy of a loan or a timer would write over what the parent has in the ring."""
        self._is_inherited = True
        self._unmap()

    def _unmap(self) -> None:
        self._view.release()
        # If a traceback still has a chunk, the mapping goes with that.
        with suppress(BufferError):
            self._memory.close()
