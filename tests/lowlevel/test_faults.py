"""Faults reach whoever waits, and cost no slot or memory."""

import select

import pytest

from anyrdma import RdmaError, RemoteMemoryRegion
from anyrdma import lowlevel as ll

pytestmark = pytest.mark.lab


@pytest.mark.anyio
async def test_an_overflowed_queue_fails_its_waiter(ends):
    a, b = ends
    async with ll.AsyncCompletionQueue(a.context, 1) as completions:
        ours, _ = a.connect(b, a.queue_pair(completions.queue, a.cq))
        # In this state each request is flushed as it is posted.
        ours.to_error()
        with ll.AsyncEventChannel(a.context) as events:
            for _ in range(16):
                ours.post_write(b"x", RemoteMemoryRegion(4096, 1, 0))
            assert select.select([events], [], [], 10)[0]
        for _ in range(2):
            with pytest.raises(RdmaError, match="CQ_ERR"):
                async for _ in completions:
                    pass


def test_a_closed_queue_pair_leaves_its_shared_receives_to_be_polled(ends, own):
    a, b = ends
    srq = own(ll.SharedReceiveQueue(b.domain, 1))
    ours, theirs = a.connect(b, theirs=b.queue_pair(srq=srq))
    srq.post_receive(b.region.span(0, 8), wr_id=7)
    ours.post_send(b"last one")
    a.next().check()
    theirs.close()
    # The slot is free before anybody polls: hardware would have erased the completion by now.
    srq.post_receive(b.region.span(8, 8))
    assert b.next().check().wr_id == 7
