"""One collective under way: its messages, and what keeps it from hanging.

Every message carries the sender's *signature*, which says what it takes the collective to be. A
rank that waits long sends its signature to the ranks that it waits for, so ranks that disagree find
out even if none of their messages meet. When its time runs out, it blames those ranks. One that is
waiting too passes the blame on, so the error names the rank that is really missing.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import anyio

from .._util.patience import Countdown
from .._util.scopes import open_task_group
from .._util.signals import Signal
from .._util.timers import Timers
from ..transfer import DeclinedError, Offer, WithdrawnError
from . import _wire as wire
from ._node import Node
from ._operands import clear_traceback, letting_go

#: Host memory as bytes, or else a list of anything that a transfer takes.
Data: TypeAlias = memoryview | list[Any]

#: How often a collective looks at its progress, in seconds. That costs less than setting a timer
#: anew for each message.
_TICK = 0.25
#: A rank that is blamed has this many seconds to answer. One that answers has so many such rounds
#: to find the rank that is really missing.
_ROUND, _ROUNDS = 1.0, 5
_SIGNATURES_KEPT = 2048


class Context:
    """A group's or a subgroup's numbered collectives. It is made by whichever needs it first."""

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.count = 0
        self.current: Collective | None = None
        self.signatures: OrderedDict[int, bytes] = OrderedDict()
        #: By the collective's number, and then the sender and the tag. A probe's tag is None.
        self.inbox: dict[int, dict[tuple[int, int | None], tuple[wire.Step, Offer]]] = {}


class Contexts:
    """Hands each message, and all news of the group, to the collectives that it concerns."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._all: dict[bytes, Context] = {}
        self.running: set[Collective] = set()
        self.timers = Timers(anyio.current_time, shield=False)
        node.on_step, node.on_news = self._on_step, self._on_news

    def get(self, name: bytes) -> Context:
        if name not in self._all:
            self._all[name] = Context(name)
        return self._all[name]

    def counts(self) -> dict[str, int]:
        return {name.hex(): each.count for name, each in self._all.items() if each.count}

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
        self.node.fail(names.failure(message, one, other))

    def _on_step(self, sender: int, step: wire.Step, offer: Offer) -> None:
        context, node = self.get(step.context), self.node
        has_begun = step.number < context.count
        if has_begun:
            self.compare(context.signatures.get(step.number, step.signature), sender, step)
        current = context.current if step.number == context.count - 1 else None
        if step.kind == wire.PRESENT:
            if current is not None:
                current.present.add(sender)
        elif step.kind == wire.BLAME:
            if has_begun:
                node.tell_rank(sender, wire.encode_step(wire.PRESENT, *step[1:5]))
                if current is not None:
                    current.blame_others()
            else:
                what = f"did not call {_text(step.signature)} in time"
                node.fail(node.names.blame(node.rank, what, is_timeout=True))
        elif not has_begun or (current is not None and step.kind == wire.DATA):
            messages = context.inbox.setdefault(step.number, {})
            key = sender, step.tag if step.kind == wire.DATA else None
            node.early[sender] += key not in messages
            messages[key] = step, offer
            if current is not None:
                current.changes.notify()

    def _on_news(self) -> None:
        for collective in list(self.running):
            collective.check_departures()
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
        #: The ranks that have answered our blame.
        self.present: set[int] = set()
        self._contexts = contexts
        self._node = contexts.node
        self._context = context
        self._members = members
        self._number = context.count
        self._signature = signature.encode()
        self._patience = patience
        #: The ranks that it waits for, once for each wait.
        self._awaited: list[int] = []
        self._probed: set[int] = set()
        self._has_progressed = self._is_blaming = False
        self._countdown: Countdown | None = None

    async def run(self, algorithm: Callable[..., Awaitable[None]], *arguments: object) -> None:
        context, node, contexts = self._context, self._node, self._contexts
        node.check()
        if context.current is not None:
            raise anyio.BusyResourceError("running a collective on")
        context.current, context.count = self, self._number + 1
        context.signatures[self._number] = self._signature
        if len(context.signatures) > _SIGNATURES_KEPT:
            context.signatures.popitem(last=False)
        contexts.running.add(self)
        contexts.timers.call_later(_TICK, self._tick)
        try:
            with self.scope:
                for (sender, _), (step, _) in context.inbox.get(self._number, {}).items():
                    contexts.compare(self._signature, sender, step)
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
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            cancelled = isinstance(error, anyio.get_cancelled_exc_class())
            how = "was cancelled" if cancelled else f"raised {error!r}"
            node.fail(node.names.blame(node.rank, f"{how} in {_text(self._signature)}"))
            if not isinstance(error, Exception):
                raise
            try:
                node.check()
            except Exception as failure:
                raise failure from error
        finally:
            context.current = None
            contexts.running.discard(self)
            contexts.timers.cancel(self._tick)
            self._stop_countdown()
            for sender, _ in context.inbox.pop(self._number, ()):
                node.taken(sender)
        node.check()

    def check_departures(self) -> None:
        for rank, counts in self._node.departures.items():
            if counts.get(self._context.name.hex(), 0) <= self._number and rank in self._members:
                what = f"left the group without calling {_text(self._signature)}"
                self._node.fail(self._node.names.blame(rank, what))

    def _header(self, kind: int, tag: int, payload: bytes | memoryview = b"") -> bytes:
        return wire.encode_step(
            kind, self._context.name, self._number, tag, self._signature, payload
        )

    async def send(self, rank: int, tag: int, data: Data) -> None:
        """Return once ``data`` may be changed. Only a long message waits for its receiver."""
        member = self._members[rank]
        self._awaited.append(member)
        try:
            link = self._node.links.get(member) or await self._node.link_to(member)
            if is_short(data):
                assert isinstance(data, memoryview)
                await link.send(self._header(wire.DATA, tag, data))
            else:
                await link.send(self._header(wire.DATA, tag), data)
        except (anyio.BrokenResourceError, DeclinedError, ConnectionError) as error:
            await self._give_up(member, error)
        self._progress(member)

    async def receive(self, rank: int, tag: int, data: Data) -> None:
        member, inbox = self._members[rank], self._context.inbox
        self._awaited.append(member)
        while (message := inbox.get(self._number, {}).pop((member, tag), None)) is None:
            await self.changes.wait()
        self._node.taken(member)
        step, offer = message
        if isinstance(data, memoryview) and len(data) != (sent := len(step.payload) + offer.nbytes):
            call, sender = _text(self._signature), self._node.names[member]
            text = f"in {call}, rank {sender} sent {sent} bytes where {len(data)} were expected"
            self._contexts.fail_for_disagreement(member, text)
            await anyio.sleep_forever()
        try:
            if is_short(data):
                data[:] = step.payload
            else:
                await offer.read_into(data)
        except (anyio.BrokenResourceError, WithdrawnError) as error:
            await self._give_up(member, error)
        self._progress(member)

    async def exchange(self, to: int, out: Data, source: int, into: Data, tag: int) -> None:
        """Send and receive at once."""
        if is_short(out):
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
        await node.blame(member, f"was lost to rank {node.names[node.rank]}: {error}")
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
            self.present.clear()
            for member in set(self._awaited):
                self._node.tell_rank(member, self._header(wire.BLAME, 0))
            self._count_down(_ROUND, partial(self._judge, 1))

    def _judge(self, rounds: int) -> None:
        silent = [member for member in self._awaited if member not in self.present]
        if silent or (self._awaited and rounds >= _ROUNDS):
            member, call = (silent or self._awaited)[0], _text(self._signature)
            what = f"has been silent in {call} for over {self._patience:g} s"
            self._node.fail(self._node.names.blame(member, what, is_timeout=True))
        else:
            self._count_down(_ROUND, partial(self._judge, rounds + 1))


def is_short(data: Data) -> bool:
    return isinstance(data, memoryview) and len(data) <= wire.LONGEST_INLINE
