"""Registering CUDA memory: as a dma-buf where both sides can, or else through nvidia-peermem."""

from __future__ import annotations

import errno
import functools
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..._model.errors import UnsupportedError
from ..._model.provider import Access, ProtectionDomain, Registration
from .kinds import DeviceMemory

LIBRARY = "libcuda.so.1"
PEER_MEMORY_MODULE = Path("/sys/module/nvidia_peermem")

_DECLARATIONS = """
int cuInit(unsigned flags);
int cuGetErrorName(int error, const char **name);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuDevicePrimaryCtxRelease_v2(int device);
int cuCtxPushCurrent_v2(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuPointerGetAttribute(void *value, int attribute, unsigned long long pointer);
int cuPointerSetAttribute(const void *value, int attribute, unsigned long long pointer);
int cuMemGetHandleForAddressRange(
    void *handle, unsigned long long pointer, size_t size, int type, unsigned long long flags);
"""
_POINTER_SYNC_MEMOPS, _POINTER_IS_MANAGED, _POINTER_DEVICE_ORDINAL = 6, 8, 9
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
            f"`modprobe nvidia-peermem`, or copy the data to the host",
        )


class _Driver:
    def __init__(self) -> None:
        import cffi

        self.ffi = cffi.FFI()
        try:
            self.library: Any = self.ffi.dlopen(LIBRARY)
        except OSError:
            raise _lacking(f"cannot load {LIBRARY}, which NVIDIA's driver installs") from None
        self.ffi.cdef(_DECLARATIONS)
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        if not hasattr(self.library, name):
            raise _lacking(f"the CUDA driver is older than 11.7, and has no {name}")
        if code := getattr(self.library, name)(*arguments):
            text = self.ffi.new("const char **")
            known = not self.library.cuGetErrorName(code, text)
            raise _lacking(f"{name}: {os.fsdecode(self.ffi.string(text[0])) if known else code}")

    def get(self, name: str, *arguments: object, kind: str = "int") -> Any:
        """Call a function whose first parameter is its result."""
        result = self.ffi.new(f"{kind} *")
        self.call(name, result, *arguments)
        return result[0]


_driver = functools.cache(_Driver)


def _lacking(reason: str) -> UnsupportedError:
    return UnsupportedError(errno.EOPNOTSUPP, reason)


@contextmanager
def _exported(address: int, length: int) -> Iterator[int]:
    """Yield a dma-buf of the pages that hold this range."""
    driver = _driver()
    if driver.get("cuPointerGetAttribute", _POINTER_IS_MANAGED, address):
        raise ValueError(
            "register: managed CUDA memory moves between the GPU and the host, so a NIC cannot "
            "use it; allocate ordinary device memory"
        )
    ordinal = driver.get("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, address)
    device = driver.get("cuDeviceGet", ordinal)
    with ExitStack() as stack:
        # This may be a worker thread, which has no current context.
        context = driver.get("cuDevicePrimaryCtxRetain", device, kind="void *")
        stack.callback(driver.call, "cuDevicePrimaryCtxRelease_v2", device)
        driver.call("cuCtxPushCurrent_v2", context)
        stack.callback(driver.get, "cuCtxPopCurrent_v2", kind="void *")
        # Without this, a synchronous cudaMemcpy may return before the NIC can see its bytes.
        # Memory from the virtual memory API refuses it, and can be registered all the same.
        one = driver.ffi.new("unsigned *", 1)
        driver.library.cuPointerSetAttribute(one, _POINTER_SYNC_MEMOPS, address)
        if not driver.get("cuDeviceGetAttribute", _DEVICE_DMA_BUF_SUPPORTED, device):
            raise _lacking(
                f"GPU {ordinal} exports none; that takes NVIDIA's open kernel modules, "
                f"Linux 5.12 and a data-centre or workstation GPU"
            )
        start = address - address % mmap.PAGESIZE
        size = -(-(address + length - start) // mmap.PAGESIZE) * mmap.PAGESIZE
        descriptor = driver.get("cuMemGetHandleForAddressRange", start, size, _HANDLE_DMA_BUF_FD, 0)
        stack.callback(os.close, descriptor)
        yield descriptor
