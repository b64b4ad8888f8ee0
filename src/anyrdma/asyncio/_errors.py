"""anyio's errors, as the ones that asyncio programs catch."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from anyio import BrokenResourceError, ClosedResourceError, EndOfStream


@contextmanager
def os_errors() -> Iterator[None]:
    try:
        yield
    except EndOfStream:
        raise ConnectionResetError(errno.ECONNRESET, "the peer closed the connection") from None
    except ClosedResourceError as error:
        raise fabric_closed() from error
    except BrokenResourceError as error:
        message = str(error) or "the connection was lost"
        if isinstance(error.__cause__, BrokenPipeError):
            raise BrokenPipeError(errno.EPIPE, message) from error
        raise ConnectionResetError(errno.ECONNRESET, message) from error


def fabric_closed() -> OSError:
    return ConnectionAbortedError(errno.ECONNABORTED, "the fabric is closed")
