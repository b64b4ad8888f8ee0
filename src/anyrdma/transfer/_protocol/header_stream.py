"""The header stream. Posting never waits, so even a cancelled task can send its notice."""

from __future__ import annotations

from contextlib import suppress

import anyio

from ... import RdmaStream
from ..._util.signals import Signal
from . import wire
from .wire import ProtocolError

#: A peer that reads its stream can never leave this much unsent, since offers need credit.
_MOST_UNSENT = 2 * wire.CREDIT
#: Replies need none, and wait while this much is unsent.
_ROOM = 4 << 20


class HeaderStream:
    def __init__(self, stream: RdmaStream) -> None:
        self.stream = stream
        # A queue of short messages would take several times the memory that is counted.
        self._outbox = bytearray()
        self._held = b""
        self._posted = 0
        self._written = 0
        self._is_shut = False
        self._changes = Signal()
        self._line = anyio.Lock(fast_acquire=True)

    def post(self, kind: int, number: int, body: bytes = b"", *, more: bool = False) -> None:
        """Send a message, or queue it. If the stream has ended, its reader will find out.

        :param more: whether another is about to be posted, with which this one had better go
        """
        if self._is_shut:
            return
        data, self._held = self._held + wire.frame(kind, number, body), b""
        if more:
            self._held = data
            return
        if self._written == self._posted:
            try:
                data = data[self.stream.send_nowait(data) :]
            except anyio.WouldBlock:
                pass
            except (anyio.BrokenResourceError, anyio.ClosedResourceError):
                self.shut()
                return
        if data:
            self._outbox += data
            self._posted += len(data)
            self._changes.notify()

    def check_backlog(self) -> None:
        if self._posted - self._written > _MOST_UNSENT:
            raise ProtocolError("it keeps asking, and does not read the answers")

    async def wait_for_room(self) -> None:
        if self._posted - self._written > _ROOM:
            async with self._line:
                while self._posted - self._written > _ROOM and not self._is_shut:
                    await self._changes.wait()

    async def flush(self) -> bool:
        """Wait until the stream has taken all that is posted by now, and say whether it has."""
        if self._is_shut:
            return False
        goal = self._posted
        while self._written < goal and not self._is_shut:
            await self._changes.wait()
        return self._written >= goal

    async def write(self) -> None:
        """Send what had to be queued, until the stream ends."""
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            while not self._is_shut:
                if not self._outbox:
                    await self._changes.wait()
                    continue
                data, self._outbox = self._outbox, bytearray()
                await self.stream.send(data)
                self._written += len(data)
                del data
                self._changes.notify()
        self.shut()

    async def discard_input(self) -> None:
        """Do so while messages are queued, or two ends that close would wait for each other."""
        with suppress(anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError):
            while self._written < self._posted and not self._is_shut:
                await self.stream.receive()

    def shut(self) -> None:
        self._is_shut = True
        self._outbox.clear()
        self._changes.notify()
