"""Wherever TCP would serve a crowd, a listener does, and drops a peer only for its own silence."""

import resource
import socket
import struct
import time
from array import array
from contextlib import ExitStack

import anyio
import pytest
from anyio.abc import SocketAttribute
from faults.roles import SMALL
from stream_helpers import KIB, assert_joined, listening
from targets import IN_LAB

from anyrdma import Options, open_fabric
from anyrdma._core.setup import listening as listening_module
from anyrdma._stream import handshake
from anyrdma._stream.wire import Greeting

pytestmark = [pytest.mark.anyio, pytest.mark.lengthy]

HOST = "127.0.0.1"
GREETING = Greeting(8, 4 * KIB, 64 * KIB).to_bytes()


@pytest.fixture(params=["asyncio"] if IN_LAB else ["asyncio", "trio"])
def anyio_backend(request):
    """Crowds are slow in the lab, and what a device adds does not depend on the loop."""
    return request.param


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield limits[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def stall(seconds):
    time.sleep(seconds)


def drop_every_packet(sock):
    """Attach a BPF program of one instruction, which returns 0."""
    so_attach_filter = 26
    program = array("B", struct.pack("HBBI", 0x06, 0, 0, 0))
    sock.setsockopt(
        socket.SOL_SOCKET, so_attach_filter, struct.pack("HP", 1, program.buffer_info()[0])
    )


async def visit_in_a_crowd(target, port, kind, count, pause):
    """Return how many clients were served. The first to connect stalls the loop for ``pause``."""
    options, pauses, served = Options(**SMALL), [pause], []

    async def visit(name):
        if kind == "stream":
            end = await fabric.connect(target.host, port, options)
        else:
            end = await (await fabric.prepare_connect(target.host, port, options)).connect()
        if pauses:
            stall(pauses.pop())
        async with end:
            await end.send(name)
            answer = await end.receive()
            served.append(name == (answer if kind == "stream" else answer.data))

    async with open_fabric(target.provider, 0) as fabric, anyio.create_task_group() as tasks:
        for number in range(count):
            tasks.start_soon(visit, b"%d" % number)
    return sum(served)


@pytest.mark.usefixtures("needs_second_process")
@pytest.mark.parametrize("kind", ["stream", "connection"])
async def test_a_crowd_is_served_with_few_descriptors_and_stalls_at_both_ends(
    target, launcher, kind, many_descriptors
):
    count, timeout = (5000, 1.5) if target.provider == "soft" else (200, 4)
    if many_descriptors < count + 100:
        pytest.skip("the hard limit on open files is too low for the clients")
    # The listener stalls for longer than its timeout, and the clients for a third of it.
    with launcher.running("serve_a_crowd", target, kind, timeout, 32, 1.2 * timeout) as peer:
        assert await visit_in_a_crowd(target, await peer.hear(), kind, count, timeout / 3) == count


@pytest.mark.usefixtures("needs_second_process")
async def test_clients_that_stall_past_the_handshake_timeout_start_again(target, launcher):
    timeout = 1 if target.slow else 0.3
    with launcher.running("serve_a_crowd", target, "stream", timeout, 32, 0) as peer:
        assert await visit_in_a_crowd(target, await peer.hear(), "stream", 12, 2 * timeout) == 12


@pytest.mark.usefixtures("needs_second_process")
async def test_a_client_starts_again_if_its_hello_comes_just_too_late(
    target, launcher, monkeypatch
):
    def stall_and_say_hello(*arguments):
        monkeypatch.setattr(handshake, "StreamDriver", driver)
        stall(2 * timeout)
        return driver(*arguments)

    timeout, driver = 1.5 if target.slow else 0.6, handshake.StreamDriver
    monkeypatch.setattr(handshake, "StreamDriver", stall_and_say_hello)
    with launcher.running("serve_a_crowd", target, "stream", timeout, 32, 0) as peer:
        assert await visit_in_a_crowd(target, await peer.hear(), "stream", 1, 0) == 1


async def test_a_late_client_outwaits_a_listener_that_stalls_as_it_gives_up(target, monkeypatch):
    async def connect():
        streams.append(await fabric.connect(target.host, port, Options(**SMALL)))

    monkeypatch.setattr(handshake, "_LATE", 0.01)
    streams = []
    async with open_fabric(target.provider) as fabric, anyio.create_task_group() as tasks:
        acceptor = await fabric.create_acceptor(target.host, 0, Options(receive_buffers=8))
        port = acceptor.extra(SocketAttribute.local_port)
        tasks.start_soon(connect)
        incoming = await acceptor.next_incoming()
        stall(0.02)
        async with await incoming.accept(GREETING) as unanswered:
            await unanswered.receive()
            await anyio.sleep(0.2)
            assert not streams
        await acceptor.next_incoming()
        assert not streams
        tasks.cancel_scope.cancel()


@pytest.mark.lab
async def test_a_client_outwaits_the_timeout_of_siw_itself(target, launcher):
    if not target.is_iwarp:
        pytest.skip("needs kernel iWARP")
    with launcher.running("serve_a_crowd", target, "stream", 10, 32, 11) as peer:
        assert await visit_in_a_crowd(target, await peer.hear(), "stream", 8, 0) == 8


@pytest.mark.host
@pytest.mark.parametrize("turns", range(0, 24, 3))
async def test_a_stall_of_our_own_times_nobody_out(target, turns, caplog):
    async def stall_later():
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        stall(0.25)

    hasty = Options(handshake_timeout=0.2, connect_timeout=0.2, close_timeout=0.2)
    caplog.set_level("INFO", "anyrdma")
    async with listening(target, hasty) as (fabric, listener, port):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stall_later)
            async with await fabric.connect(target.host, port, hasty) as client:
                await client.send(b"x")
        assert [chunk async for chunk in await listener.accept()] == [b"x"]
    assert not caplog.records


@pytest.mark.host
async def test_peers_that_say_no_hello_neither_fill_the_backlog_nor_are_hurried(target):
    async def say_no_hello():
        outgoing = await fabric.prepare_connect(target.host, port, Options(**SMALL))
        silent.append(await outgoing.connect(GREETING))

    silent = []
    async with listening(target, Options(backlog=1, handshake_timeout=3600)) as site:
        fabric, listener, port = site
        async with anyio.create_task_group() as tasks:
            for _ in range(6):
                tasks.start_soon(say_no_hello)
        await assert_joined(await fabric.connect(target.host, port), await listener.accept())
        assert [each for each in silent if "open" not in repr(each)] == []


async def test_peers_that_say_no_hello_get_a_bounded_number_of_queue_pairs(monkeypatch):
    async def say_no_hello():
        outgoing = await fabric.prepare_connect(HOST, port, Options(**SMALL))
        answered.append(await outgoing.connect(GREETING))
        if len(answered) == 4:
            full.set()

    monkeypatch.setattr(resource, "getrlimit", lambda which: (16, 16))
    monkeypatch.setattr("anyrdma._stream.accept_queue._PROMPTLY", 0.008)
    answered, full = [], anyio.Event()
    async with open_fabric("soft") as fabric, anyio.create_task_group() as tasks:
        listener = await fabric.listen(HOST, 0, Options(backlog=1, handshake_timeout=3600))
        port = listener.extra(SocketAttribute.local_port)
        for _ in range(20):
            tasks.start_soon(say_no_hello)
        await full.wait()
        await anyio.sleep(0.1)
        assert len(answered) == 4
        tasks.cancel_scope.cancel()


async def test_a_silent_crowd_holds_few_descriptors_and_shares_one_timeout(monkeypatch):
    def count_down(runtime, reactor, timeout, on_expiry):
        timeouts.append(timeout)
        held.append(len(listener._listening._silent) + 1)
        return countdown(runtime, reactor, timeout, on_expiry)

    timeouts, held, countdown = [], [], listening_module.Countdown
    monkeypatch.setattr(resource, "getrlimit", lambda which: (16, 16))
    monkeypatch.setattr(listening_module, "Countdown", count_down)
    async with open_fabric("soft") as fabric:
        listener = await fabric.listen(HOST, 0, Options(handshake_timeout=0.4))
        port = listener.extra(SocketAttribute.local_port)
        with ExitStack() as stack:
            for _ in range(40):
                stack.enter_context(socket.socket()).connect((HOST, port))
            await assert_joined(await fabric.connect(HOST, port), await listener.accept())
    assert max(held) == 4
    assert sum(timeout > 0.1 for timeout in timeouts) <= 4


@pytest.mark.parametrize("request_is", ["not yet sent", "late", "lost", "unread"])
async def test_a_client_dials_again_if_it_is_dropped_unheard(monkeypatch, request_is):
    def send_request(sock, *arguments):
        monkeypatch.undo()
        # This is what a listener does whose patience ends before it has read the request.
        (soft_listener,) = listener._listening._listeners
        (listening_socket,) = soft_listener._sockets.values()
        with listening_socket.accept()[0] as accepted:
            if request_is == "not yet sent":
                raise BlockingIOError
            if request_is == "late":
                accepted.close()
            if request_is == "lost":
                drop_every_packet(accepted)
            sock.sendall(*arguments)

    async with open_fabric("soft") as fabric:
        listener = await fabric.listen(HOST, 0)
        port = listener.extra(SocketAttribute.local_port)
        outgoing = await fabric.prepare_connect(HOST, port, Options(**SMALL))
        monkeypatch.setattr(socket.socket, "sendall", send_request)
        # A stream would hide a refusal, since it starts again by itself.
        assert "open" in repr(await outgoing.connect(GREETING))


@pytest.mark.parametrize(("reads", "calls"), [(True, 1), (False, 5)])
async def test_a_server_that_hangs_up_is_not_dialled_for_ever(reads, calls):
    async def hang_up():
        for _ in range(100):
            await anyio.wait_readable(server)
            with server.accept()[0] as accepted:
                await anyio.wait_readable(accepted)
                heard.append(reads and accepted.recv(4096))

    heard = []
    with socket.create_server((HOST, 0)) as server:
        async with open_fabric("soft") as fabric, anyio.create_task_group() as tasks:
            tasks.start_soon(hang_up)
            outgoing = await fabric.prepare_connect(*server.getsockname())
            with pytest.raises(ConnectionRefusedError, match="hung up without answering"):
                await outgoing.connect()
            tasks.cancel_scope.cancel()
    assert len(heard) == calls


async def test_listeners_divide_their_share_of_descriptors(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (256, 256))
    async with open_fabric("soft") as fabric:
        listeners = [await fabric.listen(HOST, 0) for _ in range(4)]
        with ExitStack() as clients:
            for listener in listeners:
                address = HOST, listener.extra(SocketAttribute.local_port)
                for _ in range(70):
                    clients.enter_context(socket.create_connection(address))
            for _ in range(200):
                await anyio.lowlevel.checkpoint()
            assert sum(len(listener._listening._silent) for listener in listeners) == 64
