"""Our own two ends, set up for the cases."""

from contextlib import asynccontextmanager
from functools import partial

import anyio
from grpc_adapter.interop.cases import CASES, FLAGS, Client
from grpc_adapter.interop.wire_tap import Tap

from anyrdma.grpc import Server, open_channel

#: The list asks for 1000 concurrent calls, which would move 586 MB in each test.
REPEATS = 40


@asynccontextmanager
async def our_server(listener):
    from grpc_adapter.interop import servicer  # It imports the generated code.

    server = servicer.add_to(Server())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve, listener)
        yield server
        await server.stop()


@asynccontextmanager
async def our_client(connectable, repeats=REPEATS):
    async with open_channel(connectable) as channel:
        yield Client(channel, partial(open_channel, connectable), repeats)


async def run_cases(connectable, names, repeats=REPEATS):
    """Run cases one after another on one channel of ours."""
    tap = Tap(connectable)
    async with our_client(tap, repeats) as client:
        for name in names:
            await CASES[name](client)
            tap.check(FLAGS.get(name))
