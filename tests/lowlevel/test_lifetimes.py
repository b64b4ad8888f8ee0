"""What posted requests hold, closing in any order, and waiting for completions."""

import json
import random
import subprocess

import anyio
import pytest

from anyrdma import Access, RdmaError
from anyrdma import lowlevel as ll

pytestmark = pytest.mark.lab


@pytest.mark.parametrize("ending", ["completion", "flush", "close"])
def test_a_posted_request_holds_its_closed_region(ends, ending):
    a, b = ends
    ours, theirs = a.connect(b)
    memory = bytearray(4)
    with b.domain.register(memory) as region:
        theirs.post_receive(region)
    with pytest.raises(BufferError):
        memory.append(0)
    with pytest.raises(RdmaError, match="MemoryRegion is closed"):
        theirs.post_receive(region)
    if ending == "completion":
        ours.post_send(b"late")
        b.next().check()
        assert memory == b"late"
    elif ending == "flush":
        theirs.to_error()
        flushed = b.next()
        assert (flushed.status.name, flushed.opcode) == ("WR_FLUSH_ERR", ll.Opcode.RECV)
    else:
        theirs.close()
    memory.append(0)


@pytest.mark.parametrize("ending", ["completion", "close"])
def test_a_posted_bind_holds_its_closed_window(ends, ending):
    a, b = ends
    ours, theirs = a.connect(b)
    memory = bytearray(4)
    with b.domain.register(memory, bindable=True) as region, ll.MemoryWindow(b.domain) as window:
        remote = theirs.post_bind(window, region, Access.REMOTE_WRITE)
    ours.post_receive(a.region)
    theirs.post_send(b"it is bound", signalled=False)
    a.next().check()
    ours.post_write(b"late", remote)
    a.next().check()
    assert memory == b"late"
    if ending == "completion":
        assert b.next().check().opcode is ll.Opcode.BIND_MW
    else:
        theirs.close()
    memory.append(0)


def kernel_objects():
    counts = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", "rxe1"]))
    return {kind: counts[0][kind] for kind in ("pd", "cq", "qp", "mr", "srq")}


def test_closing_in_any_order_and_twice_leaves_nothing_in_the_kernel(ends):
    a, b = ends
    before = kernel_objects()
    for seed in range(12):
        memory = bytearray(64)
        domain = ll.ProtectionDomain(b.context)
        channel = ll.CompletionChannel(b.context)
        cq = ll.CompletionQueue(channel, 8)
        srq = ll.SharedReceiveQueue(domain, 4)
        qp = ll.QueuePair(domain, cq, srq=srq)
        region = domain.register(memory, bindable=True)
        window = ll.MemoryWindow(domain)
        handle = ll.AddressHandle(domain, gid=a.gid, gid_index=1)
        a.connect(b, theirs=qp)
        srq.post_receive(region)
        qp.post_bind(window, region, Access.REMOTE_READ)
        if seed % 2:
            b.next(cq).check()
        everything = [domain, channel, cq, srq, qp, region, window, handle] * 2
        random.Random(seed).shuffle(everything)
        for each in everything:
            each.close()
        memory.clear()
    assert kernel_objects() == before
    for call in (
        qp.post_send,
        qp.query,
        srq.post_receive,
        cq.poll,
        lambda: domain.register(b.memory),
    ):
        with pytest.raises(RdmaError, match="is closed"):
            call()


@pytest.mark.anyio
async def test_a_waiter_gets_each_completion_and_then_hears_of_the_close(ends):
    a, b = ends
    seen = []

    async def collect():
        try:
            async for completion in completions:
                seen.append(completion.check().immediate)
                arrived.release()
        except anyio.ClosedResourceError:
            seen.append("closed")

    arrived = anyio.Semaphore(0)
    async with (
        anyio.create_task_group() as tasks,
        ll.AsyncCompletionQueue(b.context, 8) as completions,
    ):
        ours, theirs = a.connect(b, theirs=b.queue_pair(completions.queue))
        with anyio.move_on_after(0.05) as scope:
            await completions.receive()
        assert scope.cancelled_caught
        tasks.start_soon(collect)
        for number in range(3):
            await anyio.wait_all_tasks_blocked()
            theirs.post_receive()
            ours.post_send(immediate=number)
            with anyio.fail_after(10):
                await arrived.acquire()
        await anyio.wait_all_tasks_blocked()
    assert seen == [0, 1, 2, "closed"]
