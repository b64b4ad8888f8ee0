"""Links that are made out of band.

An endpoint's GID is an IP address, its LID a TCP port, and its queue pair number and PSN a nonce.
Both ends listen. The one with the lesser address connects, and proves that it knows both nonces.
"""

import errno
import hmac
import ipaddress
import secrets
import socket
import struct
from functools import partial
from select import EPOLLIN
from typing import Final

from .._model.addresses import Address
from .._model.endpoint import MTUS, Endpoint
from . import handshake
from .device import SoftDevice
from .handshake import FrameReader
from .link import SoftLink
from .sockets import address_of, socket_address, system_error

_PROOF: Final = struct.Struct(">4I")
#: Connections that have yet to prove themselves. One more pushes the oldest out.
_MAX_CANDIDATES: Final = 16


def _proof(caller: Endpoint, callee: Endpoint) -> bytes:
    return _PROOF.pack(caller.qp_number, caller.psn, callee.qp_number, callee.psn)


def _listen_towards(host: str) -> socket.socket:
    """Listen on ``host`` if it is local, and otherwise on the address that is routed to it."""
    address = Address(host, 0)
    try:
        return socket.create_server(socket_address(address), family=address.family)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
    # Connecting a datagram socket looks up the route, and sends nothing.
    with socket.socket(address.family, socket.SOCK_DGRAM) as probe:
        probe.connect(socket_address(Address(host, 9)))
        source = Address(address_of(probe.getsockname()).host, 0)
    return socket.create_server(socket_address(source), family=source.family)


class SoftDirectLink(SoftLink):
    def __init__(self, device: SoftDevice, host: str, psn: int) -> None:
        super().__init__(device, Address("::", 0))
        try:
            self._door = _listen_towards(host)
        except OSError as error:
            raise system_error(f"listen for a peer on {host}", error) from None
        self._door.setblocking(False)
        self._candidates: dict[socket.socket, FrameReader] = {}
        self._expected = b""
        self.local_address = address_of(self._door.getsockname())
        ip = ipaddress.ip_address(self.local_address.host)
        self.endpoint = Endpoint(
            qp_number=secrets.randbits(24),
            psn=psn,
            lid=self.local_address.port,
            gid=ip.packed if ip.version == 6 else bytes(10) + b"\xff\xff" + ip.packed,
            mtu=MTUS[-1],
        )

    @property
    def awaits_peer(self) -> bool:
        return not self._prepared("join").started

    def join(self, peer: Endpoint) -> None:
        own = self.endpoint
        ip = ipaddress.IPv6Address(peer.gid)
        if not peer.lid or ip.is_unspecified:
            raise ValueError(
                "the peer's endpoint has no lid or no gid, which on soft hold a TCP port and an IP "
                "address; soft can be joined out of band only to soft"
            )
        if (own.gid, own.lid) == (peer.gid, peer.lid):
            raise ValueError("that is this connection's own endpoint; pass the peer's")
        _, percent, zone = self.local_address.host.partition("%")
        host = f"{ip}{percent}{zone}" if ip.is_link_local else str(ip.ipv4_mapped or ip)
        self.remote_address = Address(host, peer.lid)
        self._prepared("join").hold_until_started()
        if (own.gid, own.lid) < (peer.gid, peer.lid):
            self._shut_door()
            self.connect(_proof(own, peer))
        else:
            self._expected = _proof(peer, own)
            self._channel.watch(self._door, EPOLLIN, self._on_knock)

    def _on_knock(self, mask: int) -> None:
        try:
            sock, _ = self._door.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            self._shut_door()
            self._fail(system_error("accept", error))
            return
        if len(self._candidates) == _MAX_CANDIDATES:
            self._dismiss(next(iter(self._candidates)))
        sock.setblocking(False)
        self._candidates[sock] = FrameReader(handshake.REQUEST_KEY)
        self._channel.watch(sock, EPOLLIN, partial(self._on_candidate, sock))

    def _on_candidate(self, sock: socket.socket, mask: int) -> None:
        reader = self._candidates[sock]
        try:
            data = sock.recv(reader.wanted)
            frame = reader.feed(data) if data else None
        except BlockingIOError:
            return
        except OSError:
            data, frame = b"", None
        if frame is not None and hmac.compare_digest(frame.private_data, self._expected):
            del self._candidates[sock]
            self._shut_door()
            self._adopt(sock)
            self._peer_request = frame
            self.accept(b"")
        elif frame is not None or not data:
            self._dismiss(sock)

    def _dismiss(self, sock: socket.socket) -> None:
        del self._candidates[sock]
        self._channel.close_socket(sock)

    def _shut_door(self) -> None:
        for sock in list(self._candidates):
            self._dismiss(sock)
        self._channel.close_socket(self._door)

    def close(self) -> None:
        self._shut_door()
        super().close()
