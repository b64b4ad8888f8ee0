"""The blocking agent: threads, timeouts, futures and closing."""

import concurrent.futures
import itertools
import socket
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import anyio
import numpy
import pytest
from transfer_helpers import KIB, MIB, noise

from anyrdma import transfer

HOST = "127.0.0.1"


@contextmanager
def open_pair(host=HOST, provider="soft"):
    with (
        transfer.open_blocking_agent(host, provider=provider) as sending,
        transfer.open_blocking_agent(host, provider=provider) as receiving,
    ):
        receiver = receiving.connect(host, sending.port)
        yield SimpleNamespace(
            sender=sending.accept(), receiver=receiver, sending=sending, receiving=receiving
        )


@pytest.fixture
def pair():
    with open_pair() as pair:
        yield pair


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def assert_works(pair):
    sent = pair.sender.start_send(b"next", b"arrays")
    offer = pair.receiver.receive()
    assert (offer.header, offer.read().tobytes()) == (b"next", b"arrays")
    sent.result()


@contextmanager
def frozen(peer, other):
    """Hold up the thread of ``peer``'s agent, in a callback. ``other`` is its other end."""
    is_frozen, thaw = threading.Event(), threading.Event()
    peer.start_send(b"", b"x").add_done_callback(lambda _: (is_frozen.set(), thaw.wait(30)))
    other.receive().decline()
    assert is_frozen.wait(30)
    try:
        yield
    finally:
        thaw.set()


def test_a_state_dict_moves_with_and_without_registering(target):
    source = {"large": noise(MIB).view("f4"), "small": noise(8)}
    with open_pair(target.host, target.provider) as pair:
        sent = pair.sender.start_send(b"one", source)
        offer = pair.receiver.receive()
        assert (offer.header, offer.nbytes) == (b"one", MIB + 8)
        assert [spec.name for spec in offer.specs] == list(source)
        copy = offer.read()
        assert sent.result() is None
        assert copy["large"].tobytes() == source["large"].tobytes()

        copy["large"][:] = 0
        with pair.sending.register(source), pair.receiving.register(copy):
            sent = pair.sender.start_send(b"two", source)
            pair.receiver.receive().read_into({"large": copy["large"]}, partial=True)
            sent.result()
        assert copy["large"].tobytes() == source["large"].tobytes()


def test_many_threads_share_a_peer(pair, pool):
    def send(first):
        for number in range(first, first + 20):
            pair.sender.send(bytes([number]), noise(100 * KIB, number))

    def receive():
        numbers = []
        for offer in pair.receiver:
            assert numpy.array_equal(offer.read(), noise(100 * KIB, offer.header[0]))
            numbers.append(offer.header[0])
        return numbers

    receivers = [pool.submit(receive) for _ in range(6)]
    with pair.sender:
        list(pool.map(send, range(0, 120, 20)))
    assert sorted(number for each in receivers for number in each.result()) == list(range(120))


def test_offers_keep_the_order_of_their_starts(pair):
    futures = [pair.sender.start_send(bytes([n]), b"x" if n % 2 else None) for n in range(50)]
    for number in range(50):
        with pair.receiver.receive() as offer:
            assert offer.header == bytes([number])
    errors = [type(future.exception()) for future in futures]
    assert errors == [type(None), transfer.DeclinedError] * 25


def test_a_transfer_goes_on_while_the_caller_computes(pair):
    source, copy, finished = noise(MIB), numpy.zeros(MIB, "u1"), []
    pair.sender.start_send(b"", source).add_done_callback(finished.append)
    reading = pair.receiver.receive().start_read_into(copy)
    # This neither calls the agents nor gives up the GIL by itself.
    for _ in range(10**9):
        if finished:
            break
    assert finished[0].result() is reading.result() is None
    assert numpy.array_equal(copy, source)


def test_a_future_can_be_polled(pair):
    sent = pair.sender.start_send(b"", b"data")
    offer = pair.receiver.receive()
    assert not sent.done()
    reading = offer.start_read_into(copy := bytearray(4))
    assert any(sent.done() and reading.done() for _ in range(10**8))
    assert (copy, sent.cancel(), sent.cancelled()) == (b"data", False, False)


@pytest.mark.parametrize("timeout", [0, 0.02, numpy.float32(0.02)])
def test_a_timeout_harms_nothing(pair, timeout):
    with pytest.raises(TimeoutError):
        pair.sending.accept(timeout=timeout)
    with pytest.raises(TimeoutError):
        pair.receiver.receive(timeout=timeout)
    with pytest.raises(TimeoutError):
        pair.sender.send(b"withdrawn", b"data", timeout=timeout)
    pair.sender.send(b"last")
    for offer in pair.receiver:
        if offer.header == b"last":
            break
        with pytest.raises(transfer.WithdrawnError):
            offer.read()
    assert_works(pair)


def test_a_timeout_of_zero_does_what_takes_no_waiting(pair):
    for number in range(3):
        pair.sender.send(bytes([number]), timeout=0)
    pair.sender.close()
    assert [pair.receiver.receive(timeout=0).header for _ in range(3)] == [b"\0", b"\1", b"\2"]


def test_polling_with_a_timeout_of_zero_loses_nothing(pair, pool):
    def poll(take):
        for _ in range(10**6):
            with suppress(TimeoutError):
                return take(timeout=0)
        raise AssertionError("nothing came")

    connecting = pool.submit(pair.receiving.connect, HOST, pair.sending.port)
    peer = poll(pair.sending.accept)
    pool.submit(lambda: [connecting.result().send(bytes([n])) for n in range(100)])
    assert [poll(peer.receive).header[0] for _ in range(100)] == list(range(100))


def test_connecting_times_out(pair):
    with socket.create_server((HOST, 0)) as silent, pytest.raises(TimeoutError):
        pair.sending.connect(HOST, silent.getsockname()[1], timeout=0.05)


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_a_bad_timeout_is_refused(pair, timeout):
    for call in pair.receiver.receive, lambda timeout: pair.sender.send(b"", timeout=timeout):
        with pytest.raises(ValueError, match="timeout must be"):
            call(timeout=timeout)
    assert_works(pair)


@pytest.mark.parametrize("timeout", [float("inf"), 10**400], ids=["infinite", "huge"])
def test_an_endless_timeout_is_no_limit(pair, timeout):
    pair.sender.send(b"header", timeout=timeout)
    assert pair.receiver.receive(timeout=timeout).header == b"header"
    assert_works(pair)


def test_pinned_memory_shows_its_size(pair):
    with pair.sending.register(bytearray(10)) as pinned:
        assert repr(pinned) == "<BlockingPinned, 10 bytes>"


def test_a_timeout_in_result_cancels_nothing(pair):
    sent = pair.sender.start_send(b"", b"data")
    for wait in sent.result, sent.exception:
        with pytest.raises(TimeoutError):
            wait(0.01)
    assert pair.receiver.receive().read().tobytes() == b"data"
    assert sent.result() is None


def test_wait_sees_every_way_of_ending(pair, pool):
    read, declined, cancelled, left = futures = [
        pair.sender.start_send(b"", b"data") for _ in range(4)
    ]
    waiting = pool.submit(concurrent.futures.wait, futures[:3])
    pair.receiver.receive().read()
    pair.receiver.receive().decline()
    assert cancelled.cancel()
    assert waiting.result().done == {read, declined, cancelled}
    assert concurrent.futures.wait(futures, timeout=0).not_done == {left}
    assert isinstance(declined.exception(), transfer.DeclinedError)
    with pytest.raises(CancelledError):
        cancelled.result()


def test_cancelling_before_the_task_has_started(pair, pool):
    with frozen(pair.sender, pair.receiver):
        sent = pair.sender.start_send(b"", source := bytearray(8))
        cancelling = [pool.submit(sent.cancel) for _ in range(3)]
        assert not concurrent.futures.wait(cancelling, timeout=0.05).done
    assert [each.result() for each in cancelling] == [True] * 3
    source.clear()


def test_cancelling_an_offer_to_a_frozen_peer(pair):
    sent = pair.sender.start_send(b"", source := bytearray(MIB))
    offer = pair.receiver.receive()
    with frozen(pair.receiver, pair.sender):
        assert sent.cancel()
        source.clear()
    with pytest.raises(transfer.WithdrawnError):
        offer.read()
    assert_works(pair)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_giving_up_a_read_from_a_frozen_peer(pair, how):
    assert_works(pair)
    source, copy = noise(MIB), bytearray(MIB)
    pair.sending.register(source)
    sent = pair.sender.start_send(b"", source)
    offer = pair.receiver.receive()
    with frozen(pair.sender, pair.receiver):
        if how == "cancel":
            reading = offer.start_read_into(copy)
            assert not concurrent.futures.wait([reading], timeout=0.05).done
            assert reading.cancel()
        else:
            with pytest.raises(TimeoutError):
                offer.read_into(copy, timeout=0.05)
    assert isinstance(sent.exception(), transfer.DeclinedError)
    assert_works(pair)
    assert copy == bytes(MIB)


@pytest.mark.parametrize("side", ["send", "read"])
def test_cancelling_part_way_leaves_memory_safe(target, side):
    size = MIB if target.slow else 8 * MIB
    with open_pair(target.host, target.provider) as pair:
        for landed in None, 0, size // 2, size - 1:
            source, copy = numpy.ones(size, "u1"), numpy.zeros(size, "u1")
            sent = pair.sender.start_send(b"", source)
            reading = pair.receiver.receive().start_read_into(copy)
            while landed is not None and not copy[landed] and not reading.done():
                concurrent.futures.wait([reading], timeout=0.001)
            if side == "send":
                was_cancelled = sent.cancel()
                source[:] = 2
                if (error := reading.exception()) is None:
                    assert (copy == 1).all()
                else:
                    assert (type(error), was_cancelled) == (transfer.WithdrawnError, True)
            else:
                was_cancelled = reading.cancel()
                assert was_cancelled or (copy == 1).all()
                copy[:] = 2
                assert isinstance(sent.exception(), transfer.DeclinedError | None)
                assert_works(pair)
                assert (copy == 2).all()


def test_a_callback_may_start_work_but_not_wait(pair):
    other = pair.sender.start_send(b"other", b"x")
    _unread = pair.receiver.receive()
    errors, follow_up = [], concurrent.futures.Future()

    def callback(future):
        future.result()
        for call in (
            lambda: pair.sender.send(b""),
            pair.sender.receive,
            pair.sender.close,
            pair.sending.accept,
            pair.sending.close,
            other.result,
            other.exception,
            other.cancel,
        ):
            try:
                call()
            except RuntimeError as error:
                errors.append("callback" in str(error))
        follow_up.set_result(pair.sender.start_send(b"follow-up"))

    pair.sender.start_send(b"", b"x").add_done_callback(callback)
    pair.receiver.receive().read()
    follow_up.result(30).result()
    assert errors == [True] * 8
    assert pair.receiver.receive().header == b"follow-up"
    assert not other.done()


@pytest.mark.parametrize("failure", [None, ZeroDivisionError])
def test_closing_wakes_every_thread_that_waits(pair, pool, failure):
    agent, peer = pair.sending, pair.sender
    with socket.create_server((HOST, 0)) as silent:
        waiting = [
            pool.submit(agent.accept),
            pool.submit(peer.receive),
            pool.submit(peer.receive),
            pool.submit(peer.send, b"", b"x"),
            pool.submit(agent.connect, HOST, silent.getsockname()[1]),
            peer.start_send(b"", source := bytearray(8)),
        ]
        loops = [pool.submit(list, agent), pool.submit(list, peer)]
        _unread = pair.receiver.receive(), pair.receiver.receive()
        with silent.accept()[0], suppress(ZeroDivisionError), agent:
            if failure:
                raise failure
    source.clear()
    assert [type(each.exception()) for each in waiting] == [anyio.ClosedResourceError] * 6
    assert [each.result() for each in loops] == [[], []]
    with pytest.raises(anyio.BrokenResourceError if failure else anyio.EndOfStream):
        pair.receiver.receive()
    with pytest.raises(anyio.ClosedResourceError):
        peer.start_send(b"")
    peer.close()


def test_an_agent_that_aborts_is_lost_to_its_peers(target):
    with open_pair(target.host, target.provider) as pair:
        pair.sending.close(abort=True)
        with pytest.raises(anyio.BrokenResourceError):
            pair.receiver.receive(timeout=30)


def test_connect_takes_a_secret(pair):
    with transfer.open_blocking_agent(HOST, provider="soft", secret="other") as other:
        pair.sending.connect(HOST, other.port, secret="other").send(b"first")
        assert other.accept().receive().header == b"first"
        pair.sending.start_connect(HOST, other.port, secret="other").result().send(b"second")
        assert other.accept().receive().header == b"second"


def test_many_threads_may_close_at_once_and_no_thread_is_left(pool):
    before = {thread for thread in threading.enumerate() if thread.daemon}
    agent = transfer.open_blocking_agent(HOST, provider="soft")
    list(pool.map(lambda _: agent.close(), range(8)))
    with pytest.raises(ValueError, match="rails"):
        transfer.open_blocking_agent(HOST, provider="soft", rails="no such device")
    assert {thread for thread in threading.enumerate() if thread.daemon} <= before


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_can_be_called_from_under_another_event_loop(pair, backend):
    async def main():
        assert_works(pair)

    anyio.run(main, backend=backend)


def test_an_error_keeps_no_buffer_exported(pair):
    memory = bytearray(8)

    @contextmanager
    def failing(kind):
        with pytest.raises(kind) as caught:
            yield
        memory.append(0)
        assert caught.value.__traceback__

    with failing(TimeoutError):
        pair.sender.send(memoryview(memory), [memoryview(memory)], timeout=0.01)
    with failing(ValueError):
        pair.sender.send(b"", memoryview(memory), timeout=-1)
    with failing(TypeError):
        pair.sender.start_send("text", memoryview(memory)).result()
    with failing(TypeError):
        pair.sending.register([memoryview(memory), object()])
    pair.receiver.start_send(b"", b"x")
    offer = pair.sender.receive()
    with failing(ValueError):
        offer.read_into(memoryview(memory))
    with failing(ValueError):
        offer.start_read_into(memoryview(memory)).result()
    pair.sending.close()
    with failing(anyio.ClosedResourceError):
        pair.sender.start_send(b"", memoryview(memory))
    with failing(anyio.ClosedResourceError):
        offer.read_into(memoryview(memory))


def interrupted_everywhere(function):
    """Call ``function`` with a ``KeyboardInterrupt`` at each point in turn where Python raises one.

    Yield after each, with a list of the result if there was one.
    """

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(points) == chosen:
            raise KeyboardInterrupt

    for chosen in range(1000):
        points, results = itertools.count(), []
        try:
            sys.setprofile(interrupt)
            results += [function()]
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        yield results
        if results:
            assert chosen
            return
    raise AssertionError("the call never finished")


def test_ctrl_c_at_any_point_loses_no_offer_or_peer(pair):
    pair.sender.send(b"first")
    pair.sender.send(b"second")
    *_, (offer,) = interrupted_everywhere(lambda: pair.receiver.receive(timeout=10))
    assert offer.header == b"first"
    assert pair.receiver.receive().header == b"second"

    pair.receiving.connect(HOST, pair.sending.port).send(b"new")
    *_, (peer,) = interrupted_everywhere(lambda: pair.sending.accept(timeout=10))
    assert peer.receive().header == b"new"


def test_ctrl_c_at_any_point_of_a_send_leaves_memory_safe(pair):
    memory = bytearray(8)

    def send():
        with suppress(TimeoutError):
            pair.sender.send(b"", memory, timeout=0.005)

    for _ in interrupted_everywhere(send):
        memory.append(0)
    pair.sender.send(b"last")
    for offer in pair.receiver:
        if offer.header == b"last":
            break
        with pytest.raises(transfer.WithdrawnError):
            offer.read()


def test_ctrl_c_while_polling_does_not_hold_up_the_agent(pair, pool):
    sent = pair.sender.start_send(b"", b"data")
    assert list(interrupted_everywhere(sent.done))[-1] == [False]
    pair.receiver.receive().read(timeout=10)
    assert pool.submit(sent.result).result(10) is None
