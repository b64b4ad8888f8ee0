"""Using a caller's buffer for the length of one call, and no longer.

A buffer cannot be resized or unmapped while a view of it lives, and a traceback keeps every frame's
variables alive. So each view is released by hand. The argument may itself be a temporary view, such
as ``memoryview(data)[8:]``, so each public call also deletes its own name for it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import anyio

from ..._util.buffers import locate
from ..._util.tensors import tensor_of
from .cuda import CudaMemory
from .kinds import HostMemory, Memory

if TYPE_CHECKING:
    from ..._util.buffers import Buffer

#: In seconds. Pinning mostly takes far less, but can take too long to hold a cancelled task for.
_THREAD_PATIENCE = 1


def borrow(buffer: Buffer) -> Memory:
    """Return the memory of a buffer or a tensor, which the caller must release."""
    try:
        found = locate(buffer)
        is_view = type(buffer) is memoryview
    finally:
        del buffer
    memory: Memory
    if isinstance(found, memoryview):
        memory = HostMemory(found)
        # A view of a tensor is a transfer's or a group's, and they look after the tensor.
        if not is_view:
            memory.tensor = tensor_of(found)
    else:
        memory = CudaMemory(found.address, found.nbytes, found.owner, writable=not found.readonly)
        memory.tensor = found
    return memory


async def wait_for_thread(finished: anyio.Event, error: BaseException) -> None:
    """If ``error`` is a cancellation, give the thread that holds the buffer time to let it go."""
    if not isinstance(error, GeneratorExit) and isinstance(error, anyio.get_cancelled_exc_class()):
        with anyio.move_on_after(_THREAD_PATIENCE, shield=True):
            await finished.wait()
