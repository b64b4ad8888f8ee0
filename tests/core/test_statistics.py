"""What an operator can see."""

import re

import anyio
import pytest
from anyio.abc import SocketAttribute

import anyrdma
from anyrdma import Options, ReceiveWorkRequest

pytestmark = pytest.mark.anyio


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


async def test_reprs_name_the_peer_and_the_state(target):
    async with anyrdma.open_fabric(target.provider) as fabric:
        listener = await fabric.listen(target.host, 0)
        port = listener.extra(SocketAttribute.local_port)
        stream = await fabric.connect(target.host, port)
        outgoing = await fabric.prepare_connect(target.host, port)
        address = f"{target.host}:{port}"
        assert repr(listener) == f"<RdmaListener on {address} ({target.provider})>"
        assert re.fullmatch(rf"<RdmaStream with {address} on \w+, open>", repr(stream))
        assert re.fullmatch(rf"<OutgoingConnection with {address} .*connected>", repr(outgoing))
    assert repr(outgoing.connection).endswith("closed>")
