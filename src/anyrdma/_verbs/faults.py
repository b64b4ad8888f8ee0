"""Which of a device's asynchronous events end links, and what to say about them."""

import errno
from dataclasses import dataclass

from .._model.errors import RdmaError
from .objects.async_events import AsyncEvent, AsyncEventType
from .objects.resource import Resource

_QUEUE_FAULTS = {
    AsyncEventType.CQ_ERR: "the completion queue overflowed or failed; see the kernel log",
    AsyncEventType.QP_FATAL: "the queue pair failed; see the kernel log, and the peer's error",
    AsyncEventType.QP_REQ_ERR: (
        "the peer made an invalid request, such as a misaligned atomic or too many READs at once"
    ),
    AsyncEventType.QP_ACCESS_ERR: (
        "the peer used a wrong or revoked key, or went beyond a region's bounds or rights"
    ),
}


@dataclass(frozen=True, slots=True)
class Fault:
    """A failure of one port, of one queue or, with neither given, of the whole device."""

    code: int
    message: str
    port: int | None = None
    source: Resource | None = None

    @property
    def is_total(self) -> bool:
        return self.port is None and self.source is None

    def error(self) -> RdmaError:
        """Return a new exception, since each that is raised collects a traceback."""
        return RdmaError(self.code, self.message)


def removal(device: str) -> Fault:
    return Fault(errno.ENODEV, f"the RDMA device {device} was removed; see the kernel log")


def port_down(device: str, port: int | None) -> Fault:
    message = f"port {port} of {device} went down; check its cable and its interface"
    return Fault(errno.ENETDOWN, message, port=port)


def from_error(error: RdmaError, device: str, source: Resource | None = None) -> Fault:
    """Interpret the failure of a call that reads or arms a descriptor."""
    if error.errno in (errno.EIO, errno.ENODEV):
        return removal(device)
    return Fault(error.errno or errno.EIO, error.strerror or str(error), source=source)


def from_event(event: AsyncEvent, device: str) -> Fault | None:
    name = f"IBV_EVENT_{event.type.name}"
    if event.type is AsyncEventType.DEVICE_FATAL:
        message = f"the RDMA device {device} failed or was removed ({name}); see the kernel log"
        return Fault(errno.EIO, message)
    if event.type is AsyncEventType.PORT_ERR:
        return port_down(device, event.port)
    if event.type in _QUEUE_FAULTS and event.source is not None:
        message = f"{name} on {device}: {_QUEUE_FAULTS[event.type]}"
        return Fault(errno.ECONNABORTED, message, source=event.source)
    return None
