"""examples/aiohttp_server.py, run as a user would run it."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "aiohttp_server.py"
# The example should pick its provider from the address alone.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "ANYRDMA_PROVIDER"}


def test_serves_a_page_a_streamed_body_and_a_websocket(target):
    command = [sys.executable, "-W", "error", EXAMPLE, target.host]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"Hello over {target.provider}\n[0, 1, 2]\nWEBSOCKET\n"
