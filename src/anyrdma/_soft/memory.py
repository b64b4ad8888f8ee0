"""Protection domains and registrations: every access to a buffer is checked here."""

from __future__ import annotations

import ctypes
import errno
import secrets
from collections.abc import Sequence
from typing import Final, NoReturn

from .._model.errors import RdmaError, UnsupportedError
from .._model.operations import Segment
from .._model.provider import Access
from .._util.tensors import use_a_copy
from .framer import Framer
from .pages import PageReads

LOCAL_WRITE: Final = Access.LOCAL_WRITE.value
REMOTE_WRITE: Final = Access.REMOTE_WRITE.value
REMOTE_READ: Final = Access.REMOTE_READ.value
REMOTE_ATOMIC: Final = Access.REMOTE_ATOMIC.value

_NOTHING: Final = memoryview(b"")


def _not_host_memory() -> UnsupportedError:
    return UnsupportedError(
        errno.EOPNOTSUPP,
        "the soft provider moves data with the CPU, so it cannot register GPU or device memory; "
        f"connect through an RDMA device. Or else, {use_a_copy('tensor.cpu()')}. For host memory, "
        "pass host_accessible=True to register_address",
    )


class SoftRegistration:
    __slots__ = ("_domain", "address", "length", "lkey", "rights", "rkey", "view")

    def __init__(
        self, domain: SoftDomain, view: memoryview, rights: int, lkey: int, rkey: int
    ) -> None:
        self._domain = domain
        self.view = view
        self.length = len(view)
        self.rights = rights
        self.lkey = lkey
        self.rkey = rkey
        # The peer learns nothing of our address space but the alignment, which atomics need.
        alignment = 0 if view.readonly else ctypes.addressof(ctypes.c_char.from_buffer(view)) % 64
        self.address = (1 << 46) + (secrets.randbits(33) << 12) + alignment

    def close(self) -> None:
        if self.view is _NOTHING:
            return
        del self._domain.by_lkey[self.lkey], self._domain.by_rkey[self.rkey]
        for framer in self._domain.borrowers:
            framer.renew_views(self.view.obj, copy=True)
        self.view = _NOTHING


def _page_views(
    region: SoftRegistration | None, addresses: Sequence[int], length: int, right: int
) -> list[memoryview]:
    """Return the memory of each page, up to the first that ``region`` does not allow."""
    if region is None or not region.rights & right:
        return []
    view, base = region.view, region.address
    last = base + region.length - length
    views = []
    for address in addresses:
        if not base <= address <= last:
            break
        start = address - base
        views.append(view[start : start + length])
    return views


class SoftDomain:
    def __init__(self) -> None:
        self.by_lkey: dict[int, SoftRegistration] = {}
        self.by_rkey: dict[int, SoftRegistration] = {}
        #: Framers that wait for their sockets, and may hold views of registered memory.
        self.borrowers: set[Framer] = set()

    def register(self, buffer: memoryview, access: Access) -> SoftRegistration:
        rights = access.value
        if rights & (REMOTE_WRITE | REMOTE_ATOMIC) and not rights & LOCAL_WRITE:
            raise RdmaError(errno.EINVAL, "register: remote writes and atomics need LOCAL_WRITE")
        if rights & LOCAL_WRITE and buffer.readonly:
            raise RdmaError(errno.EFAULT, "register: the buffer is read-only; pass a writable one")
        lkey = self._new_key(0)
        registration = SoftRegistration(self, buffer[:], rights, lkey, self._new_key(lkey))
        self.by_lkey[lkey] = self.by_rkey[registration.rkey] = registration
        return registration

    def register_address(
        self, address: int, length: int, access: Access, *, owner: object
    ) -> NoReturn:
        raise _not_host_memory()

    def register_dmabuf(
        self, fd: int, length: int, access: Access, *, offset: int, address: int, owner: object
    ) -> NoReturn:
        raise _not_host_memory()

    def close(self) -> None:
        """A domain owns nothing but its registrations, which are closed one by one."""

    def _new_key(self, taken: int) -> int:
        while True:
            key = secrets.randbits(32)
            if key and key != taken and key not in self.by_lkey and key not in self.by_rkey:
                return key

    def remote(self, rkey: int, address: int, length: int, right: int) -> memoryview | None:
        """Return the memory that the peer names, if it may use it."""
        region = self.by_rkey.get(rkey)
        if region is None or not region.rights & right:
            return None
        start = address - region.address
        if start < 0 or start + length > region.length:
            return None
        return region.view[start : start + length]

    def remote_pages(self, rkey: int, addresses: Sequence[int], length: int) -> list[memoryview]:
        """Return the pages that the peer names, up to the first that it may not read."""
        return _page_views(self.by_rkey.get(rkey), addresses, length, REMOTE_READ)

    def local(
        self, segments: tuple[Segment, ...], offset: int, most: int, right: int
    ) -> memoryview | None:
        """Return up to ``most`` contiguous bytes at ``offset``, if their segment is valid."""
        for segment in segments:
            length = segment.length
            if offset < length:
                region = self.by_lkey.get(segment.lkey)
                if region is None or region.rights & right != right:
                    return None
                start = segment.address - region.address
                end = start + length
                if start < 0 or end > region.length:
                    return None
                start += offset
                return region.view[start : start + most if start + most < end else end]
            offset -= length
        return None

    def scatter(self, segments: tuple[Segment, ...], offset: int, data: memoryview) -> bool:
        """Copy ``data`` to ``offset`` in the segments; say whether they allowed it."""
        while length := len(data):
            target = self.local(segments, offset, length, LOCAL_WRITE)
            if target is None:
                return False
            room = len(target)
            if room == length:
                target[:] = data
                break
            target[:] = data[:room]
            data = data[room:]
            offset += room
        return True

    def scatter_pages(self, pages: PageReads, offset: int, data: memoryview) -> bool:
        """As ``scatter``, for a destination that is pages."""
        length, at = pages.length, 0
        addresses = pages.addresses[offset // length : -(-(offset + len(data)) // length)]
        targets = _page_views(self.by_lkey.get(pages.lkey), addresses, length, LOCAL_WRITE)
        if len(targets) < len(addresses):
            return False
        targets[0] = targets[0][offset % length :]
        last = targets.pop()
        for target in targets:
            target[:] = data[at : at + len(target)]
            at += len(target)
        last[: len(data) - at] = data[at:]
        return True
