"""The port and GID that a link takes when it is made out of band."""

import errno
from ipaddress import IPv6Address, ip_address

import pytest

from anyrdma._model.devices import GidEntry, GidType, LinkLayer, PortInfo, PortState
from anyrdma._model.errors import RdmaError
from anyrdma._verbs import routes
from anyrdma._verbs.gid_choice import choose_path


def port(*hosts, number=1, state=PortState.ACTIVE, layer=LinkLayer.ETHERNET):
    """As on mlx5, each address has a RoCE v1 entry and then a v2 one."""
    gids = []
    for host in hosts:
        gid = IPv6Address(host if ":" in host else f"::ffff:{host}").packed
        roce = layer is LinkLayer.ETHERNET
        for kind in (GidType.ROCE_V1, GidType.ROCE_V2) if roce else (GidType.IB,):
            address = ip_address(host) if roce else None
            gids.append(
                GidEntry(index=len(gids), gid=gid, type=kind, address=address, interface=None)
            )
    return PortInfo(
        number=number,
        state=state,
        link_layer=layer,
        rate=100,
        mtu=1024,
        max_mtu=4096,
        max_message_size=2**30,
        lid=0,
        gids=tuple(gids),
    )


def choose(*ports, wanted=(), **settings):
    chosen, gid = choose_path("dev0", ports, [ip_address(host) for host in wanted], **settings)
    return chosen.number, gid and gid.index


@pytest.mark.parametrize(
    ("hosts", "wanted", "index"),
    [
        (["fe80::1", "2001:db8::1", "192.0.2.1"], [], 5),
        (["fe80::1", "169.254.0.1", "2001:db8::1"], [], 5),
        (["fe80::1"], [], 1),
        (["fe80::1", "192.0.2.1", "192.0.2.9"], ["192.0.2.9", "192.0.2.1"], 5),
        (["fe80::1", "192.0.2.1", "192.0.2.9"], ["192.0.2.77", "192.0.2.9"], 5),
        (["fe80::1", "192.0.2.1", "2001:db8::1"], ["2001:db8::77"], 5),
        (["fe80::1", "192.0.2.1"], ["fe80::1"], 1),
    ],
)
def test_a_wanted_address_is_preferred_and_then_a_routable_roce_v2_gid(hosts, wanted, index):
    assert choose(port(*hosts), wanted=wanted) == (1, index)


def test_an_active_port_is_preferred_but_never_replaces_the_one_asked_for():
    ports = port("192.0.2.1", state=PortState.DOWN), port("fe80::2", number=2)
    assert choose(*ports) == (2, 1)
    assert choose(*ports, gid_index=0) == (2, 0)
    for settings in {"port": 1}, {"wanted": ["192.0.2.1"]}:
        with pytest.raises(RdmaError, match="port 1 of dev0 is DOWN") as caught:
            choose(*ports, **settings)
        assert caught.value.errno == errno.ENETDOWN


def test_infiniband_goes_by_lid_unless_a_gid_is_named():
    infiniband = port("fe80::1", layer=LinkLayer.INFINIBAND)
    assert choose(infiniband, wanted=["192.0.2.1"]) == (1, None)
    assert choose(infiniband, gid_index=0) == (1, 0)


def test_mistakes_list_what_is_valid():
    with pytest.raises(ValueError, match="no port 3; its ports are 1, 2"):
        choose(port("fe80::1"), port("fe80::2", number=2), port=3)
    with pytest.raises(ValueError, match=r"index 7; port 1 has 0 .*, 1 \(192.0.2.1, RoCE v2\)"):
        choose(port("192.0.2.1"), gid_index=7)
    with pytest.raises(RdmaError, match="give it an IP address"):
        choose(port())


def test_the_source_address_comes_from_the_routing_table():
    assert routes.sources_for("::ffff:127.0.0.9") == [
        ip_address("127.0.0.9"),
        ip_address("127.0.0.1"),
    ]
