"""``devices`` and ``doctor`` on the lab's devices."""

import json

import pytest
from click.testing import CliRunner

from anyrdma._cli.app import app

pytestmark = pytest.mark.lab

RXE, SIW = "192.0.2.2", "198.51.100.2"


def test_devices_shows_the_gid_tables():
    rows = [line.split() for line in CliRunner().invoke(app, "devices").stdout.splitlines()[1:]]
    assert {row[0] for row in rows} == {"rxe0", "rxe1", "siw0", "siw1"}
    [row] = [row for row in rows if RXE in row]
    assert row[:3] == ["rxe1", "1", "ACTIVE"]
    assert row[-6:] == [
        "1",
        "0000:0000:0000:0000:0000:ffff:c000:0202",
        RXE,
        "RoCE",
        "v2",
        "rxe1-eth",
    ]

    listed = json.loads(CliRunner().invoke(app, "devices --json").stdout)
    transports = {device["name"]: device["transport"] for device in listed}
    assert transports == {"rxe0": "RoCE", "rxe1": "RoCE", "siw0": "iWARP", "siw1": "iWARP"}


@pytest.mark.parametrize(
    ("host", "choice"), [(RXE, "verbs on rxe1"), (SIW, "verbs on siw1"), ("127.0.0.1", "soft")]
)
def test_doctor_finds_the_lab_healthy(host, choice):
    result = CliRunner().invoke(app, ["doctor", host, "--json"])
    checks = json.loads(result.stdout)["checks"]
    assert [check for check in checks if check["status"] != "ok"] == []
    assert sum(check["check"] == "ports" for check in checks) == 4
    assert checks[-1]["detail"].startswith(choice + ":")
    assert result.exit_code == 0
