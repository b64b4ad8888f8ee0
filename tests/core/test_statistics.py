"""What an operator can see."""

import anyio
import pytest
from stream_helpers import NARROW, open_pair

from anyrdma import Options, ReceiveWorkRequest

pytestmark = pytest.mark.anyio


async def test_a_stream_counts_its_bytes(target):
    async with open_pair(target, NARROW) as (a, b):
        await a.send(b"0123456789")
        assert await b.receive(4) == b"0123"
        sender, receiver = a.statistics(), b.statistics()
        assert (sender.bytes_sent, sender.send_window) == (10, NARROW.stream_window - 10)
        assert (receiver.bytes_received, receiver.bytes_buffered) == (4, 6)


async def test_a_connection_shows_what_is_posted_and_what_waits(pair):
    async with pair(options=Options(receive_depth=2)) as (a, _):
        region = await a.register(bytearray(100))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(a.post, [ReceiveWorkRequest(region.scatter())] * 3)
            await anyio.wait_all_tasks_blocked()
            busy = a.statistics()
            tasks.cancel_scope.cancel()
        assert (busy.receives_posted, busy.waiting_for_room, busy.sends_posted) == (2, 1, 0)
        assert busy.registered_bytes == 100
        assert a.statistics().receives_posted == 0
