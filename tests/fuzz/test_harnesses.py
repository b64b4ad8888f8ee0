"""The fuzzers run seldom, so this keeps their harnesses in step with the code."""

import importlib
from pathlib import Path
from random import Random

import pytest

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("harnesses/[!_]*.py"))


@pytest.mark.host
@pytest.mark.parametrize("name", NAMES)
def test_a_harness_passes_its_seeds_and_some_noise(name):
    harness = importlib.import_module(f"fuzz.harnesses.{name}")
    random = Random(0)
    for seed in harness.SEEDS:
        harness.check(seed)
    for _ in range(20):
        seed = random.choice(harness.SEEDS)
        harness.check(seed[: random.randrange(len(seed) + 1)] + random.randbytes(100))
