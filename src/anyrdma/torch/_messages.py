"""Tagged send and receive. A header is the tag, and then the bytes if they are few."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup
from torch import Tensor

from .._util.signals import Signal
from ..group import Group, GroupError
from ..transfer import Offer, Peer
from ._staging import bytes_of, dense, store

_TAG = Struct(">q")
_LONGEST_INLINE = 16 << 10
#: Once a rank's unmatched messages hold this many bytes, its link is left unread.
_MOST_HELD = 32 << 20
#: What is counted for a message beyond its header, and again for each array that it describes.
_OVERHEAD = 512


class _Message(NamedTuple):
    source: int
    offer: Offer

    @property
    def cost(self) -> int:
        return len(self.offer.header) + _OVERHEAD * (1 + len(self.offer.specs))


class _Receive:
    def __init__(self, source: int | None) -> None:
        self.source = source
        self.message: _Message | None = None
        self.changes = Signal()


class Mailbox:
    """Matches messages with receives, the oldest of each first. Errors name global ``ranks``."""

    def __init__(self, group: Group, ranks: Sequence[int], tasks: TaskGroup) -> None:
        self._group = group
        self._ranks = ranks
        self._tasks = tasks
        self._peers: dict[int, Peer] = {}
        self._connecting: defaultdict[int, anyio.Lock] = defaultdict(
            lambda: anyio.Lock(fast_acquire=True)
        )
        self._heard: set[int] = set()
        #: Why nothing more will come from a rank.
        self._ended: dict[int, str] = {}
        #: Both are by tag.
        self._unmatched: dict[int, deque[_Message]] = {}
        self._receives: dict[int, deque[_Receive]] = {}
        self._held: Counter[int] = Counter()
        self._room = Signal()

    async def _peer(self, rank: int) -> Peer:
        # The lock is fair, which keeps sends in order while the link is being made.
        async with self._connecting[rank]:
            if rank not in self._peers:
                self._peers[rank] = await self._group.peer(rank)
            return self._peers[rank]

    async def send(self, tensor: Tensor, rank: int, tag: int) -> None:
        data, peer = bytes_of(dense(tensor)), await self._peer(rank)
        if len(data) <= _LONGEST_INLINE:
            await peer.send(_TAG.pack(tag) + data)
        else:
            await peer.send(_TAG.pack(tag), data)

    async def receive(self, tensor: Tensor, rank: int | None, tag: int) -> int:
        """Fill ``tensor`` from a rank, or from any, and return which it was."""
        source, offer = self._take(rank, tag) or await self._wait(rank, tag)
        async with offer:
            inline = offer.header[_TAG.size :]
            if (size := len(inline) + offer.nbytes) > tensor.nbytes:
                raise ValueError(
                    f"rank {self._ranks[source]} sent {size} bytes with tag {tag}, and the tensor "
                    f"has room for {tensor.nbytes}"
                )
            data = bytes_of(staged := dense(tensor))[:size]
            if offer.specs:
                await offer.read_into(data)
            else:
                data[:] = inline
        store(tensor, staged)
        return source

    def _take(self, rank: int | None, tag: int) -> _Message | None:
        for message in (messages := self._unmatched.get(tag, deque())):
            if rank in (None, message.source):
                messages.remove(message)
                if not messages:
                    del self._unmatched[tag]
                self._held[message.source] -= message.cost
                self._room.notify()
                return message
        return None

    async def _wait(self, rank: int | None, tag: int) -> _Message:
        group = self._group
        sources = set(range(group.size)) - {group.rank} if rank is None else {rank}
        for source in sources - self._heard:
            self._heard.add(source)
            self._tasks.start_soon(self._listen, source)
        self._receives.setdefault(tag, deque()).append(receive := _Receive(rank))
        try:
            while receive.message is None:
                if sources <= self._ended.keys():
                    reasons = [self._ended[source] for source in sorted(sources)]
                    raise ConnectionError("; ".join(reasons[:4]) or "there is no other rank")
                await receive.changes.wait()
            return receive.message
        except BaseException:
            if receive.message is None:
                self._forget(receive, tag)
            else:
                # It came just as this was cancelled, and is older than any that are held.
                self._deliver(receive.message, tag, is_oldest=True)
            raise

    def _forget(self, receive: _Receive, tag: int) -> None:
        self._receives[tag].remove(receive)
        if not self._receives[tag]:
            del self._receives[tag]

    def _deliver(self, message: _Message, tag: int, *, is_oldest: bool = False) -> None:
        for receive in self._receives.get(tag, ()):
            if receive.source in (None, message.source):
                self._forget(receive, tag)
                receive.message = message
                receive.changes.notify()
                return
        messages = self._unmatched.setdefault(tag, deque())
        messages.insert(0 if is_oldest else len(messages), message)
        self._held[message.source] += message.cost

    async def _listen(self, rank: int) -> None:
        try:
            peer = await self._peer(rank)
            while True:
                while self._held[rank] >= _MOST_HELD:
                    await self._room.wait()
                offer = await peer.receive()
                self._deliver(_Message(rank, offer), *_TAG.unpack_from(offer.header))
        except anyio.EndOfStream:
            self._ended[rank] = f"rank {self._ranks[rank]} has left the group"
        except GroupError as error:
            self._ended[rank] = str(error)
        except Exception as error:
            self._ended[rank] = f"rank {self._ranks[rank]} was lost: {error}"
        for receives in self._receives.values():
            for receive in receives:
                receive.changes.notify()
