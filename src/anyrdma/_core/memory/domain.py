"""Protection domains, and the registration of memory in them."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol, final

import anyio
from anyio.abc import AsyncResource
from anyio.lowlevel import checkpoint

from ..._model.errors import RdmaError
from ..._model.provider import Access, Device, Registration
from ..._util.fields import unsigned
from ..._util.tensors import Tensor, view_at
from ..running.reactor import Reactor
from ..running.runtime import Runtime, Stage
from .borrowing import borrow, wait_for_thread
from .kinds import DeviceMemory, DmaBuf, HostMemory, Memory
from .regions import MemoryRegion

if TYPE_CHECKING:
    from ..._util.buffers import Buffer

#: Pinning less than this takes about as long as the trip to a thread would.
_THREAD_THRESHOLD = 1 << 20

_WRITING = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
#: The rights of a READ's destination on iWARP, and those that it keeps from its region.
_SINK, _KEPT = Access.LOCAL_WRITE | Access.REMOTE_WRITE, Access.RELAXED_ORDERING


def _check_rights(memory: Memory, access: Access) -> None:
    if not isinstance(access, Access):
        raise TypeError(f"register: access must be made of Access flags, not {access!r}")
    if access & _WRITING and not memory.writable:
        raise ValueError(
            f"register: {(access & _WRITING).name} needs a writable buffer and this one is "
            f"read-only; pass a bytearray, for instance"
        )


class _User(Protocol):
    """A queue pair in the domain, or a listener or a task that is to make one."""

    def end(self, cause: BaseException) -> None: ...


@final
class Domain(AsyncResource):
    """A protection domain: memory that is registered once, for many connections.

    :meth:`Fabric.open_domain` makes it. Every peer connected in the domain can reach each region
    that has remote rights, by guessing its key if need be.
    """

    def __init__(self, runtime: Runtime, reactor: Reactor, device: Device) -> None:
        self._runtime = runtime
        self._reactor = reactor
        self._device = device
        self._protection = device.create_domain()
        self._regions: set[MemoryRegion] = set()
        #: The regions whose work needs more than their memory: see ``tensor_work.py``.
        self._tensors: dict[MemoryRegion, Tensor] = {}
        self._users: set[_User] = set()
        self._threads = 0
        self._closed = False
        runtime.own(self, Stage.DOMAINS, self._abort)

    async def register(self, buffer: Buffer, access: Access = Access.NONE) -> MemoryRegion:
        """Register any contiguous buffer, or a tensor in the host's or CUDA's memory, in place.

        :param access: the peers' rights. Local write access is implied if the buffer is writable.
        :raises UnsupportedError: if this host cannot give the device a GPU's memory
        """
        try:
            memory = borrow(buffer)
        finally:
            del buffer
        try:
            # Peers may use the memory as soon as this returns.
            if memory.tensor is not None and memory.tensor.work is not None:
                await memory.tensor.work.wait()
        except BaseException:
            memory.release()
            raise
        region = await self._register(memory, access)
        if (tensor := memory.tensor) is not None and (tensor.is_pytorch or tensor.work):
            self._tensors[region] = tensor
        return region

    async def register_address(
        self,
        address: int,
        length: int,
        access: Access = Access.NONE,
        *,
        owner: object,
        host_accessible: bool = False,
    ) -> MemoryRegion:
        """Register ``length`` bytes at a pointer.

        :param owner: whatever keeps the memory allocated. The region holds it.
        :param host_accessible: whether the CPU may read and write the memory, which ``soft`` needs
        """
        address, length = unsigned("address", address, 64), unsigned("length", length, 63)
        if length and not address:
            raise ValueError("register_address: the address is null")
        if host_accessible:
            return await self._register(HostMemory(view_at(address, length, owner)), access)
        return await self._register(DeviceMemory(address, length, owner), access)

    async def register_dmabuf(
        self,
        descriptor: int,
        offset: int,
        length: int,
        access: Access = Access.NONE,
        *,
        owner: object,
    ) -> MemoryRegion:
        """Register ``length`` bytes of a dma-buf. The descriptor stays the caller's to close.

        :param owner: whatever keeps the memory allocated. The region holds it.
        :raises UnsupportedError: if the device cannot register a dma-buf
        """
        descriptor = unsigned("descriptor", descriptor, 31)
        offset, length = unsigned("offset", offset, 64), unsigned("length", length, 63)
        try:
            memory = DmaBuf(descriptor, offset, length, owner)
        except OSError as error:
            message = f"register_dmabuf: descriptor {descriptor}: {error.strerror}"
            raise RdmaError(error.errno, message) from None
        return await self._register(memory, access)

    async def _register(self, memory: Memory, access: Access) -> MemoryRegion:
        """Make a region that owns ``memory``, or else release it."""
        try:
            _check_rights(memory, access)
            rights = access | Access.LOCAL_WRITE if memory.writable else access
            try:
                return self._adopt(memory, rights, await self._pin(memory, rights))
            except RdmaError as error:
                if error.errno != errno.EFAULT or access & _WRITING or not memory.writable:
                    raise
            # The kernel pins a writable mapping of a file on disk only for reading.
            return self._adopt(memory, access, await self._pin(memory, access))
        except BaseException:
            memory.release()
            raise

    async def aclose(self) -> None:
        """Close the domain's regions, and abort the connections that still use it."""
        self._runtime.check_closer()
        try:
            self._end_queue_pairs()
            for region in [region for region in self._regions if self._is_slow(region._memory)]:
                if region in self._regions:
                    await self._release(region)
        finally:
            self._abort()
        await checkpoint()

    def _register_now(self, view: memoryview) -> MemoryRegion:
        """Register a buffer of our own, which no peer can reach."""
        self._check_open()
        access = Access.LOCAL_WRITE
        return self._adopt(HostMemory(view), access, self._protection.register(view, access))

    def _adopt(self, memory: Memory, access: Access, pinned: Registration) -> MemoryRegion:
        region = MemoryRegion(memory, access, pinned, self, self._release)
        self._regions.add(region)
        return region

    async def _open_for_reads(self, regions: Iterable[MemoryRegion]) -> None:
        """Let READs land in ``regions`` on iWARP, where the response is a remote write.

        That right goes to a second key, so that ``region.remote`` still grants only what was
        asked for.
        """
        for region in regions:
            region._check_open()
            if region._read_sink is None:
                try:
                    sink = await self._pin(region._memory, region._access & _KEPT | _SINK)
                except (ValueError, RdmaError):
                    if region._domain is self:
                        raise
                    # The region was closed meanwhile, and the caller's own checks will say why.
                    continue
                if region._domain is self and region._read_sink is None:
                    region._read_sink = sink
                else:
                    sink.close()

    async def _pin(self, memory: Memory, access: Access) -> Registration:
        """Register, in a thread if that is slow. What a cancelled caller leaves is closed."""
        await checkpoint()
        self._check_open()
        if not memory.length:
            # Drivers refuse to register nothing, yet some check the key of an empty request.
            return self._protection.register(memoryview(bytearray(1)), access)
        if isinstance(memory, DeviceMemory) and not self._device.pins_memory:
            # The provider refuses it in its own words, before any GPU's driver is loaded.
            return DeviceMemory.register(memory, self._protection, access)
        if not self._is_slow(memory):
            return memory.register(self._protection, access)

        outcome: list[Registration | Exception] = []
        finished = anyio.Event()
        wanted = True

        def register() -> None:
            try:
                if wanted:
                    outcome.append(memory.register(self._protection, access))
            except Exception as error:
                outcome.append(error)

        def discard() -> None:
            if outcome and not isinstance(result := outcome.pop(), Exception):
                result.close()

        def deliver() -> None:
            if not wanted or self._closed:
                discard()
            finished.set()

        self._in_thread(register, deliver)
        try:
            await finished.wait()
            self._check_open()
        except BaseException as error:
            wanted = False
            if finished.is_set():
                discard()
            else:
                await wait_for_thread(finished, error)
            raise
        result = outcome.pop()
        if not isinstance(result, Exception):
            return result
        try:
            raise result
        finally:
            # A cycle through this frame would keep a GPU's memory until the collector ran.
            del result

    async def _release(self, region: MemoryRegion) -> None:
        self._runtime.check_closer()
        if not self._is_slow(region._memory):
            self._release_now(region)
            return
        finished = anyio.Event()
        self._in_thread(self._detach(region), finished.set)
        try:
            with anyio.CancelScope(shield=True):
                await finished.wait()
        except BaseException as error:
            # asyncio's Task.cancel() goes through the shield.
            await wait_for_thread(finished, error)
            raise

    def _release_now(self, region: MemoryRegion) -> None:
        if region in self._regions:
            self._detach(region)()

    def _detach(self, region: MemoryRegion) -> Callable[[], None]:
        """Mark ``region`` closed, and return the step that unpins it."""
        self._regions.remove(region)
        self._tensors.pop(region, None)
        region._domain = None

        def unpin() -> None:
            region._registration.close()
            if region._read_sink is not None:
                region._read_sink.close()
            region._memory.release()

        return unpin

    def _is_slow(self, memory: Memory) -> bool:
        # A GPU's driver takes milliseconds, whatever the size.
        long = memory.length > _THREAD_THRESHOLD or memory.view is None
        return long and self._device.pins_memory and not self._runtime.inherited

    def _in_thread(self, function: Callable[[], None], then: Callable[[], None]) -> None:
        def finish() -> None:
            then()
            self._threads -= 1
            if self._closed and not self._threads:
                self._protection.close()

        self._runtime.threads.start(function, finish)
        self._threads += 1

    def _check_open(self) -> None:
        self._runtime.check_caller()
        if self._closed:
            raise anyio.ClosedResourceError("the protection domain is closed")

    def _end_queue_pairs(self) -> None:
        self._closed = True
        for qp in list(self._users):
            qp.end(RdmaError("its protection domain was closed"))

    def _abort(self) -> None:
        self._end_queue_pairs()
        for region in list(self._regions):
            self._release_now(region)
        if not self._threads:
            self._protection.close()
        self._runtime.disown(self)

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{len(self._regions)} regions"
        return f"<Domain on {self._device.name}, {state}>"


def home_of(domain: Domain) -> tuple[Runtime, Reactor]:
    return domain._runtime, domain._reactor


def is_closed(domain: Domain) -> bool:
    return domain._closed
