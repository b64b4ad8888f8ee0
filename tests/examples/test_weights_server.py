"""examples/weights_server.py: what it serves, and what one end's trouble does to the others."""

import json
import os
import signal
import subprocess
import sys
import time
import zlib
from contextlib import asynccontextmanager, contextmanager, suppress
from types import SimpleNamespace

import anyio
import pytest
from anyio.abc import SocketAttribute
from example_helpers import EXAMPLES, load_example, run_example

import anyrdma

pytestmark = [pytest.mark.anyio, pytest.mark.lengthy]

EXAMPLE = EXAMPLES / "weights_server.py"
PAGES = 2048
# Starting processes is most of what these tests cost, and the loop makes no difference to it.
one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"])

# Posts far more READs than can finish meanwhile, and then sends itself a signal.
DOOMED_CLIENT = """
import os, sys, anyio, anyrdma

async def main(host, port, number):
    async with anyrdma.connect(host, int(port)) as stream:
        remote = anyrdma.RemoteMemoryRegion.from_bytes(await stream.receive())
        connection = stream.extra(anyrdma.RdmaAttribute.connection)
        region = await connection.register(bytearray(remote.length))
        read = anyrdma.ReadWorkRequest(region.scatter(), remote)
        await connection.execute(read)
        pending = await connection.post([read] * int(sys.argv[4]))
        assert not pending.done
        os.kill(os.getpid(), int(number))
        await pending.wait()

anyio.run(main, *sys.argv[1:4])
"""


@pytest.fixture(scope="module")
def np():
    import numpy  # Not at the top, where it would slow every collection in the lab.

    return numpy


@pytest.fixture(scope="module")
def example():
    return load_example("weights_server")


@pytest.fixture
def host(target, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", target.provider)
    return target.host


@pytest.fixture
def source(np, target, tmp_path):
    random = np.random.default_rng(1)
    typed = {
        "odd": ("U8", random.integers(256, size=7, dtype="u1")),  # Misaligns all the rest.
        "cache": ("F32", random.random((PAGES, 2, 16 if target.slow else 512), "f4")),
        "half": ("F16", random.random((3, 5)).astype("f2")),
        "brain": ("BF16", random.integers(2**16, size=9, dtype="u2")),
        "mask": ("BOOL", random.random(11) < 0.5),
        "scalar": ("F64", np.array(2.5)),
        "step": ("I64", np.array([-(2**62)])),
        "no columns": ("I16", np.empty((4, 0), "i2")),
        "no rows": ("I32", np.empty((0, 4), "i4")),
    }
    header, data = {"__metadata__": {"format": "np"}}, b""
    for name, (dtype, array) in typed.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    path = tmp_path / "model.safetensors"
    path.write_bytes(framed(header) + data)
    return SimpleNamespace(path=path, arrays={name: array for name, (_, array) in typed.items()})


def framed(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@asynccontextmanager
async def serving(example, host, source):
    async with anyio.create_task_group() as tasks:
        yield await tasks.start(example.server, host, 0, source.path)
        tasks.cancel_scope.cancel()


@contextmanager
def child(*arguments, **keywords):
    with subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def server_process(host, source, **keywords):
    with child(EXAMPLE, "server", host, 0, source.path, stdout=subprocess.PIPE, **keywords) as one:
        yield one, int(one.stdout.readline().split()[-1])


def fate_of(process):
    """Wait until a child stops or ends, and return the signal that did it."""
    return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_status


def test_runs_both_ends_without_arguments(np):
    crc = zlib.crc32(np.arange(4096 * 1024, dtype="<f4"))
    assert run_example("weights_server")[1:] == [
        f"cache: float32 (4096, 1024), CRC {crc:08x}",
        "cache: 4096 scattered pages match",
    ]


@pytest.mark.host
@pytest.mark.usefixtures("needs_second_process")
def test_runs_as_a_server_and_a_client_until_interrupted(host, source):
    with server_process(host, source, stderr=subprocess.PIPE) as (server, port):
        lines = run_example("weights_server", "client", host, str(port))
        server.send_signal(signal.SIGINT)
        assert server.communicate(timeout=30) == ("", "")
        assert server.returncode == 0
    for name, array in source.arrays.items():
        assert (
            f"{name}: {array.dtype} {array.shape}, CRC {zlib.crc32(array.tobytes()):08x}" in lines
        )
    assert f"cache: {PAGES} scattered pages match" in lines


async def test_arrays_and_scattered_pages_equal_the_source(example, host, source, np):
    rows = np.random.default_rng(2).integers(PAGES, size=PAGES, dtype="i2")
    async with serving(example, host, source) as port, example.open_weights(host, port) as weights:
        assert list(weights.directory) == list(source.arrays)
        for name, array in source.arrays.items():
            assert_same(await weights.read(name), array)
        pinned = weights.connection.statistics().registered_bytes
        for name, wanted in ("cache", rows), ("cache", []), ("odd", [6, 0]), ("no columns", [3]):
            assert_same(await weights.read_pages(name, wanted), source.arrays[name][wanted])
        assert weights.connection.statistics().registered_bytes == pinned


@pytest.mark.host
async def test_bad_rows_are_refused_and_break_nothing(example, host, source):
    async with serving(example, host, source) as port, example.open_weights(host, port) as weights:
        for rows in [-1], [0, PAGES], [2**52]:  # The last one's offset would wrap round to zero.
            with pytest.raises(IndexError, match=rf"range\({PAGES}\)"):
                await weights.read_pages("cache", rows)
        for name, rows in ("cache", [0.5]), ("cache", [True]), ("cache", [[0]]), ("scalar", [0]):
            with pytest.raises(TypeError, match="list of integers"):
                await weights.read_pages(name, rows)
        assert_same(await weights.read("half"), source.arrays["half"])


@one_loop
async def test_a_client_cannot_write(example, host, source):
    async with serving(example, host, source) as port, example.open_weights(host, port) as reader:
        async with example.open_weights(host, port) as writer:

            async def overwrite():
                await writer.connection.write(bytes(8), writer.directory["scalar"].remote)
                await writer.read("scalar")  # On kernel iWARP only this shows the refusal.

            with pytest.raises(anyio.BrokenResourceError):
                await overwrite()
        assert await reader.read("scalar") == 2.5


@one_loop
@pytest.mark.usefixtures("needs_second_process")
async def test_clients_that_die_stop_or_time_out_disturb_no_other(example, host, source, target):
    cache, rows = source.arrays["cache"], range(PAGES - 1, 0, -97)
    over = anyio.Event()

    async def read_throughout(task_status):
        async with example.open_weights(host, port) as weights:
            task_status.started()
            last = False
            while not last:
                last = over.is_set()
                assert_same(await weights.read_pages("cache", rows), cache[rows])
                # Leave the other processes some of the CPU.
                with anyio.move_on_after(0.5 if target.slow else 0.01):
                    await over.wait()
            assert_same(await weights.read("cache"), cache)

    async def time_out_while_reading():
        async def expire():
            while not weights.connection.statistics().sends_posted:
                await anyio.lowlevel.checkpoint()
            scope.deadline = anyio.current_time()

        async with example.open_weights(host, port) as weights, anyio.create_task_group() as tasks:
            with pytest.raises(TimeoutError), anyio.fail_after(None) as scope:  # noqa: PT012
                tasks.start_soon(expire)
                await weights.read_pages("cache", list(range(PAGES)) * 4)

    def doomed(number):
        return child("-c", DOOMED_CLIENT, host, port, int(number), 8 if target.slow else 64)

    with anyio.fail_after(120):
        async with (
            serving(example, host, source) as port,
            anyrdma.connect(host, port),  # This client never reads, speaks or leaves.
            anyio.create_task_group() as readers,
        ):
            for _ in range(2):
                await readers.start(read_throughout)
            with doomed(signal.SIGKILL) as killed, doomed(signal.SIGSTOP) as stopped:
                for process, number in (killed, signal.SIGKILL), (stopped, signal.SIGSTOP):
                    fate = anyio.to_thread.run_sync(fate_of, process, abandon_on_cancel=True)
                    assert await fate == number
                await time_out_while_reading()
                async with example.open_weights(host, port) as newcomer:
                    assert_same(await newcomer.read("cache"), cache)
            over.set()


@contextmanager
def times_out_after(example, seconds):
    start = time.monotonic()
    with pytest.raises(TimeoutError):
        yield
    # Generous, but well short of what the default cancel_timeout would add.
    assert seconds <= time.monotonic() - start < seconds + example.GRACE + 5


@one_loop
@pytest.mark.usefixtures("needs_second_process")
async def test_a_frozen_server_holds_no_call_past_its_deadline(example, host, source, target):
    cache = source.arrays["cache"]
    with server_process(host, source) as (server, port):
        async with example.open_weights(host, port) as one, example.open_weights(host, port) as two:
            server.send_signal(signal.SIGSTOP)
            assert fate_of(server) == signal.SIGSTOP
            if target.provider == "verbs":  # The device answers, with no help from the process.
                assert_same(await one.read("cache"), cache)
                assert_same(await two.read_pages("cache", [5, 3]), cache[[5, 3]])
            else:
                with times_out_after(example, 0.2):
                    await one.read("cache", within=0.2)
                with times_out_after(example, 0.2):
                    await two.read_pages("cache", range(PAGES), within=0.2)
                with pytest.raises(anyio.BrokenResourceError, match="cancel_timeout"):
                    await one.read("scalar")
        with times_out_after(example, 0.2):
            async with example.open_weights(host, port, within=0.2):
                pass
        server.send_signal(signal.SIGCONT)
        async with example.open_weights(host, port) as weights:
            assert await weights.read("scalar") == 2.5


def entry(**changes):
    return framed({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes})


BAD_DIRECTORIES = {
    "too long": ((2**40).to_bytes(8, "little"), "the limit is"),
    "not JSON": (framed(b"{"), "JSONDecodeError"),
    "too deep": (framed(b"[" * 200_000), "RecursionError"),
    "a list": (framed([]), "AttributeError"),
    "objects": (entry(dtype="O"), "KeyError: 'O'"),
    "negative shape": (entry(shape=[-1, -2]), "impossible shape"),
    "fractional shape": (entry(shape=[0.5, 4]), "impossible shape"),
    "huge shape": (entry(shape=[2**40]), "does not match"),
    "past the end": (entry(data_offsets=[4, 12]), "outside the region"),
    "before the start": (entry(data_offsets=[-8, 0]), "outside the region"),
}


@one_loop
@pytest.mark.host
@pytest.mark.parametrize("case", BAD_DIRECTORIES)
async def test_both_ends_refuse_a_bad_directory(example, host, tmp_path, case):
    directory, reason = BAD_DIRECTORIES[case]
    path = tmp_path / "bad.safetensors"
    path.write_bytes(directory + bytes(8))
    with anyio.fail_after(30), pytest.raises(ValueError, match=f"bad directory: .*{reason}"):
        await example.server(host, 0, path)

    async def greet(stream):
        await stream.send(anyrdma.RemoteMemoryRegion(4096, 8, 1).to_bytes() + directory)
        with suppress(anyio.EndOfStream):
            await stream.receive()

    async with anyrdma.listen(host, 0) as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, greet)
        with pytest.raises(ValueError, match=f"bad directory: .*{reason}"):
            async with example.open_weights(host, listener.extra(SocketAttribute.local_port)):
                pass
        tasks.cancel_scope.cancel()
