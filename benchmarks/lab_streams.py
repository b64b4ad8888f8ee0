"""In an ordinary guest: time the stream on rxe beside rstream, and count what a stream holds.

Prints one JSON object for each library, back end and case.
"""

import multiprocessing
import os
import random
import re
import resource
import statistics
import subprocess
import time
from collections import defaultdict
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

import anyio
from anyio.abc import SocketAttribute
from lab_work import BACKENDS, HOST, report, require_lab

import anyrdma

ROUNDS = 3
#: Message size and round trips. As in rstream, a message arrives whole before it is sent back.
CASES = {"round trip": (64, 200), "bulk": (1 << 20, 3)}
RSTREAM_PORT = 7471


async def receive_exactly(stream: anyrdma.RdmaStream, size: int) -> bytes:
    chunks = []
    while size:
        chunks.append(await stream.receive(size))
        size -= len(chunks[-1])
    return b"".join(chunks)


async def echo(pipe: Pipe, size: int, trips: int) -> None:
    async with anyrdma.listen(HOST, 0, provider="verbs") as listener:
        pipe.send(listener.extra(SocketAttribute.local_port))
        async with await listener.accept() as stream:
            for _ in range(1 + trips):
                await stream.send(await receive_exactly(stream, size))


async def ping(port: int, size: int, trips: int) -> float:
    message = random.randbytes(size)
    async with anyrdma.connect(HOST, port, provider="verbs") as stream:
        starts = []
        for _ in range(1 + trips):
            starts.append(time.perf_counter())
            await stream.send(message)
            if await receive_exactly(stream, size) != message:
                raise RuntimeError("the echo differs from what was sent")
        # The first trip waits for the peer to accept, so it is left out.
        return (time.perf_counter() - starts[1]) / trips


def serve(pipe: Pipe) -> None:
    for backend, size, trips in iter(pipe.recv, None):
        anyio.run(echo, pipe, size, trips, backend=backend)


def time_anyrdma(pipe: Pipe, backend: str, size: int, trips: int) -> float:
    """Seconds per round trip."""
    pipe.send((backend, size, trips))
    if not pipe.poll(60):
        raise TimeoutError("the echo server did not start")
    return anyio.run(ping, pipe.recv(), size, trips, backend=backend)


def time_rstream(port: int, size: int, trips: int) -> float:
    """Seconds per round trip."""
    # Blocking calls, since two busy pollers would starve the device's kernel threads.
    command = f"timeout 30 rstream -T b -p {port} -S {size} -C 1 -I {trips}".split()
    with subprocess.Popen([*command, "-b", HOST], stdout=subprocess.DEVNULL):
        # The server does not say when it listens.
        for _ in range(10):
            time.sleep(0.2)
            client = subprocess.run([*command, "-s", HOST], capture_output=True, text=True)
            if "refused" not in client.stderr:
                break
    if client.returncode:
        raise RuntimeError(f"rstream failed: {client.stdout}{client.stderr}")
    # The last column is microseconds for one way.
    return 2 * float(client.stdout.split()[-1]) / 1e6


def compare_with_rstream() -> None:
    # Forking, before any device is open, spares the server a slow import.
    pipe, servers_pipe = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(
        target=serve, args=(servers_pipe,), daemon=True
    )
    server.start()
    port = RSTREAM_PORT
    for case, (size, trips) in CASES.items():
        times = defaultdict(list)
        for _ in range(ROUNDS):
            for backend in BACKENDS:
                times["anyrdma", backend].append(time_anyrdma(pipe, backend, size, trips))
            port += 1
            times["rstream", ""].append(time_rstream(port, size, trips))
        for (library, backend), values in times.items():
            micros = statistics.median(values) * 1e6
            report(library, backend, case, 2 * size / micros if case == "bulk" else micros)
    pipe.send(None)
    server.join(30)


def held() -> tuple[int, int]:
    """This process's pinned KiB and open descriptors."""
    (pinned,) = re.findall(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(pinned), len(os.listdir("/proc/self/fd"))


async def count_resources() -> None:
    """Both ends of each connection are in this process, and each counts as a stream."""
    async with anyrdma.open_fabric("verbs") as fabric:
        listener = await fabric.listen(HOST, 0)
        port = listener.extra(SocketAttribute.local_port)
        pinned_before, descriptors_before = held()
        streams: list[anyrdma.RdmaStream] = []
        for count in (100, 1000):
            while len(streams) < count:
                streams += await fabric.connect(HOST, port), await listener.accept()
                await streams[-2].send(b"!")
                if await streams[-1].receive() != b"!":
                    raise RuntimeError("a stream delivered the wrong byte")
            pinned, descriptors = held()
            for name, growth in (
                ("pinned memory", pinned - pinned_before),
                ("descriptors", descriptors - descriptors_before),
            ):
                report("anyrdma", "asyncio", f"{name} on rxe, {count:,} streams", growth / count)


def main() -> None:
    require_lab()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    compare_with_rstream()
    anyio.run(count_resources, backend="asyncio")


if __name__ == "__main__":
    main()
