"""The sender's half: offering arrays, and granting their pieces as the peer asks for them.

The task that called ``send`` does all the work of its loan, and it alone confirms the peer's
"done". So a read over a rail can succeed only while the arrays are still lent, whatever became of
its READs. ``copied.py`` has the reads that need no rail.

A READ fetches whatever is at its address when it arrives. Once a loan has ended, its room in a slab
goes to another loan and the program refills its arrays, so a late READ would fetch bytes that were
never meant for that peer. A withdrawn loan therefore ends only when the peer has said that its
READs have stopped, or else when the connections that could carry them have been cut.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint

from ..._util.cuda import QueuedWork
from ..._util.layout import Arrays
from ..._util.patience import wait_for_peer
from ..._util.signals import Signal
from ..._util.ties import ties_of
from ..._util.views import Cut, Layout, layout_of
from .._protocol import wire
from .._protocol.offers import OfferBody, Role, decode_pull, decode_select, encode_offer, is_loan
from .._protocol.spans import Pieces, Place, Span, size_of
from .._protocol.wire import ProtocolError
from .._rails.rails import Rail
from .leases import Lease, LocalArrays
from .pins import Pin, let_go
from .session import Session
from .watching import Activity

#: Arrays with up to this many bytes in all go inside their offer, which saves two round trips.
LONGEST_INLINE = 16 << 10
_SHORTEST_CHUNK = 1 << 20
#: The selections of all of one peer's loans may take this many bytes.
_MOST_SELECTED = 128 << 20
#: They may have this many open tickets in all. By fetching, a peer chooses how many loans it has.
_MOST_TICKETS_IN_ALL = 1024


class _Loan:
    def __init__(
        self, arrays: Arrays, pins: list[Pin | None], activity: Activity, *, has_homes: bool
    ) -> None:
        self.arrays = arrays
        self.pins = pins
        self.activity = activity
        #: What the peer has selected, by the arrays' numbers; and the length of its message.
        self.cuts: dict[int, Cut] = {}
        self.selected = 0
        self._latest: tuple[object, Layout | None] = None, None
        self.has_homes = has_homes
        self.wants: deque[tuple[int, Rail, list[Span]]] = deque()
        #: By ticket. None stands for a want that is yet to be granted.
        self.leases: dict[int, Lease | None] = {}
        #: Those that count against the peer, which they do no longer once it has declined.
        self.tickets: set[int] = set()
        self.spent: list[Lease] = []
        #: What is left to copy into shared memory, once the peer has asked for that.
        self.pulled: Pieces | None = None
        #: DONE, TAKEN or DECLINE.
        self.answer: int | None = None
        self.reason = b""
        #: Around a grant, which may be waiting for room that another peer keeps.
        self.granting: anyio.CancelScope | None = None
        self.changes = Signal()

    def size_of(self, number: int) -> int:
        if number >= len(specs := self.arrays.specs):
            return 0
        cut = self.cuts.get(number)
        return cut.count_elements() * specs[number].itemsize if cut else specs[number].nbytes

    def layout_of(self, number: int) -> Layout | None:
        """Keep only the latest: a peer chooses how many there are, and layers are alike."""
        view, cut = self.arrays.views.get(number), self.cuts.get(number)
        if view is None and cut is None:
            return None
        spec = self.arrays.specs[number]
        if (key := (spec.shape, spec.itemsize, id(view), id(cut))) != self._latest[0]:
            self._latest = key, layout_of(spec.shape, spec.itemsize, view, cut)
        return self._latest[1]

    def is_exposed(self) -> bool:
        """Say whether the peer knows where some of the bytes are, and may yet READ them."""
        return self.answer is None and (self.has_homes or any(self.leases.values()))

    def wake(self) -> None:
        """Tell the loan's task that the peer wants nothing more."""
        if self.granting is not None:
            self.granting.cancel()
        self.changes.notify()


class Lender:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._headers = session.headers
        self._loans: dict[int, _Loan] = {}
        self._latest = 0
        self._credit = wire.CREDIT
        self._credit_changes = Signal()
        self._credit_line = anyio.Lock(fast_acquire=True)
        self._waiting_for_credit = 0
        self._selected = 0
        self._tickets: set[int] = set()

    async def send(
        self,
        activity: Activity,
        arrays: Arrays,
        role: Role = Role.PLAIN,
        call: int = 0,
        on_offer: Callable[[int], None] | None = None,
    ) -> None:
        """Offer the activity's header and ``arrays``. ``on_offer`` hears the offer's number."""
        await self._session.loop.checkpoint_if_cancelled()
        if role is Role.REPLY:
            await self._headers.wait_for_room()
        header, structure, tree = activity.header, arrays.structure, arrays.tree
        if not is_loan(structure, len(arrays.specs)):
            body = OfferBody(header, structure, (), tree=tree, role=role, call=call)
            await self._offer(body, on_offer)
            if not await self._headers.flush():
                raise self._session.error()
            await cancel_shielded_checkpoint()
            return
        activity.nbytes = sum([spec.nbytes for spec in arrays.specs])
        is_short = activity.nbytes <= LONGEST_INLINE and not arrays.views
        # Inline bytes use up credit, and must not crowd out offers that have none.
        is_inline = is_short and (role is Role.REPLY or self._credit > wire.CREDIT // 2)
        is_copied = (is_inline or self._session.rings is not None) and arrays.is_on_host()
        pins, held = self._session.pins.hold(arrays.buffers, writing=False, needed=not is_copied)
        try:
            # The offer goes at once, to keep its place in the order. While a GPU is still writing
            # the arrays, it leaves out where they are, and the peer has to ask.
            work = None if arrays.work is None or arrays.work.is_done() else arrays.work
            homes = self._homes(arrays, pins) if held and work is None else {}
            data = arrays.joined() if is_copied and is_inline else None
            described = arrays.specs, arrays.views, homes, ties_of(arrays), tree
            can_be_pulled = is_copied and not is_inline
            body = OfferBody(header, structure, *described, role, call, data, can_be_pulled)
            if not is_copied and (zones := self._session.rails.nearness.zones(arrays.buffers)):
                body = body._replace(zones=zones)
            loan = _Loan(arrays, pins, activity, has_homes=bool(homes))
            await self._lend(await self._offer(body, on_offer), loan, work)
        finally:
            if held:
                await let_go(held)

    def _homes(self, arrays: Arrays, pins: list[Pin | None]) -> dict[int, list[Place[int]]]:
        """Return where the arrays are, for each NIC that has them all pinned."""
        homes = {}
        for rail in self._session.rails.all:
            device = rail.route.nic.device
            places: list[Place[int]] = []
            for buffer, pin in zip(arrays.buffers, pins, strict=True):
                if pin is not None and device in pin.remotes:
                    address, rkey = pin.remotes[device]
                    places.append((rkey, address + buffer.address - pin.start, False))
                elif buffer.size:
                    break
                else:
                    places.append((0, 0, False))
            else:
                homes[rail.route.own_number] = places
        return homes

    async def _offer(self, offer: OfferBody, on_offer: Callable[[int], None] | None) -> int:
        """Post an offer, after any that are waiting for credit, and return its number."""
        body = encode_offer(offer)
        # If replies needed credit, two ends whose calls had used it up would wait for each other.
        cost = 0 if offer.role is Role.REPLY else wire.cost_of(body)
        if cost and (self._waiting_for_credit or self._credit < cost):
            self._waiting_for_credit += 1
            try:
                async with self._credit_line:
                    while self._credit < cost and not self._session.has_ended:
                        await self._credit_changes.wait()
            finally:
                self._waiting_for_credit -= 1
        if self._session.has_ended:
            raise self._session.error()
        self._headers.post(wire.OFFER, self._latest + 1, body)
        self._credit -= cost
        self._latest += 1
        if on_offer is not None:
            on_offer(self._latest)
        return self._latest

    async def _lend(self, number: int, loan: _Loan, work: QueuedWork | None) -> None:
        self._loans[number] = loan
        loan.activity.waiting_for = "the arrays to be read"
        try:
            while loan.answer is None and not self._session.has_ended:
                if loan.spent:
                    await loan.spent.pop().aclose()
                elif loan.pulled:
                    with anyio.CancelScope() as loan.granting:
                        await self._push(number, loan, loan.pulled)
                    loan.granting = None
                elif loan.wants and work is not None and not work.is_done():
                    await work.pause()
                elif loan.wants:
                    with anyio.CancelScope() as loan.granting:
                        await self._grant(loan, *loan.wants.popleft())
                    loan.granting = None
                else:
                    await self._session.sleep_on(loan.changes)
            if loan.answer == wire.DECLINE:
                what = "the peer declined the arrays, or its read did not finish"
                raise self._session.refusal(loan.reason, what)
            if loan.answer == wire.TAKEN:
                return
            if self._session.has_ended:
                raise self._session.error()
            self._headers.post(wire.CONFIRM, number)
        except BaseException:
            if loan.answer != wire.DECLINE:
                self._headers.post(wire.WITHDRAW, number)
                await self._stop_reads(loan)
            raise
        finally:
            del self._loans[number]
            self._selected -= loan.selected
            self._close_tickets(loan)
            if leases := [*loan.spent, *filter(None, loan.leases.values())]:
                async with AsyncExitStack() as stack:
                    for lease in leases:
                        stack.push_async_callback(lease.aclose)

    async def _push(self, number: int, loan: _Loan, pieces: Pieces) -> None:
        rings = self._session.rings
        assert rings is not None
        memory = LocalArrays(loan.arrays.buffers, loan.pins, loan.layout_of, {})
        while True:
            # Each chunk costs a message. But a loan that is alone needs several, so that both ends
            # can copy at once.
            size = loan.activity.nbytes
            most = max(size // 4, _SHORTEST_CHUNK) if len(self._loans) == 1 else size
            with await rings.room(most) as room:
                piece = pieces.take(len(room))
                memory.copy(piece, room, unpack=False)
            rings.send(number, size_of(piece))
            if not pieces:
                return
            await self._session.loop.checkpoint()

    async def _stop_reads(self, loan: _Loan) -> None:
        """See that no READ reaches a withdrawn loan's memory once this ends, however it ends."""
        session = self._session
        if not (served := list(session.rails.served)):
            return
        try:
            # This is as long as a reader waits for its READs before it gives up their connection.
            seconds = session.rails.all[0].route.options.close_timeout
            await wait_for_peer(
                None,
                seconds,
                lambda: session.has_ended or not loan.is_exposed(),
                loan.changes.wait,
                shield=True,
            )
        finally:
            # asyncio's Task.cancel() goes through the shield, and ends up here too.
            if loan.is_exposed():
                await session.rails.cut(served)

    async def _grant(self, loan: _Loan, ticket: int, rail: Rail, spans: list[Span]) -> None:
        device = await self._session.devices.open(rail.route.nic)
        lease = Lease(
            device,
            LocalArrays(loan.arrays.buffers, loan.pins, loan.layout_of, {}),
            rail,
            incoming=False,
        )
        try:
            size, places = await lease.place(spans)
        except BaseException:
            loan.spent.append(lease)
            raise
        loan.leases[ticket] = lease
        remotes = {region: region.remote for region in {region for region, _, _ in places}}
        granted = [
            (remotes[region].rkey, remotes[region].address + offset, packed)
            for region, offset, packed in places
        ]
        self._headers.post(wire.GRANT, ticket, wire.encode_grant(size, granted))

    # A message about an unknown loan has crossed its withdrawal, and is ignored.

    def on_select(self, number: int, body: bytes) -> None:
        if (loan := self._loans.get(number)) is not None:
            if (
                loan.selected
                or loan.leases
                or loan.pulled is not None
                or self._selected + len(body) > _MOST_SELECTED
            ):
                raise ProtocolError("it selected twice, too late or too much")
            loan.cuts = decode_select(body, loan.arrays.specs, loan.arrays.views)
            loan.selected = len(body)
            self._selected += len(body)

    def on_pull(self, number: int, body: bytes) -> None:
        if (loan := self._loans.get(number)) is not None:
            if loan.pulled is not None or any(each.view is None for each in loan.arrays.buffers):
                raise ProtocolError("it pulled twice, or pulled a GPU's memory")
            loan.pulled = Pieces(decode_pull(body, loan.size_of))
            loan.changes.notify()

    def on_taken(self, number: int, body: bytes) -> None:
        if (loan := self._loans.get(number)) is not None:
            loan.answer = loan.answer or wire.TAKEN
            self._count(loan, body)
            loan.wake()

    def on_progress(self, number: int, body: bytes) -> None:
        if (loan := self._loans.get(number)) is not None:
            self._count(loan, body)

    def _count(self, loan: _Loan, body: bytes) -> None:
        moved = max(int.from_bytes(body), loan.activity.moved)
        self._session.bytes_sent += moved - loan.activity.moved
        loan.activity.note_progress(moved)

    def on_want(self, number: int, body: bytes) -> None:
        if (loan := self._loans.get(number)) is not None:
            ticket, rail, spans = wire.decode_want(body, loan.size_of)
            is_full = len(self._tickets) == _MOST_TICKETS_IN_ALL
            is_open = ticket in self._tickets or ticket in loan.leases
            if is_open or is_full or len(loan.leases) == wire.MOST_TICKETS:
                raise ProtocolError("it used a ticket twice, or too many at once")
            self._tickets.add(ticket)
            loan.tickets.add(ticket)
            loan.wants.append((ticket, self._session.rails.get(rail), spans))
            loan.leases[ticket] = None
            loan.changes.notify()

    def on_release(self, number: int, body: bytes) -> None:
        if (loan := self._loans.get(number)) is not None:
            if (lease := loan.leases.pop(ticket := int.from_bytes(body), None)) is None:
                raise ProtocolError("it released what had not been granted")
            self._tickets.discard(ticket)
            loan.tickets.discard(ticket)
            # The loan's task may be waiting for this very room in a bounce buffer.
            lease.put_room_back()
            loan.spent.append(lease)
            loan.changes.notify()

    def on_done(self, number: int, body: bytes) -> None:
        if (loan := self._loans.get(number)) is not None:
            loan.answer = loan.answer or wire.DONE
            self._count(loan, body)
            loan.wake()

    def on_decline(self, number: int, body: bytes) -> None:
        if (loan := self._loans.get(number)) is not None:
            loan.answer, loan.reason = wire.DECLINE, loan.reason or body
            self._close_tickets(loan)
            loan.wake()

    def _close_tickets(self, loan: _Loan) -> None:
        self._tickets -= loan.tickets
        loan.tickets.clear()

    def on_return(self, credit: int, body: bytes) -> None:
        self._credit += credit
        if self._credit > wire.CREDIT:
            raise ProtocolError("it returned more credit than was used")
        self._credit_changes.notify()

    def on_end(self) -> None:
        self._credit_changes.notify()
        for loan in self._loans.values():
            loan.wake()
