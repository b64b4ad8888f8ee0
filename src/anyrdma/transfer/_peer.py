"""Another agent, and the task that hears from it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self, final

import anyio
from anyio.abc import AsyncResource
from anyio.lowlevel import checkpoint

from .. import RdmaError
from .._util.describing import describe
from .._util.peer_log import PeerLog, logger
from .._util.scopes import open_task_group
from ._loans.borrowing import Borrower
from ._loans.calling import Caller
from ._loans.lending import Lender
from ._loans.session import DeclinedError, Session
from ._loans.watching import Activity, TransferStatistics
from ._offer import Offer, header_bytes
from ._protocol import wire
from ._protocol.offers import MOST_ARRAYS, Role
from ._protocol.wire import ProtocolError
from ._publishing import Publications, encode_name
from ._rails.rails import RailStatistics

_CHUNK = 1 << 20
_NO_CREDIT = "earlier offers to be received"


@dataclass(frozen=True, slots=True)
class PeerStatistics:
    """What :meth:`Peer.statistics` returns."""

    #: Its host and port.
    address: str
    #: The bytes of arrays that it has read from this end, and that this end has read from it.
    bytes_sent: int
    bytes_read: int
    #: The offers that have arrived, and are yet to be received.
    offers_waiting: int
    #: What is under way.
    transfers: tuple[TransferStatistics, ...]
    rails: tuple[RailStatistics, ...]
    #: Whether arrays go through shared memory, which leaves the rails unused.
    shared_memory: bool
    #: How many of ``bytes_read`` have come that way.
    bytes_read_shared: int


@final
class Peer(AsyncResource, anyio.TypedAttributeProvider):
    """Another agent. :meth:`Agent.connect` and :meth:`Agent.accept` make it.

    Any number of tasks may use it at once. ``async for`` yields its offers until it disconnects.
    ``extra`` gives the attributes of the stream that carries the headers.
    """

    def __init__(self, session: Session, publications: Publications, close_timeout: float) -> None:
        self._session = session
        self._close_timeout = close_timeout
        self._lender = lender = Lender(session)
        self._borrower = borrower = Borrower(session)
        self._caller = Caller(lender, borrower)
        self._publications = publications
        #: How many arrays are lent in answer to its fetches.
        self._fetched = 0
        self._log = PeerLog()
        borrower.on_fetch = self._on_fetch
        self._handlers: dict[int, Callable[[int, bytes], None]] = {
            wire.OFFER: borrower.on_offer,
            wire.WITHDRAW: borrower.on_withdraw,
            wire.GRANT: borrower.on_grant,
            wire.CONFIRM: borrower.on_confirm,
            wire.RETURN: lender.on_return,
            wire.SELECT: lender.on_select,
            wire.TAKEN: lender.on_taken,
            wire.PROGRESS: lender.on_progress,
            wire.REFUSE: self._caller.on_refuse,
            wire.WANT: lender.on_want,
            wire.RELEASE: lender.on_release,
            wire.DONE: lender.on_done,
            wire.DECLINE: lender.on_decline,
            wire.JOIN: session.rails.on_join,
            wire.JOINING: session.rails.on_joining,
        }
        if session.rings is not None:
            self._handlers[wire.PULL] = lender.on_pull
            self._handlers[wire.FILLED] = borrower.on_filled
            self._handlers[wire.FREED] = session.rings.on_freed
            self._handlers[wire.WINDOW] = session.rings.on_window
        #: Cancelling the first closes the stream gracefully, and the second aborts it.
        self._listening, self._living = anyio.CancelScope(), anyio.CancelScope()
        self._finished = anyio.Event()
        #: Why headers that were sent may not have arrived, until ``aclose`` has raised it.
        self._loss: anyio.BrokenResourceError | None = None
        #: Whether the program has taken it or sent to it, and so has to hear of a loss.
        self._is_owned = True

    async def send(self, header: Any, arrays: Any = None) -> None:
        """Send up to 1 MiB of bytes, and lend ``arrays`` until the peer has read them.

        However this ends, the arrays may then be changed. Cancelling withdraws the offer. A header
        alone returns once it is posted.

        :param arrays: a buffer, an array or a tensor; or :class:`Pages`; or sequences and mappings
            of those, which may nest, and also hold numbers, strings and ``None``
        :raises DeclinedError: if the peer declines them, or its read fails or is cancelled
        :raises ~anyio.BrokenResourceError: if the peer disconnects or is lost
        """
        try:
            self._session.owner.check_caller()
            data, lent = header_bytes(header), describe(arrays)
        finally:
            # These may be temporary views, which a traceback would keep alive.
            del header, arrays
        self._is_owned = True
        with lent, Activity(self._session.watch, "send", data, _NO_CREDIT) as activity:
            await self._lender.send(activity, lent)

    async def call(self, header: Any, arrays: Any = None) -> Offer:
        """Send as :meth:`send` does, and return the offer with which the peer replies.

        Any number may be under way. Cancelling one cancels its handler, and declines a late reply.

        :raises RemoteError: if the handler in the peer's :meth:`Agent.serve` raises
        :raises DeclinedError: if the peer declines the call, or drops it
        """
        try:
            self._session.owner.check_caller()
            data, lent = header_bytes(header), describe(arrays)
        finally:
            del header, arrays
        with lent, Activity(self._session.watch, "call", data, _NO_CREDIT) as activity:
            return Offer(self, *await self._caller.call(activity, lent, Role.CALL))

    async def fetch(self, name: str, *, wait: bool = True) -> Offer:
        """Return a new offer of what the peer has published as ``name``, once it has.

        :raises DeclinedError: if it has not, and ``wait`` is false
        """
        self._session.owner.check_caller()
        data, role = header_bytes(encode_name(name)), Role.FETCH if wait else Role.FETCH_NOW
        with Activity(self._session.watch, "fetch", data, _NO_CREDIT) as activity:
            return Offer(self, *await self._caller.call(activity, describe(None), role))

    def _on_fetch(self, number: int, data: bytes) -> None:
        offer = Offer(self, *self._borrower.open(number, data))
        offer._borrowed.handling = anyio.CancelScope()
        self._session.rails.tasks.start_soon(self._answer_fetch, offer, wire.cost_of(data))

    async def _answer_fetch(self, offer: Offer, cost: int) -> None:
        name, table, reason = offer.header, self._publications, "the publication was closed"
        assert offer._borrowed.handling is not None
        try:
            with offer._borrowed.handling:
                if offer._body.role == Role.FETCH and name not in table.by_name:
                    await table.wait_for(name)
                if (publication := table.by_name.get(name)) is None:
                    reason = f"nothing is published as {name.decode(errors='replace')!r}"
                elif self._fetched + (count := len(publication._arrays.specs)) > MOST_ARRAYS:
                    reason = f"over {MOST_ARRAYS} arrays would have been fetched and not yet read"
                else:
                    self._fetched += count
                    try:
                        await publication._lend(offer._reply)
                    finally:
                        self._fetched -= count
        except (
            RdmaError,
            ValueError,
            anyio.BrokenResourceError,
            anyio.ClosedResourceError,
        ) as error:
            reason = str(error)
            # Once the reply has gone, the peer hears only that it was withdrawn.
            if offer._has_replied and not (
                isinstance(error, DeclinedError) or self._session.has_ended
            ):
                self._log.log(
                    logging.WARNING,
                    "lending %r to the peer at %s failed: %s",
                    name,
                    self._session.name,
                    reason,
                )
        finally:
            offer._finish(wire.encode_reason(reason))
            self._borrower.return_credit(cost)

    async def receive(self) -> Offer:
        """Return the next offer. Cancelling loses none.

        :raises ~anyio.EndOfStream: once the peer has disconnected, and all its offers are taken
        :raises ~anyio.BrokenResourceError: likewise, if it was lost
        """
        self._session.owner.check_caller()
        await self._borrower.wait()
        return self._take()

    def _take(self) -> Offer:
        offer, cost = self._take_on_credit()
        self._borrower.return_credit(cost)
        return offer

    def _take_on_credit(self) -> tuple[Offer, int]:
        try:
            body, borrowed, cost = self._borrower.take()
        except ProtocolError as error:
            self._end(error)
            raise self._session.error() from error
        return Offer(self, body, borrowed), cost

    def statistics(self) -> PeerStatistics:
        """Say what has moved, and what is under way."""
        session = self._session
        return PeerStatistics(
            session.name,
            session.bytes_sent,
            session.bytes_read,
            self._borrower.waiting,
            # The blocking peer asks from another thread, for which making a list is atomic.
            tuple([each.statistics() for each in list(session.watch.activities)]),
            session.rails.statistics(),
            session.rings is not None,
            session.bytes_read_shared,
        )

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return self._session.headers.stream.extra_attributes

    async def wait_closed(self) -> None:
        """Wait until either end has closed, or the peer is lost."""
        await self._finished.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Offer:
        try:
            return await self.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            raise StopAsyncIteration from None

    async def aclose(self) -> None:
        """End all transfers with the peer, and disconnect once the headers sent have arrived.

        :raises ~anyio.BrokenResourceError: if some may not have, as a stream's ``aclose`` does
        """
        if self._finished.is_set():
            self._close()
            await checkpoint()
        else:
            self._session.owner.check_caller()
            self._close()
            try:
                await self._finished.wait()
            except BaseException:
                self._living.cancel()
                raise
        loss = self._loss if self._has_unreported_loss else None
        self._loss = None
        if loss is not None:
            raise loss

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        if exc_type is None or issubclass(exc_type, anyio.EndOfStream):
            await self.aclose()
        else:
            # A program that failed must not look to its peer like one that had finished.
            await anyio.aclose_forcefully(self)

    def _close(self) -> None:
        self._session.is_closed = True
        self._end(None)

    def _end(self, cause: BaseException | None) -> None:
        session = self._session
        if not session.has_ended:
            session.has_ended, session.cause = True, cause
            (self._listening if cause is None else self._living).cancel()
        self._lender.on_end()
        self._borrower.on_end()
        self._caller.on_end()

    async def _run(self) -> None:
        """Serve the peer until it ends. Nothing that goes wrong here reaches the agent."""
        session = self._session
        try:
            with self._living:
                async with open_task_group() as session.rails.tasks:
                    session.rails.tasks.start_soon(session.headers.write)
                    with self._listening:
                        await self._listen()
                    session.rails.tasks.start_soon(session.headers.discard_input)
                    with anyio.move_on_after(self._close_timeout) as flushing:
                        await session.headers.flush()
                    session.rails.tasks.cancel_scope.cancel()
                if flushing.cancelled_caught:
                    raise anyio.BrokenResourceError(
                        f"the peer at {session.name} did not take all within Options.close_timeout"
                    )
                await session.rails.aclose()
                await session.headers.stream.aclose()
                self._note_unsent()
            if session.cause is not None:
                self._note_unsent()
        except anyio.BrokenResourceError as error:
            self._loss = error.with_traceback(None)
        except Exception as error:
            if not session.has_ended:
                logger.exception("serving the peer at %s failed unexpectedly", session.name)
            self._end(error)
        finally:
            if not session.has_ended:
                self._close()
            session.headers.shut()
            session.watch.stop()
            try:
                with anyio.CancelScope(shield=True):
                    await session.rails.aclose()
                    await anyio.aclose_forcefully(session.headers.stream)
            finally:
                session.close_rings()
                self._finished.set()

    def _note_unsent(self) -> None:
        """Record a loss if the stream has ended with headers still in it."""
        if self._session.headers.stream.statistics().bytes_unsent:
            self._loss = anyio.BrokenResourceError(
                f"the peer at {self._session.name} was lost before it had all that was sent"
            )

    @property
    def _has_unreported_loss(self) -> bool:
        return self._loss is not None and self._is_owned and not self._session.has_reported

    async def _listen(self) -> None:
        headers, deframer = self._session.headers, wire.Deframer()
        try:
            while True:
                for kind, number, body in deframer.feed(await headers.stream.receive(_CHUNK)):
                    if kind not in self._handlers:
                        raise ProtocolError(
                            "it greeted twice, or wrongly expects memory to be shared"
                        )
                    self._handlers[kind](number, body)
                headers.check_backlog()
        except anyio.EndOfStream:
            headers.shut()
            self._end(None)
        except (anyio.BrokenResourceError, ProtocolError) as error:
            self._end(error.with_traceback(None))

    def __repr__(self) -> str:
        session = self._session
        state = "closed" if session.is_closed else "ended" if session.has_ended else "open"
        return f"<Peer at {session.name}, {state}>"
