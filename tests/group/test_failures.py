"""A collective never hangs."""

import anyio
import numpy
import pytest
from cancel_points import METHODS, Cut, cancelling_by
from group_helpers import SOFT, Store, assert_all_name, on_all_ranks, run_ranks

from anyrdma.group import GroupError, _collective, _wire, open_group

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("culprit", [0, 3])
async def test_a_rank_that_raises_is_named_by_all_and_keeps_its_error(culprit):
    async def body(group):
        await group.barrier()
        if group.rank == culprit:
            raise KeyError("its own")
        await group.all_reduce(numpy.zeros(100_000))

    outcomes = await run_ranks(SOFT, 5, body)
    assert isinstance(outcomes.pop(culprit), KeyError)
    assert_all_name(outcomes, [culprit], f"rank {culprit} raised KeyError")


@pytest.mark.parametrize("culprit", [0, 2])
async def test_a_rank_that_leaves_early_is_named(culprit):
    async def body(group):
        await group.barrier()
        if group.rank != culprit:
            await group.barrier()

    outcomes = await run_ranks(SOFT, 4, body)
    assert outcomes.pop(culprit) is None
    assert_all_name(outcomes, [culprit], "left the group without calling barrier()")


@pytest.mark.parametrize(
    ("mishap", "ranks", "words"),
    [
        ("raises", [30], "group 'g': rank 30 raised KeyError"),
        ("leaves", [30], "group 'g': rank 30 left the group without calling barrier() on the"),
        ("hangs", [30], "rank 30 did not call barrier() on the subgroup of ranks 30, 20 in time"),
        ("differs", [20, 30], "group 'g': ranks 20 and 30 disagree: rank 20 called barrier() on"),
    ],
)
async def test_errors_give_global_ranks_and_the_group(mishap, ranks, words):
    async def body(group):
        if group.rank == 2 and mishap != "differs":
            if mishap == "raises":
                raise KeyError
            return await group.wait_broken() if mishap == "hangs" else None
        if pair := await group.subgroup([2, 1]):
            pair.timeout = 0.1 if mishap == "hangs" else None
            await (pair.all_reduce(numpy.zeros(1)) if group.rank == 2 else pair.barrier())
        return await group.wait_broken()

    outcomes = await run_ranks(SOFT, 3, body, name="g", ranks=[10, 20, 30])
    assert_all_name(outcomes[:2], ranks, words)


@pytest.mark.parametrize(("rank", "missing"), [(0, 3), (1, 1)])
async def test_errors_of_meeting_give_global_ranks_and_the_group(rank, missing):
    keywords = {"host": "127.0.0.1", "provider": "soft", "store": Store(), "timeout": 0.1}
    with pytest.raises(GroupError) as caught:
        async with open_group(rank, 2, name="g", ranks=[1, 3], **keywords):
            pass
    assert_all_name([caught.value], [missing], f"group 'g': rank {missing} did not join")


@pytest.mark.parametrize("ranks", [[1], [1, 1], [1, 2, 3]])
async def test_global_ranks_are_checked(ranks):
    for outcome in await run_ranks(SOFT, 2, None, ranks=ranks):
        assert "ranks must be 2 different numbers" in str(outcome)


async def test_a_rank_that_has_finished_hears_at_its_next_call():
    heard = anyio.Event()

    async def body(group):
        if group.rank == 0:
            await group.broadcast(b"short")
            await heard.wait()
            await group.barrier()
        try:
            await group.broadcast(bytearray(6))
        finally:
            heard.set()

    outcomes = await run_ranks(SOFT, 2, body)
    assert_all_name(outcomes, [0, 1], "rank 0 called broadcast(uint8[5], root=0), and rank 1")


DISAGREEMENTS = {
    "operation": lambda group, odd: group.barrier() if odd else group.all_reduce(numpy.zeros(1)),
    "shape": lambda group, odd: group.all_reduce(numpy.zeros((2, 3) if odd else (3, 2))),
    "algorithm": lambda group, odd: group.all_reduce(numpy.zeros(99_999 if odd else 1)),
    "op": lambda group, odd: group.all_reduce(numpy.zeros(1), "max" if odd else "sum"),
    # Here no two messages need ever meet.
    "root": lambda group, odd: group.broadcast(bytearray(1), 0 if odd else 2),
    "block": lambda group, odd: group.gather(numpy.zeros(4), numpy.zeros(2 if odd else 1)),
}


@pytest.mark.parametrize("what", DISAGREEMENTS)
async def test_ranks_that_disagree_are_named(what):
    async def body(group):
        await DISAGREEMENTS[what](group, group.rank == 2)
        await group.barrier()

    for outcome in await run_ranks(SOFT, 4, body):
        assert isinstance(outcome, GroupError), repr(outcome)
        assert len(outcome.ranks) == 2
        assert 2 in outcome.ranks
        assert "disagree" in str(outcome)


async def test_silence_names_the_rank_that_is_missing_and_breaks_the_group():
    over = anyio.Event()

    async def body(group):
        if group.rank == 3:
            await over.wait()
            await group.barrier()
        try:
            with pytest.raises(TimeoutError):
                await group.barrier()
        finally:
            over.set()
        await group.barrier()

    assert_all_name(await run_ranks(SOFT, 6, body, timeout=1), [3], "did not call barrier()")


@pytest.mark.parametrize("where", ["the group", "a subgroup"])
async def test_a_rank_that_waits_in_an_earlier_collective_is_not_blamed(where):
    async def body(group):
        if group.rank == 1:
            raise await group.wait_broken()
        # Only rank 2 runs out of time, and it waits for rank 0.
        group.timeout = 0.1 if group.rank == 2 else None
        if first := group if where == "the group" else await group.subgroup([0, 1]):
            await first.gather(bytearray(first.size), bytes(1))
        await group.broadcast(bytearray(1))

    assert_all_name(await run_ranks(SOFT, 3, body), [1], "rank 1 did not call gather")


async def test_ranks_that_wait_for_each_other_in_two_subgroups_say_so(monkeypatch):
    async def body(group):
        pair = await group.subgroup([0, 1], name="pair")
        group.timeout = 0.1
        await (pair if group.rank else group).barrier()

    monkeypatch.setattr(_collective, "_ROUNDS", 1)
    for outcome in await run_ranks(SOFT, 2, body):
        assert isinstance(outcome, TimeoutError), repr(outcome)
        assert "in time: it waits in barrier()" in str(outcome)
        assert "barrier() on the subgroup 'pair'" in str(outcome)


async def test_a_rank_of_another_version_is_refused(monkeypatch):
    def older(kind, encode=_wire.encode_notice, **fields):
        return encode(kind, **fields | ({"version": 1} if kind == "join" else {}))

    monkeypatch.setattr(_wire, "encode_notice", older)
    assert_all_name(await run_ranks(SOFT, 2, None), [0, 1], "rank 1 speaks version 1")


@cancelling_by(*METHODS[:2])
@pytest.mark.parametrize("count", [1, 20_000])
async def test_cancelling_at_any_point_is_named_or_harmless(method, count):
    cuts = []

    async def body(group):
        await group.barrier()
        array = numpy.ones(count)
        if group.rank == 1:
            await cuts[-1](group.all_reduce, array)
        else:
            await group.all_reduce(array)
        await group.barrier()
        assert (array == 3).all()

    for point in range(0, 300, 1 if count == 1 else 3):
        cuts.append(Cut(method, point))
        outcomes = await run_ranks(SOFT, 3, body)
        if cuts[-1].cancelled:
            assert_all_name(outcomes, [1], "rank 1 was cancelled in all_reduce")
        else:
            assert outcomes == [None] * 3
        if not cuts[-1].reached:
            break
    assert cuts[0].cancelled
    assert not cuts[-1].reached


async def test_one_collective_runs_at_a_time_and_none_after_closing():
    async def body(group):
        if group.rank:
            await (await group.peer(0)).receive()
            await group.barrier()
            return group
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(group.barrier)
            peer = await group.peer(1)
            with pytest.raises(anyio.BusyResourceError):
                await group.barrier()
            await peer.send(b"")
        return group

    for group in await on_all_ranks(SOFT, 2, body):
        with pytest.raises(anyio.ClosedResourceError):
            await group.barrier()


async def test_a_rank_that_runs_far_ahead_loses_nothing():
    async def body(group):
        for number in range(3000):
            await group.broadcast(value := numpy.array(number * (group.rank == 0)))
            assert value == number

    await on_all_ranks(SOFT, 2, body)


async def test_a_rank_that_calls_nothing_can_wait_for_the_group_to_break():
    async def body(group):
        assert group.error is None
        if group.rank == 1:
            await (await group.peer(0)).receive()
            raise KeyError("its own")
        await (await group.peer(1)).send(b"now")
        error = await group.wait_broken()
        assert str(group.error) == str(error)
        return error

    assert_all_name((await run_ranks(SOFT, 2, body))[:1], [1], "rank 1 raised KeyError")


async def test_a_timeout_is_checked_when_it_is_set_and_a_closed_group_never_breaks():
    async def body(group):
        return group

    (group,) = await on_all_ranks(SOFT, 1, body, timeout=5)
    with pytest.raises(ValueError, match="timeout must be a positive number"):
        group.timeout = 0
    assert group.timeout == 5
    with pytest.raises(anyio.ClosedResourceError):
        await group.wait_broken()
