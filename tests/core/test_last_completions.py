"""What lands between a poll and the fault that it showed is still delivered."""

import anyio
import pytest
from stream_helpers import open_pair

from anyrdma import Access, Options, RdmaAttribute, WorkError, WorkStatus, WriteWorkRequest

STATUS = 1

pytestmark = pytest.mark.anyio


async def test_a_failure_between_the_polls_of_two_queues_keeps_its_status(
    target, strict, monkeypatch
):
    async with open_pair(target, spin=0) as (a, b):
        connection = a.extra(RdmaAttribute.connection)
        source = await connection.register(b"x")
        far = await b.extra(RdmaAttribute.connection).register(bytearray(1), Access.REMOTE_READ)
        queue = connection._qp.queue
        poll_receives = queue.poll_receives

        def fail_and_poll_receives():
            # The send queue has just been found empty, so this poll shows only the flush.
            strict.cable.release()
            return poll_receives()

        strict.cable.hold()
        monkeypatch.setattr(queue, "poll_receives", fail_and_poll_receives)
        with pytest.raises(WorkError) as failure:
            await connection.execute(WriteWorkRequest(source.gather(), far.remote))
        assert failure.value.status is WorkStatus.REM_ACCESS_ERR


async def test_a_message_that_shows_only_after_the_fault_is_received(pair, strict, monkeypatch):
    # On iWARP the connecting side has to send first.
    async with pair(options=Options(receive_buffers=2), spin=0) as (b, a):
        source = await a.register(b"x")
        far = await b.register(bytearray(1), Access.REMOTE_READ)
        poll, withheld = a._qp.queue.poll, []

        def poll_out_of_order():
            # A device does not order one queue's completions with the other's.
            if withheld and a._qp.state.failing:
                return [withheld.pop(), *poll()]
            polled = poll()
            withheld.extend(each for each in polled if not each[STATUS])
            return [each for each in polled if each[STATUS]]

        monkeypatch.setattr(a._qp.queue, "poll", poll_out_of_order)
        monkeypatch.setattr(a._qp.queue, "poll_receives", poll_out_of_order)
        await b.send(b"last words")
        with pytest.raises(WorkError):
            await a.execute(WriteWorkRequest(source.gather(), far.remote))
        assert (await a.receive()).data == b"last words"
        with pytest.raises(anyio.BrokenResourceError):
            await a.receive()
