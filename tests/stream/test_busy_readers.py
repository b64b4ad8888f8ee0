"""What was sent before a graceful close arrives, or else both ends get an error.

The sender's clock runs fast, so that a reader can be busy for minutes.
"""

import errno
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import anyio
import pytest
import trio
import trio.testing
from anyio import BrokenResourceError
from anyio.abc import SocketAttribute
from stream_helpers import open_pair

import anyrdma
from anyrdma import transfer

PIECES = [bytes([number]) * 100 for number in range(100)]
PATIENCE = 120
# Probes would go unanswered for a while of the fast clock's.
OPTIONS = anyrdma.Options(keepalive=None)


class Reader:
    """Takes all that comes, on a loop of its own that is blocked until ``resume`` is set."""

    def __init__(self, target):
        self.target = target
        self.port = Future()
        self.is_blocked, self.resume = threading.Event(), threading.Event()
        self.pieces = []

    def block(self):
        self.is_blocked.set()
        assert self.resume.wait(PATIENCE)

    async def read_stream(self):
        async with anyrdma.listen(self.target.host, 0, provider=self.target.provider) as listener:
            self.port.set_result(listener.extra(SocketAttribute.local_port))
            stream = await listener.accept()
            self.block()
            async for piece in stream:
                self.pieces.append(piece)

    async def read_headers(self):
        async with transfer.open_agent(self.target.host, provider=self.target.provider) as agent:
            self.port.set_result(agent.port)
            peer = await agent.accept()
            self.block()
            async for offer in peer:
                self.pieces.append(offer.header)


@contextmanager
def busy_reader(target, kind):
    reader = Reader(target)
    with ThreadPoolExecutor(1) as threads:
        read = reader.read_headers if kind == "headers" else reader.read_stream
        reader.outcome = threads.submit(anyio.run, read)
        try:
            yield reader
        finally:
            reader.resume.set()


@asynccontextmanager
async def sending_end(target, port, kind):
    if kind == "headers":
        opening = transfer.open_agent(target.host, provider=target.provider, options=OPTIONS)
        async with opening as agent:
            yield await agent.connect(target.host, port)
        return
    async with anyrdma.open_fabric(target.provider) as fabric:
        stream = await fabric.connect(target.host, port, OPTIONS)
        if kind == "fabric":
            yield stream
        else:
            async with stream:
                yield stream


def send_and_close(target, reader, kind, pieces, busy_for):
    """Return how long closing took, by the sender's clock."""
    clock = trio.testing.MockClock(rate=1)

    async def let_time_pass():
        for _ in range(busy_for):
            await trio.testing.wait_all_tasks_blocked()
            clock.jump(1)
        reader.resume.set()

    async def main():
        loss = None
        async with trio.open_nursery() as nursery:
            try:
                async with sending_end(target, reader.port.result(PATIENCE), kind) as end:
                    assert await trio.to_thread.run_sync(reader.is_blocked.wait, PATIENCE)
                    for piece in pieces:
                        await end.send(piece)
                    start = trio.current_time()
                    nursery.start_soon(let_time_pass)
            except BrokenResourceError as error:
                loss = error
            nursery.cancel_scope.cancel()
        if loss is not None:
            raise loss
        return trio.current_time() - start

    return trio.run(main, clock=clock)


kinds = pytest.mark.parametrize(
    "kind", ["stream", *(pytest.param(k, marks=pytest.mark.host) for k in ("fabric", "headers"))]
)


@kinds
def test_a_reader_that_is_busy_for_a_minute_gets_everything(target, kind):
    with busy_reader(target, kind) as reader:
        assert send_and_close(target, reader, kind, PIECES, busy_for=65) >= 65
    reader.outcome.result()
    assert b"".join(reader.pieces) == b"".join(PIECES)


@kinds
def test_a_reader_that_never_reads_is_given_up_with_an_error_at_both_ends(target, kind):
    with (
        busy_reader(target, kind) as reader,
        pytest.raises(BrokenResourceError, match=r"may not have got .*close_timeout"),
    ):
        send_and_close(target, reader, kind, PIECES, busy_for=300)
    assert isinstance(reader.outcome.exception(), BrokenResourceError)
    assert b"".join(PIECES).startswith(b"".join(reader.pieces))


@pytest.mark.host
def test_a_close_with_nothing_to_deliver_is_brief_and_raises_nothing(target):
    with busy_reader(target, "stream") as reader:
        assert send_and_close(target, reader, "stream", [], busy_for=300) < 30


@pytest.mark.parametrize("what", ["stream", "connection"])
def test_closing_raises_if_another_task_aborts_the_stream_meanwhile(target, what):
    async def abort(stream):
        await anyio.wait_all_tasks_blocked()
        connection = stream.extra(anyrdma.RdmaAttribute.connection)
        await anyio.aclose_forcefully(stream if what == "stream" else connection)

    async def main():
        async with anyrdma.open_fabric(target.provider) as fabric:
            stream = await fabric.connect(target.host, reader.port.result(PATIENCE), OPTIONS)
            assert await anyio.to_thread.run_sync(reader.is_blocked.wait, PATIENCE)
            for piece in PIECES:
                await stream.send(piece)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(abort, stream)
                with pytest.raises(BrokenResourceError, match="another task aborted"):
                    await stream.aclose()

    with busy_reader(target, "stream") as reader:
        anyio.run(main)
    assert isinstance(reader.outcome.exception(), BrokenResourceError)


@pytest.mark.anyio
async def test_closing_raises_if_the_link_failed_with_a_message_on_its_way(target, strict):
    async with open_pair(target) as (near, far):
        await near.send(b"arrives")
        assert await far.receive() == b"arrives"
        strict.cable.hold()
        await near.send(b"does not")
        near._qp.queue.error = OSError(errno.ENETDOWN, "the port went down")
        near._qp.queue.halt()
        strict.cable.release()
        with pytest.raises(BrokenResourceError, match=r"may not have got .*went down"):
            await near.aclose()
        with pytest.raises(BrokenResourceError):
            await far.receive()
