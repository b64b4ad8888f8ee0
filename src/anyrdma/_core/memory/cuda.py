"""Registering CUDA memory: as a dma-buf where both sides can, or else through nvidia-peermem."""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..._model.errors import UnsupportedError
from ..._model.provider import Access, ProtectionDomain, Registration
from ..._util.cuda import Driver, driver, lacking
from .kinds import DeviceMemory

PEER_MEMORY_MODULE = Path("/sys/module/nvidia_peermem")

_POINTER_SYNC_MEMOPS, _POINTER_IS_MANAGED = 6, 8
_CONTEXT_SYNC_MEMOPS = 0x80
_DEVICE_DMA_BUF_SUPPORTED = 124
_HANDLE_DMA_BUF_FD = 1


class CudaMemory(DeviceMemory):
    def register(self, domain: ProtectionDomain, access: Access) -> Registration:
        try:
            with _exported(self.address, self.length) as descriptor:
                return domain.register_dmabuf(
                    descriptor,
                    self.length,
                    access,
                    offset=self.address % mmap.PAGESIZE,
                    address=self.address,
                    owner=self.owner,
                )
        except _AsynchronousError as error:
            raise UnsupportedError(errno.EOPNOTSUPP, str(error)) from None
        except OSError as error:
            as_dmabuf = error.strerror
        try:
            return super().register(domain, access)
        except OSError as error:
            if PEER_MEMORY_MODULE.exists() or error.errno == errno.ENOMEM:
                error.add_note(f"As a dma-buf it failed too: {as_dmabuf}")
                raise
        raise UnsupportedError(
            errno.EOPNOTSUPP,
            f"CUDA memory can be registered in two ways, and this host has neither. As a dma-buf: "
            f"{as_dmabuf}. By address: the kernel module nvidia-peermem is not loaded; run "
            f"`modprobe nvidia-peermem`, or move the data through a buffer on the host",
        )


class _AsynchronousError(Exception):
    """Neither way of registering the memory would be safe."""


def _make_copies_synchronous(cuda: Driver, address: int) -> None:
    """Without this, a synchronous cudaMemcpy may return before the NIC can see its bytes."""
    try:
        cuda.call(
            "cuPointerSetAttribute", cuda.ffi.new("unsigned *", 1), _POINTER_SYNC_MEMOPS, address
        )
    except OSError as refusal:
        # Memory from the virtual memory API has no such flag of its own, but its context has.
        try:
            flags = cuda.get("cuCtxGetFlags", kind="unsigned")
            if not flags & _CONTEXT_SYNC_MEMOPS:
                cuda.call("cuCtxSetFlags", flags | _CONTEXT_SYNC_MEMOPS)
        except OSError as error:
            raise _AsynchronousError(
                f"CUDA will not make copies to this memory synchronous, so a NIC could read stale "
                f"bytes ({refusal.strerror}; {error.strerror}); use a driver for CUDA 12.1 or "
                f"later, or memory from cudaMalloc, as PyTorch's is without expandable_segments"
            ) from None


@contextmanager
def _exported(address: int, length: int) -> Iterator[int]:
    """Yield a dma-buf of the pages that hold this range."""
    cuda = driver()
    if cuda.get("cuPointerGetAttribute", _POINTER_IS_MANAGED, address):
        raise ValueError(
            "register: managed CUDA memory moves between the GPU and the host, so a NIC cannot "
            "use it; allocate ordinary device memory"
        )
    gpu = cuda.gpu_of(address)
    with ExitStack() as stack:
        stack.enter_context(cuda.current(stack.enter_context(cuda.retained(gpu))))
        _make_copies_synchronous(cuda, address)
        device = cuda.get("cuDeviceGet", gpu)
        if not cuda.get("cuDeviceGetAttribute", _DEVICE_DMA_BUF_SUPPORTED, device):
            raise lacking(
                f"GPU {gpu} exports none; that takes NVIDIA's open kernel modules, "
                f"Linux 5.12 and a data-centre or workstation GPU"
            )
        start = address - address % mmap.PAGESIZE
        size = -(-(address + length - start) // mmap.PAGESIZE) * mmap.PAGESIZE
        descriptor = cuda.get("cuMemGetHandleForAddressRange", start, size, _HANDLE_DMA_BUF_FD, 0)
        stack.callback(os.close, descriptor)
        yield descriptor
