"""The provider over real loopback sockets."""

import errno
import os
import resource
import select
import signal
import socket
from contextlib import ExitStack, closing

import pytest
from soft.wiring import Registered, operation

from anyrdma import RdmaError
from anyrdma._model import operations as op
from anyrdma._model.addresses import Address
from anyrdma._model.provider import LinkChange, LinkEvent, QueueShape
from anyrdma._soft import mpa
from anyrdma._soft.provider import SoftProvider

SHAPE = QueueShape(send_depth=64, receive_depth=64, elements=1, reads=4)


class Rig:
    """A provider with a listener, driven by hand."""

    def __init__(self, stack):
        self.stack = stack
        self.provider = self.own(SoftProvider())
        self.channel = self.provider.channel
        self.domain = self.provider.open_device(None).create_domain()
        self.listener = self.own(self.provider.listen(Address("127.0.0.1", 0), 8))
        self.events = []

    def own(self, thing):
        return self.stack.enter_context(closing(thing))

    def readable(self, timeout=0):
        return bool(select.select([self.channel], [], [], timeout)[0])

    def turn(self):
        assert self.readable(10)
        for news in self.channel.fetch():
            if isinstance(news, LinkEvent):
                self.own(news.link)
                self.events.append(news)

    def wait(self, change):
        while not (found := [event for event in self.events if event.change is change]):
            self.turn()
        self.events.remove(found[0])
        return found[0]

    def client(self):
        return self.own(socket.create_connection(self.listener.local_address, 10))

    def accept(self):
        link = self.wait(LinkChange.REQUESTED).link
        queue = link.create_queue_pair(self.domain, SHAPE)
        link.accept(b"")
        self.wait(LinkChange.ESTABLISHED)
        return link, queue

    def raw_peer(self):
        """Accept a plain socket; return it, and our link and queue pair."""
        client = self.client()
        client.sendall(mpa.request(4, False, b""))
        return client, *self.accept()

    def pair(self):
        link = self.own(self.provider.resolve(self.listener.local_address))
        queue = link.create_queue_pair(self.domain, SHAPE)
        link.connect(b"")
        accepted = self.accept()
        self.wait(LinkChange.ESTABLISHED)
        return link, queue, *accepted


@pytest.fixture
def rig():
    before = os.listdir("/proc/self/fd")
    with ExitStack() as stack:
        yield Rig(stack)
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_completions_outlive_a_plain_disconnection(rig):
    link, sender, _, receiver = rig.pair()
    receiver.post_receive(1, Registered(rig.domain, 8).segments())
    receiver.post_receive(2, ())
    sender.send_inline(1, b"", b"bye", False)
    link.close()
    assert rig.wait(LinkChange.ENDED).error is None
    assert [completion[:3] for completion in receiver.poll()] == [(1, 0, 3), (2, 5, 0)]
    assert receiver.failure() is None
    assert not rig.readable()


def test_closing_with_unread_input_delivers_what_tcp_has(rig):
    client, link, queue = rig.raw_peer()
    queue.post(1, operation(op.WRITE, Registered(rig.domain, 8 * 65520)), False)
    client.sendall(b"unread")
    link.close()
    client.sendall(b"late")
    received = 0
    while True:
        rig.channel.fetch()
        if not (data := client.recv(1 << 16)):
            break
        received += len(data)
    assert received == 24 + 8 * 65540 + 36


def test_sending_to_a_peer_that_has_gone_raises_no_sigpipe(rig):
    """Python ignores the signal, but a program that has restored the default would die of it."""
    client, _, queue = rig.raw_peer()
    client.recv(100)
    client.close()
    assert rig.readable(10)
    signals = []
    previous = signal.signal(signal.SIGPIPE, lambda number, frame: signals.append(number))
    try:
        # The first draws a reset, and the second meets it.
        for wr_id in range(2):
            queue.send_inline(wr_id, b"", b"anyone there?", False)
        rig.wait(LinkChange.ENDED)
    finally:
        signal.signal(signal.SIGPIPE, previous)
    assert signals == []


def test_a_completion_made_outside_fetch_wakes_the_channel(rig):
    _, sender, _, receiver = rig.pair()
    sender.send_inline(1, b"", b"", False)
    rig.turn()
    assert not rig.readable()
    receiver.post_receive(1, ())
    assert rig.readable()
    assert rig.channel.fetch() == [receiver]


def test_a_closed_link_is_never_reported(rig):
    rig.provider.resolve(rig.listener.local_address).close()
    assert not rig.channel.fetch()


@pytest.mark.parametrize("greeting", [b"GET /", mpa.request(4, False, b"") + b"too soon"])
def test_garbage_costs_only_its_own_link(rig, greeting):
    client = rig.client()
    arrived = rig.wait(LinkChange.ARRIVED)
    client.sendall(greeting)
    ended = rig.wait(LinkChange.ENDED)
    assert (ended.link, ended.error.errno) == (arrived.link, errno.EPROTO)
    rig.events.clear()
    rig.pair()


def test_half_a_message_is_no_plain_disconnection(rig):
    client, _, queue = rig.raw_peer()
    client.sendall(b"\0\x20")
    client.shutdown(socket.SHUT_WR)
    assert "mid-message" in str(rig.wait(LinkChange.ENDED).error)
    assert queue.failure()


def test_running_out_of_descriptors_does_not_spin(rig):
    rig.client()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowest_free = os.dup(rig.channel.fileno())
    os.close(lowest_free)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        rig.turn()
        rig.channel.fetch()
        assert not rig.readable()
        assert rig.wait(LinkChange.STARVED).error.errno == errno.EMFILE
        assert not rig.events
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    rig.listener.admit(8)
    rig.pair()


def test_listening_on_a_taken_port_fails(rig):
    with pytest.raises(RdmaError) as caught:
        rig.provider.listen(rig.listener.local_address, 8)
    assert caught.value.errno == errno.EADDRINUSE


@pytest.mark.parametrize("source", ["127.0.0.1", "127.0.0.2"])
def test_congestion_control_is_changed_only_if_both_ends_have_one_address(rig, source):
    def algorithm(sock):
        return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")

    client = rig.own(socket.create_connection(rig.listener.local_address, 10, (source, 0)))
    if algorithm(client) == b"reno":
        pytest.skip("needs a system whose congestion control is not Reno")
    client.sendall(mpa.request(4, False, b""))
    link, _ = rig.accept()
    assert algorithm(link._socket) == (b"reno" if source == "127.0.0.1" else algorithm(client))
