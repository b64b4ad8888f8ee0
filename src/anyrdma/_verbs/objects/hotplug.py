"""Hearing that a device node has gone, from the kernel's uevents.

A driver that cannot take its contexts back, as rxe and siw cannot, raises no event when its device
is deleted. Nor need RDMA CM: the deletion may stall before its turn, until every context is closed.
"""

import socket

_NETLINK_KOBJECT_UEVENT = 15
_KERNEL_GROUP = 1


def subscribe() -> socket.socket | None:
    """Return a socket that receives uevents, or ``None`` where a sandbox forbids that."""
    kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
    try:
        uevents = socket.socket(socket.AF_NETLINK, kind, _NETLINK_KOBJECT_UEVENT)
    except OSError:
        return None
    try:
        uevents.bind((0, _KERNEL_GROUP))
    except OSError:
        uevents.close()
        return None
    return uevents


def announces_removal(uevents: socket.socket, node: bytes) -> bool:
    """Read one uevent, if there is one, and say whether it removes this ``uverbs`` node."""
    try:
        summary = uevents.recv(8192).partition(b"\0")[0]
    except OSError:
        # There is none, or a burst has overflowed the socket.
        return False
    return summary.startswith(b"remove@") and summary.endswith(b"/infiniband_verbs/" + node)
