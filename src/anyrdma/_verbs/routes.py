"""Which interface an address belongs to."""

import ipaddress
import socket
from contextlib import suppress

from . import netlink

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


def interface_for(host: str) -> str | None:
    """Return the interface that has this numeric address, or else the one that leads to it."""
    address, family, scope = _parse(host)
    if address.is_unspecified:
        return None
    if scope and not scope.isdigit():
        return scope
    try:
        index = int(scope or 0) or _owner(family, address.packed)
        index = index or netlink.route(family, address.packed).interface
        return socket.if_indextoname(index) if index else None
    except OSError:
        # The interface has just gone, or a sandbox forbids netlink.
        return None


def source_for(host: str) -> IPAddress | None:
    """Return this numeric address if it is local, or else the source address towards it."""
    address, family, scope = _parse(host)
    try:
        index = int(scope or 0) if not scope or scope.isdigit() else socket.if_nametoindex(scope)
        # An address with a scope is ours only on that link. On any other it is a peer's.
        if _owner(family, address.packed, index):
            return address
        source = netlink.route(family, address.packed, index).source
    except OSError:
        return None
    return None if source is None else ipaddress.ip_address(source)


def local_addresses() -> dict[str, set[IPAddress]]:
    """Return the addresses of each interface that has any, in this network namespace."""
    found: dict[str, set[IPAddress]] = {}
    # A sandbox may forbid netlink.
    with suppress(OSError):
        names = dict(socket.if_nameindex())
        for family in socket.AF_INET, socket.AF_INET6:
            for index, packed, _ in netlink.addresses(family):
                if index in names:
                    found.setdefault(names[index], set()).add(ipaddress.ip_address(packed))
    return found


def sources_for(host: str) -> list[IPAddress]:
    """Return this numeric address, which may be local, and the source address towards it."""
    address, family, _ = _parse(host)
    try:
        source = netlink.route(family, address.packed).source
    except OSError:
        source = None
    return [address] if source is None else [address, ipaddress.ip_address(source)]


def _parse(host: str) -> tuple[IPAddress, int, str]:
    host, _, scope = host.partition("%")
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return address, socket.AF_INET if address.version == 4 else socket.AF_INET6, scope


def _owner(family: int, packed: bytes, scope: int = 0) -> int | None:
    owners = (each.interface for each in netlink.addresses(family) if each.packed == packed)
    return next((owner for owner in owners if scope in (0, owner)), None)
