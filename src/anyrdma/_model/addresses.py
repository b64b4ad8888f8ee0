"""Addresses: of a host and port, and of a queue pair that connects out of band."""

from __future__ import annotations

import ipaddress
import socket
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from .._util.buffers import flat_view
from .._util.fields import unpack_record, unsigned

if TYPE_CHECKING:
    from .._util.buffers import Buffer

_FORMAT = struct.Struct(">2sBxIIHH16s")
_MAGIC = b"EP"
_VERSION = 1

#: In the order of ``enum ibv_mtu``, which counts from 1.
MTUS = (256, 512, 1024, 2048, 4096)


class Address(NamedTuple):
    """A numeric host and a port. A link-local IPv6 host ends in ``%interface``."""

    host: str
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_wildcard(self) -> bool:
        return ipaddress.ip_address(self.host).is_unspecified

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint:
    """What a peer needs in order to connect to a queue pair without RDMA CM."""

    #: The length of what :meth:`to_bytes` returns.
    SIZE: ClassVar[int] = _FORMAT.size

    #: The queue pair's number on its device: 24 bits.
    qp_number: int
    #: The sequence number of the first packet that this side sends.
    psn: int
    #: The address on InfiniBand.
    lid: int = 0
    #: The address on RoCE: 16 bytes, in network order.
    gid: bytes = bytes(16)
    #: In bytes. The smaller of the two sides' is used.
    mtu: int = 1024

    def __post_init__(self) -> None:
        for name, bits in ("qp_number", 24), ("psn", 24), ("lid", 16), ("mtu", 16):
            object.__setattr__(self, name, unsigned(name, getattr(self, name), bits))
        object.__setattr__(self, "gid", flat_view(self.gid).tobytes())
        if len(self.gid) != 16:
            raise ValueError(f"gid must have 16 bytes, not {len(self.gid)}")
        if self.mtu not in MTUS:
            raise ValueError(f"mtu must be one of {MTUS} bytes, not {self.mtu}")

    def to_bytes(self) -> bytes:
        """Serialize, to tell the peer."""
        return _FORMAT.pack(
            _MAGIC, _VERSION, self.qp_number, self.psn, self.lid, self.mtu, self.gid
        )

    @classmethod
    def from_bytes(cls, data: Buffer) -> Endpoint:
        """Read what :meth:`to_bytes` wrote. Anything after it is ignored."""
        try:
            fields = unpack_record(cls.__name__, _FORMAT, _MAGIC, _VERSION, data)
        finally:
            del data  # See flat_view.
        qp_number, psn, lid, mtu, gid = fields
        return cls(qp_number=qp_number, psn=psn, lid=lid, gid=gid, mtu=mtu)
