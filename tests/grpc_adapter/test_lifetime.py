"""Connecting, reconnecting, shutting down, and what is left afterwards."""

import gc

import anyio
import grpc
import pytest
from grpc import ChannelConnectivity as State
from grpc_adapter.rig import (
    Gate,
    Route,
    assert_works,
    connected,
    fails,
    listen,
    make_server,
    responses,
    serving,
)

from anyrdma.grpc import open_channel

pytestmark = pytest.mark.anyio


async def test_a_channel_connects_when_asked():
    async with connected(make_server()) as channel:
        assert channel.get_state() is State.IDLE
        channel.get_state(try_to_connect=True)
        await channel.wait_for_state_change(State.IDLE)
        await channel.channel_ready()
        assert channel.get_state() is State.READY
    assert channel.get_state() is State.SHUTDOWN
    with pytest.raises(grpc.aio.UsageError, match="closed"):
        channel.unary_unary("/t/it")(b"")
    with pytest.raises(grpc.aio.UsageError, match="closed"):
        await channel.channel_ready()


async def test_only_wait_for_ready_outlasts_a_missing_server():
    route = Route()
    async with serving(make_server()) as real, open_channel(route) as channel:
        stub = channel.unary_unary("/t/it")
        patient = stub(b"x", wait_for_ready=True)
        with fails("UNAVAILABLE", "nobody is there"):
            await stub(b"").wait_for_connection()
        assert channel.get_state() in (State.TRANSIENT_FAILURE, State.CONNECTING)
        with fails("DEADLINE_EXCEEDED"):
            await stub(b"", wait_for_ready=True, timeout=0.01)
        route.to = real
        assert await patient == b"x"


@pytest.mark.parametrize(
    ("error", "details"),
    [(ValueError("no such fabric"), "no such fabric"), (anyio.BrokenResourceError, "was lost")],
)
async def test_any_error_of_a_connectable_fails_only_the_call(error, details):
    class Broken:
        async def connect(self):
            raise error

    async with open_channel(Broken()) as channel:
        with fails("UNAVAILABLE", details):
            await assert_works(channel)


async def test_a_connection_that_arrives_after_close_is_closed():
    connecting = anyio.Event()

    class Late:
        async def connect(self):
            with anyio.CancelScope(shield=True):
                stream = await route.connect()
                connecting.set()
                await channel.wait_for_state_change(State.CONNECTING)
                return stream

    async with serving(make_server()) as route, open_channel(Late()) as channel:
        channel.get_state(try_to_connect=True)
        await connecting.wait()
        await channel.close()
        await anyio.wait_all_tasks_blocked()
        await channel.close()
        with pytest.raises(anyio.ClosedResourceError):
            await route.streams[0].send(b"x")


async def test_a_lost_connection_fails_its_calls_and_is_replaced(target):
    gate = Gate()
    async with serving(make_server(gate.method), target) as route, open_channel(route) as channel:
        call = channel.unary_unary("/t/it")(b"")
        await gate.entered.wait()
        await anyio.aclose_forcefully(route.streams[0])
        with fails("UNAVAILABLE"):
            await call
        await gate.assert_cancelled()
        await assert_works(channel)
        assert len(route.streams) == 2


async def test_a_graceful_stop_finishes_old_calls_while_new_ones_go_elsewhere(target):
    gate = Gate()
    old = make_server(gate.method)
    async with (
        serving(old, target) as route,
        serving(make_server(), target) as new,
        open_channel(route) as channel,
        anyio.create_task_group() as tasks,
    ):
        call = channel.unary_unary("/t/it")(b"")
        await gate.entered.wait()
        route.to = new
        tasks.start_soon(old.stop, 1000)
        await channel.wait_for_state_change(State.READY)
        assert await channel.unary_unary("/t/it")(b"new") == b"new"
        gate.opened.set()
        assert await call == b"through"


@pytest.mark.parametrize("grace", [None, 0.02])
@pytest.mark.parametrize("side", ["server", "channel"])
async def test_calls_that_outlast_the_grace_are_cancelled(side, grace):
    gate = Gate()
    server = make_server(gate.method)
    async with connected(server) as channel:
        call = channel.unary_unary("/t/it")(b"")
        await gate.entered.wait()
        await (server.stop if side == "server" else channel.close)(grace)
        with fails("UNAVAILABLE" if side == "server" else "CANCELLED"):
            await call
        await gate.assert_cancelled()


async def test_closing_a_channel_with_grace_lets_calls_finish():
    async with connected(make_server()) as channel:
        call = channel.unary_unary("/t/it")(b"x")
        await channel.close(1000)
        assert await call == b"x"


async def test_a_servicer_can_stop_its_own_server():
    async def stop(request, context):
        await server.stop()

    server = make_server(stop)
    async with connected(server) as channel:
        with fails("UNAVAILABLE", "stopped"):
            await channel.unary_unary("/t/it")(b"")


@pytest.mark.parametrize("how", ["cancel", "close the listener"])
async def test_serve_ends_with_a_thread_in_a_call(how):
    server = make_server(lambda requests, context: requests, "stream_stream")
    listener, route = await listen()
    async with open_channel(route) as channel:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, listener)
            call = channel.stream_stream("/t/it")()
            await call.write(b"x")
            assert await call.read() == b"x"
            if how == "cancel":
                tasks.cancel_scope.cancel()
            else:
                await listener.aclose()
                await channel.wait_for_state_change(State.READY)
                await call.done_writing()
        assert (await call.code() is grpc.StatusCode.OK) == (how != "cancel")


@pytest.mark.parametrize("error", [KeyError("mine"), ExceptionGroup("mine", [KeyError()])])
async def test_an_exception_from_the_block_comes_out_as_itself(error):
    gate = Gate()

    async def use(route):
        async with open_channel(route) as channel:
            channel.unary_unary("/t/it")(b"")
            await gate.entered.wait()
            raise error

    async with serving(make_server(gate.method)) as route:
        with pytest.raises(type(error)) as caught:
            await use(route)
        assert caught.value is error
        assert error.__context__ is None
        await gate.assert_cancelled()


async def test_calls_leave_no_objects_or_tasks_behind():
    async def churn(channel, count):
        for _ in range(count):
            await channel.unary_unary("/t/echo")(b"x", timeout=1000)
            await responses(channel.stream_stream("/t/each")([b"x"], timeout=1000))
            call = channel.stream_stream("/t/each")()
            await call.write(b"x")
            await call.read()
            call.cancel()
            await channel.unary_unary("/t/none")(b"").code()
        await assert_works(channel)
        gc.collect()
        return len(gc.get_objects())

    tasks = {task.id for task in anyio.get_running_tasks()}
    async with connected(make_server()) as channel:
        before = await churn(channel, 10)
        assert await churn(channel, 150) - before < 150
    left = [task.name for task in anyio.get_running_tasks() if task.id not in tasks]
    assert not [name for name in left if "anyrdma" in name]


async def test_an_exception_from_a_cancelled_block_comes_out_as_itself():
    async def use():
        with anyio.CancelScope() as scope:
            async with open_channel(Route()):
                scope.cancel()
                raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await use()
