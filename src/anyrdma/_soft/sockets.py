"""The socket module's addresses, options and errors, in our terms."""

import errno
import fcntl
import math
import socket
import struct
import sys
import termios
from contextlib import suppress
from typing import Any, Final

from .._model.addresses import Address
from .._model.errors import RdmaError, shortage_remedy

#: The socket module names this only from Python 3.12 on.
_IP_BIND_ADDRESS_NO_PORT: Final = 24
_SIOCOUTQNSD: Final = 0x894B
_PROBES: Final = 3
_LONGEST_KEEPALIVE: Final = 32767
#: Of struct tcp_info: tcpi_retransmits, tcpi_probes, and tcpi_last_ack_recv in milliseconds.
_TCP_INFO: Final = struct.Struct("=2xBB52xI")


def socket_address(address: Address) -> Any:
    """Return what ``bind`` and ``connect`` take, which includes the scope of an IPv6 host."""
    flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
    found = socket.getaddrinfo(address.host.encode(), address.port, address.family, flags=flags)
    *_, name = found[0]
    return name


def address_of(name: Any) -> Address:
    """Convert what ``accept`` and ``getsockname`` return."""
    host, port, *ipv6_fields = name
    _, scope_id = ipv6_fields or (0, 0)
    if scope_id and "%" not in host:
        host = f"{host}%{socket.if_indextoname(scope_id)}"
    return Address(host, port)


def bind_source(sock: socket.socket, host: str) -> None:
    """Choose the address to connect from, and leave the port to ``connect``, which can share it."""
    sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
    try:
        sock.bind(socket_address(Address(host, 0)))
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        raise RdmaError(error.errno, f"bind: {host} is not an address of this host") from None


def set_traffic_class(sock: socket.socket, traffic_class: int | None) -> None:
    """Mark the socket's packets. TCP keeps the two ECN bits for itself."""
    if traffic_class is None:
        return
    if sock.family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, traffic_class)
    else:
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, traffic_class)


def use_reno(sock: socket.socket) -> None:
    """Use Reno, which every kernel has, in place of the system's congestion control.

    BBR holds a sender to its estimate of the path's rate. Within one host that only costs time.
    """
    # An administrator or a sandbox can forbid the choice, and only speed depends on it.
    with suppress(OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def enable_keepalive(sock: socket.socket, interval: float) -> None:
    """Notice a peer whose host or cable has gone, within about two and a half intervals."""
    seconds = min(interval, _LONGEST_KEEPALIVE)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, math.ceil(seconds))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, math.ceil(seconds / 2))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)


def is_unanswered(sock: socket.socket, interval: float) -> bool:
    """Say whether several retransmissions or probes in a row have had no acknowledgement.

    TCP's keepalive covers only a socket with nothing to send; one with unacknowledged bytes would
    try for a quarter of an hour. TCP_USER_TIMEOUT is no cure, as it also drops a live peer that is
    too busy to read.
    """
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmissions, probes, silent_ms = _TCP_INFO.unpack(info)
    return bool(max(retransmissions, probes) >= _PROBES and silent_ms / 1000 >= 1.5 * interval)


def unread_bytes(sock: socket.socket) -> int:
    return _count(sock, termios.FIONREAD)


def unsent_bytes(sock: socket.socket) -> int:
    return _count(sock, _SIOCOUTQNSD)


def unacknowledged_bytes(sock: socket.socket) -> int:
    """Count what the peer's kernel has not confirmed, sent or not."""
    return _count(sock, termios.TIOCOUTQ)


def _count(sock: socket.socket, query: int) -> int:
    return int.from_bytes(fcntl.ioctl(sock, query, bytes(4)), sys.byteorder)


def system_error(call: str, error: OSError) -> RdmaError:
    message = f"{call}: {error.strerror or error}"
    remedy = shortage_remedy(error.errno)
    return RdmaError(error.errno, f"{message}; {remedy}" if remedy else message)
