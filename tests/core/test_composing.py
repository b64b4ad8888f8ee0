"""Batches among requests, regions in place of buffers, and NumPy's numbers."""

import array
import random

import anyio
import numpy as np
import pytest
from stream_helpers import open_pair
from strict_double import Adapter, installed
from targets import strict_target

from anyrdma import (
    Access,
    Capability,
    Message,
    Options,
    RdmaAttribute,
    ReadWorkRequest,
    ReceiveWorkRequest,
    WorkError,
    WriteWorkRequest,
)
from anyrdma.testing import connection_pair

pytestmark = pytest.mark.anyio

READ_WRITE = Access.REMOTE_READ | Access.REMOTE_WRITE


async def test_batches_and_requests_make_one_piece_of_work(pair):
    async with pair() as (a, b):
        far = await b.register(bytearray(6), READ_WRITE)
        text, copy = await a.register(b"abcdef"), await a.register(bytearray(6))
        pages = a.write_batch(text, [0, 2], far.remote, [2, 0], 2)
        rest = a.batch(WriteWorkRequest(text.gather(4), far.remote.sub_region(4)))
        work = [pages, rest, a.batch([]), pages, ReadWorkRequest(copy.scatter(), far.remote)]

        async def post(work):
            return await (await a.post(work)).wait()

        joined = a.batch(work)
        assert (len(joined), len(rest)) == (6, 1)
        for run, what in (a.execute, work), (post, iter(work)), (post, a.batch([joined])):
            far.buffer[:] = copy.buffer[:] = bytes(6)
            assert (await run(what)).byte_length == 16
            assert copy.buffer == b"cdabef"


@pytest.mark.parametrize("depth", [1, 3, 8, 64])
async def test_joined_pages_and_requests_all_arrive_whatever_the_depth(pair, depth):
    chance, page, layers = random.Random(depth), 2048, 6
    sources = [chance.randbytes(12 * page) for _ in range(layers)]
    sinks = [bytearray(12 * page) for _ in range(layers)]
    async with pair(options=Options(send_depth=depth)) as (a, b):
        work = []
        for source, sink in zip(sources, sinks, strict=True):
            far, near = await b.register(source, Access.REMOTE_READ), await a.register(sink)
            offsets = chance.sample(range(0, len(source), page), 12)
            while offsets:
                some, offsets = offsets[: (count := chance.randint(1, 5))], offsets[count:]
                if chance.random() < 0.6:
                    work.append(a.read_batch(near, some, far.remote, some, page))
                else:
                    remote = far.remote.sub_region
                    work += [ReadWorkRequest(near.scatter(at, page), remote(at)) for at in some]
        joined = a.batch(work)
        for _ in range(2):
            for sink in sinks:
                sink[:] = bytes(len(sink))
            assert (await a.execute(joined)).byte_length == layers * 12 * page
            assert sinks == sources
            assert a.statistics().sends_posted == 0


async def test_short_batches_that_are_joined_share_one_completion(pair, strict):
    async with pair() as (a, b):
        far, near = await b.register(bytes(8), Access.REMOTE_READ), await a.register(bytearray(8))
        pages = a.read_batch(near, [0, 4], far.remote, [0, 4], 4)
        before = strict.seen["unsignalled slots freed"]
        await a.execute([pages, ReadWorkRequest(near.scatter(), far.remote)] * 10)
        assert strict.seen["unsignalled slots freed"] - before == 29


async def test_a_failure_in_joined_work_names_its_request(pair):
    async with pair() as (a, b):
        far, shut = await b.register(bytes(4), Access.REMOTE_READ), await b.register(bytes(4))
        near = await a.register(bytearray(4))
        pages = a.read_batch(near, [0, 2], far.remote, [0, 2], 2)
        await a.execute(pages)
        with pytest.raises(WorkError, match=r"ReadWorkRequest of \d bytes"):
            await a.execute([pages, ReadWorkRequest(near.scatter(), shut.remote)])


@pytest.mark.host
async def test_mistakes_in_joined_work_are_caught(pair):
    async with pair() as (a, b):
        far, near = await b.register(bytearray(1), READ_WRITE), await a.register(b"x")
        write = a.batch(WriteWorkRequest(near.gather(), far.remote))
        with pytest.raises(ValueError, match="another connection"):
            await a.execute([write, b.batch([])])
        with pytest.raises(ValueError, match="queue of their own"):
            await a.execute([write, ReceiveWorkRequest(())])
        with pytest.raises(TypeError, match="not int"):
            await a.execute([write, 1])
        await near.aclose()
        with pytest.raises(anyio.ClosedResourceError):
            await a.execute([write, write])
        assert far.buffer == b"\0"


async def test_regions_and_elements_stand_in_for_buffers(pair):
    async with pair(options=Options(receive_buffers=2)) as (a, b):
        far = await b.register(bytearray(6), READ_WRITE)
        text, copy = await a.register(b"abcdef"), await a.register(bytearray(6))
        await a.write(text, far.remote)
        await a.write(text.gather(4), far.remote)
        await a.read_into(copy, far.remote)
        assert copy.buffer == b"efcdef"
        await a.read_into(copy.scatter(3, 2), far.remote)
        assert copy.buffer == b"efceff"
        await a.read_pages_into(copy, far.remote, [2, 2, 2], 2)
        await a.read_pages_into(copy.scatter(1, 2), far.remote, [1, 0], 1)
        assert copy.buffer == b"cfedcd"
        await a.send(text)
        await a.send(text.gather(1, 2))
        assert [(await b.receive()).data for _ in range(2)] == [b"abcdef", b"bc"]

        with pytest.raises(ValueError, match="read_into: the buffer is read-only"):
            await a.read_into(text, far.remote)
        with pytest.raises(TypeError, match=r"region\.scatter"):
            await a.read_into(copy.gather(), far.remote)
        with pytest.raises(TypeError, match=r"region\.gather"):
            await a.write(copy.scatter(), far.remote)
        with pytest.raises(ValueError, match="another protection domain"):
            await a.send(far)
        await text.aclose()
        with pytest.raises(anyio.ClosedResourceError):
            await a.send(text)


@pytest.mark.host
@pytest.mark.parametrize("number", [np.uint8, np.int8, np.int64, np.uint64])
async def test_numpy_scalars_are_numbers(pair, target, needs_immediates, number):
    async with pair(options=Options(receive_buffers=2)) as (a, b):
        data = bytes(range(200)) * 2
        far = await b.register(bytearray(data), READ_WRITE)
        near, offsets = await a.register(bytearray(400)), [number(100), number(0)] * 2
        # Offsets are refused in a dtype that cannot reach a region's last page.
        small, pages = await a.register(bytearray(200)), far.remote.sub_region(0, 200)
        await a.read_pages_into(near, pages, offsets, number(100))
        assert near.buffer == (data[100:200] + data[:100]) * 2
        await a.execute(a.read_batch(small, offsets, pages, offsets, number(100)))
        await a.execute(a.write_batch(small, offsets, pages, offsets, number(100)))
        assert small.buffer == data[:200]

        await a.send(near.gather(number(100), number(100)), number(7))
        await a.write(b"x", far.remote.sub_region(number(100), number(100)), number(8))
        assert await b.receive() == Message(data[:100], 7)
        assert await b.receive() == Message(b"", 8, True)

        if not target.has_atomics:
            return
        word = (await b.register(array.array("Q", [300]), Access.REMOTE_ATOMIC)).remote
        assert await a.fetch_add(word, np.int8(-128)) == 300
        assert await a.fetch_add(word, np.int64(-72)) == 172
        assert await a.compare_swap(word, number(100), number(5)) == 100
        assert await a.fetch_add(word, number(1)) == 5


async def test_a_streams_connection_supports_no_immediates(target):
    async with open_pair(target) as (stream, _):
        connection = stream.extra(RdmaAttribute.connection)
        assert not connection.supports(Capability.IMMEDIATE)
        assert not connection.supports(Capability.IMMEDIATE | Capability.ATOMIC)
        assert connection.supports(Capability.ATOMIC) == target.has_atomics


async def test_on_iwarp_joined_work_opens_only_the_destinations_of_its_reads():
    with installed(Adapter(iwarp=True)):
        async with connection_pair("verbs", host=strict_target().host) as (a, b):
            far, text = await b.register(bytearray(4), READ_WRITE), await a.register(b"abcd")
            one, two = await a.register(bytearray(4)), await a.register(bytearray(4))
            await a.execute(
                [
                    a.write_batch(text, [0, 2], far.remote, [0, 2], 2),
                    a.read_batch(one, [0, 2], far.remote, [2, 0], 2),
                    ReadWorkRequest(two.scatter(), far.remote),
                ]
            )
            assert (one.buffer, two.buffer) == (b"cdab", b"abcd")
