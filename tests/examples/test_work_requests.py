"""``examples/work_requests.py`` runs and reports what it moved."""

import pytest
from example_helpers import load_example, run_example


@pytest.mark.anyio
async def test_every_request_moves_its_data(target, capsys, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", target.provider)
    await load_example("work_requests").main(target.host)
    output = capsys.readouterr().out
    first, second = (None, None) if target.is_iwarp else (7, 42)
    assert set(output.splitlines()) >= {
        f"provider: {target.provider}",
        "server: received b'hello'",
        f"server: was written b'remote memory', immediate {first}",
        "client: read back b'remote memory'",
        f"server: goodbye, immediate {second}",
    }
    assert ("no immediate data" in output) == target.is_iwarp


@pytest.mark.host
def test_it_runs_with_no_arguments():
    assert "server: goodbye, immediate 42" in run_example("work_requests")
