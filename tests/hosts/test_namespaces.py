"""Management networks and containers, made of network namespaces in the throwaway guest."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest
from anyio.abc import SocketAttribute
from stream_helpers import assert_joined

import anyrdma
from anyrdma import RdmaAttribute, transfer
from anyrdma._core.setup import addressing

pytestmark = [pytest.mark.anyio, pytest.mark.lab]

RXE = "192.0.2.2"
# The second RoCE cable uses only the lower half of this IPv4 network.
MANAGEMENT, MANAGEMENT6 = "203.0.113.129", "2001:db8:4::1"
CONTAINER, SECOND = "203.0.113.130", "203.0.113.131"


def ip(commands, *options):
    subprocess.run(["ip", *options, "-batch", "-"], input=commands, text=True, check=True)


@contextmanager
def container():
    """Join a namespace called "box" to the host. Its interfaces are named like the host's NICs."""
    ip("netns add box")
    try:
        ip(f"""
            link add management type veth peer name rxe1-eth netns box
            address add {MANAGEMENT}/25 dev management
            address add {MANAGEMENT6}/64 dev management nodad
            link set management up
        """)
        inside = f"""
            link set lo up
            address add {CONTAINER}/25 dev rxe1-eth
            link set rxe1-eth up
            link add siw1-eth type veth
            address add {SECOND}/32 dev siw1-eth
            link set siw1-eth up
            route add default via {MANAGEMENT}
        """
        ip(inside, "-n", "box")
        yield
    finally:
        ip("link delete management\nnetns delete box", "-force")


async def served_by(fabric, listener, host):
    port = listener.extra(SocketAttribute.local_port)
    async with await fabric.connect(host, port) as client, await listener.accept() as server:
        await assert_joined(client, server)
        return server.extra(RdmaAttribute.provider)


async def test_interfaces_and_addresses_that_come_later_are_served():
    async with anyrdma.open_fabric("auto") as fabric:
        listener = await fabric.listen(None, 0)
        assert await served_by(fabric, listener, "127.0.0.1") == "soft"
        descriptors = len(os.listdir("/proc/self/fd"))
        # The second time, the interface has the name of one that has gone.
        for _ in range(2):
            with container():
                # Serving this peer takes the listener past the news of the interface.
                assert await served_by(fabric, listener, "::1") == "soft"
                assert await served_by(fabric, listener, MANAGEMENT) == "soft"
                assert await served_by(fabric, listener, MANAGEMENT6) == "soft"
        assert await served_by(fabric, listener, "127.0.0.1") == "soft"
        with anyio.fail_after(30):
            # A closed stream's socket lingers until its peer has closed too.
            while len(os.listdir("/proc/self/fd")) > descriptors:
                await anyio.lowlevel.checkpoint()

        for host, interface in ("192.0.2.77", "rxe1-eth"), ("198.51.100.77", "siw1-eth"):
            ip(f"address add {host}/32 dev {interface}")
            try:
                # The kernel adds the GID in the background.
                with anyio.fail_after(30):
                    while (await anyrdma.choose_provider(host, "auto")).device is None:
                        pass
                assert await served_by(fabric, listener, host) == "verbs"
            finally:
                ip(f"address delete {host}/32 dev {interface}")


async def test_a_link_local_peer_is_reached_by_the_device_of_its_scope():
    for interface in "rxe0-eth", "rxe1-eth", "siw1-eth":
        choice = await anyrdma.choose_provider(f"fe80::77%{interface}", "auto")
        assert choice.device == interface.removesuffix("-eth")


async def test_the_far_end_of_a_cable_is_a_peer_although_its_link_local_address_is_ours():
    addresses = "address %s fe80::a/64 dev rxe0-eth nodad\naddress %s fe80::b/64 dev rxe1-eth nodad"
    ip(addresses % ("add", "add"))
    try:
        # The kernel adds the GIDs in the background.
        with anyio.fail_after(30):
            for host in "fe80::a%rxe0-eth", "fe80::b%rxe1-eth":
                while (await anyrdma.choose_provider(host, "auto")).device is None:
                    pass
        async with anyrdma.open_fabric("auto") as fabric:
            listener = await fabric.listen("fe80::b%rxe1-eth", 0)
            assert await served_by(fabric, listener, "fe80::b%rxe0-eth") == "verbs"
    finally:
        ip(addresses % ("delete", "delete"))


async def test_tcp_beside_an_active_device_is_warned_of_once(monkeypatch, caplog):
    async def talk(provider, host):
        async with anyrdma.open_fabric(provider) as fabric:
            assert await served_by(fabric, await fabric.listen(None, 0), host) == "soft"

    monkeypatch.setattr(addressing, "_warned", False)
    with container():
        await talk("auto", "127.0.0.1")
        await talk("soft", MANAGEMENT)
        # With rails, only headers take the management network.
        async with transfer.open_agent(MANAGEMENT, rails="rxe0") as agent:
            await agent.connect(MANAGEMENT, agent.port)
        assert "over TCP" not in caplog.text
        await talk("auto", MANAGEMENT)
        await talk("auto", MANAGEMENT)
    (warning,) = [message for message in caplog.messages if "over TCP" in message]
    for part in "rxe0", MANAGEMENT, "ANYRDMA_PROVIDER=soft":
        assert part in warning


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_bridged_container_uses_soft_even_with_namesakes_of_the_hosts_nics(anyio_backend):
    program = Path(__file__).with_name("in_container.py")
    with container():
        async with anyrdma.listen(None, 0, provider="auto") as listener:
            port = str(listener.extra(SocketAttribute.local_port))
            # This also gives it a mount namespace and a sysfs of its own, as Docker does.
            inside = ["ip", "netns", "exec", "box", sys.executable, program]
            arguments = [SECOND, RXE, port]
            done = await anyio.run_process([*inside, *arguments], stderr=None)
            for _ in range(2):
                stream = await listener.accept()
                assert stream.extra(SocketAttribute.remote_address)[0] == CONTAINER
                assert await stream.receive() == b"from the container"

    reports = json.loads(done.stdout)
    for case, complaint in ("without nodes", "--device"), ("with nodes", "--network host"):
        providers, doctor = reports[case]["providers"], reports[case]["doctor"]
        assert set(providers.values()) == {"soft"}, providers
        assert not doctor["ok"]
        errors = [each for each in doctor["checks"] if each["status"] == "error"]
        assert any(complaint in (each["remedy"] or "") for each in errors), doctor


def test_a_container_on_the_hosts_network_without_device_nodes_gets_an_error():
    script = 'mount -t tmpfs empty /dev/infiniband && exec "$0" -m anyrdma ping --listen :0'
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, sys.executable],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1
    assert "pass that folder into any container" in done.stderr
