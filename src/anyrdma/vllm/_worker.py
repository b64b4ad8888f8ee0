"""The connector's half in each worker. Transfers run on a thread, and a step only polls them."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import anyio
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorTransferResults,
)

from .._util.loop_thread import Call, LoopThread
from .._util.scopes import first_error
from ..transfer import Agent, AgentStatistics, Future, Pinned, open_agent
from ._borrowing import Borrower, Claim, Load
from ._cache import Cache
from ._lending import Lender
from ._protocol import Address, Lease, Ticket

logger = logging.getLogger("anyrdma.vllm")


@dataclass
class Orders(KVConnectorMetadata):
    """What the scheduler tells the workers in one step. They carry it out in this order."""

    leases: dict[Lease, list[int]] = field(default_factory=dict)
    #: By request. One whose ticket is of no use has the reason instead.
    claims: dict[str, Ticket | str] = field(default_factory=dict)
    loads: dict[str, Load] = field(default_factory=dict)
    #: The requests that have ended, or need nothing from prefill.
    drops: list[str] = field(default_factory=list)


class _Ends(NamedTuple):
    agent: Agent
    lender: Lender
    borrower: Borrower


@asynccontextmanager
async def _open_ends(
    cache: Cache, host: str, port: int | None, lease_duration: float, load_timeout: float
) -> AsyncIterator[_Ends]:
    # Polling would take the GIL from the thread that runs the model.
    async with open_agent(None if port is None else host, port, spin=0) as agent:
        lender = Lender(agent, cache, lease_duration)
        async with anyio.create_task_group() as tasks:
            if port is not None:
                await tasks.start(agent.serve, lender.handle)
            yield _Ends(agent, lender, Borrower(agent, cache, tasks, load_timeout))
            tasks.cancel_scope.cancel()


async def _refuse(reason: str) -> None:
    raise ValueError(reason)


def _reason_for(error: BaseException) -> str:
    error = first_error(error)
    return str(error) or type(error).__name__


class Worker:
    """With no port it does not listen, and so can only load."""

    def __init__(
        self, cache: Cache, host: str, port: int | None, lease_duration: float, load_timeout: float
    ) -> None:
        ends = partial(_open_ends, cache, host, port, lease_duration, load_timeout)
        self._thread = LoopThread(ends)
        self._agent, self._lender, self._borrower = self._thread.value
        self.address = (
            None if port is None else Address(host, self._agent.port, self._lender.instance)
        )
        self._cache = cache
        self._pinned: Pinned | None = None
        self._lent: dict[str, Future[None]] = {}
        self._claims: dict[str, Claim] = {}
        #: A request moves from the first to the second when vLLM starts to wait for its load.
        self._queued: dict[str, Future[None]] = {}
        self._loading: dict[str, Future[None]] = {}

    def pin(self) -> None:
        if self._pinned is None:
            self._pinned = Call(self._thread, self._agent.register, self._cache.layers).run()

    def unpin(self) -> None:
        if pinned := self._pinned:
            self._pinned = None
            Call(self._thread, pinned.aclose).run()

    def carry_out(self, orders: Orders) -> None:
        thread = self._thread
        for lease, blocks in orders.leases.items():
            self._lent[lease.request_id] = Call(thread, self._lender.lend, lease, blocks).start()
        for request_id, ticket in orders.claims.items():
            if isinstance(ticket, str):
                self._queued[request_id] = Call(thread, _refuse, ticket).start()
            else:
                claim = self._claims[request_id] = Claim(ticket)
                self._queued[request_id] = Call(thread, self._borrower.borrow, claim).start()
        for request_id, load in orders.loads.items():
            self._loading[request_id] = self._queued.pop(request_id)
            if request_id in self._claims:
                thread.call_soon(partial(self._claims.pop(request_id).start, load))
        for request_id in orders.drops:
            self._claims.pop(request_id, None)
            # vLLM keeps the blocks of a load until it is reported, which is once they are safe.
            if future := self._queued.pop(request_id, None) or self._loading.get(request_id):
                future.start_cancel()

    def results(self) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults(
            finished_sending={name for name, future in self._lent.items() if future.done()},
            finished_recving={name for name, future in self._loading.items() if future.done()},
        )
        for request_id in results.finished_sending:
            self._lent.pop(request_id).result()
        for request_id in results.finished_recving:
            future = self._loading.pop(request_id)
            if future.cancelled():
                results.failed_recving.add(request_id)
            elif error := future.exception():
                results.failed_recving.add(request_id)
                logger.error("cannot load request %s: %s", request_id, _reason_for(error))
        return results

    def statistics(self) -> AgentStatistics:
        return self._agent.statistics()

    def close(self) -> None:
        # A graceful close would wait for an engine that is frozen.
        self._thread.close(abort=True)
