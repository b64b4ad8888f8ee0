"""Keeping the memory of a PyTorch storage allocated, whatever is done to the storage.

A reference to a tensor or to its storage does not do that. ``resize_`` and ``share_memory_`` free
the memory at once, from any thread, and FSDP resizes its parameters in every step. Looking before
each access would not help, since a NIC that is reading or writing cannot be asked to look.

So while a storage is held, it changes places with a slice of itself, the *keeper*. The keeper then
owns the memory, and the storage only points at it. Nothing moves, and tensors work as before. When
the last hold goes, the two change back. If the storage has been given other memory by then, the
keeper frees the old.

A storage that only points at memory cannot be resized, so PyTorch refuses to grow its tensors. The
storage's own ``resize_``, which is what FSDP calls, is shadowed by one that gives it new memory.
"""

from __future__ import annotations

import os
import threading
from functools import partial
from typing import Any

# The garbage collector can drop a hold in a thread that has the lock already.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class _Allocation:
    """The memory that a storage has, or had. While it has it, this is the storage's ``resize_``."""

    __slots__ = ("holds", "keeper", "storage")

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self.holds = 0
        #: None while nothing holds the memory, and on a PyTorch that cannot swap storages.
        self.keeper: Any = None

    def is_left(self) -> bool:
        # No other memory can get this address while the keeper lives.
        return self.keeper is not None and self.keeper.data_ptr() != self.storage.data_ptr()

    def keep(self) -> None:
        storage = self.storage
        storage.resize_ = self
        if hasattr(storage, "_swap_data_ptr_"):
            self.keeper = storage[:]
            storage._swap_data_ptr_(self.keeper)

    def give_back(self) -> None:
        storage = self.storage
        if self.keeper is not None and not self.is_left():
            storage._swap_data_ptr_(self.keeper)
        self.keeper = None
        if storage.resize_ is self:
            del storage.resize_

    def __call__(self, size: int) -> Any:
        """Resize the storage as PyTorch would, but leave its old memory to the keeper."""
        storage = self.storage
        kind: Any = type(storage)
        with _lock:
            keeper = self.keeper
            if self.holds and keeper is None:
                raise RuntimeError(
                    "anyrdma is using this storage, and this version of PyTorch cannot keep its "
                    "memory through a resize; wait for the call or close the registration first"
                )
            if not self.holds or self.is_left() or not keeper.resizable():
                return kind.resize_(storage, size)
            # new() keeps the allocator of pinned memory, but among GPUs it takes the current one.
            new = partial(kind, device=storage.device) if storage.is_cuda else keeper.new
            resized = new().resize_(size)
            if common := min(size, keeper.nbytes()):
                resized[:common].copy_(keeper[:common])
            # Storages can change places only if they are of one size, or one is empty.
            storage._swap_data_ptr_(new())
            storage._swap_data_ptr_(resized)
            del storage.resize_
            return storage


class Hold:
    """The memory that ``storage`` has now stays allocated for as long as this lives."""

    __slots__ = ("_allocation", "_storage")

    def __init__(self, storage: Any) -> None:
        self._allocation: _Allocation | None = None
        # Shared memory never moves, so this is enough for it. After changing places, PyTorch would
        # no longer know it for shared.
        self._storage = storage
        if not storage.nbytes() or (storage.is_shared() and not storage.is_cuda):
            return
        with _lock:
            allocation = storage.resize_
            if type(allocation) is not _Allocation or allocation.is_left():
                allocation = _Allocation(storage)
            allocation.holds += 1
            self._allocation = allocation
            if allocation.holds == 1:
                allocation.keep()

    def __del__(self) -> None:
        if (allocation := self._allocation) is not None:
            with _lock:
                allocation.holds -= 1
                if not allocation.holds:
                    allocation.give_back()
