"""The WRITEs that every library is given, the memory that they move, and how guests report."""

import ctypes
import json
import mmap
import os
import random
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

BACKENDS = ("asyncio", "trio")
#: The far end of the lab's rxe cable. It exists only inside the guest.
HOST = "192.0.2.2"
GID_INDEX = 1
DEPTH = 256
WORD = 8
SINGLES = 64
CHAIN = 1024
PAGES = 4096
# Too long to inline, yet one packet: the device copies it, so a larger page only slows the run.
PAGE = 512
SIZE = PAGES * PAGE

SINGLE_OFFSETS = list(range(0, SINGLES * WORD, WORD))
CHAIN_OFFSETS = list(range(0, CHAIN * WORD, WORD))
LOCAL_PAGES = random.Random(1).sample(range(0, SIZE, PAGE), PAGES)
REMOTE_PAGES = random.Random(2).sample(range(0, SIZE, PAGE), PAGES)

#: What a library offers: a function for each case that it takes part in.
Runs = dict[str, Callable[[], Awaitable[object]]]


@dataclass(frozen=True)
class Case:
    title: str
    offsets: list[int]
    remote_offsets: list[int]
    length: int
    target: float
    #: The peers' case to compare with.
    beside: str
    #: What anyrdma's fabric is opened with. None is the default.
    spin: float | None = 0


CASES = {
    "single": Case(
        "one awaited 8 B WRITE", SINGLE_OFFSETS, SINGLE_OFFSETS, WORD, 0.8, "single", None
    ),
    "fresh": Case("1,024 WRITEs, fresh requests", CHAIN_OFFSETS, CHAIN_OFFSETS, WORD, 0.4, "fresh"),
    "reused": Case("1,024 WRITEs, reused batch", CHAIN_OFFSETS, CHAIN_OFFSETS, WORD, 1.0, "reused"),
    "pages": Case("4,096 pages, lists", LOCAL_PAGES, REMOTE_PAGES, PAGE, 0.25, "pages"),
    "numpy": Case("4,096 pages, NumPy", LOCAL_PAGES, REMOTE_PAGES, PAGE, 0.25, "pages"),
}


@dataclass(frozen=True)
class StreamCase:
    title: str
    unit: str
    #: The most that it may cost, as a multiple of TCP's cost, for each back end.
    targets: tuple[float, float]
    spin: float | None = 0


STREAM_CASES = {
    "bulk": StreamCase("8 MiB sends, receive(1 MiB)", "instructions/MiB", (0.42, 0.93)),
    "into": StreamCase("8 MiB sends, receive_into", "instructions/MiB", (0.42, 0.93)),
    "64k": StreamCase("64 KiB sends, receive()", "instructions/MiB", (0.8, 0.9)),
    "default": StreamCase("64 B round trip", "instructions/trip", (0.5, 0.8), None),
    "trip": StreamCase("64 B round trip, spin=0", "instructions/trip", (1.05, 1.05)),
    "busy": StreamCase("64 B round trip, 16 busy streams", "instructions/trip", (0.55, 0.8)),
}

#: Each has a title, a peer, and the most that it may cost as a multiple of the peer's cost.
TRANSFER_CASES = {
    "registered": ("transfer, 16 MiB, registered", "anyio TCP", 0.2),
    "short": ("100 transfers of 4 KiB", "round trips on anyio TCP", None),
    "unregistered": ("transfer, 16 MiB, unregistered", "anyio TCP", 1.0),
    "paged": ("transfer, 4,096 pages in 32 layers", "read_batch", 1.5),
    "columns": ("transfer, a column half of 16 MiB", "shuffled pages", 2.0),
    "columns-adjacent": ("transfer, a column half of 16 MiB", "adjacent pages", 2.0),
}


class Memory:
    """A source of random bytes, and a target for them."""

    def __init__(self) -> None:
        self.source = mmap.mmap(-1, SIZE)
        self.target = mmap.mmap(-1, SIZE)
        self.source[:] = random.Random(3).randbytes(SIZE)

    def expected(self, case: Case) -> bytes:
        """What a zeroed target holds after the case."""
        image = bytearray(SIZE)
        for offset, remote in zip(case.offsets, case.remote_offsets, strict=True):
            image[remote : remote + case.length] = self.source[offset : offset + case.length]
        return bytes(image)


def address_of(buffer: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def require_lab() -> None:
    if not os.environ.get("RDMA_LAB"):
        sys.exit("This runs only inside the lab. Use benchmarks/lab.py.")


def report(library: str, backend: str, case: str, value: float) -> None:
    """Print one figure, for lab.py to pick out of the guest's output."""
    figure = {"library": library, "backend": backend, "case": case, "value": value}
    print(json.dumps(figure), flush=True)
