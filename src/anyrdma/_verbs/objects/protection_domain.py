"""Protection domains."""

from ..._model.flags import Access
from .context import Context
from .failures import failed
from .library import load
from .memory_region import MemoryRegion
from .resource import Resource


class ProtectionDomain(Resource):
    """The scope within which keys are valid."""

    def __init__(self, context: Context) -> None:
        ffi, verbs, _ = load()
        self.context = context
        with self._creating():
            self._pointer = verbs.ibv_alloc_pd(context._pointer)
            if not self._pointer:
                raise failed(f"ibv_alloc_pd on {context.name}", ffi.errno)

    def register(self, buffer: memoryview, access: Access) -> MemoryRegion:
        """Pin and register a contiguous buffer. This blocks in proportion to its size."""
        return MemoryRegion(self, buffer, access)

    def _destroy(self) -> None:
        load().verbs.ibv_dealloc_pd(self._pointer)
