"""Running every rank of a group in one process."""

import anyio
from targets import soft_target

from anyrdma.group import GroupError, open_group

SOFT = soft_target()


class Store(dict):
    """The least that a store can be."""

    def set(self, key, value):
        self[key] = value


def assert_all_name(outcomes, ranks, words):
    for outcome in outcomes:
        assert isinstance(outcome, GroupError), repr(outcome)
        assert set(outcome.ranks) == set(ranks)
        assert words in str(outcome)


async def until(condition):
    with anyio.fail_after(20):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.01)


async def run_ranks(target, size, body, *, store=None, **keywords):
    """Call ``body(group)`` on each rank, and return what each returned or raised."""
    store, outcomes = Store() if store is None else store, [None] * size
    keywords = {"host": target.host, "provider": target.provider, "spin": 0, **keywords}

    async def run(rank):
        try:
            async with open_group(rank, size, store=store, **keywords) as group:
                outcomes[rank] = await body(group)
        except Exception as error:
            outcomes[rank] = error

    async with anyio.create_task_group() as tasks:
        for rank in range(size):
            tasks.start_soon(run, rank)
    return outcomes


async def on_all_ranks(target, size, body, **keywords):
    """As ``run_ranks``, where no rank may fail."""
    outcomes = await run_ranks(target, size, body, **keywords)
    if errors := [each for each in outcomes if isinstance(each, Exception)]:
        raise ExceptionGroup("ranks failed", errors)
    return outcomes
