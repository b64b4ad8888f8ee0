"""Whole lives of event loops. Each runs over RDMA and over asyncio's own TCP."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import anyrdma.asyncio

pytestmark = pytest.mark.host

HOST = "127.0.0.1"


@pytest.fixture(params=[asyncio, anyrdma.asyncio], ids=["tcp", "rdma"])
def api(request, monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", "soft")
    return request.param


@pytest.fixture(params=["asyncio", "uvloop"])
def runner(request):
    reports = []
    with asyncio.Runner(loop_factory=__import__(request.param).new_event_loop) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: reports.append(context))
        yield runner
    assert not reports


async def connected(api, handler):
    server = await api.start_server(handler, HOST, 0)
    return server, *await api.open_connection(*server.sockets[0].getsockname())


def test_cancelling_every_task_leaves_time_for_a_farewell(api, runner):
    async def handler(reader, writer):
        try:
            writer.write(b"hello\n")
            await reader.read()
        except asyncio.CancelledError:
            writer.write(b"farewell")
            await writer.drain()
            writer.close()

    async def main():
        server, reader, writer = await connected(api, handler)
        await reader.readline()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        assert [task.get_coro().__name__ for task in others] == ["handler"]
        for task in others:
            task.cancel()
        await asyncio.wait(others)
        assert await reader.read() == b"farewell"
        assert server.is_serving()
        writer.close()
        server.close()

    runner.run(main())


def test_calls_work_between_two_runs_of_the_loop(api, runner):
    accepted = asyncio.Queue()
    server, reader, writer = runner.run(connected(api, lambda *ends: accepted.put_nowait(ends)))
    address = server.sockets[0].getsockname()
    peer_reader, peer = runner.run(accepted.get())
    server.close()
    assert not server.is_serving()

    for _ in range(200):
        writer.write(b"x" * 100)
    writer.write_eof()
    peer.transport.pause_reading()
    peer.transport.resume_reading()
    assert runner.run(peer_reader.read()) == b"x" * 20_000
    peer.write(b"bye")
    peer.transport.abort()
    assert runner.run(reader.readexactly(3)) == b"bye"
    writer.close()
    runner.run(peer.wait_closed())
    runner.run(server.wait_closed())
    runner.run(api.start_server(print, *address)).close()


def test_a_callback_can_close_a_server_and_that_frees_the_port(api, runner):
    async def main():
        server = await api.start_server(print, HOST, 0)
        address = server.sockets[0].getsockname()
        asyncio.get_running_loop().call_soon(server.close)
        await asyncio.sleep(0)
        (await api.start_server(print, *address)).close()

    runner.run(main())


def test_a_close_that_is_not_awaited_outlasts_the_program(api):
    address, finished = Future(), threading.Event()

    async def receive():
        accepted = asyncio.Queue()
        async with await api.start_server(lambda *e: accepted.put_nowait(e), HOST, 0) as server:
            address.set_result(server.sockets[0].getsockname())
            reader, writer = await accepted.get()
            await asyncio.to_thread(finished.wait, 30)
            with closing(writer):
                return await reader.read()

    async def send():
        _, writer = await api.open_connection(*address.result(30))
        writer.write(bytes(30_000))
        writer.close()

    with ThreadPoolExecutor(1) as threads:
        received = threads.submit(asyncio.run, receive())
        try:
            asyncio.run(send())
        finally:
            finished.set()
        assert received.result(30) == bytes(30_000)


SENDER = """
import asyncio, multiprocessing, sys, threading, {api} as api
sync = open(0, closefd=False)
async def main():
    _, writer = await api.open_connection("127.0.0.1", int(sys.argv[1]))
    sync.readline()
    for _ in range(100):
        writer.write(bytes(100))
        await writer.drain()
    {ending}
    print(flush=True)
    return writer
def by_hand(main):
    return asyncio.new_event_loop().run_until_complete(main)
def then_failing(main):
    sys.excepthook = lambda *_: None
    return by_hand(main), 1 / 0
def on_a_thread(main):
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(main, loop).result()
def in_a_child(main):
    (child := multiprocessing.get_context("fork").Process(target=by_hand, args=[main])).start()
    child.join(), main.close()
writer = {run}(main())
"""


@pytest.mark.parametrize(
    ("run", "ending"),
    [
        ("asyncio.run", "writer.close()"),
        ("asyncio.run", "pass"),
        ("by_hand", "writer.close()"),
        ("then_failing", "writer.close()"),
        ("on_a_thread", "writer.close()"),
        ("in_a_child", "writer.close()"),
    ],
)
def test_a_busy_reader_gets_all_from_a_program_that_ends(api, run, ending):
    async def main():
        accepted = asyncio.Queue()
        async with await api.start_server(lambda *e: accepted.put_nowait(e), HOST, 0) as server:
            program = SENDER.format(api=api.__name__, run=run, ending=ending)
            command = [sys.executable, "-c", program, str(server.sockets[0].getsockname()[1])]
            pipe = subprocess.PIPE
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as sender:  # noqa: ASYNC220
                reader, writer = await accepted.get()
                # This loop is now blocked, while the sender ends.
                sender.stdin.write(b"\n")
                sender.stdout.readline()
                with suppress(subprocess.TimeoutExpired):
                    sender.wait(1.3)
                with closing(writer):
                    assert await reader.read() == bytes(10_000)
                assert await asyncio.to_thread(sender.wait, 30) == (run == "then_failing")

    asyncio.run(main())


def test_a_generator_that_the_loops_end_closes_can_still_write(api, runner):
    async def lines(port):
        _, writer = await api.open_connection(HOST, port)
        try:
            yield
        finally:
            await asyncio.sleep(0)
            writer.write(b"farewell")
            writer.close()
            await writer.wait_closed()

    async def start(port):
        await anext(generator := lines(port))
        return generator

    async def main():
        accepted, factory = asyncio.Queue(), type(asyncio.get_running_loop())

        def run(port):
            with asyncio.Runner(loop_factory=factory) as other:
                return other.run(start(port))

        async with await api.start_server(lambda *e: accepted.put_nowait(e), HOST, 0) as server:
            await asyncio.to_thread(run, server.sockets[0].getsockname()[1])
            reader, writer = await accepted.get()
            with closing(writer):
                assert await reader.read() == b"farewell"

    runner.run(main())


def test_an_exception_leaves_a_servers_block_although_a_frozen_client_has_data_coming(monkeypatch):
    monkeypatch.setenv("ANYRDMA_PROVIDER", "soft")
    is_frozen, thawed = threading.Event(), threading.Event()

    async def client(address):
        _, writer = await anyrdma.asyncio.open_connection(*address)
        is_frozen.set()
        has_thawed = thawed.wait(30)
        writer.transport.abort()
        return has_thawed

    async def main():
        accepted = asyncio.Queue()
        server = await anyrdma.asyncio.start_server(lambda *e: accepted.put_nowait(e), HOST, 0)
        frozen = threads.submit(asyncio.run, client(server.sockets[0].getsockname()))
        with suppress(KeyError):
            async with server:
                _, writer = await accepted.get()
                assert await asyncio.to_thread(is_frozen.wait, 30)
                writer.write(b"hello")
                writer.close()
                raise KeyError
        thawed.set()
        return frozen

    with ThreadPoolExecutor(1) as threads:
        assert asyncio.run(main()).result()


@pytest.mark.parametrize("size", [150_000, 1_000_000], ids=["drained", "paused"])
def test_an_exception_in_a_servers_block_takes_nothing_from_a_busy_client(monkeypatch, size):
    monkeypatch.setenv("ANYRDMA_PROVIDER", "soft")
    is_busy, has_left = threading.Event(), threading.Event()

    async def client(address):
        reader, writer = await anyrdma.asyncio.open_connection(*address)
        is_busy.set()
        assert has_left.wait(30)
        with closing(writer):
            return await reader.read()

    async def main():
        accepted = asyncio.Queue()
        server = await anyrdma.asyncio.start_server(lambda *e: accepted.put_nowait(e), HOST, 0)
        busy = threads.submit(asyncio.run, client(server.sockets[0].getsockname()))
        with suppress(KeyError):
            async with server:
                _, writer = await accepted.get()
                assert await asyncio.to_thread(is_busy.wait, 30)
                writer.write(bytes(size))
                writer.close()
                raise KeyError
        has_left.set()
        return busy

    with ThreadPoolExecutor(1) as threads:
        assert asyncio.run(main()).result() == bytes(size)


def output_of(program):
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


WRAPPING_TASKS = """
import asyncio, {api} as api
async def traced(coroutine):
    return await coroutine
async def main():
    # Tracing libraries do this, so that all tasks have coroutines of one type.
    loop = asyncio.get_running_loop()
    loop.set_task_factory(lambda loop, each, **more: asyncio.Task(traced(each), loop=loop, **more))
    server = await api.start_server(lambda _, writer: kept.append(writer), "127.0.0.1", 0)
    _, writer = await api.open_connection(*server.sockets[0].getsockname())
    kept.append(generator := with_a_trailer(writer))
    await anext(generator)
async def with_a_trailer(writer):
    try:
        yield
    finally:
        await asyncio.sleep(0.05)
        writer.write(b"trailer")
        await writer.drain()
        print("done")
kept = []
asyncio.run(main())
"""


def test_a_loop_whose_tasks_are_wrapped_shuts_down_after_its_generators(api):
    assert output_of(WRAPPING_TASKS.format(api=api.__name__)) == "done\n"


TWO_LOOPS = """
import asyncio, multiprocessing, threading, {api} as api
kept = []
def program():
    other = asyncio.new_event_loop()
    (thread := threading.Thread(target=other.run_forever, daemon=True)).start()
    starting = api.start_server(lambda _, w: (kept.append(w), w.write(b"hi")), "127.0.0.1", 0)
    server = asyncio.run_coroutine_threadsafe(starting, other).result()
    loop = asyncio.new_event_loop()
    reader, writer = loop.run_until_complete(api.open_connection(*server.sockets[0].getsockname()))
    kept.append(writer)
    print(loop.run_until_complete(reader.readexactly(2)).decode())
    if {stops}:
        other.call_soon_threadsafe(other.stop)
        thread.join()
{start}
"""


@pytest.mark.parametrize("stops", [False, True], ids=["running", "stopped"])
@pytest.mark.parametrize(
    "start",
    ["program()", "multiprocessing.get_context('fork').Process(target=program).start()"],
    ids=["main", "child"],
)
def test_a_program_ends_with_a_connection_between_two_of_its_loops(api, stops, start):
    assert output_of(TWO_LOOPS.format(api=api.__name__, stops=stops, start=start)) == "hi\n"


READING_AT_EXIT = """
import asyncio, threading, {api} as api
loop, is_reading = asyncio.new_event_loop(), threading.Event()
async def handle(reader, writer):
    kept.append(asyncio.current_task())
    loop.call_soon(is_reading.set)
    print("the whole upload is", await reader.read(), flush=True)
kept = [server := loop.run_until_complete(api.start_server(handle, "127.0.0.1", 0))]
print(server.sockets[0].getsockname()[1], flush=True)
threading.Thread(target=loop.run_forever, daemon=True).start()
is_reading.wait(30)
"""


def test_a_programs_end_gives_its_readers_no_end_of_file(api):
    async def upload_a_part(port):
        reader, writer = await api.open_connection("127.0.0.1", port)
        with closing(writer), suppress(ConnectionError):
            writer.write(b"a part")
            await reader.read()

    command = [sys.executable, "-c", READING_AT_EXIT.format(api=api.__name__)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        asyncio.run(upload_a_part(int(child.stdout.readline())))
        assert child.stdout.read() == b""


OLDER_HANDLER = """
import asyncio, atexit
async def finish():
    try:
        {step}
    except ConnectionAbortedError as error:
        print(error)
atexit.register(lambda: loop.run_until_complete(finish()))
import {api} as api
loop, kept = asyncio.new_event_loop(), []
server = loop.run_until_complete(api.start_server(lambda _, w: kept.append(w), "127.0.0.1", 0))
reader, writer = loop.run_until_complete(api.open_connection(*server.sockets[0].getsockname()))
"""


def test_an_older_exit_handler_can_close_a_connection(api):
    step = "writer.close(); await writer.wait_closed(); print('closed')"
    assert output_of(OLDER_HANDLER.format(api=api.__name__, step=step)) == "closed\n"


def test_an_older_exit_handler_that_reads_gets_an_error():
    program = OLDER_HANDLER.format(api="anyrdma.asyncio", step="await reader.read()")
    assert output_of(program) == "the program is ending\n"


FORKING = """
import asyncio, os, sys, {api} as api
loop, kept = asyncio.new_event_loop(), []
server = loop.run_until_complete(api.start_server(lambda _, w: kept.append(w), "127.0.0.1", 0))
kept += loop.run_until_complete(api.open_connection(*server.sockets[0].getsockname()))
loop.call_soon(print, "once")
if not os.fork():
    sys.exit()
os.wait()
loop.run_until_complete(asyncio.sleep(0))
"""


def test_a_forked_child_does_not_run_its_parents_loop_as_it_ends(api):
    assert output_of(FORKING.format(api=api.__name__)) == "once\n"


WITHOUT_A_RUNNER = """
import asyncio, {api} as api
for _ in range(2):
    loop = asyncio.new_event_loop()
    writers = []
    server = loop.run_until_complete(
        api.start_server(lambda _, writer: writers.append(writer), "127.0.0.1", 0))
    _, writer = loop.run_until_complete(api.open_connection(*server.sockets[0].getsockname()))
    while not writers:
        loop.run_until_complete(asyncio.sleep(0))
    writer.close()
    writers[0].transport.abort()
    {ending}
print("done")
"""


@pytest.mark.parametrize(
    "ending", ["server.close(); loop.close()", "loop.close(); server.close()", "pass"]
)
def test_a_loop_can_be_left_without_shutting_it_down(api, ending):
    assert output_of(WITHOUT_A_RUNNER.format(api=api.__name__, ending=ending)) == "done\n"
