"""Protection domains."""

from __future__ import annotations

import errno
from functools import partial
from typing import TYPE_CHECKING

from ..._model.buffers import flat_view
from ..._model.fields import unsigned
from ..._model.flags import Access
from .context import Context
from .failures import failed
from .library import load
from .memory_region import WRITING, MemoryRegion
from .resource import Resource

if TYPE_CHECKING:
    from ..._model.buffers import Buffer


class ProtectionDomain(Resource):
    """The scope within which keys are valid. Registering blocks in proportion to the size."""

    def __init__(self, context: Context) -> None:
        ffi, verbs, _ = load()
        #: The device.
        self.context = context
        with self._creating():
            self._pointer = verbs.ibv_alloc_pd(context._pointer)
            if not self._pointer:
                raise failed(f"ibv_alloc_pd on {context.name}", ffi.errno)

    def register(
        self, buffer: Buffer, access: Access = Access.LOCAL_WRITE, *, bindable: bool = False
    ) -> MemoryRegion:
        """Pin and register a contiguous buffer.

        :param access: what may be done to it; a right to write remotely implies ``LOCAL_WRITE``
        :param bindable: whether windows may be bound to the region
        :raises ValueError: if the buffer is read-only, and ``access`` allows writing
        :raises RdmaError: if it cannot be pinned, as beyond the locked-memory limit
        """
        library = load()
        view = flat_view(buffer)
        try:
            if view.readonly and access & WRITING:
                raise ValueError("a read-only buffer cannot be written; register with Access.NONE")
            with library.ffi.from_buffer(view) as export:
                address = library.address_of(export)
            start = library.ffi.cast("void *", address)
            return MemoryRegion(
                self,
                "ibv_reg_mr",
                partial(library.verbs.ibv_reg_mr, self._pointer, start, len(view)),
                address=address,
                length=len(view),
                access=access,
                bindable=bindable,
                view=view,
            )
        except BaseException:
            # Or else the traceback would keep the buffer from being resized or closed.
            view.release()
            raise

    def register_address(
        self,
        address: int,
        length: int,
        access: Access = Access.LOCAL_WRITE,
        *,
        owner: object = None,
        bindable: bool = False,
    ) -> MemoryRegion:
        """Register memory that has no buffer, such as a GPU's under a peer-memory driver.

        :param owner: kept alive with the region; without it, keeping the memory is up to you
        """
        ffi, verbs, _ = load()
        address, length = unsigned("address", address, 64), unsigned("length", length, 64)
        return MemoryRegion(
            self,
            "ibv_reg_mr",
            partial(verbs.ibv_reg_mr, self._pointer, ffi.cast("void *", address), length),
            address=address,
            length=length,
            access=access,
            bindable=bindable,
            owner=owner,
        )

    def register_dmabuf(
        self,
        fd: int,
        length: int,
        access: Access = Access.LOCAL_WRITE,
        *,
        offset: int = 0,
        address: int | None = None,
        owner: object = None,
    ) -> MemoryRegion:
        """Register part of a dma-buf. The descriptor may be closed afterwards.

        :param address: what requests call the first byte, by default ``offset``; the two must
            lie equally far into a page
        :param owner: kept alive with the region
        :raises UnsupportedError: if the device or rdma-core cannot register a dma-buf
        """
        call = "ibv_reg_dmabuf_mr"
        register = getattr(load().verbs, call, None)
        if register is None:
            raise failed(call, errno.EOPNOTSUPP, "it needs rdma-core 34 or later")
        offset, length = unsigned("offset", offset, 64), unsigned("length", length, 64)
        address = offset if address is None else unsigned("address", address, 64)
        return MemoryRegion(
            self,
            call,
            partial(register, self._pointer, offset, length, address, unsigned("fd", fd, 31)),
            address=address,
            length=length,
            access=access,
            bindable=False,
            owner=owner,
        )

    def _destroy(self) -> None:
        load().verbs.ibv_dealloc_pd(self._pointer)
