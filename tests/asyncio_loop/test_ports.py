"""The list of ports, as people type it."""

import asyncio
import socket

import numpy
import pytest

from anyrdma import UnsupportedError
from anyrdma.asyncio import new_event_loop


def refused_as_listed(loop, port):
    """Tell whether ``port`` is listed. Connecting a datagram socket sends nothing."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.setblocking(False)
        try:
            loop.run_until_complete(loop.sock_connect(sock, ("127.0.0.1", port)))
        except UnsupportedError:
            return True
    return False


def listed(ports=None):
    with asyncio.Runner(loop_factory=lambda: new_event_loop(ports)) as runner:
        return [port for port in range(7999, 8005) if refused_as_listed(runner.get_loop(), port)]


@pytest.mark.parametrize(
    "text",
    [
        "8000,8001,8003",
        " 8000, 8001 ,8003,\n",
        "8000 8001 8003",
        "8003;8000;8001;8000",
        "8000-8001,8003",
        "8000 - 8001, 08003",
        '"8000,8001,8003"',
        "[8000, 8001, 8003]",
        "\u201c8000\u20138001,8003\u201d",
        "80,443,8000,8001,8003",
        "22, 443, 8000, 8001, 8003",
    ],
)
def test_the_variable_as_people_type_it(text, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PORTS", text)
    assert listed() == [8000, 8001, 8003]


@pytest.mark.parametrize(
    "ports", [8002, "8002", [8002], {"8002"}, range(8002, 8003), numpy.uint16(8002)], ids=repr
)
def test_an_argument_wins(ports, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PORTS", "nonsense")
    assert listed(ports) == [8002]


@pytest.mark.parametrize(
    "text", ["http", "localhost:8000", "0", "65536", "-1", "8001-8000", "8000-", "80.5", "*", "8²"]
)
def test_a_bad_variable_is_named(text, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PORTS", text)
    with pytest.raises(ValueError, match=r"^ANYRDMA_PORTS is '.*', but "):
        new_event_loop()


@pytest.mark.parametrize("text", ["8,080", "6,379", "50,051", "8 080", "8'080", "8,000-8,009"])
def test_a_port_with_a_separator_is_not_taken_for_two(text):
    with pytest.raises(ValueError, match="one number or two"):
        new_event_loop(text)


@pytest.mark.parametrize("form", ["zero", "text", "none", "unbound socket"])
@pytest.mark.parametrize(("ports", "provider"), [("1024-65535", "soft"), ("1", None)])
def test_a_port_that_the_kernel_draws_is_served_as_it_is_listed(form, ports, provider):
    async def greet(reader, writer):
        writer.write(b"hello")
        writer.close()
        await writer.wait_closed()

    async def main():
        if form == "unbound socket":
            server = await asyncio.start_server(greet, sock=socket.socket())
        else:
            port = {"zero": 0, "text": "0", "none": None}[form]
            server = await asyncio.start_server(greet, "127.0.0.1", port)
        async with server:
            port = server.sockets[0].getsockname()[1]
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            assert await reader.read() == b"hello"
            assert writer.get_extra_info("rdma_provider") == provider
            writer.close()
            await writer.wait_closed()

    with asyncio.Runner(loop_factory=lambda: new_event_loop(ports)) as runner:
        runner.run(main())


@pytest.mark.parametrize("ports", [True, 80.0, b"80", [None]], ids=repr)
def test_a_bad_argument_is_named(ports):
    with pytest.raises(TypeError, match=r"^ports is .*no port number"):
        new_event_loop(ports)


@pytest.mark.parametrize("ports", [None, [], "", " , "], ids=repr)
def test_no_ports_is_an_error_that_names_the_variable(ports, monkeypatch):
    monkeypatch.delenv("ANYRDMA_PORTS", raising=False)
    with pytest.raises(ValueError, match="set ANYRDMA_PORTS"):
        new_event_loop(ports)
