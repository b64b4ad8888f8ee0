import pytest


@pytest.fixture(autouse=True)
def no_connection_fails_unexpectedly(caplog):
    """Such a failure is only logged, so a test could pass over it."""
    yield
    assert not [r for r in caplog.get_records("call") if "failed unexpectedly" in r.getMessage()]
