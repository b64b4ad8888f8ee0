"""What every test has in common."""

import random
from abc import ABC, abstractmethod

# A prime, so that data which lands a whole number of messages or pages away does not match.
_PERIOD = 65521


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
