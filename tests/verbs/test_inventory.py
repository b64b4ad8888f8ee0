"""Devices as typed values."""

from ipaddress import ip_address

import pytest
from targets import LAB_DEVICES

from anyrdma._model.devices import GidType, LinkLayer, PortState, Transport
from anyrdma._model.errors import UnsupportedError
from anyrdma._model.provider import Capability
from anyrdma._verbs import discovery
from anyrdma._verbs.kind import devices
from anyrdma._verbs.objects import library
from anyrdma._verbs.objects.context import Context


def test_rdma_core_is_missed_only_if_there_is_a_device(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "SYSFS", tmp_path)
    monkeypatch.setattr(library, "VERBS_LIBRARY", "libibverbs-absent.so.1")
    library.load.cache_clear()
    assert devices() == []
    (tmp_path / "infiniband" / "mlx5_0").mkdir(parents=True)
    with pytest.raises(UnsupportedError, match="install rdma-core"):
        devices()


@pytest.mark.lab
def test_devices_are_described_as_the_kernel_has_them():
    rxe, *_, siw, _ = found = devices()
    assert [device.name for device in found] == LAB_DEVICES
    assert (rxe.transport, siw.transport) == (Transport.ROCE, Transport.IWARP)
    assert rxe.capabilities == Capability.IMMEDIATE | Capability.ATOMIC
    assert not siw.capabilities
    assert (rxe.limits.elements, siw.limits.elements) == (32, 6)
    sysfs = discovery.SYSFS / "infiniband" / "rxe0"
    assert rxe.guid == int((sysfs / "node_guid").read_text().replace(":", ""), 16)
    (port,) = rxe.ports
    assert (port.state, port.link_layer, port.mtu) == (PortState.ACTIVE, LinkLayer.ETHERNET, 4096)
    assert port.rate == float((sysfs / "ports/1/rate").read_text().split()[0])
    assert {(gid.type, gid.interface) for gid in port.gids} == {(GidType.ROCE_V2, "rxe0-eth")}
    assert (port.gids[1].index, port.gids[1].address) == (1, ip_address("192.0.2.1"))
    assert [gid.address for gid in siw.ports[0].gids] == [None]


@pytest.mark.lab
def test_a_device_is_opened_by_name_or_by_default():
    assert Context.open() == Context.open("rxe0") != Context.open("siw1")
    with pytest.raises(UnsupportedError, match="'rxe9'; try rxe0, rxe1"):
        Context.open("rxe9")
    with pytest.raises(ValueError, match="no port 2; its ports are 1"):
        Context.open().query_port(2)
