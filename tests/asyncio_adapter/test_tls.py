"""``ssl=`` and ``start_tls``. Tests that take ``net`` hold TCP to the same."""

import asyncio
import random
import ssl

import pytest

pytestmark = pytest.mark.anyio
host = pytest.mark.host


def secure_streams(net, tls, **client):
    return net.streams({"ssl": tls.server}, {"ssl": tls.client, **client})


async def test_carries_data_both_ways_at_once_and_closes_cleanly(rdma, tls, target):
    data = random.Random(0).randbytes(100_000 if target.slow else 5_000_000)
    near, far = await secure_streams(rdma, tls, server_hostname="service.test")
    for _, writer in near, far:
        writer.write(data)
    received = await asyncio.gather(*[reader.readexactly(len(data)) for reader, _ in (near, far)])
    assert received == [data, data]
    near[1].write(b"last")
    near[1].close()
    assert await far[0].read() == b"last"
    await asyncio.gather(near[1].wait_closed(), far[1].wait_closed())


@host
async def test_a_tls_transport_tells_its_session_and_cannot_half_close(net, tls):
    (_, near), (_, far) = await secure_streams(net, tls)
    assert near.get_extra_info("sslcontext") is tls.client
    assert ("DNS", "service.test") in near.get_extra_info("peercert")["subjectAltName"]
    assert near.get_extra_info("cipher") == far.get_extra_info("ssl_object").cipher()
    assert far.get_extra_info("peercert") is None
    assert not near.can_write_eof()
    with pytest.raises(NotImplementedError):
        near.write_eof()


@host
async def test_certificates_are_checked_and_the_server_survives(rdma, tls):
    address = await rdma.serve(lambda _, writer: writer.close(), ssl=tls.server)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        await rdma.open_connection(*address, ssl=tls.client, server_hostname="other.test")
    with pytest.raises(ssl.SSLCertVerificationError, match="issuer"):
        await rdma.open_connection(*address, ssl=True)
    with pytest.raises(ValueError, match="needs a server_hostname"):
        await rdma.open_connection(*address, ssl=tls.client, server_hostname="")
    reader, writer = await rdma.open_connection(*address, ssl=tls.client)
    assert await reader.read() == b""
    await writer.wait_closed()


@host
async def test_true_means_the_default_context(net, tls, monkeypatch):
    with tls.authority.cert_pem.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        (_, writer), _ = await net.streams({"ssl": tls.server}, {"ssl": True})
    assert writer.get_extra_info("sslcontext").check_hostname


@host
async def test_a_silent_server_times_the_handshake_out(rdma, tls):
    server = await rdma.create_server(rdma.Recorder, rdma.host, 0)
    with pytest.raises(ConnectionAbortedError, match="handshake"):
        await rdma.open_connection(
            *server.sockets[0].getsockname(), ssl=tls.client, ssl_handshake_timeout=0.02
        )


@host
async def test_a_silent_client_is_dropped(rdma, tls):
    address = await rdma.serve(print, ssl=tls.server, ssl_handshake_timeout=0.02)
    _, near = await rdma.create_connection(rdma.Recorder, *address)
    assert isinstance(await near.lost, ConnectionResetError)


@host
async def test_a_peer_that_does_not_read_times_the_shutdown_out(rdma, tls):
    (_, near), (reader, far) = await secure_streams(rdma, tls, ssl_shutdown_timeout=0.02)
    far.transport.pause_reading()
    near.write(b"last words")
    near.close()
    with pytest.raises(TimeoutError, match="shutdown"):
        await near.wait_closed()
    far.transport.resume_reading()
    assert await reader.read() == b"last words"


@host
async def test_start_tls_upgrades_a_connection(net, tls):
    (reader, writer), (peer_reader, peer) = await net.streams()
    writer.write(b"STARTTLS\n")
    assert await peer_reader.readline() == b"STARTTLS\n"
    await asyncio.gather(
        peer.start_tls(tls.server), writer.start_tls(tls.client, server_hostname="service.test")
    )
    assert writer.get_extra_info("peercert")
    peer.write(b"secret\n")
    assert await reader.readline() == b"secret\n"


@host
async def test_start_tls_finds_a_hello_that_came_while_reading_was_paused(rdma, tls):
    (reader, writer), (_, peer) = await rdma.streams()
    await asyncio.sleep(0)
    peer.transport.pause_reading()
    client = asyncio.create_task(writer.start_tls(tls.client, server_hostname="service.test"))
    (other_reader, _), (_, other_writer) = await rdma.streams()
    other_writer.write(b"?")
    await other_reader.readexactly(1)
    await peer.start_tls(tls.server)
    await client
    peer.write(b"secret\n")
    assert await reader.readline() == b"secret\n"


@host
async def test_a_failed_start_tls_closes_the_connection(rdma, tls):
    (_, writer), (_, peer) = await rdma.streams()
    server, client = await asyncio.gather(
        peer.start_tls(tls.server),
        writer.start_tls(tls.client, server_hostname="other.test"),
        return_exceptions=True,
    )
    assert isinstance(client, ssl.SSLCertVerificationError)
    assert isinstance(server, OSError)
    assert writer.is_closing()
