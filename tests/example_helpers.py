"""Running the programs in examples/, as a user would or inside the test."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

EXAMPLES = Path(__file__).parents[1] / "examples"


def load_example(name):
    """Return an example's globals as attributes, without running its main program."""
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def start_example(name, *arguments):
    # An example should pick its provider from the address alone, and run from any folder.
    return subprocess.Popen(
        [sys.executable, "-W", "error", EXAMPLES / f"{name}.py", *arguments],
        cwd="/",
        env={key: value for key, value in os.environ.items() if key != "ANYRDMA_PROVIDER"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_example(name, *arguments):
    """Return the lines that an example prints. It must succeed, and warn of nothing."""
    with start_example(name, *arguments) as process:
        try:
            output, complaints = process.communicate()
        finally:
            process.kill()
    assert (process.returncode, complaints) == (0, ""), complaints
    return output.splitlines()
