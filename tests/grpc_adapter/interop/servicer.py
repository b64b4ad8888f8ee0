"""The interoperability service, written for grpc.aio. Both kinds of server run it."""

import grpc
import interop_pb2 as pb
import interop_pb2_grpc as rpc

CODES = {code.value[0]: code for code in grpc.StatusCode}


async def echo_metadata(context):
    received = [tuple(pair) for pair in context.invocation_metadata()]
    await context.send_initial_metadata([p for p in received if p[0] == "x-grpc-test-echo-initial"])
    context.set_trailing_metadata([p for p in received if p[0] == "x-grpc-test-echo-trailing-bin"])


async def echo_status(request, context):
    if status := request.response_status.code:
        await context.abort(CODES[status], request.response_status.message)


def username(context):
    key = context.peer_identity_key()
    (identity,) = context.peer_identities()
    facts = context.auth_context()
    assert list(facts[key]) == [identity]
    return f"{facts['transport_security_type'][0].decode()} {key} {identity.decode()}"


class Servicer(rpc.TestServiceServicer):
    async def EmptyCall(self, request, context):
        return pb.Empty()

    async def UnaryCall(self, request, context):
        await echo_status(request, context)
        if request.response_compressed.value:
            context.set_compression(grpc.Compression.Gzip)
        await echo_metadata(context)
        return pb.SimpleResponse(
            payload={"body": bytes(request.response_size)},
            username=username(context) if request.fill_username else "",
        )

    async def StreamingInputCall(self, request_iterator, context):
        sizes = [len(request.payload.body) async for request in request_iterator]
        return pb.StreamingInputCallResponse(aggregated_payload_size=sum(sizes))

    async def StreamingOutputCall(self, request, context):
        if any(wanted.compressed.value for wanted in request.response_parameters):
            context.set_compression(grpc.Compression.Gzip)
        await echo_metadata(context)
        for wanted in request.response_parameters:
            if not wanted.compressed.value:
                context.disable_next_message_compression()
            await context.write(
                pb.StreamingOutputCallResponse(payload={"body": bytes(wanted.size)})
            )

    async def FullDuplexCall(self, request_iterator, context):
        await echo_metadata(context)
        async for request in request_iterator:
            await echo_status(request, context)
            for wanted in request.response_parameters:
                yield pb.StreamingOutputCallResponse(payload={"body": bytes(wanted.size)})


def add_to(server):
    rpc.add_TestServiceServicer_to_server(Servicer(), server)
    return server
