"""Queue pairs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .completion_queue import CompletionQueue
from .failures import pinning_failed
from .fast_path import FastPath
from .library import load
from .protection_domain import ProtectionDomain
from .queue_states import QueuePairType as QueuePairType
from .queue_states import QueueStates

if TYPE_CHECKING:
    from .cm_id import CmId


class QueuePair(QueueStates):
    """A send queue and a receive queue."""

    def __init__(
        self,
        domain: ProtectionDomain,
        send_cq: CompletionQueue,
        receive_cq: CompletionQueue | None = None,
        *,
        cm_id: CmId | None = None,
        type: QueuePairType = QueuePairType.RC,
        send_depth: int = 64,
        receive_depth: int = 64,
        elements: int = 1,
        max_inline: int = 0,
    ) -> None:
        ffi, verbs, cm = load()
        receive_cq = receive_cq or send_cq
        self.context = context = domain.context
        self.type = QueuePairType(type)
        self._cm_id = cm_id
        self._fast: FastPath | None = None
        parts = [part for part in (send_cq, receive_cq, domain, cm_id) if part is not None]
        with self._creating(*parts):
            if not context == send_cq.context == receive_cq.context or (
                cm_id is not None and cm_id.context != context
            ):
                raise ValueError(f"the domain is on {context.name}, and the rest is not")
            attributes = ffi.new("struct ibv_qp_init_attr *")
            attributes.send_cq, attributes.recv_cq = send_cq._pointer, receive_cq._pointer
            attributes.cap = (send_depth, receive_depth, elements, elements, max_inline)
            attributes.qp_type = self.type
            if cm_id is None:
                self._pointer = verbs.ibv_create_qp(domain._pointer, attributes)
            elif cm_id._pointer.qp:
                raise ValueError("the CM id already has a queue pair")
            else:
                cm.rdma_create_qp(cm_id._pointer, domain._pointer, attributes)
                self._pointer = cm_id._pointer.qp
            if not self._pointer:
                raise pinning_failed(f"ibv_create_qp on {context.name}", ffi.errno)
        self.number: int = self._pointer.qp_num
        self.elements = elements
        self.max_inline: int = attributes.cap.max_inline_data

    def close(self) -> None:
        if self._fast is not None:
            self._fast.disable(self._refuse)
        super().close()

    def _fast_path(self) -> FastPath:
        if self._fast is None:
            self._fast = FastPath(self.context, self._pointer, self.elements, self.max_inline)
        return self._fast

    def _destroy(self) -> None:
        if self._cm_id is None:
            load().verbs.ibv_destroy_qp(self._pointer)
        else:
            load().cm.rdma_destroy_qp(self._cm_id._pointer)
