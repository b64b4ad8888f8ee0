"""Ranks that leave first, and disagreements that no later call would bring out."""

import threading

import anyio
import numpy
import pytest
from group_helpers import SOFT, Store, assert_all_name, on_all_ranks, run_ranks, until

from anyrdma import Options
from anyrdma.group import GroupError, open_group

pytestmark = pytest.mark.anyio


async def test_a_rank_that_finishes_first_leaves_its_messages_to_a_busy_one():
    store, is_busy, has_sent, got = Store(), threading.Event(), threading.Event(), []

    async def run(rank):
        keywords = {"host": "127.0.0.1", "provider": "soft", "store": store}
        options = None if rank else Options(close_timeout=1)
        async with open_group(rank, 2, options=options, **keywords) as group:
            await group.barrier()
            if rank:
                is_busy.set()
                assert has_sent.wait(30)
                # This blocks the event loop for longer than closing a stream would wait.
                threading.Event().wait(1.5)
            else:
                await until(is_busy.is_set)
            for number in range(20):
                await group.broadcast(value := numpy.array(0 if rank else number))
                got.append(value.item())
            has_sent.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, anyio.run, run, 1)
        tasks.start_soon(run, 0)
    assert got == [*range(20)] * 2


@pytest.mark.parametrize("busy", [0, 1])
async def test_a_rank_that_has_only_a_control_link_waits_for_a_busy_one_too(busy):
    store, is_busy, left = Store(), threading.Event(), []

    async def run(rank):
        keywords = {"host": "127.0.0.1", "provider": "soft", "store": store}
        options = None if rank == busy else Options(close_timeout=1)
        async with open_group(rank, 2, options=options, **keywords):
            if rank == busy:
                is_busy.set()
                # This blocks the event loop for longer than closing a stream would wait.
                threading.Event().wait(1.5)
            else:
                await until(is_busy.is_set)
        left.append(rank)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, anyio.run, run, busy)
        tasks.start_soon(run, 1 - busy)
    assert sorted(left) == [0, 1]


async def test_rank_0_passes_no_goodbye_to_a_busy_rank_once_it_has_said_its_own():
    store, is_busy, left = Store(), threading.Event(), []

    async def run(rank):
        keywords = {"host": "127.0.0.1", "provider": "soft", "store": store}
        options = None if rank else Options(close_timeout=1)
        async with open_group(rank, 3, options=options, **keywords) as group:
            if rank == 1:
                joined.set()
                assert is_busy.wait(30)
            elif rank == 2:
                await until(lambda: group._node.departures and not group._node._telling)
                is_busy.set()
                threading.Event().wait(2.5)
            else:
                await until(joined.is_set)
        left.append(rank)

    joined = threading.Event()
    async with anyio.create_task_group() as tasks:
        for rank in range(3):
            tasks.start_soon(anyio.to_thread.run_sync, anyio.run, run, rank)
    assert sorted(left) == [0, 1, 2]


async def test_leaving_does_not_wait_for_the_others_to_call(target):
    store, has_left, got = Store(), anyio.Event(), []

    async def run(rank):
        keywords = {"host": target.host, "provider": target.provider, "store": store}
        async with open_group(rank, 2, **keywords) as group:
            if rank:
                await has_left.wait()
            # These are more subgroups than a goodbye lists.
            for number in range(100):
                pair = await group.subgroup([0, 1])
                await pair.broadcast(value := numpy.array(0 if rank else number))
                got.append(value.item())
            if rank:
                with pytest.raises(GroupError, match="rank 0 left the group without calling"):
                    await (await group.subgroup([0, 1])).broadcast(value)
        has_left.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, 0)
        tasks.start_soon(run, 1)
    assert got == [*range(100)] * 2


@pytest.mark.parametrize("size", [2, 3, 5])
async def test_ranks_that_each_take_themselves_for_the_last_root_raise(size):
    async def body(group):
        await group.barrier()
        await group.broadcast(bytearray(1), group.rank)

    # A rank may have left before any other has made its call.
    errors = list(filter(None, await run_ranks(SOFT, size, body)))
    assert errors
    for error in errors:
        assert isinstance(error, GroupError), repr(error)
        assert "disagree" in str(error)


async def run_in_turn(order, body):
    """Each rank starts its body only once those before it have left."""
    store, left, outcomes = Store(), [], {}

    async def run(rank):
        try:
            async with open_group(
                rank, len(order), host="127.0.0.1", provider="soft", store=store
            ) as group:
                await until(lambda: len(left) == order.index(rank))
                await body(group)
        except GroupError as error:
            outcomes[rank] = error
        left.append(rank)

    async with anyio.create_task_group() as tasks:
        for rank in order:
            tasks.start_soon(run, rank)
    return outcomes


async def test_a_last_broadcast_among_gathers_is_named_without_a_timeout():
    async def body(group):
        if group.rank == 2:
            # Its messages go to ranks 0 and 3.
            await group.broadcast(bytes(1), root=2)
        else:
            await group.gather(bytearray(4), bytes(1), root=1)

    outcomes = await run_in_turn([2, 1, 0, 3], body)
    assert_all_name([outcomes[1]], [1, 2], "ranks 1 and 2 disagree")


async def test_a_rank_that_left_unheard_is_named_without_a_timeout():
    async def body(group):
        # Once rank 0 has left, nobody passes on rank 1's goodbye.
        if group.rank == 2:
            await (await group.subgroup([1, 2])).broadcast(bytearray(1))

    outcomes = await run_in_turn([0, 1, 2], body)
    assert_all_name([outcomes[2]], [1], "rank 1 has left or was lost, without calling broadcast")


async def test_a_disagreement_that_the_program_has_seen_is_not_raised_again():
    async def body(group):
        with pytest.raises(GroupError, match="disagree"):
            await group.all_reduce(numpy.zeros(1 + group.rank))

    await on_all_ranks(SOFT, 2, body)
