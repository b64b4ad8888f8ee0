"""The client's side of gRPC's interoperability cases. Both kinds of channel run them.

They follow doc/interop-test-descriptions.md in grpc/grpc, as far as grpc.aio's API goes. A
servicer cannot see whether a request was compressed, so the probes for that are left out and
FLAGS is checked on the wire. A client chooses compression by the call, not by the message, so
client_compressed_streaming makes a call of each kind. cacheable_unary needs a caching proxy.
"""

from contextlib import contextmanager
from importlib import import_module

import anyio
from grpc import ChannelConnectivity, Compression, StatusCode
from grpc.aio import EOF, AioRpcError

REQUEST_SIZES = 27182, 8, 1828, 45904
RESPONSE_SIZES = 31415, 9, 2653, 58979
CASES = {}
#: The compression flags of a case's requests, and of its responses. All others are 0.
FLAGS = {
    "client_compressed_unary": ([1, 0], [0, 0]),
    "server_compressed_unary": ([0, 0], [1, 0]),
    "client_compressed_streaming": ([1, 1, 0, 0], [0, 0]),
    "server_compressed_streaming": ([0], [1, 0]),
    "deflate_unary": ([1], [0]),
}


class Client:
    """What a case is given. `reopen` opens another channel, and `repeats` scales the long cases."""

    def __init__(self, channel, reopen, repeats):
        # These exist only once the tests are running.
        self.pb, self.rpc = import_module("interop_pb2"), import_module("interop_pb2_grpc")
        self.channel, self.reopen, self.repeats = channel, reopen, repeats
        self.stub = self.rpc.TestServiceStub(channel)

    def large(self, **fields):
        return self.pb.SimpleRequest(response_size=314159, payload=zeros(271828), **fields)

    def duplex(self, sent, wanted):
        return self.pb.StreamingOutputCallRequest(
            payload=zeros(sent), response_parameters=[{"size": wanted}]
        )

    async def exchange(self, call, sent=27182, wanted=31415):
        await call.write(self.duplex(sent, wanted))
        assert_zeros([await call.read()], wanted)


def case(function):
    CASES[function.__name__] = function
    return function


def zeros(size):
    return {"body": bytes(size)}


def assert_zeros(responses, *sizes):
    assert [len(response.payload.body) for response in responses] == list(sizes)
    assert all(r.payload.body == bytes(n) for r, n in zip(responses, sizes, strict=True))


async def assert_ends_well(call):
    await call.done_writing()
    assert await call.read() is EOF
    assert await call.code() is StatusCode.OK


@contextmanager
def fails_with(code, details=None):
    try:
        yield
    except AioRpcError as error:
        outcome = error.code(), error.details()
    else:
        outcome = StatusCode.OK, ""
    assert outcome[0] is code, outcome
    assert details in (None, outcome[1]), outcome


@case
async def empty_unary(client):
    assert await client.stub.EmptyCall(client.pb.Empty()) == client.pb.Empty()


@case
async def large_unary(client):
    assert_zeros([await client.stub.UnaryCall(client.large())], 314159)


@case
async def client_compressed_unary(client):
    for compression in Compression.Gzip, None:
        request = client.large(expect_compressed={"value": bool(compression)})
        assert_zeros([await client.stub.UnaryCall(request, compression=compression)], 314159)


@case
async def server_compressed_unary(client):
    for compressed in True, False:
        request = client.large(response_compressed={"value": compressed})
        assert_zeros([await client.stub.UnaryCall(request)], 314159)


@case
async def deflate_unary(client):
    """Not on the list, which leaves the algorithm open."""
    response = await client.stub.UnaryCall(client.large(), compression=Compression.Deflate)
    assert_zeros([response], 314159)


@case
async def client_streaming(client):
    requests = [client.pb.StreamingInputCallRequest(payload=zeros(n)) for n in REQUEST_SIZES]
    assert (await client.stub.StreamingInputCall(requests)).aggregated_payload_size == 74922


@case
async def client_compressed_streaming(client):
    for compression in Compression.Gzip, None:
        call = client.stub.StreamingInputCall(compression=compression)
        expected = {"value": bool(compression)}
        for size in 27182, 45904:
            await call.write(
                client.pb.StreamingInputCallRequest(payload=zeros(size), expect_compressed=expected)
            )
        await call.done_writing()
        assert (await call).aggregated_payload_size == 73086


@case
async def server_streaming(client):
    wanted = [{"size": size} for size in RESPONSE_SIZES]
    request = client.pb.StreamingOutputCallRequest(response_parameters=wanted)
    assert_zeros([r async for r in client.stub.StreamingOutputCall(request)], *RESPONSE_SIZES)


@case
async def server_compressed_streaming(client):
    wanted = [
        {"size": 31415, "compressed": {"value": True}},
        {"size": 92653, "compressed": {"value": False}},
    ]
    request = client.pb.StreamingOutputCallRequest(response_parameters=wanted)
    assert_zeros([r async for r in client.stub.StreamingOutputCall(request)], 31415, 92653)


@case
async def ping_pong(client):
    call = client.stub.FullDuplexCall()
    for sent, wanted in zip(REQUEST_SIZES, RESPONSE_SIZES, strict=True):
        await client.exchange(call, sent, wanted)
    await assert_ends_well(call)


@case
async def empty_stream(client):
    await assert_ends_well(client.stub.FullDuplexCall())


@case
async def custom_metadata(client):
    initial = "x-grpc-test-echo-initial", "test_initial_metadata_value"
    trailing = "x-grpc-test-echo-trailing-bin", b"\xab\xab\xab"
    unary = client.stub.UnaryCall(client.large(), metadata=(initial, trailing))
    assert_zeros([await unary], 314159)
    duplex = client.stub.FullDuplexCall(metadata=(initial, trailing))
    await client.exchange(duplex, 271828, 314159)
    await assert_ends_well(duplex)
    for call in unary, duplex:
        assert list(await call.initial_metadata()) == [initial]
        assert list(await call.trailing_metadata()) == [trailing]


@case
async def status_code_and_message(client):
    status = {"code": 2, "message": "test status message"}
    with fails_with(StatusCode.UNKNOWN, status["message"]):
        await client.stub.UnaryCall(client.pb.SimpleRequest(response_status=status))
    call = client.stub.FullDuplexCall()
    with fails_with(StatusCode.UNKNOWN, status["message"]):
        await call.write(client.pb.StreamingOutputCallRequest(response_status=status))
        await call.done_writing()
        await call.read()


@case
async def special_status_message(client):
    message = "\t\ntest with whitespace\r\nand Unicode BMP \u263a and non-BMP \U0001f608\t\n"
    request = client.pb.SimpleRequest(response_status={"code": 2, "message": message})
    with fails_with(StatusCode.UNKNOWN, message):
        await client.stub.UnaryCall(request)


@case
async def unimplemented_method(client):
    with fails_with(StatusCode.UNIMPLEMENTED):
        await client.stub.UnimplementedCall(client.pb.Empty())


@case
async def unimplemented_service(client):
    stub = client.rpc.UnimplementedServiceStub(client.channel)
    with fails_with(StatusCode.UNIMPLEMENTED):
        await stub.UnimplementedCall(client.pb.Empty())


@case
async def cancel_after_begin(client):
    call = client.stub.StreamingInputCall()
    await call.wait_for_connection()
    assert call.cancel()
    assert await call.code() is StatusCode.CANCELLED
    await empty_unary(client)


@case
async def cancel_after_first_response(client):
    call = client.stub.FullDuplexCall()
    await client.exchange(call)
    assert call.cancel()
    assert await call.code() is StatusCode.CANCELLED
    await empty_unary(client)


@case
async def timeout_on_sleeping_server(client):
    await client.channel.channel_ready()
    call = client.stub.FullDuplexCall(timeout=0.001)
    # No request is written: grpcio reports INTERNAL if its write races with the deadline.
    assert await call.code() is StatusCode.DEADLINE_EXCEEDED, await call.details()
    await empty_unary(client)


@case
async def concurrent_large_unary(client):
    async with anyio.create_task_group() as tasks:
        for _ in range(client.repeats):
            tasks.start_soon(large_unary, client)


@case
async def rpc_soak(client):
    for _ in range(max(2, client.repeats // 10)):
        await large_unary(client)


@case
async def channel_soak(client):
    for _ in range(max(2, client.repeats // 10)):
        async with client.reopen() as channel:
            await large_unary(Client(channel, client.reopen, client.repeats))


async def mutual_authentication(client):
    response = await client.stub.UnaryCall(client.pb.SimpleRequest(fill_username=True))
    assert response.username == "ssl x509_subject_alternative_name client.test", response


async def refusal(client):
    with fails_with(StatusCode.UNAVAILABLE):
        await empty_unary(client)


# Each of these yields where it is the server's turn.


async def graceful_restart(client):
    call = client.stub.FullDuplexCall()
    await client.exchange(call)
    yield "begin to stop"
    await client.channel.wait_for_state_change(ChannelConnectivity.READY)
    await refusal(client)
    await client.exchange(call)
    await assert_ends_well(call)
    yield "restart"
    response = await client.stub.UnaryCall(client.large(), wait_for_ready=True)
    assert_zeros([response], 314159)


async def outstayed_grace(client):
    call = client.stub.FullDuplexCall()
    await client.exchange(call)
    yield "stop"
    with fails_with(StatusCode.UNAVAILABLE):
        await call.read()
