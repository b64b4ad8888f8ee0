"""Queue pairs."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

from ..._model.errors import RdmaError
from ..._util.fields import unsigned
from . import abi
from . import extended as extended_api
from .completion_queue import CompletionQueue
from .connection_manager import CmId
from .data_path import Poster
from .failures import pinning_failed, post_failed
from .ledger import Ledger
from .library import load
from .memory_window import MemoryWindow
from .protection_domain import LocalMemory, ProtectionDomain, spans_of
from .queue_states import QueuePairState, QueuePairType
from .receiving import SharedReceiveQueue, post_receive
from .resource import check_destroyed, hold, release
from .sending import Request, Sender, SendTarget

# If ibv_wr_complete fails with one of these, it has posted nothing.
_REFUSALS = (errno.EINVAL, errno.ENOMEM, errno.ENOSPC, errno.EOPNOTSUPP)


class QueuePair(SendTarget, Sender):
    """A send queue and a receive queue.

    With a ``cm_id`` the connection manager takes it through its states. Without one, call
    :meth:`to_init`, :meth:`to_rtr` and :meth:`to_rts`. Closing it discards unpolled completions.

    A request's ``wr_id`` comes back in its completion. One that is not ``signalled`` has a
    completion only if it fails, and keeps its slot and memory until a later one is polled.
    ``fence`` makes it wait for earlier READs and atomics. Posting to a full queue raises
    :exc:`~anyrdma.RdmaError`. Local memory is a :class:`MemoryRegion`, a :class:`Span`, or a
    sequence of either.

    :param receive_cq: by default, ``send_cq``
    :param srq: where receives come from, instead of a queue of its own
    :param elements: the most spans in one request
    :param max_inline: the most plain bytes in one request; the device may allow more, or none
    :param extended: post through ``ibv_wr_*``
    """

    def __init__(
        self,
        domain: ProtectionDomain,
        send_cq: CompletionQueue,
        receive_cq: CompletionQueue | None = None,
        *,
        cm_id: CmId | None = None,
        type: QueuePairType = QueuePairType.RC,
        srq: SharedReceiveQueue | None = None,
        send_depth: int = 64,
        receive_depth: int = 64,
        elements: int = 1,
        max_inline: int = 0,
        extended: bool = False,
    ) -> None:
        ffi = load().ffi
        #: The domain of the memory that its requests may name.
        self.domain = domain
        #: The device.
        self.context = domain.context
        #: The service that it gives.
        self.type = QueuePairType(type)
        #: Where all requests but receives complete.
        self.send_cq = send_cq
        #: Where receives complete.
        self.receive_cq = receive_cq or send_cq
        #: The shared queue that its receives come from, if any.
        self.srq = srq
        #: How many requests, other than receives, can be outstanding.
        self.send_depth = unsigned("send_depth", send_depth, 31)
        #: How many receives can be outstanding; 0 with an ``srq``.
        self.receive_depth = 0 if srq else unsigned("receive_depth", receive_depth, 31)
        #: The most spans in one request.
        self.elements = unsigned("elements", elements, 31)
        self._cm_id = cm_id
        self._poster: Poster | None = None
        self._sends = Ledger(self.send_depth, ordered=True)
        self._receives = Ledger(self.receive_depth, ordered=False)
        parts = [part for part in (send_cq, self.receive_cq, srq, domain, cm_id) if part]
        with self._creating(*parts):
            if any(part.context != self.context for part in parts):
                raise ValueError(
                    f"the domain is on {self.context.name}, and the connection or one of its "
                    f"queues is not; make them all on one device"
                )
            # This begins with the members of ibv_qp_init_attr, so it serves for both calls.
            attributes = ffi.new("struct ibv_qp_init_attr_ex *")
            attributes.send_cq, attributes.recv_cq = send_cq._pointer, self.receive_cq._pointer
            attributes.srq = srq._pointer if srq else ffi.NULL
            attributes.qp_type = self.type
            inline = unsigned("max_inline", max_inline, 31)
            slots = self.send_depth * self.context._vendor.slots_per_request
            attributes.cap = (slots, self.receive_depth, elements, elements, inline)
            if extended:
                attributes.comp_mask = abi.IBV_QP_INIT_ATTR_PD | abi.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
                attributes.pd = domain._pointer
                attributes.send_ops_flags = extended_api.send_operations(self.context, self.type)
            self._pointer = self._create(attributes)
        #: What the peer and completions know it by.
        self.number: int = self._pointer.qp_num
        ignored = self.context._vendor.ignores_inline
        #: The most plain bytes in one request, as the device granted.
        self.max_inline: int = 0 if ignored else attributes.cap.max_inline_data
        self._operations: int = attributes.send_ops_flags
        self._extended = load().verbs.ibv_qp_to_qp_ex(self._pointer) if extended else None

    def post_receive(self, into: LocalMemory = (), *, wr_id: int = 0) -> None:
        """Offer memory for one message. On UD its first 40 bytes take the routing header."""
        self._check_open()
        if self.srq is not None:
            raise ValueError("post_receive: this queue pair has an SRQ; post to that")
        self._require("post_receive", QueuePairState.INIT)
        spans = spans_of(into, self.domain, self.elements, writes=True)
        post = partial(self.context._pointer.ops.post_recv, self._pointer)
        post_receive("ibv_post_recv", post, self._receives, self.domain, spans, wr_id)

    @contextmanager
    def batch(self) -> Iterator[SendBatch]:
        """Collect requests, and post them in one call unless the block raises.

        If the device refuses one, those before it may have been posted.
        """
        batch = SendBatch(self)
        try:
            yield batch
        finally:
            requests, batch._requests = batch._requests, None
        if requests:
            self._post(requests)

    def to_reset(self) -> None:
        """Go back to RESET, and discard what is posted or unpolled."""
        self._save_shared_receives()
        self._modify(qp_state=QueuePairState.RESET)
        self._sends.clear()
        self._receives.clear()

    def close(self) -> None:
        """Stop all traffic, and discard what is posted or unpolled.

        While a window is bound through it, it is flushed instead, and destroyed after the window.
        """
        if self._poster is not None:
            self._poster.disable(self._refuse)
        self._save_shared_receives()
        if self._children:
            # A bound window puts off the destruction, but traffic must stop now.
            self._halt()
            # The device will run no more binds. An unpolled one would hold the window that holds
            # this queue pair, and neither would ever be destroyed.
            self._sends.release_all(MemoryWindow)
        super().close()

    @property
    def _queue_pair(self) -> QueuePair:
        return self

    def _provider_poster(self) -> Poster:
        """Return the provider's way to post, which cannot be mixed with the public one."""
        address = load().address_of(self._pointer)
        self._poster = Poster(self.domain, address, self.elements, self.max_inline)
        return self._poster

    def _create(self, attributes: Any) -> Any:
        ffi, verbs, cm = load()
        plain = ffi.cast("struct ibv_qp_init_attr *", attributes)
        create = attributes.comp_mask and extended_api.operation(self.context, "create_qp_ex")
        if self._cm_id is None:
            call = "ibv_create_qp"
            if create:
                pointer = create(self.context._pointer, attributes)
            else:
                pointer = verbs.ibv_create_qp(self.domain._pointer, plain)
        else:
            call, cm_id = "rdma_create_qp", self._cm_id._pointer
            if cm_id.qp:
                raise ValueError("the CM id already has a queue pair")
            if self.type is not QueuePairType.RC:
                raise ValueError(f"a CM id takes an RC queue pair, not {self.type.name}")
            if create:
                cm.rdma_create_qp_ex(cm_id, attributes)
            else:
                cm.rdma_create_qp(cm_id, self.domain._pointer, plain)
            pointer = cm_id.qp
        if not pointer:
            raise pinning_failed(
                f"{call} on {self.context.name}",
                ffi.errno,
                f"try smaller depths or fewer elements, and check that the device has "
                f"{self.type.name} and {attributes.cap.max_inline_data} inline bytes",
            )
        return pointer

    def _require(self, call: str, state: QueuePairState) -> None:
        # Some drivers would queue the request and fail. On iWARP only the kernel knows the state.
        if self._pointer.state < state and not self.context.is_iwarp:
            current = QueuePairState(self._pointer.state).name
            raise ValueError(f"{call}: the state is {current}, and must have reached {state.name}")

    def _submit(self, request: Request) -> None:
        self._post([request])

    def _post(self, requests: Sequence[Request]) -> None:
        self._check_open()
        self._require("posting", QueuePairState.RTS)
        ffi = load().ffi
        raws = [raw for request in requests for raw in request.raws]
        extended = all(extended_api.can_post(self.context, raw, self._operations) for raw in raws)
        call = f"{'ibv_wr_complete' if extended else 'ibv_post_send'} on {self.context.name}"
        tokens = self._sends.add(call, [request.entry for request in requests])
        for request, token in zip(requests, tokens, strict=True):
            for raw in request.raws:
                raw.wr_id = token
            if request.prepare is not None:
                self._sends.on_success(token, request.prepare())
        if extended:
            code = extended_api.post(self._extended, raws, self.type is QueuePairType.UD)
            # Any other failure is the doorbell's, and the requests are queued by then.
            posted = 0 if abs(code) in _REFUSALS else len(raws)
        else:
            for raw, following in pairwise(raws):
                raw.next = following
            refused = ffi.new("struct ibv_send_wr **")
            code = self.context._pointer.ops.post_send(self._pointer, raws[0], refused)
            posted = raws.index(refused[0]) if code and refused[0] else len(raws)
        posted -= sum(request.guard in raws[:posted] for request in requests if request.guard)
        for request in requests[:posted]:
            if request.window is not None:
                # The driver names the window by this key in the next bind, and never updates it.
                request.window._pointer.rkey = request.window.rkey
        if code:
            error = post_failed(call, code, ffi.errno)
            self._sends.drop(tokens[posted:])
            for request in requests[posted:]:
                if request.window is not None:
                    request.window.rkey = request.window._pointer.rkey
            raise error

    def _save_shared_receives(self) -> None:
        # Hardware erases our unpolled completions, and the SRQ would never get those slots back.
        if self.srq is not None and not self.receive_cq.closed:
            with suppress(RdmaError):
                self._modify(qp_state=QueuePairState.ERR)
                self.receive_cq._set_aside()

    def _flush(self) -> None:
        """Move to ERR, as long as the C object exists, even after closing."""
        ffi, verbs, _ = load()
        attributes = ffi.new("struct ibv_qp_attr *", {"qp_state": QueuePairState.ERR})
        code = verbs.ibv_modify_qp(self._pointer, attributes, abi.IBV_QP_STATE)
        check_destroyed("ibv_modify_qp to ERR", code)

    def _halt(self) -> None:
        """Stop the device from using any posted buffer, if need be at the cost of the domain."""
        with suppress(RdmaError), self.domain._condemning_on_failure():
            self._flush()

    def _disable(self) -> None:
        # Holding it keeps another thread from destroying it meanwhile, and fails if it is closed.
        with suppress(RdmaError):
            hold([self])
            try:
                self._flush()
            finally:
                release([self])

    def _destroy(self) -> None:
        try:
            # rdma_destroy_qp makes this same call, and discards its result.
            check_destroyed("ibv_destroy_qp", load().verbs.ibv_destroy_qp(self._pointer))
        except RdmaError:
            self._halt()
            raise
        if self._cm_id is not None:
            self._cm_id._pointer.qp = load().ffi.NULL
        self._sends.clear()
        self._receives.clear()


class SendBatch(Sender):
    """Requests that are posted together at the end of :meth:`QueuePair.batch`.

    Its methods are the queue pair's, whose description explains their common arguments.
    """

    def __init__(self, queue_pair: QueuePair) -> None:
        self._target = queue_pair
        self._requests: list[Request] | None = []

    @property
    def _queue_pair(self) -> QueuePair:
        return self._target

    def _submit(self, request: Request) -> None:
        if self._requests is None:
            raise ValueError("the batch has ended; add requests inside its `with` block")
        self._requests.append(request)
