"""The budget for memory that only adds speed: streams' grown buffers, and transfers' pools.

New streams, connections and the program's own regions fail without locked memory, whereas a stream
that cannot grow, or a transfer that has to copy, is only slower. So each of the latter keeps to a
share of the process's limit, and none takes from the last quarter of it.
"""

from __future__ import annotations

import re
import resource
from pathlib import Path
from typing import Final

#: The most that all the streams of one fabric may add.
FABRIC_LIMIT: Final = 256 << 20

#: The shares of all the streams of a process together, and of each pool of a transfer agent.
_STREAMS_SHARE: Final = 1 / 4
POOL_SHARE: Final = 1 / 8

_STATUS: Final = Path("/proc/self/status")
_USER_MAP: Final = Path("/proc/self/uid_map")
_CAP_IPC_LOCK: Final = 1 << 14

#: What each fabric has taken of pinned memory, since the limit on that is the process's.
_pinned: dict[BufferBudget, int] = {}


class BufferBudget:
    """What one fabric's streams may add to their first buffers."""

    def __init__(self) -> None:
        self._taken = 0

    def room(self, *, pinned: bool) -> int:
        """Return how many more bytes may be taken."""
        room = FABRIC_LIMIT - self._taken
        if not pinned:
            return room
        # The list is a copy, since another thread's fabric may change the table.
        return min(room, lockable_room(_STREAMS_SHARE, sum(list(_pinned.values()))))

    def adjust(self, change: int, *, pinned: bool) -> None:
        """Take ``change`` bytes, or give them back if it is negative."""
        self._taken += change
        if pinned and (total := _pinned.pop(self, 0) + change):
            _pinned[self] = total


def lockable_room(share: float, taken: int) -> int:
    """Return how many more bytes may be pinned by one who has ``taken`` some of its share."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or may_exceed_lock_limit():
        return FABRIC_LIMIT
    in_use = int(_status(b"VmPin")) * 1024
    return min(int(limit * share) - taken, limit * 3 // 4 - in_use)


def may_exceed_lock_limit() -> bool:
    if not int(_status(b"CapEff"), 16) & _CAP_IPC_LOCK:
        return False
    # The capability counts only in the first user namespace, which maps every user. A kernel
    # without user namespaces has no map.
    return _read(_USER_MAP).split() in ([], [b"0", b"0", b"4294967295"])


def _status(field: bytes) -> bytes:
    match = re.search(rb"^%b:\s*(\w+)" % field, _read(_STATUS), re.MULTILINE)
    return match[1] if match else b"0"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        # The process may be out of descriptors, or in a sandbox without /proc.
        return b""
