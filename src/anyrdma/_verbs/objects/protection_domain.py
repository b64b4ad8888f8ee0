"""Protection domains, and the memory that is registered in them."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import index
from typing import TYPE_CHECKING, Any, TypeAlias

from ..._model.errors import RdmaError
from ..._model.provider import Access
from ..._model.remote_region import RemoteMemoryRegion
from ..._util.buffers import flat_view
from ..._util.fields import unsigned
from ..._util.peer_log import logger
from . import abi
from .context import Context
from .failures import failed, pinning_failed
from .library import load
from .resource import Resource, check_destroyed

if TYPE_CHECKING:
    from ..._util.buffers import Buffer

WRITING = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
_REMEDIES = {
    errno.EFAULT: "the memory cannot be pinned with these rights; copy it to an ordinary buffer",
    errno.EINVAL: "the memory must not be empty, and the device must allow these rights",
    errno.EBADF: "the descriptor is not open",
    errno.EOPNOTSUPP: "the device cannot register this kind of memory",
}
_ADDRESS_REMEDIES = _REMEDIES | {
    errno.EFAULT: "the range must be mapped with these rights, and a GPU's needs a peer-memory "
    "module, such as nvidia-peermem, or else register_dmabuf",
}
_DMABUF_REMEDIES = _REMEDIES | {
    errno.EINVAL: "the descriptor must be of a dma-buf that holds the whole range, and the device "
    "must allow these rights",
}


class ProtectionDomain(Resource):
    """The scope within which keys are valid. Registering blocks in proportion to the size."""

    def __init__(self, context: Context) -> None:
        ffi, verbs, _ = load()
        #: The device.
        self.context = context
        #: The local keys of regions that have no buffer, and that the CPU must therefore not touch.
        self._device_keys: set[int] = set()
        self._why_condemned: str | None = None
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
            return MemoryRegion(
                self,
                "ibv_reg_mr",
                partial(self._register_range, address, len(view)),
                address=address,
                length=len(view),
                access=access,
                bindable=bindable,
                view=view,
            )
        except BaseException:
            # Otherwise the traceback would keep the buffer from being resized or closed.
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
        address, length = unsigned("address", address, 64), unsigned("length", length, 64)
        return MemoryRegion(
            self,
            "ibv_reg_mr",
            partial(self._register_range, address, length),
            address=address,
            length=length,
            access=access,
            bindable=bindable,
            owner=owner,
            remedies=_ADDRESS_REMEDIES,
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
            remedies=_DMABUF_REMEDIES,
        )

    def _register_range(self, address: int, length: int, flags: int) -> Any:
        ffi, verbs, _ = load()
        start, relaxed = ffi.cast("void *", address), Access.RELAXED_ORDERING.value
        # This call came with the flag, in rdma-core 28, and drops it where the kernel lacks it.
        if flags & relaxed and hasattr(verbs, "ibv_reg_mr_iova2"):
            return verbs.ibv_reg_mr_iova2(self._pointer, start, length, address, flags)
        return verbs.ibv_reg_mr(self._pointer, start, length, flags & ~relaxed)

    @contextmanager
    def _condemning_on_failure(self) -> Iterator[None]:
        """Take the whole domain out of use if the block fails to stop a queue pair or revoke a key.

        The device reaches memory only with both a running queue pair and a valid key, so whichever
        of the two cannot be taken away, taking away the other keeps that memory safe.
        """
        try:
            yield
        except RdmaError as error:
            if self._why_condemned is None:
                self._why_condemned = (
                    f"a protection domain on {self.context.name} was taken out of use, with its "
                    f"connections and regions, to keep the device off its memory: {error.strerror}"
                )
                logger.error("%s", self._why_condemned)
                # A region goes last, since no running queue pair may have a request that names it.
                for each in sorted(self._dependents(), key=lambda r: isinstance(r, MemoryRegion)):
                    each._disable()
            raise

    def _check_open(self) -> None:
        super()._check_open()
        if self._why_condemned is not None:
            raise RdmaError(errno.EIO, self._why_condemned)

    def _destroy(self) -> None:
        check_destroyed("ibv_dealloc_pd", load().verbs.ibv_dealloc_pd(self._pointer))


class MemoryRegion(Resource):
    """A registration, made by a :class:`ProtectionDomain`.

    It holds its buffer, which cannot move or be resized, and its keys stay valid, until it is
    closed and no posted request or bound window uses it.
    """

    def __init__(
        self,
        domain: ProtectionDomain,
        call: str,
        register: Callable[[int], Any],
        *,
        address: int,
        length: int,
        access: Access,
        bindable: bool,
        owner: object = None,
        view: memoryview | None = None,
        remedies: dict[int, str] = _REMEDIES,
    ) -> None:
        #: The domain that registered it.
        self.domain = domain
        #: What requests call its first byte.
        self.address = address
        #: In bytes.
        self.length = length
        # Devices refuse remote writes without the local right.
        #: Its rights, with ``LOCAL_WRITE`` if another right implies that.
        self.access = access | Access.LOCAL_WRITE if access & WRITING else access
        #: Whether windows may be bound to it.
        self.bindable = bindable
        self._owner = owner
        self._view = view
        with self._creating(domain):
            self._pointer = register(self.access.value | (abi.IBV_ACCESS_MW_BIND * bindable))
            if not self._pointer:
                code = load().ffi.errno
                call = f"{call} of {length} bytes on {domain.context.name}"
                raise pinning_failed(call, code, remedies.get(code))
        #: The key for local requests.
        self.lkey: int = self._pointer.lkey
        #: The key for a peer's requests.
        self.rkey: int = self._pointer.rkey
        if view is None:
            domain._device_keys.add(self.lkey)

    @property
    def buffer(self) -> memoryview:
        """The memory, as bytes, if it was registered as a buffer."""
        self._check_open()
        if self._view is None:
            raise ValueError("the region was registered by address or descriptor, not as a buffer")
        # A view of its own, so that releasing it cannot free what the device is using.
        return self._view[:]

    @property
    def remote(self) -> RemoteMemoryRegion:
        """What a peer needs to reach this memory."""
        self._check_open()
        return RemoteMemoryRegion(self.address, self.length, self.rkey)

    def span(self, offset: int = 0, length: int | None = None) -> Span:
        """Return ``length`` bytes from ``offset``, or the rest."""
        offset = index(offset)
        return Span(self, offset, self.length - offset if length is None else index(length))

    def _disable(self) -> None:
        self.close()

    def _destroy(self) -> None:
        self.domain._device_keys.discard(self.lkey)
        with self.domain._condemning_on_failure():
            check_destroyed("ibv_dereg_mr", load().verbs.ibv_dereg_mr(self._pointer))
        self._view = self._owner = None


@dataclass(frozen=True, slots=True)
class Span:
    """Part of a region: a scatter or gather element. See :meth:`MemoryRegion.span`."""

    #: The region that it is part of.
    region: MemoryRegion
    #: In bytes, from the region's start.
    offset: int
    #: In bytes.
    length: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "offset", index(self.offset))
        object.__setattr__(self, "length", index(self.length))
        if self.offset < 0 or not 0 <= self.length <= self.region.length - self.offset:
            raise ValueError(
                f"offset {self.offset} with length {self.length} lies outside the region of "
                f"{self.region.length} bytes"
            )

    @property
    def address(self) -> int:
        """What requests call its first byte."""
        return self.region.address + self.offset


#: A whole region, part of one, or a sequence of either.
LocalMemory: TypeAlias = MemoryRegion | Span | Sequence[MemoryRegion | Span]


def spans_of(
    memory: LocalMemory, domain: ProtectionDomain, most: int, *, writes: bool
) -> list[Span]:
    """Check local memory, and leave out empty parts, which some devices take for 2 GiB."""
    spans = []
    for part in memory if isinstance(memory, Sequence) else (memory,):
        span = part.span() if isinstance(part, MemoryRegion) else part
        if not isinstance(span, Span):
            raise TypeError(f"expected regions or spans, not {type(memory).__name__}")
        span.region._check_open()
        if span.region.domain is not domain:
            raise ValueError("the region belongs to another protection domain")
        if writes and Access.LOCAL_WRITE not in span.region.access:
            raise ValueError("the region is a destination, so it needs Access.LOCAL_WRITE")
        if span.length:
            spans.append(span)
    if len(spans) > most:
        raise ValueError(f"the queue was made with elements={most}, and this has {len(spans)}")
    if sum(span.length for span in spans) > 2**31:
        raise ValueError("a request can move 2 GiB at most")
    return spans


def element_array(spans: Sequence[Span], domain: ProtectionDomain) -> Any:
    elements = [(span.address, span.length, span.region.lkey) for span in spans]
    # siw needs one element even for no data, and some drivers read one that is not there.
    if not elements and (domain.context.is_iwarp or domain.context._vendor.reads_first_element):
        elements = [(0, 0, 0)]
    return load().ffi.new("struct ibv_sge[]", elements)
