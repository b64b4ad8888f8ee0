"""One rank's links to the others, and the news of failures and departures that they carry.

There are three kinds of link. The control links join rank 0 to every other rank, and rank 0 passes
on what it hears, so news reaches all. Links for collectives, and the program's own, are made when
they are first needed.

Links for collectives are always read, so that no subgroup's unread messages hold up another's. What
bounds them is the sender's credit. A rank that leaves says goodbye on those and on its control
links, and waits for the answers. By then each other end has seen all its messages, and has objected
to any that it disputes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from .._util.signals import Signal
from ..transfer import Agent, Offer, Peer
from . import _wire as wire
from ._rendezvous import Meeting, refuse_join
from ._wire import Failure, Goodbye, GroupError, Names

#: In seconds. A rank that fails drops its links, so the news of why gets this long to arrive.
_NEWS_DELAY = 0.5
#: Loans and probes take no credit, so there is room for those too. Only a rank that ignores its
#: credit gets this far, and its link is then left unread.
_MOST_HELD = 2 * wire.CREDIT
_CREDIT_STEP = wire.CREDIT // 8


class Message(NamedTuple):
    step: wire.Step
    #: The loan, unless all is in the header.
    offer: Offer | None
    cost: int


class Node:
    #: Hears of each message about a collective, with the rank that sent it.
    on_step: Callable[[int, Message], None]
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
        #: The ranks that have said goodbye. That may overtake their last messages.
        self.departures: dict[int, Goodbye] = {}
        #: The ranks from which nothing more will come.
        self.gone: set[int] = set()
        #: By rank, what may yet be sent there in headers.
        self.credit: defaultdict[int, int] = defaultdict(lambda: wire.CREDIT)
        #: By rank, the cost of its messages that are yet to be taken.
        self.held: Counter[int] = Counter()
        self._owed: Counter[int] = Counter()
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
        #: The links for collectives that have not ended, and the rank at the other end of each.
        self._open_links: dict[Peer, int] = {}
        self._open_control_links = set(meeting.links.values())
        #: While this rank is leaving: its goodbye, and the links on which that awaits an answer.
        self._goodbye: bytes | None = None
        self._unanswered: set[Peer] = set()
        self._has_reported = False

    def start(self) -> None:
        for rank, link in self._control.items():
            self.tasks.start_soon(self._listen, rank, link)
        self.tasks.start_soon(self._accept)

    def check(self) -> None:
        if self.is_closed:
            raise anyio.ClosedResourceError("the group is closed")
        if self.failure is not None:
            raise self.report(self.failure)

    def report(self, failure: Failure) -> GroupError:
        """Return the group's failure as an error that the program is about to see."""
        self._has_reported = True
        return failure.error()

    def raise_unseen_disagreement(self) -> None:
        """A call that only sends returns at once, so there may have been none left to raise it."""
        if self.failure is not None and self.failure.is_disagreement and not self._has_reported:
            raise self.failure.error()

    def fail(self, failure: Failure) -> None:
        """Break the group, and tell every rank that has a link with this one."""
        if self.failure is None and (not self.is_closed or self._goodbye is not None):
            self.failure = failure
            self.tell(self._all_links, wire.encode_failure(failure))
            self.on_news()
            self.changes.notify()

    async def wait_for_cause(self) -> None:
        """Give news of an earlier failure time to come, before a rank is blamed."""
        await self._wait_for_news(lambda: self.failure is not None)

    async def _blame_unless_left(self, rank: int, what: str) -> None:
        """Blame a rank that no collective is known to need, and which was thus free to leave."""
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
            # A rank that is closing may take the first attempt, and then hang up.
            for _ in range(2):
                try:
                    await (await self.link_to(rank)).send(header)
                except ConnectionRefusedError:
                    # While rank 0 is there, it tells what has become of the others.
                    if rank in self.departures or 0 in self.departures:
                        await self._note_if_gone(rank)
                except (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
                    continue
                return

        self.tasks.start_soon(send)

    async def _note_if_gone(self, rank: int) -> None:
        await self.wait_for_cause()
        if rank not in self._open_links.values():
            self.gone.add(rank)
            self.on_news()

    async def leave(self, goodbye: Goodbye) -> None:
        """Say goodbye, and wait for the answers, and until all that is to be told is on its way."""
        if self.failure is None:
            self._goodbye = wire.encode_goodbye(self.rank, goodbye)
            self._unanswered.update(self._open_links, self._open_control_links)
            self.tell(self._all_links, self._goodbye)
        self.is_closed = True
        self.on_news()
        self.changes.notify()
        try:
            while self._telling or (self._unanswered and self.failure is None):
                await self.changes.wait()
        finally:
            self._goodbye = None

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
        self._open_links[link] = rank
        if self.failure is not None:
            self.tell([link], wire.encode_failure(self.failure))
        elif self._goodbye is not None:
            self._unanswered.add(link)
            self.tell([link], self._goodbye)
        self.tasks.start_soon(self._listen, rank, link)

    async def _accept(self) -> None:
        with suppress(anyio.BrokenResourceError):
            async for link in self._agent:
                self.tasks.start_soon(self._admit, link)

    async def _admit(self, link: Peer) -> None:
        size = len(self._addresses)
        # Whatever else connects to this port is no rank, and no reason to fail. There is no time
        # limit: it has proven the secret, and either end may compute on its loop for long.
        with suppress(Exception):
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
                while not is_control and self.held[rank] >= _MOST_HELD:
                    await self.changes.wait()
                offer = await link.receive()
                if is_control or (header := offer.header)[0] == wire.NOTICE:
                    self._on_notice(rank, link, wire.decode_notice(offer.header))
                else:
                    loan, cost = offer if offer.specs else None, len(header) + wire.STEP_COST
                    self.on_step(rank, Message(wire.decode_step(header), loan, cost))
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
        self._open_control_links.discard(link)
        self._note_answer(link)
        if not is_control:
            del self._open_links[link]
            await self._note_if_gone(rank)

    def _note_answer(self, link: Peer) -> None:
        self._unanswered.discard(link)
        self.changes.notify()

    def taken(self, rank: int, message: Message) -> None:
        """Stop counting a message as held, and give back any credit that it took."""
        step, offer, cost = message
        if (held := self.held[rank]) >= _MOST_HELD:
            self.changes.notify()
        self.held[rank] = held - cost
        if offer is None and step.kind == wire.DATA:
            self._owed[rank] = owed = self._owed[rank] + cost
            if owed >= _CREDIT_STEP:
                self.tell([self.links[rank]], wire.encode_notice("credit", bytes=owed))
                self._owed[rank] = 0

    def _on_notice(self, sender: int, link: Peer, notice: dict[str, Any]) -> None:
        """Kinds that a later version may add are ignored."""
        if notice["kind"] == "failure":
            self.fail(wire.decode_failure(notice))
        elif notice["kind"] == "credit":
            self.credit[sender] += int(notice["bytes"])
        elif notice["kind"] == "call me":
            self.tasks.start_soon(self._call_back, sender)
        elif notice["kind"] == "farewell":
            self._note_answer(link)
        elif notice["kind"] == "left":
            if (rank := int(notice["rank"])) not in self.departures:
                self._on_goodbye(rank, wire.decode_goodbye(notice))
            # One that rank 0 only passes on needs no answer. If the group has broken, the news of
            # that is the answer.
            if rank == sender and self.failure is None:
                self.tell([link], wire.encode_notice("farewell"))

    def _on_goodbye(self, rank: int, goodbye: Goodbye) -> None:
        if not 0 <= rank < len(self._addresses):
            raise ValueError(f"there is no rank {rank}")
        self.departures[rank] = goodbye
        # Once rank 0 has said goodbye itself, it would not wait for a busy rank to take this.
        if self.rank == 0 and not self.is_closed:
            others = [link for each, link in self._control.items() if each not in self.departures]
            self.tell(others, wire.encode_goodbye(rank, goodbye))
        if goodbye.last is not None:
            self.on_step(rank, Message(goodbye.last, None, 0))
        self.on_news()
        self.changes.notify()
