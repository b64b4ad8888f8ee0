"""What :func:`anyrdma.devices` reports."""

import enum
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

from .provider import Capability


class Transport(enum.Enum):
    """The protocol that a device speaks."""

    #: InfiniBand, on a network of its own.
    INFINIBAND = "InfiniBand"
    #: InfiniBand's transport, over Ethernet.
    ROCE = "RoCE"
    #: RDMA over TCP.
    IWARP = "iWARP"
    #: A device without reliable connections, such as AWS EFA.
    OTHER = "other"


class LinkLayer(enum.Enum):
    """What a port is plugged into."""

    #: The driver does not say.
    UNSPECIFIED = "unspecified"
    #: An InfiniBand network.
    INFINIBAND = "InfiniBand"
    #: Ethernet, for RoCE or iWARP.
    ETHERNET = "Ethernet"


class PortState(enum.IntEnum):
    """The values of ``enum ibv_port_state``. Only an active port carries traffic."""

    #: No state is reported.
    NOP = 0
    #: There is no link.
    DOWN = 1
    #: The link is up, and waits for a subnet manager to configure it.
    INIT = 2
    #: The port is configured, and not yet active.
    ARMED = 3
    #: The port carries traffic.
    ACTIVE = 4
    #: The port was active, and is recovering from an error on its link.
    ACTIVE_DEFER = 5


class GidType(enum.Enum):
    """The kind of packet that a GID addresses. Only RoCE v2 crosses IP routers."""

    #: InfiniBand packets.
    IB = "IB"
    #: Plain Ethernet frames.
    ROCE_V1 = "RoCE v1"
    #: UDP datagrams.
    ROCE_V2 = "RoCE v2"


@dataclass(frozen=True, slots=True, kw_only=True)
class GidEntry:
    """One row of a port's GID table."""

    #: Its place in the table, which ``gid_index`` arguments take.
    index: int
    #: The 16 bytes, in network order.
    gid: bytes
    #: The kind of packet that it addresses.
    type: GidType
    #: The IP address that the GID stands for, on RoCE.
    address: IPv4Address | IPv6Address | None
    #: The network interface that it belongs to, if any.
    interface: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class PortInfo:
    """One port of a device."""

    #: Counted from 1.
    number: int
    #: Whether the port carries traffic.
    state: PortState
    #: What the port is plugged into.
    link_layer: LinkLayer
    #: In gigabits per second, or 0 if the device does not say.
    rate: float
    #: The active MTU, in bytes.
    mtu: int
    #: The largest MTU that the port can take, in bytes.
    max_mtu: int
    #: The most bytes that one request can move.
    max_message_size: int
    #: Zero, except on InfiniBand.
    lid: int
    #: The rows of the GID table that are in use.
    gids: tuple[GidEntry, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceLimits:
    """The most that a device allows."""

    #: Queue pairs. Each connection has one.
    queue_pairs: int
    #: Requests in one send or receive queue.
    queue_depth: int
    #: Completion queues. Each connection has one.
    completion_queues: int
    #: Entries in one completion queue.
    completion_queue_depth: int
    #: Shared receive queues.
    shared_receive_queues: int
    #: Registrations of memory.
    memory_regions: int
    #: Bytes in one registration.
    memory_region_size: int
    #: Memory windows.
    memory_windows: int
    #: Gather or scatter elements in one request.
    elements: int
    #: Scatter elements in one READ.
    read_elements: int
    #: READs and atomics in flight on one queue pair.
    reads: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceInfo:
    """An RDMA device, as it was when :func:`devices` was called."""

    #: The kernel's name for it, such as ``"mlx5_0"``.
    name: str
    #: The protocol that it speaks.
    transport: Transport
    #: Its globally unique identifier.
    guid: int
    #: The version of its firmware.
    firmware: str
    #: The number that identifies its maker.
    vendor_id: int
    #: The maker's number for the model.
    part_id: int
    #: The optional operations that it has.
    capabilities: Capability
    #: The most that it allows.
    limits: DeviceLimits
    #: Its ports, in order.
    ports: tuple[PortInfo, ...]
