"""Asking the kernel for its addresses and routes. No packet is sent."""

import socket
from collections.abc import Iterator
from struct import Struct
from typing import NamedTuple

_HEADER = Struct("IHHII")  # nlmsghdr: length, type, flags, sequence, port
_ATTRIBUTE = Struct("HH")  # rtattr: length, type
_ADDRESS = Struct("BB2xI")  # ifaddrmsg: family, length of the prefix, interface
_ROUTE = Struct("BBB9x")  # rtmsg: family, lengths of the destination's prefix and the source's
_INDEX = Struct("I")

_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_RTM_GETADDR, _RTM_GETROUTE = 22, 26
_NLM_F_REQUEST, _NLM_F_MULTI, _NLM_F_DUMP = 1, 2, 0x300
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_GATEWAY, _RTA_PREFSRC, _RTA_VIA = 1, 2, 4, 5, 7, 18


class LocalAddress(NamedTuple):
    interface: int
    packed: bytes
    prefix: int


class Route(NamedTuple):
    """Where there is no route, all its fields are empty."""

    interface: int = 0
    source: bytes | None = None
    has_gateway: bool = False


def addresses(family: int) -> Iterator[LocalAddress]:
    for message in _ask(_RTM_GETADDR, _NLM_F_DUMP, _ADDRESS.pack(family, 0, 0)):
        own_family, prefix, index = _ADDRESS.unpack_from(message)
        attributes = _attributes(message[_ADDRESS.size :])
        # On a point-to-point interface IFA_ADDRESS is the far end.
        packed = attributes.get(_IFA_LOCAL, attributes.get(_IFA_ADDRESS))
        # A kernel that lacks the family answers with all the others.
        if packed and own_family == family:
            yield LocalAddress(index, packed, prefix)


def route(family: int, destination: bytes, interface: int = 0, source: bytes = b"") -> Route:
    request = _ROUTE.pack(family, 8 * len(destination), 8 * len(source))
    index = _INDEX.pack(interface) if interface else b""
    for kind, value in (_RTA_DST, destination), (_RTA_SRC, source), (_RTA_OIF, index):
        if value:
            request += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value
    for message in _ask(_RTM_GETROUTE, 0, request):
        found = _attributes(message[_ROUTE.size :])
        (interface,) = _INDEX.unpack(found.get(_RTA_OIF, bytes(_INDEX.size)))
        return Route(interface, found.get(_RTA_PREFSRC), _RTA_GATEWAY in found or _RTA_VIA in found)
    return Route()


def _ask(kind: int, flags: int, body: bytes) -> Iterator[bytes]:
    """Yield the kernel's replies. An error, such as that there is no route, yields none."""
    # The kernel answers within the calls themselves, so there is never a reply to wait for.
    raw = socket.SOCK_RAW | socket.SOCK_NONBLOCK
    with socket.socket(socket.AF_NETLINK, raw, socket.NETLINK_ROUTE) as kernel:
        header = _HEADER.pack(_HEADER.size + len(body), kind, flags | _NLM_F_REQUEST, 1, 0)
        kernel.send(header + body)
        while True:
            data, offset = kernel.recv(65536), 0
            while offset < len(data):
                length, reply, reply_flags, _, _ = _HEADER.unpack_from(data, offset)
                if reply in (_NLMSG_ERROR, _NLMSG_DONE):
                    return
                yield data[offset + _HEADER.size : offset + length]
                if not reply_flags & _NLM_F_MULTI:
                    return
                offset += _aligned(length)


def _attributes(data: bytes) -> dict[int, bytes]:
    found, offset = {}, 0
    while offset < len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        found[kind] = data[offset + _ATTRIBUTE.size : offset + length]
        offset += _aligned(max(length, _ATTRIBUTE.size))
    return found


def _aligned(length: int) -> int:
    return (length + 3) & ~3
