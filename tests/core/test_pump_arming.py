"""The pump loses no completion, whenever it lands and whoever is cancelled."""

import pytest
from anyio import CancelScope
from anyio.lowlevel import checkpoint
from core.pump_rig import SPIN, open_rig, until

from anyrdma._model.provider import LinkChange, LinkEvent

pytestmark = pytest.mark.anyio
spins = pytest.mark.parametrize("spin", [0, SPIN], ids=["sleeping", "spinning"])


@spins
@pytest.mark.parametrize("outstanding", [2, 3])
async def test_a_completion_between_the_fetch_and_the_arm_is_reaped(spin, outstanding):
    async with open_rig(spin) as rig:
        source = rig.source(outstanding)
        source.before_arm = source.complete
        source.complete()
        await until(lambda: source.arms)
        assert (source.reaped, source.armed) == (2, True)


@spins
async def test_a_completion_just_before_the_arm_ends_the_wait(spin):
    async with open_rig(spin) as rig:
        source = await rig.dormant_source()
        source.post()
        source.before_arm = source.complete
        await rig.pump.wait(source.signal, source)
        assert (source.reaped, rig.sleeps) == (1, 0)
        assert rig.checkpoints


@spins
async def test_a_source_with_nothing_outstanding_is_left_unarmed(spin):
    async with open_rig(spin) as rig:
        source = await rig.dormant_source()
        source.post()
        source.complete()
        rig.pump.poller.watch(source)
        assert (source.reaped, source.arms) == (1, 0)


@spins
async def test_work_that_outlasts_a_poll_arms_a_dormant_source_once(spin):
    async with open_rig(spin) as rig:
        source = await rig.dormant_source()
        for _ in range(3):
            source.post()
            rig.pump.poller.watch(source)
        assert source.arms == 1
        source.complete()
        await until(lambda: source.reaped)


@spins
async def test_a_source_that_is_noted_as_unarmed_is_armed_for_its_waiter(spin):
    async with open_rig(spin) as rig:
        source = rig.source(2)
        source.armed = False
        rig.pump.poller.note_unarmed(source)
        await rig.asleep(source)
        assert source.armed


async def test_a_source_that_is_removed_is_neither_polled_nor_kept():
    async with open_rig(0) as rig:
        fired, dormant, leaving = rig.source(1), await rig.dormant_source(), rig.source(1)
        fired.complete()
        leaving.complete()
        leaving.before_poll = lambda: rig.pump.poller.remove(leaving)
        rig.pump.poller.remove(fired)
        rig.pump.poller.remove(dormant)
        await until(lambda: leaving.reaped)
        for source in fired, dormant, leaving:
            rig.pump.poller.watch(source)
        assert (fired.polls, dormant.polls, leaving.polls) == (0, 0, 1)


async def test_link_events_are_passed_on_in_order_while_nobody_waits():
    async with open_rig(0) as rig:
        events = [LinkEvent(change, object()) for change in LinkChange]
        for event in events:
            rig.channel.put(event)
        await until(lambda: rig.link_events)
        assert rig.link_events == events


@spins
@pytest.mark.parametrize("lands", [False, True], ids=["quiet", "with-a-completion"])
@pytest.mark.parametrize("turns", range(SPIN + 5))
async def test_a_cancelled_wait_leaves_every_source_attended(spin, lands, turns):
    async with open_rig(spin) as rig:
        own, watched = await rig.dormant_source(), await rig.dormant_source()
        fired = rig.source(2)
        own.post(2)
        waiter = rig.start(own)
        await until(lambda: rig.checkpoints or rig.sleeps)
        watched.post()
        rig.pump.poller.watch(watched)
        fired.complete()
        for _ in range(turns):
            await checkpoint()
        waiter.scope.cancel()
        if lands:
            own.complete()
        await waiter.join()

        # Nobody waits any more, so only an armed queue and a served channel can bring these.
        for source in [own, watched, fired] + ([] if lands else [own]):
            source.complete()
        await until(lambda: not (own.expected or watched.expected or fired.expected))
        assert (own.reaped, watched.reaped, fired.reaped) == (2, 1, 2)


@pytest.mark.parametrize("call", ["wait", "checkpoint"])
@spins
async def test_a_call_in_a_cancelled_scope_raises_and_leaves_the_channel_served(spin, call):
    async with open_rig(spin) as rig:
        source = await rig.dormant_source()
        source.post()
        rig.pump.poller.watch(source)
        with CancelScope() as scope:
            scope.cancel()
            await (
                rig.pump.wait(source.signal, source)
                if call == "wait"
                else rig.pump.checkpoint(source)
            )
        assert scope.cancelled_caught
        source.complete()
        await until(lambda: source.reaped)
