"""Echo over an RDMA stream, and time the round trip.

    python echo.py                     both ends, in this process
    python echo.py server HOST PORT    on one host, with its own address
    python echo.py client HOST PORT    on another, with the server's address

An RDMA device is used if the address belongs to one; otherwise the soft provider is.
"""

import argparse
import contextlib
import statistics
import time

import anyio
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream

import anyrdma

MESSAGE = b"Hello over RDMA"
ROUNDS = 200


async def echo(stream: ByteStream) -> None:
    async for chunk in stream:
        await stream.send(chunk)


async def server(host: str, port: int) -> None:
    async with anyrdma.listen(host, port) as listener:
        print(f"listening on {host} port {listener.extra(SocketAttribute.local_port)}", flush=True)
        await listener.serve(echo)


async def client(host: str, port: int) -> None:
    async with anyrdma.connect(host, port) as stream:
        # As with TCP, a reply may arrive in pieces.
        replies = BufferedByteReceiveStream(stream)
        times = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            await stream.send(MESSAGE)
            reply = await replies.receive_exactly(len(MESSAGE))
            times.append(time.perf_counter() - start)

        print(f"reply: {reply.decode()}")
        print(f"provider: {stream.extra(anyrdma.RdmaAttribute.provider)}")
        print(f"round trip: {statistics.median(times) * 1e6:.0f} us (median of {ROUNDS})")


async def both() -> None:
    async with anyrdma.listen("127.0.0.1", 0) as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, echo)
        await client("127.0.0.1", listener.extra(SocketAttribute.local_port))
        await listener.aclose()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    roles = parser.add_subparsers(dest="role")
    for role in "server", "client":
        subparser = roles.add_parser(role)
        subparser.add_argument("host")
        subparser.add_argument("port", type=int)
    arguments = parser.parse_args()

    if arguments.role is None:
        anyio.run(both)
    elif arguments.role == "client":
        anyio.run(client, arguments.host, arguments.port)
    else:
        with contextlib.suppress(KeyboardInterrupt):
            anyio.run(server, arguments.host, arguments.port)


if __name__ == "__main__":
    main()
