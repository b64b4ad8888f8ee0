"""gRPC's interoperability cases, from our client to our server over RDMA."""

import pytest
from anyio.streams.tls import TLSConnectable, TLSListener
from certificates import tls_contexts
from grpc_adapter.interop.cases import CASES, mutual_authentication
from grpc_adapter.interop.ends import our_client, our_server, run_cases
from stream_helpers import listening

pytestmark = pytest.mark.anyio


@pytest.mark.host
@pytest.mark.parametrize("name", CASES)
async def test_each_case_passes(target, name):
    async with listening(target) as (fabric, listener, port), our_server(listener):
        await run_cases(fabric.connectable(target.host, port), [name])


async def test_all_cases_pass_on_one_channel(target):
    async with listening(target) as (fabric, listener, port), our_server(listener):
        await run_cases(fabric.connectable(target.host, port), CASES, repeats=4)


async def test_cases_pass_under_mutual_tls(target):
    names = ["ping_pong", "cancel_after_first_response"] if target.slow else CASES
    server_context, client_context = tls_contexts("server.test", mutual=True, alpn=["h2"])
    async with (
        listening(target) as (fabric, listener, port),
        our_server(TLSListener(listener, server_context)),
    ):
        connectable = TLSConnectable(
            fabric.connectable(target.host, port),
            hostname="server.test",
            ssl_context=client_context,
        )
        await run_cases(connectable, names, repeats=4)
        async with our_client(connectable) as client:
            await mutual_authentication(client)
