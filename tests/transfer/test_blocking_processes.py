"""The blocking agent in a program of its own: Ctrl-C, the program's end, and fork."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from textwrap import dedent

import anyio
import pytest

from anyrdma import transfer

pytestmark = pytest.mark.lengthy

PRELUDE = """
import os, sys, threading
from anyrdma import transfer

provider, host, port = sys.argv[1:]
agent = transfer.open_blocking_agent(host, provider=provider)
peer = agent.connect(host, int(port))
"""


@contextmanager
def program(code, provider="soft", host="127.0.0.1"):
    """Yield a child process that runs ``code``, and our peer for it."""
    warnings = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]
    with transfer.open_blocking_agent(host, provider=provider) as agent:
        arguments = ["-c", PRELUDE + dedent(code), provider, host, str(agent.port)]
        with subprocess.Popen(
            [sys.executable, *warnings, *arguments], stderr=subprocess.PIPE, text=True
        ) as child:
            try:
                yield child, agent.accept(timeout=120)
            finally:
                child.kill()


def assert_ends_silently(child):
    assert (child.communicate(timeout=120)[1], child.returncode) == ("", 0)


@pytest.mark.carrier("rails", "shortcuts")
def test_ctrl_c_withdraws_a_send_and_the_program_goes_on():
    code = """
        memory = bytearray(1 << 20)
        try:
            peer.send(b"", memory)
        except KeyboardInterrupt:
            memory.clear()
        try:
            peer.start_send(b"receiving")
            peer.receive()
        except KeyboardInterrupt:
            peer.send(b"interrupted")
        peer.send(peer.receive().header)
    """
    with program(code) as (child, peer):
        offer = peer.receive()
        child.send_signal(signal.SIGINT)
        assert peer.receive().header == b"receiving"
        with pytest.raises(transfer.WithdrawnError):
            offer.read()
        child.send_signal(signal.SIGINT)
        assert peer.receive().header == b"interrupted"
        peer.send(b"echo")
        assert peer.receive().header == b"echo"
        assert_ends_silently(child)


def test_ctrl_c_that_ends_the_program_is_no_clean_end_to_its_peer():
    with program('peer.send(b"", bytes(8))') as (child, peer):
        _unread = peer.receive()
        child.send_signal(signal.SIGINT)
        with pytest.raises(anyio.BrokenResourceError):
            peer.receive()
        complaints = child.communicate(timeout=30)[1]
        assert complaints.count("Traceback") == 1
        assert complaints.endswith("KeyboardInterrupt\n")
        assert child.returncode == -signal.SIGINT


@pytest.mark.usefixtures("needs_second_process")
def test_a_program_may_end_with_work_under_way(target):
    code = """
        agent.register(cache := bytearray(2 << 20))
        peer.start_send(b"unread", cache)
        offer = peer.receive()
        threading.Thread(target=peer.receive, daemon=True).start()
        threading.Thread(target=agent.accept, daemon=True).start()
        offer.start_read_into(bytearray(offer.nbytes))
        peer.send(b"goodbye")
    """
    with program(code, target.provider, target.host) as (child, peer):
        offer = peer.receive()
        peer.start_send(b"", bytes(4 << 20))
        assert [each.header for each in peer] == [b"goodbye"]
        with pytest.raises((transfer.WithdrawnError, anyio.BrokenResourceError)):
            offer.read()
        assert_ends_silently(child)


def test_a_program_may_end_while_a_handler_waits():
    code = """
        def handler(offer):
            sending = peer.start_send(b"begun", b"data")
            sending.add_done_callback(lambda _: has_begun.set())
            offer.peer.receive()

        has_begun = threading.Event()
        agent.start_serve(handler)
        has_begun.wait()
    """
    with program(code) as (child, peer):
        peer.send(b"")
        peer.receive().read()
        assert list(peer) == []
        assert_ends_silently(child)


def test_a_program_that_looked_up_a_name_ends_silently():
    with program("pass", host="localhost") as (child, peer):
        assert list(peer) == []
        assert_ends_silently(child)


def test_a_thread_may_outlive_the_main_one():
    code = """
        def finish():
            threading.main_thread().join()
            peer.send(b"", b"late")

        threading.Thread(target=finish).start()
    """
    with program(code) as (child, peer):
        assert peer.receive().read().tobytes() == b"late"
        assert_ends_silently(child)


@pytest.mark.carrier("rails", "shortcuts")
def test_a_forked_child_is_refused_and_harms_nothing():
    code = """
        sent = peer.start_send(b"", b"the parent's")
        pinned = agent.register(bytearray(8))
        peer.receive()
        if not os.fork():
            for call in agent.accept, peer.receive, sent.result, lambda: peer.start_send(b""):
                try:
                    call()
                    sys.exit("it was not refused")
                except RuntimeError as error:
                    assert "parent process" in str(error)
            pinned.close(), peer.close(), agent.close()
            with transfer.open_blocking_agent(host, provider=provider) as own:
                own.connect(host, agent.port).send(b"the child's")
            sys.exit()
        assert os.wait()[1] == 0
        peer.send(agent.accept().receive().header)
        sent.result()
    """
    with program(code) as (child, peer):
        offer = peer.receive()
        peer.send(b"fork")
        assert peer.receive().header == b"the child's"
        assert offer.read().tobytes() == b"the parent's"
        assert_ends_silently(child)


@pytest.mark.host
@pytest.mark.parametrize("early", ["connect()", "None"])
def test_a_thread_may_outlive_the_target_of_a_child_of_multiprocessing(early):
    code = f"""
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor

        def connect():
            return transfer.open_blocking_agent(host, provider=provider).connect(host, agent.port)

        def child():
            own = {early}
            transfer.open_blocking_agent(host, provider=provider)
            ThreadPoolExecutor().submit(int)
            threading.Thread(target=finish, args=[own]).start()

        def finish(own):
            threading.main_thread().join()
            own = own or connect()
            for number in range(100):
                own.send(bytes([number]))

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        peer.send(b"".join(offer.header for offer in agent.accept()))
        process.join()
    """
    with program(code) as (child, peer):
        assert peer.receive().header == bytes(range(100))
        assert_ends_silently(child)


@pytest.mark.host
def test_agents_that_such_a_thread_has_closed_leave_no_threads_behind():
    code = """
        import multiprocessing

        def finish():
            threading.main_thread().join()
            counts = []
            for _ in range(5):
                transfer.open_blocking_agent(host, provider=provider).close()
                counts.append(sum(each.name == "anyrdma closer" for each in threading.enumerate()))
            assert max(counts) <= 1, counts

        def child():
            threading.Thread(target=finish).start()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
    """
    with program(code) as (child, _):
        assert_ends_silently(child)


@pytest.mark.host
@pytest.mark.parametrize("ending", ["pass", "raise KeyError"])
def test_a_child_of_multiprocessing_closes_its_agent_as_a_program_does(ending):
    if ending != "pass" and "_exit_function" not in BaseProcess._bootstrap.__code__.co_names:
        pytest.skip("needs a multiprocessing that lets a child's finalizers see its exception")
    code = f"""
        import multiprocessing

        def child():
            own = transfer.open_blocking_agent(host, provider=provider).connect(host, int(port))
            for number in range(100):
                own.send(bytes([number]) * 100)
            {ending}

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
    """
    with transfer.open_blocking_agent("127.0.0.1", provider="soft") as agent:
        arguments = ["-c", PRELUDE + dedent(code), "soft", "127.0.0.1", str(agent.port)]
        with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL):
            agent.accept(timeout=120)
            peer, headers = agent.accept(timeout=120), []
            end = anyio.EndOfStream if ending == "pass" else anyio.BrokenResourceError
            with pytest.raises(end):  # noqa: PT012
                for _ in range(101):
                    headers.append(peer.receive(timeout=120).header)
    assert len(headers) == 100 or ending != "pass"


@pytest.mark.host
@pytest.mark.parametrize("closer", ["peer", "agent"])
def test_closing_raises_if_a_peer_was_killed_with_headers_unsent(closer):
    def lose():
        with program("threading.Event().wait()") as (child, peer):
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            for _ in range(100):
                peer.send(bytes(100))
            child.kill()
            child.wait()
            if closer == "peer":
                peer.close()

    with pytest.raises(anyio.BrokenResourceError, match=r"all that was sent"):
        lose()
