"""Forming a group."""

import socket
import threading

import anyio
import numpy
import pytest
from group_helpers import SOFT, Store, on_all_ranks

from anyrdma import transfer
from anyrdma.group import GroupError, open_group

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_launcher")]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


async def meet(arguments, **keywords):
    """Start a rank for each ``(rank, size)``, one by one. Return each one's sum, or its error."""
    outcomes = [None] * len(arguments)

    async def run(position):
        try:
            async with open_group(*arguments[position], provider="soft", **keywords) as group:
                await group.all_reduce(total := numpy.array(group.rank))
                outcomes[position] = total.item()
        except GroupError as error:
            outcomes[position] = error

    async with anyio.create_task_group() as tasks:
        for position in range(len(arguments)):
            tasks.start_soon(run, position)
            await anyio.wait_all_tasks_blocked()
    return outcomes


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [1, 0, 2]], ids=str)
async def test_ranks_start_in_any_order(port, order):
    assert await meet([(rank, 3) for rank in order], host="localhost", port=port) == [3] * 3


async def test_a_store_serves_one_group_after_another():
    store = Store()
    for size in 3, 2:
        await on_all_ranks(SOFT, size, lambda group: group.barrier(), store=store)


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "{rank}", "WORLD_SIZE": " 2 ", "MASTER_ADDR": "127.0.0.1", "SLURM_PROCID": "7"},
        {"OMPI_COMM_WORLD_RANK": "{rank}", "OMPI_COMM_WORLD_SIZE": "2", "MASTER_ADDR": "localhost"},
        {"SLURM_PROCID": "{rank}", "SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"},
    ],
    ids=["torchrun", "Open MPI", "Slurm"],
)
@pytest.mark.parametrize("port_name", ["MASTER_PORT", "ANYRDMA_GROUP_PORT"])
async def test_the_launcher_says_what_is_left_out(monkeypatch, port, variables, port_name):
    seen = []

    async def run(rank, task_status):
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(rank=rank))
        task_status.started()
        async with open_group(provider="soft") as group:
            seen.append((group.rank, group.size))

    monkeypatch.setenv(port_name, str(port - (port_name == "MASTER_PORT")))
    async with anyio.create_task_group() as tasks:
        await tasks.start(run, 0)
        await tasks.start(run, 1)
    assert sorted(seen) == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("arguments", "ranks", "words"),
    [
        ([(1, 4), (0, 4)], (2, 3), "ranks 2, 3 did not join within 1 s"),
        ([(1, 3), (2, 3)], (0,), "rank 0 did not join within 1 s"),
        ([(0, 3), (1, 3), (1, 3)], (1,), "rank 1 has joined twice"),
        ([(0, 3), (1, 3), (2, 4)], (2, 0), "rank 2 takes the group's size to be 4, and rank 0 3"),
    ],
    ids=["missing", "rank 0 missing", "doubled", "mismatched"],
)
async def test_a_wrong_rank_is_named_to_all(port, arguments, ranks, words):
    for outcome in await meet(arguments, host="127.0.0.1", port=port, timeout=1):
        assert isinstance(outcome, GroupError)
        assert (outcome.ranks, words in str(outcome)) == (ranks, True)


async def test_a_rank_that_comes_twice_afterwards_breaks_nothing(port):
    async def run(rank):
        async with open_group(rank, 2, host="127.0.0.1", port=port, provider="soft") as group:
            (outcome,) = await meet([(rank, 2)], host="127.0.0.1", port=port)
            assert outcome.ranks == (rank,)
            await group.barrier()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, 0)
        tasks.start_soon(run, 1)


@pytest.mark.parametrize(
    ("variables", "keywords", "message"),
    [
        ({}, {}, "RANK and WORLD_SIZE"),
        ({"RANK": "one"}, {}, "RANK must be a whole number"),
        ({}, {"rank": 2, "size": 2}, "no rank 2"),
        ({}, {"rank": 0, "size": 2}, "MASTER_ADDR"),
        ({}, {"rank": 0, "size": 2, "host": "127.0.0.1"}, "ANYRDMA_GROUP_PORT"),
        ({}, {"rank": 0, "size": 1, "timeout": 0}, "positive"),
    ],
)
async def test_what_is_missing_is_named(monkeypatch, variables, keywords, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        async with open_group(**keywords):
            pass


async def test_a_lone_rank_listens_on_its_own_address_not_the_launchers(monkeypatch):
    async def address_towards(host):
        return "127.0.0.1"

    monkeypatch.setenv("MASTER_ADDR", "127.0.0.9")
    monkeypatch.setattr("anyrdma.group._network.address_towards", address_towards)
    async with open_group(0, 1) as group:
        assert [host for host, _ in group._node._addresses] == ["127.0.0.1"]


async def join_after_outsider(monkeypatch, ours, theirs, **keywords):
    """Return the error of a rank 1 with other variables. The true one must still get in."""

    async def join(rank, variables, task_status=anyio.TASK_STATUS_IGNORED):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(be, rank)
                # A rank reads its variables before it first waits.
                await anyio.wait_all_tasks_blocked()
                patch.undo()
                task_status.started()

    async def be(rank):
        try:
            async with open_group(rank, 2, host="127.0.0.1", provider="soft", **keywords) as group:
                await group.barrier()
        except GroupError as error:
            errors.append(error)

    errors = []
    async with anyio.create_task_group() as tasks:
        await tasks.start(join, 0, ours)
        await join(1, theirs)
        assert len(errors) == 1
        await join(1, ours)
    (error,) = errors
    assert error.ranks == (0,)
    return str(error)


@pytest.mark.parametrize(
    ("name", "common"),
    [
        ("ANYRDMA_SECRET", {}),
        ("SLURM_JOB_ID", {"TORCHELASTIC_RUN_ID": "none", "PMIX_NAMESPACE": "slurm.pmix.1.0"}),
        ("PMIX_NAMESPACE", {"OMPI_COMM_WORLD_SIZE": "2", "SLURM_JOB_ID": "7"}),
        ("TORCHELASTIC_RUN_ID", {"SLURM_JOB_ID": "7"}),
        ("ANYRDMA_JOB_ID", {"TORCHELASTIC_RUN_ID": "7"}),
    ],
)
async def test_a_rank_of_another_job_is_refused_at_once(monkeypatch, port, name, common):
    ours, theirs = common | {name: "1"}, common | {name: "2"}
    message = await join_after_outsider(monkeypatch, ours, theirs, port=port)
    assert "the secrets differ" in message
    assert name in message


async def test_the_port_after_master_port_is_not_shared_with_the_job_that_has_it(monkeypatch, port):
    ours, theirs = {"MASTER_PORT": str(port - 1)}, {"ANYRDMA_GROUP_PORT": str(port)}
    assert "the jobs differ" in await join_after_outsider(monkeypatch, ours, theirs)


async def test_reading_the_store_is_not_enough_if_a_secret_is_given(monkeypatch):
    monkeypatch.delenv("ANYRDMA_SECRET")
    message = await join_after_outsider(monkeypatch, {"ANYRDMA_SECRET": "ours"}, {}, store=Store())
    assert "the secrets differ: this end's is from the store" in message


async def test_a_store_carries_a_fresh_secret_and_needs_no_file(monkeypatch, tmp_path):
    class Recording(Store):
        def set(self, key, value):
            entries.append(value.split())
            super().set(key, value)

    async def admits_no_agent(group):
        async with transfer.open_agent("127.0.0.1", secret=False, provider="soft") as outsider:
            with pytest.raises(PermissionError):
                await outsider.connect(*group._node._addresses[group.rank])
        await group.barrier()

    monkeypatch.delenv("ANYRDMA_SECRET")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    entries, store = [], Recording()
    for _ in range(2):
        await on_all_ranks(SOFT, 3, admits_no_agent, store=store)
    (_, _, first), cleared, (_, _, second), _ = entries
    assert (first != second, len(first), cleared) == (True, 64, [])
    assert not list(tmp_path.iterdir())


async def test_a_secret_that_a_crashed_group_left_in_the_store_is_outlived(port):
    class Slow(Store):
        """Rank 0's entry arrives only after rank 1 has been refused with the old one."""

        def get(self, key):
            return stale.pop() if key in self and stale else self[key]

    stale, store = [f"127.0.0.1 {port} stale"], Slow()
    async with anyio.create_task_group() as tasks:

        async def be(rank):
            keywords = {"host": "127.0.0.1", "port": port, "store": store, "provider": "soft"}
            async with open_group(rank, 2, **keywords) as group:
                await group.barrier()

        tasks.start_soon(be, 0)
        await be(1)
    assert not stale


async def test_a_group_without_a_secret_ignores_the_job(monkeypatch, port):
    async def be(rank):
        monkeypatch.setenv("SLURM_JOB_ID", str(rank))
        keywords = {"host": "127.0.0.1", "port": port, "provider": "soft"}
        async with open_group(rank, 2, secret=False, **keywords) as group:
            joined.append(group.rank)

    joined = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(be, 0)
        tasks.start_soon(be, 1)
    assert sorted(joined) == [0, 1]


class WaitingStore(Store):
    """As PyTorch's: ``get`` waits for its key for a time, and holds up every other call."""

    def __init__(self, seconds):
        self.seconds, self.lock = seconds, threading.Lock()

    def check(self, keys):
        with self.lock:
            return all(key in self for key in keys)

    def get(self, key):
        with self.lock:
            if key not in self:
                threading.Event().wait(self.seconds)
                raise RuntimeError("the store's own timeout")
            return self[key]


async def test_a_timeout_leaves_the_store_free():
    store = WaitingStore(5)
    (error,) = await meet([(1, 2)], host="127.0.0.1", store=store, timeout=0.1)
    assert "rank 0 did not join within 0.1 s" in str(error)
    assert store.lock.acquire(timeout=2)


async def test_a_rank_waits_for_longer_than_the_store_would():
    class Late(WaitingStore):
        def set(self, key, value):
            assert asked.wait(10)
            super().set(key, value)

        def check(self, keys):
            found = super().check(keys)
            asked.set()
            return found

    asked = threading.Event()
    assert await meet([(1, 2), (0, 2)], host="127.0.0.1", store=Late(0)) == [1, 1]


async def test_a_store_need_not_implement_check():
    class Partial(Store):
        def check(self, keys):
            raise NotImplementedError

    assert await meet([(1, 2), (0, 2)], host="127.0.0.1", store=Partial()) == [1, 1]
