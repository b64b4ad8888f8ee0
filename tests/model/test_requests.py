"""Elements and requests check their arguments when they are made."""

import pytest

from anyrdma import (
    ReadWorkRequest,
    ReceiveWorkRequest,
    RemoteMemoryRegion,
    SendWorkRequest,
    WriteWorkRequest,
    open_fabric,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
async def domain():
    async with open_fabric("soft") as fabric:
        yield await fabric.open_domain()


@pytest.fixture
async def region(domain):
    return await domain.register(bytearray(10))


async def test_elements_stay_inside_their_region(region):
    for make in (region.gather, region.scatter):
        assert (make(4).offset, make(4).length, make(4).region) == (4, 6, region)
        assert make(10).length == 0
        for span in [(-1, 1), (11, None), (5, 6), (5, -1)]:
            with pytest.raises(ValueError, match="outside the region of 10 bytes"):
                make(*span)
        with pytest.raises(TypeError):
            make(1.0)


async def test_read_only_memory_is_no_destination(domain):
    region = await domain.register(b"frozen")
    with pytest.raises(ValueError, match="read-only"):
        region.scatter()


async def test_sources_and_destinations_are_not_interchangeable(region):
    for wrong in (region.scatter(), [region.gather(), region.scatter()], region, b"bytes"):
        with pytest.raises(TypeError, match=r"region\.gather\(\)"):
            SendWorkRequest(wrong)
    with pytest.raises(TypeError, match=r"region\.scatter\(\)"):
        ReceiveWorkRequest(region.gather())


async def test_local_data_may_be_shorter_than_the_remote_but_not_longer(region):
    for kind, make in ((WriteWorkRequest, region.gather), (ReadWorkRequest, region.scatter)):
        assert kind([make(0, 2), make(5, 3)], RemoteMemoryRegion(0, 6, 1)).length == 5
        with pytest.raises(ValueError, match="longer than the remote"):
            kind([make(0, 2), make(5, 3)], RemoteMemoryRegion(0, 4, 1))
        with pytest.raises(TypeError, match=r"region\.remote"):
            kind(make(), region)


async def test_with_immediate_makes_a_copy(region):
    plain = SendWorkRequest(region.gather())
    assert repr(plain.with_immediate(7)) == "<SendWorkRequest of 10 bytes with immediate 7>"
    assert repr(plain) == "<SendWorkRequest of 10 bytes>"


@pytest.mark.parametrize("value", [-1, 2**32])
def test_an_immediate_has_32_unsigned_bits(value):
    with pytest.raises(ValueError, match="32 unsigned bits"):
        SendWorkRequest.only_immediate(value)
