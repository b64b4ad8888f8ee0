"""When the pump spins, and for how long."""

import pytest
from core.pump_rig import SPIN, open_rig, until

from anyrdma._util.signals import Signal

pytestmark = pytest.mark.anyio


async def slow_wait_spins(rig, source):
    """Wait for a completion that outlasts any spin, and say whether there was a spin."""
    source.post()
    before = rig.checkpoints
    waiter = await rig.asleep(source)
    spun = rig.checkpoints > before
    source.complete()
    await waiter.join()
    return spun


async def waits_before_a_spin(rig, source):
    for count in range(100):
        if await slow_wait_spins(rig, source):
            return count
    pytest.fail("the pump has stopped spinning")


async def test_a_spin_ends_on_time_and_the_task_then_sleeps():
    async with open_rig(SPIN) as rig:
        assert await slow_wait_spins(rig, rig.source())
        assert rig.now == SPIN + 1


async def test_a_spin_that_finds_the_completion_neither_arms_nor_sleeps():
    async with open_rig(SPIN) as rig:
        source = await rig.dormant_source()
        source.post()
        rig.at_checkpoint[3] = source.complete
        await rig.pump.wait(source.signal, source)
        assert (source.reaped, source.arms, rig.sleeps, rig.now) == (1, 0, 0, 3)


@pytest.mark.parametrize(("duration", "extension"), [(3, 0), (4, 4), (12, 12)])
async def test_a_spin_is_extended_by_the_time_that_other_tasks_took(duration, extension):
    async with open_rig(SPIN) as rig:
        rig.duration = lambda number: duration if number == 2 else 1
        await rig.asleep(rig.source(1))
        assert rig.now == SPIN + extension + 1


async def test_busy_tasks_extend_a_spin_no_further_than_the_limit():
    async with open_rig(SPIN) as rig:
        rig.duration = lambda number: 1 if number == 1 else 4
        source = rig.source(1)
        await rig.asleep(source)
        assert rig.now == 4 * SPIN + 1
        # While others have work to do, each checkpoint is followed by only one poll.
        assert source.polls == 8 + (rig.checkpoints - 1)


async def test_the_back_off_doubles_up_to_its_bound():
    async with open_rig(SPIN) as rig:
        source = rig.source()
        gaps = [await waits_before_a_spin(rig, source) for _ in range(10)]
        assert gaps == [0, 0, 1, 3, 7, 15, 31, 63, 64, 64]


@pytest.mark.parametrize("moment", ["before a poll", "after a poll"])
async def test_success_resets_the_back_off(moment):
    async with open_rig(SPIN) as rig:
        # With work always outstanding the source is armed, as a stream's is.
        source = rig.source(1)
        assert [await waits_before_a_spin(rig, source) for _ in range(3)] == [0, 0, 1]
        assert [await slow_wait_spins(rig, source) for _ in range(3)] == [False] * 3

        def complete():
            if moment == "before a poll":
                source.complete()
            else:
                # This is the only poll before the next checkpoint, since this one was slow.
                source.after_poll = source.complete

        source.post()
        slow = rig.checkpoints + 2
        rig.duration = lambda number: 4 if number == slow else 1
        rig.at_checkpoint[slow] = complete
        await rig.pump.wait(source.signal, source)
        assert [await waits_before_a_spin(rig, source) for _ in range(3)] == [0, 0, 1]


async def test_with_no_spin_nothing_is_polled_until_an_event_comes():
    async with open_rig(0) as rig:
        source = rig.source(1)
        waiter = await rig.asleep(source)
        assert (rig.checkpoints, source.polls) == (0, 0)
        source.complete()
        await waiter.join()
        assert [await slow_wait_spins(rig, source) for _ in range(5)] == [False] * 5


@pytest.mark.parametrize("spin", [0, SPIN])
async def test_a_checkpoint_polls_only_where_spinning_is_allowed(spin):
    async with open_rig(spin) as rig:
        source = rig.source(1)
        rig.at_checkpoint[1] = source.complete
        await rig.pump.checkpoint(source)
        assert source.reaped == (1 if spin else 0)


async def test_one_task_spins_and_finds_the_completions_of_the_others():
    async with open_rig(SPIN) as rig:
        other = await rig.dormant_source()
        spinner = rig.start(rig.source(1), "spinner")
        other.post()
        waiters = []
        rig.at_checkpoint[1] = lambda: waiters.append(rig.start(other))
        rig.at_checkpoint[5] = other.complete
        await until(lambda: other.reaped)
        await waiters[0].join()
        assert (rig.channel.fetched_by[-1], rig.sleeps, spinner.ended) == ("spinner", 1, False)


async def lingering_source(rig):
    """Return a stream's like, just after a spin has found its message."""
    source = rig.source(4)
    rig.at_checkpoint[rig.checkpoints + 1] = source.complete
    await rig.pump.wait(source.signal, source)
    return source


async def test_a_source_is_not_armed_between_one_call_and_the_next():
    async with open_rig(SPIN) as rig:
        source = await lingering_source(rig)
        source.complete()
        await rig.pump.wait(source.signal, source)
        assert (source.reaped, source.arms) == (2, 0)


async def test_a_lingering_source_is_reaped_and_armed_if_no_call_follows():
    async with open_rig(SPIN) as rig:
        source = await lingering_source(rig)
        source.complete()
        await until(lambda: source.armed)
        assert source.reaped == 2


async def test_a_source_that_a_task_sleeps_for_does_not_linger():
    async with open_rig(SPIN) as rig:
        source, other = rig.source(4), rig.source(1)
        await rig.asleep(other)
        await rig.asleep(source)
        rig.at_checkpoint[rig.checkpoints + 1] = source.complete
        # Its completion is for something else, so the task sleeps on.
        source.signal, signal = Signal(), source.signal
        await rig.pump.checkpoint(source)
        assert (source.reaped, source.armed, signal.count) == (1, True, 0)


async def test_a_source_that_has_gone_quiet_is_armed_while_another_is_polled():
    async with open_rig(SPIN) as rig:
        quiet = await lingering_source(rig)
        armed_in_time = []
        rig.at_checkpoint[rig.checkpoints + 4] = lambda: armed_in_time.append(quiet.armed)
        await rig.asleep(rig.source(1))
        assert armed_in_time == [True]
