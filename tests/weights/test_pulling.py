"""Weights between shardings, with NumPy alone."""

import itertools
import random
from functools import partial
from unittest.mock import Mock

import anyio
import numpy as np
import pytest
from group_helpers import until
from weights_helpers import blank, model, part, publish, rows, same

from anyrdma import RdmaError, weights
from anyrdma.transfer import Pages
from anyrdma.transfer._loans.lending import Lender
from anyrdma.weights import Shard
from anyrdma.weights._planning import Manifest, Need, plan
from anyrdma.weights._shards import Box

pytestmark = pytest.mark.anyio


async def test_rows_become_columns_over_several_versions(cluster):
    async with cluster(3) as (publishers, subscribe), subscribe() as subscriber:
        for version in 1, 2, 5:
            await publish(publishers, version, dtype="float16")
            whole, counts = blank("f2"), []
            for rank in range(2):
                own = {name: part(array, rank, 2, axis=1) for name, array in whole.items()}
                before = subscriber.statistics().bytes_read
                assert await subscriber.pull_into(own, progress=counts.append) == version
                kept = sum(getattr(each, "local", each).nbytes for each in own.values())
                assert subscriber.statistics().bytes_read - before == kept == sum(counts)
                counts.clear()
            assert same(whole, {n: each.astype("f2") for n, each in model(version).items()})


async def test_a_fused_destination_is_filled_from_three_sources_and_cast(cluster):
    source, fused = model(1), np.zeros((6, 8), "f8").T
    async with cluster(3) as (publishers, subscribe), subscribe() as subscriber:
        for publisher, name in zip(publishers, "qkv", strict=True):
            await publisher.publish({name: source[name]}, 1)
        await subscriber.pull_into({"q": fused[:4], "k": fused[4:6], "v": fused[6:]})
    assert np.array_equal(fused, np.concatenate([source[name] for name in "qkv"]))


def random_boxes(chance, shape):
    """Return boxes that cover the shape: a grid, and a few that overlap it anyhow."""
    edges = [sorted({0, size, *chance.choices(range(size + 1), k=2)}) for size in shape]
    grid = list(itertools.product(*map(itertools.pairwise, edges)))
    return grid + [random_box(chance, shape) for _ in range(2)]


def random_box(chance, shape):
    return [sorted(chance.choices(range(size + 1), k=2)) for size in shape]


def boxed(array, box):
    return Shard(array[(*(slice(*each) for each in box), ...)], array.shape, [at for at, _ in box])


@pytest.mark.host
async def test_any_boxes_give_what_indexing_does_and_move_no_more(cluster):
    chance = random.Random(1)
    async with cluster(11) as (publishers, subscribe), subscribe() as subscriber:
        for version in range(4):
            shapes = [chance.choices(range(1, 7), k=chance.randrange(3)) for _ in range(40)]
            source = {
                str(n): np.random.default_rng(n).random(shape) for n, shape in enumerate(shapes)
            }
            held = [{} for _ in publishers]
            for name, array in source.items():
                boxes = random_boxes(chance, array.shape)
                for tensors, box in zip(chance.sample(held, len(boxes)), boxes, strict=True):
                    tensors[name] = boxed(array, box)
            for publisher, tensors in zip(publishers, held, strict=True):
                await publisher.publish(tensors, version)
            boxes = {name: random_box(chance, array.shape) for name, array in source.items()}
            wanted = {n: boxed(np.zeros(source[n].shape[::-1]).T, boxes[n]) for n in source}
            before = subscriber.statistics().bytes_read
            assert await subscriber.pull_into(wanted, newer_than=version - 1) == version
            for name, shard in wanted.items():
                assert np.array_equal(shard.local, boxed(source[name], boxes[name]).local)
            moved = subscriber.statistics().bytes_read - before
            assert moved == sum(shard.local.nbytes for shard in wanted.values())


@pytest.mark.host
@pytest.mark.parametrize("dimensions", range(5))
def test_a_plan_covers_each_element_once_or_finds_a_gap(dimensions):
    chance = random.Random(dimensions)

    def box_of(edges):
        start, size = tuple(at for at, _ in edges), tuple(end - at for at, end in edges)
        return Box(source.shape, start, size, "int64", 8)

    for _ in range(100):
        shape = chance.choices(range(1, 6), k=dimensions)
        source = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        held, wanted = random_boxes(chance, shape), random_box(chance, shape)
        del held[: chance.randrange(2)]
        has = np.zeros(shape, bool)
        for box in held:
            boxed(has, box).local[...] = True
        manifests = [Manifest.of(["w"], [box_of(box)], {}) for box in held]
        found = plan([Need(("w",), box_of(wanted))], manifests)
        assert (found.gap is None) == boxed(has, wanted).local.all()
        if found.gap is None:
            expected = boxed(source, wanted).local
            total = np.zeros_like(expected)
            for piece in found.pieces[0]:
                place = (slice(at, at + n) for at, n in zip(piece.start, piece.size, strict=True))
                total[(*place, ...)] += boxed(source, held[piece.source]).local[piece.select] + 1
            assert np.array_equal(total, expected + 1)


async def test_reads_are_spread_over_replicas(cluster):
    source = {str(n): np.full(100, n) for n in range(12)}
    async with cluster(3) as (publishers, subscribe), subscribe() as subscriber:
        for publisher in publishers:
            await publisher.publish(source, 1)
        assert same({name: array async for name, array in subscriber.pull(like="numpy")}, source)
        assert [peer.bytes_read for peer in subscriber.statistics().peers] == [3200] * 3
        assert subscriber.version == 1


async def test_tied_names_are_matched_and_move_once(cluster):
    embed, own, head = model(1)["embed"], np.zeros((7, 6), "f4"), np.zeros((7, 6), "f4")
    async with cluster(1) as ((publisher,), subscribe), subscribe() as subscriber:
        await publisher.publish({"embed": embed}, 1)
        await subscriber.pull_into({"head": own, "embed": own})
        assert np.array_equal(own, embed)
        await publisher.publish({"embed": (embed := embed + 1), "head": embed}, 2)
        await subscriber.pull_into({"head": own, "embed": own})
        assert subscriber.statistics().bytes_read == 2 * embed.nbytes
        await subscriber.pull_into({"head": head})
        assert np.array_equal(own, embed)
        assert np.array_equal(head, embed)
        await publisher.publish({"embed": embed, "head": embed + 1}, 3)
        with pytest.raises(ValueError, match="'head' and 'embed' are tied in the destination"):
            await subscriber.pull_into({"head": own, "embed": own})


async def test_a_pull_waits_for_ranks_that_are_a_step_apart(cluster):
    whole, got = blank(), []

    async def pull():
        got.append(await subscriber.pull_into(whole))

    async with cluster(2) as ((ahead, behind), subscribe), subscribe() as subscriber:
        await ahead.publish(rows(2, 0, 2), 2)
        await behind.publish(rows(1, 1, 2), 1)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pull)
            await until(lambda: "version 2 to be whole" in subscriber._sources.awaited)
            await ahead.publish(rows(3, 0, 2), 3)
            await behind.publish(rows(2, 1, 2), 2)
    assert got == [2]
    assert same(whole, model(2))


async def test_a_timeout_says_what_was_waited_for(cluster):
    whole = blank()
    async with cluster(2) as (publishers, subscribe), subscribe() as subscriber:
        await publish(publishers, 1)
        await subscriber.pull_into(blank())
        with pytest.raises(TimeoutError, match="a version newer than 1 to be published"):
            await subscriber.pull_into(whole, newer_than=1, timeout=0.05)
    assert same(whole, blank())


async def test_pull_says_how_to_do_without_a_source_that_has_published_nothing(cluster):
    async with cluster(2) as ((trainer, idle), subscribe), subscribe() as subscriber:
        await trainer.publish({"w": np.ones(4)}, 1)
        # Both sources have answered before the timeout starts.
        await subscriber.pull_into({"w": np.zeros(4)})
        with pytest.raises(TimeoutError, match=f"pass names=.*nothing published at .* {idle.port}"):
            await anext(subscriber.pull(like="numpy", timeout=2))
        assert [name async for name, _ in subscriber.pull(names="w", like="numpy")] == ["w"]


async def test_pull_waits_for_a_name_that_a_lagging_rank_may_bring(cluster):
    async with cluster(2) as ((ahead, behind), subscribe), subscribe() as subscriber:
        await ahead.publish({"x": np.zeros(1)}, 1)
        await behind.publish({"y": np.zeros(1)}, 1)
        with pytest.raises(ValueError, match="no source has 'new'"):
            await anext(subscriber.pull(names=["new"], like="numpy"))
        await ahead.publish({"x": np.zeros(2)}, 2)
        with pytest.raises(TimeoutError):
            await anext(subscriber.pull(names=["new"], like="numpy", timeout=0.3))
        await behind.publish(new := {"new": np.ones(3)}, 2)
        assert same(dict([await anext(subscriber.pull(names=["new"], like="numpy"))]), new)


async def test_a_lost_source_is_made_up_for_or_its_tensor_named(cluster, target):
    opening = partial(weights.open_publisher, target.host, provider=target.provider, spin=0)
    async with cluster(2) as ((trainer, replica), subscribe):
        async with opening() as lost:
            await trainer.publish(rows(1, 0, 2), 1)
            await lost.publish(rows(1, 1, 2), 1)
            async with subscribe(lost) as subscriber:
                await subscriber.pull_into(pulled := blank())
            await replica.publish(pulled, 1, snapshot=False)
        async with subscribe(lost) as late:
            whole = blank()
            assert await late.pull_into(whole) == 1
            assert same(whole, model(1))
            with pytest.raises(anyio.BrokenResourceError, match="pass names="):
                await anext(late.pull())
            assert [name async for name, _ in late.pull(names=["q"], like="numpy")] == ["q"]
            await replica.publish({"q": pulled["q"]}, 2)
            with pytest.raises(
                anyio.BrokenResourceError, match=rf"\[4:7, 0:6\] of 'embed'.*{lost.port}"
            ):
                await late.pull_into(whole, newer_than=1)
    async with cluster(0) as (_, subscribe), subscribe(lost) as alone:
        with pytest.raises(anyio.BrokenResourceError, match=f"no source is left.*{lost.port}"):
            await anext(alone.pull())


@pytest.mark.parametrize(
    ("wrong", "error", "reason"),
    [
        ({"other": np.zeros(3)}, ValueError, "no source has 'other'"),
        ({"q": np.zeros((6, 4))}, ValueError, r"'q' has shape \(6, 4\) .* \(4, 6\) at a source"),
        ({"half": np.zeros(4)}, ValueError, r"no source has \[2:4\] of 'half'"),
        (
            {"q": Shard(np.zeros((3, 6)), (4, 6), (2, 0))},
            ValueError,
            "'q' has a shard .* not within",
        ),
        ({"q": np.zeros((4, 6), "U1")}, ValueError, "'q' cannot be cast"),
        ({"q": np.broadcast_to(0.0, (4, 6))}, ValueError, "'q' is read-only"),
        ({"step": 3}, TypeError, "'step' is a int"),
        ({"q": Pages.of(np.zeros((4, 6)), [0])}, TypeError, "'q' is a Pages"),
        ({"steps": range(3)}, TypeError, "'steps' is a range"),
        ({"step": object()}, TypeError, "'step'.* not object"),
    ],
)
@pytest.mark.host
async def test_a_mistake_names_the_tensor_and_moves_nothing(cluster, wrong, error, reason):
    async with cluster(1) as ((publisher,), subscribe), subscribe() as subscriber:
        await publisher.publish({**model(1), "half": Shard(np.ones(2), [4], [0])}, 1)
        with pytest.raises(error, match=reason):
            await subscriber.pull_into({**blank(), **wrong})
        assert subscriber.statistics().bytes_read == 0
        with pytest.raises(ValueError, match="version 1 is stale"):
            await publisher.publish(model(2), 1)
        whole = blank()
        assert await subscriber.pull_into(whole) == 1
        assert same(whole, model(1))


@pytest.mark.host
async def test_a_rounded_copy_does_not_stand_in_for_a_part_of_an_exact_one(cluster):
    async with cluster(2) as ((trainer, replica), subscribe), subscribe() as subscriber:
        await trainer.publish(rows(1, 0, 2), 1)
        await replica.publish(model(1), 1, dtype="float16")
        with pytest.raises(ValueError, match=r"\[4:7, 0:6\] of 'embed' in 32 bits"):
            await subscriber.pull_into(blank())
        await subscriber.pull_into(whole := blank("f2"))
    assert same(whole, {name: each.astype("f2") for name, each in model(1).items()})


async def test_a_cold_start_from_a_mapped_file(cluster, tmp_path):
    np.save(tmp_path / "embed.npy", embed := model(1)["embed"])
    own, counts = np.zeros((7, 3), "f8"), []
    async with cluster(1) as ((publisher,), subscribe), subscribe() as subscriber:
        await publisher.publish({"embed": np.load(tmp_path / "embed.npy", "r")}, 0, snapshot=False)
        await subscriber.pull_into({"embed": Shard(own, (7, 6), (0, 3))}, progress=counts.append)
    assert np.array_equal(own, embed[:, 3:])
    assert sum(counts) == own.nbytes


@pytest.mark.host
async def test_later_versions_reuse_the_plan(cluster, monkeypatch):
    monkeypatch.setattr("anyrdma.weights._sources.plan", planner := Mock(wraps=plan))
    async with cluster(2) as (publishers, subscribe), subscribe() as subscriber:
        for version in range(3):
            await publish(publishers, version)
            assert await subscriber.pull_into(blank()) == version
    assert planner.call_count == 1


@pytest.mark.host
async def test_pull_gives_any_dtype_that_numpy_has(cluster):
    tensors = {kind: np.ones(3, kind) for kind in (">f4", "U2", "f4,i4")}
    async with cluster(1) as ((publisher,), subscribe), subscribe() as subscriber:
        await publisher.publish(tensors, 1)
        assert same({name: each async for name, each in subscriber.pull(like="numpy")}, tensors)


@pytest.mark.host
async def test_a_progress_bar_in_place_of_its_update_spoils_nothing(cluster):
    async with cluster(1) as (publishers, subscribe), subscribe() as subscriber:
        await publish(publishers, 1)
        with pytest.raises(TypeError, match=r"such as bar\.update"):
            await subscriber.pull_into(whole := blank(), progress=object())
    assert same(whole, blank())


@pytest.mark.host
async def test_a_single_source_may_have_its_port_as_text(cluster, target):
    opening = partial(weights.open_subscriber, provider=target.provider, spin=0)
    async with cluster(1) as ((publisher,), _):
        await publisher.publish(model(1), 1)
        async with opening((target.host, str(publisher.port))) as subscriber:
            assert await subscriber.pull_into(blank()) == 1
        with pytest.raises(ValueError, match=r"a source is \(host, port\)"):
            async with opening(publisher.port):
                pass


@pytest.mark.host
async def test_a_source_that_cannot_lend_is_not_asked_for_ever(cluster, monkeypatch, caplog):
    async with cluster(1) as (publishers, subscribe), subscribe() as subscriber:
        await publish(publishers, 1, snapshot=False)
        with monkeypatch.context() as patch:
            for way in "_grant", "_push":
                patch.setattr(Lender, way, Mock(side_effect=RdmaError("it cannot be pinned")))
            patch.setattr("anyrdma.transfer._loans.lending.LONGEST_INLINE", -1)
            with pytest.raises(anyio.BrokenResourceError, match=r"'embed'.*withdrew"):
                await subscriber.pull_into(blank())
        await until(lambda: "it cannot be pinned" in caplog.text)
        assert await subscriber.pull_into(blank()) == 1


@pytest.mark.host
@pytest.mark.parametrize(("shape", "axis"), [((4, 6), 1), ((6, 6), 0)])
async def test_a_pull_waits_while_ranks_change_their_sharding_or_shapes(cluster, shape, axis):
    new = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    whole = {"w": np.zeros_like(new)}
    async with cluster(2) as (publishers, subscribe), subscribe() as subscriber:
        for rank, publisher in enumerate(publishers):
            await publisher.publish({"w": part(np.zeros((4, 6), "f4"), rank, 2)}, 1)
        await publishers[0].publish({"w": part(new, 0, 2, axis)}, 2)
        with pytest.raises(TimeoutError):
            await subscriber.pull_into(whole, timeout=0.3)
        await publishers[1].publish({"w": part(new, 1, 2, axis)}, 2)
        assert await subscriber.pull_into(whole) == 2
        with pytest.raises(ValueError, match="no source has 'other'"):
            await subscriber.pull_into({"other": np.zeros(1)})
    assert same(whole, {"w": new})


@pytest.mark.host
async def test_a_copy_in_another_dtype_of_the_same_width_is_not_preferred(cluster):
    exact = {str(each): np.full(4, 4097 + 2 * each, "i2") for each in range(4)}
    async with cluster(2) as ((trainer, replica), subscribe), subscribe() as subscriber:
        await trainer.publish(exact, 1)
        await replica.publish({name: each.astype("f2") for name, each in exact.items()}, 1)
        await subscriber.pull_into(whole := {name: np.zeros(4, "i2") for name in exact})
    assert same(whole, exact)
