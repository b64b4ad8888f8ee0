"""Rails on the lab's cables, which have counters and can be pulled."""

import json
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio
import pytest
from group_helpers import SOFT, on_all_ranks
from rail_helpers import PATIENCE, Traffic, management_network, move_intact, open_railed
from transfer_helpers import MIB, noise

from anyrdma import Options, RdmaAttribute, UnsupportedError, devices, transfer
from anyrdma.transfer._rails import nics

pytestmark = [pytest.mark.anyio, pytest.mark.lab]

FIRST, SECOND, IWARP = ("rxe0", "rxe1"), ("rxe2", "rxe3"), ("siw0", "siw1")
#: The sender's rails and the receiver's. Addresses connect by RDMA CM, and names out of band.
RAILS = {
    "address": (["192.0.2.2", "203.0.113.2"], ["192.0.2.1", "203.0.113.1"]),
    "name": (["rxe1", "rxe3"], ["rxe0", "rxe2"]),
}
QUICK = Options(ack_timeout=0.1, retries=3, connect_timeout=2)
#: The lab is slow, so each way of connecting takes one event loop.
each_way = pytest.mark.parametrize(
    ("way", "anyio_backend"), [("address", "asyncio"), ("name", "trio")]
)
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def received(*cables):
    paths = (f"/sys/class/net/{cable[0]}-eth/statistics/rx_bytes" for cable in cables)
    return [int(Path(path).read_text()) for path in paths]


async def shares(ends, size, *cables):
    """Move ``size`` bytes, and return how many came over each cable."""
    before = received(*cables)
    await move_intact(ends, size)
    return [now - then for now, then in zip(received(*cables), before, strict=True)]


def tc(*arguments):
    return subprocess.check_output(["tc", *arguments])


@contextmanager
def pulled(cable):
    for end in cable:
        tc("qdisc", "add", "dev", f"{end}-eth", "root", "netem", "loss", "100%")
    try:
        yield
    finally:
        for end in cable:
            tc("qdisc", "delete", "dev", f"{end}-eth", "root")


def lost_packets(cable):
    [queue] = json.loads(tc("-s", "-j", "qdisc", "show", "dev", f"{cable[0]}-eth"))
    return queue["drops"]


@contextmanager
def pulled_part_way(traffic, *cables):
    """Pull the cables once a piece has arrived, and before another starts."""

    async def pull(connection):
        if traffic.carriers:
            traffic.before = None
            for cable in cables:
                stack.enter_context(pulled(cable))

    with ExitStack() as stack:
        traffic.carriers.clear()
        traffic.before = pull
        yield


async def comes_back(ends, cable):
    with anyio.fail_after(PATIENCE):
        while await shares(ends, 2 * MIB, cable) < [MIB]:
            pass


@each_way
async def test_both_cables_carry_one_transfer(way, anyio_backend, monkeypatch):
    async with open_railed(*RAILS[way]) as ends:
        await Traffic(monkeypatch).warm_up(ends, 2)
        listing = await anyio.run_process(["rdma", "-j", "resource", "show", "cm_id"])
        managed = {each["ifname"] for each in json.loads(listing.stdout) if "lqpn" in each}
        assert managed == ({*FIRST, *SECOND} if way == "address" else set())
        carried = await shares(ends, 4 * MIB, FIRST, SECOND)
    assert min(carried) >= MIB
    assert 4 * MIB <= sum(carried) < 5 * MIB


@each_way
async def test_a_transfer_outlives_either_cable_and_it_is_used_again(
    way, anyio_backend, monkeypatch
):
    traffic = Traffic(monkeypatch)
    async with open_railed(*RAILS[way], options=QUICK) as ends:
        await traffic.warm_up(ends, 2)
        for cable in FIRST, SECOND:
            with pulled_part_way(traffic, cable):
                await move_intact(ends, 8 * MIB)
                assert lost_packets(cable)
            await comes_back(ends, cable)


@each_way
async def test_losing_the_last_rail_fails_the_read_and_spares_the_peer(
    way, anyio_backend, monkeypatch
):
    traffic = Traffic(monkeypatch)
    async with open_railed(*RAILS[way], options=QUICK) as ends:
        await traffic.warm_up(ends, 2)
        with pulled_part_way(traffic, FIRST, SECOND):
            async with ends.offered(noise(8 * MIB)) as (offer, sending):
                with pytest.raises(anyio.BrokenResourceError, match=r"no rail .*rxe0.*rxe2"):
                    await offer.read()
                assert isinstance(await sending.outcome(), transfer.DeclinedError)
            await ends.sender.send(b"still here")
            assert (await ends.receiver.receive()).header == b"still here"
        await move_intact(ends, MIB)


@one_loop
async def test_a_cable_that_is_out_from_the_start_holds_nothing_up(anyio_backend):
    async with open_railed(*RAILS["name"], options=QUICK) as ends:
        with pulled(FIRST):
            await move_intact(ends, 2 * MIB)
        await comes_back(ends, FIRST)


@pytest.mark.parametrize(("sender_dials", "anyio_backend"), [(False, "asyncio"), (True, "trio")])
async def test_an_iwarp_device_can_be_named(sender_dials, anyio_backend):
    async with open_railed("siw1", "SIW0", sender_dials=sender_dials) as ends:
        assert await shares(ends, MIB, IWARP) >= [MIB]


@one_loop
async def test_roce_takes_over_from_a_silent_iwarp_rail(anyio_backend, monkeypatch):
    traffic, options = Traffic(monkeypatch), Options(keepalive=3)
    async with open_railed("rxe1, siw1", "siw0, rxe0", options=options) as ends:
        await traffic.warm_up(ends, 2)
        with pulled_part_way(traffic, IWARP):
            await move_intact(ends, 8 * MIB)
            assert lost_packets(IWARP)


@one_loop
async def test_all_stands_for_every_device(anyio_backend, monkeypatch):
    # Both agents are on one host, so these are listed as the far ends of the other's cables.
    async with open_railed("rxe1 rxe0 rxe3 rxe2 siw1 siw0", "all") as ends:
        await Traffic(monkeypatch).warm_up(ends, 6)
        cables = [end for cable in (FIRST, SECOND, IWARP) for end in (cable, cable[::-1])]
        assert min(await shares(ends, 6 * MIB, *cables)) >= MIB
    async with open_railed("all", "all") as ends:
        await move_intact(ends, MIB)


@one_loop
async def test_roce_and_iwarp_have_no_network_in_common(anyio_backend):
    with pytest.raises(UnsupportedError, match="on iWARP or soft, and the peer's on RoCE"):
        async with open_railed("rxe1", "siw0"):
            pass


@one_loop
@pytest.mark.parametrize("provider", ["auto", "verbs", "soft"])
async def test_an_address_that_is_not_local_is_refused_at_once(anyio_backend, provider):
    with pytest.raises(ValueError, match=r"^rails: 192\.0\.2\.200 is not an address of this host"):
        async with open_railed("192.0.2.200", None, provider=provider):
            pass


@one_loop
@pytest.mark.carrier("shortcuts")
async def test_a_group_that_meets_without_rdma_uses_the_devices(anyio_backend, monkeypatch, caplog):
    async def body(group):
        await group.all_reduce(total := noise(4 * MIB) // 2)
        assert (total == noise(4 * MIB) // 2 * 2).all()

    # Otherwise siw might connect first, and carry it all.
    monkeypatch.setattr(nics, "devices", lambda: [each for each in devices() if "rxe" in each.name])
    traffic = Traffic(monkeypatch)
    with management_network() as host:
        await on_all_ranks(SOFT, 2, body, host=host, provider=None)
    assert {each.extra(RdmaAttribute.device)[:3] for each in traffic.carriers} == {"rxe"}
    assert "TCP" not in caplog.text


@one_loop
async def test_the_headers_network_serves_while_no_device_reaches_the_peer(
    anyio_backend, monkeypatch, caplog
):
    # The sender opens first, and a cable's bytes are counted at its first device.
    hosts = iter([each for name in FIRST[::-1] for each in devices() if each.name == name])
    monkeypatch.setattr(nics, "devices", lambda: [next(hosts)])
    async with open_railed("nearest", "nearest", options=QUICK) as ends:
        with pulled(FIRST):
            await move_intact(ends, MIB)
            await move_intact(ends, MIB)
        device, spare = ends.receiver.statistics().rails
        assert (device.bytes_read, spare.provider, spare.bytes_read) == (0, "soft", 2 * MIB)
        await comes_back(ends, FIRST)
    assert caplog.text.count("no RDMA rail reaches the peer") == 1
