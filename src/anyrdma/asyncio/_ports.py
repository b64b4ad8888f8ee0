"""Which ports go over RDMA, and whether an address or a socket is on one."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterable
from operator import index
from typing import Any, SupportsIndex

from .._util.typed import check_unambiguous, unquoted

_VARIABLE = "ANYRDMA_PORTS"
_EXAMPLE = "8000,6379 or 8000-8009"
_ITEM = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
INTERNET = (socket.AF_INET, socket.AF_INET6)


def listed_ports(ports: int | str | Iterable[int] | None) -> frozenset[int]:
    """Return the ports that the argument, or else the environment, lists."""
    source = "ports"
    if ports is None:
        source, ports = _VARIABLE, os.environ.get(_VARIABLE, "")
    try:
        found = frozenset(_parse(ports) if isinstance(ports, str) else _numbers(ports))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source} is {ports!r}, but {error}") from None
    if not found:
        raise ValueError(
            f"no ports are listed to go over RDMA; set {_VARIABLE} to a list such as {_EXAMPLE}, "
            "or pass them as new_event_loop(ports=...)"
        )
    return found


def _parse(text: str) -> Iterable[int]:
    # Quotes and brackets come along from YAML, and from files of variables that no shell reads.
    text = re.sub(r"\s*[-\u2013]\s*", "-", unquoted(text))
    check_unambiguous(text, 65535)
    for item in re.findall(r"""[^\s,;'"()\[\]]+""", text):
        if not (match := _ITEM.fullmatch(item)):
            raise ValueError(f"{item!r} is no port number; list ports alone, such as {_EXAMPLE}")
        first, last = _port(int(match[1])), _port(int(match[2] or match[1]))
        if first > last:
            raise ValueError(f"the range {item} runs backwards")
        yield from range(first, last + 1)


def _numbers(ports: Any) -> Iterable[int]:
    for each in ports if isinstance(ports, Iterable) and not isinstance(ports, bytes) else [ports]:
        if isinstance(each, str):
            yield from _parse(each)
        elif isinstance(each, SupportsIndex) and not isinstance(each, bool):
            yield _port(index(each))
        else:
            raise TypeError(f"{each!r} is no port number")


def _port(number: int) -> int:
    if not 0 < number < 65536:
        raise ValueError(f"a port must be from 1 to 65535, not {number}")
    return number


def port_if_any(port: Any) -> int | None:
    """Return the number that ``getaddrinfo`` would make of ``port``, if any."""
    if isinstance(port, SupportsIndex):
        return index(port)
    if not isinstance(port, str | bytes):
        return None
    try:
        return int(port)
    except ValueError:
        try:
            return socket.getservbyname(os.fsdecode(port), "tcp")
        except OSError:
            return None


def port_of(address: Any) -> int | None:
    return port_if_any(address[1]) if isinstance(address, tuple) and len(address) > 1 else None


def host_of(address: Any) -> str:
    """Return the host of a socket's address, with the interface of a link-local one."""
    host: str = os.fsdecode(address[0]) or "localhost"
    if len(address) == 4 and address[3] and "%" not in host:
        return f"{host}%{socket.if_indextoname(address[3])}"
    return host


def family_of(sock: socket.socket) -> int:
    """Ask the kernel, since uvicorn calls whatever it gets through ``--fd`` a Unix socket."""
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)


def local_port(sock: socket.socket) -> int | None:
    return port_of(sock.getsockname()) if family_of(sock) in INTERNET else None


def peer_port(sock: socket.socket) -> int | None:
    try:
        return port_of(sock.getpeername()) if family_of(sock) in INTERNET else None
    except OSError:
        return None


def is_listening(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
