"""The exceptions, and the remedies that several layers put into them."""

from __future__ import annotations

import errno
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from anyio import BrokenResourceError, BusyResourceError

from .completions import WorkStatus

if TYPE_CHECKING:
    from .._core.connections.requests import WorkRequest


class RdmaError(OSError):
    """The base of anyrdma's own errors."""


def unexpected(error: Exception) -> RdmaError:
    """Return the cause for a connection that ends because serving it raised ``error``."""
    cause = RdmaError(f"serving it raised {type(error).__name__}: {error}")
    cause.__cause__ = error
    return cause


class UnsupportedError(RdmaError):
    """The host, the device or the peer lacks what the call needs."""


class ConnectionRejectedError(RdmaError, ConnectionRefusedError):
    """A listener was there, and turned the connection down."""

    #: What the peer passed to ``reject``. Most devices add bytes to its end.
    private_data: bytes

    def __init__(self, message: str, private_data: bytes = b"") -> None:
        super().__init__(errno.ECONNREFUSED, message)
        self.private_data = private_data

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.strerror, self.private_data)


class WorkError(RdmaError, BrokenResourceError):
    """A work request failed, which ends its connection."""

    #: The status of the failed completion.
    status: WorkStatus
    #: The request that failed, or ``None`` if anyrdma made it on the caller's behalf.
    request: WorkRequest | None
    #: The device's own code for the failure, which its vendor can explain, or zero.
    vendor_error: int

    def __init__(
        self,
        message: str,
        status: WorkStatus,
        request: WorkRequest | None = None,
        *,
        vendor_error: int = 0,
    ) -> None:
        # A message that quotes another error's has the code already.
        if vendor_error and (code := f"(vendor error {vendor_error:#x})") not in message:
            message = f"{message} {code}"
        super().__init__(message)
        self.vendor_error = vendor_error
        self.status = status
        self.request = request

    def __reduce__(self) -> tuple[Any, ...]:
        # A request refers to registered memory, which means nothing in another process.
        return type(self), (str(self), self.status), {"vendor_error": self.vendor_error}


def busy(message: str) -> BusyResourceError:
    """Return anyio's error with a message of our own, which its constructor does not take."""
    error = BusyResourceError("using")
    error.args = (message,)
    return error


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
