"""Tensors in the host's memory, through DLPack."""

import gc
import os
import weakref

import numpy
import pytest
from stand_in_tensors import (
    CUDA,
    ROCM,
    CudaArray,
    ImmutableTensor,
    JaxArray,
    NumPyLookalike,
    OldTensor,
    Parameter,
    Tensor,
    bfloat16,
)

from anyrdma import Access, Options, ReadWorkRequest, UnsupportedError
from anyrdma.testing import connection_pair, stream_pair

pytestmark = pytest.mark.anyio

BOTH = Access.REMOTE_READ | Access.REMOTE_WRITE


def tensors():
    return [
        Tensor(numpy.zeros((3, 5), "f4")),
        Tensor(numpy.zeros((), "i8")),
        Tensor(numpy.zeros((4, 1, 6), "?")[1:3]),
        Tensor(numpy.zeros(70_000, "u1")),
        OldTensor(numpy.zeros(7, "c8")),
        Parameter(numpy.zeros(9, "f2")),
        NumPyLookalike(numpy.zeros(2, "i4")),
        bfloat16((2, 3)),
    ]


async def test_every_call_uses_a_tensor_in_place(pair):
    options = Options(receive_buffers=2, max_message_size=70_000)
    async with pair(options=options) as (near, far):
        for tensor in tensors():
            size = tensor.array.nbytes
            async with await far.register(tensor, BOTH) as region:
                await near.write(data := os.urandom(size), region.remote)
                await near.read_into(back := bytearray(size), region.remote)
                assert tensor.array.tobytes() == back == data
            async with await far.register(bytearray(data := os.urandom(size)), BOTH) as region:
                await near.read_into(tensor, region.remote)
                assert tensor.array.tobytes() == data
                region.buffer[:] = bytes(size)
                await near.write(tensor, region.remote)
                await near.send(tensor)
                assert (await far.receive()).data == region.buffer == data


async def test_a_stream_sends_and_fills_tensors():
    source, destination = Tensor(numpy.arange(6.0)), Parameter(numpy.zeros(6))
    async with stream_pair() as (near, far):
        await near.send(Tensor(numpy.zeros((0, 3))))
        await near.send(source)
        assert await far.receive_into(destination) == 48
        with pytest.raises(TypeError, match=r"tensor\.cpu\(\)"):
            await near.send(Tensor(numpy.zeros(3), device=CUDA))
    assert (destination.array == source.array).all()


@pytest.mark.parametrize("kind", [Tensor, OldTensor])
async def test_a_tensor_lives_for_as_long_as_its_region(pair, kind):
    array = numpy.arange(8, dtype="u1")
    alive = weakref.ref(array)
    async with pair() as (near, far):
        region = await far.register(kind(array), Access.REMOTE_READ)
        del array
        gc.collect()
        sink = await near.register(bytearray(8))
        await near.execute(ReadWorkRequest(sink.scatter(), region.remote))
        assert alive() is not None
        assert sink.buffer == bytes(range(8))
        await region.aclose()
        assert alive() is None


@pytest.mark.skipif(
    numpy.lib.NumpyVersion(numpy.__version__) < "2.1.0",
    reason="needs a NumPy with version 1 of DLPack",
)
async def test_a_read_only_tensor_is_only_a_source():
    tensor = Tensor(numpy.frombuffer(b"constant", "u1"))
    async with connection_pair() as (near, far):
        region = await far.register(tensor, Access.REMOTE_READ)
        with pytest.raises(ValueError, match="read-only"):
            await near.read_into(tensor, region.remote)
        with pytest.raises(ValueError, match="read-only"):
            await far.register(tensor, BOTH)


@pytest.mark.parametrize("kind", [ImmutableTensor, JaxArray])
async def test_an_immutable_tensor_is_only_a_source_though_dlpack_does_not_say_so(kind):
    tensor = kind(numpy.ones(8, "u1"))
    async with connection_pair() as (near, far), stream_pair() as (stream, _):
        region = await far.register(bytearray(8), BOTH)
        for fill in (
            lambda: near.read_into(tensor, region.remote),
            lambda: near.register(tensor, BOTH),
            lambda: stream.receive_into(tensor),
        ):
            with pytest.raises(ValueError, match="read-only"):
                await fill()
        await near.write(tensor, region.remote)
        assert region.buffer == tensor.array.tobytes() == b"\1" * 8


@pytest.mark.parametrize(
    ("tensor", "error", "remedy"),
    [
        (Tensor(numpy.zeros((3, 5)).T), ValueError, r"tensor\.contiguous\(\)"),
        (Tensor(numpy.zeros(8)[::2]), ValueError, r"tensor\.contiguous\(\)"),
        (CudaArray(numpy.zeros(8)[::2]), ValueError, r"tensor\.contiguous\(\)"),
        (Tensor(numpy.zeros(8), device=ROCM), ValueError, "register_dmabuf"),
        (Tensor(numpy.zeros(8), device=CUDA), UnsupportedError, r"soft.*tensor\.cpu\(\)"),
        (CudaArray(numpy.zeros(8)), UnsupportedError, r"soft.*tensor\.cpu\(\)"),
    ],
    ids=["transposed", "strided", "strided on a GPU", "ROCm", "CUDA", "CUDA's interface"],
)
async def test_what_cannot_be_used_is_refused_with_the_remedy(tensor, error, remedy):
    async with connection_pair() as (near, far):
        remote = (await far.register(bytearray(200), BOTH)).remote
        for call in (
            near.register,
            near.send,
            lambda tensor: near.write(tensor, remote),
            lambda tensor: near.read_into(tensor, remote),
        ):
            with pytest.raises(error, match=remedy) as caught:
                await call(tensor)
            assert "to fill it, read into such a copy and then copy that back" in str(caught.value)
        await near.write(b"unharmed", remote)
