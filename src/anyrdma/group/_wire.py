"""The headers that ranks send each other, and the failures that those report. No I/O.

A header that starts with ``{`` is a *notice*: a JSON object, whose unknown kinds and fields are
ignored. The first on a link says what the link is. These are the kinds, with their fields:

- ``join`` (version, rank, its global number, size, host, port) is first on a link to rank 0.
- ``wait`` says that rank 0 has counted the rank, and that others are missing. If the link ends
  before any answer, the rank tries again. ``tired`` (waited) says that its time has run out.
- ``welcome`` (addresses) is rank 0's answer, with each rank's host and port.
- ``link`` and ``peer`` (rank) are first on a link for collectives, and on the program's own.
  ``call me`` asks a higher rank for the latter.
- ``failure`` breaks the group. A rank passes the first that it hears to all its links.
- ``credit`` (bytes) says that steps of this cost have been taken.
- ``left`` is a :class:`Goodbye`, which rank 0 passes on. Where it comes from the rank itself,
  ``farewell`` answers it, unless ``failure`` does.

Any other header is a :class:`Step` of a collective. Longer data is lent, as the offer's arrays.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from operator import index
from struct import Struct
from typing import Any, Final, NamedTuple

from anyio import BrokenResourceError

from .. import RdmaError

VERSION: Final = 2
#: Up to this many bytes travel in the header, which saves the round trips of a loan.
LONGEST_INLINE: Final = 32 << 10
#: What a rank may have sent another in headers that are yet to be taken, and what each counts
#: beyond its length. Past that even short data is lent, and so only its own collective waits.
CREDIT: Final = 64 << 20
STEP_COST: Final = 1024

#: The kinds of step. A rank that has waited half a second sends a probe, and once its time has run
#: out, blame. PRESENT answers that, with the signature of any other collective that it waits in.
DATA, PROBE, BLAME, PRESENT = range(1, 5)
#: The first byte of a notice, which is a JSON object.
NOTICE: Final = ord("{")

_STEP = Struct(">B8sQIH")


class GroupError(RdmaError, BrokenResourceError):
    """The group could not be formed, or is broken. After silence it is a ``TimeoutError`` too."""

    #: The ranks that the message names, by their numbers in :func:`open_group`'s ``ranks``.
    ranks: tuple[int, ...] = ()
    #: Whether ranks made different calls. If so, even one that has returned may have gone wrong.
    is_disagreement: bool = False


class GroupTimeoutError(GroupError, TimeoutError):
    pass


class Failure(NamedTuple):
    message: str
    ranks: tuple[int, ...]
    is_timeout: bool = False
    #: If so, a call that has returned may not have done what it seemed to.
    is_disagreement: bool = False

    def error(self) -> GroupError:
        error = (GroupTimeoutError if self.is_timeout else GroupError)(self.message)
        error.ranks, error.is_disagreement = self.ranks, self.is_disagreement
        return error


class Names:
    """What errors call a group and its ranks. ``names[rank]`` is a rank's global number."""

    def __init__(self, name: str | None, ranks: Iterable[int] | None, size: int) -> None:
        self._prefix = "" if name is None else f"group {name!r}: "
        self._numbers: Sequence[int] = range(size) if ranks is None else list(map(index, ranks))
        if ranks is not None and not len(set(self._numbers)) == len(self._numbers) == size:
            raise ValueError(
                f"open_group: ranks must be {size} different numbers, not {self._numbers}"
            )

    def __getitem__(self, rank: int) -> int:
        return self._numbers[rank]

    def failure(self, message: str, *ranks: int, is_timeout: bool = False) -> Failure:
        """``message`` has the global numbers of ``ranks``."""
        return Failure(self._prefix + message, tuple(self[rank] for rank in ranks), is_timeout)

    def blame(self, rank: int, what: str, *, is_timeout: bool = False) -> Failure:
        return self.failure(f"rank {self[rank]} {what}", rank, is_timeout=is_timeout)


class Step(NamedTuple):
    kind: int
    #: The group or subgroup, and which of its collectives this is.
    context: bytes
    number: int
    #: Tells apart the messages of one collective between two ranks.
    tag: int
    #: What the sender takes the collective to be.
    signature: bytes
    payload: bytes


class Goodbye(NamedTuple):
    """What a rank that leaves says of its calls. Its size is bounded, however many they were."""

    #: How many collectives it has begun in the contexts that it used last.
    counts: dict[bytes, int]
    #: Whether it has begun none in any other.
    is_complete: bool
    #: A probe for its last collective, which it will not be there to answer for.
    last: Step | None

    def rules_out(self, context: bytes, number: int) -> bool:
        """Say whether the rank is known not to have begun this collective."""
        return self.counts.get(context, 0 if self.is_complete else number + 1) <= number


def encode_step(
    kind: int,
    context: bytes,
    number: int,
    tag: int,
    signature: bytes,
    payload: bytes | memoryview = b"",
) -> bytes:
    return _STEP.pack(kind, context, number, tag, len(signature)) + signature + payload


def decode_step(header: bytes) -> Step:
    """:raises ValueError: if it is malformed"""
    if len(header) < _STEP.size:
        raise ValueError("a header is too short")
    kind, context, number, tag, length = _STEP.unpack_from(header)
    end = _STEP.size + length
    if not DATA <= kind <= PRESENT or not 0 <= len(header) - end <= LONGEST_INLINE:
        raise ValueError(f"a header of kind {kind} has {len(header)} bytes")
    return Step(kind, context, number, tag, header[_STEP.size : end], header[end:])


def encode_notice(kind: str, **fields: object) -> bytes:
    return json.dumps({"kind": kind, **fields}, separators=(",", ":")).encode()


def decode_notice(header: bytes) -> dict[str, Any]:
    """:raises ValueError: if it is malformed"""
    try:
        notice = json.loads(header)
    except RecursionError:
        notice = None
    if not (isinstance(notice, dict) and isinstance(notice.get("kind"), str)):
        raise ValueError("a header is no notice")
    return notice


def encode_failure(failure: Failure) -> bytes:
    message, ranks, timeout, disagreement = failure
    return encode_notice(
        "failure", message=message[:4096], ranks=ranks, timeout=timeout, disagreement=disagreement
    )


def decode_failure(notice: dict[str, Any]) -> Failure:
    ranks = tuple(map(int, notice["ranks"]))
    flags = bool(notice["timeout"]), bool(notice.get("disagreement"))
    return Failure(str(notice["message"]), ranks, *flags)


def encode_goodbye(rank: int, goodbye: Goodbye) -> bytes:
    counts = {context.hex(): count for context, count in goodbye.counts.items()}
    last = goodbye.last and encode_step(*goodbye.last).hex()
    return encode_notice("left", rank=rank, counts=counts, complete=goodbye.is_complete, last=last)


def decode_goodbye(notice: dict[str, Any]) -> Goodbye:
    counts = {bytes.fromhex(name): int(count) for name, count in dict(notice["counts"]).items()}
    last = None if notice["last"] is None else decode_step(bytes.fromhex(notice["last"]))
    return Goodbye(counts, bool(notice["complete"]), last and last._replace(kind=PROBE))
