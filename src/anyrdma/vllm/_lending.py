"""Prefill's end: lending a request's blocks until decode releases them, or their lease runs out."""

from __future__ import annotations

import logging
import secrets
from dataclasses import dataclass, field

import anyio

from .._util.signals import Signal
from ..transfer import Agent, Offer
from ._cache import Cache
from ._protocol import Lease, Message, Terms

logger = logging.getLogger("anyrdma.vllm")


@dataclass
class _Loan:
    scope: anyio.CancelScope
    #: Those of decode's ranks that have released it.
    released: set[int] = field(default_factory=set)


class Lender:
    def __init__(self, agent: Agent, cache: Cache, seconds: float) -> None:
        self.instance = secrets.token_hex(8)
        self._agent = agent
        self._cache = cache
        self._terms = Terms(seconds, cache.traits)
        self._loans: dict[Lease, _Loan] = {}
        self._latest_serial = 0
        self._turn = anyio.Lock()
        self._changes = Signal()

    async def lend(self, lease: Lease, blocks: list[int]) -> None:
        """Return when the blocks may be reused. Calls must start in the order of their serials."""
        async with self._turn:
            publication = await self._agent.publish(lease.name, self._cache.pages(blocks))
            loan = self._loans[lease] = _Loan(anyio.move_on_after(self._terms.seconds))
            self._latest_serial = lease.serial
            self._changes.notify()
        async with publication:
            with loan.scope:
                await anyio.sleep_forever()
            del self._loans[lease]
        if not loan.released:
            logger.warning(
                "freeing the blocks of request %s, whose lease no decode has renewed in %g s",
                lease.request_id,
                self._terms.seconds,
            )

    async def handle(self, offer: Offer) -> None:
        message = Message.decode(offer.header)
        if message.instance != self.instance:
            await offer.decline("it has restarted since it computed these blocks")
            return
        # The ticket leaves the scheduler a step before the workers hear of its lease.
        with anyio.move_on_after(self._terms.seconds):
            while self._latest_serial < message.lease.serial:
                await self._changes.wait()
        loan = self._loans.get(message.lease)
        if loan is None or loan.scope.cancel_called:
            await offer.decline(
                "it has freed these blocks, which were either loaded already or not asked for "
                f"within its kv_lease_duration of {self._terms.seconds:g} s"
            )
        elif message.is_release:
            loan.released.add(message.sender.number)
            if loan.released.issuperset(self._cache.rank.share_of(message.sender.size)):
                loan.scope.cancel()
        else:
            loan.scope.deadline = anyio.current_time() + self._terms.seconds
            await offer.reply(self._terms.encode())
