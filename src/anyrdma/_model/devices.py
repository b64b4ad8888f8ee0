"""What :func:`anyrdma.devices` reports."""

import enum
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

from .flags import Capability


class Transport(enum.Enum):
    """The protocol that a device speaks."""

    INFINIBAND = "InfiniBand"
    ROCE = "RoCE"
    IWARP = "iWARP"
    #: A device without reliable connections, such as AWS EFA.
    OTHER = "other"


class LinkLayer(enum.Enum):
    """What a port is plugged into."""

    UNSPECIFIED = "unspecified"
    INFINIBAND = "InfiniBand"
    ETHERNET = "Ethernet"


class PortState(enum.IntEnum):
    """The values of ``enum ibv_port_state``. Only an active port carries traffic."""

    NOP = 0
    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4
    ACTIVE_DEFER = 5


class GidType(enum.Enum):
    """The kind of packet that a GID addresses. Only RoCE v2 crosses IP routers."""

    IB = "IB"
    ROCE_V1 = "RoCE v1"
    ROCE_V2 = "RoCE v2"


@dataclass(frozen=True, slots=True, kw_only=True)
class GidEntry:
    """One row of a port's GID table."""

    index: int
    #: The 16 bytes, in network order.
    gid: bytes
    type: GidType
    #: The IP address that the GID stands for, on RoCE.
    address: IPv4Address | IPv6Address | None
    interface: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class PortInfo:
    """One port of a device."""

    #: Counted from 1.
    number: int
    state: PortState
    link_layer: LinkLayer
    #: In gigabits per second, or 0 if the device does not say.
    rate: float
    #: The active MTU, in bytes.
    mtu: int
    max_mtu: int
    max_message_size: int
    #: Zero, except on InfiniBand.
    lid: int
    gids: tuple[GidEntry, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceLimits:
    """The most that a device allows."""

    queue_pairs: int
    queue_depth: int
    completion_queues: int
    completion_queue_depth: int
    shared_receive_queues: int
    memory_regions: int
    memory_region_size: int
    memory_windows: int
    elements: int
    read_elements: int
    #: READs and atomics in flight on one queue pair.
    reads: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceInfo:
    """An RDMA device, as it was when :func:`devices` was called."""

    name: str
    transport: Transport
    guid: int
    firmware: str
    vendor_id: int
    part_id: int
    capabilities: Capability
    limits: DeviceLimits
    ports: tuple[PortInfo, ...]
