"""The states of a queue pair, and the attributes that each change takes."""

from __future__ import annotations

import enum
import errno
from dataclasses import dataclass
from typing import Any

from ..._model.addresses import MTUS, Endpoint
from ..._model.errors import UnsupportedError
from ..._model.provider import Access
from ..._util.fields import unsigned
from . import abi, address_vector
from .context import Context
from .failures import failed
from .library import load
from .resource import Resource

_MASKS = {
    "qp_state": abi.IBV_QP_STATE,
    "qp_access_flags": abi.IBV_QP_ACCESS_FLAGS,
    "pkey_index": abi.IBV_QP_PKEY_INDEX,
    "port_num": abi.IBV_QP_PORT,
    "qkey": abi.IBV_QP_QKEY,
    "ah_attr": abi.IBV_QP_AV,
    "path_mtu": abi.IBV_QP_PATH_MTU,
    "timeout": abi.IBV_QP_TIMEOUT,
    "retry_cnt": abi.IBV_QP_RETRY_CNT,
    "rnr_retry": abi.IBV_QP_RNR_RETRY,
    "rq_psn": abi.IBV_QP_RQ_PSN,
    "max_rd_atomic": abi.IBV_QP_MAX_QP_RD_ATOMIC,
    "min_rnr_timer": abi.IBV_QP_MIN_RNR_TIMER,
    "sq_psn": abi.IBV_QP_SQ_PSN,
    "max_dest_rd_atomic": abi.IBV_QP_MAX_DEST_RD_ATOMIC,
    "dest_qp_num": abi.IBV_QP_DEST_QPN,
}


class QueuePairType(enum.IntEnum):
    """The service that a queue pair gives: ``enum ibv_qp_type``."""

    #: Reliable connected, which can do every kind of request.
    RC = 2
    #: Unreliable connected, which has no READs or atomics.
    UC = 3
    #: Unreliable datagram, which has only SENDs, of one MTU at most.
    UD = 4


class QueuePairState(enum.IntEnum):
    """``enum ibv_qp_state``."""

    #: New, or reset. Nothing can be posted.
    RESET = 0
    #: Receives can be posted, but nothing arrives.
    INIT = 1
    #: Ready to receive.
    RTR = 2
    #: Ready to send too.
    RTS = 3
    #: The send queue is draining, or has drained.
    SQD = 4
    #: A send has failed, on UC or UD. Receiving goes on.
    SQE = 5
    #: Failed or stopped. Requests are flushed.
    ERR = 6
    #: The device cannot tell.
    UNKNOWN = 7


@dataclass(frozen=True, slots=True, kw_only=True)
class QueuePairAttributes:
    """What :meth:`QueuePair.query` reports. What the type or state lacks is usually zero."""

    #: The state, as the device has it.
    state: QueuePairState
    #: The device's port, counted from 1.
    port: int
    #: What the peer may do through this queue pair (RC and UC).
    access: Access
    #: What a datagram must carry to be received (UD).
    qkey: int
    #: The path's MTU, in bytes.
    mtu: int
    #: The number of the peer's queue pair (RC and UC).
    peer_qp_number: int
    #: The packet sequence number for sending.
    send_psn: int
    #: The packet sequence number for receiving.
    receive_psn: int
    #: How many READs and atomics this side may have in flight.
    reads: int
    #: How many the peer may have in flight.
    peer_reads: int
    #: The wait for an acknowledgement is 4.096 µs times two to this power, or for ever with 0.
    timeout: int
    #: How often an unacknowledged packet is sent again.
    retry: int
    #: How often to resend when the peer has no receive; 7 is for ever.
    rnr_retry: int
    #: The peer's delay when no receive is posted here, as a 5-bit code.
    rnr_timer: int


class QueueStates(Resource):
    """The part of ``QueuePair`` that takes it through its states."""

    context: Context
    type: QueuePairType
    _pointer: Any

    def query(self) -> QueuePairAttributes:
        """Ask the device for the state and attributes."""
        self._check_open()
        ffi, verbs, _ = load()
        raw, unused = ffi.new("struct ibv_qp_attr *"), ffi.new("struct ibv_qp_init_attr *")
        if code := verbs.ibv_query_qp(self._pointer, raw, sum(_MASKS.values()), unused):
            raise failed(f"ibv_query_qp on {self.context.name}", code)
        return QueuePairAttributes(
            state=QueuePairState(raw.qp_state),
            port=raw.port_num,
            access=Access(raw.qp_access_flags & (~Access.NONE).value),
            qkey=raw.qkey,
            mtu=MTUS[raw.path_mtu - 1] if 1 <= raw.path_mtu <= len(MTUS) else 0,
            peer_qp_number=raw.dest_qp_num,
            send_psn=raw.sq_psn,
            receive_psn=raw.rq_psn,
            reads=raw.max_rd_atomic,
            peer_reads=raw.max_dest_rd_atomic,
            timeout=raw.timeout,
            retry=raw.retry_cnt,
            rnr_retry=raw.rnr_retry,
            rnr_timer=raw.min_rnr_timer,
        )

    def to_init(
        self, port: int = 1, access: Access = Access.NONE, *, qkey: int = 0, pkey_index: int = 0
    ) -> None:
        """Go to INIT, where receives can be posted.

        :param access: what the peer may do through this queue pair (RC and UC)
        :param qkey: what a datagram must carry to be received (UD)
        :raises UnsupportedError: on iWARP, where only a :class:`CmId` can connect a queue pair
        """
        self._expect("to_init", QueuePairState.RESET, QueuePairState.INIT)
        self.context.query_port(port, gids=False)  # This raises if there is no such port.
        members = {"port_num": port, "pkey_index": unsigned("pkey_index", pkey_index, 16)}
        if self.type is QueuePairType.UD:
            members["qkey"] = unsigned("qkey", qkey, 32)
        else:
            members["qp_access_flags"] = access.value
        if code := self._try_modify(qp_state=QueuePairState.INIT, **members):
            remedy = {
                errno.EINVAL: f"the device refused pkey_index {pkey_index} or access {access.name}",
                errno.EPERM: f"qkey {qkey:#x} has its top bit set, which needs CAP_NET_RAW",
            }.get(code)
            raise failed(f"ibv_modify_qp to INIT on {self.context.name}", code, remedy)

    def to_rtr(
        self,
        peer: Endpoint | None = None,
        *,
        port: int | None = None,
        gid_index: int | None = None,
        mtu: int | None = None,
        reads: int = 1,
        rnr_timer: int = 12,
        hop_limit: int = address_vector.HOP_LIMIT,
        service_level: int = 0,
        traffic_class: int = 0,
    ) -> None:
        """Become ready to receive. UD takes no arguments.

        :param peer: the other queue pair, as its side described it
        :param port: by default, the one given to :meth:`to_init`
        :param gid_index: the local GID; ``None`` routes by LID, which only InfiniBand can
        :param mtu: in bytes; by default the smaller of the port's and the peer's
        :param reads: how many READs and atomics the peer may have in flight (RC)
        :param rnr_timer: the peer's delay when no receive is posted, as a code; 12 is 0.64 ms
        :param hop_limit: the packets' time to live, when routed by GID
        :param service_level: InfiniBand's service level, from 0 to 15
        :param traffic_class: the header's traffic class, which on RoCE v2 holds the DSCP
        """
        current = self._expect("to_rtr", QueuePairState.INIT)
        if (peer is None) != (self.type is QueuePairType.UD):
            raise ValueError("to_rtr: RC and UC need a peer, and UD takes one with each SEND")
        if peer is None:
            self._modify(qp_state=QueuePairState.RTR)
            return
        info = self.context.query_port(current.port if port is None else port)
        if info.number != current.port:
            raise ValueError(f"port is {port}, but to_init chose port {current.port}")
        mtu = min(info.mtu, peer.mtu) if mtu is None else mtu
        if mtu not in MTUS or mtu > info.mtu:
            raise ValueError(
                f"mtu must be one of {tuple(each for each in MTUS if each <= info.mtu)} on "
                f"{self.context.name} port {info.number}, not {mtu}"
            )
        members: dict[str, Any] = {
            "path_mtu": MTUS.index(mtu) + 1,
            "dest_qp_num": peer.qp_number,
            "rq_psn": peer.psn,
            "ah_attr": address_vector.build(
                self.context,
                info,
                lid=peer.lid,
                gid=peer.gid,
                gid_index=gid_index,
                hop_limit=hop_limit,
                service_level=service_level,
                traffic_class=traffic_class,
            ),
        }
        if self.type is QueuePairType.RC:
            members["max_dest_rd_atomic"] = self._checked_reads(reads, "max_qp_rd_atom")
            members["min_rnr_timer"] = unsigned("rnr_timer", rnr_timer, 5)
        if code := self._try_modify(qp_state=QueuePairState.RTR, **members):
            remedy = address_vector.diagnose(code, peer.lid, peer.gid, gid_index)
            raise failed(f"ibv_modify_qp to RTR on {self.context.name}", code, remedy)

    def to_rts(
        self, psn: int = 0, *, reads: int = 1, timeout: int = 14, retry: int = 7, rnr_retry: int = 7
    ) -> None:
        """Become ready to send. The keywords apply to RC only.

        :param psn: the first sequence number, as the peer was told
        :param reads: how many READs and atomics this side may have in flight
        :param timeout: the wait for an acknowledgement is 4.096 µs times two to this power
        :param retry: how often to resend a packet that is not acknowledged, up to 7
        :param rnr_retry: how often to resend when the peer has no receive; 7 is for ever
        """
        self._expect("to_rts", QueuePairState.RTR)
        members = {"sq_psn": unsigned("psn", psn, 24)}
        if self.type is QueuePairType.RC:
            members["max_rd_atomic"] = self._checked_reads(reads, "max_qp_init_rd_atom")
            members["timeout"] = unsigned("timeout", timeout, 5)
            members["retry_cnt"] = unsigned("retry", retry, 3)
            members["rnr_retry"] = unsigned("rnr_retry", rnr_retry, 3)
        self._modify(qp_state=QueuePairState.RTS, **members)

    def to_error(self) -> None:
        """Stop all traffic and flush what is posted."""
        self._modify(qp_state=QueuePairState.ERR)

    def set_min_rnr_timer(self, code: int) -> None:
        """Set how long the peer waits to resend when no receive is posted, as a 5-bit code."""
        self._modify(min_rnr_timer=unsigned("code", code, 5))

    def _expect(self, call: str, *states: QueuePairState) -> QueuePairAttributes:
        if self.context.is_iwarp:
            raise UnsupportedError(
                errno.EOPNOTSUPP,
                f"{call}: {self.context.name} is iWARP, where only the connection manager "
                f"can connect a queue pair",
            )
        current = self.query()
        if current.state not in states:
            raise ValueError(
                f"{call}: the state is {current.state.name}, and must be {states[0].name}; "
                f"the order is RESET, INIT, RTR, RTS"
            )
        return current

    def _checked_reads(self, reads: int, limit: str) -> int:
        most = min(getattr(self.context._raw_device(), limit), 255)
        if not 0 <= reads <= most:
            raise ValueError(f"reads must be from 0 to {most} on {self.context.name}, not {reads}")
        return reads

    def _modify(self, **members: Any) -> None:
        if code := self._try_modify(**members):
            values = ", ".join(f"{k}={getattr(v, 'name', v)}" for k, v in members.items())
            raise failed(f"ibv_modify_qp of {values} on {self.context.name}", code)

    def _try_modify(self, **members: Any) -> int:
        """Set these members of ``struct ibv_qp_attr``, and return an errno or 0."""
        self._check_open()
        ffi, verbs, _ = load()
        attributes = ffi.new("struct ibv_qp_attr *", members)
        mask = sum(_MASKS[member] for member in members)
        return abs(int(verbs.ibv_modify_qp(self._pointer, attributes, mask)))
