"""Where NICs, GPUs and the host's memory are, as far as Linux says.

A virtual machine often says nothing, or puts every device on one bus. All are then equally near.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import operator
import os
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

SYSFS = Path("/sys")

#: NVIDIA and AMD. A server's other display controller is that of its management board.
_GPU_VENDORS = ("0x10de", "0x1002")
#: Display controllers, and processing accelerators.
_GPU_CLASSES = ("0x03", "0x12")
#: The number of the system call ``move_pages``, for which libc has no function.
_MOVE_PAGES = {"x86_64": 279, "aarch64": 239, "riscv64": 239, "ppc64le": 301}
#: What a path costs: a GPU's that leaves its PCIe switch, a GPU's that also leaves its socket, and
#: host memory's that leaves its socket. A GPU loses far more by distance than host memory does.
_OTHER_SWITCH, _OTHER_SOCKET, _OTHER_NODE = 2, 4, 1


class Location(NamedTuple):
    #: The names in its sysfs path: the root complex, each bridge, and the device itself.
    path: tuple[str, ...] = ()
    #: Its NUMA node, if that is known.
    node: int | None = None


def locate_nic(name: str) -> Location:
    folder = SYSFS / "class" / "infiniband" / name
    # rxe and siw are as near as the interface that they run on.
    if interface := _read(folder / "parent"):
        folder = SYSFS / "class" / "net" / interface
    return _locate(folder / "device")


def locate_gpu(bus_id: str) -> Location:
    return _locate(SYSFS / "bus" / "pci" / "devices" / bus_id.lower())


def gpus() -> list[str]:
    """Return the PCI addresses of the host's GPUs, in order."""
    return sorted(
        folder.name
        for folder in (SYSFS / "bus" / "pci" / "devices").glob("*")
        if _read(folder / "vendor") in _GPU_VENDORS
        and _read(folder / "class").startswith(_GPU_CLASSES)
    )


def _locate(link: Path) -> Location:
    try:
        folder = link.resolve(strict=True)
    except OSError:
        return Location()
    path = folder.parts[len((SYSFS / "devices").resolve().parts) :]
    # A virtio or auxiliary device leaves its node to the PCI function above it.
    text = next(filter(None, (_read(each / "numa_node") for each in (folder, folder.parent))), "")
    # An unknown node reads as -1.
    return Location(path, int(text) if text.isdigit() else None)


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def distances_from_gpu(gpu: Location, nics: Sequence[Location]) -> list[int]:
    """Return 0 for the NICs that share the most of the GPU's path, and more for the others."""
    ranks = [(not _is_apart(gpu.node, nic.node), _shared(gpu.path, nic.path)) for nic in nics]
    best = max(ranks, default=None)
    return [0 if rank == best else _OTHER_SWITCH if rank[0] else _OTHER_SOCKET for rank in ranks]


def distances_from_node(node: int | None, nics: Sequence[Location]) -> list[int]:
    return [_OTHER_NODE * _is_apart(node, nic.node) for nic in nics]


def _shared(path: Sequence[str], other: Sequence[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, path, other)))


def _is_apart(node: int | None, other: int | None) -> bool:
    return node is not None and other is not None and node != other


def node_of(address: int) -> int | None:
    """Return the NUMA node of a page, unless it is yet to be written or a sandbox will not say."""
    if (number := _MOVE_PAGES.get(os.uname().machine)) is None:
        return None
    page, status = ctypes.c_void_p(address & -mmap.PAGESIZE), ctypes.c_int(-1)
    # Given no nodes to move pages to, the call only reports where they are.
    _syscall()(number, 0, 1, ctypes.addressof(page), 0, ctypes.addressof(status), 0)
    return status.value if status.value >= 0 else None


@functools.cache
def _syscall() -> Callable[..., int]:
    # PyDLL keeps the GIL, which could take far longer to get back than the call takes.
    function = ctypes.PyDLL(None).syscall
    function.argtypes = [ctypes.c_ulong] * 7
    return function
