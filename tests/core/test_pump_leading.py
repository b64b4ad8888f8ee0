"""Who serves the channel: a task that waits anyway, or else the background task."""

import pytest
from anyio import wait_all_tasks_blocked
from core.pump_rig import open_rig, until

pytestmark = pytest.mark.anyio
BACKGROUND = "anyrdma pump"


async def server_of_next_event(rig):
    source = rig.source(1)
    source.complete()
    await until(lambda: source.reaped)
    return rig.channel.fetched_by[-1]


async def test_a_lone_waiter_leads_until_its_own_completion_comes():
    async with open_rig(0) as rig:
        assert await server_of_next_event(rig) == BACKGROUND
        source = rig.source(1)
        leader = await rig.asleep(source, "leader")
        assert [await server_of_next_event(rig) for _ in range(2)] == ["leader"] * 2
        assert not leader.ended
        source.complete()
        await leader.join()
        assert rig.channel.fetched_by[-1] == "leader"
        assert await server_of_next_event(rig) == BACKGROUND


async def test_the_leader_steps_down_once_another_task_waits_too():
    async with open_rig(0) as rig:
        first, second = rig.source(1), rig.source(1)
        leader = await rig.asleep(first, "leader")
        follower = await rig.asleep(second, "follower")
        second.complete()
        await follower.join()
        assert not leader.ended
        first.complete()
        await leader.join()
        assert rig.channel.fetched_by == ["leader", BACKGROUND]


async def test_another_task_can_wake_the_leader_and_the_next_can_lead():
    async with open_rig(0) as rig:
        source = rig.source(1)
        for name in "first", "second":
            leader = await rig.asleep(source, name)
            assert await server_of_next_event(rig) == name
            source.signal.notify()
            await leader.join()
        assert await server_of_next_event(rig) == BACKGROUND


async def test_a_signal_wakes_its_leader_and_its_other_waiters():
    async with open_rig(0) as rig:
        source = rig.source(1)
        waiters = [await rig.asleep(source) for _ in range(3)]
        source.signal.notify()
        for waiter in waiters:
            await waiter.join()


async def test_the_signal_of_a_former_leader_does_not_wake_the_present_one():
    async with open_rig(0) as rig:
        first = rig.source(1)
        former = await rig.asleep(first)
        former.scope.cancel()
        await former.join()
        present = await rig.asleep(rig.source(1))
        first.signal.notify()
        await wait_all_tasks_blocked()
        assert not present.ended


@pytest.mark.parametrize("way", ["cancelled", "woken"])
async def test_the_background_task_takes_over_an_event_that_the_leader_left(way):
    async with open_rig(0) as rig:
        first, second = rig.source(1), rig.source(1)
        leader = await rig.asleep(first, "leader")
        follower = await rig.asleep(second, "follower")
        (leader.scope.cancel if way == "cancelled" else first.signal.notify)()
        second.complete()
        await follower.join()
        assert rig.channel.fetched_by == [BACKGROUND]


async def test_a_task_serves_an_event_that_is_there_already_without_sleeping():
    async with open_rig(0) as rig:
        source = rig.source(1)
        source.complete()
        await rig.pump.wait(source.signal, source)
        assert source.reaped == 1
        assert BACKGROUND not in rig.channel.fetched_by


async def test_after_a_stop_the_leader_serves_nothing_but_can_still_be_woken():
    async with open_rig(0) as rig:
        source = rig.source(1)
        leader = await rig.asleep(source)
        rig.pump.stop()
        source.complete()
        await wait_all_tasks_blocked()
        assert (source.reaped, leader.ended) == (0, False)
        source.signal.notify()
        await leader.join()
