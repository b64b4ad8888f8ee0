import pytest

from anyrdma._util import budget


@pytest.fixture
def ample_locked_memory(target, monkeypatch):
    """The double pins nothing, so the limit of whoever runs the tests must not hold it back."""
    if target.name == "strict":
        monkeypatch.setattr(budget, "lockable_room", lambda share, taken: 1 << 40)
