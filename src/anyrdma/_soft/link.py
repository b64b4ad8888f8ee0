"""One TCP connection, from the first SYN through MPA negotiation to its end."""

import errno
import os
import socket
from select import EPOLLIN, EPOLLOUT
from typing import Any, Final, Self

from .._model.addresses import Address
from .._model.errors import RdmaError, unexpected
from .._model.options import check_for_tcp
from .._model.provider import LinkChange, LinkEvent, Listener, ProtectionDomain, QueueShape
from .._util.peer_log import logger
from . import mpa
from .device import LIMITS, SoftDevice
from .memory import SoftDomain
from .mpa import Frame, FrameReader, Terms
from .queue_pair import SoftQueuePair
from .sockets import (
    address_of,
    bind_source,
    enable_keepalive,
    is_unanswered,
    set_traffic_class,
    socket_address,
    system_error,
    unacknowledged_bytes,
    use_reno,
)

#: How often to connect again to a listener that hangs up without hearing our request.
_REDIALS: Final = 4
_RESET: Final = (errno.ECONNRESET, errno.EPIPE)


class SoftLink:
    """Owns the socket, which it lends to its queue pair once MPA negotiation is done."""

    connect_blocks: Final = False

    def __init__(
        self, device: SoftDevice, remote_address: Address, source: str | None = None
    ) -> None:
        self.device = device
        self.remote_address = remote_address
        wildcard = "::" if ":" in remote_address.host else "0.0.0.0"
        self.local_address = Address(source or wildcard, 0)
        self._source = source
        self._traffic_class: int | None = None
        self._channel = device.channel
        self._socket: socket.socket | None = None
        self._queue_pair: SoftQueuePair | None = None
        #: Where the link arrived, if this is the passive end.
        self._listener: Listener | None = None
        self._reader = FrameReader(mpa.REPLY_KEY)
        #: The active end's request, to send once TCP has connected.
        self._own_request = b""
        #: The peer's request, until it is accepted or rejected.
        self._peer_request: Frame | None = None
        self._ended = False
        self._kept_alive = False
        self._redials_left = 0

    @classmethod
    def adopt(cls, device: SoftDevice, sock: socket.socket, peer: Any, listener: Listener) -> Self:
        """Adopt a socket that a listener has accepted."""
        link = cls(device, address_of(peer))
        link.local_address = address_of(sock.getsockname())
        link._listener = listener
        link._reader = FrameReader(mpa.REQUEST_KEY)
        link._set_socket(sock)
        link._channel.watch(sock, EPOLLIN, link._on_mpa_frame)
        return link

    @property
    def _is_within_host(self) -> bool:
        return self.local_address.host == self.remote_address.host

    def _set_socket(self, sock: socket.socket) -> None:
        self._socket = sock
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        set_traffic_class(sock, self._traffic_class)

    def create_queue_pair(self, domain: ProtectionDomain, shape: QueueShape) -> SoftQueuePair:
        if not isinstance(domain, SoftDomain) or self._queue_pair is not None:
            raise RdmaError(
                errno.EINVAL, "create_queue_pair: a link has one, in a domain of its own device"
            )
        if (
            max(shape.send_depth, shape.receive_depth) > LIMITS.queue_depth
            or shape.elements > LIMITS.elements
            or shape.reads > LIMITS.reads
        ):
            raise RdmaError(errno.EINVAL, f"create_queue_pair: {shape} exceeds {LIMITS}")
        check_for_tcp(shape.traffic, self.device.name)
        self._traffic_class = shape.traffic.traffic_class
        if self._socket:
            set_traffic_class(self._socket, self._traffic_class)
        self._queue_pair = SoftQueuePair(domain, shape, self, self.device.scratch)
        if self._ended:
            self._queue_pair.end(None)
        return self._queue_pair

    def _prepared(self, call: str) -> SoftQueuePair:
        if self._queue_pair is None:
            raise RdmaError(errno.EINVAL, f"{call}: the link has no queue pair; create it first")
        return self._queue_pair

    def connect(self, private_data: bytes) -> None:
        _check_private_data("connect", private_data, LIMITS.connect_private_data)
        reads = self._prepared("connect").shape.reads
        if self._socket or self._ended:
            raise RdmaError(errno.EINVAL, "connect: the link has been used; resolve a new one")
        self._own_request = mpa.request(reads, self.device.crc, private_data)
        self._redials_left = _REDIALS
        self._dial()

    def _dial(self) -> None:
        try:
            sock = socket.socket(self.remote_address.family, socket.SOCK_STREAM)
            self._set_socket(sock)
            if self._source:
                bind_source(sock, self._source)
            code = sock.connect_ex(socket_address(self.remote_address))
            if code not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
            self.local_address = address_of(sock.getsockname())
            try:
                # Within one host TCP has connected by now, and our loop may be about to stall.
                self._send_request(sock)
            except BlockingIOError:
                self._channel.watch(sock, EPOLLOUT, self._on_connected)
        except OSError as error:
            self._redial_or_fail(error)

    def _redial_or_fail(self, error: OSError) -> None:
        """Dial again if the peer reset us, or hung up before our request had reached it.

        A listener drops silent peers. We seem silent if our loop stalls before we ask, or if its
        kernel's backlog overflows and loses the request, which TCP repeats ever more slowly.
        Closing a socket with the request unread resets it.
        """
        if error.errno in _RESET and self._redials_left:
            assert self._socket
            self._redials_left -= 1
            self._channel.close_socket(self._socket)
            self._socket = None
            self._dial()
        else:
            self._fail(self._explain(error))

    def _send_request(self, sock: socket.socket) -> None:
        # An MPA request always fits in the empty buffer of a new socket.
        sock.sendall(self._own_request, socket.MSG_NOSIGNAL)
        self._channel.watch(sock, EPOLLIN, self._on_mpa_frame)

    def _explain(self, error: OSError) -> OSError:
        if isinstance(error, RdmaError):
            return error
        if self._listener:
            return system_error("accept", error)
        if error.errno == errno.ECONNREFUSED:
            return ConnectionRefusedError(error.errno, "nothing listens there with soft or iWARP")
        if error.errno in _RESET:
            return ConnectionRefusedError(
                errno.ECONNREFUSED,
                "the peer hung up without answering; it is closing, overloaded or no RDMA listener",
            )
        if error.errno == errno.ETIMEDOUT:
            return TimeoutError(error.errno, "the peer did not answer")
        return system_error("connect", error)

    def _on_connected(self, mask: int) -> None:
        assert self._socket
        try:
            if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            self._send_request(self._socket)
        except OSError as error:
            self._redial_or_fail(error)

    def _on_mpa_frame(self, mask: int) -> None:
        assert self._socket
        try:
            frame = None
            while frame is None:
                data = self._socket.recv(self._reader.wanted or 1)
                if data or not unacknowledged_bytes(self._socket):
                    # The peer has read our request, so asking again would change nothing.
                    self._redials_left = 0
                if not data:
                    raise OSError(errno.ECONNRESET, "the peer hung up during the handshake")
                if self._peer_request:
                    raise OSError(errno.EPROTO, "the peer sent data before it was accepted")
                frame = self._reader.feed(data)
            if self._listener:
                self._on_request(frame)
            else:
                reads = self._prepared("connect").shape.reads
                terms = mpa.conclude(frame, reads, self.device.crc)
                self._establish(terms, frame.private_data)
        except BlockingIOError:
            return
        except OSError as error:
            self._redial_or_fail(error)

    def _on_request(self, frame: Frame) -> None:
        try:
            mpa.check_supported(frame)
        except RdmaError as error:
            self.on_end(error, mpa.reject(frame, b""))
            return
        self._peer_request = frame
        event = LinkEvent(LinkChange.REQUESTED, self, self._listener, frame.private_data)
        self._channel.report(event)

    def _take_request(self, call: str) -> Frame:
        request, self._peer_request = self._peer_request, None
        if request is None:
            raise RdmaError(errno.EINVAL, f"{call}: the link has no request to answer")
        return request

    def accept(self, private_data: bytes) -> None:
        _check_private_data("accept", private_data, LIMITS.accept_private_data)
        reads = self._prepared("accept").shape.reads
        request = self._take_request("accept")
        if self._socket is None:
            raise RdmaError(errno.ECONNRESET, "accept: the peer has gone")
        reply, terms = mpa.accept(request, reads, self.device.crc, private_data)
        try:
            self._socket.sendall(reply, socket.MSG_NOSIGNAL)
            self._establish(terms, b"")
        except OSError as error:
            self._fail(self._explain(error))

    def reject(self, private_data: bytes) -> None:
        _check_private_data("reject", private_data, LIMITS.reject_private_data)
        self._release(mpa.reject(self._take_request("reject"), private_data))

    def _establish(self, terms: Terms, private_data: bytes) -> None:
        assert self._socket
        queue_pair = self._prepared("connect")
        if self._is_within_host:
            use_reno(self._socket)
        queue_pair.start(self._socket, terms)
        self._channel.watch(self._socket, EPOLLIN, self._on_traffic)
        self._channel.report(LinkEvent(LinkChange.ESTABLISHED, self, None, private_data))
        queue_pair.transmit()

    def _on_traffic(self, mask: int) -> None:
        queue_pair = self._queue_pair
        assert queue_pair
        try:
            if mask != EPOLLOUT:
                queue_pair.receive()
            if mask & EPOLLOUT:
                queue_pair.transmit()
        except Exception as error:
            # The channel is in the midst of serving other links too.
            logger.exception("serving the link with %s failed unexpectedly", self.remote_address)
            self._fail(unexpected(error))
        if queue_pair.has_completions:
            self._channel.report_completions(queue_pair)

    def keep_alive(self, interval: float) -> bool:
        if self._socket is None:
            return True
        if not self._kept_alive:
            self._kept_alive = True
            enable_keepalive(self._socket, interval)
        elif is_unanswered(self._socket, interval):
            self._fail(RdmaError(errno.ETIMEDOUT, "the peer's host has stopped answering"))
        return True

    def on_completion(self) -> None:
        assert self._queue_pair
        self._channel.report_completions(self._queue_pair)

    def want_writable(self, wanted: bool) -> None:
        assert self._socket
        mask = EPOLLIN | EPOLLOUT if wanted else EPOLLIN
        self._channel.watch(self._socket, mask, self._on_traffic)

    def _fail(self, error: OSError) -> None:
        if self._queue_pair:
            self._queue_pair.end(error)
        else:
            self.on_end(error, b"")

    def on_end(self, error: OSError | None, unsent: bytes) -> None:
        if not self._ended:
            if self._queue_pair and self._queue_pair.has_completions:
                self.on_completion()
            self._channel.report(LinkEvent(LinkChange.ENDED, self, error=error))
        self._release(unsent)

    def _release(self, unsent: bytes) -> None:
        self._ended = True
        sock, self._socket = self._socket, None
        if sock:
            self.device.lingerer.close_socket(sock, unsent, self._is_within_host)

    def close(self) -> None:
        if self._peer_request:
            self.reject(b"")
        self._ended = True
        if self._queue_pair:
            self._queue_pair.disconnect()
        self._release(b"")
        self._channel.discard_news(self, self._queue_pair)


def _check_private_data(call: str, private_data: bytes, limit: int) -> None:
    if len(private_data) > limit:
        raise RdmaError(errno.EINVAL, f"{call}: private data is limited to {limit} bytes")
