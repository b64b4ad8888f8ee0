"""The registered buffer that a connection's short unregistered data is copied through."""

from __future__ import annotations

from collections import OrderedDict
from typing import Final

import anyio

from ..._util.signals import Signal
from ..memory.regions import MemoryRegion
from .private_memory import register_until_end
from .queue_pair import ManagedQueuePair

#: Up to this many bytes, copying is cheaper than pinning.
LONGEST_COPY: Final = 64 * 1024
#: The buffer is lent in runs of cells, and has room for two of the longest copies.
_CELL = 256
_CELLS = 2 * LONGEST_COPY // _CELL


class Loan:
    """A run of cells, from when it is asked for."""

    __slots__ = ("cells", "count", "offset")

    def __init__(self, length: int) -> None:
        self.count = -(-length // _CELL)
        #: A bit for each cell that has been granted.
        self.cells = 0
        self.offset = 0


class BounceBuffer:
    """Is registered once, and shared by any number of tasks. Those that find it full take turns.

    That cannot block them for longer than the send queue would: it completes in order, and the
    requests that hold the cells are ahead of theirs.
    """

    def __init__(self, qp: ManagedQueuePair) -> None:
        self.region: MemoryRegion = register_until_end(qp, _CELLS * _CELL)
        self._qp = qp
        #: A bit for each cell that is free.
        self._free = (1 << _CELLS) - 1
        self._waiting: OrderedDict[Loan, Signal] = OrderedDict()
        #: The loans that found the buffer full and have not been put back, and news of them.
        self.delayed: set[Loan] = set()
        self.changed = Signal()
        self._opening = anyio.Lock()

    async def take(self, loan: Loan, *, incoming: bool) -> None:
        """Wait until ``loan`` is granted. However this ends, the caller must ``put_back``."""
        qp = self._qp
        if loan.count and (self._waiting or not self._grant(loan)):
            self.delayed.add(loan)
            self._waiting[loan] = granted = Signal()
            await granted.wait()
        if incoming and qp.device.reads_need_remote_write and self.region._read_sink is None:
            # Without the lock, each of the first READs would register a second key for itself.
            async with self._opening:
                qp.check_usable()
                await qp.domain._open_for_reads([self.region])
        qp.check_usable()

    def put_back(self, loan: Loan) -> None:
        waiting = self._waiting
        waiting.pop(loan, None)
        self._free |= loan.cells
        while waiting and self._grant(first := next(iter(waiting))):
            waiting.pop(first).notify()
        if loan in self.delayed:
            self.delayed.remove(loan)
            self.changed.notify()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def _grant(self, loan: Loan) -> bool:
        # Each pass leaves the bits at which a run of at least ``length`` free cells starts.
        starts, length = self._free, 1
        while length < loan.count:
            more = min(length, loan.count - length)
            starts &= starts >> more
            length += more
        if not starts:
            return False
        first = (starts & -starts).bit_length() - 1
        loan.offset = first * _CELL
        loan.cells = ((1 << loan.count) - 1) << first
        self._free ^= loan.cells
        return True
