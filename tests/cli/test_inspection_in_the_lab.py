"""``devices`` and ``doctor`` on the lab's devices."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from anyrdma._cli.app import app

pytestmark = pytest.mark.lab

RXE, SIW = "192.0.2.2", "198.51.100.2"
ADDRESSES = {
    "rxe0": "192.0.2.1",
    "rxe1": RXE,
    "rxe2": "203.0.113.1",
    "rxe3": "203.0.113.2",
    "siw0": "198.51.100.1",
    "siw1": SIW,
}


def test_devices_shows_the_gid_tables():
    rows = [line.split() for line in CliRunner().invoke(app, "devices").stdout.splitlines()[1:]]
    assert {row[0] for row in rows} == set(ADDRESSES)
    [row] = [row for row in rows if RXE in row]
    assert row[:3] == ["rxe1", "1", "ACTIVE"]
    assert row[-8:] == [
        "1",
        "0000:0000:0000:0000:0000:ffff:c000:0202",
        RXE,
        "RoCE",
        "v2",
        "rxe1-eth",
        "-",
        "-",
    ]

    listed = json.loads(CliRunner().invoke(app, "devices --json").stdout)
    transports = {device["name"]: device["transport"] for device in listed}
    assert transports == {name: "RoCE" if "rxe" in name else "iWARP" for name in ADDRESSES}


@pytest.mark.parametrize(
    ("host", "choice"), [(RXE, "verbs on rxe1"), (SIW, "verbs on siw1"), ("127.0.0.1", "soft")]
)
def test_doctor_finds_the_lab_healthy(host, choice):
    result = CliRunner().invoke(app, ["doctor", host, "--json", "--timeout", "60"])
    checks = json.loads(result.stdout)["checks"]
    assert [check for check in checks if check["status"] != "ok"] == []
    assert sum(check["check"] == "ports" for check in checks) == len(ADDRESSES)
    assert [check["detail"] for check in checks if check["check"] == "self-test"] == [
        f"{device} port 1: a stream, a WRITE and a READ work at {address}"
        for device, address in ADDRESSES.items()
    ]
    assert checks[-1]["detail"].startswith(choice + ":")
    assert result.exit_code == 0


def shell(line):
    subprocess.run(line, shell=True, check=True, timeout=60)


def test_doctor_tests_a_port_without_an_address_and_fails_those_without_a_route():
    shell("ip link add bare0 type veth peer name bare1")
    try:
        Path("/proc/sys/net/ipv6/conf/bare0/accept_dad").write_text("0")
        shell(
            "ip link set bare0 up; ip link set bare1 up; rdma link add bare type rxe netdev bare0"
        )
        shell("ip rule add pref 5 to 192.0.2.0/24 prohibit")
        # In a process of its own, since a device cannot be deleted until its users have exited.
        command = [sys.executable, "-m", "anyrdma", "doctor", "--json", "--timeout", "60"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    finally:
        shell("ip rule delete pref 5; rdma link delete bare; ip link delete bare0")
    assert done.returncode == 1, done.stderr
    checks = json.loads(done.stdout)["checks"]
    tests = {each["detail"].split()[0]: each for each in checks if each["check"] == "self-test"}
    assert {name: each["status"] for name, each in tests.items()} == {
        "bare": "ok",
        "rxe0": "error",
        "rxe1": "error",
        "rxe2": "ok",
        "rxe3": "ok",
        "siw0": "ok",
        "siw1": "ok",
    }, tests
    assert tests["bare"]["detail"].endswith("a WRITE and a READ work out of band")
    assert "connecting failed" in tests["rxe1"]["detail"]
    [warning] = [each for each in checks if each["check"] == "addresses"]
    assert warning["remedy"].endswith("dev bare0")
