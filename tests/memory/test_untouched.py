"""The CPU never touches memory that is not the host's. Here that would crash the process."""

import ctypes
import mmap
import os
from contextlib import contextmanager
from unittest import mock

import numpy
import pytest
from stand_in_tensors import CudaArray

from anyrdma import (
    Access,
    CompareSwapWorkRequest,
    FetchAddWorkRequest,
    Options,
    ReadWorkRequest,
    ReceiveWorkRequest,
    SendWorkRequest,
    WriteWorkRequest,
)
from anyrdma._core.memory.cuda import CudaMemory

pytestmark = [pytest.mark.anyio, pytest.mark.lab]

SIZE = 128 * 1024
#: Every size up to past the inline limit, and then either side of each other threshold.
SIZES = [*range(1, 130), 256, 512, 513, 4096, 65536, 65537, SIZE]
BOTH = Access.REMOTE_READ | Access.REMOTE_WRITE
_libc = ctypes.CDLL(None)


class Pages:
    """Memory with a second mapping, through which the test alone looks."""

    def __init__(self):
        with open(os.memfd_create("pages"), "wb") as file:
            file.truncate(SIZE)
            self.seen, hidden = (mmap.mmap(file.fileno(), SIZE) for _ in range(2))
        self.array = numpy.frombuffer(hidden, "u1")
        self.address = self.array.ctypes.data

    def protect(self, rights):
        assert not _libc.mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(SIZE), rights)

    @contextmanager
    def reachable(self):
        self.protect(mmap.PROT_READ | mmap.PROT_WRITE)
        yield
        self.protect(0)

    async def register(self, connection):
        with self.reachable():
            return await connection.register_address(self.address, SIZE, BOTH, owner=self.array)


@pytest.fixture
def anyio_backend(target):
    return "trio" if target.is_iwarp else "asyncio"


@pytest.fixture
def needs_hidden_sources(target):
    if target.name == "siw":
        pytest.skip("siw itself copies short sources through the process's addresses")


async def posted(near, work):
    await (await near.post(work)).wait()


def halves(make, size):
    return [make(0, size // 2), make(size // 2, size - size // 2)]


async def test_as_the_source_of_every_kind_of_write(pair, needs_hidden_sources):
    pages = Pages()
    async with pair() as (near, far):
        source, sink = await pages.register(near), await far.register(bytearray(SIZE), BOTH)
        remote = sink.remote

        def write(size):
            return WriteWorkRequest(source.gather(0, size), remote)

        ways = [
            lambda size: near.execute(write(size)),
            lambda size: near.execute([write(size), write(size)]),
            lambda size: posted(near, near.batch(write(size))),
            lambda size: near.execute(WriteWorkRequest(halves(source.gather, size), remote)),
            lambda size: near.execute([WriteWorkRequest(halves(source.gather, size), remote)] * 2),
            lambda size: near.execute(near.write_batch(source, [0], remote, [0], size)),
            lambda size: near.execute(near.write_batch(source, [0, 0], remote, [0, 0], size)),
            lambda size: near.write(source.gather(0, size), remote),
        ]
        for size in SIZES:
            for way in ways:
                pages.seen[:size] = data = os.urandom(size)
                await way(size)
                assert sink.buffer[:size] == data


async def test_as_the_source_and_destination_of_messages(pair, needs_hidden_sources):
    sent, received = Pages(), Pages()
    async with pair() as (near, far):
        source, sink = await sent.register(near), await received.register(far)

        def send(size):
            return SendWorkRequest(source.gather(0, size))

        ways = [
            lambda size: near.execute(send(size)),
            lambda size: near.execute(SendWorkRequest(halves(source.gather, size))),
            lambda size: near.send(source.gather(0, size)),
            lambda size: near.execute(send(size).with_immediate(1)),
            lambda size: near.write(source.gather(0, size), sink.remote, 1),
        ]
        for size in SIZES:
            for way in ways:
                sent.seen[:size] = data = os.urandom(size)
                pending = await far.post(ReceiveWorkRequest(sink.scatter()))
                await way(size)
                await pending.wait()
                assert received.seen[:size] == data


async def test_as_the_destination_of_reads_and_atomics(pair, target):
    pages = Pages()
    async with pair() as (near, far):
        sink = await pages.register(near)
        source = await far.register(bytearray(SIZE), BOTH | Access.REMOTE_ATOMIC)
        remote = source.remote
        ways = [
            lambda size: near.execute(ReadWorkRequest(sink.scatter(0, size), remote)),
            lambda size: near.execute(near.read_batch(sink, [0, 0], remote, [0, 0], size)),
            lambda size: near.read_into(sink.scatter(0, size), remote),
            lambda size: near.read_pages_into(sink.scatter(0, size), remote, [0], size),
        ]
        for size in SIZES:
            for way in ways:
                source.buffer[:size] = data = os.urandom(size)
                await way(size)
                assert pages.seen[:size] == data
        if not target.is_iwarp:
            for request in (
                FetchAddWorkRequest(sink.scatter(0, 8), remote, 1),
                CompareSwapWorkRequest(sink.scatter(0, 8), remote, 0, 0),
            ):
                source.buffer[:8] = data = os.urandom(8)
                await near.execute(request)
                assert pages.seen[:8] == data


async def test_a_cuda_tensor_that_is_not_registered_is_never_staged(pair, needs_hidden_sources):
    pages, register = Pages(), CudaMemory.register

    def pin(memory, domain, access):
        # As nvidia-peermem does, this lets the kernel pin what the CPU cannot reach.
        with pages.reachable():
            return register(memory, domain, access)

    pages.protect(0)
    with mock.patch.object(CudaMemory, "register", pin):
        async with pair(options=Options(receive_buffers=2)) as (near, far):
            other = await far.register(bytearray(SIZE), BOTH)
            for size in 1, 8, 80, 96, 97, 4096, 65536:
                tensor = CudaArray(pages.array[:size])
                pages.seen[:size] = data = os.urandom(size)
                await near.write(tensor, other.remote)
                await near.send(tensor)
                assert (await far.receive()).data == other.buffer[:size] == data
                other.buffer[:size] = data = os.urandom(size)
                await near.read_into(tensor, other.remote)
                assert pages.seen[:size] == data
