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

from .._model.addresses import MTUS, Address, Endpoint
from . import mpa
from .device import SoftDevice
from .link import SoftLink
from .mpa import FrameReader
from .sockets import address_of, socket_address, system_error

_PROOF: Final = struct.Struct(">4I")
#: The most connections that may be waiting to send their proof. Another one closes the oldest.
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


def _can_reach(source: Address, peer: Address) -> bool:
    """Say whether the two are of a kind. If not, routing has to choose another source."""
    ours, theirs = (ipaddress.ip_address(each.host) for each in (source, peer))
    return all(
        getattr(ours, name) == getattr(theirs, name)
        for name in ("version", "is_loopback", "is_link_local")
    )


class SoftDirectLink(SoftLink):
    def __init__(self, device: SoftDevice, host: str, psn: int) -> None:
        super().__init__(device, Address("::", 0))
        try:
            self._listening_socket = _listen_towards(host)
        except OSError as error:
            raise system_error(f"listen for a peer on {host}", error) from None
        self._listening_socket.setblocking(False)
        self._candidates: dict[socket.socket, FrameReader] = {}
        self._expected = b""
        self.local_address = address_of(self._listening_socket.getsockname())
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
            self._stop_listening()
            if _can_reach(self.local_address, self.remote_address):
                self._source = self.local_address.host
            self.connect(_proof(own, peer))
        else:
            self._expected = _proof(peer, own)
            self._channel.watch(self._listening_socket, EPOLLIN, self._on_incoming)

    def _on_incoming(self, mask: int) -> None:
        try:
            sock, _ = self._listening_socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            self._stop_listening()
            self._fail(system_error("accept", error))
            return
        if len(self._candidates) == _MAX_CANDIDATES:
            self._drop_candidate(next(iter(self._candidates)))
        sock.setblocking(False)
        self._candidates[sock] = FrameReader(mpa.REQUEST_KEY)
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
            self._stop_listening()
            self._set_socket(sock)
            self._peer_request = frame
            self.accept(b"")
        elif frame is not None or not data:
            self._drop_candidate(sock)

    def _drop_candidate(self, sock: socket.socket) -> None:
        del self._candidates[sock]
        self._channel.close_socket(sock)

    def _stop_listening(self) -> None:
        for sock in list(self._candidates):
            self._drop_candidate(sock)
        self._channel.close_socket(self._listening_socket)

    def close(self) -> None:
        self._stop_listening()
        super().close()
