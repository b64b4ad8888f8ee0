"""A signal handler may use a blocking agent, wherever it has interrupted the same thread."""

import concurrent.futures
import itertools
import sys
from contextlib import suppress

import anyio
import pytest

from anyrdma import transfer

HOST = "127.0.0.1"

CALLS = {
    "send": lambda agent, peer, future: peer.send(b""),
    "start_send": lambda agent, peer, future: peer.start_send(b"").exception(),
    "done": lambda agent, peer, future: (future.done(), future.cancelled()),
    "result": lambda agent, peer, future: future.result(0.001),
    "cancel": lambda agent, peer, future: future.cancel(),
    "close": lambda agent, peer, future: agent.close(),
}


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr("anyrdma._util.loop_thread._LONGEST_WAIT", 0.002)


def handled_everywhere(call, handler):
    """Run ``handler`` at each point of ``call`` in turn at which Python runs one.

    Yield a future that was pending, and what the handler returned.
    """

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(points) == chosen:
            results.append(handler(agent, peer, future))

    for chosen in range(1000):
        points, results = itertools.count(), []
        with transfer.open_blocking_agent(HOST, provider="soft") as agent:
            peer = agent.connect(HOST, agent.port)
            future = peer.start_send(b"", b"never read")
            try:
                sys.setprofile(interrupt)
                with suppress(
                    anyio.ClosedResourceError, TimeoutError, concurrent.futures.CancelledError
                ):
                    call(agent, peer, future)
            finally:
                sys.setprofile(None)
            if not results:
                assert chosen
                return
            yield future, results[0]
    raise AssertionError("the call never finished")


def close(agent, peer, future):
    agent.close()
    return future.done()


@pytest.mark.parametrize("call", CALLS)
def test_a_handler_may_close_the_agent(call):
    for _, was_done in handled_everywhere(CALLS[call], close):
        assert was_done


@pytest.mark.parametrize("call", ["send", "done", "result"])
def test_a_handler_may_cancel_and_send(call):
    def handler(agent, peer, future):
        peer.send(b"goodbye")
        return future.cancel()

    for _, was_cancelled in handled_everywhere(CALLS[call], handler):
        assert was_cancelled


def add_a_callback(agent, peer, future):
    future.add_done_callback(id)


def wait(agent, peer, future):
    concurrent.futures.wait([future], 0.001)


@pytest.mark.usefixtures("short_waits")
def test_closing_under_the_standard_library_s_locks_ends_after_the_handler():
    outcomes = set()
    for future, was_done in handled_everywhere(wait, close):
        assert isinstance(future.exception(30), anyio.ClosedResourceError)
        outcomes.add(was_done)
    assert outcomes == {True, False}


@pytest.mark.usefixtures("short_waits")
def test_another_wait_under_those_locks_is_refused():
    def handler(agent, peer, future):
        try:
            return future.cancel()
        except RuntimeError as error:
            return "signal handler" in str(error) and "refused"

    outcomes = set()
    for future, outcome in handled_everywhere(add_a_callback, handler):
        assert future.cancel()
        outcomes.add(outcome)
    assert outcomes == {True, "refused"}
