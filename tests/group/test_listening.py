"""A rank listens on one address, and with a store it finds one wherever Gloo does."""

import socket
from pathlib import Path

import anyio
import pytest
from group_helpers import SOFT, Store, on_all_ranks, run_ranks

from anyrdma.group import GroupError, _rendezvous, open_group

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.usefixtures("no_launcher"),
    # uvloop has a resolver of its own, which would ask the network about the made-up names.
    pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"]),
]

HOSTS = {"machine": "127.0.1.1", "first": "127.0.0.5", "localhost": "127.0.0.1"}


@pytest.fixture(autouse=True)
def own_resolver(monkeypatch):
    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        name = host.decode() if isinstance(host, bytes) else host
        return real(HOSTS.get(name, name), port, family, type, proto, flags | socket.AI_NUMERICHOST)

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket, "gethostname", lambda: "machine")


def listeners():
    """Return the addresses of this process's listening sockets."""
    found = []
    for path in Path("/proc/self/fd").iterdir():
        if path.is_socket():
            with socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as sock:
                is_ip = sock.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) != socket.AF_UNIX
                if is_ip and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.append(sock.getsockname()[:2])
    return set(found)


async def listening_hosts(**keywords):
    async def look(group):
        await group.barrier()
        hosts = sorted(host for host, _ in listeners() - before)
        await group.barrier()
        return hosts

    before = listeners()
    return (await on_all_ranks(SOFT, 2, look, **{"host": None} | keywords))[0]


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, "127.0.1.1"),
        ({"MASTER_ADDR": "machine"}, "127.0.1.1"),
        ({"MASTER_ADDR": "first"}, "127.0.0.5"),
        ({"MASTER_ADDR": "localhost"}, "127.0.0.1"),
        ({"MASTER_ADDR": "localhost", "LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": "2"}, "127.0.1.1"),
        ({"MASTER_ADDR": "0.0.0.0"}, "127.0.1.1"),
        ({"MASTER_ADDR": "unknown"}, "127.0.1.1"),
        ({"MASTER_ADDR": "first", "GLOO_SOCKET_IFNAME": "lo"}, "127.0.0.1"),
        ({"GLOO_SOCKET_IFNAME": "lo,lo"}, "127.0.0.1"),
    ],
    ids=str,
)
async def test_with_a_store(monkeypatch, variables, address):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert await listening_hosts() == [address] * 2


async def test_the_program_overrules_gloos_variable(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert await listening_hosts(host="first") == ["127.0.0.5"] * 2


async def test_a_host_whose_name_does_not_resolve_takes_loopback(monkeypatch, caplog):
    monkeypatch.setattr(socket, "gethostname", lambda: "unknown")
    assert await listening_hosts() == ["127.0.0.1"] * 2
    assert "unknown, resolves to none of its addresses" in caplog.text


async def test_without_a_store(monkeypatch):
    async def be(rank):
        async with open_group(rank, 2, port=port, provider="soft") as group:
            hosts.extend(host for host, _ in listeners() - before)
            await group.barrier()

    with socket.create_server(("127.0.1.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("MASTER_ADDR", "machine")
    before, hosts = listeners(), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(be, 0)
        tasks.start_soon(be, 1)
    assert hosts == ["127.0.1.1"] * 4


async def test_an_interface_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    for error in await run_ranks(SOFT, 2, None, host=None):
        assert isinstance(error, ValueError)
        assert "GLOO_SOCKET_IFNAME names 'nowhere0', but only these" in str(error)


async def test_rank_0_says_if_its_name_hides_it():
    with pytest.raises(GroupError, match=r"rank 1 did not join.*Rank 0 listens on loopback"):
        async with open_group(0, 2, host="machine", store=Store(), timeout=0.1, provider="soft"):
            pass


async def test_a_rank_on_another_host_does_not_wait_for_loopback(monkeypatch):
    # This rank's address stands in for one on a network.
    monkeypatch.setattr(_rendezvous, "is_loopback", lambda host: host != HOSTS["first"])
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        store = Store({"anyrdma/group": f"127.0.0.1 {nobody.getsockname()[1]} token"})
        with pytest.raises(GroupError, match="rank 0 listens on loopback"):
            async with open_group(1, 2, host="first", store=store, provider="soft"):
                pass
