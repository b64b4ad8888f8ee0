"""A gRPC server and its client over RDMA, with the code that grpcio-tools generates.

    python grpc_greeter.py [HOST]    both ends, in this process, on a local address

It compiles grpc_greeter.proto as it starts: pip install '.[grpc]' grpcio-tools
"""

import argparse
from collections.abc import AsyncIterator
from typing import Any

import anyio
import grpc
from anyio.abc import SocketAttribute

import anyrdma
from anyrdma.grpc import Server, open_channel

messages: Any
services: Any
messages, services = grpc.protos_and_services("grpc_greeter.proto")


class Greeter:
    async def Greet(self, person: Any, context: Any) -> Any:
        if not person.name:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a name is needed")
        provider = context.extra(anyrdma.RdmaAttribute.provider)
        return messages.Greeting(text=f"Hello, {person.name}, over {provider}")

    async def GreetEach(self, people: AsyncIterator[Any], context: Any) -> AsyncIterator[Any]:
        async for person in people:
            yield messages.Greeting(text=f"Hello, {person.name}")


async def main(host: str) -> None:
    server = Server()
    services.add_GreeterServicer_to_server(Greeter(), server)

    async with anyrdma.open_fabric() as fabric, anyio.create_task_group() as tasks:
        listener = await fabric.listen(host, 0)
        port = listener.extra(SocketAttribute.local_port)
        tasks.start_soon(server.serve, listener)

        async with open_channel(fabric.connectable(host, port)) as channel:
            stub = services.GreeterStub(channel)
            print((await stub.Greet(messages.Person(name="Ada"), timeout=30)).text)

            people = [messages.Person(name=name) for name in ("Grace", "Edsger")]
            async for greeting in stub.GreetEach(people):
                print(greeting.text)

            try:
                await stub.Greet(messages.Person())
            except grpc.aio.AioRpcError as error:
                print(f"{error.code().name}: {error.details()}")
        await server.stop(grace=5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("host", nargs="?", default="127.0.0.1")
    anyio.run(main, parser.parse_args().host)
