"""The receiver's half: the offers that have arrived, and the notices that concern them."""

from __future__ import annotations

from collections import OrderedDict
from functools import partial

import anyio
from anyio.lowlevel import checkpoint

from ..._util.layout import Structure
from ..._util.loop_thread import scheduler
from ..._util.signals import Signal
from .._arrays.spans import Place, Span
from .._protocol import wire
from .._protocol.wire import ProtocolError
from .session import Session

#: Credit goes back in steps of this, which leaves the sender enough for the longest offer.
_CREDIT_STEP = wire.CREDIT // 8


class Borrowed:
    """An offer's arrays, from when the program receives it until it is read or declined."""

    __slots__ = ("changes", "is_confirmed", "is_withdrawn", "number", "reading")

    def __init__(self, number: int) -> None:
        self.number = number
        self.is_withdrawn = False
        self.is_confirmed = False
        #: Around the READs, so that a withdrawal or the peer's loss can stop them.
        self.reading: anyio.CancelScope | None = None
        self.changes = Signal()

    def interrupt(self) -> None:
        if self.reading is not None:
            self.reading.cancel()
        self.changes.notify()


class _Want:
    __slots__ = ("grant", "granted", "spans")

    grant: tuple[int, list[Place[int]]]

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.granted = anyio.Event()


class Borrower:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._headers = session.headers
        #: Offers stay encoded until they are received, so that credit bounds their memory.
        self._inbox: OrderedDict[int, bytes] = OrderedDict()
        self._arrivals = Signal()
        self._line = anyio.Lock(fast_acquire=True)
        self._latest = 0
        self._unreturned = 0
        self._owed = 0
        self._borrowed: dict[int, Borrowed] = {}
        self._call_soon = scheduler()
        self._wants: dict[int, _Want] = {}
        self._latest_ticket = 0

    @property
    def is_ready(self) -> bool:
        """Whether ``take`` has an offer to return or an end to raise."""
        return bool(self._inbox) or self.session.has_ended

    async def wait(self) -> None:
        """Return once ``is_ready``, to one task at a time."""
        async with self._line:
            if self.is_ready:
                await checkpoint()
            while not self.is_ready:
                await self._arrivals.wait()

    def take(self) -> tuple[wire.OfferBody, Borrowed | None]:
        session = self.session
        if session.is_closed or not self._inbox:
            raise session.error() if session.is_closed or session.cause else anyio.EndOfStream
        number, data = self._inbox.popitem(last=False)
        self._return_credit(data)
        try:
            offer = wire.decode_offer(data)
        except ProtocolError:
            # The offers behind it would arrive with a gap before them.
            self._inbox.clear()
            raise
        if offer.structure is Structure.NONE:
            return offer, None
        borrowed = self._borrowed[number] = Borrowed(number)
        return offer, borrowed

    def _return_credit(self, offer: bytes) -> None:
        self._owed += len(offer) + wire.OFFER_COST
        if self._owed >= _CREDIT_STEP:
            self._headers.post(wire.RETURN, self._owed)
            self._unreturned -= self._owed
            self._owed = 0

    async def want(
        self, borrowed: Borrowed, rail: int, spans: list[Span]
    ) -> tuple[int, int, list[Place[int]]]:
        """Ask where some spans are. Return the ticket, the bytes granted and their places."""
        self._latest_ticket = ticket = self._latest_ticket + 1
        want = self._wants[ticket] = _Want(spans)
        try:
            self._headers.post(wire.WANT, borrowed.number, wire.encode_want(ticket, rail, spans))
            await want.granted.wait()
        finally:
            del self._wants[ticket]
        return ticket, *want.grant

    def release(self, borrowed: Borrowed, ticket: int) -> None:
        self._headers.post(wire.RELEASE, borrowed.number, wire.TICKET.pack(ticket))

    def finish(self, borrowed: Borrowed) -> None:
        """Forget an offer, and decline it unless it has been read."""
        if self._borrowed.pop(borrowed.number, None) and not borrowed.is_confirmed:
            self._headers.post(wire.DECLINE, borrowed.number)

    def finish_soon(self, borrowed: Borrowed) -> None:
        """As ``finish``, for a finalizer, which may run in any thread and amid any other code."""
        self._call_soon(partial(self.finish, borrowed))

    def on_offer(self, number: int, body: bytes) -> None:
        self._unreturned += len(body) + wire.OFFER_COST
        if number <= self._latest or self._unreturned > wire.CREDIT:
            raise ProtocolError("it sent an offer with an old number, or without credit")
        self._latest = number
        self._inbox[number] = body
        self._arrivals.notify()

    def on_withdraw(self, number: int, body: bytes) -> None:
        # The sender waits to hear that no READ is in flight. A read says so when it has stopped.
        if (data := self._inbox.pop(number, None)) is not None:
            self._return_credit(data)
            self._headers.post(wire.DECLINE, number)
        elif (borrowed := self._borrowed.get(number)) is not None:
            borrowed.is_withdrawn = True
            if borrowed.reading is None:
                self.finish(borrowed)
            else:
                self.session.rails.reset_failures()
            borrowed.interrupt()

    def on_grant(self, ticket: int, body: bytes) -> None:
        if (want := self._wants.get(ticket)) is not None:
            want.grant = wire.decode_grant(body, want.spans)
            want.granted.set()

    def on_confirm(self, number: int, body: bytes) -> None:
        if (borrowed := self._borrowed.get(number)) is not None:
            borrowed.is_confirmed = True
            borrowed.changes.notify()

    def on_end(self) -> None:
        if self.session.is_closed:
            self._inbox.clear()
        self._arrivals.notify()
        for borrowed in self._borrowed.values():
            borrowed.interrupt()
