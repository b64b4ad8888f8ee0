"""Posting a receive, to a queue pair or to a shared queue, and shared queues themselves."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..._util.fields import unsigned
from . import abi
from .completions import Opcode
from .failures import failed, pinning_failed, post_failed
from .ledger import Entry, Ledger
from .library import load
from .protection_domain import LocalMemory, ProtectionDomain, Span, element_array, spans_of
from .resource import Resource, check_destroyed


def post_receive(
    call: str,
    post: Callable[[Any, Any], int],
    ledger: Ledger,
    domain: ProtectionDomain,
    spans: Sequence[Span],
    wr_id: int,
) -> None:
    ffi = load().ffi
    call = f"{call} on {domain.context.name}"
    elements = element_array(spans, domain)
    tokens = ledger.add(call, [Entry(wr_id, Opcode.RECV, tuple(span.region for span in spans))])
    request = ffi.new("struct ibv_recv_wr *", (tokens[0], ffi.NULL, elements, len(elements)))
    if code := post(request, ffi.new("struct ibv_recv_wr **")):
        error = post_failed(call, code, ffi.errno)
        ledger.drop(tokens)
        raise error


class SharedReceiveQueue(Resource):
    """Receives for several queue pairs. Each completes on the queue of the one that took it."""

    def __init__(self, domain: ProtectionDomain, depth: int, *, elements: int = 1) -> None:
        ffi, verbs, _ = load()
        #: The domain of the memory that its receives may name.
        self.domain = domain
        #: The device.
        self.context = domain.context
        attributes = ffi.new("struct ibv_srq_init_attr *")
        depth, elements = unsigned("depth", depth, 31), unsigned("elements", elements, 31)
        attributes.attr = (depth, elements, 0)
        with self._creating(domain):
            self._pointer = verbs.ibv_create_srq(domain._pointer, attributes)
            if not self._pointer:
                call = f"ibv_create_srq of {depth} receives on {self.context.name}"
                raise pinning_failed(call, ffi.errno, "check depth and elements against the limits")
        #: How many receives can be outstanding.
        self.depth = depth
        #: The most spans in one receive.
        self.elements = elements
        self._receives = Ledger(depth, ordered=False)

    def post_receive(self, into: LocalMemory = (), *, wr_id: int = 0) -> None:
        """Offer memory for one message. ``wr_id`` comes back in its completion."""
        self._check_open()
        spans = spans_of(into, self.domain, self.elements, writes=True)
        post = partial(self.context._pointer.ops.post_srq_recv, self._pointer)
        post_receive("ibv_post_srq_recv", post, self._receives, self.domain, spans, wr_id)

    def set_limit(self, limit: int) -> None:
        """Ask for one :attr:`~AsyncEventType.SRQ_LIMIT_REACHED` when fewer receives remain."""
        self._check_open()
        if not 0 <= limit <= self.depth:
            raise ValueError(f"limit must be from 0 to the depth, {self.depth}, not {limit}")
        ffi, verbs, _ = load()
        attributes = ffi.new("struct ibv_srq_attr *", {"srq_limit": limit})
        if code := verbs.ibv_modify_srq(self._pointer, attributes, abi.IBV_SRQ_LIMIT):
            raise failed(f"ibv_modify_srq on {self.context.name}", code)

    def _destroy(self) -> None:
        check_destroyed("ibv_destroy_srq", load().verbs.ibv_destroy_srq(self._pointer))
        self._receives.clear()
