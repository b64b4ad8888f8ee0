"""examples/http_client.py, run as a user would run it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "http_client.py"


@pytest.mark.host
def test_two_requests_share_a_stream(target):
    done = subprocess.run(
        [sys.executable, "-W", "error", EXAMPLE, target.host],
        env=os.environ | {"ANYRDMA_PROVIDER": target.provider},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        f"HTTP/1.1 200 request {number} on this {target.provider} stream" for number in (1, 2)
    ]
