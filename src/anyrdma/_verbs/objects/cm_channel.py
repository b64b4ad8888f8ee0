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

    #: :meth:`CmId.resolve_address` has found the device.
    ADDR_RESOLVED = 0
    #: :meth:`CmId.resolve_address` failed.
    ADDR_ERROR = 1
    #: :meth:`CmId.resolve_route` has found the path.
    ROUTE_RESOLVED = 2
    #: :meth:`CmId.resolve_route` failed.
    ROUTE_ERROR = 3
    #: A peer asks a listener for a connection.
    CONNECT_REQUEST = 4
    #: The peer has accepted an id that has no queue pair.
    CONNECT_RESPONSE = 5
    #: The handshake failed.
    CONNECT_ERROR = 6
    #: The peer did not answer.
    UNREACHABLE = 7
    #: The peer refused or gave up, or nothing listens there.
    REJECTED = 8
    #: The connection is ready.
    ESTABLISHED = 9
    #: The connection has ended. Answer with :meth:`CmId.disconnect`, to flush the queue pair.
    DISCONNECTED = 10
    #: The device is going, and the id must be closed.
    DEVICE_REMOVAL = 11
    #: A multicast group was joined, which anyrdma never asks for.
    MULTICAST_JOIN = 12
    #: A multicast group failed.
    MULTICAST_ERROR = 13
    #: The interface has a new hardware address, as when a bond fails over. It is only a hint.
    ADDR_CHANGE = 14
    #: No packet of the ended connection can still arrive. iWARP never says so.
    TIMEWAIT_EXIT = 15


_EVENT_TYPES = {member.value: member for member in CmEventType}


@dataclass(frozen=True, slots=True)
class CmEvent:
    """News of a :class:`CmId`. It is a copy, and needs no acknowledgement."""

    #: What happened.
    type: CmEventType
    #: The id concerned. With CONNECT_REQUEST it is new, and the reader must close it.
    id: CmId
    #: With CONNECT_REQUEST, the id that was listening.
    listener: CmId | None
    #: A negative errno, or a positive code of the transport.
    status: int
    #: What the peer sent with its request or answer. InfiniBand and RoCE pad it with zeros.
    private_data: bytes
    #: With CONNECT_REQUEST, the most that :meth:`CmId.accept` should give as this argument.
    responder_resources: int
    #: With CONNECT_REQUEST, the most that :meth:`CmId.accept` should give as this argument.
    initiator_depth: int


class CmChannel(Resource):
    """A descriptor that is readable while any of its ids has an event.

    :raises UnsupportedError: without rdma-core or a usable device
    """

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
        """Return the descriptor. Wait on it, but leave reading it to :meth:`get_event`."""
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
