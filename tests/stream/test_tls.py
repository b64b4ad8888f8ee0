"""anyio's TLS wrappers over our streams, listeners and connectables."""

import logging
import random
import ssl
from contextlib import asynccontextmanager

import anyio
import pytest
import trustme
from anyio import BrokenResourceError, EndOfStream
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute, TLSConnectable, TLSListener, TLSStream
from certificates import tls_contexts
from leak_watch import open_site, returns_to
from stream_helpers import MIB, NARROW, assert_echoes, echo, open_pair, receive_exactly

from anyrdma import RdmaAttribute

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def tls_pair(target, options=None, **settings):
    server_context, client_context = tls_contexts(**settings)
    accepted = []

    async def accept(stream):
        accepted.append(await TLSStream.wrap(stream, server_side=True, ssl_context=server_context))

    async with open_pair(target, options) as (near, far):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(accept, far)
            client = await TLSStream.wrap(near, hostname="localhost", ssl_context=client_context)
        yield client, accepted[0]


async def echo_and_close(stream):
    async with stream:
        await echo(stream)


@asynccontextmanager
async def tls_server(target, context, handler=echo_and_close, **settings):
    """Yield a site that serves TLS, and check afterwards that its clients left nothing behind."""
    async with open_site(target) as site:
        listener = await site.fabric.listen(target.host, 0)
        site.tls_port = listener.extra(SocketAttribute.local_port)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(TLSListener(listener, context, **settings).serve, handler)
            before = site.resources()
            yield site
            await returns_to(before, site.resources)
            await listener.aclose()


def connect(site, context, hostname="localhost"):
    connectable = site.fabric.connectable(site.host, site.tls_port)
    return TLSConnectable(connectable, hostname=hostname, ssl_context=context).connect()


def handshake_errors(caplog):
    return [each.exc_info[1] for each in caplog.records if each.name == "anyio.streams.tls"]


async def test_both_ends_authenticate_and_agree_on_a_protocol(target, caplog):
    caplog.set_level(logging.INFO, "anyrdma")
    server_context, client_context = tls_contexts(mutual=True, alpn=["h2", "echo"])
    client_context.set_alpn_protocols(["echo"])
    seen = []

    async def handler(stream):
        seen.append(stream.extra(TLSAttribute.peer_certificate)["subjectAltName"])
        seen.append(stream.extra(TLSAttribute.alpn_protocol))
        await echo_and_close(stream)

    async with (
        tls_server(target, server_context, handler) as site,
        await connect(site, client_context) as stream,
    ):
        await assert_echoes(stream)
        assert stream.extra(TLSAttribute.alpn_protocol) == "echo"
        assert stream.extra(RdmaAttribute.provider) == target.provider
        assert stream.extra(SocketAttribute.remote_port) == site.tls_port
    assert seen == [(("DNS", "client.test"),), "echo"]
    # The site's own check aborts its streams, which is logged.
    assert [each for each in caplog.records if each.levelno > logging.INFO] == []
    assert "handler" not in caplog.text


@pytest.mark.host
async def test_more_than_the_window_crosses_both_ways_at_once(target):
    data = random.Random(0).randbytes(2 * MIB)

    async def expect(stream):
        assert await receive_exactly(stream, len(data)) == data

    async with tls_pair(target, NARROW) as pair, anyio.create_task_group() as tasks:
        for stream in pair:
            tasks.start_soon(stream.send, data)
            tasks.start_soon(expect, stream)


@pytest.mark.host
@pytest.mark.parametrize("fault", ["authority", "hostname"])
async def test_a_client_rejects_a_bad_certificate_and_the_server_goes_on(target, fault, caplog):
    server_context, client_context = tls_contexts()
    wary = (tls_contexts()[1], "localhost") if fault == "authority" else (client_context, "x.test")
    async with tls_server(target, server_context) as site:
        with pytest.raises(ssl.SSLCertVerificationError):
            await connect(site, *wary)
        async with await connect(site, client_context) as stream:
            await assert_echoes(stream)
    assert [type(error) for error in handshake_errors(caplog)] == [BrokenResourceError]


@pytest.mark.parametrize("certificate", [pytest.param("none", marks=pytest.mark.host), "foreign"])
async def test_a_server_rejects_a_bad_certificate_and_goes_on(target, certificate, caplog):
    authority = trustme.CA()
    server_context, client_context = tls_contexts(mutual=True, authority=authority)
    _, stranger = tls_contexts(authority=authority)
    if certificate == "foreign":
        trustme.CA().issue_cert("client.test").configure_cert(stranger)
    async with tls_server(target, server_context) as site:
        # In TLS 1.3 the client finishes its handshake before the server checks it.
        stream = await connect(site, stranger)
        with pytest.raises(BrokenResourceError):
            await stream.receive()
        await anyio.aclose_forcefully(stream.transport_stream)
        async with await connect(site, client_context) as stream:
            await assert_echoes(stream)
    [error] = handshake_errors(caplog)
    assert "certificate" in str(error)


@pytest.mark.host
@pytest.mark.parametrize(
    ("opening", "limit", "error"),
    [(b"GET / HTTP/1.1\r\n\r\n", 30, ssl.SSLError), (b"", 0.05, TimeoutError)],
    ids=["plain text", "silence"],
)
async def test_a_client_that_speaks_no_tls_is_dropped(target, opening, limit, error, caplog):
    async with (
        tls_server(target, tls_contexts()[0], handshake_timeout=limit) as site,
        await site.fabric.connect(site.host, site.tls_port) as stream,
    ):
        await stream.send(opening)
        with pytest.raises(BrokenResourceError):
            await stream.receive()
    assert [type(each) for each in handshake_errors(caplog)] == [error]


async def test_a_stream_that_ends_without_close_notify_is_broken(target):
    async with tls_pair(target) as (client, server):
        await server.send(b"the first half")
        await server.transport_stream.aclose()
        assert await client.receive() == b"the first half"
        with pytest.raises(BrokenResourceError) as caught:
            await client.receive()
        assert isinstance(caught.value.__cause__, ssl.SSLError)


@pytest.mark.host
async def test_half_a_record_is_never_delivered(target):
    async with tls_pair(target) as (client, server):
        await client.send(bytes(1000))
        # Take the record off the stream, and put back only its start.
        record = await server.transport_stream.receive()
        await client.transport_stream.send(record[:500])
        await client.transport_stream.send_eof()
        with pytest.raises(BrokenResourceError):
            await server.receive()


@pytest.mark.host
@pytest.mark.parametrize("last", [b"", b"\x17\x03\x03\x00\x20" + bytes(32)], ids=["cut", "corrupt"])
async def test_a_server_survives_a_damaged_stream(target, last, caplog):
    caplog.set_level(logging.INFO, "anyrdma")
    server_context, client_context = tls_contexts()
    async with tls_server(target, server_context) as site:
        stream = await connect(site, client_context)
        await assert_echoes(stream)
        await stream.transport_stream.send(last)
        await stream.transport_stream.aclose()
        async with await connect(site, client_context) as stream:
            await assert_echoes(stream)
    assert caplog.text.count("the handler of") == 1


@pytest.mark.host
async def test_a_failed_close_does_not_hide_the_handlers_own_error(target):
    async def handler(stream):
        async with stream:
            await stream.send(b"!")
            raise KeyError

    server_context, client_context = tls_contexts()
    with pytest.RaisesGroup(KeyError, flatten_subgroups=True):
        async with tls_server(target, server_context, handler) as site:
            stream = await connect(site, client_context)
            await stream.receive()
            await stream.transport_stream.aclose()
            await anyio.sleep_forever()


@pytest.mark.host
async def test_closing_waits_for_the_peers_close_notify(target):
    async with tls_pair(target) as (client, server):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.aclose)
            with pytest.raises(EndOfStream):
                await server.receive()
            assert not client.transport_stream.statistics().input_ended
            await server.aclose()
        assert "closed" in repr(client.transport_stream)


@pytest.mark.host
async def test_a_deadline_ends_a_close_that_the_peer_ignores(target):
    async with tls_pair(target) as (client, _):
        with anyio.move_on_after(0.05) as scope:
            await client.aclose()
        assert scope.cancelled_caught
        assert "closed" in repr(client.transport_stream)


@pytest.mark.host
async def test_there_is_no_half_close(target):
    async with tls_pair(target) as (client, _):
        with pytest.raises(NotImplementedError):
            await client.send_eof()
