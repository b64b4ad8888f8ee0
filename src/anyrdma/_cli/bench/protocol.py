"""What the two ends say on their control stream: one JSON object a line.

=========================  ==========================================================
Client                     Server
=========================  ==========================================================
``version``                ``version``
a :class:`Trial`           ``port``, where the client connects for the data, and then
                           ``remote``, the server's memory. An agent's port comes
                           with a ``secret``.
``cycles`` and ``seed``    ``ready``, and the round runs
``done``                   ``intact``
``cycles`` of 0            nothing: the trial is over, and another may follow
=========================  ==========================================================

In place of any answer the server may send ``error``, and hang up.
"""

import json
import random
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from ..roles import time_limit

VERSION = 1
PORT = 7175

STREAM_TESTS = ("stream", "tcp")
RDMA_TESTS = ("stream", "send", "write", "read")
TESTS = (*RDMA_TESTS, "tcp", "transfer")
MODES = ("latency", "throughput")

MAX_SIZE = 2**30
MAX_DEPTH = 1024
MAX_CYCLES = 2**20
MAX_SEED = 2**32 - 1
_MAX_LINE = 4096


# A prime, so that data which lands a whole number of messages or pages away does not match.
_PERIOD = 65521


class BenchError(OSError):
    """The peer refused, broke the protocol, or moved the wrong bytes."""


def has_depth(test: str, mode: str) -> bool:
    """Return whether such a trial can keep a chosen number of messages in flight."""
    return mode == "throughput" and test not in STREAM_TESTS


def number(message: dict[str, Any], key: str, least: int, most: int) -> int:
    """Return a field of the peer's message, which must be an integer within these bounds."""
    value = message.get(key)
    if type(value) is not int or not least <= value <= most:
        raise BenchError(f"{key} must be from {least} to {most}, not {value!r:.40}")
    return value


@dataclass(frozen=True)
class Trial:
    """One row of the results. It runs in rounds, of cycles, of ``depth`` messages."""

    test: str
    mode: str
    size: int
    depth: int = 1

    @classmethod
    def parse(cls, message: dict[str, Any]) -> Self:
        test, mode = message.get("test"), message.get("mode")
        if test not in TESTS or mode not in MODES:
            raise BenchError(f"there is no test {test!r:.40} of {mode!r:.40}")
        deepest = MAX_DEPTH if has_depth(test, mode) else 1
        size = number(message, "size", 1, MAX_SIZE)
        return cls(test, mode, size, number(message, "depth", 1, deepest))

    @property
    def cycle_bytes(self) -> int:
        return self.size * self.depth


class Control:
    """One end of the control stream."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._lines = BufferedByteReceiveStream(stream)

    async def send(self, **message: object) -> None:
        await self._stream.send(json.dumps(message).encode() + b"\n")

    async def receive(self) -> dict[str, Any]:
        try:
            message = json.loads(await self._lines.receive_until(b"\n", _MAX_LINE))
        except anyio.IncompleteRead:
            raise anyio.EndOfStream from None
        except (anyio.DelimiterNotFound, ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise BenchError("the peer is not anyrdma bench")
        if "error" in message:
            text = "".join(filter(str.isprintable, str(message["error"])))
            raise BenchError(f"the peer says: {text}")
        return message

    async def expect_version(self) -> None:
        version = (await self.receive()).get("version")
        if version != VERSION:
            raise BenchError(
                f"the ends speak versions {VERSION} and {version!r:.40} of the bench protocol; "
                "install the same anyrdma on both"
            )


def deadline(seconds: float) -> AbstractContextManager[None]:
    return time_limit(seconds, f"a step took over {seconds:g} s; see --timeout")


def pattern(seed: int, length: int) -> bytes:
    """Return the bytes that a round moves. Both ends work them out for themselves."""
    return repeat(random.Random(seed).randbytes(min(length, _PERIOD)), length)


def repeat(block: bytes, length: int) -> bytes:
    whole, rest = divmod(length, len(block))
    return block * whole + block[:rest]


class Workload(ABC):
    """One end of a trial. Each round is ``prepare``, ``drive`` or ``answer``, and ``intact``."""

    @abstractmethod
    async def prepare(self, seed: int) -> None:
        """Do what must precede the round's first message, and is not to be timed."""

    @abstractmethod
    async def drive(self, cycles: int) -> None:
        """At the client, move the data, and return once it has all arrived."""

    @abstractmethod
    async def answer(self, cycles: int) -> None:
        """At the server, do its part in that."""

    @abstractmethod
    def intact(self) -> bool:
        """Return whether this end got the right bytes. Ask after the client has finished."""

    def details(self) -> dict[str, Any]:
        """At the client, return what the trial's result has besides its figures."""
        return {}
