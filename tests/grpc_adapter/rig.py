"""A server and a channel to it. Messages are bytes, so no protobuf is needed."""

from contextlib import asynccontextmanager, contextmanager

import anyio
import grpc
import pytest
from anyio.abc import ByteStreamConnectable, SocketAttribute

import anyrdma
from anyrdma.grpc import Server, open_channel

KIB = 1024
MIB = 1024 * KIB
SHAPES = ["unary_unary", "unary_stream", "stream_unary", "stream_stream"]


async def echo(request, context):
    return request


async def echo_each(requests, context):
    async for request in requests:
        yield request


class Gate:
    """A method that waits to be let through, and records what became of it."""

    def __init__(self):
        self.entered, self.opened, self.left = anyio.Event(), anyio.Event(), anyio.Event()
        self.context = None

    async def method(self, request, context):
        self.context = context
        self.entered.set()
        try:
            await self.opened.wait()
        finally:
            self.left.set()
        return b"through"

    async def assert_cancelled(self):
        await self.left.wait()
        assert self.context.cancelled()


def make_server(method=echo, shape="unary_unary", **options):
    """It has `method` at /t/it, and echoes at /t/echo and /t/each."""
    server = Server(**options)
    handlers = {
        "it": getattr(grpc, f"{shape}_rpc_method_handler")(method),
        "echo": grpc.unary_unary_rpc_method_handler(echo),
        "each": grpc.stream_stream_rpc_method_handler(echo_each),
    }
    server.add_registered_method_handlers("t", handlers)
    return server


class Route(ByteStreamConnectable):
    """Leads wherever a test points it, and keeps the streams it has made."""

    def __init__(self, to=None):
        self.to = to
        self.streams = []

    async def connect(self):
        if self.to is None:
            raise ConnectionRefusedError("nobody is there")
        self.streams.append(await self.to.connect())
        return self.streams[-1]


async def listen():
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    port = listener.extra(SocketAttribute.local_port)
    return listener, Route(anyio.TCPConnectable("127.0.0.1", port))


@asynccontextmanager
async def serving(server, target=None):
    """Yield a route to `server`: over RDMA if there is a target, or else over TCP."""
    async with anyrdma.open_fabric(target.provider if target else "soft") as fabric:
        if target:
            listener = await fabric.listen(target.host, 0)
            port = listener.extra(SocketAttribute.local_port)
            route = Route(fabric.connectable(target.host, port))
        else:
            listener, route = await listen()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, listener)
            yield route
            await server.stop()


@asynccontextmanager
async def connected(server, target=None, **options):
    async with serving(server, target) as route, open_channel(route, **options) as channel:
        yield channel


@asynccontextmanager
async def stub_for(method, shape="unary_unary", target=None, client=None, **options):
    """Yield a stub of `method`. Whatever the test does, the connection must survive it."""
    async with (
        serving(make_server(method, shape, **options), target) as route,
        open_channel(route, **client or {}) as channel,
    ):
        yield getattr(channel, shape)("/t/it")
        await assert_works(channel)
        assert len(route.streams) == 1


async def assert_works(channel):
    assert await channel.unary_unary("/t/echo")(b"ping") == b"ping"


def start(stub, shape, **options):
    return stub(iter([b"x"]) if shape.startswith("stream") else b"x", **options)


async def responses(call):
    return [response async for response in call] if hasattr(call, "read") else [await call]


@contextmanager
def fails(code, details=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert isinstance(caught.value, grpc.aio.AioRpcError)
    assert caught.value.code() is grpc.StatusCode[code], caught.value.details()
    assert details in caught.value.details()
