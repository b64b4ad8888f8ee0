"""Shared memory: when it is chosen, what it leaves behind, and what a peer can do through it."""

import fcntl
import mmap
import os
import struct
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
import numpy
import pytest
from cancel_points import METHODS, Cut, cancelling_by
from leak_watch import returns_to
from scripted_peer import (
    DECLINE,
    FILLED,
    FREED,
    HOST,
    OFFER,
    PULL,
    TAKEN,
    WINDOW,
    WITHDRAW,
    cut,
    filled,
    greeted,
    message,
    offer,
    open_agent,
    pull,
    select,
    spec,
    taken,
)
from stalling import Stall, allow_stalls
from targets import soft_target
from transfer_helpers import KIB, MIB, Ends, noise, open_ends, shared_memory_of, started

from anyrdma import Options
from anyrdma.transfer import DeclinedError, Pages, WithdrawnError

pytestmark = [pytest.mark.anyio, pytest.mark.carrier("shortcuts")]

RING, CHUNK = 8 * MIB, 4 * MIB
SIZE_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


@pytest.fixture(autouse=True)
def no_setting(monkeypatch):
    monkeypatch.delenv("ANYRDMA_SHARED_MEMORY", raising=False)


async def assert_carried(ends, *, shared):
    """Move an array each way, and check what carried it."""
    source = noise(100 * KIB)
    for each in ends, ends._replace(sender=ends.receiver, receiver=ends.sender):
        assert (await each.move(source) == source).all()
        statistics = each.receiver.statistics()
        assert statistics.shared_memory is shared
        assert statistics.bytes_read == source.nbytes
        assert sum(rail.bytes_read for rail in statistics.rails) == (0 if shared else source.nbytes)


async def test_it_is_chosen_by_itself_unless_there_is_a_device(agents, target):
    async with agents() as ends:
        await assert_carried(ends, shared=target.provider == "soft")


@pytest.mark.parametrize("end", [0, 1])
async def test_either_end_can_turn_it_off(end):
    async with (
        open_agent(shared_memory=end != 0) as accepting,
        open_agent(shared_memory=end != 1) as dialing,
    ):
        dialed = await dialing.connect(HOST, accepting.port)
        ends = Ends(await accepting.accept(), dialed, accepting, dialing)
        await assert_carried(ends, shared=False)
        assert not shared_memory_of()


@pytest.mark.parametrize(
    ("variable", "option", "shared"),
    [
        ("0", None, False),
        (" False\n", None, False),
        ("OFF", None, False),
        ("1", None, True),
        ("", None, True),
        ("0", True, True),
        ("nonsense", False, False),
    ],
)
async def test_the_variable_counts_unless_there_is_an_option(monkeypatch, variable, option, shared):
    monkeypatch.setenv("ANYRDMA_SHARED_MEMORY", variable)
    async with open_ends(soft_target(), options=Options(shared_memory=option)) as ends:
        await assert_carried(ends, shared=shared)


async def test_a_bad_setting_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="shared_memory"):
        Options(shared_memory="0")
    monkeypatch.setenv("ANYRDMA_SHARED_MEMORY", "never")
    with pytest.raises(ValueError, match=r"ANYRDMA_SHARED_MEMORY is 'never'.* 0 or 1"):
        async with open_agent():
            pass


async def test_loans_that_share_a_ring_arrive_whole_and_count_their_progress():
    sources = [noise(size, size) for size in (2 * RING + 1, CHUNK, CHUNK + 1, 17 * KIB, 3 * MIB)]

    async def read(peer):
        received, counts = await peer.receive(), []
        source = sources[received.header[0]]
        assert (await received.read(progress=counts.append) == source).all()
        assert sum(counts) == source.nbytes

    async with open_ends(soft_target()) as ends:
        async with anyio.create_task_group() as tasks:
            for peer in ends[:2]:
                for number, source in enumerate(sources):
                    tasks.start_soon(peer.send, bytes([number]), source)
                    tasks.start_soon(read, peer)
        statistics = ends.sender.statistics()
        assert statistics.bytes_sent == statistics.bytes_read == sum(map(len, sources))


async def test_reads_that_fail_part_way_give_their_room_back():
    source = noise(RING + MIB)
    async with open_ends(soft_target()) as ends:
        for _ in range(3):
            async with ends.offered(source) as (failing, sending):
                with pytest.raises(ZeroDivisionError):
                    await failing.read(progress=lambda size: size / 0)
            assert isinstance(sending.error, DeclinedError)
        assert (await ends.move(source) == source).all()


@pytest.mark.parametrize("ending", ["close", "abort", "failed read", "no accept", "other secret"])
async def test_nothing_stays_mapped_or_open(ending):
    async with (
        open_agent() as agent,
        open_agent("other" * (ending == "other secret") or None) as other,
    ):
        if ending == "other secret":
            with pytest.raises(PermissionError):
                await other.connect(HOST, agent.port)
            assert not shared_memory_of()
            return
        dialed = await other.connect(HOST, agent.port)
        assert all(name.startswith("/memfd:") for name in shared_memory_of().values())
        assert shared_memory_of()
        if ending != "no accept":
            ends = Ends(await agent.accept(), dialed, agent, other)
            async with ends.offered(noise(MIB)) as (received, _):
                if ending == "failed read":
                    # The error's traceback is kept until the end of the test.
                    with pytest.raises(ZeroDivisionError) as _error:
                        await received.read(progress=lambda size: size / 0)
                else:
                    await received.read()
            await (anyio.aclose_forcefully(dialed) if ending == "abort" else dialed.aclose())
            await ends.sender.wait_closed()
            await dialed.wait_closed()
            assert not shared_memory_of()
    assert not shared_memory_of()


@cancelling_by(*METHODS)
async def test_nor_does_anything_when_connecting_is_cancelled_at_any_point(method):
    for point in range(200):
        async with open_agent() as agent, open_agent() as other:
            await (cut := Cut(method, point))(other.connect, HOST, agent.port)
        assert not shared_memory_of(), point
        if not cut.reached:
            break
    assert point
    assert not cut.reached


def resident():
    """Return the bytes that the one memfd of this process holds."""
    path = next(path for path in shared_memory_of() if path.startswith("/proc"))
    return Path(path).stat().st_blocks * 512


async def test_a_quiet_peer_s_pages_are_given_back_but_not_while_they_hold_a_chunk(monkeypatch):
    monkeypatch.setattr("anyrdma.transfer._rails.sharing._IDLE", 0.005)
    allow_stalls(monkeypatch)
    source, destination = noise(3 * MIB), numpy.zeros(3 * MIB, "u1")
    async with open_agent() as agent, open_agent() as other:
        with Stall().applied() as stall:
            dialed = await other.connect(HOST, agent.port)
        ends = Ends(await agent.accept(), dialed, agent, other)
        async with ends.offered(source) as (received, _):
            stall.hearing.shut()
            async with started(received.read_into, destination):
                await returns_to({"full": True}, lambda: {"full": resident() >= source.nbytes})
                await anyio.sleep(0.05)
                stall.end()
        assert (destination == source).all()
        for each in [Ends(dialed, ends.sender, other, agent), ends] * 2:
            assert (await each.move(source) == source).all()
            await returns_to({"quiet": True}, lambda: {"quiet": resident() <= 256 * KIB})


async def test_the_rings_that_an_agent_reads_share_one_budget(monkeypatch):
    monkeypatch.setattr("anyrdma.transfer._rails.sharing._ALL_WINDOWS", 3 * MIB)
    source = noise(9 * MIB)
    async with open_agent() as reader, open_agent() as lender, AsyncExitStack() as stack:
        before, pairs = set(shared_memory_of().values()), []
        for _ in range(7):
            dialed = await stack.enter_async_context(await reader.connect(HOST, lender.port))
            pairs.append(Ends(await lender.accept(), dialed, lender, reader))

        async def move(ends):
            assert (await ends.move(source) == source).all()

        async with anyio.create_task_group() as tasks:
            for ends in pairs * 2:
                tasks.start_soon(move, ends)
        files = {name: place for place, name in shared_memory_of().items() if "/fd/" in place}
        sizes = [os.stat(files[name]).st_blocks * 512 for name in files.keys() - before]
        assert len(sizes) == 7
        assert sum(sizes) <= 3 * MIB + 7 * 2 * mmap.PAGESIZE
        # The last peer's window grows again.
        for ends in pairs[1:]:
            await ends.receiver.aclose()
        await move(pairs[0])


def memfd(nonce, size=2 * RING, seals=SIZE_SEALS, flags=0):
    descriptor = os.memfd_create(f"anyrdma-{nonce.hex()}", os.MFD_ALLOW_SEALING | flags)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    return descriptor


def invitation(descriptor, nonce):
    return struct.pack(">II16s", os.getpid(), descriptor, nonce)


def plain_file(nonce, folder):
    descriptor = os.open(folder / f"memfd:anyrdma-{nonce.hex()}", os.O_RDWR | os.O_CREAT)
    os.ftruncate(descriptor, 2 * RING)
    return descriptor


def huge_memfd(nonce):
    if "hugetlbfs" not in Path("/proc/filesystems").read_text():
        pytest.skip("the kernel has no reserved huge pages")
    return memfd(nonce, flags=os.MFD_HUGETLB)


UNFIT = {
    "unsealed": lambda nonce, _: memfd(nonce, seals=0),
    "free to shrink": lambda nonce, _: memfd(nonce, seals=SIZE_SEALS & ~fcntl.F_SEAL_SHRINK),
    "read-only": lambda nonce, _: memfd(nonce, seals=SIZE_SEALS | fcntl.F_SEAL_WRITE),
    "short": lambda nonce, _: memfd(nonce, size=RING),
    "another's": lambda nonce, _: memfd(bytes(16)),
    "of huge pages": lambda nonce, _: huge_memfd(nonce),
    "a file": plain_file,
    "no memory": lambda nonce, _: os.eventfd(0),
}


@pytest.mark.parametrize("case", UNFIT)
async def test_an_unfit_descriptor_is_not_mapped(case, tmp_path):
    descriptor = UNFIT[case](nonce := os.urandom(16), tmp_path)
    try:
        before = shared_memory_of()
        async with (
            open_agent() as agent,
            greeted(agent, memory=invitation(descriptor, nonce)) as (script, peer),
        ):
            assert not peer.statistics().shared_memory
            assert shared_memory_of() == before
            await script.send(offer(1, header=b"served"))
            assert (await peer.receive()).header == b"served"
    finally:
        os.close(descriptor)


@asynccontextmanager
async def sharing_script():
    """Yield a script that has ``memory``, and the agent's end. An honest peer is served after."""
    descriptor = memfd(nonce := os.urandom(16))
    try:
        with mmap.mmap(descriptor, 2 * RING) as memory:
            async with (
                open_ends(soft_target()) as ends,
                greeted(ends.sending_agent, memory=invitation(descriptor, nonce)) as (script, peer),
            ):
                assert peer.statistics().shared_memory
                script.descriptor, script.memory, script.honest = descriptor, memory, ends
                yield script, peer
                source = noise(MIB)
                assert (await ends.move(source) == source).all()
    finally:
        os.close(descriptor)


async def next_chunk(script):
    offset, length = struct.unpack(">II", (await script.expect(FILLED))[1])
    return script.memory[RING + offset : RING + offset + length]


async def test_a_peer_sees_only_what_was_lent_and_selected():
    cache = numpy.full((8, 64 * KIB), 9, "u1")
    cache[[1, 5]] = [[1], [5]]
    async with sharing_script() as (script, peer):
        await script.honest.move(cache)
        async with started(peer.send, b"", Pages(cache, [5, 1], 64 * KIB)) as sending:
            await script.expect(OFFER)
            assert not any(script.memory[RING : RING + 128 * KIB])
            await script.send(select(1, cut((0, 1, 1, 1), (1, 0, 1, 64 * KIB))) + pull(1, 0))
            assert await next_chunk(script) == b"\1" * 64 * KIB
            await script.send(taken(1))
        assert sending.error is None
        assert script.memory[:] == bytes(RING) + b"\1" * 64 * KIB + bytes(RING - 64 * KIB)


async def test_a_peer_that_frees_nothing_delays_no_other_and_gets_nothing_after_a_withdrawal():
    source = numpy.ones(2 * RING, "u1")
    async with sharing_script() as (script, peer):
        async with started(peer.send, b"", source) as sending:
            await script.expect(OFFER)
            await script.send(pull(1, 0))
            assert [len(await next_chunk(script)) for _ in range(2)] == [CHUNK, CHUNK]
            assert (await script.honest.move(source)).all()
            await sending.cancel()
        source[:] = 2
        await script.expect(WITHDRAW)
        await script.send(message(FREED, RING) + pull(1, 0) + offer(1, header=b"heard"))
        await peer.receive()
        await peer.send(b"next")
        await script.expect(OFFER)
        assert script.memory.find(b"\2") == -1


async def test_a_peer_that_truncates_and_scribbles_spoils_only_its_own_arrays():
    source, padded = noise(MIB), numpy.zeros(3 * MIB, "u1")
    async with sharing_script() as (script, peer):
        with pytest.raises(PermissionError):
            os.ftruncate(script.descriptor, 0)
        script.memory[:] = b"\xff" * 2 * RING
        async with started(peer.send, b"", source) as sending:
            await script.expect(OFFER)
            await script.send(pull(1, 0))
            assert await next_chunk(script) == source.tobytes()
            script.memory[RING:] = b"\xff" * RING
            await script.send(taken(1))
        assert (sending.error, source.tobytes()) == (None, noise(MIB).tobytes())

        # Punching a hole is as near to truncating as the seals let it come.
        script.memory.madvise(mmap.MADV_REMOVE, 0, MIB // 2)
        await script.send(offer(1, spec(MIB), can_be_pulled=True))
        async with started((await peer.receive()).read_into, padded[MIB:-MIB]) as reading:
            assert await script.expect(PULL) == (1, bytes(4))
            await script.send(filled(1, 0, MIB))
        assert reading.error is None
        assert await script.expect(FREED) == (MIB, b"")
        await script.expect(TAKEN)
        assert padded.tobytes() == bytes(3 * MIB // 2) + b"\xff" * (MIB // 2) + bytes(MIB)


FALSE_READERS = {
    "another array": (pull(1, 2), "not lent"),
    "an empty array": (pull(1, 1), "not lent"),
    "an array twice": (pull(1, 0, 0), "malformed pull"),
    "half a number": (message(PULL, 1, bytes(6)), "malformed pull"),
    "nothing": (pull(1), "kind 17 with 0 bytes"),
    "a tiny window": (message(WINDOW, 1), "window of 1 bytes"),
    "a window past the ring": (message(WINDOW, RING + 1), "asked for a window"),
    "pull twice": (pull(1, 0) * 2, "pulled twice"),
    "late selection": (pull(1, 0) + select(1, cut((0, 0, 1, 1))), "too late"),
    "room that is free": (message(FREED, 1), "freed more"),
    "taken without a count": (message(TAKEN, 1), "kind 20 with 0 bytes"),
}


@pytest.mark.parametrize("case", FALSE_READERS)
async def test_a_false_reader_ends_only_itself(case):
    data, reason = FALSE_READERS[case]
    lent = bytearray(MIB)
    async with sharing_script() as (script, peer):
        async with started(peer.send, b"", [lent, b""]) as sending:
            await script.expect(OFFER)
            await script.send(data)
        assert isinstance(sending.error, anyio.BrokenResourceError)
        assert reason in str(sending.error)
        # This would fail if the agent still held the memory.
        lent.clear()
        await script.wait_until_dropped()


@pytest.mark.parametrize("answer", [taken(1), message(DECLINE, 1)], ids=["taken", "declined"])
async def test_an_early_answer_ends_a_loan_that_waits_for_room(answer):
    lent = bytearray(2 * RING)
    async with sharing_script() as (script, peer):
        async with started(peer.send, b"", lent) as sending:
            await script.expect(OFFER)
            await script.send(pull(1, 0))
            await next_chunk(script)
            await script.send(taken(7) + pull(7, 0) + answer)
        assert isinstance(sending.error, type(None) if answer == taken(1) else DeclinedError)
        lent.clear()


FALSE_SENDERS = {
    "the other ring": (filled(1, RING, 1), "outside its ring"),
    "across the end": (filled(1, RING - 1, 2), "outside its ring"),
    "far away": (filled(1, 2**32 - 1, 2**32 - 1), "outside its ring"),
    "nothing": (filled(1, 0, 0), "outside its ring"),
    "too long a chunk": (filled(7, 0, CHUNK + 1), "outside its ring"),
    "more than the array": (filled(1, 0, 60) * 2, "more through its ring than was asked"),
    "no place": (message(FILLED, 1), "kind 18 with 0 bytes"),
}


@pytest.mark.parametrize("case", FALSE_SENDERS)
async def test_a_false_sender_ends_only_itself(case):
    data, reason = FALSE_SENDERS[case]
    padded = numpy.zeros(300, "u1")
    async with sharing_script() as (script, peer):
        script.memory[:200] = b"\1" * 200
        await script.send(offer(1, spec(100), can_be_pulled=True))
        async with started((await peer.receive()).read_into, padded[100:200]) as reading:
            await script.expect(PULL)
            await script.send(data)
        assert isinstance(reading.error, anyio.BrokenResourceError)
        assert reason in str(reading.error)
        assert not padded[:100].any()
        assert not padded[160:].any()
        await script.wait_until_dropped()
        await peer.wait_closed()
        # Only the script's own mapping and the honest peer's two are left.
        assert sum(not path.startswith("/proc") for path in shared_memory_of()) == 3


@pytest.mark.parametrize("ending", ["cancelled", "withdrawn"])
async def test_a_chunk_that_comes_before_or_after_its_read_is_freed_and_lands_nowhere(ending):
    destination, arrived = numpy.zeros(100, "u1"), anyio.Event()
    async with sharing_script() as (script, peer):
        script.memory[:100] = b"\1" * 50 + b"\2" * 50
        await script.send(offer(1, spec(100), can_be_pulled=True))
        received = await peer.receive()
        await script.send(filled(1, 50, 50))
        assert await script.expect(FREED) == (50, b"")

        async def read():
            await received.read_into(destination, progress=lambda _: arrived.set())

        async with started(read) as reading:
            await script.expect(PULL)
            await script.send(filled(1, 0, 50))
            await arrived.wait()
            await (reading.cancel() if ending == "cancelled" else script.send(message(WITHDRAW, 1)))
        assert isinstance(reading.error, type(None) if ending == "cancelled" else WithdrawnError)
        assert {(await script.next())[:2] for _ in range(2)} == {(FREED, 50), (DECLINE, 1)}
        await script.send(filled(1, 50, 50))
        assert await script.expect(FREED) == (50, b"")
        assert destination.tobytes() == b"\1" * 50 + bytes(50)


async def test_a_read_in_a_cancelled_scope_asks_for_nothing():
    async with sharing_script() as (script, peer):
        await script.send(offer(1, spec(1 << 16), can_be_pulled=True))
        received = await peer.receive()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await received.read_into(bytearray(1 << 16))
        assert scope.cancelled_caught
        assert (await script.expect(DECLINE))[0] == 1
