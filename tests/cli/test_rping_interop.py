"""``anyrdma ping`` against the real rping, on the lab's devices."""

import io
import itertools
import json
import subprocess
from contextlib import ExitStack, contextmanager, redirect_stdout

import pytest
from click.testing import CliRunner

from anyrdma._cli.app import app
from anyrdma._cli.rping import text_for

pytestmark = pytest.mark.lab

RXE, SIW = "192.0.2.2", "198.51.100.2"
PORTS = itertools.count(17174)

pairings = pytest.mark.parametrize(
    ("host", "provider", "used"),
    [(RXE, "auto", "verbs"), (SIW, "auto", "verbs"), (SIW, "soft", "soft")],
    ids=["rxe", "siw", "soft-siw"],
)


@contextmanager
def rping(role, host, port, *more):
    command = ["timeout", "30", "rping", role, "-a", host, "-p", str(port), "-S", "4096", "-v"]
    with subprocess.Popen([*command, *more], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until_listening(process, port):
    while process.poll() is None:
        ids = subprocess.check_output(["rdma", "resource", "show", "cm_id"], text=True)
        if any("LISTEN" in line and f":{port} " in line for line in ids.splitlines()):
            return
    pytest.fail("rping ended before it listened")


def texts_printed_by(process):
    lines = process.communicate()[0].splitlines()
    return [line.partition("ping data: ")[2] for line in lines if "ping data: " in line]


TEXTS = [text_for(number, 4096)[:-1].decode() for number in range(3)]


@pairings
def test_our_client_pings_rping(host, provider, used):
    port = next(PORTS)
    with rping("-s", host, port) as server:
        wait_until_listening(server, port)
        result = CliRunner().invoke(
            app, f"ping {host}:{port} -c 3 -i 0 -S 4k --json --provider {provider}"
        )
        assert result.exit_code == 0, result.output
        assert texts_printed_by(server) == TEXTS
    connected, *_, summary = map(json.loads, result.stdout.splitlines())
    assert (connected["provider"], summary["pings"]) == (used, 3)


@pairings
def test_rping_pings_our_server(host, provider, used):
    events, clients = [], []

    class Output(io.StringIO):
        def write(self, text):
            written = super().write(text)
            if text:
                events.append(event := json.loads(text))
                if event["event"] == "listening":
                    client = rping("-c", host, event["port"], "-C", "3", "-V")
                    clients.append(stack.enter_context(client))
            return written

    with ExitStack() as stack:
        with redirect_stdout(Output()), pytest.raises(SystemExit) as ended:
            app.main(["ping", "-l", "--once", f"{host}:0", "--json", "--provider", provider])
        assert ended.value.code == 0, events
        assert texts_printed_by(clients[0]) == TEXTS
        assert clients[0].returncode == 0
    assert (events[1]["provider"], events[-1]["pings"]) == (used, 3)
