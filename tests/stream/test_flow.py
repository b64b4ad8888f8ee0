"""Flow control, bulk transfer, and fairness to the rest of the program."""

import hashlib
import random
import time
import tracemalloc

import anyio
import pytest
from group_helpers import until
from stream_helpers import (
    KIB,
    MIB,
    NARROW,
    assert_echoes,
    assert_joined,
    echo,
    open_pair,
    receive_exactly,
)

from anyrdma import Options

pytestmark = pytest.mark.anyio

SMALLEST = Options(stream_buffer_size=32 * KIB, stream_window=64 * KIB)


async def test_a_sender_hears_of_even_a_little_that_a_slow_reader_takes(target):
    window = 256 * KIB
    async with open_pair(target, Options(stream_window=window)) as (near, far):
        await near.send(bytes(window))
        await until(lambda: far.statistics().bytes_buffered == window)
        await receive_exactly(far, 100)
        with anyio.fail_after(30):
            await near.send(bytes(100))
        with pytest.raises(anyio.WouldBlock):
            near.send_nowait(b"x")


async def exchange(pair, total):
    """Send ``total`` bytes each way at once, in mixed pieces, and compare the hashes."""
    sent, received = {}, {}

    async def send(end):
        dice, digest, left = random.Random(end), hashlib.sha256(), total
        while left:
            piece = dice.randbytes(min(left, dice.randint(1, 2 ** dice.randint(0, 18))))
            await pair[end].send(piece)
            digest.update(piece)
            left -= len(piece)
        await pair[end].send_eof()
        sent[end] = total, digest.hexdigest()

    async def receive(end):
        dice, digest, count = random.Random(end + 2), hashlib.sha256(), 0
        while True:
            try:
                piece = await pair[end].receive(dice.choice([7, 4 * KIB, 64 * KIB, MIB]))
            except anyio.EndOfStream:
                break
            digest.update(piece)
            count += len(piece)
        received[1 - end] = count, digest.hexdigest()

    async with anyio.create_task_group() as tasks:
        for end in 0, 1:
            tasks.start_soon(send, end)
            tasks.start_soon(receive, end)
    assert received == sent


@pytest.mark.sweep
async def test_both_ends_send_at_once_in_bounded_memory(target):
    total = 4 * MIB if target.slow else 64 * MIB
    options = Options(stream_window=256 * KIB) if target.slow else Options()
    async with open_pair(target, options) as pair:
        tracemalloc.start()
        try:
            await exchange(pair, total)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    # Two windows, as much again for copies, and the pieces that the test itself holds.
    assert peak < 4 * options.stream_window + 2 * MIB


@pytest.mark.parametrize("spin", [None, 0], ids=["spinning", "parking"])
async def test_the_smallest_buffers_carry_data_both_ways(target, spin):
    async with open_pair(target, SMALLEST, spin) as pair:
        await exchange(pair, 256 * KIB if target.slow else 4 * MIB)


@pytest.mark.sweep
async def test_64_kib_in_tiny_pieces_can_be_sent_before_the_peer_receives(target):
    size = 128 if target.slow else 4
    data = random.Random(0).randbytes(64 * KIB)
    async with open_pair(target, SMALLEST) as (client, server):
        for start in range(0, len(data), size):
            await client.send(data[start : start + size])
        assert await receive_exactly(server, len(data)) == data


async def test_a_full_window_holds_the_sender_until_the_peer_receives(target):
    async with open_pair(target, NARROW) as (client, server):
        await client.wait_send_might_not_block()
        await client.send(bytes(NARROW.stream_window))
        with pytest.raises(TimeoutError), anyio.fail_after(0.1):
            await client.wait_send_might_not_block()
        with pytest.raises(TimeoutError), anyio.fail_after(0.1):
            await client.send(b"x")
        await server.send(b"the other way is open")
        assert await receive_exactly(client, 21) == b"the other way is open"

        await receive_exactly(server, NARROW.stream_window)
        await client.wait_send_might_not_block()
        await assert_joined(client, server)


async def test_the_callers_buffer_is_free_once_send_returns(target):
    buffer = bytearray(b"a" * 40 * KIB)
    async with open_pair(target) as (client, server):
        await client.send(buffer)
        buffer[:] = b"b"
        assert await receive_exactly(server, 40 * KIB) == b"a" * 40 * KIB


async def test_an_idle_fabric_uses_no_cpu(target):
    async with open_pair(target) as (client, server), anyio.create_task_group() as tasks:
        tasks.start_soon(echo, server)
        await assert_echoes(client)
        await anyio.wait_all_tasks_blocked()
        before = time.process_time()
        await anyio.sleep(0.5)
        # Polling would take the whole half second.
        assert time.process_time() - before < 0.05
        await client.send_eof()


async def test_a_busy_stream_does_not_starve_a_timer(target):
    async def tick():
        for _ in range(20):
            await anyio.sleep(0.005)
        done.set()

    done = anyio.Event()
    async with open_pair(target) as (client, server), anyio.create_task_group() as tasks:
        tasks.start_soon(echo, server)
        tasks.start_soon(tick)
        # Not a cancel scope, since starving the timer would starve that too.
        give_up = time.monotonic() + 30
        while not done.is_set():
            assert time.monotonic() < give_up
            await assert_echoes(client)
        await client.send_eof()
