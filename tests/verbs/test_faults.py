"""A device's faults reach the waiting tasks as errors that name them."""

import errno
import select
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import pytest

from anyrdma import (
    Access,
    Options,
    RemoteMemoryRegion,
    SendWorkRequest,
    WriteWorkRequest,
    open_fabric,
)
from anyrdma._verbs.objects.async_events import AsyncEventChannel, AsyncEventType
from anyrdma._verbs.objects.context import Context
from anyrdma._verbs.objects.library import Library, load
from anyrdma.testing import connection_pair

pytestmark = pytest.mark.lab

OPTIONS = Options(receive_buffers=2)
RXE, SIW = "192.0.2.2", "198.51.100.2"
SPARE = ("spare0", "spare0-eth", "192.0.2.129")


def run(command):
    subprocess.run(command.split(), check=True, timeout=30)


@contextmanager
def on_spare_device(scenario):
    device, interface, host = SPARE
    run(f"ip link add {interface} type veth peer name spare1-eth")
    try:
        run(f"ip address add {host}/32 dev {interface}")
        run("ip link set spare1-eth up")
        run(f"ip link set {interface} up")
        run(f"rdma link add {device} type rxe netdev {interface}")
        command = [sys.executable, Path(__file__).with_name("spare_device.py"), scenario, *SPARE]
        with subprocess.Popen(["timeout", "45", *command], stdout=subprocess.PIPE) as child:
            yield child
        assert child.returncode == 0
    finally:
        if Path("/sys/class/infiniband", device).exists():
            run(f"rdma link delete {device}")
        run(f"ip link delete {interface}")


def test_a_port_going_down_is_heard_by_every_fabric_and_thread():
    with on_spare_device("port_down") as child:
        child.wait()


def test_removing_a_device_fails_its_waiters_and_nothing_spins():
    with on_spare_device("removal") as child:
        assert child.stdout.readline() == b"ready\n"
        run(f"rdma link delete {SPARE[0]}")


@pytest.mark.anyio
async def test_a_queue_pair_error_is_named_at_the_target():
    async with connection_pair("verbs", host=SIW, options=OPTIONS) as (a, b):
        source = await a.register(bytearray(8))
        remote = (await b.register(bytearray(8), Access.REMOTE_WRITE)).remote
        beyond = RemoteMemoryRegion(remote.address + 4096, 8, remote.rkey)
        with AsyncEventChannel(Context.open("siw1")) as channel:
            await a.post(WriteWorkRequest(source.gather(), beyond))
            with pytest.raises(anyio.BrokenResourceError, match="IBV_EVENT_QP_ACCESS_ERR on siw1"):
                await b.receive()
            assert AsyncEventType.QP_ACCESS_ERR in [event.type for event in channel.get_events()]


@pytest.mark.anyio
async def test_a_completion_queue_error_is_known_before_it_is_fetched():
    async with open_fabric("verbs") as fabric:
        options = Options(send_depth=1, receive_depth=64)
        prepared = await fabric.prepare_handshake("rxe0", options=options)
        connection = await prepared.handshake(prepared.endpoint)
        queue = connection._qp.queue
        with AsyncEventChannel(Context.open("rxe0")) as channel:
            # Behind the core's back, flush more receives than the completion queue holds.
            queue.halt()
            while not select.select([channel], [], [], 0.01)[0]:
                queue.post_receive(0, ())
                queue.halt()
            assert channel.get_events()[0].source is queue._receives
        assert "IBV_EVENT_CQ_ERR on rxe0" in str(queue.failure())
        await connection.wait_closed()
        with pytest.raises(anyio.BrokenResourceError, match="IBV_EVENT_CQ_ERR"):
            await connection.send(b"x")


@pytest.mark.anyio
@pytest.mark.parametrize("call", ["get_events", "arm", "poll"])
async def test_eio_ends_the_link_and_stays_out_of_the_pump(call, monkeypatch):
    """Hardware that is unplugged answers EIO. The lab's devices never do."""

    ffi = load().ffi
    unplugged, keep = set(), []

    def failing(real, result):
        """Return a C function that is ``real`` until its first argument is unplugged."""

        def call(first, *others):
            if first not in unplugged:
                return real(first, *others)
            ffi.errno = errno.EIO
            return result

        keep.append(ffi.callback(ffi.typeof(real), call))
        return keep[-1]

    def address_of(library, pointer):
        # The data path takes the address of each function once, through this.
        kind = ffi.typeof(pointer)
        name, result = {
            "get_events": ("struct ibv_cq * *", -1),
            "arm": ("(struct ibv_cq *, int)", errno.EIO),
            "poll": ("struct ibv_wc *", -1),
        }[call]
        if kind.kind == "function" and name in kind.cname:
            pointer = failing(pointer, result)
        return int(ffi.cast("uintptr_t", pointer))

    monkeypatch.setattr(Library, "address_of", address_of)
    async with connection_pair("verbs", host=RXE, options=OPTIONS, spin=0) as (a, b):
        device, queue = b._qp.device, b._qp.queue
        unplugged.add((device._channel if call == "get_events" else queue._receives)._pointer)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(b.wait_closed)
            if call == "arm":
                # Only a queue that is still in use after a completion is armed again.
                await a.post(SendWorkRequest(()))
            else:
                queue.halt()
        expected = "Input/output error" if call == "poll" else "rxe1 was removed"
        assert expected in b._qp.reason
        if call != "poll":
            assert not select.select([device], [], [], 0)[0]
