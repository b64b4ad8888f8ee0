"""Holding what posted requests use, until the device is done with them.

The device sees a token in place of the caller's ``wr_id``, which therefore need not be unique.
"""

from __future__ import annotations

import errno
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .completions import Opcode
from .failures import failed
from .resource import Resource, hold, release


class Entry(NamedTuple):
    wr_id: int
    opcode: Opcode
    uses: tuple[Resource, ...]
    on_success: Callable[[], None] | None = None
    #: The length to report, if another request completes in this one's place.
    length: int = 0


# One thread may post while another polls.
_lock = threading.Lock()
_tokens = itertools.count(1)
_ledgers: dict[int, Ledger] = {}


class Ledger:
    """The requests that are outstanding on one queue.

    In an ``ordered`` one a completion also stands for the unsignalled requests before it.
    """

    def __init__(self, depth: int, *, ordered: bool) -> None:
        self._depth = depth
        self._ordered = ordered
        self._entries: OrderedDict[int, Entry] = OrderedDict()

    def add(self, call: str, entries: Sequence[Entry]) -> list[int]:
        """Record all the entries or none, and return their tokens."""
        with _lock:
            # Hardware frees a slot only when it is polled, though software devices forgive that.
            if len(self._entries) + len(entries) > self._depth:
                remedy = f"the queue holds {self._depth} requests; poll for completions first"
                raise failed(call, errno.ENOMEM, remedy)
            hold([used for entry in entries for used in entry.uses])
            tokens = list(itertools.islice(_tokens, len(entries)))
            self._entries.update(zip(tokens, entries, strict=True))
            _ledgers.update(dict.fromkeys(tokens, self))
        return tokens

    def on_success(self, token: int, callback: Callable[[], None]) -> None:
        with _lock:
            self._entries[token] = self._entries[token]._replace(on_success=callback)

    def drop(self, tokens: Iterable[int]) -> None:
        """Forget requests that the device does not have."""
        with _lock:
            entries = [self._pop(token) for token in tokens if token in self._entries]
        for entry in entries:
            release(entry.uses)

    def release_all(self, kind: type[Resource]) -> None:
        """Stop holding what is of this kind, though the requests stay outstanding."""
        released: list[Resource] = []
        with _lock:
            for token, entry in list(self._entries.items()):
                released += [used for used in entry.uses if isinstance(used, kind)]
                kept = tuple(used for used in entry.uses if not isinstance(used, kind))
                self._entries[token] = entry._replace(uses=kept)
        release(released)

    def clear(self) -> None:
        self.drop(list(self._entries))

    def _pop(self, token: int) -> Entry:
        del _ledgers[token]
        return self._entries.pop(token)


def settle(token: int, succeeded: bool) -> Entry | None:
    """Release a completed request. It is unknown if its queue has been reset or destroyed."""
    with _lock:
        ledger = _ledgers.get(token)
        if ledger is None:
            return None
        earlier = []
        while ledger._ordered and (first := next(iter(ledger._entries))) != token:
            earlier.append(ledger._pop(first))
        completed = ledger._pop(token)
    for entry in *earlier, completed:
        # A request that fails always has a completion of its own.
        if entry.on_success is not None and (succeeded or entry is not completed):
            entry.on_success()
        release(entry.uses)
    return completed
