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
    if limit == resource.RLIM_INFINITY:
        return FABRIC_LIMIT
    try:
        status = dict(re.findall(rb"^(VmPin|CapEff):\s*(\w+)", _STATUS.read_bytes(), re.MULTILINE))
    except OSError:
        # The process may be out of descriptors, or in a sandbox without /proc.
        status = {}
    if int(status.get(b"CapEff", b"0"), 16) & _CAP_IPC_LOCK:
        return FABRIC_LIMIT
    in_use = int(status.get(b"VmPin", b"0")) * 1024
    return min(int(limit * share) - taken, limit * 3 // 4 - in_use)
