"""Peers that send without ever reading, and streams that raise what they should not."""

import anyio
import pytest
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint
from grpc_adapter.raw import PING, PREFACE, SETTINGS, frame
from grpc_adapter.rig import assert_works, fails, make_server

from anyrdma.grpc import open_channel

pytestmark = pytest.mark.anyio


class Flood(ByteStream):
    """Also its own listener and connectable. It has no kernel buffers to fill first."""

    def __init__(self, preface):
        self.batches = 0
        self.closed = False
        self._hello = preface + frame(SETTINGS)

    async def receive(self, max_bytes=65536):
        await checkpoint()
        self.batches += 1
        if self.batches > 50:
            raise anyio.EndOfStream
        hello, self._hello = self._hello, b""
        return hello + frame(PING, body=bytes(8)) * 100

    async def send(self, data):
        await anyio.sleep_forever()

    async def send_eof(self):
        await checkpoint()

    async def aclose(self):
        self.closed = True

    async def connect(self):
        return self

    async def serve(self, handler, task_group):
        task_group.start_soon(handler, self)
        await anyio.sleep_forever()


@pytest.fixture(autouse=True)
def small_backlog(monkeypatch):
    monkeypatch.setattr("anyrdma.grpc._connection._MAX_BACKLOG", 10_000)
    monkeypatch.setattr("anyrdma.grpc._connection._CLOSE_TIMEOUT", 0.01)


async def test_a_server_stops_reading_and_can_still_stop():
    flood, server = Flood(PREFACE), make_server()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve, flood)
        await anyio.wait_all_tasks_blocked()
        assert 0 < flood.batches < 10
        await server.stop()


async def test_a_channel_stops_reading_and_can_still_close():
    flood = Flood(b"")
    async with open_channel(flood) as channel:
        await channel.channel_ready()
        await anyio.wait_all_tasks_blocked()
        assert 0 < flood.batches < 10
    assert flood.closed


async def test_any_error_of_a_transport_costs_only_its_connection(caplog):
    class Faulty(Flood):
        async def receive(self, max_bytes=65536):
            raise KeyError("oops")

    server = make_server()
    async with anyio.create_task_group() as tasks, open_channel(Faulty(b"")) as channel:
        tasks.start_soon(server.serve, faulty := Faulty(PREFACE))
        with fails("UNAVAILABLE", "oops"):
            await assert_works(channel)
        await server.stop()
    assert faulty.closed
    assert caplog.text.count("failed unexpectedly") == 2
    caplog.clear()
