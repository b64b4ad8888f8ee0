"""Arrays that are lent to every peer that asks for them by name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import final
from weakref import WeakSet

import anyio
from anyio.abc import AsyncResource
from anyio.lowlevel import checkpoint

from .._util.event_loop import Owner
from .._util.layout import Arrays
from .._util.signals import Signal


@dataclass(frozen=True, slots=True)
class PublicationStatistics:
    """What :meth:`Publication.statistics` returns."""

    #: The fetches whose offers have yet to be read or declined.
    readers: int
    #: Those that have been read.
    reads: int


@final
class Publication(AsyncResource):
    """Arrays that any peer can :meth:`~Peer.fetch`. :meth:`Agent.publish` makes it."""

    def __init__(self, table: Publications, name: bytes, header: bytes, arrays: Arrays) -> None:
        self._table = table
        self._name = name
        self._header = header
        self._arrays = arrays
        self._owner = Owner()
        self._loans: set[anyio.CancelScope] = set()
        self._reads = 0
        self._changes = Signal()

    async def _lend(self, reply: Callable[[bytes, Arrays], Awaitable[None]]) -> None:
        self._loans.add(scope := anyio.CancelScope())
        try:
            with scope:
                await reply(self._header, self._arrays)
                self._reads += 1
        finally:
            self._loans.remove(scope)
            self._changes.notify()

    def statistics(self) -> PublicationStatistics:
        """Say who is reading."""
        return PublicationStatistics(len(self._loans), self._reads)

    async def aclose(self) -> None:
        """Withdraw the reads that are under way. However this ends, the arrays may be changed."""
        if self._loans:
            self._owner.check_caller()
        self._table.remove(self)
        for scope in self._loans:
            scope.cancel()
        interruption = None
        # Each loan ends within a bounded time, and asyncio's Task.cancel() goes through a shield.
        while self._loans:
            try:
                with anyio.CancelScope(shield=True):
                    await self._changes.wait()
            except anyio.get_cancelled_exc_class() as error:
                interruption = error
        self._arrays.__exit__()
        if interruption is not None:
            raise interruption
        await checkpoint()

    def __repr__(self) -> str:
        return f"<Publication {self._name.decode()!r}, {len(self._loans)} readers>"


class Publications:
    """An agent's publications."""

    def __init__(self) -> None:
        self.by_name: dict[bytes, Publication] = {}
        #: One that has lost its name to another still holds its arrays, until it is closed.
        self._open: WeakSet[Publication] = WeakSet()
        self._signals: dict[bytes, Signal] = {}
        self._waiting: Counter[bytes] = Counter()

    def add(self, name: bytes, header: bytes, arrays: Arrays) -> Publication:
        publication = self.by_name[name] = Publication(self, name, header, arrays)
        self._open.add(publication)
        if name in self._signals:
            self._signals[name].notify()
        return publication

    def remove(self, publication: Publication) -> None:
        self._open.discard(publication)
        if self.by_name.get(publication._name) is publication:
            del self.by_name[publication._name]

    def clear(self) -> None:
        """Let go of all the arrays, once no peer is left."""
        for publication in list(self._open):
            self.remove(publication)
            publication._arrays.__exit__()

    async def wait_for(self, name: bytes) -> None:
        signal = self._signals.setdefault(name, Signal())
        self._waiting[name] += 1
        try:
            while name not in self.by_name:
                await signal.wait()
        finally:
            self._waiting[name] -= 1
            if not self._waiting[name]:
                del self._waiting[name], self._signals[name]


def encode_name(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a publication's name must be a string, not {type(name).__name__}")
    return name.encode()
