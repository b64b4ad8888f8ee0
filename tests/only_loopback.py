"""Run a command in a network namespace that has only loopback: ``only_loopback.py COMMAND...``.

It is for other projects' programs, which contact outside addresses or listen on every interface.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x1000_0000, 0x4000_0000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def has_only_loopback() -> bool:
    """Some kernels put idle tunnel devices in every namespace, so ask which ones are up."""
    siocgifflags = 0x8913
    with socket.socket() as sock:
        for _, name in socket.if_nameindex():
            reply = fcntl.ioctl(sock, siocgifflags, struct.pack("16s24x", name.encode()))
            if name != "lo" and struct.unpack_from("H", reply, 16)[0] & _IFF_UP:
                return False
    return True


def leave_the_network() -> None:
    """Move this process, which must have one thread, into a namespace of its own, or exit."""
    # os.unshare needs Python 3.12.
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    user, group = os.geteuid(), os.getegid()
    try:
        if unshare(_CLONE_NEWNET):
            # Without privileges, that takes a user namespace too.
            if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        with socket.socket() as sock:
            fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        raise SystemExit(
            f"This runs only in a network namespace of its own, and making one failed "
            f"({error.strerror}). Run it with CAP_SYS_ADMIN and CAP_NET_ADMIN, or allow "
            f"unprivileged user namespaces, so that `unshare -rn ip link set lo up` works."
        ) from None


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit("usage: only_loopback.py COMMAND...")
    leave_the_network()
    os.execvp(sys.argv[1], sys.argv[1:])
