"""What a rank holds stays bounded, and holds nothing else up."""

import gc
import tracemalloc

import anyio
import numpy
import pytest
from group_helpers import SOFT, on_all_ranks, until

from anyrdma.group import _collective, _node, _operands, _wire
from anyrdma.transfer import Pages, Peer

pytestmark = pytest.mark.anyio


async def count_to(group, end):
    for number in range(end):
        await group.broadcast(value := numpy.array(0 if group.rank else number))
        assert value == number


async def test_unread_broadcasts_on_a_subgroup_do_not_hold_up_the_group():
    async def body(group):
        pair = await group.subgroup([0, 1])
        if group.rank:
            await group.barrier()
        await count_to(pair, 1100)
        if not group.rank:
            await group.barrier()

    await on_all_ranks(SOFT, 2, body)


async def test_a_rank_without_credit_waits_only_in_that_subgroup(target, monkeypatch):
    credit = 20 * _wire.STEP_COST
    monkeypatch.setattr(_wire, "CREDIT", credit)
    monkeypatch.setattr(_node, "_CREDIT_STEP", credit // 8)

    async def body(group):
        node, other = group._node, 1 - group.rank
        # Each is the root of one, so neither has credit with the other.
        pairs = [await group.subgroup([rank, 1 - rank]) for rank in (group.rank, other)]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(count_to, pairs[0], 50)
            await until(lambda: node.credit[other] <= 0)
            await group.barrier()
            await group.all_reduce(total := numpy.ones(2))
            assert total.tolist() == [2, 2]
            assert credit <= node.held[other] < credit + 6 * _wire.STEP_COST
            await count_to(pairs[1], 50)
        await until(lambda: node.credit[other] > credit // 2)

    await on_all_ranks(target, 2, body)


async def test_a_rank_that_ignores_its_credit_is_left_unread(monkeypatch):
    most, has_sent = 20 * _wire.STEP_COST, anyio.Event()
    monkeypatch.setattr(_node, "_MOST_HELD", most)

    async def body(group):
        if group.rank:
            await has_sent.wait()
            await until(lambda: group._node.held[0] >= most)
            await anyio.wait_all_tasks_blocked()
            assert group._node.held[0] < most + 2 * _wire.STEP_COST
        await count_to(group, 200)
        has_sent.set()

    await on_all_ranks(SOFT, 2, body)


@pytest.mark.parametrize(("anyio_backend", "subgroups"), [("trio", False), ("asyncio", True)])
async def test_memory_stays_flat(anyio_backend, monkeypatch, subgroups):
    monkeypatch.setattr(_collective, "_SIGNATURES_KEPT", 16)
    sizes, only_ours = [], [tracemalloc.Filter(True, "*/anyrdma/group/*")]

    async def body(group):
        for _ in range(2):
            for _ in range(400):
                await (await group.subgroup([0, 1]) if subgroups else group).barrier()
            if group.rank == 0:
                gc.collect()
                traces = tracemalloc.take_snapshot().filter_traces(only_ours).traces
                sizes.append(sum(trace.size for trace in traces))
            await group.barrier()
        return len(_wire.encode_goodbye(0, group._contexts.goodbye()))

    tracemalloc.start()
    try:
        goodbyes = await on_all_ranks(SOFT, 2, body)
    finally:
        tracemalloc.stop()
    # One small object for each call on each rank would be three times as much.
    assert sizes[1] - sizes[0] < 8000 < sizes[0]
    assert max(goodbyes) < 2000


@pytest.mark.parametrize("size", [2, 3])
async def test_pages_are_broadcast_as_pages_however_many(target, monkeypatch, size):
    count, offered, send = 3000, [], Peer.send
    monkeypatch.setattr(_operands, "_MOST_PARTS", 1024)

    def noting(peer, header, arrays=None):
        if arrays is not None:
            offered.append((len(arrays.buffers), len(arrays.views[0].pages)))
        return send(peer, header, arrays)

    def layers(rank):
        chance = numpy.random.default_rng(rank)
        caches = {name: chance.random((2 * count, 16)) for name in "kv"}
        return caches, chance.permutation(2 * count)[:count]

    async def body(group):
        (caches, own), (expected, _), (sources, theirs) = map(layers, [group.rank] * 2 + [1])
        await group.broadcast(Pages(caches, own, 64, stride=128), root=1)
        for name, cache in caches.items():
            expected[name][own, :8] = sources[name][theirs, :8]
            assert numpy.array_equal(cache, expected[name])

    monkeypatch.setattr(Peer, "send", noting)
    await on_all_ranks(target, size, body)
    assert sorted(offered) == sorted([(2, 1024), (2, 1024), (2, 952)] * (size - 1))
