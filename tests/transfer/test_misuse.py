"""Calls from the wrong event loop, at the wrong time, or with arguments in the wrong place."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import anyio
import pytest
from anyio.lowlevel import checkpoint

from anyrdma import transfer

pytestmark = [pytest.mark.anyio, pytest.mark.host]


async def on_another_loop(function):
    async def call():
        with anyio.fail_after(5):
            await function()

    # One of anyio's worker threads would outlive the test.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(anyio.run, call).result()


async def test_a_call_from_another_loop_is_refused_and_harms_nothing(agents, target):
    async with agents() as ends, ends.offered(b"lent") as (offer, sending):
        agent, peer, memory = ends.receiving_agent, ends.receiver, bytearray(4)
        pinned = await agent.register(memory)
        for call in (
            agent.accept,
            partial(agent.connect, target.host, ends.sending_agent.port),
            partial(agent.register, memory),
            pinned.aclose,
            peer.receive,
            partial(peer.send, b""),
            peer.aclose,
            offer.read,
            partial(offer.read_into, memory),
            offer.decline,
            offer.__aenter__,
        ):
            with pytest.raises(RuntimeError, match="open_blocking_agent"):
                await on_another_loop(call)
        await offer.read_into(memory)
        assert memory == b"lent"
        assert await sending.outcome() is None
        await pinned.aclose()
        memory.clear()


async def test_what_has_ended_can_be_closed_from_another_loop(agents):
    async with agents() as ends:
        pinned = await ends.sending_agent.register(bytearray(4))
    await on_another_loop(pinned.aclose)
    await on_another_loop(ends.sender.aclose)
    assert "closed" in repr(ends.sender)


async def test_memory_is_let_go_if_the_agent_closes_while_registering_it(target):
    async def register():
        with suppress(anyio.ClosedResourceError):
            await agent.register(memory)

    for steps in range(20):
        memory = [bytearray(100), bytearray(100)]
        async with (
            anyio.create_task_group() as tasks,
            transfer.open_agent(target.host, provider=target.provider) as agent,
        ):
            tasks.start_soon(register)
            for _ in range(steps):
                await checkpoint()
        for buffer in memory:
            buffer.clear()


async def test_arrays_in_the_place_of_the_header_are_explained(agents):
    async with agents() as ends:
        with pytest.raises(TypeError, match="Arrays and plain values go second"):
            await ends.sender.send({"weight": b"data"})
