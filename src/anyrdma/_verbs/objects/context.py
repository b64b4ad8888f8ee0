"""Open devices, and what they say about themselves."""

from __future__ import annotations

import errno
import functools
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, fields
from ipaddress import IPv6Address
from typing import Any

from ..._model.addresses import MTUS
from ..._model.devices import (
    DeviceInfo,
    DeviceLimits,
    GidEntry,
    GidType,
    LinkLayer,
    PortInfo,
    PortState,
    Transport,
)
from ..._model.provider import Capability
from ..._util.peer_log import logger
from . import abi
from .failures import failed, no_device
from .library import check_not_forked, load, note_use
from .vendors import Vendor, vendor_of

# By the values of enum ibv_gid_type and of IBV_LINK_LAYER_*.
_GID_TYPES = {0: GidType.IB, 1: GidType.ROCE_V1, 2: GidType.ROCE_V2}
_LINK_LAYERS = {1: LinkLayer.INFINIBAND, 2: LinkLayer.ETHERNET}

_MTUS = dict(enumerate(MTUS, 1))
# By the values of active_width, and in Gbit/s by those of active_speed.
_LANES = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
_LANE_RATES = {1: 2.5, 2: 5.0, 4: 10.0, 8: 10.0, 16: 14.0, 32: 25.0, 64: 50.0, 128: 100.0}
# The ioctl has 16 bits for the size of its buffer.
_MOST_GIDS = 2047

# librdmacm frees a removed device's context once no id or device list refers to it. So the list
# that first shows a context is never freed, and its members are noted here.
_held: set[Any] = set()


@dataclass(frozen=True, slots=True)
class DeviceAttributes:
    """Members of ``struct ibv_device_attr``."""

    max_qp_wr: int
    max_sge: int
    max_sge_rd: int
    max_cqe: int
    max_qp_rd_atom: int
    max_qp_init_rd_atom: int
    phys_port_cnt: int


class Context:
    """An open device. librdmacm owns it and shares it across the process, so it has no close.

    Get one from :meth:`open` or :meth:`all`.
    """

    def __init__(self, pointer: Any) -> None:
        _prepare_for_fork()
        if pointer not in _held:
            _list_contexts()
        self._pointer = pointer
        #: The kernel's name for the device, such as ``mlx5_0``.
        self.name: str = load().ffi.string(pointer.device.name).decode()
        #: A value of ``enum ibv_transport_type``. RoCE counts as InfiniBand.
        self.transport: int = pointer.device.transport_type

    @classmethod
    def all(cls) -> list[Context]:
        """Return every device that can be opened, sorted by name."""
        return sorted(map(cls, _list_contexts()), key=lambda context: context.name)

    @classmethod
    def open(cls, name: str | None = None) -> Context:
        """Return the named device, or else the first with reliable connections and an active port.

        :raises UnsupportedError: if there is no such device, or it cannot be opened
        """
        contexts = [context for context in cls.all() if name in (None, context.name)]
        if not contexts:
            raise no_device("Context.open", errno.ENODEV, name)
        return min(contexts, key=lambda each: (not each.is_reliable, not each._is_active()))

    @property
    def is_iwarp(self) -> bool:
        """Whether the device speaks iWARP, which as a rule has no immediate data or atomics."""
        return self.transport == abi.IBV_TRANSPORT_IWARP

    @property
    def is_reliable(self) -> bool:
        """Whether the device has reliable connections, which EFA and usNIC lack."""
        return self.transport in (abi.IBV_TRANSPORT_IB, abi.IBV_TRANSPORT_IWARP)

    def info(self) -> DeviceInfo:
        """Describe the device and its ports as they are now."""
        raw = self._raw_device()
        ports = tuple(self.query_port(number + 1) for number in range(raw.phys_port_cnt))
        if self.transport == abi.IBV_TRANSPORT_IB:
            on_ethernet = all(port.link_layer is LinkLayer.ETHERNET for port in ports)
            transport = Transport.ROCE if on_ethernet else Transport.INFINIBAND
        else:
            transport = Transport.IWARP if self.is_iwarp else Transport.OTHER
        ffi = load().ffi
        return DeviceInfo(
            name=self.name,
            transport=transport,
            guid=int.from_bytes(ffi.buffer(ffi.addressof(raw, "node_guid"))[:], "big"),
            firmware=ffi.string(raw.fw_ver).decode(errors="replace"),
            vendor_id=raw.vendor_id,
            part_id=raw.vendor_part_id,
            capabilities=self._capabilities,
            limits=DeviceLimits(
                queue_pairs=raw.max_qp,
                queue_depth=raw.max_qp_wr,
                completion_queues=raw.max_cq,
                completion_queue_depth=raw.max_cqe,
                shared_receive_queues=raw.max_srq,
                memory_regions=raw.max_mr,
                memory_region_size=raw.max_mr_size,
                memory_windows=raw.max_mw,
                elements=raw.max_sge,
                read_elements=raw.max_sge_rd,
                reads=min(raw.max_qp_rd_atom, raw.max_qp_init_rd_atom),
            ),
            ports=ports,
        )

    def _attributes(self) -> DeviceAttributes:
        raw = self._raw_device()
        return DeviceAttributes(*(getattr(raw, field.name) for field in fields(DeviceAttributes)))

    def query_port(self, port: int, *, gids: bool = True) -> PortInfo:
        """Describe a port, counted from 1. With ``gids=False`` its GID table is left empty.

        :raises ValueError: if the device has no such port
        """
        numbers = range(1, self._raw_device().phys_port_cnt + 1)
        if port not in numbers:
            valid = ", ".join(map(str, numbers))
            raise ValueError(f"{self.name} has no port {port!r}; its ports are {valid}")
        raw = self._raw_port(port)
        layer = _LINK_LAYERS.get(raw.link_layer, LinkLayer.UNSPECIFIED)
        is_roce = layer is LinkLayer.ETHERNET and self.transport == abi.IBV_TRANSPORT_IB
        return PortInfo(
            number=port,
            state=PortState(raw.state),
            link_layer=layer,
            rate=_LANES.get(raw.active_width, 0) * _LANE_RATES.get(raw.active_speed, 0.0),
            mtu=_MTUS.get(raw.active_mtu, 0),
            max_mtu=_MTUS.get(raw.max_mtu, 0),
            max_message_size=raw.max_msg_sz,
            lid=0 if layer is LinkLayer.ETHERNET else raw.lid,
            gids=self._gids(port, is_roce) if gids else (),
        )

    @functools.cached_property
    def _vendor(self) -> Vendor:
        return vendor_of(self._raw_device().vendor_id)

    @functools.cached_property
    def _capabilities(self) -> Capability:
        # No capability bit stands for immediate data, so it is inferred from the transport.
        if self.transport != abi.IBV_TRANSPORT_IB and not self._vendor.extends_iwarp:
            return Capability(0)
        if self._raw_device().atomic_cap == abi.IBV_ATOMIC_NONE:
            return Capability.IMMEDIATE
        return Capability.IMMEDIATE | Capability.ATOMIC

    def _is_active(self) -> bool:
        ports = range(1, self._raw_device().phys_port_cnt + 1)
        return any(self._raw_port(port).state == PortState.ACTIVE for port in ports)

    def _raw_device(self) -> Any:
        ffi, verbs, _ = load()
        raw = ffi.new("struct ibv_device_attr *")
        if code := verbs.ibv_query_device(self._pointer, raw):
            raise failed(f"ibv_query_device on {self.name}", code)
        return raw

    def _raw_port(self, port: int) -> Any:
        ffi, verbs, _ = load()
        raw = ffi.new("struct ibv_port_attr *")
        if code := verbs.ibv_query_port(self._pointer, port, raw):
            raise failed(f"ibv_query_port on {self.name} port {port}", code)
        return raw

    def _gids(self, port: int, is_roce: bool) -> tuple[GidEntry, ...]:
        ffi, verbs, _ = load()
        call = f"ibv_query_gid_table on {self.name}"
        try:
            query = verbs._ibv_query_gid_table
        except AttributeError:
            raise failed(call, errno.ENOSYS, "install rdma-core 32 or later") from None
        # This one call returns the used entries of all ports. By index it takes a thousand calls.
        table = ffi.new("struct ibv_gid_entry[]", _MOST_GIDS)
        count = query(self._pointer, table, _MOST_GIDS, 0, ffi.sizeof("struct ibv_gid_entry"))
        if count < 0:
            raise failed(call, -count)
        return tuple(_gid_entry(raw, is_roce) for raw in table[0:count] if raw.port_num == port)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and bool(self._pointer == other._pointer)

    def __hash__(self) -> int:
        return hash(self._pointer)

    def __repr__(self) -> str:
        return f"<Context {self.name}>"


def _list_contexts() -> list[Any]:
    ffi, _, cm = load()
    check_not_forked()
    count = ffi.new("int *")
    ffi.errno = 0
    array = cm.rdma_get_devices(count)
    if not array:
        raise no_device("rdma_get_devices", ffi.errno or errno.ENODEV)
    note_use()
    pointers = list(array[0 : count[0]])
    if _held.issuperset(pointers):
        cm.rdma_free_devices(array)
    _held.update(pointers)
    return pointers


def _gid_entry(raw: Any, is_roce: bool) -> GidEntry:
    gid = load().ffi.buffer(raw.gid)[:]
    address = IPv6Address(gid)
    interface = None
    # Index 0 stands for no interface, and one in another network namespace has no name here.
    with suppress(OSError):
        interface = socket.if_indextoname(raw.ndev_ifindex)
    return GidEntry(
        index=raw.gid_index,
        gid=gid,
        type=_GID_TYPES.get(raw.gid_type, GidType.IB),
        address=(address.ipv4_mapped or address) if is_roce else None,
        interface=interface,
    )


@functools.cache
def _prepare_for_fork() -> None:
    """Before Linux 5.12, a fork can move registered pages from under the device."""
    verbs = load().verbs
    # ibv_fork_init hides whole pages from children, so it is called only if the kernel needs it.
    if hasattr(verbs, "ibv_is_fork_initialized"):
        needed = verbs.ibv_is_fork_initialized() == abi.IBV_FORK_DISABLED
    else:
        # Before rdma-core 35 only the kernel's version tells.
        needed = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] < [5, 12]
    if needed and (code := verbs.ibv_fork_init()):
        logger.warning(
            "ibv_fork_init: %s, as when another library has registered memory already. On this "
            "kernel a fork can then corrupt transfers; start the program with RDMAV_FORK_SAFE=1",
            os.strerror(code),
        )
