"""Scattered pages move through read_batch and write_batch."""

import random
from array import array

import numpy as np
import pytest
from anyio import ClosedResourceError

from anyrdma import Access, Options, RemoteMemoryRegion, WorkError, WorkStatus

pytestmark = pytest.mark.anyio

BOTH = Access.REMOTE_READ | Access.REMOTE_WRITE


def strided(offsets):
    return np.repeat(np.array(offsets, dtype=">i4"), 2)[::2]


@pytest.mark.parametrize(
    ("form", "count", "length"),
    [(list, 301, 24), (np.array, 129, 600), (strided, 65, 8), (tuple, 1, 8), (np.array, 0, 8)],
)
async def test_pages_go_there_and_back(pair, form, count, length):
    rng = random.Random(count)
    pages = count + 3
    here, there = (rng.sample(range(0, pages * length, length), count) for _ in range(2))
    data = rng.randbytes(pages * length)
    middle, back = bytearray(len(data)), bytearray(len(data))
    expected_middle, expected_back = bytearray(len(data)), bytearray(len(data))
    for near, far in zip(here, there, strict=True):
        expected_middle[far : far + length] = data[near : near + length]
        expected_back[near : near + length] = data[near : near + length]

    async with pair(options=Options(send_depth=128)) as (a, b):
        remote = (await b.register(middle, BOTH)).remote
        write = a.write_batch(await a.register(data), form(here), remote, form(there), length)
        read = a.read_batch(await a.register(back), form(here), remote, form(there), length)
        assert len(write) == count
        for batch in write, read, read:
            assert (await a.execute(batch)).byte_length == count * length
    assert middle == expected_middle
    assert back == expected_back


async def test_offsets_may_only_wrap_an_array(pair):
    class Wrapper:
        def __getattr__(self, name):
            return getattr(offsets, name)

    offsets, target = np.array([2, 0]), bytearray(4)
    async with pair() as (a, b):
        remote = (await b.register(b"abcd", Access.REMOTE_READ)).remote
        await a.execute(a.read_batch(await a.register(target), Wrapper(), remote, [0, 2], 2))
    assert target == b"cdab"


async def test_offsets_are_copied(pair):
    target = bytearray(4)
    async with pair() as (a, b):
        remote = (await b.register(target, BOTH)).remote
        offsets = np.array([0, 2], dtype=np.uint64)
        batch = a.write_batch(await a.register(b"abcd"), offsets, remote, offsets[::-1], 2)
        assert offsets.tolist() == [0, 2]
        offsets[:] = 1 << 40
        await a.execute(batch)
        await a.read_into(bytearray(1), remote)
    assert target == b"cdab"


async def test_mistakes_are_caught_before_posting(pair):
    async with pair() as (a, b):
        region = await a.register(bytearray(64))
        remote = (await b.register(bytearray(32), BOTH)).remote
        for form in list, np.array:
            for here, there, length, error, text in [
                ([0, 57], [0, 0], 8, ValueError, r"^offsets\[1\] is 57"),
                ([0, -1], [0, 0], 8, ValueError, r"^offsets\[1\] is -1"),
                ([0, 0], [25, 0], 8, ValueError, r"remote_offsets\[0\] is 25"),
                ([0], [0], 33, ValueError, r"remote_offsets\[0\] is 0"),
                ([0, 8], [0], 8, ValueError, "one of each"),
                ([0], [0], 0, ValueError, "positive"),
                ([0.5], [0], 8, TypeError, "integers"),
                ([[0]], [0], 8, TypeError, "integers"),
            ]:
                with pytest.raises(error, match=text):
                    a.write_batch(region, form(here), remote, form(there), length)
        for unordered in {0, 8}, np.ma.array([0, 8]):
            with pytest.raises(TypeError, match="plain sequence"):
                a.write_batch(region, unordered, remote, [0, 8], 8)
        with pytest.raises(ValueError, match="read-only"):
            a.read_batch(await a.register(bytes(8)), [0], remote, [0], 8)
        with pytest.raises(ValueError, match="another protection domain"):
            a.read_batch(await b.register(bytearray(8)), [0], remote, [0], 8)

        batch = a.read_batch(region, [56, 0], remote, [24, 0], 8)
        assert (await a.execute(batch)).byte_length == 16
        await region.aclose()
        with pytest.raises(ClosedResourceError):
            await a.execute(batch)


async def test_the_page_that_failed_is_named(pair, target):
    if target.is_iwarp:
        pytest.skip("kernel iWARP does not say which request the peer refused")
    async with pair() as (a, b):
        real = (await b.register(bytearray(32), BOTH)).remote
        stretched = RemoteMemoryRegion(real.address, 1 << 20, real.rkey)
        region = await a.register(bytes(64))
        with pytest.raises(WorkError, match=f"{real.address + 65536:#x}.*number 2 of 4") as caught:
            await a.execute(a.write_batch(region, [0] * 4, stretched, [0, 8, 65536, 16], 8))
        assert caught.value.status is WorkStatus.REM_ACCESS_ERR


@pytest.mark.host
async def test_offsets_count_from_an_element_and_stay_within_it(pair):
    data, back, offsets = bytes(range(16)), bytearray(16), array("Q", [4, 0])
    async with pair() as (a, b):
        remote = (await b.register(middle := bytearray(8), BOTH)).remote
        source, sink = await a.register(data), await a.register(back)
        await a.execute(a.write_batch(source.gather(8, 8), offsets, remote, [0, 4], 4))
        await a.execute(a.read_batch(sink.scatter(2, 8), offsets, remote, offsets, 4))
        assert middle == back[2:10] == data[12:] + data[8:12]
        with pytest.raises(ValueError, match=r"offsets\[0\] is 4.*outside"):
            a.read_batch(sink.scatter(2, 7), offsets, remote, offsets, 4)
        with pytest.raises(TypeError, match="ScatterElement"):
            a.read_batch(sink.gather(), offsets, remote, offsets, 4)


@pytest.mark.parametrize("form", [np.asarray, list])
@pytest.mark.parametrize(("dtype", "reach"), [("i4", 1 << 31), (">u4", 1 << 32), ("i2", 1 << 15)])
async def test_offsets_that_may_have_wrapped_are_refused(pair, form, dtype, reach):
    offsets = form(np.array([4096], dtype))
    fits, too_long = (RemoteMemoryRegion(4096, reach + more, 1) for more in (7, 8))
    async with pair() as (a, _):
        region = await a.register(bytearray(8))
        assert len(a.read_batch(region, [0], fits, offsets, 8)) == 1
        with pytest.raises(ValueError, match=r"remote_offsets .* may have wrapped; .* int64"):
            await a.read_pages_into(region, too_long, offsets, 8)
        with pytest.raises(ValueError, match="may have wrapped"):
            a.write_batch(region, [0], too_long, offsets, 8)
