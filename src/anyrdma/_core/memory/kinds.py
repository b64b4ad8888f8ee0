"""The kinds of memory that can be registered."""

from __future__ import annotations

import os
from contextlib import suppress

from ..._model.provider import Access, ProtectionDomain, Registration
from ..._util.tensors import Tensor


class Memory:
    """Holds some memory until ``release``, and registers it as often as it is asked to."""

    length: int
    writable: bool = True
    #: None if the CPU must not touch the memory.
    view: memoryview | None = None
    #: What the program passed, if that was a tensor.
    tensor: Tensor | None = None

    def register(self, domain: ProtectionDomain, access: Access) -> Registration:
        raise NotImplementedError

    def release(self) -> None:
        raise NotImplementedError


class HostMemory(Memory):
    view: memoryview

    def __init__(self, view: memoryview) -> None:
        self.view = view
        self.length = len(view)
        self.writable = not view.readonly

    def register(self, domain: ProtectionDomain, access: Access) -> Registration:
        return domain.register(self.view, access)

    def release(self) -> None:
        self.tensor = None
        # A thread may be using the view at this moment, and then drops it when it is done.
        with suppress(BufferError):
            self.view.release()


class DeviceMemory(Memory):
    """Memory that is known only by its address, such as a GPU's."""

    def __init__(self, address: int, length: int, owner: object, *, writable: bool = True) -> None:
        self.address = address
        self.length = length
        self.writable = writable
        self.owner = owner

    def register(self, domain: ProtectionDomain, access: Access) -> Registration:
        return domain.register_address(self.address, self.length, access, owner=self.owner)

    def release(self) -> None:
        self.owner = self.tensor = None


class DmaBuf(DeviceMemory):
    """Part of a dma-buf. Requests call its first byte by its offset."""

    def __init__(self, descriptor: int, offset: int, length: int, owner: object) -> None:
        super().__init__(offset, length, owner)
        # The caller may close its own, and on iWARP the first READ registers the memory again.
        self._descriptor = os.dup(descriptor)

    def register(self, domain: ProtectionDomain, access: Access) -> Registration:
        at = self.address
        return domain.register_dmabuf(
            self._descriptor, self.length, access, offset=at, address=at, owner=self.owner
        )

    def release(self) -> None:
        super().release()
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
