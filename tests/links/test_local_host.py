"""Choosing where a connection leaves from."""

import errno
import subprocess
from contextlib import ExitStack
from ipaddress import ip_address

import httpx2
import pytest
from anyio.abc import SocketAttribute
from http_servers import serving
from stream_helpers import assert_joined, listening

import anyrdma
import anyrdma.asyncio
import anyrdma.http
from anyrdma import RdmaAttribute, RdmaError, open_fabric
from anyrdma._model.addresses import Address
from anyrdma._verbs.discovery import source_on

pytestmark = pytest.mark.anyio


@pytest.fixture
def source(target):
    """A local address that routing would not choose."""
    return "127.0.0.9" if target.provider == "soft" else target.host


def peer_host(stream):
    return stream.extra(SocketAttribute.remote_address)[0]


async def test_every_way_to_connect_takes_a_local_host(target, source):
    async with listening(target) as (fabric, listener, port):
        for stream in (
            await fabric.connect(target.host, port, local_host=source),
            await fabric.connectable(target.host, port, local_host=ip_address(source)).connect(),
        ):
            accepted = await listener.accept()
            assert stream.extra(SocketAttribute.local_address)[0] == peer_host(accepted) == source
            await assert_joined(stream, accepted)
        async with anyrdma.connect(target.host, port, provider=target.provider, local_host=source):
            assert peer_host(await listener.accept()) == source
        outgoing = await fabric.prepare_connect(target.host, port, local_host=source)
        assert outgoing.connection.extra(SocketAttribute.local_address)[0] == source


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncio_takes_local_addr(anyio_backend, target, source):
    async with listening(target) as (fabric, listener, port):

        def connect(local_addr):
            return anyrdma.asyncio.open_connection(
                target.host, port, fabric=fabric, local_addr=local_addr
            )

        for host, seen in (source, source), ("", target.client_host):
            _, writer = await connect((host, 0))
            assert peer_host(await listener.accept()) == seen
            writer.close()
            await writer.wait_closed()
        with pytest.raises(ValueError, match="port cannot be chosen"):
            await connect((source, 5000))
        with pytest.raises(TypeError, match="local_addr"):
            await connect(source)


@pytest.mark.host
async def test_http_takes_local_address(target, source):
    async with serving(target) as server, open_fabric(target.provider) as fabric:
        transport = anyrdma.http.Transport(fabric, local_address=source)
        async with httpx2.AsyncClient(transport=transport) as client:
            await client.post(f"http://{target.host}:{server.port}/echo", content=b"hello")
            assert [peer_host(stream) for stream in server.streams] == [source]


async def test_a_wildcard_leaves_the_choice_to_routing(target):
    async with listening(target) as (fabric, listener, port):
        for wildcard in "0.0.0.0", "":
            await fabric.connectable(target.host, port, local_host=wildcard).connect()
            assert peer_host(await listener.accept()) == target.client_host


@pytest.mark.parametrize(
    ("local_host", "error"), [(("127.0.0.9", 0), TypeError), ("127.0.0.9:0", ValueError)]
)
async def test_a_local_host_with_a_port_is_named(local_host, error):
    async with open_fabric("soft") as fabric:
        with pytest.raises(error, match=r"local_host must be .* without a port"):
            await fabric.connect("127.0.0.1", 1, local_host=local_host)
        with pytest.raises(error, match="local_host"):
            fabric.connectable("127.0.0.1", 1, local_host=local_host)


async def test_the_families_must_agree(target):
    async with open_fabric(target.provider) as fabric:
        with pytest.raises(ValueError, match="both must be IPv4, or both IPv6"):
            await fabric.connect(target.host, 1, local_host="::1")
        with pytest.raises(ValueError, match="without a port"):
            fabric.connectable(target.host, 1, local_host="127.0.0.1:80")


async def test_auto_chooses_the_provider_by_the_source(strict, target):
    async with open_fabric("auto") as fabric:
        for local_host, provider in (target.client_host, "verbs"), ("127.0.0.1", "soft"):
            outgoing = await fabric.prepare_connect(target.host, 1, local_host=local_host)
            assert outgoing.connection.extra(RdmaAttribute.provider) == provider


@pytest.mark.lab
@pytest.mark.parametrize("provider", ["verbs", "soft"])
async def test_a_source_that_is_not_local_is_named(provider):
    async with open_fabric(provider) as fabric:
        with pytest.raises(RdmaError, match=r"192\.0\.2\.77") as caught:
            await fabric.connect("192.0.2.2", 1, local_host="192.0.2.77")
        assert caught.value.errno == errno.EADDRNOTAVAIL


@pytest.mark.lab
@pytest.mark.usefixtures("ipv6_over_the_cable")
@pytest.mark.parametrize("family", ["IPv4", "IPv6"])
async def test_of_two_nics_on_one_subnet_the_source_or_the_domain_picks_one(target, family):
    host = target.host if family == "IPv4" else target.host6
    async with open_fabric("verbs") as fabric:
        listener = await fabric.listen(host, 0)
        port = listener.extra(SocketAttribute.local_port)
        for number in 0, 1:
            source, device = f"{host[:-1]}{number + 1}", f"{target.name}{number}"
            domain = await fabric.open_domain(address=source)
            for settings in {"local_host": source}, {"domain": domain}:
                stream = await fabric.connect(host, port, **settings)
                accepted = await listener.accept()
                assert (stream.extra(RdmaAttribute.device), peer_host(accepted)) == (device, source)
                await assert_joined(stream, accepted)


@pytest.mark.lab
async def test_a_domain_whose_device_cannot_reach_the_peer_is_refused_at_once():
    async with open_fabric("verbs") as fabric:
        with pytest.raises(ValueError, match="the domain is on siw0"):
            await fabric.connect("192.0.2.2", 1, domain=await fabric.open_domain("siw0"))


@pytest.mark.lab
def test_a_device_serves_a_peer_beyond_its_gateway():
    # Only routes are looked up. Nothing is sent to this address.
    peer = Address("198.51.100.9", 1)
    with ExitStack() as undo:
        for end in 0, 1:
            route = f"{peer.host} via 192.0.2.200 dev rxe{end}-eth metric {end + 1}".split()
            subprocess.run(["ip", "route", "add", *route], check=True)
            undo.callback(subprocess.run, ["ip", "route", "delete", *route], check=True)
        found = [source_on(device, peer) for device in ("rxe0", "rxe1", "siw0")]
    assert found == [None, "192.0.2.2", "198.51.100.1"]
