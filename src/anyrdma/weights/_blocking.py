"""Publishers and subscribers for programs that have no event loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, final

from .._util.blocking import BlockingOwner
from .._util.interfaces import Host
from .._util.loop_thread import Call, LoopThread
from ..transfer import AgentStatistics, Future
from ._publisher import Publisher, open_publisher
from ._shards import Shards
from ._subscriber import Subscriber, Tensors, open_subscriber

_T = TypeVar("_T", bound=Publisher | Subscriber)


class _OnItsOwnThread(BlockingOwner[_T]):
    def statistics(self) -> AgentStatistics:
        """Say what has moved, and what is under way."""
        return self._inner.statistics()

    def close(self) -> None:
        """Stop the thread. Calls under way raise ``ClosedResourceError``."""
        self._thread.close()


@final
class BlockingPublisher(_OnItsOwnThread[Publisher]):
    """A :class:`Publisher` on a thread of its own, which serves while the program trains."""

    @property
    def port(self) -> int:
        """The port that subscribers connect to."""
        return self._inner.port

    def publish(
        self, tensors: Mapping[str, Any], version: int, *, dtype: Any = None, snapshot: bool = True
    ) -> None:
        """See :meth:`Publisher.publish`."""
        Call(self._thread, self._inner._publish, Shards(tensors), version, dtype, snapshot).run()

    def withdraw(self) -> None:
        """See :meth:`Publisher.withdraw`."""
        Call(self._thread, self._inner.withdraw).run()


@final
class BlockingSubscriber(_OnItsOwnThread[Subscriber]):
    """A :class:`Subscriber` on a thread of its own, where ``progress`` is called too."""

    @property
    def version(self) -> int | None:
        """See :attr:`Subscriber.version`."""
        return self._inner.version

    def pull_into(
        self,
        tensors: Mapping[str, Any],
        *,
        newer_than: int | None = None,
        timeout: float | None = None,
        progress: Callable[[int], object] | None = None,
        atomic: bool = False,
    ) -> int:
        """See :meth:`Subscriber.pull_into`."""
        arguments = Shards(tensors), newer_than, timeout, progress, atomic
        return Call(self._thread, self._inner._pull_into, *arguments).run()

    def start_pull_into(
        self,
        tensors: Mapping[str, Any],
        *,
        newer_than: int | None = None,
        progress: Callable[[int], object] | None = None,
        atomic: bool = False,
    ) -> Future[int]:
        """Start to :meth:`pull_into`. Leave the tensors alone until the future is done."""
        arguments = Shards(tensors), newer_than, None, progress, atomic
        return Call(self._thread, self._inner._pull_into, *arguments).start()

    def pull(
        self,
        newer_than: int | None = None,
        *,
        names: Iterable[str] | None = None,
        like: str | None = None,
        timeout: float | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """See :meth:`Subscriber.pull`."""
        tensors = self._inner.pull(
            newer_than, names=names, like=like, timeout=timeout, progress=progress
        )
        assert isinstance(tensors, Tensors)
        return self._each_of(tensors)

    def _each_of(self, tensors: Tensors) -> Iterator[tuple[str, Any]]:
        while tensors.ready or Call(self._thread, tensors.read_more).run():
            yield tensors.ready.popleft()


def open_blocking_publisher(
    host: Host | None, port: int = 0, *, spin: float | None = 0, **keywords: Any
) -> BlockingPublisher:
    """As :func:`open_publisher`, on a thread of its own. Close it, or use a ``with`` block."""
    return BlockingPublisher(LoopThread(lambda: open_publisher(host, port, spin=spin, **keywords)))


def open_blocking_subscriber(
    sources: Any, *, spin: float | None = 0, **keywords: Any
) -> BlockingSubscriber:
    """As :func:`open_subscriber`, on a thread of its own. Close it, or use a ``with`` block."""
    return BlockingSubscriber(LoopThread(lambda: open_subscriber(sources, spin=spin, **keywords)))
