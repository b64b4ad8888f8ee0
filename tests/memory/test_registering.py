"""Registering by address, with relaxed ordering, and files."""

import errno
import mmap
import socket
import subprocess
import weakref

import numpy
import pytest
from strict_double.native import failing, ffi

from anyrdma import Access, RdmaError, UnsupportedError
from anyrdma._verbs.objects.library import load
from anyrdma.testing import connection_pair

pytestmark = pytest.mark.anyio

BOTH = Access.REMOTE_READ | Access.REMOTE_WRITE


async def test_host_memory_at_an_address_is_held_with_its_owner(pair):
    array = numpy.arange(16, dtype="u1")
    address, alive = array.ctypes.data, weakref.ref(array)
    async with pair() as (near, far):
        region = await far.register_address(address + 4, 4, BOTH, owner=array, host_accessible=True)
        del array
        await near.read_into(data := bytearray(4), region.remote)
        assert data == region.buffer == bytes([4, 5, 6, 7])
        assert alive() is not None
        await region.aclose()
        assert alive() is None


async def test_device_memory_is_held_with_its_owner(pair, target):
    if target.provider == "soft":
        pytest.skip("soft cannot register a device's memory")
    array = numpy.zeros(16, "u1")
    alive = weakref.ref(array)
    async with pair() as (near, far):
        region = await near.register_address(array.ctypes.data, 16, owner=array)
        del array
        await near.read_into(region, (await far.register(b"x" * 16, Access.REMOTE_READ)).remote)
        assert alive().tobytes() == b"x" * 16
        await region.aclose()
        assert alive() is None


async def test_soft_refuses_device_memory_and_mistakes_are_named():
    async with connection_pair() as (near, _):
        with pytest.raises(UnsupportedError, match="host_accessible=True"):
            await near.register_address(4096, 8, owner=None)
        with socket.socket() as any_file, pytest.raises(UnsupportedError, match="soft"):
            await near.register_dmabuf(any_file.fileno(), 0, 8, owner=None)
        with pytest.raises(ValueError, match="null"):
            await near.register_address(0, 8, owner=None, host_accessible=True)
        with pytest.raises(ValueError, match="length"):
            await near.register_address(4096, -1, owner=None)


async def test_relaxed_ordering_changes_no_result(pair):
    async with pair() as (near, far):
        source = await far.register(b"relaxed", Access.REMOTE_READ | Access.RELAXED_ORDERING)
        sink = await near.register(bytearray(7), Access.RELAXED_ORDERING)
        await near.read_into(sink, source.remote)
        assert sink.buffer == b"relaxed"


async def test_relaxed_ordering_reaches_the_driver(pair, strict, monkeypatch):
    verbs, flags = load().verbs, []

    def register(domain, start, length, address, access):
        assert address == int(ffi.cast("uintptr_t", start))
        flags.append(access)
        return verbs.ibv_reg_mr(domain, start, length, access)

    monkeypatch.setattr(verbs, "ibv_reg_mr_iova2", register, raising=False)
    async with pair() as (near, _):
        await near.register(b"plain")
        await near.register(b"relaxed", Access.RELAXED_ORDERING)
    assert flags == [1 << 20]


async def assert_only_a_source(pair, mapping):
    mapping[:6] = b"weight"
    async with pair() as (near, far):
        region = await far.register(mapping, Access.REMOTE_READ)
        await near.read_into(data := bytearray(6), region.remote)
        assert data == b"weight"
        assert region.access == Access.REMOTE_READ
        with pytest.raises(ValueError, match="would not pin it for writing"):
            region.scatter()
        with pytest.raises(RdmaError, match="cannot be pinned with these rights"):
            await far.register(mapping, BOTH)


async def test_what_cannot_be_pinned_for_writing_is_a_source(pair, strict, monkeypatch):
    verbs = load().verbs
    register = verbs.ibv_reg_mr

    def refuse_writing(domain, start, length, access):
        if length == 12345 and access & Access.LOCAL_WRITE.value:
            return failing(errno.EFAULT, ffi.NULL)
        return register(domain, start, length, access)

    monkeypatch.setattr(verbs, "ibv_reg_mr", refuse_writing)
    await assert_only_a_source(pair, bytearray(12345))


@pytest.fixture
def ext4(tmp_path):
    image, folder = tmp_path / "image", tmp_path / "mounted"
    folder.mkdir()
    subprocess.run(["mkfs.ext4", "-q", image, "4M"], check=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.lab
async def test_a_writable_mapping_of_a_file_on_ext4_is_a_source(pair, ext4):
    with (ext4 / "file").open("w+b") as file:
        file.truncate(8192)
        with mmap.mmap(file.fileno(), 0) as mapping:
            await assert_only_a_source(pair, mapping)
