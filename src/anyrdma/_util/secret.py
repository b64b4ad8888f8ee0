"""The secret that agents share: where it comes from, and what to say when two differ."""

from __future__ import annotations

import errno
import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

import anyio

SecretArgument: TypeAlias = str | bytes | Literal[False] | None

_SET_THE_VARIABLE = "set ANYRDMA_SECRET to the same text at both ends"


class Secret:
    """Only a hash of the text is kept, and neither is ever part of a message or a ``repr``.

    :param advice: says where this one comes from, and how to make a peer's the same
    """

    def __init__(self, text: bytes, advice: str) -> None:
        self.advice = advice
        self.key = hmac.digest(b"anyrdma secret", text, "sha256")


def given_secret(argument: object) -> Secret | None:
    """Return the secret that the argument, or else the environment, gives."""
    if isinstance(argument, Secret):
        return argument
    if argument is False:
        return Secret(b"", "this end has secret=False; pass the same secret= at both ends")
    if argument is None:
        text = _trimmed(os.environb.get(b"ANYRDMA_SECRET", b""))
        advice = f"this end's is from ANYRDMA_SECRET; {_SET_THE_VARIABLE}"
        return Secret(text, advice) if text else None
    if not isinstance(argument, str | bytes):
        raise TypeError(f"secret must be text, bytes or False, not {type(argument).__name__}")
    if not (text := _trimmed(os.fsencode(argument))):
        raise ValueError("secret is empty; pass None for the default, or False to admit anyone")
    return Secret(text, "this end's is an argument; pass the same secret= at both ends")


async def find_secret(argument: object) -> Secret:
    """Return the secret that is given, or else the user's own."""
    # A home folder is often on a network, and may be slow.
    return given_secret(argument) or await anyio.to_thread.run_sync(
        _users_secret, abandon_on_cancel=True
    )


def _trimmed(text: bytes) -> bytes:
    """Drop what a copy picks up on its way, such as a file's newline or an env file's quotes."""
    return text.strip(b" \t\r\n\"'")


def _users_secret() -> Secret:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.config")
    path = Path(folder, "anyrdma", "secret")
    try:
        if not path.is_absolute():
            raise FileNotFoundError(errno.ENOENT, "this user has no home folder")
        if not path.exists():
            _create(path)
        with path.open("rb") as file:
            mode, text = os.fstat(file.fileno()).st_mode, _trimmed(file.read())
    except OSError as error:
        message = f"cannot keep a secret in {path}: {error.strerror}; {_SET_THE_VARIABLE}"
        raise OSError(error.errno, message) from error
    if mode & 0o077:
        raise PermissionError(
            errno.EACCES, f"the secret in {path} is open to other users; run: chmod 600 {path}"
        )
    if not text:
        raise ValueError(f"{path} holds no secret; delete it, and a new one will be made")
    return Secret(text, f"this end's is in {path}; {_SET_THE_VARIABLE}")


def _create(path: Path) -> None:
    """Make the file, unless another process is quicker.

    It gets its name only once it is whole. A link, unlike a rename, never replaces a file that
    another process is already using, and it is atomic on NFS too.
    """
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
