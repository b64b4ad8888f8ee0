"""Rails on ``soft`` and the strict double, and the ways of naming them."""

from ipaddress import ip_address

import anyio
import pytest
from anyio.abc import SocketAttribute
from rail_helpers import LOOPBACK, PATIENCE, Traffic, move_intact, open_railed
from transfer_helpers import MIB

from anyrdma import Fabric, RdmaAttribute, UnsupportedError, transfer

pytestmark = [pytest.mark.anyio, pytest.mark.host, pytest.mark.carrier("rails")]

A, B, C, D = (f"127.0.0.{number}" for number in range(11, 15))
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture(autouse=True)
def no_rails_in_the_environment(monkeypatch):
    monkeypatch.delenv("ANYRDMA_RAILS", raising=False)


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)


def route_of(connection):
    """Return the sender's address and the receiver's."""
    attributes = SocketAttribute.remote_address, SocketAttribute.local_address
    return tuple(connection.extra(attribute)[0] for attribute in attributes)


async def routes_used(ends, traffic, count):
    await traffic.warm_up(ends, count)
    await move_intact(ends, 8 * MIB)
    return set(map(route_of, traffic.carriers))


@pytest.mark.parametrize("sender_dials", [False, True])
@pytest.mark.parametrize(
    ("sending", "receiving", "routes"),
    [
        ([A, B], [C, D], {(A, C), (B, D)}),
        ([A], [B, C, D], {(A, B), (A, C), (A, D)}),
        ([A, B, C], [D, LOOPBACK], {(A, D), (B, LOOPBACK), (C, D)}),
        ([A, B], None, {(A, LOOPBACK), (B, LOOPBACK)}),
    ],
)
async def test_one_transfer_uses_every_rail(traffic, sending, receiving, routes, sender_dials):
    async with open_railed(sending, receiving, sender_dials=sender_dials, provider="soft") as ends:
        assert await routes_used(ends, traffic, len(routes)) == routes


@pytest.mark.parametrize("route", [(A, C), (B, D)])
async def test_a_rail_that_breaks_part_way_is_replaced(traffic, route):
    broken = []

    async def break_it(connection):
        if traffic.carriers and route_of(connection) == route:
            traffic.before = None
            broken.append(connection)
            await anyio.aclose_forcefully(connection)

    async with open_railed([A, B], [C, D], provider="soft") as ends:
        await traffic.warm_up(ends, 2)
        traffic.before = break_it
        with anyio.fail_after(PATIENCE):
            while not broken:
                await move_intact(ends, 8 * MIB)
        traffic.carriers.clear()
        assert await routes_used(ends, traffic, 2) == {(A, C), (B, D)}


async def test_a_read_fails_once_every_rail_keeps_breaking(traffic):
    async with open_railed([A, B], [C, D], provider="soft") as ends:
        await traffic.warm_up(ends, 2)
        traffic.before = anyio.aclose_forcefully
        async with ends.offered(bytes(4 * MIB)) as (offer, sending):
            with pytest.raises(anyio.BrokenResourceError, match=f"no rail .*{C}.*{D}"):
                await offer.read()
            assert isinstance(await sending.outcome(), transfer.DeclinedError)
        traffic.before = None
        await move_intact(ends)


@pytest.mark.parametrize("rails", ["strict0", "STRICT0", "all", " All "])
async def test_a_named_device_connects_out_of_band(strict, traffic, monkeypatch, rails):
    # So the device needs no address, and headers go over a network that has no device.
    strict.addresses.clear()
    monkeypatch.delattr(Fabric, "create_acceptor")
    async with open_railed(rails, "strict0") as ends:
        await move_intact(ends)
        assert {each.extra(RdmaAttribute.device) for each in traffic.carriers} == {"strict0"}


async def test_a_name_and_an_address_make_a_rail(strict, target, traffic):
    async with open_railed(["strict0", target.host], target.host) as ends:
        await traffic.warm_up(ends, 2)
        await move_intact(ends)
        assert len(set(traffic.carriers)) == 2


async def test_agents_without_a_common_network_say_so_and_serve_others(strict):
    async with (
        transfer.open_agent(LOOPBACK, rails="strict0", provider="auto") as server,
        transfer.open_agent(LOOPBACK, rails=A, provider="soft") as stranger,
        transfer.open_agent(LOOPBACK, rails="strict0", provider="auto") as friend,
    ):
        with pytest.raises(UnsupportedError, match="on iWARP or soft, and the peer's on RoCE"):
            await stranger.connect(LOOPBACK, server.port)
        await (await friend.connect(LOOPBACK, server.port)).send(b"friend")
        assert (await (await server.accept()).receive()).header == b"friend"


@one_loop
@pytest.mark.parametrize(
    ("argument", "variable"),
    [
        (f"{A},{B}", None),
        (f" {A} , {B}, ", None),
        ((ip_address(A), B, A), None),
        (None, f"{A},{B}"),
        (None, f"{A} {B}\n"),
        ([A, B], "nonsense"),
    ],
)
async def test_rails_as_people_type_them(anyio_backend, traffic, monkeypatch, argument, variable):
    if variable is not None:
        monkeypatch.setenv("ANYRDMA_RAILS", variable)
    async with open_railed(argument, C, provider="soft") as ends:
        assert await routes_used(ends, traffic, 2) == {(A, C), (B, C)}


@one_loop
@pytest.mark.parametrize("variable", ["", " ", "ALL"])
async def test_soft_defaults_to_the_rail_of_the_stream(
    anyio_backend, traffic, monkeypatch, variable
):
    monkeypatch.setenv("ANYRDMA_RAILS", variable)
    async with open_railed(None, None, provider="soft") as ends:
        assert await routes_used(ends, traffic, 1) == {(LOOPBACK, LOOPBACK)}


@one_loop
@pytest.mark.parametrize("source", ["rails", "ANYRDMA_RAILS"])
@pytest.mark.parametrize(
    ("rails", "message"),
    [
        ("mlx5_9", "'mlx5_9' is not .*there are strict0"),
        ("strict0,eth0", "'eth0' is not"),
        ("0.0.0.0", "wildcard"),
    ],
)
async def test_a_bad_rail_names_its_source(
    anyio_backend, strict, monkeypatch, source, rails, message
):
    if source == "ANYRDMA_RAILS":
        monkeypatch.setenv(source, rails)
        rails = None
    with pytest.raises(ValueError, match=f"^{source}: .*{message}"):
        async with transfer.open_agent(LOOPBACK, rails=rails, provider="auto"):
            pass


@one_loop
@pytest.mark.parametrize("rails", [2, True, [A, None], b"all"])
async def test_rails_of_the_wrong_type_are_refused(anyio_backend, rails):
    with pytest.raises(TypeError, match="rails must be"):
        async with transfer.open_agent(LOOPBACK, rails=rails, provider="soft"):
            pass
