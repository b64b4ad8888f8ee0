"""Shapes, metadata, statuses, compression and limits."""

import asyncio
import threading

import anyio
import grpc
import pytest
from anyio.streams.tls import TLSConnectable, TLSListener
from certificates import tls_contexts
from grpc import Compression, StatusCode
from grpc.aio import EOF, Metadata, UsageError
from grpc_adapter.rig import (
    KIB,
    MIB,
    SHAPES,
    Gate,
    assert_works,
    connected,
    echo,
    fails,
    listen,
    make_server,
    responses,
    serving,
    start,
    stub_for,
)

from anyrdma.grpc import open_channel

pytestmark = pytest.mark.anyio


async def test_all_four_shapes_share_a_connection(target):
    async def split(request, context):
        for word in request.split():
            yield word

    async def join(requests, context):
        return b"+".join([request async for request in requests])

    server = make_server(split, "unary_stream")
    server.add_registered_method_handlers("t", {"join": grpc.stream_unary_rpc_method_handler(join)})
    messages = [b"a", b"", bytes(range(256)) * 1200]
    async with serving(server, target) as route, open_channel(route) as channel:
        calls = [
            channel.unary_unary("/t/echo")(messages[2]),
            channel.unary_stream("/t/it")(b"a b"),
            channel.stream_unary("/t/join")(messages),
            channel.stream_stream("/t/each")(iter(messages)),
        ]
        expected = [messages[2:], [b"a", b"b"], [b"+".join(messages)], messages]
        assert [await responses(call) for call in calls] == expected
        assert [await call.code() for call in calls] == [StatusCode.OK] * 4
        assert len(route.streams) == 1


async def test_both_ends_can_read_and_write_by_hand():
    async def shout(requests, context):
        while (request := await context.read()) is not EOF:
            await context.write(request.upper())

    async with stub_for(shout, "stream_stream") as stub:
        call = stub()
        for word in b"a", b"b":
            await call.write(word)
            assert await call.read() == word.upper()
        await call.done_writing()
        await call.done_writing()
        with pytest.raises(asyncio.InvalidStateError):
            await call.write(b"late")
        assert [await call.read(), await call.read()] == [EOF, EOF]
        with pytest.raises(UsageError, match="iterator"):
            await stub([]).write(b"x")


async def test_a_call_can_be_awaited_again_and_reports_its_end():
    ended = []
    async with stub_for(echo) as stub:
        call = stub(bytearray(b"x"))
        call.add_done_callback(lambda call: 1 / 0)
        call.add_done_callback(ended.append)
        assert await call.code() is StatusCode.OK
        assert [await call, await call] == [b"x", b"x"]
        call.add_done_callback(ended.append)
        assert ended == [call, call]
        assert not call.cancel()


@pytest.mark.parametrize("kind", [tuple, lambda pairs: Metadata(*pairs)], ids=["tuple", "class"])
async def test_metadata_travels_both_ways(kind):
    pairs = [("k", "one"), ("k", "two, three"), ("b-bin", bytes(range(256))), ("e-bin", b"")]

    async def reflect(request, context):
        sent = [(m.key, m.value) for m in context.invocation_metadata() if m.key != "user-agent"]
        await context.send_initial_metadata(kind(sent))
        context.set_trailing_metadata(kind(sent[2:]))
        return b""

    async with stub_for(reflect) as stub:
        call = stub(b"", metadata=kind(pairs))
        assert list(await call.initial_metadata()) == pairs
        assert list(await call.trailing_metadata()) == pairs[2:]


@pytest.mark.parametrize("how", ["abort", "set_code", "caught"])
async def test_a_status_follows_the_messages_sent_before_it(how):
    details, trailing = " 100% nö\n", [("why-bin", b"\0")]

    async def refuse(request, context):
        yield b"first"
        if how == "set_code":
            context.set_code(StatusCode.NOT_FOUND)
            context.set_details(details)
            context.set_trailing_metadata(trailing)
            return
        try:
            await context.abort(StatusCode.NOT_FOUND, details, trailing)
        except grpc.aio.AbortError:
            if how == "abort":
                raise

    async with stub_for(refuse, "unary_stream") as stub:
        call = stub(b"")
        assert await call.details() == details
        assert await call.read() == b"first"
        with fails("NOT_FOUND", details) as caught:
            await call.read()
        assert list(caught.value.trailing_metadata()) == trailing


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("threaded", [False, True])
async def test_a_servicers_exception_fails_its_own_call_alone(shape, threaded, caplog):
    def broken(request, context):
        raise KeyError("oops")

    async def broken_async(request, context):
        broken(request, context)

    async with connected(make_server(broken if threaded else broken_async, shape)) as channel:
        other = channel.stream_stream("/t/each")()
        with fails("UNKNOWN", "oops"):
            await responses(start(getattr(channel, shape)("/t/it"), shape))
        await other.write(b"alive")
        assert await other.read() == b"alive"
    assert "KeyError: 'oops'" in caplog.text


async def test_messages_that_cannot_be_parsed_fail_their_call():
    server = make_server()
    server.add_registered_method_handlers(
        "t", {"int": grpc.unary_unary_rpc_method_handler(echo, int, b"%d".__mod__)}
    )
    async with connected(server) as channel:
        assert await channel.unary_unary("/t/int", str.encode, int)("07") == 7
        with fails("INTERNAL", "request could not be parsed"):
            await channel.unary_unary("/t/int")(b"x")
        with fails("INTERNAL", "response could not be parsed"):
            await channel.unary_unary("/t/echo", None, int)(b"x")


async def test_a_failing_request_iterator_cancels_its_call(caplog):
    gate = Gate()

    async def requests():
        yield b"x"
        await gate.entered.wait()
        raise KeyError("oops")

    async with stub_for(gate.method, "stream_unary") as stub:
        with fails("CANCELLED", "oops"):
            await stub(requests())
        await gate.assert_cancelled()
    assert "KeyError: 'oops'" in caplog.text


async def test_methods_that_are_not_async_run_in_threads():
    def double(requests, context):
        assert threading.current_thread() is not threading.main_thread()
        assert context.is_active()
        assert 0 < context.time_remaining() < 51
        context.send_initial_metadata([("k", "v")])
        for request in requests:
            yield request * 2
        context.abort(StatusCode.ABORTED, "enough")

    async with stub_for(double, "stream_stream") as stub:
        call = stub([b"a", b"b"], timeout=50)
        assert [await call.read(), await call.read()] == [b"aa", b"bb"]
        with fails("ABORTED", "enough") as caught:
            await call.read()
        assert caught.value.initial_metadata()["k"] == "v"


async def test_stop_iteration_in_a_thread_fails_only_the_call():
    async with stub_for(lambda requests, context: next(requests), "stream_unary") as stub:
        with fails("UNKNOWN"):
            await stub([])


async def test_interceptors_run_in_order_and_can_refuse():
    seen = []

    async def deny(request, context):
        await context.abort(StatusCode.UNAUTHENTICATED, "who?")

    class Guard(grpc.aio.ServerInterceptor):
        def __init__(self, key):
            self.key = key

        async def intercept_service(self, continuation, details):
            seen.append((self.key, details.method))
            if self.key in dict(details.invocation_metadata):
                return await continuation(details)
            return grpc.unary_unary_rpc_method_handler(deny)

    async with connected(make_server(interceptors=[Guard("a"), Guard("b")])) as channel:
        stub = channel.unary_unary("/t/it")
        assert await stub(b"x", metadata=[("a", ""), ("b", "")]) == b"x"
        with fails("UNAUTHENTICATED", "who?"):
            await stub(b"x")
    assert seen == [("a", "/t/it"), ("b", "/t/it"), ("a", "/t/it")]


async def test_generic_handlers_are_asked_about_other_methods():
    server = make_server()
    handlers = {"m": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("g", handlers)])
    async with connected(server) as channel:
        assert await channel.unary_unary("/g/m")(b"x") == b"x"
        with fails("UNIMPLEMENTED"):
            await channel.unary_unary("/g/other")(b"x")


@pytest.mark.parametrize("compression", [Compression.Gzip, Compression.Deflate])
async def test_compression_shrinks_both_directions(compression):
    sizes = []

    class Metered(anyio.abc.ByteStream):
        async def connect(self):
            self.inner = await route.connect()
            return self

        async def send(self, data):
            sizes.append(len(data))
            await self.inner.send(data)

        async def receive(self, max_bytes=65536):
            sizes.append(len(data := await self.inner.receive(max_bytes)))
            return data

        async def send_eof(self):
            await self.inner.send_eof()

        async def aclose(self):
            await self.inner.aclose()

    async with (
        serving(make_server(compression=compression)) as route,
        open_channel(Metered(), compression=compression) as channel,
    ):
        assert await channel.unary_unary("/t/it")(bytes(MIB)) == bytes(MIB)
    assert sum(sizes) < 20 * KIB


@pytest.mark.parametrize("side", ["client", "server"])
@pytest.mark.parametrize("limit", ["max_send_message_length", "max_receive_message_length"])
async def test_message_limits_are_exact(side, limit):
    options = {"client": {limit: 100}} if side == "client" else {limit: 100}
    async with stub_for(echo, **options) as stub:
        assert await stub(bytes(100)) == bytes(100)
        with fails("RESOURCE_EXHAUSTED", limit):
            await stub(bytes(101))


async def test_the_status_of_an_oversized_response_needs_no_await_of_the_call():
    async with stub_for(echo, max_receive_message_length=None) as stub:
        assert await stub(bytes(5 * MIB)).code() is StatusCode.RESOURCE_EXHAUSTED


async def test_oversized_metadata_and_details_fail_only_their_call():
    async def ramble(request, context):
        await context.abort(StatusCode.ABORTED, "x" * 70_000)

    async with stub_for(ramble) as stub:
        for metadata in [("k", "x" * 70_000)], None:
            with fails("RESOURCE_EXHAUSTED", "peer's limit"):
                await stub(b"", metadata=metadata)


async def test_calls_beyond_the_stream_limit_wait_their_turn():
    running, most = set(), []

    async def count(request, context):
        running.add(request)
        most.append(len(running))
        await anyio.lowlevel.checkpoint()
        running.remove(request)
        return request

    requests = [b"%d" % number for number in range(200)]
    async with stub_for(count, max_concurrent_streams=7) as stub:
        calls = [stub(request) for request in requests]
        assert [await call for call in calls] == requests
    assert 1 < max(most) <= 7


async def test_calls_beyond_the_servers_limit_are_refused():
    gate = Gate()
    async with stub_for(gate.method, maximum_concurrent_rpcs=1) as stub:
        first = stub(b"")
        await gate.entered.wait()
        with fails("RESOURCE_EXHAUSTED", "maximum_concurrent_rpcs"):
            await stub(b"")
        gate.opened.set()
        assert await first == b"through"


async def test_a_slow_reader_stalls_only_its_own_call(target):
    taken = 0

    def requests():
        nonlocal taken
        for taken in range(1, 41):
            yield bytes([taken]) * 32 * KIB

    async with connected(make_server(window=64 * KIB), target, window=64 * KIB) as channel:
        call = channel.stream_stream("/t/each")(requests())
        for _ in range(10 if target.slow else 100):
            await assert_works(channel)
        # Each direction holds a window, a message that is arriving and what a writer may queue.
        assert 0 < taken <= 16
        assert [response[0] async for response in call] == list(range(1, 41))


async def test_a_message_may_be_longer_than_the_window():
    message = bytes(range(251)) * 9000
    async with stub_for(echo, client={"window": 64 * KIB}, window=64 * KIB) as stub:
        assert await stub(message) == message


async def test_tls_tells_the_servicer_who_calls():
    async def identify(request, context):
        assert context.peer().startswith("ipv4:127.0.0.1:")
        return context.peer_identities()[0]

    server_context, client_context = tls_contexts(mutual=True, alpn=["h2"])
    server = make_server(identify)
    listener, route = await listen()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve, TLSListener(listener, server_context))
        secure = TLSConnectable(route, hostname="localhost", ssl_context=client_context)
        async with open_channel(secure) as channel:
            assert await channel.unary_unary("/t/it")(b"") == b"client.test"
        await server.stop()
