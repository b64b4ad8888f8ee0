"""``send``, ``receive``, ``write`` and ``read_into``."""

from array import array
from random import Random

import anyio
import pytest

from anyrdma import Access, Message, Options, ReceiveWorkRequest

pytestmark = pytest.mark.anyio

READ_WRITE = Access.REMOTE_READ | Access.REMOTE_WRITE
BUFFERED = Options(receive_buffers=4)


async def test_messages_keep_their_boundaries_while_buffers_are_reused(pair):
    sizes = [0, 1, 79, 80, 81, 511, 512, 513, 4097, BUFFERED.max_message_size]
    async with pair(options=BUFFERED) as (a, b):
        messages = []
        for size in sizes:
            await a.send(Random(size).randbytes(size))
            messages.append(await b.receive())
        assert messages == [Message(Random(size).randbytes(size)) for size in sizes]


@pytest.mark.parametrize("spin", [0, None])
async def test_a_long_ping_pong_never_stalls(pair, target, spin):
    rounds = 50 if target.slow else 500
    async with pair(options=BUFFERED, spin=spin) as (a, b), anyio.create_task_group() as tasks:

        async def echo():
            for _ in range(rounds):
                await b.send((await b.receive()).data)

        tasks.start_soon(echo)
        for number in range(rounds):
            await a.send(b"%d" % number)
            assert (await a.receive()).data == b"%d" % number


async def test_write_and_read_into_move_any_size(pair):
    async with pair() as (a, b):
        far = await b.register(bytearray(1_000_003), READ_WRITE)
        for size in (0, 1, 513, 65537, far.length):
            data, copy = Random(size).randbytes(size), bytearray(size)
            await a.write(data, far.remote)
            await a.read_into(copy, far.remote)
            assert copy == data == bytes(far.buffer[:size])


async def test_typed_buffers_are_measured_in_bytes(pair):
    numbers, copy = array("q", [1, -2, 3]), array("q", [0, 0, 0])
    async with pair(options=BUFFERED) as (a, b):
        far = await b.register(bytearray(24), READ_WRITE)
        await a.write(numbers, far.remote)
        await a.read_into(copy, far.remote)
        await a.send(numbers)
        assert copy == numbers
        assert (await b.receive()).data == numbers.tobytes()


async def test_concurrent_helpers_do_not_mix_their_data(pair):
    async with pair() as (a, b):
        far = await b.register(bytearray(8 * 3000), READ_WRITE)

        async def round_trip(number):
            data, copy = Random(number).randbytes(3000), bytearray(3000)
            remote = far.remote.sub_region(number * 3000, 3000)
            await a.write(data, remote)
            await a.read_into(copy, remote)
            assert copy == data

        async with anyio.create_task_group() as tasks:
            for number in range(8):
                tasks.start_soon(round_trip, number)


async def test_messages_outlast_the_peers_disconnection(pair):
    async with pair(options=BUFFERED) as (a, b):
        await a.send(b"one")
        await a.send(b"two")
        await a.aclose()
        await b.wait_closed()
        assert [(await b.receive()).data for _ in range(2)] == [b"one", b"two"]
        with pytest.raises(anyio.EndOfStream):
            await b.receive()


async def test_receive_needs_receive_buffers(pair):
    async with pair() as (_, b):
        with pytest.raises(RuntimeError, match="receive_buffers"):
            await b.receive()


async def test_receive_buffers_exclude_own_receives(pair):
    async with pair(options=BUFFERED) as (_, b):
        with pytest.raises(RuntimeError, match="receive_buffers"):
            await b.post(ReceiveWorkRequest(()))


@pytest.mark.parametrize("count", [0, 3, 600])
async def test_scattered_pages_fill_a_buffer_end_to_end(pair, count):
    pages = [Random(number).randbytes(128) for number in range(600)]
    order = [7 * number % 600 for number in range(count)]
    async with pair() as (near, far):
        remote = (await far.register(b"".join(pages), Access.REMOTE_READ)).remote
        offsets = [128 * number for number in order]
        await near.read_pages_into(buffer := bytearray(128 * count), remote, offsets, 128)
        assert buffer == b"".join(pages[number] for number in order)
        with pytest.raises(ValueError, match="not 2 pages of 128"):
            await near.read_pages_into(bytearray(300), remote, [0, 128], 128)
        with pytest.raises(ValueError, match="read-only"):
            await near.read_pages_into(bytes(128), remote, [0], 128)
        with pytest.raises(ValueError, match="outside the region"):
            await near.read_pages_into(bytearray(128), remote, [remote.length - 1], 128)
