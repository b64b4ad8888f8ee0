"""Using a caller's buffer for the length of one call, and no longer.

A buffer cannot be resized or unmapped while a view of it lives, and a traceback keeps every frame's
variables alive. So each view is released by hand. The argument may itself be a temporary view, such
as ``memoryview(data)[8:]``, so each public call also deletes its own name for it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import anyio

from ..._util.buffers import locate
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
    finally:
        del buffer
    if isinstance(found, memoryview):
        return HostMemory(found)
    return CudaMemory(found.address, found.nbytes, found.owner, writable=not found.readonly)


async def wait_for_thread(finished: anyio.Event, error: BaseException) -> None:
    """If ``error`` is a cancellation, give the thread that holds the buffer time to let it go."""
    if not isinstance(error, GeneratorExit) and isinstance(error, anyio.get_cancelled_exc_class()):
        with anyio.move_on_after(_THREAD_PATIENCE, shield=True):
            await finished.wait()
