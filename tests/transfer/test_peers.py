"""Connecting, closing, and losing a peer."""

import gc

import anyio
import pytest
from leak_watch import device_resources, process_resources, returns_to
from transfer_helpers import MIB, noise, started

from anyrdma import transfer

pytestmark = pytest.mark.anyio


async def test_headers_sent_before_closing_arrive_and_then_the_end(agents):
    async with agents() as ends:
        for number in range(100):
            await ends.sender.send(bytes([number]))
        await ends.sender.aclose()
        assert [offer.header[0] async for offer in ends.receiver] == list(range(100))
        with pytest.raises(anyio.EndOfStream):
            await ends.receiver.receive()
        with pytest.raises(anyio.BrokenResourceError, match="has disconnected"):
            await ends.receiver.send(b"")
        for call in ends.sender.receive, lambda: ends.sender.send(b""):
            with pytest.raises(anyio.ClosedResourceError):
                await call()


@pytest.mark.host
async def test_closing_ends_what_is_under_way_at_both_ends(agents):
    async with agents() as ends:
        async with ends.offered(b"lent") as (offer, sending), started(ends.sender.receive) as idle:
            await ends.sender.aclose()
        assert isinstance(sending.error, anyio.ClosedResourceError)
        assert isinstance(idle.error, anyio.ClosedResourceError)
        with pytest.raises((anyio.BrokenResourceError, transfer.WithdrawnError)):
            await offer.read()


async def test_a_program_that_fails_is_a_lost_peer_and_its_error_is_its_own(target):
    async with transfer.open_agent(target.host, provider=target.provider) as agent:

        async def fail():
            async with transfer.open_agent(target.host, provider=target.provider) as other:
                _unread = await (await other.connect(target.host, agent.port)).receive()
                raise KeyError("its own")

        async with started(fail) as failing:
            peer = await agent.accept()
            with pytest.raises(anyio.BrokenResourceError, match="was lost"):
                await peer.send(b"", b"never read")
        assert isinstance(failing.error, KeyError)
        with pytest.raises(anyio.BrokenResourceError):
            await peer.receive()


@pytest.mark.host
async def test_an_agent_serves_many_peers_and_ends_its_waiters(target):
    served = []

    async def serve():
        async for peer in agent:
            served.append(peer)
            await peer.send(b"", b"weights")

    async with (
        anyio.create_task_group() as tasks,
        transfer.open_agent(None, provider=target.provider) as agent,
        transfer.open_agent(target.host, provider=target.provider) as other,
    ):
        await agent.register(bytearray(10))
        tasks.start_soon(serve)
        for _ in range(5):
            async with await other.connect(target.host, agent.port) as peer:
                assert bytes(await (await peer.receive()).read()) == b"weights"
    assert len(served) == 5
    for call in agent.accept(), agent.connect(target.host, 1), agent.register(b"x"):
        with pytest.raises(anyio.ClosedResourceError):
            await call


async def test_a_closed_peer_leaves_nothing_behind(agents, target):
    async def visit():
        receiver = await ends.receiving_agent.connect(target.host, ends.sending_agent.port)
        pair = ends._replace(sender=await ends.sending_agent.accept(), receiver=receiver)
        await pair.move([noise(MIB), b"small"])
        await pair._replace(sender=pair.receiver, receiver=pair.sender).move([noise(MIB), b"small"])
        return pair

    def resources():
        return {**process_resources(), **device_resources(target)}

    async with agents() as ends:
        await visit()
        gc.collect()
        before = resources()
        await (await visit()).receiver.aclose()
        await returns_to(before, resources)
