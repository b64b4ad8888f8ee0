"""Which versions a publisher keeps, and what a pull leaves when it is overtaken or stopped."""

import weakref

import anyio
import numpy as np
import pytest
from group_helpers import until
from weights_helpers import blank, model, publish, same

from anyrdma.transfer import Peer
from anyrdma.weights import _publisher, _snapshots

pytestmark = pytest.mark.anyio


@pytest.fixture
def snapshots(monkeypatch):
    """A weak reference to each snapshot that publishers have made."""
    made = []

    def make(form):
        made.append(weakref.ref(snapshot := _snapshots.Snapshot(form)))
        return snapshot

    monkeypatch.setattr(_publisher, "Snapshot", make)
    return made


@pytest.fixture
def one_at_a_time(monkeypatch):
    """Make ``pull`` read a tensor at each step, so that a test sets its pace."""
    monkeypatch.setattr("anyrdma.weights._subscriber._BATCH", 0)


async def begin(subscriber, newer_than=None):
    tensors = subscriber.pull(newer_than, like="numpy")
    return tensors, dict([await anext(tensors)])


async def finish(tensors, got):
    return got | {name: array async for name, array in tensors}


async def test_training_goes_on_at_once_and_the_buffers_are_reused(cluster, snapshots):
    async with cluster(1) as ((publisher,), subscribe), subscribe() as subscriber:
        for version in range(4):
            await publisher.publish(live := model(version), version)
            live["embed"][:] = 0
        assert len(snapshots) == 1
        assert await subscriber.pull_into(whole := blank()) == 3
        assert same(whole, model(3))
        await publisher.publish({"other": np.arange(5)}, 4)
        assert await subscriber.pull_into({"other": (other := np.zeros(5, int))}) == 4
        assert other.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.usefixtures("one_at_a_time")
async def test_a_slow_subscriber_finishes_however_often_versions_come(cluster, snapshots):
    async with cluster(2) as (publishers, subscribe), subscribe() as slow, subscribe() as quick:
        await publish(publishers, version := 1)
        got = {}
        async for name, array in slow.pull(like="numpy"):
            got[name] = array
            await publish(publishers, version := version + 1)
            assert await quick.pull_into(whole := blank()) == version
            assert same(whole, model(version))
    assert slow.version == 1
    assert same(got, model(1))
    assert len(snapshots) == 2 * len(publishers)


@pytest.mark.usefixtures("one_at_a_time")
@pytest.mark.parametrize("is_frozen", [False, True])
async def test_the_newer_of_two_held_versions_gives_way_unless_the_older_is_frozen(
    cluster, snapshots, monkeypatch, is_frozen
):
    monkeypatch.setattr(_publisher, "_FROZEN", 0 if is_frozen else 600)
    async with cluster(1) as (publishers, subscribe), subscribe() as one, subscribe() as other:
        await publish(publishers, 1)
        older = await begin(one)
        await publish(publishers, 2)
        newer = await begin(other)
        await publish(publishers, 3)
        kept, lost = (newer, older) if is_frozen else (older, newer)
        assert same(await finish(*kept), model(2 if is_frozen else 1))
        with pytest.raises(anyio.BrokenResourceError, match="can no longer wait for version"):
            await finish(*lost)
    assert len(snapshots) == 2


@pytest.mark.usefixtures("one_at_a_time")
async def test_pull_gives_an_older_version_its_own_names_and_dtypes(cluster):
    old = {name: np.full(4, 1.0001, "f4") for name in "xyz"}
    async with cluster(2) as ((ahead, behind), subscribe), subscribe() as slow, subscribe() as late:
        await ahead.publish({"x": old["x"], "y": old["y"]}, 1)
        await behind.publish({"z": old["z"]}, 1)
        await begin(slow)
        await ahead.publish({"x": old["x"]}, 2, dtype="float16")
        got = await finish(*await begin(late))
    assert late.version == 1
    assert same(got, old)
    assert got["x"].dtype == "f4"


@pytest.mark.parametrize("size", [2, 3])
async def test_a_replica_that_lags_has_no_say_in_the_dtypes_and_shapes_of_a_pull(cluster, size):
    async with cluster(2) as ((trainer, replica), subscribe), subscribe() as subscriber:
        await replica.publish({"w": np.zeros(2, "f8")}, 1)
        await trainer.publish(new := {"w": np.full(size, 7, "i4")}, 2)
        got = await finish(subscriber.pull(1, like="numpy"), {})
    assert same(got, new)
    assert got["w"].dtype == "i4"


@pytest.mark.parametrize("size", [4, 5])
async def test_a_pull_that_is_overtaken_before_it_yields_takes_the_new_names_and_shapes(
    cluster, monkeypatch, size
):
    new, counts, fetch = {"x": np.ones(size), "y": np.ones(2)}, [], Peer.fetch

    async def overtake(peer, name, **keywords):
        monkeypatch.setattr(Peer, "fetch", fetch)
        await publisher.publish(new, 2, snapshot=False)
        return await fetch(peer, name, **keywords)

    async with cluster(1) as ((publisher,), subscribe), subscribe() as subscriber:
        await publisher.publish({"x": np.zeros(4)}, 1, snapshot=False)
        monkeypatch.setattr(Peer, "fetch", overtake)
        got = await finish(subscriber.pull(like="numpy", progress=counts.append), {})
    assert subscriber.version == 2
    assert same(got, new)
    assert sum(counts) == 8 * (size + 2)


async def test_tensors_are_lent_until_they_are_withdrawn(cluster, snapshots):
    async with cluster(1) as ((publisher,), subscribe), subscribe() as subscriber:
        await publisher.publish(live := model(1), 1, snapshot=False)
        await subscriber.pull_into(whole := blank())
        with anyio.CancelScope() as scope:
            scope.cancel()
            await publisher.withdraw()
        live["embed"][:] = 0
        with pytest.raises(TimeoutError, match="a version to be published"):
            await subscriber.pull_into(whole, timeout=0.2)
        assert subscriber.version == 1
        assert same(whole, model(1))
        with pytest.raises(ValueError, match="snapshot=False makes no copy"):
            await publisher.publish(live, 2, snapshot=False, dtype="float16")
    assert not snapshots


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("by_error", [False, True])
async def test_a_pull_that_is_stopped_part_way(cluster, atomic, by_error):
    def stop(_):
        if by_error:
            raise ZeroDivisionError
        scope.cancel()

    async with cluster(2) as (publishers, subscribe), subscribe() as subscriber:
        await publish(publishers, 1)
        await subscriber.pull_into(whole := blank(), atomic=atomic)
        await publish(publishers, 2)
        with anyio.CancelScope() as scope:
            with pytest.raises(ZeroDivisionError):
                await subscriber.pull_into(whole, progress=stop, atomic=atomic)
        assert scope.cancelled_caught != by_error
        assert subscriber.version == (1 if atomic else None)
        assert same(whole, model(1)) == atomic
        assert await subscriber.pull_into(whole, atomic=atomic) == 2
        assert same(whole, model(2))


@pytest.mark.host
async def test_a_publish_that_is_cancelled_at_any_point_offers_all_or_nothing(cluster):
    async def cancel_after(turns):
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()

    async with cluster(1) as ((publisher,), subscribe), subscribe() as subscriber:
        for turns in range(12):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_after, turns)
                await publisher.publish(model(2 * turns), 2 * turns)
            if not publisher.statistics().publications:
                await publisher.publish(model(2 * turns), 2 * turns)
            version = await subscriber.pull_into(whole := blank())
            assert same(whole, model(version))


@pytest.mark.usefixtures("one_at_a_time")
async def test_a_source_that_goes_in_mid_pull_is_made_up_for(cluster):
    async with cluster(1) as ((replica,), _):
        await replica.publish(model(1), 1)
        async with anyio.create_task_group() as tasks:

            async def train(task_status):
                async with cluster(2) as (ranks, _):
                    await publish(ranks, 1)
                    task_status.started(ranks)
                    await has_begun.wait()

            has_begun = anyio.Event()
            ranks = await tasks.start(train)
            async with cluster(0) as (_, subscribe), subscribe(replica, *ranks) as subscriber:
                begun = await begin(subscriber)
                has_begun.set()
                await until(lambda: len(subscriber.statistics().peers) == 1)
                await subscriber.pull_into(whole := blank())
                assert same(await finish(*begun), whole)
    assert same(whole, model(1))
