"""What a stream registers: little at first, more while it is busy, and never past a bound."""

from dataclasses import replace

import anyio
import pytest
import trio.testing
from anyio import BrokenResourceError
from anyio.lowlevel import checkpoint
from leak_watch import open_site, returns_to
from stream_helpers import (
    KIB,
    MIB,
    assert_joined,
    assert_receives,
    assert_shrinks_to,
    listening,
    noise,
    open_pair,
    receive_all,
    registered,
    review_now,
    transfer,
    transfer_both_ways,
    unequal_pair,
)

from anyrdma import Options
from anyrdma._core.memory.domain import Domain
from anyrdma._util import budget

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("ample_locked_memory")]
host = pytest.mark.host
PAGE = 4096


@pytest.fixture
def peaks(monkeypatch):
    """The most that each domain has held at once in whole pages, and under ``None`` all of them."""
    found, register = {}, Domain._register_now

    def held(domain):
        return sum(-(-region._length // PAGE) * PAGE for region in domain._regions)

    def recording(domain, *args, **kwargs):
        region = register(domain, *args, **kwargs)
        found[domain] = max(found.get(domain, 0), held(domain))
        found[None] = max(found.get(None, 0), sum(map(held, filter(None, found))))
        return region

    monkeypatch.setattr(Domain, "_register_now", recording)
    return found


def mlx5_queue_memory(queue_pair, completion_queues):
    """Return what mlx5 pins for queues. Each is a power of two in size, and whole pages."""

    def ring(entries, size):
        return max(1 << (entries * size - 1).bit_length(), PAGE)

    # A send entry has 192 bytes of headers, then the elements or the inline data and its length.
    send_entry = 192 + max(16 * queue_pair.send_elements, 4 + queue_pair.max_inline)
    return (
        ring(queue_pair.send_depth, -(-send_entry // 64) * 64)
        + ring(queue_pair.receive_depth, 16 * queue_pair.receive_elements)
        + sum(ring(entries + 1, 64) for entries in completion_queues)
    )


async def test_a_new_stream_is_small_even_with_its_queues(target, strict):
    if target.profile not in (None, "mlx5"):
        pytest.skip("needs queues that are laid out as mlx5's")
    async with open_pair(target) as (a, b):
        for _ in range(100):
            await assert_joined(a, b)
        assert registered(a) == registered(b) == strict.pinned // 2 <= 64 * KIB
        assert len(strict.completion_queue_sizes) == 4
        queues = mlx5_queue_memory(strict.queue_pair_sizes[0], strict.completion_queue_sizes[:2])
        assert registered(a) + queues <= 256 * KIB


async def test_buffers_grow_shrink_and_grow_again(target):
    async with open_pair(target) as (a, b):
        first = registered(a)
        assert first <= 64 * KIB or target.provider == "soft"
        for sender, receiver in (a, b), (b, a), (a, b):
            await transfer(sender, receiver)
            assert registered(receiver) > first
            await assert_shrinks_to(2 * first, a, b)
            await assert_joined(a, b)
        assert a._qp.runtime.buffer_budget._taken == 0


@host
async def test_memory_goes_back_while_the_reader_stalls(target):
    data = noise(8 * MIB)
    async with open_pair(target) as (a, b), anyio.create_task_group() as tasks:
        first = registered(a, b)
        await transfer_both_ways(a, b)
        tasks.start_soon(a.send, data)
        while a.statistics().send_window:
            await checkpoint()
        await assert_shrinks_to(first, a, b)
        await assert_receives(b, data)


@host
async def test_memory_goes_back_after_an_end_of_file(target):
    async with open_pair(target) as (a, b):
        first = registered(a, b)
        await transfer_both_ways(a, b)
        await a.send_eof()
        await b.send_eof()
        await assert_shrinks_to(first, a, b)
        assert await receive_all(a) == await receive_all(b) == b""


@pytest.mark.parametrize("chatter", [0, 64, 1000])
@pytest.mark.parametrize("length", [20 * KIB, 100 * KIB, 16 * MIB])
@pytest.mark.usefixtures("needs_mock_clock")
def test_thirty_quiet_seconds_are_enough(target, strict, length, chatter):
    async def main():
        async with open_pair(target, spin=0) as (a, b):
            first = strict.pinned
            for _ in range(2):
                await transfer_both_ways(a, b, length)
                assert strict.pinned > first
                for _ in range(30):
                    await anyio.sleep(1)
                    await transfer_both_ways(a, b, chatter)
                assert strict.pinned == first

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


@host
async def test_reviews_in_the_midst_of_traffic_lose_nothing(target):
    async def review_often():
        for turn in range(1 << 30):
            for _ in range(turn % 40):
                await checkpoint()
            review_now((a, b)[turn % 3 % 2])

    async with open_pair(target, spin=0) as (a, b):
        first = registered(a, b)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(review_often)
            await transfer_both_ways(a, b, 8 * MIB)
            tasks.cancel_scope.cancel()
        await assert_shrinks_to(first, a, b)


@host
async def test_peers_cannot_push_a_fabric_past_its_limit(target, monkeypatch, peaks):
    monkeypatch.setattr(budget, "FABRIC_LIMIT", 3 * MIB)
    async with listening(target) as (fabric, listener, port):
        pairs = [
            (await fabric.connect(target.host, port), await listener.accept()) for _ in range(12)
        ]
        streams = [stream for pair in pairs for stream in pair]
        first = registered(*streams)
        for _ in range(2):
            async with anyio.create_task_group() as tasks:
                for pair in pairs:
                    tasks.start_soon(transfer_both_ways, *pair, 512 * KIB)
            review_now(*streams[::3])
        assert first < peaks[None] <= first + 3 * MIB
        await assert_shrinks_to(first, *streams)


@host
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("cap", [32 * KIB, 33_333, 57_000, 200 * KIB, 500 * KIB, MIB, 5 * MIB])
async def test_an_explicit_size_is_a_cap_at_every_moment(target, peaks, cap):
    capped = Options(stream_buffer_size=cap)
    for options in (capped, None), (None, capped):
        async with unequal_pair(target, *options) as pair:
            for _ in range(2):
                await transfer_both_ways(*pair)
                review_now(*pair)
            assert 0 < peaks[pair[options.index(capped)]._qp.domain] <= cap


@pytest.mark.parametrize(
    ("connecting", "accepting"),
    [
        (Options(stream_buffer_size=32 * KIB), Options(stream_window=64 * MIB)),
        pytest.param(Options(stream_window=64 * KIB), None, marks=host),
        pytest.param(
            Options(stream_buffer_size=700 * KIB, stream_window=64 * KIB + 1),
            Options(stream_buffer_size=40_000, stream_window=1 << 30),
            marks=host,
        ),
    ],
)
async def test_ends_of_different_sizes_work_together(target, connecting, accepting):
    async with unequal_pair(target, connecting, accepting) as (a, b):
        first = registered(a, b)
        for _ in range(2):
            await transfer_both_ways(a, b, 256 * KIB if target.slow else 2 * MIB)
            await assert_shrinks_to(first, a, b)


@pytest.mark.parametrize("spare", [0, 40 * KIB, 300 * KIB, 3 * MIB])
async def test_a_registration_that_fails_only_keeps_buffers_small(target, strict, spare):
    async with open_pair(target) as (a, b):
        first = strict.pinned
        strict.pin_limit = first + spare
        for _ in range(2):
            await transfer_both_ways(a, b, 2 * MIB)
            await assert_shrinks_to(first, a, b)
        strict.pin_limit = 1 << 40
        await transfer(a, b, 4 * MIB)
        assert strict.pinned > first + spare


@host
@pytest.mark.parametrize("graceful", [True, False])
async def test_nothing_stays_registered_after_an_end_in_mid_growth(target, graceful):
    data = noise(12 * MIB)

    async def send(stream):
        with pytest.raises((BrokenResourceError, anyio.ClosedResourceError)):
            await stream.send(data)

    async with open_site(target) as site:
        before = site.resources()
        for length in 1, 20_000, 50_000, 200_000, MIB:
            async with site.streams() as (a, b):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(send, a)
                    tasks.start_soon(send, b)
                    await assert_receives(b, data[:length])
                    await (b.aclose() if graceful else anyio.aclose_forcefully(b))
                # What had arrived stays readable, though its slots are no longer registered.
                await returns_to({"registered": 0}, lambda: {"registered": registered(a, b)})
                await assert_receives(a, data[: a.statistics().bytes_buffered])
            await returns_to(before, site.resources)
            assert site.fabric._runtime.buffer_budget._taken == 0
    assert not budget._pinned


@pytest.mark.usefixtures("needs_mock_clock")
def test_a_slot_that_fills_after_the_request_to_shrink_goes_back_too(target, strict):
    async def main():
        data = noise(100 * KIB)
        async with open_pair(target, spin=0) as (a, b):
            first = strict.pinned
            await transfer(a, b, 4 * MIB)
            with strict.cable.held():
                await anyio.sleep(20)
                await a.send(data)
            await anyio.sleep(30)
            assert strict.pinned == first
            await assert_receives(b, data)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.parametrize("cap", [None, 32 * KIB])
async def test_a_device_without_inline_data_grows_and_shrinks(target, strict, cap):
    strict.limits = replace(strict.limits, max_inline=0)
    strict.driver = replace(strict.driver, inline="most")
    async with open_pair(target, Options(stream_buffer_size=cap)) as (a, b):
        first = registered(a, b)
        assert not strict.queue_pair_sizes[0].max_inline
        for _ in range(2):
            await transfer_both_ways(a, b)
            await assert_shrinks_to(first, a, b)


@host
@pytest.mark.parametrize("limited", ["stream", "fabric"])
async def test_every_amount_of_room_to_grow_keeps_the_data_intact(target, monkeypatch, limited):
    for room in range(60 * KIB, 1200 * KIB, 40 * KIB):
        if limited == "fabric":
            monkeypatch.setattr(budget, "FABRIC_LIMIT", room)
        options = Options(stream_buffer_size=room if limited == "stream" else None)
        async with open_pair(target, options) as (a, b):
            await transfer(a, b, 600 * KIB)
