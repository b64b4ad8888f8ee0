"""Our client and our server against real grpcio, over TCP."""

from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest
import trustme
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSConnectable, TLSListener
from certificates import tls_contexts
from grpc_adapter.interop import cases
from grpc_adapter.interop.cases import CASES, FLAGS
from grpc_adapter.interop.ends import REPEATS, our_client, our_server, run_cases
from grpc_adapter.interop.wire_tap import Tap

pytestmark = pytest.mark.anyio

SERVICE = "grpc.testing.TestService"


async def listen(port=0):
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port)
    return listener, listener.extra(SocketAttribute.local_port)


def tcp(port):
    return anyio.TCPConnectable("127.0.0.1", port)


def pems(trusted, name, issuer=None):
    """Return what grpcio makes credentials of: an authority, a key and a certificate."""
    own = (issuer or trusted).issue_cert(name)
    blobs = trusted.cert_pem, own.private_key_pem, own.cert_chain_pems[0]
    return [blob.bytes().decode() for blob in blobs]


@asynccontextmanager
async def grpcio_server(grpcio, credentials=None):
    port = await grpcio("serve", 0, credentials)
    try:
        yield port
    finally:
        await grpcio("stop")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("name", CASES)
async def test_our_server_passes_each_case(grpcio, name, anyio_backend):
    listener, port = await listen()
    async with our_server(tap := Tap(listener)):
        await grpcio("run", name, port, None, REPEATS)
    tap.check(FLAGS.get(name))


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("name", CASES)
async def test_our_client_passes_each_case(grpcio, name, anyio_backend):
    async with grpcio_server(grpcio) as port:
        await run_cases(tcp(port), [name])


async def test_our_server_passes_under_mutual_tls(grpcio):
    authority = trustme.CA()
    context, _ = tls_contexts(mutual=True, alpn=["h2"], authority=authority)
    credentials = pems(authority, "client.test")
    listener, port = await listen()
    async with our_server(tap := Tap(TLSListener(listener, context))):
        await grpcio("run", "refusal", port, pems(authority, "client.test", trustme.CA()))
        for name in *CASES, "mutual_authentication":
            await grpcio("run", name, port, credentials, 4)
            tap.check(FLAGS.get(name))


async def test_our_client_passes_under_mutual_tls(grpcio):
    authority = trustme.CA()
    _, context = tls_contexts(mutual=True, alpn=["h2"], authority=authority)
    async with grpcio_server(grpcio, pems(authority, "server.test")) as port:
        impostor = TLSConnectable(tcp(port), hostname="other.test", ssl_context=context)
        async with our_client(impostor) as client:
            await cases.refusal(client)
        secure = partial(TLSConnectable, tcp(port), hostname="server.test", ssl_context=context)
        await run_cases(secure(standard_compatible=False), CASES, repeats=4)
        async with our_client(secure()) as client:
            await cases.mutual_authentication(client)


async def test_grpcio_finishes_its_call_while_our_server_stops_and_then_reconnects(grpcio):
    listener, port = await listen()
    async with our_server(listener) as server, anyio.create_task_group() as tasks:
        assert await grpcio("run", "graceful_restart", port) == "begin to stop"
        tasks.start_soon(server.stop, 3600)
        assert await grpcio("resume") == "restart"
    listener, _ = await listen(port)
    async with our_server(listener):
        assert await grpcio("resume") is None


async def test_our_client_finishes_its_call_while_grpcio_stops_and_then_reconnects(grpcio):
    async with grpcio_server(grpcio) as port, our_client(tcp(port)) as client:
        steps = cases.graceful_restart(client)
        assert await anext(steps) == "begin to stop"
        await grpcio("begin_to_stop", 3600)
        assert await anext(steps) == "restart"
        await grpcio("wait_until_stopped")
        await grpcio("serve", port, None)
        assert await anext(steps, None) is None


async def test_a_grpcio_call_that_outlasts_our_grace_is_unavailable(grpcio):
    listener, port = await listen()
    async with our_server(listener) as server:
        assert await grpcio("run", "outstayed_grace", port) == "stop"
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.stop, 0.01)
            assert await grpcio("resume") is None


async def test_our_call_that_outlasts_the_grace_of_grpcio_is_unavailable(grpcio):
    async with grpcio_server(grpcio) as port, our_client(tcp(port)) as client:
        steps = cases.outstayed_grace(client)
        assert await anext(steps) == "stop"
        await grpcio("begin_to_stop", 0.01)
        assert await anext(steps, None) is None
        await grpcio("wait_until_stopped")


async def check_health(grpcio, servicer, set_status):
    from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

    listener, port = await listen()
    async with our_server(listener) as server:
        add_HealthServicer_to_server(servicer, server)
        status = await grpcio("run", "health", port)
        for _ in range(2):
            await set_status(SERVICE, status)
            status = await grpcio("resume")
        assert status is None


async def test_the_plain_health_service_answers_and_can_be_watched(grpcio):
    from grpc_health.v1 import health

    servicer = health.HealthServicer()

    async def set_status(service, status):
        servicer.set(service, status)

    await check_health(grpcio, servicer, set_status)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_asyncio_health_service_answers_and_can_be_watched(grpcio, anyio_backend):
    from grpc_health.v1 import health

    servicer = health.aio.HealthServicer()
    await check_health(grpcio, servicer, servicer.set)


@pytest.mark.parametrize("kind", ["plain", "aio"])
async def test_the_reflection_service_describes_ours(grpcio, kind):
    from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

    listener, port = await listen()
    async with our_server(listener) as server:
        if kind == "plain":
            reflection.enable_server_reflection([SERVICE], server)
        else:
            servicer = reflection.aio.ReflectionServicer([SERVICE])
            reflection_pb2_grpc.add_ServerReflectionServicer_to_server(servicer, server)
        await grpcio("run", "reflection", port)
