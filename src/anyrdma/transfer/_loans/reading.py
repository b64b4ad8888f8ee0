"""One read: its pieces, and the tasks that fetch them.

READs that complete do not show that the bytes are right, since the sender may have taken its arrays
back meanwhile. So after READs the reader says "done", and succeeds only once the sender has
confirmed that.
"""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Callable

import anyio

from ... import Connection, MemoryRegion, RdmaError
from ..._util.layout import Arrays
from ..._util.scopes import open_task_group
from ..._util.tensors import check_in_place
from ..._util.views import Layout, shortest_run
from .._arrays.matching import Match
from .._protocol import wire
from .._protocol.offers import OfferBody, encode_select
from .._protocol.spans import LONGEST_PIECE, Pieces, Place, Span, size_of, skip, split
from .._rails.devices import lacks_memory
from .._rails.rails import Rail
from .borrowing import Borrowed, Borrower
from .copied import read_inline, read_shared
from .leases import Lease, LocalArrays, has_short_runs
from .pins import let_go
from .planning import Planner
from .session import Session, WithdrawnError
from .watching import Activity

_SHORT_PIECE = 256 << 10
#: A transfer is spread over the rails in pieces of at least this size, about four for each.
_SHORTEST_STRIPE, _STRIPES_PER_RAIL = 1 << 20, 4
#: One piece is prepared while another moves.
_TASKS_PER_RAIL = 2
#: In seconds. After "done", a cancellation waits this long, so that both ends agree on the result.
_CONFIRM_TIMEOUT = 0.25
#: In seconds. A sender cannot see READs, so it is told of the progress this often.
_REPORT_PERIOD = 1.0
#: A sender may leave short runs in place. Planning takes memory for each, so they go in steps.
_MOST_RUNS = 65536


async def read(
    borrower: Borrower,
    borrowed: Borrowed,
    offer: OfferBody,
    destination: Arrays,
    match: Match,
    activity: Activity,
    progress: Callable[[int], object] | None,
) -> None:
    """Fill ``destination``. ``progress`` hears how many bytes have moved since it last did."""
    session = borrower.session

    def check() -> None:
        if borrowed.is_withdrawn:
            raise WithdrawnError("the sender withdrew its arrays")
        if session.has_ended:
            raise session.error()

    check()
    numbers, routes, casts, _, _ = match
    targets = {number: route.target for number, route in routes.items()}
    buffers = destination.buffers
    is_copied = offer.data is not None or (offer.can_be_pulled and session.rings is not None)
    is_copied = is_copied and destination.is_on_host()
    pins, held = session.pins.hold(buffers, writing=True, needed=not is_copied)
    try:
        if isinstance(numbers, range):
            memory = LocalArrays(buffers, pins, targets.get, casts)
        else:
            by_number = dict(zip(numbers, buffers, strict=True))
            memory = LocalArrays(
                by_number, dict(zip(numbers, pins, strict=True)), targets.get, casts
            )
        spans = _spans_of(offer, match, are_whole=is_copied or bool(offer.homes))
        activity.nbytes = size_of(spans)
        count = _Meter(session, borrowed.number, activity, progress).count
        if not is_copied:
            with anyio.CancelScope() as borrowed.reading:
                if destination.work is not None:
                    await destination.work.wait()
                await _Read(borrower, borrowed, offer, match, memory, count).run(spans)
            check()
        elif offer.data is not None:
            await session.loop.checkpoint()
            check()
            read_inline(offer, match, memory, spans)
            count(activity.nbytes)
        elif not await read_shared(borrower, borrowed, match, memory, spans, count):
            check()
        if progress is not None and match.repeats:
            # Tied arrays are filled too, and a bar's total counts them.
            progress(sum([_size_of(number, offer, match) for number in match.repeats]))
    except anyio.get_cancelled_exc_class():
        session.rails.reset_failures()
        raise
    except WithdrawnError:
        raise
    except Exception:
        # If the loan has ended, that is what made the READs fail, and is the error to raise.
        check()
        raise
    finally:
        if held:
            await let_go(held)
    check_in_place(destination.tensors)
    if is_copied:
        session.headers.post(wire.TAKEN, borrowed.number, wire.COUNT.pack(activity.moved))
        borrowed.is_confirmed = True
        return

    check()
    session.headers.post(wire.DONE, borrowed.number, wire.COUNT.pack(activity.moved))
    activity.waiting_for = "the sender to confirm the read"
    with anyio.move_on_after(_CONFIRM_TIMEOUT, shield=True):
        await borrowed.changes.wait()
    while not borrowed.is_confirmed:
        check()
        await borrowed.changes.wait()


def _size_of(number: int, offer: OfferBody, match: Match) -> int:
    return (match.routes.get(number) or offer.specs[number]).nbytes


class _Meter:
    """Counts the bytes of one read for all who want to know."""

    __slots__ = ("_activity", "_number", "_progress", "_reported", "_session")

    def __init__(
        self,
        session: Session,
        number: int,
        activity: Activity,
        progress: Callable[[int], object] | None,
    ) -> None:
        self._session = session
        self._number = number
        self._activity = activity
        self._progress = progress
        self._reported = time.monotonic()

    def count(self, size: int) -> None:
        session, activity = self._session, self._activity
        session.bytes_read += size
        activity.note_progress(activity.moved + size)
        if (now := time.monotonic()) - self._reported > _REPORT_PERIOD:
            self._reported = now
            session.headers.post(wire.PROGRESS, self._number, wire.COUNT.pack(activity.moved))
        if size and self._progress is not None:
            self._progress(size)


def _spans_of(offer: OfferBody, match: Match, *, are_whole: bool) -> list[Span]:
    spans: list[Span] = []
    for number in match.numbers:
        if number in match.repeats:
            continue
        route = match.routes.get(number)
        run = size = offer.specs[number].nbytes if route is None else route.nbytes
        if route is not None and not offer.homes:
            # The runs of a cast's target count other bytes, and are filled by copying anyway.
            target = None if number in match.casts else route.target
            run = shortest_run(route.source, target)
        # A span that is one long run can be pinned where it lies.
        if size > run >= _SHORT_PIECE and not are_whole:
            spans += [(number, start, run) for start in range(0, size, run)]
        elif size:
            spans.append((number, 0, size))
    return spans


class _Read:
    def __init__(
        self,
        borrower: Borrower,
        borrowed: Borrowed,
        offer: OfferBody,
        match: Match,
        memory: LocalArrays,
        count: Callable[[int], None],
    ) -> None:
        self._borrower = borrower
        self._borrowed = borrowed
        self._rails = borrower.session.rails
        self._homes = offer.homes
        self._zones = offer.zones
        self._memory = memory
        self._count = count
        routes = match.routes
        #: The sender hears of these only if it is asked for a piece.
        self._cuts = {number: route.cut for number, route in routes.items() if route.cut}
        self._sources: dict[int, Layout | None] = {
            number: route.source for number, route in routes.items()
        }
        #: The arrays that the sender had better copy, even if it has pinned them.
        self._to_pack = {number for number in routes if has_short_runs(self._sources[number])}
        self._planner = Planner(memory.layout_of, self._sources.get)
        self._use_pins = True

    async def run(self, spans: list[Span]) -> None:
        rails, size = self._rails.width, size_of(spans)
        longest = LONGEST_PIECE
        if rails > 1:
            longest = min(longest, max(_SHORTEST_STRIPE, -(-size // (rails * _STRIPES_PER_RAIL))))
        pieces = Pieces(spans, longest)
        self._rails.retry_if_all_lost()
        if size <= longest:
            await self._fetch_all(pieces)
            return
        errors: list[Exception] = []

        async def fetch_all() -> None:
            try:
                await self._fetch_all(pieces)
            except Exception as error:
                errors.append(error)
                tasks.cancel_scope.cancel()

        async with open_task_group() as tasks:
            for _ in range(min(rails * _TASKS_PER_RAIL, -(-size // longest))):
                tasks.start_soon(fetch_all)
        if errors:
            del errors[1:]
            raise errors.pop()

    async def _fetch_all(self, pieces: Pieces) -> None:
        rails = self._rails
        while piece := pieces.take():
            async with rails.long_pieces if size_of(piece) > _SHORT_PIECE else rails.short_pieces:
                rail = await rails.choose(rails.tiers(piece, self._memory.buffers, self._zones))
                rail.pieces += 1
                try:
                    pieces.put_back(await self._fetch(rail, piece))
                finally:
                    rail.pieces -= 1

    async def _fetch(self, rail: Rail, piece: list[Span]) -> list[Span]:
        """Read as much of a piece as the sender grants and the rail survives. Return the rest."""
        connection = rail.connection
        assert connection is not None
        home = self._homes.get(rail.route.peer_number)
        if home is not None and not (self._to_pack and self._needs_packing(piece)):
            return await self._read(
                rail, connection, piece, [home[number] for number, _, _ in piece]
            )
        if self._cuts:
            headers = self._borrower.session.headers
            headers.post(wire.SELECT, self._borrowed.number, encode_select(self._cuts))
            self._cuts = {}
        ticket, size, places = await self._borrower.want(self._borrowed, rail.number, piece)
        granted, rest = split(piece, size)
        unread = await self._read(rail, connection, granted, places, ticket)
        return unread + rest

    def _needs_packing(self, piece: list[Span]) -> bool:
        return any(number in self._to_pack for number, _, _ in piece)

    def _step(self, spans: list[Span], places: list[Place[int]]) -> list[Span]:
        """Return as much of ``spans`` as may be planned at once."""
        if not self._to_pack:
            return spans
        runs = [
            layout.run
            for (number, _, _), (_, _, packed) in zip(spans, places, strict=False)
            if not packed and (layout := self._sources.get(number))
        ]
        return split(spans, min(size_of(spans), min(runs) * _MOST_RUNS))[0] if runs else spans

    async def _read(
        self,
        rail: Rail,
        connection: Connection,
        spans: list[Span],
        places: list[Place[int]],
        ticket: int | None = None,
    ) -> list[Span]:
        """Read spans whose places the sender has given. Return those that the rail failed to."""
        assert rail.device is not None
        failed = False
        while spans and not failed:
            lease = Lease(rail.device, self._memory, rail, incoming=True)
            # Another of this read's tasks may change the flag while this one waits.
            use_pins = self._use_pins
            try:
                size, own_places = await lease.place(self._step(spans, places), use_pins=use_pins)
                now, later = split(spans, size)
                try:
                    await self._execute(rail, connection, now, own_places, places)
                except (
                    anyio.BrokenResourceError,
                    anyio.ClosedResourceError,
                    TimeoutError,
                ) as error:
                    self._rails.drop(rail, connection, error)
                    failed = True
                except RdmaError as error:
                    # iWARP pins a READ's destination a second time, for which there may be no room.
                    if use_pins and lacks_memory(error):
                        self._use_pins = False
                    elif rail.route.nic.is_found:
                        self._rails.drop(rail, connection, error)
                        failed = True
                    else:
                        raise
                else:
                    rail.failures = 0
                    lease.copy()
                    rail.bytes_read += size
                    self._count(size)
                    spans, places = later, skip(spans, places, size) if later else []
                # The sender can unpin its side while this end does the same.
                if ticket is not None and (failed or not spans):
                    self._borrower.release(self._borrowed, ticket)
            finally:
                await lease.aclose()
        return spans

    async def _execute(
        self,
        rail: Rail,
        connection: Connection,
        spans: list[Span],
        own_places: list[Place[MemoryRegion]],
        places: list[Place[int]],
    ) -> None:
        work = self._planner.plan(connection, spans, own_places, places)
        if self._rails.is_last_resort(rail):
            await connection.execute(work[0] if len(work) == 1 else work)
            return
        # TCP, and so iWARP, would wait many minutes for a cable that has been pulled.
        patience = rail.route.options.keepalive or math.inf
        with anyio.move_on_after(patience):
            await connection.execute(work)
            return
        raise TimeoutError(errno.ETIMEDOUT, f"a piece took over {patience:g} s (Options.keepalive)")
