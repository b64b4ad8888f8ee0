"""iWARP shares its ports with TCP."""

import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from anyio.abc import SocketAttribute

from anyrdma import open_fabric

pytestmark = [pytest.mark.anyio, pytest.mark.lab]

SIW = "198.51.100.2"
RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")


@pytest.fixture
def taken():
    """Nine in ten of the ephemeral ports, held by TCP sockets."""
    ports = range(20000, 20360)
    with ExitStack() as stack:
        stack.callback(RANGE.write_text, RANGE.read_text())
        RANGE.write_text("20000 20399")
        for port in ports:
            stack.enter_context(socket.socket()).bind(("198.51.100.1", port))
        yield ports


async def test_a_connection_avoids_the_ports_that_tcp_holds(taken):
    async with open_fabric("verbs") as fabric:
        await fabric.listen(SIW, 7600)
        for _ in range(3):
            stream = await fabric.connect(SIW, 7600)
            assert stream.extra(SocketAttribute.local_port) not in taken
