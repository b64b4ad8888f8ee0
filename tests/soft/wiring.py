"""Two queue pairs joined in memory, by sockets that move as few bytes at a time as a test likes."""

from anyrdma import Access
from anyrdma._model.operations import new_operation, new_segment
from anyrdma._model.provider import QueueShape
from anyrdma._soft.memory import SoftDomain
from anyrdma._soft.mpa import Terms
from anyrdma._soft.queue_pair import SCRATCH_SIZE, SoftQueuePair

ALL = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_READ | Access.REMOTE_ATOMIC
PLENTY = 1 << 30


class Registered:
    def __init__(self, domain, data, access=ALL):
        self.data = bytearray(data)
        self.key = domain.register(memoryview(self.data), access)

    def segments(self, offset=0, length=None):
        length = len(self.data) - offset if length is None else length
        return (new_segment(self.key.address + offset, length, self.key.lkey),) if length else ()


def operation(opcode, local=(), remote=None, offset=0, operand=0, swap=0, *, place=None):
    segments = local.segments() if isinstance(local, Registered) else local
    address, rkey = (remote.key.address + offset, remote.key.rkey) if remote else (0, 0)
    made = new_operation(opcode, segments, *(place or (address, rkey)))
    made.operand, made.swap = operand, swap
    return made


class End:
    """A queue pair, and both its socket and its owner."""

    def __init__(
        self, *, extended=True, crc=False, long=True, first=True, reads=4, depth=1024, step=PLENTY
    ):
        self.domain = SoftDomain()
        self.inbox, self.outbox = bytearray(), bytearray()
        #: The most that one call moves, and that the outbox holds.
        self.step = self.capacity = step
        self.stalled = self.ended = False
        shape = QueueShape(send_depth=depth, receive_depth=depth, elements=4, reads=reads)
        self.queue = SoftQueuePair(self.domain, shape, self, memoryview(bytearray(SCRATCH_SIZE)))
        terms = Terms(
            extended=extended,
            crc=crc,
            reads_in=reads,
            reads_out=reads,
            may_send_first=first,
            long_frames=long and extended and not crc,
        )
        self.queue.start(self, terms)

    def memory(self, data, access=ALL):
        return Registered(self.domain, data, access)

    def statuses(self):
        return [completion[:2] for completion in self.queue.poll()]

    def feed(self, data):
        self.inbox += data
        while self.inbox and not self.ended:
            self.queue.receive()

    def sendmsg(self, buffers, ancillary, flags):
        assert len(buffers) <= 1024
        room = self.capacity - len(self.outbox)
        if room <= 0:
            raise BlockingIOError
        data = b"".join(buffers)[:room]
        self.outbox += data
        return len(data)

    def recv_into(self, buffer):
        return self.recvmsg_into([buffer])[0]

    def recvmsg_into(self, buffers):
        if not self.inbox:
            raise BlockingIOError
        total = 0
        for buffer in buffers:
            count = min(len(buffer), len(self.inbox), self.step - total)
            buffer[:count] = self.inbox[:count]
            del self.inbox[:count]
            total += count
        return total, [], 0, None

    def on_completion(self):
        pass

    def want_writable(self, wanted):
        self.stalled = wanted

    def on_end(self, error, unsent):
        self.ended, self.stalled = True, False
        self.outbox += unsent


def pair(**options):
    return End(**options), End(**options)


def carry(source, target):
    """Move what one end has sent, and let it send more."""
    target.inbox += source.outbox
    source.outbox.clear()
    target.feed(b"")
    if source.stalled:
        source.queue.transmit()


def settle(a, b):
    while a.outbox or b.outbox or a.stalled or b.stalled:
        carry(a, b)
        carry(b, a)
