"""Serve an ordinary aiohttp application over RDMA, and call it with aiohttp's client.

    python aiohttp_server.py [HOST]

An RDMA device is used if the address belongs to one; otherwise the soft provider is.
"""

import asyncio
import sys
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.client_proto import ResponseHandler

import anyrdma.asyncio

routes = web.RouteTableDef()


@routes.get("/hello")
async def hello(request: web.Request) -> web.Response:
    return web.Response(text=f"Hello over {request.get_extra_info('rdma_provider')}")


@routes.get("/count")
async def count(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse()
    await response.prepare(request)
    for number in range(3):
        await response.write(b"%d\n" % number)
    return response


@routes.get("/shout")
async def shout(request: web.Request) -> web.WebSocketResponse:
    websocket = web.WebSocketResponse()
    await websocket.prepare(request)
    async for message in websocket:
        await websocket.send_str(message.data.upper())
    return websocket


class RdmaConnector(aiohttp.BaseConnector):
    """Makes a ClientSession's connections, for http:// and ws:// URLs."""

    def __init__(self, fabric: anyrdma.Fabric) -> None:
        super().__init__()
        self.fabric = fabric

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> ResponseHandler:  # noqa: ASYNC109
        if req.is_ssl():
            raise ValueError(f"this connector does not speak TLS, which {req.url} needs")
        loop = asyncio.get_running_loop()
        _, protocol = await anyrdma.asyncio.create_connection(
            lambda: ResponseHandler(loop), req.url.host, req.url.port, fabric=self.fabric
        )
        return protocol


async def call(session: aiohttp.ClientSession) -> None:
    async with session.get("/hello") as response:
        print(await response.text())
    async with session.get("/count") as response:
        print([int(line) async for line in response.content])
    async with session.ws_connect("/shout") as websocket:
        await websocket.send_str("websocket")
        print(await websocket.receive_str())


async def main(host: str = "127.0.0.1") -> None:
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app)
    await runner.setup()
    assert runner.server is not None

    async with await anyrdma.asyncio.start_fabric() as fabric:
        server = await anyrdma.asyncio.create_server(runner.server, host, 0, fabric=fabric)
        port = server.sockets[0].getsockname()[1]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        async with aiohttp.ClientSession(url, connector=RdmaConnector(fabric)) as session:
            await call(session)
        server.close()
        await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
