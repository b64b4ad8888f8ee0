"""An unexpected exception, or Ctrl-C, while one connection is served ends that one at most."""

import asyncio
import mmap
import signal
import threading

import anyio
import pytest
import trio
from leak_watch import PATIENCE, device_resources, open_site, process_resources
from overriding import Overridden, override
from stream_helpers import MIB, assert_joined, listening, transfer

from anyrdma import Options, open_fabric
from anyrdma._stream import accept_queue, driver


def explode(*arguments, **keywords):
    raise ZeroDivisionError("sabotaged")


def sabotage_keepalive(stream, patch):
    patch.setattr(stream._qp.link, "keep_alive", explode)


def sabotage_dispatch(stream, patch):
    override(patch, stream._driver, "receiver", take_message=explode)


def sabotage_poll(stream, patch):
    override(patch, stream._qp, "queue", poll_receives=explode)


def sabotage_arm(stream, patch):
    if not stream._qp.device.channel.needs_arming:
        pytest.skip("needs a provider that arms its queues")
    override(patch, stream._qp, "queue", arm_receives=explode)


def sabotage_review(stream, patch):
    override(patch, stream._driver, "receiver", review=explode)
    patch.setattr(driver, "_REVIEW_INTERVAL", 0.01)
    stream._driver._on_growth()


def sabotage_socket(stream, patch):
    if not hasattr(stream._qp.queue, "receive"):
        pytest.skip("needs a provider that reads a socket")
    override(patch, stream._qp.link, "_queue_pair", receive=explode)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "sabotage",
    [
        sabotage_keepalive,
        sabotage_dispatch,
        *(
            pytest.param(each, marks=pytest.mark.host)
            for each in (sabotage_poll, sabotage_arm, sabotage_review, sabotage_socket)
        ),
    ],
)
async def test_an_exception_ends_only_its_own_stream(target, sabotage, monkeypatch, caplog):
    async with (
        open_site(target) as site,
        site.streams() as bystanders,
        site.streams(Options(keepalive=0.05)) as (victim, its_peer),
    ):
        sabotage(victim, monkeypatch)
        await its_peer.send(b"x")
        with anyio.fail_after(PATIENCE), pytest.raises(anyio.BrokenResourceError) as caught:
            async for _ in victim:
                pass
        assert "ZeroDivisionError: sabotaged" in str(caught.value)
        await assert_joined(*bystanders)
    (record,) = (record for record in caplog.records if record.levelname == "ERROR")
    assert record.exc_info[0] is ZeroDivisionError


@pytest.mark.anyio
async def test_an_exception_in_a_handshake_spares_the_listener(target, monkeypatch, caplog):
    async with open_site(target) as site:
        with monkeypatch.context() as patch:
            patch.setattr(accept_queue, "Handshake", explode)
            with anyio.fail_after(PATIENCE), pytest.raises(ConnectionRefusedError):
                await site.fabric.connect(site.host, site.port)
        await site.check_serves()
    assert "sabotaged" in caplog.text


@pytest.mark.parametrize("spin", [0, 10])
def test_ctrl_c_in_one_readers_dispatch_spares_the_other_stream(target, spin):
    async def main():
        async with (
            open_site(target, spin) as site,
            site.streams() as (a, a_peer),
            site.streams() as (b, b_peer),
        ):
            receiver = b._driver.receiver

            def take_with_ctrl_c(size):
                b._driver.receiver = receiver
                signal.raise_signal(signal.SIGINT)
                return receiver.take_message(size)

            b._driver.receiver = Overridden(receiver, take_message=take_with_ctrl_c)
            b_peer.send_nowait(b"for b")
            with trio.fail_after(PATIENCE), pytest.raises(KeyboardInterrupt):
                await a.receive()
            assert await b.receive() == b"for b"
            await assert_joined(a, a_peer)
            await transfer(b_peer, b, MIB // 8)

    trio.run(main)


@pytest.mark.parametrize("moment", ["before the thread", "in the thread"])
@pytest.mark.parametrize("call", ["register", "aclose"])
def test_a_threads_work_is_cleaned_up_when_every_task_is_cancelled(
    target, call, moment, monkeypatch
):
    if target.provider == "soft":
        pytest.skip("needs a device that pins memory")
    memory, entered, resume = mmap.mmap(-1, 4 * MIB), threading.Event(), threading.Event()

    def slowly(function):
        def call(*arguments):
            entered.set()
            assert resume.wait(PATIENCE)
            return function(*arguments)

        return call

    async def work(about_to_call):
        async with open_fabric(target.provider) as fabric:
            domain = await fabric.open_domain(address=target.host)
            region = await domain.register(memory)
            owner, name = {
                "register": (domain._protection, "register"),
                "aclose": (region._registration, "close"),
            }[call]
            monkeypatch.setattr(type(owner), name, slowly(getattr(type(owner), name)))
            about_to_call.set_result(domain)
            await (domain.register(memory) if call == "register" else region.aclose())

    async def main():
        about_to_call = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(work(about_to_call))
        domain = await about_to_call
        with anyio.fail_after(PATIENCE):
            while not (entered.is_set() if moment == "in the thread" else domain._threads):
                await anyio.lowlevel.checkpoint()
        for each in asyncio.all_tasks() - {asyncio.current_task()}:
            each.cancel()
        # A timer, since the loop may now block until the thread has finished.
        threading.Timer(0.05, resume.set).start()
        await asyncio.wait([task])

    async def measure():
        return process_resources()["VmPin"], device_resources(target)

    before = asyncio.run(measure())
    asyncio.run(main())
    assert asyncio.run(measure()) == before
    # This fails if a registration still holds the memory.
    memory.close()


@pytest.mark.anyio
@pytest.mark.host
async def test_a_failed_set_up_is_not_raised_in_the_task_that_made_room(target, monkeypatch):
    async def is_refused():
        with pytest.raises(ConnectionRefusedError):
            await fabric.connect(target.host, port)

    async with listening(target, Options(backlog=1)) as (fabric, listener, port):
        first = await fabric.connect(target.host, port)
        with monkeypatch.context() as patch, anyio.fail_after(PATIENCE):
            patch.setattr(accept_queue, "Handshake", explode)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(is_refused)
                while not listener._listening.has_requests:
                    await anyio.lowlevel.checkpoint()
                await assert_joined(first, await listener.accept())
        await assert_joined(await fabric.connect(target.host, port), await listener.accept())
