"""Running futures' callbacks, and giving the collectives that they start one order on every rank.

Ranks match collectives by their order. But a callback runs on our thread whenever its future
completes, or inside ``then`` if that has happened already, so timing decides where its collectives
fall among the program's own and those of other callbacks. Three rules take timing out of it:

1. Collectives that callbacks start are matched only with each other, wherever the callback runs.
2. They take turns. A future joins a line when the program asks for it, and leaves once it is
   complete and its callbacks have returned. A callback's collective waits for all that are ahead.
   A callback inside ``then`` stands at the end, where it would have stood as an unfinished future.
3. Before each, the ranks compare :func:`describe_callback`. That catches a program that attaches
   its callbacks in another order than it asked for their futures, or to futures outside the line.

There is one line for the process, since a callback may use another group than its future's.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from torch import Future, Tensor

from ._attaching import Attachment, count_overtaken

#: In seconds. If no queued future has been taken for this long, another thread is started.
_STALL = 0.005
#: In seconds. Once a group has ended, its callbacks have this long to notice.
_GRACE = 2.0


class Results(list[Tensor]):
    """A future's value. It is all that a callback's argument shows of where the future is from."""

    #: The ``id`` of the group's :class:`Callbacks`, and what every rank calls the collective.
    origin = 0, ""


class Place:
    """A place in the line. Futures that a callback asks for go just ahead of that callback."""

    def __init__(self) -> None:
        self._line = line = _line
        self._is_first = threading.Condition(line.lock)
        with line.lock:
            parent = _running.place
            if parent is not None and parent._line is line:
                line.places.insert(line.places.index(parent), self)
            else:
                line.places.append(self)

    def wait_until_first(self, seconds: float) -> bool:
        with self._line.lock:
            return self._is_first.wait_for(lambda: self._line.places[0] is self, seconds)

    def leave(self) -> None:
        with self._line.lock:
            (places := self._line.places).remove(self)
            if places:
                places[0]._is_first.notify()


class _Line:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.places: deque[Place] = deque()


class _Running(threading.local):
    #: Whose callbacks this thread is running: the group's, and the future's if it is in the line.
    callbacks: Callbacks | None = None
    place: Place | None = None


_line, _running = _Line(), _Running()


def _forget_parents_line() -> None:
    global _line
    _line = _Line()
    _running.callbacks = _running.place = None


os.register_at_fork(after_in_child=_forget_parents_line)


def wait_for_turn(seconds: float) -> bool:
    """Wait until the calling callback may start a collective, and say whether that was in time."""
    seconds = min(seconds, threading.TIMEOUT_MAX)
    if _running.place is not None:
        return _running.place.wait_until_first(seconds)
    place = Place()
    try:
        return place.wait_until_first(seconds)
    finally:
        place.leave()


def describe_callback(callbacks: Callbacks, own: Attachment, future: Future[object]) -> str:
    """Describe the running callback, which has its turn, in words that all ranks share."""
    # A future that has failed raises its error here.
    with suppress(Exception):
        value = future.value() if own.is_first_link else None
        if isinstance(value, Results) and value.origin[0] == id(callbacks):
            return f"a callback of {value.origin[1]}"
    if overtaken := count_overtaken(own):
        return f"a callback that ran ahead of {overtaken} attached before it ({own.name})"
    return f"the callback {own.name}"


class Callbacks:
    """The threads that complete one group's futures, and so run their callbacks.

    One thread is enough until a callback blocks. It may be waiting for a later future, so a watcher
    then starts more, which end when they find nothing to do. The group's own thread only puts to
    the queues, and so takes no lock that code under a signal handler might hold.
    """

    def __init__(self, on_return: Callable[[], None]) -> None:
        self._on_return = on_return
        #: In both queues, None says to stop.
        self._queue: SimpleQueue[tuple[Callable[[], None], Place | None] | None] = SimpleQueue()
        self._alerts: SimpleQueue[bool | None] = SimpleQueue()
        self._unfinished: set[Callable[[], None]] = set()
        self._taken = 0
        self._threads: list[threading.Thread] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    @property
    def is_calling(self) -> bool:
        """Whether the calling thread is one of these."""
        return _running.callbacks is self

    def start(self) -> None:
        """Call this before ``submit``, which may come when an exiting Python starts no thread."""
        with _line.lock:
            if not self._threads:
                self._start_thread(self._work)
                self._start_thread(self._watch)

    def submit(self, complete: Callable[[], None], place: Place | None) -> None:
        self._unfinished.add(complete)
        self._queue.put((complete, place))
        self._alerts.put(True)

    def close(self) -> None:
        """A daemon thread that is inside PyTorch when Python exits would abort the process."""
        self._alerts.put(None)
        deadline = time.monotonic() + _GRACE
        while (left := deadline - time.monotonic()) > 0:
            if (thread := next(filter(threading.Thread.is_alive, self._threads), None)) is None:
                return
            thread.join(left)

    def _start_thread(self, target: Callable[[], None]) -> None:
        thread = threading.Thread(target=target, name="anyrdma.torch callbacks", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _watch(self) -> None:
        while self._alerts.get():
            while not self._queue.empty():
                taken = self._taken
                time.sleep(_STALL)
                if taken == self._taken:
                    # If the system has no thread to spare, we try again.
                    with suppress(RuntimeError):
                        self._start_thread(self._help)
        self._queue.put(None)

    def _work(self) -> None:
        while self._run_next(block=True):
            pass

    def _help(self) -> None:
        with suppress(Empty):
            while self._run_next(block=False):
                pass

    def _run_next(self, *, block: bool) -> bool:
        if (item := self._queue.get(block)) is None:
            self._queue.put(None)
            return False
        self._taken += 1
        complete, place = item
        _running.callbacks, _running.place = self, place
        try:
            complete()
        finally:
            _running.callbacks = _running.place = None
            if place is not None:
                place.leave()
            self._unfinished.discard(complete)
            self._on_return()
        return True
