"""The ``verbs`` provider."""

from __future__ import annotations

import errno
import os
import socket
from contextlib import ExitStack, suppress
from logging import WARNING
from typing import TYPE_CHECKING

from .._model.addresses import Address
from .._model.errors import RdmaError
from .._model.options import DEFAULT_TRAFFIC, Traffic
from .._model.provider import Device, LinkChange, LinkEvent, Provider
from .._util.peer_log import PeerLog
from . import endings, faults, ibacm
from .device import VerbsDevice
from .direct_link import VerbsDirectLink
from .faults import Fault
from .link import RESOLVE_TIMEOUT, PeerMtus, VerbsLink, VerbsListener
from .objects.async_events import AsyncEventType
from .objects.connection_manager import CmChannel, CmEvent, CmEventType, CmId
from .objects.context import Context
from .objects.failures import failed, no_device
from .selector import Selector

_EVENTS_PER_FETCH = 64
# The kernel allows no longer backlog than this.
_MAX_BACKLOG = 1024


class VerbsProvider:
    """RDMA devices, through rdma-core. The provider is also the channel of its links.

    :raises UnsupportedError: without the libraries or a usable device
    """

    name = "verbs"

    def __init__(self) -> None:
        with ExitStack() as stack:
            self._channel = stack.enter_context(CmChannel())
            self._selector = Selector(self._channel.fileno())
            stack.callback(self._selector.close)
            # This is readable while faults wait to be dispatched, so that the core calls fetch.
            try:
                self._wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            except OSError as error:
                raise failed("eventfd", error.errno or errno.EIO) from error
            stack.callback(os.close, self._wakeup_fd)
            self._selector.add(self._wakeup_fd)
            self._resources = stack.pop_all()
        self._faults: list[tuple[VerbsDevice, Fault]] = []
        #: Why the connection manager's events can no longer be read.
        self._cm_failure: Fault | None = None
        self._direct_links: set[VerbsDirectLink] = set()
        self._devices: dict[Context, VerbsDevice] = {}
        self._owners: dict[CmId, VerbsLink | VerbsListener] = {}
        self._resolver: ibacm.RouteResolver | None = None
        self._log = PeerLog()
        self.peer_mtus = PeerMtus()

    needs_arming = False

    @property
    def channel(self) -> VerbsProvider:
        return self

    def fileno(self) -> int:
        return self._selector.fileno()

    def fetch(self) -> list[LinkEvent]:
        # Faults go first, since they explain the disconnections that they cause.
        for device in self._devices.values():
            self._read_device_events(device)
        news = self._dispatch_faults()
        for cm_id, error in self._resolver.take_failures() if self._resolver else ():
            if (owner := self._owners.get(cm_id)) and (ended := owner.end_with(error)):
                news.append(ended)
        if self._cm_failure is None:
            news += self._read_cm_events()
        return news

    def park(self) -> tuple[()]:
        return ()

    def open_device(self, name: str | None) -> VerbsDevice:
        context = Context.open(name)
        if not context.is_reliable:
            raise no_device("open_device", errno.ENODEV, name)
        return self.device_of(context)

    def resolve(
        self,
        address: Address,
        source: str | None = None,
        traffic: Traffic = DEFAULT_TRAFFIC,
    ) -> VerbsLink:
        link = VerbsLink(self, address)
        link.resolve(source, traffic)
        return link

    def start_resolving(
        self, link: VerbsLink, peer: Address, source: str | None, traffic: Traffic
    ) -> CmId:
        cm_id = self._new_id()
        try:
            cm_id._set_traffic(traffic)
            _bind_source(cm_id, source, peer)
            cm_id.resolve_address(peer, RESOLVE_TIMEOUT)
        except BaseException:
            cm_id.close()
            raise
        self._owners[cm_id] = link
        return cm_id

    def resolve_route(self, cm_id: CmId) -> None:
        context = cm_id.context
        # Once librdmacm has reached the daemon, it keeps the connection.
        if (context and context.is_iwarp) or not (self._resolver or ibacm.is_present()):
            cm_id.resolve_route(RESOLVE_TIMEOUT)
            return
        if self._resolver is None:
            resolver = ibacm.RouteResolver(RESOLVE_TIMEOUT)
            self._resources.callback(resolver.close)
            self._selector.add(resolver.fileno())
            self._resolver = resolver
        self._resolver.start(cm_id)

    def open_direct(
        self, device: Device, host: str | None, port: int | None, gid_index: int | None, psn: int
    ) -> VerbsDirectLink:
        assert isinstance(device, VerbsDevice)
        device.check_usable()
        link = VerbsDirectLink(device, host, port, gid_index, psn, self._direct_links.discard)
        self._direct_links.add(link)
        return link

    def listen(
        self, address: Address, backlog: int, traffic: Traffic = DEFAULT_TRAFFIC
    ) -> VerbsListener:
        try:
            return self._listen(address, backlog, traffic)
        except RdmaError as error:
            if error.errno != errno.EADDRNOTAVAIL or not address.port:
                raise
        # If this address or the one that has the port is a wildcard, the kernel says EADDRNOTAVAIL,
        # as it does for an address that is not local. Binding to port 0 tells the two apart.
        with CmId(self._channel) as probe:
            probe.bind(Address(address.host, 0))
        raise failed(f"rdma_bind_addr for {address}", errno.EADDRINUSE)

    def _listen(self, address: Address, backlog: int, traffic: Traffic) -> VerbsListener:
        cm_id = self._new_id()
        try:
            # The kernel could pick a port that another reusing id has, and listen would refuse it.
            if address.port:
                cm_id.set_reuse_address()
            if address.family == socket.AF_INET6:
                cm_id.set_ipv6_only()
            # iWARP hardware marks the packets of an accepted connection as its listener says.
            if traffic.traffic_class is not None:
                cm_id._set_traffic_class(traffic.traffic_class)
            cm_id.bind(address)
            cm_id.listen(min(backlog, _MAX_BACKLOG))
            listener = self._owners[cm_id] = VerbsListener(self, cm_id)
        except BaseException:
            cm_id.close()
            raise
        return listener

    def close(self) -> None:
        for owner in self._links_and_listeners():
            owner.close()
        while self._devices:
            self._devices.popitem()[1].close()
        self._resources.close()

    def device_of(self, context: Context) -> VerbsDevice:
        if context not in self._devices:
            device = VerbsDevice(context, self._report)
            try:
                self._selector.add(device.events.fileno())
            except BaseException:
                device.close()
                raise
            self._devices[context] = device
        return self._devices[context]

    def forget(self, cm_id: CmId) -> None:
        self._owners.pop(cm_id, None)

    def _links_and_listeners(self) -> list[VerbsLink | VerbsListener | VerbsDirectLink]:
        return [*self._owners.values(), *self._direct_links]

    def _new_id(self) -> CmId:
        if self._cm_failure is not None:
            raise self._cm_failure.error()
        return CmId(self._channel)

    def _report(self, device: VerbsDevice, fault: Fault) -> None:
        self._faults.append((device, fault))
        os.eventfd_write(self._wakeup_fd, 1)

    def _read_device_events(self, device: VerbsDevice) -> None:
        try:
            events = device.events.get_events()
        except RdmaError as error:
            self._selector.drop(device.events.fileno())
            device.lose(faults.from_error(error, device.name))
            return
        for event in events:
            if event.type is AsyncEventType.COMM_EST:
                for owner in self._owners.values():
                    if isinstance(owner, VerbsLink):
                        owner.handle_comm_est(event.source)
            elif (fault := faults.from_event(event, device.name)) is not None:
                self._report(device, fault)

    def _dispatch_faults(self) -> list[LinkEvent]:
        """End the links and listeners that the pending faults concern."""
        pending, self._faults = self._faults, []
        if pending:
            os.eventfd_read(self._wakeup_fd)
        return [
            item
            for device, fault in pending
            for owner in self._links_and_listeners()
            if (item := owner.handle_fault(device, fault)) is not None
        ]

    def _read_cm_events(self) -> list[LinkEvent]:
        news: list[LinkEvent | None] = []
        for _ in range(_EVENTS_PER_FETCH):
            try:
                event = self._channel.get_event()
            except RdmaError as error:
                # This happens after the process changes its credentials. The event stays unread,
                # so the descriptor must be dropped or it would be readable for ever.
                self._selector.drop(self._channel.fileno())
                self._cm_failure = Fault(error.errno or errno.EIO, error.strerror or str(error))
                news += [
                    owner.end_with(self._cm_failure.error()) for owner in self._owners.values()
                ]
                break
            if event is None:
                break
            if event.type is CmEventType.DEVICE_REMOVAL:
                context = event.id.context
                if context is not None and context in self._devices:
                    self._devices[context].lose(faults.removal(context.name))
                    news += self._dispatch_faults()
            if event.listener is not None:
                news.append(self._on_request(event, self._owners[event.listener]))
            elif (owner := self._owners.get(event.id)) is not None:
                if isinstance(owner, VerbsLink):
                    news.append(owner.infer_established(event))
                news.append(owner.handle(event))
        return list(filter(None, news))

    def _on_request(
        self, request: CmEvent, listener: VerbsLink | VerbsListener
    ) -> LinkEvent | None:
        assert isinstance(listener, VerbsListener)
        link = VerbsLink(self, request.id.remote_address, request)
        try:
            link.locate()
            mtus = link.excess_mtu()
        except RdmaError:
            # Running out of descriptors, say, costs this peer its connection but not the listener.
            link.close()
            return None
        if mtus is not None:
            asked, own = mtus
            message = "the RoCE MTU is %d at %s and %d here; asked it to connect with the smaller"
            self._log.log(WARNING, message, asked, link.remote_address, own)
            link.reject(endings.mtu_notice(own))
            link.close()
            return None
        self._owners[request.id] = link
        return LinkEvent(LinkChange.REQUESTED, link, listener, request.private_data)


def _bind_source(cm_id: CmId, source: str | None, peer: Address) -> None:
    """Tie the id to the source, if there is one, and for iWARP to a port that TCP is not using.

    The connection manager picks from a port space of its own, but siw then binds that TCP port.
    """
    if (source or "%" not in peer.host) and any(each.is_iwarp for each in Context.all()):
        wildcard = "::" if peer.family == socket.AF_INET6 else "0.0.0.0"
        # If either step fails, the connection manager picks the port after all.
        with suppress(OSError), socket.socket(peer.family) as probe:
            probe.bind((wildcard, 0))
            cm_id.bind((source or wildcard, probe.getsockname()[1]))
            return
    if source is not None:
        cm_id.bind((source, 0))


if TYPE_CHECKING:
    _conforms: type[Provider] = VerbsProvider
