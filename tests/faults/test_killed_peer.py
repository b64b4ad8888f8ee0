"""A peer's process is killed at each stage: the survivor learns of it, and goes on serving."""

import logging
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.abc import SocketAttribute
from leak_watch import PATIENCE, Site, returns_to
from stream_helpers import KIB, receive_exactly, send_forever
from targets import IN_LAB

from anyrdma import Options, open_fabric

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("needs_second_process")]

#: No timeout or probe can be what notices the death.
PATIENT = Options(
    connect_timeout=3600,
    handshake_timeout=3600,
    close_timeout=3600,
    cancel_timeout=3600,
    keepalive=None,
    backlog=1,
    stream_window=64 * KIB,
)


@pytest.fixture(params=["asyncio"] if IN_LAB else ["asyncio", "trio"])
def anyio_backend(request):
    """Each case is slow in the lab, and what a device adds does not depend on the loop."""
    return request.param


@asynccontextmanager
async def surviving(target):
    with anyio.fail_after(2 * PATIENCE):
        async with open_fabric(target.provider, 0) as fabric:
            site = Site(target, fabric, await fabric.listen(target.host, 0, PATIENT))
            await site.check_serves()
            before = site.resources()
            yield site
            await returns_to(before, site.resources)
            await site.check_serves()


@asynccontextmanager
async def killing_once_blocked(peer):
    async def kill():
        await anyio.wait_all_tasks_blocked()
        peer.kill()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(kill)
        yield


async def kill_before_the_queue_pair(site, peer, monkeypatch):
    """Return an event for a death so late that only the kernel knows of it."""
    async with site.streams() as (near, _):
        link_type = type(near._qp.link)
    create, killed = link_type.create_queue_pair, anyio.Event()

    def kill_and_create(*arguments):
        peer.kill()
        killed.set()
        return create(*arguments)

    monkeypatch.setattr(link_type, "create_queue_pair", kill_and_create)
    return killed


async def test_a_client_killed_as_its_request_is_taken_is_no_error(
    target, launcher, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "anyrdma")
    async with surviving(target) as site:
        killed = await kill_before_the_queue_pair(site, launcher, monkeypatch)
        with launcher.running("idle", target, site.port):
            await killed.wait()
    (record,) = caplog.records
    assert record.levelno == logging.INFO
    assert "smaller depths" not in record.message


async def test_an_acceptor_outlives_a_client_killed_as_its_request_is_taken(
    target, launcher, monkeypatch
):
    async def serve():
        async for incoming in acceptor:
            async with incoming:
                await incoming.reject(b"heard")

    async with surviving(target) as site, anyio.create_task_group() as tasks:
        killed = await kill_before_the_queue_pair(site, launcher, monkeypatch)
        async with await site.fabric.create_acceptor(target.host, 0) as acceptor:
            port = acceptor.extra(SocketAttribute.local_port)
            tasks.start_soon(serve)
            with launcher.running("idle", target, port):
                await killed.wait()
            with pytest.raises(ConnectionRefusedError) as caught:
                await site.fabric.connect(target.host, port)
            assert caught.value.private_data.startswith(b"heard")


async def test_a_client_killed_before_its_hello_frees_its_place(target, launcher):
    async with surviving(target) as site:
        with launcher.running("say_no_hello", target, site.port) as peer:
            assert await peer.hear() == "there"


async def test_a_server_killed_before_its_answer_is_a_refusal(target, launcher):
    async def kill():
        assert await peer.hear() == "there"
        peer.kill()

    async with surviving(target) as site, anyio.create_task_group() as tasks:
        with launcher.running("give_no_answer", target) as peer:
            port = await peer.hear()
            tasks.start_soon(kill)
            with pytest.raises(ConnectionRefusedError):
                await site.fabric.connect(target.host, port, PATIENT)


@asynccontextmanager
async def stream_to(role, target, launcher):
    """Yield a stream whose peer has played its role, unanswered, and frozen."""
    async with surviving(target) as site:
        with launcher.running(role, target, site.port) as peer:
            async with await site.listener.accept() as stream:
                await stream.send(b"go")
                assert peer.hear_blocking() == "there"
                yield stream


async def test_a_death_breaks_a_waiting_receive(target, launcher):
    async with stream_to("idle", target, launcher) as stream, killing_once_blocked(launcher):
        with pytest.raises(anyio.BrokenResourceError):
            await stream.receive()


async def test_a_death_breaks_a_waiting_send(target, launcher):
    async with stream_to("idle", target, launcher) as stream, killing_once_blocked(launcher):
        with pytest.raises(anyio.BrokenResourceError):
            await send_forever(stream)


async def test_a_death_ends_a_lingering_close(target, launcher):
    async with stream_to("idle", target, launcher) as stream, killing_once_blocked(launcher):
        await stream.aclose()
        with pytest.raises(anyio.ClosedResourceError):
            await stream.receive()


async def test_a_death_in_mid_close_leaves_the_last_words_readable(target, launcher):
    async with stream_to("begin_to_close", target, launcher) as stream:
        assert await receive_exactly(stream, 10) == b"last words"
        # Its end of the stream was on its way, and may or may not have been cut off.
        launcher.kill()
        with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
            await stream.receive()
        with pytest.raises(anyio.BrokenResourceError):
            await send_forever(stream)


async def test_a_death_in_mid_send_leaves_a_prefix_and_a_broken_stream(target, launcher):
    async with surviving(target) as site:
        with launcher.running("send_for_ever", target, site.port) as peer:
            async with await site.listener.accept() as stream:
                data = await receive_exactly(stream, 200 * KIB)
                peer.kill()
                with pytest.raises(anyio.BrokenResourceError):  # noqa: PT012
                    async for chunk in stream:
                        data += chunk
    assert (bytes(range(256)) * (len(data) // 256 + 1)).startswith(data)
