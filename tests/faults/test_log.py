"""The log names the peers that are turned away, and they cannot flood it."""

import logging
from contextlib import suppress

import anyio
import pytest
from anyio.abc import SocketAttribute
from stream_helpers import assert_joined, listening

from anyrdma import ConnectionRejectedError, open_fabric
from anyrdma._util import peer_log

pytestmark = pytest.mark.anyio


async def test_a_plain_rdma_client_is_named_in_a_warning(target, caplog):
    async with listening(target) as (fabric, listener, port):
        outgoing = await fabric.prepare_connect(target.host, port)
        with pytest.raises(ConnectionRejectedError):
            await outgoing.connect()
        await assert_joined(await fabric.connect(target.host, port), await listener.accept())
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert f"turned {target.client_host}:" in record.message
    assert "no stream greeting" in record.message


async def test_a_flood_of_strangers_is_counted_and_not_listed(caplog, monkeypatch):
    async def visit(opening):
        async with await anyio.connect_tcp("127.0.0.1", port) as peer:
            await peer.send(opening)
            with suppress(anyio.BrokenResourceError):
                await peer.send_eof()
            with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
                await peer.receive()

    now = 0
    monkeypatch.setattr(peer_log, "monotonic", lambda: now)
    async with open_fabric("soft") as fabric:
        port = (await fabric.listen("127.0.0.1", 0)).extra(SocketAttribute.local_port)
        for _ in range(100):
            await visit(b"GET /")
        assert len(caplog.messages) == 61
        assert "pausing for 60 s" in caplog.messages[-1]

        with caplog.at_level(logging.INFO, "anyrdma"):
            await visit(b"MPA")
        assert "hung up" in caplog.messages[-1]

        now = 60
        await visit(b"GET /")
        assert caplog.messages[-2] == "left out 40 lines about peers"
        assert "does not speak iWARP" in caplog.messages[-1]
