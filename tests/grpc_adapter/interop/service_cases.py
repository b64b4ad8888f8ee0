"""What a grpcio client asks of the health and reflection services."""

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc import StatusCode
from grpc_adapter.interop.cases import assert_ends_well, fails_with
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

SERVICE = "grpc.testing.TestService"


async def health(client):
    stub, request = HealthStub(client.channel), HealthCheckRequest(service=SERVICE)
    assert (await stub.Check(HealthCheckRequest())).status == HealthCheckResponse.SERVING
    with fails_with(StatusCode.NOT_FOUND):
        await stub.Check(request)
    watch = stub.Watch(request)
    assert (await watch.read()).status == HealthCheckResponse.SERVICE_UNKNOWN
    for status in HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING:
        yield status
        assert (await watch.read()).status == status
        assert (await stub.Check(request)).status == status
    assert watch.cancel()


async def reflection(client):
    call = ServerReflectionStub(client.channel).ServerReflectionInfo()

    async def ask(**question):
        await call.write(ServerReflectionRequest(**question))
        return await call.read()

    listed = (await ask(list_services="")).list_services_response.service
    assert [service.name for service in listed] == [SERVICE]
    found = (await ask(file_containing_symbol=SERVICE)).file_descriptor_response
    file = FileDescriptorProto.FromString(found.file_descriptor_proto[0])
    assert (file.name, file.service[0].method[0].name) == ("interop.proto", "EmptyCall")
    missing = (await ask(file_containing_symbol="no.Such")).error_response
    assert missing.error_code == StatusCode.NOT_FOUND.value[0]
    await assert_ends_well(call)
