"""Each collective beside NumPy."""

import anyio
import numpy
import pytest
from group_helpers import on_all_ranks

from anyrdma.transfer import Pages

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[1, 2, 3, 4, 5, 8])
def size(request, target):
    if (request.param == 4) != (target.provider == "verbs"):
        pytest.skip("four ranks are for devices, and the other sizes for soft")
    return request.param


def numbers(rank, count, dtype="f8"):
    return numpy.random.default_rng([rank, count]).integers(1, 4, count).astype(dtype)


def lengths(target, size):
    """In elements of 8 bytes: in a header, lent, by chain, and in several chunks."""
    return [0, 1, 7, 5003, 40_001] + ([] if target.slow or size > 3 else [size * 1_100_001])


async def test_reductions(target, size):
    async def body(group):
        rank = group.rank
        for count in lengths(target, size):
            total = sum(numbers(each, count) for each in range(size))
            await group.all_reduce(array := numbers(rank, count))
            assert numpy.array_equal(array, total)
            await group.reduce(array := numbers(rank, count), root=(root := count % size))
            assert numpy.array_equal(array, total if rank == root else numbers(rank, count))
            part = await group.reduce_scatter(numbers(rank, count))
            assert numpy.array_equal(part, numpy.array_split(total, size)[rank])

    await on_all_ranks(target, size, body)


async def test_moving_blocks(target, size):
    async def body(group):
        rank = group.rank
        await group.barrier()
        for count in lengths(target, size)[:5]:
            root, every = count % size, [numbers(each, count) for each in range(size)]
            await group.broadcast(array := numbers(rank, count), root)
            assert numpy.array_equal(array, every[root])
            await group.all_gather(into := numpy.zeros((size, count)), every[rank])
            assert numpy.array_equal(into, every)
            into = numpy.zeros((size, count)) if rank == root else None
            await group.gather(into, every[rank], root)
            assert rank != root or numpy.array_equal(into, every)
            await group.scatter(own := numpy.zeros(count), into, root)
            assert numpy.array_equal(own, every[rank])
            out = numpy.array([every[rank] + 10 * each for each in range(size)])
            await group.all_to_all(into := numpy.zeros((size, count)), out)
            assert numpy.array_equal(into, numpy.array(every) + 10 * rank)

    await on_all_ranks(target, size, body)


@pytest.mark.host
@pytest.mark.parametrize("count", [5, 9000])
async def test_every_operation_on_every_kind_of_element(target, count):
    cases = [
        ("sum", "i1", numpy.add),
        ("sum", "?", numpy.logical_or),
        ("Prod", "c8", numpy.multiply),
        ("min", "f2", numpy.minimum),
        ("max", ">u8", numpy.maximum),
        ("and", "i4", numpy.bitwise_and),
        ("or", "u2", numpy.bitwise_or),
        ("xor", "?", numpy.bitwise_xor),
    ]

    async def body(group):
        for op, dtype, function in cases:
            await group.all_reduce(array := numbers(group.rank, count, dtype), op)
            expected = function.reduce([numbers(each, count, dtype) for each in range(3)])
            assert numpy.array_equal(array, expected.astype(dtype))
        mean = sum(numbers(each, count) for each in range(3)) / 3
        await group.all_reduce(array := numbers(group.rank, count), "mean")
        assert numpy.array_equal(array, mean)
        await group.reduce(array := numbers(group.rank, count), "avg")
        assert group.rank or numpy.array_equal(array, mean)

    await on_all_ranks(target, 3, body)


@pytest.mark.host
@pytest.mark.parametrize("count", [100, 50_000])
async def test_every_rank_gets_the_same_bits(target, count):
    async def body(group):
        chance = numpy.random.default_rng(group.rank)
        sums = (chance.random(count) * 10.0 ** chance.integers(-8, 8, count)).astype("f4")
        zeros = chance.choice([0.0, -0.0, numpy.nan, -numpy.nan], count)
        await group.all_reduce(sums)
        await group.all_reduce(zeros, "min")
        return sums.tobytes() + zeros.tobytes()

    assert len(set(await on_all_ranks(target, 6, body))) == 1


@pytest.mark.host
@pytest.mark.parametrize("scale", [1, 30_000])
async def test_blocks_may_differ_in_size(target, scale):
    def block(rank, other=0):
        return numpy.full((rank + other) * scale, 10 * rank + other)

    async def body(group):
        rank, ranks = group.rank, range(3)
        await group.all_gather(into := [block(each) * 0 for each in ranks], block(rank))
        assert all((into[each] == block(each)).all() for each in ranks)
        into = [block(each, rank) * 0 for each in ranks]
        await group.all_to_all(into, [block(rank, each) for each in ranks])
        assert all((into[each] == block(each, rank)).all() for each in ranks)
        counts = [0, scale, 2 * scale]
        part = await group.reduce_scatter(numpy.ones(3 * scale), counts=counts)
        assert part.tolist() == [3] * counts[rank]

    await on_all_ranks(target, 3, body)


@pytest.mark.host
@pytest.mark.parametrize("count", [8, 8000, 200_000])
async def test_a_broadcast_takes_any_arrays(target, count):
    async def body(group):
        rank = group.rank
        state = {"w": numbers(rank, count), "none": numpy.zeros(0), "b": bytearray([rank] * 3)}
        await group.broadcast(dict(reversed(state.items())) if rank else state, root=2)
        assert (state["w"] == numbers(2, count)).all()
        assert state["b"] == b"\2\2\2"
        cache = numbers(rank, count).reshape(8, -1)
        await group.broadcast(Pages([cache], [rank, 7], count), root=1)
        assert (cache[[rank, 7]] == numbers(1, count).reshape(8, -1)[[1, 7]]).all()

    await on_all_ranks(target, 3, body)


@pytest.mark.host
async def test_subgroups_run_beside_each_other_and_their_group(target):
    async def body(group):
        odd, even = await group.subgroup([3, 1]), await group.subgroup(range(0, 5, 2))
        own = odd or even
        assert (odd is None) == (group.rank % 2 == 0)
        assert own.rank == {3: 0, 1: 1, 0: 0, 2: 1, 4: 2}[group.rank]
        ours, everyones = numpy.array([group.rank]), numpy.array([group.rank])
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(own.all_reduce, ours)
            tasks.start_soon(group.all_reduce, everyones)
        return ours.item(), everyones.item()

    assert await on_all_ranks(target, 5, body) == [(6, 10), (4, 10), (6, 10), (4, 10), (6, 10)]


async def test_ranks_have_links_of_their_own_whichever_asks_first(target):
    async def body(group):
        after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
        await (await group.peer(after)).send(bytes([group.rank]))
        await group.barrier()
        assert await group.peer(after) is await (await group.subgroup([0, 1, 2])).peer(after)
        header = (await (await group.peer(before)).receive()).header
        await group.barrier()
        return header[0]

    assert await on_all_ranks(target, 3, body) == [2, 0, 1]


@pytest.mark.host
async def test_a_mistake_in_the_arguments_breaks_nothing(target):
    async def body(group):
        four = numpy.zeros(4)
        for call, message in [
            (lambda: group.all_reduce(four, "median"), "one of sum"),
            (lambda: group.all_reduce(four, "xor"), "no xor of float64"),
            (lambda: group.all_reduce(four.astype(int), "mean"), "no mean of int64"),
            (lambda: group.all_reduce(b"1234"), "read-only"),
            (lambda: group.all_reduce([four]), "one array"),
            (lambda: group.all_reduce(four[::2]), "not contiguous"),
            (lambda: group.broadcast(four, 2), "no rank 2"),
            (lambda: group.broadcast(Pages(four, [1, 1], 8), 1 - group.rank), "a page twice"),
            (lambda: group.all_gather(numpy.zeros(5), four), "cannot share"),
            (lambda: group.all_gather(numpy.zeros(6), four), "3 elements for this rank, not 4"),
            (lambda: group.all_gather(numpy.zeros(8, int), four), "does not go with"),
            (lambda: group.all_gather([four], four), "1 arrays, and the group 2"),
            (lambda: group.all_to_all(four, four), "in place"),
            (lambda: group.reduce_scatter(four, counts=[1, 2]), "must share 4"),
            (lambda: group.subgroup([0, 0]), "twice"),
            (lambda: group.peer(group.rank), "itself"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                await call()
        await group.barrier()

    await on_all_ranks(target, 2, body)
