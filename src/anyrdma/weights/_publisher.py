"""The trainer's end: up to two versions, each in a slot whose buffers are used again."""

from __future__ import annotations

import errno
import math
from collections.abc import AsyncIterator, Mapping
from operator import index
from typing import Any, final

import anyio

from .. import RdmaError
from .._util.describing import describe
from .._util.interfaces import Host
from .._util.layout import Arrays
from .._util.scopes import background_tasks, scope
from .._util.signals import Signal
from ..transfer import Agent, AgentStatistics, Offer, Peer, Pinned, Publication
from ._planning import Manifest
from ._protocol import HOLDING, NEWS, open_own_agent, publication_of
from ._shards import Shards
from ._snapshots import Form, Snapshot, form_of

_SLOTS = 2
#: In seconds. A subscriber that has said nothing for the first is taken to be frozen, and after the
#: second its hold is forgotten.
_FROZEN, _FORGOTTEN = 5.0, 60.0
#: In seconds. News goes after this long even if there is none, or the call would look stalled.
_LONGEST_QUIET = 20.0


class _Slot:
    def __init__(self) -> None:
        self.version = 0
        self.manifest = 0
        #: None while it has no version on offer.
        self.publication: Publication | None = None
        #: None if it lends the program's own tensors.
        self.snapshot: Snapshot | None = None
        self.pinned: Pinned | None = None
        #: When each subscriber that holds it last said so.
        self.holders: dict[Peer, float] = {}

    def silence(self) -> float:
        return anyio.current_time() - max(self.holders.values(), default=-math.inf)

    def is_idle(self) -> bool:
        if self.publication is None:
            return True
        return not self.publication.statistics().readers and self.silence() > _FORGOTTEN

    async def drop_buffers(self) -> None:
        pinned, self.pinned, self.snapshot = self.pinned, None, None
        if pinned is not None:
            await pinned.aclose()


@final
class Publisher:
    """One rank's source of weights. :func:`open_publisher` makes it."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        #: The oldest version comes first.
        self._slots: list[_Slot] = []
        self._version: int | None = None
        #: Those of the versions on offer, and the latest, by number.
        self._manifests: dict[int, dict[str, Any]] = {}
        self._generation = 0
        self._changes = Signal()
        self._turn = anyio.Lock()

    @property
    def port(self) -> int:
        """The port that subscribers connect to."""
        return self._agent.port

    async def publish(
        self, tensors: Mapping[str, Any], version: int, *, dtype: Any = None, snapshot: bool = True
    ) -> None:
        """Offer this rank's part of a version. The tensors may be changed once this returns.

        :param tensors: a state dict of arrays, tensors, DTensors or :class:`Shard` objects
        :param version: the same on every rank, and greater than the last
        :param dtype: what to cast floating-point tensors to, such as ``torch.bfloat16``
        :param snapshot: if false, the tensors themselves are lent, and have to stay as they are
            until the next ``publish`` or :meth:`withdraw`
        """
        await self._publish(Shards(tensors), version, dtype, snapshot)

    async def _publish(self, shards: Shards, version: int, dtype: Any, snapshot: bool) -> None:
        with shards:
            version = checked_version("version", version)
            if dtype is not None and not snapshot:
                raise ValueError("dtype casts while it copies, and snapshot=False makes no copy")
            form = form_of(shards, dtype) if snapshot else None
            async with self._turn:
                if self._version is not None and version <= self._version:
                    raise ValueError(
                        f"version {version} is stale: this publisher has had {self._version}"
                    )
                slot = await self._take_slot()
                try:
                    await self._offer(slot, version, shards, await self._fill(slot, shards, form))
                except BaseException:
                    # asyncio's Task.cancel() may have left a thread copying into them.
                    with anyio.CancelScope(shield=True):
                        await slot.drop_buffers()
                    raise

    async def _take_slot(self) -> _Slot:
        """Return a slot with nothing on offer, as the last.

        If both are being read, the newer gives way, so that a slow subscriber finishes the older
        however often versions come. A frozen one does not get to keep it.
        """
        slots = self._slots
        for slot in slots:
            if slot.snapshot is None:
                await self._withdraw(slot)
        if idle := [slot for slot in slots if slot.is_idle()]:
            slot = min(idle, key=lambda slot: slot.publication is not None)
        elif len(slots) < _SLOTS:
            slots.append(slot := _Slot())
        else:
            slot = slots[0] if slots[0].silence() > _FROZEN else slots[-1]
        await self._withdraw(slot)
        slots.remove(slot)
        slots.append(slot)
        return slot

    async def _withdraw(self, slot: _Slot) -> None:
        publication, slot.publication = slot.publication, None
        if publication is not None:
            slot.holders.clear()
            self._tell()
            await publication.aclose()

    async def _fill(self, slot: _Slot, shards: Shards, form: Form | None) -> Arrays:
        """Return the arrays to lend."""
        if slot.snapshot is None or slot.snapshot.form != form:
            await slot.drop_buffers()
            if form is not None:
                with shards.on_callers_streams():
                    slot.snapshot = Snapshot(form)
                await self._pin(slot, slot.snapshot)
        tensors = shards.locals
        if slot.snapshot is not None:
            await anyio.to_thread.run_sync(slot.snapshot.fill_from, shards)
            tensors = slot.snapshot.tensors
        with shards.on_callers_streams():
            return describe(dict(zip(shards.names, tensors, strict=True)))

    async def _pin(self, slot: _Slot, snapshot: Snapshot) -> None:
        try:
            slot.pinned = await self._agent.register(list(snapshot.blocks.values()))
        except RdmaError as error:
            # Where locked memory is short, a transfer pins or copies a piece at a time.
            if error.errno not in (errno.ENOMEM, errno.EPERM):
                raise

    async def _offer(self, slot: _Slot, version: int, shards: Shards, arrays: Arrays) -> None:
        names = shards.names
        boxes = [
            box._replace(dtype=spec.dtype, itemsize=spec.itemsize)
            for box, spec in zip(shards.boxes, arrays.specs, strict=True)
        ]
        ties = {names[position]: names[first] for position, first in shards.ties.items()}
        manifest = Manifest.of(names, boxes, ties).to_data()
        slot.publication = await self._agent.publish(publication_of(version), arrays)
        number = max(self._manifests, default=0)
        slot.manifest = number + (manifest != self._manifests.get(number))
        slot.version = self._version = version
        self._manifests[slot.manifest] = manifest
        in_use = {each.manifest for each in self._slots if each.publication}
        self._manifests = {number: self._manifests[number] for number in in_use}
        self._tell()

    async def withdraw(self) -> None:
        """Offer no version until the next ``publish``. Tensors that were lent may be changed."""
        # However this ends, the program may change its tensors, so it must not end before that.
        with anyio.CancelScope(shield=True):
            async with self._turn:
                for slot in sorted(self._slots, key=lambda slot: slot.snapshot is not None):
                    await self._withdraw(slot)
        await anyio.lowlevel.checkpoint()

    def statistics(self) -> AgentStatistics:
        """Say what has moved, and who is reading."""
        return self._agent.statistics()

    def _tell(self) -> None:
        self._generation += 1
        self._changes.notify()

    async def _handle(self, offer: Offer) -> None:
        if offer.header.startswith(HOLDING):
            held = offer.header.removeprefix(HOLDING)
            for slot in self._slots:
                slot.holders.pop(offer.peer, None)
                if held == b"%d" % slot.version:
                    self._hold(slot, offer.peer)
        elif offer.header == NEWS:
            await self._give_news(offer, **await offer.read(max_bytes=0))
        else:
            await offer.decline("it publishes weights, by version 1 of their protocol")

    def _hold(self, slot: _Slot, peer: Peer) -> None:
        now = anyio.current_time()
        slot.holders = {each: at for each, at in slot.holders.items() if now - at < _FORGOTTEN}
        slot.holders.setdefault(peer, now)

    async def _give_news(
        self, offer: Offer, generation: int | None, known: list[int], newer_than: int | None
    ) -> None:
        with anyio.move_on_after(_LONGEST_QUIET):
            while generation == self._generation:
                await self._changes.wait()
        slots = [slot for slot in self._slots if slot.publication is not None]
        # The subscriber may have to wait for other ranks to reach this version.
        if slots and (newer_than is None or slots[-1].version > newer_than):
            self._hold(slots[-1], offer.peer)
        news = {
            "generation": self._generation,
            "versions": {slot.version: slot.manifest for slot in slots},
            "manifests": {
                number: None if number in known else manifest
                for number, manifest in self._manifests.items()
            },
        }
        await offer.reply(b"", news)

    def __repr__(self) -> str:
        return f"<Publisher on port {self.port}, at version {self._version}>"


def checked_version(name: str, version: Any) -> int:
    try:
        if not isinstance(version, bool):
            return index(version)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer, such as the training step, not {version!r:.80}")


@scope("anyrdma.weights", "`open_blocking_publisher(...)`")
async def open_publisher(
    host: Host | None, port: int = 0, **keywords: Any
) -> AsyncIterator[Publisher]:
    """Open a publisher that listens on ``host``, for the length of an ``async with`` block.

    The keywords are those of :func:`anyrdma.transfer.open_agent`.
    """
    async with open_own_agent(host, port, keywords) as agent, background_tasks() as tasks:
        publisher = Publisher(agent)
        await tasks.start(agent.serve, publisher._handle)
        yield publisher
