"""What a peer has sent."""

from __future__ import annotations

from collections.abc import Callable
from operator import index
from typing import TYPE_CHECKING, Any, Self, final

import anyio
from anyio.lowlevel import checkpoint

from .._util.buffers import flat_view
from .._util.describing import describe
from .._util.layout import Arrays, Spec
from .._util.tensors import mark_written
from ._arrays.allocating import allocate, arrange
from ._arrays.matching import match
from ._loans.borrowing import Borrowed
from ._loans.reading import read
from ._loans.session import WithdrawnError
from ._loans.watching import Activity
from ._protocol import wire
from ._protocol.offers import LONGEST_HEADER, OfferBody, Role

if TYPE_CHECKING:
    from ._peer import Peer

DEFAULT_MAX_BYTES = 1 << 30


@final
class Offer:
    """A header, and perhaps arrays that the sender lends until they are read or declined.

    It comes from :meth:`Peer.receive`, or is the reply to a call or a fetch. What is unread or
    unanswered is declined at the end of an ``async with`` block, or when it is garbage collected.
    """

    def __init__(self, peer: Peer, body: OfferBody, borrowed: Borrowed) -> None:
        self._peer = peer
        self._borrower = peer._borrower
        self._body = body
        self._borrowed = borrowed
        self._is_replying = self._has_replied = False
        self._is_reading = False
        self._is_over = False

    @property
    def peer(self) -> Peer:
        """Who sent it."""
        return self._peer

    @property
    def expects_reply(self) -> bool:
        """Whether it is a call that is yet to be answered."""
        return self._borrowed.is_called

    @property
    def header(self) -> bytes:
        """What the sender passed."""
        return self._body.header

    @property
    def specs(self) -> tuple[Spec, ...]:
        """What each array is, in the sender's order."""
        return tuple(self._body.specs)

    @property
    def nbytes(self) -> int:
        """The size of all the arrays together."""
        return sum(spec.nbytes for spec in self._body.specs)

    async def read_into(
        self,
        arrays: Any,
        partial: bool = False,
        *,
        select: Any = None,
        cast: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> None:
        """Fill ``arrays``, which have the structure of the sender's, with any strides.

        However this ends, nothing more is written to them. Unless it returns, they hold a mix of
        their old bytes and the lent ones, and count as declined. If it does, the numbers and
        strings in their mappings and lists have become the sender's too.

        :param partial: whether a mapping may have only some of the sender's names
        :param select: the part to read of each array, as in indexing: slices and integers, and for
            the first dimension or for pages also a list of positions. A mapping gives one by key.
        :param cast: whether to convert to the destination's dtype
        :param progress: is given the number of bytes in each piece that arrives, as is tqdm's
            ``update``
        :raises ValueError: if they do not match, or share memory as the sender's do not. Nothing
            has moved, and the offer is still open.
        :raises RuntimeError: if a tensor is given other memory meanwhile
        :raises WithdrawnError: if the sender's ``send`` has ended, or does meanwhile
        :raises ~anyio.BrokenResourceError: if the peer is lost, or no rail reaches it
        """
        try:
            self._check_open()
            destination = describe(arrays)
        finally:
            # It may be a temporary view, which a traceback would keep alive.
            del arrays
        with destination:
            await self._read(destination, partial, select, cast, progress)

    async def read(
        self,
        max_bytes: int = DEFAULT_MAX_BYTES,
        *,
        like: str = "numpy",
        select: Any = None,
        progress: Callable[[int], object] | None = None,
    ) -> Any:
        """Return new arrays, in the structure of the sender's. See :meth:`read_into`.

        :param like: ``"numpy"`` or ``"torch"``. Where NumPy lacks a dtype, such as ``bfloat16``,
            the bits come as unsigned integers.
        :raises ValueError: if they would take more than ``max_bytes``. The offer is still open.
        """
        self._check_open()
        arrays, specs = allocate(self._body, select, like, index(max_bytes))
        result = arrange(self._body, arrays)
        with describe(result) as destination:
            # They were made to fit, though a dtype may go by another name here.
            destination.specs, destination.are_apart = specs, True
            await self._read(destination, False, select, False, progress)
        return result

    async def _read(
        self,
        destination: Arrays,
        partial: bool,
        select: Any,
        cast: bool,
        progress: Callable[[int], object] | None,
    ) -> None:
        body, borrower, borrowed = self._body, self._borrower, self._borrowed
        if progress is not None and not callable(progress):
            raise TypeError(
                f"progress must be a function, such as bar.update, not {type(progress).__name__}"
            )
        found = match(body, destination, partial, select, cast)
        mark_written(destination.tensors)
        self._is_reading = True
        try:
            if borrowed.is_lent or body.specs:
                watch = borrower.session.watch
                with Activity(watch, "read", body.header, "the arrays to arrive") as activity:
                    await read(borrower, borrowed, body, destination, found, activity, progress)
            else:
                await checkpoint()
        finally:
            self._is_reading, self._is_over = False, True
            borrower.end_loan(borrowed)
            mark_written(destination.tensors)
        for container, key, value in found.assignments:
            container[key] = value

    async def reply(self, header: Any, arrays: Any = None) -> None:
        """Answer a call, as with :meth:`Peer.send`. The call's own arrays, if unread, are declined.

        :raises WithdrawnError: if the caller is known to have cancelled. If it does so later, it
            declines the arrays.
        """
        try:
            self._check_unanswered()
            data, lent = header_bytes(header), describe(arrays)
        finally:
            del header, arrays
        with lent:
            await self._reply(data, lent)

    def _check_unanswered(self) -> None:
        self._borrower.session.owner.check_caller()
        if self._body.role != Role.CALL:
            raise RuntimeError("the offer is no call, so nobody waits for a reply; use peer.send")
        if self._is_replying:
            raise anyio.BusyResourceError("replying to")
        if not self._borrowed.is_called:
            raise anyio.ClosedResourceError("the call has been answered or declined already")
        if self._borrowed.is_withdrawn:
            raise WithdrawnError("the caller has cancelled its call")

    async def _reply(self, header: bytes, arrays: Arrays) -> None:
        borrower, borrowed = self._borrower, self._borrowed

        def on_offer(number: int) -> None:
            self._has_replied = True
            borrower.end_call(borrowed)
            if not self._is_reading:
                self._finish()

        self._is_replying = True
        try:
            with Activity(borrower.session.watch, "reply", header, "room to send") as activity:
                lender = self._peer._lender
                await lender.send(activity, arrays, Role.REPLY, borrowed.number, on_offer)
        finally:
            self._is_replying = False

    async def decline(self, reason: str = "") -> None:
        """Say that the arrays will not be read, nor a call answered, unless they have been.

        :param reason: goes into the sender's :exc:`DeclinedError`
        """
        self._borrower.session.owner.check_caller()
        if self._is_reading:
            raise anyio.BusyResourceError("reading")
        self._finish(wire.encode_reason(str(reason)))
        await checkpoint()

    def _finish(self, reason: bytes = b"") -> None:
        self._is_over = True
        self._borrower.finish(self._borrowed, reason)

    def _check_open(self) -> None:
        self._borrower.session.owner.check_caller()
        if self._is_reading:
            raise anyio.BusyResourceError("reading")
        if self._is_over:
            raise anyio.ClosedResourceError("the offer has been read or declined already")

    async def __aenter__(self) -> Self:
        self._borrower.session.owner.check_caller()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # There is no checkpoint, which could make a read that has succeeded look cancelled.
        # An exception that leaves a handler goes to the caller, in place of a bare refusal.
        is_served_error = any(exc_info) and self._borrowed.handling is not None
        if not self._is_reading and not is_served_error:
            self._finish()

    def __del__(self) -> None:
        if self._borrowed.is_lent or self._borrowed.is_called:
            self._borrower.finish_soon(self._borrowed)

    def __repr__(self) -> str:
        return f"<Offer of {len(self._body.specs)} arrays, {self.nbytes} bytes>"


def header_bytes(header: Any) -> bytes:
    try:
        if type(header) is not bytes:
            with flat_view(header) as view:
                header = view.tobytes()
    except TypeError:
        kind, header = type(header).__name__, None
        raise TypeError(
            f"the header must be bytes, not {kind}; encode it first, as with text.encode(). "
            f"Arrays and plain values go second: send(b'', arrays)"
        ) from None
    except BaseException:
        del header
        raise
    if len(header) > LONGEST_HEADER:
        raise ValueError(
            f"the header has {len(header)} bytes, and at most {LONGEST_HEADER} fit; "
            f"send the rest as an array"
        )
    return header  # type: ignore[no-any-return]
