"""Peers whose event loop stands still. Each body runs on ``tcp://`` and on ``rdma://``."""

import asyncio
import gc
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import anyio
import dask.config
import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.protocol import to_serialize
from leak_watch import process_resources, returns_to

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def needs_a_kernel(target):
    if not target.spans_processes:
        pytest.skip("the target has no kernel to answer for a peer that stands still")


#: More messages than a new stream's peer has buffers for, and few enough bytes for any socket.
MANY = [100 + number for number in range(200)]


class BusyPeer:
    """A listener on a thread, whose loop stands still "before" or "after" its one comm is made."""

    def __init__(self):
        self._listening, self._busy, self._lengths = Future(), Future(), Future()
        self._resumed = threading.Event()
        self.resume = self._resumed.set

    @property
    def address(self):
        return self._listening.result(120)

    async def stands_still(self):
        await asyncio.wrap_future(self._busy)

    async def lengths(self):
        return await asyncio.wrap_future(self._lengths)

    def _stand_still(self):
        self._busy.set_result(None)
        self._resumed.wait(120)

    async def serve(self, address, when):
        accepted, lengths = asyncio.Queue(), []
        async with asyncio.timeout(150), listen(address, accepted.put) as listener:
            self._listening.set_result(listener.contact_address)
            if when == "before":
                self._stand_still()
            comm = await accepted.get()
            if when == "after":
                self._stand_still()
            with suppress(CommClosedError):
                while True:
                    lengths.append(len(await comm.read()))
            await comm.close()
        self._lengths.set_result(lengths)


@contextmanager
def busy_peer(address, when):
    peer = BusyPeer()
    with ThreadPoolExecutor(1) as thread:
        served = thread.submit(asyncio.run, peer.serve(address, when))
        try:
            yield peer
        finally:
            peer.resume()
    served.result()


async def test_connecting_outlasts_the_timeout(address, target):
    with busy_peer(address, "before") as peer:
        await peer.stands_still()
        timeout = 3 if target.slow else 1
        connecting = asyncio.create_task(connect(peer.address, timeout=timeout))
        done, _ = await asyncio.wait([connecting], timeout=1.2 * timeout)
        assert not done
        peer.resume()
        comm = await connecting
        assert comm.local_info["address"] == comm.local_address
        assert not comm.local_address.endswith(":0")
        await comm.write("four")
        await comm.close()
        assert await peer.lengths() == [4]


@pytest.mark.host
async def test_the_wait_ends_if_the_peer_dies(address, target):
    with (
        socket.create_server((target.host, 0)) as silent,
        dask.config.set({"distributed.comm.timeouts.connect": "0.6s"}),
    ):
        connecting = asyncio.create_task(connect(f"{address}:{silent.getsockname()[1]}"))
        done, _ = await asyncio.wait([connecting], timeout=0.8)
        assert not done
        silent.close()
        with pytest.raises(CommClosedError):
            await connecting


@pytest.mark.host
async def test_a_wait_that_is_cancelled_leaves_nothing(target):
    gc.collect()
    with socket.create_server((target.host, 0)) as silent:
        address = f"rdma://{target.host}:{silent.getsockname()[1]}"
        before = process_resources()
        with dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
            for seconds in 0.01, 0.4:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(connect(address), seconds)
                await returns_to(before, process_resources)


@pytest.mark.host
async def test_closing_returns_while_the_peer_is_busy_and_loses_nothing(address):
    with busy_peer(address, "after") as peer:
        comm = await connect(peer.address)
        await peer.stands_still()
        for length in MANY:
            await comm.write(bytes(length))
        large = asyncio.create_task(comm.write(to_serialize(bytes(600_000))))
        await anyio.wait_all_tasks_blocked()
        with anyio.fail_after(8):  # Only the line after this can end a wait for the peer.
            await comm.close()
        assert comm.closed()
        peer.resume()
        await large
        assert await peer.lengths() == [*MANY, 600_000]


@pytest.mark.parametrize("lengths", [[100], MANY], ids=["one", "many"])
@pytest.mark.parametrize("ending", ["close", "abort", None])
async def test_nothing_is_lost_if_the_loop_ends(address, lengths, ending):
    async def talk(peer):
        comm = await connect(peer.address, timeout=120)
        await peer.stands_still()
        for length in lengths:
            await comm.write(bytes(length))
        if ending == "close":
            await comm.close()
        waker = asyncio.create_task(wake_when_cancelled(peer))
        await asyncio.sleep(0)
        if ending == "abort":
            comm.abort()
        return comm, waker

    async def wake_when_cancelled(peer):
        try:
            await anyio.sleep_forever()
        finally:
            await anyio.wait_all_tasks_blocked()
            peer.resume()

    with busy_peer(address, "after") as peer:
        comm, _ = await asyncio.to_thread(asyncio.run, talk(peer))
        with suppress(RuntimeError):  # Tornado's stream needs the loop, which has closed.
            comm.abort()
        assert await peer.lengths() == lengths
