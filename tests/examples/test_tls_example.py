"""examples/tls.py, run as a user would run it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "tls.py"


@pytest.mark.host
def test_the_server_greets_the_client_by_its_certificate(target):
    done = subprocess.run(
        [sys.executable, "-W", "error", EXAMPLE, target.host],
        env=os.environ | {"ANYRDMA_PROVIDER": target.provider},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        f"provider: {target.provider}",
        "version: TLSv1.3",
        "protocol: greeting/1",
        "Hello, client.test",
    ]
