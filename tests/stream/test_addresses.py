"""Addresses, typed attributes and connectables."""

import errno
import socket

import anyio
import pytest
from anyio.abc import ByteStream, ByteStreamConnectable, Listener, SocketAttribute
from stream_helpers import assert_joined, listening

import anyrdma
from anyrdma import RdmaAttribute

pytestmark = pytest.mark.anyio


async def assert_reachable(listen_host, connect_host, provider):
    async with anyrdma.listen(listen_host, 0, provider=provider) as listener:
        port = listener.extra(SocketAttribute.local_port)
        async with anyrdma.connect(connect_host, port, provider=provider) as client:
            server = await listener.accept()
            await assert_joined(client, server)
            return client.extra(SocketAttribute.family), client.extra(
                SocketAttribute.remote_address
            )


async def test_attributes_describe_both_ends(target):
    async with listening(target) as (fabric, listener, port):
        client = await fabric.connect(target.host, port)
        server = await listener.accept()
        assert isinstance(listener, Listener)
        assert port != 0
        assert listener.extra(SocketAttribute.local_address) == (target.host, port)

        client_address = target.client_host, client.extra(SocketAttribute.local_port)
        assert client.extra(SocketAttribute.local_address) == client_address
        assert server.extra(SocketAttribute.remote_address) == client_address
        assert server.extra(SocketAttribute.remote_port) == client_address[1]
        assert client.extra(SocketAttribute.remote_address) == (target.host, port)
        assert server.extra(SocketAttribute.local_address) == (target.host, port)

        for stream in client, server:
            assert isinstance(stream, ByteStream)
            assert stream.extra(SocketAttribute.family) == listener.extra(SocketAttribute.family)
            assert stream.extra(RdmaAttribute.provider) == target.provider
            assert stream.extra(RdmaAttribute.device).startswith(target.name)
            assert stream.extra(SocketAttribute.raw_socket, None) is None


async def test_a_stream_works_over_ipv6(target):
    if target.host6 is None:
        pytest.skip("the target has no IPv6 address")
    family, address = await assert_reachable(target.host6, target.host6, target.provider)
    assert (family, address[0]) == (socket.AF_INET6, target.host6)


async def test_a_wildcard_listener_answers_on_every_address(target):
    for host in filter(None, [target.host, target.host6]):
        _, address = await assert_reachable(None, host, target.provider)
        assert address[0] == host


@pytest.mark.parametrize("listen_host", ["localhost", "127.0.0.1", "0.0.0.0"])
async def test_host_names_are_resolved(listen_host):
    await assert_reachable(listen_host, "localhost", "soft")


async def test_a_port_in_use_is_an_error(target):
    async with listening(target) as (fabric, _, port):
        with pytest.raises(OSError, match=str(port)) as caught:
            await fabric.listen(target.host, port)
        assert caught.value.errno == errno.EADDRINUSE


async def test_a_refusal_names_the_provider(target):
    async with listening(target) as (_, listener, port):
        await listener.aclose()
        with pytest.raises(ConnectionRefusedError, match=target.provider):
            async with anyrdma.connect(target.host, port, provider=target.provider):
                pass


async def test_a_connectable_makes_a_new_stream_each_time_or_says_why_not(target):
    async with listening(target) as (fabric, listener, port):
        connectable = fabric.connectable(target.host, port)
        assert isinstance(connectable, ByteStreamConnectable)
        for _ in range(2):
            async with await connectable.connect() as client:
                await assert_joined(client, await listener.accept())
        await listener.aclose()
        with pytest.raises(anyio.ConnectionFailed) as caught:
            await connectable.connect()
        assert isinstance(caught.value.__cause__, ConnectionRefusedError)
