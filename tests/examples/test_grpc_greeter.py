"""examples/grpc_greeter.py, run as a user would run it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from targets import lab_targets

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpc_greeter.py"


def check_example(target, folder):
    done = subprocess.run(
        [sys.executable, "-W", "error", EXAMPLE, target.host],
        cwd=folder,
        env=os.environ | {"ANYRDMA_PROVIDER": target.provider},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        f"Hello, Ada, over {target.provider}",
        "Hello, Grace",
        "Hello, Edsger",
        "INVALID_ARGUMENT: a name is needed",
    ]


@pytest.mark.host
def test_the_client_is_greeted_and_told_of_its_mistake(target, tmp_path):
    check_example(target, tmp_path)


@pytest.mark.lab
def test_it_runs_on_a_kernel_device(tmp_path):
    # One device is enough: nearly all of the time goes on imports.
    check_example(lab_targets()[0], tmp_path)
