"""anyrdma.trio, under trio's own checks and wrappers."""

import asyncio
import errno
import os
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

import anyio
import pytest
import trio
import trio.testing
import trio_websocket
from certificates import tls_contexts
from stream_helpers import KIB, MIB, NARROW, noise

import anyrdma.trio
from anyrdma import Options, RdmaAttribute

pytestmark = pytest.mark.trio


def listen(target, **keywords):
    return anyrdma.trio.listen(target.host, 0, provider=target.provider, **keywords)


def connect(target, port, **keywords):
    return anyrdma.trio.connect(target.host, port, provider=target.provider, **keywords)


async def start_server(nursery, target, handler, port=0, **keywords):
    serve = partial(anyrdma.trio.serve, host=target.host, provider=target.provider, **keywords)
    [listener] = await nursery.start(serve, handler, port)
    return listener


@asynccontextmanager
async def background():
    async with trio.open_nursery() as nursery:
        yield nursery
        nursery.cancel_scope.cancel()


async def read_all(stream):
    return b"".join([chunk async for chunk in stream])


async def echo(stream):
    async for chunk in stream:
        await stream.send_all(chunk)


async def assert_echoes(stream):
    await stream.send_all(b"x")
    assert await stream.receive_some() == b"x"


async def test_passes_trios_checks(target):
    async with anyrdma.open_fabric(target.provider) as fabric:
        domain = await fabric.open_domain(address=target.client_host)
        async with listen(target, options=NARROW) as listener, background() as nursery:

            async def hold(task_status):
                async with connect(target, listener.port, options=NARROW, domain=domain) as stream:
                    task_status.started(stream)
                    await trio.sleep_forever()

            async def make():
                return await nursery.start(hold), await listener.accept()

            async def make_clogged():
                pair = await make()
                for stream in pair:
                    await stream.send_all(bytes(NARROW.stream_window))
                return pair

            await trio.testing.check_half_closeable_stream(make, make_clogged)


async def test_they_are_trios_classes_and_know_their_addresses(target):
    async with listen(target) as listener, connect(target, listener.port) as client:
        server = await listener.accept()
        assert isinstance(listener, trio.abc.Listener)
        assert isinstance(client, trio.abc.HalfCloseableStream)
        assert listener.socket.getsockname() == (target.host, listener.port)
        assert client.socket.getpeername() == server.socket.getsockname()
        assert client.socket.getsockname() == server.socket.getpeername()
        assert client.socket.family == trio.socket.AF_INET
        assert client.transport_stream.extra(RdmaAttribute.provider) == target.provider
    for call in client.receive_some, server.receive_some, server.send_eof, listener.accept:
        with pytest.raises(trio.ClosedResourceError):
            await call()
    with trio.testing.assert_checkpoints():
        await server.aclose()


async def test_closing_a_listener_wakes_accept_and_frees_the_port(target):
    async with listen(target) as listener, trio.open_nursery() as nursery:
        nursery.start_soon(trio.aclose_forcefully, listener)
        with pytest.raises(trio.ClosedResourceError):
            await listener.accept()
    with pytest.raises(ConnectionRefusedError):
        async with connect(target, listener.port):
            pass


@pytest.mark.parametrize("size", [5, MIB])
@pytest.mark.parametrize("stops", [False, True], ids=["server goes on", "server is cancelled"])
async def test_a_reply_arrives_though_trio_closes_forcefully_after_the_handler(
    target, size, stops, monkeypatch
):
    # An emulated CPU may need longer than a real one is given.
    monkeypatch.setattr("anyrdma.trio._closing._GRACE", 30)

    async def reply(stream):
        for start in range(0, size, KIB):
            await stream.send_all(data[start : start + KIB])
        if stops:
            nursery.cancel_scope.cancel()

    async def run_server(task_status):
        nonlocal nursery
        async with trio.open_nursery() as nursery:
            task_status.started(await start_server(nursery, target, reply))

    data, nursery = noise(size), None
    async with background() as outer:
        listener = await outer.start(run_server)
        async with connect(target, listener.port) as stream:
            intact = await read_all(stream) == data
    assert intact


async def test_what_a_client_sent_arrives_when_its_block_ends(target):
    async with listen(target) as listener:
        async with connect(target, listener.port) as client:
            for _ in range(100):
                await client.send_all(b"x" * 100)
        assert await read_all(await listener.accept()) == b"x" * 10_000


async def close_after_cancelling(stream, has_begun):
    async with background() as nursery:
        nursery.start_soon(stream.send_all, bytes(MIB))
        await has_begun()
    await trio.aclose_forcefully(stream)


async def close_under_the_sender(stream, has_begun):
    async def send():
        with pytest.raises(trio.ClosedResourceError):
            await stream.send_all(bytes(MIB))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        await has_begun()
        await trio.aclose_forcefully(stream)


async def time_out_in_the_block(stream, has_begun):
    async def expire(scope):
        await has_begun()
        scope.deadline = trio.current_time()

    async def send(nursery):
        async with stream:
            with trio.fail_after(1000) as scope:
                nursery.start_soon(expire, scope)
                await stream.send_all(bytes(MIB))

    async with trio.open_nursery() as nursery:
        with pytest.raises(trio.TooSlowError):
            await send(nursery)


@pytest.mark.parametrize(
    "cut", [close_after_cancelling, close_under_the_sender, time_out_in_the_block]
)
async def test_part_of_a_message_is_no_clean_end(target, cut):
    async with (
        listen(target, options=NARROW) as listener,
        connect(target, listener.port, options=NARROW) as client,
    ):
        await cut(await listener.accept(), partial(client.receive_some, 1))
        with pytest.raises(trio.BrokenResourceError):
            await read_all(client)


async def test_send_eof_makes_a_clean_end_after_a_cancelled_send(target):
    async with listen(target) as listener, connect(target, listener.port) as client:
        server = await listener.accept()
        for _ in range(60):
            await server.send_all(bytes(KIB))
        with trio.move_on_after(0):
            await server.send_all(b"never")
        await server.send_eof()
        await trio.aclose_forcefully(server)
        assert len(await read_all(client)) == 60 * KIB


@pytest.mark.parametrize("error", [KeyError(), anyio.BrokenResourceError(), KeyboardInterrupt()])
async def test_an_exception_aborts_the_stream_and_comes_out_as_itself(target, error):
    async def fail_as_client(listener):
        async with connect(target, listener.port):
            accepted.append(await listener.accept())
            raise error

    async def fail():
        async with listen(target) as listener:
            with pytest.raises(type(error)) as caught:
                await fail_as_client(listener)
            assert caught.value is error
            with pytest.raises(trio.BrokenResourceError) as broken:
                await read_all(accepted[0])
            assert broken.value.__cause__ is not None
            raise error

    accepted = []
    with pytest.raises(type(error)) as caught:
        await fail()
    assert caught.value is error


FROZEN = """
import os, signal, sys, trio, anyrdma.trio

async def main(host, provider, port):
    async with anyrdma.trio.listen(host, 0, provider=provider) as listener:
        async with anyrdma.trio.connect(host, int(port), provider=provider) as stream:
            await stream.send_all(b"%5d" % listener.port)
            await listener.accept()
            os.kill(os.getpid(), signal.SIGSTOP)

trio.run(main, *sys.argv[1:])
"""


@pytest.fixture
def start_frozen_peer(target, needs_second_process):
    """Give a function that starts a peer, which stops once it has a stream each way."""

    def start(port):
        command = [sys.executable, "-c", FROZEN, target.host, target.provider, str(port)]
        peer = stack.enter_context(subprocess.Popen(command))
        stack.callback(peer.kill)
        return peer

    with ExitStack() as stack:
        yield start


@pytest.mark.lengthy
@pytest.mark.parametrize("how", ["aclose", "block", "forcefully"])
@pytest.mark.parametrize("end", ["client", "server"])
async def test_bytes_that_a_frozen_peer_never_takes_are_reported(
    target, start_frozen_peer, end, how, caplog
):
    # The client's forceful close must not wait for the default, of two minutes.
    options = None if (end, how) == ("client", "forcefully") else Options(close_timeout=0.3)

    async def lose_bytes():
        async with listen(target, options=options) as listener:
            peer = start_frozen_peer(listener.port)
            server = await listener.accept()
            async with connect(target, int(await server.receive_some()), options=options) as client:
                await trio.to_thread.run_sync(os.waitpid, peer.pid, os.WUNTRACED)
                stream = client if end == "client" else server
                for _ in range(60):
                    await stream.send_all(bytes(KIB))
                if how == "aclose":
                    with pytest.raises(trio.BrokenResourceError, match="may not have got"):
                        await stream.aclose()
                elif how == "forcefully":
                    await trio.aclose_forcefully(stream)
                # The other stream is here only to carry a port's number.
                await anyio.aclose_forcefully(({client, server} - {stream}).pop().transport_stream)

    if how == "block":
        with pytest.raises(trio.BrokenResourceError, match="may not have got"):
            await lose_bytes()
    else:
        await lose_bytes()
    if how == "forcefully":
        assert "may not have got all that was sent" in caplog.text


async def test_handlers_in_a_nursery_of_their_own_outlive_the_server(target):
    async with trio.open_nursery() as handlers, trio.open_nursery() as clients:

        async def talk(port, task_status):
            async with connect(target, port) as stream:
                await assert_echoes(stream)
                task_status.started()
                await stopped.wait()
                await stream.send_all(b"still there")
                await stream.send_eof()
                assert await read_all(stream) == b"still there"

        stopped = trio.Event()
        async with background() as nursery:
            listener = await start_server(nursery, target, echo, handler_nursery=handlers)
            await clients.start(talk, listener.port)
        with pytest.raises(ConnectionRefusedError):
            async with connect(target, listener.port):
                pass
        stopped.set()


@pytest.mark.parametrize("has_nursery", [False, True])
async def test_serve_raises_what_listening_does(target, has_nursery):
    async with listen(target) as taken, trio.open_nursery() as nursery:
        keywords = {"handler_nursery": nursery} if has_nursery else {}
        with pytest.raises(OSError, match="use") as caught:
            await start_server(nursery, target, echo, taken.port, **keywords)
        assert caught.value.errno == errno.EADDRINUSE
        with pytest.raises(ValueError, match="backlog"):
            await start_server(nursery, target, echo, backlog=-1, **keywords)


async def test_a_handlers_exception_ends_the_server_as_in_trio(target):
    async def fail(stream):
        raise KeyError

    async def run():
        async with trio.open_nursery() as nursery:
            listener = await start_server(nursery, target, fail)
            async with connect(target, listener.port):
                await trio.sleep_forever()

    with pytest.raises(ExceptionGroup) as caught:
        await run()
    # One group is that nursery's, and the other is that of trio.serve_listeners.
    [group] = caught.value.exceptions
    assert [type(error) for error in group.exceptions] == [KeyError]


@pytest.mark.parametrize("https_compatible", [False, True])
async def test_tls_under_serve_listeners(target, https_compatible):
    server_context, client_context = tls_contexts()
    data = noise(200 * KIB)

    async def reply(stream):
        assert await stream.receive_some() == b"ask"
        await stream.send_all(data)
        if not https_compatible:
            await stream.aclose()

    async with listen(target) as listener, background() as nursery:
        secure = trio.SSLListener(listener, server_context, https_compatible=https_compatible)
        await nursery.start(trio.serve_listeners, reply, [secure])
        async with (
            connect(target, listener.port) as plain,
            trio.SSLStream(
                plain,
                client_context,
                server_hostname="localhost",
                https_compatible=https_compatible,
            ) as stream,
        ):
            await stream.send_all(b"ask")
            intact = await read_all(stream) == data
    assert intact


async def echo_messages(request):
    websocket = await request.accept()
    with suppress(trio_websocket.ConnectionClosed):
        while True:
            await websocket.send_message(await websocket.get_message())


async def assert_websocket_echoes(nursery, stream):
    websocket = await trio_websocket.wrap_client_stream(nursery, stream, "localhost", "/")
    for message in "hello", noise(100 * KIB):
        await websocket.send_message(message)
        intact = await websocket.get_message() == message
        assert intact
    await websocket.aclose()
    assert websocket.closed.name == "NORMAL_CLOSURE"
    return websocket


async def test_trio_websocket(target):
    async with listen(target) as listener, background() as nursery:
        await nursery.start(trio_websocket.WebSocketServer(echo_messages, [listener]).run)
        async with connect(target, listener.port) as stream:
            await assert_websocket_echoes(nursery, stream)


async def test_trio_websocket_over_tls(target):
    server_context, client_context = tls_contexts()

    async def handle(plain):
        async with trio.open_nursery() as tasks:
            stream = trio.SSLStream(plain, server_context, server_side=True)
            await echo_messages(await trio_websocket.wrap_server_stream(tasks, stream))

    async with background() as nursery:
        listener = await start_server(nursery, target, handle)
        async with connect(target, listener.port) as plain:
            stream = trio.SSLStream(plain, client_context, server_hostname="localhost")
            websocket = await assert_websocket_echoes(nursery, stream)
            assert websocket.remote.port == listener.port


async def test_mistakes_are_explained():
    with pytest.raises(TypeError, match=r"async with anyrdma\.trio\.connect"):
        await anyrdma.trio.connect("127.0.0.1", 1)

    async def on_asyncio():
        async with anyrdma.trio.listen("127.0.0.1", 0):
            pass

    with pytest.raises(RuntimeError, match="only under trio"):
        await trio.to_thread.run_sync(asyncio.run, on_asyncio())
