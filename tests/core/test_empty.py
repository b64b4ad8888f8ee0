"""Memory of no bytes is memory like any other."""

import numpy
import pytest

from anyrdma import Access, ReadWorkRequest, ReceiveWorkRequest, SendWorkRequest, WriteWorkRequest
from anyrdma.testing import connection_pair

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "empty", [b"", bytearray(), numpy.zeros((3, 0))], ids=["bytes", "bytearray", "array"]
)
async def test_an_empty_buffer_can_be_registered_and_used(target, empty):
    async with connection_pair(target.provider, host=target.host) as (a, b):
        source = await a.register(empty, Access.REMOTE_READ)
        sink = await a.register(bytearray())
        far = await b.register(bytearray(), Access.REMOTE_READ | Access.REMOTE_WRITE)
        assert (source.length, source.remote.length, source.buffer) == (0, 0, b"")

        pending = await b.post(ReceiveWorkRequest(far.scatter()))
        await a.execute(SendWorkRequest(source.gather()))
        assert (await pending.wait()).byte_length == 0
        await a.execute(WriteWorkRequest(source.gather(), far.remote))
        await a.execute(ReadWorkRequest(sink.scatter(), far.remote))
        await a.write(empty, far.remote)
        await a.read_into(sink, far.remote)
        await a.read_into(bytearray(), far.remote)
        with pytest.raises(ValueError, match="1 bytes"):
            await a.write(b"!", far.remote)
        await source.aclose()


@pytest.mark.parametrize("host_accessible", [False, True])
async def test_so_can_the_null_pointer_of_an_empty_tensor(target, host_accessible):
    async with connection_pair(target.provider, host=target.host) as (a, _):
        region = await a.register_address(0, 0, owner=None, host_accessible=host_accessible)
        assert region.length == 0
