"""The handle of one operation, which the group's thread finishes and any other may wait for."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._util.loop_thread import Latch

#: A future's callbacks may wait for further collectives, as PowerSGD's do, so they cannot run on
#: the group's thread. These threads start only as they are needed.
_callbacks = ThreadPoolExecutor(256, "anyrdma.torch callbacks")


class Work(dist.Work):
    def __init__(self, name: str, outputs: list[Tensor]) -> None:
        super().__init__()
        self.name = name
        self.source: int | None = None
        #: For a send or a receive, how long a wait lasts by default, and what then cancels it.
        self.limit: tuple[float, Callable[[Work], None]] | None = None
        self._outputs = outputs
        self._error: Exception | None = None
        self._done = Latch()
        self._guard = threading.RLock()
        #: Whichever thread pops the promise fulfils it. The group's thread takes no lock, which
        #: code that a signal handler has interrupted might hold.
        self._promises: list[Future[list[Tensor]]] = []
        self._future: Future[list[Tensor]] | None = None

    def finish(self, error: Exception | None) -> None:
        if self._done.is_set:
            return
        self._error = error
        self._done.set()
        if (promise := self._take_promise()) is not None:
            try:
                _callbacks.submit(self._fulfil, promise)
            except RuntimeError:
                # The interpreter is exiting, and starts no more threads.
                self._fulfil(promise)

    def _take_promise(self) -> Future[list[Tensor]] | None:
        try:
            return self._promises.pop()
        except IndexError:
            return None

    def _fulfil(self, promise: Future[list[Tensor]]) -> None:
        if self._error is None:
            promise.set_result(self._outputs)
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
                self._future = promise.then(lambda done: done.wait())
                self._promises.append(promise)
                if self._done.is_set and self._take_promise() is not None:
                    self._fulfil(promise)
            return self._future

    def is_completed(self) -> bool:
        return self._done.is_set

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        if self.source is None:
            raise RuntimeError("only a receive that has finished has a source rank")
        return self.source

    source_rank = _source_rank
