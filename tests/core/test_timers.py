"""The timers alone, on a clock that the test sets."""

import asyncio
import math
from functools import partial
from random import Random

import anyio
import pytest
import trio.testing

from anyrdma._util.timers import Timers

pytestmark = pytest.mark.anyio


class Bench:
    def __init__(self):
        self.now = 0.0
        self.timers = Timers(lambda: self.now)
        self.calls = []
        self.a, self.b, self.c = (partial(self.calls.append, name) for name in "abc")

    def move_to(self, now):
        """Set the clock, and return the names of the callbacks that this makes due."""
        self.now = now
        self.calls.clear()
        self.timers.call_due()
        return "".join(self.calls)


@pytest.fixture
async def bench():
    return Bench()


async def test_a_timer_is_never_early_and_at_most_an_eighth_late(bench):
    random = Random(0)
    for _ in range(2000):
        start, delay = random.uniform(0, 1e6), 10 ** random.uniform(-3, 4)
        bench.now = start
        bench.timers.call_later(delay, bench.a)
        assert bench.move_to(math.nextafter(start + delay, 0)) == ""
        assert bench.move_to(start + delay * 1.125) == "a"
        assert bench.timers.next_deadline == math.inf


async def test_timers_that_start_close_together_share_wake_ups(bench):
    for number in range(1000):
        bench.now = number / 100
        bench.timers.call_later(10, partial(bench.calls.append, "x"))
    batches = []
    while (deadline := bench.timers.next_deadline) < math.inf:
        batches.append(bench.move_to(deadline))
    assert (len(batches), len("".join(batches))) == (9, 1000)


@pytest.mark.parametrize("delay", [4, 8, 16])
async def test_a_second_timer_replaces_the_first(bench, delay):
    bench.timers.call_later(8, bench.a)
    bench.timers.call_later(delay, bench.a)
    assert [now for now in range(30) if bench.move_to(now)] == [delay]


@pytest.mark.parametrize(
    ("first", "second", "due"), [(8, 4, 4), (8, 16, 8), (8, math.inf, 8), (math.inf, 8, 8)]
)
async def test_call_sooner_keeps_the_earlier_of_the_two(bench, first, second, due):
    bench.timers.call_later(first, bench.a)
    bench.timers.call_sooner(second, bench.a)
    assert [now for now in range(30) if bench.move_to(now)] == [due]


async def test_the_rounding_of_call_sooner_does_not_put_a_timer_off(bench):
    bench.timers.call_later(8, bench.a)
    bench.now = 0.5
    bench.timers.call_sooner(7.4, bench.a)
    assert bench.move_to(8) == "a"


async def test_an_infinite_delay_only_cancels(bench):
    bench.timers.call_later(8, bench.a)
    bench.timers.call_later(math.inf, bench.a)
    assert bench.timers.next_deadline == math.inf
    assert bench.move_to(1e300) == ""


async def test_cancelling_removes_one_timer_and_may_be_repeated(bench):
    for callback, delay in (bench.a, 4), (bench.b, 8), (bench.c, 8):
        bench.timers.call_later(delay, callback)
    for callback in bench.a, bench.b, bench.a:
        bench.timers.cancel(callback)
    assert bench.timers.next_deadline == 8
    assert bench.move_to(8) == "c"


@pytest.mark.parametrize("delay", [8, 16], ids=["same-deadline", "later-deadline"])
async def test_a_callback_can_cancel_another_that_is_due(bench, delay):
    bench.timers.call_later(8, partial(bench.timers.cancel, bench.a))
    bench.timers.call_later(delay, bench.a)
    bench.timers.call_later(delay, bench.b)
    assert bench.move_to(20) == "b"


async def test_a_callback_that_sets_its_own_timer_runs_once_for_each_wake_up(bench):
    def again():
        bench.a()
        bench.timers.call_later(8, again)

    bench.timers.call_later(8, again)
    assert [bench.move_to(now) for now in (100, 107, 108)] == ["a", "", "a"]


async def test_callbacks_run_by_deadline_and_then_in_the_order_of_their_timers(bench):
    for callback, delay in (bench.c, 16), (bench.b, 8), (bench.a, 8):
        bench.timers.call_later(delay, callback)
    assert bench.move_to(20) == "bac"


async def test_nothing_is_called_after_a_stop(bench):
    for callback, delay in (bench.a, 8), (bench.timers.stop, 8), (bench.b, 8), (bench.c, 16):
        bench.timers.call_later(delay, callback)
    assert bench.move_to(20) == "a"
    await bench.timers.run()
    assert bench.move_to(40) == ""


def test_run_wakes_for_each_deadline_even_in_a_cancelled_scope():
    times = []

    async def main():
        timers = Timers(trio.current_time)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(timers.run)
            await trio.testing.wait_all_tasks_blocked()
            timers.call_later(64, timers.stop)
            for delay in 16, 8, 32:
                timers.call_later(delay, lambda: times.append(trio.current_time()))
            nursery.cancel_scope.cancel()
        times.append(trio.current_time())

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert times == [8, 16, 32, 64]


async def test_run_hears_of_a_sooner_timer_and_of_a_stop_while_it_sleeps():
    timers, called = Timers(anyio.current_time), anyio.Event()
    timers.call_later(3600, partial(pytest.fail, "it was not due"))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(timers.run)
        await anyio.wait_all_tasks_blocked()
        timers.call_later(0.001, called.set)
        with anyio.move_on_after(10):
            await called.wait()
        timers.stop()
    assert called.is_set()


def test_on_asyncio_a_timer_can_be_set_outside_any_task():
    async def main():
        loop = asyncio.get_running_loop()
        timers = Timers(loop.time)
        running = asyncio.create_task(timers.run())
        loop.call_soon(timers.call_later, 0.001, timers.stop)
        await running
        return timers.next_deadline

    assert asyncio.run(main()) == math.inf
