"""Links that are made out of band, by taking a queue pair through its states."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable
from ipaddress import IPv6Address

from .._model import provider as model
from .._model.addresses import Address, Endpoint
from .._model.errors import UnsupportedError
from .._model.options import DEFAULT_TRAFFIC
from .._model.provider import Access, Capability, LinkChange, LinkEvent, QueueShape
from . import routes
from .device import VerbsDevice, VerbsQueuePair
from .faults import Fault
from .gid_choice import choose_path
from .objects.connection_manager import RETRIES
from .objects.paths import needs_global_route, partition_index, timeout_code

_NOWHERE = Address("::", 0)
#: In seconds. It comes to what the connection manager chooses on RoCE, and outlasts a pause frame.
_ACK_TIMEOUT = 0.5


class VerbsDirectLink:
    """One end of a connection whose endpoints the program exchanges itself."""

    # Work never waits for ever for the peer to join, since the device runs out of retries.
    awaits_peer = False
    # Known once there is a queue pair.
    endpoint: Endpoint

    def __init__(
        self,
        device: VerbsDevice,
        host: str | None,
        port: int | None,
        gid_index: int | None,
        psn: int,
        on_close: Callable[[VerbsDirectLink], None],
    ) -> None:
        if device.context.is_iwarp:
            raise UnsupportedError(
                errno.EOPNOTSUPP,
                f"{device.name} is an iWARP device, whose queue pairs cannot be connected out of "
                f"band; use RDMA CM (prepare_connect and create_acceptor)",
            )
        wanted = [] if host is None else routes.sources_for(host)
        ports = device.context.info().ports
        global_only = [
            each.number for each in ports if needs_global_route(device.context, each.number)
        ]
        self._port, self._gid = choose_path(
            device.name, ports, wanted, port, gid_index, global_only
        )
        self._global_only = self._port.number in global_only
        self.device = device
        self.local_address = self.remote_address = _NOWHERE
        if self._gid is not None and self._gid.address is not None:
            self.local_address = Address(str(self._gid.address), 0)
        self._on_close = on_close
        self._psn = psn
        self._queue_pair: VerbsQueuePair | None = None
        self._reads = 0
        self._traffic = DEFAULT_TRAFFIC
        self._ended = False
        # join may run in another thread, and must not meet close.
        self._lock = threading.Lock()

    @property
    def connect_blocks(self) -> bool:
        # On RoCE the kernel looks for the peer's hardware address, for a second if nobody answers.
        return self._gid is not None and self._gid.address is not None

    def create_queue_pair(
        self, domain: model.ProtectionDomain, shape: QueueShape
    ) -> VerbsQueuePair:
        port = self._port
        self._traffic = shape.traffic
        key = shape.traffic.partition_key
        index = 0 if key is None else partition_index(self.device.context, port.number, key)
        self._queue_pair = self.device.create_queue_pair(None, port.number, domain, shape)
        self._reads = min(shape.reads, self.device.limits.reads)
        # What the peer can really reach is up to each region's rights.
        access = Access.REMOTE_READ | Access.REMOTE_WRITE
        if Capability.ATOMIC in self.device.capabilities:
            access |= Access.REMOTE_ATOMIC
        self._queue_pair.queues.to_init(port.number, access, pkey_index=index)
        self.endpoint = Endpoint(
            qp_number=self._queue_pair.queues.number,
            psn=self._psn,
            lid=port.lid,
            gid=bytes(16) if self._gid is None else self._gid.gid,
            mtu=port.mtu,
        )
        return self._queue_pair

    def join(self, peer: Endpoint) -> None:
        with self._lock:
            self._join(peer)

    def _join(self, peer: Endpoint) -> None:
        assert self._queue_pair is not None
        queues, gid = self._queue_pair.queues, self._gid
        on_roce = gid is not None and gid.address is not None
        if self._global_only and not (on_roce or any(peer.gid)):
            raise ValueError(
                f"{self.device.name} takes only global routes, as virtual functions do, and the "
                f"peer's endpoint has no gid; have the peer pass gid_index=0"
            )
        traffic = self._traffic
        # On InfiniBand a global route needs a GID at both ends.
        gid_index = gid.index if gid is not None and (on_roce or any(peer.gid)) else None
        queues.to_rtr(
            peer,
            port=self._port.number,
            gid_index=gid_index,
            mtu=min(self._port.mtu, peer.mtu),
            # An endpoint does not say how many READs its side makes, so allow for the most.
            reads=self.device.limits.reads,
            service_level=traffic.service_level or 0,
            traffic_class=traffic.traffic_class or 0,
        )
        queues.to_rts(
            self._psn,
            reads=self._reads,
            timeout=timeout_code(traffic.ack_timeout or _ACK_TIMEOUT),
            retry=RETRIES if traffic.retries is None else traffic.retries,
        )
        if on_roce:
            address = IPv6Address(peer.gid)
            self.remote_address = Address(str(address.ipv4_mapped or address), 0)

    def connect(self, private_data: bytes) -> None:
        raise _not_managed("connect")

    def accept(self, private_data: bytes) -> None:
        raise _not_managed("accept")

    def reject(self, private_data: bytes) -> None:
        raise _not_managed("reject")

    def keep_alive(self, interval: float) -> bool:
        return False

    def handle_fault(self, device: VerbsDevice, fault: Fault) -> LinkEvent | None:
        """End, if the fault concerns this link."""
        queue_pair = self._queue_pair
        if self._ended or device is not self.device or not (queue_pair and queue_pair.meets(fault)):
            return None
        self._ended = True
        queue_pair.error = queue_pair.error or fault.error()
        return LinkEvent(LinkChange.ENDED, self, error=queue_pair.error)

    def close(self) -> None:
        self._on_close(self)
        if self._queue_pair is not None:
            with self._lock:
                self._queue_pair.detach()
                self._queue_pair.close()


def _not_managed(call: str) -> UnsupportedError:
    return UnsupportedError(errno.EOPNOTSUPP, f"{call}: this link is made out of band, by join")
