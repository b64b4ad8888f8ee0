"""What a stream tells of itself without being read: its counters, and whether it has ended."""

import anyio
import pytest
from stream_helpers import NARROW, open_pair

from anyrdma import RdmaStream

pytestmark = pytest.mark.anyio


async def test_a_stream_counts_its_bytes(target):
    async with open_pair(target, NARROW) as (a, b):
        await a.send(b"0123456789")
        assert await b.receive(4) == b"0123"
        sender, receiver = a.statistics(), b.statistics()
        assert (sender.bytes_sent, sender.send_window) == (10, NARROW.stream_window - 10)
        assert (receiver.bytes_received, receiver.bytes_buffered) == (4, 6)


@pytest.mark.host
@pytest.mark.parametrize("end", [RdmaStream.send_eof, RdmaStream.aclose, anyio.aclose_forcefully])
async def test_input_ends_with_the_peers_output(target, end):
    async with open_pair(target) as (a, b):
        await a.send(b"ab")
        assert await b.receive(1) == b"a"
        assert not b.statistics().input_ended
        await end(a)
        with anyio.fail_after(15):
            while not b.statistics().input_ended:  # noqa: ASYNC110 (receiving would hide a fault)
                await anyio.sleep(0.001)
        assert b.statistics().bytes_buffered == 1


@pytest.mark.host
async def test_input_ends_with_our_close_but_not_with_our_eof(target):
    async with open_pair(target) as (a, _):
        await a.send_eof()
        assert not a.statistics().input_ended
        await a.aclose()
        assert a.statistics().input_ended
