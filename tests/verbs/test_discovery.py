"""Finding devices, on a made-up sysfs."""

import pytest

from anyrdma._verbs import discovery, routes

FILES = {
    "infiniband/rxe0/node_type": "1: CA",
    "infiniband/rxe0/parent": "eth0",
    "infiniband/siw0/node_type": "4: RNIC",
    "infiniband/siw0/ports/1/gid_attrs/ndevs/0": "eth1",
    "infiniband/mlx5_0/node_type": "1: CA",
    "infiniband/mlx5_0/device/net/ib0/mtu": "2044",
    "infiniband/mlx5_1/node_type": "1: CA",
    "infiniband/mlx5_1/ports/2/gid_attrs/ndevs/0": "eth2",
    "infiniband/mlx5_1/ports/2/gid_attrs/ndevs/9": "macvlan0",
    "infiniband/efa_0/node_type": "7: unspecified",
    "infiniband/efa_0/device/net/eth3/mtu": "9001",
    "infiniband/usnic_0/node_type": "6: usNIC UDP",
    "infiniband/usnic_0/device/net/eth4/mtu": "1500",
    "net/eth1.7/lower_eth1": "",
    "net/bond0.7/lower_bond0": "",
    "net/bond0/lower_eth2": "",
}


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    # Reading this fails, as reading an unused GID does.
    (tmp_path / "infiniband/mlx5_1/ports/2/gid_attrs/ndevs/1").mkdir()
    monkeypatch.setattr(discovery, "SYSFS", tmp_path)
    return tmp_path


def test_only_devices_with_reliable_connections_are_listed(sysfs):
    assert discovery.device_names() == ["mlx5_0", "mlx5_1", "rxe0", "siw0"]


@pytest.mark.parametrize(
    ("interface", "device"),
    [
        ("eth0", "rxe0"),
        ("eth1", "siw0"),
        ("ib0", "mlx5_0"),
        ("eth2", "mlx5_1"),
        ("eth1.7", "siw0"),
        ("bond0.7", "mlx5_1"),
        ("macvlan0", "mlx5_1"),
        ("eth3", None),
        ("eth4", None),
        ("eth5", None),
    ],
)
def test_an_interface_leads_to_its_device(sysfs, interface, device):
    assert discovery.device_for(f"fe80::1%{interface}") == device


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::ffff:127.0.0.1"])
def test_loopback_needs_a_device_on_lo(sysfs, host):
    assert discovery.device_for(host) is None
    (sysfs / "infiniband/rxe0/parent").write_text("lo\n")
    assert discovery.device_for(host) == "rxe0"


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_a_wildcard_has_no_interface(host):
    assert routes.interface_for(host) is None


def test_without_devices_no_route_is_looked_up(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "SYSFS", tmp_path)
    monkeypatch.setattr(discovery, "interface_for", pytest.fail)
    assert discovery.device_names() == []
    assert discovery.device_for("127.0.0.1") is None
