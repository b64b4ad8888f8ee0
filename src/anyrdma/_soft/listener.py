"""Listening on TCP.

Kernel siw listens on a wildcard with a TCP socket that is bound to its own interface. That keeps
everybody else from the plain wildcard, but not from the same port on other interfaces. So beside
siw, a wildcard is one socket for each of those.
"""

import errno
import ipaddress
import os
import socket
import struct
from contextlib import suppress
from functools import partial
from select import EPOLLIN
from typing import Final

from .._model.addresses import Address
from .._model.provider import LinkChange, LinkEvent
from .._util.peer_log import logger
from .device import SoftDevice
from .link import SoftLink
from .sockets import address_of, socket_address, system_error

_ACCEPTS_PER_TURN: Final = 16
_EXHAUSTED: Final = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM})
#: ``struct tcp_info``, as far as ``tcpi_last_data_sent``.
_LAST_DATA_SENT: Final = struct.Struct("=44xI")
#: Linux gives ``lo`` this index in every network namespace.
_LOOPBACK: Final = 1
_RTMGRP_LINK: Final = 1
_NOTICES_PER_TURN: Final = 64


class SoftListener:
    def __init__(self, device: SoftDevice, address: Address, backlog: int) -> None:
        self.device = device
        self._backlog = backlog
        self._room = 0
        #: By the index of the interface that each is bound to, or 0.
        self._sockets: dict[int, socket.socket] = {}
        #: Readable when interfaces come and go, if there is a socket for each.
        self._notices: socket.socket | None = None
        try:
            index, sock = _listen(address, backlog)
            self._sockets[index] = sock
            self.local_address = address_of(sock.getsockname())
            if index and address.is_wildcard:
                self._follow_interfaces()
        except OSError as error:
            self.close()
            raise system_error("listen", error) from None
        self.admit(backlog)

    def admit(self, count: int) -> None:
        changed = bool(count) != bool(self._room)
        self._room = count
        if changed:
            for sock in self._sockets.values():
                self._watch(sock)

    def _watch(self, sock: socket.socket) -> None:
        mask = EPOLLIN if self._room else 0
        self.device.channel.watch(sock, mask, partial(self._on_readable, sock))

    def _follow_interfaces(self) -> None:
        kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
        self._notices = notices = socket.socket(socket.AF_NETLINK, kind, socket.NETLINK_ROUTE)
        notices.bind((0, _RTMGRP_LINK))
        self.device.channel.watch(notices, EPOLLIN, partial(self._on_notice, notices))
        self._cover_interfaces()

    def _on_notice(self, notices: socket.socket, mask: int) -> None:
        # The list of interfaces is read afresh, so neither a notice's content nor its loss matters.
        with suppress(OSError):
            for _ in range(_NOTICES_PER_TURN):
                notices.recv(1)
        try:
            self._cover_interfaces()
        except OSError as error:
            logger.warning("%s cannot listen on a new interface: %s", self.local_address, error)

    def _cover_interfaces(self) -> None:
        interfaces = dict(socket.if_nameindex())
        for index in self._sockets.keys() - interfaces.keys():
            self.device.channel.close_socket(self._sockets.pop(index))
        for index in interfaces.keys() - self._sockets.keys():
            try:
                sock = _open(self.local_address, self._backlog, os.fsencode(interfaces[index]))
            except OSError as error:
                # The interface is siw's, or has just gone.
                if error.errno not in (errno.EADDRINUSE, errno.ENODEV):
                    raise
            else:
                self._sockets[index] = sock
                self._watch(sock)

    def _on_readable(self, listening: socket.socket, mask: int) -> None:
        channel = self.device.channel
        for attempt in range(min(self._room, _ACCEPTS_PER_TURN)):
            try:
                sock, peer = listening.accept()
            except BlockingIOError:
                return
            except OSError as error:
                # Any other error belongs to a connection that died in the backlog.
                if error.errno not in _EXHAUSTED:
                    continue
                # A shortage is reported even if nobody waits, which only the first attempt knows.
                if not attempt:
                    self.admit(0)
                    shortage = system_error("accept", error)
                    channel.report(LinkEvent(LinkChange.STARVED, self, error=shortage))
                return
            try:
                waited = _age(sock)
                link = SoftLink.adopt(self.device, sock, peer, self)
            except OSError:
                sock.close()
                continue
            self.admit(self._room - 1)
            channel.report(LinkEvent(LinkChange.ARRIVED, link, self, waited=waited))

    def close(self) -> None:
        for sock in filter(None, [*self._sockets.values(), self._notices]):
            self.device.channel.close_socket(sock)


def _age(sock: socket.socket) -> float:
    """Return the seconds since a socket that has sent nothing was connected."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_SENT.size)
    milliseconds: int = _LAST_DATA_SENT.unpack(info)[0]
    return milliseconds / 1000


def _listen(address: Address, backlog: int) -> tuple[int, socket.socket]:
    """Return a socket, after the index of the interface that it had to be bound to, or 0."""
    try:
        return 0, _open(address, backlog, None)
    except OSError as error:
        covers_loopback = address.is_wildcard or ipaddress.ip_address(address.host).is_loopback
        if error.errno != errno.EADDRINUSE or not covers_loopback:
            raise
        # An ordinary listener, which is bound to no interface, conflicts with this one too.
        try:
            return _LOOPBACK, _open(address, backlog, b"lo")
        except OSError:
            raise error from None


def _open(address: Address, backlog: int, interface: bytes | None) -> socket.socket:
    sock = socket.socket(address.family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if address.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        if interface:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface)
        sock.bind(socket_address(address))
        sock.listen(min(backlog, 65535))
    except BaseException:
        sock.close()
        raise
    return sock
