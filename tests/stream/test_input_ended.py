"""Telling that a stream has ended without receiving from it."""

import anyio
import pytest
from stream_helpers import open_pair

from anyrdma import RdmaStream

pytestmark = [pytest.mark.anyio, pytest.mark.host]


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


async def test_input_ends_with_our_close_but_not_with_our_eof(target):
    async with open_pair(target) as (a, _):
        await a.send_eof()
        assert not a.statistics().input_ended
        await a.aclose()
        assert a.statistics().input_ended
