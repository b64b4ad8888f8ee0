"""examples/grpc_greeter.py, run as a user would run it."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpc_greeter.py"


def test_the_client_is_greeted_and_told_of_its_mistake(target, tmp_path):
    done = subprocess.run(
        [sys.executable, "-W", "error", EXAMPLE, target.host],
        cwd=tmp_path,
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
