"""Swap addresses over TCP; the server SENDs; the client READs and then WRITEs the server's buffer.

    python examples/out_of_band.py --listen HOST
    python examples/out_of_band.py HOST

The TCP record and the messages are those of RDMA-Example-Rust. Between two programs of your own,
``anyrdma.exchange_endpoints`` saves defining a record.
"""

import argparse
import struct
from contextlib import suppress

import anyio
from anyio.abc import SocketAttribute, SocketStream, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream

import anyrdma
from anyrdma import (
    Access,
    Endpoint,
    ReadWorkRequest,
    ReceiveWorkRequest,
    RemoteMemoryRegion,
    SendWorkRequest,
    WriteWorkRequest,
)

# Buffer address, rkey, queue pair number, LID, GID. The size, PSN and MTU are fixed instead.
RECORD = struct.Struct("<QIIH16s")
SIZE, PSN, MTU = 100, 0, 1024
GREETING = b"Hello World".ljust(SIZE, b"\0")
REPLY = b"CLIENT WANTS WRITE TO SERVER".ljust(SIZE, b"\0")


def encode(endpoint: Endpoint, remote: RemoteMemoryRegion) -> bytes:
    return RECORD.pack(remote.address, remote.rkey, endpoint.qp_number, endpoint.lid, endpoint.gid)


async def receive_record(tcp: SocketStream) -> tuple[Endpoint, RemoteMemoryRegion]:
    record = await BufferedByteReceiveStream(tcp).receive_exactly(RECORD.size)
    address, rkey, qp_number, lid, gid = RECORD.unpack(record)
    endpoint = Endpoint(qp_number=qp_number, psn=PSN, lid=lid, gid=gid, mtu=MTU)
    return endpoint, RemoteMemoryRegion(address, SIZE, rkey)


def show(label: str, region: anyrdma.MemoryRegion) -> None:
    print(label, bytes(region.buffer).rstrip(b"\0").decode())


async def server(
    host: str, port: int, *, task_status: TaskStatus[int] = anyio.TASK_STATUS_IGNORED
) -> None:
    async with await anyio.create_tcp_listener(local_host=host, local_port=port) as listener:
        task_status.started(listener.extra(SocketAttribute.local_port))
        tcp = await listener.listeners[0].accept()  # type: ignore[attr-defined]

    async with tcp, anyrdma.open_fabric() as fabric:
        local = tcp.extra(SocketAttribute.local_address)[0]
        prepared = await fabric.prepare_handshake(address=local, psn=PSN)
        rights = Access.REMOTE_READ | Access.REMOTE_WRITE
        region = await prepared.connection.register(bytearray(GREETING), rights)
        await tcp.send(encode(prepared.endpoint, region.remote))
        peer, _ = await receive_record(tcp)
        connection = await prepared.handshake(peer)
        await connection.execute(SendWorkRequest(region.gather()))

        # READ and WRITE raise no event here. Our client hangs up when it has finished; the Rust
        # one hangs up at once, which leaves only the memory to watch.
        with suppress(anyio.EndOfStream):
            await tcp.receive()
        with anyio.fail_after(10):
            while region.buffer == GREETING:  # noqa: ASYNC110
                await anyio.sleep(0.01)
        show("server: was written", region)


async def client(host: str, port: int) -> None:
    async with await anyio.connect_tcp(host, port) as tcp, anyrdma.open_fabric() as fabric:
        local = tcp.extra(SocketAttribute.local_address)[0]
        prepared = await fabric.prepare_handshake(address=local, psn=PSN)
        region = await prepared.connection.register(bytearray(SIZE))
        greeting = await prepared.connection.post(ReceiveWorkRequest(region.scatter()))

        # The server sends as soon as it has our record, so be ready before giving it.
        peer, remote = await receive_record(tcp)
        connection = await prepared.handshake(peer)
        await tcp.send(encode(prepared.endpoint, region.remote))
        await greeting.wait()
        show("client: received", region)

        region.buffer[:] = bytes(SIZE)
        await connection.execute(ReadWorkRequest(region.scatter(), remote))
        show("client: read", region)

        region.buffer[:] = REPLY
        await connection.execute(WriteWorkRequest(region.gather(), remote))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="SEND, READ and WRITE, set up over TCP.")
    parser.add_argument("host", help="the server's IP address")
    parser.add_argument("-l", "--listen", action="store_true", help="be the server")
    parser.add_argument("-p", "--port", type=int, default=18515)
    args = parser.parse_args()
    anyio.run(server if args.listen else client, args.host, args.port)
