"""Addresses for datagrams."""

from __future__ import annotations

from dataclasses import dataclass

from ..._util.fields import unsigned
from . import address_vector
from .failures import failed
from .library import load
from .protection_domain import ProtectionDomain
from .resource import Resource, check_destroyed


class AddressHandle(Resource):
    """The path to a peer's port: by ``gid`` from a local ``gid_index``, or else by ``lid``.

    :param port: the local port
    :param hop_limit: the packets' time to live, when routed by GID
    :param service_level: InfiniBand's service level, from 0 to 15
    :param traffic_class: the header's traffic class, which on RoCE v2 holds the DSCP
    """

    def __init__(
        self,
        domain: ProtectionDomain,
        *,
        lid: int = 0,
        gid: bytes = bytes(16),
        gid_index: int | None = None,
        port: int = 1,
        hop_limit: int = address_vector.HOP_LIMIT,
        service_level: int = 0,
        traffic_class: int = 0,
    ) -> None:
        ffi, verbs, _ = load()
        #: The domain of the queue pairs that may use it.
        self.domain = domain
        members = address_vector.build(
            domain.context,
            domain.context.query_port(port),
            lid=lid,
            gid=gid,
            gid_index=gid_index,
            hop_limit=hop_limit,
            service_level=service_level,
            traffic_class=traffic_class,
        )
        attributes = ffi.new("struct ibv_ah_attr *", members)
        with self._creating(domain):
            self._pointer = verbs.ibv_create_ah(domain._pointer, attributes)
            if not self._pointer:
                code = ffi.errno
                remedy = address_vector.diagnose(code, lid, gid, gid_index)
                raise failed(f"ibv_create_ah on {domain.context.name}", code, remedy)

    def _destroy(self) -> None:
        check_destroyed("ibv_destroy_ah", load().verbs.ibv_destroy_ah(self._pointer))


@dataclass(frozen=True, slots=True)
class Destination:
    """Where a datagram goes: a port, a queue pair there, and that queue pair's ``qkey``."""

    #: The path to the peer's port.
    handle: AddressHandle
    #: The peer's :attr:`QueuePair.number`.
    qp_number: int
    #: What the peer gave to :meth:`QueuePair.to_init`.
    qkey: int

    def __post_init__(self) -> None:
        unsigned("qp_number", self.qp_number, 24)
        unsigned("qkey", self.qkey, 32)
