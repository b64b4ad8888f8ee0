"""``doctor``'s connections to itself, on the strict double."""

import dataclasses
import json
from ipaddress import ip_address

import pytest
from click.testing import CliRunner

import anyrdma
from anyrdma import LinkLayer, ReadWorkRequest, Transport, WriteWorkRequest
from anyrdma._cli import doctor as checks
from anyrdma._cli import self_test
from anyrdma._cli.app import app
from anyrdma._util import interfaces as interfaces


@pytest.fixture
def host(target, strict, monkeypatch, tmp_path):
    """Give a function that changes how the double's device and port are described."""
    for name in "strict0", "rdma_cm", "uverbs0":
        (tmp_path / name).mkdir()
    monkeypatch.setattr(checks, "NODES", tmp_path)
    monkeypatch.setattr(checks, "LIBRARIES", {})
    monkeypatch.setattr(self_test, "INTERFACES", tmp_path)
    monkeypatch.setattr(self_test, "local_addresses", lambda: [("eth0", ip_address(target.host))])
    [device] = anyrdma.devices()
    [port] = device.ports
    gids = tuple(dataclasses.replace(gid, interface="eth0") for gid in port.gids)

    def describe(transport=Transport.ROCE, **changes):
        ports = (dataclasses.replace(port, **{"gids": gids} | changes),)
        described = dataclasses.replace(device, transport=transport, ports=ports)
        monkeypatch.setattr(anyrdma, "devices", lambda: [described])

    describe()
    return describe


def doctor(arguments="--provider verbs"):
    """Return the exit code, and the findings about addresses and connections."""
    result = CliRunner().invoke(app, f"doctor --json {arguments}", catch_exceptions=False)
    found = json.loads(result.stdout)["checks"]
    return result.exit_code, [each for each in found if each["check"] in ("addresses", "self-test")]


def test_a_working_port_passes(host, target, strict):
    code, [finding] = doctor()
    assert (code, finding["status"]) == (0, "ok")
    assert finding["detail"].endswith(f"a stream, a WRITE and a READ work at {target.host}")
    assert strict.writes
    assert strict.sinks


def test_soft_is_tested_where_it_will_be_used():
    code, [finding] = doctor("--provider soft")
    assert (code, finding["status"]) == (0, "ok")
    assert finding["detail"].startswith("soft: a stream")


def test_a_port_that_delivers_nothing_fails_at_the_time_limit(host, strict):
    with strict.cable.held():
        code, [finding] = doctor("--provider verbs --timeout 200ms")
    assert (code, finding["status"]) == (1, "error")
    assert finding["detail"].endswith("failed: no answer in 0.2 s")


@pytest.mark.parametrize(("lost", "name"), [(WriteWorkRequest, "WRITE"), (ReadWorkRequest, "READ")])
def test_work_that_completes_without_its_data_fails(host, monkeypatch, lost, name):
    execute = anyrdma.Connection.execute

    async def lossy(connection, request):
        if not isinstance(request, lost):
            await execute(connection, request)

    monkeypatch.setattr(anyrdma.Connection, "execute", lossy)
    code, [finding] = doctor()
    assert code == 1
    assert finding["detail"] == f"strict0 port 1: the {name} failed: the data arrived changed"


def test_a_port_that_cannot_pin_memory_fails(host, strict):
    strict.pin_limit = 0
    code, [finding] = doctor()
    assert code == 1
    assert "ibv_reg_mr" in finding["detail"]


def test_infiniband_needs_ipoib_for_more_than_a_test_out_of_band(host, strict):
    host(Transport.INFINIBAND, link_layer=LinkLayer.INFINIBAND)
    assert [each["status"] for each in doctor()[1]] == ["ok"]
    strict.addresses.clear()
    code, [warning, test] = doctor()
    assert (code, warning["status"], test["status"]) == (0, "warning", "ok")
    assert "no IPoIB" in warning["detail"]
    assert "modprobe ib_ipoib" in warning["remedy"]
    assert test["detail"].endswith("out of band")


def test_a_port_with_roce_turned_off_is_named(host):
    host(gids=())
    code, [finding] = doctor()
    assert code == 1
    assert "RoCE is turned off" in finding["detail"]


def test_the_hosts_port_is_not_tried_from_a_bridged_container(host, strict, monkeypatch, tmp_path):
    (tmp_path / "eth0").mkdir()
    monkeypatch.setattr(self_test, "local_addresses", lambda: [("eth0", ip_address("127.0.0.9"))])
    code, [finding] = doctor()
    assert code == 1
    assert "--network host" in finding["remedy"]
    assert not strict.queue_pair_sizes


def test_the_local_addresses_are_read_from_the_kernel():
    assert ("lo", ip_address("127.0.0.1")) in interfaces.local_addresses()
