"""Hearing from a subscriber's sources, until those that have one version make it whole."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from operator import index
from typing import Any, NamedTuple

import anyio

from .._util.abridging import abridge
from .._util.interfaces import Host
from .._util.peer_log import logger
from .._util.scopes import open_task_group
from .._util.signals import Signal
from .._util.typed import unquoted
from ..transfer import Agent, Peer
from ._planning import Manifest, Need, Plan, plan
from ._protocol import HOLDING, NEWS

#: In seconds. A version that is whole waits this long for the first news of the other sources.
_GRACE = 0.5
#: In seconds. A source that was lost is tried again this often, while a search lasts.
_RETRY_PERIOD = 1.0
#: In seconds. A version that stays incomplete for this long is warned of.
_STALL = 30.0
_PLANS_KEPT = 8
_WITHOUT_A_SOURCE = "pass names= to do without one"


class Source:
    def __init__(self, host: Host, port: int) -> None:
        self.address = host, port
        self.peer: Peer | None = None
        #: By the numbers that they have on this connection.
        self.manifests: dict[int, Manifest] = {}
        #: The last that it has had, even if it has since been lost.
        self.latest: Manifest | None = None
        #: The number of that manifest, and the newest version that the source offers.
        self.stage: tuple[int | None, int | None] = None, None
        #: The rest is about the present search.
        self.versions: dict[int, Manifest] = {}
        self.is_heard = False
        self.error: Exception | None = None

    def __str__(self) -> str:
        return "{} port {}".format(*self.address)


class Choice(NamedTuple):
    version: int
    #: In the order in which the plan numbers them.
    sources: list[Source]
    needs: Sequence[Need]
    plan: Plan


class Wish(NamedTuple):
    """What a search is for."""

    #: Gives what is needed of a version, or for None of the sources' latest. It gives None if that
    #: cannot be told from the sources yet.
    needs: Callable[[int | None], Sequence[Need] | None]
    newer_than: int | None
    #: The one version that will do, once a part of it has been handed to the program.
    only: int | None = None


class Sources:
    def __init__(self, agent: Agent, addresses: Iterable[tuple[Host, int]]) -> None:
        self._agent = agent
        self.all = [Source(*address) for address in dict.fromkeys(addresses)]
        # Each subscriber prefers other sources among equals, whatever seed the program has set.
        random.Random().shuffle(self.all)
        self._changes = Signal()
        self._needs: Sequence[Need] = ()
        self._plans: dict[tuple[Manifest, ...], Plan] = {}
        #: What the search is waiting for, for a timeout to say.
        self.awaited = ""
        self._is_partial = False

    async def search(self, wish: Wish, given_up: dict[Source, Exception]) -> Choice:
        """Return the newest version that is whole, as soon as there is one."""
        for source in self.all:
            source.versions, source.error = {}, given_up.get(source)
            source.is_heard = source in given_up
        outcome: Choice | Exception

        async def follow(source: Source) -> None:
            nonlocal outcome
            try:
                await self._follow(source, wish)
            except anyio.ClosedResourceError:
                outcome = anyio.ClosedResourceError("the subscriber has been closed")
                followers.cancel_scope.cancel()

        async with open_task_group() as followers:
            for source in self.all:
                if source not in given_up:
                    followers.start_soon(follow, source)
            try:
                outcome = await self._wait_for_choice(wish)
            except Exception as error:
                outcome = error
            followers.cancel_scope.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _wait_for_choice(self, wish: Wish) -> Choice:
        self._note_wait(wish, None)
        with anyio.move_on_after(_GRACE):
            while not all(source.is_heard for source in self.all):
                await self._changes.wait()
        since, has_warned = anyio.current_time(), False
        while (choice := self._choose(wish)) is None:
            if not self._is_partial:
                since = anyio.current_time()
            elif anyio.current_time() - since >= _STALL and not has_warned:
                has_warned = True
                logger.warning("a pull has waited %g s for %s", _STALL, self.awaited)
            with anyio.move_on_after(_STALL):
                await self._changes.wait()
        return choice

    def _choose(self, wish: Wish) -> Choice | None:
        problem = None
        versions = {version for source in self.all for version in source.versions}
        for version in sorted(versions, reverse=True):
            if (needs := wish.needs(version)) is None:
                problem = f"every source to say which tensors it has; {_WITHOUT_A_SOURCE}"
                break
            sources = [source for source in self.all if version in source.versions]
            try:
                found = self._plan(needs, [source.versions[version] for source in sources])
            except ValueError:
                # An older version may have had other shapes than the one that is on its way.
                if problem is None:
                    raise
                continue
            if found.gap is None:
                return Choice(version, sources, needs, found)
            problem = problem or f"version {version} to be whole: {found.gap}"
        self._note_wait(wish, problem)
        if all(source.is_heard for source in self.all):
            self._check_hope(wish, problem)
        return None

    def _plan(self, needs: Sequence[Need], manifests: list[Manifest]) -> Plan:
        if needs is not self._needs and needs != self._needs:
            self._plans.clear()
        self._needs = needs
        if (found := self._plans.get(key := tuple(manifests))) is None:
            found = plan(needs, manifests)
            # The gaps that come while ranks publish one by one must not push out the real plans.
            if found.gap is None:
                if len(self._plans) == _PLANS_KEPT:
                    del self._plans[next(iter(self._plans))]
                self._plans[key] = found
        return found

    def _check_hope(self, wish: Wish, problem: str | None) -> None:
        """Raise unless the sources that are left could yet make a version whole."""
        live = [source for source in self.all if source.error is None]
        lost = [source for source in self.all if source.error is not None]
        gap = None
        if wish.only is not None:
            gap = f"the pull can no longer wait for {problem or f'version {wish.only}'}"
        elif (needs := wish.needs(None)) is None:
            if live and any(source.latest is None for source in lost):
                gap = f"a source has never said which tensors it has; {_WITHOUT_A_SOURCE}"
        elif all(source.latest for source in live) and (lost or not _are_changing(live)):
            gap = self._plan(needs, [source.latest for source in live if source.latest]).gap
            if gap is not None and not lost:
                raise ValueError(gap)
        if gap is None and live:
            return
        if not live and all(isinstance(source.error, PermissionError) for source in lost):
            raise lost[0].error or PermissionError
        error = anyio.BrokenResourceError(f"{gap or 'no source is left'}{_losses(lost)}")
        raise error from (lost[0].error if lost else None)

    def _note_wait(self, wish: Wish, problem: str | None) -> None:
        self._is_partial = problem is not None
        newer = "" if wish.newer_than is None else f" newer than {wish.newer_than}"
        self.awaited = problem or f"a version{newer} to be published"
        silent = [source for source in self.all if not source.is_heard]
        empty = [each for each in self.all if each.is_heard and not (each.latest or each.error)]
        for sources, what in (silent, "no answer from"), (empty, "nothing published at"):
            if sources:
                self.awaited += f"; {what} {abridge(sources)}"
        self.awaited += _losses([source for source in self.all if source.error is not None])

    async def _follow(self, source: Source, wish: Wish) -> None:
        while True:
            # A connection from an earlier pull may have ended since, which says nothing of now.
            is_old = source.peer is not None
            try:
                if source.peer is None:
                    source.peer, source.manifests = await self._agent.connect(*source.address), {}
                generation = None
                while True:
                    generation = await self._ask(source, source.peer, generation, wish)
                    is_old = False
            except (
                OSError,
                anyio.BrokenResourceError,
                LookupError,
                TypeError,
                ValueError,
            ) as error:
                peer, source.peer, source.versions = source.peer, None, {}
                if not is_old:
                    source.error, source.is_heard = error, True
                    self._changes.notify()
            if peer is not None:
                await anyio.aclose_forcefully(peer)
            await anyio.sleep(0 if is_old else _RETRY_PERIOD)

    async def _ask(self, source: Source, peer: Peer, generation: Any, wish: Wish) -> Any:
        known = source.manifests
        question = {"generation": generation, "known": list(known), "newer_than": wish.newer_than}
        news = await (await peer.call(NEWS, question)).read(max_bytes=0)
        source.manifests = known = {
            number: known[number] if data is None else Manifest.from_data(data)
            for number, data in news["manifests"].items()
        }
        source.latest = known[max(known)] if known else None
        source.stage = max(known, default=None), max(news["versions"], default=None)
        source.versions = {
            version: known[number]
            for version, number in news["versions"].items()
            if (wish.newer_than is None or version > wish.newer_than)
            and wish.only in (None, version)
        }
        source.error, source.is_heard = None, True
        self._changes.notify()
        return news["generation"]

    async def hold(self, version: int | None) -> None:
        """Tell each source which version is being read, if any. This works while cancelled too."""
        header = HOLDING if version is None else b"%s%d" % (HOLDING, version)
        with anyio.move_on_after(_GRACE, shield=True):
            for source in self.all:
                if source.peer is not None:
                    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                        await source.peer.send(header)


def _are_changing(sources: list[Source]) -> bool:
    """Say whether some ranks have changed what they hold, at a version that others have yet to."""
    manifests, versions = map(set, zip(*[source.stage for source in sources], strict=True))
    return len(manifests) > 1 and (len(versions) > 1 or None in versions)


def _losses(lost: list[Source]) -> str:
    reasons = [f"{source} ({source.error})" for source in lost]
    return f"; lost or out of reach: {abridge(reasons)}" if lost else ""


def _is_one_pair(sources: Any) -> bool:
    if not isinstance(sources, tuple | list) or len(sources) != 2:
        return False
    return hasattr(sources[1], "__index__") or str(sources[1]).isdecimal()


def addresses_in(sources: Any) -> list[tuple[Host, int]]:
    """Take pairs, or text such as ``"node1:5000"``; one of them, or several."""
    if isinstance(sources, str):
        sources = sources.replace(",", " ").split()
    elif not isinstance(sources, Iterable) or _is_one_pair(sources):
        sources = [sources]
    addresses = []
    for source in sources:
        try:
            host, port = unquoted(source).rsplit(":", 1) if isinstance(source, str) else source
            host = host.strip("[]") if isinstance(host, str) else host
            port = int(port) if isinstance(port, str) else index(port)
            if not (host and isinstance(host, Host) and 0 < port < 1 << 16) or "/" in str(host):
                raise ValueError
        except (TypeError, ValueError):
            raise ValueError(f'a source is (host, port) or "host:port", not {source!r}') from None
        addresses.append((host, port))
    if not addresses:
        raise ValueError("sources is empty; pass the host and the port of each publisher")
    return addresses
