"""Who can reach which memory."""

from contextlib import suppress

import anyio
import pytest

from anyrdma import Access, WorkError, WriteWorkRequest, open_fabric

pytestmark = pytest.mark.anyio

READ_WRITE = Access.REMOTE_READ | Access.REMOTE_WRITE


async def test_a_shared_domain_serves_many_peers_and_outlives_them(target, join):
    async with open_fabric(target.provider) as fabric:
        domain = await fabric.open_domain(address=target.host)
        region = await domain.register(bytearray(b"shared"), Access.REMOTE_READ)
        acceptor = await fabric.create_acceptor(target.host, 0, domain=domain)
        for _ in range(2):
            a, b = await join(fabric, acceptor)
            assert b.domain is domain
            data = bytearray(6)
            await a.read_into(data, region.remote)
            assert data == b"shared"
            await b.aclose()


async def test_one_registration_is_a_source_for_many_connections(target, join):
    async with open_fabric(target.provider) as fabric:
        domain = await fabric.open_domain(address=target.client_host)
        source = await domain.register(b"once")
        acceptor = await fabric.create_acceptor(target.host, 0)
        for _ in range(2):
            a, b = await join(fabric, acceptor, domain=domain)
            sink = await b.register(bytearray(4), READ_WRITE)
            await a.execute(WriteWorkRequest(source.gather(), sink.remote))
            await a.read_into(bytearray(1), sink.remote)
            assert sink.buffer == b"once"


async def test_closing_a_domain_closes_its_regions(target):
    async with open_fabric(target.provider) as fabric:
        async with await fabric.open_domain(address=target.host) as domain:
            region = await domain.register(bytearray(8))
        with pytest.raises(anyio.ClosedResourceError):
            _ = region.remote
        with pytest.raises(anyio.ClosedResourceError):
            await domain.register(bytearray(8))


@pytest.mark.parametrize("operation", ["read", "write"])
async def test_a_key_given_to_one_peer_is_useless_to_another(target, join, operation):
    async with open_fabric(target.provider) as fabric:
        acceptor = await fabric.create_acceptor(target.host, 0)
        owner, owners_server = await join(fabric, acceptor)
        other, _ = await join(fabric, acceptor)
        region = await owners_server.register(bytearray(b"private"), READ_WRITE)

        data = bytearray(7)
        if operation == "read":
            with pytest.raises(WorkError):
                await other.read_into(data, region.remote)
        else:
            # Kernel iWARP reports success, and then loses the connection.
            with suppress(WorkError):
                await other.write(b"changed", region.remote)
        await other.wait_closed()
        assert data == bytes(7)

        await owner.read_into(data, region.remote)
        assert data == b"private"
