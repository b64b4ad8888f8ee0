"""The replica's end: pulling a version into tensors that it has, or as whole new ones."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, final

import anyio

from .._util.allocating import check_library, new_array
from .._util.describing import describe
from .._util.layout import Spec
from .._util.loop_thread import seconds_in
from .._util.scopes import scope
from .._util.ties import repeats_in
from .._util.views import overlaps_itself
from ..transfer import Agent, AgentStatistics
from ._planning import Manifest, Need
from ._protocol import open_own_agent
from ._publisher import checked_version
from ._pulling import Pull
from ._shards import Box, Shards
from ._snapshots import Snapshot, form_of
from ._sources import Sources, Wish, addresses_in

#: ``pull`` reads this many bytes at a time, or else one tensor that is larger.
_BATCH = 24 << 20
#: Stands for a tensor that no source has. The plan then has a gap, as it would for ``pull_into``.
_UNKNOWN = Box((), (), (), "uint8", 1)

_Progress = Callable[[int], object] | None


@final
class Subscriber:
    """One rank's way to the publishers. :func:`open_subscriber` makes it."""

    def __init__(self, agent: Agent, sources: Sources) -> None:
        self._agent = agent
        self._sources = sources
        self._guard = anyio.ResourceGuard("pulling from")
        #: The version that the latest pull has got, or that :meth:`pull` is yielding. It is None
        #: at first, and after a :meth:`pull_into` that has failed and may have left a mixture.
        self.version: int | None = None

    async def pull_into(
        self,
        tensors: Mapping[str, Any],
        *,
        newer_than: int | None = None,
        timeout: float | None = None,  # noqa: ASYNC109 (its error says what was waited for)
        progress: _Progress = None,
        atomic: bool = False,
    ) -> int:
        """Fill ``tensors`` with the newest version that is whole, once there is one; and return it.

        They may have any dtype, strides and sharding, and only some of the sources' names.

        :param progress: is given the number of bytes in each piece that arrives, as is tqdm's
            ``update``; and a negative number if a newer version has to take the place of some
        :param atomic: whether to read aside, so that the tensors are left whole if this raises
        :raises ValueError: if a tensor's name, its shape or a part of it is at none of the sources
        :raises ~anyio.BrokenResourceError: if only sources that are lost could have that
        """
        return await self._pull_into(Shards(tensors), newer_than, timeout, progress, atomic)

    async def _pull_into(
        self, shards: Shards, newer_than: Any, seconds: Any, progress: _Progress, atomic: bool
    ) -> int:
        with shards, self._guard:
            needs, positions = _needs_of(shards)
            wish, pull = Wish(lambda _: needs, _floor(newer_than)), Pull(self._sources, progress)
            try:
                with _limit(seconds_in(seconds), pull):
                    if atomic:
                        self.version = await _fill_aside(pull, wish, shards, positions)
                    else:
                        self.version = (await pull.fill(wish, shards.arrays, positions)).version
                    return self.version
            except BaseException:
                if pull.has_written and not atomic:
                    self.version = None
                raise
            finally:
                await self._sources.hold(None)

    def pull(
        self,
        newer_than: int | None = None,
        *,
        names: Iterable[str] | None = None,
        like: str | None = None,
        timeout: float | None = None,
        progress: _Progress = None,
    ) -> AsyncIterator[tuple[str, Any]]:
        """Yield the name and the whole tensor of each of one version's, reading a few at a time.

        :param names: those to yield. By default they are all that the sources have, and then each
            source must have been heard to publish, since it might have names that no other has.
        :param like: ``"numpy"`` or ``"torch"``, which is the default if PyTorch has been imported
        :param timeout: for each wait
        :raises ~anyio.BrokenResourceError: if the version is lost part way
        """
        like = like or ("torch" if "torch" in sys.modules else "numpy")
        check_library(like)
        chosen = None if names is None else [names] if isinstance(names, str) else list(names)
        pull = Pull(self._sources, progress)
        return Tensors(self, pull, _floor(newer_than), chosen, like, seconds_in(timeout))

    def statistics(self) -> AgentStatistics:
        """Say what has moved, and from where."""
        return self._agent.statistics()

    def __repr__(self) -> str:
        return f"<Subscriber to {len(self._sources.all)} sources, at version {self.version}>"


class Tensors:
    """What ``pull`` returns. Unlike a generator, it needs no closing if it is left part way."""

    def __init__(
        self,
        subscriber: Subscriber,
        pull: Pull,
        newer_than: int | None,
        names: list[str] | None,
        like: str,
        seconds: float | None,
    ) -> None:
        self._subscriber = subscriber
        self._pull = pull
        self._wish = Wish(partial(_whole_needs, subscriber._sources, names), newer_than)
        self._like = like
        self._seconds = seconds
        self._next = 0
        self.ready: deque[tuple[str, Any]] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        if self.ready:
            await anyio.lowlevel.checkpoint()
        elif not await self.read_more():
            raise StopAsyncIteration
        return self.ready.popleft()

    async def read_more(self) -> bool:
        subscriber, pull = self._subscriber, self._pull
        is_over = True
        try:
            with subscriber._guard, _limit(self._seconds, pull):
                choice = pull.choice or await pull.choose(self._wish)
                # Until something is yielded, a newer version may come, with other tensors.
                while batch := self._allocate(needs := choice.needs):
                    with describe(batch) as arrays:
                        positions = {self._next + at: at for at in range(len(batch))}
                        choice = await pull.fill(self._wish, arrays, positions)
                    if choice.needs == needs:
                        subscriber.version = choice.version
                        self._wish = self._wish._replace(needs=lambda _: needs, only=choice.version)
                        self._next += len(batch)
                        self.ready += batch.items()
                        break
                is_over = self._next == len(needs)
                return bool(batch)
        finally:
            if is_over:
                await subscriber._sources.hold(None)

    def _allocate(self, needs: Sequence[Need]) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        room = _BATCH
        for number in range(self._next, len(needs)):
            (name,), box = needs[number]
            spec = Spec(name, box.dtype, box.size, box.nbytes, box.itemsize, "C")
            if (room := room - spec.nbytes) < 0 and batch:
                break
            batch[name] = array = new_array(spec, range(len(box.size)), self._like, repr(name))
            # NumPy has given the bits of a dtype that it lacks, which a cast would turn to numbers.
            if self._like == "numpy" and str(array.dtype) != box.dtype:
                raise ValueError(f'{name!r} is {box.dtype}, which NumPy lacks; pass like="torch"')
        return batch


def _floor(newer_than: Any) -> int | None:
    return None if newer_than is None else checked_version("newer_than", newer_than)


@contextmanager
def _limit(seconds: float | None, pull: Pull) -> Iterator[None]:
    with anyio.move_on_after(seconds):
        yield
        return
    raise TimeoutError(f"the timeout of {seconds:g} s ran out waiting for {pull.awaited}")


def _needs_of(shards: Shards) -> tuple[list[Need], dict[int, int]]:
    """Return what a destination needs, and the position of each need's tensor."""
    arrays = shards.arrays
    names: dict[int, list[str]] = {}
    for position, name in enumerate(shards.names):
        names.setdefault(shards.ties.get(position, position), []).append(name)
        spec, view = arrays.specs[position], arrays.views.get(position)
        if spec.nbytes and not arrays.buffers[position].writable:
            raise ValueError(f"{name!r} is read-only in the destination")
        if spec.nbytes and view and overlaps_itself(spec.shape, spec.itemsize, view):
            raise ValueError(f"{name!r} has elements in the same place, as if it were expanded")
    if not names:
        raise ValueError("the destination has no tensors")
    ties = {position: (first, 0) for position, first in shards.ties.items()}
    repeats_in(arrays, range(len(shards.names)), ties)
    needs = [Need(tuple(each), shards.boxes[position]) for position, each in names.items()]
    return needs, dict(enumerate(names))


def _whole_needs(
    sources: Sources, names: list[str] | None, version: int | None
) -> list[Need] | None:
    """A source that lacks the version adds the names of its latest, but no dtype or shape."""
    held = [
        each.latest if version is None else each.versions.get(version, each.latest)
        for each in sources.all
    ]
    manifests = [manifest for manifest in held if manifest is not None]
    if names is None and len(manifests) < len(held):
        return None
    own = [each.versions[version] for each in sources.all if version in each.versions]
    widest = _widest(manifests) | _widest(own)
    boxes = widest if names is None else {name: widest.get(name, _UNKNOWN) for name in names}
    return [
        Need((name,), box._replace(start=(0,) * len(box.whole), size=box.whole))
        for name, box in boxes.items()
    ]


def _widest(manifests: list[Manifest]) -> dict[str, Box]:
    widest: dict[str, Box] = {}
    # Sources with more names come first, so that the order is the model's own.
    for manifest in sorted(manifests, key=lambda each: -len(each.numbers)):
        for name, number in manifest.numbers.items():
            box = manifest.boxes[number]
            if name not in widest or box.itemsize > widest[name].itemsize:
                widest[name] = box
    return widest


async def _fill_aside(pull: Pull, wish: Wish, shards: Shards, positions: dict[int, int]) -> int:
    with shards.on_callers_streams():
        aside = Snapshot(form_of(shards))
        arrays = describe(dict(zip(shards.names, aside.tensors, strict=True)))
    with arrays:
        choice = await pull.fill(wish, arrays, positions)
    # Nothing is awaited from here on, so no cancellation can come between two tensors.
    aside.copy_to(shards)
    return choice.version


@scope("anyrdma.weights", "`open_blocking_subscriber(...)`")
async def open_subscriber(sources: Any, **keywords: Any) -> AsyncIterator[Subscriber]:
    """Open a subscriber, for the length of an ``async with`` block. It connects when it pulls.

    :param sources: the publishers, each as ``(host, port)`` or ``"host:port"``
    :param keywords: those of :func:`anyrdma.transfer.open_agent`
    """
    addresses = addresses_in(sources)
    async with open_own_agent(None, None, keywords) as agent:
        yield Subscriber(agent, Sources(agent, addresses))
