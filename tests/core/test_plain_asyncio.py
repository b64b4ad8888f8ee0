"""A plain ``asyncio.run`` does not tell anyio which library is running."""

import asyncio
from random import Random

import anyio
import pytest
import uvloop
from core.pump_rig import until
from stream_helpers import MIB, assert_joined, listening, open_pair, receive_all

from anyrdma import Access, Options, RdmaAttribute, WorkError

pytestmark = pytest.mark.host


def run_on(loop, main):
    """Run ``main``, and fail if a callback raised, which asyncio would only log."""
    errors = []
    loop.set_exception_handler(lambda loop, context: errors.append(context))
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        try:
            runner.run(asyncio.wait_for(main(), 20))
        finally:
            assert errors == []


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def run(request):
    return lambda main: run_on(request.param(), main)


def test_streams_are_accepted_beyond_the_backlog_and_closed_unaccepted(run, target):
    async def main():
        async with listening(target, Options(backlog=2)) as (fabric, listener, port):
            clients = asyncio.gather(*(fabric.connect(target.host, port) for _ in range(6)))
            for _ in range(5):
                await (await listener.accept()).send(b"hello")
            streams = await clients
            await listener.aclose()
            heard = await asyncio.gather(*(s.receive() for s in streams), return_exceptions=True)
            assert heard.count(b"hello") == 5
            assert {type(each) for each in heard} == {bytes, anyio.BrokenResourceError}

    run(main)


def test_buffers_grow_and_the_stream_closes_in_good_order(run, target):
    data = Random(0).randbytes(8 * MIB)

    async def send(stream):
        async with stream:
            await stream.send(data)

    async def main():
        async with open_pair(target, spin=0) as (a, b):
            statistics = b.extra(RdmaAttribute.connection).statistics
            before = statistics().registered_bytes
            sending = asyncio.create_task(send(a))
            head = b""
            while len(head) < len(data) // 8:
                head += await b.receive()
            assert statistics().registered_bytes > before
            assert head + await receive_all(b) == data
            await sending

    run(main)


def test_keepalive_that_a_callback_started_goes_on_probing(run, target, strict):
    async def main():
        async with listening(target, Options(keepalive=0.005)) as (fabric, listener, port):
            client = await fabric.connect(target.host, port, Options(keepalive=None))
            server = await listener.accept()
            await until(lambda: len(strict.writes) >= 3)
            await assert_joined(client, server)

    run(main)


def test_a_failure_reaches_the_tasks_that_sleep_at_both_ends(run, target):
    async def main():
        async with open_pair(target, spin=0) as (a, b):
            near, far = (end.extra(RdmaAttribute.connection) for end in (a, b))
            region = await far.register(bytearray(8), Access.REMOTE_WRITE)
            outcomes = await asyncio.gather(
                a.receive(),
                b.receive(),
                far.wait_closed(),
                near.read_into(bytearray(8), region.remote),
                return_exceptions=True,
            )
            broken = anyio.BrokenResourceError
            assert [type(each) for each in outcomes] == [broken, broken, type(None), WorkError]

    run(main)


def test_a_peer_that_is_no_stream_is_refused(run, target):
    async def main():
        async with listening(target) as (fabric, _, port):
            outgoing = await fabric.prepare_connect(target.host, port)
            with pytest.raises(ConnectionRefusedError):
                await outgoing.connect(b"no greeting")

    run(main)
