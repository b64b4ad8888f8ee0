"""Requests that succeed, and the pool that they share."""

import random
import subprocess
import sys

import anyio
import httpx2
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute
from http_servers import HALF, serving
from stream_helpers import KIB, MIB, NARROW

import anyrdma.http
from anyrdma import open_fabric

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("version", "tls"), [("HTTP/1.1", False), ("HTTP/2", True)])
async def test_a_stream_is_reused_until_the_server_closes_it(target, version, tls):
    body = random.Random(0).randbytes(100 * KIB)
    async with serving(target, version, tls) as server, server.client() as client:
        for _ in range(2):
            response = await client.post("/echo", content=body)
            assert (response.http_version, response.content) == (version, body)
        [stream] = server.streams
        await getattr(stream, "transport_stream", stream).aclose()
        assert (await client.post("/echo", content=b"again")).content == b"again"
        assert len(server.streams) == 2


@pytest.mark.host
async def test_bodies_stream_both_ways(target, version, tls):
    chunks = [random.Random(seed).randbytes(MIB // 4) for seed in range(4)]

    async def upload():
        for chunk in chunks:
            yield chunk

    async with (
        serving(target, version, tls, options=NARROW) as server,
        server.client(options=NARROW) as client,
    ):
        assert (await client.post("/echo", content=upload())).content == b"".join(chunks)
        async with client.stream("GET", "/drip") as response:
            parts = response.aiter_bytes()
            assert await anext(parts) == HALF
            server.proceed.set()
            assert [part async for part in parts] == [HALF]


@pytest.mark.host
async def test_concurrent_requests_share_a_stream_only_in_http2(target, version, tls):
    async def ask(body):
        assert (await client.post("/wait", content=body)).content == body

    async with serving(target, version, tls) as server, server.client() as client:
        async with anyio.create_task_group() as tasks:
            for number in range(5):
                tasks.start_soon(ask, b"%d" % number)
            await server.reaches(requests=5)
            server.proceed.set()
        assert len(server.streams) == (1 if version == "HTTP/2" else 5)


@pytest.mark.host
async def test_idle_streams_beyond_the_limit_are_closed(target):
    limits = httpx2.Limits(max_keepalive_connections=1)
    async with serving(target) as server, server.client(limits=limits) as client:
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(client.get, "/wait")
            await server.reaches(requests=3)
            server.proceed.set()
        await server.reaches(open=1)


@pytest.mark.host
async def test_an_expired_stream_is_not_reused(target, version):
    limits = httpx2.Limits(keepalive_expiry=0)
    async with serving(target, version) as server, server.client(limits=limits) as client:
        for _ in range(2):
            await client.get("/echo")
        assert len(server.streams) == 2


@pytest.mark.host
async def test_a_response_tells_its_addresses_and_its_tls_session(target, version, tls):
    async with serving(target, version, tls) as server, server.client() as client:
        info = (await client.get("/echo")).extensions["network_stream"].get_extra_info
        assert info("server_addr") == (target.host, server.port)
        assert info("client_addr") == server.streams[0].extra(SocketAttribute.remote_address)
        assert (info("socket"), info("is_readable")) == (None, False)
        if tls:
            protocol = info("ssl_object").selected_alpn_protocol()
            assert protocol == ("h2" if version == "HTTP/2" else "http/1.1")
        else:
            assert info("ssl_object") is None


@pytest.mark.host
async def test_the_client_presents_its_certificate(target):
    async with serving(target, tls=True, mutual=True) as server, server.client() as client:
        await client.get("/echo")
        certificate = server.streams[0].extra(TLSAttribute.peer_certificate)
        assert certificate["subjectAltName"] == (("DNS", "client.test"),)


@pytest.mark.host
async def test_options_reach_the_streams(target):
    async with serving(target) as server, server.client(options=NARROW) as client:
        await client.get("/echo")
        assert server.streams[0].statistics().send_window <= NARROW.stream_window


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"fabric": None}, TypeError),
        ({"verify": "ca.pem"}, TypeError),
        ({"http1": False}, ValueError),
        ({"limits": 10}, TypeError),
        ({"retries": 1.5}, TypeError),
        ({"retries": -1}, ValueError),
        ({"options": {}}, TypeError),
    ],
)
async def test_a_bad_setting_is_named(settings, error):
    async with open_fabric("soft") as fabric:
        with pytest.raises(error, match=next(iter(settings))):
            anyrdma.http.Transport(**{"fabric": fabric} | settings)


@pytest.mark.parametrize("missing", ["httpx2", "httpcore2", "h2"])
def test_importing_without_the_extra_names_it(missing):
    program = f"import sys; sys.modules[{missing!r}] = None; import anyrdma.http"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    last_line = done.stderr.splitlines()[-1]
    assert last_line == (
        f"ModuleNotFoundError: anyrdma.http needs {missing}. "
        "In anyrdma's clone, run: pip install '.[http]'"
    )
