"""The blocking agent's calls, publications, ``start_`` forms and timeouts."""

import sys
import threading
from concurrent.futures import wait

import anyio
import numpy
import pytest
from anyio.abc import SocketAttribute

from anyrdma import transfer


@pytest.fixture
def pair(target):
    """A server, and a client's peer that it has yet to accept."""
    with (
        transfer.open_blocking_agent(target.host, provider=target.provider) as server,
        transfer.open_blocking_agent(target.host, provider=target.provider) as client,
    ):
        yield server, client.start_connect(target.host, server.port).result()


def test_handlers_run_on_threads_at_once(pair):
    server, peer = pair
    together = threading.Barrier(3, timeout=30)

    def handler(offer):
        with offer:
            values = offer.read()["values"]
            together.wait()
            offer.reply(offer.header, values.T)

    serving = server.start_serve(handler)
    values = numpy.arange(6).reshape(2, 3)
    calls = [peer.start_call(b"%d" % each, {"values": values + each}) for each in range(3)]
    for each, call in enumerate(calls):
        call.result().read_into(copy := numpy.zeros(2, "f4"), select=1, cast=True)
        assert (call.result().header, copy.tolist()) == (b"%d" % each, [1 + each, 4 + each])
    with pytest.raises(transfer.RemoteError, match="KeyError: 'values'"):
        peer.call(b"", {"other": 1})
    server.close()
    assert serving.result() is None
    peer.wait_closed()


def test_a_handler_that_exits_ends_nothing_else(pair):
    server, peer = pair
    server.start_serve(lambda offer: sys.exit(3) if offer.header else offer.reply(b"fine"))
    with pytest.raises(transfer.RemoteError, match=r"SystemExit\(3\)"):
        peer.call(b"exit", timeout=30)
    assert peer.call(b"", timeout=30).header == b"fine"


@pytest.mark.parametrize("caller", ["callback", "progress"])
def test_an_exit_on_the_agents_thread_aborts_the_agent(pair, caller):
    server, peer = pair
    theirs = server.accept()
    if caller == "callback":
        theirs.start_receive().add_done_callback(lambda _: sys.exit(3))
        peer.start_send(b"")
    else:
        peer.start_send(b"", bytes(1 << 20))
        theirs.receive().start_read(progress=lambda _: sys.exit(3))
    with pytest.raises(anyio.BrokenResourceError):
        peer.receive(timeout=30)
    with pytest.raises(SystemExit):
        server.close()


def test_a_handler_may_close_its_agent(pair):
    server, peer = pair

    def handler(offer):
        offer.reply(b"closing")
        server.close()

    call = peer.start_call(b"")
    server.serve(handler)
    assert call.result().header == b"closing"


def test_handlers_that_could_never_run_are_refused(pair):
    async def handler(offer):
        pass

    with pytest.raises(TypeError, match="cannot be async"):
        pair[0].serve(handler)
    with pytest.raises(ValueError, match="at least 1"):
        pair[0].serve(print, threads=0)


def test_publishing(pair, carrier):
    server, peer = pair
    fetching, counts = peer.start_fetch("w"), []
    server.start_register(source := numpy.arange(4096)).result()
    publication = server.start_publish("w", source, header=b"v1").result()
    offer, unread = fetching.result(), peer.fetch("w", wait=False)
    copy = offer.start_read(select=slice(6, 8), progress=counts.append).result()
    assert (offer.header, copy.tolist(), counts) == (b"v1", [6, 7], [16])
    if carrier == "shortcuts":
        # The read has not waited for the sender to hear of it. This does.
        with pytest.raises(transfer.DeclinedError):
            peer.fetch("absent", wait=False)
    assert publication.statistics() == transfer.PublicationStatistics(readers=1, reads=1)
    assert peer.statistics().bytes_read == server.statistics().bytes_sent == 16
    assert peer.extra(SocketAttribute.remote_port) == server.port
    publication.start_close().result()
    with pytest.raises(transfer.WithdrawnError):
        unread.read()


def test_start_cancel_does_not_wait_for_the_agent(pair):
    server, peer = pair
    other, held, released = server.start_accept().result(), threading.Event(), threading.Event()
    futures = [peer.start_call(b"", b"data"), peer.start_fetch("w"), peer.start_wait_closed()]
    futures += [peer.start_send(b"", b"data")]
    other.start_send(b"", b"data")
    read = peer.receive().start_read(progress=lambda _: (held.set(), released.wait(30)))
    futures += [peer.start_receive()]
    assert held.wait(30)
    for future in futures:
        future.start_cancel()
    assert not any(future.done() for future in futures)
    released.set()
    wait([*futures, read])
    assert all(future.cancelled() for future in futures)
    read.start_cancel()
    assert bytes(read.result()) == b"data"
    other.send(b"not lost")
    assert peer.start_receive().result().header == b"not lost"


def test_replying_and_declining_by_hand(pair):
    server, peer = pair
    answered, declined, other = peer.start_call(b""), peer.start_call(b""), server.accept()
    offer = other.receive()
    assert (offer.expects_reply, offer.peer) == (True, other)
    reply = offer.start_reply(b"", b"data")
    assert (bytes(answered.result().read()), reply.result()) == (b"data", None)
    other.receive().decline("not today")
    with pytest.raises(transfer.DeclinedError, match="not today"):
        declined.result()
    wait([other.start_close(), peer.start_wait_closed()])


def test_a_timeout_says_what_it_waited_for(pair):
    server, peer = pair
    server.accept()
    where = f"the peer at .* port {server.port}"
    for function, arguments, awaited in [
        (server.accept, (), f"a peer to connect to port {server.port}"),
        (peer.receive, (), f"an offer from {where}"),
        (peer.send, (b"v1", b"data"), f"the arrays to be read .*b'v1'.*{where}; 0 of 4 bytes"),
        (peer.call, (b"ask",), f"a reply .*b'ask'.*{where}"),
        (peer.fetch, ("w",), f"the name to be published .*b'w'.*{where}"),
        (peer.wait_closed, (), f"{where} to disconnect"),
    ]:
        with pytest.raises(TimeoutError, match=f"waiting for {awaited}"):
            function(*arguments, timeout=0.03)
