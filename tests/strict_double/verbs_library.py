"""Stands in for libibverbs."""

import errno

from anyrdma import Access, PortState
from anyrdma._model.addresses import MTUS
from anyrdma._verbs.objects import abi

from . import transitions
from .adapter import DEVICE, QueuePairSize
from .completion_queue import CompletionQueue
from .events import Events
from .gids import GIDS
from .memory import Region
from .native import failing, ffi, guarded
from .queue_pair import QueuePair

_ETHERNET = 2
_NEED_LOCAL_WRITE = (Access.REMOTE_WRITE | Access.REMOTE_ATOMIC).value


class VerbsLibrary:
    def __init__(self, adapter, heap):
        self.adapter, self.heap, self.live = adapter, heap, heap.live
        self.async_events = Events()
        transport = abi.IBV_TRANSPORT_IWARP if adapter.iwarp else abi.IBV_TRANSPORT_IB
        device = heap.new("ibv_device", name=DEVICE.encode(), dev_name=b"strict")
        device.transport_type = transport
        self.context = heap.new("ibv_context", device=device, async_fd=self.async_events.fd)
        self.context.num_comp_vectors = adapter.limits.num_comp_vectors
        self._operation("poll_cq", CompletionQueue.poll)
        self._operation("req_notify_cq", CompletionQueue.arm)
        self._operation("post_send", QueuePair.post_send)
        self._operation("post_recv", QueuePair.post_recv)

    def _operation(self, name, method):
        def operation(pointer, *arguments):
            return method(self.live[pointer], *arguments)

        operation.__name__ = name
        callback = ffi.callback(
            ffi.typeof(getattr(self.context.ops, name)),
            guarded(operation, self.adapter),
            error=-1,
            # The error is among the violations already.
            onerror=lambda kind, error, traceback: None,
        )
        setattr(self.context.ops, name, self.heap.keep(callback))

    def _queue_pairs(self):
        return self.adapter.cable.ends.values()

    def _refuse(self, code=errno.EINVAL):
        return failing(code, ffi.NULL) if self.adapter.driver.sets_errno else ffi.NULL

    # The device

    def ibv_query_device(self, context, out):
        limits = self.adapter.limits
        for name in "max_qp_wr", "max_cqe", "max_sge", "max_sge_rd", "max_qp_rd_atom":
            setattr(out, name, getattr(limits, name))
        out.max_qp_init_rd_atom = limits.max_qp_rd_atom
        out.atomic_cap = self.adapter.has_atomics
        out.vendor_id = self.adapter.driver.vendor_id
        out.phys_port_cnt = 1
        return 0

    def ibv_query_port(self, context, port, out):
        limits = self.adapter.limits
        out.state, out.link_layer = PortState.ACTIVE.value, _ETHERNET
        out.max_msg_sz = limits.max_msg_sz
        out.max_mtu = out.active_mtu = MTUS.index(limits.mtu) + 1
        return 0

    def _ibv_query_gid_table(self, context, out, room, flags, entry_size):
        for position, (index, (gid, kind)) in enumerate(GIDS.items()):
            out[position] = (memoryview(gid).cast("Q").tolist(), index, 1, kind, 0)
        return len(GIDS)

    def ibv_get_async_event(self, context, out):
        if (event := self.async_events.get()) is None:
            return -1
        out.element.qp, out.event_type = event
        return 0

    def ibv_ack_async_event(self, event):
        pass

    # Memory

    def ibv_alloc_pd(self, context):
        pointer = self.heap.handle("ibv_pd")
        self.live[pointer] = None
        self.adapter.objects["pd"] += 1
        return pointer

    def ibv_dealloc_pd(self, domain):
        users = (*self.adapter.regions.by_key.values(), *self._queue_pairs())
        if not self.adapter.require(all(each.domain != domain for each in users), "a busy PD"):
            return errno.EBUSY
        del self.live[domain]
        self.adapter.objects["pd"] -= 1
        return 0

    def ibv_reg_mr(self, domain, start, length, access):
        adapter = self.adapter
        adapter.require(domain in self.live, "ibv_reg_mr in a PD that is gone")
        if not length or (access & _NEED_LOCAL_WRITE and not access & Access.LOCAL_WRITE.value):
            return failing(errno.EINVAL, ffi.NULL)
        region = Region(domain, int(ffi.cast("uintptr_t", start)), length, access)
        if adapter.pin_limit is not None and adapter.pinned + region.pinned > adapter.pin_limit:
            adapter.seen["pinning refused"] += 1
            return failing(errno.ENOMEM, ffi.NULL)
        key = next(self.heap.numbers)
        adapter.regions.add(key, region)
        adapter.objects["mr"] += 1
        return self.heap.create("ibv_mr", lkey=key, rkey=key)

    def ibv_dereg_mr(self, pointer):
        del self.live[pointer]
        key = pointer.lkey
        domain = self.adapter.regions.remove(key).domain
        used = any(each.domain == domain and each.uses(key) for each in self._queue_pairs())
        self.adapter.require(not used, "deregistered memory that a posted request names")
        self.adapter.objects["mr"] -= 1
        return 0

    # Completion queues

    def ibv_create_comp_channel(self, context):
        events = Events()
        return self.heap.create("ibv_comp_channel", events, fd=events.fd)

    def ibv_destroy_comp_channel(self, channel):
        events = self.live[channel]
        queues = (each for each in self.live.values() if isinstance(each, CompletionQueue))
        if not self.adapter.require(all(q.channel is not events for q in queues), "a busy channel"):
            return errno.EBUSY
        self.live.pop(channel).close()
        return 0

    def ibv_create_cq(self, context, depth, user, channel, vector):
        limits = self.adapter.limits
        if not (0 < depth <= limits.max_cqe and 0 <= vector < limits.num_comp_vectors):
            return self._refuse(self.adapter.driver.cq_errno)
        self.adapter.vectors.append(vector)
        pointer = self.heap.handle("ibv_cq")
        self.live[pointer] = CompletionQueue(self.adapter, pointer, depth, self.live[channel])
        self.adapter.completion_queue_sizes.append(depth)
        self.adapter.objects["cq"] += 1
        return pointer

    def ibv_destroy_cq(self, pointer):
        queue = self.live[pointer]
        used = any(queue in (each.send_cq, each.receive_cq) for each in self._queue_pairs())
        if not self.adapter.require(not used, "a busy CQ"):
            return errno.EBUSY
        self.adapter.require(not queue.unacknowledged, "ibv_destroy_cq would hang")
        queue.channel.discard(lambda item: item is queue)
        del self.live[pointer]
        self.adapter.objects["cq"] -= 1
        return 0

    def ibv_get_cq_event(self, channel, out, user):
        if (queue := self.live[channel].get()) is None:
            return -1
        queue.unacknowledged += 1
        self.adapter.seen["event fetched"] += 1
        out[0] = queue.pointer
        return 0

    def ibv_ack_cq_events(self, pointer, count):
        self.live[pointer].unacknowledged -= count

    # Queue pairs

    def ibv_create_qp(self, domain, attributes):
        adapter, limits, cap = self.adapter, self.adapter.limits, attributes.cap
        driver = adapter.driver
        if cap.max_inline_data > limits.max_inline and driver.inline != "ignored":
            adapter.seen["inline size refused"] += 1
            return self._refuse(driver.inline_errno)
        depths, elements = (cap.max_send_wr, cap.max_recv_wr), (cap.max_send_sge, cap.max_recv_sge)
        if max(depths) > limits.max_qp_wr or max(elements) > limits.max_sge:
            return self._refuse()
        if driver.size_send_queue is not None:
            if (pinned := driver.size_send_queue(cap)) is None:
                return self._refuse()
            adapter.send_queue_bytes.append(pinned)
        if driver.inline == "most":
            cap.max_inline_data = limits.max_inline
        # A driver may have rounded a depth up, but nothing may rely on that.
        size = QueuePairSize(*depths, *elements, cap.max_inline_data)
        pointer = self.heap.new("ibv_qp", pd=domain, qp_num=next(self.heap.numbers))
        queues = self.live[attributes.send_cq], self.live[attributes.recv_cq]
        queue_pair = QueuePair(adapter, pointer, size, *queues, self.async_events)
        self.live[pointer] = adapter.cable.ends[pointer.qp_num] = queue_pair
        adapter.queue_pair_sizes.append(size)
        adapter.objects["qp"] += 1
        return pointer

    def ibv_destroy_qp(self, pointer):
        self.live.pop(pointer).destroy()
        self.adapter.objects["qp"] -= 1
        return 0

    def ibv_modify_qp(self, pointer, attributes, mask):
        return transitions.modify(self.live[pointer], attributes, mask)

    def ibv_query_qp(self, pointer, out, mask, initial):
        queue_pair = self.live[pointer]
        out[0] = {"qp_state": queue_pair.state, **queue_pair.attributes}
        return 0
