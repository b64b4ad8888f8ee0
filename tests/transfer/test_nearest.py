"""Choosing the nearest NICs, and doing without them. Every NIC is the strict double."""

import dataclasses
import errno
import logging
import mmap
import re
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import numpy
import pytest
import sysfs_trees
from rail_helpers import LOOPBACK, PATIENCE, Traffic, move_intact
from stand_in_tensors import CudaArray
from sysfs_trees import GPU_BUSES, one_nic, two_sockets, virtual_machine
from transfer_helpers import MIB, Ends, noise

import anyrdma
from anyrdma import (
    Domain,
    Fabric,
    PreparedConnection,
    RdmaAttribute,
    RdmaError,
    UnsupportedError,
    transfer,
)
from anyrdma._util import topology
from anyrdma.transfer._rails import choosing, nics

pytestmark = [pytest.mark.anyio, pytest.mark.host, pytest.mark.carrier("rails")]

#: Connections to this address leave from ``LOOPBACK``.
ELSEWHERE = "127.0.0.11"
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])
with_no_setting = pytest.mark.carrier("shortcuts")


@pytest.fixture(autouse=True)
def management_network(strict, monkeypatch):
    """The device has no address, so every stream is on soft."""
    strict.addresses.clear()
    for name in "ANYRDMA_RAILS", "ANYRDMA_PROVIDER":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def host_like(tmp_path, monkeypatch):
    def install(tree):
        names = sysfs_trees.install(tree, tmp_path, monkeypatch)
        (real,), open_domain = anyrdma.devices(), Fabric.open_domain
        listed = [dataclasses.replace(real, name=name) for name in names]
        monkeypatch.setattr(nics, "devices", lambda: listed)
        monkeypatch.setattr(
            Fabric,
            "open_domain",
            lambda self, name: open_domain(self, real.name if name in names else name),
        )

    return install


@pytest.fixture
def on_node(monkeypatch):
    """Return a function that makes an array, which is said to be on a NUMA node."""
    arrays = []

    def make(node, size=8 * MIB):
        arrays.append((array := noise(size, seed=len(arrays)), node))
        return array

    def node_of(address):
        found = (node for each, node in arrays if 0 <= address - each.ctypes.data < each.nbytes)
        return next(found, None)

    monkeypatch.setattr(topology, "node_of", node_of)
    return make


@pytest.fixture
def on_gpu(gpu):
    """Return a function that makes an array in the stand-in's memory."""
    memory = numpy.frombuffer(mmap.mmap(-1, 16 * MIB), "u1")
    gpu.base, gpu.size = memory.ctypes.data, memory.size
    memory[: 8 * MIB] = noise(8 * MIB)
    halves = iter(memory.reshape(2, -1))
    return lambda: CudaArray(next(halves))


@asynccontextmanager
async def two_hosts(sending=None, receiving=None, host=ELSEWHERE):
    """The first two are each agent's keywords."""
    with pytest.MonkeyPatch.context() as patch:
        # Tests may use no address but loopback, so that has to pass for a network.
        if host == ELSEWHERE:
            patch.setattr(choosing, "is_loopback", lambda host: False)
        async with (
            transfer.open_agent(host, spin=0, **sending or {}) as sender,
            transfer.open_agent(host, spin=0, **receiving or {}) as receiver,
        ):
            peer = await receiver.connect(host, sender.port)
            yield Ends(await sender.accept(), peer, sender, receiver)


def carriers(ends):
    return {rail.device for rail in ends.receiver.statistics().rails if rail.bytes_read}


async def settle_on(ends, expected, move):
    """A transfer does not wait for all of its rails to connect, but must never use another."""
    expected = {f"mlx5_{number}" for number in expected}
    with anyio.fail_after(PATIENCE):
        while carriers(ends) != expected:
            await move()
            assert carriers(ends) <= expected


def warnings_of(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


@with_no_setting
async def test_a_peer_on_another_host_gets_the_device(caplog):
    async with two_hosts() as ends:
        await move_intact(ends)
        assert ends.receiver.extra(RdmaAttribute.provider) == "soft"
        assert carriers(ends) == {"strict0"}
        assert not ends.receiver.statistics().shared_memory
    assert not warnings_of(caplog)


@one_loop
@with_no_setting
@pytest.mark.parametrize("is_loopback", [True, False])
async def test_a_peer_on_this_host_gets_shared_memory(
    anyio_backend, monkeypatch, caplog, is_loopback
):
    monkeypatch.setattr(choosing, "is_loopback", lambda host: is_loopback)
    async with two_hosts(host=LOOPBACK) as ends:
        await ends.sending_agent.register(source := noise(4 * MIB))
        assert (await ends.move(source) == source).all()
        assert ends.receiver.statistics().shared_memory
        assert not carriers(ends)
    assert not warnings_of(caplog)


@one_loop
@with_no_setting
async def test_one_agent_serves_a_neighbour_and_another_host(anyio_backend, monkeypatch):
    monkeypatch.setattr(choosing, "is_loopback", lambda host: False)
    async with (
        transfer.open_agent(LOOPBACK, spin=0) as near,
        transfer.open_agent(ELSEWHERE, spin=0) as far,
        transfer.open_agent(None, None, spin=0) as sender,
    ):
        await sender.register(source := noise(4 * MIB))
        for receiver, host, expected in (far, ELSEWHERE, {"strict0"}), (near, LOOPBACK, set()):
            peer = await sender.connect(host, receiver.port)
            ends = Ends(peer, await receiver.accept(), sender, receiver)
            assert (await ends.move(source) == source).all()
            assert carriers(ends) == expected


@one_loop
@with_no_setting
async def test_a_peer_on_this_host_gets_the_device_if_it_is_asked_for(anyio_backend, caplog):
    async with two_hosts({"rails": "nearest"}, {"rails": " Nearest "}, LOOPBACK) as ends:
        await move_intact(ends)
        assert carriers(ends) == {"strict0"}
    assert not warnings_of(caplog)


@one_loop
async def test_a_provider_that_is_set_is_kept_to(anyio_backend, caplog):
    for provider, device in ("soft", "soft"), ("verbs", "strict0"):
        keywords = {"provider": provider, "rails": "nearest"}
        async with two_hosts(keywords, keywords) as ends:
            await move_intact(ends)
            assert [rail.device for rail in ends.receiver.statistics().rails] == [device]
    assert not warnings_of(caplog)


@one_loop
@pytest.mark.parametrize(
    ("tree", "source", "destination", "expected"),
    [
        (two_sockets, 0, 0, range(4)),
        (two_sockets, 1, None, range(4, 8)),
        (two_sockets, None, 1, range(4, 8)),
        (two_sockets, 0, 1, range(8)),
        (two_sockets, None, None, range(8)),
        (one_nic, 0, 0, [0]),
        (virtual_machine, 0, 0, [0, 1]),
    ],
)
async def test_host_memory_takes_the_nics_of_its_node(
    anyio_backend, host_like, on_node, tree, source, destination, expected
):
    host_like(tree)
    source, destination = on_node(source), on_node(destination)
    async with two_hosts() as ends:
        await settle_on(ends, expected, lambda: ends.move(source, destination))
    assert (source == destination).all()


@one_loop
async def test_each_array_of_a_transfer_takes_its_own(anyio_backend, host_like, on_node):
    host_like(two_sockets)
    async with two_hosts() as ends:
        await ends.move([on_node(1, 2 * MIB), on_node(0, 3 * MIB), on_node(1, 4 * MIB)])
        carried = [rail.bytes_read for rail in ends.receiver.statistics().rails]
    assert (sum(carried[:4]), sum(carried[4:8])) == (3 * MIB, 6 * MIB)


@one_loop
@pytest.mark.parametrize(
    ("tree", "sending", "receiving", "expected"),
    [
        *((two_sockets, gpu, gpu, [gpu & ~1, gpu | 1]) for gpu in (0, 3, 4, 7)),
        (two_sockets, 2, None, [2, 3]),
        (two_sockets, None, 2, [2, 3]),
        (two_sockets, 0, 7, [0, 1, 6, 7]),
        (one_nic, 0, 4, [0]),
        (virtual_machine, 0, 0, [0, 1]),
    ],
)
async def test_a_gpu_takes_the_nics_of_its_switch(
    anyio_backend, host_like, on_node, gpu, on_gpu, tree, sending, receiving, expected
):
    """Host memory, which ``None`` stands for, is on the other socket and counts for less."""
    host_like(tree)
    source, destination = (
        on_node(1) if each is None else on_gpu() for each in (sending, receiving)
    )

    async def move():
        gpu.bus = GPU_BUSES[sending or 0]
        async with ends.offered(source) as (offer, call):
            gpu.bus = GPU_BUSES[receiving or 0]
            await offer.read_into(destination)
        assert call.error is None

    async with two_hosts() as ends:
        await settle_on(ends, expected, move)
    assert (getattr(source, "array", source) == getattr(destination, "array", destination)).all()


@one_loop
async def test_registering_pins_on_the_nearest_nics_alone(
    anyio_backend, host_like, on_node, strict
):
    host_like(two_sockets)
    async with two_hosts() as ends:
        await ends.sending_agent.register(on_node(1))
        assert strict.pinned // (8 * MIB) == 4


async def test_the_other_nics_take_over_and_give_way_again(host_like, on_node, monkeypatch, caplog):
    host_like(two_sockets)
    open_domain, is_broken = Fabric.open_domain, True

    def fail_on_the_first_socket(self, name):
        if is_broken and name in ("mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3", "soft"):
            raise OSError(errno.EIO, "broken")
        return open_domain(self, name)

    monkeypatch.setattr(Fabric, "open_domain", fail_on_the_first_socket)
    source = on_node(0)
    async with two_hosts() as ends:
        await settle_on(ends, range(4, 8), lambda: ends.move(source))
        is_broken = False
        with anyio.fail_after(PATIENCE):
            while "mlx5_0" not in carriers(ends):
                await ends.move(source)
        before = ends.receiver.statistics().rails[4:]
        await ends.move(source)
        after = ends.receiver.statistics().rails[4:]
    assert [rail.bytes_read for rail in after] == [rail.bytes_read for rail in before]
    assert "no RDMA rail" not in caplog.text


async def unreachable(self, endpoint):
    raise OSError(errno.EHOSTUNREACH, "no route")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("the peer has no device", "no device on the same kind of network as strict0"),
        ("the device cannot be opened", "pass /dev/infiniband"),
        ("no route", "strict0: .*no route"),
        ("no locked memory", "ulimit -l"),
        ("only short READs cross", "strict0: "),
        ("READs cannot be posted", "no room"),
    ],
)
async def test_what_works_over_tcp_still_works(strict, monkeypatch, caplog, fault, reason):
    def cannot_open():
        raise UnsupportedError(errno.ENODEV, "pass /dev/infiniband")

    async def break_long_reads(connection):
        if connection.extra(RdmaAttribute.provider) == "verbs" and connection in traffic.carriers:
            if fault == "READs cannot be posted":
                raise RdmaError(errno.ENOMEM, "no room")
            await anyio.aclose_forcefully(connection)

    sending = {"provider": "soft"} if fault == "the peer has no device" else {}
    if fault == "the device cannot be opened":
        monkeypatch.setattr(nics, "devices", cannot_open)
    elif fault == "no route":
        monkeypatch.setattr(PreparedConnection, "handshake", unreachable)
    elif fault == "no locked memory":
        strict.pin_limit = 0
    elif "READs" in fault:
        (traffic := Traffic(monkeypatch)).before = break_long_reads
    async with two_hosts(sending) as ends:
        await ends.sending_agent.register(source := noise(MIB))
        await ends.receiving_agent.register(destination := noise(MIB, seed=1))
        assert (await ends.move(source, destination) == source).all()
        await ends.receiving_agent.connect(ELSEWHERE, ends.sending_agent.port)
        await move_intact(ends)
        assert carriers(ends) == {"soft"}
    # Each agent that knows of the fault warns once.
    warnings = warnings_of(caplog)
    assert len(warnings) == (2 if fault == "the device cannot be opened" else 1)
    assert re.search(f"^no RDMA rail reaches the peer .*{reason}", warnings[0])


@one_loop
async def test_memory_that_the_device_refuses_is_copied(anyio_backend, monkeypatch):
    register = Domain.register

    async def refuse(self, memory, *arguments):
        if len(memory) > MIB:
            raise RdmaError(errno.EINVAL, "refused")
        return await register(self, memory, *arguments)

    monkeypatch.setattr(Domain, "register", refuse)
    async with two_hosts() as ends:
        await ends.sending_agent.register(source := noise(4 * MIB))
        assert (await ends.move(source) == source).all()
        assert carriers(ends) == {"strict0"}


@one_loop
async def test_a_peer_on_another_kind_of_network_gets_tcp(anyio_backend, monkeypatch, caplog):
    (roce,) = anyrdma.devices()
    hosts = iter([roce, dataclasses.replace(roce, transport=anyrdma.Transport.INFINIBAND)])
    monkeypatch.setattr(nics, "devices", lambda: [next(hosts)])
    async with two_hosts() as ends:
        await move_intact(ends)
        assert [rail.device for rail in ends.receiver.statistics().rails] == ["soft"]
    assert ["same kind of network" in each for each in warnings_of(caplog)] == [True, True]


@one_loop
async def test_a_gpus_memory_never_takes_the_spare(anyio_backend, on_gpu, monkeypatch):
    source = on_gpu()
    async with two_hosts() as ends:
        with monkeypatch.context() as patch:
            patch.setattr(PreparedConnection, "handshake", unreachable)
            async with ends.offered(source) as (offer, _):
                with pytest.raises(anyio.BrokenResourceError, match=r"no rail .*no route"):
                    await offer.read()
        assert (await ends.move(source) == source.array).all()
        assert carriers(ends) == {"strict0"}


def test_the_kernel_says_where_a_page_is_once_it_has_been_written():
    memory = numpy.frombuffer(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE), "u1")
    assert topology.node_of(memory.ctypes.data) is None
    memory[0] = 1
    if (node := topology.node_of(memory.ctypes.data + 1)) is None:
        pytest.skip("this kernel has no NUMA, or a sandbox forbids move_pages")
    assert Path(f"/sys/devices/system/node/node{node}").is_dir()
