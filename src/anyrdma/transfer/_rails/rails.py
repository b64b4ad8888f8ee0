"""The connections that carry READs. Each belongs to the end that reads, which asks for it.

A connection that fails is replaced, and its failure alone proves nothing: withdrawing a loan or
cancelling a read can end one too. A rail counts as lost only when several in a row have failed,
with nothing read, withdrawn or cancelled in between.

A piece waits for the rails that are nearest to its memory, and only those are connected for it.
Once they are all in doubt, it takes the nearest that works, and last of all the spare.

The reader uses a connection only once the sender has said on the header stream that it is ready.
So a reader that has yet to hear of a withdrawal can READ only on connections that the sender held
when it withdrew, and the sender can stop those READs by cutting them.
"""

from __future__ import annotations

import enum
import errno
import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from operator import itemgetter

import anyio
from anyio.abc import TaskGroup

from ... import Connection
from ..._util.layout import Buffer
from ..._util.peer_log import PeerLog, logger
from ..._util.signals import Signal
from .._protocol import wire
from .._protocol.header_stream import HeaderStream
from .._protocol.offers import Zone
from .._protocol.spans import Span
from .._protocol.wire import ProtocolError
from .devices import Device, Devices
from .joining import Route, join
from .nearness import Nearness
from .nics import SOFT

_MOST_FAILURES = 3
#: In seconds. The pause before connecting again doubles with each failure after the first.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
#: While the spare works, each attempt only costs time, and a device may never reach this peer.
_LONGEST_PAUSE_ON_SPARE = 50.0
#: A transfer has two pieces in flight on each rail, which leaves room for one of another's.
_PIECES_PER_RAIL = 3
_SHORT_PIECES = 16
#: In seconds. An end that is out of descriptors waits this long before it counts an attempt as
#: failed, so that a brief shortage fails no read.
_SHORTAGE_PAUSE = 1.0


class _News(enum.IntEnum):
    """The first byte of a JOINING. The first two answer a JOIN, and the others follow ACCEPTED."""

    ACCEPTED = 0
    REFUSED = 1
    READY = 2
    FAILED = 3
    CUT = 4


@dataclass(frozen=True, slots=True)
class RailStatistics:
    """One pair of NICs that carries arrays, as this end sees it."""

    #: ``"verbs"`` or ``"soft"``.
    provider: str
    #: This end's device.
    device: str
    #: The bytes that this end has read through it.
    bytes_read: int
    #: Whether its connections keep failing.
    is_lost: bool


class Rail:
    def __init__(self, number: int, route: Route) -> None:
        self.number = number
        self.route = route
        self.device: Device | None = None
        self.connection: Connection | None = None
        self.is_joining = False
        self.pieces = 0
        self.bytes_read = 0
        self.failures = 0
        #: Whether it has failed to connect, or failed twice, since it last connected.
        self.is_in_doubt = False
        self.error: BaseException | None = None
        #: The peer's answer to the latest JOIN, once it has come.
        self.answer: bytes | None = None
        #: What the peer has said since it accepted, and the scope that bad news cancels.
        self.news: bytes | None = None
        self.joining: anyio.CancelScope | None = None
        #: The task that keeps the connection on which the peer reads, and whether it has answered.
        self.serving: anyio.CancelScope | None = None
        self.has_answered = True


class Rails:
    """One peer's rails. ``tasks`` and ``on_fallback`` are set before anything arrives from it."""

    tasks: TaskGroup
    #: Hears why the spare is all that is left.
    on_fallback: Callable[[str], None]

    def __init__(self, devices: Devices, headers: HeaderStream, routes: Sequence[Route]) -> None:
        self._devices = devices
        self._headers = headers
        self.all = [Rail(number, route) for number, route in enumerate(routes)]
        self.nearness = Nearness([route.nic for route in routes])
        self._spare = self.all[-1] if routes[-1].is_spare else None
        self._usual = [rail for rail in self.all if rail is not self._spare]
        #: How many rails a transfer may be spread over.
        self.width = len(self._usual)
        self._has_failed_a_read = False
        #: The connections on which the peer may READ.
        self.served: dict[Connection, Rail] = {}
        self._changes = Signal()
        self._log = PeerLog()
        # Short pieces have a line of their own, so that they do not wait behind long ones.
        self.long_pieces = anyio.Semaphore(_PIECES_PER_RAIL * len(routes), fast_acquire=True)
        self.short_pieces = anyio.Semaphore(_SHORT_PIECES, fast_acquire=True)

    def get(self, number: int) -> Rail:
        if number >= len(self.all):
            raise ProtocolError(f"it named rail {number}, and there are {len(self.all)}")
        return self.all[number]

    def statistics(self) -> tuple[RailStatistics, ...]:
        found = []
        for rail in self.all:
            device, is_lost = rail.route.nic.device, rail.failures >= _MOST_FAILURES
            provider = SOFT if device == SOFT else "verbs"
            found.append(RailStatistics(provider, device, rail.bytes_read, is_lost))
        return tuple(found)

    def is_last_resort(self, rail: Rail) -> bool:
        """Say whether a piece that is slow on this rail has nowhere better to go."""
        return len(self.all) == 1 or rail is self._spare

    def tiers(
        self,
        piece: Sequence[Span],
        buffers: Sequence[Buffer] | Mapping[int, Buffer],
        zones: Sequence[Zone],
    ) -> list[list[Rail]]:
        """Return the rails that can carry a piece, in groups, of which the first is the nearest."""
        if len(self.all) == 1:
            return [self.all]
        number, _, _ = max(piece, key=itemgetter(2))
        zone = bisect_right(zones, number, key=itemgetter(0))
        theirs = zones[zone - 1][1] if zone else b""
        spare = None if self._spare is None else self._spare.number
        tiers = self.nearness.tiers(buffers[number], theirs, spare)
        return [[self.all[each] for each in tier] for tier in tiers]

    async def choose(self, tiers: list[list[Rail]]) -> Rail:
        """Return the least busy rail of the nearest tier that works."""
        while True:
            for tier in tiers:
                if (best := self._least_busy(tier)) is not None:
                    return best
                if not all(rail.is_in_doubt for rail in tiers[0]):
                    break
            if _are_lost(rails := [rail for tier in tiers for rail in tier]):
                self._has_failed_a_read = True
                error = anyio.BrokenResourceError(f"no rail reaches the peer ({_reasons(rails)})")
                raise error from rails[0].error
            await self._changes.wait()

    def _least_busy(self, rails: list[Rail]) -> Rail | None:
        """Return one of those that are connected, and start to connect any that is not."""
        best = None
        for rail in rails:
            if rail.connection is None:
                if not rail.is_joining:
                    rail.is_joining = True
                    self.tasks.start_soon(self._connect, rail)
            elif best is None or rail.pieces < best.pieces:
                best = rail
        return best

    def retry_if_all_lost(self) -> None:
        """A new read does not fail for what earlier ones found."""
        if self._has_failed_a_read or (self.all[0].failures and _are_lost(self.all)):
            self._has_failed_a_read = False
            self.reset_failures()

    def reset_failures(self) -> None:
        """Forget failures, since something has happened that could explain them."""
        for rail in self.all:
            rail.failures = 0

    def drop(self, rail: Rail, connection: Connection, error: BaseException | None) -> None:
        if rail.connection is connection:
            rail.connection = None
            if error is not None:
                self._count_failure(rail, error)
            self.tasks.start_soon(anyio.aclose_forcefully, connection)

    def _count_failure(self, rail: Rail, error: BaseException) -> None:
        rail.failures += 1
        # A traceback would keep a finished read's arrays alive.
        error.__context__ = None
        rail.error = error.with_traceback(None)
        rail.is_in_doubt |= rail.failures > 1
        if rail.failures == _MOST_FAILURES:
            # Nobody named this NIC, and it may well be on a network of its own.
            is_guess = self._spare not in (None, rail) and not rail.bytes_read
            level = logging.INFO if is_guess else logging.WARNING
            logger.log(level, "the rail through %s is lost for now: %s", rail.route.nic, error)
        if self._spare is not None and all(each.is_in_doubt for each in self._usual):
            self.on_fallback(_reasons(self._usual))

    async def _connect(self, rail: Rail) -> None:
        rail.answer = rail.news = None
        try:
            if rail.failures > 1:
                doublings = min(rail.failures - 2, 10)
                has_spare = self._spare is not None and self._spare.connection is not None
                longest = _LONGEST_PAUSE_ON_SPARE if has_spare else _LONGEST_PAUSE
                await anyio.sleep(min(_FIRST_PAUSE * 2**doublings, longest))
            with anyio.CancelScope() as rail.joining:
                await self._join(rail)
            if rail.news is not None and rail.news[0] == _News.FAILED:
                raise _refusal(rail.news)
        except Exception as error:
            await self._wait_out_shortage(rail, error)
            rail.is_in_doubt = True
            self._count_failure(rail, error)
        finally:
            rail.is_joining = False
            self._changes.notify()

    async def _join(self, rail: Rail) -> None:
        """Connect the rail. A frozen peer's word is waited for as long as its stream lasts."""

        async def swap(greeting: bytes) -> bytes:
            self._headers.post(wire.JOIN, rail.number, greeting)
            while rail.answer is None:
                await self._changes.wait()
            if rail.answer[0] == _News.REFUSED:
                raise _refusal(rail.answer)
            return rail.answer[1:]

        rail.device = await self._devices.open(rail.route.nic)
        connection = await join(self._devices.fabric, rail.device.domain, rail.route, swap)
        try:
            while rail.news is None:
                await self._changes.wait()
            if rail.news[0] == _News.READY:
                rail.connection, rail.is_in_doubt = connection, False
        finally:
            if rail.connection is not connection:
                await anyio.aclose_forcefully(connection)

    async def _wait_out_shortage(self, rail: Rail, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            message = "the rail through %s cannot connect yet: %s"
            self._log.log(logging.WARNING, message, rail.route.nic, str(error))
            await anyio.sleep(_SHORTAGE_PAUSE)

    def on_joining(self, number: int, body: bytes) -> None:
        rail, news = self.get(number), body[0]
        if news > max(_News):
            raise ProtocolError(f"it sent news of unknown kind {news} about a rail")
        if news == _News.CUT:
            rail.failures = 0
        if news in (_News.ACCEPTED, _News.REFUSED):
            rail.answer = body
        # News that comes before the answer is about an earlier connection.
        elif rail.answer is not None:
            rail.news = body
            if news != _News.READY and rail.joining is not None:
                rail.joining.cancel()
                # Out of band, nothing else would tell this end.
                if rail.connection is not None:
                    self.drop(rail, rail.connection, None)
        self._changes.notify()

    def on_join(self, number: int, greeting: bytes) -> None:
        rail = self.get(number)
        if not rail.has_answered:
            raise ProtocolError("it asked for a rail again before it had an answer")
        if rail.serving is not None:
            rail.serving.cancel()
        rail.serving, rail.has_answered = anyio.CancelScope(), False
        self.tasks.start_soon(self._serve, rail, greeting, rail.serving)

    async def _serve(self, rail: Rail, greeting: bytes, scope: anyio.CancelScope) -> None:
        """Keep the connection on which the peer reads, until it ends or is replaced."""

        def tell(news: _News, details: bytes = b"") -> None:
            if rail.serving is scope:
                rail.has_answered = True
                self._headers.post(wire.JOINING, rail.number, bytes([news]) + details)

        async def swap(own: bytes) -> bytes:
            tell(_News.ACCEPTED, own)
            return greeting

        with scope:
            try:
                device = await self._devices.open(rail.route.nic)
                served = await join(self._devices.fabric, device.domain, rail.route, swap, greeting)
            except Exception as error:
                logger.debug("a peer's rail through %s failed: %s", rail.route.nic, error)
                await self._wait_out_shortage(rail, error)
                reason = f"{rail.route.nic}: {error}".encode(errors="replace")[:1000]
                tell(_News.FAILED if rail.has_answered else _News.REFUSED, reason)
                return
            self.served[served] = rail
            try:
                async with served:
                    tell(_News.READY)
                    await served.wait_closed()
            finally:
                del self.served[served]

    async def cut(self, connections: Iterable[Connection]) -> None:
        """Abort those of the peer's connections that are still open, however this call ends."""
        async with AsyncExitStack() as stack:
            for connection in connections:
                if (rail := self.served.get(connection)) is not None:
                    stack.push_async_callback(anyio.aclose_forcefully, connection)
                    self._headers.post(wire.JOINING, rail.number, bytes([_News.CUT]))

    async def aclose(self) -> None:
        """Abort this end's connections. The tasks, which have ended by now, closed the others."""
        for rail in self.all:
            connection, rail.connection = rail.connection, None
            if connection is not None:
                await anyio.aclose_forcefully(connection)


def _are_lost(rails: Iterable[Rail]) -> bool:
    return all(rail.failures >= _MOST_FAILURES for rail in rails)


def _reasons(rails: Iterable[Rail]) -> str:
    return "; ".join(f"{rail.route.nic}: {rail.error}" for rail in rails)


def _refusal(body: bytes) -> OSError:
    return OSError(f"at the peer, {body[1:].decode(errors='replace')!r}")
