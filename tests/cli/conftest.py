import subprocess
import sys
from contextlib import ExitStack

import pytest


@pytest.fixture
def start_command():
    """Give a function that starts ``anyrdma`` as a process, which ends with the test."""

    def start(*arguments):
        process = subprocess.Popen(
            [sys.executable, "-m", "anyrdma", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start
