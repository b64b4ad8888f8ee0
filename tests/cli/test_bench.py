"""``anyrdma bench``, with tiny counts. Nothing here depends on speed."""

import json
import os
import re
import select
import signal
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from click.testing import CliRunner

import anyrdma
from anyrdma._cli.app import app
from anyrdma._cli.bench import requests, streams, transfers
from anyrdma._cli.bench.ends import Client, Server
from anyrdma._cli.bench.protocol import MODES, BenchError, Control, Trial
from anyrdma._cli.bench.results import Result, print_run
from anyrdma._cli.parameters import Address
from anyrdma._cli.roles import Reporter

pytestmark = pytest.mark.lengthy

TESTS = ["stream", "send", "write", "read", "tcp"]
HELLO = b'{"version": 1}\n'


def bench(arguments):
    return CliRunner().invoke(app, f"bench {arguments}")


def children(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


@asynccontextmanager
async def serving(patience=10):
    """Give a function that connects another client to one server."""

    async def connect():
        stream = await fabric.connect("127.0.0.1", port)
        return stream, Client(fabric, Control(stream), "127.0.0.1", 10)

    class Recorder(Reporter):
        def report(self, event, line, **fields):
            send.send_nowait(fields)

    send, events = anyio.create_memory_object_stream(10)
    async with anyrdma.open_fabric(provider="soft") as fabric, send, events:
        server = Server(fabric, 2**20, patience, Recorder(as_json=True))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: server.serve(Address("127.0.0.1", 0), once=False))
            port = (await events.receive())["port"]
            yield connect
            tasks.cancel_scope.cancel()


@pytest.mark.timeout(120)
@pytest.mark.usefixtures("needs_second_process")
def test_every_test_runs_in_both_modes(target):
    before = children(os.getpid())
    result = bench(
        f"--local {target.host} --provider {target.provider} --spin 0 -S 70001 -d 1,3 -c 6 "
        "--tcp --json"
    )
    assert result.exit_code == 0, result.output
    assert children(os.getpid()) == before
    run = json.loads(result.stdout)
    assert run["provider"] == target.provider
    assert run["device"].startswith(target.name)
    latency, throughput = run["results"][:5], run["results"][5:]
    assert [row["test"] for row in latency] == TESTS
    assert [row["depth"] for row in throughput] == [None, 1, 3, 1, 3, 1, 3, None]
    assert {row["messages"] for row in run["results"]} == {6}
    assert "[13/13] tcp throughput, 70001 B" in result.stderr


@pytest.mark.timeout(120)
@pytest.mark.usefixtures("needs_second_process")
def test_transfers_run_in_both_modes_and_count_what_carried_them(target):
    result = bench(
        f"--local {target.host} --provider {target.provider} --spin 0 -t transfer -S 70001 -d 3 "
        "-c 6 --json"
    )
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["results"]
    assert [(row["depth"], row["messages"]) for row in rows] == [(1, 6), (3, 6)]
    for row in rows:
        on_rails = sum(size for name, size in row["rails"].items() if name.startswith(target.name))
        expected = row["shared_memory"] if target.provider == "soft" else on_rails
        # Two cycles warm up.
        assert expected == (6 + 2 * row["depth"]) * 70001


def carriers_in(table):
    return [re.split(r"\s{2,}", line.strip())[-1] for line in table.splitlines()[3:]]


def test_each_row_says_what_carried_its_transfers():
    result = bench("--provider soft -t transfer,read -m latency -S 4k,1m -c 2 -q")
    assert carriers_in(result.stdout) == ["Carried by", "header stream", "-", "shared memory", "-"]


def test_several_rails_each_have_their_share(capsys):
    details = {"rails": {"mlx5_0": 3, "mlx5_1": 1}, "shared_memory": 0, "inline": 0}
    row = Result(Trial("transfer", "throughput", 1, 1), 4, 1, details=details).figures()
    print_run(dict.fromkeys(["provider", "device", "peer", "backend", "spin"]) | {"results": [row]})
    assert carriers_in(capsys.readouterr().out) == ["Carried by", "mlx5_0 75%, mlx5_1 25%"]


def test_transfers_take_the_rails_that_are_given(monkeypatch):
    monkeypatch.setenv("ANYRDMA_SHARED_MEMORY", "0")
    result = bench("--provider soft -t transfer -m latency -S 1m -c 2 --rails 127.0.0.11 -q")
    assert carriers_in(result.stdout) == ["Carried by", "soft"], result.output
    result = bench("--provider soft -t transfer -m latency -S 1m -c 2 --rails mlx5_9 -q")
    assert result.exit_code == 1
    assert "'mlx5_9' is not" in result.stderr
    result = bench("--rails all")
    assert result.exit_code == 2
    assert "Add --tests transfer" in result.stderr


@pytest.mark.anyio
async def test_a_wrong_bit_in_a_transfer_is_caught(monkeypatch):
    prepare = transfers.TransferWorkload.prepare

    async def spoil(self, seed):
        await prepare(self, seed)
        self._memory[-1] ^= 1
        # The source must not notice by looking at its own memory.
        if self._is_source:
            self.intact = lambda: True

    trial = Trial("transfer", "throughput", 50000, 3)
    async with serving() as connect:
        _, client = await connect()
        await client.greet()
        assert (await client.measure(trial, 1, 3)).figures()["messages"] == 3
        monkeypatch.setattr(transfers.TransferWorkload, "prepare", spoil)
        with pytest.raises(BenchError, match="the client got corrupt data"):
            await client.measure(trial, 1, 3)


def test_a_timed_run_on_trio_prints_a_row_for_each_size():
    result = bench("--provider soft --backend trio -t write -S 1,4k -d 2 --time 5ms -q")
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.startswith("Provider soft, device soft, peer 127.0.0.1:")
    assert ", trio, " in result.stdout
    rows = [line.split()[1:3] for line in result.stdout.splitlines() if line.startswith("write")]
    assert rows == [["1", "B"], ["4", "KiB"]] * 2


def test_a_separate_server_reports_its_one_client_and_exits(start_command):
    server = start_command("bench", "-l", "127.0.0.1:0", "--provider=soft", "--once", "--json")
    port = json.loads(server.stdout.readline())["port"]
    assert bench(f"127.0.0.1:{port} --provider soft -t send -S 8 -c 1").exit_code == 0
    assert json.loads(server.stdout.readline())["trials"] == 3
    assert server.wait() == 0


def test_a_quiet_server_does_not_mention_a_client_that_did_well(start_command):
    server = start_command("bench", "-l", "127.0.0.1:0", "--provider=soft", "--once", "-q")
    address = server.stdout.readline().split()[2]
    assert bench(f"{address} --provider soft -t send -S 8 -c 1").exit_code == 0
    assert (server.stdout.read(), server.wait()) == ("", 0)


def test_figures_follow_from_the_timings():
    samples = [n / 1e6 for n in range(200, 0, -1)]
    row = Result(Trial("read", "latency", 8), 200, 1, samples).figures()
    assert (row["median_us"], row["p99_us"]) == pytest.approx((100.5, 198))
    row = Result(Trial("read", "throughput", 1000, 4), 10, 2).figures()
    assert (row["messages_per_second"], row["bytes_per_second"]) == (20, 20_000)


@pytest.mark.anyio
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("test", TESTS)
async def test_one_wrong_bit_is_caught(test, mode, monkeypatch):
    """The last byte changes on its way, and both ends still expect the right one."""
    prepare_slots, prepare_stream = requests._Slots.prepare, streams.StreamWorkload.prepare

    async def spoil_slots(self, seed):
        await prepare_slots(self, seed)
        if self._is_source:
            self._slots.buffer[-1] ^= 1
            # The source must not notice by looking at its own memory.
            self.intact = lambda: True

    async def spoil_stream(self, seed):
        await prepare_stream(self, seed)
        self._messages = (m[:-1] + bytes([m[-1] ^ 1]) for m in self._messages)

    depth = 3 if mode == "throughput" and test in ("send", "write", "read") else 1
    trial = Trial(test, mode, 5000, depth)
    async with serving() as connect:
        _, client = await connect()
        await client.greet()
        assert (await client.measure(trial, 1, 3)).figures()["messages"] == 3
        monkeypatch.setattr(requests._Slots, "prepare", spoil_slots)
        monkeypatch.setattr(streams.StreamWorkload, "prepare", spoil_stream)
        victim = "client" if test == "read" else "server"
        with pytest.raises(BenchError, match=f"the {victim} got corrupt data"):
            await client.measure(trial, 1, 3)


def asking(**changes):
    trial = {"test": "write", "mode": "throughput", "size": 8, "depth": 1, **changes}
    return HELLO + json.dumps(trial).encode() + b"\n"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("said", "complaint"),
    [
        (b'{"version": 2}\n', "versions 1 and 2"),
        (b"GET / HTTP/1.1\n", "not anyrdma bench"),
        (b"x" * 5000, "not anyrdma bench"),
        (asking(size=2**20, depth=2), "--max-bytes allows 1 MiB"),
        (asking(depth=1025), "depth must be"),
        (asking(size="8"), "size must be"),
        (asking(test=[]), "no test"),
    ],
    ids=["version", "text", "endless", "memory", "depth", "size", "test"],
)
async def test_the_server_refuses_and_carries_on(said, complaint):
    async with serving() as connect:
        stream, client = await connect()
        await stream.send(said)
        if said.startswith(HELLO):
            await client.control.expect_version()
        with pytest.raises(BenchError, match=complaint):
            await client.control.receive()
        await (await connect())[1].greet()


@pytest.mark.anyio
async def test_a_silent_client_loses_its_turn():
    async with serving(patience=0.1) as connect:
        _, client = await connect()
        with pytest.raises(BenchError, match="took over"):
            await client.control.receive()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_child_ends_with_its_parent(start_command, number, status):
    parent = start_command("bench", "--provider=soft", "--time=20")
    assert parent.stderr.readline().startswith("[1/")
    [child] = children(parent.pid)
    with open(os.pidfd_open(int(child)), "rb") as ended:
        parent.send_signal(number)
        assert parent.wait() == status
        assert select.select([ended], [], [], 10)[0]


def test_a_child_that_cannot_listen_says_why():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = bench(f"--local {address} --provider soft")
    assert result.exit_code == 1
    assert "did not start" in result.stderr
    assert address in result.stderr


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("-t send,atomic", "'atomic'"),
        ("-S 64,", "not a size"),
        ("-d 0", "--depths"),
        ("-c 1 --time 1", "not both"),
        ("--max-bytes 1m", "--max-bytes needs --listen"),
        ("-l 127.0.0.1:0 --tcp", "for the client"),
        ("127.0.0.1:0", "Name the server"),
    ],
)
def test_bad_usage_is_explained(line, complaint):
    result = bench(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr
