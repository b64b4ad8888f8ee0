"""The ``verbs`` provider."""

from __future__ import annotations

import errno
import socket
from typing import TYPE_CHECKING

from .._model.addresses import Address
from .._model.errors import RdmaError
from .._model.provider import LinkChange, LinkEvent, Provider
from .device import VerbsDevice
from .link import RESOLVE_TIMEOUT, VerbsLink, VerbsListener
from .objects.cm_channel import CmChannel, CmEvent
from .objects.cm_id import CmId
from .objects.context import Context
from .objects.failures import failed, no_device

_EVENTS_PER_FETCH = 64
# The kernel allows no more.
_MAX_BACKLOG = 1024


class VerbsProvider:
    """RDMA devices, through rdma-core. The provider is also the channel of its links.

    :raises UnsupportedError: without the libraries or a usable device
    """

    name = "verbs"

    def __init__(self) -> None:
        self._channel = CmChannel()
        self._devices: dict[Context, VerbsDevice] = {}
        self._owners: dict[CmId, VerbsLink | VerbsListener] = {}

    @property
    def channel(self) -> VerbsProvider:
        return self

    def fileno(self) -> int:
        return self._channel.fileno()

    def fetch(self) -> list[LinkEvent]:
        news: list[LinkEvent] = []
        for _ in range(_EVENTS_PER_FETCH):
            try:
                event = self._channel.get_event()
            except RdmaError:
                # What has been read must not be lost. A lasting error comes again.
                if news:
                    break
                raise
            if event is None:
                break
            if event.listener is not None:
                item = self._admit(event, self._owners[event.listener])
            else:
                owner = self._owners.get(event.id)
                item = None if owner is None else owner.handle(event)
            if item is not None:
                news.append(item)
        return news

    def open_device(self, name: str | None) -> VerbsDevice:
        context = Context.open(name)
        if not context.is_reliable:
            raise no_device("open_device", errno.ENODEV, name)
        return self.device_of(context)

    def resolve(self, address: Address) -> VerbsLink:
        cm_id = CmId(self._channel)
        try:
            cm_id.resolve_address(address, RESOLVE_TIMEOUT)
        except BaseException:
            cm_id.close()
            raise
        link = self._owners[cm_id] = VerbsLink(self, cm_id, address)
        return link

    def listen(self, address: Address, backlog: int) -> VerbsListener:
        try:
            return self._listen(address, backlog)
        except RdmaError as error:
            if error.errno != errno.EADDRNOTAVAIL or not address.port:
                raise
        # Where either party is a wildcard, the kernel reports a taken port as it does a foreign
        # address. Binding to any port tells the two apart.
        with CmId(self._channel) as probe:
            probe.bind(Address(address.host, 0))
        raise failed(f"rdma_bind_addr for {address}", errno.EADDRINUSE)

    def _listen(self, address: Address, backlog: int) -> VerbsListener:
        cm_id = CmId(self._channel)
        try:
            # The kernel could pick a port that another reusing id has, and listen would refuse it.
            if address.port:
                cm_id.set_reuse_address()
            if address.family == socket.AF_INET6:
                cm_id.set_ipv6_only()
            cm_id.bind(address)
            cm_id.listen(min(backlog, _MAX_BACKLOG))
        except BaseException:
            cm_id.close()
            raise
        listener = self._owners[cm_id] = VerbsListener(self, cm_id)
        return listener

    def close(self) -> None:
        for owner in list(self._owners.values()):
            owner.close()
        while self._devices:
            self._devices.popitem()[1].close()
        self._channel.close()

    def device_of(self, context: Context) -> VerbsDevice:
        if context not in self._devices:
            self._devices[context] = VerbsDevice(context)
        return self._devices[context]

    def forget(self, cm_id: CmId) -> None:
        """Drop the id's events from now on."""
        self._owners.pop(cm_id, None)

    def _admit(self, request: CmEvent, listener: VerbsLink | VerbsListener) -> LinkEvent | None:
        link = VerbsLink(self, request.id, request.id.remote_address, request)
        try:
            link.locate()
        except RdmaError:
            # Running out of descriptors, say, costs this peer its connection but not the listener.
            link.close()
            return None
        self._owners[request.id] = link
        return LinkEvent(LinkChange.REQUESTED, link, listener, request.private_data)


if TYPE_CHECKING:
    _conforms: type[Provider] = VerbsProvider
