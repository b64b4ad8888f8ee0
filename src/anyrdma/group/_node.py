"""One rank's links to the others, and the news of failures and departures that they carry.

There are three kinds of link. The control links join rank 0 to every other rank, and rank 0 passes
on what it hears, so news reaches all. Links for collectives, and the program's own, are made when
they are first needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from .._util.signals import Signal
from ..transfer import Agent, Offer, Peer
from . import _wire as wire
from ._rendezvous import Meeting, refuse_join
from ._wire import Failure, Names

#: In seconds. A rank that fails drops its links, so the news of why gets this long to arrive.
_NEWS_DELAY = 0.5
#: Past this many early messages from a rank, its link is left unread, which holds the rank back.
_MOST_EARLY = 1024


class Node:
    #: Hears of each message about a collective, with the rank that sent it.
    on_step: Callable[[int, wire.Step, Offer], None]
    #: Hears when the group breaks, or a rank leaves.
    on_news: Callable[[], None]

    def __init__(
        self, agent: Agent, rank: int, names: Names, meeting: Meeting, tasks: TaskGroup
    ) -> None:
        self.rank = rank
        self.names = names
        self.tasks = tasks
        self.failure: Failure | None = None
        self.is_closed = False
        #: For each rank that has left, how many collectives it had done in each context.
        self.departures: dict[int, dict[str, int]] = {}
        #: By rank, the messages that have arrived and are yet to be taken.
        self.early: defaultdict[int, int] = defaultdict(int)
        self.changes = Signal()
        self._agent = agent
        self._addresses = meeting.addresses
        self._control = meeting.links
        #: The link on which this rank sends to each other one. The other may use a second.
        self.links: dict[int, Peer] = {}
        self._all_links = list(meeting.links.values())
        self._dialing: defaultdict[tuple[int, str], anyio.Lock] = defaultdict(anyio.Lock)
        self._own_links: dict[int, Peer] = {}
        self._telling = 0

    def start(self) -> None:
        for rank, link in self._control.items():
            self.tasks.start_soon(self._listen, rank, link)
        self.tasks.start_soon(self._accept)

    def check(self) -> None:
        if self.is_closed:
            raise anyio.ClosedResourceError("the group is closed")
        if self.failure is not None:
            raise self.failure.error()

    def fail(self, failure: Failure) -> None:
        """Break the group, and tell every rank that has a link with this one."""
        if self.failure is None and not self.is_closed:
            self.failure = failure
            self.tell(self._all_links, wire.encode_failure(failure))
            self.on_news()
            self.changes.notify()

    async def blame(self, rank: int, what: str) -> None:
        """Break the group because of ``rank``, unless news of an earlier cause comes first."""
        await self._wait_for_news(lambda: self.failure is not None)
        self.fail(self.names.blame(rank, what))

    async def _blame_unless_left(self, rank: int, what: str) -> None:
        """As :meth:`blame`, when no collective awaits the rank, which was thus free to leave."""
        await self._wait_for_news(lambda: self.failure is not None or rank in self.departures)
        if rank not in self.departures:
            self.fail(self.names.blame(rank, what))

    async def _wait_for_news(self, has_come: Callable[[], bool]) -> None:
        with anyio.move_on_after(_NEWS_DELAY):
            while not has_come():
                await self.changes.wait()

    def tell(self, links: list[Peer], header: bytes) -> None:
        async def send(link: Peer) -> None:
            try:
                with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    await link.send(header)
            finally:
                self._telling -= 1
                self.changes.notify()

        self._telling += len(links)
        for link in links:
            self.tasks.start_soon(send, link)

    def tell_rank(self, rank: int, header: bytes) -> None:
        """Send a header in the background, connecting if need be."""

        async def send() -> None:
            with suppress(OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
                await (await self.link_to(rank)).send(header)

        self.tasks.start_soon(send)

    async def leave(self, counts: dict[str, int]) -> None:
        """Say goodbye, and wait until all that there is to tell is on its way."""
        if self.failure is None:
            self.tell(self._all_links, wire.encode_notice("left", rank=self.rank, counts=counts))
        self.is_closed = True
        self.on_news()
        self.changes.notify()
        while self._telling:
            await self.changes.wait()

    async def link_to(self, rank: int) -> Peer:
        async with self._dialing[rank, "link"]:
            if rank not in self.links:
                link = await self._connect(rank)
                await link.send(wire.encode_notice("link", rank=self.rank))
                self._adopt(rank, link)
        return self.links[rank]

    async def own_link_to(self, rank: int) -> Peer:
        """Return the program's link. So that there is only one, the higher rank makes it."""
        if rank < self.rank:
            await self._dial_own(rank)
        elif rank not in self._own_links:
            await (await self.link_to(rank)).send(wire.encode_notice("call me"))
        while rank not in self._own_links:
            self.check()
            if rank not in self.departures:
                await self.changes.wait()
                continue
            # The news may have overtaken a link on which the rank sent its last messages.
            await self._wait_for_news(lambda: rank in self._own_links)
            if rank not in self._own_links:
                raise self.names.blame(rank, "has left the group").error()
        return self._own_links[rank]

    async def _dial_own(self, rank: int) -> None:
        async with self._dialing[rank, "peer"]:
            if rank not in self._own_links:
                # Once the other rank has this link, it must not be lost to a cancellation.
                link = await self._connect(rank)
                with anyio.CancelScope(shield=True):
                    await link.send(wire.encode_notice("peer", rank=self.rank))
                self._own_links[rank] = link

    async def _call_back(self, rank: int) -> None:
        try:
            await self._dial_own(rank)
        except (OSError, anyio.BrokenResourceError) as error:
            what = f"cannot be reached from rank {self.names[self.rank]}: {error}"
            await self._blame_unless_left(rank, what)

    async def _connect(self, rank: int) -> Peer:
        """Try until the rank answers, which it cannot while it computes on its event loop.

        The collective that needs the link limits this wait, with the group's timeout.
        """
        while True:
            with suppress(TimeoutError):
                return await self._agent.connect(*self._addresses[rank])
            self.check()

    def _adopt(self, rank: int, link: Peer) -> None:
        self.links.setdefault(rank, link)
        self._all_links.append(link)
        if self.failure is not None:
            self.tell([link], wire.encode_failure(self.failure))
        self.tasks.start_soon(self._listen, rank, link)

    async def _accept(self) -> None:
        with suppress(anyio.BrokenResourceError):
            async for link in self._agent:
                self.tasks.start_soon(self._admit, link)

    async def _admit(self, link: Peer) -> None:
        size = len(self._addresses)
        # Whatever else connects to this port is no rank, and no reason to fail.
        with suppress(Exception), anyio.move_on_after(60):
            notice = wire.decode_notice((await link.receive()).header)
            kind, rank = notice["kind"], int(notice["rank"])
            # A rank may already be trying to join the next group. Without an answer it tries again.
            may_be_next = rank in self.departures or self.failure is not None
            if (
                kind == "join"
                and not may_be_next
                and (failure := refuse_join(notice, size, range(size), self.names))
            ):
                await link.send(wire.encode_failure(failure))
            elif kind == "link" and 0 <= rank < size:
                self._adopt(rank, link)
                return
            elif kind == "peer" and self.rank < rank < size and rank not in self._own_links:
                self._own_links[rank] = link
                self.changes.notify()
                return
        await link.aclose()

    async def _listen(self, rank: int, link: Peer) -> None:
        is_control = self._control.get(rank) is link
        try:
            while True:
                while not is_control and self.early[rank] >= _MOST_EARLY:
                    await self.changes.wait()
                offer = await link.receive()
                if offer.header[0] == wire.NOTICE:
                    self._on_notice(rank, wire.decode_notice(offer.header))
                else:
                    self.on_step(rank, wire.decode_step(offer.header), offer)
        except (anyio.EndOfStream, anyio.BrokenResourceError) as error:
            # If a link was made just as its rank left, the rank closes it without a goodbye.
            if is_control or not isinstance(error, anyio.EndOfStream):
                await self._blame_unless_left(rank, f"was lost: {str(error) or 'it disconnected'}")
        except anyio.ClosedResourceError:
            pass
        except (ValueError, TypeError, LookupError) as error:
            self.fail(
                self.names.blame(rank, f"sent rank {self.names[self.rank]} nonsense: {error}")
            )

    def taken(self, rank: int) -> None:
        self.early[rank] -= 1
        if self.early[rank] == _MOST_EARLY - 1:
            self.changes.notify()

    def _on_notice(self, sender: int, notice: dict[str, Any]) -> None:
        """Kinds that a later version may add are ignored."""
        if notice["kind"] == "failure":
            self.fail(wire.decode_failure(notice))
        elif notice["kind"] == "call me":
            self.tasks.start_soon(self._call_back, sender)
        elif notice["kind"] == "left" and (rank := int(notice["rank"])) not in self.departures:
            counts = {str(context): int(count) for context, count in dict(notice["counts"]).items()}
            if not 0 <= rank < len(self._addresses):
                raise ValueError(f"there is no rank {rank}")
            self.departures[rank] = counts
            if self.rank == 0:
                others = [
                    link for each, link in self._control.items() if each not in self.departures
                ]
                self.tell(others, wire.encode_notice("left", rank=rank, counts=counts))
            self.on_news()
            self.changes.notify()
