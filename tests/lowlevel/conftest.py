"""Two ends on the lab's rxe devices. Every test must leave no object behind."""

import time
from contextlib import ExitStack

import pytest

from anyrdma import Access, Endpoint
from anyrdma import lowlevel as ll
from anyrdma._verbs.objects import resource

GID_INDEX = 1
QKEY = 0x11111111


class End:
    """A domain, a completion queue and a region with all rights, on one device."""

    def __init__(self, own, device, extended):
        self.own = own
        self.extended = extended
        self.context = ll.Context.open(device)
        self.domain = own(ll.ProtectionDomain(self.context))
        self.cq = own(ll.CompletionQueue(self.context, 64, extended=extended))
        self.memory = bytearray(4096)
        self.region = own(self.domain.register(self.memory, ~Access.NONE, bindable=True))

    @property
    def gid(self):
        return next(e.gid for e in self.context.query_port(1).gids if e.index == GID_INDEX)

    def queue_pair(self, *queues, **options):
        defaults = {"elements": 2, "max_inline": 64, "extended": self.extended}
        return self.own(ll.QueuePair(self.domain, *(queues or [self.cq]), **defaults | options))

    def datagram_queue_pair(self):
        qp = self.queue_pair(type=ll.QueuePairType.UD)
        qp.to_init(qkey=QKEY)
        qp.to_rtr()
        qp.to_rts()
        return qp

    def destination(self, gid, qp_number):
        handle = self.own(ll.AddressHandle(self.domain, gid=gid, gid_index=GID_INDEX))
        return ll.Destination(handle, qp_number, QKEY)

    def join(self, qp, peer, peer_qp):
        qp.to_init(1, ~Access.NONE)
        endpoint = Endpoint(qp_number=peer_qp.number, psn=77, gid=peer.gid)
        qp.to_rtr(endpoint, gid_index=GID_INDEX, reads=4)
        qp.to_rts(77, reads=4)

    def connect(self, peer, mine=None, theirs=None, **options):
        mine, theirs = mine or self.queue_pair(**options), theirs or peer.queue_pair(**options)
        self.join(mine, peer, theirs)
        peer.join(theirs, self, mine)
        return mine, theirs

    def next(self, cq=None):
        deadline = time.monotonic() + 10
        while not (completions := (cq or self.cq).poll(1)):
            assert time.monotonic() < deadline, "no completion came"
        return completions[0]


@pytest.fixture
def own():
    """Return a function that has an object closed when the test ends."""
    before = resource._live.copy()
    with ExitStack() as stack:
        yield stack.enter_context
    assert not resource._live - before


@pytest.fixture
def ends(own):
    return End(own, "rxe0", False), End(own, "rxe1", False)


@pytest.fixture(params=["classic", "extended"])
def either_api(request, own):
    extended = request.param == "extended"
    return End(own, "rxe0", extended), End(own, "rxe1", extended)
