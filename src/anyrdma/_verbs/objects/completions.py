"""What a completion queue reports."""

import enum
from dataclasses import dataclass
from typing import Self

from ..._model.completions import WorkStatus
from ..._model.errors import WorkError


class Opcode(enum.IntEnum):
    """What has completed. Names and values are those of ``enum ibv_wc_opcode``."""

    SEND = 0
    RDMA_WRITE = 1
    RDMA_READ = 2
    COMP_SWAP = 3
    FETCH_ADD = 4
    BIND_MW = 5
    LOCAL_INV = 6
    RECV = 128
    RECV_RDMA_WITH_IMM = 129


class CompletionFlags(enum.IntFlag):
    """``enum ibv_wc_flags``."""

    GRH = 1
    WITH_IMM = 2
    IP_CSUM_OK = 4
    WITH_INV = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """The outcome of one request. If it failed, the members from ``byte_length`` on are unset."""

    wr_id: int
    status: WorkStatus
    opcode: Opcode
    qp_number: int
    vendor_error: int = 0
    #: Of a receive, a READ or an atomic. On UD it includes the 40 bytes of routing header.
    byte_length: int = 0
    flags: CompletionFlags = CompletionFlags(0)  # noqa: RUF009 (it is immutable)
    #: In host order.
    immediate: int | None = None
    #: The key of the window that the peer's SEND revoked.
    invalidated_rkey: int | None = None
    #: The sender of a datagram.
    source_qp: int = 0
    source_lid: int = 0
    #: From a queue that was made with ``timestamps``.
    timestamp: int | None = None

    def check(self) -> Self:
        """Return the completion if it succeeded, or else raise ``WorkError``."""
        if self.status:
            raise WorkError(
                f"{self.opcode.name} {self.wr_id} on queue pair {self.qp_number} failed with "
                f"{self.status.name}: {self.status.explanation}",
                self.status,
            )
        return self
