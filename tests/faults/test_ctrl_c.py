"""Ctrl-C ends a program, whatever it is waiting for, with a plain KeyboardInterrupt."""

import os
import signal
import subprocess
import sys
from itertools import product
from operator import methodcaller

import anyio
import pytest
import trio
import trio.testing
from anyio.abc import SocketAttribute
from group_helpers import Store
from overriding import override

from anyrdma import Options, open_fabric, transfer
from anyrdma._core.running.sleeping import Sleepers
from anyrdma.group import open_group
from anyrdma.testing import connection_pair, stream_pair

pytestmark = pytest.mark.lengthy

PROGRAM = """
import signal, sys
import anyio
from anyio.abc import SocketAttribute
import anyrdma

provider, host, backend, activity = sys.argv[1:]
# A program that waited for any of these would outlast the test.
options = anyrdma.Options(close_timeout=3600, connect_timeout=3600, handshake_timeout=3600)


async def announce():
    await anyio.wait_all_tasks_blocked()
    print("ready", flush=True)


async def act(fabric):
    if activity == "connecting":
        unanswered = await fabric.create_acceptor(host, 0, options)
        await fabric.connect(host, unanswered.extra(SocketAttribute.local_port), options)
    listener = await fabric.listen(host, 0, options)
    near = await fabric.connect(host, listener.extra(SocketAttribute.local_port), options)
    async with near, await listener.accept() as far:
        if activity == "receiving":
            await near.receive()
        elif activity == "sending":
            await near.send(bytes(2 * options.stream_window))
        else:
            print("ready", flush=True)
            for _ in range(10_000_000):
                await near.send(b"x")
                await far.receive()


async def main():
    async with anyrdma.open_fabric(provider) as fabric:
        if activity != "busy":
            fabric._runtime._tasks.start_soon(announce)
        await act(fabric)


anyio.run(main, backend=backend)
"""

# Starting Python is slow in the lab, so it gets the one case that leaves a request in the kernel.
CASES = [
    pytest.param(*case, marks=[] if case == ("asyncio", "connecting") else [pytest.mark.host])
    for case in product(["asyncio", "trio"], ["connecting", "receiving", "sending", "busy"])
]


@pytest.mark.parametrize(("backend", "activity"), CASES)
@pytest.mark.usefixtures("needs_second_process")
def test_ctrl_c_ends_the_program(target, backend, activity):
    command = [sys.executable, "-c", PROGRAM, target.provider, target.host, backend, activity]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as program:
        try:
            assert program.stdout.readline() == "ready\n", program.stderr.read()
            program.send_signal(signal.SIGINT)
            _, errors = program.communicate(timeout=30)
        finally:
            program.kill()
    # Python dies of the signal only if the exception is not wrapped in a group.
    assert program.returncode == -signal.SIGINT, errors


async def serve(listener):
    await listener.serve(None)


async def greet_a_silent_server(listener):
    async with transfer.open_agent("127.0.0.1", provider="soft", spin=0) as agent:
        await agent.connect("127.0.0.1", listener.extra(SocketAttribute.local_port))


async def wait_for_other_ranks(listener):
    async with open_group(0, 2, host="127.0.0.1", store=Store(), provider="soft", spin=0):
        pass


@pytest.mark.host
@pytest.mark.parametrize("call", [serve, greet_a_silent_server, wait_for_other_ranks])
def test_ctrl_c_is_not_wrapped_by_a_call_that_has_tasks_of_its_own(call):
    async def interrupt():
        await trio.testing.wait_all_tasks_blocked(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    async def main():
        async with open_fabric("soft", 0) as fabric:
            listener = await fabric.listen("127.0.0.1", 0)
            trio.lowlevel.spawn_system_task(interrupt)
            with pytest.raises(KeyboardInterrupt):
                await call(listener)

    trio.run(main)


@pytest.mark.anyio
async def test_an_interrupted_block_aborts_its_stream(target):
    async with stream_pair(target.provider, host=target.host) as (near, far):
        with pytest.raises(KeyboardInterrupt):
            async with near:
                raise KeyboardInterrupt
        with pytest.raises(anyio.BrokenResourceError):
            await far.receive()


@pytest.mark.anyio
async def test_an_interrupted_block_does_not_wait_for_posted_work(target, monkeypatch):
    async with connection_pair(target.provider, host=target.host) as (near, far):
        with monkeypatch.context() as patch:
            override(patch, near, "_finisher", aclose=lambda: pytest.fail("it closed gracefully"))
            with pytest.raises(KeyboardInterrupt):
                async with near:
                    raise KeyboardInterrupt
        await far.wait_closed()


@pytest.mark.anyio
@pytest.mark.parametrize("call", [methodcaller("send", b"half"), methodcaller("send_eof")])
async def test_a_stream_is_broken_once_a_message_was_interrupted(target, monkeypatch, call):
    def interrupt(*args):
        raise KeyboardInterrupt

    async with stream_pair(target.provider, host=target.host) as (near, far):
        with monkeypatch.context() as patch:
            override(patch, near._qp, "queue", send_inline=interrupt)
            with pytest.raises(KeyboardInterrupt):
                await call(near)
        with pytest.raises(anyio.BrokenResourceError, match="KeyboardInterrupt"):
            await near.receive()
        with pytest.raises(anyio.BrokenResourceError):
            await far.receive()


@pytest.mark.anyio
async def test_ctrl_c_does_not_wait_for_a_send_that_is_stuck(monkeypatch):
    async with connection_pair(options=Options(cancel_timeout=3600)) as (near, far):

        async def interrupt_once(*args):
            monkeypatch.undo()
            raise KeyboardInterrupt

        monkeypatch.setattr(Sleepers, "lead", interrupt_once)
        with pytest.raises(KeyboardInterrupt):
            await near.send(b"no receive is posted")
        await far.wait_closed()
