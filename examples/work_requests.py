"""SEND, receive, WRITE, READ and immediate data, with both ends in one process.

    python examples/work_requests.py [HOST]

HOST is an address of this machine. One on an RDMA interface uses that device; the default,
loopback, needs none.
"""

import argparse

import anyio
from anyio.abc import SocketAttribute

import anyrdma
from anyrdma import (
    Access,
    Capability,
    ReadWorkRequest,
    ReceiveWorkRequest,
    RemoteMemoryRegion,
    SendWorkRequest,
    WriteWorkRequest,
)


async def server(incoming: anyrdma.IncomingConnection) -> None:
    connection = incoming.connection
    board = await connection.register(bytearray(32), Access.REMOTE_READ | Access.REMOTE_WRITE)
    inbox = await connection.register(bytearray(32))

    # Receives go first: on iWARP, a SEND that finds none ends the connection.
    greeting = await connection.post(ReceiveWorkRequest(inbox.scatter()))
    notice = await connection.post(ReceiveWorkRequest.only_immediate())
    goodbye = await connection.post(ReceiveWorkRequest.only_immediate())
    await incoming.accept(private_data=board.remote.to_bytes())

    completion = await greeting.wait()
    print(f"server: received {bytes(inbox.buffer[: completion.byte_length])!r}")

    completion = await notice.wait()
    written = bytes(board.buffer).rstrip(b"\0")
    print(f"server: was written {written!r}, immediate {completion.immediate}")

    completion = await goodbye.wait()
    print(f"server: goodbye, immediate {completion.immediate}")
    await connection.wait_closed()


async def client(fabric: anyrdma.Fabric, host: str, port: int) -> None:
    outgoing = await fabric.prepare_connect(host, port)
    async with await outgoing.connect() as connection:
        print(f"provider: {connection.extra(anyrdma.RdmaAttribute.provider)}")
        board = RemoteMemoryRegion.from_bytes(connection.peer_private_data)
        text = await connection.register(b"hello, remote memory")
        copy = await connection.register(bytearray(13))

        await connection.execute(SendWorkRequest(text.gather(0, 5)))

        # The peer's program does not notice a WRITE, unless something follows or comes with it.
        write = WriteWorkRequest(text.gather(7), board)
        if connection.supports(Capability.IMMEDIATE):
            await connection.execute(write.with_immediate(7))
            goodbye = SendWorkRequest.only_immediate(42)
        else:
            print("client: this transport has no immediate data, so empty SENDs stand in")
            await connection.execute([write, SendWorkRequest(())])
            goodbye = SendWorkRequest(())

        await connection.execute(ReadWorkRequest(copy.scatter(), board))
        print(f"client: read back {bytes(copy.buffer)!r}")
        await connection.execute(goodbye)


async def main(host: str) -> None:
    async with anyrdma.open_fabric() as fabric, anyio.create_task_group() as tasks:
        acceptor = await fabric.create_acceptor(host, 0)
        tasks.start_soon(acceptor.serve, server)
        await client(fabric, host, acceptor.extra(SocketAttribute.local_port))
        await acceptor.aclose()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run each kind of work request once.")
    parser.add_argument("host", nargs="?", default="127.0.0.1", help="an address of this machine")
    anyio.run(main, parser.parse_args().host)
