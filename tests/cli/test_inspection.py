"""``devices`` and ``doctor`` on made-up hosts."""

import dataclasses
import errno
import json
import resource
from ipaddress import ip_address

import pytest
import sysfs_trees
from click.testing import CliRunner

import anyrdma
from anyrdma import GidType, LinkLayer, PortState
from anyrdma._cli import doctor as checks
from anyrdma._cli.app import app

GID = "0000:0000:0000:0000:0000:ffff:7f00:0001"
ROCE = anyrdma.PortInfo(
    number=1,
    state=PortState.ACTIVE,
    link_layer=LinkLayer.ETHERNET,
    rate=100.0,
    mtu=1024,
    max_mtu=4096,
    max_message_size=2**30,
    lid=0,
    gids=(
        anyrdma.GidEntry(
            index=3,
            gid=ip_address(GID).packed,
            type=GidType.ROCE_V2,
            address=ip_address("127.0.0.1"),
            interface="eth[b]",
        ),
    ),
)
UNMANAGED = dataclasses.replace(
    ROCE, number=2, state=PortState.INIT, link_layer=LinkLayer.INFINIBAND, rate=0, gids=()
)


def device(*ports):
    limits = {field.name: 1 for field in dataclasses.fields(anyrdma.DeviceLimits)}
    return anyrdma.DeviceInfo(
        name="mlx5_0",
        transport=anyrdma.Transport.ROCE,
        guid=2**63 + 1,
        firmware="1.0",
        vendor_id=1,
        part_id=2,
        capabilities=anyrdma.Capability.ATOMIC,
        limits=anyrdma.DeviceLimits(**limits),
        ports=ports,
    )


@pytest.fixture(autouse=True)
def healthy_host(monkeypatch, tmp_path):
    files = {"SYSFS": ["mlx5_0"], "NODES": ["rdma_cm", "uverbs0"], "PLUG_INS": ["mlx5.driver"]}
    for constant, names in files.items():
        monkeypatch.setattr(checks, constant, folder := tmp_path / constant)
        folder.mkdir()
        for name in names:
            (folder / name).touch()
    monkeypatch.setattr("anyrdma._util.topology.SYSFS", tmp_path / "nothing")
    monkeypatch.setattr(checks, "LIBRARIES", {})
    monkeypatch.setattr(checks, "OFFERED_NODES", tmp_path)
    monkeypatch.setattr(checks, "CONTAINER_MARKS", [tmp_path / ".dockerenv"])
    # These devices cannot be opened. test_self_test.py has one that can.
    monkeypatch.setattr(checks, "try_ports", lambda *arguments: [])
    monkeypatch.setattr(anyrdma, "devices", lambda: [device(ROCE, UNMANAGED)])
    monkeypatch.delenv("ANYRDMA_PROVIDER", raising=False)


def run(line):
    return CliRunner().invoke(app, line, catch_exceptions=False)


def doctor(check, arguments=""):
    """Return the exit code, and the last finding of one check."""
    result = run(f"doctor 127.0.0.1 --json {arguments}")
    report = json.loads(result.stdout)
    assert report["ok"] == (result.exit_code == 0)
    assert all(each["remedy"] for each in report["checks"] if each["status"] != "ok")
    return result.exit_code, [each for each in report["checks"] if each["check"] == check][-1]


def test_the_table_keeps_each_row_whole_in_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert [" ".join(line.split()) for line in run("devices").stdout.splitlines()[1:]] == [
        f"mlx5_0 1 ACTIVE 100 Gb/s 3 {GID} 127.0.0.1 RoCE v2 eth[b] - -",
        "mlx5_0 2 INIT - - - - RoCE - - -",
    ]


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        (sysfs_trees.two_sockets, [(n // 4, [n & ~1, n | 1]) for n in range(8)]),
        (sysfs_trees.one_nic, [(1, [0, 4])]),
        (sysfs_trees.virtual_machine, [(None, [0, 1])] * 2),
    ],
)
def test_each_nic_has_its_node_and_its_nearest_gpus(monkeypatch, tmp_path, tree, expected):
    names = sysfs_trees.install(tree, tmp_path, monkeypatch)
    listed = [dataclasses.replace(device(ROCE), name=name) for name in names]
    monkeypatch.setattr(anyrdma, "devices", lambda: listed)
    gpus = list(map(sysfs_trees.bus_id, sysfs_trees.GPU_BUSES))
    expected = [(node, [gpus[number] for number in numbers]) for node, numbers in expected]
    report = json.loads(run("devices --json").stdout)
    assert [(each["numa_node"], each["nearest_gpus"]) for each in report] == expected
    assert [line.split()[-2:] for line in run("devices").stdout.splitlines()] == [
        ["NUMA", "GPUS"],
        *(["-" if node is None else str(node), ",".join(near)] for node, near in expected),
    ]


def test_json_spells_out_guids_gids_and_states():
    [listed] = json.loads(run("devices --json").stdout)
    assert (listed["guid"], listed["capabilities"]) == ("8000:0000:0000:0001", ["ATOMIC"])
    assert [port["state"] for port in listed["ports"]] == ["ACTIVE", "INIT"]
    assert listed["ports"][0]["gids"] == [
        {"index": 3, "gid": GID, "type": "RoCE v2", "address": "127.0.0.1", "interface": "eth[b]"}
    ]


def test_no_devices_is_an_error_only_for_verbs(monkeypatch):
    monkeypatch.setattr(anyrdma, "devices", list)
    (checks.SYSFS / "mlx5_0").unlink()
    assert json.loads(run("devices --json").stdout) == []
    result = run("devices")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "No RDMA devices" in result.stderr
    assert doctor("devices")[0] == 0
    assert run("doctor --provider verbs").exit_code == 1


def test_a_failure_to_list_devices_gives_cause_and_remedy(monkeypatch):
    def devices():
        raise anyrdma.UnsupportedError(errno.ENOENT, "cause; cure")

    monkeypatch.setattr(anyrdma, "devices", devices)
    result = run("devices")
    assert (result.exit_code, result.stderr) == (1, "Error: cause; cure\n")
    code, finding = doctor("devices")
    assert (code, finding["detail"], finding["remedy"]) == (1, "cause", "cure")


def test_a_device_without_its_plug_in_is_named():
    (checks.SYSFS / "irdma0").touch()
    assert "irdma0" in doctor("devices")[1]["detail"]
    (checks.PLUG_INS / "mlx5.driver").unlink()
    assert "ibverbs-providers" in doctor("plug-ins")[1]["remedy"]


def test_a_missing_library_is_no_error_for_soft(monkeypatch):
    monkeypatch.setattr(checks, "LIBRARIES", {"libabsent.so.1": "libabsent1"})
    code, finding = doctor("libraries")
    assert code == 1
    assert "apt install libabsent1" in finding["remedy"]
    assert doctor("libraries", "--provider soft")[0] == 0


def test_a_forbidden_or_missing_device_node_is_named(monkeypatch):
    monkeypatch.setattr(checks.os, "access", lambda path, mode: path.name != "uverbs0")
    code, finding = doctor("device nodes")
    assert (code, finding["detail"]) == (1, f"this user may not open {checks.NODES}/uverbs0")
    (checks.NODES / "rdma_cm").unlink()
    assert "lacks rdma_cm" in doctor("device nodes")[1]["detail"]


def test_a_container_without_devices_is_told_how_to_get_them(monkeypatch, tmp_path):
    (checks.OFFERED_NODES / "uverbs0").touch()
    (checks.NODES / "uverbs0").unlink()
    code, finding = doctor("device nodes")
    assert code == 1
    assert "container" in finding["detail"]
    assert "--device /dev/infiniband" in finding["remedy"]

    monkeypatch.setattr(anyrdma, "devices", list)
    (checks.SYSFS / "mlx5_0").unlink()
    assert doctor("devices")[1]["detail"] == "this host has no RDMA device"
    (tmp_path / ".dockerenv").touch()
    assert doctor("devices")[1]["detail"] == "this container has no RDMA device"


@pytest.mark.parametrize(("mebibytes", "streams"), [(8, 36), (64, 292)])
def test_locked_memory_is_counted_in_streams(monkeypatch, mebibytes, streams):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (mebibytes << 20,) * 2)
    monkeypatch.setattr(checks, "may_exceed_lock_limit", lambda: False)
    assert f"about {streams} quiet streams" in doctor("locked memory")[1]["detail"]


def test_an_inactive_port_is_an_error_only_if_all_are(monkeypatch):
    result = run("doctor 127.0.0.1")
    assert result.exit_code == 0
    assert "remedy: start a subnet manager" in result.stdout
    monkeypatch.setattr(anyrdma, "devices", lambda: [device(UNMANAGED)])
    assert doctor("ports")[0] == 1


@pytest.mark.parametrize(("privileged", "status"), [(False, "warning"), (True, "ok")])
def test_little_locked_memory_is_a_warning_unless_privileged(monkeypatch, privileged, status):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (65536, 65536))
    monkeypatch.setattr(checks, "may_exceed_lock_limit", lambda: privileged)
    code, finding = doctor("locked memory")
    assert (code, finding["status"]) == (0, status)
    assert "64 KiB" in finding["detail"]


def test_the_provider_is_explained():
    assert doctor("provider")[1]["detail"].startswith("soft: ")


@pytest.mark.parametrize(("compiled", "status"), [(True, "ok"), (False, "note")])
def test_doctor_says_whether_the_hot_path_is_compiled(monkeypatch, compiled, status):
    monkeypatch.setattr(anyrdma, "COMPILED", compiled)
    (build,) = [
        c for c in json.loads(run("doctor --json").output)["checks"] if c["check"] == "build"
    ]
    assert (build["status"], "not compiled" in build["detail"]) == (status, not compiled)
