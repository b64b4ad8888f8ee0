"""Finding devices from sysfs and the routing table, which works without rdma-core.

In a container, sysfs shows the host's devices and their GID tables, which name the host's
interfaces. The container's own interfaces often have the same names, so a name alone proves
nothing. Only the folders called ``net`` are limited to the reader's network namespace.
"""

import os
import socket
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from ipaddress import IPv4Interface, IPv6Address, IPv6Interface, ip_address, ip_interface
from pathlib import Path

from .._model.addresses import Address
from .._model.errors import RdmaError, shortage_remedy
from . import netlink
from .routes import IPAddress, interface_for, local_addresses, source_for, sources_for

SYSFS = Path("/sys/class")

# Channel adapters (InfiniBand, RoCE) and RNICs (iWARP). EFA and usNIC have other node types.
_CHANNEL_ADAPTER, _RNIC = "1", "4"
_ARPHRD_INFINIBAND = "32"
_LONGEST_ATTRIBUTE = 4096


def exists(path: Path | str) -> bool:
    """Look a name up in a file system that is held in memory, which an event loop may do.

    Tools that watch loops for blocking calls would take ``os.stat`` for a visit to the disk.
    """
    try:
        os.close(os.open(path, os.O_PATH))
    except OSError as error:
        _raise_if_shortage(f"cannot open {path}", error)
        return False
    return True


def has_subsystem() -> bool:
    """Say whether the kernel has RDMA at all. Unlike the rest, this never waits for a driver."""
    return exists(SYSFS / "infiniband")


def has_devices() -> bool:
    """Say whether the kernel has any RDMA device, of whatever kind."""
    return has_subsystem() and bool(_list(SYSFS / "infiniband"))


def device_names() -> list[str]:
    """Return the names of the devices that have reliable connections, sorted."""
    root = SYSFS / "infiniband"
    names = _list(root) if has_subsystem() else []
    return [name for name in names if _node_type(root / name) in (_CHANNEL_ADAPTER, _RNIC)]


def active_device() -> str | None:
    """Return a device that has an active port."""
    for device in _devices():
        if any(_read(port / "state").endswith("ACTIVE") for port in _ports(device)):
            return device.name
    return None


def device_for(host: str) -> str | None:
    """Return the device that serves this numeric address, or the source address towards it."""
    devices = _devices()
    interface = interface_for(host) if devices else None
    if interface is None:
        return None
    source = source_for(host)
    return _first_serving(devices, {interface: set() if source is None else {source}})


def device_with_address() -> str | None:
    """Return a device that serves one of the local addresses."""
    return _first_serving(_devices(), local_addresses())


def device_without_address() -> str | None:
    """Return a device that can at least connect out of band, which takes no IP address."""
    for device in _devices():
        for port in _ports(device):
            if _is_infiniband(port) or (any(_gid(port, "0")) and _own_interfaces(device)):
                return device.name
    return None


def _first_serving(devices: list[Path], addresses: Mapping[str, Set[IPAddress]]) -> str | None:
    """Return a device that serves one of these addresses, which are listed by interface."""
    beneath = {lower for interface in addresses for lower in _with_lower_interfaces(interface)}
    others = []
    for device in devices:
        if not (attached := beneath & _own_interfaces(device)):
            others.append(device)
        elif _node_type(device) == _RNIC or any(map(_is_ipoib, attached)):
            # The GIDs of iWARP and InfiniBand hold no IP addresses.
            return device.name
        elif _has_gid_for(device, addresses):
            return device.name
    # In a container the interface beneath a macvlan or a VLAN is hidden, and only the GID table
    # knows of it. These tables come last because they have up to 1024 entries a port.
    if addresses.keys() - {"lo"}:
        return next((device.name for device in others if _has_gid_for(device, addresses)), None)
    return None


def _has_gid_for(device: Path, addresses: Mapping[str, Set[IPAddress]]) -> bool:
    for port in _ports(device):
        if _is_infiniband(port):
            continue
        table = port / "gid_attrs" / "ndevs"
        for index in sorted(_list(table), key=int):
            if wanted := addresses.get(_read(f"{table}/{index}")):
                gid = IPv6Address(_gid(port, index))
                if (gid.ipv4_mapped or gid) in wanted:
                    return True
    return False


def _own_interfaces(device: Path) -> set[str]:
    """Return the interfaces of this network namespace that the device sits on."""
    # Hardware shares a PCI function with its interfaces, IPoIB's included.
    found = set(_list(device / "device" / "net"))
    for port in _ports(device):
        # rxe and siw name their interface in the first GID or, on older kernels, in "parent".
        name = _read(port / "gid_attrs" / "ndevs" / "0") or _read(device / "parent")
        if name and _is_made_from(_gid(port, "0"), name):
            found.add(name)
    return found


def _is_made_from(gid: bytes, interface: str) -> bool:
    """Say whether a port's first GID comes from the MAC address of this interface."""
    folder = SYSFS / "net" / interface
    mac = bytes.fromhex(_read(folder / "address").replace(":", ""))
    if not any(mac):
        # Loopback and tunnels have nothing to compare.
        return folder.exists()
    # iWARP's starts with the MAC address. RoCE's is a link-local address, which ends as that does.
    return gid.startswith(mac) or gid.endswith(b"\xff\xfe" + mac[3:])


def _devices() -> list[Path]:
    return [SYSFS / "infiniband" / name for name in device_names()]


def _node_type(device: Path) -> str:
    return _read(device / "node_type").partition(":")[0]


def _ports(device: Path) -> list[Path]:
    return [device / "ports" / number for number in _list(device / "ports")]


def _gid(port: Path, index: str) -> bytes:
    return bytes.fromhex(_read(port / "gids" / index).replace(":", "")) or bytes(16)


def _is_infiniband(port: Path) -> bool:
    return _read(port / "link_layer") == "InfiniBand"


def _is_ipoib(interface: str) -> bool:
    return _read(SYSFS / "net" / interface / "type") == _ARPHRD_INFINIBAND


def _with_lower_interfaces(interface: str) -> Iterator[str]:
    """Yield an interface and those beneath it, as beneath a VLAN or a bond."""
    yield interface
    for entry in _list(SYSFS / "net" / interface):
        if entry.startswith("lower_"):
            yield from _with_lower_interfaces(entry.removeprefix("lower_"))


def _list(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        _raise_if_shortage(f"cannot list {folder}", error)
        return []


def _read(file: Path | str) -> str:
    # This reads whole GID tables, for which a file object would cost the most.
    try:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            return os.fsdecode(os.read(descriptor, _LONGEST_ATTRIBUTE)).strip()
        finally:
            os.close(descriptor)
    except OSError as error:
        # An unused GID's file exists, and reading it fails.
        _raise_if_shortage(f"cannot read {file}", error)
        return ""


def _raise_if_shortage(call: str, error: OSError) -> None:
    # Taking a lack of descriptors for a host without devices would make "auto" choose soft.
    if remedy := shortage_remedy(error.errno):
        raise RdmaError(error.errno, f"{call}: {error.strerror}; {remedy}") from None


def source_on(device: str, peer: Address) -> str | None:
    """Return an address of ``device`` that leads to ``peer``, or ``None`` to let routing choose.

    Routing is left to choose if it would take this device anyway, or if the device cannot serve.
    """
    # A link-local peer's scope has chosen the interface already.
    if "%" in peer.host or len(device_names()) < 2:
        return None
    wanted, *usual = sources_for(peer.host)
    if usual and device_for(str(usual[0])) == device:
        return None
    # A sandbox may forbid netlink.
    with suppress(PermissionError):
        addresses = sorted(_networks(peer.family), key=lambda each: wanted not in each[0].network)
        for own, index in addresses:
            if own.ip.is_link_local != wanted.is_link_local:
                continue
            leads = wanted in own.network or _has_gateway(own.ip.packed, index, peer)
            if leads and device_for(str(own.ip)) == device:
                return str(own.ip)
    return None


def _networks(family: int) -> Iterator[tuple[IPv4Interface | IPv6Interface, int]]:
    for index, packed, prefix in netlink.addresses(family):
        yield ip_interface(f"{ip_address(packed)}/{prefix}"), index


def _has_gateway(source: bytes, index: int, peer: Address) -> bool:
    # Given an interface that has no route, the kernel assumes that the peer is on its link.
    route = netlink.route(peer.family, socket.inet_pton(peer.family, peer.host), index, source)
    return route.interface == index and route.has_gateway
