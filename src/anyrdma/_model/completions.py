"""How work ends."""

import enum
from dataclasses import KW_ONLY, InitVar, dataclass


class WorkStatus(enum.IntEnum):
    """The status of a completion. Names and values are those of ``enum ibv_wc_status``."""

    #: The request succeeded.
    SUCCESS = 0
    #: The message does not fit its local buffer.
    LOC_LEN_ERR = 1
    #: The local queue pair refused the request.
    LOC_QP_OP_ERR = 2
    #: A local end-to-end context refused the request. Reliable datagrams only.
    LOC_EEC_OP_ERR = 3
    #: The local memory is not registered for this use.
    LOC_PROT_ERR = 4
    #: The request was abandoned, because the connection ended.
    WR_FLUSH_ERR = 5
    #: A memory window could not be bound.
    MW_BIND_ERR = 6
    #: The peer's response made no sense.
    BAD_RESP_ERR = 7
    #: The peer's WRITE with immediate was refused here.
    LOC_ACCESS_ERR = 8
    #: The peer found the request invalid.
    REM_INV_REQ_ERR = 9
    #: The peer refused access to its memory.
    REM_ACCESS_ERR = 10
    #: The peer could not carry out the request.
    REM_OP_ERR = 11
    #: The peer did not answer.
    RETRY_EXC_ERR = 12
    #: The peer had no receive posted.
    RNR_RETRY_EXC_ERR = 13
    #: The request named the wrong reliable datagram domain.
    LOC_RDD_VIOL_ERR = 14
    #: The peer found a reliable datagram invalid.
    REM_INV_RD_REQ_ERR = 15
    #: The peer aborted the operation.
    REM_ABORT_ERR = 16
    #: There is no such end-to-end context. Reliable datagrams only.
    INV_EECN_ERR = 17
    #: An end-to-end context is in the wrong state. Reliable datagrams only.
    INV_EEC_STATE_ERR = 18
    #: The device has failed.
    FATAL_ERR = 19
    #: The peer's response came too late.
    RESP_TIMEOUT_ERR = 20
    #: Any other fault, including those that have no name here.
    GENERAL_ERR = 21
    #: Tag matching failed.
    TM_ERR = 22
    #: Tag matching left a rendezvous for software to finish.
    TM_RNDV_INCOMPLETE = 23

    @classmethod
    def _missing_(cls, value: object) -> "WorkStatus | None":
        # A newer rdma-core may report a status that has no name here.
        return cls.GENERAL_ERR if isinstance(value, int) else None

    @property
    def explanation(self) -> str:
        """What the status means, and what usually causes it."""
        return _EXPLANATIONS.get(self, "the device reported a fault; see the kernel log")


_EXPLANATIONS = {
    WorkStatus.SUCCESS: "the request succeeded",
    WorkStatus.LOC_LEN_ERR: (
        "the message does not fit; usually the peer sent more than the posted receive holds"
    ),
    WorkStatus.LOC_QP_OP_ERR: (
        "the local queue pair refused the request; usually the device lacks this operation, "
        "or the peer sent more than the posted receive holds"
    ),
    WorkStatus.LOC_PROT_ERR: (
        "the local memory may not be used this way; usually its region is closed, "
        "belongs to another domain or is read-only"
    ),
    WorkStatus.WR_FLUSH_ERR: (
        "the request was abandoned because the connection ended; "
        "usually the peer disconnected or an earlier request failed"
    ),
    WorkStatus.MW_BIND_ERR: (
        "the memory window could not be bound; usually its region lacks the right to bind"
    ),
    WorkStatus.BAD_RESP_ERR: (
        "the peer's response made no sense; usually the two ends disagree on sequence numbers"
    ),
    WorkStatus.LOC_ACCESS_ERR: (
        "the peer's WRITE with immediate was refused; usually it used a wrong key or range"
    ),
    WorkStatus.REM_INV_REQ_ERR: (
        "the peer found the request invalid; usually a SEND is longer than the receive that "
        "it met, an atomic is misaligned, or too many READs are in flight"
    ),
    WorkStatus.REM_ACCESS_ERR: (
        "the peer refused access to its memory; usually the key is wrong or revoked, the range "
        "lies outside the region, or the region lacks the remote right (see Access)"
    ),
    WorkStatus.REM_OP_ERR: (
        "the peer could not carry out the request; usually the receive that it posted is faulty"
    ),
    WorkStatus.RETRY_EXC_ERR: (
        "the peer did not answer; usually it has gone, the link is down, or the two ends "
        "disagree on GID or MTU"
    ),
    WorkStatus.RNR_RETRY_EXC_ERR: (
        "the peer had no receive posted; it must post one before this side sends"
    ),
    WorkStatus.REM_ABORT_ERR: "the peer aborted the operation; usually it is shutting down",
    WorkStatus.RESP_TIMEOUT_ERR: (
        "the peer's response came too late; usually it has gone or the link is down"
    ),
}


@dataclass(frozen=True, slots=True)
class WorkCompletion:
    """The result of a request, or of several that ran as one."""

    #: The bytes moved, in total.
    byte_length: int
    #: The immediate data that a receive got, if any. Of several receives, the last one's.
    immediate: int | None = None
    #: Whether a WRITE with immediate consumed the receive, leaving its buffer untouched.
    is_write: bool = False


@dataclass(frozen=True)
class Message:
    """What :meth:`Connection.receive` returns."""

    #: The bytes that were sent. Empty for a WRITE, whose bytes are in the region that it named.
    data: bytes
    #: The immediate data, if any.
    immediate: int | None = None
    #: Whether this announces a WRITE with immediate.
    is_write: bool = False
    _: KW_ONLY
    # It is no field, so that a message compares, matches and unpacks by the three above.
    _written: InitVar[int] = 0

    def __post_init__(self, _written: int) -> None:
        vars(self)["_written"] = _written

    @property
    def byte_length(self) -> int:
        """How many bytes the peer sent, or its WRITE placed. Comparisons leave this out."""
        return int(vars(self)["_written"]) if self.is_write else len(self.data)
