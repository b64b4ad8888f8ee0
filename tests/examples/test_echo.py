"""examples/echo.py, run as a user would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, str(Path(__file__).parents[2] / "examples" / "echo.py")]
# The example should pick its provider from the address alone.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "ANYRDMA_PROVIDER"}


def assert_reports(provider, *arguments):
    output = subprocess.check_output([*COMMAND, *arguments], env=ENVIRONMENT, text=True)
    assert re.fullmatch(
        rf"reply: Hello over RDMA\nprovider: {provider}\nround trip: \d+ us .*\n", output
    )


def test_runs_both_ends_without_arguments():
    assert_reports("soft")


def test_runs_as_a_server_and_a_client(target):
    command = [*COMMAND, "server", target.host, "0"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().split()[-1]
            assert_reports(target.provider, "client", target.host, port)
            assert server.poll() is None
        finally:
            server.kill()
