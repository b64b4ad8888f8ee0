"""Decode's end: keeping a lease while its request waits, and then loading the blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from ..transfer import Agent, Peer
from ._cache import Cache
from ._protocol import Address, Message, Rank, Terms, Ticket

_RENEWALS_PER_LEASE = 4
#: In seconds. Nothing waits for a release, so it can wait long for a prefill to thaw.
_RELEASE_TIMEOUT = 60


class Load(NamedTuple):
    #: How many of the request's blocks decode has already.
    skipped: int
    #: Where those after them go.
    blocks: list[int]


class Claim:
    """A request's ticket, and its load once the scheduler has found room for that."""

    load: Load

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.has_load = anyio.Event()

    def start(self, load: Load) -> None:
        self.load = load
        self.has_load.set()


class Borrower:
    def __init__(self, agent: Agent, cache: Cache, tasks: TaskGroup, timeout: float) -> None:
        self._agent = agent
        self._cache = cache
        self._tasks = tasks
        self._timeout = timeout
        self._peers: dict[Address, Peer] = {}
        self._connecting: WeakValueDictionary[Address, anyio.Lock] = WeakValueDictionary()
        #: A request for several samples is several requests here, all with one ticket.
        self._claims: Counter[Ticket] = Counter()

    async def borrow(self, claim: Claim) -> None:
        """Return when the blocks are loaded. However this ends, nothing more is written to them."""
        ticket, stall = claim.ticket, anyio.CancelScope()
        sources = dict(self._sources(ticket))

        def note_progress(_: int) -> None:
            stall.deadline = anyio.current_time() + self._timeout

        self._claims[ticket] += 1
        try:
            with stall:
                async with anyio.create_task_group() as tasks:
                    for rank, heads in sources.items():
                        tasks.start_soon(self._borrow_from, claim, rank, heads, note_progress)
                    await claim.has_load.wait()
                    note_progress(0)
                return
            raise TimeoutError(f"prefill sent nothing within load_timeout, {self._timeout:g} s")
        finally:
            self._claims[ticket] -= 1
            if not self._claims[ticket]:
                del self._claims[ticket]
                # Decode's own blocks must not wait for a prefill that may be frozen.
                for rank in sources:
                    self._tasks.start_soon(self._release, ticket, ticket.workers[rank.number])

    def _sources(self, ticket: Ticket) -> Iterator[tuple[Rank, range]]:
        """Yield prefill's ranks with the heads to read from each: none, if they are repeats."""
        cache, size = self._cache, len(ticket.workers)
        wanted = cache.rank.share_of(cache.heads)
        start = wanted.start
        for number in cache.rank.share_of(size):
            rank = Rank(number, size)
            stop = min(rank.share_of(cache.heads).stop, wanted.stop)
            yield rank, range(start, stop)
            start = stop

    async def _borrow_from(
        self, claim: Claim, rank: Rank, heads: range, progress: Callable[[int], None]
    ) -> None:
        cache, lease, address = self._cache, claim.ticket.lease, claim.ticket.workers[rank.number]
        peer = await self._peer_at(address)
        renewal = Message(False, address.instance, lease, cache.rank).encode()
        terms = Terms.decode((await peer.call(renewal)).header)
        terms.check(cache.traits)

        async def keep_renewing() -> None:
            while True:
                await anyio.sleep(terms.seconds / _RENEWALS_PER_LEASE)
                await peer.call(renewal)

        def among_those_of(owner: Rank) -> slice:
            first = owner.share_of(cache.heads).start
            return slice(heads.start - first, heads.stop - first)

        async with anyio.create_task_group() as renewing:
            renewing.start_soon(keep_renewing)
            await claim.has_load.wait()
            skipped, blocks = claim.load
            if heads:
                pages = cache.pages(blocks, among_those_of(cache.rank))
                select = slice(skipped, skipped + len(blocks)), slice(None), among_those_of(rank)
                async with await peer.fetch(lease.name, wait=False) as offer:
                    await offer.read_into(pages, select=select, progress=progress)
            renewing.cancel_scope.cancel()

    async def _release(self, ticket: Ticket, address: Address) -> None:
        message = Message(True, address.instance, ticket.lease, self._cache.rank)
        # Whatever keeps this from prefill, the lease runs out there.
        with anyio.move_on_after(_RELEASE_TIMEOUT), suppress(Exception):
            await (await self._peer_at(address)).send(message.encode())

    async def _peer_at(self, address: Address) -> Peer:
        # Keyed by the instance too, so that a prefill which has restarted gets a new connection.
        async with self._connecting.setdefault(address, anyio.Lock()):
            if address not in self._peers:
                self._peers[address] = await self._agent.connect(address.host, address.port)
                self._tasks.start_soon(self._forget_when_closed, address)
            return self._peers[address]

    async def _forget_when_closed(self, address: Address) -> None:
        await self._peers[address].wait_closed()
        await anyio.aclose_forcefully(self._peers.pop(address))
