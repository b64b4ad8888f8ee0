"""Deadlines, cancellation from either end, and asyncio's own ways of cancelling."""

import asyncio
import gc
import threading

import anyio
import pytest
from grpc_adapter.rig import (
    SHAPES,
    Gate,
    fails,
    listen,
    make_server,
    responses,
    start,
    stub_for,
)

from anyrdma.grpc import open_channel

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_deadline_ends_a_call_of_any_shape(shape):
    async with stub_for(Gate().method, shape) as stub:
        patient = start(stub, shape, timeout=50)
        for timeout in 0.02, 0, -1:
            with fails("DEADLINE_EXCEEDED"):
                await responses(start(stub, shape, timeout=timeout))
        assert 0 < patient.time_remaining() < 50
        assert patient.cancel()


@pytest.mark.parametrize("seconds", [None, float("inf"), 40, 1e7])
async def test_the_servicer_knows_the_deadline(seconds):
    async def tell(request, context):
        return str(context.time_remaining() or "inf").encode()

    async with stub_for(tell) as stub:
        remaining = float(await stub(b"", timeout=seconds))
    assert remaining == pytest.approx(seconds or float("inf"), abs=20)


async def test_cancelling_a_call_cancels_its_servicer(target):
    gate = Gate()
    async with stub_for(gate.method, target=target) as stub:
        call = stub(b"")
        await gate.entered.wait()
        assert call.cancel()
        assert call.cancelled()
        with fails("CANCELLED"):
            await call
        await gate.assert_cancelled()


@pytest.mark.parametrize("shape", SHAPES)
async def test_cancelling_the_task_that_waits_cancels_the_call(shape):
    gate = Gate()
    async with stub_for(gate.method, shape) as stub:
        call = start(stub, shape)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(responses, call)
            await gate.entered.wait()
            tasks.cancel_scope.cancel()
        assert call.cancelled()
        await gate.assert_cancelled()


@pytest.mark.parametrize("shape", SHAPES[1:])
async def test_a_dropped_call_is_cancelled(shape):
    gate = Gate()
    async with stub_for(gate.method, shape) as stub:
        call = stub(b"") if shape == "unary_stream" else stub()
        await gate.entered.wait()
        del call
        gc.collect(0)
        await gate.assert_cancelled()


async def test_a_servicer_that_returns_early_stops_the_request_iterator():
    stopped = anyio.Event()

    async def requests():
        try:
            yield b"x"
            await anyio.sleep_forever()
        finally:
            stopped.set()

    async def first(requests, context):
        return await anext(requests)

    async with stub_for(first, "stream_unary") as stub:
        assert await stub(requests()) == b"x"
        await stopped.wait()


async def test_a_stream_of_requests_is_left_open_for_the_next_call():
    async def first(requests, context):
        return await anext(requests)

    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        async with stub_for(first, "stream_unary") as stub:
            for request in b"a", b"b":
                await send.send(request)
                assert await stub(receive) == request
                await anyio.wait_all_tasks_blocked()


@pytest.mark.parametrize("where", ["servicer", "iterator"])
async def test_an_error_while_being_cancelled_is_only_logged(where, caplog):
    entered = anyio.Event()

    async def spoil():
        try:
            entered.set()
            await anyio.sleep_forever()
        finally:
            raise KeyError("oops")

    async def fan_out(*arguments):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(spoil)
            await anyio.sleep_forever()

    async def requests():
        yield await fan_out()

    async with stub_for(fan_out if where == "servicer" else Gate().method, "stream_unary") as stub:
        call = stub(requests() if where == "iterator" else [])
        await entered.wait()
        call.cancel()
    assert "KeyError: 'oops'" in caplog.text


async def test_a_thread_learns_of_cancellation_from_its_context():
    ended, active = threading.Event(), []

    def watch(request, context):
        context.add_callback(ended.set)
        yield b"watching"
        ended.wait(30)
        active.append(context.is_active())

    async with stub_for(watch, "unary_stream") as stub:
        call = stub(b"")
        await call.read()
        call.cancel()
    assert ended.is_set()
    assert active == [False]


async def test_a_thread_can_cancel_its_call():
    async with stub_for(lambda request, context: context.cancel()) as stub:
        with fails("CANCELLED"):
            await stub(b"")


@on_asyncio
async def test_asyncio_cancels_a_call_in_its_own_ways():
    gate = Gate()
    async with stub_for(gate.method) as stub:
        task = asyncio.ensure_future(stub(b""))
        await gate.entered.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await gate.assert_cancelled()
        call = stub(b"")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await call
        assert call.cancelled()
        call = stub(b"")
        asyncio.get_running_loop().call_soon(call.cancel)
        with fails("CANCELLED"):
            await call


@on_asyncio
async def test_a_servicer_may_await_its_clean_up():
    log = asyncio.Queue()

    async def tidy(request, context):
        try:
            await log.put("entered")
            await asyncio.Future()
        except asyncio.CancelledError:
            await log.put("cancelled")
            raise
        finally:
            await asyncio.sleep(0.001)
            await log.put("tidied")

    async with stub_for(tidy) as stub:
        call = stub(b"")
        assert await log.get() == "entered"
        call.cancel()
        assert [await log.get(), await log.get()] == ["cancelled", "tidied"]


@on_asyncio
async def test_a_servicer_may_time_out_or_cancel_itself():
    async def impatient(request, context):
        if request:
            asyncio.current_task().cancel()
        try:
            async with asyncio.timeout(0.001):
                await context.read()
                await asyncio.Future()
        except TimeoutError:
            return b"timed out"

    async with stub_for(impatient) as stub:
        with fails("CANCELLED"):
            await stub(b"cancel")
        assert await stub(b"") == b"timed out"


@on_asyncio
async def test_asyncio_can_cancel_serve_and_a_channels_block():
    gate = Gate()
    listener, route = await listen()
    serve = asyncio.create_task(make_server(gate.method).serve(listener))

    async def use():
        async with open_channel(route) as channel:
            await channel.unary_unary("/t/it")(b"")

    client = asyncio.create_task(use())
    await gate.entered.wait()
    for task in client, serve:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await gate.assert_cancelled()
