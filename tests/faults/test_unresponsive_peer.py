"""A peer that never answers costs a timeout, and the program or its log is told."""

import logging
import resource
from contextlib import AsyncExitStack

import anyio
import pytest
from anyio.abc import SocketAttribute
from stream_helpers import assert_joined, open_pair

from anyrdma import Options, SendWorkRequest, open_fabric
from anyrdma.testing import connection_pair

pytestmark = pytest.mark.anyio


async def test_connecting_to_a_listener_that_never_answers_times_out(target):
    async with open_fabric(target.provider) as fabric:
        acceptor = await fabric.create_acceptor(target.host, 0)
        port = acceptor.extra(SocketAttribute.local_port)
        with pytest.raises(TimeoutError, match="connect_timeout"):
            await fabric.connect(target.host, port, Options(connect_timeout=0.2))


async def test_a_stream_that_gives_up_closing_warns(target, caplog):
    async with open_pair(target, Options(close_timeout=0)) as (near, far):
        await near.aclose()
        with pytest.raises(anyio.BrokenResourceError):
            await far.receive()
        (record,) = caplog.records
        assert record.levelno == logging.WARNING
        assert "close_timeout" in record.message


async def test_a_connection_that_gives_up_closing_warns(caplog):
    async with connection_pair(options=Options(close_timeout=0.05)) as (near, _):
        region = await near.register(b"no receive is posted")
        await near.post(SendWorkRequest(region.gather()))
        await near.aclose()
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "close_timeout" in record.message


async def test_silent_clients_leave_descriptors_for_the_program(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (16, 16))
    monkeypatch.setattr("anyrdma._core.setup.listening._PATIENCE_IN_A_CROWD", 0.2)
    async with open_fabric("soft") as fabric:
        listener = await fabric.listen("127.0.0.1", 0, Options(handshake_timeout=3600))
        port = listener.extra(SocketAttribute.local_port)
        async with AsyncExitStack() as stack:
            silent = [
                await stack.enter_async_context(await anyio.connect_tcp("127.0.0.1", port))
                for _ in range(5)
            ]
            with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
                await silent[0].receive()
            await assert_joined(await fabric.connect("127.0.0.1", port), await listener.accept())
