"""A queue pair that forgives nothing that hardware does not."""

import errno
from collections import deque
from functools import partial

from anyrdma import Access, WorkStatus
from anyrdma._model.addresses import MTUS
from anyrdma._verbs.objects import abi
from anyrdma._verbs.objects.queue_states import QueuePairState

from .memory import gather, spans_of
from .responder import respond
from .work import ATOMICS, COMPLETES_AS, Work

# What a completion holds where the man pages promise nothing.
_JUNK = 0xDEAD
#: A failed completion's ``vendor_err`` is this plus its status.
VENDOR_ERROR = 0x80


class QueuePair:
    def __init__(self, adapter, pointer, size, send_cq, receive_cq, async_events):
        self.adapter, self.pointer, self.size = adapter, pointer, size
        self.send_cq, self.receive_cq = send_cq, receive_cq
        self.domain, self.number = pointer.pd, pointer.qp_num
        self.state = QueuePairState.RESET
        #: The members of ``struct ibv_qp_attr`` that have been set.
        self.attributes = {}
        #: With the connection manager, what to call as each request arrives.
        self.on_traffic = None
        #: On iWARP the accepting side must first hear from the other.
        self.has_turn = True
        self.receives = deque()
        self.unsent, self.unacknowledged = deque(), deque()
        # A slot of either queue is free only once a completion has been polled.
        self._send_slots = deque()
        self._receive_slots = 0
        self._unsignalled = 0
        self._async_events = async_events

    @property
    def peer(self):
        return self.adapter.cable.ends.get(self.attributes.get("dest_qp_num"))

    @property
    def broken(self):
        return self.state is QueuePairState.ERR

    def enter(self, state, **attributes):
        self.state = self.pointer.state = state
        self.attributes |= attributes
        self._wake_peer()

    def fail(self, event=None):
        """Go to the error state, and flush what is posted."""
        if event is not None:
            self.raise_event(event)
        self.state = QueuePairState.ERR
        for queue in self.unacknowledged, self.unsent:
            while queue:
                self._complete_send(queue.popleft(), WorkStatus.WR_FLUSH_ERR)
        # The failure is what causes the flush, so its completion cannot show later.
        if self.receives and self.send_cq is not self.receive_cq:
            self.send_cq.land()
        while self.receives:
            self.complete_receive(self.receives.popleft()[0], WorkStatus.WR_FLUSH_ERR)

    def raise_event(self, event):
        self._async_events.put((self.pointer, event))

    def destroy(self):
        self.state = QueuePairState.ERR
        del self.adapter.cable.ends[self.number]
        self.send_cq.erase(self.number)
        self.receive_cq.erase(self.number)
        self._async_events.discard(lambda event: event[0] == self.pointer)
        # The connection manager's disconnection would beat the peer's retries, and flush it.
        if self.on_traffic is None:
            self._wake_peer()

    def uses(self, key):
        """Say whether the device may yet touch memory under this key."""
        lists = [spans for _, spans in self.receives]
        lists += [work.borrowed for work in (*self.unsent, *self.unacknowledged)]
        return any(length and each == key for spans in lists for _, length, each in spans)

    def _refuses_all(self, request, bad):
        if self.broken and (code := self.adapter.driver.post_when_broken):
            self.adapter.seen["post refused after the end"] += 1
            bad[0] = request
            return code
        return 0

    # Receiving

    def post_recv(self, request, bad):
        require = self.adapter.require
        if code := self._refuses_all(request, bad):
            return code
        while request:
            spans = spans_of(request)
            if not (
                require(self.state is not QueuePairState.RESET, "a receive was posted in RESET")
                and self._admits_spans(spans, self.size.receive_elements)
                and require(self._receive_slots < self.size.receive_depth, "RQ overrun")
            ):
                bad[0] = request
                return errno.ENOMEM
            self._receive_slots += 1
            self.receives.append((request.wr_id, spans))
            request = request.next
        if self.broken:
            self.fail()
        else:
            self._wake_peer()
        return 0

    def complete_receive(self, wr_id, status, **members):
        if status:
            members = self._failure(status, wrong_opcode=0)
        self.receive_cq.add(self._free_receive_slot, wr_id=wr_id, qp_num=self.number, **members)

    def _free_receive_slot(self):
        self._receive_slots -= 1

    def _wake_peer(self):
        if (peer := self.peer) is not None and peer.unsent:
            peer.advance()

    # Sending

    def post_send(self, request, bad):
        if code := self._refuses_all(request, bad):
            return code
        index = 0
        while request:
            work = Work(request, self.adapter.driver)
            if not self._admits(work, index):
                bad[0] = request
                return errno.ENOMEM
            if not work.fetches and self._may_touch(work):
                work.data = gather(work.spans)
            self._send_slots.append(work)
            self.adapter.seen["send queue full"] += len(self._send_slots) == self.size.send_depth
            self.unsent.append(work)
            if self.broken:
                self.fail()
            else:
                self.advance()
            request, index = request.next, index + 1
        return 0

    def advance(self):
        """Carry out and complete requests, as far as the cable and the peer allow."""
        cable, sent = self.adapter.cable, self.unacknowledged
        while True:
            while sent and not cable.holds_acknowledgements:
                work = sent.popleft()
                self._complete_send(work, work.status)
                if work.status or self._is_broken_read(work):
                    self.fail()
            if not self.unsent or cable.holds_requests or (sent and sent[-1].status):
                return
            work = self.unsent[0]
            work.status = self._transmit(work)
            if work.status is None:
                return
            sent.append(self.unsent.popleft())

    def _admits(self, work, index):
        adapter, require = self.adapter, self.adapter.require
        if index == adapter.refuse_at:
            adapter.seen["chain refused"] += 1
            return False
        if work.inline:
            adapter.inline_sizes.add(work.length)
            fits = work.length <= self.size.max_inline and not work.fetches
            if not require(fits, f"{work.length} bytes inline, with opcode {work.opcode}"):
                return False
        elements = self.size.send_elements
        if work.fetches:
            elements = min(elements, 1 if adapter.iwarp else adapter.limits.max_sge_rd)
        is_atomic = work.opcode in ATOMICS
        lacking = is_atomic and not adapter.has_atomics
        lacking |= work.immediate is not None and not adapter.has_immediates
        ready = self.broken or (self.state is QueuePairState.RTS and self.has_turn)
        return (
            require(ready, "sent before it was this side's turn")
            and require(work.opcode in COMPLETES_AS and not lacking, f"opcode {work.opcode}")
            and require(work.length == 8 or not is_atomic, f"an atomic of {work.length} bytes")
            and self._admits_spans(work.spans, elements)
            and require(len(self._send_slots) < self.size.send_depth, "SQ overrun")
        )

    def _admits_spans(self, spans, most):
        require = self.adapter.require
        if not (self.adapter.iwarp or self.adapter.driver.reads_first_element):
            require(all(length for _, length, _ in spans), "an empty element, which can mean 2 GiB")
        return require(len(spans) <= most, f"{len(spans)} elements, where {most} fit")

    def _may_touch(self, work):
        rights = Access.NONE
        if work.fetches:
            rights = Access.LOCAL_WRITE
            if self.adapter.iwarp and work.opcode not in ATOMICS:
                rights |= Access.REMOTE_WRITE
        return self.adapter.regions.allow(self.domain, work.borrowed, rights.value)

    def _transmit(self, work):
        """Return the request's status, or ``None`` if it has to wait for the peer."""
        adapter, peer, mine = self.adapter, self.peer, self.attributes
        if not self._may_touch(work):
            return WorkStatus.LOC_PROT_ERR
        if work.length > adapter.limits.max_msg_sz:
            return WorkStatus.LOC_LEN_ERR
        if peer is None or peer.broken:
            return WorkStatus.RETRY_EXC_ERR
        if peer.state < QueuePairState.RTR:
            return None
        theirs = peer.attributes
        if peer.peer is not self or mine["sq_psn"] != theirs["rq_psn"]:
            return WorkStatus.RETRY_EXC_ERR
        mtus = {MTUS[each["path_mtu"] - 1] for each in (mine, theirs)}
        if len(mtus) > 1 and work.length > min(mtus):
            return WorkStatus.REM_INV_REQ_ERR
        if work.fetches:
            depth, allowed = mine["max_rd_atomic"], theirs["max_dest_rd_atomic"]
            adapter.require(0 < depth <= allowed, f"{depth} READs at once, of {allowed} allowed")
        peer.has_turn = True
        if peer.on_traffic is not None:
            peer.on_traffic()
        return 0 if self._is_broken_read(work) else respond(peer, work)

    def _is_broken_read(self, work):
        return work.fetches and work.length == self.adapter.driver.broken_read

    def _complete_send(self, work, status):
        work.status = status
        self._unsignalled += 1
        if status:
            members = self._failure(status, wrong_opcode=abi.IBV_WC_RECV_RDMA_WITH_IMM)
        elif work.signalled:
            length = work.length if work.fetches else _JUNK
            members = {"opcode": COMPLETES_AS[work.opcode], "byte_len": length}
        else:
            return
        count, self._unsignalled = self._unsignalled, 0
        free = partial(self._free_send_slots, count)
        self.send_cq.add(free, wr_id=work.wr_id, qp_num=self.number, **members)

    def _free_send_slots(self, count):
        self.adapter.seen["unsignalled slots freed"] += count - 1
        for _ in range(count):
            work = self._send_slots.popleft()
            if not (work.status or work.inline or work.fetches):
                intact = self._may_touch(work) and gather(work.spans) == work.data
                self.adapter.require(intact, "buffer reused in flight")

    def _failure(self, status, wrong_opcode):
        self.adapter.seen["failure with a wrong opcode"] += 1
        junk = {"opcode": wrong_opcode, "byte_len": _JUNK, "wc_flags": abi.IBV_WC_WITH_IMM}
        return {"status": status.value, "vendor_err": VENDOR_ERROR + status.value, **junk}
