"""How much memory a fabric's streams may add to their first buffers."""

from __future__ import annotations

import re
import resource
from pathlib import Path
from typing import Final

#: The most that all the streams of one fabric may add.
FABRIC_LIMIT: Final = 256 << 20

_STATUS: Final = Path("/proc/self/status")
_CAP_IPC_LOCK: Final = 1 << 14

#: What each fabric has taken of pinned memory, since the limit on that is the process's.
_pinned: dict[BufferBudget, int] = {}


class BufferBudget:
    def __init__(self) -> None:
        self._taken = 0

    def room(self, *, pinned: bool) -> int:
        """Return how many more bytes may be taken."""
        room = FABRIC_LIMIT - self._taken
        return min(room, _lockable_room()) if pinned else room

    def adjust(self, change: int, *, pinned: bool) -> None:
        """Take ``change`` bytes, or give them back if it is negative."""
        self._taken += change
        if pinned and (total := _pinned.pop(self, 0) + change):
            _pinned[self] = total


def _lockable_room() -> int:
    """Return what growing buffers may still take of the limit on locked memory.

    They get a quarter of it, and never the last quarter, because new streams and the program's own
    regions fail without locked memory, whereas a stream that cannot grow is only slower.
    """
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
    # The list is a copy, since another thread's fabric may change the table.
    return min(limit // 4 - sum(list(_pinned.values())), limit * 3 // 4 - in_use)
