"""The handle of one operation, which the group's thread finishes and any other may wait for."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.futures import Future

from .._util.loop_thread import Latch
from ._attaching import unfollowed_then
from ._callbacks import Callbacks, Place, Results
from ._eager import eager

NAME = "anyrdma"
#: These are the values of PyTorch's ``WorkResult``.
_SUCCESS, _COMMUNICATION_ERROR = 0, 2


@eager
class Work(dist.Work):
    """``is_a_write`` says that autograd is to see the outputs change."""

    def __init__(
        self, name: str, callbacks: Callbacks, outputs: list[Tensor], *, is_a_write: bool = False
    ) -> None:
        super().__init__()
        self.name = name
        self.outputs = Results(outputs)
        self.source: int | None = None
        #: For a send or a receive, how long a wait lasts by default, and what then cancels it.
        self.limit: tuple[float, Callable[[Work], None]] | None = None
        self._callbacks = callbacks
        self._is_a_write = is_a_write
        self._error: Exception | None = None
        self._done = Latch()
        self._guard = threading.RLock()
        #: Whichever thread pops a promise fulfils it. The group's thread takes no lock, which code
        #: that a signal handler has interrupted might hold.
        self._promises: list[tuple[Future[list[Tensor]], Place | None]] = []
        self._verdicts: list[Future[int]] = []
        self._future: Future[list[Tensor]] | None = None

    def on_start(self) -> None:
        """The group has accepted this work."""

    def finish(self, error: Exception | None) -> None:
        if self._done.is_set:
            return
        if self._is_a_write:
            increment_version(self.outputs)
        self._error = error
        # A trace that is dumped just after a wait must have the verdict already.
        self._give_verdicts()
        self._done.set()
        self._give_verdicts()
        with suppress(IndexError):
            promise, place = self._promises.pop()
            self._callbacks.submit(partial(self._fulfil, promise), place)

    def _give_verdicts(self) -> None:
        with suppress(IndexError):
            while self._verdicts:
                self._verdicts.pop().set_result(_COMMUNICATION_ERROR if self._error else _SUCCESS)

    def _fulfil(self, promise: Future[list[Tensor]]) -> None:
        if self._error is None:
            promise.set_result(self.outputs)
        else:
            promise.set_exception(self._error)  # type: ignore[arg-type]

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To PyTorch, a timeout of zero is none.
        seconds = timeout.total_seconds() if timeout else self.limit[0] if self.limit else math.inf
        if not self._done.wait(seconds):
            late = dist.DistBackendError(f"{self.name} timed out after {seconds:g} s")
            if self.limit is None:
                raise late
            self.limit[1](self)
            self._done.wait()
            if self._error is not None:
                raise late
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Future[list[Tensor]]:
        with self._guard:
            if self._future is None:
                promise: Future[list[Tensor]] = Future()
                # DDP's C++ takes set_exception for a result. It does see a callback's error.
                self._future = unfollowed_then(promise, lambda done: done.wait())
                if self._done.is_set:
                    self._fulfil(promise)
                else:
                    self._promise(promise)
            return self._future

    def _promise(self, promise: Future[list[Tensor]]) -> None:
        self._callbacks.start()
        # Messages finish in no order that the ranks share, so they hold no place in the line.
        self._promises.append((promise, Place() if self.limit is None else None))
        if self._done.is_set:
            with suppress(IndexError):
                _, place = self._promises.pop()
                if place is not None:
                    place.leave()
                self._fulfil(promise)

    def get_future_result(self) -> Future[int]:
        """The flight recorder learns from this that the work has ended."""
        self._verdicts.append(verdict := Future[int]())
        if self._done.is_set:
            self._give_verdicts()
        return verdict

    def is_completed(self) -> bool:
        return self._done.is_set

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def _source_rank(self) -> int:
        if self.source is None:
            raise RuntimeError("only a receive that has finished has a source rank")
        return self.source

    source_rank = _source_rank
