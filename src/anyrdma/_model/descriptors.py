"""What to say when there are no file descriptors left."""

import errno
import resource
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import RdmaError


def shortage_remedy(code: int | None) -> str | None:
    """Return the remedy for ``code``, if it means that descriptors have run out."""
    if code == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"the limit on open files (RLIMIT_NOFILE) is {limit}; raise it with `ulimit -n` or "
            f"systemd's LimitNOFILE=, or keep fewer connections open"
        )
    if code == errno.ENFILE:
        return "the whole host is out of open files; raise the sysctl fs.file-max"
    return None


@contextmanager
def explaining_shortage(call: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = shortage_remedy(error.errno)
        if remedy is None or isinstance(error, RdmaError):
            raise
        raise RdmaError(error.errno, f"{call}: {error.strerror}; {remedy}") from None
