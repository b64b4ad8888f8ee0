"""Shared receive queues."""

from functools import partial

from ..._util.fields import unsigned
from . import abi, receiving
from .failures import failed, pinning_failed
from .ledger import Ledger
from .library import load
from .local_memory import Memory, spans_of
from .protection_domain import ProtectionDomain
from .resource import Resource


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

    def post_receive(self, into: Memory = (), *, wr_id: int = 0) -> None:
        """Offer memory for one message. ``wr_id`` comes back in its completion."""
        self._check_open()
        spans = spans_of(into, self.domain, self.elements, writes=True)
        post = partial(self.context._pointer.ops.post_srq_recv, self._pointer)
        receiving.post_receive("ibv_post_srq_recv", post, self._receives, self.domain, spans, wr_id)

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
        load().verbs.ibv_destroy_srq(self._pointer)
        self._receives.clear()
