"""The same gRPC calls on anyrdma's soft provider, and on grpclib and grpc.aio over TCP.

Each library talks to itself, with its default settings. The other two run only on asyncio.
"""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from typing import Any

import anyio
import grpc
import grpclib.client
import grpclib.server
from anyio.abc import SocketAttribute
from google.protobuf.wrappers_pb2 import BytesValue
from grpclib.const import Cardinality, Handler
from host_trial import HOST, Figures, TwoProcesses, report
from host_workloads import MESSAGE, MIB, seconds_per_call

import anyrdma
import anyrdma.grpc

SMALL = BytesValue(value=MESSAGE)
LARGE = BytesValue(value=bytes(range(256)) * (MIB // 256))
MESSAGES_PER_STREAM = 32
CALLS_PER_TASK = 8

Echo = Callable[[BytesValue], Awaitable[BytesValue]]
Download = Callable[[BytesValue], AsyncIterator[BytesValue]]
Workload = Callable[[Echo, Download], Awaitable[Figures]]


async def unary(echo: Echo, download: Download, tasks: int = 1) -> Figures:
    async def call() -> None:
        for _ in range(CALLS_PER_TASK):
            if await echo(SMALL) != SMALL:
                raise RuntimeError("the echo differs from the message")

    async def call_at_once() -> None:
        async with anyio.create_task_group() as group:
            for _ in range(tasks):
                group.start_soon(call)

    await call()
    return (tasks * CALLS_PER_TASK / await seconds_per_call(call if tasks == 1 else call_at_once),)


async def streaming(echo: Echo, download: Download) -> Figures:
    async def step() -> None:
        if [len(part.value) async for part in download(SMALL)] != [MIB] * MESSAGES_PER_STREAM:
            raise RuntimeError("the stream is not what was sent")

    return (MESSAGES_PER_STREAM * MIB / 1e9 / await seconds_per_call(step),)


def add_servicer(server: Any) -> None:
    async def echo(request: BytesValue, context: object) -> BytesValue:
        return request

    async def download(request: BytesValue, context: object) -> AsyncIterator[BytesValue]:
        for _ in range(MESSAGES_PER_STREAM):
            yield LARGE

    codecs = BytesValue.FromString, BytesValue.SerializeToString
    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo, *codecs),
        "Download": grpc.unary_stream_rpc_method_handler(download, *codecs),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bench", handlers)])
    server.add_registered_method_handlers("Bench", handlers)


def stub(channel: grpc.aio.Channel) -> tuple[Any, Any]:
    codecs = BytesValue.SerializeToString, BytesValue.FromString
    return (
        channel.unary_unary("/Bench/Echo", *codecs, _registered_method=True),
        channel.unary_stream("/Bench/Download", *codecs, _registered_method=True),
    )


@dataclass(frozen=True)
class Anyrdma(TwoProcesses):
    workload: Workload

    async def _serve(self, pipe: Pipe) -> None:
        add_servicer(server := anyrdma.grpc.Server())
        async with anyrdma.listen(HOST, 0, provider="soft") as listener:
            pipe.send(listener.extra(SocketAttribute.local_port))
            await server.serve(listener)

    async def _drive(self, pipe: Pipe, port: int) -> None:
        async with (
            anyrdma.open_fabric("soft") as fabric,
            anyrdma.grpc.open_channel(fabric.connectable(HOST, port)) as channel,
        ):
            report(pipe, await self.workload(*stub(channel)))


@dataclass(frozen=True)
class Peer(TwoProcesses):
    workload: Workload

    def run(self, backend: str) -> Figures:
        return super().run("asyncio")


class Grpcio(Peer):
    async def _serve(self, pipe: Pipe) -> None:
        add_servicer(server := grpc.aio.server())
        port = server.add_insecure_port(f"{HOST}:0")
        await server.start()
        pipe.send(port)
        await server.wait_for_termination()

    async def _drive(self, pipe: Pipe, port: int) -> None:
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(f"{HOST}:{port}", options) as channel:
            report(pipe, await self.workload(*stub(channel)))


class GrpclibServicer:
    async def echo(self, stream: Any) -> None:
        await stream.send_message(await stream.recv_message())

    async def download(self, stream: Any) -> None:
        await stream.recv_message()
        for _ in range(MESSAGES_PER_STREAM):
            await stream.send_message(LARGE)

    def __mapping__(self) -> dict[str, Handler]:
        types = BytesValue, BytesValue
        return {
            "/Bench/Echo": Handler(self.echo, Cardinality.UNARY_UNARY, *types),
            "/Bench/Download": Handler(self.download, Cardinality.UNARY_STREAM, *types),
        }


class Grpclib(Peer):
    async def _serve(self, pipe: Pipe) -> None:
        # With the protocol named, asyncio sets TCP_NODELAY on what it accepts.
        listener = socket.socket(proto=socket.IPPROTO_TCP)
        listener.bind((HOST, 0))
        server = grpclib.server.Server([GrpclibServicer()])
        await server.start(sock=listener)
        pipe.send(listener.getsockname()[1])
        await server.wait_closed()

    async def _drive(self, pipe: Pipe, port: int) -> None:
        async with grpclib.client.Channel(HOST, port) as channel:
            types = BytesValue, BytesValue
            echo = grpclib.client.UnaryUnaryMethod(channel, "/Bench/Echo", *types)
            method = grpclib.client.UnaryStreamMethod(channel, "/Bench/Download", *types)

            async def download(request: BytesValue) -> AsyncIterator[BytesValue]:
                async with method.open() as stream:
                    await stream.send_message(request, end=True)
                    async for part in stream:
                        yield part

            report(pipe, await self.workload(echo, download))
