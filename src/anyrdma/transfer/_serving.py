"""Running a handler for each of one peer's offers."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from traceback import format_exception_only
from typing import TypeAlias

import anyio
from anyio.abc import TaskGroup

from .._util.peer_log import PeerLog
from .._util.scopes import is_stray_cancellation
from ._loans.session import DeclinedError, WithdrawnError
from ._offer import Offer
from ._peer import Peer
from ._protocol import wire

Handler: TypeAlias = Callable[[Offer], Awaitable[object]]

_ENDINGS = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError)


async def serve(peer: Peer, handler: Handler, tasks: TaskGroup, log: PeerLog) -> None:
    """Return when the peer has ended, and all its offers have their tasks."""
    try:
        while True:
            await peer._borrower.wait()
            # The credit goes back only when the handler ends, which bounds the tasks of a peer.
            tasks.start_soon(_handle, handler, *peer._take_on_credit(), log)
    except _ENDINGS:
        pass


async def _handle(handler: Handler, offer: Offer, cost: int, log: PeerLog) -> None:
    borrowed, borrower = offer._borrowed, offer._borrower
    reason = wire.encode_reason("its server was stopped")
    try:
        with anyio.CancelScope() as borrowed.handling:
            if borrowed.is_withdrawn or borrower.session.has_ended:
                borrowed.interrupt()
            await handler(offer)
        what = "replying" if offer.expects_reply else "reading the arrays"
        reason = wire.encode_reason(f"its handler returned without {what}")
    except BaseException as error:
        if not (isinstance(error, Exception) or is_stray_cancellation(error)):
            raise
        text = "".join(format_exception_only(error)).strip()
        reason = wire.encode_reason(text, has_raised=True)
        level = logging.DEBUG if _is_the_peers_doing(error, offer) else logging.ERROR
        log.log(level, "the handler of an offer from %s raised", borrower.session.name, error=error)
    finally:
        # A handler may have left the reading to another task, which then ends the loan.
        if not offer._is_reading:
            offer._finish(reason)
        borrower.return_credit(cost)


def _is_the_peers_doing(error: BaseException, offer: Offer) -> bool:
    if isinstance(error, WithdrawnError):
        return offer._borrowed.is_withdrawn
    if isinstance(error, DeclinedError):
        return offer._has_replied
    return isinstance(error, _ENDINGS) and offer._borrower.session.has_ended
