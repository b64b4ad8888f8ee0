"""How much of the limit on locked memory growing buffers may take."""

from types import SimpleNamespace

import pytest
from stream_helpers import MIB

from anyrdma._util import budget


@pytest.mark.parametrize(
    ("status", "room"),
    [
        ("VmPin:\t 0 kB\nCapEff:\t0000000000000000", 2 * MIB - 4096),
        ("VmPin:\t 5120 kB\nCapEff:\t0000000000000000", MIB),
        ("VmPin:\t 5120 kB\nCapEff:\t0000000000004000", budget.FABRIC_LIMIT),
        (None, 2 * MIB - 4096),
    ],
)
def test_growth_leaves_most_of_the_locked_memory_alone(monkeypatch, tmp_path, status, room):
    limits = SimpleNamespace(RLIMIT_MEMLOCK=0, RLIM_INFINITY=-1, getrlimit=lambda _: (8 * MIB,) * 2)
    monkeypatch.setattr(budget, "resource", limits)
    monkeypatch.setattr(budget, "_STATUS", tmp_path / "status")
    monkeypatch.setattr(budget, "_pinned", {})
    if status is not None:
        budget._STATUS.write_text(status)
    budget.BufferBudget().adjust(4096, pinned=True)
    assert budget.BufferBudget().room(pinned=True) == room
    assert budget.BufferBudget().room(pinned=False) == budget.FABRIC_LIMIT
