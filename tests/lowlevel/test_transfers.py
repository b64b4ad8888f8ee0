"""Every kind of request moves real data, through the classic calls and the extended ones."""

import ctypes
import errno
import select
import socket
import subprocess
import sys

import pytest

from anyrdma import Access, UnsupportedError, WorkError, WorkStatus
from anyrdma import lowlevel as ll

pytestmark = pytest.mark.lab


@pytest.mark.parametrize("kind", [ll.QueuePairType.RC, ll.QueuePairType.UC], ids=["RC", "UC"])
def test_sends_and_writes_deliver_their_data_and_immediates(either_api, kind):
    a, b = either_api
    ours, theirs = a.connect(b, type=kind)
    a.memory[:11] = b"hello world"
    theirs.post_receive([b.region.span(0, 3), b.region.span(10, 20)], wr_id=5)
    ours.post_send([a.region.span(6, 5), a.region.span(0, 2)], immediate=0x01020304, wr_id=6)
    sent, got = a.next().check(), b.next().check()
    assert (sent.wr_id, sent.opcode, sent.qp_number) == (6, ll.Opcode.SEND, ours.number)
    assert (got.wr_id, got.opcode, got.qp_number) == (5, ll.Opcode.RECV, theirs.number)
    assert (got.byte_length, got.immediate) == (7, 0x01020304)
    assert b.memory[:3] + b.memory[10:14] == b"worldhe"

    theirs.post_receive()
    ours.post_write(b"inline", b.region.remote.sub_region(100), immediate=0)
    got = b.next().check()
    assert (got.opcode, got.immediate) == (ll.Opcode.RECV_RDMA_WITH_IMM, 0)
    assert b.memory[100:106] == b"inline"
    assert a.next().check().opcode is ll.Opcode.RDMA_WRITE

    theirs.post_receive()
    ours.post_send()
    assert b.next().check().byte_length == 0


def test_a_batch_is_posted_at_its_end_and_runs_in_order(either_api):
    a, b = either_api
    ours, _ = a.connect(b)
    counter = b.region.remote.sub_region(0, 8)
    with ours.batch() as batch:
        batch.post_write((40).to_bytes(8, sys.byteorder), counter, signalled=False)
        batch.post_fetch_add(a.region.span(0, 8), counter, 2, signalled=False)
        batch.post_compare_swap(a.region.span(8, 8), counter, 42, 99, signalled=False)
        batch.post_read(a.region.span(16, 8), counter, wr_id=4)
        assert not any(b.memory)
    done = a.next().check()
    assert (done.wr_id, done.opcode) == (4, ll.Opcode.RDMA_READ)
    assert a.region.buffer.cast("Q")[:3].tolist() == [40, 42, 99]
    assert a.cq.poll() == []
    with pytest.raises(ValueError, match="has ended"):
        batch.post_send()


def test_a_datagram_arrives_after_its_routing_header(either_api):
    a, b = either_api
    ours, theirs = a.datagram_queue_pair(), b.datagram_queue_pair()
    theirs.post_receive(b.region)
    ours.post_send(b"datagram", to=a.destination(b.gid, theirs.number), immediate=9)
    got = b.next().check()
    assert (got.source_qp, got.byte_length, got.immediate) == (ours.number, 48, 9)
    assert ll.CompletionFlags.GRH in got.flags
    assert b.memory[40:48] == b"datagram"


def test_datagrams_are_exchanged_with_ibv_ud_pingpong(ends):
    _, end = ends
    qp = end.datagram_queue_pair()
    qp.post_receive(end.region.span(0, 552))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        command = (
            f"timeout 20 ibv_ud_pingpong -d rxe0 -g 1 -n 10 -s 512 -e -p {server.getsockname()[1]}"
        )
        with subprocess.Popen([*command.split(), "127.0.0.1"], stdout=subprocess.PIPE) as peer:
            with server.accept()[0] as control:
                _, number, _, gid = control.recv(52, socket.MSG_WAITALL)[:-1].decode().split(":")
                control.sendall(f"0000:{qp.number:06x}:000000:{end.gid.hex()}\0".encode())
                assert control.recv(5) == b"done\0"
            destination = end.destination(bytes.fromhex(gid), int(number, 16))
            # It sends from the buffer that it receives into, so each answer comes back.
            expected = b"\x7b" * 512
            for turn in range(10):
                got = end.next().check()
                assert (got.source_qp, got.byte_length) == (int(number, 16), 552)
                assert end.memory[40:552] == expected
                qp.post_receive(end.region.span(0, 552))
                expected = end.memory[1024:1536] = bytes([turn]) * 512
                qp.post_send(end.region.span(1024, 512), to=destination, signalled=False)
            assert b"10 iters" in peer.communicate()[0]
    assert peer.returncode == 0


def test_a_shared_queue_feeds_several_queue_pairs_and_reports_its_limit(ends, own):
    a, b = ends
    events = own(ll.AsyncEventChannel(b.context))
    srq = own(ll.SharedReceiveQueue(b.domain, 8))
    pairs = [a.connect(b, theirs=b.queue_pair(srq=srq)) for _ in range(3)]
    for slot in range(6):
        srq.post_receive(b.region.span(slot * 8, 8), wr_id=slot)
    srq.set_limit(2)
    for slot, (ours, theirs) in enumerate(pairs * 2):
        ours.post_send(b"%8d" % ours.number)
        got = b.next().check()
        assert (got.wr_id, got.qp_number) == (slot, theirs.number)
        assert int(b.memory[slot * 8 : slot * 8 + 8]) == ours.number
    assert select.select([events], [], [], 10)[0]
    assert ll.AsyncEvent(ll.AsyncEventType.SRQ_LIMIT_REACHED, source=srq) in events.get_events()
    with pytest.raises(ValueError, match="has an SRQ"):
        pairs[0][1].post_receive()


@pytest.mark.parametrize("by", ["owner", "peer", "closing"])
def test_a_window_is_bound_and_then_revoked(either_api, own, by):
    a, b = either_api
    ours, theirs = a.connect(b)
    memory = bytearray(64)
    private = own(b.domain.register(memory, bindable=True))
    window = own(ll.MemoryWindow(b.domain))
    remote = theirs.post_bind(window, private.span(8, 8), Access.REMOTE_WRITE)
    assert b.next().check().opcode is ll.Opcode.BIND_MW
    ours.post_write(b"granted!", remote)
    a.next().check()

    if by == "owner":
        theirs.post_revoke(window)
        b.next().check()
    elif by == "peer":
        theirs.post_receive(b.region)
        ours.post_send(b"done", invalidate=remote.rkey)
        a.next().check()
        assert b.next().check().invalidated_rkey == remote.rkey
    else:
        window.close()
    if by != "closing":
        assert theirs.post_bind(window, b.region, Access.REMOTE_WRITE).rkey != remote.rkey
        b.next().check()

    ours.post_write(b"revoked!", remote, wr_id=3)
    refused = a.next()
    assert (refused.status, refused.opcode) == (WorkStatus.REM_ACCESS_ERR, ll.Opcode.RDMA_WRITE)
    with pytest.raises(WorkError, match=r"RDMA_WRITE 3 .*REM_ACCESS_ERR"):
        refused.check()
    assert memory[8:16] == b"granted!"
    private.close()
    memory.clear()


def test_memory_registered_by_address_can_be_written(ends, own):
    a, b = ends
    ours, _ = a.connect(b)
    block = ctypes.create_string_buffer(16)
    address = ctypes.addressof(block)
    region = own(b.domain.register_address(address, 16, Access.REMOTE_WRITE, owner=block))
    ours.post_write(b"raw", region.remote)
    a.next().check()
    assert block.value == b"raw"


def test_receives_complete_on_their_own_queue_and_wake_its_channel(ends, own):
    a, b = ends
    channel = own(ll.CompletionChannel(b.context))
    receives = own(ll.CompletionQueue(channel, 8))
    ours, theirs = a.connect(b, theirs=b.queue_pair(b.cq, receives))
    receives.arm()
    theirs.post_receive(b.region)
    assert channel.get_events() == []
    ours.post_send(b"wake")
    assert select.select([channel], [], [], 10)[0]
    assert channel.get_events() == [receives]
    assert b.cq.poll() == []
    assert [each.byte_length for each in receives.poll()] == [4]


def test_what_rxe_lacks_is_refused(ends):
    a, _ = ends
    with pytest.raises(UnsupportedError, match="no device timestamps"):
        ll.CompletionQueue(a.context, 8, timestamps="device")
    with open("/dev/zero", "rb") as file, pytest.raises(UnsupportedError) as caught:
        a.domain.register_dmabuf(file.fileno(), 4096)
    assert caught.value.errno == errno.EOPNOTSUPP


def test_a_long_read_completes_once_and_with_its_whole_length(either_api):
    a, b = either_api
    ours, _ = a.connect(b, send_depth=2)
    b.memory[:] = bytes(range(256)) * 16
    with ours.batch() as batch:
        batch.post_read(a.region.span(0, 1000), b.region.remote, wr_id=1)
        batch.post_read(a.region.span(1000), b.region.remote.sub_region(1000), wr_id=2)
    completions = [a.next().check() for _ in range(2)]
    assert [(each.wr_id, each.byte_length) for each in completions] == [(1, 1000), (2, 3096)]
    assert (a.memory, a.cq.poll()) == (b.memory, [])
