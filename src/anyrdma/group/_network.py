"""Choosing the one address on which a rank listens. Nothing is sent to find it."""

from __future__ import annotations

import errno
import logging
import socket
from contextlib import suppress
from ipaddress import ip_address

import anyio

from .._util.interfaces import is_loopback, local_addresses
from .._util.typed import variable
from . import _launcher as launcher

logger = logging.getLogger("anyrdma.group")

_LOOPBACK = "127.0.0.1"


async def address_towards(host: str) -> str:
    """Return ``host``'s address if it is local, or else the source of the route to it."""
    addresses = await _resolve(host)
    if (found := _first_local(addresses)) is not None:
        return found
    for family, address in addresses:
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    raise OSError(errno.ENETUNREACH, f"there is no route to {host}, which is rank 0's host")


async def published_address(host: str | None, *, is_given: bool) -> str:
    """Return the address of a rank that has a store, and so can tell the others any.

    ``host`` only chooses the network. Where it cannot, the address is the one that Gloo takes.

    :param is_given: whether ``host`` is the program's choice, and not the launcher's
    """
    if not is_given and (interfaces := variable("GLOO_SOCKET_IFNAME")):
        return _address_of(interfaces.partition(",")[0].strip())
    if host is not None:
        try:
            address = await address_towards(host)
        except OSError:
            if is_given:
                raise
        else:
            # The first host of several often calls itself localhost, or 0.0.0.0.
            is_too_narrow = is_loopback(address) and not is_given and launcher.spans_hosts()
            if not is_too_narrow and not ip_address(address).is_unspecified:
                return address
    name = socket.gethostname()
    with suppress(socket.gaierror):
        if (found := _first_local(await _resolve(name))) is not None:
            return found
    logger.warning(
        "this host's name, %s, resolves to none of its addresses, so the rank listens on loopback. "
        "For a group of several hosts, set MASTER_ADDR or GLOO_SOCKET_IFNAME.",
        name,
    )
    return _LOOPBACK


async def dialing_address(host: str) -> str:
    """Return the address of a rank that has no store, and connects to ``host``."""
    address = ip_address(found := await address_towards(host))
    if address.is_unspecified:
        # Connecting to a wildcard reaches this host.
        return _LOOPBACK if address.version == 4 else "::1"
    return found


def _address_of(interface: str) -> str:
    addresses = local_addresses(interface)
    own = [address for name, address in addresses if name == interface]
    if not own:
        names = ", ".join(dict.fromkeys(name for name, _ in addresses))
        raise ValueError(
            f"GLOO_SOCKET_IFNAME names {interface!r}, but only these have an address: {names}"
        )
    address = min(own, key=lambda each: (each.version, each.is_link_local))
    needs_scope = address.version == 6 and address.is_link_local
    return f"{address}%{interface}" if needs_scope else str(address)


async def _resolve(host: str) -> list[tuple[socket.AddressFamily, tuple[str, int]]]:
    """Return ``host``'s socket addresses, with those of IPv4 first."""
    try:
        found = await anyio.getaddrinfo(host.strip("[]"), 9, type=socket.SOCK_DGRAM)
    except socket.gaierror as error:
        raise socket.gaierror(error.errno, f"cannot resolve {host!r}: {error.strerror}") from None
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, f"cannot resolve {host!r}: {error}") from None
    addresses = [(family, address) for family, _, _, _, address in found]
    return sorted(addresses, key=lambda entry: entry[0] != socket.AF_INET)


def _first_local(addresses: list[tuple[socket.AddressFamily, tuple[str, int]]]) -> str | None:
    for family, address in addresses:
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((address[0], 0))
            return str(probe.getsockname()[0])
    return None
