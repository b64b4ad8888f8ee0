"""One collective under way: its messages, and what keeps it from hanging.

Every message carries the sender's *signature*, which says what it takes the collective to be. A
rank that waits long sends its signature to the ranks that it waits for, so ranks that disagree find
out even if none of their messages meet. When its time runs out, it blames those ranks. One that is
waiting too, in that collective or any other, passes the blame on. So the error names the rank that
is really missing.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import anyio

from .._util.layout import Arrays
from .._util.patience import Countdown
from .._util.scopes import first_error, open_task_group
from .._util.signals import Signal
from .._util.timers import Timers
from ..transfer import DeclinedError, WithdrawnError
from . import _wire as wire
from ._node import Message, Node
from ._operands import clear_traceback, letting_go

#: Host memory as bytes, or else arrays that are always lent.
Data: TypeAlias = memoryview | list[Any] | Arrays
#: A collective's context, and its number there.
Key: TypeAlias = tuple[bytes, int]

#: How often a collective looks at its progress, in seconds. That costs less than setting a timer
#: anew for each message.
_TICK = 0.25
#: A rank that is blamed has this many seconds to answer. One that answers has so many such rounds
#: to find the rank that is really missing.
_ROUND, _ROUNDS = 1.0, 5
_SIGNATURES_KEPT = 2048
_CONTEXTS_IN_GOODBYE = 64


class Context:
    """A group's or a subgroup's numbered collectives. It lives only as long as that does."""

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.count = 0


class Contexts:
    """Hands each message, and all news of the group, to the collectives that it concerns."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.timers = Timers(anyio.current_time, shield=False)
        #: By the name of its context.
        self.running: dict[bytes, Collective] = {}
        #: Each collective's messages, by sender and tag. A probe's tag is None.
        self.inbox: dict[Key, dict[tuple[int, int | None], Message]] = {}
        self._live: WeakValueDictionary[bytes, Context] = WeakValueDictionary()
        self._used = 0
        #: The signatures of the latest collectives, for messages that come after they have ended.
        self._history: OrderedDict[Key, bytes] = OrderedDict()
        node.on_step, node.on_news = self._on_step, self._on_news

    def create(self, name: bytes) -> Context:
        self._live[name] = context = Context(name)
        return context

    def begin(self, context: Context, collective: Collective) -> None:
        if context.name in self.running:
            raise anyio.BusyResourceError("running a collective on")
        self.running[context.name] = collective
        self._used += not context.count
        context.count += 1
        self._history[collective.key] = collective.signature
        if len(self._history) > _SIGNATURES_KEPT:
            self._history.popitem(last=False)

    def goodbye(self) -> wire.Goodbye:
        counts = {name: context.count for name, context in self._live.items() if context.count}
        last = None
        for (name, number), signature in self._history.items():
            # Taking it out first puts the contexts in the order of their latest use.
            counts.pop(name, None)
            counts[name] = number + 1
            last = wire.Step(wire.PROBE, name, number, 0, signature, b"")
        counts = dict(list(counts.items())[-_CONTEXTS_IN_GOODBYE:])
        return wire.Goodbye(counts, len(counts) == self._used, last)

    def compare(self, own: bytes, sender: int, step: wire.Step) -> None:
        if step.signature != own:
            (one, first), (other, second) = sorted(
                [(self.node.rank, own), (sender, step.signature)]
            )
            names = self.node.names
            calls = f"rank {names[one]} called {_text(first)}, and rank {names[other]}"
            self.fail_for_disagreement(sender, f"{calls} {_text(second)}")

    def fail_for_disagreement(self, rank: int, how: str) -> None:
        names, (one, other) = self.node.names, sorted([self.node.rank, rank])
        message = f"ranks {names[one]} and {names[other]} disagree: {how}"
        self.node.fail(names.failure(message, one, other)._replace(is_disagreement=True))

    def _on_step(self, sender: int, message: Message) -> None:
        step = message.step
        key = step.context, step.number
        current = self.running.get(step.context)
        if current is not None and current.key != key:
            current = None
        own = self._history.get(key) if current is None else current.signature
        if (
            own is None
            and (context := self._live.get(step.context))
            and step.number < context.count
        ):
            # Its signature is forgotten. But it has ended, so it had no use for this rank's data.
            own = b"something else" if step.kind == wire.DATA else step.signature
        if own is not None:
            self.compare(own, sender, step)
        if step.kind == wire.PRESENT:
            if current is not None:
                current.present[sender] = step.payload
        elif step.kind == wire.BLAME:
            self._on_blame(sender, step, current, has_begun=own is not None)
        elif own is None or (current is not None and step.kind == wire.DATA):
            messages = self.inbox.setdefault(key, {})
            place = sender, step.tag if step.kind == wire.DATA else None
            if place not in messages:
                messages[place] = message
                self.node.held[sender] += message.cost
            if current is not None:
                current.changes.notify()

    def _on_blame(
        self, sender: int, step: wire.Step, current: Collective | None, *, has_begun: bool
    ) -> None:
        node, instead = self.node, b""
        if has_begun:
            waiting = [] if current is None else [current]
        elif self.running:
            # An earlier collective of that context is surely the reason. Otherwise any may be.
            earlier = self.running.get(step.context)
            waiting = list(self.running.values()) if earlier is None else [earlier]
            instead = waiting[0].signature
        else:
            what = f"did not call {_text(step.signature)} in time"
            node.fail(node.names.blame(node.rank, what, is_timeout=True))
            return
        node.tell_rank(sender, wire.encode_step(wire.PRESENT, *step[1:5], instead))
        for collective in waiting:
            collective.blame_others()

    def _on_news(self) -> None:
        for collective in list(self.running.values()):
            collective.check_departures()
            collective.changes.notify()
            if self.node.failure is not None or self.node.is_closed:
                collective.scope.cancel()


def _text(signature: bytes) -> str:
    return signature.decode(errors="replace")


class Collective:
    """What an algorithm uses. Its ranks are those of the group or subgroup."""

    def __init__(
        self,
        contexts: Contexts,
        context: Context,
        members: Sequence[int],
        rank: int,
        signature: str,
        patience: float,
    ) -> None:
        self.rank = rank
        self.size = len(members)
        self.scope = anyio.CancelScope()
        self.changes = Signal()
        #: The ranks that have answered our blame, and what each waits in, if not in this one.
        self.present: dict[int, bytes] = {}
        self.key = context.name, context.count
        self.signature = signature.encode()
        self._contexts = contexts
        self._node = contexts.node
        self._context = context
        self._members = members
        self._patience = patience
        #: The ranks that it waits for, once for each wait.
        self._awaited: list[int] = []
        self._probed: set[int] = set()
        self._has_progressed = self._is_blaming = False
        self._countdown: Countdown | None = None

    async def run(self, algorithm: Callable[..., Awaitable[None]], *arguments: object) -> None:
        node, contexts = self._node, self._contexts
        node.check()
        contexts.begin(self._context, self)
        contexts.timers.call_later(_TICK, self._tick)
        try:
            with self.scope:
                for (sender, _), message in contexts.inbox.get(self.key, {}).items():
                    contexts.compare(self.signature, sender, message.step)
                if node.departures:
                    self.check_departures()
                if self.size == 1:
                    await anyio.lowlevel.checkpoint()
                try:
                    await algorithm(self, *arguments)
                except BaseException as error:
                    clear_traceback(error)
                    raise
                if not self.scope.cancel_called:
                    return
        except BaseException as error:
            error = first_error(error)
            cancelled = isinstance(error, anyio.get_cancelled_exc_class())
            how = "was cancelled" if cancelled else f"raised {error!r}"
            node.fail(node.names.blame(node.rank, f"{how} in {_text(self.signature)}"))
            if not isinstance(error, Exception):
                raise
            try:
                node.check()
            except Exception as failure:
                raise failure from error
        finally:
            del contexts.running[self._context.name]
            contexts.timers.cancel(self._tick)
            self._stop_countdown()
            for (sender, _), message in contexts.inbox.pop(self.key, {}).items():
                node.taken(sender, message)
        node.check()

    def check_departures(self) -> None:
        for rank, goodbye in self._node.departures.items():
            if goodbye.rules_out(*self.key) and rank in self._members:
                self._blame_for_leaving(rank)

    def _blame_for_leaving(self, member: int) -> None:
        how = "left the group" if member in self._node.departures else "has left or was lost,"
        what = f"{how} without calling {_text(self.signature)}"
        self._node.fail(self._node.names.blame(member, what))

    def _header(self, kind: int, tag: int, payload: bytes | memoryview = b"") -> bytes:
        context, number = self.key
        return wire.encode_step(kind, context, number, tag, self.signature, payload)

    def _goes_inline(self, member: int, data: Data) -> bool:
        is_short = isinstance(data, memoryview) and len(data) <= wire.LONGEST_INLINE
        return is_short and self._node.credit[member] > 0

    async def send(self, rank: int, tag: int, data: Data) -> None:
        """Return once ``data`` may be changed. Only a loan waits for its receiver."""
        member, node = self._members[rank], self._node
        if member in node.departures:
            # Had it called this collective, it would have waited for the message.
            self._blame_for_leaving(member)
            await anyio.sleep_forever()
        self._awaited.append(member)
        # Nothing may wait before this, since exchange relies on the same answer.
        if self._goes_inline(member, data):
            assert isinstance(data, memoryview)
            header, loan = self._header(wire.DATA, tag, data), None
            node.credit[member] -= len(header) + wire.STEP_COST
        else:
            header, loan = self._header(wire.DATA, tag), data
        try:
            link = node.links.get(member) or await node.link_to(member)
            await link.send(header, loan)
        except (anyio.BrokenResourceError, DeclinedError, ConnectionError) as error:
            await self._give_up(member, error)
        self._progress(member)

    async def receive(self, rank: int, tag: int, data: Data) -> None:
        member, inbox = self._members[rank], self._contexts.inbox
        self._awaited.append(member)
        while (message := inbox.get(self.key, {}).pop((member, tag), None)) is None:
            if member in self._node.gone:
                self._blame_for_leaving(member)
            await self.changes.wait()
        self._node.taken(member, message)
        step, offer, _ = message
        sent = len(step.payload) if offer is None else offer.nbytes
        if isinstance(data, memoryview) and len(data) != sent:
            call, sender = _text(self.signature), self._node.names[member]
            text = f"in {call}, rank {sender} sent {sent} bytes where {len(data)} were expected"
            self._contexts.fail_for_disagreement(member, text)
            await anyio.sleep_forever()
        if offer is None:
            assert isinstance(data, memoryview)
            data[:] = step.payload
        else:
            try:
                await offer.read_into(data)
            except (anyio.BrokenResourceError, WithdrawnError) as error:
                await self._give_up(member, error)
        self._progress(member)

    async def exchange(self, to: int, out: Data, source: int, into: Data, tag: int) -> None:
        """Send and receive at once."""
        if self._goes_inline(self._members[to], out):
            await self.send(to, tag, out)
            await self.receive(source, tag, into)
            return
        async with open_task_group() as tasks:
            tasks.start_soon(letting_go(self.send), to, tag, out)
            await letting_go(self.receive)(source, tag, into)
        # On asyncio, a task group can end quietly although one of its tasks was cancelled.
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _give_up(self, member: int, error: Exception) -> None:
        node = self._node
        await node.wait_for_cause()
        if member in node.departures:
            self._blame_for_leaving(member)
        else:
            node.fail(
                node.names.blame(member, f"was lost to rank {node.names[node.rank]}: {error}")
            )
        # The failure has cancelled this collective.
        await anyio.sleep_forever()

    def _progress(self, member: int) -> None:
        self._awaited.remove(member)
        self._has_progressed, self._is_blaming = True, False
        self._stop_countdown()

    def _count_down(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._stop_countdown()
        self._countdown = Countdown(self._contexts.timers, None, seconds, on_expiry, _TICK)

    def _stop_countdown(self) -> None:
        if self._countdown is not None:
            self._countdown.cancel()
            self._countdown = None

    def _tick(self) -> None:
        self._contexts.timers.call_later(_TICK, self._tick)
        if self._has_progressed:
            self._has_progressed = False
            return
        for member in set(self._awaited) - self._probed:
            self._probed.add(member)
            self._node.tell_rank(member, self._header(wire.PROBE, 0))
        if self._countdown is None:
            # The tick that has just passed was silent too.
            self._count_down(max(self._patience - _TICK, _TICK / 2), self.blame_others)

    def blame_others(self) -> None:
        if not self._is_blaming:
            self._is_blaming = True
            self._blame(1)

    def _blame(self, rounds: int) -> None:
        # Each round asks anew, since a rank that answered may now be waiting for another.
        self.present.clear()
        blamed = set(self._awaited)
        for member in blamed:
            self._node.tell_rank(member, self._header(wire.BLAME, 0))
        self._count_down(_ROUND, partial(self._judge, blamed, rounds))

    def _judge(self, blamed: set[int], rounds: int) -> None:
        silent = sorted(blamed - self.present.keys())
        if not silent and not (blamed and rounds >= _ROUNDS):
            self._blame(rounds + 1)
            return
        member, call = min(silent or blamed), _text(self.signature)
        if instead := self.present.get(member):
            what = f"did not call {call} in time: it waits in {_text(instead)}"
        else:
            what = f"has been silent in {call} for over {self._patience:g} s"
        self._node.fail(self._node.names.blame(member, what, is_timeout=True))
