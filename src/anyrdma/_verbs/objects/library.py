"""Loading rdma-core, on first use."""

import errno
import functools
import os
import platform
import struct
import sys
from importlib import resources
from typing import Any, NamedTuple

from ..._model.errors import UnsupportedError

VERBS_LIBRARY = "libibverbs.so.1"
CM_LIBRARY = "librdmacm.so.1"
_HEADERS = ("declarations.h", "lowlevel_declarations.h")

#: The process in which the libraries have opened the devices.
_user: int | None = None
#: Threads may parse the declarations at the same time, and must all take the first result.
_parsed: list[Any] = []


class Library(NamedTuple):
    ffi: Any
    verbs: Any
    cm: Any

    def address_of(self, pointer: Any) -> int:
        return int(self.ffi.cast("uintptr_t", pointer))


@functools.cache
def declarations() -> Any:
    """Return the ``FFI`` that knows the declarations. This needs no rdma-core."""
    import cffi

    ffi = cffi.FFI()
    # pthread_mutex_t is the only member whose size differs between 64-bit systems.
    wide = platform.machine() == "aarch64" and platform.libc_ver()[0] == "glibc"
    sources = [f"typedef uint64_t pthread_mutex_t[{6 if wide else 5}], pthread_cond_t[6];"]
    sources += [resources.files(__package__).joinpath(name).read_text("ascii") for name in _HEADERS]
    ffi.cdef("\n".join(sources))
    _parsed.append(ffi)
    return _parsed[0]


def is_declared() -> bool:
    return bool(_parsed)


@functools.cache
def load() -> Library:
    """Return the system's libraries, or raise ``UnsupportedError``."""
    if sys.platform != "linux" or struct.calcsize("L") != 8:
        raise UnsupportedError(
            errno.ENOSYS, 'RDMA devices need 64-bit Linux; use provider="soft" here'
        )
    ffi = declarations()
    return Library(ffi, _open(ffi, VERBS_LIBRARY), _open(ffi, CM_LIBRARY))


def note_use() -> None:
    """Record that the libraries have opened the devices in this process."""
    global _user
    _user = os.getpid()


def check_not_forked() -> None:
    """librdmacm keeps its devices open for good, and the kernel lets only their opener use them."""
    if _user not in (None, os.getpid()):
        raise RuntimeError(
            "this process was forked from one that had used an RDMA device, and so cannot use one; "
            'start it with multiprocessing\'s "spawn" method, or use provider="soft"'
        )


def _open(ffi: Any, name: str) -> Any:
    try:
        # The library is never unloaded, because librdmacm's cached contexts point into its code.
        return ffi.dlopen(name, ffi.RTLD_NOW | ffi.RTLD_NODELETE)
    except OSError as error:
        raise UnsupportedError(
            errno.ENOENT,
            f"dlopen: cannot load {name}; install rdma-core (Debian and Ubuntu: apt install "
            f"libibverbs1 librdmacm1 ibverbs-providers; Fedora and RHEL: dnf install libibverbs "
            f'librdmacm), or use provider="soft"',
        ) from error
