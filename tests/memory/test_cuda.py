"""CUDA memory, against a stand-in for NVIDIA's driver. The "GPU's" memory is really the host's."""

import errno
import gc
import mmap
import os
import weakref

import numpy
import pytest
from stand_in_tensors import CUDA, CudaArray, Tensor
from strict_double.native import failing, ffi

from anyrdma import Access, RdmaError, UnsupportedError
from anyrdma._core.memory import cuda
from anyrdma._util import cuda as driver
from anyrdma._verbs.objects.library import load

pytestmark = pytest.mark.anyio

BOTH = Access.REMOTE_READ | Access.REMOTE_WRITE
PAGE = mmap.PAGESIZE


@pytest.fixture
def dmabufs(strict, monkeypatch):
    """Teach the double to register a dma-buf. The list has the arguments of each call."""
    verbs, calls = load().verbs, []
    by_address = verbs.ibv_reg_mr

    def register(domain, offset, length, address, descriptor, access):
        calls.append((offset, length, address))
        if offset % PAGE != address % PAGE or offset + length > os.fstat(descriptor).st_size:
            return failing(errno.EINVAL, ffi.NULL)
        return by_address(domain, ffi.cast("void *", address), length, access)

    monkeypatch.setattr(verbs, "ibv_reg_dmabuf_mr", register, raising=False)
    return calls


@pytest.fixture
def no_peer_memory(strict, gpu, monkeypatch):
    """Without nvidia-peermem, the kernel cannot pin a GPU's addresses."""
    verbs = load().verbs
    register = verbs.ibv_reg_mr

    def refuse(domain, start, length, access):
        if gpu.base <= int(ffi.cast("uintptr_t", start)) < gpu.base + gpu.size:
            return failing(errno.EFAULT, ffi.NULL)
        return register(domain, start, length, access)

    monkeypatch.setattr(verbs, "ibv_reg_mr", refuse)


async def assert_usable(pair, tensor):
    size = tensor.array.nbytes
    async with pair() as (near, far):
        region = await far.register(tensor, BOTH)
        await near.write(data := os.urandom(size), region.remote)
        await near.read_into(back := bytearray(size), region.remote)
        assert tensor.array.tobytes() == back == data
        with pytest.raises(ValueError, match="not in the host's memory"):
            _ = region.buffer


@pytest.mark.parametrize("wrap", [CudaArray, lambda array: Tensor(array, device=CUDA)])
@pytest.mark.parametrize("is_virtual", [False, True])
async def test_it_is_registered_as_a_dmabuf_of_whole_pages(
    pair, gpu, dmabufs, no_peer_memory, wrap, is_virtual
):
    gpu.is_virtual = is_virtual
    await assert_usable(pair, wrap(gpu.array(PAGE + 512, PAGE)))
    assert (gpu.exported_base, gpu.exported_size) == (gpu.base + PAGE, 2 * PAGE)
    assert dmabufs == [(512, PAGE, gpu.base + PAGE + 512)]
    assert (gpu.synchronous, gpu.context_flags) == ((0, 0x84) if is_virtual else (1, 4))


async def test_memory_whose_copies_cannot_be_made_synchronous_is_refused(pair, gpu, dmabufs):
    gpu.is_virtual, gpu.has_context_flags = True, False
    async with pair() as (near, _):
        with pytest.raises(UnsupportedError, match=r"stale.*cuCtxSetFlags.*CUDA 12\.1"):
            await near.register(CudaArray(gpu.array(0, 8)))


async def test_a_gpu_without_dmabufs_is_registered_by_address(pair, gpu, dmabufs):
    gpu.has_dmabuf = False
    await assert_usable(pair, CudaArray(gpu.array(8, 100)))
    assert gpu.synchronous
    assert not dmabufs


async def test_a_device_without_dmabufs_registers_by_address(pair, target, gpu):
    if target.name not in ("strict", "rxe", "siw"):
        pytest.skip("needs a device that cannot register a dma-buf")
    await assert_usable(pair, CudaArray(gpu.array(8, 100)))
    assert gpu.exported_size == PAGE


@pytest.mark.parametrize(
    ("lack", "named"),
    [
        ("driver", "cannot load .*nothing"),
        ("export", "open kernel modules"),
        ("import", "ibv_reg_dmabuf_mr.*rdma-core 34"),
        ("allocation", "cuPointerGetAttribute: CUDA_ERROR_INVALID_VALUE"),
    ],
)
async def test_failure_names_what_is_missing(pair, gpu, no_peer_memory, monkeypatch, lack, named):
    tensor = CudaArray(gpu.array(PAGE, 8))
    if lack == "driver":
        monkeypatch.setattr(driver, "LIBRARY", "/nothing")
    gpu.has_dmabuf = lack != "export"
    async with pair() as (near, _):
        if lack == "allocation":
            tensor = CudaArray(numpy.zeros(1))
            tensor.__cuda_array_interface__["data"] = gpu.base + gpu.size, False
            monkeypatch.setattr(load().verbs, "ibv_reg_mr", lambda *_: failing(14, ffi.NULL))
        with pytest.raises(UnsupportedError, match=f"{named}.*modprobe nvidia-peermem"):
            await near.register(tensor)


async def test_with_peer_memory_loaded_its_own_error_is_raised(pair, gpu, no_peer_memory):
    cuda.PEER_MEMORY_MODULE.mkdir()
    async with pair() as (near, _):
        with pytest.raises(RdmaError, match="ibv_reg_mr") as caught:
            await near.register(CudaArray(gpu.array(0, 8)))
    assert "As a dma-buf it failed too" in caught.value.__notes__[0]


async def test_a_failure_does_not_keep_the_tensor_for_the_collector(pair, gpu, no_peer_memory):
    cuda.PEER_MEMORY_MODULE.mkdir()
    tensor = CudaArray(gpu.array(0, 8))
    alive = weakref.ref(tensor)
    async with pair() as (near, _):
        gc.disable()
        try:
            with pytest.raises(RdmaError, match="ibv_reg_mr"):
                await near.register(tensor)
            del tensor
            assert alive() is None
        finally:
            gc.enable()


async def test_a_gpus_address_without_peer_memory_gets_the_remedy(pair, gpu, no_peer_memory):
    async with pair() as (near, _):
        with pytest.raises(RdmaError, match=r"nvidia-peermem.*register_dmabuf"):
            await near.register_address(gpu.base, 8, owner=None)


async def test_managed_memory_is_refused(pair, gpu, strict):
    gpu.managed = True
    async with pair() as (near, _):
        with pytest.raises(ValueError, match="managed CUDA memory"):
            await near.register(CudaArray(gpu.array(0, 8)))


async def test_a_dmabuf_of_the_callers_is_registered_and_stays_theirs(pair, gpu, dmabufs):
    descriptor = os.memfd_create("dma-buf")
    os.ftruncate(descriptor, 2 * PAGE)
    async with pair() as (near, _):
        region = await near.register_dmabuf(descriptor, PAGE + 8, 64, BOTH, owner=None)
        with pytest.raises(RdmaError, match=r"ibv_reg_dmabuf_mr.*dma-buf that holds"):
            await near.register_dmabuf(descriptor, PAGE, 2 * PAGE, owner=None)
        os.close(descriptor)
        assert (region.remote.address, region.length) == (PAGE + 8, 64)
        assert dmabufs[0] == (PAGE + 8, 64, PAGE + 8)
        with pytest.raises(RdmaError, match=f"descriptor {descriptor}: Bad file"):
            await near.register_dmabuf(descriptor, 0, 64, owner=None)
