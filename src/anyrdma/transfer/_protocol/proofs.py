"""Proving that one knows the secret, without showing it. No I/O.

Each end of a stream has a key of its own, which is a hash of the secret and of both HELLOs. Each
HELLO has a fresh challenge, so a proof that was recorded is worth nothing on another stream. The
two keys differ, so a proof is worth nothing if it is sent back to its maker. And each proof names
its purpose, so that one which was made for the header stream cannot open a rail.
"""

from __future__ import annotations

import enum
import hmac

from .wire import ACCEPTED, CONNECTED, PROOF_SIZE


class Purpose(enum.IntEnum):
    STREAM = 0
    #: A rail through RDMA CM: the end that connects, and the end that accepts.
    CONNECT = 1
    ACCEPT = 2
    #: A rail out of band: the end that asks, and the end that answers.
    JOIN = 3
    JOINING = 4


class Proofs:
    """Makes this end's proofs, and checks the peer's.

    :param own: the body of this end's HELLO, as ``theirs`` is of the peer's
    """

    def __init__(self, key: bytes, own: bytes, theirs: bytes, *, dials: bool) -> None:
        first, second = (own, theirs) if dials else (theirs, own)
        hellos = len(first).to_bytes(2) + first + second
        keys = [hmac.digest(key, bytes([end]) + hellos, "sha256") for end in (CONNECTED, ACCEPTED)]
        self._own_key, self._peer_key = keys if dials else keys[::-1]

    def make(self, purpose: Purpose, subject: bytes) -> bytes:
        return hmac.digest(self._own_key, bytes([purpose]) + subject, "sha256")

    def is_proven(self, purpose: Purpose, subject: bytes, data: bytes) -> bool:
        """Say whether ``data`` starts with the peer's proof. Devices may pad private data."""
        expected = hmac.digest(self._peer_key, bytes([purpose]) + subject, "sha256")
        return hmac.compare_digest(data[:PROOF_SIZE], expected)
