"""Links and listeners, on the connection manager's ids."""

from __future__ import annotations

import errno
import threading
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address
from typing import Protocol

from .._model import provider as model
from .._model.addresses import MTUS, Address
from .._model.errors import RdmaError
from .._model.options import DEFAULT_TRAFFIC, PARTITION, Traffic, check_for_tcp
from .._model.provider import LinkChange, LinkEvent, QueueShape
from . import endings, routes
from .device import VerbsDevice, VerbsQueuePair
from .faults import Fault
from .objects.connection_manager import CmEvent, CmEventType, CmId
from .objects.context import Context
from .objects.paths import Path
from .objects.queue_states import QueuePairState
from .objects.resource import Resource

#: Seconds for each step of resolving, which covers the kernel's three ARP probes.
RESOLVE_TIMEOUT = 5.0


_MOST_PEER_MTUS = 4096


class PeerMtus(dict[str, int]):
    def note(self, host: str, mtu: int) -> None:
        if host not in self and len(self) == _MOST_PEER_MTUS:
            del self[next(iter(self))]
        self[host] = mtu


class IdOwner(Protocol):
    """What links and listeners need of the provider, which routes their ids' events to them."""

    def device_of(self, context: Context) -> VerbsDevice: ...

    def forget(self, cm_id: CmId) -> None:
        """Drop the id's events from now on."""

    def start_resolving(
        self, link: VerbsLink, peer: Address, source: str | None, traffic: Traffic
    ) -> CmId:
        """Return a new id that is resolving the peer's address, and whose events go to ``link``."""

    def resolve_route(self, cm_id: CmId) -> None:
        """Start to resolve the route, without blocking."""

    #: The MTUs that peers have asked for, by their hosts.
    peer_mtus: PeerMtus


class VerbsLink:
    """One end of a connection: outgoing, or made from a peer's ``request``."""

    # These two are known from RESOLVED or REQUESTED on.
    device: VerbsDevice
    local_address: Address
    # An outgoing link has this from ``resolve`` on.
    _id: CmId

    def __init__(self, provider: IdOwner, peer: Address, request: CmEvent | None = None) -> None:
        self.remote_address = peer
        self._provider = provider
        if request is not None:
            self._id = request.id
        self._request = request
        self._traffic = DEFAULT_TRAFFIC
        self._source: str | None = None
        #: What to take in place of the path that the connection manager found.
        self._amended_path: Path | None = None
        self._queue_pair: VerbsQueuePair | None = None
        self._reads = 0
        self._must_accept_or_reject = request is not None
        self._awaits_ready = False
        self._ended = False
        self._located = False
        self._port = 0
        # connect may run in another thread. The lock guards the rest of these.
        self._lock = threading.Lock()
        self._closed = False
        self._inside_connect = False
        self._awaits_reply = False
        self._needs_disconnect = False

    @property
    def connect_blocks(self) -> bool:
        return self.device.context.is_iwarp

    def resolve(self, source: str | None, traffic: Traffic) -> None:
        self._source, self._traffic = source, traffic
        self._id = self._provider.start_resolving(self, self.remote_address, source, traffic)

    def create_queue_pair(
        self, domain: model.ProtectionDomain, shape: QueueShape
    ) -> VerbsQueuePair:
        self._traffic = shape.traffic
        self._check_traffic()
        try:
            self._queue_pair = self.device.create_queue_pair(self._id, self._port, domain, shape)
        except RdmaError as error:
            if self._request is None or error.errno != errno.EINVAL:
                raise
            # EINVAL means either a bad shape or that the peer has withdrawn its request. To tell
            # which, try the same shape without the id: if that fails too, its error is raised.
            probe = self.device.create_queue_pair(None, self._port, domain, shape)
            probe.detach()
            probe.close()
            raise endings.gave_up("rdma_create_qp", self.remote_address) from None
        self._reads = min(shape.reads, self.device.limits.reads)
        return self._queue_pair

    def _check_traffic(self) -> None:
        key = self._traffic.partition_key
        if self.device.context.is_iwarp:
            check_for_tcp(self._traffic, self.device.name)
        elif (
            key is not None
            and (path := self._id._path())
            and (key ^ path.partition_key) & PARTITION
        ):
            raise RdmaError(
                errno.EINVAL,
                f"Options.partition_key (ANYRDMA_PARTITION_KEY) is {key:#06x}, but RDMA CM takes "
                f"the partition from the interface, and that of {self.local_address.host} is in "
                f"{path.partition_key:#06x}; use addresses of that partition's IPoIB interfaces",
            )

    def connect(self, private_data: bytes) -> None:
        with self._lock:
            if self._closed:
                raise RdmaError(errno.ECANCELED, "rdma_connect: the connection was closed")
            self._inside_connect = self._awaits_reply = True
        try:
            self._id.connect(private_data, self._reads, self._reads)
        except BaseException as error:
            with self._lock:
                self._awaits_reply = False
            if isinstance(error, RdmaError) and error.errno == errno.ECONNREFUSED:
                raise endings.refused(self.remote_address) from None
            if isinstance(error, RdmaError) and error.errno == errno.ETIMEDOUT:
                raise endings.silent("rdma_connect", self.remote_address) from None
            raise
        finally:
            with self._lock:
                self._inside_connect = False
                abandoned = self._closed
            if abandoned:
                self._release()

    def accept(self, private_data: bytes) -> None:
        request = self._request
        assert request is not None
        assert self._queue_pair is not None
        self._must_accept_or_reject = False
        responder = min(self._reads, request.responder_resources)
        initiator = min(self._reads, request.initiator_depth)
        if self._traffic == DEFAULT_TRAFFIC or self.device.context.is_iwarp:
            self._id.accept(private_data, responder, initiator)
        else:
            self._id._accept_with(self._traffic, private_data, responder, initiator)
        self._awaits_ready = self._needs_disconnect = True
        self._queue_pair.shorten_rnr_delay()

    def reject(self, private_data: bytes) -> None:
        self._must_accept_or_reject = False
        # This fails only if the peer has gone, and then there is nobody to reject.
        with suppress(RdmaError):
            self._id.reject(private_data)

    def keep_alive(self, interval: float) -> bool:
        return False

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._provider.forget(self._id)
            if self._queue_pair is not None:
                self._queue_pair.detach()
            if self._inside_connect:
                # connect releases everything as it returns. Until the peer has replied the queue
                # pair carries nothing, and must be left alone: if it changes state during a TCP
                # connect that then fails, siw drops one reference to its endpoint twice.
                if self._queue_pair is not None and not self._awaits_reply:
                    self._queue_pair.halt()
                return
        self._release()

    def locate(self) -> None:
        """Note the device and address that the connection manager chose."""
        context = self._id.context
        assert context is not None
        self.device = self._provider.device_of(context)
        self.local_address = self._id.local_address
        self._port = self._id.device_port
        if self._request is not None and _lacks_scope(self.remote_address):
            self.remote_address = _scoped(self.remote_address, self._arrival_interface())
        self.local_address = _scoped(self.local_address, self.remote_address.host.partition("%")[2])
        self._located = True

    def _arrival_interface(self) -> str | None:
        """Return the interface that a request came through, which its addresses do not say."""
        context = self.device.context
        if not context.is_iwarp:
            # A VLAN has its parent's link-local address, so only the GID's index tells them apart.
            route = self._id._attributes_for(QueuePairState.RTR)[0]
            for gid in context.query_port(self._port).gids:
                if gid.index == route.ah_attr.grh.sgid_index and gid.address and gid.interface:
                    return gid.interface
        return routes.interface_for(self.local_address.host)

    def excess_mtu(self) -> tuple[int, int] | None:
        """Return the MTU of a request and that of the port, if the port's is smaller.

        On RoCE the connecting end chooses alone. Short messages would cross, and long ones vanish.
        """
        if (path := self._id._path()) is None:
            return None
        code = self.device.context._raw_port(self._port).active_mtu
        mtu = MTUS[code - 1] if 1 <= code <= len(MTUS) else path.mtu
        return (path.mtu, mtu) if mtu < path.mtu else None

    def handle_fault(self, device: VerbsDevice, fault: Fault) -> LinkEvent | None:
        """End, if the fault concerns this link."""
        if self._ended or not self._located or device is not self.device:
            return None
        error: OSError = fault.error()
        if (queue_pair := self._queue_pair) is None:
            if not fault.is_total and fault.port != self._port:
                return None
        elif queue_pair.meets(fault):
            error = queue_pair.error = queue_pair.error or error
        else:
            return None
        # No CM event has ended the link, so a connect may be pending. close deals with that.
        self._ended = True
        return LinkEvent(LinkChange.ENDED, self, error=error)

    def handle_comm_est(self, source: Resource | None) -> None:
        """Act on ``COMM_EST``: data has overtaken the connection manager's last message."""
        if self._queue_pair is not None and source is self._queue_pair.queues:
            # EISCONN means that the message has come meanwhile.
            with suppress(RdmaError):
                self._id.notify_established()

    def end_with(self, error: OSError) -> LinkEvent | None:
        """End, for a reason that no event of the connection manager gives."""
        if self._ended:
            return None
        self._ended = True
        return LinkEvent(LinkChange.ENDED, self, error=error)

    def infer_established(self, event: CmEvent) -> LinkEvent | None:
        """Make up for an ESTABLISHED that ``event`` has overtaken, and that will never come.

        On InfiniBand and RoCE only a peer that was connected can disconnect. It may have sent
        messages, and been told that they arrived.
        """
        overtaken = event.type is CmEventType.DISCONNECTED and self._awaits_ready
        if overtaken and not (self._ended or self.device.context.is_iwarp):
            return LinkEvent(LinkChange.ESTABLISHED, self)
        return None

    def handle(self, event: CmEvent) -> LinkEvent | None:
        """Act on an event of this link's id, and return what the core should hear of it."""
        if self._ended:
            return None
        if event.type in endings.ENDINGS:
            return self._end(self._explain(event)) if self._counts(event) else None
        try:
            if event.type is CmEventType.ADDR_RESOLVED:
                if self._amended_path is None:
                    self._provider.resolve_route(self._id)
                else:
                    self._id._set_path(self._amended_path)
            elif event.type is CmEventType.ROUTE_RESOLVED and not self._amend_path():
                self.locate()
                return LinkEvent(LinkChange.RESOLVED, self)
        except RdmaError as error:
            return self._end(error)
        if event.type is not CmEventType.ESTABLISHED:
            return None
        if self._request is not None:
            self._awaits_ready = False
            return LinkEvent(LinkChange.ESTABLISHED, self)
        with self._lock:
            self._awaits_reply = False
            self._needs_disconnect = True
        assert self._queue_pair is not None
        self._queue_pair.shorten_rnr_delay()
        return LinkEvent(LinkChange.ESTABLISHED, self, private_data=event.private_data)

    def _counts(self, event: CmEvent) -> bool:
        """Say whether one of the endings means anything in the present state."""
        if event.type is CmEventType.UNREACHABLE:
            # On RoCE the kernel also sends this whenever ARP fails for the peer's address. A queue
            # pair has the hardware address already, and finds out by itself if the peer has gone.
            return self._awaits_reply or self._awaits_ready
        if event.type in (CmEventType.ADDR_ERROR, CmEventType.ROUTE_ERROR):
            return not self._located
        return True

    def _explain(self, event: CmEvent) -> OSError | None:
        peer, passive = self.remote_address, self._request is not None
        mtu = None if passive else endings.noticed_mtu(event)
        if mtu is not None and (path := self._id._path()) is not None and mtu < path.mtu:
            self._provider.peer_mtus.note(peer.host, mtu)
            return endings.mtu_too_large(peer, path.mtu, mtu)
        return endings.explain(event, peer, passive=passive)

    def _amend_path(self) -> bool:
        """Say whether the path needs changing. If so start again, since an id takes only one."""
        if self._amended_path is not None or (path := self._id._path()) is None:
            return False
        level = self._traffic.service_level
        wanted = replace(
            path,
            service_level=path.service_level if level is None else level,
            mtu=min(path.mtu, self._provider.peer_mtus.get(self.remote_address.host, path.mtu)),
        )
        if wanted == path:
            return False
        self._amended_path, first = wanted, self._id
        self.resolve(self._source, self._traffic)
        self._provider.forget(first)
        first.close()
        return True

    def _end(self, error: OSError | None) -> LinkEvent:
        self._ended = True
        with self._lock:
            self._awaits_reply = False
        if self._queue_pair is not None:
            self._queue_pair.error = self._queue_pair.error or error
        # On InfiniBand and RoCE only this flushes the queue pair and answers the peer.
        self._disconnect()
        return LinkEvent(LinkChange.ENDED, self, error=error)

    def _disconnect(self) -> None:
        if self._needs_disconnect:
            self._needs_disconnect = False
            # It fails where the connection is already gone.
            with suppress(RdmaError):
                self._id.disconnect()

    def _release(self) -> None:
        if self._awaits_reply and self.connect_blocks:
            # iWARP holds the queue pair and the id until the reply comes or times out. As their
            # parents, the domain and the channels outlive the thread even if they are closed.
            assert self._queue_pair is not None
            thread = threading.Thread(target=self._destroy, name="anyrdma-close", daemon=True)
            # If the queue pair will not stop, or no thread can be started, only blocking is left.
            with suppress(RdmaError, RuntimeError):
                self._queue_pair.queues.to_error()
                thread.start()
                return
        if self._must_accept_or_reject:
            self.reject(b"")
        self._disconnect()
        self._destroy()

    def _destroy(self) -> None:
        if self._queue_pair is not None:
            self._queue_pair.close()
        self._id.close()


def _lacks_scope(address: Address) -> bool:
    host = address.host
    return ":" in host and "%" not in host and ip_address(host).is_link_local


def _scoped(address: Address, interface: str | None) -> Address:
    if interface and _lacks_scope(address):
        return address._replace(host=f"{address.host}%{interface}")
    return address


class VerbsListener:
    """A listening id. The provider makes links of its requests."""

    def __init__(self, provider: IdOwner, cm_id: CmId) -> None:
        self.local_address = cm_id.local_address
        self._provider = provider
        self._id = cm_id
        self._ended = False
        # A listener on a wildcard address belongs to no device.
        context = cm_id.context
        self._device = None if context is None else provider.device_of(context)

    @property
    def device(self) -> VerbsDevice | None:
        if self.local_address.is_wildcard:
            contexts = [each for each in Context.all() if each.is_reliable]
            return self._provider.device_of(contexts[0]) if len(contexts) == 1 else None
        return self._device

    def admit(self, count: int) -> None:
        """Do nothing: the kernel would hold only 1,024 requests, and on iWARP refuse the rest."""

    def handle(self, event: CmEvent) -> LinkEvent | None:
        if event.type is CmEventType.DEVICE_REMOVAL:
            return self.end_with(endings.removed(self.local_address))
        return None

    def handle_fault(self, device: VerbsDevice, fault: Fault) -> LinkEvent | None:
        """End only if the whole device has failed, since a port that is down may come back."""
        return self.end_with(fault.error()) if device is self._device and fault.is_total else None

    def end_with(self, error: OSError) -> LinkEvent | None:
        if self._ended:
            return None
        self._ended = True
        return LinkEvent(LinkChange.ENDED, self, error=error)

    def close(self) -> None:
        self._provider.forget(self._id)
        self._id.close()
