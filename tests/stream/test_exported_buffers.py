"""However a call ends, its buffer can be resized or closed, even while the exception is held."""

import errno
import mmap

import anyio
import numpy as np
import pytest
from overriding import override
from stream_helpers import KIB, MIB, NARROW, open_pair

from anyrdma import Endpoint, RdmaError, RemoteMemoryRegion

pytestmark = [pytest.mark.anyio, pytest.mark.host]


@pytest.fixture(params=["itself", "view", "array"])
def passed(request):
    """How a buffer is passed. A view or an array is one that only the call refers to."""
    return {"itself": lambda data: data, "view": memoryview, "array": np.frombuffer}[request.param]


def assert_free(data, caught):
    data.extend(b"12345678")
    assert caught.value.__traceback__


@pytest.mark.parametrize("call", ["send", "receive_into"])
async def test_a_timeout_leaves_a_mapping_free_to_close(target, passed, call):
    async with open_pair(target, NARROW) as (client, _):
        with pytest.raises(TimeoutError), mmap.mmap(-1, MIB) as memory, anyio.fail_after(0.02):
            await getattr(client, call)(passed(memory))
        assert memory.closed


@pytest.mark.parametrize("call", ["send", "receive_into"])
async def test_after_a_cancellation_or_the_loss_of_the_peer(target, passed, call):
    data = bytearray(MIB)
    async with open_pair(target, NARROW) as (client, server), anyio.create_task_group() as tasks:
        with anyio.CancelScope() as scope:
            scope.cancel()
            with pytest.raises(anyio.get_cancelled_exc_class()) as caught:
                await getattr(client, call)(passed(data))
        assert_free(data, caught)

        async def abort():
            await anyio.wait_all_tasks_blocked()
            await anyio.aclose_forcefully(server)

        tasks.start_soon(abort)
        with pytest.raises(anyio.BrokenResourceError) as caught:
            await getattr(client, call)(passed(data))
        assert_free(data, caught)


async def attempt(call, buffers):
    """Pass the one buffer in a list to a method of either kind, and keep no reference to it."""
    if (result := call(buffers.pop())) and not isinstance(result, int):
        await result


@pytest.mark.parametrize("call", ["send", "send_nowait", "receive_into"])
async def test_after_a_refusal(target, passed, call):
    data = bytearray(KIB)
    async with open_pair(target, NARROW) as (client, _):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.send, bytes(MIB))
            tasks.start_soon(client.receive)
            await anyio.wait_all_tasks_blocked()
            with pytest.raises(anyio.BusyResourceError) as caught:
                await attempt(getattr(client, call), [passed(data)])
            assert_free(data, caught)
            tasks.cancel_scope.cancel()
        await anyio.aclose_forcefully(client)
        with pytest.raises(anyio.ClosedResourceError) as caught:
            await attempt(getattr(client, call), [passed(data)])
        assert_free(data, caught)


@pytest.mark.parametrize("call", ["send", "send_nowait", "receive_into"])
@pytest.mark.parametrize(
    "strided",
    [
        lambda data: memoryview(data)[::2],
        lambda data: np.frombuffer(data)[::2],
        lambda data: np.frombuffer(data, "M8[s]")[::2],
        lambda data: memoryview(np.frombuffer(data).reshape(8, -1).T[::2]),
    ],
    ids=["view", "array", "dates", "transposed"],
)
async def test_after_a_buffer_is_found_not_to_be_contiguous(call, strided, target):
    data = bytearray(KIB)
    async with open_pair(target) as (client, _):
        with pytest.raises(ValueError, match="contiguous") as caught:
            await attempt(getattr(client, call), [strided(data)])
        assert_free(data, caught)


@pytest.mark.parametrize("size", [64, 64 * KIB])
async def test_after_the_device_refuses_the_post(target, passed, size, monkeypatch):
    def refuse(*arguments):
        raise RdmaError(errno.EIO, "the post failed")

    data = bytearray(size)
    async with open_pair(target) as (client, _):
        for name in "post", "send_inline":
            override(monkeypatch, client._qp, "queue", **{name: refuse})
        with pytest.raises(anyio.BrokenResourceError) as caught:  # noqa: PT012
            await client.send(passed(data))
            await client.send(passed(data))
        assert_free(data, caught)


@pytest.mark.parametrize("kind", [Endpoint, RemoteMemoryRegion])
@pytest.mark.parametrize("size", [8, 64])
def test_after_a_bad_record(kind, size, passed):
    data = bytearray(size)
    with pytest.raises(ValueError, match="serialized") as caught:
        kind.from_bytes(passed(data))
    assert_free(data, caught)
