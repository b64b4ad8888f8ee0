"""The caller's half of a call or a fetch: an offer, and the wait for the one that answers it."""

from __future__ import annotations

from contextlib import suppress

from ..._util.layout import Arrays
from ..._util.signals import Signal
from .._protocol import wire
from .._protocol.offers import OfferBody, Role
from .borrowing import Borrowed, Borrower
from .lending import Lender
from .session import DeclinedError, RemoteError
from .watching import Activity


class _Call:
    __slots__ = ("changes", "number", "refusal", "reply")

    def __init__(self) -> None:
        self.number = 0
        self.reply: tuple[OfferBody, Borrowed] | None = None
        self.refusal: bytes | None = None
        self.changes = Signal()


class Caller:
    def __init__(self, lender: Lender, borrower: Borrower) -> None:
        self._lender = lender
        self._borrower = borrower
        self._session = borrower.session
        #: Those that have had no answer, by the numbers of their offers.
        self._calls: dict[int, _Call] = {}
        borrower.on_reply = self._on_reply

    async def call(
        self, activity: Activity, arrays: Arrays, role: Role
    ) -> tuple[OfferBody, Borrowed]:
        session, call = self._session, _Call()

        def on_offer(number: int) -> None:
            call.number = number
            self._calls[number] = call

        try:
            # A handler may reply without reading the arrays. If it does not, a refusal follows.
            with suppress(DeclinedError, RemoteError):
                await self._lender.send(activity, arrays, role, on_offer=on_offer)
            activity.waiting_for = "a reply" if role is Role.CALL else "the name to be published"
            while call.reply is None:
                if call.refusal is not None:
                    raise session.refusal(call.refusal, "the peer dropped the call unanswered")
                if session.has_ended:
                    raise session.error()
                await call.changes.wait()
            return call.reply
        except BaseException:
            if self._calls.pop(call.number, None):
                session.headers.post(wire.WITHDRAW, call.number)
            elif call.reply is not None:
                self._borrower.finish(call.reply[1])
            raise

    def _on_reply(self, number: int, body: bytes, call_number: int) -> None:
        if (call := self._calls.get(call_number)) is None:
            self._session.headers.post(wire.DECLINE, number)
            return
        call.reply = self._borrower.open(number, body)
        del self._calls[call_number]
        call.changes.notify()

    def on_refuse(self, number: int, body: bytes) -> None:
        if (call := self._calls.pop(number, None)) is not None:
            call.refusal = body
            call.changes.notify()

    def on_end(self) -> None:
        for call in self._calls.values():
            call.changes.notify()
