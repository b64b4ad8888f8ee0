"""The IP addresses of this host, or of this container."""

import fcntl
import os
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import TypeAlias

Host: TypeAlias = str | IPv4Address | IPv6Address

_SIOCGIFADDR = 0x8915
_IFREQ_SIZE = 40
_IFA_F_TENTATIVE = 0x40


def is_loopback(host: str) -> bool:
    """Say so from the text alone, without resolving a name."""
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def local_addresses(*labels: str) -> list[tuple[str, IPv4Address | IPv6Address]]:
    """Return interfaces with their addresses: each one's first of IPv4, and then all of IPv6.

    :param labels: more names to try, such as ``eth0:1``, which the list of interfaces leaves out
    """
    found: list[tuple[str, IPv4Address | IPv6Address]] = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for name in [*(name for _, name in socket.if_nameindex()), *labels]:
            # This fails for an interface that has no address.
            with suppress(OSError):
                reply = fcntl.ioctl(sock, _SIOCGIFADDR, os.fsencode(name).ljust(_IFREQ_SIZE, b"\0"))
                found.append((name, IPv4Address(reply[20:24])))
    with suppress(FileNotFoundError):
        for line in os.fsdecode(Path("/proc/net/if_inet6").read_bytes()).splitlines():
            digits, _, _, _, flags, name = line.split()
            if not int(flags, 16) & _IFA_F_TENTATIVE:
                found.append((name, IPv6Address(bytes.fromhex(digits))))
    return found
