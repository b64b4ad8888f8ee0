"""The reads that need no rail: the sender has copied the bytes, or copies them when it is asked.

It does so only while it lends them. So once all have come, they are right, and unlike READs they
need no confirming.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

from ..._util.copying import copy
from .._arrays.matching import Match
from .._protocol import wire
from .._protocol.offers import OfferBody, encode_pull, encode_select
from .._protocol.spans import Pieces, Span, size_of
from .._protocol.wire import ProtocolError
from .borrowing import Borrowed, Borrower
from .leases import LocalArrays


def read_inline(offer: OfferBody, match: Match, memory: LocalArrays, spans: list[Span]) -> None:
    """Copy the arrays out of the offer itself."""
    assert offer.data is not None
    data = memoryview(offer.data)
    starts = list(accumulate([spec.nbytes for spec in offer.specs], initial=0))
    for span in spans:
        number, start, length = span
        packed = data[starts[number] : starts[number + 1]]
        if (route := match.routes.get(number)) is not None and route.source is not None:
            whole, packed = packed, memoryview(bytearray(length))
            copy(whole, route.source, start, packed, unpack=False)
        memory.copy([span], packed, unpack=True)


async def read_shared(
    borrower: Borrower,
    borrowed: Borrowed,
    match: Match,
    memory: LocalArrays,
    spans: list[Span],
    count: Callable[[int], None],
) -> bool:
    """Have the sender copy whole arrays into its ring. Say whether they all came.

    Each chunk is copied out as soon as it is heard of, by the task that hears from the peer. So the
    ring never waits for a program, and one read cannot hold up another.
    """
    session, pieces, left = borrower.session, Pieces(spans), size_of(spans)
    errors: list[Exception] = []

    def sink(chunk: memoryview) -> None:
        nonlocal left
        if size_of(piece := pieces.take(len(chunk))) != len(chunk):
            raise ProtocolError("it sent more through its ring than was asked for")
        try:
            memory.copy(piece, chunk, unpack=True)
            session.bytes_read_shared += len(chunk)
            count(len(chunk))
            left -= len(chunk)
        except Exception as error:
            errors.append(error)
        if errors or not left:
            borrowed.sink = None
            borrowed.changes.notify()

    if not left:
        await session.loop.checkpoint()
        return True
    # On asyncio, a wait that the peer's answer ends at once would miss an earlier cancellation.
    await session.loop.checkpoint_if_cancelled()
    assert session.rings is not None
    if session.has_ended:
        return False
    if cuts := {number: route.cut for number, route in match.routes.items() if route.cut}:
        session.headers.post(wire.SELECT, borrowed.number, encode_select(cuts), more=True)
    session.rings.ask_for_window()
    session.headers.post(wire.PULL, borrowed.number, encode_pull([span[0] for span in spans]))
    borrowed.sink = sink
    try:
        while borrowed.sink is not None and not (borrowed.is_withdrawn or session.has_ended):
            await session.sleep_on(borrowed.changes)
    finally:
        borrowed.sink = None
        # A TAKEN or a DECLINE follows, unless the loan has ended.
        session.rings.free(at_once=True, more=not left and borrowed.is_lent)
    if errors:
        raise errors.pop()
    return not left
