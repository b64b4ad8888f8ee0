"""Listening, and holding connection requests until somebody takes them."""

from __future__ import annotations

import errno
import resource
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from logging import ERROR, INFO, WARNING
from typing import NamedTuple, cast
from weakref import WeakSet

from anyio import ClosedResourceError
from anyio.lowlevel import checkpoint

from ..._model.addresses import Address
from ..._model.options import Options
from ..._model.provider import Device, Link, LinkChange, LinkEvent, Listener
from ..._util.patience import Countdown
from ..._util.peer_log import logger
from ..connections.connection import Attributes, local_attributes
from ..connections.settings import traffic_of
from ..memory.domain import Domain
from ..running.reactor import Reactor
from ..running.runtime import Runtime, Stage
from .addressing import fallback

#: The most peers that may wait, silent or with a request. They have no queue pair yet.
_CAPACITY = 16384
_LEAST_SHARE = 8
#: The kernel cuts this to the longest backlog that it allows.
_KERNEL_BACKLOG = 65535
#: Nothing tells when a descriptor is freed, so we try again after pauses that double between these.
_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 0.1
#: A peer that has spent its time in the kernel's backlog still gets this part of it.
_LAST_CHANCE = 1 / 64
#: In seconds. However long the timeout, silent peers cannot lock others out for longer.
_PATIENCE_IN_A_CROWD = 10.0
#: How often to draw a new port when another address has taken the one that was drawn.
_PORT_ATTEMPTS = 16
_NO_SUCH_ADDRESS = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


class Request(NamedTuple):
    reactor: Reactor
    link: Link
    private_data: bytes

    def reject(self, private_data: bytes = b"") -> None:
        try:
            self.link.reject(private_data)
        except OSError as error:
            logger.debug("the peer left before it could be rejected: %s", error)
        finally:
            self.reactor.release(self.link)


#: The open ports of the whole process, which has one limit on descriptors.
_open_ports: WeakSet[ListeningPort] = WeakSet()


def descriptor_share(most: int) -> int:
    """Return how many peers one port may hold if each has a descriptor.

    All the ports together leave most descriptors to the program, but each may hold a few peers.
    """
    quarter = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
    share = max(quarter // max(len(_open_ports), 1), min(quarter, _LEAST_SHARE))
    return max(1, min(most, share))


class _Requests:
    """Hosts take turns, so that one host's crowd does not all go ahead of another host's peer."""

    def __init__(self) -> None:
        self._hosts: dict[Link, str] = {}
        self._queues: OrderedDict[str, OrderedDict[Link, Request]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._hosts)

    def add(self, request: Request) -> None:
        host = self._hosts[request.link] = request.link.remote_address.host
        self._queues.setdefault(host, OrderedDict())[request.link] = request

    def discard(self, link: Link) -> None:
        if (host := self._hosts.pop(link, None)) is not None:
            del self._queues[host][link]
            if not self._queues[host]:
                del self._queues[host]

    def take(self) -> Request:
        host, queue = next(iter(self._queues.items()))
        request = next(iter(queue.values()))
        self._queues.move_to_end(host)
        self.discard(request.link)
        return request


class ListeningPort:
    """The listeners of one port, and the peers that wait at them. It closes with its domain."""

    def __init__(
        self,
        runtime: Runtime,
        places: list[tuple[Reactor, Address]],
        options: Options,
        domain: Domain | None,
        on_change: Callable[[], None],
    ) -> None:
        if domain is not None:
            domain._check_open()
        self.closed = False
        #: Why it closed by itself.
        self.error: OSError | None = None
        self._runtime = runtime
        self._options = options
        self._domain = domain
        self._on_change = on_change
        self._why_closed = "the listener is closed"
        #: The latest pause for want of descriptors, or 0 if a peer has been let in since.
        self._pause = 0.0
        self._listeners: dict[Listener, Reactor] = {}
        self._silent: dict[Link, tuple[Reactor, Countdown]] = {}
        self._requests = _Requests()
        for attempts_left in reversed(range(_PORT_ATTEMPTS)):
            try:
                self._listen(places)
                break
            except BaseException as error:
                self._stop_listening()
                taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
                if not (taken and attempts_left and places[0][1].port == 0):
                    raise
        listener, reactor = next(iter(self._listeners.items()))
        self.address = listener.local_address
        self.provider = reactor.provider.name
        runtime.own(self, Stage.LISTENERS, self.abort)
        _open_ports.add(self)
        if domain is not None:
            domain._users.add(self)
        self._regulate()

    def _listen(self, places: list[tuple[Reactor, Address]]) -> None:
        port, traffic = places[0][1].port, traffic_of(self._options)
        for reactor, (host, _) in places:
            address = Address(host, port)
            try:
                with reactor.naming_errors(f"listen on {address}"):
                    listener = reactor.provider.listen(address, _KERNEL_BACKLOG, traffic)
            except OSError as error:
                # A name may have an IPv6 address on a host that has no IPv6.
                if self._listeners and error.errno in _NO_SUCH_ADDRESS:
                    continue
                # A wildcard also listens with a provider that serves no address yet, if it can.
                spare = self._listeners and reactor is not places[0][0] and address.is_wildcard
                if spare and reactor.kind is not fallback():
                    logger.debug("a wildcard listener goes without the devices: %s", error)
                    continue
                raise
            self._listeners[listener] = reactor
            reactor.routes[listener] = partial(self._on_event, reactor)
            port = listener.local_address.port

    @property
    def attributes(self) -> Attributes:
        return local_attributes(self.provider, self.address)

    @property
    def sole_device(self) -> Device | None:
        """The device that all who connect must use, if that is known already."""
        if self._domain is not None:
            return self._domain._device
        devices = {listener.device for listener in self._listeners}
        return devices.pop() if len(devices) == 1 else None

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def check_open(self) -> None:
        self._runtime.check_caller()
        if self.error is not None:
            raise self.error
        if self.closed:
            raise ClosedResourceError(self._why_closed)

    def take(self) -> Request:
        """Hand over the next request, which the caller must accept, reject or release."""
        request = self._requests.take()
        self._regulate()
        return request

    def _regulate(self) -> None:
        """Leave the peers that there is no room for in the kernel's backlog."""
        room = descriptor_share(_CAPACITY) - len(self._silent) - len(self._requests)
        for listener in self._listeners:
            listener.admit(max(0, room))

    def log_refusal(self, level: int, link: Link, reason: object) -> None:
        peer = link.remote_address
        self._runtime.peer_log.log(level, "%s turned %s away: %s", self.address, peer, reason)

    def _on_event(self, reactor: Reactor, event: LinkEvent) -> None:
        if event.change is LinkChange.STARVED:
            if not self._pause:
                self._runtime.peer_log.log(
                    ERROR, "%s keeps its peers waiting: %s", self.address, event.error
                )
            self._pause = min(2 * self._pause or _SHORTEST_PAUSE, _LONGEST_PAUSE)
            self._runtime.timers.call_later(self._pause, self._regulate)
        elif event.link in self._listeners:
            self.error = event.error or OSError("the listener's device has gone")
            self.abort()
        else:
            self._on_peer_event(reactor, cast(Link, event.link), event)
            self._regulate()

    def _on_peer_event(self, reactor: Reactor, link: Link, event: LinkEvent) -> None:
        if arrived := link in self._silent:
            self._silent.pop(link)[1].cancel()
        if event.change is LinkChange.ENDED:
            if event.error is not None:
                # Health checks connect and hang up all day, and that is no cause for a warning.
                level = WARNING if event.error.errno == errno.EPROTO else INFO
                self.log_refusal(level, link, event.error)
            self._requests.discard(link)
            reactor.release(link)
            return

        reactor.routes[link] = partial(self._on_event, reactor)
        if event.change is LinkChange.ARRIVED:
            self._pause = 0.0
            # Silence in the kernel's backlog counts too. However many silent peers are ahead of
            # an honest one, they then hold it up for little more than one timeout.
            patience = min(self._options.handshake_timeout, _PATIENCE_IN_A_CROWD)
            first = max(patience - event.waited, patience * _LAST_CHANCE)
            self._wait_for_word(reactor, link, first, self._options.handshake_timeout - patience)
            return

        request = Request(reactor, link, event.private_data)
        # Peers that come without arriving first are a device's, which cannot hold them back.
        if len(self._requests) >= _CAPACITY and not arrived:
            self.log_refusal(WARNING, link, f"{_CAPACITY} are waiting")
            request.reject()
        else:
            self._requests.add(request)
            self._on_change()

    def _wait_for_word(self, reactor: Reactor, link: Link, seconds: float, later: float) -> None:
        """Give a silent peer ``seconds``, and ``later`` more unless the silent are a crowd."""

        def expire() -> None:
            if later > 0 and 2 * len(self._silent) <= descriptor_share(_CAPACITY):
                more = min(later, _PATIENCE_IN_A_CROWD)
                self._wait_for_word(reactor, link, more, later - more)
            else:
                self._drop_silent(link)

        self._silent[link] = reactor, Countdown(self._runtime.timers, reactor, seconds, expire)

    def _drop_silent(self, link: Link) -> None:
        if not self.closed:
            self.log_refusal(WARNING, link, "it connected and said nothing")
        reactor, countdown = self._silent.pop(link)
        countdown.cancel()
        reactor.release(link)
        self._regulate()

    def _stop_listening(self) -> None:
        while self._listeners:
            listener, reactor = self._listeners.popitem()
            reactor.release(listener)

    async def aclose(self) -> None:
        self._runtime.check_closer()
        self.abort()
        await checkpoint()

    def end(self, cause: BaseException) -> None:
        """Close, since the domain has."""
        self._why_closed = f"the listener is closed, since {cause}"
        self.abort()

    def note_dropped(self) -> None:
        if not self.closed:
            self._runtime.note_dropped(self)

    def __str__(self) -> str:
        return f"listener on {self.address}"

    def abort(self) -> None:
        if self.closed or self._runtime.inherited:
            return
        self.closed = True
        self._runtime.disown(self)
        _open_ports.discard(self)
        if self._domain is not None:
            self._domain._users.discard(self)
        self._runtime.timers.cancel(self._regulate)
        for link in list(self._silent):
            self._drop_silent(link)
        while self._requests:
            self._requests.take().reject()
        self._stop_listening()
        self._on_change()
