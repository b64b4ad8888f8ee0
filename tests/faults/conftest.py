import pytest
from faults.other_process import open_launcher


@pytest.fixture(scope="session")
def launcher():
    with open_launcher() as launcher:
        yield launcher
