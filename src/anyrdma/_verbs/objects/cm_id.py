"""The connection manager's ids, which are to RDMA what sockets are to TCP."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._model.addresses import Address
from ..._model.fields import unsigned
from . import abi, sockaddr
from .context import Context
from .failures import failed, failed_at
from .library import load
from .resource import Resource

if TYPE_CHECKING:
    from .cm_channel import CmChannel

# Three bits hold 7, which for RNR means for ever. rxe reads it so for lost packets too, and would
# never notice a peer that has gone.
_RETRIES = 6
_RNR_RETRIES = 7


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
        return sockaddr.unpack(load().ffi.buffer(self._pointer.route.addr.src_storage)[:])

    @property
    def remote_address(self) -> Address:
        """The peer's address and port, once it is resolved or has asked to connect."""
        self._check_open()
        return sockaddr.unpack(load().ffi.buffer(self._pointer.route.addr.dst_storage)[:])

    def set_reuse_address(self) -> None:
        """Allow binding beside connections. :meth:`listen` still refuses a port that is shared."""
        self._enable(abi.RDMA_OPTION_ID_REUSEADDR)

    def set_ipv6_only(self) -> None:
        """Keep an IPv6 listener from taking IPv4 connections. Call it before :meth:`bind`."""
        self._enable(abi.RDMA_OPTION_ID_AFONLY)

    def bind(self, address: tuple[str, int]) -> None:
        """Take a numeric local address and a port, or any port for 0."""
        address = Address(*address)
        self._call("rdma_bind_addr", sockaddr.pack(address), about=address)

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
        arguments = (load().ffi.NULL, sockaddr.pack(address), round(timeout * 1000))
        self._call("rdma_resolve_addr", *arguments, about=address)

    def resolve_route(self, timeout: float = 5.0) -> None:
        """Start to find the path. ROUTE_RESOLVED or ROUTE_ERROR follows.

        :param timeout: in seconds
        """
        self._call("rdma_resolve_route", round(timeout * 1000), about=self.remote_address)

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
        """Pass on ``COMM_EST``, so that ESTABLISHED follows even if the handshake's end is lost."""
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

    def _enable(self, option: int) -> None:
        ffi = load().ffi
        value = ffi.new("int *", 1)
        self._call("rdma_set_option", abi.RDMA_OPTION_ID, option, value, ffi.sizeof("int"))

    def _negotiate(self, name: str, private_data: bytes, responder: int, initiator: int) -> None:
        ffi = load().ffi
        _check_private_data(private_data)
        data = ffi.from_buffer(private_data)
        parameters = ffi.new("struct rdma_conn_param *")
        if private_data:
            parameters.private_data = data
            parameters.private_data_len = len(data)
        parameters.responder_resources = unsigned("responder_resources", responder, 8)
        parameters.initiator_depth = unsigned("initiator_depth", initiator, 8)
        parameters.retry_count, parameters.rnr_retry_count = _RETRIES, _RNR_RETRIES
        self._call(name, parameters, about=self.remote_address)

    def _call(self, name: str, *arguments: object, about: Address | None = None) -> None:
        self._check_open()
        ffi, _, cm = load()
        if getattr(cm, name)(self._pointer, *arguments):
            raise failed(name, ffi.errno) if about is None else failed_at(name, about, ffi.errno)


def _check_private_data(data: bytes) -> None:
    if len(data) > 255:
        raise ValueError(f"no transport carries {len(data)} bytes of private data")
