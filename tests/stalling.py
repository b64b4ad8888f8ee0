"""Holding up what one agent hears, and the READs that it has posted, as a slow network would."""

from contextlib import contextmanager
from contextvars import ContextVar

import anyio
from anyio.lowlevel import checkpoint

from anyrdma import Connection, RdmaStream

_current = ContextVar("stall", default=None)


class Gate:
    def __init__(self):
        self._opened = None
        #: How many calls were held up, and have yet to end.
        self.held = 0

    @property
    def is_shut(self):
        return self._opened is not None

    def shut(self):
        self._opened = self._opened or anyio.Event()

    def open(self):
        if self._opened is not None:
            self._opened.set()
            self._opened = None

    async def wait(self):
        await self._opened.wait()

    async def until_holding(self, count):
        while self.held != count:
            await checkpoint()


class Stall:
    """It applies to the peers that are connected, and the reads that start, in its ``applied``."""

    def __init__(self):
        self.hearing, self.reads = Gate(), Gate()

    @contextmanager
    def applied(self):
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def end(self):
        self.hearing.open()
        self.reads.open()


def allow_stalls(monkeypatch):
    receive, execute = RdmaStream.receive, Connection.execute

    async def stalled_receive(stream, *arguments):
        data = await receive(stream, *arguments)
        if (stall := _current.get()) and stall.hearing.is_shut:
            await stall.hearing.wait()
        return data

    async def stalled_execute(connection, work):
        if not ((stall := _current.get()) and stall.reads.is_shut):
            return await execute(connection, work)
        stall.reads.held += 1
        try:
            # A READ that is on its way cannot be recalled.
            with anyio.CancelScope(shield=True):
                if stall.reads.is_shut:
                    await stall.reads.wait()
                return await execute(connection, work)
        finally:
            stall.reads.held -= 1

    monkeypatch.setattr(RdmaStream, "receive", stalled_receive)
    monkeypatch.setattr(Connection, "execute", stalled_execute)
