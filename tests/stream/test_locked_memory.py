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
    monkeypatch.setattr(budget, "_USER_MAP", tmp_path / "uid_map")
    monkeypatch.setattr(budget, "_pinned", {})
    if status is not None:
        budget._STATUS.write_text(status)
    budget.BufferBudget().adjust(4096, pinned=True)
    assert budget.BufferBudget().room(pinned=True) == room
    assert budget.BufferBudget().room(pinned=False) == budget.FABRIC_LIMIT


@pytest.mark.parametrize(("users", "lifted"), [("0 0 4294967295", True), ("0 1000 1", False)])
def test_a_rootless_containers_capability_lifts_no_limit(monkeypatch, tmp_path, users, lifted):
    for name, text in ("_STATUS", "CapEff:\t0000000000004000"), ("_USER_MAP", users):
        monkeypatch.setattr(budget, name, tmp_path / name)
        (tmp_path / name).write_text(text)
    assert budget.may_exceed_lock_limit() == lifted
