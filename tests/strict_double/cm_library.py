"""Stands in for librdmacm, and for the kernel's connection manager behind it."""

import errno
import socket
import struct
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any

from anyrdma import Access
from anyrdma._model.addresses import MTUS, Address
from anyrdma._verbs.objects import abi
from anyrdma._verbs.objects.async_events import AsyncEventType
from anyrdma._verbs.objects.connection_manager import CmEventType, pack_address, unpack_address
from anyrdma._verbs.objects.queue_states import QueuePairState

from .adapter import CLIENT_HOST, HOST
from .events import Events
from .gids import GIDS
from .native import failing, ffi
from .ports import Ports
from .transitions import BITS

# Reasons for rejection, from the InfiniBand specification.
_TIMEOUT, _INVALID_SERVICE_ID, _CONSUMER_REJECT = 4, 8, 28
_OPTIONS = {
    abi.RDMA_OPTION_ID_TOS: ("traffic_class", 1),
    abi.RDMA_OPTION_ID_REUSEADDR: ("reuses", 4),
    abi.RDMA_OPTION_ID_AFONLY: ("ipv6_only", 4),
    abi.RDMA_OPTION_ID_ACK_TIMEOUT: ("timeout", 1),
}
#: Of ``struct ibv_path_data``: tclass, pkey, qosclass_sl, mtu and packetlifetime.
_PATH_DATA = struct.Struct(">56xBxHHBxB7x")


@dataclass(eq=False)
class End:
    """What stands behind an id."""

    pointer: Any
    #: "idle" or "listening"; on the way out "resolved", "routed" and "connecting"; on the way in
    #: "requested" and "accepted"; and then "connected" and "ended".
    phase: str = "idle"
    #: What it holds in the port space.
    address: Address | None = None
    reuses: bool = False
    ipv6_only: bool = False
    peer: "End | None" = None
    #: How many READs it may have in flight, and how many its peer may.
    reads: int = 0
    peer_reads: int = 0
    awaits_ready: bool = False
    had_traffic: bool = False
    unacknowledged: int = 0
    traffic_class: int = 0
    timeout: int = 17
    retries: int = 0
    #: Known from ``rdma_connect`` or ``rdma_accept`` on.
    qp_number: int = 0


class CmLibrary:
    def __init__(self, adapter, heap, verbs):
        self.adapter, self.heap, self.live, self.verbs = adapter, heap, heap.live, verbs
        self._ports = Ports()

    def rdma_get_devices(self, count):
        if count:
            count[0] = 1
        return self.heap.keep(ffi.new("struct ibv_context *[]", [self.verbs.context, ffi.NULL]))

    def rdma_free_devices(self, devices):
        pass

    # Events

    def rdma_create_event_channel(self):
        events = Events()
        return self.heap.create("rdma_event_channel", events, fd=events.fd)

    def rdma_destroy_event_channel(self, channel):
        ends = (each for each in self.live.values() if isinstance(each, End))
        self.adapter.require(all(e.pointer.channel != channel for e in ends), "a busy CM channel")
        self.live.pop(channel).close()

    def rdma_get_cm_event(self, channel, out):
        if (event := self.live[channel].get()) is None:
            return -1
        end = self.live[event.id]
        if event.event == CmEventType.ESTABLISHED and end.phase == "connecting":
            # On InfiniBand and RoCE the active side finishes its handshake inside this call.
            self._establish(end)
        # A request counts against its listener.
        self.live[event] = self.live[event.listen_id or event.id]
        self.live[event].unacknowledged += 1
        out[0] = event
        return 0

    def rdma_ack_cm_event(self, event):
        self.live.pop(event).unacknowledged -= 1
        # The acknowledgement frees the private data.
        if length := event.param.conn.private_data_len:
            ffi.buffer(event.param.conn.private_data, length)[:] = b"\xdd" * length

    def _tell(self, end, kind, status=0, data=b"", listener=ffi.NULL):
        event = self.heap.new(
            "rdma_cm_event", id=end.pointer, listen_id=listener, event=kind, status=status
        )
        details = event.param.conn
        if data:
            details.private_data = self.heap.keep(ffi.new("char[]", data))
            details.private_data_len = len(data)
        if end.peer is not None:
            details.responder_resources = end.peer.reads
            details.initiator_depth = end.peer.peer_reads
        self.live[end.pointer.channel].put(event)
        return 0

    # Ids and addresses

    def rdma_create_id(self, channel, out, user, space):
        out[0] = self._new_end(channel).pointer
        return 0

    def rdma_destroy_id(self, cm_id):
        end = self.live[cm_id]
        self.adapter.require(not end.unacknowledged, "rdma_destroy_id would hang")
        self.adapter.require(not cm_id.qp, "an id was destroyed before its queue pair")
        self._hang_up(end)
        self._ports.unbind(end)
        unread = self.live[cm_id.channel].discard(lambda each: cm_id in (each.id, each.listen_id))
        for event in unread:
            if event.listen_id == cm_id:
                self.rdma_destroy_id(event.id)
        del self.live[cm_id]
        self.adapter.objects["cm_id"] -= 1

    def rdma_set_option(self, cm_id, level, option, value, size):
        end = self.live[cm_id]
        if (level, option) == (abi.RDMA_OPTION_IB, abi.RDMA_OPTION_IB_PATH):
            traffic_class, key, level, mtu, lifetime = _PATH_DATA.unpack(value[:size])
            return self._route(end, traffic_class, key, level, mtu & 0x3F, lifetime & 0x3F)
        name, width = _OPTIONS[option]
        if not self.adapter.require(size == width, f"{size} bytes for the option {name}"):
            return failing(errno.EINVAL)
        setattr(end, name, value[0])
        return 0

    def rdma_bind_addr(self, cm_id, packed):
        end, address = self.live[cm_id], unpack_address(packed)
        if not self.adapter.require(end.address is None, "an id was bound twice"):
            return failing(errno.EINVAL)
        if not (address.is_wildcard or _is_local(address)):
            return failing(errno.EADDRNOTAVAIL)
        if code := self._ports.bind(end, address):
            return failing(code)
        self._locate(end, end.address)
        return 0

    def rdma_listen(self, cm_id, backlog):
        end = self.live[cm_id]
        if code := self._ports.conflict(end, end.address, reuses=False):
            return failing(code)
        end.phase, end.reuses = "listening", False
        return 0

    def rdma_resolve_addr(self, cm_id, source, packed, timeout):
        end, remote = self.live[cm_id], unpack_address(packed)
        if not _is_local(remote):
            return self._tell(end, CmEventType.ADDR_ERROR, -errno.ENODEV)
        local = Address(CLIENT_HOST if remote.host == HOST else remote.host, 0)
        if end.address is None:
            self._ports.bind(end, local)
        elif not end.address.is_wildcard:
            local = end.address
        self._locate(end, local._replace(port=end.address.port), remote)
        end.phase = "resolved"
        return self._tell(end, CmEventType.ADDR_RESOLVED)

    def rdma_resolve_route(self, cm_id, timeout):
        end, mtu = self.live[cm_id], MTUS.index(self.adapter.limits.mtu) + 1
        return self._route(end, end.traffic_class, 0xFFFF, 0, mtu, end.timeout - 1)

    def _route(self, end, traffic_class, key, level, mtu, lifetime):
        if not self.adapter.require(end.phase == "resolved", f"a route for an id {end.phase}"):
            return failing(errno.EINVAL)
        if not self.adapter.iwarp:
            end.pointer.route.num_paths = 1
            end.pointer.route.path_rec = self.heap.new(
                "ibv_sa_path_rec",
                traffic_class=traffic_class,
                pkey=socket.htons(key),
                sl=level,
                mtu=mtu,
                packet_life_time=lifetime,
            )
        end.phase = "routed"
        return self._tell(end, CmEventType.ROUTE_RESOLVED)

    def _new_end(self, channel):
        pointer = self.heap.new("rdma_cm_id", channel=channel)
        self.live[pointer] = End(pointer)
        self.adapter.objects["cm_id"] += 1
        return self.live[pointer]

    def _locate(self, end, local, remote=None):
        ends = end.pointer.route.addr
        for storage, address in (ends.src_storage, local), (ends.dst_storage, remote):
            if address is not None:
                packed = pack_address(address)
                ffi.memmove(storage, packed, len(packed))
        if not local.is_wildcard:
            end.pointer.verbs, end.pointer.port_num = self.verbs.context, 1

    # Queue pairs

    def rdma_create_qp(self, cm_id, domain, attributes):
        end = self.live[cm_id]
        # The kernel has no attributes to give for a request that has been withdrawn.
        if end.phase == "ended" and not self.adapter.iwarp:
            return failing(errno.EINVAL)
        cm_id.qp = self.verbs.ibv_create_qp(domain, attributes)
        if not cm_id.qp:
            return -1
        self.live[cm_id.qp].on_traffic = lambda: self._on_traffic(end)
        self.live[cm_id.qp].enter(QueuePairState.INIT, port_num=1)
        return 0

    def rdma_init_qp_attr(self, cm_id, out, mask):
        end = self.live[cm_id]
        if end.phase == "ended":
            return failing(errno.EINVAL)
        state = QueuePairState(out.qp_state)
        members = self._attributes(end)[state]
        out[0] = {"qp_state": state, **members}
        mask[0] = abi.IBV_QP_STATE | sum(BITS[name] for name in members)
        return 0

    def _attributes(self, end):
        """Return what the queue pair takes on its way to each state."""
        access = Access.REMOTE_WRITE | Access.REMOTE_READ | Access.REMOTE_ATOMIC
        path = end.pointer.route.path_rec or self.heap.new(
            "ibv_sa_path_rec", mtu=MTUS.index(self.adapter.limits.mtu) + 1
        )
        index, (gid, _) = next(iter(GIDS.items()))
        route = {
            "dgid": memoryview(gid).cast("Q").tolist(),
            "sgid_index": index,
            "traffic_class": path.traffic_class,
        }
        return {
            QueuePairState.INIT: {"pkey_index": 0, "port_num": 1, "qp_access_flags": access.value},
            QueuePairState.RTR: {
                "ah_attr": {"grh": route, "sl": path.sl, "is_global": 1, "port_num": 1},
                "path_mtu": path.mtu,
                "dest_qp_num": end.peer.qp_number,
                "rq_psn": 0,
                "max_dest_rd_atomic": end.peer_reads,
                "min_rnr_timer": 0,
            },
            QueuePairState.RTS: {
                "sq_psn": 0,
                "max_rd_atomic": end.reads,
                "timeout": end.timeout,
                "retry_cnt": end.retries,
                "rnr_retry": 7,
            },
        }

    def _make_ready(self, end):
        if not end.pointer.qp or (queue_pair := self.live[end.pointer.qp]).broken:
            return
        init, rtr, rts = self._attributes(end).values()
        queue_pair.enter(QueuePairState.RTS, **init, **rtr, **rts)

    # Connecting

    def rdma_connect(self, cm_id, parameters):
        end = self.live[cm_id]
        data = self._offer(end, parameters, self.adapter.limits.connect_private_data)
        in_order = self.adapter.require(end.phase == "routed", f"connect on an id {end.phase}")
        if data is None or not in_order:
            return failing(errno.EINVAL)
        ends = cm_id.route.addr
        local, remote = (
            unpack_address(ffi.buffer(each)[:]) for each in (ends.src_storage, ends.dst_storage)
        )
        end.phase = "connecting"
        if (listener := self._ports.listener_at(remote)) is None:
            return self._refuse(end, _INVALID_SERVICE_ID)
        passive = self._new_end(listener.pointer.channel)
        self._locate(passive, remote, local)
        passive.phase, passive.peer, end.peer = "requested", end, passive
        end.retries = passive.retries = parameters.retry_count
        passive.timeout = end.timeout
        route = passive.pointer.route
        route.path_rec, route.num_paths = cm_id.route.path_rec, cm_id.route.num_paths
        return self._tell(passive, CmEventType.CONNECT_REQUEST, 0, data, listener.pointer)

    def rdma_accept(self, cm_id, parameters):
        end = self.live[cm_id]
        data = self._offer(end, parameters, self.adapter.limits.accept_private_data)
        if data is None or end.phase != "requested":
            return failing(errno.EINVAL)
        active = end.peer
        clamped = end.reads <= active.peer_reads and end.peer_reads <= active.reads
        self.adapter.require(clamped, "accepted with more READs than the request allows")
        active.reads = min(active.reads, end.peer_reads)
        end.phase, end.awaits_ready = "accepted", self.adapter.loses_ready
        self._make_ready(end)
        self._tell(active, CmEventType.ESTABLISHED, 0, data)
        if self.adapter.iwarp:
            self.live[cm_id.qp].has_turn = False
            self._establish(active)
        return 0

    def rdma_reject(self, cm_id, data, length):
        end = self.live[cm_id]
        data = self._padded(data if length else b"", self.adapter.limits.reject_private_data)
        if data is None or end.phase != "requested":
            return failing(errno.EINVAL)
        end.phase = "ended"
        return self._refuse(end.peer, _CONSUMER_REJECT, data)

    def rdma_notify(self, cm_id, event):
        end = self.live[cm_id]
        self.adapter.require(end.had_traffic, "rdma_notify without traffic")
        self.adapter.seen["rdma_notify"] += 1
        if end.phase != "connected":
            return failing(errno.EINVAL)
        end.awaits_ready = False
        return self._tell(end, CmEventType.ESTABLISHED)

    def rdma_disconnect(self, cm_id):
        end = self.live[cm_id]
        if cm_id.qp:
            queue_pair = self.live[cm_id.qp]
            queue_pair.fail()
            # What the peer saw acknowledged before it left is in the queue by now.
            queue_pair.receive_cq.land()
            queue_pair.send_cq.land()
        if end.phase == "connected":
            self._hang_up(end)
            self._tell(end, CmEventType.DISCONNECTED)
        return 0 if end.phase == "ended" else failing(errno.EINVAL)

    def _offer(self, end, parameters, room):
        """Note what one side asks for. Return its private data, or ``None`` if it is too much."""
        end.reads, end.peer_reads = parameters.initiator_depth, parameters.responder_resources
        end.qp_number = end.pointer.qp.qp_num if end.pointer.qp else parameters.qp_num
        most = self.adapter.limits.max_qp_rd_atom
        if not self.adapter.require(max(end.reads, end.peer_reads) <= most, "too many READs"):
            return None
        length = parameters.private_data_len
        return self._padded(ffi.buffer(parameters.private_data, length)[:] if length else b"", room)

    def _padded(self, data, room):
        if self.adapter.iwarp:
            return data
        fits = self.adapter.require(len(data) <= room, f"{len(data)} bytes of private data")
        return data.ljust(room, b"\0") if fits else None

    def _establish(self, active):
        passive = active.peer
        self._make_ready(active)
        active.phase = passive.phase = "connected"
        if not passive.awaits_ready:
            self._tell(passive, CmEventType.ESTABLISHED)

    def _refuse(self, end, reason, data=b""):
        end.phase = "ended"
        status = -errno.ECONNREFUSED if self.adapter.iwarp else reason
        return self._tell(end, CmEventType.REJECTED, status, data)

    def _hang_up(self, end):
        """Tell the peer, in the way that suits how far the two have come."""
        phase, peer, end.phase = end.phase, end.peer, "ended"
        if phase == "connected":
            # The peer's queue pair is not flushed until it disconnects in turn.
            peer.phase = "ended"
            self._tell(peer, CmEventType.DISCONNECTED)
        elif phase in ("requested", "accepted"):
            # An acceptance that the peer has not read can no longer be completed.
            self.live[peer.pointer.channel].discard(lambda event: event.id == peer.pointer)
            self._refuse(peer, _CONSUMER_REJECT)
        elif phase == "connecting" and peer.phase == "accepted":
            self._refuse(peer, _TIMEOUT)
        elif phase == "connecting":
            # An id that is not yet accepted hears nothing, and its accept fails.
            peer.phase = "ended"

    def _on_traffic(self, end):
        if end.awaits_ready and not end.had_traffic:
            end.had_traffic = True
            self.adapter.seen["early data"] += 1
            if self.adapter.raises_comm_est:
                self.live[end.pointer.qp].raise_event(AsyncEventType.COMM_EST)


def _is_local(address):
    return ip_address(address.host).is_loopback
