"""Destinations that share memory."""

import random

import numpy
import pytest
from group_helpers import SOFT, on_all_ranks, run_ranks
from transfer_helpers import noise, open_ends

from anyrdma import Connection
from anyrdma.group import GroupError
from anyrdma.transfer import Pages

pytestmark = pytest.mark.anyio


async def test_arrays_that_are_tied_only_at_the_reader_are_refused_before_a_byte_moves(agents):
    source = {"embed": numpy.ones(4), "head": numpy.full(4, 2.0)}
    tied = numpy.zeros(4)
    async with agents() as ends, ends.offered(source) as (offer, _):
        with pytest.raises(ValueError, match="'embed' and array 'head' share memory"):
            await offer.read_into({"embed": tied, "head": tied})
        assert not tied.any()
        await offer.read_into({"head": tied}, partial=True)
    assert (tied == 2).all()


async def test_the_same_bytes_in_two_dtypes_are_not_cast_into_one_array(agents):
    source, tied = numpy.ones(4, "f4"), numpy.zeros(4)
    async with agents() as ends, ends.offered([source, source.view("i4")]) as (offer, _):
        with pytest.raises(ValueError, match="share memory"):
            await offer.read_into([tied, tied], cast=True)
        await offer.read_into([tied, other := numpy.zeros(4)], cast=True)
    assert (tied[0], other[0]) == (1, source.view("i4")[0])


async def test_tied_arrays_move_once(monkeypatch, carrier):
    moved, execute = [], Connection.execute

    async def count(self, work):
        moved.append(self.batch(work))
        return await execute(self, work)

    source, tied = noise(100), numpy.zeros(100, "u1")
    async with open_ends(SOFT) as ends:
        await ends.move(b"This connects the rail.")
        monkeypatch.setattr(Connection, "execute", count)
        before = ends.receiver.statistics().bytes_read
        await ends.move([source, source, source[10:20]], [tied, tied, tied[10:20]])
        assert ends.receiver.statistics().bytes_read - before == 100
    assert (tied == source).all()
    assert list(map(repr, moved)) == ["<Batch of 1 requests, 100 bytes>"] * (carrier == "rails")


@pytest.mark.parametrize("paged", [False, True])
async def test_a_read_gives_every_array_its_values_or_is_refused_for_a_reason(paged):
    chance, source = random.Random(1), noise(40)
    outcomes = set()
    async with open_ends(SOFT) as ends:
        for _ in range(150):
            memory = numpy.zeros(40, "u1")
            sizes = [8 if paged else chance.choice([0, 4, 8]) for _ in range(3)]
            theirs = [chance.randrange(0, 12, 2) for _ in sizes]
            ours = theirs if chance.random() < 0.3 else [chance.randrange(0, 32, 2) for _ in sizes]
            # Each list has, for every byte that moves, where it lies in that end's memory.
            places, arrays = [], []
            for whole, starts, pages in (source, theirs, [0, 1]), (memory, ours, [1, 0]):
                views = [whole[at : at + size] for at, size in zip(starts, sizes, strict=True)]
                arrays.append(Pages(views, pages, 2, 4) if paged else views)
                within = [4 * page + byte for page in pages for byte in (0, 1)]
                places.append(
                    [
                        at + byte
                        for at, size in zip(starts, sizes, strict=True)
                        for byte in (within if paged else range(size))
                    ]
                )
            clashes = len(set(zip(*places, strict=True))) > len(set(places[1]))
            if paged:
                # Pages that overlap are refused unless their whole buffers are tied at both ends.
                clashes = len(set(places[1])) < 4 * len(set(zip(theirs, ours, strict=True)))
            async with ends.offered(arrays[0]) as (offer, _), offer:
                if clashes:
                    with pytest.raises(ValueError, match="share memory"):
                        await offer.read_into(arrays[1])
                    assert not memory.any()
                else:
                    await offer.read_into(arrays[1])
                    assert (memory[places[1]] == source[places[0]]).all()
            outcomes.add(clashes)
    assert outcomes == {False, True}


@pytest.mark.parametrize("size", [100, 100_000, 600_000])
async def test_a_broadcast_fills_arrays_that_are_tied_as_the_roots_are(size):
    source = noise(size)

    async def body(group):
        one = source if group.rank == 0 else numpy.zeros_like(source)
        other = numpy.zeros_like(source) if group.rank == 1 else one
        await group.broadcast({"embed": one, "head": other})
        assert (one == source).all()
        assert (other == source).all()

    await on_all_ranks(SOFT, 3, body)


@pytest.mark.parametrize("size", [100, 600_000])
async def test_a_broadcast_refuses_arrays_that_are_not_tied_at_the_root(size):
    async def body(group):
        tied = numpy.zeros(size, "u1")
        await group.broadcast([tied, tied if group.rank == 2 else noise(size)])

    error = (await run_ranks(SOFT, 3, body))[2]
    assert isinstance(error, GroupError)
    assert "share memory" in str(error)


async def test_gather_refuses_blocks_that_overlap():
    async def body(group):
        if group.rank == 0:
            with pytest.raises(ValueError, match="overlap"):
                await group.gather([block := bytearray(4), block], b"abcd")

    await on_all_ranks(SOFT, 2, body)
