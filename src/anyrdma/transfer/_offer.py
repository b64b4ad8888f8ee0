"""What a peer has sent."""

from __future__ import annotations

from operator import index
from typing import Any, Self, final

import anyio
from anyio.lowlevel import checkpoint

from .._util.describing import describe
from .._util.layout import Arrays, Spec
from .._util.tensors import mark_written
from .._util.ties import repeats_in
from ._arrays.matching import allocate, arrange, match
from ._loans.borrowing import Borrowed, Borrower
from ._loans.reading import read
from ._protocol.wire import OfferBody

DEFAULT_MAX_BYTES = 1 << 30


@final
class Offer:
    """A header, and perhaps arrays that the sender lends until they are read or declined.

    :meth:`Peer.receive` makes it. If it is unread, it is declined at the end of an ``async with``
    block, or when it is garbage collected.
    """

    def __init__(self, borrower: Borrower, body: OfferBody, borrowed: Borrowed | None) -> None:
        self._borrower = borrower
        self._body = body
        self._borrowed = borrowed
        self._is_reading = False
        self._is_over = False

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

    async def read_into(self, arrays: Any, partial: bool = False) -> None:
        """Fill ``arrays``, which have the structure of the sender's, and end the offer.

        However this ends, nothing more is written to them. Unless it returns, they hold a mix of
        their old bytes and the lent ones, and the offer counts as declined.

        :param partial: whether a mapping may have only some of the sender's names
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
            await self._read(destination, partial)

    async def read(self, max_bytes: int = DEFAULT_MAX_BYTES) -> Any:
        """Return new NumPy arrays, in the structure of the sender's. See :meth:`read_into`.

        Where NumPy lacks a dtype, such as ``bfloat16``, the bits come as unsigned integers.

        :raises ValueError: if they would take more than ``max_bytes``. The offer is still open.
        """
        self._check_open()
        if self.nbytes > index(max_bytes):
            raise ValueError(
                f"the offer has {self.nbytes} bytes, and max_bytes is {max_bytes}; raise that, "
                f"or use read_into"
            )
        structure, specs = self._body.structure, self._body.specs
        arrays = arrange(structure, specs, allocate(structure, specs))
        with describe(arrays) as destination:
            # They were made to fit, though a dtype or an order may go by another name here.
            destination.specs, destination.are_apart = list(specs), True
            await self._read(destination, False)
        return arrays

    async def _read(self, destination: Arrays, partial: bool) -> None:
        body, borrowed = self._body, self._borrowed
        numbers = match(body.structure, body.specs, destination, partial)
        repeats = repeats_in(destination, numbers, body.ties, body.paging is not None)
        mark_written(destination.tensors)
        self._is_reading = True
        try:
            if borrowed is None:
                await checkpoint()
            else:
                await read(self._borrower, borrowed, body, destination, numbers, repeats)
        finally:
            self._is_reading = False
            self._finish()
            mark_written(destination.tensors)

    async def decline(self) -> None:
        """Tell the sender that the arrays will not be read, unless they have been."""
        self._borrower.session.owner.check_caller()
        if self._is_reading:
            raise anyio.BusyResourceError("reading")
        self._finish()
        await checkpoint()

    def _finish(self) -> None:
        if not self._is_over and self._borrowed is not None:
            self._borrower.finish(self._borrowed)
        self._is_over = True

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
        if not self._is_reading:
            self._finish()

    def __del__(self) -> None:
        if not self._is_over and self._borrowed is not None:
            self._borrower.finish_soon(self._borrowed)

    def __repr__(self) -> str:
        return f"<Offer of {len(self._body.specs)} arrays, {self.nbytes} bytes>"
