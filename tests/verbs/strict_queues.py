"""The data path of the strict double: an adapter that forgives nothing that hardware does not."""

import errno
import os
import threading
from collections import Counter, deque
from dataclasses import dataclass, field

from anyrdma import Access, WorkStatus
from anyrdma._verbs.objects import abi
from anyrdma._verbs.objects.library import declarations

ffi = declarations()
WC_RECV = 128


@dataclass
class Adapter:
    """How the device behaves, and what it has seen."""

    iwarp: bool = False
    max_inline: int = 101
    #: When a completion lands in a queue that is not armed: "at once", "before arm" (after the
    #: last poll, too early for an event) or "late" (only once the poll after the arm is over).
    timing: str = "at once"
    #: The index in a chain at which ``ibv_post_send`` gives up.
    refuse_at: int | None = None
    #: Whether the accepting side misses the last message of the handshake.
    loses_ready: bool = False
    raises_comm_est: bool = True

    seen: Counter = field(default_factory=Counter)
    #: Breaches of the contract. Any fails the test.
    violations: list = field(default_factory=list)
    regions: dict = field(default_factory=dict)
    #: The remote address of each WRITE that was carried out.
    writes: list = field(default_factory=list)
    #: The rights of each key that a READ landed under.
    sinks: list = field(default_factory=list)
    inline_sizes: set = field(default_factory=set)

    def require(self, condition, complaint):
        if not condition:
            self.violations.append(complaint)
        return condition

    def allows(self, domain, address, length, key, rights=0):
        if not length:
            return True
        owner, start, size, access = self.regions.get(key, (None, 0, 0, 0))
        inside = start <= address and address + length <= start + size
        return owner == domain and inside and access & rights == rights


def memory(address, length):
    return ffi.buffer(ffi.cast("char *", address), length)


def elements(request):
    return [(each.addr, each.length, each.lkey) for each in request.sg_list[0 : request.num_sge]]


def gather(spans):
    return b"".join(memory(address, length)[:] for address, length, _ in spans)


def scatter(spans, data):
    for address, length, _ in spans:
        piece, data = data[:length], data[length:]
        memory(address, len(piece))[:] = piece


class Events:
    """A queue behind a descriptor."""

    def __init__(self):
        self.fd = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.items = deque()
        # The provider calls from several threads, and the kernel changes count and queue as one.
        self._lock = threading.Lock()

    def put(self, item):
        with self._lock:
            self.items.append(item)
            os.eventfd_write(self.fd, 1)

    def get(self):
        with self._lock:
            try:
                os.eventfd_read(self.fd)
            except BlockingIOError:
                ffi.errno = errno.EAGAIN
                return None
            return self.items.popleft()

    def discard(self, unwanted):
        with self._lock:
            for item in [item for item in self.items if unwanted(item)]:
                os.eventfd_read(self.fd)
                self.items.remove(item)

    def close(self):
        os.close(self.fd)


class CompletionQueue:
    def __init__(self, adapter, pointer, depth, channel):
        self.adapter, self.pointer, self.depth, self.channel = adapter, pointer, depth, channel
        self.entries, self.held = deque(), []
        self.armed = False
        self.unacknowledged = 0

    def add(self, members, on_poll=None):
        self.held.append((members, on_poll))
        self.adapter.require(len(self.entries) + len(self.held) <= self.depth, "CQ overrun")
        if self.armed or self.adapter.timing == "at once":
            self.land()
        elif self not in self.channel.items:
            self.adapter.seen["owed by a dormant queue"] += 1

    def arm(self):
        self.adapter.require(self not in self.channel.items, "armed before fetching the event")
        if self.held and self.adapter.timing == "before arm":
            self.adapter.seen["before arm"] += 1
            self.land()
        self.armed = True
        return 0

    def poll(self, room, out):
        count = min(room, len(self.entries))
        for index in range(count):
            members, on_poll = self.entries.popleft()
            out[index] = members
            if on_poll:
                on_poll()
        if self.held and self.armed:
            self.adapter.seen["late"] += 1
            self.land()
        return count

    def land(self):
        if self.held and self.armed:
            self.armed = False
            self.channel.put(self)
        self.entries += self.held
        self.held.clear()


class QueuePair:
    def __init__(self, adapter, domain, completions, cap, on_traffic):
        self.adapter, self.domain, self.completions = adapter, domain, completions
        self.send_depth, self.receive_depth = cap.max_send_wr, cap.max_recv_wr
        self.max_inline = cap.max_inline_data
        self.on_traffic = on_traffic
        self.peer = None
        self.broken = False
        self.may_send = False
        self.receives = deque()
        #: For each send slot in use, the memory that the device may yet read, and its contents.
        self.slots = deque()
        self._unsignalled = 0

    def post_recv(self, request, bad):
        if not self.adapter.require(len(self.receives) < self.receive_depth, "RQ overrun"):
            bad[0] = request
            return errno.ENOMEM
        self.receives.append((request.wr_id, elements(request)))
        if self.broken:
            self.fail()
        return 0

    def post_send(self, request, bad):
        index = 0
        while request:
            if not self._admits(request, index):
                bad[0] = request
                return errno.ENOMEM
            self._run(request)
            request, index = request.next, index + 1
        return 0

    def fail(self):
        self.broken = True
        while self.receives:
            self._report_failure(self.receives.popleft()[0], WorkStatus.WR_FLUSH_ERR, 0)

    def _admits(self, request, index):
        adapter = self.adapter
        if index == adapter.refuse_at:
            adapter.seen["chain refused"] += 1
            return False
        if request.send_flags & abi.IBV_SEND_INLINE:
            size = sum(length for _, length, _ in elements(request))
            adapter.inline_sizes.add(size)
            if not adapter.require(size <= self.max_inline, f"{size} bytes inline"):
                return False
        adapter.require(self.may_send or self.broken, "sent before it was this side's turn")
        return adapter.require(len(self.slots) < self.send_depth, "SQ overrun")

    def _run(self, request):
        spans = elements(request)
        borrowed = [] if request.send_flags & abi.IBV_SEND_INLINE else spans
        status = self._carry_out(request, spans, borrowed)
        if status or request.opcode == abi.IBV_WR_RDMA_READ:
            borrowed = []
        self.slots.append((borrowed, gather(borrowed)))
        self.adapter.seen["send queue full"] += len(self.slots) == self.send_depth
        self._unsignalled += 1
        if status:
            self._report_failure(request.wr_id, status, abi.IBV_WC_RECV_RDMA_WITH_IMM)
            self.fail()
        elif request.send_flags & abi.IBV_SEND_SIGNALED:
            count, self._unsignalled = self._unsignalled, 0
            self.completions.add(_entry(request.wr_id), lambda: self._free(count))

    def _free(self, count):
        self.adapter.seen["unsignalled slots freed"] += count - 1
        for _ in range(count):
            spans, data = self.slots.popleft()
            registered = all(self.adapter.allows(self.domain, *span) for span in spans)
            self.adapter.require(registered and gather(spans) == data, "buffer reused in flight")

    def _carry_out(self, request, spans, borrowed):
        adapter, peer, target = self.adapter, self.peer, request.wr.rdma
        if self.broken:
            return WorkStatus.WR_FLUSH_ERR
        reads = request.opcode == abi.IBV_WR_RDMA_READ
        rights = Access.NONE
        if reads:
            rights = Access.LOCAL_WRITE | (Access.REMOTE_WRITE if adapter.iwarp else Access.NONE)
        if not all(adapter.allows(self.domain, *span, rights.value) for span in borrowed):
            return WorkStatus.LOC_PROT_ERR
        if peer.broken:
            return WorkStatus.RETRY_EXC_ERR
        peer.may_send = True
        peer.on_traffic()
        if request.opcode == abi.IBV_WR_SEND:
            return peer._receive(gather(spans))
        assert reads or request.opcode == abi.IBV_WR_RDMA_WRITE
        length = sum(length for _, length, _ in spans)
        rights = Access.REMOTE_READ if reads else Access.REMOTE_WRITE
        if not adapter.allows(peer.domain, target.remote_addr, length, target.rkey, rights.value):
            return WorkStatus.REM_ACCESS_ERR
        if reads:
            adapter.sinks += [Access(adapter.regions[key][3]) for _, size, key in spans if size]
            scatter(spans, memory(target.remote_addr, length)[:])
        else:
            adapter.writes.append(target.remote_addr)
            memory(target.remote_addr, length)[:] = gather(spans)
        return WorkStatus.SUCCESS

    def _receive(self, data):
        if not self.adapter.require(self.receives, "a SEND found no receive"):
            return WorkStatus.RNR_RETRY_EXC_ERR
        wr_id, spans = self.receives.popleft()
        if len(data) > sum(length for _, length, _ in spans):
            self._report_failure(wr_id, WorkStatus.LOC_LEN_ERR, 0)
            self.fail()
            return WorkStatus.REM_INV_REQ_ERR
        scatter(spans, data)
        self.completions.add(_entry(wr_id, opcode=WC_RECV, byte_len=len(data)))
        return WorkStatus.SUCCESS

    def _report_failure(self, wr_id, status, wrong_opcode):
        self.adapter.seen["failure with a wrong opcode"] += 1
        junk = {"opcode": wrong_opcode, "byte_len": 0xDEAD, "wc_flags": abi.IBV_WC_WITH_IMM}
        self.completions.add(_entry(wr_id, status=status.value, **junk))


def _entry(wr_id, **members):
    return {"wr_id": wr_id, "status": 0, "opcode": 0, "byte_len": 0, "wc_flags": 0} | members
