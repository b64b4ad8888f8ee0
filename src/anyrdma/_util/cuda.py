"""NVIDIA's driver, and waiting for the work that is queued on CUDA streams."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import anyio

LIBRARY = "libcuda.so.1"

# Streams are pointers, which other libraries hand over as integers.
_DECLARATIONS = """
int cuInit(unsigned flags);
int cuGetErrorName(int error, const char **name);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDeviceGetPCIBusId(char *text, int length, int device);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuDevicePrimaryCtxRelease_v2(int device);
int cuCtxPushCurrent_v2(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuCtxGetFlags(unsigned *flags);
int cuCtxSetFlags(unsigned flags);
int cuThreadExchangeStreamCaptureMode(int *mode);
int cuPointerGetAttribute(void *value, int attribute, unsigned long long pointer);
int cuPointerSetAttribute(const void *value, int attribute, unsigned long long pointer);
int cuMemGetHandleForAddressRange(
    void *handle, unsigned long long pointer, size_t size, int type, unsigned long long flags);
int cuStreamCreate(uintptr_t *stream, unsigned flags);
int cuStreamDestroy_v2(uintptr_t stream);
int cuEventCreate(void **event, unsigned flags);
int cuEventRecord(void *event, uintptr_t stream);
int cuEventQuery(void *event);
int cuEventDestroy_v2(void *event);
"""
_NOT_READY = 600
_POINTER_DEVICE_ORDINAL = 9
_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING, _CAPTURE_MODE_RELAXED = 1, 2, 2
#: In seconds. An event has no descriptor to wait on, so it is polled, less and less often.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 50e-6, 2e-3


class Driver:
    """Every failure is an ``OSError`` whose ``strerror`` says what is lacking."""

    def __init__(self) -> None:
        import cffi

        self.ffi = cffi.FFI()
        try:
            self.library: Any = self.ffi.dlopen(LIBRARY)
        except OSError:
            raise lacking(f"cannot load {LIBRARY}, which NVIDIA's driver installs") from None
        self.ffi.cdef(_DECLARATIONS)
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object, accept: int = 0) -> bool:
        """Return True for success, and False for the error whose code is ``accept``."""
        if not hasattr(self.library, name):
            raise lacking(f"the CUDA driver is too old to have {name}")
        if (code := getattr(self.library, name)(*arguments)) not in (0, accept):
            text = self.ffi.new("const char **")
            known = not self.library.cuGetErrorName(code, text)
            raise lacking(f"{name}: {os.fsdecode(self.ffi.string(text[0])) if known else code}")
        return not code

    def get(self, name: str, *arguments: object, kind: str = "int") -> Any:
        """Call a function whose first parameter is its result."""
        result = self.ffi.new(f"{kind} *")
        self.call(name, result, *arguments)
        return result[0]

    def gpu_of(self, address: int) -> int:
        """Return the ordinal of the GPU that has this memory."""
        return int(self.get("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, address))

    def bus_id_of(self, gpu: int) -> str:
        """Return a GPU's PCI address, such as ``0000:3B:00.0``."""
        text = self.ffi.new("char[32]")
        self.call("cuDeviceGetPCIBusId", text, len(text), self.get("cuDeviceGet", gpu))
        return os.fsdecode(self.ffi.string(text))

    @contextmanager
    def retained(self, gpu: int) -> Iterator[object]:
        """Yield a GPU's primary context, which is the one that libraries of tensors use."""
        device = self.get("cuDeviceGet", gpu)
        context = self.get("cuDevicePrimaryCtxRetain", device, kind="void *")
        try:
            yield context
        finally:
            self.call("cuDevicePrimaryCtxRelease_v2", device)

    @contextmanager
    def current(self, context: object) -> Iterator[None]:
        """Make a context this thread's for a while, since it may have another, or none."""
        self.call("cuCtxPushCurrent_v2", context)
        # In the default mode, our calls would spoil a graph that any thread is capturing.
        mode = self.ffi.new("int *", _CAPTURE_MODE_RELAXED)
        self.call("cuThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            self.call("cuThreadExchangeStreamCaptureMode", mode)
            self.get("cuCtxPopCurrent_v2", kind="void *")


driver = functools.cache(Driver)


def lacking(reason: str) -> OSError:
    return OSError(errno.EOPNOTSUPP, reason)


def has_driver() -> bool:
    try:
        driver()
    except OSError:
        return False
    return True


class QueuedWork:
    """What CUDA streams had been given to do when a call was made. A NIC must wait for that.

    The caller's thread names the streams, since each thread has a current stream of its own, and
    then calls ``record``. Work that is queued later is not waited for. Without a driver there can
    be no work, and it is left to registration to say what is wrong.
    """

    def __init__(self) -> None:
        self._contexts: dict[int, object] = {}
        self._own_streams: dict[int, int] = {}
        self._streams: set[tuple[object, int]] = set()
        self._events: list[tuple[object, object]] = []
        self._resources = ExitStack()
        self._pause = _SHORTEST_PAUSE

    def add(self, gpu: int, stream: int) -> None:
        if has_driver():
            self._streams.add((self._context(gpu), stream))

    def own_stream(self, gpu: int) -> int | None:
        """Return a stream for a DLPack producer, which makes it wait for the producer's own.

        Calls do not share one, or each would wait for the work of all that came before it.
        """
        if gpu not in self._own_streams and has_driver():
            kind = "uintptr_t"
            stream = self._create(self._context(gpu), "cuStream", _STREAM_NON_BLOCKING, kind)
            self._own_streams[gpu] = stream
        if gpu in self._own_streams:
            self.add(gpu, self._own_streams[gpu])
        return self._own_streams.get(gpu)

    def record(self) -> None:
        while self._streams:
            context, stream = self._streams.pop()
            event = self._create(context, "cuEvent", _EVENT_DISABLE_TIMING, "void *")
            _call_in(context, "cuEventRecord", event, stream)
            self._events.append((context, event))

    def is_done(self) -> bool:
        while self._events:
            context, event = self._events[-1]
            if not _call_in(context, "cuEventQuery", event, accept=_NOT_READY):
                return False
            self._events.pop()
        self.close()
        return True

    async def pause(self) -> None:
        """Sleep until it is worth asking ``is_done`` again."""
        await anyio.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    async def wait(self) -> None:
        while not self.is_done():
            await self.pause()

    def close(self) -> None:
        # After a kernel's fault every call fails, and the driver frees all with the context.
        with suppress(OSError):
            self._resources.close()

    __del__ = close

    def _context(self, gpu: int) -> object:
        if gpu not in self._contexts:
            self._contexts[gpu] = self._resources.enter_context(driver().retained(gpu))
        return self._contexts[gpu]

    def _create(self, context: object, prefix: str, flags: int, kind: str) -> Any:
        with driver().current(context):
            handle = driver().get(f"{prefix}Create", flags, kind=kind)
        self._resources.callback(_call_in, context, f"{prefix}Destroy_v2", handle)
        return handle


def _call_in(context: object, name: str, *arguments: object, accept: int = 0) -> bool:
    with driver().current(context):
        return driver().call(name, *arguments, accept=accept)
