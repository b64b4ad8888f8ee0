"""A NIC touches a GPU's memory only after the work that was queued on the caller's stream."""

from functools import partial

import anyio
import numpy
import pytest
from group_helpers import on_all_ranks
from stand_in_gpu import StreamedArray, StreamedTensor
from stand_in_tensors import CudaArray
from transfer_helpers import open_ends, started

from anyrdma import Access, Options, ReadWorkRequest, WriteWorkRequest, transfer

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("strict")]

BOTH = Access.REMOTE_READ | Access.REMOTE_WRITE


@pytest.fixture(params=[StreamedTensor, StreamedArray], ids=["DLPack", "CUDA's interface"])
def tensor(request, gpu):
    return request.param(gpu, gpu.array(0, 64))


async def run_behind_a_kernel(gpu, tensor, function, *arguments):
    """Call ``function`` while a slow kernel fills ``tensor`` with sevens."""
    kernel = gpu.launch(tensor.array, 7)
    async with started(function, *arguments) as call:
        # A call that did not wait would be over by then.
        with anyio.move_on_after(0.03):
            await call.ended.wait()
        assert not call.ended.is_set()
        # It does not wait for what is queued after it, which here never runs.
        gpu.launch(tensor.array, 9)
        kernel()
        assert await call.outcome() is None


@pytest.mark.parametrize("how", ["send", "write", "region", "request", "register"])
async def test_a_connection_sends_what_the_kernel_wrote(pair, gpu, tensor, how):
    async with pair(options=Options(receive_buffers=1)) as (near, far):
        sink, source = await far.register(bytearray(64), BOTH), await near.register(tensor)
        call = {
            "send": partial(near.send, tensor),
            "write": partial(near.write, tensor, sink.remote),
            "region": partial(near.write, source, sink.remote),
            "request": partial(near.execute, WriteWorkRequest(source.gather(), sink.remote)),
            "register": partial(near.register, tensor, BOTH),
        }[how]
        await run_behind_a_kernel(gpu, tensor, call)
        if how != "register":
            assert ((await far.receive()).data if how == "send" else sink.buffer) == b"\7" * 64


@pytest.mark.parametrize("how", ["read_into", "post"])
async def test_a_connections_read_is_not_overwritten_by_an_earlier_kernel(pair, gpu, tensor, how):
    async with pair() as (near, far):
        remote = (await far.register(b"\1" * 64, Access.REMOTE_READ)).remote
        request = ReadWorkRequest((await near.register(tensor)).scatter(), remote)

        async def read():
            if how == "post":
                await (await near.post(request)).wait()
            else:
                await near.read_into(tensor, remote)

        await run_behind_a_kernel(gpu, tensor, read)
    assert (tensor.array == 1).all()


@pytest.mark.parametrize("how", ["plain", "pinned", "pages"])
async def test_a_transfer_waits_at_either_end(target, gpu, tensor, how):
    wrap = partial(transfer.Pages, indices=[0], page_bytes=64) if how == "pages" else lambda x: [x]
    arrays, host = wrap(tensor), numpy.zeros(64, "u1")
    async with open_ends(target) as ends:
        if how == "pinned":
            await ends.sending_agent.register(arrays)
            await ends.receiving_agent.register(arrays)
        await ends.move(wrap(host), arrays)
        await run_behind_a_kernel(gpu, tensor, ends.move, arrays, wrap(host))
        assert (host == 7).all()
        host[:] = 1
        kernel = gpu.launch(tensor.array, 7, stream=6)
        async with ends.offered(wrap(host)) as (offer, _), started(offer.read_into, arrays) as read:
            await ends.move(b"the loop and the peer go on")
            assert not read.ended.is_set()
            kernel()
            assert await read.outcome() is None
    assert (tensor.array == 1).all()


async def test_a_waiting_send_keeps_its_place_and_can_be_declined_or_cancelled(target, gpu, tensor):
    gpu.launch(tensor.array, 7)
    async with open_ends(target) as ends:
        async with ends.offered(tensor) as (offer, sending):
            with anyio.move_on_after(0.03):
                await offer.read()
        assert isinstance(sending.error, transfer.DeclinedError)
        async with ends.offered(tensor) as (offer, sending), started(offer.read) as read:
            await ends.move(b"later")
            await sending.cancel()
        assert isinstance(read.error, transfer.WithdrawnError)


async def test_a_kernels_fault_is_raised(pair, gpu, tensor):
    gpu.has_faulted = True
    async with pair() as (near, _):
        with pytest.raises(OSError, match="cuEventQuery: 700"):
            await near.send(tensor)


async def test_a_broadcast_waits(target, gpu, tensor):
    copy = CudaArray(gpu.array(64, 64))

    async def body(group):
        if group.rank:
            await group.broadcast(copy)
        else:
            await run_behind_a_kernel(gpu, tensor, group.broadcast, tensor)

    await on_all_ranks(target, 2, body)
    assert (copy.array == 7).all()


def test_the_blocking_agent_waits_for_the_callers_stream_and_not_its_threads(target, gpu, tensor):
    open_agent = partial(transfer.open_blocking_agent, target.host, provider=target.provider)
    with open_agent() as sending, open_agent() as receiving:
        receiver, sender = receiving.connect(target.host, sending.port), sending.accept()
        kernel = gpu.launch(tensor.array, 7)
        sent = sender.start_send(b"", tensor)
        read = receiver.receive().start_read_into(copy := bytearray(64))
        with pytest.raises(TimeoutError):
            read.result(0.1)
        kernel()
        assert read.result() is sent.result() is None
    assert copy == b"\7" * 64
