"""Real grpcio, in a process of its own, since its core starts threads that never end.

Each line of input is a method of Peer and its arguments, in JSON. Each gets a line in answer.
"""

import asyncio
import gc
import inspect
import json
import sys
import traceback
from functools import partial

import grpc
from grpc_adapter.interop import cases, service_cases, servicer

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
]


def open_channel(port, pems):
    address = f"ipv4:127.0.0.1:{port}"
    if pems is None:
        return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
    credentials = grpc.ssl_channel_credentials(*(pem.encode() for pem in pems))
    return grpc.aio.secure_channel(address, credentials, CHANNEL_OPTIONS)


class Peer:
    server = None

    async def serve(self, port, pems):
        self.server = servicer.add_to(grpc.aio.server(options=[("grpc.so_reuseport", 0)]))
        address = f"127.0.0.1:{port}"
        if pems is None:
            port = self.server.add_insecure_port(address)
        else:
            authority, key, chain = (pem.encode() for pem in pems)
            credentials = grpc.ssl_server_credentials([(key, chain)], authority, True)
            port = self.server.add_secure_port(address, credentials)
        await self.server.start()
        return port

    async def begin_to_stop(self, grace):
        self.stopping = asyncio.create_task(self.server.stop(grace))

    async def wait_until_stopped(self):
        await self.stopping

    async def stop(self):
        await self.server.stop(None)

    async def run(self, name, port, pems=None, repeats=1):
        """Run a case up to its first yield, and return what it yields, or None at its end."""
        self.steps = self._steps(name, partial(open_channel, port, pems), repeats)
        return await self.resume()

    async def resume(self):
        step = await anext(self.steps, None)
        gc.collect()  # A finished call keeps its connection open until it is collected.
        return step

    async def _steps(self, name, reopen, repeats):
        case = getattr(cases, name, None) or getattr(service_cases, name)
        async with reopen() as channel:
            running = case(cases.Client(channel, reopen, repeats))
            if inspect.isasyncgen(running):
                async for step in running:
                    yield step
            else:
                await running


async def main():
    peer = Peer()
    while line := await asyncio.to_thread(sys.stdin.readline):
        method, *arguments = json.loads(line)
        try:
            async with asyncio.timeout(30):
                answer = {"result": await getattr(peer, method)(*arguments)}
        except Exception:
            answer = {"failure": traceback.format_exc()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    gc.freeze()
    asyncio.run(main())
