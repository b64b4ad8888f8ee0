"""The connection manager's ids, which are to RDMA what sockets are to TCP, and their events.

Each event is copied and acknowledged as it is read, because ``rdma_destroy_id`` waits for that
without a timeout.
"""

from __future__ import annotations

import enum
import errno
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from struct import Struct
from typing import Any

from ..._model.addresses import Address
from ..._model.options import Traffic
from ..._util.fields import seconds, unsigned
from . import abi
from .context import Context
from .failures import failed, failed_at, no_device
from .library import load
from .paths import Path, timeout_code
from .queue_states import QueuePairState
from .resource import Resource

# Both counts have three bits, and 7 RNR retries means for ever. rxe also takes 7 ordinary retries
# to mean for ever, and would then never notice a peer that has gone.
RETRIES = 6
_RNR_RETRIES = 7


#: ``struct sockaddr_in``: family, port, address.
SOCKADDR_IN = Struct("HH4s8x")
#: ``struct sockaddr_in6``: family, port, address, scope.
SOCKADDR_IN6 = Struct("HH4x16sI")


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
    #: Setting up the connection failed.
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


class CmId(Resource):
    """A listener, or one end of a reliable connection. Outcomes arrive on its channel."""

    def __init__(self, channel: CmChannel, *, _pointer: Any = None) -> None:
        ffi, _, cm = load()
        self._channel = channel
        with self._creating(channel):
            if _pointer is None:
                out = ffi.new("struct rdma_cm_id **")
                if cm.rdma_create_id(channel._pointer, out, ffi.NULL, abi.RDMA_PS_TCP):
                    raise failed("rdma_create_id", ffi.errno)
                _pointer = out[0]
        self._pointer = _pointer
        self._retries = RETRIES
        channel._ids[_pointer] = self

    @property
    def context(self) -> Context | None:
        """The device, once an address has tied the id to one."""
        self._check_open()
        return Context(self._pointer.verbs) if self._pointer.verbs else None

    @property
    def device_port(self) -> int:
        """The device's port, once an address has tied the id to one."""
        self._check_open()
        return int(self._pointer.port_num)

    @property
    def local_address(self) -> Address:
        """This end's address and port, once it is bound or resolved."""
        self._check_open()
        return unpack_address(load().ffi.buffer(self._pointer.route.addr.src_storage)[:])

    @property
    def remote_address(self) -> Address:
        """The peer's address and port, once it is resolved or has asked to connect."""
        self._check_open()
        return unpack_address(load().ffi.buffer(self._pointer.route.addr.dst_storage)[:])

    def set_reuse_address(self) -> None:
        """Allow binding beside connections. :meth:`listen` still refuses a port that is shared."""
        self._enable(abi.RDMA_OPTION_ID_REUSEADDR)

    def set_ipv6_only(self) -> None:
        """Keep an IPv6 listener from taking IPv4 connections. Call it before :meth:`bind`."""
        self._enable(abi.RDMA_OPTION_ID_AFONLY)

    def bind(self, address: tuple[str, int]) -> None:
        """Take a numeric local address and a port, or any port for 0."""
        address = Address(*address)
        self._call("rdma_bind_addr", pack_address(address), about=address)

    def listen(self, backlog: int = 128) -> None:
        """Start to listen. CONNECT_REQUEST follows for each peer.

        :param backlog: how many requests may wait unread on the channel
        """
        self._call("rdma_listen", backlog, about=self.local_address)

    def resolve_address(self, address: tuple[str, int], timeout: float = 5.0) -> None:
        """Start to find the device. ADDR_RESOLVED or ADDR_ERROR follows.

        :param address: the peer's numeric address, and its port
        :param timeout: in seconds
        """
        address = Address(*address)
        arguments = (load().ffi.NULL, pack_address(address), _milliseconds(timeout))
        self._call("rdma_resolve_addr", *arguments, about=address)

    def resolve_route(self, timeout: float = 5.0) -> None:
        """Start to find the path. ROUTE_RESOLVED or ROUTE_ERROR follows.

        :param timeout: in seconds
        """
        self._call("rdma_resolve_route", _milliseconds(timeout), about=self.remote_address)

    def connect(
        self, private_data: bytes = b"", responder_resources: int = 1, initiator_depth: int = 1
    ) -> None:
        """Start to connect, once the route is resolved and the id has a :class:`QueuePair`.

        ESTABLISHED follows, or REJECTED, UNREACHABLE or CONNECT_ERROR. On siw this blocks while TCP
        connects, and raises if that fails.

        :param private_data: for the peer's event; on InfiniBand and RoCE, 56 bytes at most
        :param responder_resources: how many READs and atomics the peer may have in flight
        :param initiator_depth: how many this side may have in flight
        """
        self._negotiate("rdma_connect", private_data, responder_resources, initiator_depth)

    def accept(
        self, private_data: bytes = b"", responder_resources: int = 1, initiator_depth: int = 1
    ) -> None:
        """Accept the request that made this id, once it has a :class:`QueuePair`.

        ESTABLISHED follows. Post receives first, since data can overtake it.

        :param private_data: for the peer's event; on InfiniBand and RoCE, 196 bytes at most
        :param responder_resources: how many READs and atomics the peer may have in flight
        :param initiator_depth: how many this side may have in flight
        """
        self._negotiate("rdma_accept", private_data, responder_resources, initiator_depth)

    def reject(self, private_data: bytes = b"") -> None:
        """Refuse the request that made this id. The id must still be closed.

        :param private_data: for the peer's event; on InfiniBand and RoCE, 148 bytes at most
        """
        _check_private_data(private_data)
        data = private_data or load().ffi.NULL
        self._call("rdma_reject", data, len(private_data), about=self.remote_address)

    def notify_established(self) -> None:
        """Pass on ``COMM_EST``, so that ESTABLISHED follows even if the last CM message is lost."""
        self._call("rdma_notify", abi.IBV_EVENT_COMM_EST)

    def disconnect(self) -> None:
        """Flush the queue pair and tell the peer. On iWARP this waits out a pending connect."""
        self._call("rdma_disconnect")

    def close(self) -> None:
        """Destroy the id, once its queue pair is. On iWARP that waits out a pending connect."""
        if not self._closed:
            self._channel._ids.pop(self._pointer, None)
        super().close()

    def _destroy(self) -> None:
        load().cm.rdma_destroy_id(self._pointer)

    def _set_traffic_class(self, traffic_class: int) -> None:
        """Call this before the route is resolved, or before listening."""
        self._set_option(abi.RDMA_OPTION_ID_TOS, "uint8_t", traffic_class)

    def _set_traffic(self, traffic: Traffic) -> None:
        """Call this before the route is resolved. The request then passes it on to the peer."""
        if traffic.traffic_class is not None:
            self._set_traffic_class(traffic.traffic_class)
        if traffic.ack_timeout is not None:
            code = timeout_code(traffic.ack_timeout)
            self._set_option(abi.RDMA_OPTION_ID_ACK_TIMEOUT, "uint8_t", code)
        if traffic.retries is not None:
            self._retries = traffic.retries

    def _path(self) -> Path | None:
        """Return the path that was resolved or requested. iWARP has none."""
        self._check_open()
        route = self._pointer.route
        return Path.read(route.path_rec) if route.num_paths and route.path_rec else None

    def _set_path(self, path: Path) -> None:
        """Take this path in place of :meth:`resolve_route`. ROUTE_RESOLVED follows."""
        data = path.to_bytes()
        arguments = (abi.RDMA_OPTION_IB, abi.RDMA_OPTION_IB_PATH, data, len(data))
        self._call("rdma_set_option", *arguments, about=self.remote_address)

    def _attributes_for(self, state: QueuePairState) -> tuple[Any, int]:
        """Return the ``struct ibv_qp_attr`` that leads to this state, and its mask."""
        ffi = load().ffi
        attributes, mask = ffi.new("struct ibv_qp_attr *", {"qp_state": state}), ffi.new("int *")
        self._call("rdma_init_qp_attr", attributes, mask, about=self.remote_address)
        return attributes, mask[0]

    def _accept_with(
        self, traffic: Traffic, private_data: bytes, responder: int, initiator: int
    ) -> None:
        """Accept on InfiniBand or RoCE, with ``traffic`` in place of what the request says.

        ``rdma_accept`` would copy the request into the queue pair, for good. So the queue pair is
        made ready here, and the call is told only its number, as for one that the id does not own.
        """
        ffi, verbs, _ = load()
        self._check_open()
        queue_pair = self._pointer.qp
        for state in (QueuePairState.INIT, QueuePairState.RTR, QueuePairState.RTS):
            attributes, mask = self._attributes_for(state)
            # The mask picks from these the ones that each state takes.
            attributes.max_dest_rd_atomic, attributes.max_rd_atomic = responder, initiator
            if traffic.traffic_class is not None:
                attributes.ah_attr.grh.traffic_class = traffic.traffic_class
            if traffic.service_level is not None:
                attributes.ah_attr.sl = traffic.service_level
            if traffic.ack_timeout is not None:
                attributes.timeout = timeout_code(traffic.ack_timeout)
            if traffic.retries is not None:
                attributes.retry_cnt = traffic.retries
            if code := verbs.ibv_modify_qp(queue_pair, attributes, mask):
                raise failed_at(f"ibv_modify_qp to {state.name}", self.remote_address, abs(code))
        self._pointer.qp = ffi.NULL
        try:
            self._negotiate("rdma_accept", private_data, responder, initiator, queue_pair.qp_num)
        finally:
            self._pointer.qp = queue_pair

    def _enable(self, option: int) -> None:
        self._set_option(option, "int", 1)

    def _set_option(self, option: int, kind: str, value: int) -> None:
        ffi = load().ffi
        pointer = ffi.new(f"{kind} *", value)
        self._call("rdma_set_option", abi.RDMA_OPTION_ID, option, pointer, ffi.sizeof(kind))

    def _negotiate(
        self, name: str, private_data: bytes, responder: int, initiator: int, qp_number: int = 0
    ) -> None:
        ffi = load().ffi
        _check_private_data(private_data)
        data = ffi.from_buffer(private_data)
        parameters = ffi.new("struct rdma_conn_param *")
        if private_data:
            parameters.private_data = data
            parameters.private_data_len = len(data)
        parameters.responder_resources = unsigned("responder_resources", responder, 8)
        parameters.initiator_depth = unsigned("initiator_depth", initiator, 8)
        parameters.retry_count, parameters.rnr_retry_count = self._retries, _RNR_RETRIES
        parameters.qp_num = qp_number
        self._call(name, parameters, about=self.remote_address)

    def _call(self, name: str, *arguments: object, about: Address | None = None) -> None:
        self._check_open()
        ffi, _, cm = load()
        if getattr(cm, name)(self._pointer, *arguments):
            raise failed(name, ffi.errno) if about is None else failed_at(name, about, ffi.errno)


def _check_private_data(data: bytes) -> None:
    if len(data) > 255:
        raise ValueError(f"no transport carries {len(data)} bytes of private data")


def _milliseconds(timeout: float) -> int:
    return round(seconds("timeout", timeout) * 1000)


def pack_address(address: Address) -> bytes:
    host, _, scope = address.host.partition("%")
    family, port = address.family, socket.htons(address.port)
    try:
        packed = socket.inet_pton(family, host)
    except OSError:
        raise ValueError(f"{host!r} is not a numeric IP address; resolve it first") from None
    if family == socket.AF_INET:
        return SOCKADDR_IN.pack(family, port, packed)
    index = int(scope or 0) if not scope or scope.isdigit() else socket.if_nametoindex(scope)
    return SOCKADDR_IN6.pack(family, port, packed, index)


def unpack_address(data: bytes) -> Address:
    family, port, packed = SOCKADDR_IN.unpack_from(data)
    if family != socket.AF_INET6:
        return Address(socket.inet_ntoa(packed), socket.ntohs(port))
    _, _, packed, index = SOCKADDR_IN6.unpack_from(data)
    host = socket.inet_ntop(family, packed)
    if index and host.startswith("fe80:"):
        scope = str(index)
        with suppress(OSError):
            scope = socket.if_indextoname(index)
        host += f"%{scope}"
    return Address(host, socket.ntohs(port))
