"""Either end of rdma-core's ``ibv_rc_pingpong``, set up out of band.

    python examples/rc_pingpong.py --listen HOST        # peer: ibv_rc_pingpong -g 1 HOST
    python examples/rc_pingpong.py HOST                 # peer: ibv_rc_pingpong -g 1

Size, iterations and MTU are not negotiated, so give both ends the same. The device is the one that
has the TCP connection's local address. Two copies of this program also work without a device.
"""

import argparse
import time
from contextlib import suppress

import anyio
from anyio.abc import SocketAttribute, SocketStream, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream

import anyrdma
from anyrdma import Endpoint, ReceiveWorkRequest, SendWorkRequest

RECORD_SIZE = 52
DONE = b"done\0"


def encode(endpoint: Endpoint) -> bytes:
    text = f"{endpoint.lid:04x}:{endpoint.qp_number:06x}:{endpoint.psn:06x}:{endpoint.gid.hex()}\0"
    return text.encode()


def decode(record: bytes, mtu: int) -> Endpoint:
    *numbers, gid = record.rstrip(b"\0").decode().split(":")
    lid, qp_number, psn = (int(number, 16) for number in numbers)
    return Endpoint(qp_number=qp_number, psn=psn, lid=lid, gid=bytes.fromhex(gid), mtu=mtu)


async def play(tcp: SocketStream, is_client: bool, size: int, iterations: int, mtu: int) -> bytes:
    """Connect over ``tcp``, bounce messages, and return the last one received."""
    records = BufferedByteReceiveStream(tcp)
    async with anyrdma.open_fabric() as fabric:
        prepared = await fabric.prepare_handshake(
            address=tcp.extra(SocketAttribute.local_address)[0]
        )
        connection = prepared.connection
        inbox = await connection.register(bytearray(size))
        receive = ReceiveWorkRequest(inbox.scatter())
        arrival = await connection.post(receive)

        if is_client:
            await tcp.send(encode(prepared.endpoint))
            await prepared.handshake(decode(await records.receive_exactly(RECORD_SIZE), mtu))
            await tcp.send(DONE)
            # Each page starts with a zero, which is what `ibv_rc_pingpong -c` checks.
            source = await connection.register(bytes(i % 256 for i in range(size)))
        else:
            await prepared.handshake(decode(await records.receive_exactly(RECORD_SIZE), mtu))
            await tcp.send(encode(prepared.endpoint))
            await records.receive_exactly(len(DONE))
            source = inbox

        send = SendWorkRequest(source.gather())
        start = time.perf_counter()
        for remaining in reversed(range(iterations)):
            if is_client:
                await connection.execute(send)
            await arrival.wait()
            if remaining:
                arrival = await connection.post(receive)
            if not is_client:
                await connection.execute(send)
        seconds = time.perf_counter() - start
        print(f"{2 * size * iterations} bytes in {seconds:.2f} seconds")
        print(f"{iterations} iters, {seconds / iterations * 1e6:.2f} usec/iter")

        # A queue pair that is gone cannot acknowledge, so stay until the peer has finished too.
        await tcp.send_eof()
        with suppress(anyio.EndOfStream):
            await tcp.receive()
        return bytes(inbox.buffer)


async def server(
    host: str,
    port: int,
    size: int = 4096,
    iterations: int = 1000,
    mtu: int = 1024,
    *,
    task_status: TaskStatus[int] = anyio.TASK_STATUS_IGNORED,
) -> bytes:
    async with await anyio.create_tcp_listener(local_host=host, local_port=port) as listener:
        task_status.started(listener.extra(SocketAttribute.local_port))
        tcp = await listener.listeners[0].accept()  # type: ignore[attr-defined]
    async with tcp:
        return await play(tcp, False, size, iterations, mtu)


async def client(
    host: str, port: int, size: int = 4096, iterations: int = 1000, mtu: int = 1024
) -> bytes:
    async with await anyio.connect_tcp(host, port) as tcp:
        return await play(tcp, True, size, iterations, mtu)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Play ping-pong with ibv_rc_pingpong.")
    parser.add_argument("host", help="the server's IP address")
    parser.add_argument("-l", "--listen", action="store_true", help="be the server")
    parser.add_argument("-p", "--port", type=int, default=18515)
    parser.add_argument("-s", "--size", type=int, default=4096)
    parser.add_argument("-n", "--iters", type=int, default=1000)
    parser.add_argument("-m", "--mtu", type=int, default=1024)
    args = parser.parse_args()
    role = server if args.listen else client
    anyio.run(role, args.host, args.port, args.size, args.iters, args.mtu)
