"""Tensors that change while we hold them, and autograd's view of what we write."""

import gc
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
from group_helpers import on_all_ranks
from stand_in_gpu import gpu, libcuda  # noqa: F401
from targets import soft_target
from transfer_helpers import open_ends, started

from anyrdma import Access, ReadWorkRequest, WriteWorkRequest, transfer
from anyrdma.testing import connection_pair, stream_pair

torch = pytest.importorskip("torch", reason="needs PyTorch")
pytestmark = pytest.mark.anyio

BOTH = Access.REMOTE_READ | Access.REMOTE_WRITE
#: The allocator reuses memory of the first size at once, and unmaps that of the second.
SIZES = [1000, 9 << 20]


def free_and_allocate(tensor):
    """This is what FSDP does between steps."""
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(tensor.nbytes)
    tensor.fill_(5)


CHANGES = {
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "freed and allocated": free_and_allocate,
    "grown": lambda tensor: tensor.untyped_storage().resize_(2 * tensor.nbytes),
    "shared": lambda tensor: tensor.share_memory_(),
    "set": lambda tensor: tensor.set_(torch.zeros_like(tensor)),
    "swapped": lambda tensor: torch.utils.swap_tensors(tensor, torch.zeros_like(tensor)),
}


@pytest.fixture(params=CHANGES.values(), ids=list(CHANGES))
def change(request):
    """Change a tensor, and return others, which would get its memory if that were free."""

    def change(tensor):
        size = len(tensor)
        request.param(tensor)
        return [torch.full((size,), 9.0) for _ in range(3)]

    return change


def assert_as_new(tensor):
    storage = tensor.untyped_storage()
    assert not vars(storage)
    assert storage.is_shared() or storage.resizable()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("pinned", [False, True])
def test_a_send_gives_the_lent_values(change, size, pinned):
    source, copy = torch.ones(size), torch.zeros(size)
    with (
        transfer.open_blocking_agent("127.0.0.1", provider="soft") as sending,
        transfer.open_blocking_agent("127.0.0.1", provider="soft") as receiving,
    ):
        receiver, sender = receiving.connect("127.0.0.1", sending.port), sending.accept()
        if pinned:
            sending.register(source)
        sent = sender.start_send(b"", source)
        others = change(source)
        receiver.receive().read_into(copy)
        sent.result()
    assert (copy == 1).all()
    assert all((other == 9).all() for other in others)
    assert_as_new(source)
    assert_as_new(copy)


@pytest.mark.parametrize(
    ("carrier", "size"),
    [("rails", 1000), ("shortcuts", 1000), ("shortcuts", 1 << 20)],
    indirect=["carrier"],
)
async def test_a_read_into_a_tensor_that_moves_raises_and_harms_no_other(change, carrier, size):
    destination, others = torch.zeros(size), []

    def change_once(_):
        # A short read lasts one checkpoint, so another task could miss it.
        others.extend([] if others else change(destination))

    async with (
        open_ends(soft_target()) as ends,
        ends.offered(torch.ones(size)) as (offer, sending),
        started(partial(offer.read_into, progress=change_once), destination) as read,
    ):
        pass
    assert others
    assert isinstance(sending.error, transfer.DeclinedError)
    assert "resized, freed or replaced" in str(read.error)
    assert all((other == 9).all() for other in others)


async def test_a_region_keeps_its_memory_and_refuses_work_once_the_tensor_has_left(change):
    tensor = torch.ones(1000)
    async with connection_pair() as (near, far):
        region, other = await far.register(tensor, BOTH), await near.register(bytearray(4000), BOTH)
        others = change(tensor)
        await near.read_into(copy := torch.zeros(1000), region.remote)
        await near.write(bytes(4000), region.remote)
        for call in far.write, far.read_into:
            with pytest.raises(RuntimeError, match="register or read it again"):
                await call(region, other.remote)
    assert (copy == 1).all()
    assert all((other == 9).all() for other in others)
    assert_as_new(tensor)


async def test_a_region_keeps_shared_memory_that_its_tensor_has_left():
    model = torch.nn.Linear(512, 512, bias=False).share_memory()
    torch.nn.init.ones_(model.weight)
    async with connection_pair() as (near, far):
        region = await far.register(model.weight, BOTH)
        model.half()
        await near.read_into(copy := torch.zeros(512, 512), region.remote)
    assert (copy == 1).all()


async def test_a_stream_keeps_its_bytes_from_a_tensor_that_has_moved(change):
    tensor = torch.zeros(1)
    async with stream_pair() as (near, far):
        async with started(far.receive_into, tensor) as receiving:
            await anyio.wait_all_tasks_blocked()
            change(tensor)
            await near.send(b"kept")
        assert isinstance(receiving.error, RuntimeError)
        assert await far.receive() == b"kept"


async def test_a_collective_whose_tensor_moves_raises(change):
    tensors = [torch.ones(1000), torch.ones(1000)]

    async def body(group):
        if group.rank == 0:
            with pytest.raises(RuntimeError, match="resized, freed or replaced"):
                await group.all_reduce(tensors[0])
            return
        while tensors[0].untyped_storage().resizable():
            await anyio.lowlevel.checkpoint()
        change(tensors[0])
        await group.all_reduce(tensors[1])

    await on_all_ranks(soft_target(), 2, body)
    assert (tensors[1] == 2).all()


async def test_pages_take_a_tensor_as_it_is_at_each_use():
    cache = torch.ones(4, 8)
    pages = transfer.Pages([cache], [3], 32)
    async with open_ends(soft_target()) as ends:
        cache.resize_(1 << 16, 8).fill_(2)
        assert ((await ends.move(pages))[0] == 2).all()
        cache.resize_(2, 8)
        with pytest.raises(ValueError, match="index 3 lies outside"):
            await ends.sender.send(b"", pages)
        cache.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="has no memory"):
            await ends.sender.send(b"", pages)


async def test_a_storage_is_held_until_its_last_user_lets_go_in_any_order():
    tensor = torch.arange(8.0)
    storage = tensor.untyped_storage()
    async with connection_pair() as (near, _):
        first, second = await near.register(tensor[:4]), await near.register(tensor[4:])
        await first.aclose()
        with pytest.raises(RuntimeError, match="not resizable"):
            torch.empty(0).set_(storage).resize_(100)
        storage.resize_(64)
        third = await near.register(tensor)
        await second.aclose()
        assert not storage.resizable()
        gc.disable()
        try:
            await third.aclose()
            assert_as_new(tensor)
        finally:
            gc.enable()
    assert tensor.resize_(100)[:8].tolist() == list(range(8))


async def test_storages_that_cannot_be_resized_stay_as_they_are():
    shared, fixed = torch.ones(8).share_memory_(), torch.frombuffer(bytearray(32), dtype=torch.int)
    async with connection_pair() as (near, _):
        for tensor in shared, fixed:
            await near.register(tensor)
        assert shared.is_shared()
        with pytest.raises(RuntimeError, match="not resizable"):
            fixed.untyped_storage().resize_(0)
    assert not fixed.untyped_storage().resizable()


def awaiting_backward():
    weight = torch.nn.Parameter(torch.ones(4))
    return weight, (weight * weight).sum()


def assert_refuses_backward(loss):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


async def test_autograd_sees_what_a_connection_or_a_stream_writes_and_not_what_it_reads():
    async with connection_pair() as (near, far), stream_pair() as (sending, receiving):
        remote = (await far.register(bytearray(16), BOTH)).remote
        await sending.send(bytes(16))

        async def by_request(weight, run):
            await run(ReadWorkRequest((await near.register(weight)).scatter(), remote))

        for write in (
            lambda weight: near.read_into(weight, remote),
            lambda weight: near.read_pages_into(weight, remote, [0], 16),
            partial(by_request, run=near.execute),
            partial(by_request, run=near.post),
            receiving.receive_into,
        ):
            weight, loss = awaiting_backward()
            await write(weight)
            assert_refuses_backward(loss)

        weight, loss = awaiting_backward()
        source, sink = await near.register(weight), await near.register(bytearray(16))
        await near.write(weight, remote)
        await near.execute(
            [WriteWorkRequest(source.gather(), remote), ReadWorkRequest(sink.scatter(), remote)]
        )
        loss.backward()


@pytest.mark.parametrize(
    "wrap",
    [lambda weight: {"w": weight.detach()}, partial(transfer.Pages, indices=[0], page_bytes=16)],
)
async def test_autograd_sees_what_a_transfer_writes(wrap):
    (source, source_loss), (weight, loss) = awaiting_backward(), awaiting_backward()
    async with open_ends(soft_target()) as ends:
        await ends.move(wrap(source), wrap(weight))
        with torch.inference_mode():
            await ends.move(wrap(source), wrap(torch.zeros(4)))
    assert_refuses_backward(loss)
    source_loss.backward()


async def test_autograd_sees_what_a_collective_writes():
    async def body(group):
        at_root = group.rank == 0
        for is_written, call in (
            (not at_root, group.broadcast),
            (True, group.all_reduce),
            (at_root, group.reduce),
            (True, group.reduce_scatter),
            (True, lambda weight: group.all_gather(weight, torch.ones(2))),
            (at_root, lambda weight: group.gather(weight, torch.ones(2))),
            (True, lambda weight: group.scatter(weight, torch.ones(8))),
            (True, lambda weight: group.all_to_all(weight, torch.ones(4))),
            (False, lambda weight: group.all_gather(torch.ones(8), weight)),
        ):
            weight, loss = awaiting_backward()
            await call(weight)
            assert_refuses_backward(loss) if is_written else loss.backward()

    await on_all_ranks(soft_target(), 2, body)


async def test_offsets_in_a_tensor_too_narrow_for_the_region_are_refused():
    async with connection_pair() as (near, far):
        remote = (await far.register(bytearray(1 << 16), BOTH)).remote
        offsets = torch.tensor([17], dtype=torch.int16) * 4096
        with pytest.raises(ValueError, match="may have wrapped"):
            await near.read_pages_into(bytearray(8), remote, offsets, 8)


async def test_a_tensor_on_a_gpu_waits_for_the_current_stream_of_that_gpu(
    gpu,  # noqa: F811
    strict,
    target,
    monkeypatch,
):
    class OnGpu(torch.Tensor):
        is_cpu, is_cuda, device = False, True, torch.device("cuda:1")

    def current_stream(device):
        assert device == OnGpu.device
        return SimpleNamespace(cuda_stream=gpu.current_stream())

    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    tensor = torch.from_numpy(array := gpu.array(0, 8)).as_subclass(OnGpu)
    kernel = gpu.launch(array, 7)
    async with open_ends(target) as ends, started(ends.move, tensor, copy := bytearray(8)) as call:
        with anyio.move_on_after(0.1):
            await call.ended.wait()
        kernel()
    assert (call.error, copy) == (None, b"\7" * 8)
