"""Scattered pages."""

import random
import sys

import numpy
import pytest
from transfer_helpers import KIB, MIB, noise

from anyrdma import Connection
from anyrdma.transfer import Pages

pytestmark = pytest.mark.anyio


def rows(layer, indices, page, stride):
    return [layer[index * stride :][:page].tobytes() for index in indices]


@pytest.mark.parametrize("pinned", ["neither", "source", "destination", "both"])
async def test_pages_land_in_their_places_and_nowhere_else(agents, target, pinned):
    chance = random.Random(pinned)
    shapes = [(3, 40, 100), (2, 24, 70 * KIB)]
    shapes += [] if target.slow else [(1, 9000, 4 * KIB + 1), (1, 6, 5 * MIB)]
    async with agents() as ends:
        for layers, count, page in shapes:
            strides = [page + chance.choice([0, 0, 28]) for _ in range(2)]
            source = noise(layers * count * strides[0]).reshape(layers, -1)
            destination = numpy.zeros((layers, count * strides[1]), "u1")
            # The first few are adjacent at both ends.
            half = count // 2
            there, here = ([0, 1, *chance.sample(range(2, count), half)] for _ in range(2))
            if pinned in ("source", "both"):
                await ends.sending_agent.register(source)
            if pinned in ("destination", "both"):
                await ends.receiving_agent.register(destination)
            await ends.move(
                Pages(list(source), there, page, strides[0]),
                Pages(list(destination), here, page_bytes=page, stride=strides[1]),
            )
            for lent, filled in zip(source, destination, strict=True):
                assert rows(filled, here, page, strides[1]) == rows(lent, there, page, strides[0])
                for index in here:
                    filled[index * strides[1] :][:page] = 0
            assert not destination.any()


@pytest.mark.host
async def test_pages_can_be_gathered_into_rows_and_scattered_from_them(agents):
    cache = numpy.arange(80, dtype="f2").reshape(10, 8)
    async with agents() as ends:
        await ends.sending_agent.register(cache)
        gathered = await ends.move(Pages({"k": cache}, [7, 2, 3, 9, 0], 16))
        assert (gathered["k"] == cache[[7, 2, 3, 9, 0]]).all()
        copy = numpy.zeros_like(cache)
        await ends.receiving_agent.register(copy)
        await ends.move(cache[:5], Pages(copy, range(9, 0, -2), 16))
        assert (copy[9:0:-2] == cache[:5]).all()
        assert (await ends.move(Pages(cache, [], 16))).shape == (0, 8)


@pytest.mark.host
async def test_pages_need_no_numpy(agents, monkeypatch):
    source, destination = bytes(range(20)), bytearray(20)
    monkeypatch.setitem(sys.modules, "numpy", None)
    async with agents() as ends:
        await ends.sending_agent.register(source)
        await ends.receiving_agent.register(destination)
        await ends.move(Pages(source, [9, 7, 5, 3, 1], 2), Pages(destination, range(5), 2))
    assert destination == bytes([18, 19, 14, 15, 10, 11, 6, 7, 2, 3]) + bytes(10)


@pytest.mark.host
@pytest.mark.carrier("rails")
async def test_adjacent_pages_are_one_read(agents, monkeypatch):
    counts, execute = [], Connection.execute

    async def counting(connection, work):
        items = work if isinstance(work, list) else [work]
        counts.append(sum(len(each) if hasattr(each, "__len__") else 1 for each in items))
        return await execute(connection, work)

    source, destination = noise(1000 * 64), bytearray(1000 * 64)
    async with agents() as ends:
        await ends.sending_agent.register(source)
        await ends.receiving_agent.register(destination)
        monkeypatch.setattr(Connection, "execute", counting)
        there, here = [*range(100, 400), 7, *range(500, 700)], [*range(501)]
        await ends.move(Pages(source, there, 64), Pages(destination, here, 64))
    assert counts[-1] == 3


@pytest.mark.host
@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "i4", "u8"])
async def test_narrow_indices_are_widened(agents, dtype):
    cache = noise(128 * 512).reshape(128, 512)
    async with agents() as ends:
        pages = Pages(cache, numpy.array([127, 64], dtype), numpy.int16(512))
        assert (await ends.move(pages) == cache[[127, 64]]).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 4], 16), ValueError, "array 1 has 4 pages, so index 4"),
        (([-1], 16), ValueError, "index -1 is negative"),
        (([1.0], 16), TypeError, "sequence of integers"),
        ((numpy.zeros((2, 2), int), 16), TypeError, "flat sequence"),
        ((numpy.array([True]), 16), TypeError, "booleans"),
        (({1, 2}, 16), TypeError, "must have an order"),
        (([0], 0), ValueError, "must be positive"),
        (([0], 16, 8), ValueError, "at most stride"),
        (([0], 6), ValueError, "elements of 4 bytes"),
    ],
)
def test_mistakes_are_caught_when_pages_are_made(arguments, error, message):
    with pytest.raises(error, match=message):
        Pages([numpy.zeros(32, "f4"), numpy.zeros(16, "f4")], *arguments)


@pytest.mark.host
async def test_pages_that_do_not_match_leave_the_offer_open(agents):
    cache = bytearray(64)
    async with agents() as ends, ends.offered(Pages([b"x" * 64], [0, 1], 8)) as (offer, _):
        for wrong, message in (
            (Pages([cache], [0], 8), "page count of 2 in the offer, and 1"),
            (Pages([cache], [0, 1], 16), "page_bytes 8 in the offer, and 16"),
            (Pages([cache, cache], [0, 1], 8), "1 arrays, and the destination 2"),
            (Pages([cache], [3, 3], 8), "a page twice"),
        ):
            with pytest.raises(ValueError, match=message):
                await offer.read_into(wrong)
        assert not any(cache)
        await offer.read_into(Pages([cache], [7, 0], 8))
    assert cache == b"x" * 8 + bytes(48) + b"x" * 8
