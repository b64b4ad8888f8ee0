"""Addresses as ``struct sockaddr_in`` and ``struct sockaddr_in6``."""

import socket
from contextlib import suppress
from struct import Struct

from ..._model.addresses import Address

#: family, port, address.
SOCKADDR_IN = Struct("HH4s8x")
#: family, port, address, scope.
SOCKADDR_IN6 = Struct("HH4x16sI")


def pack(address: Address) -> bytes:
    host, _, scope = address.host.partition("%")
    family, port = address.family, socket.htons(address.port)
    try:
        packed = socket.inet_pton(family, host)
    except OSError:
        raise ValueError(f"{host!r} is not a numeric IP address; resolve it first") from None
    if family == socket.AF_INET:
        return SOCKADDR_IN.pack(family, port, packed)
    index = int(scope or 0) if not scope or scope.isdigit() else socket.if_nametoindex(scope)
    return SOCKADDR_IN6.pack(family, port, packed, index)


def unpack(data: bytes) -> Address:
    family, port, packed = SOCKADDR_IN.unpack_from(data)
    if family != socket.AF_INET6:
        return Address(socket.inet_ntoa(packed), socket.ntohs(port))
    _, _, packed, index = SOCKADDR_IN6.unpack_from(data)
    host = socket.inet_ntop(family, packed)
    if index and host.startswith("fe80:"):
        scope = str(index)
        with suppress(OSError):
            scope = socket.if_indextoname(index)
        host += f"%{scope}"
    return Address(host, socket.ntohs(port))
