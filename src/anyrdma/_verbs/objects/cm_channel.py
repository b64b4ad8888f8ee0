"""The connection manager's event channels.

Each event is copied and acknowledged as it is read, because ``rdma_destroy_id`` waits for that
without a timeout.
"""

from __future__ import annotations

import enum
import errno
import os
from dataclasses import dataclass
from typing import Any

from .cm_id import CmId
from .failures import failed, no_device
from .library import load
from .resource import Resource


class CmEventType(enum.IntEnum):
    """``enum rdma_cm_event_type``."""

    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11
    MULTICAST_JOIN = 12
    MULTICAST_ERROR = 13
    ADDR_CHANGE = 14
    TIMEWAIT_EXIT = 15


_EVENT_TYPES = {member.value: member for member in CmEventType}


@dataclass(frozen=True, slots=True)
class CmEvent:
    """News of a :class:`CmId`. It is a copy, and needs no acknowledgement."""

    type: CmEventType
    #: With CONNECT_REQUEST this is new, and the reader must close it.
    id: CmId
    #: With CONNECT_REQUEST.
    listener: CmId | None
    #: A negative errno, or a positive code of the transport.
    status: int
    private_data: bytes
    #: With CONNECT_REQUEST, the most that the accepting side should ask for.
    responder_resources: int
    initiator_depth: int


class CmChannel(Resource):
    """A descriptor that is readable while any of its ids has an event."""

    def __init__(self) -> None:
        ffi, _, cm = load()
        self._ids: dict[Any, CmId] = {}
        self._event_out = ffi.new("struct rdma_cm_event **")
        with self._creating():
            self._pointer = cm.rdma_create_event_channel()
            if not self._pointer:
                raise no_device("rdma_create_event_channel", ffi.errno or errno.ENODEV)
        self._fd: int = self._pointer.fd
        os.set_blocking(self._fd, False)

    def fileno(self) -> int:
        self._check_open()
        return self._fd

    def get_event(self) -> CmEvent | None:
        """Return the next event, if any. Those of closed ids or unknown types are dropped."""
        self._check_open()
        ffi, _, cm = load()
        while not cm.rdma_get_cm_event(self._pointer, self._event_out):
            raw = self._event_out[0]
            try:
                event = self._copy(raw)
            finally:
                cm.rdma_ack_cm_event(raw)
            if event is None:
                continue
            if event.type is CmEventType.CONNECT_REQUEST and event.listener is None:
                event.id.close()
                continue
            return event
        if ffi.errno not in (errno.EAGAIN, errno.EINTR):
            raise failed("rdma_get_cm_event", ffi.errno)
        return None

    def _copy(self, raw: Any) -> CmEvent | None:
        kind = _EVENT_TYPES.get(raw.event)
        requested = kind is CmEventType.CONNECT_REQUEST
        cm_id = CmId(self, _pointer=raw.id) if requested else self._ids.get(raw.id)
        if kind is None or cm_id is None:
            return None
        details = raw.param.conn
        data = b""
        if details.private_data:
            data = load().ffi.buffer(details.private_data, details.private_data_len)[:]
        return CmEvent(
            kind,
            cm_id,
            self._ids.get(raw.listen_id) if requested else None,
            raw.status,
            data,
            details.responder_resources,
            details.initiator_depth,
        )

    def _destroy(self) -> None:
        load().cm.rdma_destroy_event_channel(self._pointer)
