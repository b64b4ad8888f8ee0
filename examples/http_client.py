"""An httpx2 client over RDMA, and a very small server for it to talk to.

    python http_client.py [HOST]    both ends, on a local address (default 127.0.0.1)

It needs the http extra: pip install '.[http]'
"""

import argparse

import anyio
import h11
import httpx2
from anyio.abc import SocketAttribute

import anyrdma
import anyrdma.http


async def serve_http(stream: anyrdma.RdmaStream) -> None:
    connection = h11.Connection(h11.SERVER)
    provider = stream.extra(anyrdma.RdmaAttribute.provider)
    answered = 0
    while True:
        event = connection.next_event()
        if event is h11.NEED_DATA:
            connection.receive_data(await stream.receive())
        elif isinstance(event, h11.EndOfMessage):
            answered += 1
            text = f"request {answered} on this {provider} stream"
            await stream.send(
                connection.send(h11.Response(status_code=200, headers=[]))
                + connection.send(h11.Data(text.encode()))
                + connection.send(h11.EndOfMessage())
            )
            connection.start_next_cycle()


async def main(host: str) -> None:
    async with anyrdma.open_fabric() as fabric, anyio.create_task_group() as tasks:
        listener = await fabric.listen(host, 0)
        tasks.start_soon(listener.serve, serve_http)
        url = httpx2.URL(scheme="http", host=host, port=listener.extra(SocketAttribute.local_port))

        # The first connection also sets up the device, which is slow on an emulated machine.
        transport = anyrdma.http.Transport(fabric)
        async with httpx2.AsyncClient(transport=transport, timeout=60) as client:
            for _ in range(2):
                response = await client.get(url)
                print(response.http_version, response.status_code, response.text)
        await listener.aclose()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("host", nargs="?", default="127.0.0.1")
    anyio.run(main, parser.parse_args().host)
