"""Registered memory."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Any

from ..._model.flags import Access
from .failures import pinning_failed
from .library import load
from .resource import Resource

if TYPE_CHECKING:
    from .protection_domain import ProtectionDomain

_WRITING = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
_REMEDIES = {
    errno.EFAULT: "the memory cannot be pinned with these rights; copy it to an ordinary buffer",
    errno.EINVAL: "the buffer must not be empty, and remote writes and atomics need LOCAL_WRITE",
}

# Buffers that the device would not give back, and that must therefore never be freed.
_stranded: list[Any] = []


class MemoryRegion(Resource):
    """A registration. It holds its buffer, which cannot move or be resized, until it is closed."""

    def __init__(self, domain: ProtectionDomain, buffer: memoryview, access: Access) -> None:
        if buffer.readonly and access & _WRITING:
            raise ValueError("a read-only buffer cannot be registered with the right to write")
        library = load()
        ffi, verbs, _ = library
        with self._creating(domain):
            self._export = ffi.from_buffer(buffer)
            self.length = len(self._export)
            self._pointer = verbs.ibv_reg_mr(
                domain._pointer, self._export, self.length, access.value
            )
            if not self._pointer:
                code = ffi.errno
                ffi.release(self._export)
                call = f"ibv_reg_mr of {self.length} bytes on {domain.context.name}"
                raise pinning_failed(call, code, _REMEDIES.get(code))
        self.address = library.address_of(self._export)
        self.lkey: int = self._pointer.lkey
        self.rkey: int = self._pointer.rkey

    def _destroy(self) -> None:
        ffi, verbs, _ = load()
        # EIO means that the device is gone, and the registration with it.
        if verbs.ibv_dereg_mr(self._pointer) in (0, errno.EIO):
            ffi.release(self._export)
        else:
            _stranded.append(self._export)
