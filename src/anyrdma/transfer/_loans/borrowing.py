"""The receiver's half: the offers that have arrived, and the notices that concern them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import anyio

from ..._util.loop_thread import scheduler
from ..._util.signals import Signal, WaitingLine
from .._protocol import wire
from .._protocol.offers import OfferBody, Role, decode_offer, is_loan, role_of
from .._protocol.spans import Place, Span
from .._protocol.wire import ProtocolError, cost_of
from .session import Session

#: Credit goes back in steps of this, which leaves the sender enough for the longest offer.
_CREDIT_STEP = wire.CREDIT // 8


class Borrowed:
    """An offer that has been received, until its arrays and its call have both been answered."""

    __slots__ = (
        "changes",
        "handling",
        "is_called",
        "is_confirmed",
        "is_lent",
        "is_withdrawn",
        "number",
        "reading",
        "sink",
    )

    def __init__(self, number: int, *, is_lent: bool, is_called: bool) -> None:
        self.number = number
        #: Whether the sender waits to hear about its arrays, and whether it waits for a reply.
        self.is_lent = is_lent
        self.is_called = is_called
        #: Around the handler of a call, which is cancelled once nobody wants its reply.
        self.handling: anyio.CancelScope | None = None
        self.is_withdrawn = False
        self.is_confirmed = False
        #: Takes the chunks that come through shared memory.
        self.sink: Callable[[memoryview], None] | None = None
        #: Around the READs, so that a withdrawal or the peer's loss can stop them.
        self.reading: anyio.CancelScope | None = None
        self.changes = Signal()

    def interrupt(self) -> None:
        if self.reading is not None:
            self.reading.cancel()
        if self.handling is not None and self.is_called:
            self.handling.cancel()
        self.changes.notify()


class _Want:
    __slots__ = ("grant", "granted", "spans")

    grant: tuple[int, list[Place[int]]]

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.granted = anyio.Event()


class Borrower:
    #: These take the offers that the program does not receive. They get a number and a body.
    on_reply: Callable[[int, bytes, int], None]
    on_fetch: Callable[[int, bytes], None]

    def __init__(self, session: Session) -> None:
        self.session = session
        self._headers = session.headers
        #: Offers stay encoded until they are received, so that credit bounds their memory.
        self._inbox: OrderedDict[int, bytes] = OrderedDict()
        self._receivers = WaitingLine()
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

    @property
    def waiting(self) -> int:
        return len(self._inbox)

    async def wait(self) -> None:
        """Return once ``is_ready``. The caller takes the offer before it waits again."""
        if self.is_ready:
            await self.session.loop.checkpoint()
        while not self.is_ready:
            await self._receivers.wait(self.session.sleep_on)

    def take(self) -> tuple[OfferBody, Borrowed, int]:
        """Return the next offer, and the credit that the caller has to return for it."""
        session = self.session
        if session.is_closed or not self._inbox:
            raise session.error() if session.is_closed or session.cause else anyio.EndOfStream
        number, data = self._inbox.popitem(last=False)
        try:
            return *self.open(number, data), cost_of(data)
        except ProtocolError:
            # The offers behind it would arrive with a gap before them.
            self._inbox.clear()
            raise

    def open(self, number: int, data: bytes) -> tuple[OfferBody, Borrowed]:
        offer = decode_offer(data)
        is_lent = is_loan(offer.structure, len(offer.specs))
        is_called = offer.role not in (Role.PLAIN, Role.REPLY)
        borrowed = Borrowed(number, is_lent=is_lent, is_called=is_called)
        if is_lent or is_called:
            self._borrowed[number] = borrowed
        return offer, borrowed

    def return_credit(self, cost: int) -> None:
        self._owed += cost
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

    def end_loan(self, borrowed: Borrowed, reason: bytes = b"") -> None:
        """Decline an offer's arrays, unless they have been read."""
        if borrowed.is_lent and not borrowed.is_confirmed:
            self._headers.post(wire.DECLINE, borrowed.number, reason)
        borrowed.is_lent = False
        if not borrowed.is_called:
            self._borrowed.pop(borrowed.number, None)

    def end_call(self, borrowed: Borrowed) -> None:
        borrowed.is_called = False
        if not borrowed.is_lent:
            self._borrowed.pop(borrowed.number, None)

    def finish(self, borrowed: Borrowed, reason: bytes = b"") -> None:
        """Forget an offer, and decline whatever of it has not been answered."""
        self.end_loan(borrowed, reason)
        if borrowed.is_called:
            self._headers.post(wire.REFUSE, borrowed.number, reason)
            self.end_call(borrowed)

    def finish_soon(self, borrowed: Borrowed) -> None:
        """As ``finish``, for a finalizer, which may run in any thread and amid any other code."""
        self._call_soon(partial(self.finish, borrowed))

    def on_offer(self, number: int, body: bytes) -> None:
        role, call = role_of(body)
        self._unreturned += 0 if role == Role.REPLY else cost_of(body)
        if number <= self._latest or self._unreturned > wire.CREDIT:
            raise ProtocolError("it sent an offer with an old number, or without credit")
        self._latest = number
        if role == Role.REPLY:
            self.on_reply(number, body, call)
        elif role >= Role.FETCH:
            self.on_fetch(number, body)
        else:
            self._inbox[number] = body
            self._receivers.notify_one()

    def on_withdraw(self, number: int, body: bytes) -> None:
        # The sender waits to hear that no READ is in flight. A read says so when it has stopped.
        if (data := self._inbox.pop(number, None)) is not None:
            self.return_credit(cost_of(data))
            self._headers.post(wire.DECLINE, number)
        elif (borrowed := self._borrowed.get(number)) is not None:
            borrowed.is_withdrawn = True
            if borrowed.reading is None:
                self.end_loan(borrowed)
            else:
                self.session.rails.reset_failures()
            borrowed.interrupt()

    def on_grant(self, ticket: int, body: bytes) -> None:
        if (want := self._wants.get(ticket)) is not None:
            want.grant = wire.decode_grant(body, want.spans)
            want.granted.set()

    def on_filled(self, number: int, body: bytes) -> None:
        rings, borrowed = self.session.rings, self._borrowed.get(number)
        assert rings is not None
        with rings.chunk(body) as chunk:
            if borrowed is None or borrowed.sink is None:
                rings.free(at_once=True)
                return
            borrowed.sink(chunk)
        # A read that has had its last chunk frees that along with its answer.
        if borrowed.sink is not None:
            rings.free(at_once=False)

    def on_confirm(self, number: int, body: bytes) -> None:
        if (borrowed := self._borrowed.get(number)) is not None:
            borrowed.is_confirmed = True
            borrowed.changes.notify()

    def on_end(self) -> None:
        if self.session.is_closed:
            self._inbox.clear()
        self._receivers.notify_all()
        for borrowed in self._borrowed.values():
            borrowed.interrupt()
