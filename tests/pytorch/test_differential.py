"""Seeded random programs give the same results on anyrdma as on Gloo.

To run one again: ``python tests/pytorch/programs/differential.py SEED``.
"""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="needs PyTorch")
from pytorch.programs.random_steps import COLLECTIVES, ENDINGS, STEPS

PROGRAM = Path(__file__).parent / "programs/differential.py"


@pytest.mark.timeout(1800)
def test_random_programs_give_gloos_results(pytestconfig):
    seeds = range(500 if pytestconfig.getoption("--everything") else 12)
    done = subprocess.run(
        [sys.executable, PROGRAM, *map(str, seeds)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" agrees: ") == len(seeds)
    everything = {"fork", "fork_after_use", "spawn", *COLLECTIVES}
    everything.update(step.__name__ for step in [*STEPS, *ENDINGS])
    assert not everything - set(done.stdout.split()), "these seeds leave something out"
