"""Ranks that are early, late or busy, and arrays that overlap or must be let go."""

import gc
import mmap
import socket
import threading

import anyio
import numpy
import pytest
from group_helpers import SOFT, Store, on_all_ranks, run_ranks, until

from anyrdma import Options
from anyrdma.group import GroupError, open_group
from anyrdma.group._node import Node
from anyrdma.transfer import Agent, Offer, Pages

pytestmark = pytest.mark.anyio


@pytest.fixture
def connects(monkeypatch):
    """Note how each attempt to connect ends: with ``None``, or with its error."""
    outcomes, connect = [], Agent.connect

    async def noting(agent, host, port):
        try:
            peer = await connect(agent, host, port)
        except OSError as error:
            outcomes.append(error)
            raise
        outcomes.append(None)
        return peer

    monkeypatch.setattr(Agent, "connect", noting)
    return outcomes


async def test_a_rank_may_open_the_next_group_while_rank_0_is_in_the_last(connects):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    totals = []

    async def run(rank):
        for turn in range(2):
            async with open_group(rank, 2, host="127.0.0.1", port=port, provider="soft") as group:
                if (turn, rank) == (0, 0):
                    # One for the first group, and two that found it still there.
                    await until(lambda: connects.count(None) >= 3)
                if turn:
                    await group.all_reduce(total := numpy.array(1 + rank))
                    totals.append(total.item())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, 0)
        tasks.start_soon(run, 1)
    assert totals == [3, 3]


async def test_a_rank_may_compute_for_longer_than_connecting_takes(connects):
    store, is_busy, may_go_on = Store(), threading.Event(), threading.Event()

    async def run(rank):
        options = Options(connect_timeout=0.5)
        keywords = {"host": "127.0.0.1", "provider": "soft", "store": store, "options": options}
        async with open_group(rank, 2, timeout=30, **keywords) as group:
            if rank:
                is_busy.set()
                assert may_go_on.wait(30)
            else:
                await until(is_busy.is_set)
            await group.barrier()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, anyio.run, run, 1)
        tasks.start_soon(run, 0)
        try:
            await until(is_busy.is_set)
            connects.clear()
            await until(lambda: any(isinstance(each, TimeoutError) for each in connects))
        finally:
            may_go_on.set()


async def test_a_rank_that_asks_for_a_link_and_then_leaves_breaks_nothing(monkeypatch):
    asked, left, connect = anyio.Event(), anyio.Event(), Agent.connect
    store, ports, ended = Store(), {}, []

    async def late(agent, host, port):
        if (agent.port, port) == (ports.get(2), ports.get(1)):
            asked.set()
            await left.wait()
        return await connect(agent, host, port)

    async def run(rank):
        async with open_group(rank, 3, host="127.0.0.1", provider="soft", store=store) as group:
            node = group._node
            ports[rank] = node._addresses[rank][1]
            if rank == 1:
                await until(lambda: len(ports) == 3)
                async with anyio.create_task_group() as asking:
                    asking.start_soon(group.peer, 2)
                    await asked.wait()
                    asking.cancel_scope.cancel()
            else:
                await until(lambda: ended)
                await (await group.subgroup([0, 2])).barrier()
        left.set()

    async def noting(node, rank, call_back=Node._call_back):
        await call_back(node, rank)
        ended.append(rank)

    monkeypatch.setattr(Agent, "connect", late)
    monkeypatch.setattr(Node, "_call_back", noting)
    async with anyio.create_task_group() as tasks:
        for rank in range(3):
            tasks.start_soon(run, rank)


async def test_arrays_that_overlap_harmfully_are_refused():
    async def body(group):
        six = numpy.arange(6)
        for call in [
            lambda: group.all_to_all(six[:], six),
            lambda: group.all_to_all(six[:4], six[2:]),
            lambda: group.all_to_all([six[:3], six[3:]], [six[3:], six[:3]]),
            lambda: group.all_gather([six, six], six.copy()),
        ]:
            with pytest.raises(ValueError, match="overlap"):
                await call()
        # Neighbours, empty blocks and one source for every rank are harmless.
        await group.all_to_all(six[:4], [six[4:], six[4:]])
        await group.all_to_all([six[1:1]] * 2, [six[1:1]] * 2)
        return six.tolist()

    assert await on_all_ranks(SOFT, 2, body) == [[4, 5] * 3] * 2


@pytest.mark.parametrize("start", [0, 2])
async def test_an_array_may_overlap_its_own_block(start):
    async def body(group):
        count = 600_000
        whole = numpy.arange(count + 2)
        await group.all_gather(whole[1:-1], whole[start:][:count])
        assert numpy.array_equal(whole[1:-1], numpy.arange(count) + start)

    await on_all_ranks(SOFT, 1, body)


async def test_a_mapping_of_pages_may_differ_in_order():
    async def body(group):
        layers = {name: numpy.full(4, ord(name) * group.rank) for name in ["ab", "ba"][group.rank]}
        await group.broadcast(Pages(layers, [1], 16), root=1)
        return {name: layer.tolist() for name, layer in layers.items()}

    assert (await on_all_ranks(SOFT, 2, body))[0] == {"a": [0, 0, 97, 97], "b": [0, 0, 98, 98]}


async def test_reduce_scatter_returns_a_flat_part_of_any_buffer():
    async def body(group):
        square = memoryview(numpy.arange(4.0).reshape(2, 2))
        return (await group.reduce_scatter(square)).tolist()

    assert await on_all_ranks(SOFT, 2, body) == [[0, 2], [4, 6]]


CALLS = {
    "broadcast": lambda group, memory: group.broadcast(memory, root=1),
    "all_reduce": lambda group, memory: group.all_reduce(memory),
    "reduce": lambda group, memory: group.reduce(memory),
    "reduce_scatter": lambda group, memory: group.reduce_scatter(memory),
    "all_gather": lambda group, memory: group.all_gather(memory, bytes(len(memory) // 3)),
    "gather": lambda group, memory: group.gather(memory, bytes(len(memory) // 3)),
    "scatter": lambda group, memory: group.scatter(memory, None, root=1),
    "all_to_all": lambda group, memory: group.all_to_all(memory, bytes(len(memory))),
    "a mistake": lambda group, memory: group.all_gather(memory, bytes(2)),
}


@pytest.mark.parametrize("length", [3, 18 << 20])
@pytest.mark.parametrize("name", CALLS)
async def test_an_error_does_not_keep_memory_from_being_closed(name, length):
    async def body(group):
        await group.barrier()
        if group.rank == 0:
            with mmap.mmap(-1, length) as memory:
                await CALLS[name](group, memory)
        else:
            await anyio.wait_all_tasks_blocked()
            raise KeyError

    gc.disable()
    try:
        outcome, *_ = await run_ranks(SOFT, 3, body)
    finally:
        gc.enable()
    assert isinstance(outcome, ValueError if name == "a mistake" else GroupError), repr(outcome)


async def test_a_cancellation_that_stops_only_the_sending_half_is_not_lost(monkeypatch):
    scope, withdrawn, read_into = anyio.CancelScope(), anyio.Event(), Offer.read_into

    async def cancelling(offer, data):
        if len(data) == 50_000:
            await withdrawn.wait()
        await read_into(offer, data)
        scope.cancel()
        # A read that has all but finished rides out a cancellation in the same way.
        with anyio.CancelScope(shield=True):
            await anyio.wait_all_tasks_blocked()
        withdrawn.set()

    async def body(group):
        blocks = [bytearray(40_000), bytearray(50_000)]
        with scope if group.rank else anyio.CancelScope():
            await group.all_gather(blocks, blocks[group.rank])
        await group.barrier()

    monkeypatch.setattr(Offer, "read_into", cancelling)
    for outcome in await run_ranks(SOFT, 2, body):
        assert "rank 1 was cancelled in all_gather" in str(outcome)
