"""What is dropped unclosed is reported, unless its fabric soon closes it."""

import warnings

import pytest
from anyio.abc import SocketAttribute

from anyrdma import RdmaAttribute, open_fabric
from anyrdma._core.running import runtime

pytestmark = pytest.mark.anyio


async def test_a_fabric_that_goes_on_warns_once_of_each_dropped_stream(target, monkeypatch):
    monkeypatch.setattr(runtime, "_GRACE", 0)
    async with open_fabric(target.provider) as fabric:
        listener = await fabric.listen(target.host, 0)
        port = listener.extra(SocketAttribute.local_port)
        await fabric.connect(target.host, port)
        with pytest.warns(ResourceWarning, match=f"unclosed stream with .*:{port}") as caught:
            accepted = await listener.accept()
        assert [warning.filename for warning in caught] == [__file__]
        await accepted.aclose()
        del accepted
        await (await fabric.connect(target.host, port)).aclose()


@pytest.mark.parametrize(
    ("make", "name"),
    [("listen", "listener"), ("create_acceptor", "listener"), ("prepare_connect", "connection")],
)
async def test_dropped_listeners_and_connections_are_reported(target, monkeypatch, make, name):
    monkeypatch.setattr(runtime, "_GRACE", 0)
    async with open_fabric(target.provider) as fabric:
        port = 7471 if make == "prepare_connect" else 0
        await getattr(fabric, make)(target.host, port)
        with pytest.warns(ResourceWarning, match=f"unclosed {name}"):
            await (await getattr(fabric, make)(target.host, port)).aclose()
        await (await getattr(fabric, make)(target.host, port)).aclose()


async def test_a_stream_that_was_closed_through_its_connection_is_no_leak(target, monkeypatch):
    monkeypatch.setattr(runtime, "_GRACE", 0)
    async with open_fabric(target.provider) as fabric:
        listener = await fabric.listen(target.host, 0)
        stream = await fabric.connect(target.host, listener.extra(SocketAttribute.local_port))
        await stream.extra(RdmaAttribute.connection).aclose()
        del stream
        with warnings.catch_warnings(record=True, action="always") as caught:
            await fabric.listen(target.host, 0)
        assert not caught


async def test_streams_can_be_left_for_the_fabric_to_close(target):
    async with open_fabric(target.provider) as outer:
        listener = await outer.listen(target.host, 0)
        port = listener.extra(SocketAttribute.local_port)
        async with open_fabric(target.provider) as fabric:
            for _ in range(2):
                await (await fabric.connect(target.host, port)).send(b"tail")
        for _ in range(2):
            async with await listener.accept() as stream:
                assert [chunk async for chunk in stream] == [b"tail"]
