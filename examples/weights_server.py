"""Serve a safetensors file, and READ its arrays straight into NumPy.

    python weights_server.py                          both ends, in this process
    python weights_server.py server HOST PORT FILE    on one host, with its own address
    python weights_server.py client HOST PORT         on others, with the server's address

The server maps the file, registers it once, and tells each client where the arrays are. The rest is
READs, which run none of the server's code. Whoever can connect can read the whole file.
This shows work requests. To load a model, anyrdma.weights does more, and asks for a secret.
"""

import argparse
import contextlib
import json
import math
import mmap
import tempfile
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from anyio.abc import ByteStream, SocketAttribute, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream
from numpy.typing import ArrayLike, NDArray

import anyrdma
from anyrdma import RemoteMemoryRegion

MAX_DIRECTORY = 16 << 20
TIMEOUT = 60.0
# A READ cannot be recalled. So a call whose time is up waits this much longer for those in flight,
# and then aborts the connection. By default that would be ten seconds.
GRACE = 0.5

DTYPES = {"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8"}
DTYPES |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}
DTYPES |= {"BF16": "<u2", "F8_E4M3": "u1", "F8_E5M2": "u1"}  # NumPy lacks these: give their bits.


@dataclass(frozen=True)
class Entry:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    remote: RemoteMemoryRegion


def directory_size(prefix: bytes) -> int:
    size = int.from_bytes(prefix, "little")
    if size > MAX_DIRECTORY:
        raise ValueError(f"bad directory: it claims {size} bytes, and the limit is {MAX_DIRECTORY}")
    return size


def parse_directory(header: bytes, data: RemoteMemoryRegion) -> dict[str, Entry]:
    """Check a safetensors header, so that no array is larger than its place in ``data``."""
    directory = {}
    try:
        for name, fields in json.loads(header).items():
            if name == "__metadata__":
                continue
            dtype, shape = np.dtype(DTYPES[fields["dtype"]]), tuple(fields["shape"])
            start, end = fields["data_offsets"]
            if len(shape) > 32 or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
                raise ValueError(f"{name} has an impossible shape")
            remote = data.sub_region(start, end - start)
            if remote.length != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the shape of {name} does not match its {remote.length} bytes")
            directory[name] = Entry(dtype, shape, remote)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"bad directory: {type(error).__name__}: {error}") from None
    return directory


async def server(
    host: str, port: int, path: Path, task_status: TaskStatus[int] = anyio.TASK_STATUS_IGNORED
) -> None:
    with await anyio.to_thread.run_sync(map_file, path) as file:
        async with anyrdma.open_fabric() as fabric:
            domain = await fabric.open_domain(address=host)
            region = await domain.register(file, anyrdma.Access.REMOTE_READ)
            start = 8 + directory_size(file[:8])
            data = region.remote.sub_region(start)
            directory = parse_directory(file[8:start], data)
            greeting = data.to_bytes() + file[:start]

            async def greet(stream: ByteStream) -> None:
                await stream.send(greeting)
                # The client's READs use this stream's connection, so keep it until the client goes.
                await stream.receive()

            listener = await fabric.listen(host, port, domain=domain)
            port = listener.extra(SocketAttribute.local_port)
            print(f"serving {len(directory)} arrays on {host} port {port}", flush=True)
            task_status.started(port)
            await listener.serve(greet)


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@dataclass(frozen=True)
class Weights:
    """A server's arrays. A late call raises ``TimeoutError``, within ``GRACE`` of its timeout."""

    connection: anyrdma.Connection
    directory: dict[str, Entry]

    async def read(self, name: str, within: float = TIMEOUT) -> NDArray[Any]:
        entry = self.directory[name]
        array = np.empty(entry.shape, entry.dtype)
        with anyio.fail_after(within):
            await self.connection.read_into(array, entry.remote)
        return array

    async def read_pages(self, name: str, rows: ArrayLike, within: float = TIMEOUT) -> NDArray[Any]:
        """Return ``array[rows]``, with one READ for each row."""
        entry, rows = self.directory[name], np.asarray(rows)
        if not entry.shape or rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise TypeError("read_pages needs an array that has rows, and a list of integers")
        if rows.size and not 0 <= rows.min() <= rows.max() < entry.shape[0]:
            raise IndexError(f"rows must be in range({entry.shape[0]})")
        pages = np.empty((len(rows), *entry.shape[1:]), entry.dtype)
        size = pages[:1].nbytes
        offsets = rows.astype(np.int64) * size
        with anyio.fail_after(within):
            await self.connection.read_pages_into(pages, entry.remote, offsets, size)
        return pages


@contextlib.asynccontextmanager
async def open_weights(host: str, port: int, within: float = TIMEOUT) -> AsyncIterator[Weights]:
    async with anyrdma.open_fabric() as fabric:
        with anyio.fail_after(within):
            stream = await fabric.connect(host, port, anyrdma.Options(close_timeout=GRACE))
            receive = BufferedByteReceiveStream(stream).receive_exactly
            data = RemoteMemoryRegion.from_bytes(await receive(RemoteMemoryRegion.SIZE))
            header = await receive(directory_size(await receive(8)))
        yield Weights(stream.extra(anyrdma.RdmaAttribute.connection), parse_directory(header, data))


async def client(host: str, port: int) -> None:
    async with open_weights(host, port) as weights:
        for name in weights.directory:
            array = await weights.read(name)
            print(f"{name}: {array.dtype} {array.shape}, CRC {zlib.crc32(array.data):08x}")
            if array.ndim > 1:
                rows = np.random.default_rng().permutation(len(array))[:4096]
                same = (await weights.read_pages(name, rows)).tobytes() == array[rows].tobytes()
                print(f"{name}: {len(rows)} scattered pages {'match' if same else 'DIFFER'}")


async def both() -> None:
    cache = np.arange(4096 * 1024, dtype="<f4").reshape(4096, 1024)
    fields = {"dtype": "F32", "shape": cache.shape, "data_offsets": [0, cache.nbytes]}
    header = json.dumps({"cache": fields}).encode()
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        file.write(len(header).to_bytes(8, "little") + header + cache.tobytes())
        file.flush()
        async with anyio.create_task_group() as tasks:
            await client("127.0.0.1", await tasks.start(server, "127.0.0.1", 0, Path(file.name)))
            tasks.cancel_scope.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    roles = parser.add_subparsers(dest="role")
    for role in "server", "client":
        subparser = roles.add_parser(role)
        subparser.add_argument("host")
        subparser.add_argument("port", type=int)
        if role == "server":
            subparser.add_argument("file", type=Path)
    arguments = parser.parse_args()

    if arguments.role is None:
        anyio.run(both)
    elif arguments.role == "client":
        anyio.run(client, arguments.host, arguments.port)
    else:
        with contextlib.suppress(KeyboardInterrupt):
            anyio.run(server, arguments.host, arguments.port, arguments.file)


if __name__ == "__main__":
    main()
