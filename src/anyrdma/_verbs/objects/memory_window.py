"""Memory windows."""

import errno
import threading

from . import abi
from .failures import failed
from .library import load
from .protection_domain import ProtectionDomain
from .resource import Resource, check_destroyed, hold, release


class MemoryWindow(Resource):
    """A key to part of a region, which is granted and revoked by posting (a type 2 window).

    See :meth:`QueuePair.post_bind` and :meth:`QueuePair.post_revoke`. Closing also revokes it, as
    soon as no posted request uses it: poll the bind's completion first.

    :raises UnsupportedError: if the device has no memory windows
    """

    def __init__(self, domain: ProtectionDomain) -> None:
        #: The domain of the regions and queue pairs that it can be used with.
        self.domain = domain
        self._operations = domain.context._pointer.ops
        call = f"ibv_alloc_mw on {domain.context.name}"
        # A region or queue pair cannot be destroyed under a bound window, so each binding holds
        # them until it is known to have ended.
        self._bindings: dict[int, tuple[Resource, ...]] = {}
        self._serial = 0
        self._lock = threading.Lock()
        with self._creating(domain):
            if not self._operations.alloc_mw:
                raise failed(call, errno.EOPNOTSUPP, "the device has no memory windows")
            self._pointer = self._operations.alloc_mw(domain._pointer, abi.IBV_MW_TYPE_2)
            if not self._pointer:
                raise failed(call, load().ffi.errno)
        #: The key of the latest binding.
        self.rkey: int = self._pointer.rkey
        self._issued: int = self.rkey

    def _next_key(self) -> int:
        """Change the low byte, so that the holders of earlier keys stay locked out."""
        self._issued = self._issued & ~0xFF | (self._issued + 1) & 0xFF
        return self._issued

    def _begin(self, rkey: int, *uses: Resource) -> int:
        hold(uses)
        with self._lock:
            self._serial += 1
            self._bindings[self._serial] = uses
            self.rkey = rkey
            return self._serial

    def _end(self, last: int) -> None:
        """Let go of the bindings up to this one."""
        with self._lock:
            ended = [self._bindings.pop(each) for each in list(self._bindings) if each <= last]
        for uses in ended:
            release(uses)

    def _disable(self) -> None:
        self.close()

    def _destroy(self) -> None:
        with self.domain._condemning_on_failure():
            check_destroyed("ibv_dealloc_mw", self._operations.dealloc_mw(self._pointer))
        self._end(self._serial)
