"""Shared memory between processes: those that cannot have it, SIGKILL, and fork."""

import os
import platform
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

import anyio
import pytest
from scripted_peer import HOST
from transfer_helpers import MIB, noise, shared_memory_of

from anyrdma import transfer

pytestmark = pytest.mark.carrier("shortcuts")

LONG = 60

ECHO = """
import os, sys
{before}
from anyrdma import transfer

def echo(peer):
    offer = peer.receive()
    offer.read_into(data := bytearray(offer.nbytes))
    peer.send(b"", data)

with transfer.open_blocking_agent("127.0.0.1", provider="soft") as agent:
    {after}
    print(agent.port, flush=True)
    port = int(sys.stdin.readline())
    peer = agent.connect("127.0.0.1", port) if port else agent.accept()
    echo(peer)
    sys.stdin.read()
"""


@contextmanager
def echoing(*, dials, before="", after="", launcher=()):
    """Yield a process that sends an array back, and our peer for it."""
    code = ECHO.format(before=dedent(before), after=after)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        transfer.open_blocking_agent(HOST, provider="soft") as agent,
        subprocess.Popen([*launcher, sys.executable, "-c", code], **pipes) as child,
    ):
        try:
            port = int(child.stdout.readline())
            print(agent.port if dials else 0, file=child.stdin)
            yield child, agent.accept(timeout=LONG) if dials else agent.connect(HOST, port)
        finally:
            child.kill()


def assert_echoes(peer, *, shared):
    peer.send(b"", source := noise(MIB), timeout=LONG)
    assert (peer.receive(timeout=LONG).read(timeout=LONG) == source).all()
    statistics = peer.statistics()
    assert statistics.shared_memory is shared
    assert statistics.rails[0].bytes_read == (0 if shared else MIB)
    assert bool(shared_memory_of()) is shared
    peer.close()


@pytest.mark.parametrize("dials", [False, True])
def test_a_python_without_memfd_create_shares_all_the_same(dials):
    as_in_conda = """
        import fcntl
        for module in os, fcntl:
            for name in dir(module):
                if "SEAL" in name or name.startswith(("MFD_", "memfd")):
                    delattr(module, name)
    """
    with echoing(dials=dials, before=as_in_conda) as (_, peer):
        assert_echoes(peer, shared=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
@pytest.mark.parametrize("dials", [False, True])
def test_tcp_serves_another_user(dials):
    # That user may be unable to read the modules, so one transfer loads them first.
    become_nobody = (
        "sent = agent.connect('127.0.0.1', agent.port).start_send(b'', bytes(1 << 20)); "
        "agent.accept().receive().read_into(bytearray(1 << 20)); sent.result(); os.setuid(65534)"
    )
    with echoing(dials=dials, after=become_nobody) as (_, peer):
        assert_echoes(peer, shared=False)


def test_tcp_serves_another_pid_namespace():
    unshare = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("needs permission to make namespaces")
    with echoing(dials=False, launcher=unshare) as (_, peer):
        assert_echoes(peer, shared=False)


def test_tcp_serves_where_a_seccomp_filter_refuses_memfd_create():
    if (number := {"x86_64": 319, "aarch64": 279}.get(platform.machine())) is None:
        pytest.skip("needs the number of memfd_create on this architecture")
    refuse = f"""
        import ctypes, struct
        # Load the call's number; if it is that one, return EPERM; or else allow it.
        steps = (0x20, 0, 0, 0), (0x15, 0, 1, {number}), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
        prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
        NO_NEW_PRIVS, SECCOMP = 38, 22
        assert prctl(NO_NEW_PRIVS, ctypes.c_ulong(1), zero, zero, zero) == 0
        assert prctl(SECCOMP, ctypes.c_ulong(2), struct.pack("HP", 4, ctypes.addressof(code))) == 0
    """
    with echoing(dials=True, before=refuse) as (_, peer):
        assert_echoes(peer, shared=False)


@pytest.mark.parametrize("dials", [False, True])
def test_a_sender_that_is_killed_in_mid_read_leaves_nothing(dials):
    def kill(_):
        child.send_signal(signal.SIGKILL)
        child.wait()

    source = noise(20 * MIB)
    with echoing(dials=dials) as (child, peer):
        peer.send(b"", source, timeout=LONG)
        offer, destination = peer.receive(timeout=LONG), bytearray(len(source))
        # It has no name that could outlast its users.
        assert {name.split("-")[0] for name in shared_memory_of(child.pid).values()} == {
            "/memfd:anyrdma"
        }
        with pytest.raises(anyio.BrokenResourceError):
            offer.read_into(destination, progress=kill, timeout=LONG)
        assert destination[:MIB] == source[:MIB].tobytes()
        peer.wait_closed(timeout=LONG)
        assert not shared_memory_of()
    assert not list(Path("/dev/shm").glob("*anyrdma*"))


FORKING = """
import os, sys, anyio
from anyrdma import transfer

async def main():
    source, destination = os.urandom(1 << 20) * 24, bytearray(24 << 20)
    under_way = anyio.Event()

    async def read():
        offer = await receiver.receive()
        await offer.read_into(destination, progress=lambda _: under_way.set())

    async with transfer.open_agent("127.0.0.1", provider="soft", spin=0) as agent:
        sender, receiver = await agent.connect("127.0.0.1", agent.port), await agent.accept()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sender.send, b"", source)
            tasks.start_soon(read)
            await under_way.wait()
            assert destination != source
            if not os.fork():
                with open("/proc/self/maps") as maps:
                    print("memfd:anyrdma" in maps.read(), flush=True)
                sys.exit()
            os.wait()
        print(sender.statistics().shared_memory, destination == source)

async def run():
    parent = os.getpid()
    try:
        await main()
    finally:
        # A child that closed asyncio's loop would change the epoll set that its parent has too.
        if os.getpid() != parent:
            os._exit(0)

anyio.run(run)
"""


def test_a_child_that_leaves_the_agent_s_block_in_mid_transfer_spares_its_parent():
    done = subprocess.run(
        [sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=45
    )
    assert (done.returncode, done.stdout) == (0, "False\nTrue True\n"), done.stderr
