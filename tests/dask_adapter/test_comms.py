"""Comms, made as Dask makes them: by scheme, through the entry point."""

import asyncio
import errno
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import anyio
import dask.config
import numpy
import pytest
from distributed import Scheduler, Worker
from distributed.comm import CommClosedError, connect, listen
from distributed.comm import utils as comm_utils
from distributed.protocol import to_serialize
from distributed.security import Security
from leak_watch import process_resources, returns_to
from targets import lab_targets

from anyrdma import Access, Domain, RdmaError, RdmaStream

pytestmark = pytest.mark.anyio

MIB = 1 << 20


def noise(size, seed=0):
    return numpy.random.default_rng(seed).integers(0, 256, size, dtype="u1")


async def assert_carries(sender, receiver, *arrays):
    message = {"op": "data", "arrays": [to_serialize(array) for array in arrays]}
    written, received = await asyncio.gather(sender.write(message), receiver.read())
    assert written >= sum(array.nbytes for array in arrays)
    assert received["op"] == "data"
    for sent, arrived in zip(arrays, received["arrays"], strict=True):
        assert numpy.array_equal(sent, arrived)
        assert arrived.flags.writeable
    return received["arrays"]


@pytest.fixture
def streamed(monkeypatch):
    """The size of each send on any stream."""
    sizes = []
    send = RdmaStream.send

    def counting(self, item):
        sizes.append(len(item))
        return send(self, item)

    monkeypatch.setattr(RdmaStream, "send", counting)
    return sizes


@pytest.fixture
def regions(monkeypatch):
    """Every region that is made of a caller's memory, with that memory's address."""
    made = []
    register = Domain._register

    async def recording(self, memory, access):
        region = await register(self, memory, access)
        made.append((region, numpy.frombuffer(region.buffer, "u1").ctypes.data))
        return region

    monkeypatch.setattr(Domain, "_register", recording)
    return made


@pytest.mark.host
@pytest.mark.parametrize("size", [100, 200_000, 4 * MIB])
async def test_a_failed_write_keeps_no_buffer_exported(comm_pair, monkeypatch, size):
    async def fail(self, item):
        raise anyio.BrokenResourceError

    data = bytearray(size)
    async with comm_pair() as (client, _):
        with monkeypatch.context() as patch:
            patch.setattr(RdmaStream, "send", fail)
            with pytest.raises(CommClosedError) as caught:
                await client.write({"data": to_serialize(data)})
        data.clear()
        assert caught.value.__traceback__


async def test_messages_of_every_size_go_both_ways(comm_pair, target):
    async with comm_pair() as (client, server):
        assert client.extra_info["provider"] == target.provider
        assert client.local_address == server.peer_address
        assert client.peer_address == server.local_address
        sizes = [0, 1, 65535, 65536, MIB // 2 - 1, MIB // 2, 3, MIB]
        for sender, receiver in (client, server), (server, client):
            await assert_carries(sender, receiver, *map(noise, sizes))


async def test_a_large_frame_goes_from_its_array_to_its_array(comm_pair, streamed, regions):
    array = numpy.asfortranarray(noise(2 * MIB).view("i4").reshape(512, -1))
    async with comm_pair() as (client, server):
        (arrived,) = await assert_carries(client, server, array)
        assert sum(streamed) < 2000
        assert [address for _, address in regions] == [array.ctypes.data, arrived.ctypes.data]
        assert all("closed" in repr(region) for region, _ in regions)


@pytest.mark.host
async def test_a_frame_beyond_the_shard_size_is_not_copied_together(comm_pair, regions):
    async with comm_pair() as (client, server):
        (arrived,) = await assert_carries(client, server, noise(65 * MIB))
        assert regions[-1][1] == arrived.ctypes.data


@pytest.mark.host
async def test_a_writer_lets_go_before_the_peer_has_asked_to_read(comm_pair):
    async with comm_pair() as (client, server):
        array = noise(MIB)
        alive = weakref.ref(array)
        await client.write(to_serialize(array))
        del array
        assert alive() is None
        assert numpy.array_equal(await server.read(), noise(MIB))


@pytest.mark.host
@pytest.mark.parametrize("lacking", ["neither", "sender", "receiver", "every other"])
async def test_both_ends_write_at_once_whoever_lacks_locked_memory(
    comm_pair, monkeypatch, streamed, lacking
):
    pin, calls = Domain._pin, []

    async def failing(self, memory, access):
        calls.append("sender" if Access.REMOTE_READ in access else "receiver")
        if lacking == calls[-1] or (lacking == "every other" and len(calls) % 2):
            raise RdmaError(errno.ENOMEM, "no locked memory")
        return await pin(self, memory, access)

    async def talk(sender, receiver):
        for seed in range(4):
            await assert_carries(sender, receiver, noise(5 * MIB, seed), noise(9), noise(MIB, seed))

    monkeypatch.setattr(Domain, "_pin", failing)
    async with comm_pair() as (client, server):
        await asyncio.gather(talk(client, server), talk(server, client))
    assert (sum(streamed) > MIB) == (lacking != "neither")


@pytest.mark.lab
def test_the_kernels_limit_on_locked_memory_costs_only_a_copy():
    script = Path(__file__).with_name("little_locked_memory.py")
    hosts = [target.host for target in lab_targets()]
    # Without this capability even root is held to the limit.
    command = ["setpriv", "--bounding-set=-ipc_lock", sys.executable, script, *hosts]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stdout.split() == ["READ", "stream", "stream"] * len(hosts), ended.stderr
    assert ended.stderr.count("RLIMIT_MEMLOCK") == 1


@pytest.mark.host
async def test_concurrent_writes_arrive_whole_and_in_order(comm_pair):
    arrays = [noise(size) for size in (MIB, 5, 200_000, MIB, 7)]

    async def read_all(comm):
        return [await comm.read() for _ in arrays]

    async with comm_pair() as (client, server):
        writes = [client.write(to_serialize(array)) for array in arrays]
        arrived, *_ = await asyncio.gather(read_all(server), *writes)
    assert all(map(numpy.array_equal, arrays, arrived))


@pytest.mark.host
async def test_compressed_frames_arrive(comm_pair):
    async with comm_pair() as (client, server):
        client.handshake_options["compression"] = "zlib"
        message = [to_serialize(numpy.zeros(4 * MIB, "u1")), to_serialize(noise(MIB))]
        written, (zeros, other) = await asyncio.gather(client.write(message), server.read())
    assert MIB < written < 2 * MIB
    assert (len(zeros), zeros.any()) == (4 * MIB, False)
    assert numpy.array_equal(other, noise(MIB))


@pytest.mark.parametrize("how", ["close", "abort"])
async def test_what_was_written_arrives_and_then_the_comm_is_closed(comm_pair, how):
    async with comm_pair() as (client, server):
        await client.write("first")
        await client.write("last")
        await client.close() if how == "close" else client.abort()
        assert client.closed()
        assert [await server.read(), await server.read()] == ["first", "last"]
        for comm in client, server:
            with pytest.raises(CommClosedError):
                await comm.read()
            with pytest.raises(CommClosedError):
                await comm.write("more")
            assert comm.closed()


@pytest.mark.host
@pytest.mark.parametrize("how", ["close", "abort"])
async def test_a_comm_closed_as_a_message_arrives_stays_closed(comm_pair, how):
    for turns in range(16):
        async with comm_pair() as (client, server):
            await client.write("unread")
            for _ in range(turns):
                await asyncio.sleep(0)
            await server.close() if how == "close" else server.abort()
            await anyio.wait_all_tasks_blocked()
            assert server.closed()
            with pytest.raises(CommClosedError):
                await server.read()


@pytest.mark.host
async def test_a_failed_write_loses_nothing_that_the_peer_had_sent(comm_pair):
    async with comm_pair() as (client, server):
        await server.write("first")
        await server.write("last")
        await server.close()
        with pytest.raises(CommClosedError):
            await client.write("too late")
        assert [await client.read(), await client.read()] == ["first", "last"]


@pytest.mark.host
async def test_an_idle_comm_notices_that_its_peer_has_closed(comm_pair):
    async with comm_pair() as (client, server):
        await server.close()
        await returns_to({"closed": True}, lambda: {"closed": client.closed()})


@pytest.mark.host
@pytest.mark.parametrize("how", ["cancel", "abort", "peer closes"])
async def test_a_write_that_waits_for_the_peer_can_be_ended(comm_pair, regions, how):
    async with comm_pair() as (client, server):
        await client.write("The peer holds this, and reads no further.")
        write = asyncio.create_task(client.write(to_serialize(noise(MIB))))
        await anyio.wait_all_tasks_blocked()
        assert len(regions) == 1
        {"cancel": write.cancel, "abort": client.abort, "peer closes": server.abort}[how]()
        with pytest.raises(asyncio.CancelledError if how == "cancel" else CommClosedError):
            await write
        assert client.closed()
        assert "closed" in repr(regions[0][0])


@pytest.mark.host
async def test_a_cancelled_read_closes_the_comm(comm_pair):
    async with comm_pair() as (client, server):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.read(), 0.01)
        assert client.closed()
        with pytest.raises(CommClosedError):
            await server.read()


@pytest.mark.host
async def test_nothing_is_left_once_the_comms_are_closed_or_dropped(comm_pair, target):
    tasks = len(asyncio.all_tasks())
    async with comm_pair():
        pass
    await returns_to({"tasks": tasks}, lambda: {"tasks": len(asyncio.all_tasks())})
    gc.collect()
    before = process_resources()
    async with comm_pair() as (client, server):
        await assert_carries(client, server, noise(MIB))
    async with listen(f"rdma://{target.host}", lambda comm: None) as listener:
        await connect(listener.contact_address)
    await returns_to(before, process_resources)


async def test_a_refusal_is_dasks_error(target):
    async with listen(f"rdma://{target.host}", print) as listener:
        pass
    await anyio.wait_all_tasks_blocked()
    with pytest.raises(OSError, match="Timed out trying to connect") as caught:
        await connect(listener.contact_address, timeout=3 if target.slow else 0.3)
    # The last attempt may be the one that the time limit cut short.
    assert isinstance(caught.value.__cause__, CommClosedError | TimeoutError)

    from anyrdma.dask import Backend

    with pytest.raises(CommClosedError, match="ConnectionRefusedError"):
        await Backend().get_connector().connect(listener.contact_address.removeprefix("rdma://"))


async def test_it_refuses_to_start_where_encryption_is_required():
    security = Security.temporary()
    with pytest.raises(RuntimeError, match="encryption required"):
        listen("rdma://127.0.0.1", print, **security.get_listen_args("scheduler"))
    with pytest.raises(RuntimeError, match="encryption required"):
        await connect("rdma://127.0.0.1:1", **security.get_connection_args("client"))
    with (
        dask.config.set({"distributed.comm.require-encryption": True}),
        pytest.raises(RuntimeError, match="encryption required"),
    ):
        await connect("rdma://127.0.0.1:1")


async def test_a_wildcard_listener_advertises_an_address_that_has_rdma(target, monkeypatch):
    if not target.has_interface:
        pytest.skip("the target has no interface in the kernel")
    monkeypatch.setattr(comm_utils, "get_ip", lambda: "127.0.0.1")
    async with listen("rdma://", lambda comm: comm.close()) as listener:
        assert listener.listen_address.startswith("rdma://0.0.0.0:")
        comm = await connect(listener.contact_address, timeout=120)
        assert comm.extra_info["provider"] == target.provider
        await comm.close()


async def test_a_worker_advertises_its_address_on_the_route_to_the_scheduler(monkeypatch):
    monkeypatch.setattr(comm_utils, "get_ip", lambda: "127.0.0.9")
    quiet = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    async with (
        Scheduler(protocol="rdma", host="127.0.0.1", port=0, **quiet) as scheduler,
        Worker(scheduler.address, **quiet) as worker,
    ):
        assert worker.address.startswith("rdma://127.0.0.1:")


def test_importing_it_without_dask_names_the_extra():
    program = "import sys; sys.modules['distributed'] = None; import anyrdma.dask"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install '.[dask]'" in ended.stderr
