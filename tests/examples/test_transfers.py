"""``examples/weight_sync.py`` and ``examples/kv_cache.py`` run, and check what they moved."""

import pytest
from example_helpers import run_example

pytestmark = pytest.mark.usefixtures("needs_second_process")


@pytest.fixture
def arguments(target):
    return [] if target.provider == "soft" else [target.host]


@pytest.mark.host
def test_weight_sync_outlives_a_late_replica_and_a_killed_one(arguments):
    lines = run_example("weight_sync", *arguments)
    assert lines.count("replica D: 50%") == lines.count("replica D: 100%") == 3
    lines = [line for line in lines if not line.endswith("%")]
    assert lines[:5] == [
        "version 1 reached A, B, C",
        "version 2 reached A, B, C",
        "version 3 reached A, B, C, D",
        "version 4 reached A, C, D",
        "version 5 reached A, C, D",
    ]
    assert lines[5:] == [
        "replica A had versions [1, 2, 3, 4, 5]",
        "replica C had versions [1, 2, 3, 4, 5]",
        "replica D had versions [3, 4, 5]",
    ]


@pytest.mark.host
def test_kv_cache_outlives_cancellations_and_a_frozen_peer(arguments):
    assert run_example("kv_cache", *arguments) == [
        "24 arrived",
        "8 cancelled",
        "8 timed out",
        "every page holds what it should",
    ]
