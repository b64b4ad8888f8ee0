"""asyncio's documented calls and keywords. Tests that take ``net`` hold TCP to the same."""

import asyncio
import random
import select
import socket

import pytest
from group_helpers import until

pytestmark = pytest.mark.anyio
host = pytest.mark.host

DATA = random.Random(0).randbytes(300_000)


def greet(_, writer):
    writer.write(b"hello")
    writer.close()


async def assert_greets(net, *address, **settings):
    reader, writer = await net.open_connection(*address, **settings)
    assert await reader.read() == b"hello"
    writer.close()
    await writer.wait_closed()


@pytest.fixture
def soft(net, target):
    if target.provider != "soft":
        pytest.skip("needs a provider that serves the loopback addresses")
    return net


@pytest.mark.parametrize(("size", "count"), [(5, 1), (100, 600), (len(DATA), 1)])
@pytest.mark.parametrize("secure", [False, True])
async def test_what_was_drained_arrives_although_an_abort_follows(net, tls, size, count, secure):
    client = {"ssl": tls.client, "server_hostname": "service.test"}
    settings = [{"ssl": tls.server}, client] if secure else []
    (own_reader, writer), (reader, peer) = await net.streams(*settings)
    # TCP loses data too if it is aborted with something unread, such as a session ticket.
    peer.write(b"go")
    await own_reader.readexactly(2)
    receiving = asyncio.create_task(reader.readexactly(size * count))
    for _ in range(count):
        writer.write(DATA[:size])
        await writer.drain()
    writer.transport.abort()
    assert await receiving == DATA[:size] * count


@host
async def test_what_came_before_an_abort_can_be_read_later(net):
    (_, writer), (reader, peer) = await net.streams()
    writer.write(b"goodbye\n")
    writer.transport.abort()
    if net.fabric is not None:
        with pytest.raises(ConnectionResetError):
            await peer.wait_closed()
    assert await reader.readline() == b"goodbye\n"


@host
async def test_one_write_to_a_peer_that_has_closed_hides_none_of_its_data(net):
    (reader, writer), (_, peer) = await net.streams()
    peer.write(b"reply")
    peer.close()
    await peer.wait_closed()
    writer.write(b"ping")
    await until(lambda: not writer.transport.get_write_buffer_size())
    assert await reader.read() == b"reply"
    writer.write(b"again")
    with pytest.raises(ConnectionError):
        await writer.wait_closed()


@host
@pytest.mark.parametrize("end", ["close", "abort"])
async def test_drain_refuses_a_write_that_came_after_the_end(net, end):
    (_, writer), _ = await net.streams()
    getattr(writer.transport, end)()
    try:
        writer.write(b"x")
    except RuntimeError:
        assert "uvloop" in type(writer.transport).__module__
    with pytest.raises(ConnectionResetError):
        await writer.drain()


@host
async def test_a_tls_write_is_sent_at_once(net, tls):
    (_, writer), (reader, _) = await net.streams({"ssl": tls.server}, {"ssl": tls.client})
    writer.write(b"ping")
    assert writer.transport.get_write_buffer_size() == 0
    assert await reader.readexactly(4) == b"ping"


@host
async def test_the_socket_tells_addresses_and_takes_options(net):
    near, far = await net.protocols()
    sock = near.transport.get_extra_info("socket")
    assert (sock.family, sock.type) == (socket.AF_INET, socket.SOCK_STREAM)
    assert sock.getsockname() == far.transport.get_extra_info("peername")
    assert sock.getpeername() == far.transport.get_extra_info("sockname")
    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    assert not sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@host
async def test_the_descriptor_of_an_idle_connection_shows_when_the_peer_has_closed(net):
    near, far = await net.protocols()
    near.transport.pause_reading()
    sock = near.transport.get_extra_info("socket")
    assert not select.select([sock], [], [], 0)[0]
    far.transport.close()
    await far.lost
    assert select.select([sock], [], [], 5)[0]


@pytest.mark.parametrize("calls", [["close"], ["write_eof"], ["write_eof", "close"]], ids=str)
async def test_an_abort_after_the_end_of_file_is_no_reset(net, calls):
    near, far = await net.protocols()
    near.transport.write(b"all")
    for call in calls:
        getattr(near.transport, call)()
    await asyncio.sleep(0)
    near.transport.abort()
    assert (await near.lost, await far.lost, far.data) == (None, None, b"all")


@host
async def test_socket_keywords_are_accepted(net):
    common = {"family": socket.AF_INET, "flags": 0}
    name, port = await net.serve(greet, backlog=5, reuse_address=True, reuse_port=True, **common)
    await assert_greets(net, host=name, port=str(port), proto=socket.IPPROTO_TCP, **common)


@host
async def test_a_host_may_be_left_out(soft):
    async with await soft.start_server(greet, port=0, family=socket.AF_INET) as server:
        name, port = server.sockets[0].getsockname()
        assert name == "0.0.0.0"
        await assert_greets(soft, port=port)
    async with await soft.start_server(greet, port=port):
        await assert_greets(soft, "127.0.0.1", port)


@host
async def test_a_server_takes_several_hosts(soft):
    async with await soft.start_server(greet, ["127.0.0.1", "127.0.0.3"], 0) as server:
        addresses = sorted(each.getsockname() for each in server.sockets)
        assert [name for name, _ in addresses] == ["127.0.0.1", "127.0.0.3"]
        for address in addresses:
            await assert_greets(soft, *address)


@host
@pytest.mark.parametrize("listening", [False, True])
async def test_a_server_takes_a_bound_socket(soft, listening):
    sock = socket.socket()
    sock.bind(("127.0.0.1", 0))
    if listening:
        sock.listen()
    address = sock.getsockname()
    with pytest.raises(ValueError, match="same time"):
        await soft.start_server(greet, *address, sock=sock)
    async with await soft.start_server(greet, sock=sock):
        assert sock.getsockname() == address
        await assert_greets(soft, *address)
    assert sock.fileno() == -1


@host
async def test_an_address_is_needed(net):
    with pytest.raises(ValueError, match="specified"):
        await net.start_server(greet)
    with pytest.raises(ValueError, match="specified"):
        await net.open_connection()


@host
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_loop_sends_a_file(net, tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    near, far = await net.protocols()
    with (tmp_path / "data").open("rb") as file:
        near.transport.write(b"head")
        assert await asyncio.get_running_loop().sendfile(near.transport, file, 7) == len(DATA) - 7
    assert near.transport.get_protocol() is near
    near.transport.close()
    await far.lost
    assert far.data == b"head" + DATA[7:]


@host
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_loop_starts_tls(net, tls):
    near, far = await net.protocols()
    start_tls = asyncio.get_running_loop().start_tls
    _, secure = await asyncio.gather(
        start_tls(far.transport, far, tls.server, server_side=True),
        start_tls(near.transport, near, tls.client, server_hostname="service.test"),
    )
    secure.write(DATA)
    secure.close()
    assert (await near.lost, await far.lost) == (None, None)
    assert far.data == DATA
