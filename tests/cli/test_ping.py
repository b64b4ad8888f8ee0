"""Both roles on the soft provider."""

import json
import signal
import socket
import struct
from functools import partial

import anyio
import pytest
from anyio.abc import SocketAttribute
from click.testing import CliRunner

import anyrdma
from anyrdma._cli import rping
from anyrdma._cli.app import app


@pytest.fixture
def start(start_command):
    """Start ``anyrdma ping`` as a process that prints JSON."""
    return partial(start_command, "ping", "--provider=soft", "--json")


def wait_for(process, name):
    for event in map(json.loads, process.stdout):
        if event["event"] == name:
            return event
    pytest.fail(f"no {name!r} was printed: {process.stderr.read()}")


def listening(start, *arguments):
    server = start("--listen", "127.0.0.1:0", *arguments)
    return server, wait_for(server, "listening")["port"]


def ping(port, arguments=""):
    return CliRunner().invoke(app, f"ping 127.0.0.1:{port} --provider SOFT -i 0 {arguments}")


def test_the_text_is_that_of_rping():
    assert rping.text_for(0, 20) == b"rdma-ping-0: ABCDEF\0"
    assert rping.text_for(56, 20) == b"rdma-ping-56: yzABC\0"


def test_each_ping_is_printed_and_then_a_summary(start):
    server, port = listening(start, "--once")
    result = ping(port, "-c 2 -S 1MiB")
    assert result.exit_code == 0
    connected, _, second, summary = result.stdout.splitlines()
    assert connected == f"connected to 127.0.0.1:{port} with soft"
    assert second.startswith(f"1048576 bytes from 127.0.0.1:{port}: seq=1 time=")
    assert summary.startswith("2 pings, min/avg/max = ")
    assert wait_for(server, "disconnected")["pings"] == 2
    assert server.wait() == 0


def test_a_client_leaves_from_the_local_host(start):
    server, port = listening(start, "--once")
    assert ping(port, "-c 1 -I 127.0.0.9").exit_code == 0
    assert wait_for(server, "connected")["peer"].startswith("127.0.0.9:")
    for mistake, named in ("-I ::1", "both must be IPv4"), ("-I 127.0.0.9:5", "without a port"):
        result = ping(port, mistake)
        assert result.exit_code == 2
        assert named in result.stderr


def test_quiet_leaves_out_the_pings(start):
    _, port = listening(start)
    connected, summary = map(json.loads, ping(port, "-c 50 -S 1 -q --json").stdout.splitlines())
    assert (connected["provider"], summary["pings"]) == ("soft", 50)
    assert 0 < summary["min_ms"] <= summary["avg_ms"] <= summary["max_ms"]


def test_a_server_outlives_a_failed_client(start):
    server, port = listening(start, "--size", "1k")
    refused = ping(port, "-c 1 -S 2k")
    assert refused.exit_code == 1
    assert "takes at most 1 KiB; send less, or start it with --size 2048" in refused.stderr
    assert "--size allows 1024" in wait_for(server, "failed")["error"]
    assert ping(port, "-c 1 -S 1k").exit_code == 0


def test_a_server_for_one_client_fails_with_it(start):
    server, port = listening(start, "--size", "1k", "--once")
    ping(port, "-c 1 -S 2k")
    assert server.wait() == 1


def test_ctrl_c_is_quiet_in_both_roles(start):
    server, port = listening(start)
    client = start(f"127.0.0.1:{port}", "-i", "10ms")
    wait_for(client, "ping")
    assert ping(port, "-c 1").exit_code == 0, "a second client is served meanwhile"
    client.send_signal(signal.SIGINT)
    assert wait_for(client, "summary")["pings"] >= 1
    server.send_signal(signal.SIGINT)
    for process in (client, server):
        assert (process.communicate()[1], process.returncode) == ("", 130)


def test_a_lost_server_is_an_error(start):
    server, port = listening(start)
    client = start(f"127.0.0.1:{port}", "-i", "10ms")
    wait_for(client, "ping")
    server.kill()
    [line] = client.communicate()[1].splitlines()
    assert line.startswith("Error: ")
    assert client.returncode == 1


def test_a_server_ends_quietly_when_its_reader_leaves(start):
    server, port = listening(start)
    server.stdout.close()
    ping(port, "-c 1")
    assert (server.stderr.read(), server.wait()) == ("", 1)


def test_a_refusal_names_the_provider():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        result = ping(reserved.getsockname()[1])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "with the soft provider" in result.stderr


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = CliRunner().invoke(app, f"ping -l {address} --provider soft")
    assert result.exit_code == 1
    assert address in result.stderr


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("answers", "patience", "complaint"),
    [
        ([], 1, "did not answer in 1 s"),
        ([b"hello"], 10, "does not speak rping"),
        ([bytes(16), bytes(16)], 10, "came back changed"),
    ],
)
async def test_the_client_says_what_a_server_did_wrong(answers, patience, complaint):
    async def serve():
        connection = await (await acceptor.next_incoming()).accept()
        for answer in answers:
            await connection.receive()
            await connection.send(answer)

    async with anyrdma.open_fabric(provider="soft") as fabric, anyio.create_task_group() as tasks:
        acceptor = await fabric.create_acceptor("127.0.0.1", 0, options=rping.options(10))
        tasks.start_soon(serve)
        port = acceptor.extra(SocketAttribute.local_port)
        result = await anyio.to_thread.run_sync(ping, port, f"-c 1 -W {patience}")
    assert result.exit_code == 1
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (b"hello", "does not speak rping"),
        (bytes(16), "advertised 0 bytes"),
        (struct.pack(">QII", 2**64 - 1, 1, 64), "advertised 64 bytes"),
    ],
)
def test_the_server_says_what_a_client_did_wrong(start, message, complaint):
    async def send():
        async with anyrdma.open_fabric(provider="soft") as fabric:
            connection = await (await fabric.prepare_connect("127.0.0.1", port)).connect()
            await connection.post(
                anyrdma.SendWorkRequest((await connection.register(message)).gather())
            )
            await connection.wait_closed()

    server, port = listening(start)
    anyio.run(send)
    assert complaint in wait_for(server, "failed")["error"]
