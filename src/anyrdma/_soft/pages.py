"""Many short READs as one request and one response, so that a page costs little but its copy."""

import struct
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from .wire import MAX_PAGES, MAX_PAGES_BYTES, PAGES_BODY, Cause, Violation

#: A longer page gains more from being sent and received in place than from sharing a request.
LONGEST_PAGE: Final = 32 * 1024
#: Pages up to ``SHORT_READ`` are taken as their request arrives, if it asks for no more than
#: ``MOST_TAKEN``. A later WRITE then cannot overtake them.
SHORT_READ: Final = 2048
MOST_TAKEN: Final = 32 * 1024


class PageReads(NamedTuple):
    """Equal READs from one region into another."""

    length: int
    lkey: int
    rkey: int
    addresses: Sequence[int]
    remote_addresses: Sequence[int]

    def split(self) -> Iterator["PageReads"]:
        """Yield parts that each fit one request."""
        length, lkey, rkey, here, there = self
        most = min((MOST_TAKEN if length <= SHORT_READ else MAX_PAGES_BYTES) // length, MAX_PAGES)
        for at in range(0, len(here), most):
            yield PageReads(length, lkey, rkey, here[at : at + most], there[at : at + most])

    def encode(self, sink_key: int) -> bytes:
        offsets = struct.pack(f">{len(self.remote_addresses)}Q", *self.remote_addresses)
        return PAGES_BODY.pack(sink_key, self.length, self.rkey) + offsets


def decode(body: memoryview) -> tuple[int, int, int, Sequence[int]]:
    """Return a request's sink STag, page length, source STag and source offsets."""
    count, rest = divmod(len(body) - PAGES_BODY.size, 8)
    if rest or not 0 < count <= MAX_PAGES:
        raise Violation(Cause.MALFORMED_MESSAGE)
    sink_key, length, rkey = PAGES_BODY.unpack_from(body)
    if not 0 < count * length <= MAX_PAGES_BYTES:
        raise Violation(Cause.MALFORMED_MESSAGE)
    return sink_key, length, rkey, struct.unpack_from(f">{count}Q", body, PAGES_BODY.size)
