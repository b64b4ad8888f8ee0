"""What the ranks of one group know, and those of no other."""

from __future__ import annotations

import hmac
import os
import secrets

from .._util.secret import Secret, SecretArgument, find_secret, given_secret

_ONLY_THE_STORE = (
    "this end's is from the store; set ANYRDMA_SECRET and ANYRDMA_JOB_ID alike on every rank"
)


class GroupSecret(Secret):
    """A hash of the program's or the user's secret, the job's id, and a token from the store.

    Each rank starts with a random token, so that nobody gets in before it has read rank 0's.
    """

    def __init__(self, base: Secret | None, job: str, *, is_open: bool, has_token: bool) -> None:
        self.advice = base.advice if base else _ONLY_THE_STORE
        self.key = self._base = base.key if base else b""
        self._mixes_token = has_token and not is_open
        if not is_open:
            if job:
                self.key = self._base = _mixed(self._base, f"job {job}")
            self.advice += (
                f". Or the jobs differ: this end's is {job or 'unnamed'}; give each job a port of "
                f"its own, or to join several, set ANYRDMA_JOB_ID to the same text in all"
            )
        self.use_token(secrets.token_hex(32))

    def use_token(self, token: str) -> None:
        self.token = token
        if self._mixes_token:
            self.key = _mixed(self._base, f"token {token}")


def _mixed(key: bytes, text: str) -> bytes:
    return hmac.digest(key, os.fsencode(text), "sha256")


async def group_secret(argument: SecretArgument, job: str, *, has_token: bool) -> GroupSecret:
    """A token takes the place of the user's file, which other hosts may not share.

    It does not replace a secret that is given, which keeps out even those who can read the store.
    """
    base = given_secret(argument) if has_token else await find_secret(argument)
    return GroupSecret(base, job, is_open=argument is False, has_token=has_token)
